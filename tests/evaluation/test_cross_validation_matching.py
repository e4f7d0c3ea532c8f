"""Tests which fits can be compared, and on what scale. No test here samples."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from longwise.api.fitting import load_and_prepare_model
from longwise.errors import DataError, ModelError
from longwise.evaluation.cross_validation.matching import match_subjects, require_same_data
from longwise.evaluation.cross_validation.outcomes import resolve_outcomes


def make_data():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"id": np.repeat(list("abcdefgh"), 3), "week": np.tile([0, 1, 2], 8)})
    data = data.assign(y=rng.normal(0, 2, 24), z=rng.normal(size=24), p=rng.uniform(0.1, 0.9, 24))
    by_subject = data.groupby("id")["y"]
    return data.assign(
        base=rng.uniform(1, 2, 8).repeat(3),
        arm=np.repeat(["drug", "control"], 12),
        count=rng.poisson(1, 24),
        y_mean=by_subject.transform("mean"),
        y_first=by_subject.transform("first"),
    )


DATA = make_data()
Y, P, BASE = (DATA[name].to_numpy() for name in ("y", "p", "base"))


def resolve_second_outcomes(first, second, second_data=DATA, first_data=DATA, **keys):
    """Return the second fit's outcomes. `first` and `second` are left sides, separated by semicolons."""
    fits = {}
    for name, sides, data in ("first", first, first_data), ("second", second, second_data):
        outcomes = [{"formula": f"{side} ~ week + (1 | id)", **keys} for side in sides.split(";")]
        prepared_model = load_and_prepare_model({"outcome": outcomes}, data)
        fits[name] = SimpleNamespace(
            prepared_model=prepared_model, design=prepared_model.design, model=prepared_model.model
        )
    subject_indices = match_subjects(fits, ())[1]
    outcomes = resolve_outcomes({name: fit.design for name, fit in fits.items()}, subject_indices)
    require_same_data(fits, outcomes)
    return outcomes["second"]


@pytest.mark.parametrize(
    "left",
    [
        *(
            "center(y, by=id)",
            "scale(y, by=arm)",
            "exp(center(y, by=id))",
            "abs(y)",
            "sqrt(abs(y))",
            "I(y^2)",
        ),
        *(
            "I(y^-2)",
            "I(y * y)",
            "I(y^3 - 4 * y)",
            "I(y - 1 / y)",
            "I(y > 0)",
            "I(y * (y > 0))",
            "I(y * week)",
        ),
        *("abs(y - base)", "I((y / base)^4)", "I(y + abs(y))", "I(y - y_mean)", "I(y - y_first)"),
    ],
)
def test_noninvertible_transform_raises(left):
    with pytest.raises(ModelError, match=r"second: .* not a smooth one-to-one transformation of y, because"):
        resolve_second_outcomes("y", left)
    assert resolve_second_outcomes(left, left, DATA[::-1])


@pytest.mark.parametrize(
    ("column", "left", "derivative"),
    [
        ("y", "scale(y)", 1 / Y.std(ddof=1)),
        ("y", "I(y^3)", 3 * Y**2),
        ("y", "I(1 / y)", Y**-2),
        ("y", "I(2^y)", 2**Y * np.log(2)),
        ("y", "I(y / base)", 1 / BASE),
        ("y", "I(100 * (base - y) / base)", 100 / BASE),
        ("y", "I(y - center(z, by=id))", 1),
        ("y", "I(y * (1 + (arm == 'drug')))", np.repeat([2, 1], 12)),
        ("y", "log(y + sqrt(y^2 + 1))", 1 / np.sqrt(Y**2 + 1)),
        ("p", "I(p^2)", 2 * P),
        ("p", "abs(p - base)", 1),
        ("p", "log(p / (1 - p))", 1 / (P * (1 - P))),
        ("I(base - p)", "I(base / p)", BASE / P**2),
    ],
)
def test_jacobian_equals_the_analytic_derivative(column, left, derivative):
    (outcome,) = resolve_second_outcomes(column, left)
    assert outcome.response.log_jacobian == pytest.approx(np.log(derivative * np.ones(24)))


def test_transform_with_infinite_derivative_raises():
    with pytest.raises(ModelError, match=f"infinite at {(DATA['count'] == 0).sum()} values"):
        resolve_second_outcomes("count", "sqrt(count)")


def test_shifted_count_needs_no_jacobian():
    (outcome,) = resolve_second_outcomes("count", "I(2 * count + 1)", family="poisson")
    assert not outcome.response.log_jacobian.any()


def test_outcomes_may_depend_on_each_other_only_without_a_cycle():
    ratio, plain = resolve_second_outcomes("y;p", "I(p / y);p")
    assert (ratio.column, plain.column) == ("y", "p")
    assert ratio.response.log_jacobian == pytest.approx(np.log(P / Y**2))
    with pytest.raises(ModelError, match="each depend on the other"):
        resolve_second_outcomes("y;z", "I(y + z);I(z - y)")


@pytest.mark.parametrize(
    "other",
    [
        DATA.assign(id=DATA["id"].str.upper()),
        DATA.assign(y=Y.reshape(8, 3)[:, ::-1].ravel()),
        DATA.assign(week=DATA["week"] + 1),
        DATA.assign(week=DATA["week"].mask(DATA.index == 4)),
    ],
    ids=["other subjects", "values permuted within subjects", "other visits", "missing covariate"],
)
def test_fits_of_different_rows_raise(other):
    with pytest.raises(DataError, match="not fits of the same data"):
        resolve_second_outcomes("y", "y", other)


def test_standardised_outcomes_in_different_units_raise():
    with pytest.raises(DataError, match="units differ"):
        resolve_second_outcomes("scale(y)", "scale(y)", DATA.assign(y=1000 * Y))


def test_equal_successes_of_different_trials_raise():
    with pytest.raises(DataError, match="numbers of trials differ"):
        resolve_second_outcomes(
            "count", "count", DATA.assign(n=20), DATA.assign(n=10), family="binomial", trials="n"
        )


def test_crossed_groups_need_a_named_subject():
    prepared_model = load_and_prepare_model(
        "y ~ (1 | rater) + (1 | item)", DATA.assign(rater=DATA["id"], item=DATA["week"])
    )
    fits = {
        "crossed": SimpleNamespace(
            prepared_model=prepared_model, design=prepared_model.design, model=prepared_model.model
        )
    }
    with pytest.raises(ModelError, match="crossed"):
        match_subjects(fits, ())
    assert len(match_subjects(fits, ("rater",))[0]) == 8
