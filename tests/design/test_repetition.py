"""Observations and ids that would be counted more than once."""

import numpy as np
import pandas as pd
import pytest
from design_helpers import make_design, make_formula_model

from longwise.design import StoredDesign, build_design, load_tables
from longwise.errors import DataError
from longwise.spec import load_model_spec

SUBJECT, VISIT = (axis.ravel() for axis in np.indices((30, 3)))


def make_data(**columns):
    y = np.random.default_rng(1).normal(size=len(SUBJECT))
    return pd.DataFrame({"id": SUBJECT, "visit": VISIT, "y": y} | columns)


def make_ids(pattern="{}", is_padded=VISIT == 0):
    return [
        pattern.format(str(index + 1).zfill(3 * padded))
        for index, padded in zip(SUBJECT, is_padded, strict=False)
    ]


@pytest.mark.parametrize(
    ("family", "values"),
    [("gaussian", np.sin(SUBJECT)), ("poisson", SUBJECT % 5), ("bernoulli", SUBJECT % 2)],
)
@pytest.mark.parametrize("right_side", ["1", "(1 | id)"])
def test_subject_level_outcome_is_rejected(family, values, right_side):
    with pytest.raises(
        DataError, match=r"'z' is constant within every level of 'id', so 30 observations .* as 90"
    ):
        make_design(f"z ~ {right_side}", make_data(z=values), subject="id", family=family)


def test_subject_level_outcome_is_accepted_on_one_row():
    model, z = make_formula_model("y ~ (1 | id)", "z ~ 1"), np.sin(SUBJECT)
    with pytest.raises(DataError, match="'z' is constant"):
        make_design(model, make_data(z=z))
    design = make_design(model, make_data(z=np.where(VISIT == 0, z, np.nan)))
    assert np.isfinite(design.responses[1].y).sum() == 30


def test_few_agreeing_binary_repeats_are_accepted():
    data = make_data(z=SUBJECT % 2)[(VISIT == 0) | (SUBJECT < 2)]
    assert len(make_design("z ~ 1", data, subject="id", family="bernoulli").responses[0].y) == 34


@pytest.mark.parametrize("formula", ["y ~ visit + (1 | id)", "y ~ (1 | id)", "y ~ ar1(visit | id)"])
@pytest.mark.parametrize("pattern", ["{}", "S-{}"])
def test_ids_that_lost_leading_zeros_are_rejected(formula, pattern):
    with pytest.raises(
        DataError, match=f"'{pattern.format('001')}' differ only in leading zeros.*30 such pairs"
    ):
        make_design(formula, make_data(id=make_ids(pattern)))


def test_lost_leading_zeros_are_rejected_without_time_column():
    with pytest.raises(DataError, match="leading zeros"):
        make_design("y ~ (1 | id)", make_data(id=make_ids()).drop(columns="visit"))


def test_site_that_lost_leading_zeros_is_rejected():
    site = [
        str(index % 3).zfill(2 * ((index + visit) % 2)) for index, visit in zip(SUBJECT, VISIT, strict=False)
    ]
    with pytest.raises(DataError, match=r"column 'site'.*leading zeros"):
        make_design("y ~ visit + (1 | site) + (1 | id)", make_data(site=site))


def test_concurrent_or_exact_ids_stay_distinct():
    concurrent = make_data(id=[str(index // 2).zfill(3 * (index % 2)) for index in SUBJECT])
    assert len(make_design("y ~ visit + (1 | id)", concurrent).groups["id"].labels) == 30
    exact = make_design("y ~ visit + (1 | id)", make_data(id=make_ids()), types={"id": "exact"})
    assert len(exact.groups["id"].labels) == 60


@pytest.mark.parametrize("data", [make_data(id=make_ids()), make_data(y=np.sin(SUBJECT))])
def test_stored_fit_skips_repetition_checks(data):
    model = load_model_spec("y ~ visit", subject="id")
    design = build_design(model, load_tables(model, data), stored=StoredDesign(None, None))
    assert len(design.responses[0].y) == 90


def test_rows_that_share_a_state_are_counted():
    data = make_data(id=SUBJECT // 3, day=SUBJECT % 3)
    assert "90 of 90 rows share a state" in make_design("y ~ ar1(visit | id)", data).warnings[1]
    assert make_design("y ~ ar1(visit | id:day)", data).warnings == ("ar1: one step is 1 of visit.",)
