"""Maps the sampler's coordinates to the kernel's parameters, the log prior, and the reported parameter values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.compiled.tape import Tape, TracedVector, sum_elements
from longwise.design import Design
from longwise.design.events.baseline import SHAPE_KIND
from longwise.inference.density import covariance as covariances
from longwise.inference.density.coordinates import CoordinateAllocator
from longwise.inference.density.covariance import GroupCovariance, make_object_array
from longwise.inference.density.crossed import CrossedEffects
from longwise.inference.density.imputed import ImputedCoordinates
from longwise.inference.density.residuals.patterns import PatternLayout
from longwise.inference.density.residuals.split import ResidualGroup, remove_residual_groups, trace_split
from longwise.inference.density.residuals.tracing import trace_covariance_entries, trace_residual_parameters
from longwise.inference.density.smooths import trace_smooth
from longwise.inference.density.stacking import remove_stacked_process, trace_full_table
from longwise.inference.density.standardization import StandardizedDesign
from longwise.inference.density.sufficient import SufficientStatistics
from longwise.inference.density.tree import GroupTree
from longwise.model.covariance.queries import get_sd_index
from longwise.model.parameters import ParameterValues, flatten_values, list_parameters
from longwise.model.structure import Group, Response
from longwise.priors.distributions import Distribution, Fixed, MultivariateNormal
from longwise.priors.mixtures import Mixture
from longwise.priors.structure import Priors, ScalarPrior

CONSTANT_ONE_INDEX = 0  # the index of the kernel parameter that is always 1
# The maximum number of crossed effects that join the global parameters in the dense metric.
_MAX_DENSE_EFFECTS = 200


@dataclass
class ParameterOffsets:
    """The start of each array in the kernel's parameter buffer."""

    standardized_design: StandardizedDesign
    coefficients: int = 0
    hazard_coefficients: int = 0  # the unstandardised coefficients, in a model with events
    log_shapes: dict[int, int] = field(default_factory=dict)  # by the coefficient that is a Weibull's shape
    family: list[int] = field(default_factory=list)  # per response
    site_scale: list[int] = field(default_factory=list)
    # the factor of each unit group's covariance, by rows
    factor: dict[str, int] = field(default_factory=dict)
    residual_factor: list[int] = field(default_factory=list)
    lanewise_count: int = 0
    table: dict[str, int] = field(default_factory=dict)  # S and the transitions, per level of the tree
    # By response that is evaluated by patterns: the unstandardised coefficients, and its covariance entries.
    patterns: dict[int, tuple[int, int]] = field(default_factory=dict)
    crossed: dict[str, int] = field(default_factory=dict)  # each crossed group's (effects, levels) array
    # By response and predictor index: the start of its `PredictorShift`, and each observation's element.
    imputed: dict[tuple[int, int], tuple[int, IntArray]] = field(default_factory=dict)


class TracedModel(NamedTuple):
    """The parameters on the tape from which a marginal likelihood is computed."""

    coefficients: TracedVector  # standardised
    groups: dict[str, GroupCovariance]
    family_parameters: list[np.ndarray]  # by response, as is `site_scales`
    site_scales: list[Any]
    residual_factors: list[np.ndarray]  # of the record-level effects of each set of correlated residuals


def find_distinct_gaps(group: Group) -> tuple[FloatArray, IntArray]:
    """Return the sorted distinct time gaps, of which the last is infinite, and each level's index among them.

    For a `ResidualGroup`, the indices of its distinct covariance matrices replace the gaps.
    """
    if isinstance(group, ResidualGroup):
        return np.arange(float(len(group.table_strata))), group.table_index
    return np.unique(
        group.gap if group.is_process else np.full(len(group.labels), np.inf), return_inverse=True
    )


