"""A model's arrays together with the specification, encoder and roles from which they were built."""

from dataclasses import dataclass, field
from typing import cast

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.encoding.encoder import Covariate, Encoder
from longwise.design.encoding.scope import Scope
from longwise.design.events.encoder import EventEncoder
from longwise.design.roles.roles import Roles
from longwise.model.structure import MAIN, Event, HazardQuadrature, HazardRows, ModelStructure, Predictor
from longwise.spec import Model


@dataclass(frozen=True, eq=False)
class Design(ModelStructure):
    """Adds what prediction, derived quantities and simulation need. No sampler reads these fields.

    `model` and `encoder` are None in an anonymized design, which is only sampled.
    """

    model: Model = field(default=cast("Model", None), repr=False)
    encoder: Encoder = field(default=cast("Encoder", None), repr=False)
    roles: Roles = field(default_factory=Roles)
    covariates: dict[str, Covariate] = field(default_factory=dict)  # by column
    coefficient_columns: tuple[tuple[str, ...], ...] = ()  # the columns that each coefficient's term uses
    # For each constraint, the index of its rule in `model.enrolled`.
    constraint_rules: IntArray = field(default_factory=lambda: np.empty(0, np.int64))
    # by table: the columns that a rebuild needs.
    used_columns: dict[str, list[str]] = field(default_factory=dict)
    event_encoders: dict[str, EventEncoder] = field(default_factory=dict, repr=False)  # by event name

    @property
    def subject(self) -> tuple[str, ...] | None:
        """The main table's columns that identify a subject."""
        return self.roles.subject or None

    def encode(self, response: str, frame: pd.DataFrame) -> tuple[Predictor, ...]:
        """Return the predictors of `response` on the rows of `frame`; see `Encoder.encode`."""
        return self.encoder.encode(response, frame)

    def encode_hazard(
        self, event: str, frame: pd.DataFrame, times: FloatArray, marker_frame: pd.DataFrame | None = None
    ) -> HazardRows:
        """Return the log hazard of `event` for the covariates of each row of `frame`.

        `times` is positive, with the shape (times,) or (rows, times). The clock's column in `frame` is not read.
        `marker_frame`, with the same rows, replaces `frame` in the outcomes' trajectories.
        """
        marker_scope = None if marker_frame is None else self._build_scope(marker_frame)
        return self.event_encoders[event].encode_hazard(
            self._build_scope(frame),
            np.arange(len(frame)),
            _broadcast_to_rows(times, frame),
            None,
            marker_scope,
        )

    def encode_cumulative_hazard(
        self,
        event: str,
        frame: pd.DataFrame,
        start: FloatArray | float,
        stop: FloatArray,
        node_count: int | None = None,
        marker_frame: pd.DataFrame | None = None,
    ) -> HazardQuadrature:
        """Return the integrals of the hazard over (start, stop], each (intervals,) or (rows, intervals).

        The default `node_count` is that of the fit, which suits an interval as long as the follow-up.
        """
        start, stop = (_broadcast_to_rows(bound, frame) for bound in np.broadcast_arrays(start, stop))
        marker_scope = None if marker_frame is None else self._build_scope(marker_frame)
        return self.event_encoders[event].encode_cumulative_hazard(
            self._build_scope(frame), np.arange(len(frame)), start, stop, node_count, marker_scope
        )

    def build_event(
        self,
        event: str,
        rows: IntArray,
        start: FloatArray,
        stop: FloatArray,
        count: FloatArray,
        is_interval_censored: BoolArray | None = None,
        node_count: int | None = None,
    ) -> Event:
        """Return `event` with other at-risk intervals (start, stop], for `rows` of the main table; see `Event`."""
        subject_rows = next(
            (other.subject_rows for other in self.events if other.name == event), np.unique(rows)
        )
        return self.event_encoders[event].build_event(
            self._build_scope(self.records[MAIN].frame),
            subject_rows,
            np.asarray(rows, np.int64),
            (np.asarray(start, float), np.asarray(stop, float)),
            np.asarray(count, float),
            np.zeros(len(rows), bool) if is_interval_censored is None else is_interval_censored,
            node_count,
        )

    def _build_scope(self, frame: pd.DataFrame) -> Scope:
        # A table needs a column, which a hazard without covariates does not supply.
        return self.encoder.build_scope(frame if len(frame.columns) else frame.assign(row=0.0))


def _broadcast_to_rows(times: FloatArray, frame: pd.DataFrame) -> FloatArray:
    return np.broadcast_to(np.asarray(times, float), (len(frame), np.shape(times)[-1]))
