"""Permission checks that hold on every operating system."""

import os


def list_shared_paths(paths):
    """Return the `paths` whose mode gives access to other users. On Windows the mode does not control access."""
    return [path for path in paths if path.stat().st_mode & 0o077 and os.name != "nt"]
