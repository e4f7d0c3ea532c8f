"""Converts a batch of the sampler's positions to the values that a fit stores."""

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled import replay
from longwise.compiled.cache import CompiledFunction
from longwise.compiled.memory import FloatPointer, IntPointer, Struct, call_indirect
from longwise.compiled.replay import TapeState
from longwise.inference.density.parameters import ParameterTransform


class ReportPlan(Struct):
    tape: TapeState
    run_tape_forward: int
    step_count: int
    input_count: int
    output_indices: IntPointer  # into the tape's values
    output_count: int


@CompiledFunction
def _replay_positions(
    plan: ReportPlan, positions: FloatPointer, position_size: int, outputs: FloatPointer, draw_count: int
) -> float:
    values = plan.tape.values
    for draw in range(draw_count):
        for i in range(plan.input_count):
            values[i] = positions[draw * position_size + i]
        call_indirect(plan.run_tape_forward, plan.tape, plan.step_count)
        for i in range(plan.output_count):
            outputs[draw * plan.output_count + i] = values[plan.output_indices[i]]
    return 0.0


class DrawReporter:
    def __init__(self, transform: ParameterTransform, tape: TapeState) -> None:
        (indices, steps), tape = transform.stored_values, tape.copy()
        tape.set_fields(steps=steps)
        self._plan = ReportPlan(
            tape=tape,
            run_tape_forward=replay.run_forward,
            step_count=len(steps),
            input_count=transform.input_count,
            output_indices=indices,
            output_count=len(indices),
        )

    def compute_values(self, positions: FloatArray) -> FloatArray:
        """Return a row for each of `positions`: the values of `list_parameters(design)`, then those under `mi()`."""
        outputs = np.empty((len(positions), self._plan.output_count))
        _replay_positions(self._plan, positions, positions.shape[1], outputs, len(positions))
        return outputs
