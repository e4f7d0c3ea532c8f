"""Each residual structure agrees with mmrm 0.3.18 on HSAUR's BtheB, for bdi ~ baseline + visit + treatment."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from design_helpers import make_design
from trial_data import load_beat_the_blues

import longwise
from longwise.design.priors.draws import draw_values
from longwise.design.priors.resolution import resolve_priors
from longwise.inference.conditional.likelihood import SubjectLikelihood


class MmrmFit(NamedTuple):
    log_likelihood: float  # with the next two fields, from reml = FALSE
    coefficients: list[float]
    residual_parameters: list[float]  # from VarCorr, in the order of the summary
    effect: float  # of the treatment, by REML
    effect_se: float


MMRM_FITS = {
    "us(factor(month) | id)": MmrmFit(
        -933.94503,
        [4.9071, 0.59406, -1.3566, -2.5374, -4.4176, -3.2547],
        [8.2441, 9.2469, 9.107, 8.4559, 0.65703, 0.67885, 0.61521, 0.72863, 0.63917, 0.73254],
        -3.253,
        1.596,
    ),
    "us(factor(month) | id, by=treatment)": MmrmFit(
        -927.23111,
        [5.0737, 0.58895, -1.2205, -2.3281, -4.1041, -3.344],
        [
            7.8018,
            8.9409,
            7.2316,
            6.7515,
            0.61984,
            0.76641,
            0.67694,
            0.61521,
            0.55723,
            0.62135,
            8.7261,
            9.584,
            10.494,
            9.9,
            0.6915,
            0.64592,
            0.58818,
            0.78335,
            0.67233,
            0.787,
        ],
        -3.337,
        1.606,
    ),
    "cs(factor(month) | id)": MmrmFit(
        -936.64275, [4.4103, 0.61578, -1.4357, -2.6674, -4.3943, -3.2662], [8.6855, 0.66807], -3.260, 1.625
    ),
    "csh(factor(month) | id)": MmrmFit(
        -935.68376,
        [4.6052, 0.60555, -1.3466, -2.601, -4.4031, -3.1877],
        [8.3091, 9.2203, 8.886, 8.439, 0.67155],
        -3.186,
        1.607,
    ),
    "ar1(factor(month) | id)": MmrmFit(
        -943.02781, [5.4622, 0.57631, -1.4122, -2.9763, -4.8349, -3.5239], [8.678, 0.6906], -3.517, 1.550
    ),
    "ar1h(factor(month) | id)": MmrmFit(
        -941.91708,
        [5.8466, 0.55923, -1.3073, -2.9221, -4.8521, -3.5031],
        [8.4216, 9.3341, 9.0076, 8.3318, 0.70494],
        -3.497,
        1.533,
    ),
    "ar1h(factor(month) | id, by=treatment)": MmrmFit(
        -938.50272,
        [6.7937, 0.52402, -1.4334, -3.3027, -5.0923, -3.7848],
        [7.7676, 8.8285, 7.2131, 6.4214, 0.60622, 9.078, 9.7928, 10.245, 9.6785, 0.75399],
        -3.771,
        1.536,
    ),
    "toep(factor(month) | id)": MmrmFit(
        -936.03755,
        [4.5412, 0.61046, -1.4141, -2.697, -4.4297, -3.2806],
        [8.6739, 0.68702, 0.64983, 0.62263],
        -3.274,
        1.622,
    ),
    "toeph(factor(month) | id)": MmrmFit(
        -934.83847,
        [4.848, 0.59552, -1.3083, -2.6263, -4.4548, -3.2074],
        [8.2995, 9.286, 8.9367, 8.376, 0.69606, 0.65573, 0.62085],
        -3.205,
        1.601,
    ),
    "ad(factor(month) | id)": MmrmFit(
        -942.40722,
        [5.4326, 0.57778, -1.46, -2.9889, -4.7892, -3.5317],
        [8.6787, 0.64935, 0.70642, 0.73139],
        -3.524,
        1.550,
    ),
    "adh(factor(month) | id)": MmrmFit(
        -941.20532,
        [5.6936, 0.56531, -1.3554, -2.8719, -4.762, -3.4802],
        [8.2501, 9.2702, 9.2976, 8.6089, 0.65814, 0.73683, 0.74664],
        -3.476,
        1.530,
    ),
    "car1(month | id)": MmrmFit(
        -943.02781, [5.4622, 0.57631, -1.4122, -2.9763, -4.8349, -3.5239], [8.6779, 0.83102], -3.517, 1.550
    ),
}
COEFFICIENT_TERMS = ["Intercept", "baseline", "month[4]", "month[6]", "month[8]", "treatment[BtheB]"]


def make_model(residual):
    outcome = {"formula": "bdi ~ baseline + factor(month) + treatment", "residual": residual}
    return {"outcome": [outcome], "reference": {"treatment": "TAU"}}


@pytest.mark.parametrize("residual", MMRM_FITS)
def test_log_likelihood_at_mmrm_estimates_equals_its_maximum(residual):
    data, expected, rng = load_beat_the_blues(), MMRM_FITS[residual], np.random.default_rng(0)
    design = make_design(make_model(residual), data)
    assert [coefficient.term for coefficient in design.coefficients] == COEFFICIENT_TERMS
    priors = resolve_priors(design, {})
    values = replace(
        draw_values(design, priors, rng),
        coefficients=np.array(expected.coefficients),
        family=(np.array(expected.residual_parameters),),
    )
    likelihood = SubjectLikelihood(design, priors, data["id"].to_numpy() - 1)
    likelihood.set_globals(values, {})
    # At a maximum, rounding the estimates to five digits has a second-order effect.
    assert likelihood.draw_log_weights(rng, 1).sum() == pytest.approx(expected.log_likelihood, abs=1e-4)


@pytest.mark.parametrize("residual", MMRM_FITS)
def test_posterior_of_treatment_effect_is_close_to_reml(residual):
    fit = longwise.fit(make_model(residual), load_beat_the_blues(), seed=1, threads=1, progress=False)
    expected, row = (
        MMRM_FITS[residual],
        fit.summary.query("kind == 'coefficient'").set_index("term").loc[COEFFICIENT_TERMS[-1]],
    )
    assert fit.converged
    # Four Monte Carlo errors at the smallest permitted ESS of 400.
    assert row["mean"] == pytest.approx(expected.effect, abs=4 * expected.effect_se / np.sqrt(400))
    assert row["sd"] == pytest.approx(expected.effect_se, rel=4 / np.sqrt(2 * 400))