class ParameterTransform:
    """The tape of one model. The density needs its first `density_step_count` steps; the rest compute `reported`."""

    def __init__(
        self,
        design: Design,
        priors: Priors,
        tree: GroupTree,
        statistics: SufficientStatistics | None = None,
        patterns: Mapping[int, PatternLayout] | None = None,
    ) -> None:
        self.tape = Tape()
        self.offsets = ParameterOffsets(
            StandardizedDesign(statistics.design if statistics else design, priors)
        )
        design = remove_stacked_process(remove_residual_groups(design))
        crossed_sizes = np.array([len(group.labels) * len(group.effects) for group in tree.crossed], int)
        self._coordinates = CoordinateAllocator(
            self.tape, len(list_parameters(design)) + crossed_sizes.sum() + design.imputed_value_count
        )
        self._parts: list[TracedVector] = []
        self._append_parameters([1.0])

        smooths = [trace_smooth(self._coordinates, prior) for prior in priors.smooths]
        self._smooth_sds = tuple(make_object_array([sd]) for sd, _ in smooths)
        standardized_coefficients, coefficients = _trace_coefficients(
            self._coordinates, priors, [weights for _, weights in smooths]
        )
        self.offsets.coefficients = self._append_parameters([standardized_coefficients])
        self._add_hazard_parameters(design, coefficients)
        family = [
            trace_residual_parameters(
                self._coordinates, response.residual, priors.structured_residuals[index]
            )
            if response.residual
            else _trace_family_parameters(self._coordinates, response, priors.family_parameters[index])
            for index, response in enumerate(design.responses)
        ]
        residuals, site_scales = self._add_likelihoods(design, priors, tree, family)
        coefficient_offset = self._append_parameters([coefficients] if patterns else [])
        for removed_count, scale in zip(
            statistics.removed_row_counts if statistics else (), site_scales, strict=False
        ):
            self._coordinates.add_log_prior(removed_count / 2 * np.log(scale))
        groups = {
            name: covariances.trace_group_covariance(
                self._coordinates, group, priors.groups[name], design.responses
            )
            for name, group in design.groups.items()
        }
        self._add_factors(design, tree, groups)
        self.traced_model = TracedModel(
            standardized_coefficients, groups, family, site_scales, self._residual_factors
        )
        self.pattern_parameters: dict[int, TracedVector] = {}
        for index, layout in (patterns or {}).items():
            self.pattern_parameters[index] = self.tape.concatenate_vectors(list(family[index]))
            entries = trace_covariance_entries(self.tape, layout.residual, family[index], layout.keys)
            self.offsets.patterns[index] = coefficient_offset, self._append_parameters([entries])
        self.mixture_trace = self._coordinates.mixture_trace
        self.scale_transforms = self._coordinates.scale_transforms
        self.process_coordinates = {name: group.process_coordinates for name, group in groups.items()}
        self.dense_count = len(self._coordinates.kinds)
        self.dense_count += int(crossed_sizes[np.cumsum(crossed_sizes) <= _MAX_DENSE_EFFECTS].sum())
        self.crossed = None
        if tree.crossed:
            self.crossed = CrossedEffects(
                design, tree.crossed, self.offsets.standardized_design, standardized_coefficients
            )
            for group in tree.crossed:
                effects = self.crossed.trace_effects(
                    self._coordinates, group, groups[group.name].factor, site_scales
                )
                self.offsets.crossed[group.name] = self._append_parameters(effects)

        self.imputed = None
        if design.imputed_value_count:
            self.imputed = ImputedCoordinates(design, self._coordinates, coefficients)
            for key, shift in self.imputed.shifts.items():
                self.offsets.imputed[key] = self._append_parameters([shift.values]), shift.element_index

        self.parameters = self.tape.concatenate_vectors(self._parts)
        self.log_prior = self.tape.concatenate_vectors([self._coordinates.log_prior])
        self.kinds, self.density_step_count = self._coordinates.kinds, len(self.tape.steps)
        self.input_count = len(self.kinds)
        self.reported = self.tape.concatenate_vectors(
            flatten_values(design, self._trace_reported_values(coefficients, groups, family, residuals))
        )

    def prioritize_outputs(self, outputs: list[TracedVector]) -> int:
        """Move the steps that `outputs` need to the start of the tape, and return their number."""
        steps, is_needed = self.tape.steps, self.tape.find_dependencies(outputs)
        self.density_step_count += int(is_needed[self.density_step_count :].sum())
        steps[:] = [steps[index] for index in np.argsort(~is_needed, kind="stable").tolist()]
        return int(is_needed.sum())

    @cached_property
    def stored_values(self) -> tuple[IntArray, IntArray]:
        """The tape indices of `reported` and of the values under `mi()`, and the steps that compute them."""
        outputs = [self.reported, *([self.imputed.values] if self.imputed else [])]
        steps = np.array(list(compress(self.tape.steps, self.tape.find_dependencies(outputs))), np.int64)
        return np.concatenate([output.tape_indices for output in outputs]), steps

    def _append_parameters(self, parts: Any) -> int:
        """Append `parts` to the kernel's parameters, and return their offset."""
        start = sum(part.size for part in self._parts)
        self._parts += [self.tape.ensure_traced(part) for part in parts]
        return start

    def _add_hazard_parameters(self, design: Design, coefficients: TracedVector) -> None:
        self.offsets.hazard_coefficients = self._append_parameters([coefficients] if design.events else [])
        for index, parameter in enumerate(design.coefficients):
            if design.events and parameter.kind == SHAPE_KIND:
                self.offsets.log_shapes[index] = self._append_parameters(
                    [np.log(coefficients.get_slice(index))]
                )

    def _add_likelihoods(
        self, design: Design, priors: Priors, tree: GroupTree, family: list[np.ndarray]
    ) -> tuple[list[Any], list[Any]]:
        """Append the families' parameters. Return the residual correlation matrices and the sites' scales.

        Correlated residuals are decomposed into a record-level effect and an independent residual. The latter
        has a fraction of each variance that is below the correlation matrix's smallest eigenvalue, so the
        decomposition is exact, and missing or censored outcomes need no special case. The residual sds are
        written to `family`.
        """
        kernel_family = [
            make_object_array([1.0]) if response.residual else family_values.copy()
            for response, family_values in zip(design.responses, family, strict=True)
        ]
        correlations, self._residual_tables, self._residual_factors = [], {}, []
        for group in (group for group in tree.levels if isinstance(group, ResidualGroup)):
            index = group.response_index
            kernel_family[index][0], self._residual_tables[group.name] = trace_split(
                self.tape, group, family[index]
            )
        for members, prior in zip(design.correlated_residuals, priors.residuals, strict=True):
            factor = prior.basis @ covariances.trace_block_factor(
                self._coordinates, "residual", prior, np.ones(len(members))
            )
            covariance = factor @ factor.T
            sd, correlation = covariances.split_covariance(covariance)
            independent_fraction = 0.9 / covariances.compute_trace_of_inverse(
                factor / sd[:, None], np.eye(len(members))
            )
            for member, member_sd in zip(members, sd, strict=True):
                sd_index = get_sd_index(design.responses[member])
                family[member][sd_index] = member_sd
                kernel_family[member][sd_index] = member_sd * np.sqrt(independent_fraction)
            effect_factor = covariances.compute_upper_cholesky(
                covariance - np.diag(sd * sd * independent_fraction)
            )
            self.offsets.residual_factor.append(self._append_parameters(effect_factor.ravel()))
            self._residual_factors.append(effect_factor)
            correlations.append(correlation)
        site_scales = [
            response.family.compute_site_scale(list(family_values))
            for response, family_values in zip(design.responses, kernel_family, strict=True)
        ]
        for family_values, scale in zip(kernel_family, site_scales, strict=True):
            self.offsets.family.append(self._append_parameters([*family_values, 1.0]))
            self.offsets.site_scale.append(
                CONSTANT_ONE_INDEX
                if isinstance(scale, float) and scale == 1
                else self._append_parameters([scale])
            )
        return correlations, site_scales

    def _add_factors(self, design: Design, tree: GroupTree, groups: dict[str, GroupCovariance]) -> None:
        """Append the unit groups' covariance factors, and each tree level's table of S and transitions by gap."""
        for name in (name for name, group in design.groups.items() if group.kind == "units"):
            self.offsets.factor[name] = self._append_parameters(groups[name].factor.ravel())
        self.offsets.lanewise_count = self._append_parameters([])
        for group in tree.levels:
            if isinstance(group, ResidualGroup):
                self.offsets.table[group.name] = self._append_parameters(self._residual_tables[group.name])
                continue
            if group.has_cross_lags:
                self.offsets.table[group.name] = self._append_parameters(
                    trace_full_table(self.tape, group, groups)
                )
                continue
            covariance, finite_gaps = groups[group.name], find_distinct_gaps(group)[0][:-1]
            initial_entries = [*covariance.factor.ravel(), *np.zeros(len(group.effects))]
            self.offsets.table[group.name] = self._append_parameters([])
            if not len(finite_gaps):
                self._append_parameters(initial_entries)
                continue
            factor, transition = covariance.compute_transition_table(self.tape.ensure_traced(finite_gaps))
            for entry_by_gap, initial_entry in zip(
                [*factor.ravel(), *transition], initial_entries, strict=True
            ):
                self._append_parameters([entry_by_gap + np.zeros(len(finite_gaps)), initial_entry])

    def _trace_reported_values(
        self,
        coefficients: TracedVector,
        groups: dict[str, GroupCovariance],
        family: list[Any],
        residuals: list[Any],
    ) -> ParameterValues:
        bases = self.offsets.standardized_design.bases
        sds_and_correlations = {
            name: covariances.split_covariance(bases[name] @ group.covariance @ bases[name].T)
            for name, group in groups.items()
        }
        return ParameterValues(
            coefficients=make_object_array([coefficients.get_slice(a) for a in range(coefficients.size)]),
            sd={name: sd for name, (sd, _) in sds_and_correlations.items()},
            correlation={name: correlation for name, (_, correlation) in sds_and_correlations.items()},
            transition={
                name: group.rescale_transition(np.diag(bases[name])) for name, group in groups.items()
            },
            family=tuple(family),
            smooth_sd=self._smooth_sds,
            residual_correlation=tuple(residuals),
        )


