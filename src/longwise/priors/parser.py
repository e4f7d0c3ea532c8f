"""The parser of one prior. Arguments are keyword-only, so that a precision cannot be mistaken for a variance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from longwise.errors import ModelError, format_suggestion
from longwise.formula import Constant, ParsedCall, parse_call
from longwise.formula.syntax import parse_expression
from longwise.priors import distributions
from longwise.priors.matrices import is_positive_definite
from longwise.priors.mixture_parser import MIXTURE_FUNCTIONS, parse_mixture
from longwise.priors.wishart import ParsedWishart

type Prior = (
    distributions.Distribution
    | distributions.Fixed
    | distributions.LKJ
    | distributions.MultivariateNormal
    | ParsedWishart
)

# Within these bounds, no product or square of two arguments overflows.
MAX_MAGNITUDE, MIN_MAGNITUDE = 1e100, 1e-100


class _PriorArgument(NamedTuple):
    """One argument of a distribution. `keywords` maps each alternative keyword to the converter of its value."""

    keywords: dict[str, Callable[[Any], Any]]
    is_positive: bool = False
    is_array: bool = False
    default: float | None = None

    def __str__(self) -> str:
        return _format_alternatives([f"{keyword}=" for keyword in self.keywords])


def _make_real_argument(*keywords: str, default: float | None = None) -> _PriorArgument:
    return _PriorArgument(dict.fromkeys(keywords, float), default=default)


def _make_positive_argument(keyword: str, **converters: Callable[[float], float]) -> _PriorArgument:
    return _PriorArgument({keyword: float, **converters}, is_positive=True)


def _make_matrix_argument(*keywords: str) -> _PriorArgument:
    return _PriorArgument({key: lambda value, key=key: (key, value) for key in keywords}, is_array=True)  # type: ignore[misc]


def _build_uniform(lower: float, upper: float) -> distributions.Uniform:
    if lower >= upper:
        raise ModelError("'lower' must be below 'upper'.")
    return distributions.Uniform(lower, upper)


def _build_multivariate_normal(
    mean: Any, matrix_argument: tuple[str, Any]
) -> distributions.MultivariateNormal:
    keyword, value = matrix_argument
    matrix = np.atleast_2d(value)
    if matrix.shape[0] != matrix.shape[1] or not is_positive_definite(matrix):
        raise ModelError(f"'{keyword}' must be a symmetric, positive definite matrix.")
    precision = matrix if keyword == "precision" else np.linalg.inv(matrix)
    return distributions.MultivariateNormal(
        np.asarray(mean), precision if np.ndim(value) else precision[0, 0]
    )


def _make_wishart_signature(name: str, *keywords: str) -> tuple[Callable[..., Prior], list[_PriorArgument]]:
    return lambda df, matrix: ParsedWishart(name, df, *matrix), [_DF, _make_matrix_argument(*keywords)]


_SD = _make_positive_argument(
    "sd", variance=lambda variance: variance**0.5, precision=lambda precision: precision**-0.5
)
_RATE = _make_positive_argument("rate", scale=lambda scale: 1 / scale)
_DF, _SCALE, _SHAPE = (
    _make_positive_argument("df"),
    _make_positive_argument("scale"),
    _make_positive_argument("shape"),
)
_LOCATION = _make_real_argument("location", "mean", default=0.0)

_SIGNATURES: dict[str, tuple[Callable[..., Prior], list[_PriorArgument]]] = {
    "normal": (distributions.Normal, [_make_real_argument("mean", default=0.0), _SD]),
    "student_t": (distributions.StudentT, [_DF, _LOCATION, _SCALE]),
    "cauchy": (distributions.Cauchy, [_make_real_argument("location", default=0.0), _SCALE]),
    "half_normal": (distributions.HalfNormal, [_SD]),
    "half_t": (distributions.HalfT, [_DF, _SCALE]),
    "half_cauchy": (distributions.HalfCauchy, [_SCALE]),
    "exponential": (distributions.Exponential, [_RATE]),
    "gamma": (distributions.Gamma, [_SHAPE, _RATE]),
    "inverse_gamma": (distributions.InverseGamma, [_SHAPE, _SCALE]),
    "log_normal": (
        distributions.LogNormal,
        [_make_real_argument("meanlog", default=0.0), _make_positive_argument("sdlog")],
    ),
    "beta": (distributions.Beta, [_make_positive_argument("a"), _make_positive_argument("b")]),
    "uniform": (_build_uniform, [_make_real_argument("lower"), _make_real_argument("upper")]),
    "flat": (distributions.Flat, []),
    "fixed": (
        distributions.Fixed,
        [_PriorArgument({"value": lambda value: value if value.ndim else float(value)}, is_array=True)],
    ),
    "lkj": (distributions.LKJ, [_make_positive_argument("eta")]),
    "multivariate_normal": (
        _build_multivariate_normal,
        [
            _PriorArgument({"mean": np.asarray}, is_array=True, default=0.0),
            _make_matrix_argument("covariance", "precision"),
        ],
    ),
    "inverse_wishart": _make_wishart_signature("inverse_wishart", "scale", "mean"),
    "wishart": _make_wishart_signature("wishart", "scale"),
    "dwish": _make_wishart_signature("dwish", "R"),
}


def parse_prior(key: str, text: str) -> Prior:
    """Parse `text`. `key` is the prior's full key, for error messages. It is empty for a prior outside a model."""
    if not isinstance(text, str):
        raise make_prior_error(
            key, 'write the prior as text, such as "normal(mean=0, sd=10)" or "fixed(value=1)".'
        )
    tree = parse_expression(text, _format_location(key))
    try:
        if tree.kind in ("call", "name") and tree.value in MIXTURE_FUNCTIONS:
            return parse_mixture(tree)
        return _build_prior(parse_call(text, _format_location(key)))
    except ModelError as error:
        if str(error).startswith(_format_location(key)):  # a syntax error, which has its location
            raise
        raise make_prior_error(key, str(error)) from None


