"""Runs tasks on a Dask cluster: checks its versions of longwise, and uploads the task's data once."""

from __future__ import annotations  # so that `help` does not evaluate the TYPE_CHECKING imports

import pickle
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any

from longwise.errors import LongwiseError

if TYPE_CHECKING:
    from distributed import Client

_CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[Client]:
    try:
        from distributed import Client
        from distributed.comm import get_address_host_port
    except ImportError:
        raise LongwiseError("A scheduler needs Dask. Install it: pip install 'longwise[cluster]'.") from None
    try:
        get_address_host_port(address)  # a client with a malformed address hangs when it is garbage-collected
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise LongwiseError(
            f"No Dask scheduler answers at {address}: {error}. Give the address that `dask scheduler` prints."
        ) from None
    with client:
        yield client


def get_version() -> str:
    return version("longwise")


def require_version(location: str, actual: object, expected: str) -> None:
    """Raise unless `actual`, the version of longwise at `location` or the query's exception, equals `expected`."""
    if actual != expected:
        description = f"longwise {actual}" if isinstance(actual, str) else f"no usable longwise ({actual})"
        raise LongwiseError(
            f"{location} has {description}, but this process has {expected}. Install longwise=={expected} there."
        )


def call_with_version(function: Callable[[int], str] | bytes, expected_version: str, index: int) -> str:
    """Run on a worker, which may have joined after the first check. `function` may be pickled."""
    require_version("A worker", get_version(), expected_version)
    return (pickle.loads(function) if isinstance(function, bytes) else function)(index)


class ClusterQueue:
    """Submits `function(index)` through `executor`, which belongs to `client`."""

    def __init__(self, client: Client, executor: Executor, function: Callable[[int], str]) -> None:
        from distributed.protocol.pickle import dumps

        self._client, self._executor, self._version = client, executor, get_version()
        self._has_warned = False
        self._check_versions()
        self.check_workers()
        # Unlike scattered data, a task's result is recomputed if the workers that store it are lost.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            self._payload: Any = client.submit(bytes, dumps(function), pure=False)

    def _check_versions(self) -> None:
        """Query the versions with a standard-library function, which also runs where longwise is not installed."""
        try:
            scheduler_version: Any = self._client.run_on_scheduler(version, "longwise")
        except PackageNotFoundError as error:
            scheduler_version = error
        require_version("The Dask scheduler", scheduler_version, self._version)
        for address, actual in self._client.run(version, "longwise", on_error="return").items():
            require_version(f"The Dask worker at {address}", actual, self._version)

    def check_workers(self) -> None:
        """Warn when the cluster has no worker. It is not an error, since a cluster may start them on demand."""
        is_empty = not self._client.nthreads()
        if is_empty and not self._has_warned:
            warnings.warn(
                f"No worker is connected to the Dask scheduler at {self._client.scheduler.address}. Waiting for "
                "one; start it with `dask worker ADDRESS`, or stop with Ctrl-C.",
                stacklevel=2,
            )
        self._has_warned = is_empty

    def submit(self, index: int) -> Future[str]:
        return self._executor.submit(call_with_version, self._payload, self._version, index)
