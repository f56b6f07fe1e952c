"""Read sentences, text pairs or rows to score from a source."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from interp_audit.data import wikitext
from interp_audit.data.hub import resolve_hub_dataset
from interp_audit.data.readers.dispatch import read_files
from interp_audit.data.readers.listing import resolve_files
from interp_audit.data.readers.records import (
    RawRecord,
    is_table_object,
    iterate_rows,
    number_records,
)
from interp_audit.data.row_types import Document, MinimalPair, Row
from interp_audit.data.schemas.matching import Field, RowSchema, SchemaSet, parse_record
from interp_audit.data.schemas.registry import ColumnNames, select_row_schemas
from interp_audit.data.splits import get_mbpp_split, select_declared_splits, select_mbpp_split
from interp_audit.errors import InputError
from interp_audit.files import StrPath

Source = StrPath | Iterable[Any]  # a dataset name, file, directory or glob; or in-memory rows

SAMPLE_FILE = Path(__file__).with_name("sample_model_written.txt")
BUNDLED_FILES = {
    "sample": SAMPLE_FILE,
    "sample-pairs": SAMPLE_FILE.with_name("pairs_model_written.tsv"),
}
_DATASET_NAMES = (
    "sample, sample-pairs, wikitext, flores:LANG, blimp, multiblimp:LANG, gsm8k, mbpp, "
    "hf:ID[:CONFIG[:SPLIT]]"
)
_PATH_PATTERN = re.compile(r"[\w~.:-]*[/\\]\S*|\S+\.([a-z]{3,7}|gz|xz|bz2)", re.ASCII)
_SENTENCE_COLUMNS = ("text", "sentence", "sentence_good", "sen", "question", "prompt", "original")
# `read_sentence_pool` reads up to a fixed limit, or up to a limit per draw if that is higher.
_POOL_ROWS = 100_000
_POOL_ROWS_PER_DRAW = 10
_POOL_CHARACTERS = 2**24
_POOL_CHARACTERS_PER_DRAW = 2_000


class SourceList(list[str]):
    """A list of dataset names and paths, which is never interpreted as rows of text."""


@dataclass(frozen=True, slots=True)
class Pair:
    """Two texts to compare, and the perturbation that turned `original` into `modified`."""

    original: str
    modified: str
    operator: str = "custom"


class _VerbatimRow(NamedTuple):
    text: str  # not stripped
    document: Document | None  # None if `text` is blank


_PAIR_SCHEMA = RowSchema(Pair, (Field(("original",)), Field(("modified",))))
_PAIR_SCHEMAS = SchemaSet(
    (_PAIR_SCHEMA,), hint="Each row needs both columns.", positional_schema=_PAIR_SCHEMA
)


def get_source_name(source: Source) -> str:
    """Return the dataset name or path of `source`, or "in-memory"."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "in-memory"


def is_dataset_name(value: object) -> bool:
    """Return whether `value` names a bundled file or a hub dataset."""
    if not isinstance(value, str):
        return False
    return value.lower() in BUNDLED_FILES or resolve_hub_dataset(value) is not None


def is_source(value: object) -> bool:
    """Return whether `value` is a dataset name, a path or a table, as opposed to a single row."""
    if not isinstance(value, str):
        return isinstance(value, os.PathLike | list) or is_table_object(value)
    return (
        is_dataset_name(value) or _is_existing_file(value) or bool(_PATH_PATTERN.fullmatch(value))
    )


