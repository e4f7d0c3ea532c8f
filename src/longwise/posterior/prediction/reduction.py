"""Excludes from sampling the effects that no observed value loads on, and draws them by regression afterwards."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from longwise.arrays import IntArray
from longwise.design import Design
from longwise.model.constraints import compute_informative_mask
from longwise.model.parameters import ParameterValues
from longwise.model.structure import Predictor
from longwise.posterior.prediction.conditioning import draw_conditional_effects, find_loaded_effects
from longwise.priors.distributions import Fixed
from longwise.priors.structure import BlockPrior, CovariancePrior, Priors
from longwise.simulation.effects import Effects


class EffectReduction:
    """`design` and `priors` with only the loaded effects of each group that is not in `excluded_groups`.

    A subvector of a group's effects has the same kind of prior, unless the group has cross-lags.
    """

    def __init__(self, design: Design, priors: Priors, excluded_groups: Collection[str]) -> None:
        self._groups, self._loaded = design.groups, dict[str, IntArray]()
        observed = [response for response in design.responses if compute_informative_mask(response).any()]
        groups, group_priors = dict(design.groups), dict(priors.groups)
        for name, group in design.groups.items():
            if name in excluded_groups:
                continue
            loaded = find_loaded_effects(name, observed)
            if group.kind == "units" and not len(loaded):  # No value depends on them, so no update is needed.
                del groups[name], group_priors[name]
            elif 0 < len(loaded) < len(group.effects) and not group.has_cross_lags:
                self._loaded[name], block, identity = loaded, tuple(range(len(loaded))), np.eye(len(loaded))
                groups[name] = replace(
                    group, effects=tuple(group.effects[index] for index in loaded), blocks=(block,)
                )
                # The global parameters are fixed, so the sampler reads only this prior's shape and basis.
                autocorrelations = (Fixed(0.5),) * len(loaded) * group.is_process
                group_priors[name] = CovariancePrior(
                    (BlockPrior(block, identity, Fixed(identity)),), autocorrelations
                )
        responses = tuple(
            replace(
                response,
                predictors=tuple(
                    self._reduce_predictor(predictor, groups) for predictor in response.predictors
                ),
            )
            for response in design.responses
        )
        self.design = replace(design, groups=groups, responses=responses)
        self.priors = replace(priors, groups=group_priors)

    def _reduce_predictor(self, predictor: Predictor, groups: Collection[str]) -> Predictor:
        loadings = {}
        for name, loading in predictor.loadings.items():
            if name not in groups:
                continue
            if name not in self._loaded:
                loadings[name] = loading
            elif np.isin(loading.effects, self._loaded[name]).all():
                loadings[name] = replace(
                    loading, effects=np.searchsorted(self._loaded[name], loading.effects)
                )
        return replace(predictor, loadings=loadings)

    def reduce_values(self, values: ParameterValues) -> ParameterValues:
        sd, correlation, transition = map(dict, (values.sd, values.correlation, values.transition))
        for name, loaded in self._loaded.items():
            sd[name], correlation[name] = sd[name][:, loaded], correlation[name][:, loaded[:, None], loaded]
            if name in transition:
                transition[name] = transition[name][:, loaded[:, None], loaded]
        return replace(values, sd=sd, correlation=correlation, transition=transition)

    def complete_effects(
        self, values: ParameterValues, effects: Effects, rng: np.random.Generator
    ) -> Effects:
        """Expand each group of `effects` from (draws, levels, loaded effects) to (draws, levels, effects)."""
        completed = dict(effects)
        for name in (name for name in self._loaded if name in effects):
            completed[name] = draw_conditional_effects(
                self._groups[name], values, self._loaded[name], effects[name], rng
            )
        return completed
