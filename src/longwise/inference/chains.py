"""The interface that a run requires of a Markov chain, and the construction of either sampler's chains."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol, Self

import numpy as np

from longwise.arrays import FloatArray
from longwise.design import Design
from longwise.errors import ModelError
from longwise.inference.density.model_density import ModelDensity
from longwise.inference.density.reporting import DrawReporter
from longwise.inference.density.target import DensityTarget
from longwise.inference.hmc.chain import HamiltonianChain
from longwise.inference.mixture_target import MixtureTarget
from longwise.inference.settings import Settings
from longwise.priors.structure import Priors

# From a generator for the effects that the draw does not determine, to (levels, effects) by group.
type EffectFunction = Callable[[np.random.Generator], dict[str, FloatArray]]
_MAX_DEFERRED_DIMENSION = 10_000


class MarkovChain(Protocol):
    """Between calls, `get_state` returns arrays that fully determine the chain's later draws."""

    @property
    def statistic_names(self) -> tuple[str, ...]:
        """The names of each draw's statistics. The first is `diverging`."""

    @property
    def warm_up_progress(self) -> tuple[float, float]:
        """The completed and the total cost of the warm-up, in units of one draw's cost."""

    def run_warm_up_step(self) -> None:
        """Run the next short task of the warm-up."""

    def draw_samples(self, max_count: int) -> tuple[FloatArray, FloatArray]:
        """Return the values and statistics of the next 1 to `max_count` draws, with a row for each.

        Imputed values follow those of `list_parameters(design)`.
        """

    def capture_effects(self, index: int) -> EffectFunction:
        """Return a function that computes the latent effects of row `index` of the last `draw_samples`."""

    @property
    def can_defer_effects(self) -> bool:
        """Whether the result of `capture_effects` stays valid after later draws, and is small enough to keep."""

    @property
    def can_share_adaptation(self) -> bool:
        """Whether to wait for the first chain's warm-up, and start this one's by `follow_leader`."""

    def follow_leader(self, leader: Self) -> None: ...

    def reduce_step_size(self) -> None: ...

    def make_worker(self) -> Callable[[], object] | None:
        """Return a function for an idle thread to call repeatedly while the chain runs, or None if none is useful."""

    def get_state(self) -> dict[str, np.ndarray]: ...
    def restore_state(self, state: Mapping[str, np.ndarray]) -> None: ...


class ModelChain(HamiltonianChain):
    target: DensityTarget

    def __init__(self, target: DensityTarget, rng: np.random.Generator) -> None:
        super().__init__(target, rng)
        self._reporter = DrawReporter(target.density.transform, target.context.tape)
        self._positions: FloatArray = np.empty((0, 0))
        # An involution changes the meaning of the coordinates, so an earlier position would be misread.
        self._has_involutions = isinstance(target, MixtureTarget) or any(
            plan.is_sign_ambiguous.any() for plan in target.density.reflection_plans
        )
        self.can_defer_effects = (
            len(self.kernel.position) <= _MAX_DEFERRED_DIMENSION and not self._has_involutions
        )

    def draw_samples(self, max_count: int) -> tuple[FloatArray, FloatArray]:
        count = 1 if self._has_involutions else min(max_count, self.kernel.max_batch_size)
        self._positions, statistics = self.run_transitions(count)
        return self._reporter.compute_values(self._positions), statistics.copy()

    def capture_effects(self, index: int) -> EffectFunction:
        return partial(self.target.compute_effects, self._positions[index].copy())

    def make_worker(self) -> Callable[[], object] | None:
        return self.target.make_worker()


class MixtureChain(ModelChain):
    target: MixtureTarget

    def _search_modes(self) -> None:
        self.target.fit_components(self.kernel)
        super()._search_modes()


def make_chains(
    design: Design, priors: Priors, settings: Settings, rngs: list[np.random.Generator]
) -> list[MarkovChain]:
    if settings.method == "gibbs":
        if design.imputed_value_count:
            raise ModelError("The method gibbs does not support mi(). Use the default method, hmc.")
        # These are imported late, so that an HMC fit does not load them.
        from longwise.inference.gibbs.chain import GibbsChain
        from longwise.inference.gibbs.selection import build_gibbs_model

        model = build_gibbs_model(design, priors)
        return [GibbsChain(model, rng, settings.extra_steps) for rng in rngs]
    density = ModelDensity(design, priors, allow_compression=True)
    if trace := density.transform.mixture_trace:
        return [MixtureChain(MixtureTarget(density, trace), rng) for rng in rngs]
    return [ModelChain(DensityTarget(density), rng) for rng in rngs]
