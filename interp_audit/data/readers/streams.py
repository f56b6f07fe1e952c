"""Stream the bytes or text of a file, a compressed file or a pipe, in bounded memory."""

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from importlib import import_module
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

from interp_audit.errors import InputError
from interp_audit.formatting import summarize_error

STDIN = "-"
_COMPRESSION_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstd"}
CHUNK_LENGTH = 2**16
_MAX_LINE_LENGTH = 2**25
_MAX_COMPRESSION_RATIO = 200  # natural text is below 10
_RATIO_CHECK_LENGTH = 2**26  # the ratio applies after this many characters
_LINE_OVERHEAD = 64  # in characters, so that the ratio also bounds the number of rows
_INVALID_CHARACTER = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that did not decode
# The stream and spool of each anonymous pipe, for the life of the process.
_ANONYMOUS_PIPES: dict[object, tuple[Any, Any]] = {}


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix, ignoring a compression suffix: `.csv` for `a.CSV.gz`."""
    is_compressed = path.suffix.lower() in _COMPRESSION_MODULES
    return (path.with_suffix("") if is_compressed else path).suffix.lower()


class _ReplayReader(io.RawIOBase):
    """Reads `pipe` from its first byte. `spool` stores all bytes that any reader has consumed."""

    def __init__(self, pipe: Any, spool: Any) -> None:
        self._pipe = pipe
        self._spool = spool
        self._offset = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def readinto(self, buffer: Any) -> int:
        self._spool.seek(self._offset)
        if not (size := self._spool.readinto(buffer)):
            size = self._pipe.readinto(buffer)
            self._spool.write(buffer[:size])
        self._offset += size
        return int(size)


class InputFile:
    """A local file, a pipe or `STDIN`. Every read starts from the first byte."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_stdin = str(path) == STDIN
        self.name = "Standard input" if self._is_stdin else str(path)
        self.suffix = get_format_suffix(path)

    @cached_property
    def _pipe_and_spool(self) -> tuple[Any, Any]:
        """Shared by all readers of an anonymous pipe. A named FIFO can be written to again."""
        spool = SpooledTemporaryFile(2**24)  # noqa: SIM115
        if self._is_stdin:
            return _ANONYMOUS_PIPES.setdefault(sys.stdin.buffer, (sys.stdin.buffer, spool))
        if not self._path.is_relative_to("/dev"):
            return self._path.open("rb"), spool
        inode = self._path.stat().st_ino
        if inode not in _ANONYMOUS_PIPES:
            _ANONYMOUS_PIPES[inode] = self._path.open("rb"), spool
        return _ANONYMOUS_PIPES[inode]

    @contextmanager
    def open_binary(self) -> Iterator[Any]:
        """Yield the decompressed stream. Errors while reading it become `InputError`."""
        module = _COMPRESSION_MODULES.get(self._path.suffix.lower())
        try:
            decompress = import_module(f"compression.{module}").open if module else nullcontext
            self._raw_stream = self._open_raw_stream()
            with self._raw_stream, decompress(self._raw_stream) as stream:
                yield stream
        except InputError:
            raise
        except Exception as error:  # each codec and file format has different exception types
            reason = getattr(error, "strerror", None) or summarize_error(error)
            raise InputError(f"Could not read {self.name}: {reason.rstrip('.')}.") from error

    def _open_raw_stream(self) -> io.BufferedReader[Any]:
        if not self._is_stdin and self._path.is_file():
            return self._path.open("rb")
        return io.BufferedReader(_ReplayReader(*self._pipe_and_spool))

    def read_chunks(self, complete_lines: bool = False) -> Iterator[str]:
        """Decode UTF-8, UTF-16 or UTF-32, with or without a BOM. Line terminators are unchanged.

        With `complete_lines`, each chunk is extended to the end of its last line.
        """
        with self.open_binary() as stream:
            encoding = json.detect_encoding(stream.peek(4)[:4])
            text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")
            line_number = 1
            total_length = 0
            while chunk := text.read(CHUNK_LENGTH):
                remainder = text.readline(_MAX_LINE_LENGTH) if complete_lines else ""
                chunk += remainder
                self._validate_characters(chunk, line_number)
                line_number += _count_lines(chunk)
                total_length += len(chunk)
                if len(remainder) == _MAX_LINE_LENGTH:
                    raise InputError(
                        f"{self.name}, line {line_number} exceeds the limit of "
                        f"{_MAX_LINE_LENGTH:,} characters. Split it."
                    )
                self._validate_compression_ratio(total_length + _LINE_OVERHEAD * line_number)
                yield chunk

    def read_lines(self) -> Iterator[str]:
        """Yield lines with their terminators, which are CR, LF or CRLF only."""
        for chunk in self.read_chunks(complete_lines=True):
            yield from io.StringIO(chunk, newline="")

    def _validate_characters(self, chunk: str, line_number: int) -> None:
        """Raise if `chunk`, which starts at `line_number`, has a NUL or an undecodable byte."""
        if not (invalid := _INVALID_CHARACTER.search(chunk)):
            return
        line_number += _count_lines(chunk[: invalid.start()])
        if "\0" in chunk:
            raise InputError(
                f"{self.name} is not a text file: it contains a NUL byte at or after line "
                f"{line_number}. Binary formats are recognized by suffix: .parquet, .arrow, .xlsx, "
                f"{', '.join(_COMPRESSION_MODULES)}."
            )
        raise InputError(
            f"{self.name}, line {line_number} is not UTF-8: byte {ord(invalid[0]) & 0xFF:#x} "
            "suggests Windows-1252 or another legacy encoding. Save it as UTF-8; in Excel, choose "
            '"CSV UTF-8".'
        )

    def _validate_compression_ratio(self, text_length: int) -> None:
        """Raise if the bytes read so far are too few for `text_length` characters."""
        if text_length > max(_RATIO_CHECK_LENGTH, _MAX_COMPRESSION_RATIO * self._raw_stream.tell()):
            raise InputError(
                f"{self.name} exceeds the maximum compression ratio of {_MAX_COMPRESSION_RATIO}. "
                "Decompress it first."
            )


def _count_lines(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")
