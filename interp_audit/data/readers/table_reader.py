"""Read tables that have a header row: delimited text and Excel workbooks.

The `csv` module parses the text, because it converts no cell and rejects malformed quoting.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any
from zipfile import ZipFile

from interp_audit.data.readers.records import RawRecord
from interp_audit.data.readers.streams import InputFile
from interp_audit.data.schemas.matching import SchemaMatch, SchemaSet
from interp_audit.errors import InputError
from interp_audit.tables import unescape_formula

_MAX_HEADER_LINE = 20
_DELIMITERS = ",;\t|"
_MAX_HEADER_LENGTH = 100_000  # below the csv module's field size limit
_MAX_WORKBOOK_BYTES = 2**30
_QUOTING_SAMPLE_LINES = 500
_DATA_VALUE = re.compile(r"\s\S*[.?!]$|^-?\d+(\.\d+)?$|(\s\S+){5}")  # a sentence or a number
_COLUMN_NAME = re.compile(r"([a-z_][\w .()/#-]{0,39})?", re.ASCII | re.IGNORECASE)
_QUOTED_FIELD = re.compile(r'"(?:[^"]|"")*+"')
_QUOTED_TSV = re.compile(rf'(?:(?:{_QUOTED_FIELD.pattern}|[^"\t\r\n]*+)(?:[\t\r\n]|\Z))*+')
_RUN_PAIRS_COLUMNS = {"pair", "operator", "original", "modified"}  # of a run's pairs.csv


@dataclass(frozen=True)
class _Header:
    names: list[str]
    match: SchemaMatch
    line_number: int
    delimiter: str  # "" in a workbook

    @property
    def column_count(self) -> int:
        """The number of columns, without unnamed trailing ones."""
        return max(index for index, name in enumerate(self.names) if name) + 1

    def is_complete_row(self, line: str) -> bool:
        """Return whether `line` has one cell per column if quotes are ordinary characters."""
        return self.column_count <= line.count(self.delimiter) + 1 <= len(self.names)


def _split_line(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:_MAX_HEADER_LENGTH]], delimiter=delimiter), [])
    return [cell.strip(' "') for cell in cells]


def _find_header(
    candidates: Iterable[dict[str, list[str]]], schemas: SchemaSet, file_name: str
) -> _Header | list[str]:
    """Return the first line that matches one of `schemas`, or else the widest line's cells.

    `candidates` has each line's cells under each possible delimiter.
    """
    widest_row: list[str] = []
    for line_number, cells_by_delimiter in enumerate(candidates, 1):
        preceding_width = sum(map(bool, widest_row))
        for delimiter, cells in cells_by_delimiter.items():
            # Below an equally wide row, a line with a sentence or a number is data.
            is_data = 1 < len(cells) == preceding_width and any(map(_DATA_VALUE.search, cells))
            if not is_data and (match := schemas.match_header(cells, file_name)):
                return _Header(cells, match, line_number, delimiter)
            if any(cells) and len(cells) > len(widest_row):
                widest_row = cells
    return widest_row


def has_header(lines: Sequence[str], schemas: SchemaSet, file_name: str) -> bool:
    """Return whether a file that starts with the non-blank `lines` is a table, not plain text."""
    for index, line in enumerate(lines[:_MAX_HEADER_LINE]):
        for delimiter in _DELIMITERS:
            cells = _split_line(line, delimiter)
            is_match = schemas.match_header(list(dict.fromkeys(cells)), file_name) is not None
            if is_match and (index == 0 if len(cells) == 1 else delimiter == "\t"):
                return True
            if is_match and len(cells) == 1 and cells[0].islower():
                raise InputError(
                    f"{file_name} is ambiguous: the line {cells[0]!r} is either a header below a "
                    "title, or a text. Remove the title, or save the texts as JSONL."
                )
            are_names = all(map(_COLUMN_NAME.fullmatch, cells))
            if len(cells) == 1 or not are_names or any(map(_DATA_VALUE.search, cells)):
                continue
            # Prose has a space after each comma, and a varying number of commas per line.
            is_compact = delimiter + " " not in line and sum(map(bool, cells)) > 1
            body = lines[index + 1 : index + 1 + _MAX_HEADER_LINE]
            row_count = sum(len(_split_line(row, delimiter)) == len(cells) for row in body)
            if [is_match, is_compact, row_count > 0.75 * len(body)].count(True) >= 2:
                return True
    return False


def read_delimited(file: InputFile, schemas: SchemaSet) -> Iterator[RawRecord]:
    """Yield the rows of a CSV or TSV file as mappings, detecting its header and delimiter."""
    lines = file.read_lines()
    head = list(islice(lines, _MAX_HEADER_LINE))
    # The suffix decides the delimiter only for a header with one column.
    delimiters = ("\t" if file.suffix == ".tsv" else ",") + _DELIMITERS

    def split_by_each_delimiter(line: str) -> dict[str, list[str]]:
        by_frequency = sorted(delimiters, key=line.count, reverse=True)
        return {delimiter: _split_line(line, delimiter) for delimiter in by_frequency}

    header = _find_header(map(split_by_each_delimiter, head), schemas, file.name)
    if not isinstance(header, _Header):
        raise schemas.create_missing_columns_error(header, file.name)
    lines_from_header = chain(head[header.line_number - 1 :], lines)
    yield from _build_records(_parse_rows(lines_from_header, header, file.name), header)


def _parse_rows(lines: Iterator[str], header: _Header, file_name: str) -> Iterator[RawRecord]:
    """Yield the location and cells of each row in `lines`, whose first line is the header."""
    header_line = next(lines)
    # Only TSV is also commonly written without quoting. None means undetermined.
    needs_detection = header.delimiter == "\t" and '"' not in header_line
    is_quoted = None if needs_detection else True
    dialect: Any = {
        "delimiter": header.delimiter,
        "skipinitialspace": header.delimiter + " " in header_line,
        "strict": True,
    }
    line_number = header.line_number + 1
    previous_line = ""
    while line := next(lines, ""):
        if needs_detection and '"' in line:  # all earlier lines parse the same either way
            lookahead = list(islice(lines, 2 * _QUOTING_SAMPLE_LINES))
            is_quoted = _detect_tsv_quoting([previous_line, line, *lookahead], header)
            dialect["quoting"] = csv.QUOTE_NONE if is_quoted is False else csv.QUOTE_MINIMAL
            lines = chain(lookahead, lines)
            needs_detection = False
        reader = csv.reader(chain([line], lines), **dialect)
        location = f"{file_name}, line {line_number}"
        try:
            cells = next(reader)
        except csv.Error as error:
            raise InputError(
                f'{location}: {error}. Enclose a cell that contains " in quotes, and double each ".'
            ) from error
        line_number += reader.line_num
        previous_line = line
        if is_quoted is None and reader.line_num > 1:
            merged_lines = filter(None, re.split("[\r\n]", "\t".join(cells)))
            if all(map(header.is_complete_row, merged_lines)):
                raise InputError(
                    f"{location} is ambiguous: its quote closes on line {line_number - 1}, so "
                    "these lines are either separate rows or one multi-line cell. Save the file as "
                    "CSV or JSONL."
                )
        # In locales where Excel separates by semicolons, it does not quote the commas in prose.
        if len(header.names) == 1 and line[0] != '"' and all(cell[:1] == " " for cell in cells[1:]):
            cells = [header.delimiter.join(cells)]
        yield location, cells


def _detect_tsv_quoting(lines: Sequence[str], header: _Header) -> bool | None:
    """Return True if `lines` use CSV quoting, False if quotes are text, None without evidence."""
    text = "".join(lines)
    valid_prefix = _QUOTED_TSV.match(text)
    # The end of the sample may truncate a quoted cell, so only its first half has to be valid.
    is_valid = valid_prefix and valid_prefix.end() >= sum(map(len, lines[:_QUOTING_SAMPLE_LINES]))
    if is_valid and '""' in text:
        return True
    if not all(header.is_complete_row(line) for line in lines if '"' in line):
        return None
    if not is_valid:
        return False
    cells = [cell for cell in re.split("[\t\r\n]", text) if '"' in cell]
    unquoted_text = "".join(line for line in lines if '"' not in line)
    if not unquoted_text.strip() or not all(map(_QUOTED_FIELD.fullmatch, cells)):
        return None
    # A writer that quotes selectively does so for a separator (Excel) or surrounding whitespace.
    separators = set(",;") - set(unquoted_text)
    if all(separators & set(cell) or cell[1:-1] != cell[1:-1].strip() for cell in cells):
        return None
    return False


def _build_records(rows: Iterable[RawRecord], header: _Header) -> Iterator[RawRecord]:
    """Convert each list of cells in `rows` to a mapping by column name."""
    column_count = header.column_count
    select_cells = header.match.select_cells
    selected_names = select_cells(header.names)
    is_escaped = _RUN_PAIRS_COLUMNS.issubset(header.names)
    for location, cells in rows:
        if any(str(cell).strip() for cell in cells[column_count:]):
            hint = f" Enclose a cell that contains {header.delimiter!r} in quotes."
            raise InputError(
                f"{location} has more cells than the header.{hint if header.delimiter else ''}"
            )
        if [str(cell).strip(' "\ufeff') for cell in select_cells(cells)] == selected_names:
            continue  # the header of a concatenated file
        if is_escaped:
            cells = [unescape_formula(cell) if isinstance(cell, str) else cell for cell in cells]
        yield location, dict(zip(header.names, cells + [""] * column_count, strict=False))


def read_workbook(file: InputFile, schemas: SchemaSet) -> Iterator[RawRecord]:
    """Yield the rows of the only worksheet that matches one of `schemas`, as mappings."""
    import openpyxl

    with file.open_binary() as stream:
        if sum(entry.file_size for entry in ZipFile(stream).infolist()) > _MAX_WORKBOOK_BYTES:
            raise InputError(f"{file.name} exceeds the limit of 1 GiB unpacked. Save it as CSV.")
        tables = {}
        unmatched_names = []
        for sheet in openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some writers store a range that omits rows
            rows = (list(map(_convert_excel_cell, row)) for row in sheet.iter_rows())
            candidates = ({"": [str(cell).strip() for cell in row]} for row in rows)
            header = _find_header(islice(candidates, _MAX_HEADER_LINE), schemas, file.name)
            if isinstance(header, _Header):
                tables[sheet.title] = header, enumerate(rows, header.line_number + 1)
            else:
                unmatched_names += header
        if not tables:
            raise schemas.create_missing_columns_error(unmatched_names, file.name)
        if len(tables) > 1:
            raise InputError(
                f"{file.name} has data in several sheets: {', '.join(map(repr, tables))}. "
                "Save each sheet as a separate file."
            )
        [(header, numbered_rows)] = tables.values()
        located_rows = ((f"{file.name}, row {number}", row) for number, row in numbered_rows)
        yield from _build_records(located_rows, header)


class ExcelError:
    """A cell such as #NAME?. Like a date, it is rejected only in a column that is used."""


def _convert_excel_cell(cell: Any) -> Any:
    """Return a text, number or empty cell as a string, and any other as a non-string."""
    from openpyxl.utils.escape import unescape

    if cell.data_type == "e":
        return ExcelError()
    if isinstance(cell.value, str):
        return unescape(cell.value)  # Excel stores CR as _x000D_
    if cell.value is None:
        return ""
    return str(cell.value) if cell.data_type == "n" else cell.value
