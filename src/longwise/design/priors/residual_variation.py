"""Rejects outcomes with no residual variation, whose posterior would be improper at a residual sd of 0."""

import numpy as np

from longwise.design.design import Design
from longwise.errors import DataError
from longwise.model.structure import Response


def check_residual_variation(design: Design, response: Response) -> None:
    """Reject a continuous `response` that is constant, overall or within every level of a group."""
    is_observed = ~np.isnan(response.y)
    y, location = response.y[is_observed], f"{design.model.origin}: the outcome '{response.name}'"
    if len(y) > 1 and not np.ptp(y):
        raise DataError(
            f"{location} is constant, with the value {y[0]:g} in all {len(y):,} rows, so its spread cannot be "
            "estimated. Check its column, or take it out of the model."
        )
    for name, loading in response.predictors[0].loadings.items():
        levels = design.groups[name].level[response.table][response.records[is_observed]]
        is_repeated = np.bincount(levels)[levels] > 1
        # A minority of duplicated rows does not affect sampling in practice.
        if 2 * is_repeated.sum() <= len(y) or not (loading.matrix == 1).all(axis=0).any():
            continue
        value_by_level = np.empty(levels.max() + 1)
        value_by_level[levels] = y
        if np.array_equal(value_by_level[levels], y):
            raise DataError(
                f"{location} is constant within every level of '{name}', so its residual spread cannot be "
                "estimated. If it was measured once, keep it in one row of each and leave the others empty."
            )
