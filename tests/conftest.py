import sys
from typing import NamedTuple

import pytest

pytest.register_assert_rewrite("density_checks", "small_studies")


MAX_PARAMETER_ID_LENGTH = 200


def pytest_make_parametrize_id(val, argname):
    """Shorten long ids. pytest puts the id in an environment variable, whose length Windows limits."""
    is_long = isinstance(val, str | bytes) and len(val) > MAX_PARAMETER_ID_LENGTH
    return f"{argname}-of-length-{len(val)}" if is_long else None


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run the `longwise` command in this process. An uncaught exception fails the test."""
    from longwise.cli import main

    def invoke_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["longwise", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    return invoke_main
