import os
import subprocess
import sys
from pathlib import Path


def test_checked_build_detects_violations_from_a_cold_and_a_warm_cache(tmp_path):
    """The switch is read at import, so the cases need their own process."""
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("checked_cases.py")]
    environment = os.environ | {"LONGWISE_CHECKED": "1", "LONGWISE_CACHE": str(tmp_path)}
    for _ in range(2):
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
