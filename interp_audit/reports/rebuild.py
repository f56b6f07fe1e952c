"""Rebuild the report of a stored result, in its directory or in another one."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from interp_audit.errors import InputError
from interp_audit.files import StrPath, validate_output_path, write_files
from interp_audit.merging.audit.ledger import Ledger
from interp_audit.outputs.controllers import get_report_files
from interp_audit.outputs.inputs import InputFiles
from interp_audit.outputs.model_card import has_user_card
from interp_audit.outputs.names import (
    ALIGNMENT_SIDES,
    CARD_FILE,
    LEDGER_FILE,
    MERGE_FILE,
    PAGE_FILE,
    RESULT_FILE,
    read_json_object,
)
from interp_audit.outputs.reservation import Output, OutputKind, reserve_output
from interp_audit.reports.audit.result import AuditResult
from interp_audit.reports.base import Report
from interp_audit.reports.load import find_result_file, load_result
from interp_audit.reports.page import render_page
from interp_audit.reports.run_directory import AuditDirectory, RunDirectory, lock_report_files
from interp_audit.staging import wrap_write_errors


def resolve_result_paths(arguments: Iterable[StrPath]) -> list[Path]:
    """Return the distinct absolute paths. Raise unless there is one, or all are audits."""
    paths = list(dict.fromkeys(map(_resolve_result_path, arguments)))
    hint = "Give one run directory, or the directories of several audits."
    if not paths:
        raise InputError(hint)
    for path in paths:
        if len(paths) > 1 and not _has_ledger(path):
            raise InputError(f"{path} has no {LEDGER_FILE}. {hint}")
    return paths


def load_report(paths: Sequence[Path]) -> Report:
    """Analyze the ledgers in `paths`, or load the one other result there."""
    if _has_ledger(paths[0]):
        return AuditResult.from_ledgers([Ledger.read(path) for path in paths])
    return load_result(paths[0])


def write_report(paths: Sequence[Path], out: StrPath, force: bool) -> Report:
    """Write the report of the results at `paths` as the new run directory `out`."""
    inputs = InputFiles.from_paths(find_result_file(p) for p in paths if not _has_ledger(p))
    with reserve_output(out, force, RunDirectory(), inputs) as output:
        result = load_report(paths)
        result.write_run(output)
    return result


def find_in_place_page(source: StrPath, out: StrPath) -> Path | None:
    """Return the page of the result at `source`, if `out` is the directory of that result."""
    path = _resolve_result_path(source)
    directory = Path(out).expanduser()
    if directory.resolve() != (path if path.is_dir() else path.parent):
        return None
    result_file = find_result_file(path)
    if _has_ledger(path) or result_file.name in (RESULT_FILE, MERGE_FILE):
        return directory / PAGE_FILE
    is_composition = read_json_object(result_file).get("kind") == "composition"
    return directory / get_report_files(result_file)[1].name if is_composition else None


def rewrite_report_in_place(path: Path, page: Path) -> Report:
    """Rewrite `page` and the other report files of the result at `path`."""
    directory = page.parent
    result_file = find_result_file(path)
    if _has_ledger(path):  # not reserved, since a running audit holds the reservation
        validate_output_path(directory, is_directory=True)
        with wrap_write_errors(directory), lock_report_files(directory):
            audit = load_report([path])
            audit.write_run(Output(directory, AuditDirectory(), force=True))
        return audit
    if page.name != PAGE_FILE:
        with wrap_write_errors(directory), lock_report_files(directory):
            composition = load_result(result_file)
            write_files(directory, composition.render_report_files(result_file))
        return composition
    with reserve_output(directory, force=True, kind=OutputKind()) as output:
        result = load_result(result_file)
        if result_file.name != RESULT_FILE:
            return _rewrite_page_and_model_cards(result, result_file, output)
        result.write_run(output)
        return result


def _has_ledger(path: Path) -> bool:
    return (path / LEDGER_FILE).is_file()


def _resolve_result_path(argument: StrPath) -> Path:
    """Return `argument` as an absolute path; for a run's ledger or result file, its directory."""
    path = Path(argument).expanduser()
    if not path.is_file():
        return path.resolve()
    directory = path.parent.resolve()  # the file itself may be a link into a cache
    return directory if path.name in (LEDGER_FILE, RESULT_FILE) else directory / path.name


def _rewrite_page_and_model_cards(result: Report, result_file: Path, output: Output) -> Report:
    """Rewrite the reports of a merge or an alignment. Return `result` with a note per user card."""
    is_alignment = result_file.parent != output.path.resolve()
    files = {PAGE_FILE: render_page(result)}
    notes = []
    for subdirectory in map(Path, ALIGNMENT_SIDES if is_alignment else ["."]):
        directory = output.path / subdirectory
        if has_user_card(directory):
            notes.append(f"{directory / CARD_FILE} is not a generated card, so it was kept.")
        elif (directory / MERGE_FILE).is_file():
            files[str(subdirectory / CARD_FILE)] = load_result(directory / MERGE_FILE).render_card()
    output.write_files(files)
    return result.model_copy(update={"notes": [*result.notes, *notes]})
