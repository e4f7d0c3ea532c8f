"""Builds a family's compiled kernels from its log density and its log tail."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from longwise.compiled.cache import CompiledFunction
from longwise.families.buffers import LikelihoodBuffers
from longwise.families.intervals import (
    IntervalProbabilityFunction,
    compute_interval_probability,
    evaluate_interval_blocks,
)
from longwise.families.terms import KernelSignature, LogDensityFunction, LogTailFunction, evaluate_blocks


class KernelPair(NamedTuple):
    unbounded: CompiledFunction
    bounded: CompiledFunction | None  # for censored or truncated observations


@dataclass(frozen=True)
class KernelSource:
    log_density: LogDensityFunction
    log_tail: LogTailFunction | None = None
    predictor_count: int = 1
    parameter_count: int = 0
    column_count: int = 1  # of `Family.build_kernel_data`
    interval_probability: IntervalProbabilityFunction = compute_interval_probability

    def build_kernels(self, *, has_dispersion: bool = False) -> KernelPair:
        """With `has_dispersion`, the first parameter is the exponential of an additional, last predictor."""
        log_density, log_tail, interval_probability = (
            self.log_density,
            self.log_tail,
            self.interval_probability,
        )
        predictor_count, parameter_count, column_count = (
            self.predictor_count,
            self.parameter_count,
            self.column_count,
        )

        def evaluate_unbounded(buffers: LikelihoodBuffers) -> float:
            signature = KernelSignature(predictor_count, parameter_count, has_dispersion)
            return evaluate_blocks(buffers, log_density, signature, column_count)

        def evaluate_bounded(buffers: LikelihoodBuffers) -> float:
            signature = KernelSignature(predictor_count, parameter_count, has_dispersion)
            return evaluate_interval_blocks(buffers, log_density, interval_probability, log_tail, signature)  # type: ignore[arg-type]

        def wrap_closure(closure: Callable[[LikelihoodBuffers], float]) -> CompiledFunction:
            # The checked build's errors identify a function by its qualified name.
            module_name = log_density.__module__.rpartition(".")[2]
            suffix = "_with_dispersion" * has_dispersion
            closure.__qualname__ = f"{module_name}.{log_density.__name__}.{closure.__name__}{suffix}"
            return CompiledFunction(closure)

        return KernelPair(
            wrap_closure(evaluate_unbounded), wrap_closure(evaluate_bounded) if log_tail else None
        )
