"""Runs all passes over one chunk of tiles."""

from longwise.compiled.cache import CompiledFunction
from longwise.compiled.memory import as_float_pointer, call_indirect
from longwise.compiled.simd import reduce_sum
from longwise.inference.density.kernel.structs import DensityState, KernelWorker


@CompiledFunction
def run_chunk(state: DensityState, worker: KernelWorker, chunk_index: int) -> float:
    """Accumulate into the chunk's row of `chunk_results`, so that the result is independent of the thread."""
    program, read_plan, workspace = state.program, state.read_plan, as_float_pointer(worker.workspace)
    passes, chunk_result = program.passes, state.chunk_results + chunk_index * (program.parameter_count + 1)
    worker.parameters, worker.parameters_bar = state.tape.values + program.parameter_offset, chunk_result
    worker.z, worker.z_bar = state.z, state.z_bar
    for i in range(program.parameter_count + 1):
        chunk_result[i] = 0.0
    for i in range(program.lanewise_parameter_count):
        worker.lanewise_parameters_bar[i] = 0.0
    starts = program.chunk_starts + chunk_index
    for tile in range(max(starts[0], state.first_tile), min(starts[1], state.tile_stop)):
        for i in range(program.forward_pass_count if state.is_reading else program.pass_count):
            chunk_result[program.parameter_count] += call_indirect(
                passes[i].function, passes[i].struct, worker, tile
            )
        if state.is_reading:
            for i in range(read_plan.tile_starts[tile], read_plan.tile_starts[tile + 1]):
                read_plan.output[read_plan.output_indices[i]] = workspace[read_plan.source_addresses[i]]
    for i in range(program.lanewise_parameter_count):
        chunk_result[i] += reduce_sum(worker.lanewise_parameters_bar[i])
    return 0.0
