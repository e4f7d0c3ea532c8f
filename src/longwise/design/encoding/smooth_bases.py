"""Bases for the penalised part of a smooth, in which the integral of f''(x)^2 is proportional to |weights|^2.

Independent normal weights with one sd are then the usual smoothing prior. On the fitted data each column has mean
0, and a row's mean squared norm is 1, so that sd is the prior's root mean square of the curve.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from longwise.arrays import FloatArray
from longwise.formula.smooths import DEFAULT_BASIS_SIZE, MIN_BASIS_SIZE, SmoothOptions


@dataclass(frozen=True, eq=False)
class PenalizedSplineBasis:
    """Natural cubic splines that are orthogonal, on the data, to each other and to every straight line."""

    origin: float
    width: float
    spline: Any  # a vector-valued `BSpline` of (x - origin) / width, on [0, 1]
    line: FloatArray  # (2, columns): the intercepts and slopes to subtract from `spline`

    def __call__(self, x: FloatArray) -> FloatArray:
        position = (x - self.origin) / self.width
        clipped = np.clip(position, 0, 1)
        extrapolated = self.spline(clipped) + (position - clipped)[:, None] * self.spline(clipped, nu=1)
        return extrapolated - self.line[0] - position[:, None] * self.line[1]

    def differentiate(self, x: FloatArray) -> FloatArray:
        return (self.spline(np.clip((x - self.origin) / self.width, 0, 1), nu=1) - self.line[1]) / self.width


@dataclass(frozen=True, eq=False)
class CyclicBasis:
    """The sine and cosine of each harmonic j over j^2: the eigenfunctions of the penalty on a circle."""

    period: float
    harmonic_count: int
    centre: FloatArray | float = 0.0
    scale: float = 1.0

    def __call__(self, x: FloatArray) -> FloatArray:
        harmonics = np.arange(1, self.harmonic_count + 1).repeat(2)
        angles = 2 * np.pi * (x[:, None] / self.period * harmonics + np.arange(len(harmonics)) % 2 / 4)
        return (np.sin(angles) / harmonics**2 - self.centre) / self.scale


def fit_smooth_basis(options: SmoothOptions, x: FloatArray) -> PenalizedSplineBasis | CyclicBasis:
    """Fit a basis to the sorted values `x`. Raises ValueError, with a user-facing reason, if they are too few."""
    distinct_values = np.unique(x % options.period if options.period else x)
    required_count = options.basis_size or MIN_BASIS_SIZE
    if len(distinct_values) < required_count:
        advice = "Lower k" if len(distinct_values) >= MIN_BASIS_SIZE else "Use the variable without s()"
        raise ValueError(
            f"it needs {required_count} distinct values, and the data have {len(distinct_values)}. {advice}"
        )
    basis_size = options.basis_size or min(DEFAULT_BASIS_SIZE, len(distinct_values))
    if not options.period:
        return _fit_spline_basis(x, np.quantile(distinct_values, np.linspace(0, 1, basis_size)))
    basis = CyclicBasis(options.period, basis_size // 2)
    columns = basis(x)
    return replace(basis, centre=columns.mean(axis=0), scale=float(np.sqrt(columns.var(axis=0).sum())))


def _fit_spline_basis(x: FloatArray, knots: FloatArray) -> PenalizedSplineBasis:
    """Return the Demmler-Reinsch basis of the natural cubic splines on `knots`, without its two straight lines."""
    from scipy.interpolate import BSpline, make_interp_spline

    origin, width = float(knots[0]), float(np.ptp(knots))
    position, knots = (x - origin) / width, (knots - origin) / width
    # f'' is linear between the knots and 0 at both ends. With inner values g, its squared integral is g' gram g.
    gaps = np.diff(knots)
    gram = np.diag(gaps[:-1] + gaps[1:]) / 3 + (np.diag(gaps[1:-1], 1) + np.diag(gaps[1:-1], -1)) / 6
    second_derivatives = np.pad(np.linalg.inv(np.linalg.cholesky(gram)).T, ((1, 1), (0, 0)))
    spline = make_interp_spline(knots, second_derivatives, k=1).antiderivative(2)
    columns, line_columns = spline(position), np.column_stack([np.ones(len(x)), position])
    line = np.linalg.lstsq(line_columns, columns)[0]
    _, singular_values, rotation = np.linalg.svd(columns - line_columns @ line, full_matrices=False)
    # Stored draws depend on each column's sign, so it is fixed here. The ramp breaks the ties of symmetric data.
    ramped = rotation * np.linspace(1, 1.1, len(rotation))
    signs = np.sign(ramped[np.arange(len(rotation)), np.abs(ramped).argmax(axis=1)])
    transform = rotation.T * signs * np.sqrt(len(x)) / np.linalg.norm(singular_values)
    return PenalizedSplineBasis(origin, width, BSpline(spline.t, spline.c @ transform, 3), line @ transform)
