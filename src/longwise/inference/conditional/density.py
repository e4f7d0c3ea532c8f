"""The model's log density at fixed globals, as one term for each subject.

Its coordinates z are the whitened effects of the tree. A subject's term is the log of its likelihood, times its
effects' prior, times the Jacobian from z. The effects of groups outside the tree are parameters of the kernel.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.compiled.memory import allocate_aligned_zeros
from longwise.compiled.simd import LANE_COUNT
from longwise.design import Design
from longwise.inference.conditional.latents import LatentDensity
from longwise.inference.conditional.parameters import KernelParameterMap
from longwise.inference.density.hazard_sites import locate_hazard_sites
from longwise.inference.density.imputed import remove_imputed_terms
from longwise.inference.density.model_density import ModelDensity
from longwise.inference.density.subjects import find_shared_groups
from longwise.inference.density.target import DensityTarget, WorkspaceReader
from longwise.inference.density.terms import locate_subject_terms
from longwise.model.parameters import ParameterValues
from longwise.priors.structure import CovariancePrior, Priors

_MAX_LOG_DENSITY_DROP, _MAX_HALVINGS = 3.0, 8


class ConditionalDensity:
    """The log density of the effects of `design` given its observed outcomes.

    `subject_index` numbers the subjects of the main table's rows from 0. The groups in `shared_groups`, and any
    whose levels several subjects share, stay outside the tree.
    """

    def __init__(
        self, design: Design, priors: Priors, subject_index: IntArray, shared_groups: Collection[str] = ()
    ) -> None:
        design = remove_imputed_terms(design, "Updating a subject's effects by new outcome values")
        self.subject_count = int(subject_index.max()) + 1
        shared = {*shared_groups, *find_shared_groups(design, subject_index)}
        self.shared_groups = [name for name in design.groups if name in shared]
        # The kernel needs no prior for effects that are its parameters, so a shared process is a plain group.
        groups = {name: replace(design.groups[name], kind="group") for name in self.shared_groups}
        group_priors = {name: CovariancePrior(priors.groups[name].blocks) for name in self.shared_groups}
        self._design = replace(design, groups=design.groups | groups)
        self._priors = replace(priors, groups=priors.groups | group_priors)
        self._density = density = ModelDensity(self._design, self._priors, self.shared_groups)
        density.layout.program.set_fields(
            step_count=0
            # `set_globals` writes the parameters, so no tape is replayed.
        )
        # The shared groups, and those that cross the tree within subjects.
        self.crossed_groups = [design.groups[group.name] for group in density.tree.crossed]
        self._target = DensityTarget(density)
        self._parameter_map: KernelParameterMap | None = None
        self._parameters = self._target.kernel_parameters
        self._bases = density.transform.offsets.standardized_design.bases
        self._inverse_bases = {name: np.linalg.inv(basis) for name, basis in self._bases.items()}
        self._position, self._gradient = (allocate_aligned_zeros(len(density.active_mask)) for _ in range(2))
        self._terms = locate_subject_terms(self._design, density.layout, subject_index, density.is_collapsed)
        self._term_reader, self._z_indices = (
            WorkspaceReader(density, self._terms.requests),
            self._terms.z_indices,
        )
        # The subject of each element of z. A Gaussian model has none: its terms have the tree integrated out.
        self.z_subject = self._terms.z_subject
        self._site_subject = self._locate_sites(subject_index)

    @cached_property
    def latent_density(self) -> LatentDensity:
        """The same density, for many evaluations at the same globals. It requires a z that is not empty."""
        return LatentDensity(self._target, self._terms)

    def flatten_globals(self, values: ParameterValues) -> FloatArray:
        """Return `values` as (..., inputs). Each row is an argument of `set_flat_globals`."""
        if self._parameter_map is None:
            self._parameter_map = KernelParameterMap(self._design, self._priors, self._density.tree, values)
        return self._parameter_map.flatten_inputs(values)

    def set_globals(self, values: ParameterValues, crossed_effects: Mapping[str, FloatArray]) -> None:
        """Set one draw of the global parameters, and `crossed_effects` as in `set_crossed_effects`."""
        self.set_flat_globals(self.flatten_globals(values), crossed_effects)

    def set_flat_globals(self, inputs: FloatArray, crossed_effects: Mapping[str, FloatArray]) -> None:
        assert self._parameter_map is not None
        parameters = self._parameter_map.compute_parameters(inputs)
        self._parameters[: len(parameters)] = parameters
        self.set_crossed_effects(crossed_effects)

    def set_crossed_effects(self, effects: Mapping[str, FloatArray]) -> None:
        """`effects` holds (levels, effects) for some of `crossed_groups`. The others keep their values."""
        for name, group_effects in effects.items():
            standardized = self._inverse_bases[name] @ group_effects.T
            self._select_crossed(self._parameters, name)[:] = standardized

    def _select_crossed(self, parameters: FloatArray, name: str) -> FloatArray:
        """Return the (effects, levels) view of one crossed group's slice of `parameters`."""
        group, start = self._design.groups[name], self._density.transform.offsets.crossed[name]
        return parameters[start:][: len(group.effects) * len(group.labels)].reshape(len(group.effects), -1)

    def update_sites(self, positions: Iterable[FloatArray]) -> None:
        """Refit the Gaussian sites to the likelihood at `positions`, which changes the whitening of z.

        A noisy estimate can put z = 0 far into a tail, so each subject's update is halved until its log density
        there falls by at most `_MAX_LOG_DENSITY_DROP`.
        """
        for z in positions:
            self._position[self._z_indices] = z
            self._target.accumulate_draw(self._position)
        sites = self._target.get_state()["sites"]
        min_log_densities = self.compute_log_densities(0.0) - _MAX_LOG_DENSITY_DROP
        previous = sites.copy()
        self._target.update_sites(is_stationary=False)
        change, step_sizes = np.nan_to_num(sites - previous), np.ones(self.subject_count)
        for factor in [0.5] * _MAX_HALVINGS + [0.0]:
            is_worse = self.compute_log_densities(0.0) < min_log_densities
            if not is_worse.any():
                return
            step_sizes[is_worse] *= factor
            sites[:] = previous + step_sizes[self._site_subject] * change

    def _locate_sites(self, subject_index: IntArray) -> IntArray:
        """The subject of each element of the sites' memory; 0 for padding."""
        site_subject = np.zeros(self._density.layout.site_size * LANE_COUNT, np.int64)
        for batch in self._density.layout.batches:
            plan = batch.plan
            struct = batch.struct
            (block, lane) = np.divmod(batch.allocation.item_slot, LANE_COUNT)
            vectors = struct.site_offset + block[:, None] * struct.site_size + np.arange(struct.site_size)
            subjects = subject_index[self._design.records[plan.table].row[plan.first_record]]
            site_subject[vectors * LANE_COUNT + lane[:, None]] = subjects[:, None]
        for hazard in self._density.layout.hazards:
            site_subject[locate_hazard_sites(hazard)] = subject_index[hazard.event.rows, None]
        return site_subject

    def compute_log_densities(self, z: FloatArray | float) -> FloatArray:
        """Each subject's term, up to a constant. It is -inf where a rate overflows."""
        self._position[self._z_indices] = z
        self._target.read_workspace(self._term_reader, self._position)
        return self._terms.sum_by_subject(self._term_reader.read_plan.get_array("output"))

    def compute_crossed_gradients(
        self, z: FloatArray | float, names: Collection[str]
    ) -> dict[str, FloatArray]:
        """The gradient of the summed terms with respect to the crossed groups in `names`: (levels, effects)."""
        self._position[self._z_indices] = z
        self._target.evaluate_log_density(self._position, self._gradient)
        adjoints = self._target.context.tape.get_array("adjoints")[self._density.transform.parameters.start :]
        return {name: self._select_crossed(adjoints, name).T @ self._inverse_bases[name] for name in names}

    def compute_effects(self, z: FloatArray, rng: np.random.Generator) -> dict[str, FloatArray]:
        """Every group's effects at z: (levels, effects). Those that z does not determine are drawn exactly."""
        self._position[self._z_indices] = z
        return self._target.compute_effects(self._position, rng)
