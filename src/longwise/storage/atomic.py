"""Atomic file writes and renames, which leave no partial result after a crash or a full disk."""

import errno
import json
import os
import stat
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from longwise.errors import StoreError

PRIVATE_DIRECTORY_MODE, PRIVATE_FILE_MODE = 0o700, 0o600
PARTIAL_SUFFIX = ".partial"
WORK_DIRECTORY = ".longwise"
# The errno values of file systems without chmod or fsync, such as FAT, SMB and object-store mounts.
_UNSUPPORTED_ERRORS = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


class StoppedRunError(StoreError):
    """A write failed with an OSError after the run started, so a checkpoint may exist to resume from."""


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError into a StoreError that names `path`."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise StoreError(
            f"{path} cannot be written: {reason}. Free some space or check its permissions, then try again."
        ) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a private temporary path, which replaces `path` if the block exits without an exception."""
    with translate_write_errors(path):
        descriptor, temporary_name = tempfile.mkstemp(
            prefix=".", suffix=PARTIAL_SUFFIX + path.suffix, dir=path.parent
        )
        os.close(descriptor)
        temporary_path = Path(temporary_name)
        try:
            yield temporary_path
            is_private = restrict_permissions(temporary_path)
            sync_file(temporary_path)
            temporary_path.replace(path)
            sync_directory(path.parent)
        finally:
            temporary_path.unlink(missing_ok=True)
    # An output directory issues one warning for all its files.
    if not is_private and WORK_DIRECTORY not in path.parts:
        warn_not_private(path)


@contextmanager
def _ignore_unsupported_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRORS:
            raise


def restrict_permissions(path: Path) -> bool:
    """Restrict a file to its owner. Return False if the file system rejects or ignores that."""
    with _ignore_unsupported_errors():
        path.chmod(PRIVATE_FILE_MODE)
        # Windows uses access control lists, which the mode does not reflect.
        return os.name == "nt" or not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return False


def warn_not_private(path: Path) -> None:
    warnings.warn(
        f"{path} is written, but its file system does not support chmod, so other users may be able to read it.",
        stacklevel=2,
    )


def sync_file(path: Path) -> None:
    """Block until the file's contents are on the disk."""
    with path.open("rb+") as file, _ignore_unsupported_errors():
        os.fsync(file.fileno())


def sync_directory(path: Path) -> None:
    with suppress(OSError):  # unsupported on Windows and some network file systems
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_directories(path: Path) -> list[Path]:
    """Create `path` and its missing parents with private permissions. Return those created, innermost first."""
    missing_directories = [directory for directory in (path, *path.parents) if not directory.exists()]
    for directory in reversed(missing_directories):
        directory.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
    return missing_directories


def move_atomically(root: Path, moves: Sequence[tuple[Path, Path]], journal_path: Path) -> None:
    """Apply all the (source, target) `moves` within `root`, or none. After a crash, `undo_moves` rolls them back."""
    with write_atomically(journal_path) as temporary_path:
        temporary_path.write_text(
            json.dumps([[path.relative_to(root).as_posix() for path in move] for move in moves]),
            encoding="utf-8",
        )
    try:
        for source, target in moves:
            with translate_write_errors(target):
                make_directories(target.parent)
                source.rename(target)
        for directory in {target.parent for _, target in moves}:
            sync_directory(directory)
    except BaseException:
        undo_moves(root, journal_path)
        raise
    journal_path.unlink()


def undo_moves(root: Path, journal_path: Path) -> None:
    """Roll back the moves recorded at `journal_path`, if that file exists, and delete it."""
    if not journal_path.exists():
        return
    for move in reversed(list(read_json(journal_path))):
        source, target = (root / name for name in move)
        if is_inside(root, source) and is_inside(root, target) and target.exists() and not source.exists():
            target.rename(source)
    journal_path.unlink()


def read_json(path: Path) -> list | dict:
    with suppress(ValueError):
        if isinstance(content := json.loads(path.read_bytes()), list | dict):
            return content
    raise StoreError(f"{path} is damaged. Remove it, or choose another directory.")


def is_inside(root: Path, path: Path) -> bool:
    """Return whether `path` resolves within `root`. Paths read from a manifest or a journal are untrusted."""
    return path.resolve().is_relative_to(root.resolve())
