"""Compares pooled, separate and hierarchical fits, as in Cowles's lecture."""

from __future__ import annotations  # so that `help` does not evaluate the TYPE_CHECKING imports

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from rich.console import Group as Stack
from rich.console import RenderableType
from rich.text import Text
from scipy.linalg import qr

from longwise.arrays import FloatArray
from longwise.design import Design
from longwise.errors import ModelError, format_suggestion
from longwise.evaluation.shrinkage.least_squares import (
    LeastSquaresEstimates,
    SubjectRegressions,
    TwoStageRegression,
    fit_pooled,
)
from longwise.model.structure import Group, Predictor, Response
from longwise.posterior import display
from longwise.posterior.estimands.subjects import prepend_labels
from longwise.posterior.result import Posterior

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POOLED, PLAIN, WEIGHTED, HIERARCHICAL = "pooled", "separate, plain", "separate, weighted", "hierarchical"


@dataclass(frozen=True, eq=False, repr=False)
class ShrinkageResult:
    """The result of `Fit.shrinkage`. Its printed form and its plot contain no ids; `subjects` does."""

    outcome: str
    group: str
    coefficients: pd.DataFrame  # a row for each term and approach
    subjects: pd.DataFrame  # a row for each subject and effect
    notes: tuple[str, ...]

    def plot(self) -> Figure:
        """Plot each subject's separate estimates, joined by a line to the hierarchical and pooled estimates."""
        from longwise.evaluation.shrinkage.plot import plot_shrinkage

        return plot_shrinkage(self.subjects, f"Coefficients of {self.outcome}, for each {self.group}")

    def __rich__(self) -> RenderableType:
        table = self.coefficients
        max_error = table.groupby("term")["error"].transform("max")
        texts = [
            _format_interval(*numbers)
            for numbers in zip(table["estimate"], table["lower"], table["upper"], max_error, strict=True)
        ]
        wide_table = table.assign(text=texts).pivot(index="term", columns="approach", values="text")
        wide_table = wide_table.reindex(
            index=table["term"].unique(), columns=table["approach"].unique()
        ).reset_index()
        title = f"Coefficients of {self.outcome}, with 95% intervals"
        return Stack(
            display.build_rich_table(title, wide_table, 1),
            Text(),
            *display.build_bullet_list("Notes", self.notes),
        )

    def __repr__(self) -> str:
        return display.render_text(self).rstrip()


def compute_shrinkage(
    posterior: Posterior, outcome: str | None = None, group: str | None = None
) -> ShrinkageResult:
    response = _select_gaussian_response(posterior.design, outcome)
    analysis = _ShrinkageAnalysis(
        posterior, response, _select_subject_group(posterior.design, response, group)
    )
    return ShrinkageResult(
        response.name,
        analysis.group.name,
        analysis.tabulate_coefficients(),
        analysis.tabulate_subjects(),
        tuple(analysis.iterate_notes()),
    )


def _select_gaussian_response(design: Design, outcome: str | None) -> Response:
    responses = {response.name: response for response in design.responses}
    gaussian_names = [
        name
        for name, response in responses.items()
        if response.family.has_gaussian_residual
        and len(response.predictors) == 1
        and set(response.data) <= {"known_sd"}
    ]
    if not responses:
        raise ModelError("shrinkage: the model has no [[outcome]]. Use effects() for its frailties.")
    if outcome is not None and outcome not in responses:
        raise ModelError(
            f"There is no outcome '{outcome}'.{format_suggestion(outcome, responses)} "
            f"The outcomes are {', '.join(responses)}."
        )
    if not gaussian_names or outcome not in (None, *gaussian_names):
        raise ModelError(
            "Pooled and separate fits are by least squares, which needs a gaussian outcome with no censoring or "
            f"truncation. '{outcome or next(iter(responses))}' is not one. Use effects() for its subjects."
        )
    if outcome is None and len(gaussian_names) > 1:
        raise ModelError(f"Choose one of {', '.join(gaussian_names)}, as in outcome='{gaussian_names[0]}'.")
    response = responses[outcome or gaussian_names[0]]
    if response.residual or response.has_residual_process:
        raise ModelError(
            f"Pooled and separate fits assume independent residuals, and '{response.name}' has the key residual."
        )
    return response