def _is_existing_file(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isfile(value)  # noqa: PTH113


def read_sentences(source: Source, column: str | None = None) -> list[str]:
    """Return the distinct stripped texts of `source`, in order."""
    return _extract_sentences(list(_iterate_texts(source, column)), source)


def read_sentence_pool(source: Source, column: str | None, n: int) -> tuple[list[str], int | None]:
    """Like `read_sentences`, but from a bounded prefix of the source, to draw `n` sentences from.

    Also return the number of rows in the prefix, or None if it is the entire source.
    """
    max_rows = max(_POOL_ROWS, _POOL_ROWS_PER_DRAW * n)
    max_characters = max(_POOL_CHARACTERS, _POOL_CHARACTERS_PER_DRAW * n)
    texts: list[str] = []
    character_count = 0
    for text in _iterate_texts(source, column):
        if len(texts) == max_rows or (character_count >= max_characters and len(texts) >= n):
            return _extract_sentences(texts, source), len(texts)
        texts.append(text)
        character_count += len(text)
    return _extract_sentences(texts, source), None


def _iterate_texts(source: Source, column: str | None) -> Iterator[str]:
    """Yield the stripped texts in `column`, by default the first of `_SENTENCE_COLUMNS`."""
    schema = RowSchema(str.strip, (Field((column,) if column else _SENTENCE_COLUMNS),))
    schemas = SchemaSet(
        (schema,), hint="Select one with `column`.", positional_schema=None if column else schema
    )
    return _read_all_splits(source, schemas)


def _extract_sentences(texts: list[str], source: Source) -> list[str]:
    """Deduplicate `texts`, after splitting them into sentences if they are WikiText paragraphs."""
    if wikitext.is_wikitext(texts):
        texts = list(wikitext.extract_sentences(texts))
    if not texts:
        raise InputError(f"{get_source_name(source)} contains no sentences.")
    return list(dict.fromkeys(texts))


def read_pairs(source: Source, n: int | None = None) -> list[Pair]:
    """Return the first `n` pairs. Whitespace is preserved, since it may be the perturbation."""
    pairs = list(islice(_read_all_splits(source, _PAIR_SCHEMAS), n))
    if not pairs:
        raise InputError(f"{get_source_name(source)} contains no pairs.")
    return pairs


def read_rows(
    source: Source, split: str | None = None, n: int | None = None, column: ColumnNames = None
) -> tuple[list[Row], str | None]:
    """Return the first `n` rows to score (per paradigm, if any), and the split that was selected.

    If `source` has several splits, `split=None` selects the held-out one, and "all" every row.
    """
    source_name = get_source_name(source)
    schemas = select_row_schemas(column)
    records, selected_split = _open_records(source, schemas, split)
    remaining_rows = _parse_records(records, schemas)
    rows = list(islice(remaining_rows, n))
    if not rows:
        raise InputError(f"The data ({source_name}) contains no rows.")
    all_rows = chain(rows, remaining_rows)
    if any(map(_get_paradigm, rows)):
        return list(_limit_per_paradigm(all_rows, n)), selected_split
    if any(map(get_mbpp_split, rows)):
        rows, mbpp_split = select_mbpp_split(all_rows, get_mbpp_split, split, n, source_name)
        return rows, mbpp_split or selected_split
    return rows, selected_split


def _get_paradigm(row: Row) -> str | None:
    return row.paradigm if isinstance(row, MinimalPair) else None


def _limit_per_paradigm(rows: Iterable[Row], n: int | None) -> Iterator[Row]:
    """Yield the first `n` rows of each paradigm."""
    row_counts: Counter[str | None] = Counter()
    for row in rows:
        paradigm = _get_paradigm(row)
        row_counts[paradigm] += 1
        if n is None or row_counts[paradigm] <= n:
            yield row


def read_text_stream(
    source: Source, split: str | None = None, n: int | None = None, column: ColumnNames = None
) -> tuple[list[str], str | None]:
    """Return the verbatim texts, blank ones included, up to non-blank row `n`; and the split.

    A line of a text file comes without its line terminator.
    """
    source_name = get_source_name(source)
    schemas = select_row_schemas(column)
    records, selected_split = _open_records(source, schemas, split)
    remaining_rows = (_parse_verbatim_row(record, schemas) for record in records)
    rows = []
    document_count = 0
    for row in remaining_rows:
        rows.append(row)
        if row.document:
            document_count += 1
        if document_count == n:
            break
    if not document_count:
        raise InputError(f"The data ({source_name}) contains no rows.")
    if any(get_mbpp_split(row.document) for row in rows):
        non_blank_rows = (row for row in chain(rows, remaining_rows) if row.document)
        rows, mbpp_split = select_mbpp_split(
            non_blank_rows, lambda row: get_mbpp_split(row.document), split, n, source_name
        )
        selected_split = mbpp_split or selected_split
    return [row.text for row in rows], selected_split


def _parse_verbatim_row(record: RawRecord, schemas: SchemaSet) -> _VerbatimRow:
    """Parse `record`, which must be plain text, and keep its unstripped text too."""
    location, value = record
    row = parse_record(value, schemas, location)
    if row is not None and not isinstance(row, Document):
        raise InputError(
            f"{location} is a {type(row).__name__} row, but `concatenate=True` requires plain "
            'text. Select one column with `column="text=NAME"`.'
        )
    if isinstance(value, Mapping) and (match := schemas.match_header(list(value), location)):
        value = match.select_cells(list(value.values()))
    cell = next(iter(value), "") if isinstance(value, list | tuple) else value
    return _VerbatimRow(cell if isinstance(cell, str) else "", row)


def _read_all_splits(source: Source, schemas: SchemaSet) -> Iterator[Any]:
    """Yield the rows of every split, or of the default split if `source` is a dataset name."""
    records, _ = _open_records(source, schemas, None if is_dataset_name(source) else "all")
    return _parse_records(records, schemas)


def _parse_records(records: Iterable[RawRecord], schemas: SchemaSet) -> Iterator[Any]:
    """Yield the row of each record that is not empty."""
    return filter(None, (parse_record(value, schemas, location) for location, value in records))


def _open_records(
    source: Source, schemas: SchemaSet, split: str | None
) -> tuple[Iterator[RawRecord], str | None]:
    """Return the records of the requested `split`, lazily, and the split that was selected."""
    if not isinstance(source, str | os.PathLike):
        return _open_in_memory_records(source, split)
    # A dataset name takes precedence over a path, so that a run is the same in any directory.
    if isinstance(source, str) and source.lower() in BUNDLED_FILES:
        return read_files([BUNDLED_FILES[source.lower()]], schemas), None
    if isinstance(source, str) and (hub_dataset := resolve_hub_dataset(source, split)):
        if split == "all":
            raise InputError(f'`split="all"` is for local data. Select one split of {source}.')
        return hub_dataset.read_records()
    path = Path(source).expanduser()
    files, selected_split = resolve_files(path, split)
    if not files:
        raise InputError(
            f"There is no file or directory {path}. The named datasets are: {_DATASET_NAMES}."
        )
    return read_files(files, schemas), selected_split


def _open_in_memory_records(
    source: Any, split: str | None
) -> tuple[Iterator[RawRecord], str | None]:
    """Like `_open_records`, for a table object, a `DatasetDict` or an iterable of rows."""
    tables = [source]
    selected_split = None
    is_mapping = isinstance(source, Mapping)
    if is_mapping and all(map(is_table_object, source.values())):  # a DatasetDict
        names, selected_split = select_declared_splits(source, split, "The data")
        tables = [source[name] for name in names]
    elif is_mapping or not (is_table_object(source) or isinstance(source, Iterable)):
        raise InputError(
            f"A source is a name, a path, a table or a list of rows, not {type(source).__name__}."
        )
    elif isinstance(source, list | tuple) and source and all(map(_is_existing_file, source)):
        raise InputError("Pass one source, not a list of files. Use a directory or a glob.")
    rows = (_convert_pair_object(row) for table in tables for row in iterate_rows(table))
    return number_records(rows, "The data"), selected_split


def _convert_pair_object(row: Any) -> Any:
    """Convert a pair of an earlier result to a mapping. Any other row is returned unchanged."""
    return {"original": row.original, "modified": row.modified} if hasattr(row, "modified") else row
