"""Converts predicted draws to the columns of a table."""

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.families.nominal import NominalFamily
from longwise.model.structure import Response

SUMMARY_COLUMNS = ("mean", "sd", "lower", "median", "upper")


def summarize_predictions(values: FloatArray) -> dict[str, np.ndarray]:
    """Return the summary columns of `values`, which is (draws, predictions)."""
    with np.errstate(invalid="ignore", over="ignore"):
        moments = values.mean(axis=0), values.std(axis=0, ddof=1)
        # The vectorised sort is several times faster than the selection in `np.quantile`. NaNs sort last.
        ordered = np.sort(np.ascontiguousarray(values.T))
        fraction, index = np.modf(np.array([0.025, 0.5, 0.975]) * (len(values) - 1))
        lower, upper = (ordered[:, index.astype(np.int64) + offset] for offset in (0, 1))
        interval = np.where(np.isnan(ordered[:, -1:]), np.nan, lower + fraction * (upper - lower)).T
    return dict(zip(SUMMARY_COLUMNS, (*moments, *interval), strict=True))


def insert_results(labels: pd.DataFrame, results: dict[str, np.ndarray]) -> pd.DataFrame:
    """Insert `results` before the last column of `labels`, which is the note."""
    return pd.concat([labels.iloc[:, :-1], pd.DataFrame(results, labels.index), labels.iloc[:, -1:]], axis=1)


def split_categories(response: Response, values: FloatArray) -> dict[str, FloatArray]:
    """Return `values` by output name. A nominal outcome has each category's probabilities or indicators."""
    family = response.family
    if not isinstance(family, NominalFamily):
        return {response.name: values}
    by_category = values if values.ndim == 3 else 1.0 * np.equal.outer(family.scores, values)
    names = (f"{response.name} == '{label}'" for label in family.labels)
    return dict(zip(names, by_category, strict=True))
