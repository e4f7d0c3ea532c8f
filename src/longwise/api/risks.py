"""The public results of dynamic prediction and of its validation."""

from __future__ import annotations  # so that `help` does not evaluate the TYPE_CHECKING imports

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from longwise.api.progress import display_progress
from longwise.errors import ConvergenceWarning
from longwise.evaluation.cross_validation.risks import RiskValidator
from longwise.posterior.prediction.risks import RiskPredictor
from longwise.posterior.result import Posterior

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class DynamicPrediction:
    """Subjects' risks and outcomes after a landmark.

    Attributes
    ----------
    risks : pandas.DataFrame
        A row for each subject, event and requested horizon. Its `mean` is the predicted probability.
    curves : pandas.DataFrame
        The same columns, on an even grid up to the largest horizon too.
    outcomes : pandas.DataFrame
        A row for each subject, outcome and horizon of `curves`.
    notices : tuple of str
        The assumptions that were made.
    """

    def __init__(self, predictor: RiskPredictor) -> None:
        self._tables, self._time = predictor.build_tables(), predictor.inputs.design.roles.time or "time"
        self.curves, trajectories, _ = self._tables
        self.risks = self.curves[self.curves["horizon"].isin(predictor.horizons)].reset_index(drop=True)
        is_future = trajectories["horizon"].isin(predictor.curve_horizons) if len(trajectories) else []
        self.outcomes = trajectories.loc[is_future].drop_duplicates(ignore_index=True)
        self.notices = tuple(predictor.warnings)

    def __repr__(self) -> str:
        return "\n".join(
            [self.risks.to_string(index=False, float_format="{:.3f}".format, max_rows=60), *self.notices]
        )

    def plot(self) -> Figure:
        """Plot each subject's measurements, predicted outcomes and risks, on a figure that pyplot does not manage."""
        from longwise.report.risk_plots import plot_dynamic_prediction

        return plot_dynamic_prediction(self._tables, self._time)


@dataclass(frozen=True, eq=False, repr=False)
class RiskValidation:
    """The accuracy of dynamic risks.

    Attributes
    ----------
    table : pandas.DataFrame
        A row for each event, landmark, horizon and metric.
    calibration : pandas.DataFrame
        The predicted and the observed risk in groups of subjects, ordered by predicted risk.
    subjects : pandas.DataFrame
        Each scored subject's risk and Pareto k, with its ids.
    reliable : bool
        Whether the fit and every refit converged, and no risk uses weights that failed the Pareto k diagnostic.
    notices : tuple of str
        The assumptions that were made, and the reasons if it is not reliable.
    """

    table: pd.DataFrame
    calibration: pd.DataFrame
    subjects: pd.DataFrame
    reliable: bool
    notices: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join([self.table.to_string(index=False, float_format="{:.3f}".format), *self.notices])

    def plot(self) -> Figure:
        """Plot the calibration, on a figure that pyplot does not manage."""
        from longwise.report.risk_plots import plot_calibration

        return plot_calibration(self.calibration)


def predict_risk(posterior: Posterior, data: Any, **options: Any) -> DynamicPrediction:
    """The parameters are as for `Fit.predict_risk`."""
    return DynamicPrediction(RiskPredictor(posterior, data, **options))


def validate_risk(posterior: Posterior, data: Any, *, progress: bool, **options: Any) -> RiskValidation:
    """The parameters are as for `Fit.validate_risk`."""
    validator = RiskValidator(posterior, data, **options)
    with display_progress(progress) as report_progress:
        result = RiskValidation(*validator.build_tables(report_progress))
    if not result.reliable:
        warnings.warn(" ".join(result.notices), ConvergenceWarning, stacklevel=3)
    return result
