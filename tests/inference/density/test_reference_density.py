"""The compiled log density equals the reference density, and its gradient equals finite differences."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from density_checks import (
    assert_equals_reference,
    build_target,
    compute_joint_difference,
    draw_position,
    evaluate_log_density,
)
from design_helpers import make_design
from hypothesis import HealthCheck, Phase, given, reject, settings
from hypothesis import strategies as st
from random_models import (
    STRUCTURES,
    build_random_design,
    iterate_prior_choices,
    make_model_spec,
    simulate_ragged_survey,
)

from longwise.design.priors.resolution import resolve_priors
from longwise.errors import DataError

DETERMINISTIC_SETTINGS = {
    "derandomize": True,
    "database": None,
    "deadline": None,
    "phases": [Phase.generate],
    "suppress_health_check": [HealthCheck.too_slow],
}


def check_with_random_priors(model_spec, seed):
    rng = np.random.default_rng(seed)
    try:
        design = build_random_design(model_spec, rng)
    except DataError:  # in a small data set, a term can be constant
        reject()
    prior_texts = {}
    for choices in iterate_prior_choices(design, rng):
        prior_texts |= choices[rng.integers(len(choices))]
    assert_equals_reference(design, resolve_priors(design, prior_texts), rng)


@pytest.mark.parametrize("name", STRUCTURES)
@settings(max_examples=2, **DETERMINISTIC_SETTINGS)
@given(seed=st.integers(0, 2**32))
def test_each_structure_matches_reference(name, seed):
    check_with_random_priors(STRUCTURES[name], [seed, *name.encode()])


GROUP_TERMS = [
    ["(1 | site)", "(1 + x | site)"],
    ["(1 | id)", "(1 + t | id)", "(0 + x | id)"],
    ["(1 | id:t)"],
    ["(1 | rater)", "(1 + w | rater)"],
]


@st.composite
def draw_panel_model(draw):
    choices = [*GROUP_TERMS, [draw(st.sampled_from(["ar1(t | id)", "car1(time | id)"]))]]
    outcomes = []
    for name in draw(st.lists(st.sampled_from(["c", "y", "c2", "y2"]), min_size=1, max_size=3, unique=True)):
        terms = [draw(st.sampled_from([None, *alternatives])) for alternatives in choices]
        right_side = " + ".join([draw(st.sampled_from(["1", "x", "shared(w)"])), *filter(None, terms)])
        outcomes.append(
            {"formula": f"{name} ~ {right_side}", "family": "poisson" if "c" in name else "gaussian"}
        )
    return make_model_spec(*outcomes)


@settings(max_examples=25, **DETERMINISTIC_SETTINGS)
@given(model_spec=draw_panel_model(), seed=st.integers(0, 2**32))
def test_random_term_combinations_match_reference(model_spec, seed):
    check_with_random_priors(model_spec, seed)


@pytest.mark.parametrize(
    "name", ["independent slopes", "subjects and a process", "car1", "correlated residuals"]
)
def test_each_prior_matches_reference(name):
    rng = np.random.default_rng(1)
    design = build_random_design(STRUCTURES[name], rng, subjects=4)
    choice_lists = list(iterate_prior_choices(design, rng))
    for i in range(max(map(len, choice_lists))):
        prior_texts = {
            key: text for choices in choice_lists for key, text in choices[i % len(choices)].items()
        }
        assert_equals_reference(design, resolve_priors(design, prior_texts), rng)


@pytest.mark.parametrize(
    "name", ["the trial's shape", "groups above and below a process", "crossed slopes", "ar1, gaussian"]
)
def test_multiple_tiles_and_chunks_match_reference(name, monkeypatch):
    monkeypatch.setattr("longwise.inference.density.layout.tiling._TILE_FLOATS", 1)
    monkeypatch.setattr("longwise.inference.density.layout.tiling._MAX_CHUNK_COUNT", 2)
    rng = np.random.default_rng(2)
    outcomes = [
        outcome | {"formula": outcome["formula"].replace("site", "clinic:id")}
        for outcome in STRUCTURES[name]["outcome"]
    ]
    design = build_random_design(STRUCTURES[name] | {"outcome": outcomes}, rng, subjects=50)
    layout = assert_equals_reference(design, resolve_priors(design, {}), rng).density.layout
    assert len(layout.allocator.tile_sizes) > layout.program.chunk_count > 1


def test_large_pool_matches_reference():
    rng = np.random.default_rng(3)
    visits, tables = simulate_ragged_survey(rng)
    visits.loc[0, ["n_pos", "n_neg", "total"]] = 450, 150, 2000
    model_spec = STRUCTURES["total over types, without by"]
    design = make_design(model_spec, visits, {"partner": tables["partner"]})
    assert design.records["partner"].size.max() > 400
    assert_equals_reference(design, resolve_priors(design, {}), rng)


@pytest.mark.parametrize(("effect_count", "rate"), [(24, 5e3), (80, 1e9)])
def test_determinant_of_many_precise_effects_does_not_underflow(effect_count, rate):
    """Each effect scales the node's determinant by about 1 / sqrt(rate). The effects' log densities are additive."""
    rng, names = np.random.default_rng(5), [f"y{k}" for k in range(effect_count)]
    counts = rng.poisson(rate * rng.lognormal(0, 0.3, 6))
    data = pd.DataFrame({"id": np.arange(6)} | dict.fromkeys(names, counts))

    def compute_log_density_change(outcome_names):
        outcomes = [{"formula": f"{name} ~ 1 + (1 | id)", "family": "poisson"} for name in outcome_names]
        design = make_design({"outcome": outcomes, "independent": ["id"]}, data)
        target = build_target(design, resolve_priors(design, {}))
        zero_position, shifted_position = np.zeros((2, len(target.active_mask)))
        shifted_position[: len(target.coordinate_kinds)] = 0.5
        assert np.isfinite(
            target.float32_function(target.context, shifted_position, np.zeros_like(shifted_position))
        )
        return evaluate_log_density(target, shifted_position) - evaluate_log_density(target, zero_position)

    # The terms are as large as 1e11, and each is accurate to sixteen significant digits.
    assert compute_log_density_change(names) / effect_count == pytest.approx(
        compute_log_density_change(names[:1]), abs=1e-2
    )


def test_reference_density_detects_perturbed_remainder():
    rng = np.random.default_rng(4)
    design = build_random_design(STRUCTURES["the trial's shape"], rng)
    priors = resolve_priors(design, {})
    target = build_target(design, priors)
    target.density.design = replace(design, remainders=design.remainders + np.eye(len(design.remainders))[0])
    differences = [
        compute_joint_difference(target, priors, draw_position(target, rng), rng) for _ in range(2)
    ]
    assert np.ptp(differences) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", STRUCTURES)
@settings(max_examples=25, **DETERMINISTIC_SETTINGS)
@given(seed=st.integers(0, 2**32))
def test_each_structure_matches_reference_for_many_seeds(name, seed):
    check_with_random_priors(STRUCTURES[name], [seed, *name.encode()])
