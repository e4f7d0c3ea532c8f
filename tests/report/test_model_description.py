"""The Data, Model and Methods sections agree with the fitted coefficients and the rows in the likelihood."""

import re

import numpy as np
import pytest
from known_posteriors import make_known_fit, make_visit_data

from longwise.posterior.data_summary import count_observations
from longwise.posterior.estimands.context import EstimandContext
from longwise.report.model_text import build_model_blocks
from longwise.report.privacy import PrivacyFilter

DATA = make_visit_data(subject_count=30, visit_count=4)
# As in ADaM, the change from baseline is missing in the baseline rows.
DATA["change"] = DATA["y"].where(DATA["week"] > 0)


def make_fit(formulas, data=DATA, **keys):
    model = {"outcome": [{"formula": formula} for formula in formulas], **keys}
    fit = make_known_fit(model, data, {}, jitter=0.1)
    fit.versions["longwise"] = "0"
    return fit


@pytest.mark.parametrize(
    ("formulas", "keys", "expected"),
    [
        (["change ~ factor(week) * arm"], {}, "week[2], arm[control]"),
        (["change ~ factor(week) * arm"], {"reference": {"week": 4, "arm": "drug"}}, "week[4], arm[drug]"),
        (["change ~ factor(week)", "z ~ factor(week)"], {}, "week[2] (for change), week[0] (for z)"),
        (["change ~ 0 + factor(week) + arm"], {}, "arm[control]"),
        (["change ~ arm + (factor(week) | id)"], {}, "arm[control], week[2]"),
        (["y ~ I(site == 'b') + arm"], {}, "arm[control]"),
    ],
)
def test_reference_levels_are_those_of_coefficients(formulas, keys, expected):
    fit = make_fit(formulas, **keys)
    context = EstimandContext(fit.prepared_model)
    assert (
        f"Reference levels: {expected}."
        in next(build_model_blocks(fit, context, PrivacyFilter(context))).items
    )


@pytest.mark.parametrize("time_term", ["week", "factor(week)"])
def test_excluded_row_without_value_counts_as_missing(time_term):
    """The first subject lacks its age, in one row without a value and three with one."""
    fit = make_fit(
        [f"change ~ {time_term} + age + (1 | id)"], DATA.assign(age=DATA["age"].mask(DATA.index < 4))
    )
    counts = count_observations(fit.design)
    assert counts[["values", "missing", "left out"]].to_numpy().tolist() == [[87, 30, 3]]
    assert "change: 30 of 120 values missing." in fit.notices
    methods = fit.report().methods
    assert "to 87 records of 29 subjects" in methods
    assert "The data had 120 records of 30 subjects" in methods


def test_record_counts_once_if_any_outcome_is_observed():
    methods = make_fit(["change ~ week + (1 | id)", "z ~ week + (1 | id)"]).report().methods
    assert "to 120 records of 30 subjects" in methods
    assert "The data had" not in methods


def test_methods_list_covariate_that_is_part_of_subject_key():
    data = DATA.assign(id=np.arange(len(DATA)) // 12)
    fit = make_fit(["y ~ week * arm + site + (1 | site:id)"], data)
    assert set(fit.design.subject) == {"site", "id"}
    assert re.search("The linear predictors used (.*?)\\.", fit.report().methods)[1] == "week, arm and site"


def test_site_in_subject_key_gets_same_tables_as_with_unique_ids():
    nested, expected = (
        {
            result.title: result.wide
            for result in make_fit([f"y ~ week * arm + site + (1 | {key})"], data).results()
        }
        for key, data in (("site:id", DATA.assign(id=np.arange(len(DATA)) // 12)), ("id", DATA))
    )
    assert nested.keys() == expected.keys()
    for title in "Baseline characteristics", "Effects of the covariates":
        assert "site" in nested[title].to_csv()
        assert nested[title].equals(expected[title])
