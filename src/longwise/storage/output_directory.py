"""The output directory: private, locked by one run at a time, and overwritten only on request.

Its hidden `.longwise` subdirectory contains the lock file, the manifest of result files, the checkpoints of an
unfinished run, and the staging directory.
"""

import os
import shutil
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from longwise.errors import StoreError
from longwise.storage import atomic
from longwise.storage.atomic import StoppedRunError, translate_write_errors, write_atomically
from longwise.storage.manifest import Manifest, compute_file_digest, read_manifest, write_manifest

# This file is installed last and removed first, so its presence implies that the results are complete.
SUMMARY_FILE = "summary.csv"
_WORK_DIRECTORY = atomic.WORK_DIRECTORY
_IGNORED_NAMES = (_WORK_DIRECTORY, ".DS_Store", "Thumbs.db", "desktop.ini")


@contextmanager
def lock_output_directory(
    path: str | os.PathLike[str], *, overwrite: bool = False, resume: bool = False, resumable: bool = True
) -> Iterator[OutputDirectory]:
    """Lock the directory `path` for one run. If the run writes no checkpoint and no result, nothing is created.

    `resume` continues an unfinished run, or starts a new one if the directory is empty. With `resumable=False`,
    as for a report, the directory is never marked as unfinished, because that would let `resume` replace its fit.
    """
    directory = OutputDirectory(Path(path))
    with translate_write_errors(directory.path):
        for ancestor in directory.path, *directory.path.parents:
            if ancestor.exists() and not ancestor.is_dir():
                raise StoreError(f"{ancestor} is a file, not a directory. Choose another output directory.")
        if not directory._work_directory.exists():
            # Check before creating anything in a directory that longwise has not used.
            directory._check_overwrite(overwrite, resume)
        created_directories = atomic.make_directories(directory._work_directory)
    with _hold_lock(directory.path, created_directories):
        with translate_write_errors(directory.path):
            directory._recover_from_crash()
            directory._check_overwrite(overwrite, resume)
            was_unfinished = directory._unfinished_marker.exists()
            if resumable:
                directory._unfinished_marker.touch(atomic.PRIVATE_FILE_MODE)
        is_interrupted = False
        try:
            yield directory
        except (KeyboardInterrupt, StoreError) as error:
            is_interrupted = True
            if isinstance(error, StoreError) and isinstance(error.__cause__, OSError):
                raise StoppedRunError(str(error)) from error.__cause__
            raise
        finally:
            directory._close_run(
                keep_marker=was_unfinished or (is_interrupted and bool(directory._list_contents()))
            )
            for message in directory._warnings:
                warnings.warn(message, stacklevel=4)
            if not directory._is_private:
                atomic.warn_not_private(directory.path)


@contextmanager
def _hold_lock(path: Path, created_directories: list[Path]) -> Iterator[None]:
    """Hold the lock file of `path`. On exit, remove the `created_directories` that are still empty."""
    lock_path = path / _WORK_DIRECTORY / "lock"
    lock = FileLock(lock_path)  # an explicit mode would raise where chmod is unsupported
    with translate_write_errors(path):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise StoreError(
                f"{path} is in use by another run. Wait for it to end, or choose another directory. "
                f"If no run is active on any machine, the lock is stale: delete {lock_path}."
            ) from None
    try:
        with translate_write_errors(path):
            atomic.restrict_permissions(lock_path)
        yield
    finally:
        if os.name == "nt":  # Windows cannot delete an open file, and so never deletes another run's lock
            lock.release()
        with suppress(OSError):
            if created_directories and list(lock_path.parent.iterdir()) == [lock_path]:
                lock_path.unlink()
        lock.release()
        with suppress(OSError):
            for directory in created_directories:
                directory.rmdir()


