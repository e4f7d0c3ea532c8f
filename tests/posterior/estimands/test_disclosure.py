import numpy as np
import pytest
from known_posteriors import make_known_fit, make_visit_data

DATA = make_visit_data()
IS_TARGET_SUBJECT = DATA["id"] == "person001"


def make_fit(formula, data, family="gaussian"):
    if family != "ordinal":
        return make_known_fit(formula, data, {}, draws=20, jitter=0.1, family=family)
    cutpoints = {"cutpoint g 0|1": -1.0, "cutpoint g 1|2": 1.0}
    return make_known_fit(
        formula, data.assign(g=data["n"] % 3), cutpoints, draws=20, jitter=0.1, family=family
    )


def get_result(fit, title):
    return next(result for result in fit.results() if result.title == title)


@pytest.mark.parametrize(("arm", "remaining_subject"), [("control", "person000"), ("drug", "person001")])
@pytest.mark.parametrize(
    ("outcome", "family"), [("y", "gaussian"), ("n", "poisson"), ("b", "bernoulli"), ("g", "ordinal")]
)
def test_visit_with_one_subject_in_arm_is_withheld(arm, remaining_subject, outcome, family):
    data = DATA[(DATA["week"] < 6) | (DATA["arm"] != arm) | (DATA["id"] == remaining_subject)]
    fit = make_fit(f"{outcome} ~ factor(week) * arm + age + (1 | id)", data, family)
    profiles = get_result(fit, "Profiles over time")
    withheld_rows = profiles.table[profiles.table["estimate"].isna()]
    assert withheld_rows[["week", "arm"]].to_numpy().tolist() == [[6, arm]]
    assert withheld_rows[["lower", "upper", "mean", "sd", "mcse"]].isna().all(axis=None)
    assert (profiles.wide == "withheld").sum(axis=None).sum() == 1
    assert "withheld" in profiles.caption
    compared = get_result(fit, "Arms compared in change from baseline").table
    assert compared["estimate"].isna().tolist() == [False, False, True]
    assert fit.quantity(vary=["week", "arm"])["estimate"].notna().all()


def test_linear_trend_through_single_subject_visit_is_not_withheld():
    data = DATA[(DATA["week"] < 6) | IS_TARGET_SUBJECT]
    fit = make_fit("y ~ I(week + 20000) * arm + age + (1 | id)", data)
    assert not any("withheld" in repr(result) for result in fit.results())


def test_single_subject_level_does_not_withhold_averages_over_subjects():
    fit = make_fit(
        "y ~ week * arm + site + (1 | id)", DATA.assign(site=np.where(IS_TARGET_SUBJECT, "a", "b"))
    )
    for title in ("Profiles over time", "Mean slopes", "Arms compared"):
        assert get_result(fit, title).table["estimate"].notna().all()


@pytest.mark.parametrize("over", ["profile", "subjects"])
def test_single_subject_level_is_withheld_where_requested(over):
    data = DATA.assign(site=np.where(IS_TARGET_SUBJECT, "island", np.where(DATA["site"] == "a", "a", "b")))
    requests = [
        {"title": "fixed", "at": {"site": "island"}, "vary": "week", "over": over},
        {"title": "varied", "vary": {"site": ["island", "a"]}, "over": over},
        {"title": "reference", "at": {"site": "island"}, "compare": "site", "over": over},
    ]
    fit = make_known_fit(
        "y ~ week + site + age + (1 | id)", data, {}, draws=20, jitter=0.1, quantity=requests
    )
    assert get_result(fit, "fixed").table["estimate"].isna().all()
    assert get_result(fit, "varied").table["site"].tolist() == ["a"]
    assert get_result(fit, "reference").table.empty
    assert not any("island" in f"{table!r}{table.table.to_csv()}" for table in fit.results())


def test_arm_mean_of_a_single_subject_is_withheld_in_the_comparison():
    data = DATA[(DATA["week"] < 6) | (DATA["arm"] == "control") | IS_TARGET_SUBJECT]
    comparison = get_result(make_fit("y ~ factor(week) * arm + age + (1 | id)", data), "Arms compared")
    last_visit = comparison.table.iloc[-1]
    assert last_visit[["estimate", "arm_mean", "reference_mean"]].isna().tolist() == [True, True, False]
    assert comparison.wide.iloc[-1].tolist()[:2] == ["1", "withheld"]


def test_subgroup_of_one_subject_at_a_visit_is_withheld_from_the_average():
    data = DATA[(DATA["week"] < 6) | (DATA["arm"] == "control") | (DATA["site"] != "b") | IS_TARGET_SUBJECT]
    table = get_result(make_fit("y ~ factor(week) * arm * site + (1 | id)", data), "Profiles over time").table
    assert table.loc[table["estimate"].isna(), ["week", "arm"]].to_numpy().tolist() == [[6, "drug"]]
