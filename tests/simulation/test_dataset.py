import numpy as np
import pandas as pd
import polars as pl
import pytest
from small_studies import run_short_fit, simulate_growth_data

from longwise.design.build import build_design, load_tables
from longwise.design.priors.draws import draw_values
from longwise.design.priors.resolution import resolve_priors
from longwise.errors import DataError, LimitError, ModelError
from longwise.model.predictors import compute_linear_predictors
from longwise.simulation import draw_outcomes, simulate
from longwise.simulation.effects import draw_group_effects
from longwise.spec import load_model_spec

SUBJECT_COUNT = 6000


def make_visits(times, subject_count=SUBJECT_COUNT):
    return pd.DataFrame(
        {"id": np.repeat(np.arange(subject_count), len(times)), "t": np.tile(times, subject_count)}
    )


def assert_mean(draws, expected):
    """Assert that the mean of independent `draws`, along axis 0, is within 4.5 standard errors of `expected`."""
    draws = np.asarray(draws, dtype=float)
    standard_error = draws.std(axis=0) / np.sqrt(len(draws))
    assert (abs(draws.mean(axis=0) - expected) <= 4.5 * standard_error).all()


def assert_covariance(centred, expected):
    assert_mean(centred[:, :, None] * centred[:, None, :], expected)


def build_analysis_design(simulation, model=None):
    model = load_model_spec(model or simulation.model)
    return build_design(model, load_tables(model, simulation.data, simulation.units))


def test_random_slopes_have_expected_mean_and_covariance():
    values = {"Intercept": 10, "t": -1, "sd id Intercept": 2, "sd id t": 0.5, "sd residual": 1}
    values["correlation id t Intercept"] = -0.6
    data = simulate("y ~ t + (1 + t | id)", make_visits([0, 1, 4]), values, seed=1).data
    z = np.array([[1, 0], [1, 1], [1, 4]])
    centred = data["y"].to_numpy().reshape(-1, 3) - z @ [10, -1]
    assert_mean(centred, 0)
    assert_covariance(centred, z @ [[4, -0.6], [-0.6, 0.25]] @ z.T + np.eye(3))


@pytest.mark.parametrize(
    ("process", "times", "autocorrelations"),
    [("ar1", [0, 1, 2, 5, 6], [0.8, -0.4]), ("car1", [0, 0.1, 1, 2.5], [0.8, 0.3])],
)
def test_latent_process_and_residuals_have_expected_covariance(process, times, autocorrelations):
    model = {
        "outcome": [{"formula": f"{outcome} ~ 0 + {process}(t | id)"} for outcome in "ab"],
        "correlated_residuals": True,
    }
    values = {f"correlation {process} a Intercept b Intercept": 0.3, "correlation residual a b": -0.5}
    for outcome, sd, autocorrelation in zip("ab", [1, 2], autocorrelations, strict=True):
        values |= {
            f"sd {process} {outcome} Intercept": sd,
            f"autocorrelation {process} {outcome} Intercept": autocorrelation,
        }
        values[f"sd residual {outcome}"] = sd / 2
    rows = make_visits(times).sample(frac=1, random_state=0)
    data = simulate(model, rows, values, seed=2).data.sort_values(["id", "t"])
    stationary, residual = np.array([[1, 0.6], [0.6, 4]]), np.array([[0.25, -0.25], [-0.25, 1]])

    def compute_lagged_covariance(s, t):
        if s < t:
            return compute_lagged_covariance(t, s).T
        return np.diag(np.power(autocorrelations, s - t)) @ stationary + residual * (s == t)

    expected = np.block([[compute_lagged_covariance(s, t) for t in times] for s in times])
    assert_covariance(data[["a", "b"]].to_numpy().reshape(SUBJECT_COUNT, -1), expected)