def make_prior_error(key: str, reason: str) -> ModelError:
    return ModelError(f"{_format_location(key)}: {reason}")


def _format_location(key: str) -> str:
    return f"[priors] {key}" if key else "The prior"


def _build_prior(call: ParsedCall) -> Prior:
    if call.name not in _SIGNATURES:
        names = [*_SIGNATURES, *MIXTURE_FUNCTIONS]
        hint = format_suggestion(call.name, names) or f" Choose from: {', '.join(names)}."
        raise ModelError(f"there is no distribution '{call.name}'.{hint}")
    constructor, arguments = _SIGNATURES[call.name]
    usage = f"{call.name} takes {'; and '.join(map(str, arguments)) or 'no arguments'}"
    if call.arguments:
        raise ModelError(f"name each argument with a keyword: {usage}.")
    valid_keywords = [keyword for argument in arguments for keyword in argument.keywords]
    for keyword in call.keywords:
        if keyword not in valid_keywords:
            raise ModelError(
                f"there is no argument '{keyword}': {usage}.{format_suggestion(keyword, valid_keywords)}"
            )
    return constructor(*(_read_argument(call, argument) for argument in arguments))


def _read_argument(call: ParsedCall, argument: _PriorArgument) -> Any:
    supplied_keywords = [keyword for keyword in argument.keywords if keyword in call.keywords]
    if len(supplied_keywords) > 1:
        raise ModelError(f"give '{supplied_keywords[0]}' or '{supplied_keywords[1]}', not both.")
    if not supplied_keywords:
        if argument.default is None:
            raise ModelError(f"{call.name} needs {argument}.")
        return argument.default
    keyword = supplied_keywords[0]
    value = _to_float_array(keyword, call.keywords[keyword], argument.is_array)
    if argument.is_positive and value <= 0:
        raise ModelError(f"'{keyword}' must be above 0, not {value:g}: the prior would be improper.")
    if (abs(value) > MAX_MAGNITUDE).any() or ((value != 0) & (abs(value) < MIN_MAGNITUDE)).any():
        raise ModelError(
            f"'{keyword}' must be finite, with a magnitude between {MIN_MAGNITUDE:g} and {MAX_MAGNITUDE:g}."
        )
    return argument.keywords[keyword](value if argument.is_array else float(value))


def _to_float_array(keyword: str, value: Constant, is_array: bool) -> np.ndarray:
    elements = (
        np.array(value, dtype=object) if is_array else np.array(value if isinstance(value, float) else None)
    )
    if (
        elements.ndim > 2
        or not elements.size
        or not all(isinstance(element, float) for element in elements.flat)
    ):
        matrix_hint = ", or a matrix with rows of one length, such as [[2, 0], [0, 1]]" if is_array else ""
        raise ModelError(f"'{keyword}' must be a number{matrix_hint}.")
    return elements.astype(float)


def _format_alternatives(options: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(options[:-1]), options[-1]]))
