"""Least squares for y = X beta + Z b[subject] + noise: pooled over subjects, and separately for each subject."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from scipy.special import stdtrit

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.posterior.estimands.disclosure import find_single_subject_directions

# A projection residual below this fraction of the column's norm is rounding error.
_RELATIVE_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class LeastSquaresEstimates:
    estimate: FloatArray
    standard_error: FloatArray
    df: int

    @property
    def half_width(self) -> FloatArray:
        """The half-width of the 95% t interval."""
        return self.standard_error * (stdtrit(self.df, 0.975) if self.df > 0 else np.nan)


class SubjectRegressions:
    """A separate regression for each subject, on that subject's rows of Z."""

    def __init__(self, z: FloatArray, subject_index: IntArray, subject_count: int) -> None:
        row_index = np.arange(len(z))
        self.subject_index, self.segment_sum_matrix = (
            subject_index,
            csr_array((np.ones(len(z)), (subject_index, row_index)), (subject_count, len(z))),
        )
        # An orthonormal basis avoids a loss of precision when a time is far from 0.
        self._basis, r_factor = np.linalg.qr(z)
        self._inverse_r = np.linalg.pinv(r_factor, rcond=0)
        gram = self._compute_cross_products(self._basis)
        self._inverse_gram = np.linalg.pinv(gram, rcond=1e-10, hermitian=True)
        self.rank: IntArray = np.rint(np.einsum("sab,sba->s", gram, self._inverse_gram)).astype(np.int64)
        self.is_full_rank: BoolArray = self.rank == z.shape[1]

    def _compute_cross_products(self, columns: FloatArray) -> FloatArray:
        return np.stack(
            [self.segment_sum_matrix @ (basis_column[:, None] * columns) for basis_column in self._basis.T],
            axis=1,
        )

    def compute_coefficients(self, columns: FloatArray) -> FloatArray:
        """Return an array of shape (subjects, effects, columns), which is valid only where `is_full_rank`."""
        return self._inverse_r @ self._inverse_gram @ self._compute_cross_products(columns)

    def compute_residuals(self, columns: FloatArray) -> FloatArray:
        coefficients, residuals = self._inverse_gram @ self._compute_cross_products(columns), columns.copy()
        for i, basis_column in enumerate(self._basis.T):
            residuals -= basis_column[:, None] * coefficients[self.subject_index, i]
        return residuals

    def find_absorbed_columns(self, columns: FloatArray) -> BoolArray:
        """Return a mask of the columns that every subject's regression fits exactly, such as arm and arm:time."""
        return np.linalg.norm(
            self.compute_residuals(columns), axis=0
        ) <= _RELATIVE_TOLERANCE * np.linalg.norm(columns, axis=0)

    @cached_property
    def variances(self) -> FloatArray:
        """The variances of each subject's coefficients for a residual variance of 1: (subjects, effects)."""
        return np.einsum("ab,sbc,ac->sa", self._inverse_r, self._inverse_gram, self._inverse_r)


def fit_pooled(x: FloatArray, y: FloatArray) -> LeastSquaresEstimates:
    """Fit ordinary least squares, which treats all rows as independent."""
    basis, r_factor = np.linalg.qr(x)
    inverse_r, df = np.linalg.inv(r_factor), len(y) - x.shape[1]
    sd = np.linalg.norm(y - basis @ (basis.T @ y)) / np.sqrt(df) if df else np.nan
    return LeastSquaresEstimates(inverse_r @ (basis.T @ y), sd * np.linalg.norm(inverse_r, axis=1), df)


