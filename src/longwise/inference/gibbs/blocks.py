"""Blocks of correlated effects: the constant arrays that all chains share, and each chain's initial state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from longwise.arrays import FloatArray
from longwise.design import Design
from longwise.design.time_parity import TimeParity, compute_time_parity
from longwise.inference.gibbs.observations import ObservationMatrices
from longwise.inference.gibbs.priors import CoefficientSpace, build_covariance_fields, build_scalar_prior
from longwise.inference.gibbs.structs import GibbsBlock, GibbsCoefficients, GibbsScalarPrior
from longwise.model.processes import PROCESSES
from longwise.model.structure import Group
from longwise.priors.distributions import Distribution, Fixed
from longwise.priors.structure import BlockPrior, Priors, ScalarPrior

STATE_FIELDS = (
    "values",
    "covariance",
    "autocorrelation",
    "effect_step_sizes",
    "autocorrelation_step_sizes",
    "scale_step_sizes",
)


class EffectBlock:
    """`gap` has one element for each level, and is infinite where a level has no predecessor."""

    def __init__(
        self,
        name: str,
        prior: BlockPrior,
        gap: FloatArray,
        autocorrelation: Sequence[Distribution | Fixed] = (),
    ) -> None:
        self.name, self.effects, self.basis = name, list(prior.effects), prior.basis
        self.size, self.level_count, self.is_process = len(prior.effects), len(gap), bool(autocorrelation)
        gaps, gap_class = np.unique(-np.append(gap, np.inf), return_inverse=True)
        self.class_count, self.gap_class = len(gaps), gap_class[:-1]
        self._autocorrelation_priors = [
            build_scalar_prior(name, ScalarPrior(distribution)) for distribution in autocorrelation
        ]
        self._fields: dict[str, Any] = build_covariance_fields(name, prior, self.is_process) | {
            "size": self.size,
            "level_count": self.level_count,
            "is_process": self.is_process,
            "class_count": self.class_count,
            "gaps": -gaps,
            "class_sizes": np.bincount(self.gap_class, minlength=self.class_count),
            "gap_class": gap_class,
            "autocorrelation_priors": self._autocorrelation_priors,
        }

    def initialize_state(self, rng: np.random.Generator) -> GibbsBlock:
        size, fields = self.size, dict(self._fields)
        autocorrelation, widths = np.zeros(size), np.zeros(size)
        for a, prior in enumerate(self._autocorrelation_priors):
            widths[a] = prior.upper - prior.lower
            autocorrelation[a] = prior.lower + widths[a] * rng.uniform(0.5, 0.85)
        sd = rng.uniform(0.3, 1.5, size)
        for a, prior in enumerate(fields.get("sd_priors", ())):
            sd[a] = _move_into_support(prior, sd[a])
        fields["covariance"] = np.array(fields.get("covariance", np.diag(sd**2 * (1 - autocorrelation**2))))
        return GibbsBlock(
            **fields,
            values=rng.standard_normal((self.level_count, size)) * sd,
            autocorrelation=autocorrelation,
            effect_step_sizes=np.full(size, 2.4),
            autocorrelation_step_sizes=widths / 20,
            scale_step_sizes=np.full(size, 0.1),
            is_reflected=np.zeros(size, np.int64),
            precision=np.zeros((self.class_count, size, size)),
            transition=np.zeros((self.class_count, size)),
            moments=np.zeros((self.class_count, 3, size, size)),
            **{
                name: np.zeros((size, size))
                for name in ("proposal", "proposal_scale", "scratch", "second_scratch")
            },
        )

    def compute_covariance(self, struct: GibbsBlock) -> FloatArray:
        """Return the covariance in the data's units; for a latent process, the stationary covariance."""
        stationary = PROCESSES["ar1"].compute_stationary_covariance(
            struct.get_array("covariance"), np.diag(struct.get_array("autocorrelation"))
        )
        return self.basis @ stationary @ self.basis.T


class GroupBlock(EffectBlock):
    def __init__(
        self, group: Group, prior: BlockPrior, priors: Priors, observations: ObservationMatrices
    ) -> None:
        gap = group.gap if group.is_process else np.full(len(group.labels), np.inf)
        autocorrelation = priors.groups[group.name].transition
        super().__init__(
            group.name, prior, gap, [autocorrelation[a] for a in prior.effects if autocorrelation]
        )
        self.kind = group.kind
        self.loadings: sparse.csc_array = observations.build_loadings(group, prior.effects, prior.basis)
        self._fields |= {
            "starts": self.loadings.indptr.astype(np.int64),
            "observations": self.loadings.indices.astype(np.int64),
            "loadings": self.loadings.data,
        }

    def set_time_parity(self, parity: TimeParity) -> None:
        self._fields |= {name: array[self.effects] for name, array in parity._asdict().items()}


def build_group_blocks(design: Design, priors: Priors, observations: ObservationMatrices) -> list[GroupBlock]:
    blocks = [
        GroupBlock(group, prior, priors, observations)
        for name, group in design.groups.items()
        for prior in priors.groups[name].blocks
    ]
    for block in blocks:
        if block.is_process:
            block.set_time_parity(compute_time_parity(design, design.groups[block.name]))
    return blocks


def _move_into_support(prior: GibbsScalarPrior, sd: float) -> float:
    """Return `sd` if it is within the prior's bounds, and otherwise an initial value that is."""
    if prior.lower < (sd * prior.unit) ** prior.power < prior.upper:
        return sd
    interior_value = (prior.lower + prior.upper) / 2 if np.isfinite(prior.upper) else 2 * prior.lower
    return interior_value ** (1 / prior.power) / prior.unit


def initialize_coefficients(space: CoefficientSpace, rng: np.random.Generator) -> GibbsCoefficients:
    size = len(space.center)
    return GibbsCoefficients(
        size=size,
        values=space.center + space.scale @ rng.uniform(-1, 1, size) / np.sqrt(max(size, 1)),
        precision=space.precision,
        linear=space.linear,
        matrix=np.zeros((size, size)),
        vector=np.zeros(size),
        change=np.zeros(size),
    )
