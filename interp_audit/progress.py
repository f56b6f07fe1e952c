"""Progress bars on stderr, shown only in a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from interp_audit.formatting import escape_nonprintable

ProgressCallback = Callable[[int], None]


@contextmanager
def show_progress(description: str, total: int | None = None) -> Iterator[ProgressCallback]:
    """Yield a function that advances the bar by a count. Without `total`, the bar pulses."""
    console = Console(stderr=True)
    columns = [bars.TextColumn("{task.description}", markup=False), bars.BarColumn()]
    timing = [bars.MofNCompleteColumn(), bars.TimeRemainingColumn()] if total else []
    with bars.Progress(
        *columns,
        *timing,
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as display:
        task = display.add_task(escape_nonprintable(description), total=total)
        yield lambda steps: display.advance(task, steps)
