"""Draws the latent effects given observed outcomes, for each of many draws of the globals.

The whitened effects have nearly the same distribution at every draw of the globals. So one Markov chain for each
subject runs through all the draws, with one or more transitions at each. Unknown effects outside the tree are updated in
alternation with those chains. In a Gaussian model the tree's effects need no chain.
"""

from collections.abc import Iterator, Mapping
from itertools import batched

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design import Design
from longwise.inference.conditional.adaptation import SITE_WINDOWS, fit_sites, make_tree_hmc
from longwise.inference.conditional.crossed import CrossedCoordinates
from longwise.inference.conditional.density import ConditionalDensity
from longwise.inference.conditional.hmc import BlockHMC
from longwise.inference.density.subjects import cluster_subjects
from longwise.model.parameters import ParameterValues
from longwise.priors.structure import Priors
from longwise.simulation.effects import Effects

_PILOT_DRAW_COUNT, _BATCH_DRAW_COUNT = 24, 32


class EffectSampler:
    """Samples the effects of `design` given its observed outcomes, totals and enrolment rules.

    `priors` supplies the fit's standardisation, and `subject_index` the subject of each row of the main table.
    `is_fixed` has an entry for each group in which effects may be given, with True at the levels that are.
    """

    def __init__(
        self, design: Design, priors: Priors, subject_index: IntArray, is_fixed: Mapping[str, BoolArray]
    ) -> None:
        cluster_index = cluster_subjects(design, subject_index)
        self._density = density = ConditionalDensity(design, priors, cluster_index, is_fixed)
        self._crossed = crossed = CrossedCoordinates(density, design, cluster_index, is_fixed)
        self._samplers = list[BlockHMC]()
        self._z: FloatArray = np.zeros(len(density.z_subject))
        self._has_free_crossed, self._is_adapted = len(crossed.block_index) > 0, False

    def sample(
        self, values: ParameterValues, fixed_effects: Effects, rng: np.random.Generator
    ) -> Iterator[Effects]:
        """Yields every group's (levels, effects) for each draw along the leading axis of `values`.

        `fixed_effects` holds (draws, levels, effects) for the groups in `is_fixed`. Only its fixed levels are read.
        """
        draw_count, self._flat_globals = len(values.coefficients), self._density.flatten_globals(values)
        if not self._is_adapted:
            self._adapt(values, fixed_effects, rng)
        for batch in batched(range(draw_count), _BATCH_DRAW_COUNT, strict=False):
            while True:
                effects = []
                for index in batch:
                    with np.errstate(all="ignore"):
                        self._advance_chains(values, fixed_effects, index, rng)
                        effects.append(self._density.compute_effects(self._z, rng))
                if not self._update_tuning():
                    break
                self._run_pilot(values, fixed_effects, rng)
            yield from effects

    def _adapt(self, values: ParameterValues, fixed_effects: Effects, rng: np.random.Generator) -> None:
        index = find_central_draw(values)
        with np.errstate(all="ignore"):
            self._set_globals(values, fixed_effects, index)
            for window in SITE_WINDOWS:
                if self._has_free_crossed:
                    self._crossed.estimate_curvature(rng)
                    self._set_globals(values, fixed_effects, index)
                fit_sites(self._density, rng, [window])
        if self._has_free_crossed:
            self._crossed_hmc = self._crossed.make_hmc(rng)
            self._samplers.append(self._crossed_hmc)
        if len(self._z):
            self._tree_hmc = make_tree_hmc(
                self._density.latent_density, rng, allow_single_transition=not self._has_free_crossed
            )
            self._samplers.append(self._tree_hmc)
        self._run_pilot(values, fixed_effects, rng)
        self._is_adapted = True

    def _run_pilot(self, values: ParameterValues, fixed_effects: Effects, rng: np.random.Generator) -> None:
        """Run and discard evenly spaced draws until the tuning needs no update. This is also the burn-in."""
        indices = np.arange(_PILOT_DRAW_COUNT) * len(values.coefficients) // _PILOT_DRAW_COUNT
        while self._samplers:
            for index in indices.tolist():
                with np.errstate(all="ignore"):
                    self._advance_chains(values, fixed_effects, index, rng)
            if not self._update_tuning():
                return

    def _update_tuning(self) -> bool:
        return sum(hmc.update_tuning() for hmc in self._samplers) > 0

    def _set_globals(self, values: ParameterValues, fixed_effects: Effects, index: int) -> None:
        effects = {name: array[index] for name, array in fixed_effects.items()}
        self._density.set_flat_globals(self._flat_globals[index], effects)
        if self._has_free_crossed:
            self._crossed.set_globals(values.select_draws(index), effects)
            self._crossed.move_center_to_mode()

    def _advance_chains(
        self, values: ParameterValues, fixed_effects: Effects, index: int, rng: np.random.Generator
    ) -> None:
        """Run the transitions of draw `index`. A trajectory that overflows is rejected."""
        self._set_globals(values, fixed_effects, index)
        count = max((hmc.transition_count for hmc in self._samplers), default=0)
        sweep_count, count = (count, 1) if len(self._samplers) > 1 else (1, count)
        for _ in range(sweep_count):
            if self._has_free_crossed:
                self._crossed.z = self._z
                self._crossed_hmc.run_transitions(rng, count)
                self._crossed.set_position(self._crossed_hmc.position)
            if len(self._z):
                self._tree_hmc.run_transitions(rng, count)
                self._z = self._tree_hmc.position.take(self._density.latent_density.z_indices)


def find_central_draw(values: ParameterValues) -> int:
    """The index of the draw that is nearest to the mean of `values`, in units of each parameter's sd."""
    arrays: list[FloatArray] = [values.coefficients, *values.family, *values.sd.values()]
    draws = np.hstack([*arrays, *(matrix.reshape(len(matrix), -1) for matrix in values.transition.values())])
    with np.errstate(all="ignore"):
        return int(np.nansum(((draws - draws.mean(axis=0)) / draws.std(axis=0)) ** 2, axis=1).argmin())
