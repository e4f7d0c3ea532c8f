"""Static HMC and NUTS. Each replaces `current`, whose momentum has just been sampled, with the next draw."""

import math

from longwise.compiled.cache import CompiledFunction, inlined, kernel
from longwise.compiled.memory import FloatPointer, Pointer, Struct, as_vector_pointer, call_indirect
from longwise.compiled.simd import LANE_COUNT
from longwise.inference.hmc.integrator import (
    DIVERGENCE_THRESHOLD,
    HamiltonianDynamics,
    IntegratorState,
    draw_uniform,
)

# A NUTS step or a static trajectory whose energy error exceeds its bound is repeated with 2, 4, ... substeps for each
# step, up to `_MAX_SUBSTEPS`.
_MAX_STEP_ERROR, _MAX_TRAJECTORY_ERROR = 1.0, 2.0
_MAX_SUBSTEPS = 16
STATISTIC_COUNT, STEP_COUNT_COLUMN, STEP_SIZE_COLUMN = 5, 2, 3


class Subtree(Struct):
    """Consecutive states of a trajectory, summarised by their momenta for the U-turn criterion."""

    momentum_sum: FloatPointer
    first_momentum: FloatPointer
    last_momentum: FloatPointer


class TrajectoryWorkspace(Struct):
    vectors: FloatPointer  # (transitions, size)
    statistics: FloatPointer  # (transitions, STATISTIC_COUNT)
    active_mask: FloatPointer
    ends: Pointer[IntegratorState]  # the backward and the forward endpoint
    proposal: IntegratorState  # sampled from the subtree under construction
    stack: Pointer[Subtree]  # the trajectory so far, then the complete parts of the new subtree
    trial: IntegratorState  # scratch state for repeating a step
    step_count: int  # in this trajectory, counting a subdivided step once
    max_doublings: int
    allow_subdivision: bool  # of static trajectories
    dense_weight: float  # the weight of the few dense coordinates in the U-turn criterion


@inlined
def _is_energy_error_bounded(energy_error: float) -> bool:
    return -math.inf < energy_error < DIVERGENCE_THRESHOLD


