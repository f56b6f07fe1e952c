"""Run directories as outputs."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

from interp_audit.errors import InputError
from interp_audit.locks import get_lock_file, hold_lock
from interp_audit.outputs.names import LEDGER_FILE, PAGE_FILE, RESULT_FILE, reject_other_results
from interp_audit.outputs.reservation import OutputKind
from interp_audit.reports.load import load_result


class RunDirectory(OutputKind):
    input_message = "The run could replace its input {}"

    def list_expected_names(self, path: Path) -> list[str]:
        """Table names depend on the result, so any CSV file that is there may be replaced."""
        tables = sorted(file.name for file in path.glob("*.csv", case_sensitive=False))
        return [*tables, "summary.csv", RESULT_FILE, PAGE_FILE]

    def list_previous_names(self, path: Path) -> list[str]:
        with suppress(InputError):
            return load_result(path / RESULT_FILE).list_file_names()
        return []

    def validate_replaceable(self, path: Path) -> None:
        reject_other_results(path, RESULT_FILE)


class AuditDirectory(RunDirectory):
    """The directory of the audit that owns its ledger."""

    def validate_replaceable(self, path: Path) -> None:
        reject_other_results(path, RESULT_FILE, LEDGER_FILE)

    def can_resume(self, path: Path) -> bool:
        return (path / LEDGER_FILE).exists()


def lock_report_files(directory: Path) -> AbstractContextManager[None]:
    """Wait for the jobs that share report files in `directory`, and exclude them briefly."""
    return hold_lock(get_lock_file(directory, "/report"))
