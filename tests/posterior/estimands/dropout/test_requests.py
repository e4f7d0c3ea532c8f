"""Estimands from the model file and from Python: events, storage, the report and invalid requests."""

import numpy as np
import pandas as pd
import pytest
from dropout_trials import simulate_trial
from small_fits import run_small_fit

import longwise
from longwise.api.fitting import load_and_prepare_model
from longwise.errors import DataError, ModelError
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.dropout.patterns import build_dropout_result

FORMULA = "y ~ factor(visit) * arm + x + (1 | id)"
KEYS = {"reference": {"arm": "placebo"}}
DATA = simulate_trial("gaussian", 80, 1).drop(columns="complete")
COMPLETERS = DATA.query("visit == 4 and arm == 'drug'").dropna()["id"].tolist()


@pytest.fixture(scope="module")
def fit():
    return run_small_fit(FORMULA, DATA, **KEYS)


def assert_estimates_agree(first, second):
    assert (abs(first["estimate"] - second["estimate"]) < 4 * np.hypot(first["mcse"], second["mcse"])).all()


def test_absent_rows_equal_empty_rows(fit):
    other = run_small_fit(FORMULA, DATA.dropna().sample(frac=1, random_state=0), **KEYS)
    keys = {"strategy": ["jump_to_reference", "copy_increments"]}
    assert_estimates_agree(fit.estimand(**keys), other.estimand(**keys))


def test_covariate_that_codes_the_treatment_switches_with_the_arm(fit):
    coded = DATA.assign(dose=(DATA["arm"] == "drug") * 10.0).dropna()
    other = run_small_fit("y ~ factor(visit) * dose + x + (1 | id)", coded, arm="arm")
    table = other.estimand(strategy="jump_to_reference", reference="placebo")
    assert_estimates_agree(table, fit.estimand(strategy="jump_to_reference"))
    assert "dose" in table.attrs["notices"][0]


def test_visit_without_missing_values_gives_the_ancova(fit):
    rows = DATA.query("visit == 1")
    matrix = np.column_stack([rows["arm"] == "drug", np.ones(len(rows)), rows["x"]])
    row = fit.estimand(at={"visit": 1}, strategy="copy_reference", delta=2).iloc[0]
    assert row["estimate"] == pytest.approx(np.linalg.lstsq(matrix, rows["y"])[0][0])


def test_tipping_point_puts_a_limit_at_no_effect(fit):
    delta = fit.estimand(delta=np.linspace(0, 3, 13))["tipping_point"].iloc[0]
    assert fit.estimand(delta=delta)["upper"].iloc[0] == pytest.approx(0, abs=0.002)
    assert fit.tipping_point_plot(delta=range(3)).axes[0].get_xlabel() == "delta"


@pytest.mark.filterwarnings("ignore::longwise.ConvergenceWarning")
def test_values_after_an_event_are_analysed_but_left_out_of_the_imputation_model(fit):
    subjects = COMPLETERS[:8]
    is_affected = DATA["id"].isin(subjects) & (DATA["visit"] >= 3)
    shifted_fit = run_small_fit(FORMULA, DATA.assign(y=DATA["y"] + 20 * is_affected), **KEYS)
    events = pd.DataFrame({"id": subjects, "visit": 3, "strategy": "JR"})
    actual = shifted_fit.imputed_data(200, events=events).query("visit == 4")
    blanked_fit = run_small_fit(FORMULA, DATA.assign(y=DATA["y"].mask(is_affected)), **KEYS)
    expected = blanked_fit.imputed_data(200).query("visit == 4")
    assert (actual.loc[actual["id"].isin(subjects), "y"] > 15).all()
    is_imputed = actual["imputed"] & (actual["arm"] == "drug")
    differences = (actual["y"] - expected["y"])[is_imputed].groupby(actual["imputation"]).mean()
    assert abs(differences.mean()) < 4 * differences.sem()
    retained = shifted_fit.imputed_data(200, events=events.assign(strategy="MAR")).query("visit == 4")
    assert (retained["y"] - expected["y"])[is_imputed].mean() > 2


def test_events_at_dropout_equal_the_default_strategy(fit):
    events = DATA[DATA["y"].isna()].drop_duplicates("id")[["id", "visit"]].assign(strategy="copy_reference")
    assert fit.estimand(events=events)["estimate"].equals(fit.estimand(strategy="copy_reference")["estimate"])


@pytest.mark.filterwarnings("ignore::longwise.ConvergenceWarning")
def test_stored_fit_reports_its_estimands_without_the_file_of_events(tmp_path):
    events = pd.DataFrame({"id": COMPLETERS[:3], "visit": 4, "strategy": "jump_to_reference"})
    events.to_csv(path := tmp_path / "events.csv", index=False)
    requests = [{"events": str(path)}, {"strategy": "jump_to_reference", "delta": [0, 1, 2]}]
    original = run_small_fit(FORMULA, DATA, estimand=requests, **KEYS)
    original.save(tmp_path / "fit", report=False)
    path.unlink()
    report = longwise.load(tmp_path / "fit").report()
    (table,) = (table for name, table in report.tables.items() if "estimand" in name)
    assert table["estimate"].equals(original.estimand(events=events)["estimate"])
    (tmp_path / "report").mkdir()
    report.write(tmp_path / "report")
    page = (tmp_path / "report" / "report.html").read_text("utf-8")
    assert not report.failures
    assert "information-anchored" in page
    assert "Dropped out" in page
    assert COMPLETERS[0] not in page
    assert any("tipping-point" in name for name in report.figure_names)


