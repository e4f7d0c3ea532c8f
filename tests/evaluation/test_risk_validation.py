"""Cross-validation of models with events, against quadrature and refits."""

import known_joint_model as joint
import numpy as np
import pandas as pd
import pytest
from small_fits import run_small_fit
from typer.testing import CliRunner

import longwise
from longwise.cli import app
from longwise.evaluation.cross_validation import risks as risk_validation
from longwise.evaluation.cross_validation.risk_metrics import RiskSample

DATA = joint.simulate_subjects(40, seed=2)
SUBJECTS = DATA.drop_duplicates("id").set_index("id")
pytestmark = pytest.mark.filterwarnings("ignore::longwise.ConvergenceWarning")


@pytest.fixture(scope="module")
def fit():
    return run_small_fit(joint.make_model(), DATA)


def test_log_likelihood_includes_events():
    tree = joint.make_point_mass_fit(joint.make_model(), DATA).to_datatree("log_likelihood")
    estimates = tree["log_likelihood"]["outcomes"].to_numpy()[0]
    expected = [
        np.log(joint.compute_joint_density(rows, *rows[["end", "status"]].iloc[0]).sum())
        for _, rows in DATA.groupby("id")
    ]
    assert (
        abs(estimates.mean(axis=0) - expected) < 4.5 * estimates.std(axis=0) / np.sqrt(len(estimates))
    ).all()


def test_comparison_prefers_true_association_and_refuses_other_events():
    fits = {
        name: joint.make_point_mass_fit(joint.make_model(formula=formula), DATA)
        for name, formula in (("separate", "x"), ("joint", "x + value(y)"))
    }
    table = longwise.compare(fits, folds=0, draws=100, progress=False).table.set_index("model")
    expected = sum(
        np.log(joint.compute_joint_density(rows, *rows[["end", "status"]].iloc[0]).sum())
        for _, rows in DATA.groupby("id")
    )
    assert table.index[0] == "joint"
    assert abs(table.loc["joint", "elpd"] - expected) < 4.5 * table.loc["joint", "mcse"]
    for model, data in (
        (joint.make_model(), DATA.assign(end=DATA["end"] + 1)),
        (joint.make_model(names=["death"]), DATA),
        ("y ~ t + (1 | id)", DATA),
    ):
        with pytest.raises(
            longwise.DataError, match=r"other and joint .* events or times at risk differ .* of death"
        ):
            longwise.compare({"joint": fits["joint"], "other": joint.make_point_mass_fit(model, data)})


def test_metrics_score_subjects_at_risk(fit):
    result = fit.validate_risk(landmark=1.5, horizon=2, folds=0, draws=200, progress=False)
    at_risk = SUBJECTS.query("end > 1.5")
    for name in joint.HAZARDS:
        risks = result.subjects.query("event == @name").set_index("id")["risk"]
        assert risks.index.tolist() == at_risk.index.tolist()
        arrays = risks, at_risk["end"], at_risk["status"] != "censored", at_risk["status"] == name
        expected = RiskSample(*(array.to_numpy() for array in arrays), 3.5).compute_metrics()
        assert result.table.query("event == @name")["estimate"].tolist() == pytest.approx(expected)
        assert result.calibration.query("event == @name")["at_risk"].sum() == len(at_risk)
    assert len(result.plot().axes) == 3


@pytest.mark.parametrize("is_refitted", [False, True])
def test_risk_is_that_of_fit_without_subject(is_refitted, monkeypatch):
    """One of only two subjects with z = 1 dies, so leaving it out lowers its risk."""
    data = SUBJECTS.reset_index().assign(z=0)
    subject, other = data.query("status == 'death' and end < 3").index[0], data["end"].idxmax()
    data.loc[[subject, other], "z"] = 1
    model = {"subject": "id", "event": joint.make_model(formula="z", names=["death"])["event"]}
    model["priors"] = {"coefficients": "normal(mean=0, sd=1)", "shape": "log_normal(meanlog=0, sdlog=0.3)"}
    fit, refit = (run_small_fit(model, rows, draws=2000) for rows in (data, data.drop(subject)))
    options = {"landmark": 0, "horizon": 3, "draws": 4000}
    expected, in_sample = (
        source.predict_risk(data.loc[[subject]], **options).risks.iloc[0] for source in (refit, fit)
    )
    if is_refitted:
        weights = risk_validation.compute_psis_weights
        is_subject = data.index == subject
        monkeypatch.setattr(
            risk_validation, "compute_psis_weights", lambda ratios: (weights(ratios)[0], 1.0 * is_subject)
        )
    actual = fit.validate_risk(**options, progress=False).subjects.iloc[subject]
    assert actual["refitted"] == is_refitted
    # Each of the two estimates has at least 1,000 effective draws.
    tolerance = 4.5 * expected["sd"] * np.sqrt(2 / 1000)
    assert abs(actual["risk"] - expected["mean"]) < tolerance < in_sample["mean"] - expected["mean"]


def test_other_subjects_are_scored_without_weights(fit):
    data = joint.simulate_subjects(20, seed=3)
    result = fit.validate_risk(data, landmark=1, horizon=2, draws=100, progress=False)
    assert result.subjects["pareto_k"].isna().all()
    assert set(result.table["at_risk"]) == {data.query("end > 1")["id"].nunique()}
    with pytest.raises(longwise.DataError, match="need the events' columns"):
        fit.validate_risk(data.drop(columns="status"), landmark=1, horizon=2, draws=100, progress=False)


def test_commands_write_tables_and_plots(fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit.save("fit", report=False)
    subject, options = SUBJECTS["end"].idxmax(), "--landmark 1 --horizon 2 --draws 100"
    for command in (
        f"predict fit {options} --id {subject} --out risks.csv --outcomes y.csv --plot risks.svg",
        f"validate fit {options} --folds 0 --out metrics.csv --calibration groups.csv --plot groups.png",
    ):
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code in (0, 3)
    expected = fit.predict_risk(landmark=1, horizon=2, draws=100, ids=subject)
    assert pd.read_csv("risks.csv")["mean"].tolist() == pytest.approx(expected.risks["mean"].tolist())
    assert pd.read_csv("y.csv")["mean"].tolist() == pytest.approx(expected.outcomes["mean"].tolist())
    assert (len(pd.read_csv("metrics.csv")), len(pd.read_csv("groups.csv"))) == (15, 15)
    assert "transplant" in (tmp_path / "risks.svg").read_text(encoding="utf-8")
    assert (tmp_path / "groups.png").read_bytes().startswith(b"\x89PNG")
