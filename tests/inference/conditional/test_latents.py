"""Evaluations that reuse the upward passes equal the full density."""

import numpy as np
import pytest
from density_checks import adapt_sites, build_target, draw_position
from event_data import make_event_data, make_joint_model
from random_models import STRUCTURES, build_random_design

from longwise.api.fitting import load_and_prepare_model
from longwise.design.priors.resolution import resolve_priors
from longwise.inference.conditional import latents
from longwise.inference.density.terms import locate_subject_terms
from longwise.model.structure import MAIN


def assert_equals_full_density(design, rng):
    target = build_target(design, resolve_priors(design, {}))
    if target.density.is_collapsed or not target.density.active_latent_mask.any():
        return
    adapt_sites(target, rng)
    layout, single_subject = target.density.layout, np.zeros(len(design.records[MAIN]), np.int64)
    terms = locate_subject_terms(target.density.design, layout, single_subject, is_collapsed=False)
    density, start = latents.LatentDensity(target, terms), layout.program.latent_start
    for _ in range(2):
        position, differences = draw_position(target, rng), []
        for index in range(3):
            position[start:], gradient = draw_position(target, rng)[start:], np.zeros(len(position))
            expected = target.evaluate_log_density(position, gradient)
            (log_density,) = density.compute_log_densities(position[start:], needs_setup=not index)
            differences.append(log_density - expected)
            np.testing.assert_allclose(
                density.compute_gradient(position[start:])[density.z_indices], gradient[terms.z_indices]
            )
        np.testing.assert_allclose(differences, differences[0], rtol=0, atol=1e-9 * abs(expected))


@pytest.mark.parametrize("name", STRUCTURES)
def test_each_structure_equals_full_density(name):
    rng = np.random.default_rng(1)
    assert_equals_full_density(build_random_design(STRUCTURES[name], rng), rng)


def test_hazards_equal_full_density():
    design = load_and_prepare_model(make_joint_model("arm + value(y)"), make_event_data()).design
    assert_equals_full_density(design, np.random.default_rng(1))


@pytest.mark.parametrize("max_workspace_floats", [0, 10**7])
def test_several_tiles_equal_full_density(max_workspace_floats, monkeypatch):
    monkeypatch.setattr(latents, "_MAX_WORKSPACE_FLOATS", max_workspace_floats)
    rng = np.random.default_rng(1)
    assert_equals_full_density(build_random_design(STRUCTURES["var1"], rng, subjects=200), rng)