class TwoStageRegression:
    """The two-stage estimator of beta.

    Directions of X that vary within subjects after projecting out Z are estimated from the pooled within-subject
    residuals. The others come from a regression of the subjects' coefficients on their covariates, which without
    covariates is their mean.
    """

    def __init__(self, regressions: SubjectRegressions, x: FloatArray, y: FloatArray) -> None:
        basis, r_factor = np.linalg.qr(x)
        projected = regressions.compute_residuals(np.column_stack([basis, y]))
        _, singular_values, rotation = np.linalg.svd(projected[:, :-1], full_matrices=False)
        is_within, coefficient_map = (
            singular_values > _RELATIVE_TOLERANCE,
            np.linalg.inv(r_factor) @ rotation.T,
        )
        self._within_map, self._between_map = coefficient_map[:, is_within], coefficient_map[:, ~is_within]

        within_columns = projected[:, :-1] @ rotation[is_within].T
        pseudoinverse = within_columns / singular_values[is_within] ** 2
        self._within_estimate = pseudoinverse.T @ projected[:, -1]
        residuals = projected[:, -1] - within_columns @ self._within_estimate
        self._column_norms = np.linalg.norm(x, axis=0)
        self._is_single_subject_within = self._find_single_subject_coefficients(
            within_columns, regressions.subject_index, self._within_map
        )
        self._within_influence = regressions.segment_sum_matrix @ (pseudoinverse * residuals[:, None])
        df = len(y) - regressions.rank.sum() - is_within.sum()
        self.residual_sd = float(np.linalg.norm(residuals) / np.sqrt(df)) if df > 0 else np.nan

        self._is_full_rank, self._variances = (
            regressions.is_full_rank,
            regressions.variances[regressions.is_full_rank],
        )
        coefficients = regressions.compute_coefficients(np.column_stack([basis @ rotation.T, y]))[
            self._is_full_rank
        ]
        self._within_covariates, self._between_covariates = (
            coefficients[..., :-1][..., is_within],
            coefficients[..., :-1][..., ~is_within],
        )
        self._subject_coefficients = coefficients[..., -1] - self._within_covariates @ self._within_estimate

    def _find_single_subject_coefficients(
        self, x: FloatArray, subject_index: IntArray, coefficient_map: FloatArray
    ) -> BoolArray:
        """Return a mask of the coefficients that one subject determines, so that no residual estimates their error."""
        is_single_subject = np.zeros(len(coefficient_map), bool)
        for direction in find_single_subject_directions(x, subject_index):
            magnitudes = np.abs(coefficient_map @ direction) * self._column_norms
            is_single_subject |= magnitudes > _RELATIVE_TOLERANCE * magnitudes.max()
        return is_single_subject

    def estimate_coefficients(self, *, weighted: bool) -> LeastSquaresEstimates:
        """Estimate beta, with sandwich standard errors across subjects, which are valid with or without weights."""
        subject_count, effect_count, coefficient_count = self._between_covariates.shape
        weight = (self._variances if weighted else self._variances.mean(axis=0)) ** -0.5
        covariates, responses = (
            self._between_covariates * weight[..., None],
            self._subject_coefficients * weight,
        )
        stacked = covariates.reshape(subject_count * effect_count, coefficient_count)
        pseudoinverse = np.linalg.pinv(stacked, rcond=_RELATIVE_TOLERANCE**1.5)
        null_space_norm = np.linalg.norm(
            self._between_map - self._between_map @ (pseudoinverse @ stacked), axis=1
        )
        pseudoinverse = pseudoinverse.reshape(coefficient_count, subject_count, effect_count)
        between_estimate = np.einsum("bsa,sa->b", pseudoinverse, responses)

        within_adjustment = np.einsum(
            "bsa,saw->bw", pseudoinverse, self._within_covariates * weight[..., None]
        )
        influence = self._within_influence @ (self._within_map - self._between_map @ within_adjustment).T
        influence[self._is_full_rank] += (
            np.einsum("bsa,sa->sb", pseudoinverse, responses - covariates @ between_estimate)
            @ self._between_map.T
        )
        # Each effect's regression has ceil(coefficient_count / effect_count) coefficients.
        df = subject_count - max(-(-coefficient_count // effect_count), 1)
        standard_error = np.linalg.norm(influence, axis=0) * (
            np.sqrt(subject_count / df) if df > 0 else np.nan
        )
        is_estimable = null_space_norm <= _RELATIVE_TOLERANCE * np.linalg.norm(
            np.hstack([self._within_map, self._between_map]), axis=1
        )
        estimate = self._within_map @ self._within_estimate + self._between_map @ between_estimate
        is_single_subject = self._is_single_subject_within | self._find_single_subject_coefficients(
            stacked, np.repeat(np.arange(subject_count), effect_count), self._between_map
        )
        return LeastSquaresEstimates(
            np.where(is_estimable, estimate, np.nan),
            np.where(is_estimable & ~is_single_subject, standard_error, np.nan),
            df,
        )