def test_outcome_equals_sum_of_crossed_and_nested_effects():
    rows = make_visits([0, 1, 2], 20).assign(rater=lambda frame: np.arange(len(frame)) % 7, w=0.5)
    values = {"Intercept": 1, "sd residual": 1e-9} | {
        f"sd {group} Intercept": 1 for group in ("id", "id:t", "rater")
    }
    simulation = simulate("y ~ offset(w) + (1 | id/t) + (1 | rater)", pl.from_pandas(rows), values, seed=3)
    total = 1.5
    for name, effects in simulation.effects.items():
        total += rows[name.split(":")].astype(str).merge(effects, how="left")["y Intercept"]
    np.testing.assert_allclose(simulation.data["y"], total, atol=1e-7)


def test_outcome_can_be_covariate_of_another_outcome():
    model = {"outcome": [{"formula": "b ~ log(a) + (1 | id)"}, {"formula": "log(a) ~ 1 + (1 | id)"}]}
    values = {"b Intercept": 0, "b log(a)": 2, "log(a) Intercept": 1, "sd residual b": 1e-9}
    values |= {"sd residual log(a)": 1, "sd id b Intercept": 1, "sd id log(a) Intercept": 1}
    values["correlation id b Intercept log(a) Intercept"] = 0.5
    simulation = simulate(model, make_visits([0, 1]), values, seed=4)
    baseline = simulation.data[simulation.data["t"] == 0]
    centred = np.column_stack([baseline["b"] - 2 * np.log(baseline["a"]), np.log(baseline["a"]) - 1])
    assert_covariance(centred, [[1, 0.5], [0.5, 2]])
    for analysis_model in (model, simulation.model):
        np.testing.assert_allclose(
            build_analysis_design(simulation, analysis_model).responses[1].y, simulation.data["log(a)"]
        )


def test_like_reuses_centring_of_earlier_fit():
    fit, rows = run_short_fit("y ~ center(t)", simulate_growth_data()), pd.DataFrame({"t": [100.0, 101, 102]})
    values = fit.summary.assign(mean=np.where(fit.summary["kind"] == "coefficient", 1.0, 1e-9))
    for reference in fit, fit.design:
        simulated = simulate(fit.prepared_model.model, rows, values, like=reference, seed=1).data["y"]
        np.testing.assert_allclose(simulated, 1 + rows["t"] - simulate_growth_data()["t"].mean(), atol=1e-6)
    with pytest.raises(ModelError, match="like must be an earlier fit, not str"):
        simulate(fit.prepared_model.model, rows, values, like="results")


def test_negative_square_root_is_not_back_transformed():
    simulation = simulate("sqrt(y + 1) ~ 1", make_visits([0], 50), {"Intercept": 0, "sd residual": 1}, seed=5)
    assert "y" not in simulation.data
    response = build_analysis_design(simulation).responses[0]
    assert (response.name, response.y.min() < 0) == (simulation.truth["outcome"][0], True)


def test_missing_codes_apply_only_to_covariates():
    model = load_model_spec("y ~ x", family="poisson", missing=[1])
    simulation = simulate(model, pd.DataFrame({"x": [1, *[0, 2] * 20]}), {"Intercept": 0, "x": 0}, seed=6)
    assert simulation.data["y"].isna().tolist() == [True] + [False] * 40
    y = build_analysis_design(simulation).responses[0].y
    assert (1 in y, np.isnan(y).any()) == (True, False)


@pytest.mark.parametrize(
    ("keys", "is_missing"), [({"missing_in": {"age": [-99]}}, True), ({"recode": {"age": {"-99": 2}}}, False)]
)
def test_column_options_are_case_insensitive(keys, is_missing):
    values = {"Intercept": 0, "age": 1, "sd residual": 1e-12}
    y = simulate(load_model_spec("y ~ age", **keys), pd.DataFrame({"Age": [1, -99]}), values).data["y"]
    np.testing.assert_allclose(y, [1, np.nan if is_missing else 2])


def test_simulated_outcome_ignores_missing_codes_of_column_differing_in_case():
    model, rows = load_model_spec("y ~ 1", family="poisson", missing=[1]), pd.DataFrame({"Y": [0] * 40})
    assert 1 in build_analysis_design(simulate(model, rows, {"Intercept": 0}, seed=6)).responses[0].y


