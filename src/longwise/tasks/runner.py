"""Runs indexed tasks on any executor, checkpoints the finished ones, and returns their records in index order.

A task's record depends only on its index, because its random numbers come from `make_task_rng(seed, index)`.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from longwise.errors import LongwiseError
from longwise.inference.run import Progress
from longwise.storage.checkpoints import RunCheckpoint, TaskRecord
from longwise.tasks.workers import TaskQueue, WorkerOptions

Task = Callable[[int], Mapping[str, Any]]
ERROR_KEY = "error"  # the only key in the record of a task that raised
_MAX_SUBMITTED_TASKS = 1_000
_CHECKPOINT_INTERVAL_SECONDS = 2.0


def make_task_rng(seed: int, *key: int) -> np.random.Generator:
    """Return a generator whose stream is independent for each `key`."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def run_tasks(
    task: Task,
    task_count: int,
    workers: WorkerOptions | None = None,
    *,
    prepare: Callable[[], object] | None = None,
    checkpoint: RunCheckpoint | None = None,
    progress: Callable[[Progress], None] | None = None,
    noun: str = "fits",
) -> list[TaskRecord]:
    """Return the records of `task(0)` to `task(task_count - 1)`.

    Each task returns a mapping of numbers, strings and arrays; arrays are converted to lists. A task that raises
    has the record `{ERROR_KEY: message}`, which the caller must count and report. `prepare` runs in this process
    before any worker starts, to fill the compilation cache; its exceptions propagate. `noun` names the tasks in
    progress messages.
    """
    records = checkpoint.load_records() if checkpoint else {}
    pending_indices = [index for index in range(task_count) if index not in records]
    if pending_indices:
        with threadpool_limits(1):
            if prepare:
                prepare()
            with (workers or WorkerOptions()).open_queue(
                partial(_run_task, task), len(pending_indices)
            ) as queue:
                batches = (
                    _run_on_queue(queue, pending_indices) if queue else _run_in_process(task, pending_indices)
                )
                _collect_records(
                    batches, records, checkpoint, _ProgressTracker(task_count, len(records), noun, progress)
                )
    return [records[index] for index in range(task_count)]


def _run_task(task: Task, index: int) -> str:
    """Return the record as JSON, so that it is identical whether it is local, remote or loaded from a checkpoint."""
    try:
        record = task(index)
    except MemoryError, OSError, ImportError:
        raise  # an error of the environment, which is not recorded as a task failure
    except LongwiseError as error:
        record = {ERROR_KEY: str(error)}
    except Exception as error:
        record = {ERROR_KEY: f"{type(error).__name__}: {error}"}
    return json.dumps(record, default=lambda array: array.tolist())


def _run_in_process(task: Task, indices: list[int]) -> Iterator[dict[int, str]]:
    for index in indices:
        yield {index: _run_task(task, index)}


def _run_on_queue(queue: TaskQueue, indices: list[int]) -> Iterator[dict[int, str]]:
    """Yield the newly finished records by index, at least every `_CHECKPOINT_INTERVAL_SECONDS`."""
    pending_indices, running_tasks = iter(indices), dict[Future[str], int]()
    try:
        while True:
            for index in islice(pending_indices, _MAX_SUBMITTED_TASKS - len(running_tasks)):
                running_tasks[queue.submit(index)] = index
            if not running_tasks:
                return
            completed = wait(running_tasks, _CHECKPOINT_INTERVAL_SECONDS, FIRST_COMPLETED).done
            if not completed:
                queue.check_workers()
            succeeded = [
                future for future in completed if not future.cancelled() and future.exception() is None
            ]
            yield {running_tasks.pop(future): future.result() for future in succeeded}
            for failed_future in completed.difference(succeeded):
                failed_future.result()
    except Exception as error:
        raise LongwiseError(
            f"A worker could not run its task ({type(error).__name__}: {str(error).strip()}). Check the workers' "
            "memory and their version of longwise. A study with an output directory can be continued with --resume."
        ) from error


class _ProgressTracker:
    def __init__(
        self, task_count: int, resumed_count: int, noun: str, callback: Callable[[Progress], None] | None
    ) -> None:
        self._task_count, self._resumed_count, self._noun, self._callback = (
            task_count,
            resumed_count,
            noun,
            callback,
        )
        # The (completed count, time) of the first completion. Timing from it excludes the workers' start-up.
        self._first_completion: tuple[int, float] | None = None

    def report_progress(self, completed_count: int) -> None:
        if self._first_completion is None and completed_count > self._resumed_count:
            self._first_completion = completed_count, time.monotonic()
        if self._callback:
            first_count, start_time = self._first_completion or (completed_count, 0.0)
            remaining_seconds = (
                (time.monotonic() - start_time)
                / (completed_count - first_count)
                * (self._task_count - completed_count)
                if completed_count > first_count
                else None
            )
            self._callback(
                Progress(
                    f"{completed_count:,} of {self._task_count:,} {self._noun}",
                    completed_count / self._task_count,
                    remaining_seconds,
                )
            )


def _collect_records(
    batches: Iterator[dict[int, str]],
    records: dict[int, TaskRecord],
    checkpoint: RunCheckpoint | None,
    tracker: _ProgressTracker,
) -> None:
    unsaved_records, last_save_time = dict[int, TaskRecord](), -np.inf
    try:
        for batch in batches:
            new_records = {index: json.loads(text) for index, text in batch.items()}
            unsaved_records |= new_records
            records |= new_records
            if (
                checkpoint
                and unsaved_records
                and time.monotonic() - last_save_time >= _CHECKPOINT_INTERVAL_SECONDS
            ):
                checkpoint.append_records(unsaved_records)
                unsaved_records, last_save_time = {}, time.monotonic()
            tracker.report_progress(len(records))
    finally:
        if checkpoint and unsaved_records:
            checkpoint.append_records(unsaved_records)
