import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_families import (
    compute_family_log_likelihood,
    compute_reference_log_likelihood,
    make_reference_distribution,
)
from scipy import integrate, special, stats

from longwise.families import FAMILIES
from longwise.families.bounded import BoundedFamily
from longwise.families.dispersion import DispersionFamily
from longwise.families.evaluation import evaluate_kernel

PARAMETERS = {
    "gaussian": [1.7],
    "student_t": [1.3, 3.5],
    "log_normal": [0.8],
    "gamma": [2.5],
    "hurdle_gamma": [2.5],
    "hurdle_log_normal": [0.8],
    "beta": [6.0],
    "ordered_beta": [6.0, -1.0, 2.0],
    "beta_binomial": [4.0],
    "ordinal": [-0.5, 0.7, 2.0],
} | {name: [1.6] for name in FAMILIES if "negative_binomial" in name}
BOUNDABLE_FAMILIES = [name for name, family in FAMILIES.items() if family.bounded_kernel]
# A variant is a family's name, and then optionally a link or "dispersion".
VARIANTS = [
    *FAMILIES,
    *(f"{name} dispersion" for name, family in FAMILIES.items() if family.dispersion_kernels),
    *(f"{name} {link}" for name in ("binomial", "ordinal") for link in ("probit", "cloglog")),
]
CASES = [(variant, False) for variant in VARIANTS] + [
    (variant, True) for variant in VARIANTS if variant.split()[0] in BOUNDABLE_FAMILIES
]
INF = np.inf


def get_family(variant):
    name, _, option = variant.partition(" ")
    link = {"link": option} if option in ("probit", "cloglog") else {}
    family = FAMILIES[name].apply_settings({"levels": [1, 2, 3, 4], "bounds": [-2, 8], **link})
    return DispersionFamily(family) if option == "dispersion" else family


def simulate_observations(variant, is_bounded, sample_size=203):
    """If `is_bounded`, the observations have every combination of censoring and truncation."""
    rng, family = np.random.default_rng(1), get_family(variant)
    eta = [rng.normal(mean, 1, sample_size) for mean in (1, -1, 0)][: len(family.predictors)]
    parameters = [np.array(value) for value in PARAMETERS.get(family.name, [])]
    if isinstance(family, DispersionFamily):
        eta[-1] = rng.normal(np.log(parameters.pop(0)), 0.3, sample_size)
    if family.link in ("probit", "cloglog"):
        eta[0] = eta[0] / 2 - 0.5
    data = {"trials": rng.integers(8, 15, sample_size) * 1.0} if "trials" in family.data_keys else {}
    if is_bounded:
        family = BoundedFamily(family)
        data["truncate_above"] = rng.choice([9, INF], sample_size)
        if not family.has_zero_part:
            data["truncate_below"] = rng.choice([1, -INF], sample_size)
    y = family.draw_samples(rng, eta, parameters, data)
    if is_bounded:
        censoring_code = np.where(y < 8, rng.choice([-1.0, 0, 1, 2], sample_size), 0)
        data |= {"censored": censoring_code, "censored_to": y + rng.integers(1, 4, sample_size)}
    return family, y, eta, parameters, data


@pytest.mark.parametrize(("name", "is_bounded"), CASES)
def test_log_density_equals_scipy(name, is_bounded):
    family, y, eta, parameters, data = simulate_observations(name, is_bounded)
    assert not any(is_invalid.any() for is_invalid, _, _ in family.find_violations(y, data))
    result = pickle.loads(pickle.dumps(family)).log_density(y, eta, parameters, data)
    assert_allclose(
        result, compute_family_log_likelihood(family, y, eta, parameters, data), rtol=1e-10, atol=1e-10
    )


def assert_gradients_match_finite_differences(family, y, eta, parameters, data):
    columns, predictor_count = family.build_kernel_data(y, data), len(eta)
    result, point = evaluate_kernel(family.kernel, columns, eta, parameters), [*eta, *parameters]
    for index, gradient in enumerate([*result.predictor_gradients, *result.parameter_gradient]):
        step_scale = 1 if index < predictor_count else abs(point[index])
        perturbed_points = (
            [value + (other_index == index) * step * step_scale for other_index, value in enumerate(point)]
            for step in (1e-5, -1e-5)
        )
        forward_value, backward_value = (
            evaluate_kernel(
                family.kernel, columns, perturbed[:predictor_count], perturbed[predictor_count:]
            ).log_density
            for perturbed in perturbed_points
        )
        central_difference = (forward_value - backward_value) / 2e-5
        assert np.isfinite(central_difference).all()
        assert_allclose(
            gradient * step_scale,
            central_difference if index < predictor_count else central_difference.sum(),
            rtol=1e-6,
            atol=1e-6,
        )


