"""Simulation-based calibration of the samplers. Investigate a failure here; never change the seed to pass."""

import math
from collections import Counter

import pytest
from study_models import (
    COWLES,
    COWLES_PLAN,
    FAMILIES,
    STRUCTURES,
    TRIAL,
    TRIAL_PLAN,
    make_case,
    make_outcome,
    make_sd_keys,
)

from longwise.api.studies import calibrate
from longwise.inference.hmc import chain

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::longwise.ConvergenceWarning")]


def run_calibration(model, plan, replicates, **keys):
    result = calibrate(model, **plan, **keys, replicates=replicates, chains=2, seed=1, progress=False)
    print(result)
    assert not result.failed, result.verdict
    return result


def test_cowles_model_is_calibrated():
    assert run_calibration(COWLES, COWLES_PLAN, 500).passed


def test_trial_with_totals_and_enrolment_is_calibrated():
    assert run_calibration(TRIAL, TRIAL_PLAN, 500).passed


def test_analysis_without_enrolment_rules_is_not_calibrated():
    result = run_calibration(TRIAL, TRIAL_PLAN, 200, analysis={"enrolled": []})
    nonuniform = result.summary[~result.summary["uniform"]]
    assert not result.passed
    assert nonuniform["outcome"].str.startswith("unprotected").any()
    # Ignoring zero-truncation biases the intercepts upwards, so the ranks of the true values are too low.
    assert (nonuniform.loc[nonuniform["kind"] == "coefficient", "mean_rank"] < 0.5).all()


@pytest.mark.parametrize("name", STRUCTURES)
def test_structure_is_calibrated(name):
    assert run_calibration(*STRUCTURES[name], 200).passed


@pytest.mark.parametrize("name", FAMILIES)
def test_family_is_calibrated(name):
    assert run_calibration(*FAMILIES[name], 200).passed


@pytest.fixture
def sampling_modes(monkeypatch):
    """Count the sampling transitions in this process by (is_alternating, use_surrogate)."""
    counts, run_transitions = Counter(), chain.HamiltonianChain.run_transitions

    def count_transitions(self, count):
        counts[self._tuning.is_alternating, self._tuning.use_surrogate] += count
        return run_transitions(self, count)

    monkeypatch.setattr(chain.HamiltonianChain, "run_transitions", count_transitions)
    return counts


@pytest.mark.parametrize(("subject_count", "is_alternating"), [(2600, False), (8000, True)])
def test_single_precision_gradients_are_calibrated(subject_count, is_alternating, sampling_modes):
    """These posteriors are large enough for the default settings to select single precision."""
    model, plan = make_case(
        [make_outcome("count ~ time * arm + (1 + time | subject)", "poisson")],
        make_sd_keys("subject"),
        {
            "subjects": subject_count,
            "rows": COWLES_PLAN["rows"] | {"times": [-1, -0.6, -0.2, 0.2, 0.6, 1], "dropout": 0},
        },
    )
    assert run_calibration(model, plan, 100, workers=1).passed
    assert sampling_modes[is_alternating, True] > sampling_modes.total() / 2


@pytest.mark.parametrize("is_alternating", [False, True])
def test_large_posterior_samplers_are_calibrated_on_small_data(is_alternating, sampling_modes, monkeypatch):
    """Far from a Gaussian, an error in these samplers would have a larger effect than in a large posterior."""
    monkeypatch.setattr(chain, "_MIN_LARGE_DIMENSION", 0)
    monkeypatch.setattr(chain, "_GRADIENT_COST_THRESHOLD", 0)
    monkeypatch.setattr(chain, "_MIN_BLOCK_COUNT", 0 if is_alternating else math.inf)
    assert run_calibration(*FAMILIES["negative binomial, bernoulli, binomial"], 200, workers=1).passed
    assert sampling_modes[is_alternating, True] > sampling_modes.total() / 4
