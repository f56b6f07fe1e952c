"""Stream the records of JSON Lines or of one JSON list, whichever the content is."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from interp_audit.data.readers import streams
from interp_audit.data.readers.records import RawRecord, number_records
from interp_audit.data.schemas.matching import SchemaSet
from interp_audit.errors import InputError

_MAX_VALUE_LENGTH = 2**27
_MIN_STREAMED_LIST_LENGTH = 2**20  # a shorter list may be one row of JSON Lines
_MAX_TOKEN_LENGTH = 16  # of a literal or an escape sequence that a chunk boundary can truncate
_NON_WHITESPACE = re.compile(r"[^\s\ufeff]")  # concatenated files contain BOMs
_DECODER = json.JSONDecoder()


def read_json(file: streams.InputFile, schemas: SchemaSet) -> Iterator[RawRecord]:
    """Yield one record per top-level value or, if there is only one, per row inside it."""
    scanner = _JsonScanner(file)
    if scanner.peek_character() == "[" and not scanner.peek_value(_MIN_STREAMED_LIST_LENGTH):
        yield from number_records(scanner.iterate_list(), file.name)
    elif scanner.peek_character():
        location, value = scanner.read_record()
        if not scanner.peek_character() and (rows := _find_rows(value, schemas)) is not None:
            yield from number_records(rows, file.name)
        else:
            yield location, value
        while scanner.peek_character():
            yield scanner.read_record()


def _find_rows(value: Any, schemas: SchemaSet) -> list[Any] | None:
    """Return the rows of a file's only value: itself, or a list under a key, as in result.json."""
    if isinstance(value, dict) and schemas.match_header(list(value), "The file") is None:
        lists = [item for item in value.values() if isinstance(item, list)]
        value = value.get("pairs", lists[0] if len(lists) == 1 else None)
    return value if isinstance(value, list) else None


class _JsonScanner:
    """Decodes one value at a time, buffering only as much of the file as that value requires."""

    def __init__(self, file: streams.InputFile) -> None:
        self._file_name = file.name
        self._chunks = file.read_chunks()
        self._buffer = ""
        self._index = 0
        self._line_number = 1

    @property
    def location(self) -> str:
        return f"{self._file_name}, line {self._line_number}"

    def peek_character(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while not (match := _NON_WHITESPACE.search(self._buffer, self._index)):
            self._advance_to(len(self._buffer))
            if not self._extend_buffer():
                return ""
        self._advance_to(match.start())
        return match[0]

    def peek_value(self, max_length: int) -> tuple[Any, int] | None:
        """Return the next value and its end index, or None if it exceeds `max_length`."""
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._index)
            except json.JSONDecodeError as error:
                is_near_end = error.pos >= len(self._buffer) - _MAX_TOKEN_LENGTH
                if is_near_end or error.msg.startswith("Unterminated string"):
                    if len(self._buffer) - self._index >= max_length:
                        return None
                    if self._extend_buffer():
                        continue
                self._advance_to(error.pos)
                raise InputError(f"{self.location} is not JSON: {error.msg}.") from error
            except (RecursionError, ValueError) as error:
                raise InputError(f"{self.location} is nested too deeply or too large.") from error

    def read_record(self) -> RawRecord:
        """Consume the value that starts at the current character."""
        location = self.location
        if not (decoded := self.peek_value(_MAX_VALUE_LENGTH)):
            raise InputError(
                f"{location} starts a JSON value that exceeds the limit of "
                f"{_MAX_VALUE_LENGTH:,} characters. Save one row per line."
            )
        value, end_index = decoded
        self._advance_to(end_index)
        return location, value

    def iterate_list(self) -> Iterator[Any]:
        """Yield the elements of the list that starts at the current character and ends the file."""
        separator = ","
        while separator == ",":
            self._index += 1  # the opening bracket or a comma
            self.peek_character()
            yield self.read_record()[1]
            separator = self.peek_character()
        self._index += len(separator)
        if separator != "]" or self.peek_character():
            raise InputError(f"{self.location} is not JSON: expected ',' or a final ']'.")

    def _advance_to(self, index: int) -> None:
        self._line_number += self._buffer.count("\n", self._index, index)
        self._index = index

    def _extend_buffer(self) -> bool:
        """Double the unread text, so that retries take linear time. Return False at EOF."""
        unread = self._buffer[self._index :]
        added = "".join(islice(self._chunks, len(unread) // streams.CHUNK_LENGTH + 1))
        if added:
            self._buffer = unread + added
            self._index = 0
        return bool(added)
