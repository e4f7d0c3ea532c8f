"""What the R package needs of a fit or a figure beyond their public members."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from longwise.api.fit import Fit
from longwise.api.summaries import prior
from longwise.errors import ModelError
from longwise.model.structure import join_labels
from longwise.posterior.summary import build_label_frame, summarize_draws

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def summarize_parameters(fit: Fit, level: float) -> pd.DataFrame:
    """Return `fit.summary` with intervals of probability `level`."""
    if not (isinstance(level, float) and 0 < level < 1):
        raise ModelError(f"The level of an interval must be between 0 and 1, not {level!r}.")
    samples = fit.samples
    return build_label_frame(fit.parameters).join(
        summarize_draws(
            samples.values[..., samples.is_free], level, imputation_count=samples.imputation_count
        )
    )


def summarize_model_priors(model: Any, data: Any = None, units: Any = None, **keys: Any) -> Any:
    """Call `prior`, whose first parameter has another name than in the other functions that take a model."""
    return prior(model, data, units=units, **keys)


def stack_effects(fit: Fit, group: str | None = None) -> pd.DataFrame:
    """Return `fit.effects` of `group`, or of every group, with the ids joined into the column `level`."""
    tables = []
    for name in [group] if group or not fit.design.groups else fit.design.groups:
        table = fit.effects(name)
        id_count = table.columns.get_loc("outcome")
        ids = join_labels(table.iloc[:, :id_count], ":").astype(str)
        tables.append(pd.DataFrame({"group": name, "level": ids}).join(table.iloc[:, id_count:]))
    return pd.concat(tables, ignore_index=True)


def render_figure(figure: Figure, file_format: str, dpi: int) -> bytearray:
    from longwise.report.canvas import FORMATS, export_figure

    if file_format not in FORMATS:
        raise ModelError(f"A figure's format must be one of {', '.join(FORMATS)}, not '{file_format}'.")
    return bytearray(export_figure(figure, file_format, dpi))
