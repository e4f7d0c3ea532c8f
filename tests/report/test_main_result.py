"""The report opens with the main comparison, and its figures and counts agree with the data."""

import re

import numpy as np
import pandas as pd
import pytest
from known_posteriors import make_known_fit, make_visit_data

from longwise.posterior.estimands import PlotSpec
from longwise.report.estimates import draw_forest_plot
from longwise.report.prior_text import _describe_range

DATA = make_visit_data(subject_count=30, visit_count=4)
FORMULA = "y ~ week * arm + age + (1 | id)"


def make_fit(data=DATA, formula=FORMULA, outcome_keys=(), **keys):
    model = {"outcome": [{"formula": formula, **dict(outcome_keys)}], **keys}
    values = {"Intercept": 10, "week": 1, "arm[drug]": 0.5, "week:arm[drug]": -0.25, "age": 0}
    values = {f"coefficient y {term}": value for term, value in values.items()}
    fit = make_known_fit(model, data, values if formula == FORMULA else {}, jitter=0.001)
    fit.versions["longwise"] = "0"
    return fit


def list_titles(fit, section):
    return [block.title for block in fit.report()._sections[section]]


def test_arm_comparison_precedes_data_model_and_priors():
    sections = make_fit().report()._sections
    assert list(sections)[:5] == ["Main result", "Data", "Model", "Priors", "Further results"]
    comparison, profiles = sections["Main result"]
    assert (comparison.title, profiles.title) == ("Arms compared", "Profiles over time")
    assert comparison.charts
    last_week = DATA["week"].max()
    (sentence,) = comparison.paragraphs
    assert sentence.startswith(f"y at week {last_week:g}: ")
    assert "it is lower for drug is >0.999" in sentence
    drug, control, difference = map(float, re.findall(r"(?:mean is|and|of) (-?\d+\.\d+)", sentence))
    expected_difference = 0.5 - 0.25 * last_week
    assert difference == pytest.approx(expected_difference, abs=0.01)
    assert (drug, control) == pytest.approx((10 + last_week + expected_difference, 10 + last_week), abs=0.05)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"quantity": [{"title": "A", "vary": ["week"]}, {"title": "B", "compare": ["arm"]}]}, ["B"]),
        ({"quantity": [{"title": "A", "vary": ["week"]}, {"title": "B", "vary": ["arm"]}]}, ["A"]),
        ({"estimand": [{"title": "C", "at": {"week": 2}, "imputations": 5}]}, ["C"]),
        (
            {"formula": "y ~ week + age + (1 | id)", "data": DATA.drop(columns="arm")},
            ["Effects of the covariates"],
        ),
    ],
)
def test_main_result_follows_model_file(keys, expected):
    assert list_titles(make_fit(**keys), "Main result") == expected


def test_profile_shows_observed_means_of_large_enough_cells():
    is_dropped = DATA["week"].eq(DATA["week"].max()) & DATA["arm"].eq("drug")
    data = DATA[~is_dropped | (is_dropped.cumsum() <= 2)]
    report = make_fit(data).report()
    cells = data.groupby(["arm", "week"])["y"].agg(["mean", "size"]).query("size > 2")
    name = next(name for name in report.figure_names if "profiles" in name)
    lines = [line for line in report.figure(name).axes[0].lines if line.get_gid() == "observed"]
    expected = np.c_[cells.index.get_level_values("week"), cells["mean"]]
    assert np.vstack([line.get_xydata() for line in lines]) == pytest.approx(expected)
    assert report.tables[f"observed-means-{name[:2]}"]["subjects"].sum() == cells["size"].sum()


def test_forest_panels_have_only_their_own_rows():
    table = pd.DataFrame(
        {"label": ["y", "y", "z"], "row": ["age", "sex", "dose"], "estimate": 1.0, "lower": 0.0, "upper": 2.0}
    )
    figure = draw_forest_plot(table, PlotSpec("forest", y="row", panel="label"))
    assert [[text.get_text() for text in axes.get_yticklabels()] for axes in figure.axes] == [
        ["age", "sex"],
        ["dose"],
    ]


def test_captions_and_findings_use_labels():
    data = DATA.rename(
        columns={"y": "y_1", "week": "week_no", "arm": "trt_cd", "age": "age_yr", "id": "pat_id"}
    )
    labels = {"y_1": "Pain", "week_no": "Week", "trt_cd": "Treatment", "age_yr": "Age", "pat_id": "Patient"}
    fit = make_fit(data, "y_1 ~ week_no * trt_cd + age_yr + (1 + week_no | pat_id)", labels=labels)
    text = " ".join(part for result in fit.results() for part in (result.caption, *result.findings))
    assert all(label in text for label in ("Pain", "Week", "Treatment", "Patient"))
    assert not [name for name in labels if name in text]


def test_missing_counts_agree_between_notices_and_tables():
    data = DATA.assign(y=DATA["y"].mask(DATA.index % 11 == 0), age=DATA["age"].mask(DATA.index < 4))
    data = data[data.index % 13 != 12]
    missing_count, left_out_count = data["y"].isna().sum(), (data["age"].isna() & data["y"].notna()).sum()
    fit = make_fit(data)
    report = fit.report()
    assert report.tables["data"].loc[0, ["missing", "left out"]].tolist() == [missing_count, left_out_count]
    notices = " ".join(fit.notices)
    assert f"y: {missing_count} of {len(data)} values missing." in notices
    assert f"y: {left_out_count} values left out" in notices
    items = report._sections["Data"][0].items
    assert any(f": {len(DATA) - len(data)} of {len(DATA)} (30 subjects at 4 times)" in item for item in items)


def test_ordinal_outcome_has_default_odds_ratio():
    data = DATA.assign(y=DATA.index % 3)
    fit = make_fit(data, "y ~ arm + age + (1 | id)", {"family": "ordinal"})
    (result,) = (result for result in fit.results() if result.title.startswith("Odds of a higher category"))
    expected = np.exp(fit.summary.set_index("term").loc["arm[drug]", "median"])
    assert result.table["estimate"].to_numpy() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("normal(mean=1, sd=10)", "-18.6 to 20.6"),
        ("normal(mean=0, sd=1), truncated to (0, inf)", ""),
        ("lkj(eta=1)", ""),
        ("y: centre 299, scale 56.2", ""),
    ],
)
def test_prior_range_is_stated_only_for_scalar_distribution(text, expected):
    assert _describe_range("coefficients", text).removesuffix(".").rpartition("range ")[2] == expected
    assert not _describe_range("var1.transition", text)
