import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from small_studies import run_short_fit, simulate_growth_data
from study_models import make_outcome

import longwise
from longwise.errors import LongwiseError
from longwise.studies.power import PowerStudy

RUN_OPTIONS = {"seed": 1, "chains": 1, "workers": 1, "progress": False}
ARMS = {"arm": {"control": 1, "drug": 1}}
TWO_GROUPS = {
    "outcome": make_outcome("y ~ arm"),
    "priors": {"coefficients": "flat()", "residual.sd": "fixed(value=1)"},
}
PLAN_KEYS = {
    "contrast": "arm[drug]",
    "values": {"Intercept": 0, "arm[drug]": 0.8},
    "rows": {"arms": ARMS},
    "subjects": 20,
    "replicates": 3,
}
MODEL_FILE = '[[outcome]]\nformula = "y ~ arm"\n'
PLAN_FILE = """
contrast = "arm[drug]"
subjects = [20, 30]
replicates = 2
values = "values.csv"
rows.arms.arm = { control = 1, drug = 1 }
"""
VALUES_FILE = "kind,group,outcome,term,value\ncoefficient,,y,Intercept,0\ncoefficient,,y,arm[drug],1\nsd,residual,y,,1\n"


def test_two_group_power_matches_z_test():
    replicate_count, standard_error = 100, np.sqrt(4 / 20)
    result = longwise.power(TWO_GROUPS, **PLAN_KEYS | {"replicates": replicate_count}, **RUN_OPTIONS)
    row, expected_power = result.summary.iloc[0], norm.cdf(0.8 / standard_error - 1.96)
    assert row["power"] == pytest.approx(
        expected_power, abs=4 * np.sqrt(expected_power * (1 - expected_power) / replicate_count)
    )
    assert row["coverage"] == pytest.approx(0.95, abs=4 * np.sqrt(0.95 * 0.05 / replicate_count))
    assert row["bias"] == pytest.approx(0, abs=4 * standard_error / np.sqrt(replicate_count))
    assert row["width"] == pytest.approx(2 * 1.96 * standard_error, abs=4 * row["width_mcse"])


def test_power_of_100_percent_has_nonzero_mcse():
    result = longwise.power(
        TWO_GROUPS, **PLAN_KEYS | {"values": {"Intercept": 0, "arm[drug]": 20}}, **RUN_OPTIONS
    )
    row = result.summary.iloc[0]
    assert (row["power"], row["wrong_sign"]) == (1, 0)
    assert row["power_mcse"] == pytest.approx(np.sqrt(5 / 7 * 2 / 7 / 7))
    assert row["coverage_mcse"] > 0
    assert result.formatted_summary["power %"].item() == "100 (17)"


def test_results_are_independent_of_grid_and_worker_count():
    single_design = longwise.power(TWO_GROUPS, **PLAN_KEYS, **RUN_OPTIONS).replicates
    full_grid = longwise.power(
        TWO_GROUPS, **PLAN_KEYS | {"subjects": np.array([10, 20])}, **RUN_OPTIONS | {"workers": 2}
    ).replicates
    pd.testing.assert_frame_equal(
        full_grid[full_grid["subjects"] == 20].reset_index(drop=True), single_design, check_exact=True
    )


