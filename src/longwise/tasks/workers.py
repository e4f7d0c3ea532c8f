"""Selects where tasks run: in this process, in local worker processes, on a Dask cluster, or on any executor."""

import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakSet

from longwise import limits
from longwise.errors import ModelError
from longwise.inference.settings import count_available_cores
from longwise.tasks.cluster import ClusterQueue, call_with_version, connect_to_scheduler, get_version

_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)
_IDLE_TIMEOUT_SECONDS = 60  # an idle worker then exits, even if its parent process was killed


class TaskQueue(Protocol):
    """Runs one function on workers, for each index that is submitted."""

    def submit(self, index: int) -> Future[str]: ...
    def check_workers(self) -> None:
        """Warn if no worker is available."""


@dataclass(frozen=True)
class WorkerOptions:
    """At most one field may be set; the default is one local process per core. Results do not depend on it."""

    process_count: int | None = None  # with 1, tasks run in this process
    scheduler: str | None = None  # a Dask scheduler's address
    executor: Executor | None = None  # owned by the caller, so it is not shut down

    def __post_init__(self) -> None:
        if sum(option is not None for option in (self.process_count, self.scheduler, self.executor)) > 1:
            raise ModelError("Give only one of workers, scheduler and executor.")
        if self.process_count is not None:
            limits.validate_integer("workers", self.process_count, 1, limits.MAX_THREADS)
        if not isinstance(self.executor, Executor | None):
            raise ModelError("executor must be a concurrent.futures.Executor, such as client.get_executor().")

    @contextmanager
    def open_queue(self, function: Callable[[int], str], task_count: int) -> Iterator[TaskQueue | None]:
        """Yield a queue that runs `function`, or None if this process is to run it."""
        process_count = min(self.process_count or count_available_cores(), task_count)
        if self.executor is not None:
            client = _get_dask_client(self.executor)
            with closing(_ExecutorProxy(self.executor)) as proxy:
                yield (ClusterQueue(client, proxy, function) if client else _ExecutorQueue(proxy, function))
        elif self.scheduler is not None:
            with connect_to_scheduler(self.scheduler) as client:
                yield ClusterQueue(client, client.get_executor(pure=False), function)
        elif process_count > 1:
            with _open_process_pool(process_count) as executor:
                yield _ExecutorQueue(executor, function)
        else:
            yield None


def _get_dask_client(executor: Executor) -> Any:
    """Return the client behind `Client.get_executor()`, which has no public accessor, or None."""
    module = sys.modules.get("distributed.cfexecutor")
    return executor._client if module and isinstance(executor, module.ClientExecutor) else None


class _ExecutorQueue:
    """A plain executor cannot store data on its workers, so `function` is sent with every task."""

    def __init__(self, executor: Executor, function: Callable[[int], str]) -> None:
        self._executor, self._function, self._version = executor, function, get_version()

    def submit(self, index: int) -> Future[str]:
        return self._executor.submit(call_with_version, self._function, self._version, index)

    def check_workers(self) -> None:
        """A plain executor does not report its workers."""


class _ExecutorProxy(Executor):
    """Wraps the caller's executor. `close` cancels the tasks submitted here, without shutting the executor down."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._futures = executor, WeakSet[Future[Any]]()

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future = self._executor.submit(function, *arguments, **keywords)
        self._futures.add(future)
        return future

    def close(self) -> None:
        for future in list(self._futures):
            future.cancel()


@contextmanager
def _open_process_pool(process_count: int) -> Iterator[Executor]:
    """Yield a loky pool, which does not re-run the user's script and can pickle functions defined in a notebook."""
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        process_count,
        timeout=_IDLE_TIMEOUT_SECONDS,
        env=_SINGLE_THREAD_ENVIRONMENT,
        initializer=signal.signal,  # only the parent process handles Ctrl-C
        initargs=(signal.SIGINT, signal.SIG_IGN),
    )
    try:
        yield pool
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
    pool.shutdown()