def _select_subject_group(design: Design, response: Response, name: str | None) -> Group:
    """Return the group `name`. The default is the subject's group, or else the group with the most levels."""
    groups = {group_name: design.groups[group_name] for group_name in response.predictors[0].loadings}
    groups = {group_name: group for group_name, group in groups.items() if group.kind == "group"}
    if not groups:
        raise ModelError(f"'{response.name}' has no subject effects. Add a group, such as (1 + time | id).")
    if name is None:
        return max(
            groups.values(),
            key=lambda group: (set(group.columns) == set(design.roles.subject), len(group.labels)),
        )
    if name not in groups:
        raise ModelError(f"'{response.name}' has no group '{name}'. Its groups are {', '.join(groups)}.")
    return groups[name]


class _ShrinkageAnalysis:
    """The pooled, separate and hierarchical estimates of one response."""

    def __init__(self, posterior: Posterior, response: Response, group: Group) -> None:
        self.posterior, self.response, self.group = posterior, response, group
        self.predictor = predictor = response.predictors[0]
        self.level_index = group.level[response.table][response.records]
        self.is_observed = is_observed = ~np.isnan(response.y)
        self.measurement_counts = np.bincount(self.level_index[is_observed], minlength=len(group.labels))
        self.draws = posterior.samples.values[..., predictor.coefficients]
        self.is_free = posterior.samples.is_free[predictor.coefficients]

        self.weight = 1 / response.data.get("known_sd", np.ones(len(is_observed)))[is_observed, None]
        self.x, self.z = (
            matrix[is_observed] * self.weight
            for matrix in (predictor.matrix, self._get_loading_matrix(predictor))
        )
        self.y = (response.y - predictor.offset)[is_observed] * self.weight[:, 0]
        self.regressions = SubjectRegressions(self.z, self.level_index[is_observed], len(group.labels))
        x, y = self.x[:, self.is_free], self.y - self.x[:, ~self.is_free] @ self.draws[0, 0, ~self.is_free]
        self._check_estimable(x)
        self.two_stage = TwoStageRegression(self.regressions, x, y)
        self.estimates = {
            POOLED: fit_pooled(x, y),
            PLAIN: self.two_stage.estimate_coefficients(weighted=False),
            WEIGHTED: self.two_stage.estimate_coefficients(weighted=True),
        }

    def _get_loading_matrix(self, predictor: Predictor) -> FloatArray:
        return predictor.loadings[self.group.name].matrix

    def _check_estimable(self, x: FloatArray) -> None:
        name, effect_count = self.response.name, self.z.shape[1]
        if not self.regressions.is_full_rank.any():
            raise ModelError(
                f"No level of '{self.group.name}' has measurements of '{name}' that identify its {effect_count} "
                "effects, so there are no separate fits. Use effects() for the hierarchical ones."
            )
        column_norms = np.linalg.norm(x, axis=0)
        if (
            not column_norms.size
            or not column_norms.all()
            or np.linalg.matrix_rank(x / column_norms) < len(column_norms)
        ):
            raise ModelError(
                f"The values of '{name}' alone do not determine its coefficients, or it has none to estimate. "
                "Fit it by itself, with no shared terms."
            )

    def tabulate_coefficients(self) -> pd.DataFrame:
        design = self.posterior.design
        terms = [design.coefficients[index].term for index in self.predictor.coefficients[self.is_free]]
        tables = {name: _tabulate_estimates(estimates) for name, estimates in self.estimates.items()}
        tables[HIERARCHICAL] = _summarize_posterior(self.draws[..., self.is_free].reshape(-1, len(terms)))
        frames = [table.assign(term=terms, approach=name) for name, table in tables.items()]
        table = pd.concat(frames).sort_index(kind="stable").reset_index(drop=True)
        return table[["term", "approach", "estimate", "error", "lower", "upper"]]

    @cached_property
    def outer_levels(self) -> dict[str, np.ndarray]:
        """For each other group in which subjects are nested, such as a site, the level index of each subject."""
        outer_levels = {}
        for name in self.predictor.loadings:
            group = self.posterior.design.groups[name]
            level_index, subject_levels = (
                group.level[self.response.table][self.response.records],
                np.zeros_like(self.measurement_counts),
            )
            subject_levels[self.level_index] = level_index
            if (
                group is not self.group
                and group.kind == "group"
                and (subject_levels[self.level_index] == level_index).all()
            ):
                outer_levels[name] = subject_levels
        return outer_levels

    def _stack_columns(self, predictor: Predictor) -> FloatArray:
        return np.hstack([predictor.matrix, *(predictor.loadings[name].matrix for name in self.outer_levels)])

    def _compute_contributions(self) -> tuple[np.ndarray, FloatArray]:
        """Return a mask of the absorbed columns of `_stack_columns`, and their contributions.

        The contributions, of shape (subjects, effects, columns), are what a unit coefficient of each column adds
        to each subject's coefficients.
        """
        columns = self._stack_columns(self.predictor)[self.is_observed] * self.weight
        is_absorbed, contributions = (
            self.regressions.find_absorbed_columns(columns),
            self.regressions.compute_coefficients(columns),
        )
        contributions[~self.regressions.is_full_rank] = np.nan
        levels, first_indices = np.unique(self.level_index, return_index=True)
        is_rank_deficient = ~self.regressions.is_full_rank[levels]
        if is_rank_deficient.any():
            contributions[levels[is_rank_deficient]] = self._compute_contributions_at_donor_times(
                first_indices[is_rank_deficient]
            )
        return is_absorbed, contributions * is_absorbed

    def _compute_contributions_at_donor_times(self, observation_indices: np.ndarray) -> FloatArray:
        """Return the contributions of rank-deficient subjects, each given by one of `observation_indices`.

        A subject with one measurement still has its arm's slope. That is computed from the subject's constant
        covariates and the time-varying covariates of a full-rank subject, the donor.
        """
        design, effect_count = self.posterior.design, self.z.shape[1]
        frame = design.records[self.response.table].frame.iloc[self.response.records]
        donor_rows = np.flatnonzero(
            self.regressions.subject_index
            == np.argmax(self.regressions.is_full_rank * self.measurement_counts)
        )
        donor_observations = np.flatnonzero(self.is_observed)[
            donor_rows[qr(self.z[donor_rows].T, mode="r", pivoting=True)[1][:effect_count]]
        ]
        rows = frame.iloc[np.repeat(observation_indices, effect_count)].reset_index(drop=True)
        for name in frame.columns[frame.groupby(self.level_index).nunique().max() > 1]:
            rows[name] = (
                frame[name].iloc[np.tile(donor_observations, len(observation_indices))].reset_index(drop=True)
            )
        predictor = design.encode(self.response.name, rows)[0]
        regressions = SubjectRegressions(
            self._get_loading_matrix(predictor),
            np.repeat(np.arange(len(observation_indices)), effect_count),
            len(observation_indices),
        )
        return np.where(
            regressions.is_full_rank[:, None, None],
            regressions.compute_coefficients(self._stack_columns(predictor)),
            np.nan,
        )

    def _get_effect_draws(self, name: str) -> FloatArray:
        draws = self.posterior.samples.effects[name][..., self.predictor.loadings[name].effects]
        return draws.reshape(-1, *draws.shape[2:])

    def _insert_fixed_coefficients(self, estimates: LeastSquaresEstimates) -> FloatArray:
        coefficients = self.draws[0, 0].copy()
        coefficients[self.is_free] = estimates.estimate
        return coefficients

    def _compute_hierarchical_draws(self, contributions: FloatArray) -> FloatArray:
        """Return draws of each subject's coefficients: the population value at its covariates plus all its effects."""
        column_offset = self.x.shape[1]
        coefficients = self.draws[:, self.posterior.samples.effect_draw_indices].reshape(-1, column_offset)
        draws = self._get_effect_draws(self.group.name) + np.tensordot(
            coefficients, contributions[..., :column_offset], (1, 2)
        )
        for name, level_index in self.outer_levels.items():
            effects = self._get_effect_draws(name)[:, level_index]
            draws += np.einsum(
                "dsk,sak->dsa", effects, contributions[..., column_offset : column_offset + effects.shape[2]]
            )
            column_offset += effects.shape[2]
        return draws.reshape(len(draws), -1)

    def tabulate_subjects(self) -> pd.DataFrame:
        (is_absorbed, contributions), column_count = self._compute_contributions(), self.x.shape[1]
        is_common = ~is_absorbed[:column_count]
        partial_residuals = (
            self.y - self.x[:, is_common] @ self._insert_fixed_coefficients(self.estimates[PLAIN])[is_common]
        )
        rank_mask = np.where(self.regressions.is_full_rank, 1, np.nan)[:, None]
        sd = 1.0 if "known_sd" in self.response.data else self.two_stage.residual_sd
        terms = [self.group.effects[index].term for index in self.predictor.loadings[self.group.name].effects]
        hierarchical = _summarize_posterior(self._compute_hierarchical_draws(contributions))
        table = pd.DataFrame(
            {
                "term": np.tile(terms, len(contributions)),
                "measurements": np.repeat(self.measurement_counts, len(terms)),
                "pooled": (
                    contributions[..., :column_count]
                    @ self._insert_fixed_coefficients(self.estimates[POOLED])
                ).ravel(),
                "separate": (
                    rank_mask * self.regressions.compute_coefficients(partial_residuals[:, None])[..., 0]
                ).ravel(),
                "separate_error": sd * np.sqrt(rank_mask * self.regressions.variances).ravel(),
            }
        ).join(hierarchical.rename(columns={"estimate": "hierarchical", "error": "hierarchical_error"}))
        return prepend_labels(
            self.group.labels.iloc[np.repeat(np.arange(len(contributions)), len(terms))], table
        )

    def iterate_notes(self) -> Iterator[str]:
        is_full_rank, name = self.regressions.is_full_rank, self.group.name
        yield "The pooled fit treats all measurements as independent, so its intervals are not valid."
        yield (
            f"{is_full_rank.sum():,} of the {len(is_full_rank):,} levels of '{name}' have a separate fit. The "
            "weights are the precisions of their estimates, and the intervals come from the variance between them."
        )
        if deficient_count := (~is_full_rank).sum():
            yield (
                f"{deficient_count:,} {'has' if deficient_count == 1 else 'have'} too few distinct measurements "
                f"for one ({self.measurement_counts[~is_full_rank].sum():,} in all). They are in the pooled and "
                "hierarchical fits, and not in the averages."
            )
        terms = np.array(
            [self.posterior.design.coefficients[index].term for index in self.predictor.coefficients]
        )
        if len(common_terms := terms[~self.regressions.find_absorbed_columns(self.x)]):
            yield f"The separate fits have these in common, since '{name}' has no such effect: {', '.join(common_terms)}."
        if other_groups := [group_name for group_name in self.predictor.loadings if group_name != name]:
            yield f"The intervals of the pooled and separate fits take no account of {', '.join(other_groups)}."
        if not self.posterior.converged:
            yield "The hierarchical fit has NOT converged."


def _tabulate_estimates(estimates: LeastSquaresEstimates) -> pd.DataFrame:
    bounds = {
        "lower": estimates.estimate - estimates.half_width,
        "upper": estimates.estimate + estimates.half_width,
    }
    return pd.DataFrame({"estimate": estimates.estimate, "error": estimates.standard_error, **bounds})


def _summarize_posterior(draws: FloatArray) -> pd.DataFrame:
    lower, upper = np.quantile(draws, [0.025, 0.975], axis=0)
    moments = {"estimate": draws.mean(axis=0), "error": draws.std(axis=0, ddof=1)}
    return pd.DataFrame({**moments, "lower": lower, "upper": upper})


def _format_interval(estimate: float, lower: float, upper: float, max_error: float) -> str:
    if np.isnan(estimate):
        return "not estimable"
    estimate_text, lower_text, upper_text = (
        display.format_estimate(value, max_error) for value in (estimate, lower, upper)
    )
    return estimate_text if np.isnan(lower) else f"{estimate_text} ({lower_text}, {upper_text})"
