"""Decompress files in memory, with the size limit applied to the decompressed bytes."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from compression import zstd
from pathlib import Path, PurePosixPath
from typing import IO, Any

from longwise import limits
from longwise.errors import DataError
from longwise.tables.selection import select_table_name
from longwise.tables.size import check_size

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
# The signature identifies the format, since R's files have the same suffix under any compression.
_OPENER_BY_SIGNATURE: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](?:1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
}
_SIGNATURE_BYTES, _BLOCK_BYTES = 10, 1 << 22
# `zipfile` raises RuntimeError for a password or an unsupported compression method.
_ERRORS = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)


def read_decompressed(path: Path, name: str) -> bytes:
    """Return the content of `path`, decompressed if it is in the gzip, bzip2, xz or Zstandard format."""
    with path.open("rb") as file:
        open_stream = _find_opener(file.read(_SIGNATURE_BYTES))
        file.seek(0)
        if open_stream is None:
            return file.read()
        try:
            with open_stream(file) as stream:
                return _read_within_limit(stream, name)
        except _ERRORS as error:
            raise _make_decompression_error(name, error) from None


def read_zip_member(path: Path, name: str, requested_member: int | str | None) -> tuple[str, bytes]:
    """Return the name and content of `requested_member`, or of the only file in the archive at `path`."""
    try:
        with zipfile.ZipFile(path) as archive:
            member_names = [
                member.filename
                for member in archive.infolist()
                # macOS adds hidden files, such as `__MACOSX/._visits.csv`.
                if not member.is_dir() and not PurePosixPath(member.filename).name.startswith(".")
            ]
            member_name = select_table_name(name, member_names, requested_member, "file")
            with archive.open(member_name) as stream:
                return member_name, _read_within_limit(stream, name)
    except _ERRORS as error:
        raise _make_decompression_error(name, error) from None


def _find_opener(content: bytes) -> Callable[..., Any] | None:
    return next((opener for key, opener in _OPENER_BY_SIGNATURE.items() if re.match(key, content)), None)


def _read_within_limit(stream: IO[bytes], name: str) -> bytes:
    blocks, byte_count = [], 0
    while block := stream.read(_BLOCK_BYTES):
        byte_count += len(block)
        check_size(name, byte_count, limits.MAX_TABLE_FILE_BYTES, "bytes when decompressed")
        blocks.append(block)
    if blocks and _find_opener(blocks[0]):
        raise DataError(f"{name} is compressed twice. Decompress it once.")
    return b"".join(blocks)


def _make_decompression_error(name: str, error: Exception) -> DataError:
    return DataError(f"{name} cannot be decompressed ({error}). Copy or save it again, without a password.")
