"""Write a set of files as one transaction, and recover from a process that was killed in one.

A staging directory holds `new/` with the files to install, `old/` with the files that they
displace, and a journal while files are being moved. Its lock file shows that its owner is alive.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from interp_audit.errors import InputError
from interp_audit.locks import TEMPORARY_PREFIX, hold_lock

_TEMPORARY_NAME = re.compile(rf"{re.escape(TEMPORARY_PREFIX)}[0-9a-f]+(\.lock)?")
_JOURNAL = "journal.json"


@dataclass(frozen=True)
class Transaction:
    """Pending changes to the directory `destination`, staged in `staging_root`."""

    destination: Path
    staging_root: Path

    @property
    def directory(self) -> Path:
        """The directory to write the new files to."""
        return self.staging_root / "new"

    def list_names(self) -> list[str]:
        """Return the relative paths of the new files."""
        files = (path for path in self.directory.rglob("*") if path.is_file())
        return sorted(str(path.relative_to(self.directory)) for path in files)

    def commit(self, stale_names: Iterable[str] = ()) -> None:
        """Install the new files and remove `stale_names`. Other files are unchanged."""
        if not self.destination.is_dir():
            self.directory.rename(self.destination)
            return
        new_names = self.list_names()
        affected_names = sorted({*new_names, *stale_names})
        affected_paths = (self.destination / name for name in affected_names)
        if conflict := next(filter(Path.is_dir, affected_paths), None):
            raise InputError(f"{conflict} is a directory, and cannot be replaced by a file.")
        if len(new_names) == len(affected_names) == 1:  # one rename is atomic
            _move_file(self.directory / new_names[0], self.destination / new_names[0])
            return
        # The old files are moved out first, so that `destination` never mixes old and new files.
        moves = [
            (self.destination / name, self.staging_root / "old" / name)
            for name in affected_names
            if os.path.lexists(self.destination / name)
        ]
        moves += [(self.directory / name, self.destination / name) for name in new_names]
        parent = self.staging_root.parent
        journal = [[str(path.relative_to(parent)) for path in move] for move in moves]
        (self.staging_root / _JOURNAL).write_text(json.dumps(journal))
        try:
            self._apply_moves(moves)
        except KeyboardInterrupt:  # the result is complete, so finish before stopping
            self._apply_moves(moves)
            raise

    def _apply_moves(self, moves: list[tuple[Path, Path]]) -> None:
        """Apply each (source, target) move that is still pending, then delete the journal."""
        for source, target in moves:
            if not os.path.lexists(target):
                _move_file(source, target)
        (self.staging_root / _JOURNAL).unlink(missing_ok=True)


@contextmanager
def begin_transaction(destination: Path) -> Iterator[Transaction]:
    """Yield a transaction on the directory `destination`. Without a commit, nothing changes."""
    parent = destination if destination.is_dir() else destination.parent
    staging_root = parent / f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}"
    with wrap_write_errors(destination), create_directory(parent):
        remove_abandoned_files(parent)
        with hold_lock(_get_staging_lock_file(staging_root)):
            try:
                transaction = Transaction(destination, staging_root)
                transaction.directory.mkdir(parents=True)
                yield transaction
            finally:
                _discard_staging_directory(staging_root)


def remove_abandoned_files(directory: Path) -> None:
    """Roll back and delete the staging directories and lock files that no process holds."""
    for path in directory.glob(f"{TEMPORARY_PREFIX}*"):
        if _TEMPORARY_NAME.fullmatch(path.name):
            staging_root = path.with_name(path.name.removesuffix(".lock"))
            with suppress(OSError), hold_lock(_get_staging_lock_file(staging_root), timeout=0):
                if not staging_root.is_symlink() and _is_journal_confined(staging_root):
                    _discard_staging_directory(staging_root)


@contextmanager
def create_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and its parents. On exit, remove those of them that stayed empty."""
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for path in missing:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Could not write {path}: {error.strerror or error}.") from error


def _get_staging_lock_file(staging_root: Path) -> Path:
    return staging_root.with_name(f"{staging_root.name}.lock")


def _move_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _discard_staging_directory(staging_root: Path) -> None:
    """Undo the moves of an unfinished commit, then delete the staging directory."""
    for source, target in reversed(_read_journal(staging_root)):
        if os.path.lexists(target) and not os.path.lexists(source):
            _move_file(target, source)
        if target.parent != staging_root.parent:
            with suppress(OSError):
                target.parent.rmdir()
    (staging_root / _JOURNAL).unlink(missing_ok=True)
    shutil.rmtree(staging_root, ignore_errors=True)


def _read_journal(staging_root: Path) -> list[tuple[Path, Path]]:
    """Return the (source, target) moves. An absent or truncated journal means none was applied."""
    with suppress(OSError, ValueError, TypeError):
        journal = json.loads((staging_root / _JOURNAL).read_bytes())
        return [
            (staging_root.parent / source, staging_root.parent / target)
            for source, target in journal
        ]
    return []


def _is_journal_confined(staging_root: Path) -> bool:
    """Return whether all moves stay in the parent directory. A copied journal is untrusted."""
    directories = {path.parent.resolve() for move in _read_journal(staging_root) for path in move}
    return all(path.is_relative_to(staging_root.parent.resolve()) for path in directories)
