"""The ledger: an append-only JSONL file with one writer at a time and any number of readers."""

import json
import os
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from interp_audit.errors import InputError
from interp_audit.merging.audit.ledger_schema import FORMAT_VERSION, Entry, Plan
from interp_audit.outputs.names import LEDGER_FILE

_LINE_PREFIX = b'{"format_version":'
_MAX_LINE_BYTES = 2**26


@dataclass
class Ledger:
    """The latest plan and the entries by key. Without a `file`, they are only in memory."""

    file: Path | None = None
    plan: Plan | None = None
    entries: dict[str, Entry] = field(default_factory=dict)
    damaged_line_count: int = 0  # complete lines that could not be parsed
    first_damaged_line_number: int | None = None

    @classmethod
    def read(cls, directory: Path) -> Ledger:
        """Read the ledger in `directory`. An incomplete last line is skipped."""
        file = directory / LEDGER_FILE
        ledger = cls(file)
        try:
            with file.open("rb") as stream:
                ledger._load_lines(stream, file)
        except OSError as error:
            raise InputError(f"Could not read {file}: {error.strerror}.") from error
        if ledger.damaged_line_count and ledger.plan is None:
            raise InputError(
                f"{file}, line {ledger.first_damaged_line_number} is damaged, and no other line "
                "has the audit's plan. A ledger has one JSON object per line, in UTF-8. Restore "
                "it, or run the audit again."
            )
        return ledger

    @classmethod
    def open_for_append(cls, directory: Path) -> Ledger:
        """Read or create the ledger in the reserved `directory`, and remove an incomplete line."""
        file = directory / LEDGER_FILE
        ledger = cls(file)
        with _wrap_append_errors(file):
            directory.mkdir(parents=True, exist_ok=True)
            with file.open("a+b") as stream:
                stream.seek(0)
                has_ledger_prefix = _LINE_PREFIX.startswith(stream.read(len(_LINE_PREFIX)))
                stream.seek(0)
                complete_size, ends_with_newline = ledger._load_lines(stream, file)
                if not (has_ledger_prefix or ledger.plan or ledger.entries):
                    raise InputError(f"{file} is not an audit ledger. Choose another `out`.")
                stream.truncate(complete_size)
                if not ends_with_newline:
                    stream.write(b"\n")
        return ledger

    def has_result(self, key: str) -> bool:
        """Return whether the job `key` has an entry that did not fail. Failed jobs are retried."""
        return key in self.entries and self.entries[key].status != "failed"

    def add(self, record: Plan | Entry) -> None:
        """Append `record`, and flush it to the disk before returning."""
        if self.file:
            with _wrap_append_errors(self.file), self.file.open("ab") as stream:
                stream.write(record.model_dump_json().encode() + b"\n")
                stream.flush()
                os.fsync(stream.fileno())
        self._store_record(record)

    def _load_lines(self, stream: BinaryIO, file: Path) -> tuple[int, bool]:
        """Load all records. Return the complete lines' size, and whether they end in a newline."""
        complete_size, ends_with_newline = 0, True
        lines = iter(lambda: stream.readline(_MAX_LINE_BYTES + 1), b"")
        for line_number, line in enumerate(lines, 1):
            if len(line) > _MAX_LINE_BYTES:
                raise InputError(
                    f"{file}, line {line_number} is over {_MAX_LINE_BYTES >> 20} MiB, the limit "
                    "for a ledger. Remove that line."
                )
            if record := _parse_line(line, file):
                self._store_record(record)
            elif b"}\r{" in line:
                raise InputError(f"{file} has lines that end in CR alone. Save it with LF or CRLF.")
            elif not line.endswith(b"\n"):
                break  # the line is being written, or its write was interrupted
            elif line.removeprefix(BOM_UTF8).strip():
                self.damaged_line_count += 1
                self.first_damaged_line_number = self.first_damaged_line_number or line_number
            complete_size += len(line)
            ends_with_newline = line.endswith(b"\n")
        return complete_size, ends_with_newline

    def _store_record(self, record: Plan | Entry) -> None:
        """Keep `record` in memory. A plan replaces the last one; an entry only a failed one."""
        if isinstance(record, Plan):
            self.plan = record
        elif not self.has_result(record.key):
            self.entries[record.key] = record


def _parse_line(line: bytes, file: Path) -> Plan | Entry | None:
    """Return the record in `line`, or None if it is invalid. Raise for a newer format version."""
    version = 0
    with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
        content = json.loads(line)
        version = int(content["format_version"])
        if version <= FORMAT_VERSION:
            schema = Plan if content["kind"] == "plan" else Entry
            return schema.model_validate(content)
    if version > FORMAT_VERSION:
        raise InputError(f"{file} has the newer format version {version}. Upgrade interp-audit.")
    return None


@contextmanager
def _wrap_append_errors(file: Path) -> Iterator[None]:
    """Convert an `OSError` to an `InputError` that says how to resume."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Could not write {file}: {error.strerror}. Its entries are intact, so the same audit "
            "will resume from them."
        ) from error
