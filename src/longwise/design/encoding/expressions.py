"""Evaluates expressions over columns to one number for each record. NaN means missing, also in logic."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray
from longwise.design.encoding.scope import (
    Scope,
    convert_time_zone,
    format_level,
    is_date,
    is_text,
    parse_date,
)
from longwise.errors import LongwiseError, format_suggestion
from longwise.formula import SyntaxNode
from longwise.formula.expressions import (
    STANDARDIZING_FUNCTIONS,
    bind_arguments,
    iterate_by_columns,
    iterate_columns,
    list_operands,
    parse_id_columns,
)
from longwise.formula.syntax import COMPARISONS
from longwise.limits import MAX_MAGNITUDE
from longwise.tables.dates import find_assumed_centuries, format_century_advice
from longwise.tables.time_zones import MIXED_ZONE

BOOLEAN_LABELS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_MIXED_ZONE_REASON = (
    "this has no time zone, and is compared with dates whose UTC offsets belong to several zones. Give it an "
    "offset, as in '2020-12-31T00:00+01:00', or remove the offsets from the data to compare local times."
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "I": np.positive,
    "mi": np.positive,  # `design.imputed` fills the missing values of the fitted data
    **{
        name: getattr(np, name)
        for name in ("log", "log1p", "log2", "log10", "exp", "sqrt", "abs", "sin", "cos")
    },
    "qlogis": lambda p: np.log(p) - np.log1p(-p),
    "plogis": lambda x: np.exp(-np.logaddexp(0, -x)),
}
EXTREMUM_FUNCTIONS: dict[str, Callable[..., Any]] = {"pmin": np.minimum, "pmax": np.maximum}
_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "%%": np.mod,
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}


@dataclass(frozen=True, eq=False)
class Standardization:
    """The fitted state of `center`, `scale` and `mean`. With `by`, there is a mean and an sd for each id."""

    mean: Any
    sd: Any


@dataclass(eq=False)
class ExpressionEvaluator:
    scope: Scope
    # The centres, bases and factor levels, each fitted at its first use.
    transform_state: dict[SyntaxNode, Any] = field(default_factory=dict)
    # The main table's evaluator, which fits the transforms of the columns that units inherit.
    parent: ExpressionEvaluator | None = None
    is_fitting: bool = False  # if true, comparing with a level that the data lack is an error
    is_lenient: bool = False  # if true, a non-finite result becomes NaN and raises no error
    column_overrides: dict[str, FloatArray] = field(default_factory=dict)  # by column name
    checked_records: BoolArray | bool = True  # the records on which a non-finite result is an error
    time_zone: object = None  # the zone shared by the dates of the expression being evaluated

    def get_or_fit_state[State](
        self, node: SyntaxNode, fit_state: Callable[[ExpressionEvaluator], State]
    ) -> State:
        if node not in self.transform_state:
            is_inherited = self.parent and all(
                map(self.scope.is_inherited, (*iterate_columns(node), *iterate_by_columns(node)))
            )
            self.transform_state[node] = (
                self.parent.get_or_fit_state(node, fit_state)
                if self.parent and is_inherited
                else fit_state(self)
            )
        return self.transform_state[node]

    def get_sorted_values(self, node: SyntaxNode) -> FloatArray:
        """Return the non-missing values of `node` on the listed records, sorted to be independent of row order."""
        values = self.evaluate(node)[: self.scope.listed_count]
        return np.sort(values[~np.isnan(values)])

    def evaluate(self, node: SyntaxNode) -> FloatArray:
        if node.kind in ("number", "boolean"):
            return self.check_finite(node, np.full(len(self.scope), float(node.value)))
        if node.kind == "text":
            raise node.make_error("text can only be compared with a column, as in arm == 'placebo'.")
        if node.kind == "name":
            return self.read_column(node.value)
        if node.is_call_to(*STANDARDIZING_FUNCTIONS):
            return self.evaluate_standardization(node)
        if node.is_call_to(*EXTREMUM_FUNCTIONS):
            return reduce(EXTREMUM_FUNCTIONS[node.value], map(self.evaluate, list_operands(node)))
        if node.is_call_to("ifelse"):
            return self.evaluate_ifelse(node)
        if node.is_infix(*COMPARISONS):
            comparisons = zip(node.children, node.operators, node.children[1:], strict=False)
            return _reduce_and(self.evaluate_comparison(*pair) for pair in comparisons)
        if node.is_infix("and", "or", "|", "||"):
            return (_reduce_and if node.is_infix("and") else _reduce_or)(
                map(self.evaluate_condition, node.children)
            )
        if node.kind == "prefix" and node.value == "not":
            return 1 - self.evaluate_condition(node.children[0])
        return self.evaluate_arithmetic(node)

    def evaluate_bounded(self, node: SyntaxNode) -> FloatArray:
        """Evaluate an outcome or an offset. Unlike an intermediate result, it has the bound of a table's cell."""
        values = self.evaluate(node)
        if (is_error := (np.abs(values) > MAX_MAGNITUDE) & self.checked_records).any():
            raise self.make_value_error(node, int(is_error.argmax()), f"exceeds {MAX_MAGNITUDE:g} in size")
        return values

    def evaluate_ifelse(self, node: SyntaxNode) -> FloatArray:
        """A branch may be missing or non-finite on the records that do not select it."""
        condition, *branches = list_operands(node)
        selector, result = self.evaluate_condition(condition), np.full(len(self.scope), np.nan)
        for branch, is_selected in zip(branches, (selector == 1, selector == 0), strict=True):
            mask = is_selected & self.checked_records
            result[is_selected] = replace(self, checked_records=mask).evaluate(branch)[is_selected]
        return result

    def get_dates(self, node: SyntaxNode) -> pd.Series | None:
        """Return the values of `node` if it names a column of dates, and otherwise None."""
        if node.kind != "name" or node.value in self.column_overrides:
            return None
        values = self.scope.read_covariate(node.value)
        return values if is_date(values) else None

    def find_time_zone(self, nodes: Iterable[SyntaxNode]) -> object:
        """Return the zone of the first of `nodes` that names a column of zone-aware dates."""
        zones = (dates.dt.tz for dates in map(self.get_dates, nodes) if dates is not None)
        return next((zone for zone in zones if zone is not None), None)

    def check_century(self, later: SyntaxNode, earlier: SyntaxNode) -> None:
        """Reject a two-digit year that makes `later - earlier`, such as an age, negative by over a year."""
        end, start = self.get_dates(later), self.get_dates(earlier)
        if end is None or start is None:
            return
        cells = self.scope.get_cells(earlier.value)
        if cells is None or cells.is_stored:
            return
        is_reversed = ((start.dt.year > end.dt.year + 1) & (start.dt.year >= 2000)).to_numpy()
        if is_reversed.any():
            is_reversed = is_reversed[: len(cells.codes)] & find_assumed_centuries(cells)[cells.codes]
        if is_reversed.any():
            reason = f"read as 20xx, this date is years after {later.value}. {format_century_advice(cells)}"
            raise self.scope.make_cell_error(int(is_reversed.argmax()), earlier.value, reason)

    def evaluate_arithmetic(self, node: SyntaxNode) -> FloatArray:
        if self.time_zone is None and (zone := self.find_time_zone(node.children)) is not None:
            return replace(self, time_zone=zone).evaluate_arithmetic(node)
        for later, symbol, earlier in zip(node.children, node.operators, node.children[1:], strict=False):
            if symbol == "-":
                self.check_century(later, earlier)
        result = self.evaluate(node.children[0])
        is_missing = np.isnan(result)
        with np.errstate(all="ignore"):
            if node.kind != "infix":
                result = (
                    _FUNCTIONS[node.value](result)
                    if node.kind == "call"
                    else _OPERATORS[node.value](0, result)
                )
            for symbol, child in zip(node.operators, node.children[1:], strict=True):
                other = self.evaluate(child)
                result, is_missing = _OPERATORS[symbol](result, other), is_missing | np.isnan(other)
        return self.check_finite(node, result, is_missing)

    def check_finite(
        self, node: SyntaxNode, values: FloatArray, is_missing: BoolArray | bool = False
    ) -> FloatArray:
        is_invalid = ~(np.isfinite(values) | is_missing)
        if (is_error := is_invalid & self.checked_records).any() and not self.is_lenient:
            raise self.make_value_error(node, int(is_error.argmax()), "is not a finite number")
        return np.where(is_invalid | is_missing, np.nan, values)

    def make_value_error(self, node: SyntaxNode, record: int, problem: str) -> LongwiseError:
        column = next(iterate_columns(node), None)
        if column is None:
            return node.make_error(f"{node.label} {problem}.")
        reason = f"{node.label} {problem} here. Correct the value, declare it missing, or change the formula"
        return self.scope.make_cell_error(record, column, reason)

    def read_column(self, name: str) -> FloatArray:
        if name in self.column_overrides:
            return self.column_overrides[name]
        values = self.scope.read_covariate(name)
        if is_text(values) and values.notna().any():
            reason = "the model needs a number here, and this column holds text"
            raise self.scope.make_cell_error(int(values.notna().argmax()), name, reason)
        if is_date(values):
            return self.scope.convert_to_time_units(convert_time_zone(values, self.time_zone), name)
        return values.to_numpy(float)

    def evaluate_condition(self, node: SyntaxNode) -> FloatArray:
        """Return 1, 0 or NaN for each record. A column of TRUE and FALSE, or yes and no, is a valid condition."""
        if node.kind == "name" and is_text(text := self.scope.read_covariate(node.value)):
            truth_values = [BOOLEAN_LABELS.get(level.casefold(), -1.0) for level in text.cat.categories]
            values = np.array([*truth_values, np.nan])[text.cat.codes]
        else:
            values = self.evaluate(node)
        if not (np.isin(values, (0, 1)) | np.isnan(values)).all():
            raise node.make_error(
                f"'{node.label}' is not a condition. Compare it with something, as in visit == 0."
            )
        return values

    def evaluate_comparison(self, left: SyntaxNode, symbol: str, right: SyntaxNode) -> FloatArray:
        if symbol in ("in", "not in"):
            is_member = _reduce_or(self.evaluate_comparison(left, "==", item) for item in right.children)
            return is_member if symbol == "in" else 1 - is_member
        for side, other in ((left, right), (right, left)):
            if (
                side.kind == "name"
                and is_text(text := self.scope.read_covariate(side.value))
                and text.notna().any()
            ):
                if symbol not in ("==", "!="):
                    raise side.make_error(f"'{side.label}' holds text, which has no order. Use ==, != or in.")
                is_equal = self.compare_text(side, other)
                return is_equal if symbol == "==" else 1 - is_equal
        left_values, right_values = self.evaluate_operand(left, right), self.evaluate_operand(right, left)
        return np.where(
            np.isnan(left_values) | np.isnan(right_values),
            np.nan,
            _OPERATORS[symbol](left_values, right_values),
        )

    def compare_text(self, column: SyntaxNode, other: SyntaxNode) -> FloatArray:
        text = self.scope.read_covariate(column.value)
        if other.kind == "name" and self.scope.has_column(other.value):
            other_text = self.scope.read_covariate(other.value).map(format_level, na_action="ignore")
            return np.where(
                text.isna() | other_text.isna(), np.nan, text.astype(object) == other_text.astype(object)
            )
        if other.kind == "boolean":
            return 1 - np.abs(self.evaluate_condition(column) - float(other.value))
        if other.kind not in ("text", "number"):
            raise other.make_error(
                f"'{column.label}' holds text, so compare it with text in quotes: '{other.label}'."
            )
        levels = list(text.cat.categories)
        if self.is_fitting and other.value not in levels:
            hint = format_suggestion(other.value, levels) or f" It has {len(levels)}, such as '{levels[0]}'."
            raise other.make_error(f"'{column.label}' has no level '{other.value}'.{hint}")
        return np.where(text.isna(), np.nan, text == other.value)

    def evaluate_operand(self, node: SyntaxNode, other: SyntaxNode) -> FloatArray:
        """Evaluate `node`, parsing a text literal as a date or a number if the column `other` has that type."""
        if node.kind == "text" and other.kind == "name":
            return np.full(len(self.scope), _parse_literal(node, self.scope.read_covariate(other.value)))
        if node.kind == "name" and other.kind in ("text", "name"):
            values = self.scope.read_covariate(node.value)
            if is_date(values) and (other.kind == "text" or is_date(self.scope.read_covariate(other.value))):
                zone = self.find_time_zone((node, other))
                if values.dt.tz is None and str(zone) == MIXED_ZONE:
                    raise node.make_error(_MIXED_ZONE_REASON)
                return self.scope.convert_to_seconds(convert_time_zone(values, zone))
        return self.evaluate(node)

    def evaluate_standardization(self, node: SyntaxNode) -> FloatArray:
        argument, options = bind_arguments(node)
        values = self.evaluate(argument)
        standardization = self.get_or_fit_state(node, lambda evaluator: evaluator.fit_standardization(node))
        mean, sd = standardization.mean, standardization.sd
        if "by" in options:  # An id that is absent from the fit is standardised on its new rows.
            ids, new_standardization = self.read_id_index(options["by"]), self.fit_standardization(node)
            mean = mean.combine_first(new_standardization.mean).reindex(ids).to_numpy()
            sd = sd.combine_first(new_standardization.sd).reindex(ids).to_numpy()
        if node.value == "mean":
            return mean
        if node.value == "center":
            return values - mean
        with np.errstate(all="ignore"):
            sd = np.where(np.isinf(sd), np.nan, sd)  # an overflowed sd would make every value 0
            return self.check_finite(node, (values - mean) / sd, np.isnan(values))

    @np.errstate(over="ignore", invalid="ignore")
    def fit_standardization(self, node: SyntaxNode) -> Standardization:
        argument, options = bind_arguments(node)
        if "by" in options:
            values = pd.Series(self.evaluate(argument), self.read_id_index(options["by"])).iloc[
                : self.scope.listed_count
            ]
            grouped = values.groupby(level=list(range(values.index.nlevels)), observed=True)
            return Standardization(grouped.mean(), grouped.std())
        sample = pd.Series(self.get_sorted_values(argument))
        if node.value == "scale" and sample.nunique() == 1:
            raise node.make_error(
                f"'{argument.label}' is constant, so it cannot be scaled. Remove it from the formula."
            )
        return Standardization(sample.mean(), sample.std())

    def read_id_index(self, by: SyntaxNode) -> pd.Index:
        ids = [self.scope.read_ids(column).astype(object) for column in parse_id_columns(by)]
        return pd.MultiIndex.from_arrays(ids) if len(ids) > 1 else pd.Index(ids[0])


def _parse_literal(node: SyntaxNode, column: pd.Series) -> float:
    try:
        if is_date(column):
            date = parse_date(node.value, column)
            if str(column.dt.tz) == MIXED_ZONE and pd.Timestamp(node.value).tz is None:
                raise node.make_error(_MIXED_ZONE_REASON)
            return float(Scope.convert_to_seconds(pd.Series([date]))[0])
        return float(node.value) if column.notna().any() else np.nan
    except ValueError, TypeError:
        expected_type = "dates: write one as '2020-12-31'" if is_date(column) else "numbers"
        raise node.make_error(f"this is compared with a column of {expected_type}.") from None


def _reduce_and(conditions: Iterable[FloatArray]) -> FloatArray:
    return reduce(lambda left, right: np.where((left == 0) | (right == 0), 0.0, left * right), conditions)


def _reduce_or(conditions: Iterable[FloatArray]) -> FloatArray:
    return 1 - _reduce_and(1 - condition for condition in conditions)