@pytest.fixture(scope="module")
def pilot():
    rows = pd.DataFrame(
        {"id": np.arange(120) // 4, "week": np.arange(120) % 4, "age": 30 + np.arange(120) // 4}
    )
    model = "y ~ week + center(age) + ar1(week | id)"
    values = {"Intercept": 5, "week": 1, "center(age)": 0.5, "sd ar1 Intercept": 2, "sd residual": 0.5}
    data = longwise.simulate(model, rows, values | {"autocorrelation ar1 Intercept": 0.7}, seed=1).data
    priors = {"residual.sd": "fixed(value=0.5)"}
    return longwise.fit(model, data, priors=priors, seed=1, chains=1, threads=1, progress=False)


def test_earlier_fit_supplies_true_values_and_pilot(pilot):
    means = pilot.summary.set_index("term")["mean"]
    result = longwise.power(pilot, contrast="week", subjects=30, visits=[2, 4], replicates=2, **RUN_OPTIONS)
    assert result.summary["truth"].tolist() == pytest.approx([means["week"]] * 2)
    assert result.summary["width"].is_monotonic_decreasing
    assurance_result = longwise.power(
        pilot, contrast="week", subjects=30, replicates=2, assurance=True, **RUN_OPTIONS
    )
    assert assurance_result.replicates["truth"].nunique() == 2


@pytest.mark.filterwarnings("ignore::longwise.ConvergenceWarning")
@pytest.mark.parametrize(
    "keys", [{"visits": 3}, {"rows": {"dropout": 0.1}}, {"rows": {"times": [0, 2, 4], "pilot": True}}]
)
def test_earlier_fit_supplies_subject_and_time_roles(keys):
    data = simulate_growth_data().assign(site=np.arange(120) // 20).rename(columns={"t": "week"})
    fit = run_short_fit("y ~ week + (1 | site/id)", data)
    result = longwise.power(
        fit, contrast="week", subjects=30, replicates=2, max_draws=50, **keys, **RUN_OPTIONS
    )
    assert result.failed == 0


def test_earlier_fit_supplies_centring_and_ar1_step(pilot, monkeypatch):
    trials, simulate_trial = [], PowerStudy._simulate_trial
    monkeypatch.setattr(
        PowerStudy,
        "_simulate_trial",
        lambda *arguments: trials.append(simulate_trial(*arguments)) or trials[-1],
    )
    longwise.power(
        "y ~ week + center(age) + arm + ar1(week | id)",
        fit=pilot,
        values={"arm[drug]": 1},
        contrast="arm[drug]",
        subjects=40,
        rows={"times": [0, 2, 4], "arms": ARMS, "normal": {"age": {"mean": 80, "sd": 1}}},
        analysis={"priors": {"residual.sd": "fixed(value=0.5)"}},
        replicates=2,
        **RUN_OPTIONS,
    )
    design, truth = trials[-1].prepare_look(1.0)[0].design, list(trials[-1].values.values())
    ages = design.records[""].frame["age"].to_numpy()
    assert design.responses[0].predictors[0].matrix[:, 2] == pytest.approx(ages - 44.5)
    assert truth[-2] == pytest.approx(pilot.summary.set_index("kind").loc["autocorrelation", "mean"] ** 2)


def test_listing_more_units_narrows_the_interval_of_their_covariate():
    result = longwise.power(
        {
            "units": {"partner": {"within": "id", "counts": "partners"}},
            "outcome": make_outcome("acts ~ main", "poisson", per="partner"),
        },
        values={"Intercept": 1, "main": 0.3},
        contrast="main",
        subjects=30,
        listed=[1, "all"],
        rows={"shares": {"partners": {9: 1}}},
        units={"partner": lambda units, rng: {"main": rng.integers(2, size=len(units))}},
        replicates=2,
        **RUN_OPTIONS,
    )
    width_one_listed, width_all_listed = result.summary["width"]
    assert width_all_listed < width_one_listed / 2
    assert [line.get_text() for line in result.figure().axes[0].get_legend().texts] == [
        "1 listed",
        "all listed",
    ]


def test_true_value_of_derived_contrast_matches_closed_form():
    values = {"Intercept": 1, "week": 0.1, "arm[drug]": 0, "week:arm[drug]": -0.2, "sd id Intercept": 0.8}
    model = {"outcome": make_outcome("fits ~ week * arm + (1 | id)", "poisson")}
    keys = {"values": values, "rows": {"time": "week", "times": [0, 2, 4], "arms": ARMS}, "subjects": 60}

    def run_power(contrast):
        return longwise.power(model, contrast=contrast, **keys, replicates=2, **RUN_OPTIONS)

    slope, ratio = (
        run_power("week:arm[drug]"),
        run_power({"compare": ["arm", "week"], "vary": {"week": [0, 4]}}),
    )
    columns = ["truth", "lower", "median", "upper"]
    assert ratio.replicates[columns].to_numpy() == pytest.approx(
        np.exp(4 * slope.replicates[columns].to_numpy()), rel=1e-3
    )
    assert ratio.title.endswith("from 1")
    difference = run_power(
        {"compare": "arm", "at": {"week": 4}, "contrast": "difference", "mean": "population"}
    )
    assert difference.summary["truth"].item() == pytest.approx(np.exp(1.4 + 0.32) * np.expm1(-0.8))
    with pytest.raises(LongwiseError, match="has 2 rows"):
        run_power({"compare": ["arm", "week"]})


def test_cli_resumes_interrupted_study_and_rejects_changed_values(run_cli, tmp_path, monkeypatch):
    for name, text in ("model.toml", MODEL_FILE), ("plan.toml", PLAN_FILE), ("values.csv", VALUES_FILE):
        (tmp_path / name).write_text(text, encoding="utf-8")
    task_indices, run_task = [], PowerStudy.__call__

    def run_power(directory_name, *options):
        files = tmp_path / "model.toml", tmp_path / "plan.toml"
        return run_cli("study", "power", *files, "--out", tmp_path / directory_name, "--workers", 1, *options)

    def interrupt_third_task(study, task_index):
        task_indices.append(task_index)
        if task_indices == [0, 1, 2]:
            raise KeyboardInterrupt
        return run_task(study, task_index)

    assert run_power("uninterrupted", "--seed", 4).status == 0
    monkeypatch.setattr(PowerStudy, "__call__", interrupt_third_task)
    assert run_power("resumed", "--seed", 4).status == 130
    (tmp_path / "values.csv").write_text(VALUES_FILE.replace("],1", "],2"), encoding="utf-8")
    rejected = run_power("resumed", "--resume")
    assert (rejected.status, "change in the values" in rejected.err) == (2, True)
    (tmp_path / "values.csv").write_text(VALUES_FILE, encoding="utf-8")
    assert run_power("resumed", "--resume").status == 0
    assert task_indices == [0, 1, 2, 2, 3]
    for name in "summary.csv", "replicates.csv":
        assert (tmp_path / "resumed" / name).read_bytes() == (tmp_path / "uninterrupted" / name).read_bytes()


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        ({"contrast": "arm[drugs]"}, r"Did you mean 'arm\[drug\]'"),
        ({"contrast": "sd residual"}, "fixed by its prior"),
        ({"contrast": {"at": {"arm": "drug"}}}, "Give one as no_effect"),
        ({"contrast": 3}, "contrast"),
        ({"values": {"Intercept": 0}}, "give a value for"),
        ({"values": {"Intercept": 0, "arm[drug]": 1, "age": 1}}, "no parameter 'age'"),
        ({"subjects": [10, 0]}, "subjects"),
        ({"subjects": []}, "subjects is empty"),
        ({"subjects": list(range(2, 999)), "replicates": 20_000}, "past the limit"),
        ({"listed": 2}, r"no \[units\]"),
        ({"row": {}}, "Did you mean 'rows'"),
        ({"rows": {"arms": ARMS, "dropout": 5}}, "dropout"),
        ({"rows": {}}, "no column 'arm'"),
        ({"assurance": True}, "earlier fit"),
        ({"resume": True}, "require an output directory"),
    ],
)
def test_invalid_plan_raises_before_fitting(keys, pattern):
    with pytest.raises(LongwiseError, match=pattern):
        longwise.power(TWO_GROUPS, **PLAN_KEYS | keys, **RUN_OPTIONS)
