"""Run a command's Python function, and print its result."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import datetime
from pathlib import Path
from typing import Any

from interp_audit.errors import InputError
from interp_audit.formatting import escape_nonprintable

INTERRUPTED_STATUS = 130


@contextmanager
def run_job() -> Iterator[None]:
    """Reserve stdout for the result, and report a GPU out-of-memory error as an `InputError`."""
    with redirect_stdout(sys.stderr):
        try:
            yield
        except RuntimeError as error:
            import torch

            if not isinstance(error, torch.OutOfMemoryError):
                raise
            raise InputError(
                'The GPU ran out of memory. Free it, or use `device="cpu"`.'
            ) from error


def to_source_list(sources: list[str] | None) -> list[str] | None:
    """Mark the values of a repeated option as sources, so that they are never read as rows."""
    from interp_audit.data.sources import SourceList

    return None if sources is None else SourceList(sources)


def create_run_directory_name(command: str) -> Path:
    """Return a new path under runs/. Its random suffix separates jobs that start together."""
    return Path("runs", f"{command}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")


def print_result(result: Any, as_json: bool, page: Path | None = None) -> None:
    """Print `result` on stdout, and the path of its `page` on stderr."""
    from rich.console import Console

    from interp_audit.tables import get_screen_width

    if as_json:
        print(result.to_json())
    else:
        Console(width=get_screen_width()).print(result)
    if page:
        print_to_stderr(f"Report: {page}")


def get_page_path(run_directory: Path) -> Path:
    from interp_audit.outputs.names import PAGE_FILE

    return run_directory / PAGE_FILE


def print_to_stderr(message: str) -> None:
    print(escape_nonprintable(message), file=sys.stderr)