@pytest.mark.parametrize(
    ("main_options", "unit_options"),
    [({"missing": [1]}, {}), ({}, {"missing": [1]}), ({"missing_in": {"x": [1]}}, {})],
)
def test_unit_frame_retains_missing_codes(main_options, unit_options):
    outcome = {"formula": "y ~ x", "family": "poisson", "per": "pet"}
    model = {"outcome": outcome, "units": {"pet": {"within": "id", **unit_options}}, **main_options}
    pets = pd.DataFrame({"id": "a", "pet": np.arange(2, 43), "x": [1, *[0, 2] * 20], "y": 0})
    values = {"Intercept": 0, "x": 0}
    simulation = simulate(model, pd.DataFrame({"id": ["a"]}), values, units={"pet": pets}, seed=6)
    assert simulation.units["pet"]["y"].isna().tolist() == [True] + [False] * 40
    y = build_analysis_design(simulation).responses[0].y
    assert (len(y), 1 in y, np.isnan(y).any()) == (40, True, False)


def make_nested_model(
    *rules, total="acts_total", formula="acts ~ 1 + shared(main) + (1 | id) + (1 | partner)"
):
    counts = [{"formula": f"n_{kind} ~ 1 + (1 | id)", "family": "poisson"} for kind in "ab"]
    acts = {"formula": formula, "family": "poisson", "per": "partner", "by": "kind", "total": total}
    units = {
        "within": ["id", "t"],
        "type": "kind",
        "counts": {"a": "n_a", "b": "n_b"},
        "unlisted": {"main": 0},
    }
    return {"outcome": [*counts, acts], "units": {"partner": units}, "enrolled": list(rules)}


def make_nested_values(sd=0.5, correlation=0.0, count_intercept=0.5):
    names = ["n_a", "n_b", "acts[a]", "acts[b]"]
    values = dict(
        zip(
            [f"{name} Intercept" for name in names],
            [count_intercept, count_intercept - 1, 0, -1],
            strict=True,
        )
    )
    values |= {f"sd id {name} Intercept": sd for name in names}
    for index, outcome in enumerate(names):
        values |= {
            f"correlation id {outcome} Intercept {other} Intercept": correlation for other in names[:index]
        }
    return values | {"main": 1, "sd partner acts Intercept": sd}


PARTNER_RULES = {"partner": {"shares": {"main": 0}, "first": {"main": {"0": 1, "1": 1}}}}
COUNT_RULE = {"at_least_one": ["n_a", "n_b"], "where": "t == 0"}
ACTS_RULE = {"at_least_one": "acts", "where": "t == 0 and (kind == 'b' or main == 0)"}


def test_totals_have_analytic_mean():
    model, units = (
        make_nested_model(total={"a": "sum_a", "b": "sum_b"}),
        {"partner": lambda units, rng: {"main": 0}},
    )
    data = simulate(
        model, make_visits([0]), make_nested_values(correlation=0.6), units=units, listed=1, seed=7
    ).data
    # Three variances, and the covariance between the number of units and the count in each.
    assert_mean(data[["sum_a", "sum_b"]], np.exp(np.array([0.5, -1.5]) + 3 * 0.25 / 2 + 0.6 * 0.25))


@pytest.mark.parametrize("listed", [0, 2, None])
def test_tables_are_consistent_and_build_a_design(listed):
    model = make_nested_model(COUNT_RULE, ACTS_RULE)
    arguments = {"units": PARTNER_RULES, "listed": listed, "seed": 8}
    simulation = simulate(model, make_visits([0, 1], 200), make_nested_values(), **arguments)
    data, all_units = simulation.data.set_index(["id", "t"]), simulation.all_units["partner"]

    def sum_by_row(values):
        return (
            values.groupby([all_units["id"], all_units["t"]]).sum().reindex(data.index, fill_value=0).tolist()
        )

    assert sum_by_row(all_units["acts"]) == data["acts_total"].tolist()
    assert sum_by_row(all_units["acts"] * (all_units["kind"] == "b")) == simulation.sums["acts[b]"].tolist()
    assert sum_by_row(all_units["kind"] == "a") == data["n_a"].tolist()
    assert sum_by_row(all_units["listed"]) == (data["n_a"] + data["n_b"]).clip(upper=listed).tolist()
    assert len(simulation.effects["partner"]) == len(all_units)
    repeated = simulate(model, make_visits([0, 1], 200), simulation.truth, **arguments)
    pd.testing.assert_frame_equal(repeated.all_units["partner"], all_units)
    if listed != 0:
        design = build_analysis_design(simulation, model)
        assert design.constraint_count == 400
        assert design.remainders.sum() == all_units["acts"][~all_units["listed"]].sum()


