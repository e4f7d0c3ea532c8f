import numpy as np
import pandas as pd
import pytest
from file_modes import list_shared_paths
from scipy import stats
from small_fits import run_small_fit, simulate_ar1_counts, simulate_growth
from typer.testing import CliRunner

import longwise
from longwise.cli import app
from longwise.posterior.prediction import predict

pytestmark = pytest.mark.filterwarnings("ignore::longwise.ConvergenceWarning")
FULL_DATA = simulate_ar1_counts(450, 6, seed=3)
SUBJECT_INDEX = FULL_DATA.index // 6
HOLDOUT_MASKS = {
    "past": (SUBJECT_INDEX < 300) & (SUBJECT_INDEX % 3 == 0) & (FULL_DATA["t"] == 0),
    "between": (SUBJECT_INDEX < 300) & (SUBJECT_INDEX % 3 == 1) & (FULL_DATA["t"] == 2),
    "future": (SUBJECT_INDEX < 300) & (SUBJECT_INDEX % 3 == 2) & (FULL_DATA["t"] == 5),
    "new": (SUBJECT_INDEX >= 300) & (FULL_DATA["t"] == 3),
}
TRAINING_DATA = FULL_DATA[(SUBJECT_INDEX < 300) & ~np.any(list(HOLDOUT_MASKS.values()), axis=0)]


@pytest.fixture(scope="module")
def fit():
    return run_small_fit("y ~ arm + ar1(t | id)", TRAINING_DATA, family="poisson", draws=300)


@pytest.fixture(scope="module")
def gaussian_fit_and_data():
    data = simulate_growth(20, 4, seed=1).assign(site=np.repeat(["01", "02", "x", "y"], 20))
    return run_small_fit("y ~ scale(t) + site + (1 | id)", data, types={"site": "text"}), data


def predict_raw(fit, data, **options):
    table = fit.predict(data, summary=False, **options)
    return table.pivot(index="row", columns="draw", values="value").to_numpy()


@pytest.mark.parametrize("holdout_name", HOLDOUT_MASKS)
def test_ranks_of_held_out_visits_are_uniform(fit, holdout_name):
    holdout_data = FULL_DATA[HOLDOUT_MASKS[holdout_name]]
    draws, y = (
        predict_raw(fit, holdout_data.drop(columns="y"), kind="draw", draws=400),
        holdout_data[["y"]].to_numpy(),
    )
    jitter = np.random.default_rng(0).random(len(y))
    ranks = ((draws < y).sum(axis=1) + jitter * ((draws == y).sum(axis=1) + 1)) / 401
    assert stats.kstest(ranks, "uniform").pvalue > 0.001
    if holdout_name != "new":  # Ranks are also uniform under the prior, so test the correlation too.
        assert stats.spearmanr(draws.mean(axis=1), y[:, 0]).pvalue < 0.001


def test_row_subset_uses_fitted_encoding(gaussian_fit_and_data):
    fit, data = gaussian_fit_and_data
    fitted, subset_predictions = fit.predict(), fit.predict(data.iloc[[22, 3]].drop(columns="y"))
    assert subset_predictions["mean"].to_numpy() == pytest.approx(fitted["mean"].to_numpy()[[22, 3]])
    assert subset_predictions["id"].tolist() == ["s005", "s000"]
    assert (data["y"] - fitted["mean"]).std() < 0.7


def test_join_missing_codes_apply_only_to_joined_columns(tmp_path):
    data = simulate_growth(30, 4, 1)[["id", "t", "y"]]
    ids = data["id"].unique()
    ages = pd.DataFrame({"id": ids, "age": np.arange(30) + 1})
    scores = pd.DataFrame({"id": ids, "score": np.arange(30) % 4})
    joins = {"ages": {"on": "id", "missing": [0]}, "scores": {"on": "id", "missing": [9]}}
    model = {"outcome": [{"formula": "y ~ t + age + score"}], "join": joins}
    run_small_fit(model, data, units={"ages": ages, "scores": scores}).save(tmp_path, report=False)
    new_data = pd.DataFrame({"t": [0, 9, 1, 1], "age": [9, 9, 0, 9], "score": [0, 1, 1, 9]})
    assert longwise.load(tmp_path).predict(new_data)["mean"].isna().tolist() == [False, False, True, True]


