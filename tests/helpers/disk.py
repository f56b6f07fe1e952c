"""Simulate a full disk for every library in the process, and take snapshots of directories."""

import resource
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def limit_file_size(max_bytes):
    """Fail any write past `max_bytes` of a file with the error "File too large"."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def read_tree(directory="."):
    """Return the content of each file under `directory`, and False for each subdirectory."""
    paths = Path(directory).rglob("*")
    return {str(path): path.is_file() and path.read_bytes() for path in paths}


def list_temporary_files():
    """Return the staging directories and lock files under the working directory."""
    return [*Path().rglob(".partial-*"), *Path().rglob("*.lock")]
