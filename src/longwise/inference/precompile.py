"""Chooses the functions that a second process compiles during a first fit."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from longwise.design import Design

_HMC, _KERNEL = f"{__package__}.hmc", f"{__package__}.density.kernel"
# HMC needs these for every model.
SAMPLER_FUNCTIONS = (
    f"{_HMC}.trajectory:run_transitions",
    f"{_HMC}.integrator:advance_state",
    f"{_HMC}.integrator:copy_state",
    f"{_KERNEL}.evaluate:evaluate_float64",
    "longwise.compiled.replay:run_backward",
    "longwise.compiled.replay:run_forward",
    f"{_KERNEL}.chunks:run_chunk",
)
_REVERSE_UPWARD_PASSES = (
    f"{_KERNEL}.levels:reverse_level_upward",
    f"{_KERNEL}.observations:reverse_batch_upward",
)
_REVERSE_DOWNWARD_PASSES = (
    f"{_KERNEL}.levels:reverse_level_downward",
    f"{_KERNEL}.observations:reverse_batch_downward",
)
_FORWARD_PASSES = (
    f"{_KERNEL}.observations:compute_batch_likelihood",
    f"{_KERNEL}.observations:run_batch_downward",
    f"{_KERNEL}.levels:run_level_downward",
    f"{_KERNEL}.levels:run_level_upward",
)


def list_background_functions(design: Design) -> list[str]:
    """Return the slowest functions, and then others in the reverse of the order in which building the chains needs them.

    So the two processes meet at a function that compiles quickly, wherever that is. A Gaussian model's gradient has
    its own kernel, which is compiled first, and needs no reverse pass.
    """
    from longwise.inference.density.sites import is_conjugate

    if all(map(is_conjugate, design.responses)):
        return [*SAMPLER_FUNCTIONS, *_FORWARD_PASSES]
    return [*_REVERSE_UPWARD_PASSES, *SAMPLER_FUNCTIONS, *_REVERSE_DOWNWARD_PASSES, *_FORWARD_PASSES]
