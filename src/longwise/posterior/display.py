"""Formats a posterior for a terminal or a notebook."""

import math
from collections.abc import Iterator

import pandas as pd
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from longwise.design.roles.roles import Roles
from longwise.posterior.result import Posterior
from longwise.posterior.summary import find_converged_rows, format_effect_name

_TITLES = {
    "sd": "Standard deviations",
    "coefficient": "Coefficients",
    "smooth_sd": "Standard deviations of smooths",
    "smooth_weight": "Weights of smooths",
}


def count_decimals(sd: float) -> int:
    """Return the number of decimals that shows two significant digits of `sd`."""
    return max(1 - math.floor(math.log10(sd)), 0) if 0 < sd < math.inf else 2


def format_estimate(value: float, sd: float) -> str:
    decimal_count = count_decimals(sd)
    return f"{value:.{decimal_count}f}" if decimal_count <= 6 and not abs(value) >= 1e9 else f"{value:.3g}"


def format_summary_tables(summary: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield a title and a table of strings for each kind of parameter, with the `truth` column if there is one."""
    numeric_columns = ["truth"] * ("truth" in summary) + ["mean", "sd", "lower", "upper"]
    marked_summary = summary.assign(
        mark=["" if is_converged else "!" for is_converged in find_converged_rows(summary)]
    )
    for kind, rows in marked_summary.groupby("kind", sort=False):
        if kind == "smooth_weight" and not rows["mark"].any():  # only their curve can be interpreted
            continue
        table = rows[["group", "outcome", "term"]].copy()
        table["with"] = [
            format_effect_name(*pair) for pair in zip(rows["outcome2"], rows["term2"], strict=True)
        ]
        if (rows[["term", "term2"]] == "Intercept").all(axis=None):
            table = table.drop(columns="term").assign(**{"with": rows["outcome2"]})
        table = table.loc[:, (table != "").any()]
        for column in numeric_columns:
            table[column] = [format_estimate(*pair) for pair in zip(rows[column], rows["sd"], strict=True)]
        table["ESS"] = [f"{ess:.0f}" for ess in rows[["ess_bulk", "ess_tail"]].min(axis=1)]
        table["R-hat"] = [
            f"{r_hat:.3f}{mark}" for r_hat, mark in zip(rows["r_hat"], rows["mark"], strict=True)
        ]
        yield (
            _TITLES.get(str(kind), f"{kind}s".capitalize()),
            table.rename(columns={"lower": "2.5%", "upper": "97.5%"}),
        )


def format_priors(priors: pd.DataFrame) -> list[str]:
    return [
        f"{prior.key}, on " * bool(prior.key)
        + f"{prior.applies_to}: {prior.distribution}"
        + " (default)" * bool(prior.default)
        for prior in priors.itertuples()
    ]


def format_roles(roles: Roles) -> list[str]:
    return [f"{role}: {text}" for role, text in roles.describe()]


def build_rich_table(title: str, frame: pd.DataFrame, text_column_count: int) -> Table:
    """Build a table of `Text` cells, so that brackets in the user's names are not parsed as markup."""
    table = Table(
        title=Text(title),
        title_justify="left",
        title_style="bold",
        box=None,
        pad_edge=False,
        padding=(0, 1, 0, 0),
    )
    for column_index, column in enumerate(frame.columns):
        is_text = column_index < text_column_count
        table.add_column(
            Text(str(column)), justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text
        )
    for row in frame.itertuples(index=False):
        table.add_row(*(Text(str(cell)) for cell in row))
    return table


def build_bullet_list(title: str, lines: list[str] | tuple[str, ...]) -> list[RenderableType]:
    return [Text(title, "bold"), *(Text(f"- {line}") for line in lines), Text()] if lines else []


def build_renderable(posterior: Posterior, summary: pd.DataFrame | None = None) -> RenderableType:
    elements: list[RenderableType] = []
    for title, table in format_summary_tables(posterior.summary if summary is None else summary):
        label_column_count = table.columns.isin(["group", "outcome", "term", "with"]).sum()
        elements += [build_rich_table(title, table, label_column_count), Text()]
    elements += build_bullet_list("Roles", format_roles(posterior.design.roles))
    elements += build_bullet_list("Priors", format_priors(posterior.priors)) + build_bullet_list(
        "Notes", posterior.notices
    )
    return Group(*elements, Text(posterior.verdict, "bold green" if posterior.converged else "bold red"))


def render_text(content: RenderableType) -> str:
    console = Console(width=120, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(content)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def render_html(posterior: Posterior) -> str:
    from html import escape

    elements = [f"<p><strong>{escape(posterior.verdict)}</strong></p>"]
    for title, table in format_summary_tables(posterior.summary):
        elements += [f"<h4>{escape(title)}</h4>", table.to_html(index=False, border=0, escape=True)]
    for title, lines in (
        ("Roles", format_roles(posterior.design.roles)),
        ("Priors", format_priors(posterior.priors)),
        ("Notes", posterior.notices),
    ):
        if lines:
            elements.append(
                f"<h4>{title}</h4><ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>"
            )
    return "\n".join(elements)
