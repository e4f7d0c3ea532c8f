from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from small_studies import MAX_STANDARD_ERRORS, run_short_fit, simulate_growth_data

from longwise import ModelError
from longwise.evaluation.shrinkage.least_squares import SubjectRegressions, TwoStageRegression

RANDOM_SLOPE_FORMULA = "y ~ t * arm + (1 + t | id)"


@pytest.fixture(scope="module")
def data():
    """Data with dropout: s000 and s001 have one measurement, and s002 has none."""
    complete_data = simulate_growth_data(subject_count=24, visit_count=5)
    subject_index = complete_data["id"].str[1:].astype(int)
    dropout_time = np.where(subject_index < 3, 1 - subject_index // 2, 2 + subject_index % 7)
    return complete_data.assign(
        y=complete_data["y"].where(complete_data["t"] < dropout_time), site=subject_index // 4
    )


@pytest.fixture(scope="module")
def fit(data):
    return run_short_fit(RANDOM_SLOPE_FORMULA, data)


def get_approach_rows(result, name):
    return result.coefficients[result.coefficients["approach"] == name].set_index("term")


def fit_subject_lines(data):
    fits = {
        name: (
            *np.polyfit(rows["t"], rows["y"], 1)[::-1],
            rows["arm"].iloc[0],
            rows["t"].var(ddof=0) * len(rows),
        )
        for name, rows in data.dropna().groupby("id")
        if len(rows) > 1
    }
    return pd.DataFrame(fits.values(), list(fits), ["Intercept", "t", "arm", "precision"])


def test_pooled_fit_equals_ordinary_least_squares(data):
    observed = data.dropna()
    line = stats.linregress(observed["t"], observed["y"])
    row = get_approach_rows(run_short_fit("y ~ t + (1 + t | id)", data).shrinkage(), "pooled").loc["t"]
    half_width = stats.t.ppf(0.975, len(observed) - 2) * line.stderr
    assert_allclose([row.estimate, row.lower, row.upper], line.slope + np.array([0, -half_width, half_width]))


def test_unweighted_average_has_one_sample_t_interval(data):
    row = get_approach_rows(run_short_fit("y ~ t + (1 + t | id)", data).shrinkage(), "separate, plain").loc[
        "t"
    ]
    assert_allclose(
        [row.lower, row.upper], stats.ttest_1samp(fit_subject_lines(data)["t"], 0).confidence_interval()
    )


@pytest.mark.parametrize("name", ["plain", "weighted"])
def test_separate_estimates_equal_mean_slopes_by_arm(fit, data, name):
    control, drug = (
        np.average(arm_lines["t"], weights=arm_lines["precision"] if name == "weighted" else None)
        for _, arm_lines in fit_subject_lines(data).groupby("arm")
    )
    table = get_approach_rows(fit.shrinkage(), f"separate, {name}")
    assert_allclose(table.loc[["t", "t:arm[drug]"], "estimate"], [control, drug - control])


def test_hierarchical_estimates_equal_fit_summary(fit):
    table, summary = get_approach_rows(fit.shrinkage(), "hierarchical"), fit.summary[:4]
    assert_allclose(table[["estimate", "error", "lower", "upper"]], summary[["mean", "sd", "lower", "upper"]])


def test_subject_table_has_separate_fits_and_includes_every_subject(fit, data):
    result, expected = fit.shrinkage(), fit_subject_lines(data)[["Intercept", "t"]]
    separate = result.subjects.pivot(index="id", columns="term", values="separate")
    assert_allclose(separate.loc[expected.index], expected)
    assert separate.drop(expected.index).isna().all(axis=1).to_dict() == dict.fromkeys(
        ["s000", "s001", "s002"], True
    )
    assert result.subjects["measurements"].tolist()[:8:2] == [1, 1, 0, 5]
    assert "3 have too few distinct measurements for one (2 in all)" in result.notes[2]
    assert "s00" not in repr(result)


@pytest.mark.parametrize("time", ["t", "center(t)", "center(t, by=id)", "I(t + 20000)"])
def test_hierarchical_coefficients_reproduce_curves_of_single_visit_subjects(data, time):
    observed = data.dropna()
    fit = run_short_fit(f"y ~ {time} * arm + (1 + {time} | id) + (1 | site)", observed)
    subject_table = fit.shrinkage(group="id").subjects
    coefficients = subject_table["hierarchical"].to_numpy().reshape(-1, 2)[pd.factorize(observed["id"])[0]]
    z = fit.design.responses[0].predictors[0].loadings["id"].matrix
    assert_allclose((z * coefficients).sum(axis=1), fit.curves()["mean"], atol=1e-2)
    # A fitted value at one visit does not test the slope, so the slope is checked separately.
    means, effect = fit.summary["mean"], fit.effects("id")["mean"]
    assert_allclose(subject_table["hierarchical"][3], means[1] + means[3] + effect[3], rtol=1e-4)


def test_a_covariate_without_a_subject_effect_is_common_to_the_separate_fits(data):
    observed = data.dropna()
    result = run_short_fit("y ~ x + offset(t) + (1 | id)", observed).shrinkage()
    dummies = np.column_stack([observed["x"], pd.get_dummies(observed["id"])])
    slope, *levels = np.linalg.lstsq(dummies, observed["y"] - observed["t"])[0]
    assert_allclose(get_approach_rows(result, "separate, plain")["estimate"], [np.mean(levels), slope])
    assert_allclose(result.subjects["separate"], levels)
    assert any(note.endswith("no such effect: x.") for note in result.notes)


def test_known_sds_weight_rows_and_fixed_coefficient_is_an_offset():
    data = simulate_growth_data(subject_count=8, visit_count=1).assign(se=np.arange(1, 9.0))
    priors = {"coefficients.x": "fixed(value=2)"}
    result = run_short_fit("y ~ x + (1 | id)", data, known_sd="se", priors=priors).shrinkage()
    expected = np.average(data["y"] - 2 * data["x"], weights=data["se"] ** -2)
    assert_allclose(get_approach_rows(result, "separate, weighted")["estimate"], [expected])
    assert_allclose(result.subjects[["separate", "separate_error"]], data[["y", "se"]])


def test_an_arm_with_no_separate_fit_has_no_average(data):
    sparse_data = data.assign(y=data["y"].where((data["arm"] == "control") | (data["t"] == data["site"] % 2)))
    result = run_short_fit(RANDOM_SLOPE_FORMULA, sparse_data).shrinkage()
    assert get_approach_rows(result, "separate, plain")["estimate"].isna().tolist() == [
        False,
        False,
        True,
        True,
    ]
    assert "not estimable" in repr(result)


def test_an_average_of_one_subject_has_no_interval(data):
    is_single_subject = data["id"] == "s005"
    marked = data.assign(rare=1 * is_single_subject, ill=1 * (is_single_subject & (data["t"] == 2)))
    result = run_short_fit("y ~ t * arm + rare + ill + (1 + t | id)", marked).shrinkage()
    for name in "separate, plain", "separate, weighted":
        table = get_approach_rows(result, name)
        assert table["estimate"].notna().all()
        assert table.index[table["lower"].isna()].tolist() == ["rare", "ill"]


@pytest.mark.parametrize("weighted", [False, True])
def test_two_stage_intervals_have_nominal_coverage(weighted):
    rng, subject_count, replicate_count = np.random.default_rng(0), 150, 600
    subject_index = np.repeat(np.arange(subject_count), 2 + np.arange(subject_count) % 4)
    t, row_count = (
        rng.normal(size=len(subject_index)) + 3 * np.arange(len(subject_index)) % 7,
        len(subject_index),
    )
    z = np.column_stack([np.ones(row_count), t])
    x = np.column_stack([z, subject_index % 2 * t, rng.normal(size=row_count) + 5])
    regressions, noncoverage_counts = SubjectRegressions(z, subject_index, subject_count), 0
    for _ in range(replicate_count):
        y = (z * rng.normal(size=(subject_count, 2))[subject_index]).sum(axis=1) + rng.normal(size=row_count)
        average = TwoStageRegression(regressions, x, y).estimate_coefficients(weighted=weighted)
        noncoverage_counts += np.abs(average.estimate) > average.half_width
    assert (
        np.abs(noncoverage_counts / replicate_count - 0.05).max()
        < MAX_STANDARD_ERRORS * (0.05 * 0.95 / replicate_count) ** 0.5
    )


def test_plot_has_line_per_subject_and_disables_mathtext(data):
    invalid_mathtext = r"$\oops^$"
    figure = run_short_fit(
        f"`y{invalid_mathtext}` ~ `{invalid_mathtext}` + (1 + `{invalid_mathtext}` | id)",
        data.rename(columns={"t": invalid_mathtext, "y": f"y{invalid_mathtext}"}),
    )
    figure = figure.shrinkage_plot()
    figure.savefig(BytesIO())
    slopes = figure.axes[1]
    assert slopes.get_title() == invalid_mathtext
    assert len(slopes.collections[0].get_paths()) == 24
    assert len(slopes.lines[0].get_xdata()) == 3


@pytest.mark.parametrize(
    ("formulas", "keys", "pattern"),
    [
        (["y ~ t"], {}, "no subject effects"),
        (["y ~ t + (0 + arm | id)"], {}, "no separate fits"),
        ([RANDOM_SLOPE_FORMULA], {"group": "site"}, "no group 'site'"),
        ([RANDOM_SLOPE_FORMULA], {"outcome": "z"}, "no outcome 'z'"),
        (["y ~ t + (1 | id)", "x ~ t + (1 | id)"], {}, "Choose one of y, x"),
    ],
)
def test_unsupported_model_or_argument_raises(data, formulas, keys, pattern):
    fit = run_short_fit({"outcome": [{"formula": formula} for formula in formulas]}, data)
    with pytest.raises(ModelError, match=pattern):
        fit.shrinkage(**keys)


def test_gaussian_outcome_is_selected_among_several(data):
    outcomes = [{"formula": "count ~ t + (1 | id)", "family": "poisson"}, {"formula": RANDOM_SLOPE_FORMULA}]
    fit = run_short_fit({"outcome": outcomes}, data)
    slopes = fit.shrinkage().subjects["hierarchical"][1::4]
    assert_allclose(slopes, fit.summary["mean"][3] + fit.effects()["mean"][2::6], rtol=1e-4)
    with pytest.raises(ModelError, match="needs a gaussian outcome"):
        fit.shrinkage("count")
