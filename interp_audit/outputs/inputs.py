"""The files that a job reads, which its output must neither replace nor add to."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from interp_audit.errors import InputError

FileId = tuple[int, int]  # device and inode, which are the same under every name of a file


class InputOverwriteError(InputError):
    """Writing the output would change an input or the hub cache."""


@dataclass(frozen=True)
class InputFiles:
    """The inputs of a job.

    No field is compared, so that a result equals its stored copy, which has no inputs.
    """

    files: tuple[Path, ...] = field(default=(), compare=False)
    # Each returns whether a new file at a resolved path would be read as part of an input.
    predicates: tuple[Callable[[Path], bool], ...] = field(default=(), compare=False)

    @classmethod
    def from_paths(cls, paths: Iterable[Path], *predicates: Callable[[Path], bool]) -> InputFiles:
        return cls(tuple(path.absolute() for path in paths), predicates)

    def __or__(self, other: InputFiles) -> InputFiles:
        return InputFiles(self.files + other.files, self.predicates + other.predicates)

    def validate_targets(self, targets: Iterable[Path], input_message: str) -> None:
        """Raise if writing or removing one of `targets` would change an input or the hub cache.

        `input_message` is the error for a target that is an input file, with `{}` for its path.
        """
        input_ids = set(map(_get_file_id, self.files)) - {None}
        for target in targets:
            resolved = target.parent.resolve() / target.name
            if _get_file_id(target) in input_ids:
                message = input_message
            elif any(predicate(resolved) for predicate in self.predicates):
                message = "{} would be read as part of an input by the next job"
            elif os.path.lexists(target) and _is_in_hub_cache(resolved):
                message = "{} is in the Hugging Face cache, and would be replaced"
            else:
                continue
            raise InputOverwriteError(f"{message.format(target)}. Choose another `out`.")


NO_INPUTS = InputFiles()


def _get_file_id(path: Path) -> FileId | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _is_in_hub_cache(path: Path) -> bool:
    return any(
        parent.name in ("blobs", "refs", "snapshots")
        and parent.parent.name.startswith(("models--", "datasets--"))
        for parent in path.parents
    )
