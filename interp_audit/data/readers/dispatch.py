"""Stream the records of a file, by its format. No cell is converted to another type."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from interp_audit.data.readers.json_reader import read_json
from interp_audit.data.readers.records import BATCH_SIZE, RawRecord, iterate_rows, number_records
from interp_audit.data.readers.streams import InputFile, get_format_suffix
from interp_audit.data.readers.table_reader import has_header, read_delimited, read_workbook
from interp_audit.data.schemas.matching import SchemaSet
from interp_audit.errors import InputError
from interp_audit.formatting import summarize_error

_JSON_START = re.compile(r'[\s\ufeff]*(\[\s*)?(\{\s*"|\[\s*"(?:[^"\\]|\\.)*+"\s*(,|\]\s*\Z))')
_JSON_OBJECT_LINE = re.compile(r'^\{\s*".*\}\s*$', re.MULTILINE)


def read_files(paths: Iterable[Path], schemas: SchemaSet) -> Iterator[RawRecord]:
    """Yield the records of each file or `save_to_disk` directory in `paths`."""
    for path in paths:
        if path.is_dir():
            yield from _read_saved_dataset(path)
        else:
            file = InputFile(path)
            yield from READERS.get(file.suffix, _read_by_content)(file, schemas)


def find_blank_lines(path: Path) -> list[int]:
    """Return the numbers of the blank lines between a text file's texts, from its first text."""
    if not path.is_file() or get_format_suffix(path) in READERS:
        return []
    blank_mask = bytes(not line.strip() for line in _read_text_lines(InputFile(path)))
    return [number for number, is_blank in enumerate(blank_mask.strip(b"\1"), 1) if is_blank]


def _read_by_content(file: InputFile, schemas: SchemaSet) -> Iterator[RawRecord]:
    """Read one text per line, unless the content is JSON or a table."""
    head = next(file.read_chunks(), "")
    lines = [line for line in re.split("[\r\n]", head) if line.strip()]
    if head.startswith("version https://git-lfs."):
        raise InputError(f"{file.name} is a Git LFS pointer. Run `git lfs pull` to get the data.")
    if _JSON_START.match(head) or 2 * len(_JSON_OBJECT_LINE.findall(head)) > len(lines):
        return read_json(file, schemas)
    if not schemas.accepts_text_lines or has_header(lines, schemas, file.name):
        return read_delimited(file, schemas)
    return number_records(_read_text_lines(file), file.name)


def _read_text_lines(file: InputFile) -> Iterator[str]:
    """Yield the lines without terminators, and without the BOMs of concatenated files."""
    return (line.lstrip("\ufeff").rstrip("\r\n") for line in file.read_lines())


def _read_columnar(file: InputFile, schemas: SchemaSet) -> Iterator[RawRecord]:
    """Read a Parquet or Arrow file, one record batch at a time."""

    def iterate_batch_rows(stream: Any) -> Iterator[Any]:
        for batch in _open_record_batches(stream, file.suffix):
            batch.validate(full=True)  # pyarrow does not check the offsets in a corrupt IPC file
            schemas.match_header(batch.column_names, file.name)  # a dict would hide duplicates
            yield from iterate_rows(batch)

    with file.open_binary() as stream:
        yield from number_records(iterate_batch_rows(stream), file.name)


def _open_record_batches(stream: Any, suffix: str) -> Any:
    """Iterate over Parquet, the Arrow IPC file format (Feather) or the IPC stream format."""
    import pyarrow as pa

    if suffix == ".parquet":
        import pyarrow.parquet as pq

        parquet_file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        return parquet_file.iter_batches(BATCH_SIZE, use_threads=False)
    if stream.peek(6).startswith(b"ARROW1"):
        reader = pa.ipc.open_file(stream)
        return map(reader.get_batch, range(reader.num_record_batches))
    return pa.ipc.open_stream(stream)  # which `datasets` writes


def _read_saved_dataset(directory: Path) -> Iterator[RawRecord]:
    import datasets

    try:
        dataset = datasets.Dataset.load_from_disk(str(directory.absolute()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Could not read {directory}: {summarize_error(error)}") from error
    return number_records(iterate_rows(dataset), str(directory))


READERS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], read_json),
    **dict.fromkeys([".csv", ".tsv"], read_delimited),
    **dict.fromkeys([".xlsx", ".xlsm"], read_workbook),
    **dict.fromkeys([".parquet", ".arrow", ".feather"], _read_columnar),
}
