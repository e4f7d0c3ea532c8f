"""An HMC chain and its warm-up. Its results depend on iteration counts and its generator, never on the clock.

The chains of a fit each search for a mode from their own random point. Those that find the first chain's mode copy
its adaptation, and burn in from their own dispersed positions. Any other chain adapts by itself.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np

from longwise.arrays import FloatArray
from longwise.inference.hmc import initialization, metric
from longwise.inference.hmc.alternating import AlternatingKernel
from longwise.inference.hmc.fisher import estimate_fisher_covariance
from longwise.inference.hmc.kernel import HMCInfo, HMCKernel, HMCTarget
from longwise.inference.hmc.tuning import Tuning, is_autocorrelated

# A posterior is large if it has this dimension and a `gradient_cost` of `_GRADIENT_COST_THRESHOLD`. It then has much
# data and is nearly Gaussian, and its warm-up is short.
_MIN_LARGE_DIMENSION = 5000
# A large posterior's chain alternates if its latent coordinates form this many blocks, counted by Kish's formula.
# Joint HMC mixes better for each draw, but its steps grow with the fourth root of that count.
_MIN_BLOCK_COUNT = 2000
# NUTS replaces static HMC if a dense coordinate's lag-1 autocorrelation exceeds these: in a large posterior or under
# the initial metric, and under the adapted one.
_MAX_INITIAL_AUTOCORRELATION, _MAX_ADAPTED_AUTOCORRELATION = 0.85, 0.6
# Above this `dense_size` NUTS takes several times the gradients, and the initial metric is nearly always poor in some
# coordinate. So only the adapted metric is tested, against the first threshold.
_MAX_SMALL_DENSE_SIZE = 250
_DIVERGENCE_STEP_FACTOR = 0.5
# The largest norm of the float32 gradient's error. Rounding errors are independent between steps, so this adds
# little to a trajectory's energy error.
_MAX_SURROGATE_ERROR = 0.1

_GAUSSIAN_WINDOWS = 4, 8, 16, 32
_FIRST_WINDOW, _SECOND_WINDOW, _THIRD_WINDOW, _LAST_WINDOW, _BURN_IN = 12, 40, 30, 20, 16
# These windows grow by up to `_MAX_WINDOW_SCALE` as `gradient_cost` falls below `_GRADIENT_COST_THRESHOLD`.
_MAX_WINDOW_SCALE, _GRADIENT_COST_THRESHOLD = 5, 1e6
# Where static HMC is enough, its draws are nearly independent, and the windows have this scale.
_STATIC_WINDOW_SCALE = 2
# A large posterior's trajectories are not subdivided, so a follower's step size needs longer to recover from its start.
_LARGE_BURN_IN_SCALE = 2


class _WarmUpTask(NamedTuple):
    run: Callable[[], object]
    cost: float = 0.1  # in transitions, for estimating the remaining time


@dataclass
class _WarmUpState:
    """With the tuning's `is_large`, this determines the schedule. A change never alters the completed tasks."""

    task_index: int = 0  # the number of completed tasks
    window_draw_count: int = 0
    is_follower: bool = False  # whether the adaptation was copied from another chain
    rejected_window: int = 0  # the number of the window in which static HMC was rejected, or 0


