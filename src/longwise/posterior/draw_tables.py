"""Posterior draws as frames: of the parameters, and of a derived result's rows."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from longwise import limits
from longwise.errors import LimitError
from longwise.model.parameters import list_parameters
from longwise.posterior.estimands.results import STATISTIC_COLUMNS, THRESHOLD_COLUMNS, DerivedResult
from longwise.posterior.result import Posterior
from longwise.simulation.values import find_parameter_index, format_parameter_label

_DRAW_COLUMNS = ("chain", "draw", "value")


def _build_draw_index(chain_count: int, draw_count: int) -> pd.MultiIndex:
    return pd.MultiIndex.from_product([range(chain_count), range(draw_count)], names=["chain", "draw"])


def tabulate_parameter_draws(posterior: Posterior, names: Sequence[str] | None) -> pd.DataFrame:
    """Return a row for each draw, and a column for each of `names`, or else for each free parameter."""
    design, samples = posterior.design, posterior.samples
    if names is None:
        indices, parameters = np.flatnonzero(samples.is_free).tolist(), list_parameters(design)
        names = [format_parameter_label(parameters[index]) for index in indices]
    else:
        indices = [find_parameter_index(design, name, "draws") for name in names]
    values = np.concatenate(samples.values[..., indices])
    return pd.DataFrame(values, _build_draw_index(*samples.values.shape[:2]), list(names))


def tabulate_result_draws(result: DerivedResult) -> pd.DataFrame:
    """Return a row for each row of `result.table` and each draw, with its labels, `chain`, `draw` and `value`."""
    assert result.draws is not None
    if result.draws.size > limits.MAX_PREDICTED_VALUES:
        raise LimitError(
            f"{result.draws.size:,} draws exceed the limit of {limits.MAX_PREDICTED_VALUES:,}. Request fewer rows."
        )
    chain_count, draw_count, row_count = result.draws.shape
    first_statistic = min(
        map(list(result.table).index, {*STATISTIC_COLUMNS, *THRESHOLD_COLUMNS} & {*result.table})
    )
    labels = result.table.iloc[:, :first_statistic].rename(
        columns={name: f"{name}_" for name in _DRAW_COLUMNS}
    )
    row_index, chain_index, draw_index = np.indices((row_count, chain_count, draw_count)).reshape(3, -1)
    return (
        labels.iloc[row_index]
        .reset_index(drop=True)
        .assign(
            chain=chain_index,
            draw=draw_index * result.draw_stride,
            value=result.draws[chain_index, draw_index, row_index],
        )
    )
