"""Predictions for the fitted rows or for new data, computed in chunks so that memory use is bounded."""

from collections.abc import Iterator, Mapping
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from longwise import limits
from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design import Design
from longwise.errors import LimitError, ModelError
from longwise.model.predictors import index_entries
from longwise.model.structure import MAIN, Response
from longwise.posterior.draws import DrawSubset, make_rng, select_posterior_draws
from longwise.posterior.prediction.chunks import (
    DesignChunk,
    estimate_row_costs,
    make_chunk,
    select_rows,
    split_chunk,
)
from longwise.posterior.prediction.inputs import PredictionInputs
from longwise.posterior.prediction.landmarks import Landmark
from longwise.posterior.prediction.new_data import (
    LevelMatch,
)
from longwise.posterior.prediction.outcomes import OutcomePredictor
from longwise.posterior.prediction.summaries import (
    SUMMARY_COLUMNS,
    insert_results,
    split_categories,
    summarize_predictions,
)
from longwise.posterior.prediction.totals import list_total_columns
from longwise.posterior.prediction.updating import (
    EffectUpdater,
    EffectUpdates,
    UpdateSampler,
)
from longwise.posterior.result import Posterior
from longwise.simulation.effects import Effects

PREDICTION_KINDS = ("mean", "draw")
_CHUNK_VALUES, _CHUNKS_PER_BATCH, _RAW_CHUNK_ROWS = 4_000_000, 16, 500_000
_RESERVED_COLUMNS = ("outcome", "row", "subject_is", "draw", "value", "note", *SUMMARY_COLUMNS)
_NO_PREDICTOR_NOTE = "a covariate is missing, or at a level at which this outcome had no values"
_NO_TOTAL_NOTE = "the number of units, or a covariate of one of them, is missing"


class OutputLines(NamedTuple):
    """The lines of the result for one outcome or total."""

    outcome: str
    table: str
    records: IntArray  # Indices in `table`, in the full design.
    notes: np.ndarray


