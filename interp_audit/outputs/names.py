"""The names of result files, and predicates that identify existing results."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from interp_audit.errors import InputError
from interp_audit.locks import TEMPORARY_PREFIX

RESULT_FILE = "result.json"
PAGE_FILE = "report.html"
LEDGER_FILE = "ledger.jsonl"
MERGE_FILE = "merge.json"
CARD_FILE = "README.md"
COMPOSITION_FILE = "composition_report.json"
ALIGNMENT_SIDES = ("a", "b")
ADAPTER_PATTERNS = ("adapter_config.json", "adapter_model.*")
_LEGACY_LOCK_FILE = ".ledger.lock"  # left behind by release 0.4.0
_PAGE_SIGNATURE = b"content=\"default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inl"
_RESULT_DESCRIPTIONS = {
    RESULT_FILE: "a run",
    LEDGER_FILE: "an audit",
    MERGE_FILE: "a merged or aligned model",
    **{f"{side}/{MERGE_FILE}": "an alignment" for side in ALIGNMENT_SIDES},
}


def list_entries(directory: Path) -> list[str]:
    """Return the names in `directory`, if it exists, without locks and staging directories."""
    names = (path.name for path in directory.glob("*"))
    return [name for name in names if not name.startswith((TEMPORARY_PREFIX, _LEGACY_LOCK_FILE))]


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty dictionary if it contains none."""
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and isinstance(stored := json.loads(path.read_bytes()), dict):
            return stored
    return {}


def is_generated_page(path: Path) -> bool:
    """Recognize a page of this package by its content security policy."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _PAGE_SIGNATURE in file.read(1024)


def has_result_marker(directory: Path, marker: str) -> bool:
    """Return whether `directory / marker` exists and is a result, not another tool's file."""
    if marker == LEDGER_FILE:
        return (directory / marker).is_file()
    stored = read_json_object(directory / marker)
    # Two separate merges in subdirectories `a` and `b` are not an alignment.
    return "format_version" in stored and ("/" not in marker or stored.get("kind") == "align")


def is_result(path: Path) -> bool:
    """Return whether `path` is a result directory, a controller or a composition's report."""
    if path.is_dir():
        return any(has_result_marker(path, marker) for marker in _RESULT_DESCRIPTIONS)
    if path.stem.endswith("_report"):
        return read_json_object(path.with_suffix(".json")).get("kind") == "composition"
    return path.suffix == ".pt"


def reject_other_results(directory: Path, *allowed_markers: str) -> None:
    """Raise if `directory` contains a result whose marker file is not in `allowed_markers`."""
    other_markers = sorted(_RESULT_DESCRIPTIONS.keys() - allowed_markers)
    if marker := next((name for name in other_markers if has_result_marker(directory, name)), None):
        raise InputError(
            f"{directory} contains {_RESULT_DESCRIPTIONS[marker]} ({marker}), which `force=True` "
            "does not replace with another kind of result. Delete it, or choose another `out`."
        )
