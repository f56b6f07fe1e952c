"""A raw record is one unparsed row of any source: a line, a mapping or a JSON value."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

RawRecord = tuple[str, Any]  # the location for error messages, and the value
BATCH_SIZE = 64  # rows; small, because one row may be an entire book


def number_records(values: Iterable[Any], source_name: str) -> Iterator[RawRecord]:
    """Pair each of `values` with its location, counting rows from 1."""
    return ((f"{source_name}, row {number}", value) for number, value in enumerate(values, 1))


def is_table_object(source: object) -> bool:
    """Detect a DataFrame, an Arrow table or a `datasets` object without importing its library."""
    return any(hasattr(source, name) for name in ("iterrows", "to_pylist", "with_format"))


def iterate_rows(table: Any) -> Iterator[Any]:
    """Yield the rows of a table object or any iterable as built-in Python values."""
    if hasattr(table, "to_pylist"):
        for start in range(0, len(table), BATCH_SIZE):
            yield from map(_drop_nested_nulls, table.slice(start, BATCH_SIZE).to_pylist())
    elif hasattr(table, "iterrows"):
        for start in range(0, len(table), BATCH_SIZE):
            yield from _convert_numpy(table.iloc[start : start + BATCH_SIZE].to_dict("records"))
    elif hasattr(table, "with_format") and getattr(table, "format", {}).get("type") != "custom":
        # A custom format is the user's transform, and must stay applied.
        yield from map(_drop_nested_nulls, table.with_format(None))
    else:
        yield from map(_convert_numpy, table)


def _drop_nested_nulls(value: Any, is_row: bool = True) -> Any:
    """Remove the None fields that Arrow adds to give all structs of a column the same keys."""
    if isinstance(value, list):
        return [_drop_nested_nulls(item, is_row=False) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _drop_nested_nulls(item, is_row=False)
        for key, item in value.items()
        if is_row or item is not None
    }


def _convert_numpy(value: Any) -> Any:
    """Replace NumPy arrays and scalars, at any depth, by lists and Python scalars."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _convert_numpy(item) for key, item in value.items()}
    return list(map(_convert_numpy, value)) if isinstance(value, list) else value
