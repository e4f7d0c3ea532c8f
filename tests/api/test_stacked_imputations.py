"""Fits to stacked multiple imputations."""

import numpy as np
import pandas as pd
import pytest
from small_fits import make_visits, run_small_fit

import longwise
from longwise.api.fitting import load_and_prepare_model
from longwise.errors import DataError, ModelError

FORMULA = "y ~ center(x) + arm * t + (1 | id)"
SHIFTS = (-2.0, 0.0, 3.0)  # of the imputed values, which make the imputations' posteriors differ widely


def make_stack(with_incomplete=True):
    rng, rows = np.random.default_rng(6), make_visits(30, 3)
    x, intercept = np.repeat(rng.normal(size=(2, 30)), 3, axis=1)
    rows = rows.assign(x=x, y=x + intercept + rng.normal(size=90), **{".id": np.arange(1, 91)})
    shifts = dict(enumerate((np.nan, *SHIFTS)))
    return pd.concat(
        [
            rows.assign(x=x + np.where(rows.index < 30, shift, 0), **{".imp": number})
            for number, shift in shifts.items()
            if number or with_incomplete
        ],
        ignore_index=True,
    )


@pytest.fixture(scope="module")
def pooled_fit():
    return run_small_fit(FORMULA, make_stack(), draws=None)


def test_posterior_is_mixture_of_exact_posteriors():
    """With a known sd and flat priors, each imputation's posterior is normal, and Rubin's moments are exact."""
    stack, priors = make_stack(), {"coefficients": "normal(mean=0, sd=1000)"}
    fit = run_small_fit("y ~ x", stack, known_sd=1, priors=priors, draws=2000)
    means, variances = [], []
    for _, data in stack[stack[".imp"] > 0].groupby(".imp"):
        matrix = np.vander(data["x"], 2, increasing=True)
        means.append(np.linalg.lstsq(matrix, data["y"])[0])
        variances.append(np.diag(np.linalg.inv(matrix.T @ matrix)))
    within, pooled_ess = np.mean(variances, axis=0), 3 * fit.summary["ess_tail"]
    assert (abs(fit.summary["mean"] - np.mean(means, axis=0)) < 4 * np.sqrt(within / pooled_ess)).all()
    assert (
        abs(fit.summary["sd"] / np.sqrt(within + np.var(means, axis=0)) - 1) < 4 / np.sqrt(pooled_ess)
    ).all()


def test_convergence_is_judged_within_each_imputation(pooled_fit):
    assert pooled_fit.converged
    assert "within each of 3 imputations" in pooled_fit.verdict
    summaries = [pooled_fit.select_imputation(index).summary for index in range(3)]
    np.testing.assert_allclose(pooled_fit.summary["r_hat"], np.max([s["r_hat"] for s in summaries], axis=0))
    assert pooled_fit.quantity(over="subjects")["r_hat"].item() < 1.02


def test_each_draw_is_averaged_over_its_own_imputation(pooled_fit):
    terms = [coefficient.term for coefficient in pooled_fit.design.coefficients]
    draws = pooled_fit.samples.values.reshape(3, -1, pooled_fit.samples.values.shape[2])
    centred_means = (np.array(SHIFTS) - SHIFTS[0])[:, None] / 3
    expected = draws[..., terms.index("Intercept")] + draws[..., terms.index("center(x)")] * centred_means
    for keys in {"over": "subjects"}, {"weights": "equal"}:
        table = pooled_fit.quantity(at={"t": 0, "arm": "control"}, **keys)
        assert table["estimate"].item() == pytest.approx(np.median(expected))


def test_predictions_are_pooled(pooled_fit):
    raw = pooled_fit.predict(draws=60, summary=False)
    separate = [pooled_fit.select_imputation(index).predict(draws=20)["mean"] for index in range(3)]
    np.testing.assert_allclose(pooled_fit.predict(draws=60)["mean"], np.mean(separate, axis=0))
    np.testing.assert_allclose(raw.groupby("row")["value"].mean(), np.mean(separate, axis=0))
    curves = [pooled_fit.select_imputation(index).curves("s001")["mean"] for index in range(3)]
    np.testing.assert_allclose(pooled_fit.curves("s001")["mean"], np.mean(curves, axis=0))


