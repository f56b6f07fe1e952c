"""Parsers of single cells. Each raises a ValueError whose message follows the column's name."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

from interp_audit.data.schemas.matching import parse_text

_REPR_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|array\(|,\s*dtype=[^)]*|[\w.+-]+|\S"""
)


def parse_text_or_number(value: Any) -> str:
    """Parse text, or format a number: the answer 4 is text in CSV, but a number in JSON."""
    return str(value) if isinstance(value, Real) else parse_text(value)


def parse_label(value: Any) -> str:
    """Parse text or a number, without surrounding whitespace."""
    return parse_text_or_number(value).strip()


def parse_integer(value: Any) -> int | None:
    """Return `value` as a non-negative integer, or None if it is not one."""
    return int(value) if str(value).strip().isdecimal() else None


def decode_nested(value: Any) -> Any:
    """Convert a list or mapping to built-in containers. Any other value is returned unchanged.

    A string is decoded if it is a list or object in JSON, or in Python's or NumPy's `repr`.
    """
    if not isinstance(value, str):
        return _to_builtin(value)
    stripped = value.strip()
    if stripped.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(stripped)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            literal = ast.literal_eval(_convert_numpy_repr(stripped))
            if isinstance(literal, list | dict):
                return literal
    return value


def _convert_numpy_repr(text: str) -> str:
    """Rewrite `['a' 'b']` and `array([...], dtype=...)`, from `Dataset.to_csv`, as lists."""
    tokens: list[str] = []
    for token in _REPR_TOKEN.findall(text):
        if token.startswith(",") and "dtype=" in token:
            continue
        if tokens and tokens[-1] not in "[{(,:" and token not in "]}),:":
            tokens.append(",")
        tokens.append("(" if token == "array(" else token)
    return "".join(tokens)


def _to_builtin(value: Any) -> Any:
    """Recursively convert mappings to dicts, other iterables to lists, and NumPy scalars."""
    if isinstance(value, Mapping):
        return {key: _to_builtin(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_to_builtin(item) for item in value]
    return value.item() if hasattr(value, "item") else value


def parse_list(value: Any) -> list[Any]:
    decoded = decode_nested(value)
    if isinstance(decoded, str):
        raise ValueError("must be a list, written as JSON")
    if not isinstance(decoded, list):
        raise ValueError(f"must be a list, not {type(decoded).__name__}")
    return decoded


def parse_text_list(value: Any) -> list[str]:
    return [parse_text(item) for item in parse_list(value)]


def parse_mapping(value: Any) -> dict[str, Any]:
    """Parse an object, without its None values."""
    decoded = decode_nested(value)
    if not isinstance(decoded, dict):
        raise ValueError("must be an object, written as JSON")
    return drop_nulls(decoded)


def parse_context(value: Any) -> str:
    """Parse one passage, or a list of passages, which are joined by blank lines."""
    decoded = decode_nested(value)
    if isinstance(decoded, list) and all(isinstance(item, str) for item in decoded):
        return parse_text("\n\n".join(decoded))
    return parse_text_or_number(value)


def parse_answer(value: Any) -> str:
    """Parse an answer, or take the first of SQuAD's `{"text": [...]}`."""
    decoded = decode_nested(value)
    if isinstance(decoded, dict) and isinstance(decoded.get("text"), list):
        if not decoded["text"]:
            raise ValueError("lists no answer. Remove the unanswerable rows")
        return parse_text_or_number(decoded["text"][0])
    return parse_text_or_number(value)


def parse_first_answer(value: Any) -> str:
    """Like `parse_answer`, but a list is one of alternative answers, of which the first counts."""
    decoded = decode_nested(value)
    return parse_answer({"text": decoded} if isinstance(decoded, list) else value)


def drop_nulls(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the None values, which Arrow adds to give all structs of a column the same keys."""
    return {key: value for key, value in mapping.items() if value is not None}
