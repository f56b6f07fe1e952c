"""Open a stored result."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from interp_audit import reports
from interp_audit.errors import InputError
from interp_audit.files import StrPath, read_bounded_bytes
from interp_audit.formatting import summarize_error
from interp_audit.outputs.names import (
    ALIGNMENT_SIDES,
    COMPOSITION_FILE,
    MERGE_FILE,
    RESULT_FILE,
    has_result_marker,
)
from interp_audit.records import Record, describe_validation_error

_MAX_FILE_BYTES = 2**32
# By the stored `kind`. Only the class that is needed gets imported.
_RESULT_CLASS_LOADERS: dict[str, Callable[[], type[Record]]] = {
    "patch": lambda: reports.PatchResult,
    "robustness": lambda: reports.RobustnessResult,
    "likelihood": lambda: reports.LikelihoodResult,
    "minimal_pairs": lambda: reports.MinimalPairResult,
    "multiple_choice": lambda: reports.MultipleChoiceResult,
    "composition": lambda: reports.CompositionResult,
    "merge": lambda: reports.MergeResult,
    "align": lambda: reports.AlignResult,
    "audit": lambda: reports.AuditResult,
}


def load_result(folder: StrPath) -> Any:
    """Open a stored result of any released format version, without loading a model.

    Args:
        folder: A run directory, a merged checkpoint directory, or one of their JSON files.

    Returns:
        The result, with each JSON key as an attribute.
    """
    path = find_result_file(Path(folder).expanduser())
    try:
        if (content := read_bounded_bytes(path, _MAX_FILE_BYTES)) is None:
            raise ValueError(f"it is over {_MAX_FILE_BYTES >> 30} GiB")
        stored = json.loads(content)
        if not isinstance(stored, dict) or str(stored.get("kind")) not in _RESULT_CLASS_LOADERS:
            kinds = ", ".join(_RESULT_CLASS_LOADERS)
            raise ValueError(f"it must be one object, whose kind is one of {kinds}")
        if not isinstance(version := stored.get("format_version"), int | float):
            raise ValueError("its format_version must be a number")
        result_class = _RESULT_CLASS_LOADERS[stored["kind"]]()
        if version <= result_class.model_fields["format_version"].default:
            return result_class.model_validate(stored)
    except (OSError, ValueError, TypeError, RecursionError) as error:
        reason = _describe_error(error)
        raise InputError(f"{path} is not a result of interp-audit: {reason}.") from error
    raise InputError(f"{path} has the newer format version {version}. Upgrade interp-audit.")


def find_result_file(path: Path) -> Path:
    """Return the JSON file of the result in the directory `path`, or else `path` itself."""
    if not path.is_dir():
        return path
    files = [path / name for name in (RESULT_FILE, MERGE_FILE, COMPOSITION_FILE)]
    if has_result_marker(path, side_marker := f"{ALIGNMENT_SIDES[0]}/{MERGE_FILE}"):
        files.append(path / side_marker)
    if len(named_reports := list(path.glob("*_report.json"))) == 1:
        files += named_reports
    return next(filter(Path.exists, files), files[0])


def _describe_error(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return describe_validation_error(error)
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return getattr(error, "strerror", None) or summarize_error(error)
