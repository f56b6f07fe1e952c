"""Size-limited reads, validation of output paths, and atomic writes."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from interp_audit.errors import InputError
from interp_audit.formatting import format_excerpt
from interp_audit.staging import begin_transaction, remove_abandoned_files

StrPath = str | os.PathLike[str]
_MAX_NAME_BYTES = 255
_READ_CHUNK_SIZE = 2**20


class OutputExistsError(InputError):
    """The output path is in use, and `force` would overwrite it."""

    @classmethod
    def from_path(cls, path: Path, problem: str) -> OutputExistsError:
        return cls(f"{path} {problem}. Choose another `out`, or overwrite with `force=True`.")


def strip_directory(name: str) -> str:
    """Return the last component of a local path. A hub id or other name is unchanged."""
    path = Path(name).expanduser()
    return path.resolve().name if path.is_absolute() or path.exists() else name


def read_bounded_bytes(path: Path, max_bytes: int) -> bytearray | None:
    """Return the content of `path`, or None if it exceeds `max_bytes`."""
    if path.stat().st_size > max_bytes:
        return None
    content = bytearray()
    with path.open("rb") as file:  # in chunks, because a pipe reports no size
        while len(content) <= max_bytes and (chunk := file.read(_READ_CHUNK_SIZE)):
            content += chunk
    return content if len(content) <= max_bytes else None


def validate_output_path(out: StrPath, is_directory: bool) -> Path:
    """Return `out` as a path, if a directory or a file, by `is_directory`, can be written there."""
    path = Path(out).expanduser()
    if any(len(os.fsencode(part)) > _MAX_NAME_BYTES for part in path.parts):
        raise InputError(
            f"A name in {format_excerpt(str(out))} is too long: the limit is {_MAX_NAME_BYTES} "
            "bytes. Choose another `out`."
        )
    directory = path if is_directory else path.parent
    existing_ancestor = next(filter(os.path.lexists, (directory, *directory.absolute().parents)))
    if not existing_ancestor.is_dir():
        raise InputError(f"{existing_ancestor} is not a directory. Choose another `out`.")
    if not os.access(existing_ancestor, os.W_OK):
        raise InputError(f"{existing_ancestor} is read-only. Choose another `out`.")
    if not is_directory and (path.is_dir() or os.fspath(out).endswith(os.sep)):
        raise InputError(f"{out} is a directory, but `out` must be a file path.")
    # The operating system cannot resolve `missing/../name` until `missing` exists.
    return directory.resolve() / path.relative_to(directory) if ".." in path.parts else path


def validate_output_directory(out: StrPath, force: bool) -> Path:
    """Return `out` as a path, if it is a writable directory that is empty, absent or forced."""
    path = validate_output_path(out, is_directory=True)
    remove_abandoned_files(path)
    if path.is_dir() and not force and any(path.iterdir()):
        raise OutputExistsError.from_path(path, "is not empty")
    return path


def write_contents(directory: Path, files: Mapping[str, str | bytes]) -> None:
    """Write each content in `files` to its relative name in `directory`, non-atomically."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_files(
    directory: Path, files: Mapping[str, str | bytes], remove: Iterable[str] = ()
) -> None:
    """Write `files` and delete `remove` in one transaction, without reserving `directory`."""
    with begin_transaction(directory) as transaction:
        write_contents(transaction.directory, files)
        transaction.commit(remove)
