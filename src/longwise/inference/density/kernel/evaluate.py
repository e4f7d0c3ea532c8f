"""Evaluates the log density and its gradient: the tape forward, the chunks of tiles, then the tape backward."""

from longwise.compiled.cache import CompiledFunction, inlined, kernel
from longwise.compiled.memory import (
    FloatPointer,
    as_vector_pointer,
    atomic_add,
    atomic_read,
    atomic_write,
    call_indirect,
)
from longwise.inference.density.kernel.structs import DensityState, KernelWorker

# The indices of the two counters are 8 words apart, so that they are on different cache lines.
_UNCLAIMED_INDEX, _UNFINISHED_INDEX, COUNTERS_SIZE = 0, 8, 16
MAX_SPIN_COUNT = 2_000_000


@inlined
def _run_unclaimed_chunks(state: DensityState, worker: KernelWorker) -> None:
    while True:
        chunk_index = atomic_add(state.counters + _UNCLAIMED_INDEX, -1) - 1
        if chunk_index < 0:
            return
        call_indirect(state.program.run_chunk, state, worker, chunk_index)
        atomic_add(state.counters + _UNFINISHED_INDEX, -1)


@CompiledFunction
def run_worker_loop(state: DensityState, worker: KernelWorker) -> float:
    """Run chunks as they become available. Return after `MAX_SPIN_COUNT` idle polls (about a millisecond)."""
    spin_count = 0
    while spin_count < MAX_SPIN_COUNT:
        spin_count += 1
        if atomic_read(state.counters + _UNCLAIMED_INDEX) > 0:
            _run_unclaimed_chunks(state, worker)
            spin_count = 0
    return 0.0


@kernel
def _evaluate_program(state: DensityState, position: FloatPointer, gradient: FloatPointer) -> float:
    """Run `state.program`, write `gradient`, and return the log density.

    The tape's inputs are its first `input_count` values. Chunk results are summed in index order.
    """
    program, tape, counters = state.program, state.tape, state.counters
    values, adjoints, parameter_count = tape.values, tape.adjoints, program.parameter_count
    for i in range(program.input_count):
        values[i] = position[i]
    call_indirect(program.run_tape_forward, tape, program.step_count)
    if not state.is_collapsed:
        state.z = as_vector_pointer(position + program.latent_start)
        state.z_bar = as_vector_pointer(gradient + program.latent_start)

    atomic_write(counters + _UNFINISHED_INDEX, program.chunk_count)
    atomic_write(counters + _UNCLAIMED_INDEX, program.chunk_count)
    _run_unclaimed_chunks(state, state.worker)
    for i in range(program.tape_size):
        adjoints[i] = 0.0
    while atomic_read(counters + _UNFINISHED_INDEX) > 0:
        pass

    log_density, parameters_bar = values[program.log_prior_offset], adjoints + program.parameter_offset
    adjoints[program.log_prior_offset] = 1.0
    for chunk_index in range(program.chunk_count):
        chunk_result = state.chunk_results + chunk_index * (parameter_count + 1)
        log_density += chunk_result[parameter_count]
        for i in range(parameter_count):
            parameters_bar[i] += chunk_result[i]
    call_indirect(program.run_tape_backward, tape, program.step_count)
    for i in range(program.input_count):
        gradient[i] = adjoints[i]
    return log_density


@CompiledFunction
def evaluate_float64(state: DensityState, position: FloatPointer, gradient: FloatPointer) -> float:
    """Return the log density at `position`, up to a constant, and write its gradient."""
    state.program = state.float64_program
    return _evaluate_program(state, position, gradient)


@CompiledFunction
def evaluate_float32(state: DensityState, position: FloatPointer, gradient: FloatPointer) -> float:
    """Evaluate as `evaluate_float64` does, with the workspace and the data columns in single precision."""
    state.program = state.float32_program
    return _evaluate_program(state, position, gradient)
