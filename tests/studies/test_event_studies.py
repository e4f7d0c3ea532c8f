"""Power and calibration studies of events, and the bias from informative dropout that a joint model removes."""

import numpy as np
import pytest
from event_trials import MARKER_VALUES, make_event, make_joint_model, make_schedule
from scipy import stats
from small_fits import run_small_fit
from study_models import EVENTS

import longwise

pytestmark = pytest.mark.filterwarnings("ignore::longwise.ConvergenceWarning")
MODEL = {"arm": "arm", "event": make_event(formula="arm")}
PLAN = {
    "rows": {"arms": {"arm": {"control": 1, "drug": 1}}},
    "values": {"Intercept": np.log(0.3), "shape": 1, "arm[drug]": np.log(0.6)},
    "follow_up": 3,
    "subjects": 200,
}
OPTIONS = {"chains": 2, "seed": 1, "workers": 1, "progress": False}
EVENT_PROBABILITIES = -np.expm1(-3 * np.array([0.3, 0.18]))


def run_power(model=MODEL, **keys):
    return longwise.power(model, **PLAN | OPTIONS | keys).summary.iloc[0]


def test_hazard_ratio_is_a_contrast_with_a_null_hypothesis():
    row = run_power(contrast={"hazard_ratio": "arm"}, success={"below": 1}, replicates=2)
    assert (row["truth"], row["truth_null"], row["failed"]) == pytest.approx((0.6, 1, 0))
    variance = 100 * EVENT_PROBABILITIES @ (1 - EVENT_PROBABILITIES) / 2
    assert abs(row["events"] - 100 * EVENT_PROBABILITIES.sum()) < 3.5 * np.sqrt(variance)


def test_difference_in_restricted_means_is_a_contrast():
    row = run_power(contrast={"measure": "restricted_mean", "times": 3}, replicates=2)
    assert row["truth"] == pytest.approx(np.diff(EVENT_PROBABILITIES / [0.3, 0.18]).item(), rel=1e-3)


def test_earlier_joint_fit_supplies_the_values_and_the_spline_basis():
    values = MARKER_VALUES | {"death Intercept": -1.5, "shape death": 1.5, "value(y)": 0.6}
    data = longwise.simulate(
        make_joint_model(make_event(formula="value(y)")), make_schedule(60), values, seed=0
    ).data
    fit = run_small_fit(make_joint_model(make_event(formula="value(y)", baseline="spline")), data, draws=100)
    rows = PLAN["rows"] | {"times": range(6)}
    result = longwise.power(
        fit, rows=rows, contrast={"hazard_ratio": "value(y)"}, subjects=60, replicates=2, **OPTIONS
    )
    row, event_count = result.summary.iloc[0], data.groupby("id")["status"].first().eq("death").sum()
    assert row["truth"] == pytest.approx(np.exp(fit.draws("value(y)").mean().item()))
    assert abs(row["events"] - event_count) < 3.5 * np.sqrt(1.5 * event_count * (1 - event_count / 60))


def test_ambiguous_contrast_is_refused():
    with pytest.raises(longwise.ModelError, match="0 comparisons of 'age'"):
        run_power(contrast={"hazard_ratio": "age"}, replicates=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", EVENTS)
def test_event_model_is_calibrated(name):
    model, plan = EVENTS[name]
    result = longwise.calibrate(model, **plan, replicates=100, **OPTIONS)
    print(result)
    assert not result.failed, result.verdict
    assert result.passed


@pytest.mark.slow
def test_power_agrees_with_the_formula_for_exponential_times():
    row = run_power(contrast={"hazard_ratio": "arm"}, replicates=200)
    z = -np.log(0.6) / np.sqrt((1 / (100 * EVENT_PROBABILITIES)).sum())
    assert abs(row["power"] - stats.norm.cdf(z - 1.96)) < 3 * row["power_mcse"]


def test_joint_model_recovers_the_slope_under_informative_dropout():
    """Subjects whose outcome rises fast leave early, before their few noisy values can show it."""
    marker = "y ~ t + (1 + t | id)"
    dropout = {"name": "dropout", "formula": "value(y)", "baseline": "weibull", "dropout": True}
    model = make_joint_model(dropout, marker=marker)
    values = {
        **{"y Intercept": 0, "y t": 0.5, "sd id y Intercept": 0.5, "sd id y t": 0.6, "sd residual y": 0.8},
        **{"correlation id y Intercept y t": 0, "dropout Intercept": -2, "shape dropout": 1, "value(y)": 1.2},
    }
    data = longwise.simulate(model, make_schedule(600), values, seed=0).data
    joint, separate = (run_small_fit(keys, data).draws("y t") for keys in (model, model | {"event": []}))
    print(joint.describe(), separate.describe())
    assert abs(joint.mean().item() - 0.5) < 3 * joint.std().item()
    assert 0.5 - separate.mean().item() > 4 * separate.std().item()
