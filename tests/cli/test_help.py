import pytest

import longwise


def test_version_option_prints_version(run_cli):
    assert run_cli("--version") == (0, f"longwise {longwise.__version__}\n", "")


@pytest.mark.parametrize("subcommand", [(), ("study",)])
def test_command_summaries_are_not_truncated(run_cli, subcommand, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "..." not in run_cli(*subcommand, "--help").out.partition("Commands:")[2]
