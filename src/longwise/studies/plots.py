"""The figures of the studies. Labels from users' data are drawn literally, with mathtext disabled."""

import math
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BLUE, _RED, _GREY = "#0072B2", "#D55E00", "#777777"
_LITERAL_TEXT: dict[str, Any] = {"parse_math": False}
_MAX_PANELS, _MAX_PANEL_COLUMNS = 24, 4


def _create_panels(
    row_count: int, column_count: int, panel_size: tuple[float, float], **subplot_options: Any
) -> tuple[Figure, Any]:
    from matplotlib.figure import Figure

    figure = Figure((panel_size[0] * column_count, panel_size[1] * row_count + 0.5), layout="constrained")
    axes = figure.subplots(row_count, column_count, squeeze=False, **subplot_options).ravel()
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plot_appendix(replicates: pd.DataFrame, true_mean: float) -> Figure:
    """Plot each data set's interval, sorted by the median. Intervals that exclude `true_mean` are red."""
    figure, axes = _create_panels(1, 3, (3.6, 3.4), sharey=True)
    for panel, (analysis, fits) in zip(axes, replicates.groupby("analysis"), strict=True):
        fits = fits.dropna(subset="median").sort_values("median")
        excludes_truth = (fits["lower"] > true_mean) | (fits["upper"] < true_mean)
        panel.vlines(
            range(len(fits)),
            fits["lower"],
            fits["upper"],
            np.where(excludes_truth, _RED, _BLUE),
            linewidth=0.5,
        )
        panel.plot(range(len(fits)), fits["median"], color="black", linewidth=1)
        panel.axhline(true_mean, color="black", linestyle=":")
        panel.set(title=f"Analysis {analysis}", xlabel="data sets, by posterior median", yscale="log")
    axes[0].set_ylabel("E(Y): median and 95% interval")
    return figure


def plot_power(summary: pd.DataFrame, title: str) -> Figure:
    """Plot power, bias and coverage against the number of subjects, with error bars of two MCSEs."""
    figure, axes = _create_panels(1, 3, (3.8, 3.4))
    varied_columns = [label for label in ("visits", "listed") if summary[label].nunique() > 1]
    for design, design_rows in (
        summary.groupby(varied_columns, sort=False) if varied_columns else [((), summary)]
    ):
        label = ", ".join(f"{value} {column}" for column, value in zip(varied_columns, design, strict=True))
        for panel, column in zip(axes, ("power", "bias", "coverage"), strict=True):
            error = 2 * design_rows[f"{column}_mcse"]
            panel.errorbar(
                design_rows["subjects"], design_rows[column], error, marker="o", capsize=3, label=label
            )
            panel.set(xlabel="subjects", title=column.capitalize())
    for panel, nominal_value in zip(axes, (0.8, 0, 0.95), strict=True):
        panel.axhline(nominal_value, color=_GREY, linestyle=":")
    axes[0].set_ylim(0, 1.02)
    axes[2].set_ylim(top=1.01)
    if varied_columns:
        axes[0].legend(frameon=False)
    figure.suptitle(textwrap.fill(title, 110), **_LITERAL_TEXT)
    figure.supxlabel("Bars are two Monte Carlo standard errors either side.", fontsize="small")
    return figure


def plot_calibration(summary: pd.DataFrame, ecdf_difference: FloatArray, band: FloatArray) -> Figure:
    """Plot each parameter's rank ECDF minus the uniform CDF, with the band, in increasing order of p-value."""
    plotted_indices = np.argsort(summary["p_value"].to_numpy(), kind="stable")[:_MAX_PANELS]
    column_count, points = (
        min(len(plotted_indices), _MAX_PANEL_COLUMNS),
        np.linspace(0, 1, ecdf_difference.shape[1] + 2),
    )
    figure, axes = _create_panels(
        math.ceil(len(plotted_indices) / column_count), column_count, (3.0, 2.1), sharex=True, sharey=True
    )
    for panel, parameter_index in zip(axes, plotted_indices, strict=False):
        row = summary.iloc[parameter_index]
        panel.fill_between(
            points, np.pad(band[0], 1), np.pad(band[1], 1), color=_GREY, alpha=0.25, linewidth=0
        )
        panel.plot(
            points, np.pad(ecdf_difference[parameter_index], 1), color=_BLUE if row["uniform"] else _RED
        )
        panel.set_title(textwrap.fill(row["parameter"], 38), fontsize="small", **_LITERAL_TEXT)
    for unused_panel in axes[len(plotted_indices) :]:
        unused_panel.set_visible(False)
    title_suffix = (
        f": the {len(plotted_indices)} least uniform of {len(summary)}"
        if len(plotted_indices) < len(summary)
        else ""
    )
    figure.suptitle(f"Calibration{title_suffix}")
    figure.supxlabel("rank of the true value")
    figure.supylabel("ECDF less uniform")
    return figure
