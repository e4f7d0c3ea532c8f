"""`longwise check`"""

from longwise.cli.common import ModelFile, print_renderable


def run_check_command(model: ModelFile) -> None:
    """Validate and summarize a model and its data, without sampling."""
    from longwise.api.summaries import check

    print_renderable(check(model))
