"""The options of a penalised smooth, `s(x, k=10, by=factor, period=24)`."""

import math
from dataclasses import dataclass

from longwise import limits
from longwise.formula.constants import evaluate_number, split_arguments
from longwise.formula.syntax import SyntaxNode

SMOOTH_FUNCTION = "s"
SMOOTH_ARGUMENTS = ("k", "by", "period", "bs")
DEFAULT_BASIS_SIZE = 10
MIN_BASIS_SIZE = 3


@dataclass(frozen=True)
class SmoothOptions:
    basis_size: int | None  # `k`, which counts the constant and the linear function; None if it is not given
    by: SyntaxNode | None
    period: float | None


def parse_smooth_options(call: SyntaxNode) -> SmoothOptions:
    positional, keywords = split_arguments(call)
    if len(positional) > 1:
        raise positional[1].make_error(
            "s() takes one variable, and its options by name, as in s(x, k=10, by=arm)."
        )
    basis_size = evaluate_number(keywords["k"]) if "k" in keywords else None
    if basis_size is not None and (
        not MIN_BASIS_SIZE <= basis_size <= limits.MAX_BASIS_COLUMNS or basis_size % 1
    ):
        raise keywords["k"].make_error(
            f"k must be an integer from {MIN_BASIS_SIZE} to {limits.MAX_BASIS_COLUMNS}."
        )
    period = evaluate_number(keywords["period"]) if "period" in keywords else None
    if period is not None and not 0 < period < math.inf:
        raise keywords["period"].make_error("period must be a positive number.")
    if (basis := keywords.get("bs")) and basis.value not in (("cc", "cp") if period else ("cr",)):
        raise basis.make_error(_get_basis_advice(basis.value))
    return SmoothOptions(None if basis_size is None else int(basis_size), keywords.get("by"), period)


def _get_basis_advice(basis_name: str) -> str:
    if basis_name in ("cc", "cp"):
        return "a cyclic smooth needs the length of its cycle, as in s(hour, period=24)."
    if basis_name in ("re", "fs"):
        return "write random effects as (1 + time | id), and a curve for each subject as car1(time | id)."
    return "remove bs: s(x) is a penalised cubic spline, and s(x, period=24) is cyclic."


def find_smooth(term: tuple[SyntaxNode, ...]) -> SyntaxNode | None:
    """Return the call of `s` among the variables of `term`, if it has one."""
    return next((node for node in term if node.is_call_to(SMOOTH_FUNCTION)), None)


def expand_smooth(call: SyntaxNode) -> tuple[tuple[SyntaxNode, ...], ...]:
    """Return the terms of a smooth: the unpenalised level and slope, and then `call` as its penalised part."""
    options, variable = parse_smooth_options(call), split_arguments(call)[0][0]
    by = (options.by,) if options.by else ()
    if variable in by:
        raise call.make_error("by must be another variable than the one that is smoothed.")
    return (*([by] if by else []), *([] if options.period else [(variable, *by)]), (call, *by))