@kernel
def _initialize_subtree(dynamics: HamiltonianDynamics, subtree: Subtree, momentum: FloatPointer) -> None:
    for i in range(dynamics.size // LANE_COUNT):
        vector = as_vector_pointer(momentum)[i]
        as_vector_pointer(subtree.momentum_sum)[i] = vector
        as_vector_pointer(subtree.first_momentum)[i] = as_vector_pointer(subtree.last_momentum)[i] = vector


@kernel
def _merge_subtrees(
    dynamics: HamiltonianDynamics, workspace: TrajectoryWorkspace, left: Subtree, right: Subtree
) -> bool:
    """Append `right` to `left`, and return whether there is a U-turn.

    The criterion is tested on the merged subtree, and on each part extended by the other's adjacent state.
    """
    merged_first = merged_last = left_first = left_last = right_first = right_last = 0.0
    for i in range(dynamics.size):
        weight = workspace.dense_weight if i < dynamics.dense_size else 1.0
        merged_sum = left.momentum_sum[i] + right.momentum_sum[i]
        extended_left = weight * (left.momentum_sum[i] + right.first_momentum[i])
        extended_right = weight * (right.momentum_sum[i] + left.last_momentum[i])
        merged_first += weight * merged_sum * left.first_momentum[i]
        merged_last += weight * merged_sum * right.last_momentum[i]
        left_first += extended_left * left.first_momentum[i]
        left_last += extended_left * right.first_momentum[i]
        right_first += extended_right * left.last_momentum[i]
        right_last += extended_right * right.last_momentum[i]
        left.momentum_sum[i], left.last_momentum[i] = merged_sum, right.last_momentum[i]
    return min(merged_first, merged_last, left_first, left_last, right_first, right_last) <= 0


@inlined
def _copy_state(dynamics: HamiltonianDynamics, source: IntegratorState, target: IntegratorState) -> None:
    call_indirect(dynamics.copy_function, dynamics, source, target)


@inlined
def _integrate_substeps(
    dynamics: HamiltonianDynamics,
    state: IntegratorState,
    step_size: float,
    step_count: int,
    substep_count: int,
) -> float:
    return call_indirect(dynamics.advance_function, dynamics, state, step_size, step_count, substep_count)


@kernel
def _refine_steps(
    dynamics: HamiltonianDynamics,
    trial: IntegratorState,
    end: IntegratorState,
    step_size: float,
    step_count: int,
    max_error: float,
) -> bool:
    """Repeat the steps from `trial` into `end`, with the fewest substeps whose energy error is at most `max_error`.

    Return whether that is reversible: whether the reverse steps would choose the same number of substeps.
    """
    initial_energy, substep_count = trial.energy, 1
    final_energy = math.inf
    while substep_count < _MAX_SUBSTEPS and not math.fabs(final_energy - initial_energy) <= max_error:
        substep_count *= 2
        _copy_state(dynamics, trial, end)
        final_energy = _integrate_substeps(dynamics, end, step_size, step_count, substep_count)
    while substep_count > 1 and math.isfinite(final_energy):
        substep_count //= 2
        _copy_state(dynamics, end, trial)
        reverse_energy = _integrate_substeps(dynamics, trial, -step_size, step_count, substep_count)
        if math.fabs(reverse_energy - final_energy) <= max_error:
            return False
    return True


@inlined
def _run_static_hmc(
    dynamics: HamiltonianDynamics,
    current: IntegratorState,
    workspace: TrajectoryWorkspace,
    step_size: float,
    step_count: int,
) -> None:
    """Integrate for `step_count` steps, and accept or reject the endpoint by the Metropolis rule."""
    end, initial_energy = workspace.proposal, current.energy
    _copy_state(dynamics, current, end)
    energy_error = _integrate_substeps(dynamics, end, step_size, step_count, 1) - initial_energy
    if _is_energy_error_bounded(energy_error):  # the step size is tuned on undivided steps
        dynamics.acceptance_rate = math.exp(min(-energy_error, 0.0))
    is_reversible = True
    if workspace.allow_subdivision and not math.fabs(energy_error) <= _MAX_TRAJECTORY_ERROR:
        _copy_state(dynamics, current, workspace.trial)
        is_reversible = _refine_steps(
            dynamics, workspace.trial, end, step_size, step_count, _MAX_TRAJECTORY_ERROR
        )
        energy_error = end.energy - initial_energy
    dynamics.is_divergent = not _is_energy_error_bounded(energy_error)
    if (
        draw_uniform(dynamics) < math.exp(min(-energy_error, 0.0))
        and is_reversible
        and not dynamics.is_divergent
    ):
        _copy_state(dynamics, end, current)


@inlined
def _build_subtree(
    dynamics: HamiltonianDynamics,
    workspace: TrajectoryWorkspace,
    end: IntegratorState,
    step_size: float,
    step_count: int,
    initial_energy: float,
) -> float:
    """Take `step_count` steps into `workspace.stack[1]`. Return their total weight, or -1 at a U-turn or
    divergence.

    Subdividing a step lets a trajectory enter and leave regions of high curvature, such as the tail of a variance
    (Bou-Rabee, Carpenter, Kleppe and Liu 2025). An irreversible step ends the trajectory, as a U-turn does.
    """
    total_weight, stack_index, end_energy = 0.0, 0, end.energy
    for step_number in range(1, step_count + 1):
        _copy_state(dynamics, end, workspace.trial)
        previous_energy, end_energy = end_energy, _integrate_substeps(dynamics, end, step_size, 1, 1)
        workspace.step_count += 1
        if _is_energy_error_bounded(end_energy - initial_energy):  # the step size is tuned on undivided steps
            dynamics.acceptance_rate += math.exp(min(initial_energy - end_energy, 0.0))
        is_reversible = True
        if not math.fabs(end_energy - previous_energy) <= _MAX_STEP_ERROR:
            is_reversible = _refine_steps(dynamics, workspace.trial, end, step_size, 1, _MAX_STEP_ERROR)
            end_energy = end.energy
        energy_error = end_energy - initial_energy
        dynamics.is_divergent = not _is_energy_error_bounded(energy_error)
        if dynamics.is_divergent or not is_reversible:
            return -1.0
        state_weight = math.exp(min(-energy_error, 600.0))
        total_weight += state_weight
        if draw_uniform(dynamics) * total_weight < state_weight:
            _copy_state(dynamics, end, workspace.proposal)
        stack_index += 1
        _initialize_subtree(dynamics, workspace.stack[stack_index], end.momentum)
        subtree_size = 2
        while step_number % subtree_size == 0:
            stack_index, subtree_size = stack_index - 1, 2 * subtree_size
            if _merge_subtrees(
                dynamics, workspace, workspace.stack[stack_index], workspace.stack[stack_index + 1]
            ):
                return -1.0
    return total_weight


@inlined
def _run_nuts(
    dynamics: HamiltonianDynamics, current: IntegratorState, workspace: TrajectoryWorkspace, step_size: float
) -> None:
    """Run multinomial NUTS (Hoffman and Gelman 2014; Betancourt 2017), with a stack instead of recursion."""
    initial_energy = current.energy
    trajectory = workspace.stack[0]
    total_weight = 1.0
    direction = 1
    workspace.step_count = 0
    for i in range(2):
        _copy_state(dynamics, current, workspace.ends[i])
    _initialize_subtree(dynamics, trajectory, current.momentum)
    for doubling in range(workspace.max_doublings):
        if draw_uniform(dynamics) < 0.5:
            direction, trajectory.first_momentum, trajectory.last_momentum = (
                1 - direction,
                trajectory.last_momentum,
                trajectory.first_momentum,
            )
        subtree_weight = _build_subtree(
            dynamics,
            workspace,
            workspace.ends[direction],
            step_size if direction else -step_size,
            1 << doubling,
            initial_energy,
        )
        if subtree_weight < 0:
            break
        if draw_uniform(dynamics) * total_weight < subtree_weight:
            _copy_state(dynamics, workspace.proposal, current)
        total_weight += subtree_weight
        if _merge_subtrees(dynamics, workspace, trajectory, workspace.stack[1]):
            break
    dynamics.acceptance_rate /= workspace.step_count


@CompiledFunction
def run_transitions(
    dynamics: HamiltonianDynamics,
    current: IntegratorState,
    workspace: TrajectoryWorkspace,
    transition_count: int,
) -> float:
    """Run a batch of transitions, and return the number of gradients that they took.

    A row of `workspace.vectors` holds standard normal values for the momentum, and receives the draw. A row of
    `workspace.statistics` holds the step size and the step count of static HMC, or 0 for NUTS, and receives the
    fields of `HMCInfo`.
    """
    gradient_count = 0
    for index in range(transition_count):
        vector, statistics = (
            as_vector_pointer(workspace.vectors + index * dynamics.size),
            workspace.statistics + index * STATISTIC_COUNT,
        )
        step_count, step_size = int(statistics[STEP_COUNT_COLUMN]), statistics[STEP_SIZE_COLUMN]
        for i in range(dynamics.size // LANE_COUNT):
            as_vector_pointer(current.momentum)[i] = vector[i] * as_vector_pointer(workspace.active_mask)[i]
        _integrate_substeps(dynamics, current, 0.0, 0, 0)  # only sets the energy
        dynamics.acceptance_rate, dynamics.num_integration_steps, dynamics.is_divergent = 0.0, 0, False
        if step_count:
            _run_static_hmc(dynamics, current, workspace, step_size, step_count)
        else:
            _run_nuts(dynamics, current, workspace, step_size)
        for i in range(dynamics.size // LANE_COUNT):
            vector[i] = as_vector_pointer(current.position)[i]
        statistics[0], statistics[1] = float(dynamics.is_divergent), dynamics.acceptance_rate
        statistics[STEP_COUNT_COLUMN], statistics[4] = float(dynamics.num_integration_steps), current.energy
        gradient_count += dynamics.num_integration_steps
    return float(gradient_count)
