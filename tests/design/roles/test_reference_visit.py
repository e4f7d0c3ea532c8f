"""The reference level of a factor of visits."""

import numpy as np
import pandas as pd
import pytest

import longwise
from longwise.design import load_tables
from longwise.model.structure import MAIN
from longwise.spec import load_model_spec
from longwise.studies.cohort import CohortGenerator
from longwise.studies.plan import CohortSpec

FORMULA = "y ~ AVISIT + (1 | id)"
MEANS = {"Week 0": 0.0, "Week 2": 10.0, "Week 12": 30.0}
OPTIONS = {"seed": 1, "threads": 1, "progress": False}


def make_visits(categories=None):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"id": np.repeat(np.arange(20), 3), "AVISIT": list(MEANS) * 20})
    data["y"] = data["AVISIT"].map(MEANS) + rng.normal(size=20)[data["id"]] + rng.normal(size=60)
    return data.astype({"AVISIT": pd.CategoricalDtype(categories)}) if categories else data


def get_coefficients(fit):
    return fit.summary.query("kind == 'coefficient'").set_index("term")["mean"].to_dict()


@pytest.mark.parametrize("columns", [{}, {"AVISITN": [0, 2, 12] * 20}])
def test_first_observed_category_is_the_reference(columns, tmp_path):
    data = make_visits(["unused", "Week 2", "Week 12", "Week 0"]).assign(**columns)
    fit = longwise.fit(FORMULA, data, **OPTIONS)
    means = data.groupby("AVISIT")["y"].mean()
    differences = {f"AVISIT[{visit}]": means[visit] - means["Week 2"] for visit in ("Week 0", "Week 12")}
    assert get_coefficients(fit) == pytest.approx({"Intercept": means["Week 2"], **differences}, abs=0.1)
    assert fit.design.roles.visit_order == tuple(MEANS)
    changes = fit.quantity(compare="AVISIT").set_index("AVISIT")["estimate"].to_dict()
    assert changes == pytest.approx((means - means["Week 0"]).drop("Week 0").to_dict(), abs=0.1)
    fit.save(tmp_path / "fit", report=False)
    assert get_coefficients(longwise.load(tmp_path / "fit")) == get_coefficients(fit)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"levels": {"AVISIT": list(MEANS)}}, "Week 0"),
        ({"reference": {"AVISIT": "Week 12"}}, "Week 12"),
        ({"where": "AVISIT != 'Week 2'"}, "Week 12"),
    ],
)
def test_model_keys_override_the_first_category(keys, expected):
    summary = longwise.check(FORMULA, make_visits(["Week 2", "Week 12", "Week 0"]), **keys)
    assert summary.covariates["reference"].tolist() == [expected]


@pytest.mark.parametrize("categories", [None, ["Week 12", "Week 2"]])
def test_power_study_keeps_the_reference_of_its_fit(categories):
    data = make_visits().query("AVISIT != 'Week 0'")
    data = data.astype({"AVISIT": pd.CategoricalDtype(categories)}) if categories else data
    contrast, expected = ("AVISIT[Week 2]", -20) if categories else ("AVISIT[Week 12]", 20)
    fit = longwise.fit(FORMULA, data, **OPTIONS)
    study = longwise.power(
        fit, contrast=contrast, subjects=[20], replicates=2, workers=1, seed=1, progress=False
    )
    assert study.summary["truth"].item() == pytest.approx(expected, abs=1)
    assert study.summary["bias"].item() == pytest.approx(0, abs=1)


def test_planned_visits_follow_the_visit_order_and_not_the_categories():
    model = load_model_spec(FORMULA)
    pilot = load_tables(model, make_visits(["Week 12", "Week 2", "Week 0"]))[MAIN]
    cohort = CohortGenerator(CohortSpec(), model, pilot)
    rows = cohort.draw_rows(5, 2, np.random.default_rng(1))
    assert rows["AVISIT"].tolist() == ["Week 0", "Week 2"] * 5
    assert cohort.read_ordered_times(rows).cat.codes.tolist() == [0, 1] * 5
