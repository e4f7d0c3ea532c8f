"""Polynomial and spline bases that match R's `poly`, `ns` and `bs`. Each is fitted once, and reused on new data."""

from dataclasses import dataclass

import numpy as np

from longwise.arrays import FloatArray
from longwise.formula.expressions import BasisOptions


@dataclass(frozen=True, eq=False)
class PolynomialBasis:
    """p[j + 1] = ((x - shifts[j]) p[j] - norms[j] p[j - 1]) / norms[j + 1], from p[0] = `constant`."""

    shifts: FloatArray
    norms: FloatArray
    constant: float

    def __call__(self, x: FloatArray) -> FloatArray:
        p = [np.zeros_like(x), np.full_like(x, self.constant)]
        for j, shift in enumerate(self.shifts):
            p.append(((x - shift) * p[-1] - self.norms[j] * p[-2]) / self.norms[j + 1])
        return np.column_stack(p[2:])


@dataclass(frozen=True)
class PowerBasis:
    degree: int

    def __call__(self, x: FloatArray) -> FloatArray:
        return x[:, None] ** np.arange(1, self.degree + 1)


@dataclass(frozen=True, eq=False)
class SplineBasis:
    """B-splines, omitting the first. Natural splines are combinations that are linear beyond the boundary knots."""

    knots: FloatArray  # each boundary knot is repeated degree + 1 times
    degree: int
    is_natural: bool

    def __call__(self, x: FloatArray) -> FloatArray:
        from scipy.interpolate import BSpline

        splines = BSpline(self.knots, np.eye(len(self.knots) - self.degree - 1)[:, 1:], self.degree)
        if not self.is_natural:
            return splines(x)
        boundary_knots = self.knots[[0, -1]]
        clipped = np.clip(x, *boundary_knots)
        linear_tail_basis = np.linalg.qr(splines(boundary_knots, nu=2).T, mode="complete")[0][:, 2:]
        return (splines(clipped) + (x - clipped)[:, None] * splines(clipped, nu=1)) @ linear_tail_basis


def fit_basis(
    function: str, options: BasisOptions, x: FloatArray
) -> PolynomialBasis | PowerBasis | SplineBasis:
    """Fit a basis to the non-missing values `x`. Raises ValueError, with a user-facing reason, if that fails."""
    if options.is_raw:
        return PowerBasis(options.degree)
    distinct_count = len(np.unique(x))
    if distinct_count <= options.column_count:
        raise ValueError(
            f"it needs {options.column_count + 1} distinct values, and the data have {distinct_count}. "
            "Lower its degree or df"
        )
    if function == "poly":
        return _fit_orthogonal_polynomial(np.sort(x), options.degree)
    interior_knot_count = options.column_count - (1 if function == "ns" else options.degree)
    interior_knots = (
        np.quantile(x, np.linspace(0, 1, interior_knot_count + 2)[1:-1])
        if options.knots is None
        else np.array(options.knots)
    )
    minimum, maximum = x.min(), x.max()
    if (np.diff([minimum, *interior_knots, maximum]) <= 0).any():
        raise ValueError(
            f"its knots ({', '.join(f'{knot:g}' for knot in interior_knots)}) must differ and lie inside the data's "
            f"range, {minimum:g} to {maximum:g}. Lower df, or give other knots="
        )
    multiplicity = options.degree + 1
    return SplineBasis(
        np.array([*[minimum] * multiplicity, *interior_knots, *[maximum] * multiplicity]),
        options.degree,
        function == "ns",
    )


def _fit_orthogonal_polynomial(x: FloatArray, degree: int) -> PolynomialBasis:
    constant = len(x) ** -0.5
    previous, current, shifts, norms = np.zeros_like(x), np.full_like(x, constant), [], [0.0]
    for _ in range(degree):
        shifts.append(x @ current**2)
        unnormalized = (x - shifts[-1]) * current - norms[-1] * previous
        norms.append(float(np.linalg.norm(unnormalized)))
        previous, current = current, unnormalized / norms[-1]
    return PolynomialBasis(np.array(shifts), np.array(norms), constant)
