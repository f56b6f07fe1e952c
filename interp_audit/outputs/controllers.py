"""Controller files as outputs. A composition's report is written next to its controller."""

from dataclasses import dataclass
from pathlib import Path

from interp_audit.errors import InputError
from interp_audit.outputs.names import (
    ADAPTER_PATTERNS,
    COMPOSITION_FILE,
    LEDGER_FILE,
    MERGE_FILE,
    RESULT_FILE,
    is_generated_page,
    read_json_object,
)
from interp_audit.outputs.reservation import OutputKind

_RESERVED_PATTERNS = (RESULT_FILE, LEDGER_FILE, MERGE_FILE, *ADAPTER_PATTERNS)


class ControllerFile(OutputKind):
    """A single controller file."""

    is_directory = False
    input_message = "{} is also an input"

    def list_expected_names(self, path: Path) -> list[str]:
        return [path.name]

    def list_previous_names(self, path: Path) -> list[str]:
        """Return the report files of the composition that was written to `path`, if any."""
        report, page, table = get_report_files(choose_report_file(path))
        stored = read_json_object(report)
        if stored.get("controller_file") != path.name:
            return []
        names = [report.name]
        if is_generated_page(page):
            names.append(page.name)
        if stored.get("behaviour"):
            names.append(table.name)
        return names

    def validate_replaceable(self, path: Path) -> None:
        if any(map(path.match, _RESERVED_PATTERNS)):
            raise InputError(
                f"{path} is the name of a result or adapter file. `out` should end in .pt."
            )


@dataclass(frozen=True)
class CompositionFiles(ControllerFile):
    """A composed controller and its report files."""

    has_evaluation: bool  # whether a page and a table are written too

    def list_expected_names(self, path: Path) -> list[str]:
        report, page, table = get_report_files(choose_report_file(path))
        files = [path, report, page, table] if self.has_evaluation else [path, report]
        return [file.name for file in files]

    def validate_replaceable(self, path: Path) -> None:
        super().validate_replaceable(path)
        report = choose_report_file(path)
        if path in get_report_files(report) or path.name == COMPOSITION_FILE:
            raise InputError(f"{path} is a name of the report. `out` should end in .pt.")
        controller_name = _read_controller_name(report)
        if controller_name not in (None, path.name):
            raise InputError(f"{report} is the report of {controller_name}. Choose another `out`.")


def choose_report_file(controller_file: Path) -> Path:
    """Return the path of the JSON report for `controller_file`.

    That is `COMPOSITION_FILE`, unless another controller's report has that name or this controller
    already has a STEM_report.json.
    """
    default_report = controller_file.with_name(COMPOSITION_FILE)
    named_report = controller_file.with_name(f"{controller_file.stem}_report.json")
    is_default_available = _read_controller_name(default_report) in (None, controller_file.name)
    has_named_report = _read_controller_name(named_report) == controller_file.name
    return default_report if is_default_available and not has_named_report else named_report


def get_report_files(report: Path) -> tuple[Path, Path, Path]:
    """Return the paths of the JSON report, its HTML page and its CSV table."""
    return report, report.with_suffix(".html"), report.with_suffix(".csv")


def _read_controller_name(report: Path) -> str | None:
    """Return the name of the controller file that `report` describes, or None."""
    return read_json_object(report).get("controller_file")