class Prediction:
    """The constructor validates the input. docs/prediction.md describes the options."""

    def __init__(
        self,
        posterior: Posterior,
        data: Any = None,
        *,
        units: Mapping[str, Any] | None = None,
        kind: str = "mean",
        subjects: str = "known",
        landmark: Landmark = None,
        summary: bool = True,
        draws: int = 1000,
        seed: int = 0,
    ) -> None:
        if kind not in PREDICTION_KINDS:
            raise ModelError(f"kind must be {' or '.join(PREDICTION_KINDS)}, not {kind!r}.")
        draw_count = limits.validate_integer("draws", draws, 2, limits.MAX_DRAWS)
        self._is_summary, self.rng = summary, make_rng(seed)
        self.inputs = inputs = PredictionInputs(posterior.prepared_model, data, units, subjects, landmark)
        self._design, self._tables, self.warnings = inputs.design, inputs.table_names, inputs.warnings
        # Imputed values then predict themselves.
        self._is_known_fit = subjects == "known" and not inputs.is_new_data
        self._predictor = OutcomePredictor(inputs, kind, self.rng)
        self._updaters = self._predictor.make_updaters(inputs)
        needs_effects = any(map(_uses_stored_effects, inputs.matches.values())) or any(
            updater.is_updated[updater.correspondence.is_known].any() for updater in self._updaters.values()
        )
        self.draws = select_posterior_draws(
            posterior.design, posterior.samples, draw_count, with_effects=needs_effects
        )

    def build_table(self) -> pd.DataFrame:
        value_count = sum(len(response.records) for response in self._design.responses) * len(self.draws)
        if not self._is_summary and value_count > limits.MAX_PREDICTED_VALUES:
            raise LimitError(
                f"{value_count:,} raw predictions are past the limit of {limits.MAX_PREDICTED_VALUES:,} in memory. Ask for "
                "fewer draws, or write them to a file with `longwise predict --raw`."
            )
        table = pd.concat(self.iterate_tables(), ignore_index=True)
        order = np.lexsort((table["row"], pd.factorize(table["outcome"])[0]))
        return table.take(order).reset_index(drop=True)

    def iterate_tables(self) -> Iterator[pd.DataFrame]:
        """Yield the table in parts: summaries by chunk of rows, and raw draws by batch of draws, since rows
        share effects.
        """
        if not self._design.responses:
            raise ModelError(
                "The model has events and no outcome. Predict its risks with fit.predict_risk, or with --horizon."
            )
        # The matrix products are small, so further BLAS threads would only add CPU time.
        with threadpool_limits(1):
            yield from self._iterate_summaries() if self._is_summary else self._iterate_raw_draws()

    def _iterate_summaries(self) -> Iterator[pd.DataFrame]:
        """A table has a fixed cost for each column, so one table holds the summaries of several chunks."""
        summaries = (
            [
                (lines, summarize_predictions(values))
                for lines, values in self._predict_chunk(chunk, self.draws, updates)
            ]
            for chunk, updates in self._iterate_chunks()
        )
        for batch in batched(summaries, _CHUNKS_PER_BATCH, strict=False):
            for parts in zip(*batch, strict=True):
                lines, columns = zip(*parts, strict=True)
                merged_lines = lines[0]._replace(
                    records=np.concatenate([part.records for part in lines]),
                    notes=np.concatenate([part.notes for part in lines]),
                )
                yield insert_results(
                    self._build_labels(merged_lines),
                    {name: np.concatenate([part[name] for part in columns]) for name in SUMMARY_COLUMNS},
                )

    def iterate_effects(self, row_mask: BoolArray) -> Iterator[tuple[DesignChunk, Effects]]:
        """Yield chunks of the subjects in `row_mask`, with their effects given the history up to the landmark."""
        for chunk, updates in self._iterate_chunks(row_mask):
            yield chunk, self._predictor.draw_effects(chunk, self.draws, updates)

    def _iterate_chunks(
        self, row_mask: BoolArray | None = None
    ) -> Iterator[tuple[DesignChunk, dict[str, EffectUpdates]]]:
        full_chunk = make_chunk(self._design, self.inputs.matches)
        all_rows = full_chunk.record_indices[MAIN]
        full_chunk = full_chunk if row_mask is None else select_rows(full_chunk, row_mask)
        rows = full_chunk.record_indices[MAIN]
        has_structure = any(response.residual for response in full_chunk.design.responses)
        block_index = (
            self.inputs.subject_index[rows]
            if self._design.constraint_count or self._updaters or has_structure or row_mask is not None
            else rows
        )
        costs = np.bincount(block_index, estimate_row_costs(full_chunk.design)) * len(self.draws)
        chunk_index = ((np.cumsum(costs) - costs) // _CHUNK_VALUES).astype(np.int64)[block_index]
        # A sampler has a fixed cost per draw, so one sampler serves a batch of several chunks.
        batch_index = chunk_index // _CHUNKS_PER_BATCH
        shared_updates = {
            key: self._draw_shared_levels(updater) if batch_index.any() or len(rows) < len(all_rows) else {}
            for key, updater in self._updaters.items()
        }
        for batch in split_chunk(full_chunk, batch_index):
            is_selected, updates = np.isin(all_rows, batch.record_indices[MAIN]), {}
            for key, updater in self._updaters.items():
                sampler = UpdateSampler(updater, is_selected, is_shared_given=bool(shared_updates[key]))
                updates[key] = sampler.draw_updates(self.draws, self.rng, shared_updates[key])
            for chunk in split_chunk(batch, chunk_index[is_selected[rows]]):
                yield chunk, updates

    def _draw_shared_levels(self, updater: EffectUpdater) -> EffectUpdates:
        """Draw the new levels that subjects share, such as a site, conditional on the values of all batches."""
        if not updater.has_new_shared_levels:
            return {}
        sampler = UpdateSampler(updater, updater.is_updated)
        return sampler.draw_updates(self.draws, self.rng, {}, shared_only=True)

    def _iterate_raw_draws(self) -> Iterator[pd.DataFrame]:
        full_chunk = make_chunk(self._design, self.inputs.matches)
        batch_size = max(int(_RAW_CHUNK_ROWS // estimate_row_costs(full_chunk.design).sum()), 1)
        samplers = {
            key: UpdateSampler(updater, updater.is_updated) for key, updater in self._updaters.items()
        }
        for start in range(0, len(self.draws), batch_size):
            draws = self.draws[start : start + batch_size]
            updates = {key: sampler.draw_updates(draws, self.rng, {}) for key, sampler in samplers.items()}
            for lines, values in self._predict_chunk(full_chunk, draws, updates):
                labels = self._build_labels(lines)
                repeated_labels = labels.take(np.repeat(np.arange(len(labels)), len(values)))
                draw_numbers = np.tile(start + 1 + np.arange(len(values)), len(labels))
                yield insert_results(repeated_labels, {"draw": draw_numbers, "value": values.T.ravel()})

    def _predict_chunk(
        self, chunk: DesignChunk, draws: DrawSubset, updates: Mapping[str, EffectUpdates]
    ) -> Iterator[tuple[OutputLines, FloatArray]]:
        """Yield, for each outcome and total, its lines and a (draws, lines) array."""
        design, record_indices = chunk.design, chunk.record_indices
        entry_values, summands = self._predictor.predict_entries(chunk, draws, updates)
        for response, response_values in zip(design.responses, entry_values, strict=True):
            outputs = split_categories(response, response_values) if response.table in self._tables else {}
            for name, values in outputs.items():
                records, entries = design.records[response.table], index_entries(design, response)
                is_listed, record_values = (
                    ~records.unlisted[entries.record_index],
                    np.full((len(draws), len(records)), np.nan),
                )
                record_values[:, entries.record_index[is_listed]] = values[:, is_listed]
                output_records = np.flatnonzero(
                    ~records.unlisted & _find_records_of_type(response, records.types, records.type)
                )
                if design.encoder.equations[response.name].spec.subject_level:
                    output_records = response.records
                for covariate in design.imputed_covariates:
                    if covariate.name == response.name and draws.imputed is not None and self._is_known_fit:
                        indices = covariate.value_index[record_indices[MAIN]]
                        record_values[:, indices >= 0] = draws.imputed[:, indices[indices >= 0]]
                notes = np.where(np.isin(output_records, response.records), "", _NO_PREDICTOR_NOTE)
                yield (
                    OutputLines(name, response.table, record_indices[response.table][output_records], notes),
                    record_values.take(output_records, axis=1),
                )
        for total in list_total_columns(design):
            if (table := design.responses[total.response_indices[0]].table) in self._tables:
                is_valid = (total.unit_counts >= 0) & self.inputs.has_unit_count[table][record_indices[MAIN]]
                yield (
                    OutputLines(
                        total.name, MAIN, record_indices[MAIN], np.where(is_valid, "", _NO_TOTAL_NOTE)
                    ),
                    np.where(
                        is_valid,
                        total.sum_by_row([summands[index] for index in total.response_indices]),
                        np.nan,
                    ),
                )

    def _build_labels(self, lines: OutputLines) -> pd.DataFrame:
        outcome, table, records, notes = lines
        design, rows = self._design, self._design.records[table].row[records]
        main_frame = design.records[MAIN].frame
        columns = {
            name: main_frame[name].array.take(rows)
            for name in _list_label_columns(design)
            if name in main_frame
        }
        for name in sorted(self._tables - {MAIN}):
            columns[name] = (
                design.records[name]
                .frame[name]
                .array.take(records if name == table else np.full(len(rows), -1), allow_fill=True)
            )
        columns = {
            f"{name} (data)" if name in _RESERVED_COLUMNS else name: column
            for name, column in columns.items()
        }
        return pd.DataFrame(
            {
                "outcome": outcome,
                "row": records + 1,
                **columns,
                "subject_is": self.inputs.subject_status[rows],
                "note": notes,
            }
        )


def _list_label_columns(design: Design) -> list[str]:
    """Return the id, time and covariate columns of the main table."""
    group_columns = (name for group in design.groups.values() for name in (*group.columns, group.time))
    within_columns = (name for units in design.model.units.values() for name in units.within)
    names = dict.fromkeys([*(design.subject or ()), *within_columns, *group_columns, *design.covariates])
    return [name for name in names if name not in design.model.units]


def _find_records_of_type(response: Response, types: tuple[str, ...], type_index: IntArray) -> BoolArray:
    names = np.array([f"{response.outcome}[{unit_type}]" for unit_type in types or ("",)], object)
    return (names == response.name)[type_index] | (response.name == response.outcome)


def _uses_stored_effects(match: LevelMatch) -> bool:
    adjacent_states = (match.states.previous_state, match.states.next_state) if match.states else ()
    return any((levels >= 0).any() for levels in (match.fitted_level, *adjacent_states))
