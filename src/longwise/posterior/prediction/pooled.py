"""Predictions of a fit to stacked multiple imputations: the mixture of each imputation's predictions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from longwise import limits
from longwise.posterior.draws import make_rng
from longwise.posterior.prediction.predict import Prediction
from longwise.posterior.prediction.summaries import insert_results, summarize_predictions
from longwise.posterior.result import Posterior

_KEY_COLUMNS = ["outcome", "row"]


class PooledPrediction:
    """Takes the options of `Prediction`. `draws` is rounded up to the same number for each imputation."""

    def __init__(
        self,
        posterior: Posterior,
        data: Any = None,
        *,
        summary: bool = True,
        draws: int = 1000,
        seed: int = 0,
        **options: Any,
    ) -> None:
        imputation_count, self._is_summary = posterior.samples.imputation_count, summary
        total_count = limits.validate_integer("draws", draws, 2, limits.MAX_DRAWS)
        self._draw_count = max(-(-total_count // imputation_count), 2)
        self._predictions = [
            Prediction(
                posterior.select_imputation(index),
                data,
                summary=False,
                draws=self._draw_count,
                seed=int(imputation_seed),
                **options,
            )
            for index, imputation_seed in enumerate(make_rng(seed).integers(10**9, size=imputation_count))
        ]
        self.warnings = self._predictions[0].warnings
        if data is None:
            self.warnings.append("The covariates shown are those of the first imputation.")

    def iterate_tables(self) -> Iterator[pd.DataFrame]:
        yield self.build_table()

    def build_table(self) -> pd.DataFrame:
        first_table = self._predictions[0].build_table()
        labels = first_table.iloc[:: self._draw_count].reset_index(drop=True)
        values = [first_table["value"].to_numpy().reshape(len(labels), self._draw_count)]
        for prediction in self._predictions[1:]:
            table = prediction.build_table()
            assert table[_KEY_COLUMNS].equals(first_table[_KEY_COLUMNS])
            values.append(table["value"].to_numpy().reshape(values[0].shape))
        pooled = np.hstack(values)
        if not self._is_summary:
            repeated_labels = labels.take(np.repeat(np.arange(len(labels)), pooled.shape[1]))
            draw_numbers = np.tile(1 + np.arange(pooled.shape[1]), len(labels))
            return repeated_labels.assign(draw=draw_numbers, value=pooled.ravel()).reset_index(drop=True)
        return insert_results(labels.drop(columns=["draw", "value"]), summarize_predictions(pooled.T))


def make_prediction(posterior: Posterior, data: Any = None, **options: Any) -> Prediction | PooledPrediction:
    prediction_class = PooledPrediction if posterior.samples.imputation_count > 1 else Prediction
    return prediction_class(posterior, data, **options)
