"""Summarize the sds and correlations that a covariance prior implies, from its text or from a model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from rich.console import Group, RenderableType
from rich.text import Text

from longwise import limits
from longwise.design.priors.covariances import SD_POWERS
from longwise.design.priors.draws import summarize_covariance_priors
from longwise.errors import LimitError, ModelError
from longwise.posterior import display
from longwise.posterior.result import PreparedModel
from longwise.posterior.summary import format_effect_name
from longwise.priors.distributions import LKJ, Distribution, InverseWishart
from longwise.priors.parser import parse_prior
from longwise.priors.quantiles import (
    PRIOR_DRAW_COUNT,
    QUANTILES,
    summarize_lkj_prior,
    summarize_scalar_prior,
    summarize_wishart_prior,
)
from longwise.priors.wishart import ParsedWishart, Wishart

_MAX_DISPLAYED_SD = 1e99


@dataclass(frozen=True, eq=False, repr=False)
class PriorSummary:
    """A printable summary of a prior. `table` holds the quantiles of the implied sds and correlations."""

    table: pd.DataFrame
    sections: dict[str, list[str]]  # lines that describe the prior, by heading

    def __rich__(self) -> RenderableType:
        labels = self.table.drop(columns=list(QUANTILES))
        labels = labels.loc[:, (labels != "").any()]
        quantiles = self.table[list(QUANTILES)].rename(columns=lambda name: f"{100 * QUANTILES[name]:g}%")
        quantiles = quantiles.map(_format_sd).where(
            self.table["kind"] == "sd", quantiles.map("{:z.2f}".format), axis=0
        )
        table = display.build_rich_table(
            f"Quantiles, from {PRIOR_DRAW_COUNT:,} draws", labels.join(quantiles), labels.shape[1]
        )
        bullet_lists = (
            part for title, lines in self.sections.items() for part in display.build_bullet_list(title, lines)
        )
        return Group(*bullet_lists, table, Text())

    def __repr__(self) -> str:
        return display.render_text(self).rstrip()


def summarize_prior(
    source: Wishart | str, effects: int | Sequence[str] | None, on: str | None
) -> PriorSummary:
    """Summarize one prior without a model. `effects` and `on` are as for `longwise.prior`."""
    parsed_prior = source if isinstance(source, Wishart) else parse_prior("", source)
    effect_names = _resolve_effect_names(effects)
    if isinstance(parsed_prior, Distribution):
        return _summarize_scalar(parsed_prior, on, effect_names)
    if on is not None:
        raise ModelError("'on' is for a scalar prior, such as gamma. Leave it out.")
    if isinstance(parsed_prior, LKJ):
        if not effect_names or len(effect_names) < 2:
            raise ModelError("What lkj implies depends on the number of effects. Give 'effects', 2 or more.")
        return PriorSummary(
            summarize_lkj_prior(parsed_prior, effect_names), {"Prior": [f"correlations: {parsed_prior}"]}
        )
    if isinstance(parsed_prior, ParsedWishart):
        parsed_prior = _resolve_wishart(parsed_prior, effect_names)
    if not isinstance(parsed_prior, Wishart):
        raise ModelError(
            "This is not a prior on a covariance. Give a Wishart, lkj, or a scalar distribution."
        )
    _check_effect_count(len(parsed_prior.R))
    return PriorSummary(summarize_wishart_prior(parsed_prior, effect_names), _describe_wishart(parsed_prior))


def _check_effect_count(effect_count: int) -> None:
    if effect_count > limits.MAX_IMPLIED_EFFECTS:
        raise LimitError(
            f"{effect_count:,} effects are past the limit of {limits.MAX_IMPLIED_EFFECTS} for showing a prior."
        )


def _resolve_effect_names(effects: int | Sequence[str] | None) -> list[str] | None:
    if effects is None:
        return None
    effect_count = effects if isinstance(effects, int) else 1 if isinstance(effects, str) else len(effects)
    if effect_count < 1:
        raise ModelError("'effects' must be their names, or a number above 0.")
    _check_effect_count(effect_count)
    if isinstance(effects, int):
        return [str(index + 1) for index in range(effect_count)]
    return [effects] if isinstance(effects, str) else list(effects)


def _resolve_wishart(parsed_prior: ParsedWishart, effect_names: list[str] | None) -> Wishart:
    matrix = parsed_prior.matrix
    if not matrix.ndim:
        if not effect_names:
            raise ModelError(
                f"One number for '{parsed_prior.argument}' is that multiple of the identity. Give its size as 'effects'."
            )
        matrix = matrix * np.eye(len(effect_names))
    inverse_wishart = parsed_prior.to_inverse_wishart(matrix)
    return Wishart(inverse_wishart.scale, inverse_wishart.df)


def _summarize_scalar(
    parsed_prior: Distribution, on: str | None, effect_names: list[str] | None
) -> PriorSummary:
    if on not in SD_POWERS:
        raise ModelError(f"Say with 'on' whether {parsed_prior} is on an sd, a variance or a precision.")
    return PriorSummary(
        summarize_scalar_prior(parsed_prior, SD_POWERS[on], effect_names or [""]),
        {"Prior": [f"{on}: {parsed_prior}"]},
    )


def summarize_model_priors(prepared_model: PreparedModel) -> PriorSummary:
    design = prepared_model.design
    covariances = *(group.effects for group in design.groups.values()), *design.correlated_residuals
    _check_effect_count(max(map(len, covariances), default=0))
    table = summarize_covariance_priors(design, prepared_model.priors)
    if table.empty:
        raise ModelError(
            "This model has no group, latent process or residual sd, and so no prior on a covariance."
        )
    prefixes = tuple(f"{name}." for name in table["group"])
    notes = pd.DataFrame(
        [note for note in prepared_model.priors.notes if not note.key or note.key.startswith(prefixes)]
    )
    sections = {"Priors": display.format_priors(notes), "Notes": list(prepared_model.priors.warnings)}
    for name, group in design.groups.items():
        for block in () if group.is_process else prepared_model.priors.groups[name].blocks:
            if isinstance(block.matrix, InverseWishart):
                terms = ", ".join(format_effect_name(*group.effects[index]) for index in block.effects)
                descriptions = _describe_wishart(Wishart(block.matrix.scale, block.matrix.df))
                sections |= {f"{title}, for {name} ({terms})": lines for title, lines in descriptions.items()}
    return PriorSummary(table, sections)


def _describe_wishart(prior: Wishart) -> dict[str, list[str]]:
    effect_count, (scale, shifted_df) = len(prior.R), prior.parameters("shifted")
    parameterizations = [
        f"precision, as in WinBUGS and JAGS: dwish(R={_format_matrix(prior.R)}, df={prior.df:g})",
        f"precision, as in SciPy and Stan: wishart(df={prior.df:g}, scale={_format_matrix(scale)})",
        f"precision, in books that shift the degrees of freedom: that scale, with df - p + 1 = {shifted_df:g}",
        f"covariance: inverse_wishart(df={prior.df:g}, scale={_format_matrix(prior.R)})",
    ]
    if effect_count == 1:
        parameterizations.append(f"precision, in one dimension: {prior.as_gamma()}")
    mean = (
        _format_matrix(prior.mean_of_inverse())
        if prior.df > effect_count + 1
        else f"none, unless df is above {effect_count + 1}"
    )
    moments = [
        f"mean of the covariance: {mean}",
        f"mean of the precision: {_format_matrix(prior.mean())}",
        f"variance of each element of the precision: {_format_matrix(prior.variance())}",
    ]
    return {"The same prior": parameterizations, "Moments": moments}


def _format_matrix(matrix: np.ndarray) -> str:
    return (
        "[" + ", ".join("[" + ", ".join(f"{element:z.6g}" for element in row) + "]" for row in matrix) + "]"
    )


def _format_sd(value: float) -> str:
    if np.isnan(value):
        return "improper"
    return f">{_MAX_DISPLAYED_SD:g}" if value > _MAX_DISPLAYED_SD else f"{float(f'{value:.3g}'):zg}"