class OutputDirectory:
    """A directory locked by `lock_output_directory`. `is_resuming` is True if the run continues from checkpoints."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_resuming = False
        self._warnings: list[str] = []  # issued when the run ends
        self._is_private = True
        self._work_directory = path / _WORK_DIRECTORY
        self._checkpoint_directory = self._work_directory / "checkpoints"
        self._unfinished_marker = self._work_directory / "unfinished"
        self._manifest_path = self._work_directory / "files.json"
        self._journal_path = self._work_directory / "moves.json"
        self._staging_directory, self._replaced_directory = (
            self._work_directory / "staged",
            self._work_directory / "earlier",
        )
        self._has_checkpointed = self._has_finished = False
        self._checkpoint_lock = threading.Lock()

    def find_checkpoint(self, name: str) -> Path | None:
        """Return the path of this run's checkpoint `name`, or None if there is none."""
        path = self._checkpoint_directory / name
        return path if (self.is_resuming or self._has_checkpointed) and path.exists() else None

    @contextmanager
    def write_checkpoint(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which replaces the checkpoint `name` if the block exits without an exception."""
        with self._checkpoint_lock, translate_write_errors(self._checkpoint_directory):
            if not (self.is_resuming or self._has_checkpointed):
                # An abandoned run's checkpoints are retained until the new run's input has passed validation.
                _remove_directory(self._checkpoint_directory)
                self._checkpoint_directory.mkdir(atomic.PRIVATE_DIRECTORY_MODE)
            self._has_checkpointed = True
        with write_atomically(self._checkpoint_directory / name) as temporary_path:
            yield temporary_path

    @contextmanager
    def publish_results(
        self, *, amend: bool = False, replacing: tuple[str, ...] = (), owned: bool = True
    ) -> Iterator[Path]:
        """Yield an empty staging directory, whose files replace the previous results when the block exits.

        With `amend`, as for a new report of a stored fit, the other previous results are retained, except for
        those in the subdirectories named by `replacing`. With `owned=False` the files are omitted from the
        manifest, so no later run removes them. A file that the user has edited is renamed, never removed.
        """
        try:
            with translate_write_errors(self._staging_directory):
                self._staging_directory.mkdir(atomic.PRIVATE_DIRECTORY_MODE)
            try:
                yield self._staging_directory
            except OSError as error:
                with translate_write_errors(self._find_failed_path(error)):
                    raise
            with translate_write_errors(self.path):
                self._install_staged_files(amend, replacing, owned)
            self._has_finished |= not amend
        finally:
            if not self._journal_path.exists():
                self._remove_temporary_directories()

    def _find_failed_path(self, error: OSError) -> Path:
        """Return the final path of the file whose write raised `error`. ENOSPC names none, so the newest file is used."""
        files = sorted(_list_files(self._staging_directory), key=lambda path: path.stat().st_mtime_ns)
        failed_path = (
            Path(error.filename) if isinstance(error.filename, str) else (self._staging_directory, *files)[-1]
        )
        return (
            self.path / failed_path.relative_to(self._staging_directory)
            if failed_path.is_relative_to(self._staging_directory)
            else failed_path
        )

    def _install_staged_files(self, amend: bool, replacing: tuple[str, ...], owned: bool) -> None:
        staged_digests = {
            path.relative_to(self._staging_directory).as_posix(): compute_file_digest(path)
            for path in _list_files(self._staging_directory)
        }
        recorded_digests = self._read_manifest()
        outdated_names = {
            name for name in recorded_digests if not amend or name.partition("/")[0] in replacing
        }
        outdated_names |= {name for name in staged_digests if os.path.lexists(self.path / name)}
        moves, messages = self._plan_removals(outdated_names, recorded_digests, staged_digests, amend)

        staged_manifest = self._staging_directory / self._manifest_path.relative_to(self.path)
        retained_digests = {
            name: digest for name, digest in recorded_digests.items() if name not in outdated_names
        }
        write_manifest(staged_manifest, retained_digests | (staged_digests if owned else {}))
        for path in _list_files(self._staging_directory):
            self._is_private &= atomic.restrict_permissions(path)
            atomic.sync_file(path)

        if self._manifest_path.exists():
            moves.append(
                (self._manifest_path, self._replaced_directory / _WORK_DIRECTORY / self._manifest_path.name)
            )
        moves.append((staged_manifest, self._manifest_path))
        moves += [
            (self._staging_directory / name, self.path / name)
            for name in sorted(staged_digests, key=_get_install_order)
        ]
        atomic.move_atomically(self.path, moves, self._journal_path)
        self._warnings += messages
        for subdirectory in {(self.path / name).parent for name in outdated_names} - {self.path}:
            with suppress(OSError):
                subdirectory.rmdir()

    def _plan_removals(
        self,
        outdated_names: set[str],
        recorded_digests: Manifest,
        staged_digests: dict[str, str],
        amend: bool,
    ) -> tuple[list[tuple[Path, Path]], list[str]]:
        """Return a (source, target) move for each of `outdated_names`, and warnings about the files that are
        retained.

        A file is discarded if its digest equals its entry in `recorded_digests` or `staged_digests`. With no
        recorded digest, an edit cannot be detected, so only a run that overwrites all the results discards the
        file.
        """
        moves, messages, backup_directory = [], [], _find_unused_path(self.path / "report")
        for name in sorted(outdated_names, key=_get_install_order, reverse=True):
            path = self.path / name
            is_unverifiable = name in recorded_digests and recorded_digests[name] is None
            is_unchanged = path.is_file() and compute_file_digest(path) in (
                recorded_digests.get(name),
                staged_digests.get(name),
            )
            if is_unchanged or (is_unverifiable and not amend):
                target = self._replaced_directory / name
            elif is_unverifiable:
                target = backup_directory / name
            else:
                target = _find_unused_path(path)
                reason = "was edited" if name in recorded_digests else "had a result's name"
                messages.append(f"Your file {name} {reason}, and is kept as {target}.")
            moves.append((path, target))
        if any(target.is_relative_to(backup_directory) for _, target in moves):
            messages.append(
                f"The earlier report has no digests to detect edits by, so it is kept in {backup_directory}. "
                "If it named participants, delete that directory before you share the results."
            )
        return moves, messages

    def _read_manifest(self) -> Manifest:
        return read_manifest(self._manifest_path, self.path)

    def _list_contents(self) -> list[str]:
        return sorted(path.name for path in self.path.glob("*") if path.name not in _IGNORED_NAMES)

    def _check_overwrite(self, overwrite: bool, resume: bool) -> None:
        """Raise unless `overwrite` or `resume` permits a run, given the directory's contents. Sets `is_resuming`."""
        has_checkpoints = any(self._checkpoint_directory.glob("*"))
        if resume and self._unfinished_marker.exists():
            self.is_resuming = has_checkpoints
            return
        contents = self._list_contents()
        if overwrite or not (contents or has_checkpoints):
            return
        if has_checkpoints and self._unfinished_marker.exists():
            description, advice = (
                "an unfinished run",
                "--resume to continue it, or --overwrite to start again",
            )
        elif SUMMARY_FILE in self._read_manifest():
            description = "a finished fit, so there is nothing to resume" if resume else "an earlier fit"
            advice = "--overwrite to replace it"
        elif contents:
            description, advice = (
                f"other files, such as {contents[0]}",
                "--overwrite to write the results beside them",
            )
        else:
            return
        raise StoreError(f"{self.path} holds {description}. Choose another directory, or give {advice}.")

    def _recover_from_crash(self) -> None:
        """Roll back interrupted moves and delete the temporary files of a run that was killed."""
        atomic.undo_moves(self.path, self._journal_path)
        self._remove_temporary_directories()
        for directory in (self._work_directory, self._checkpoint_directory):
            for partial_path in directory.glob(f".*{atomic.PARTIAL_SUFFIX}*"):
                partial_path.unlink()

    def _remove_temporary_directories(self) -> None:
        _remove_directory(self._staging_directory)
        _remove_directory(self._replaced_directory)

    def _close_run(self, keep_marker: bool) -> None:
        if self._has_finished or not (keep_marker or any(self._checkpoint_directory.glob("*"))):
            with suppress(OSError):
                self._unfinished_marker.unlink()
            _remove_directory(self._checkpoint_directory)


def _list_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.is_file()]


def _remove_directory(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)


def _get_install_order(name: str) -> tuple[bool, str]:
    """Return a sort key that orders `SUMMARY_FILE` last."""
    return name == SUMMARY_FILE, name


def _find_unused_path(path: Path) -> Path:
    candidates = (path.with_stem(f"{path.stem}-kept-{suffix}") for suffix in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))
