"""Find the local files that a job's arguments refer to, so that its output cannot replace them."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from interp_audit.controllers.controller import Controller
from interp_audit.data.readers.dispatch import READERS
from interp_audit.data.readers.listing import resolve_files
from interp_audit.data.readers.streams import STDIN, get_format_suffix
from interp_audit.data.sources import is_dataset_name
from interp_audit.errors import InputError
from interp_audit.hooks.model import HookedTransformer
from interp_audit.models.export.model_directory import find_model_inputs
from interp_audit.outputs.inputs import NO_INPUTS, InputFiles
from interp_audit.reports.controller_report import ControllerReport


def find_input_files(
    models: Iterable[object] = (), data: Iterable[object] = (), files: Iterable[object] = ()
) -> InputFiles:
    """Return the local files of `models`, `data` (sources) and `files` (paths or controllers).

    Arguments that are None, invalid or only in memory have no files. No iterator is consumed.
    """
    inputs = InputFiles.from_paths(filter(None, map(_get_path, files)))
    for model in models:
        inputs |= _find_model_files(model)
    for source in data:
        inputs |= _find_data_files(source)
    return inputs


def _get_path(argument: object) -> Path | None:
    """Return the path of a path-like or a saved controller, or None for any other `argument`."""
    if isinstance(argument, ControllerReport):
        argument = argument.controller
    if isinstance(argument, Controller):
        return argument.path
    return Path(argument).expanduser() if isinstance(argument, str | os.PathLike) else None


def _find_model_files(model: object) -> InputFiles:
    """Return the files in the checkpoint directory that `model` names or was loaded from."""
    if isinstance(model, HookedTransformer):
        # A wrapped module is named after its directory; a merge's name is only a label.
        model = model.directory or (model.name if type(model) is HookedTransformer else None)
    elif isinstance(model, torch.nn.Module):
        model = getattr(model, "name_or_path", None) or None
    directory = _get_path(model)
    return find_model_inputs(directory) if directory and directory.is_dir() else NO_INPUTS


def _find_data_files(source: object) -> InputFiles:
    """Return the files of all splits of `source`, with a predicate for files that would join it."""
    if is_dataset_name(source) or not isinstance(source, str | os.PathLike):
        return NO_INPUTS
    path = Path(source).expanduser()
    if str(path) == STDIN:
        return InputFiles.from_paths([Path("/dev/stdin")])
    files: list[Path] = []
    with suppress(InputError):  # raised again when the source is read
        files, _ = resolve_files(path, "all")
    files += [file for dataset in files if dataset.is_dir() for file in dataset.iterdir()]
    if not path.is_dir():
        return InputFiles.from_paths(files, partial(_matches_glob, path.resolve()))
    directories = {path.resolve(), *(file.parent.resolve() for file in files)}
    return InputFiles.from_paths(files, partial(_is_data_file, directories))


def _is_data_file(directories: set[Path], path: Path) -> bool:
    return path.parent in directories and get_format_suffix(path) in {*READERS, ".txt"}


def _matches_glob(pattern: Path, path: Path) -> bool:
    """Return whether the glob `pattern` matches `path` or its directory."""
    return path.full_match(pattern) or path.parent.full_match(pattern)
