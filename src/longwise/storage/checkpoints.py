"""Checkpoints and resuming, for fits and for studies."""

import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from longwise.errors import ModelError, StoreError
from longwise.storage.output_directory import OutputDirectory, lock_output_directory

type RunKind = Literal["fit", "study"]
type TaskRecord = dict[str, Any]

_HEADER_FILE, _STATE_FILE = "run.json", "run.npz"
_SEED_KEY = "the option seed"
_RESTART_ADVICE = "give --overwrite in place of --resume to start again"


@contextmanager
def open_run(
    out: str | os.PathLike[str] | None, kind: RunKind, *, overwrite: bool, resume: bool
) -> Iterator[RunCheckpoint | None]:
    """Lock the output directory `out` and yield its checkpoint, or yield None if `out` is None."""
    if out is not None:
        with lock_output_directory(out, overwrite=overwrite, resume=resume) as directory:
            yield RunCheckpoint(directory, kind)
    elif resume or overwrite:
        raise ModelError(
            f"resume={resume} and overwrite={overwrite} require an output directory, but out=None."
        )
    else:
        yield None


class RunCheckpoint:
    """An unfinished run: its fingerprint, and a fit's sampler state or a study's finished tasks.

    Call `set_fingerprint` before loading or saving.
    """

    def __init__(self, directory: OutputDirectory, kind: RunKind) -> None:
        self.directory = directory
        self._kind = kind
        self._fingerprint: dict[str, Any] = {}
        self._has_header = directory.is_resuming
        self._batch_count = 0
        self._stored_fingerprint: dict[str, Any] = {}
        if directory.is_resuming:
            header = self._read_json(_HEADER_FILE) or {}
            if kind not in header:
                raise StoreError(
                    f"The unfinished run in {directory.path} is not a {kind} of this version of longwise. "
                    f"Choose another directory, or {_RESTART_ADVICE}."
                )
            with self._translate_read_errors():
                self._stored_fingerprint = dict(header[kind])

    def resolve_seed(self, seed: int | None, default: int) -> int:
        """Return `seed` if it is given, else the interrupted run's seed, else `default`."""
        return self._stored_fingerprint.get(_SEED_KEY, default) if seed is None else seed

    def set_fingerprint(self, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        """Record what the result depends on, and raise if the interrupted run differs in any of it.

        `inputs` maps a description such as "the data" to a JSON value. `options` is by name, and has `seed`.
        """
        described_options = {f"the option {name}": value for name, value in options.items()}
        self._fingerprint = json.loads(json.dumps({**inputs, **described_options}))
        changed = [
            name for name, value in self._fingerprint.items() if self._stored_fingerprint.get(name) != value
        ]
        if self.directory.is_resuming and changed:
            raise StoreError(
                f"The {self._kind} in {self.directory.path} cannot be resumed, because of a change in "
                f"{' and '.join(changed)}. Undo the change, or {_RESTART_ADVICE}."
            )

    def load(self) -> dict[str, np.ndarray] | None:
        """Return the arrays of the last `save`, if any."""
        path = self.directory.find_checkpoint(_STATE_FILE)
        if path is None:
            return None
        with self._translate_read_errors(), path.open("rb") as file, np.load(file) as arrays:
            return dict(arrays)

    def save(self, state: Mapping[str, np.ndarray]) -> None:
        """Replace the stored arrays atomically."""
        arrays: dict[str, Any] = dict(state)
        self._write_header()
        with self.directory.write_checkpoint(_STATE_FILE) as path, path.open("wb") as file:
            np.savez(file, **arrays)

    def load_records(self) -> dict[int, TaskRecord]:
        """Return the records of every `append_records`, by task index."""
        records: dict[int, TaskRecord] = {}
        while (batch := self._read_json(self._get_batch_name())) is not None:
            with self._translate_read_errors():
                records |= {int(index): record for index, record in batch.items()}
            self._batch_count += 1
        return records

    def append_records(self, records: Mapping[int, TaskRecord]) -> None:
        self._write_header()
        self._write_json(self._get_batch_name(), records)
        self._batch_count += 1

    def _get_batch_name(self) -> str:
        return f"finished-{self._batch_count}.json"

    def _write_header(self) -> None:
        if not self._has_header:
            self._write_json(_HEADER_FILE, {self._kind: self._fingerprint})
            self._has_header = True

    def _write_json(self, name: str, content: Mapping[Any, Any]) -> None:
        with self.directory.write_checkpoint(name) as path:
            path.write_text(json.dumps(content), encoding="utf-8")

    def _read_json(self, name: str) -> dict[str, Any] | None:
        path = self.directory.find_checkpoint(name)
        with self._translate_read_errors():
            return dict(json.loads(path.read_bytes())) if path else None

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile:
            raise StoreError(
                f"The checkpoint in {self.directory.path} is damaged, so {_RESTART_ADVICE}."
            ) from None
