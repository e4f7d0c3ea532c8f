"""`longwise prior`"""

from typing import Annotated

import typer

from longwise.cli.common import print_renderable


def run_prior_command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="PRIOR|MODEL.toml",
            help='A model file, or a prior such as "dwish(R=[[2, 0], [0, 1]], df=4)".',
        ),
    ],
    effects: Annotated[
        str | None, typer.Option(metavar="N|NAME,NAME", help="For a prior: how many effects, or their names.")
    ] = None,
    on: Annotated[
        str | None, typer.Option(metavar="sd|variance|precision", help="What a scalar prior is a density on.")
    ] = None,
) -> None:
    """Show the sds and correlations that a prior implies."""
    from longwise.api.summaries import prior

    print_renderable(
        prior(source, effects=None if effects is None else _parse_effects_option(effects), on=on)
    )


def _parse_effects_option(text: str) -> int | list[str]:
    try:
        return int(text)
    except ValueError:
        return [name.strip() for name in text.split(",")]