def test_estimate_that_rests_on_one_subject_is_withheld_from_results():
    data = DATA[(DATA["visit"] < 4) | (DATA["arm"] == "placebo") | (DATA["id"] == COMPLETERS[0])]
    small_fit = run_small_fit(FORMULA, data, estimand={}, draws=50, **KEYS)
    (result,) = (result for result in small_fit.results() if result.title.startswith("Estimand"))
    assert result.table[["estimate", "mean"]].isna().all(axis=None)
    assert small_fit.estimand()["estimate"].notna().all()


def build_dropout_table(data):
    context = EstimandContext(load_and_prepare_model(FORMULA, data, **KEYS), is_private=True)
    return build_dropout_result(context).table


def test_dropout_table_counts_patterns_by_arm_without_small_cells():
    data = DATA[(DATA["id"] != COMPLETERS[0]) | (DATA["visit"] != 2)]
    table = build_dropout_table(data)
    counts = table[table["group"] == "drug (n=40)"].set_index(["status", "pattern"])["n"]
    assert counts["Seen at the last visit"].to_dict() == {"All": len(COMPLETERS)}
    assert counts["Dropped out", "All"] == 40 - len(COMPLETERS) == counts["Dropped out"].sum() / 2
    assert not table["n"].isin([1, 2]).any()
    one_dropout = DATA.assign(y=DATA["y"].fillna(0.0)).iloc[:-1]
    assert build_dropout_table(one_dropout).empty


def test_time_varying_covariate_needs_a_value_for_absent_rows():
    counts = simulate_trial("poisson", 60, 2).dropna()
    counts["days"] = np.random.default_rng(0).integers(25, 31, len(counts))
    formula = "y ~ factor(visit) * arm + offset(log(days)) + (1 | id)"
    with pytest.raises(ModelError, match=r"at = \{ days = VALUE \}"):
        longwise.check(formula, counts, family="poisson", estimand={}, **KEYS)
    count_fit = run_small_fit(formula, counts, family="poisson", draws=100, **KEYS)
    row = count_fit.estimand(at={"visit": 1, "days": 28}).iloc[0]
    totals = counts.query("visit == 1").groupby("arm")[["y", "days"]].sum()
    rates = totals["y"] / totals["days"]
    assert row["estimate"] == pytest.approx(rates["drug"] / rates["placebo"])
    assert count_fit.imputed_data(1, at={"days": 28}).query("imputed")["days"].eq(28).all()


def make_events(**columns):
    return pd.DataFrame({"id": ["p0001", "p0003"], "visit": 2, "strategy": "JR"} | columns)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"strategy": "j2r"}, "jump_to_reference"),
        ({"at": {"visit": 9}}, "no level '9'"),
        ({"at": {"x": 0}}, "'x' is neither the time"),
        ({"compare": "visit"}, "constant within each subject"),
        ({"contrast": "ratio"}, "contrast must be difference"),
        ({"of": "z"}, "no outcome 'z'"),
        ({"events": make_events(id=["p0001", "nobody"])}, "row 1.*no such subject"),
        ({"events": make_events(id=["p0001"] * 2)}, "row 1.*earlier row"),
        ({"events": make_events(visit=[2, 7])}, "row 1.*no level '7'"),
        ({"events": make_events(strategy="copy_referense")}, "row 0.*copy_reference"),
        ({"events": make_events().drop(columns="strategy")}, "no column 'strategy'"),
        ({"events": DATA.query("arm == 'drug' and visit == 4").assign(strategy="JR")}, "have no data"),
    ],
)
def test_invalid_request_is_rejected(fit, keys, message):
    with pytest.raises((ModelError, DataError), match=message):
        fit.estimand(**keys)


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        (DATA, {}, "'placebo' is named like a control"),
        (pd.concat([DATA, DATA.iloc[:1].assign(y=0.5)]), KEYS, "at most one row"),
        (DATA, KEYS | {"censor_below": -1}, "not available for a censored outcome"),
    ],
)
def test_unsuitable_model_is_rejected_before_sampling(data, keys, message):
    with pytest.raises(ModelError, match=message):
        longwise.check(FORMULA, data, estimand={}, **keys)


def test_log_normal_outcome_is_imputed_as_its_gaussian_logarithm(fit):
    log_normal_fit = run_small_fit(FORMULA, DATA.assign(y=np.exp(DATA["y"])), family="log_normal", **KEYS)
    actual, expected = (
        source.imputed_data(200, strategy="copy_reference").query("imputed")
        for source in (log_normal_fit, fit)
    )
    differences = (np.log(actual["y"]) - expected["y"]).groupby(actual["imputation"]).mean()
    assert abs(differences.mean()) < 4 * differences.sem()


def test_subject_without_values_keeps_the_effect_of_their_site():
    site = DATA.index // 8 % 5
    data = DATA.assign(site=site, y=(DATA["y"] + 10 * site).mask(DATA["id"] == "p0008"))
    site_fit = run_small_fit(f"{FORMULA} + (1 | site)", data, draws=200, **KEYS)
    rows = site_fit.imputed_data(200).query("id == 'p0008' and visit == 1")
    # The simulated mean is 0.6 + 0.4 x, plus 40 in this site. The site's 15 other subjects give an se of 0.25.
    assert rows["y"].mean() == pytest.approx(40.6 + 0.4 * rows["x"].iloc[0], abs=1)