@pytest.mark.parametrize(("name", "is_bounded"), CASES)
def test_gradients_equal_finite_differences(name, is_bounded):
    assert_gradients_match_finite_differences(*simulate_observations(name, is_bounded))


@pytest.mark.parametrize(("name", "is_bounded"), CASES)
def test_extreme_predictors_give_finite_values_and_gradients(name, is_bounded):
    family, y, eta, parameters, data = simulate_observations(name, is_bounded)
    # At rates far above exp(30), the differences between log probabilities are lost to rounding error.
    for shift in (-60, 30):
        shifted_eta = [
            array + shift * (predictor_name != "dispersion")
            for array, predictor_name in zip(eta, family.predictor_names, strict=True)
        ]
        result = evaluate_kernel(family.kernel, family.build_kernel_data(y, data), shifted_eta, parameters)
        assert all(
            np.isfinite(array).all()
            for array in (result.log_density, *result.predictor_gradients, result.parameter_gradient)
        )


def test_parameters_broadcast_over_leading_axes():
    family, y, eta, _, data = simulate_observations("student_t", True)
    parameters = np.random.default_rng(2).uniform(1, 5, (2, 3, 4, 1))
    expected = compute_reference_log_likelihood("student_t", y, eta, list(parameters), data)
    assert_allclose(family.log_density(y, eta, list(parameters), data), expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("shape", [1e-3, 0.3, 11.9, 12.1, 1e4, 1e8])
def test_negative_binomial_matches_its_recurrence_relation(shape):
    y, mean = np.arange(200.0), 7.0
    ratios = np.log((shape + y[:-1]) / (shape + mean) * mean / y[1:])
    expected = np.append(0, np.cumsum(ratios)) - shape * np.log1p(mean / shape)
    family, arguments = FAMILIES["negative_binomial"], ([np.log(mean)], [np.array(shape)], {})
    assert_allclose(family.log_density(y, *arguments), expected, rtol=1e-12, atol=1e-12)
    log_cdf = family.compute_log_interval_probability((np.array(-INF), y), *arguments).log_density
    assert_allclose(log_cdf, np.logaddexp.accumulate(expected), rtol=1e-11, atol=1e-12)
    assert_gradients_match_finite_differences(
        BoundedFamily(family), y[1:40], [np.full(39, 2.0)], [np.array(shape)], {"right_censored": np.ones(39)}
    )


EXTREME_CASES = [
    ("gaussian", 0.0, [2.0]),
    ("log_normal", 3.0, [0.01]),
    *(("student_t", 0.0, [2.0, df]) for df in (0.5, 4.0, 1e8)),
    *(("gamma", 1.0, [shape]) for shape in (0.2, 1.0, 300.0, 1e5)),
    *(("negative_binomial", 14.0, [shape]) for shape in (1e-3, 2.0, 1e4)),
    *(("poisson", eta, []) for eta in (-9.0, 1.0, 11.0)),
    *(("binomial", eta, []) for eta in (-9.0, 0.3)),
]


@pytest.mark.parametrize(("name", "eta", "parameters"), EXTREME_CASES)
def test_extreme_tail_probabilities_equal_scipy(name, eta, parameters):
    family, data = FAMILIES[name], {"trials": np.array(3e6)}
    reference, probabilities = (
        make_reference_distribution(name, [eta], parameters, data),
        np.array([1e-14, 1e-6, 0.01, 0.3, 0.499]),
    )
    y = np.append(reference.ppf(probabilities), reference.isf(probabilities))
    arguments = [np.array(eta)], [*map(np.array, parameters)], data
    for interval, expected in ((np.array(-INF), y), reference.cdf(y)), ((y, np.array(INF)), reference.sf(y)):
        assert_allclose(
            family.compute_log_interval_probability(interval, *arguments).log_density,
            np.log(expected),
            rtol=1e-9,
            atol=1e-10,
        )
    # A count's density is a difference of terms as large as log(y!), here and in SciPy.
    rounding_error = 1e-14 * special.gammaln(y + 1) if family.support == "count" else 0
    error = family.log_density(y, *arguments) - compute_reference_log_likelihood(name, y, *arguments)
    assert (np.abs(error) < 1e-6 + rounding_error).all()


@pytest.mark.parametrize("shape", [1e-3, 1e8])
def test_gamma_tail_is_accurate_for_extreme_shapes(shape):
    y = np.array([1e-200, 1e-9, 1, 3e3] if shape < 1 else [0.9998, 0.99999, 1, 1.0002])
    result = FAMILIES["gamma"].compute_log_interval_probability(
        (y, np.array(INF)), [np.zeros(())], [np.array(shape)], {}
    )
    assert_allclose(result.log_density, np.log(special.gammaincc(shape, shape * y)), rtol=1e-9)


def test_normal_log_tail_is_accurate_where_the_probability_underflows():
    z = np.append(np.linspace(-40, 40, 801), [-1e3, -1e8])
    result = FAMILIES["gaussian"].compute_log_interval_probability(
        (np.array(-INF), z), [np.zeros(())], [np.ones(())], {}
    )
    assert_allclose(result.log_density, special.log_ndtr(z), rtol=1e-12, atol=1e-290)


@pytest.mark.parametrize(
    ("name", "lower", "upper"),
    [
        *((name, -INF, INF) for name in FAMILIES if name != "nominal" and not FAMILIES[name].point_masses),
        *((name, -INF, 2.0) for name in BOUNDABLE_FAMILIES),
        *(
            (name, 9.0, upper)
            for name in BOUNDABLE_FAMILIES
            if len(FAMILIES[name].predictor_names) == 1
            for upper in (11.0, INF)
        ),
    ],
)
def test_draws_and_means_follow_the_density(name, lower, upper):
    family, rng, sample_size = get_family(name), np.random.default_rng(3), 4000
    parameters = [np.array(value) for value in PARAMETERS.get(name, [])]
    eta = [np.array(0.6), np.array(-0.4)][: len(family.predictor_names)]
    data = {"trials": np.array(30.0)} if "trials" in family.data_keys else {}
    if np.isfinite([lower, upper]).any():
        family = BoundedFamily(family)
        data |= {"truncate_below": np.array(lower), "truncate_above": np.array(upper)}

    def compute_density(y):
        return np.exp(compute_family_log_likelihood(family, y, eta, parameters, data))

    eta_arrays = [np.full((2, sample_size // 2), array) for array in eta]
    y = family.draw_samples(rng, eta_arrays, [np.full((2, 1), array) for array in parameters], data).ravel()
    assert ((lower <= y) & (y <= upper)).all()
    if family.support == "continuous":
        reference = make_reference_distribution(name, eta, parameters, data, bounds=(-2, 8))
        uniform_ranks = (reference.sf(y) - reference.sf(upper)) / (reference.sf(lower) - reference.sf(upper))
        mean = integrate.quad(lambda y: y * compute_density(y), *np.clip(reference.support(), lower, upper))[
            0
        ]
    else:
        grid = np.arange(1.0, 5) if name == "ordinal" else np.arange(max(lower, 0), min(upper, 400) + 1)
        probabilities, index = compute_density(grid), np.searchsorted(grid, y)
        uniform_ranks, mean = (
            np.cumsum(probabilities)[index] - rng.random(sample_size) * probabilities[index],
            grid @ probabilities,
        )
    assert stats.kstest(uniform_ranks, "uniform").pvalue > 1e-4
    assert_allclose(family.mean(eta, parameters, data), mean, rtol=1e-7)


def test_ordinal_probabilities_match_cutpoints_and_mean():
    family = FAMILIES["ordinal"].apply_settings({"levels": [0, 5, 20]})
    eta, cutpoints = [np.array([[-1.0, 2.0]] * 3)], [np.zeros((3, 1)), np.array([[1.0], [2.0], [3.0]])]
    probabilities = np.exp(
        np.stack([family.log_density(y, eta, cutpoints, {}) for y in family.scores], axis=-1)
    )
    assert_allclose(probabilities.sum(axis=-1), 1)
    assert_allclose(probabilities[..., 2], special.expit(eta[0] - cutpoints[1]))
    assert_allclose(probabilities @ [0, 5, 20], family.mean(eta, cutpoints, {}))


@pytest.mark.parametrize(
    "variant", [variant for variant in VARIANTS if " " in variant or get_family(variant).point_masses]
)
def test_draws_match_the_mean_and_have_a_zero_expected_score(variant):
    family, y, eta, parameters, data = simulate_observations(variant, False, 20_000)
    scores = evaluate_kernel(
        family.kernel, family.build_kernel_data(y, data), eta, parameters
    ).predictor_gradients
    for deviations in (y - family.mean(eta, parameters, data), *scores):
        assert abs(deviations.mean()) < 4.5 * stats.sem(deviations)


def test_nominal_draws_match_the_probabilities():
    family, y, eta, _, _ = simulate_observations("nominal", False, 20_000)
    for score, probability in zip(family.scores, family.compute_probabilities(eta), strict=True):
        assert_allclose(np.log(probability), compute_family_log_likelihood(family, score, eta, [], {}))
        assert abs(np.mean((y == score) - probability)) < 4.5 * stats.sem((y == score) - probability)