def test_baseline_table_describes_observed_values(pooled_fit):
    total = pooled_fit.baseline().query("variable == 'x' and group.str.startswith('Total')")
    assert total["mean"].iloc[0] == pytest.approx(make_stack()["x"][:90].mean())
    assert total.query("level == 'Missing'")["n"].item() == 10


def test_stored_fit_and_report_are_pooled(pooled_fit, tmp_path):
    pooled_fit.save(tmp_path, report=False)
    loaded = longwise.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.summary, pooled_fit.summary)
    pd.testing.assert_frame_equal(loaded.quantity(over="subjects"), pooled_fit.quantity(over="subjects"))
    report = loaded.report()
    assert report.tables
    assert not report.failures
    assert "each of 3 multiply imputed data sets" in report.methods
    assert "30 subjects" in report.methods


@pytest.mark.parametrize(
    ("stack", "keys"),
    [
        (make_stack(with_incomplete=False), {}),
        (make_stack().sample(frac=1, random_state=1), {}),
        (make_stack().rename(columns={".imp": "_Imputation_"}).drop(columns=".id"), {}),
        (make_stack().rename(columns={".imp": "copy"}), {"imputation": "copy"}),
    ],
)
def test_stack_is_recognised(stack, keys):
    imputations = load_and_prepare_model(FORMULA, stack, **keys).imputations
    x_sums = [imputation.design.records[""].frame["x"].sum() for imputation in imputations]
    np.testing.assert_allclose(np.diff(x_sums), 30 * np.diff(SHIFTS))


@pytest.mark.parametrize(
    ("stack", "message"),
    [
        (make_stack().rename(columns={".imp": "imp"}), 'add imputation = "imp"'),
        (make_stack().iloc[:-1], "must have the same rows"),
        (make_stack().drop(columns=".id").sample(frac=1, random_state=1), "in the same order"),
        (make_stack().replace({".imp": {3: 2.5}}), "number must be 1, 2, 3"),
    ],
)
def test_invalid_stack_is_rejected(stack, message):
    with pytest.raises(DataError, match=message):
        load_and_prepare_model(FORMULA, stack)


def test_key_can_state_that_data_are_not_stacked():
    stack = make_stack(with_incomplete=False).rename(columns={".imp": "imp"})
    assert len(load_and_prepare_model(FORMULA, stack, imputation=False).design.responses[0].y) == 270


def test_unsupported_features_are_rejected(pooled_fit):
    with pytest.raises(ModelError, match="already imputed"):
        load_and_prepare_model("y ~ mi(x)", make_stack())
    with pytest.raises(ModelError, match="stacked multiple imputations"):
        longwise.compare({"first": pooled_fit, "second": pooled_fit})
    with pytest.raises(DataError, match="several imputations"):
        longwise.simulate(FORMULA, make_stack(), pooled_fit.summary)


def test_wide_stack_equals_long_stack():
    long_stack = make_stack().drop(columns=".id")
    wide_stack = long_stack.pivot(index=[".imp", "id", "arm", "x"], columns="t", values="y").add_prefix("y")
    wide_model = load_and_prepare_model(FORMULA, wide_stack.reset_index(), wide={"y": "y{t}"})
    long_model = load_and_prepare_model(FORMULA, long_stack)
    for pair in zip(wide_model.imputations, long_model.imputations, strict=True):
        responses = [imputation.design.responses[0] for imputation in pair]
        np.testing.assert_allclose(*(response.y @ response.predictors[0].matrix for response in responses))


def test_dropout_estimand_is_rejected(pooled_fit):
    with pytest.raises(ModelError, match="stacked multiple imputations"):
        pooled_fit.estimand(compare="arm", at={"t": 2})
