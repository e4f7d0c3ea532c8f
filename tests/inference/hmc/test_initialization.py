import numpy as np
import pandas as pd
import pytest
from density_checks import build_target
from design_helpers import make_design

from longwise.design.priors.resolution import resolve_priors
from longwise.inference.hmc import initialization
from longwise.inference.hmc.chain import HamiltonianChain
from longwise.inference.hmc.kernel import HMCKernel


@pytest.mark.parametrize("seed", range(4))
def test_step_size_does_not_collapse_with_overdispersed_counts(seed):
    """A chain left at extreme gradients by a site update shrinks its step size by many orders of magnitude."""
    rows = pd.DataFrame({"row": np.arange(400), "y": 5000 * np.random.default_rng(0).poisson(1.3, 400)})
    design = make_design("y ~ (1 | row)", rows, family="poisson")
    chain = HamiltonianChain(build_target(design, resolve_priors(design, {})), np.random.default_rng(seed))
    with np.errstate(all="ignore"):
        while np.less(*chain.warm_up_progress):
            chain.run_warm_up_step()
        assert chain._tuning.step_size > 0.01


def test_shrink_latents_changes_only_the_outlying_coordinate():
    rows = pd.DataFrame({"row": np.arange(400), "y": np.random.default_rng(0).poisson(0.3, 400)})
    design = make_design("y ~ (1 | row)", rows, family="poisson")
    kernel = HMCKernel(build_target(design, resolve_priors(design, {})), np.random.default_rng(1))
    latent_indices = kernel.dense_size + np.flatnonzero(kernel.target.active_mask[kernel.dense_size :])
    kernel.position[latent_indices] = 0.5
    initial_log_density = kernel.evaluate_density()
    while kernel.evaluate_density() > initial_log_density - 200:
        kernel.position[latent_indices[0]] += 0.25
    initialization.shrink_latents(kernel, initial_log_density)
    assert np.abs(kernel.gradient[latent_indices]).max() <= 10
    assert (kernel.position[latent_indices[1:]] == 0.5).all()
