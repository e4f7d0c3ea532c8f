"""Detect the text encoding of file formats that do not record it."""

import math

from charset_normalizer import from_bytes

from longwise.errors import DataError


def decode_text(content: bytes, file_name: str) -> str:
    """Decode `content` as UTF-8, UTF-16 with a byte-order mark, or Windows-1252."""
    # A table is not prose, so the library's language heuristics get a minimal sample and no threshold.
    match = from_bytes(
        content,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise DataError(
            f"{file_name}: its encoding is not UTF-8, Windows-1252, or UTF-16 with a byte-order mark. Save it "
            "as CSV in UTF-8."
        )
    return str(match)
