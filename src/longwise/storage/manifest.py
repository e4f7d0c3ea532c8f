"""The list of the files that longwise wrote to an output directory, each with a digest of its contents."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from longwise.storage.atomic import is_inside, read_json

# By path relative to the output directory. The digest is None for a file written by 0.2.0, which stored none.
type Manifest = dict[str, str | None]


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(path: Path, output_directory: Path) -> Manifest:
    """Return the entries of the manifest at `path` that name a file inside `output_directory`."""
    stored = read_json(path) if path.exists() else {}
    digests = stored if isinstance(stored, dict) else dict.fromkeys(map(str, stored))
    return {
        name: digest
        for name, digest in digests.items()
        if (output_directory / name).is_file() and is_inside(output_directory, output_directory / name)
    }


def write_manifest(path: Path, manifest: Mapping[str, str | None]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(manifest, sort_keys=True), encoding="utf-8")
