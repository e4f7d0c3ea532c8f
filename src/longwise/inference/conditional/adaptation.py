"""Fits the Gaussian sites at fixed globals, so that the whitened effects are close to standard normal."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from longwise.arrays import FloatArray
from longwise.inference.conditional.density import ConditionalDensity
from longwise.inference.conditional.hmc import BlockHMC
from longwise.inference.conditional.latents import LatentDensity, evaluate_latent_gradient
from longwise.inference.hmc.blocks import BlockKernel, LatentBlocks

SITE_WINDOWS = (6, 12, 24, 120)  # transitions between updates of the sites
_STEP_COUNTS = (24, 8, 4)  # used in rotation, so that a chain moves even under poor sites
_BURN_IN_COUNT = 3


def make_tree_hmc(
    density: LatentDensity, rng: np.random.Generator, *, allow_single_transition: bool = False
) -> BlockHMC:
    """Return a sampler with one chain for each subject of `density`."""
    blocks = LatentBlocks(density.latent_subject, density.subject_count, density.compute_log_densities)
    kernel = BlockKernel(blocks, density.program, rng)
    kernel.set_gradient_function(evaluate_latent_gradient)
    return BlockHMC(
        kernel,
        partial(density.compute_log_densities, needs_setup=True),
        density.compute_gradient,
        allow_single_transition=allow_single_transition,
    )


def fit_sites(
    density: ConditionalDensity, rng: np.random.Generator, windows: Iterable[int] = SITE_WINDOWS
) -> None:
    """Update the sites after each window of HMC draws.

    Draws from the sites' Gaussian approximation would be cheaper, but that iteration diverges where the likelihood
    is not log-concave, as for a total over several listed units.
    """
    for window in windows if len(density.z_subject) else ():
        density.update_sites(_sample_positions(density.latent_density, window, rng))


def _sample_positions(
    density: LatentDensity, draw_count: int, rng: np.random.Generator
) -> Iterator[FloatArray]:
    hmc = make_tree_hmc(density, rng)
    for transition in range(_BURN_IN_COUNT + draw_count):
        with np.errstate(all="ignore"):  # a trajectory that overflows is rejected
            hmc.run_transitions(rng, 1, _STEP_COUNTS[transition % len(_STEP_COUNTS)])
        if transition >= _BURN_IN_COUNT:
            yield hmc.position.take(density.z_indices)
