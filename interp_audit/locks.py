"""Lock files that are deleted on release. The kernel releases the lock of a killed process."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TEMPORARY_PREFIX = ".partial-"  # of lock files and staging directories


@contextmanager
def hold_lock(lock_file: Path, timeout: float = -1) -> Iterator[None]:
    """Lock out other processes and threads. Raise `TimeoutError` after `timeout` seconds."""
    from filelock import FileLock

    with FileLock(lock_file, timeout=timeout):
        try:
            yield
        finally:
            with suppress(OSError):  # filelock retries if the inode that it locked was unlinked
                lock_file.unlink()


def get_lock_file(directory: Path, key: str) -> Path:
    """Return the lock file for `key`. Its name has a fixed length for any key."""
    digest = hashlib.sha256(ascii(key).encode()).hexdigest()[:16]
    return directory / f"{TEMPORARY_PREFIX}{digest}.lock"