def test_chunk_size_does_not_change_predictions(gaussian_fit_and_data, monkeypatch):
    expected = gaussian_fit_and_data[0].predict()
    monkeypatch.setattr(predict, "_CHUNK_VALUES", 20_000)
    pd.testing.assert_frame_equal(gaussian_fit_and_data[0].predict(), expected)


def test_rows_of_one_new_subject_share_effects(gaussian_fit_and_data):
    new_data = pd.DataFrame({"id": ["a", "a", "b"], "t": 1, "site": "x"})
    draws = predict_raw(gaussian_fit_and_data[0], new_data)
    assert np.array_equal(draws[0], draws[1])
    assert not np.allclose(draws[0], draws[2])
    typical = predict_raw(gaussian_fit_and_data[0], new_data, subjects="typical")
    sd = gaussian_fit_and_data[0].summary.set_index("group").loc["id", "mean"]
    assert (draws[0] - typical[0]).std() == pytest.approx(sd, rel=0.12)


def test_row_with_missing_covariate_gets_nan_and_note(gaussian_fit_and_data):
    table = gaussian_fit_and_data[0].predict(pd.DataFrame({"id": ["s000", "q"], "t": [None, 1], "site": "x"}))
    assert table["mean"].isna().tolist() == [True, False]
    assert "missing" in table["note"][0]
    assert table["subject_is"].tolist() == ["known", "new"]


def test_invalid_input_is_rejected(gaussian_fit_and_data, fit):
    with pytest.raises(longwise.DataError, match=r"row 0.*no level 'z'"):
        gaussian_fit_and_data[0].predict(pd.DataFrame({"id": ["a"], "t": 1, "site": "z"}))
    with pytest.raises(longwise.DataError, match="no column 'id'"):
        gaussian_fit_and_data[0].predict(pd.DataFrame({"t": [1], "site": "x"}))
    with pytest.raises(longwise.ModelError, match="kind must be"):
        fit.predict(kind="median")
    step_two_fit = run_small_fit(
        "y ~ ar1(t | id)", simulate_growth(10, 4, seed=1).assign(t=[0, 2, 4, 6] * 10), draws=20
    )
    with pytest.raises(longwise.DataError, match="steps of 2"):
        step_two_fit.predict(pd.DataFrame({"id": ["s000"], "t": 7}))


def test_enrolment_constraint_skips_later_rows_of_known_subjects():
    data = simulate_ar1_counts(30, 2, seed=1).assign(y=np.tile([1, 0, 0, 1, 1, 1], 10))
    fit = run_small_fit("y ~ 1 + (1 | id)", data, family="poisson", enrolled={"at_least_one": "y"}, draws=100)
    assert (predict_raw(fit, None, kind="draw").reshape(30, 2, -1).sum(axis=1) > 0).all()
    assert fit.predict(data)["mean"].to_numpy() == pytest.approx(fit.predict()["mean"].to_numpy())
    draws = predict_raw(fit, pd.DataFrame({"id": ["s000", "new_subject"]}), kind="draw")
    assert draws.min(axis=1).tolist() == [0, 1]
    assert predict_raw(fit, pd.DataFrame({"id": ["new_subject"]})).mean() == pytest.approx(
        draws[1].mean(), abs=4.5 * draws[1].std() / np.sqrt(1000)
    )


