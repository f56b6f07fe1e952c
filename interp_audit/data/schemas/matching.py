"""Match a header to a row schema, and parse the matched cells into a row."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from interp_audit.errors import InputError
from interp_audit.formatting import format_excerpt

MAX_TEXT_LENGTH = 2**23  # characters; several long novels
_MAX_LISTED_COLUMNS = 40  # in an error message


def parse_text(value: Any) -> str:
    """Return `value` if it is a valid Unicode string within `MAX_TEXT_LENGTH`, else raise."""
    if not isinstance(value, str):
        raise ValueError(f"must be text, not {type(value).__name__}")
    if len(value) > MAX_TEXT_LENGTH:
        raise ValueError(
            f"has {len(value):,} characters, past the limit of {MAX_TEXT_LENGTH:,}. Split it"
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError("contains an unpaired UTF-16 surrogate") from error
    return value


@dataclass(frozen=True)
class Field:
    """One value of a row, read from the first column in `names` that is present."""

    names: tuple[str, ...]
    # Raises a ValueError whose message continues the sentence "column 'name' ...".
    parse: Callable[[Any], Any] = parse_text
    optional: bool = False
    is_mapped: bool = False  # the user selected its column, so that column must exist
    is_ignored: bool = False  # the user excluded its column

    @property
    def name(self) -> str:
        """The name in error messages and in the `column` mapping."""
        return self.names[0]

    @property
    def requires_column(self) -> bool:
        return self.is_mapped or not self.optional

    def find_column(self, columns: Container[str]) -> str | None:
        """Return the first of this field's normalized names that is in `columns`."""
        names = () if self.is_ignored else map(normalize_column_name, self.names)
        return next((name for name in names if name in columns), None)


@dataclass(frozen=True)
class RowSchema:
    """The fields of one kind of row, and its constructor.

    `build` takes one value per field, None for an absent optional one. It raises a ValueError for
    inconsistent values.
    """

    build: Callable[..., Any]
    fields: tuple[Field, ...]
    is_listed: bool = True  # whether the error for missing columns suggests it

    @property
    def required_names(self) -> list[str]:
        return [field.name for field in self.fields if field.requires_column]

    def __str__(self) -> str:
        return " and ".join(map(repr, self.required_names))

    def assign_columns(self, header: Iterable[str]) -> list[str | None] | None:
        """Return the column of each field, or None if a required column is absent.

        A column serves one field: the one that the user mapped to it, else the first that names it.
        """
        unassigned = set(header)
        columns: list[str | None] = [None] * len(self.fields)
        for index, field in sorted(enumerate(self.fields), key=lambda item: not item[1].is_mapped):
            column = field.find_column(unassigned)
            if column is not None:
                columns[index] = column
                unassigned.remove(column)
            elif field.requires_column:
                return None
        return columns

    def parse_row(self, cells: Sequence[Any], location: str) -> Any:
        """Build a row from one cell per field. Return None if all cells are empty."""
        if all(map(_is_empty, cells)):
            return None
        values: list[Any] = []
        for field, cell in zip(self.fields, cells, strict=True):
            if not _is_empty(cell):
                values.append(_parse_cell(field, cell, location))
            elif field.optional:
                values.append(None)
            else:
                raise InputError(
                    f"{location}: column {field.name!r} is empty. Fill it in, or remove the row."
                )
        try:
            return self.build(*values)
        except ValueError as error:
            raise InputError(f"{location}: {error}.") from error


def _parse_cell(field: Field, cell: Any, location: str) -> Any:
    try:
        return field.parse(cell)
    except ValueError as error:
        hint = f' To ignore that column, pass `column="{field.name}="`' if field.optional else ""
        raise InputError(f"{location}: column {field.name!r} {error}.{hint}") from error


@dataclass(frozen=True)
class SchemaMatch:
    """A schema, and the header index of each of its fields; None for an absent one."""

    schema: RowSchema
    column_indices: tuple[int | None, ...]

    def select_cells(self, cells: Sequence[Any]) -> list[Any]:
        """Return one of `cells` per field, or "" where the column or the cell is absent."""
        return [
            "" if index is None or index >= len(cells) else cells[index]
            for index in self.column_indices
        ]


@dataclass(frozen=True, eq=False)
class SchemaSet:
    """The schemas that a reader accepts, in order of precedence."""

    schemas: tuple[RowSchema, ...]
    hint: str  # ends the error for missing columns
    positional_schema: RowSchema | None = None  # for values without column names

    @property
    def accepts_text_lines(self) -> bool:
        """Whether each line of a text file without a header is a valid row."""
        return self.positional_schema is not None and len(self.positional_schema.fields) == 1

    def match_header(self, header: Sequence[Any], location: str) -> SchemaMatch | None:
        """Return the first schema that `header` satisfies, ignoring letter case and spacing."""
        try:
            return _match_normalized_header(self, tuple(map(normalize_column_name, header)))
        except ValueError as error:
            raise InputError(f"{location} {error}.") from error

    def create_missing_columns_error(self, header: Sequence[Any], location: str) -> InputError:
        """Return an error that lists the expected columns and those in `header`."""
        actual = ", ".join(format_excerpt(str(name), 30) for name in header[:_MAX_LISTED_COLUMNS])
        listed = [schema for schema in self.schemas if schema.is_listed] or self.schemas[-1:]
        expected = "; or ".join(dict.fromkeys(map(str, listed)))
        return InputError(
            f"{location} needs a column {expected}, but has: {actual or 'none'}. {self.hint}"
        )


@lru_cache(maxsize=256)  # every JSON record has a header to match
def _match_normalized_header(schemas: SchemaSet, header: tuple[str, ...]) -> SchemaMatch | None:
    for schema in schemas.schemas:
        columns = schema.assign_columns(header)
        if columns is None:
            continue
        if duplicate := next((name for name in columns if name and header.count(name) > 1), None):
            raise ValueError(f"has two columns named {duplicate!r}. Rename one")
        return SchemaMatch(schema, tuple(header.index(name) if name else None for name in columns))
    return None


def parse_record(record: Any, schemas: SchemaSet, location: str) -> Any:
    """Build a row from a mapping, a list of values or a single value. Return None if empty."""
    if isinstance(record, Mapping):
        values = list(record.values())
    else:
        values = list(record) if isinstance(record, list | tuple) else [record]
    if all(map(_is_empty, values)):
        return None
    if isinstance(record, Mapping):
        match = schemas.match_header(list(record), location)
        if match is None:
            raise schemas.create_missing_columns_error(list(record), location)
        return match.schema.parse_row(match.select_cells(values), location)
    schema = schemas.positional_schema
    if schema is None or len(values) != len(schema.fields):
        expected = schemas.schemas[0] if len(schemas.schemas) == 1 else "a text or named columns"
        raise InputError(f"{location} must contain {expected}, got {format_excerpt(str(record))}.")
    return schema.parse_row(values, location)


@lru_cache(maxsize=4096)
def normalize_column_name(name: Any) -> str:
    """Case-fold `name`, and replace its spaces and hyphens by underscores."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def _is_empty(value: Any) -> bool:
    """Return whether `value` is None, blank, or NaN, which pandas uses for an empty cell."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))
