"""Property tests: for any text, the parsers and the design return a result or raise a `LongwiseError`."""

from contextlib import suppress

import numpy as np
import pandas as pd
from design_helpers import make_design, make_panel_data
from hypothesis import given, settings
from hypothesis import strategies as st

from longwise.errors import LongwiseError
from longwise.formula import parse_call, parse_condition, parse_formula

deterministic_settings = settings(derandomize=True, database=None, deadline=None, max_examples=300)

ATOMS = [
    "x",
    "w",
    "t",
    "a",
    "id",
    "day",
    "missing",
    "0",
    "1",
    "2",
    "1e999",
    "'p'",
    "'2020-01-02'",
    "TRUE",
    "{k}",
]
OPERATORS = [
    "+",
    "-",
    "*",
    "/",
    ":",
    "^",
    "%%",
    "|",
    "||",
    "==",
    "!=",
    "<",
    " and ",
    " or ",
    " in ",
    " not in ",
    "~",
]
FUNCTIONS = [
    "",
    "I",
    "log",
    "exp",
    "sin",
    "lag",
    "factor",
    "center",
    "scale",
    "offset",
    "shared",
    "ar1",
    "car1",
    "c",
    "-",
    "not ",
]
CALL_TEMPLATES = [
    "poly(%s, 2)",
    "ns(%s, df=2)",
    "bs(%s, knots=[0.5])",
    "scale(%s, by=id)",
    "center(%s, by=a:id)",
    "[%s, 1]",
    "s(%s, k=3)",
    "s(%s, by=a, period=2)",
    "mean(%s, by=id)",
    "ifelse(x > 0, %s, 1)",
    "pmin(%s, w)",
]

token_sequences = st.lists(
    st.sampled_from([*ATOMS, *OPERATORS, *FUNCTIONS, *"()[],=`'{} "]), max_size=12
).map("".join)
expressions = st.recursive(
    st.sampled_from(ATOMS),
    lambda operand_strategy: st.one_of(
        st.tuples(operand_strategy, st.sampled_from(OPERATORS), operand_strategy).map("".join),
        st.tuples(st.sampled_from(FUNCTIONS), operand_strategy).map(lambda pair: "{}({})".format(*pair)),
        st.tuples(st.sampled_from(CALL_TEMPLATES), operand_strategy).map(lambda pair: pair[0] % pair[1]),
    ),
    max_leaves=6,
)

DATA = make_panel_data(8).assign(
    day=lambda frame: pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.t, "D"), missing=np.nan
)
DATA.loc[3, ["x", "a"]] = np.nan
ENCODER = make_design("y ~ x", DATA, time_unit="days").encoder


@deterministic_settings
@given(st.one_of(st.text(), token_sequences, expressions))
def test_parsers_raise_only_longwise_errors(text):
    for parser, source in (
        (parse_formula, f"y ~ {text}"),
        (parse_condition, text),
        (parse_call, f"f({text})"),
    ):
        for candidate in (source, text):
            with suppress(LongwiseError):
                assert parser(candidate) is not None


@deterministic_settings
@given(st.one_of(st.just("y"), st.just("y"), expressions.map("I({})".format)), expressions)
def test_accepted_formula_has_a_finite_and_reproducible_encoding(left_side, right_side):
    with suppress(LongwiseError):
        design = make_design(f"{left_side} ~ {right_side}", DATA, terms={"k": "x + a"}, time_unit="days")
        (response,) = design.responses
        (fitted,), (reencoded,) = response.predictors, design.encode(response.name, DATA)
        assert np.isfinite(fitted.matrix).all()
        assert np.allclose(reencoded.matrix[response.records], fitted.matrix)
        assert np.allclose(reencoded.offset[response.records], fitted.offset)


@deterministic_settings
@given(expressions)
def test_accepted_condition_evaluates_to_one_boolean_per_row(text):
    with suppress(LongwiseError):
        condition_values = ENCODER.evaluate_condition(text, DATA)
        assert condition_values.shape == (len(DATA),)
        assert set(condition_values[~np.isnan(condition_values)]) <= {0, 1}
