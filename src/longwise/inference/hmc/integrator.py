"""The symplectic integrator, with a dense metric on the first `dense_size` coordinates and a diagonal one after.

Momenta are standard normal. The velocity is `cholesky_factor @ momentum` in the dense coordinates and `scales *
momentum` in the latent ones. The latent coordinates are nearly standard normal, so that part of their dynamics is
integrated exactly, as a rotation, and only the rest causes energy error (split HMC: Shahbaba, Lan, Johnson and Neal
2014). Vectors are padded to a multiple of `LANE_COUNT`.
"""

import math

from longwise.compiled.cache import CompiledFunction, inlined
from longwise.compiled.matrices import dot
from longwise.compiled.memory import FloatPointer, Struct, as_vector_pointer, call_indirect
from longwise.compiled.simd import LANE_COUNT, reduce_sum

DIVERGENCE_THRESHOLD = 1000.0
# Most of a leapfrog trajectory's energy error depends on its two endpoints alone, and shorter steps there cancel it
# (processing: Blanes, Calvo, Casas and Sanz-Serna 2021). The trajectory stays symmetric and needs no more
# gradients.
MIN_PROCESSED_STEPS, END_DRIFT = 3, 0.7
_END_KICK = END_DRIFT / 2 - 1 / (16 * END_DRIFT)


class IntegratorState(Struct):
    position: FloatPointer
    momentum: FloatPointer
    gradient: FloatPointer
    log_density: float
    energy: float  # as of the last `advance_state`


class HamiltonianDynamics(Struct):
    density_function: int  # the address of a function (context, position, gradient) -> log density
    surrogate_function: int  # `density_function` or an approximation to it, for a trajectory's interior
    context: int
    size: int
    dense_size: int
    cholesky_factor: FloatPointer  # of the dense inverse mass matrix; lower triangular
    row_stride: int
    scales: FloatPointer
    uniform_function: int  # the address of the generator's `next_double`
    rng_state: int
    # The addresses of `copy_state` and `advance_state`. Inlining them at every call takes ten times as long to compile.
    copy_function: int
    advance_function: int
    # The statistics of the last transition.
    acceptance_rate: float
    num_integration_steps: int
    is_divergent: bool


@inlined
def draw_uniform(dynamics: HamiltonianDynamics) -> float:
    return call_indirect(dynamics.uniform_function, dynamics.rng_state)


@CompiledFunction
def copy_state(dynamics: HamiltonianDynamics, source: IntegratorState, target: IntegratorState) -> float:
    for i in range(dynamics.size // LANE_COUNT):
        as_vector_pointer(target.position)[i] = as_vector_pointer(source.position)[i]
        as_vector_pointer(target.momentum)[i] = as_vector_pointer(source.momentum)[i]
        as_vector_pointer(target.gradient)[i] = as_vector_pointer(source.gradient)[i]
    target.log_density, target.energy = source.log_density, source.energy
    return 0.0


@inlined
def _kick_and_drift(
    dynamics: HamiltonianDynamics,
    state: IntegratorState,
    kick: float,
    drift: float,
    dense_kick: float,
    dense_drift: float,
) -> None:
    position, momentum, gradient = state.position, state.momentum, state.gradient
    momentum_vectors = as_vector_pointer(momentum)
    for i in range(dynamics.dense_size):
        row = as_vector_pointer(dynamics.cholesky_factor + i * dynamics.row_stride)
        impulse = dense_kick * gradient[i]
        for j in range(i // LANE_COUNT + 1):
            momentum_vectors[j] += row[j] * impulse
    for i in range(dynamics.dense_size if drift else 0):
        row = as_vector_pointer(dynamics.cholesky_factor + i * dynamics.row_stride)
        position[i] += dense_drift * reduce_sum(dot(row, momentum_vectors, 0, i // LANE_COUNT + 1))
    scales, half_angle_tangent = dynamics.scales, math.tan(drift / 2)
    for i in range(dynamics.dense_size, dynamics.size):
        tangent = scales[i] * half_angle_tangent
        sine = 2 * tangent / (1 + tangent * tangent)
        kicked_momentum = momentum[i] + kick * scales[i] * (gradient[i] + position[i])
        momentum[i] = kicked_momentum - sine * (position[i] + tangent * kicked_momentum)
        position[i] += sine * (kicked_momentum - tangent * position[i])


@CompiledFunction
def advance_state(
    dynamics: HamiltonianDynamics,
    state: IntegratorState,
    step_size: float,
    step_count: int,
    substep_count: int,
) -> float:
    """Run `substep_count` trajectories of `step_count` steps of `step_size / substep_count`, and return the energy.

    Stop early at a non-finite log density, whose energy is invalid.

    Only a trajectory's two endpoints need the exact density. Between them, any surrogate gradient that depends on the
    position alone keeps it reversible and volume-preserving.

    Two steps are too few for processing. Their dense kicks and drifts are instead scaled to form a rotation by
    `step_size` under a standard normal density with any mean, so only a departure from that causes energy error.
    """
    step_size /= max(substep_count, 1)
    kick_size = 2 * math.tan(step_size / 2) if step_count == 2 else step_size
    drift_size = math.sin(step_size) if step_count == 2 else step_size
    end_drift, end_kick = (END_DRIFT, _END_KICK) if step_count >= MIN_PROCESSED_STEPS else (1.0, 0.5)
    dynamics.num_integration_steps += substep_count * step_count
    for stage in range(substep_count * (step_count + 1)):
        i = stage % (step_count + 1)
        distance_to_end = min(i, step_count - i)
        kick = (
            end_kick if distance_to_end == 0 else end_drift + 0.5 - end_kick if distance_to_end == 1 else 1.0
        )
        drift = 0.0 if i == step_count else end_drift if i == 0 or i == step_count - 1 else 1.0
        _kick_and_drift(
            dynamics, state, step_size * kick, step_size * drift, kick_size * kick, drift_size * drift
        )
        if i < step_count:
            density_function = (
                dynamics.density_function if i == step_count - 1 else dynamics.surrogate_function
            )
            state.log_density = call_indirect(
                density_function, dynamics.context, state.position, state.gradient
            )
            if state.log_density - state.log_density != 0:
                break
    momentum = as_vector_pointer(state.momentum)
    state.energy = (
        0.5 * reduce_sum(dot(momentum, momentum, 0, dynamics.size // LANE_COUNT)) - state.log_density
    )
    return state.energy