def sample_by_rejection(rng, effects):
    """Draw one subject's baseline by rejection sampling of each stage, conditional on `effects`."""

    def draw_until(draw, predicate):
        while not predicate(sample := draw()):
            pass
        return sample

    counts = draw_until(lambda: rng.poisson(np.exp(np.array([-0.5, -1.5]) + effects[:2])), np.any)
    unit_type = rng.permutation(np.repeat([0, 1], counts))
    is_first = np.arange(len(unit_type)) == 0
    is_main = draw_until(
        lambda: is_first & (rng.random() < 0.5), lambda is_main: ((unit_type == 1) | ~is_main).any()
    )
    rate = np.exp(-unit_type + effects[2:][unit_type] + is_main + rng.normal(0, 0.7, len(unit_type)))
    acts = draw_until(lambda: rng.poisson(rate), lambda acts: acts[(unit_type == 1) | ~is_main].any())
    return *counts, is_main.sum(), acts[unit_type == 0].sum(), acts[unit_type == 1].sum(), acts.sum() == 1


def test_enrolment_matches_rejection_sampling_given_effects():
    values = make_nested_values(sd=0.7, count_intercept=-0.5)
    simulation = simulate(
        make_nested_model(COUNT_RULE, ACTS_RULE),
        make_visits([0]),
        values,
        units=PARTNER_RULES,
        listed=1,
        seed=9,
    )
    data, sums = simulation.data, simulation.sums
    is_main = simulation.units["partner"]["main"]
    actual = np.column_stack(
        [data["n_a"], data["n_b"], is_main, sums["acts[a]"], sums["acts[b]"], sums["acts"] == 1]
    )
    effects = simulation.effects["id"].astype({"id": int}).set_index("id").sort_index().to_numpy()
    assert_mean(effects, 0)
    rng = np.random.default_rng(10)
    assert_mean(
        actual - np.array([sample_by_rejection(rng, subject_effects) for subject_effects in effects]), 0
    )


def test_enrolment_rule_is_satisfied_at_near_zero_rate():
    model = load_model_spec("y ~ 1", family="poisson", enrolled={"at_least_one": "y", "subject": "id"})
    data = simulate(model, make_visits([0, 1, 2], 50), {"Intercept": -900}, seed=11).data
    assert (data.groupby("id")["y"].sum() == 1).all()


def test_units_can_be_passed_as_frame():
    model = load_model_spec("y ~ size", per="tooth", units={"tooth": {"within": "id"}})
    teeth = pd.DataFrame({"id": [0, 0, 1], "tooth": [1, 2, 1], "size": [1.0, 2.0, 3.0]})
    values = {"Intercept": 1, "size": 2, "sd residual": 1e-9}
    simulation = simulate(model, make_visits([0], 2), values, units={"tooth": teeth}, seed=12)
    np.testing.assert_allclose(simulation.units["tooth"]["y"], [3, 5, 7], atol=1e-7)


