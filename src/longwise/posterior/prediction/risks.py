"""Dynamic prediction: each subject's risks and outcomes after a landmark, given its history up to it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.encoding.scope import format_count, format_level
from longwise.errors import ModelError, format_suggestion
from longwise.model.events import select_row_effects
from longwise.model.structure import MAIN
from longwise.posterior.prediction.chunks import DesignChunk
from longwise.posterior.prediction.incidence import (
    NODE_COUNT,
    compute_step_hazards,
    integrate_incidence,
    list_risk_outputs,
    make_curve_horizons,
    make_integration_grid,
)
from longwise.posterior.prediction.landmarks import LAST_MEASUREMENT, Landmark
from longwise.posterior.prediction.observed_values import get_observation_rows
from longwise.posterior.prediction.outcomes import compute_entries
from longwise.posterior.prediction.predict import Prediction
from longwise.posterior.prediction.summaries import SUMMARY_COLUMNS, split_categories, summarize_predictions
from longwise.posterior.prediction.trajectories import build_trajectory_design, explain_missing_trajectory
from longwise.posterior.result import Posterior
from longwise.simulation.effects import Effects

_BATCH_VALUES, _PAST_TIME_COUNT, _MAX_HORIZON_COUNT = 2_000_000, 12, 1000
_RESERVED_COLUMNS = (
    *("event", "quantity", "outcome", "subject_is", "landmark", "horizon", "time", "value", "note"),
    *("risk", "pareto_k", "refitted", *SUMMARY_COLUMNS),
)
_NOT_AT_RISK_NOTE = "this event, or one that prevents it, had occurred by the landmark"
_NO_COVARIATE_NOTE = "a covariate is missing, or at a level that the fit lacks"


class SubjectBatch(NamedTuple):
    """Some subjects of a chunk, with the effects of the chunk's levels."""

    rows: IntArray  # One for each subject, among all the rows.
    chunk_rows: IntArray  # The same rows, among those of `chunk`.
    frame: pd.DataFrame  # The covariates of each subject.
    chunk: DesignChunk
    effects: Effects


class RiskTables(NamedTuple):
    curves: pd.DataFrame  # The risks at the requested horizons and on an even grid.
    trajectories: pd.DataFrame  # The outcomes before and after the landmark.
    measurements: pd.DataFrame  # The values up to the landmark.


def validate_times(name: str, times: float | Sequence[float], *, allow_zero: bool = False) -> FloatArray:
    """Return `times` as a sorted array of distinct numbers."""
    array = np.atleast_1d(np.asarray(times, object))
    is_numeric = all(
        isinstance(time, int | float | np.number) and not isinstance(time, bool) for time in array
    )
    values = np.unique(array.astype(float)) if is_numeric else np.empty(0)
    is_valid = np.isfinite(values) & (values >= 0 if allow_zero else values > 0)
    if not (0 < len(values) <= _MAX_HORIZON_COUNT and is_valid.all()):
        raise ModelError(
            f"{name} must be a number {'of at least' if allow_zero else 'above'} 0, or a list of at most "
            f"{_MAX_HORIZON_COUNT:,} such numbers, not {times!r}."
        )
    return values


