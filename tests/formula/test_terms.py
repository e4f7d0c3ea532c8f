import pytest

from longwise import limits
from longwise.errors import LimitError, ModelError
from longwise.formula import parse_call, parse_formula, parse_right_side


def format_terms(terms):
    return " ".join(":".join(node.label for node in term) or "1" for term in terms)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a * b + c", "1 a b c a:b"),
        ("a * b - a:b", "1 a b"),
        ("a * b - b:a", "1 a b"),
        ("0 + a", "a"),
        ("a - 1", "a"),
        ("-1 + a", "a"),
        ("a / b", "1 a a:b"),
        ("(a + b) / c", "1 a b a:b:c"),
        ("a / b / c", "1 a a:b a:b:c"),
        ("(a + b + c)^2", "1 a b c a:b a:c b:c"),
        ("(a + b):c", "1 a:c b:c"),
        ("a:a + log(x) + log( x )", "1 a log(x)"),
        ("`dose (mg/kg)` + log(`a b`) + âge.1", "1 dose (mg/kg) log(a b) âge.1"),
        ("{x}:c", "1 a:c b:c"),
        ("c + {none}", "c a b"),
    ],
)
def test_formula_expands_to_the_expected_terms(text, expected):
    assert (
        format_terms(parse_right_side(text, named_terms={"x": "a + b", "none": "0 + {x}"}).terms) == expected
    )


def test_shared_offset_group_and_process_terms_are_parsed():
    right_side = parse_formula(
        "y ~ shared(m) + offset(log(n)) + (t || a/b) + (0 + u | c) + car1(t | a:b)"
    ).right_side
    assert (format_terms(right_side.terms), format_terms(right_side.shared)) == ("1", "m")
    assert [node.label for node in right_side.offsets] == ["log(n)"]
    assert [
        (group.name, group.columns, format_terms(group.terms), group.is_correlated)
        for group in right_side.groups
    ] == [
        ("a", ("a",), "1 t", False),
        ("a:b", ("a", "b"), "1 t", False),
        ("c", ("c",), "u", True),
        ("car1", ("a", "b"), "1", True),
    ]


def test_shared_intercept_replaces_the_outcome_intercept():
    right_side = parse_formula("y ~ shared(1) + x").right_side
    assert (format_terms(right_side.terms), format_terms(right_side.shared)) == ("x", "1")


@pytest.mark.parametrize(
    ("text", "expected_message", "expected_token"),
    [
        ("y ~ x + eval('x')", "no function 'eval'", "eval"),
        ("y ~ sqr(x)", "Did you mean 'sqrt'", "sqr"),
        ("y ~ x + (1 | id", "never closed", "("),
        ("y ~ x + 1 | id", "needs parentheses", "|"),
        ("y ~ t^2", "I(t^2)", "^"),
        ("y ~ body mass", "backticks", "mass"),
        ("y ~ x + {covariate}", "Did you mean 'covariates'", "{covariate}"),
        ("y ~ x + 2", "not a term", "2"),
        ("y ~ ns(x)", "df=", "ns"),
        ("y ~ x:shared(z)", "interaction", "shared"),
        ("y ~ ar1(t)", "ar1(time | id)", "ar1"),
        ("y + z ~ x", "formula of its own", "+"),
        ("y ~ x + y", "both sides", "y"),
        ("y ~ x$z", "no meaning", "$"),
    ],
)
def test_error_underlines_the_invalid_token(text, expected_message, expected_token):
    with pytest.raises(ModelError) as error_info:
        parse_formula(text, named_terms={"covariates": "a"})
    message, line, marker = str(error_info.value).split("\n")
    assert expected_message in message
    assert line[marker.index("^") : len(marker)] == expected_token


def test_recursive_named_term_raises():
    with pytest.raises(ModelError, match="inserts itself"):
        parse_formula("y ~ {a}", named_terms={"a": "x + {b}", "b": "{a}"})


@pytest.mark.parametrize(
    "right_side",
    [
        "x + " * limits.MAX_FORMULA_CHARACTERS + "x",
        "(" * 500 + "x" + ")" * 500,
        "-" * 500 + "x",
        "I(" + "x^" * 500 + "x)",
        "*".join(f"x{n}" for n in range(60)),
        "(" + "+".join(f"x{n}" for n in range(200)) + ")^3",
        "+".join(["(a+b+c+d+e+f+g+h)^8"] * 900),
        "{t30}",
    ],
    ids=range(8),
)
def test_oversized_formula_raises_limit_error(right_side):
    doubling_terms = {"t0": "x"} | {f"t{n + 1}": f"{{t{n}}} + {{t{n}}}" for n in range(30)}
    with pytest.raises(LimitError):
        parse_formula(f"y ~ {right_side}", named_terms=doubling_terms)


def test_long_sum_does_not_exceed_the_nesting_limit():
    assert len(parse_right_side("+".join(f"x{n}" for n in range(1500))).terms) == 1501


def test_call_arguments_evaluate_to_constants():
    call = parse_call("dwish(3, R=[[2, 0], [0, 1/4]], df=-2^2, upper=inf, kind='a', of=c(1e-3, .5))")
    assert (call.name, call.arguments) == ("dwish", (3,))
    assert call.keywords == {
        "R": [[2, 0], [0, 0.25]],
        "df": -4,
        "upper": float("inf"),
        "kind": "a",
        "of": [0.001, 0.5],
    }


@pytest.mark.parametrize("text", ["normal(sd=1, sd=2)", "normal(sd=1/0)", "normal(sd=f(1))", "1 + 2", ""])
def test_invalid_call_error_starts_with_its_location(text):
    with pytest.raises(ModelError, match=r"^priors\.x: "):
        parse_call(text, "priors.x")
