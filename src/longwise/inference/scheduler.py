"""Schedules chains on threads, in time slices short enough for progress reports, checkpoints and interrupts."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import cycle, islice
from threading import Event

from longwise.inference.chain_runner import ChainRunner

_SLICE_SECONDS = 0.2
_POLL_INTERVAL_SECONDS = 0.001
_MAX_WORKERS_PER_CHAIN = 7


class ChainScheduler:
    def __init__(self, pool: ThreadPoolExecutor, thread_count: int) -> None:
        self._pool, self._thread_count = pool, thread_count

    def advance(self, runners: list[ChainRunner], draw_count: int, should_pause: Callable[[], bool]) -> None:
        """Run until each of `runners` has `draw_count` draws, or `should_pause`, called after each slice, returns True.

        No chain is running when this returns or raises.
        """
        waiting, is_pausing = [runner for runner in runners if not runner.has_draws(draw_count)], False
        running: dict[Future[None], ChainRunner] = {}
        try:
            while running or (waiting and not is_pausing):
                while waiting and not is_pausing and len(running) < self._thread_count:
                    waiting.sort(key=lambda runner: runner.completed_cost)  # so that all finish together
                    runner = waiting.pop(0)
                    # This is set before submission, so that an interrupt never checkpoints a running chain.
                    runner.is_running = True
                    running[self._pool.submit(runner.advance, draw_count, _SLICE_SECONDS)] = runner
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    future.result()
                    runner = running.pop(future)
                    waiting += [] if runner.has_draws(draw_count) else [runner]
                is_pausing = should_pause() or is_pausing
        finally:
            wait(running)


class InlineScheduler:
    """Runs the chains on the calling thread, so an interrupt can stop a chain in the middle of a step."""

    def advance(self, runners: list[ChainRunner], draw_count: int, should_pause: Callable[[], bool]) -> None:
        while waiting := [runner for runner in runners if not runner.has_draws(draw_count)]:
            min(waiting, key=lambda runner: runner.completed_cost).advance(draw_count, _SLICE_SECONDS)
            if should_pause():
                return


type Scheduler = ChainScheduler | InlineScheduler


def _run_worker(runner: ChainRunner, worker: Callable[[], object], stop_event: Event) -> None:
    while not stop_event.is_set():
        worker() if runner.is_running else time.sleep(_POLL_INTERVAL_SECONDS)


@contextmanager
def open_scheduler(
    runners: list[ChainRunner], thread_count: int, *, has_checkpoints: bool
) -> Iterator[Scheduler]:
    """Yield a scheduler. Threads in excess of one for each chain compute chunks of the chains' gradients."""
    if thread_count == 1 and not has_checkpoints:
        yield InlineScheduler()
        return
    worker_count = min(max(thread_count - len(runners), 0), _MAX_WORKERS_PER_CHAIN * len(runners))
    stop_event = Event()
    with ThreadPoolExecutor(thread_count, "longwise") as pool:
        try:
            for runner in islice(cycle(runners), worker_count):
                if worker := runner.chain.make_worker():
                    pool.submit(_run_worker, runner, worker, stop_event)
            yield ChainScheduler(pool, min(thread_count, len(runners)))
        finally:
            stop_event.set()