class RiskPredictor:
    """The constructor validates the input. The parameters are those of `Fit.predict_risk`."""

    def __init__(
        self,
        posterior: Posterior,
        data: Any = None,
        *,
        horizon: float | Sequence[float],
        landmark: Landmark = LAST_MEASUREMENT,
        ids: Any = None,
        kind: str = "mean",
        units: Mapping[str, Any] | None = None,
        subjects: str = "known",
        draws: int = 1000,
        seed: int = 0,
    ) -> None:
        if not posterior.design.events:
            raise ModelError(
                "The model has no [[event]], so it has no risk. For its outcomes after a landmark, use predict "
                "with landmark and without horizon."
            )
        posterior.prepared_model.require_complete_data("Risk prediction")
        self.horizons, self._kind = validate_times("horizon", horizon), kind
        self.prediction = Prediction(
            posterior,
            data,
            landmark=LAST_MEASUREMENT if landmark is None else landmark,
            kind=kind,
            units=units,
            subjects=subjects,
            draws=draws,
            seed=seed,
        )
        self.inputs = inputs = self.prediction.inputs
        assert inputs.landmarks is not None
        assert inputs.correspondence
        assert inputs.correspondence.follow_up
        self._design, self._landmarks = inputs.design, inputs.landmarks
        self.follow_up = inputs.correspondence.follow_up
        self.row_mask = self._select_ids(ids)
        self._is_subject_row = np.isin(
            np.arange(len(self.row_mask)), np.unique(inputs.subject_index, return_index=True)[1]
        )
        # A covariate is constant within a subject, but may be missing in some of its rows.
        self._subject_frame = inputs.design.records[MAIN].frame.groupby(inputs.subject_index).first()
        self.curve_horizons = make_curve_horizons(self.horizons)
        self._grid = make_integration_grid(
            self._design, self.curve_horizons, float(self._landmarks[self.row_mask].min())
        )
        self.outputs = list_risk_outputs(self._design, self.follow_up.competitors)
        self.warnings = [*inputs.warnings, *self._list_extrapolations(posterior)]

    def _select_ids(self, ids: Any) -> BoolArray:
        """Return a mask of the rows of the subjects in `ids`. A subject of several columns is a tuple or `a:b`."""
        scope, columns = self.inputs.scope, self._design.roles.subject
        if ids is None:
            return np.ones(len(scope), bool)
        parts = [scope.read_ids(name).astype(str) for name in columns] or [
            pd.Series(scope.row + 1).astype(str)
        ]
        labels = parts[0].str.cat(parts[1:], sep=":") if parts[1:] else parts[0]
        is_single = np.ndim(np.asarray(ids, object)) == 0 or (len(columns) > 1 and isinstance(ids, tuple))
        requested = [
            ":".join(map(format_level, key if isinstance(key, tuple) else (key,)))
            for key in ([ids] if is_single else ids)
        ]
        available = set(labels)
        for label in (label for label in requested if label not in available):
            raise ModelError(
                f"ids: {scope.table.name} has no subject '{label}'.{format_suggestion(label, available)}"
            )
        if not requested:
            raise ModelError("ids is empty. Omit it to predict every subject.")
        return labels.isin(requested).to_numpy()

    def _list_extrapolations(self, posterior: Posterior) -> Iterator[str]:
        follow_up_end = max(event.stop.max() for event in posterior.design.events)
        end_times = self._landmarks[self.row_mask & self._is_subject_row] + self.horizons[-1]
        if count := np.count_nonzero(end_times > follow_up_end):
            yield (
                f"For {format_count(count, 'subject')} the horizon ends after the fit's longest follow-up, "
                f"{follow_up_end:g}, so the hazard is extrapolated."
            )

    def iterate_batches(self, row_mask: BoolArray) -> Iterator[SubjectBatch]:
        batch_size = max(_BATCH_VALUES // (len(self.prediction.draws) * len(self._grid) * NODE_COUNT), 1)
        for chunk, effects in self.prediction.iterate_effects(row_mask):
            rows = chunk.record_indices[MAIN]
            chunk_rows = np.flatnonzero(self._is_subject_row[rows])
            for start in range(0, len(chunk_rows), batch_size):
                selected = chunk_rows[start : start + batch_size]
                frame = self._subject_frame.iloc[self.inputs.subject_index[rows[selected]]]
                yield SubjectBatch(rows[selected], selected, frame, chunk, effects)

    def compute_risks(self, batch: SubjectBatch, horizons: FloatArray) -> dict[tuple[str, str], FloatArray]:
        """Return (draws, subjects, horizons) for each key of `outputs`. It is NaN for a subject not at risk."""
        design, steps = self._design, np.searchsorted(self._grid, horizons) - 1
        step_hazards = compute_step_hazards(
            design,
            batch.frame,
            self._landmarks[batch.rows, None] + self._grid,
            self.prediction.draws.values.coefficients,
            select_row_effects(batch.chunk.design, batch.chunk_rows, batch.effects),
        )
        return {
            (label, quantity): np.where(
                self._find_rows_at_risk(names, batch.rows)[:, None],
                integrate_incidence(step_hazards, self.follow_up.competitors, names, quantity)[..., steps],
                np.nan,
            )
            for (label, quantity), names in self.outputs.items()
        }

    def _find_rows_at_risk(self, names: list[str], rows: IntArray) -> BoolArray:
        return np.all([self.follow_up.is_at_risk[name][rows] for name in names], axis=0)

    def build_labels(self, rows: IntArray) -> pd.DataFrame:
        """Return the ids of the subjects of `rows`. Without a subject role, the id is the row's number."""
        ids = {
            f"{name} (data)" if name in _RESERVED_COLUMNS else name: self.inputs.scope.read_ids(
                name
            ).array.take(rows)
            for name in self._design.roles.subject
        }
        return pd.DataFrame(ids or {"row": rows + 1})

    def _tabulate_draws(
        self,
        keys: Mapping[str, str],
        rows: IntArray,
        horizons: FloatArray,
        values: FloatArray,
        notes: np.ndarray,
    ) -> pd.DataFrame:
        """Summarize `values`, (draws, subjects * horizons). `horizons` is (subjects, horizons), or broadcasts to it."""
        repeated_rows = np.repeat(rows, horizons.shape[-1])
        landmarks, summary = self._landmarks[repeated_rows], summarize_predictions(values)
        horizons = np.broadcast_to(horizons, (len(rows), horizons.shape[-1])).ravel()
        notes = np.repeat(notes, len(horizons) // len(rows))
        columns = {
            **keys,
            "subject_is": self.inputs.subject_status[repeated_rows],
            "landmark": landmarks,
            "horizon": horizons,
            "time": landmarks + horizons,
            **summary,
            "note": np.where((notes == "") & np.isnan(summary["mean"]), _NO_COVARIATE_NOTE, notes),
        }
        return pd.concat([self.build_labels(repeated_rows), pd.DataFrame(columns)], axis=1)

    def _iterate_risk_tables(self, batch: SubjectBatch) -> Iterator[pd.DataFrame]:
        for (label, quantity), values in self.compute_risks(batch, self.curve_horizons).items():
            notes = np.where(
                self._find_rows_at_risk(self.outputs[label, quantity], batch.rows), "", _NOT_AT_RISK_NOTE
            )
            yield self._tabulate_draws(
                {"event": label, "quantity": quantity},
                batch.rows,
                self.curve_horizons,
                values.reshape(len(values), -1),
                notes,
            )

    def _iterate_trajectory_tables(self, batch: SubjectBatch, indices: list[int]) -> Iterator[pd.DataFrame]:
        rows, landmarks = batch.rows, self._landmarks[batch.rows, None]
        first_time = np.nanmin(np.append(self.inputs.times, self._grid[-1] + landmarks.max()))
        past = (
            np.linspace(first_time, np.maximum(landmarks[:, 0], first_time), _PAST_TIME_COUNT, axis=1)
            - landmarks
        )
        horizons = np.hstack([past, np.tile(self.curve_horizons, (len(rows), 1))])
        subject_index = self.inputs.subject_index[batch.chunk.record_indices[MAIN]]
        values = replace(self.prediction.draws.values, residual_correlation=())
        terminal_names = [event.name for event in self._design.events if event.is_terminal]
        is_alive = np.ones(len(rows), bool) & self._find_rows_at_risk(terminal_names, rows)
        for index in indices:
            design = build_trajectory_design(
                batch.chunk.design, index, batch.chunk_rows, batch.frame, subject_index, landmarks + horizons
            )
            response = design.responses[index]
            is_valid = np.isfinite(
                [*(predictor.offset for predictor in response.predictors), *response.data.values()]
            )
            is_valid = is_valid.all(axis=0) & (is_alive[:, None] | (horizons <= 0)).ravel()
            rng = self.prediction.rng if self._kind == "draw" else None
            entries = compute_entries(design, values, batch.effects, [index], rng)[index]
            for name, draws in split_categories(response, entries).items():
                notes = np.where(is_alive, "", _NOT_AT_RISK_NOTE)
                yield self._tabulate_draws(
                    {"outcome": name}, rows, horizons, np.where(is_valid, draws, np.nan), notes
                )

    def _select_trajectory_responses(self) -> Iterator[int]:
        inputs = self.inputs
        assert inputs.correspondence
        for index, response in self._design.analysis_responses.items():
            reason = explain_missing_trajectory(
                inputs.fitted, inputs.fitted.responses[index], inputs.correspondence.fitted_subject
            ) or explain_missing_trajectory(self._design, response, inputs.subject_index)
            if reason:
                self.warnings.append(
                    f"{response.name} is not predicted between visits, since {reason}. Give its future rows to "
                    "predict, with landmark."
                )
            else:
                yield index

    def _tabulate_measurements(self, indices: list[int]) -> pd.DataFrame:
        """Return the values up to the landmark of the responses at `indices`, those in the fit included."""
        inputs, tables = self.inputs, []
        assert inputs.correspondence
        subject = inputs.correspondence.subject
        subject_rows = (
            pd.Series(np.flatnonzero(self.row_mask), subject[self.row_mask]).groupby(level=0).first()
        )
        fitted_times, new_times = np.split(inputs.times, [len(inputs.fitted_scope)])
        sources = (
            (inputs.fitted, inputs.correspondence.fitted_subject, fitted_times),
            (self._design, subject, new_times),
        )
        for design, source_subject, times in sources:
            for response in (design.responses[index] for index in indices):
                rows = get_observation_rows(design, response)
                mask = ~np.isnan(response.y) & np.isin(source_subject[rows], subject_rows.index)
                labels = self.build_labels(subject_rows[source_subject[rows[mask]]].to_numpy())
                tables.append(
                    labels.assign(outcome=response.name, time=times[rows[mask]], value=response.y[mask])
                )
        return _concatenate_tables(tables).drop_duplicates(ignore_index=True)

    def build_tables(self) -> RiskTables:
        indices = list(self._select_trajectory_responses())
        curves, trajectories = list[pd.DataFrame](), list[pd.DataFrame]()
        with threadpool_limits(1):
            for batch in self.iterate_batches(self.row_mask):
                curves += self._iterate_risk_tables(batch)
                trajectories += self._iterate_trajectory_tables(batch, indices)
        return RiskTables(
            _concatenate_tables(curves),
            _concatenate_tables(trajectories),
            self._tabulate_measurements(indices),
        )


def _concatenate_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