def test_draw_functions_preserve_leading_axes():
    model = load_model_spec(
        "y ~ 1 + ar1(t | id)",
        family="poisson",
        enrolled={"at_least_one": "y", "where": "t == 0"},
        priors={"coefficients": "fixed(value=-1)", "ar1.sd": "half_normal(sd=0.5)"},
    )
    design = build_design(model, load_tables(model, make_visits([0, 1], 3)), read_outcomes=False)
    rng = np.random.default_rng(13)
    values = draw_values(design, resolve_priors(design, model.flatten_priors()), rng, (2, 4000))
    effects = {name: draw_group_effects(group, values, rng) for name, group in design.groups.items()}
    predictors = compute_linear_predictors(design, values, effects)
    rate = np.exp(predictors[0][0])
    expected = np.where(np.arange(6) % 2, rate, -rate / np.expm1(-rate))
    assert_mean((draw_outcomes(design, values, predictors, rng)[0] - expected).reshape(-1, 6), 0)


def test_values_accept_prior_draws_and_default_to_fixed_priors():
    model = load_model_spec("y ~ t + (1 | id)", priors={"id.variance": "fixed(value=4)"})
    rows = make_visits([0, 1], 5)
    design = build_design(model, load_tables(model, rows), read_outcomes=False)
    values = draw_values(design, resolve_priors(design, model.flatten_priors()), np.random.default_rng(14))
    truth = simulate(model, rows, values, seed=1).truth
    assert truth["value"].tolist() == [*values.coefficients, 2, values.family[0][0]]
    summary = truth[truth["group"] != "id"].rename(columns={"value": "mean"}).replace("", np.nan)
    pd.testing.assert_frame_equal(simulate(model, rows, summary, seed=1).truth, truth)


VALID_VALUES = {"Intercept": 0, "sd ar1 Intercept": 1, "autocorrelation ar1 Intercept": 0.5}


@pytest.mark.parametrize(
    ("values", "error", "pattern"),
    [
        (
            {"Intercep": 0},
            ModelError,
            "'coefficient y Intercept', 'sd ar1 y Intercept'.* no parameter 'Intercep'",
        ),
        (VALID_VALUES | {"sd id Intercept": 1}, ModelError, "no parameter 'sd id Intercept'"),
        (VALID_VALUES | {"y Intercept": 1}, ModelError, "given twice"),
        (VALID_VALUES | {"Intercept": "1"}, ModelError, "finite number"),
        (VALID_VALUES | {"autocorrelation ar1 Intercept": 1}, ModelError, "between -1 and 1"),
        (VALID_VALUES | {"sd ar1 Intercept": -1}, ModelError, "negative"),
        (VALID_VALUES | {"Intercept": 800}, LimitError, "too large"),
        ([0, 1, 0.5], ModelError, "mapping"),
    ],
)
def test_invalid_values_raise(values, error, pattern):
    with pytest.raises(error, match=pattern):
        simulate(load_model_spec("y ~ ar1(t | id)", family="poisson"), make_visits([0, 1], 3), values)


def test_infeasible_simulations_raise():
    rows = make_visits([0], 100)
    with pytest.raises(LimitError, match=r"units\.partner"):
        simulate(
            make_nested_model(), rows, make_nested_values(count_intercept=20), units=PARTNER_RULES, seed=1
        )
    with pytest.raises(DataError, match="add a rule on their counts"):
        simulate(make_nested_model(ACTS_RULE), rows, make_nested_values(), units=PARTNER_RULES, seed=1)
    with pytest.raises(ModelError, match=r"units\.partner\.shares\.main"):
        simulate(make_nested_model(), rows, make_nested_values(), units={"partner": {"shares": {"main": 2}}})
    with pytest.raises(ModelError, match="one value for each"):
        simulate(
            make_nested_model(),
            rows,
            make_nested_values(),
            units={"partner": lambda units, rng: {"main": [0, 1]}},
        )
    with pytest.raises(ModelError, match="need a rule for 'main'"):
        simulate(make_nested_model(), rows, make_nested_values())
    with pytest.raises(DataError, match="rows is empty"):
        simulate(make_nested_model(), rows.iloc[:0], make_nested_values())
    with pytest.raises(ModelError, match="any order"):
        simulate({"outcome": [{"formula": "a ~ b"}, {"formula": "b ~ a"}]}, rows, {})