def _trace_coefficients(
    coordinates: CoordinateAllocator, priors: Priors, smooth_weights: list[TracedVector]
) -> tuple[TracedVector, TracedVector]:
    """Return the standardised coefficients, and the coefficients on the scale of the data."""
    tape, parts = coordinates.tape, list[Any](np.zeros(len(priors.shift)))
    for smooth, weights in zip(priors.smooths, smooth_weights, strict=True):
        for weight_index, index in enumerate(smooth.coefficients):
            parts[index] = weights.get_slice(weight_index)
    free_priors = [prior for prior in priors.coefficients if not isinstance(prior.distribution, Fixed)]
    unconstrained = coordinates.allocate_coefficients(
        sum(len(prior.indices) for prior in free_priors),
        has_mixture=any(isinstance(prior.distribution, Mixture) for prior in free_priors),
    )
    scalar_coordinates = map(unconstrained.get_slice, range(unconstrained.size))
    for prior in free_priors:
        for index in prior.indices:
            parts[index] = next(scalar_coordinates)
            if isinstance(prior.distribution, Distribution) and np.isfinite(prior.distribution.support).any():
                shift, unit = (
                    (0.0, 1.0) if prior.is_standardized else (priors.shift[index], priors.basis[index, index])
                )
                lower, upper = (np.array(prior.distribution.support) - shift) / unit
                parts[index] = coordinates.constrain_softplus(parts[index], float(lower), float(upper))
    standardized = tape.concatenate_vectors(parts)
    coefficients = tape.record_matrix_product(priors.basis, standardized) + priors.shift
    for prior in free_priors:
        selected = (standardized if prior.is_standardized else coefficients).take(prior.indices)
        if isinstance(prior.distribution, MultivariateNormal):
            deviation = selected - prior.distribution.mean
            coordinates.add_log_prior(
                -0.5
                * sum_elements(
                    deviation * tape.record_matrix_product(prior.distribution.precision, deviation)
                )
            )
        elif isinstance(prior.distribution, Mixture) and coordinates.mixture_trace:
            coordinates.add_log_prior(coordinates.mixture_trace.trace_log_prior(prior.distribution, selected))
        elif isinstance(prior.distribution, Distribution):
            coordinates.add_log_prior(prior.distribution.log_density(selected))
    return standardized, coefficients


def _trace_family_parameters(
    coordinates: CoordinateAllocator, response: Response, priors: tuple[ScalarPrior | None, ...]
) -> np.ndarray:
    values: list[Any] = []
    for index, (parameter, prior) in enumerate(zip(response.parameters, priors, strict=True)):
        if prior is None:
            values.append(None)
        elif parameter.support == "positive":
            values.append(coordinates.trace_positive(parameter.kind, prior, parameter.initial_value))
        elif parameter.support == "increasing" and index and isinstance(prior.distribution, Distribution):
            initial_increment = parameter.initial_value - response.parameters[index - 1].initial_value
            values.append(
                values[-1]
                + coordinates.constrain_interval(
                    coordinates.allocate(parameter.kind), 0.0, np.inf, initial_increment
                )
            )
            coordinates.add_log_prior(prior.distribution.log_density(values[-1]))
        else:
            values.append(
                coordinates.trace_scalar(parameter.kind, prior.distribution, -np.inf, parameter.initial_value)
            )
    return make_object_array(values)
