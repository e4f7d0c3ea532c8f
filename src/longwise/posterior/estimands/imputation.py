"""Multiple imputation of missing unit-level values, given the random effects, the totals and the enrolment rules."""

import numpy as np
import pandas as pd

from longwise import limits
from longwise.arrays import FloatArray, expand_segments
from longwise.design import Design
from longwise.errors import LimitError, ModelError, format_suggestion
from longwise.inference.conditional.residuals import condition_on_residuals
from longwise.model.constraints import build_latent_counts
from longwise.model.parameters import ParameterValues
from longwise.model.predictors import compute_linear_predictors, index_entries
from longwise.posterior.estimands.subjects import get_stored_draw
from longwise.posterior.result import Posterior
from longwise.simulation.effects import Effects
from longwise.simulation.outcomes import draw_outcomes, get_family_arguments


class Imputer:
    def __init__(self, design: Design) -> None:
        self.design = design
        self.entries = [index_entries(design, response) for response in design.responses]
        self.observed_values = [
            response.y[response_entries.observation_index]
            for response, response_entries in zip(design.responses, self.entries, strict=True)
        ]
        self.count_response_indices = [
            response_index
            for response_index, response in enumerate(design.responses)
            if response.family.is_additive and not response.data
        ]
        missing_observations = [
            (
                design.responses[response_index],
                self.entries[response_index].observation_index[
                    np.isnan(self.observed_values[response_index])
                ],
            )
            for response_index in self.count_response_indices
        ]
        remainders = np.concatenate(
            [
                np.empty(0, np.int64),
                *(response.remainder[indices] for response, indices in missing_observations),
            ]
        )
        count_constraints = np.concatenate(
            [
                np.empty(0, np.int64),
                *(response.constraint_index[indices] for response, indices in missing_observations),
            ]
        )
        self.latent_counts = build_latent_counts(design, remainders, count_constraints)

    def impute_responses(
        self, values: ParameterValues, effects: Effects, rng: np.random.Generator
    ) -> list[FloatArray]:
        """Return, for each response, the value of each entry: the observed value, or else a conditional draw."""
        etas = compute_linear_predictors(self.design, values, effects)
        completed = [observed.copy() for observed in self.observed_values]
        rates = [
            np.exp(etas[response_index][0][np.isnan(self.observed_values[response_index])])
            for response_index in self.count_response_indices
        ]
        sampled_counts = self.latent_counts.sample_counts(np.concatenate([np.empty(0), *rates]), rng)
        for response_index, sampled in zip(
            self.count_response_indices,
            np.split(sampled_counts, np.cumsum([len(rate) for rate in rates], dtype=int)),
            strict=False,
        ):
            completed[response_index][np.isnan(self.observed_values[response_index])] = sampled
        for response_index, response in enumerate(self.design.responses):
            if response_index not in self.count_response_indices and response.table:
                sampled_values = response.family.draw_samples(
                    rng,
                    etas[response_index],
                    *get_family_arguments(
                        response, values.family[response_index], self.entries[response_index]
                    ),
                )
                completed[response_index] = np.where(
                    np.isnan(self.observed_values[response_index]),
                    sampled_values,
                    self.observed_values[response_index],
                )
        if members := [index for members in self.design.correlated_residuals for index in members]:
            joint = draw_outcomes(self.design, values, etas, rng, members, censor=False)
            for index, conditional in condition_on_residuals(self.design, values, joint).items():
                completed[index] = np.where(
                    np.isnan(self.observed_values[index]), conditional, self.observed_values[index]
                )
        return completed


def build_imputations(
    posterior: Posterior, count: int = 20, units: str | None = None, seed: int | None = None
) -> pd.DataFrame:
    """Return `count` completed copies of the table `units`, concatenated. Each uses a different posterior draw."""
    design, samples = posterior.design, posterior.samples
    table_name = _select_unit_table(design, units)
    chain_count = len(samples.values)
    draw_count = len(samples.effect_draw_indices) if samples.effects else samples.values.shape[1]
    limits.validate_integer("count", count, 1, chain_count * draw_count)
    if seed is not None:
        limits.validate_integer("seed", seed, 0, limits.MAX_SEED)
    unit_frame = _build_unit_frame(design, table_name)
    if count * unit_frame.size > limits.MAX_TABLE_CELLS:
        raise LimitError(
            f"{count} imputations exceed the limit of {limits.MAX_TABLE_CELLS:,} cells. Reduce `count`."
        )
    imputer, rng = Imputer(design), np.random.default_rng(samples.settings.seed if seed is None else seed)
    copies = []
    for imputation_number, draw_index in enumerate(np.arange(count) * (chain_count * draw_count) // count, 1):
        completed = imputer.impute_responses(
            *get_stored_draw(posterior, *divmod(int(draw_index), draw_count)), rng
        )
        columns: dict[str, FloatArray] = {}
        for response, response_entries, values in zip(
            design.responses, imputer.entries, completed, strict=True
        ):
            if response.table == table_name:
                original_values = (
                    unit_frame[response.outcome].to_numpy(float, copy=True)
                    if response.outcome in unit_frame
                    else np.full(len(unit_frame), np.nan)
                )
                columns.setdefault(response.outcome, original_values)[response_entries.unit_index] = values
        copies.append(pd.DataFrame({"imputation": imputation_number, **unit_frame, **columns}))
    return pd.concat(copies, ignore_index=True)


def _select_unit_table(design: Design, units: str | None) -> str:
    names = list(design.model.units)
    if not names:
        raise ModelError("This model has no [units], so there are no unlisted units to impute.")
    if units is None and len(names) == 1:
        return names[0]
    if units not in names:
        raise ModelError(f"units must be one of {', '.join(names)}.{format_suggestion(str(units), names)}")
    return str(units)


def _build_unit_frame(design: Design, table_name: str) -> pd.DataFrame:
    """Return one row per unit, listed or unlisted, with its visit's ids and the unit table's columns."""
    records = design.records[table_name]
    record_index = expand_segments(records.size)[0]
    names = dict.fromkeys(
        [*design.model.units[table_name].within, table_name, *design.used_columns[table_name]]
    )
    frame = (
        records.frame[[column for column in names if column in records.frame]]
        .iloc[record_index]
        .reset_index(drop=True)
    )
    return frame.assign(listed=~records.unlisted[record_index])