def test_total_prediction_sums_unit_rates(monkeypatch):
    rows = pd.DataFrame({"id": np.arange(40), "n": np.tile([0, 1, 2, 4], 10)})
    model = {
        "units": {"partner": {"within": "id", "counts": "n"}},
        "outcome": {
            "formula": "acts ~ (1 | id) + (1 | partner)",
            "family": "poisson",
            "per": "partner",
            "total": "sum",
        },
    }
    simulation = longwise.simulate(
        model,
        rows,
        {"coefficient acts Intercept": 2, "sd id acts Intercept": 1, "sd partner acts Intercept": 0.5},
        listed=1,
        seed=1,
    )
    fit = run_small_fit(simulation.model, simulation.data, units=simulation.units, draws=150)
    monkeypatch.setattr(predict, "_CHUNK_VALUES", 50_000)
    fitted = dict(list(fit.predict(draws=300).groupby("outcome")))
    intercept, effects = (
        fit.get_parameter_values(fit.samples.effect_draw_indices).coefficients,
        fit.samples.effects,
    )
    subject_ids = fit.design.groups["partner"].labels["id"]
    level_index = pd.Index(fit.design.groups["id"].labels["id"]).get_indexer(subject_ids)
    rates = np.exp(intercept + effects["id"][:, :, level_index, 0] + effects["partner"][..., 0]).mean(
        axis=(0, 1)
    )
    assert fitted["sum"]["mean"].to_numpy() == pytest.approx(np.bincount(subject_ids.astype(int), rates))
    repeated_predictions = fit.predict(simulation.data, units=simulation.units, draws=300)
    assert repeated_predictions["mean"][
        repeated_predictions["outcome"] == "acts"
    ].to_numpy() == pytest.approx(fitted["acts"]["mean"].to_numpy())
    predictions_without_counts = fit.predict(simulation.data[["id"]], units=simulation.units)
    assert predictions_without_counts["mean"][predictions_without_counts["outcome"] == "sum"].isna().all()


def test_predict_command_writes_escaped_owner_only_csv(gaussian_fit_and_data, tmp_path):
    gaussian_fit_and_data[0].save(tmp_path / "fit", report=False)
    (tmp_path / "new.csv").write_text("id,t,site\n=1+1,2,01\ns000,9,02\n", encoding="utf-8")
    arguments = [
        "predict",
        str(tmp_path / "fit"),
        str(tmp_path / "new.csv"),
        "--out",
        str(tmp_path / "p.csv"),
    ]
    assert CliRunner().invoke(app, arguments).exit_code == 3 * (not gaussian_fit_and_data[0].converged)
    assert pd.read_csv(tmp_path / "p.csv")["id"].tolist() == ["'=1+1", "s000"]
    assert not list_shared_paths([tmp_path / "p.csv"])
    assert "--overwrite" in str(CliRunner().invoke(app, arguments).exception)


@pytest.mark.parametrize(
    ("formula", "keys"),
    [
        ("y ~ t + (1 | id)", {"family": "zero_inflated_poisson", "zero": "arm"}),
        ("y ~ t + (1 | id)", {"family": "binomial", "trials": "n"}),
        ("y ~ t + (1 | id)", {"family": "ordinal"}),
        ("w ~ t + (1 | id)", {"family": "gamma"}),
        ("w ~ t + (1 | id)", {"censor_below": 2}),
        ("w ~ t + (1 | id)", {"right_censored": "flag"}),
    ],
)
def test_each_family_supports_prediction_checks_and_comparison(formula, keys):
    data = simulate_ar1_counts(30, 4, seed=1)
    data = data.assign(y=data["y"].clip(upper=5), w=data["y"] + 0.5, n=7, flag=data.index % 9 == 0)
    fit = run_small_fit(formula, data, draws=100, **keys)
    new_data = pd.DataFrame({"id": ["s003", "new_subject"], "t": 4, "arm": "drug", "n": 7})
    means, draws = (fit.predict(new_data, kind=kind, draws=4000) for kind in ("mean", "draw"))
    assert (abs(means["mean"] - draws["mean"]) < 4.5 * np.sqrt(2 / 4000) * draws["sd"]).all()
    outcome = formula.split()[0]
    subjects = data.head(8).assign(id=np.repeat(["low", "high"], 4), flag=False, arm="drug")
    subjects[outcome] = [*[data[outcome].min()] * 3, None, *[data[outcome].max()] * 3, None]
    low, high = fit.predict(subjects, draws=100)["mean"].iloc[[3, 7]]
    assert low < high
    assert fit.checks(replicates=50).overall["p"].notna().all()
    assert np.isfinite(longwise.compare(fit, draws=100, folds=0, progress=False).table["elpd"]).all()