class HamiltonianChain:
    statistic_names: tuple[str, ...] = HMCInfo._fields
    can_share_adaptation = True

    def __init__(self, target: HMCTarget, rng: np.random.Generator) -> None:
        self.target, self._rng, self.kernel = target, rng, HMCKernel(target, rng)
        dimension = int(target.active_mask.sum()) + target.residual_count
        self._has_large_dimension = dimension >= _MIN_LARGE_DIMENSION
        is_large = self._has_large_dimension and target.gradient_cost >= _GRADIENT_COST_THRESHOLD
        self._alternating_kernel = self._make_alternating_kernel() if is_large else None
        self._tuning = Tuning(is_large, is_static=is_large, is_alternating=bool(self._alternating_kernel))
        self._warm_up = _WarmUpState()
        self._window_scale = min(max(_GRADIENT_COST_THRESHOLD / target.gradient_cost, 1), _MAX_WINDOW_SCALE)
        self._hessian: FloatArray = np.eye(self.kernel.dense_size)
        self._mode = np.zeros(self.kernel.dense_size)  # of the unadapted density, with the latents at 0
        self._history: list[FloatArray] = []  # each warm-up draw's dense position and gradient
        # The sums of the gradients and of their squares, over the current window.
        self._gradient_sums = np.zeros((2, len(self.kernel.gradient)))
        self._update_schedule()

    def _make_alternating_kernel(self) -> AlternatingKernel | None:
        if blocks := self.target.find_latent_blocks():
            sizes = np.bincount(blocks.block_index, minlength=blocks.block_count)[: blocks.block_count]
            if sizes.any() and sizes.sum() ** 2 >= _MIN_BLOCK_COUNT * sizes @ sizes:
                return AlternatingKernel(self.kernel, blocks, self._rng)
        return None

    @property
    def _active_alternating_kernel(self) -> AlternatingKernel | None:
        return self._alternating_kernel if self._tuning.is_alternating else None

    def _update_schedule(self) -> None:
        self._tasks = (
            self._list_burn_in_tasks() if self._warm_up.is_follower else self._list_adaptation_tasks()
        )
        self._cumulative_cost = list(accumulate(map(attrgetter("cost"), self._tasks), initial=0.0))

    def _list_window_tasks(self, draw_count: float, *after_each: Callable[[], None]) -> list[_WarmUpTask]:
        return [_WarmUpTask(self._adapt_step_size, 1), *map(_WarmUpTask, after_each)] * round(draw_count)

    def _list_initialization_tasks(self) -> list[_WarmUpTask]:
        """During optimisation the sites are fitted to standard normal values of the latent coordinates."""
        tasks = [_WarmUpTask(self._initialize_position, 3)]
        for draw_count in _GAUSSIAN_WINDOWS if self.target.is_adaptive else ():
            tasks += [
                _WarmUpTask(partial(initialization.maximize_lbfgs, self.kernel, 15), 2),
                *[_WarmUpTask(self._accumulate_gaussian_draw)] * draw_count,
                _WarmUpTask(partial(self._update_sites, is_stationary=False)),
            ]
        return [
            *tasks,
            _WarmUpTask(partial(initialization.maximize_lbfgs, self.kernel, 200), 3),
            _WarmUpTask(self._search_modes),
            _WarmUpTask(self._update_hessian, self.kernel.dense_size / 10),
            _WarmUpTask(self._disperse_position),
        ]

    def _list_adaptation_tasks(self) -> list[_WarmUpTask]:
        """List the optimisation, three adaptation windows, then a window for the step size alone.

        Unless the posterior is large, the first window runs NUTS, and the next two try static HMC. If one of those
        rejects it, that window is repeated with NUTS, and it and the later ones have their full scale.
        """
        is_large, rejected_window = self._tuning.is_large, self._warm_up.rejected_window
        prefers_static = is_large or self.kernel.dense_size > _MAX_SMALL_DENSE_SIZE
        scale: float = 1 if is_large else _STATIC_WINDOW_SCALE
        record, fit_metric = (self._record_draw, self._accumulate_draw), _WarmUpTask(self._fit_metric)
        tasks = self._list_initialization_tasks()
        tasks += self._list_window_tasks(_FIRST_WINDOW * scale, self._try_all_involutions, *record)
        tasks += [_WarmUpTask(partial(self._update_sites, is_stationary=False)), fit_metric]
        tasks += [
            _WarmUpTask(self._start_static_window),
            *self._list_window_tasks(_SECOND_WINDOW * scale, *record),
        ]
        if not prefers_static:
            tasks += [_WarmUpTask(partial(self._select_algorithm, 2, _MAX_INITIAL_AUTOCORRELATION))]
            if rejected_window == 2:
                scale = self._window_scale
                tasks += [fit_metric, *self._list_window_tasks(_SECOND_WINDOW * scale, *record)]
        tasks += [
            _WarmUpTask(self._reparameterize),
            _WarmUpTask(partial(self._update_sites, is_stationary=True)),
        ]
        tasks += [_WarmUpTask(self._update_hessian, self.kernel.dense_size / 10), fit_metric]
        tasks += self._list_window_tasks(_THIRD_WINDOW * scale, self._record_draw)
        threshold = _MAX_INITIAL_AUTOCORRELATION if prefers_static else _MAX_ADAPTED_AUTOCORRELATION
        tasks += [_WarmUpTask(partial(self._select_algorithm, 3, threshold)), fit_metric]
        if rejected_window == 3 and not is_large:
            scale = self._window_scale
            tasks += [*self._list_window_tasks(_THIRD_WINDOW * scale, self._record_draw), fit_metric]
        return [*tasks, *self._list_window_tasks(_LAST_WINDOW * scale), _WarmUpTask(self._finish_warm_up)]

    def _list_burn_in_tasks(self) -> list[_WarmUpTask]:
        scale = self._window_scale if self._warm_up.rejected_window else 1
        if self._tuning.is_large:
            scale = _LARGE_BURN_IN_SCALE
        return [
            _WarmUpTask(self._initialize_position, 3),
            _WarmUpTask(self._start_burn_in),
            *[_WarmUpTask(self._run_burn_in_transition, 1)] * round(_BURN_IN * scale),
            _WarmUpTask(self._finish_warm_up),
        ]

    @property
    def warm_up_progress(self) -> tuple[float, float]:
        return self._cumulative_cost[self._warm_up.task_index], self._cumulative_cost[-1]

    def run_warm_up_step(self) -> None:
        self._tasks[self._warm_up.task_index].run()
        self._warm_up.task_index += 1

    def run_transitions(self, count: int) -> tuple[FloatArray, FloatArray]:
        """Try the involutions once, then return the result of `HMCKernel.run_transitions`."""
        self.kernel.try_involutions()
        tuning, alternating_kernel = self._tuning, self._active_alternating_kernel
        if not alternating_kernel:
            return tuning.run_transitions(self.kernel, self._rng, count)
        positions, statistics = np.empty((count, len(self.kernel.position))), []
        for position in positions:
            statistics.append(
                alternating_kernel.run_transition(tuning.step_size, use_surrogate=tuning.use_surrogate)
            )
            position[:] = self.kernel.position
        return positions, np.array(statistics, float)

    def reduce_step_size(self) -> None:
        self._tuning.step_size = _DIVERGENCE_STEP_FACTOR * min(self._tuning.step_size, 1)
        self._tuning.use_surrogate = False
        if alternating_kernel := self._active_alternating_kernel:
            alternating_kernel.latent_step_size *= _DIVERGENCE_STEP_FACTOR

    def follow_leader(self, leader: Self) -> None:
        """Start the warm-up. If this chain finds the mode that `leader` found, copy its completed adaptation."""
        self.run_warm_up_step()
        if initialization.is_same_mode(self.kernel, self._mode, leader._mode):
            self._restore_arrays({name: array.copy() for name, array in leader._get_arrays().items()})
            self._tuning = replace(leader._tuning)
            self._warm_up = replace(leader._warm_up, task_index=1, is_follower=True)
            self._update_schedule()

    def _initialize_position(self) -> None:
        initialization.initialize_position(self.kernel)
        self._mode[:] = initialization.find_laplace_mode(self.kernel)

    def _search_modes(self) -> None:
        if self.kernel.try_involutions(is_exhaustive=True):
            initialization.maximize_lbfgs(self.kernel, 200)

    def _try_all_involutions(self) -> None:
        self.kernel.try_involutions(is_exhaustive=True)

    def _reparameterize(self) -> None:
        """Adapt the dense coordinates to the recorded draws, the last of which is the current position."""
        history = np.array(self._history)
        self.target.reparameterize(history[:, 0], history[:, 1])
        self._history = list(history)
        self.kernel.position[: self.kernel.dense_size] = history[-1, 0]
        self.kernel.evaluate_density()

    def _accumulate_gaussian_draw(self) -> None:
        position = self.kernel.position.copy()
        self.kernel.sample_standard_normal(position)
        position[: self.kernel.dense_size] = self.kernel.position[: self.kernel.dense_size]
        self.target.accumulate_draw(position)

    def _accumulate_draw(self) -> None:
        if self.target.is_adaptive:
            self.target.accumulate_draw(self.kernel.position)

    def _update_sites(self, is_stationary: bool) -> None:
        self._tuning.restart_adaptation()
        if self.target.is_adaptive:
            previous_log_density = self.kernel.evaluate_density()
            self.target.update_sites(is_stationary)
            initialization.shrink_latents(self.kernel, previous_log_density)

    def _update_hessian(self) -> None:
        self._hessian = metric.compute_negative_hessian(self.kernel)

    def _disperse_position(self) -> None:
        self.kernel.cholesky_factor[:] = metric.compute_cholesky_factor(np.linalg.inv(self._hessian))
        initialization.disperse_position(self.kernel, self._rng)
        if alternating_kernel := self._active_alternating_kernel:
            alternating_kernel.fit_metric(self._hessian)
        self._select_surrogate()

    def _start_burn_in(self) -> None:
        """Replace the leader's draw by one with new latent coordinates and twice the dense ones' covariance."""
        initialization.resample_latents(self.kernel)
        initialization.disperse_position(self.kernel, self._rng)
        self._tuning.restart_adaptation()

    def _run_burn_in_transition(self) -> None:
        """The step size adapts, so that the chain can leave a stiff initial position. Its mean stays the leader's."""
        mean_log_step_size = self._tuning.mean_log_step_size
        self._adapt_step_size()
        self._tuning.mean_log_step_size = mean_log_step_size

    def _select_surrogate(self) -> None:
        self._tuning.use_surrogate = (
            self._has_large_dimension
            and self._tuning.is_static
            and self.kernel.compute_surrogate_error() < _MAX_SURROGATE_ERROR
        )

    def _adapt_step_size(self) -> None:
        self.kernel.try_involutions()
        tuning = self._tuning
        if alternating_kernel := self._active_alternating_kernel:
            info = alternating_kernel.run_transition(
                tuning.step_size, use_surrogate=tuning.use_surrogate, is_adapting=True
            )
        else:
            info = tuning.run_adaptation_transition(self.kernel, self._rng)
        tuning.adapt_step_size(info)

    def _record_draw(self) -> None:
        kernel = self.kernel
        if self._tuning.is_alternating:
            kernel.evaluate_density()
        self._history.append(
            np.array([kernel.position[: kernel.dense_size], kernel.gradient[: kernel.dense_size]])
        )
        self._gradient_sums[0] += kernel.gradient
        self._gradient_sums[1] += kernel.gradient * kernel.gradient
        self._warm_up.window_draw_count += 1

    def _start_static_window(self) -> None:
        self._history, self._tuning.is_static = [], True

    def _fit_metric(self) -> None:
        kernel, tuning, draw_count = self.kernel, self._tuning, self._warm_up.window_draw_count
        mean, mean_square = self._gradient_sums / draw_count
        kernel.scales[:] = metric.compute_diagonal_scales(mean_square - mean * mean, draw_count)
        positions, gradients = np.array(self._history).transpose(1, 0, 2)
        if tuning.is_large or self._warm_up.rejected_window:
            inverse_mass_matrix = metric.estimate_inverse_mass_matrix(
                self._hessian, positions, gradients, self.target.coordinate_kinds, tuning.is_static
            )
        else:
            inverse_mass_matrix = estimate_fisher_covariance(self._hessian, positions, gradients)
        kernel.cholesky_factor[:] = metric.compute_cholesky_factor(inverse_mass_matrix)
        if alternating_kernel := self._active_alternating_kernel:
            precision = metric.estimate_conditional_precision(self._hessian, gradients)
            alternating_kernel.fit_metric(precision, positions + np.linalg.solve(precision, gradients.T).T)
        self._gradient_sums[:], self._warm_up.window_draw_count = 0, 0
        self._select_surrogate()

    def _select_algorithm(self, window: int, max_autocorrelation: float) -> None:
        recorded_count = len(self._history) if self._tuning.is_large else self._warm_up.window_draw_count
        positions = np.array(self._history[-recorded_count:])[:, 0]
        if self._tuning.is_static and is_autocorrelated(positions, max_autocorrelation):
            if self._tuning.is_alternating:
                self._tuning.stop_alternating()
            self._tuning.is_static, self._warm_up.rejected_window = False, window
            self._update_schedule()
        # Static HMC's acceptance rate is too noisy to set the step size from the last window alone.
        if not self._tuning.is_static:
            self._tuning.restart_adaptation()

    def _finish_warm_up(self) -> None:
        self._tuning.finish_adaptation()
        self._history = []

    def _get_own_arrays(self) -> dict[str, FloatArray]:
        return (self._alternating_kernel.get_arrays() if self._alternating_kernel else {}) | {
            "hessian": self._hessian,
            "mode": self._mode,
            "gradient_sums": self._gradient_sums,
            "position": self.kernel.position,
            "factor": self.kernel.cholesky_factor,
            "scales": self.kernel.scales,
        }

    def _get_arrays(self) -> dict[str, np.ndarray]:
        return self.target.get_state() | self._get_own_arrays()

    def _restore_arrays(self, state: Mapping[str, np.ndarray]) -> None:
        for name, array in self._get_own_arrays().items():
            array[:] = state[name]
        self.target.restore_state(state)
        self.kernel.evaluate_density()

    def get_state(self) -> dict[str, np.ndarray]:
        scalars = {"tuning": asdict(self._tuning), "warm_up": asdict(self._warm_up)}
        numbers = json.dumps(scalars | {"generator": self._rng.bit_generator.state})
        return self._get_arrays() | {"history": np.array(self._history), "numbers": np.array(numbers)}

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        scalars = json.loads(str(state["numbers"]))
        self._tuning, self._warm_up = Tuning(**scalars["tuning"]), _WarmUpState(**scalars["warm_up"])
        self._rng.bit_generator.state, self._history = scalars["generator"], list(state["history"])
        self._restore_arrays(state)
        self._update_schedule()
