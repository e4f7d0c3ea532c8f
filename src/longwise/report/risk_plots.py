"""The figures of dynamic prediction: subjects' risks beside their outcomes, and calibration."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from longwise.errors import LimitError, ModelError
from longwise.model.structure import join_labels
from longwise.posterior.prediction.incidence import RISK
from longwise.posterior.prediction.risks import RiskTables
from longwise.report.canvas import COLOURS, GREY, MAX_PANELS, TEXT_COLOUR, create_panels, use_report_style


def plot_dynamic_prediction(tables: RiskTables, time: str) -> Figure:
    """Draw, for each subject, a panel for each outcome and one of the risks, on a common `time` axis."""
    id_columns = list(tables.curves.columns[: list(tables.curves.columns).index("event")])
    curves, trajectories, measurements = (
        table.assign(subject=join_labels(table[id_columns]))
        if len(table)
        else pd.DataFrame(columns=["subject", "outcome"])
        for table in tables
    )
    curves = curves[curves["quantity"] == RISK]
    subjects, events = curves["subject"].unique(), curves["event"].unique()
    outcomes = [*trajectories["outcome"].unique(), None]
    if len(subjects) > 1 and len(subjects) * len(outcomes) > MAX_PANELS:
        raise LimitError(
            f"A plot of {len(subjects):,} subjects is past the limit of {MAX_PANELS} panels. Select at most "
            f"{max(MAX_PANELS // len(outcomes), 1)} with ids."
        )
    colours = {event: COLOURS[(index + 1) % len(COLOURS)] for index, event in enumerate(events)}
    panels = [(subject, outcome) for subject in subjects for outcome in outcomes]
    with use_report_style():
        panel_figure = create_panels(
            [f"{', '.join(id_columns)} {subject}: {outcome or 'risk'}" for subject, outcome in panels],
            width=None if len(outcomes) != 2 else 260.0,
            legend=[(event, {"color": colour}) for event, colour in colours.items()],
            x_labels=time,
            y_labels=["" if outcome else "Risk since the landmark" for _, outcome in panels],
        )
        for axes, (subject, outcome) in zip(panel_figure.axes, panels, strict=True):
            subject_curves = curves[curves["subject"] == subject]
            landmark = subject_curves["landmark"].iloc[0]
            axes.axvline(landmark, color=GREY, linestyle=":", linewidth=0.8)
            axes.update_datalim([(0, 0), (subject_curves["time"].max(), 0)], updatey=False)
            if outcome:
                selected = [
                    table[(table["subject"] == subject) & (table["outcome"] == outcome)]
                    for table in (trajectories, measurements)
                ]
                _draw_band(axes, selected[0], COLOURS[0])
                if len(selected[1]):
                    axes.plot(selected[1]["time"], selected[1]["value"], "o", color=TEXT_COLOUR)
                continue
            origin = pd.DataFrame({"time": [landmark], "mean": 0.0, "lower": 0.0, "upper": 0.0})
            for event, curve in subject_curves.dropna(subset="mean").groupby("event", sort=False):
                _draw_band(axes, pd.concat([origin, curve]), colours[event])
            if subject_curves["mean"].isna().all():
                axes.text(0.5, 0.5, "no risk is defined", color=GREY, ha="center", transform=axes.transAxes)
            axes.set_ylim(0, 1)
    return panel_figure.figure


def _draw_band(axes: Axes, table: pd.DataFrame, colour: Any) -> None:
    axes.fill_between(table["time"], table["lower"], table["upper"], color=colour, alpha=0.18, linewidth=0)
    axes.plot(table["time"], table["mean"], color=colour)


def plot_calibration(calibration: pd.DataFrame) -> Figure:
    """Draw observed against predicted risks, with a panel for each event, landmark and horizon."""
    panels = list(calibration.dropna(subset="observed").groupby(["event", "landmark", "horizon"], sort=False))
    if not panels:
        raise ModelError("plot: follow-up ends before every horizon, so no risk is observed.")
    if len(panels) > MAX_PANELS:
        raise LimitError(
            f"{len(panels)} panels are past the limit of {MAX_PANELS}. Use fewer landmarks or horizons."
        )
    with use_report_style():
        panel_figure = create_panels(
            [f"{event}: {horizon:g} after {landmark:g}" for (event, landmark, horizon), _ in panels],
            height=150.0,
            x_labels="Predicted risk",
            y_labels="Observed risk",
        )
        for axes, (_, groups) in zip(panel_figure.axes, panels, strict=True):
            limit = np.nanmax(groups[["predicted", "observed", "upper"]].to_numpy())
            axes.plot([0, limit], [0, limit], color=GREY, linestyle=":", linewidth=0.8)
            axes.vlines(groups["predicted"], groups["lower"], groups["upper"], color=COLOURS[0], linewidth=1)
            axes.plot(groups["predicted"], groups["observed"], "o", color=COLOURS[0])
    return panel_figure.figure
