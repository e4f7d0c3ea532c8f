"""The analysis of each imputed data set at one visit, and Rubin's rules."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import orth
from scipy.special import expit, logit, stdtr, stdtrit

from longwise.arrays import FloatArray, IntArray
from longwise.errors import ModelError
from longwise.inference.diagnostics import compute_diagnostics

_MAX_ITERATIONS, _MEAN_TOLERANCE, _RIDGE, _MAX_STEP = 100, 1e-7, 1e-10, 3.0
_RANK_TOLERANCE = 1e-8


class AnalysisResult(NamedTuple):
    """The first axis is the imputation. A ratio is on the log scale."""

    arm_means: FloatArray  # (imputations, arms)
    estimates: FloatArray  # (imputations, arms - 1): each other arm against arm 0
    variances: FloatArray  # (imputations, arms - 1)


class ArmComparison:
    """Regresses an outcome on the arm and covariates, and averages each arm's predictions over all subjects.

    The identity link gives the ANCOVA and its usual variance. The log and logit links give a Poisson or logistic
    working model, whose standardised means have a sandwich variance, so that overdispersion is allowed for.
    `weights` are binomial trials. Under the log link the means are rates, at an offset of 0.
    """

    def __init__(
        self,
        arm_index: IntArray,
        covariates: FloatArray,
        offset: FloatArray,
        weights: FloatArray,
        link: str,
        contrast: str,
        location: str,
    ) -> None:
        self._offset, self._weights, self._link, self._contrast = offset, weights, link, contrast
        self._location, self._arm_count = location, int(arm_index.max()) + 1
        self._indicators = np.eye(self._arm_count)[arm_index]
        self._covariates = _compute_orthogonal_basis(covariates)
        self._matrix = np.hstack([self._indicators, self._covariates])
        self.df = len(arm_index) - self._matrix.shape[1]
        if self.df < 1 or np.linalg.matrix_rank(self._matrix, rtol=_RANK_TOLERANCE) < self._matrix.shape[1]:
            raise ModelError(
                f"{location}: the arms cannot be compared, since the subject-level covariates determine the arm "
                "or leave no residual degrees of freedom."
            )

    def analyse_outcomes(self, y: FloatArray) -> AnalysisResult:
        """`y` has the shape (imputations, subjects)."""
        return self._fit_ancova(y) if self._link == "identity" else self._standardize_means(y)

    def _fit_ancova(self, y: FloatArray) -> AnalysisResult:
        matrix, arms, y = self._matrix, slice(self._arm_count), y - self._offset
        inverse = np.linalg.inv(matrix.T @ matrix)
        coefficients = y @ matrix @ inverse
        residual_variance = ((y - coefficients @ matrix.T) ** 2).sum(axis=1, keepdims=True) / self.df
        scale = (np.diag(inverse) - 2 * inverse[0] + inverse[0, 0])[arms][1:]
        means = coefficients[:, arms] + self._offset.mean()
        return AnalysisResult(means, means[:, 1:] - means[:, :1], residual_variance * scale)

    def _invert_link(self, eta: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the mean and its derivative in `eta`."""
        mean = np.exp(eta) if self._link == "log" else expit(eta)
        return mean, mean if self._link == "log" else mean * (1 - mean)

    def _fit_working_model(self, y: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the coefficients, residuals and information of the quasi-likelihood fit, by Newton's method.

        Convergence is judged on the fitted means, which have a limit even under separation.
        """
        matrix, weights, size = self._matrix, self._weights, self._matrix.shape[1]
        products = (matrix[:, :, None] * matrix[:, None, :]).reshape(len(matrix), -1)
        is_log = self._link == "log"
        exposure = np.exp(self._offset) if is_log else weights
        y_scale = float(np.abs(y).mean()) or 1.0
        overall_mean = (y.sum(axis=1) + y_scale / 2) / (exposure.sum() + (0 if is_log else y_scale))
        coefficients = np.zeros((len(y), size))
        start = np.log(overall_mean) if is_log else logit(overall_mean) - self._offset.mean()
        coefficients[:, : self._arm_count] = start[:, None]
        for _ in range(_MAX_ITERATIONS):
            mean, slope = self._invert_link(coefficients @ matrix.T + self._offset)
            residuals = y - weights * mean
            information = ((weights * slope) @ products).reshape(-1, size, size)
            information += _RIDGE * y_scale * np.eye(size)
            step = np.linalg.solve(information, (residuals @ matrix)[..., None])[..., 0]
            eta_change = np.abs(step @ matrix.T)
            if (weights * slope * eta_change).max() < _MEAN_TOLERANCE * y_scale:
                return coefficients, residuals, information
            coefficients += step / np.maximum(eta_change.max(axis=1, keepdims=True) / _MAX_STEP, 1)
        raise ModelError(
            f"{self._location}: the regression on the arm and the subject-level covariates did not converge in "
            "some imputed data sets. Too few subjects have an event for so many covariates."
        )

    def _standardize_means(self, y: FloatArray) -> AnalysisResult:
        self._check_ratio_is_finite(y)
        coefficients, residuals, information = self._fit_working_model(y)
        subject_count = y.shape[1]
        eta = coefficients[:, self._arm_count :] @ self._covariates.T + self._offset * (self._link != "log")
        means, values, influences = [], [], []
        for arm, indicator in enumerate(np.eye(self._arm_count)):
            predictions, slope = self._invert_link(eta + coefficients[:, arm, None])
            mean = predictions.mean(axis=1, keepdims=True)
            gradient = np.hstack([slope.sum(axis=1, keepdims=True) * indicator, slope @ self._covariates])
            direction = np.linalg.solve(information, gradient[..., None])[..., 0]
            value, derivative = self._transform_mean(mean)
            means.append(mean)
            values.append(value)
            influences.append(derivative * (predictions - mean + residuals * (direction @ self._matrix.T)))
        variances = [((influence - influences[0]) ** 2).sum(axis=1) for influence in influences[1:]]
        return AnalysisResult(
            np.hstack(means),
            np.hstack(values[1:]) - values[0],
            np.column_stack(variances) / (subject_count * self.df),
        )

    def _transform_mean(self, mean: FloatArray) -> tuple[FloatArray, FloatArray | float]:
        """Return `mean` on the scale of the contrast, and the derivative of that transformation."""
        if self._contrast == "difference":
            return mean, 1.0
        return (
            (np.log(mean), 1 / mean) if self._contrast == "ratio" else (logit(mean), 1 / (mean * (1 - mean)))
        )

    def _check_ratio_is_finite(self, y: FloatArray) -> None:
        totals = y @ self._indicators
        is_full = (totals >= self._weights @ self._indicators) & (self._contrast == "odds ratio")
        if self._contrast != "difference" and ((totals <= 0) | is_full).any():
            raise ModelError(
                f"{self._location}: the {self._contrast} is 0 or infinite in some imputed data sets, in which "
                'all subjects of an arm have the same outcome. Use contrast = "difference".'
            )


def _compute_orthogonal_basis(covariates: FloatArray) -> FloatArray:
    """Return uncorrelated columns with mean 0 and variance 1 that span the centred `covariates`."""
    centred = covariates - covariates.mean(axis=0)
    norms = np.linalg.norm(centred, axis=0)
    is_varying = norms > _RANK_TOLERANCE**1.5 * np.linalg.norm(covariates, axis=0)
    return orth(centred[:, is_varying] / norms[is_varying], _RANK_TOLERANCE) * np.sqrt(len(covariates))


def pool_estimates(
    estimates: FloatArray, variances: FloatArray, complete_df: float, level: float
) -> dict[str, FloatArray]:
    """Pool (imputations, quantities) arrays by Rubin's rules, with Barnard and Rubin's (1999) degrees of freedom."""
    count, estimate = len(estimates), estimates.mean(axis=0)
    between = (1 + 1 / count) * estimates.var(axis=0, ddof=1)
    total = variances.mean(axis=0) + between
    with np.errstate(divide="ignore", invalid="ignore"):
        missing_fraction = between / total
        observed_df = (complete_df + 1) / (complete_df + 3) * complete_df * (1 - missing_fraction)
        df, se = 1 / (missing_fraction**2 / (count - 1) + 1 / observed_df), np.sqrt(total)
        p_value = 2 * stdtr(df, -np.abs(estimate) / se)
    half_width = stdtrit(df, (1 + level) / 2) * se
    # Consecutive imputations use consecutive MCMC draws, so they may be autocorrelated.
    mcse = np.fmax(compute_diagnostics(estimates[None]).mcse, np.sqrt(between / (count + 1)))
    return {
        "estimate": estimate,
        "se": se,
        "lower": estimate - half_width,
        "upper": estimate + half_width,
        "df": df,
        "p_value": p_value,
        "mcse": mcse,
    }
