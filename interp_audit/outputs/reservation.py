"""A job locks its output path when it starts, and validates the path again when it writes."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from interp_audit.errors import InputError
from interp_audit.files import OutputExistsError, StrPath, validate_output_path, write_contents
from interp_audit.locks import get_lock_file, hold_lock
from interp_audit.outputs.inputs import NO_INPUTS, InputFiles
from interp_audit.outputs.names import LEDGER_FILE, list_entries
from interp_audit.staging import (
    begin_transaction,
    create_directory,
    remove_abandoned_files,
    wrap_write_errors,
)

_LOCK_TIMEOUT = 0.25  # seconds; `remove_abandoned_files` briefly acquires locks that have no owner


class OutputLockedError(InputError):
    """Another job has reserved the output path."""


class OutputKind:
    """The files of one kind of result. Names are relative to `Output.directory`."""

    is_directory = True
    input_message = "{} is an input, and would be replaced"
    subdirectories: tuple[str, ...] = ()  # that could also be another job's output

    def list_expected_names(self, path: Path) -> list[str]:
        """Return the names that can be predicted before the job runs."""
        return []

    def list_previous_names(self, path: Path) -> list[str]:
        """Return the files of the result at `path` that a new one makes stale."""
        return []

    def validate_replaceable(self, path: Path) -> None:
        """Raise if `path` contains something that even `force` must not replace or contradict."""

    def can_resume(self, path: Path) -> bool:
        """Return whether the job continues the result at `path`, which needs no `force`."""
        return False


@dataclass
class Output:
    """A locked output path, created by `reserve_output`."""

    path: Path
    kind: OutputKind
    force: bool
    inputs: InputFiles = NO_INPUTS
    initial_names: set[str] = field(default_factory=set)  # of a resumed directory, at the start

    @property
    def directory(self) -> Path:
        """The directory that the files are written to."""
        return self.path if self.kind.is_directory else self.path.parent

    def validate(self) -> None:
        """Raise, before the job runs, the errors that `stage` would raise afterwards."""
        names = self.kind.list_expected_names(self.path) + self.kind.list_previous_names(self.path)
        self._validate_not_inputs(names)
        if self.kind.can_resume(self.path):
            self.initial_names = set(list_entries(self.path))
        elif not self.force:
            if self.kind.is_directory and list_entries(self.path):
                raise OutputExistsError.from_path(self.path, "is not empty")
            self._validate_absent(names)
        self.kind.validate_replaceable(self.path)

    @contextmanager
    def stage(self) -> Iterator[Path]:
        """Yield an empty directory, whose files then replace the previous result."""
        with begin_transaction(self.directory) as transaction:
            yield transaction.directory
            previous_names = self.kind.list_previous_names(self.path)
            names = {*transaction.list_names(), *previous_names}
            self._validate_not_inputs(sorted(names))
            self.kind.validate_replaceable(self.path)
            if self.kind.can_resume(self.path):
                names -= {*self.initial_names, *previous_names}
            if not self.force:
                self._validate_absent(names)
            transaction.commit(previous_names)

    def write_files(self, files: Mapping[str, str | bytes]) -> None:
        """Atomically replace the previous result by `files`, which maps names to contents."""
        with self.stage() as directory:
            write_contents(directory, files)

    def _validate_not_inputs(self, names: list[str]) -> None:
        targets = [self.directory / name for name in names]
        self.inputs.validate_targets(targets, self.kind.input_message)

    def _validate_absent(self, names: Collection[str]) -> None:
        """Raise if one of `names` exists. The error names `self.path` if possible."""
        if existing_names := [name for name in names if os.path.lexists(self.directory / name)]:
            name = self.path.name if self.path.name in existing_names else min(existing_names)
            raise OutputExistsError.from_path(self.directory / name, "exists")


@contextmanager
def reserve_output(
    out: StrPath, force: bool, kind: OutputKind, inputs: InputFiles = NO_INPUTS
) -> Iterator[Output]:
    """Validate `out`, and lock it against jobs in any process or thread until the block ends."""
    output = Output(validate_output_path(out, kind.is_directory), kind, force, inputs)
    with ExitStack() as locks:
        with wrap_write_errors(output.path):
            try:
                _lock_path(locks, output.path, kind)
            except TimeoutError:
                job = "audit" if os.path.lexists(output.path / LEDGER_FILE) else "job"
                raise OutputLockedError(
                    f"Another {job} is running with the output {output.path}. Wait for it, or "
                    "choose another `out`."
                ) from None
            output.validate()
        yield output


def reserve_optional_output(
    out: StrPath | None, force: bool, kind: OutputKind, inputs: InputFiles
) -> AbstractContextManager[Output | None]:
    """Like `reserve_output`, for a function that writes nothing when `out` is None."""
    return nullcontext() if out is None else reserve_output(out, force, kind, inputs)


def _lock_path(locks: ExitStack, path: Path, kind: OutputKind) -> None:
    """Acquire the lock files of `path` in `locks`, and clean up after killed jobs.

    An existing directory's lock file is inside it, since its parent may be read-only. Any other
    path's lock file is its sibling.
    """
    path = path.resolve() if kind.is_directory else path.parent.resolve() / path.name
    sibling_lock = get_lock_file(path.parent, path.name)
    if not path.is_dir() or sibling_lock.exists():
        locks.enter_context(create_directory(path.parent))
        locks.enter_context(hold_lock(sibling_lock, _LOCK_TIMEOUT))
        remove_abandoned_files(path.parent)
    if path.is_dir():
        locks.enter_context(hold_lock(get_lock_file(path, "."), _LOCK_TIMEOUT))
        remove_abandoned_files(path)
        for name in kind.subdirectories:
            _lock_path(locks, path / name, OutputKind())
