"""Chooses how a Gaussian model's effects are integrated out, and builds the program that the sampler evaluates."""

from typing import Any

import numpy as np

from longwise.arrays import BoolArray
from longwise.compiled.simd import LANE_COUNT
from longwise.design import Design
from longwise.inference.density.kernel.structs import KernelPass
from longwise.inference.density.layout.program import build_program
from longwise.inference.density.layout.tiling import plan_chunks
from longwise.inference.density.marginal import kernel
from longwise.inference.density.marginal.patterns import FilterLayout
from longwise.inference.density.marginal.residual_process import find_incomplete_series, trace_complete_series
from longwise.inference.density.marginal.series import ObservationSeries, build_observation_series, has_noise
from longwise.inference.density.marginal.tables import trace_filter_tables
from longwise.inference.density.parameters import ParameterTransform
from longwise.inference.density.tree import GroupTree, compute_series_indices
from longwise.model.structure import MAIN

_MIN_CHUNK_COST = 20_000
# Of a response's variance within series to its total. The filter's relative error is 1e-16 divided by this ratio.
_MIN_VARIANCE_RATIO = 1e-8


class MarginalLikelihood:
    """Adds its steps to `transform`'s tape, and moves all that it needs to the tape's start."""

    def __init__(
        self, design: Design, transform: ParameterTransform, layout: FilterLayout | None, log_likelihood: Any
    ) -> None:
        """`log_likelihood` is that of the series that `layout` does not have."""
        tape, model = transform.tape, transform.traced_model
        self.layout, parts, passes = layout, [model.coefficients], []
        self.lanewise_parameter_count = model.coefficients.size + len(design.responses) if layout else 0
        chunk_starts = np.zeros(1, np.int64)
        if layout:
            series = layout.series
            for response, scale, weight in zip(
                design.responses, model.site_scales, series.excess_weights, strict=True
            ):
                parts.append(tape.ensure_traced(1 / scale if has_noise(response) else 0.0))
                log_likelihood = log_likelihood + (float(weight) / 2 * np.log(scale) if weight else 0.0)
            tables = trace_filter_tables(tape, series, model)
            offsets = self.lanewise_parameter_count + np.cumsum(
                [0, tables.initial.size, tables.innovation.size]
            )
            parts += [tables.initial, tables.innovation, tables.transition]
            struct = kernel.FilterLikelihood(
                blocks=layout.build_blocks(noise_offset=model.coefficients.size),
                state_size=layout.state_size,
                static_size=layout.static_size,
                column_starts=tables.column_starts,
                column_stops=tables.column_stops,
                initial_offset=offsets[0],
                initial_row_count=len(series.initial_rows),
                innovation_offset=offsets[1],
                transition_offset=offsets[2],
                transition_row_count=len(series.transition_rows),
            )
            if len(series.transition_rows):
                struct.set_fields(
                    run_transition=kernel.run_transition, reverse_transition=kernel.reverse_transition
                )
            passes.append(KernelPass(function=kernel.add_filter_likelihood, struct=struct))
            chunk_starts = plan_chunks(layout.block_costs, max(int(layout.cost // _MIN_CHUNK_COST), 1))
        parameters = tape.concatenate_vectors(parts)
        log_density = tape.ensure_traced(transform.log_prior + log_likelihood)
        step_count = transform.prioritize_outputs([parameters, log_density])
        self.scratch_size = layout.scratch_size if layout else 0
        self.gradient_cost = int(layout.cost if layout else 0) + tape.count_operations(step_count)
        self.program = build_program(
            transform,
            passes=passes,
            pass_count=len(passes),
            chunk_count=len(chunk_starts) - 1,
            chunk_starts=chunk_starts,
            step_count=step_count,
            parameter_offset=parameters.start,
            parameter_count=parameters.size,
            lanewise_parameter_count=self.lanewise_parameter_count,
            log_prior_offset=log_density.start,
        )


def build_marginal_likelihood(
    design: Design, tree: GroupTree, transform: ParameterTransform
) -> MarginalLikelihood | None:
    """Return None if the tree's passes cost less or are more accurate, or if the model is not a tree over one table.

    All the families of `design` must be conjugate.
    """
    if tree.crossed or len(design.records) > 1 or design.imputed_value_count:
        return None
    standardized_design, model = transform.offsets.standardized_design, transform.traced_model
    is_filtered: BoolArray = find_incomplete_series(design, tree)
    log_likelihood: Any = trace_complete_series(
        design, tree, standardized_design, model.coefficients, model.groups, ~is_filtered
    )
    if log_likelihood is None:
        is_filtered, log_likelihood = np.ones_like(is_filtered), 0.0
    series = build_observation_series(design, tree, standardized_design, is_filtered)
    layout = FilterLayout(series) if series else None
    # The tree needs a nugget for a residual process, so the filter is preferred at any cost.
    needs_nugget = any(response.has_residual_process for response in design.responses)
    if (
        layout
        and not needs_nugget
        and (layout.cost > _count_tree_operations(design, tree) or _is_ill_conditioned(layout.series))
    ):
        return None
    return MarginalLikelihood(design, transform, layout, log_likelihood)


def _is_ill_conditioned(series: ObservationSeries) -> bool:
    """Return whether some response is so nearly constant within series that the filter's updates would cancel."""
    series_index = np.repeat(np.arange(len(series.starts) - 1), np.diff(series.starts))
    for index in range(len(series.coefficient_indices)):
        is_selected = series.response_index == index
        y = series.columns[is_selected, 0]
        changes = np.diff(y)[np.diff(series_index[is_selected]) == 0]
        if len(changes) and np.mean(changes**2) < _MIN_VARIANCE_RATIO * y.var():
            return True
    return False


def _count_tree_operations(design: Design, tree: GroupTree) -> float:
    """Estimate the vector operations of a gradient by the tree's passes, in the units of `FilterLayout.cost`."""
    operation_count, state_size = 0.0, 0
    for group in tree.levels:
        state_size += len(group.effects)
        block_count = max(
            -(-len(group.labels) // LANE_COUNT), int(np.bincount(compute_series_indices(group)).max())
        )
        operation_count += block_count * state_size**2 * (60 + 5 * len(group.effects))
    record_cost = sum(150 + 2.5 * len(response.predictors[0].coefficients) for response in design.responses)
    record_cost += sum(len(members) ** 2 * (60 + 5 * len(members)) for members in design.correlated_residuals)
    return operation_count + -(-len(design.records[MAIN]) // LANE_COUNT) * record_cost
