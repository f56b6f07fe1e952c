"""One table type for terminals, pages, notebooks and CSV. In each, users' text stays text."""

import csv
import html
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Protocol

import rich.table
from rich import box
from rich.console import Console, Group, RenderableType
from rich.text import Text

from interp_audit.formatting import escape_markdown, escape_nonprintable, format_estimate
from interp_audit.headings import format_heading

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]
_INTERVAL_SUFFIX = "_interval"
_MAX_UNWRAPPED_LENGTH = 32  # shorter texts, such as names, are not wrapped on a narrow screen
# Text that already looks escaped is escaped again, so that escaping is reversible.
_FORMULA_START = re.compile(r"'*([\t\r\n]|\s*[=+@-])")


class TableRows(Protocol):
    """A list of rows, or a sized iterable that creates them lazily."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Row]: ...


def get_screen_width() -> int:
    """Return the terminal's width; in a file or a notebook, a width that wraps no number."""
    console = Console()
    return console.width if console.is_terminal else 160


def render_text(renderable: RenderableType) -> str:
    """Return a Rich renderable as text without styles or trailing spaces."""
    console = Console(file=(text := io.StringIO()), width=get_screen_width())
    console.print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


@dataclass(frozen=True, repr=False)
class Table:
    """Rows with the same keys. A key `x_interval` is shown inside column `x`."""

    title: str
    rows: TableRows
    verbatim_keys: Collection[str] = ()  # users' names, which are their own headings

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def select(self, *columns: str) -> Table:
        """Return `columns` with their intervals, except those that are None in every row."""
        filled = [name for name in columns if any(row.get(name) is not None for row in self)]
        keys = [key for name in filled for key in (name, name + _INTERVAL_SUFFIX)]
        return Table(self.title, [{key: row[key] for key in keys if key in row} for row in self])

    def to_pandas(self) -> pd.DataFrame:
        """Return a DataFrame in which the interval of `x` is the columns `x_low` and `x_high`."""
        import pandas as pd

        return pd.DataFrame([_split_intervals(row) for row in self])

    def to_csv(self) -> str:
        writer = csv.writer(text := io.StringIO())
        writer.writerows(map(_escape_formula, _split_intervals(row)) for row in islice(self, 1))
        writer.writerows(map(_escape_formula, _split_intervals(row).values()) for row in self)
        return "\ufeff" + text.getvalue()  # without the BOM, Excel does not assume UTF-8

    def to_markdown(self) -> str:
        columns = self._classify_columns()
        lines = [
            list(map(self._get_heading, columns)),
            *([_format_cell(row, name) for name in columns] for row in self),
        ]
        cells = [list(map(escape_markdown, line)) for line in lines]
        cells.insert(1, ["---" if is_text else "---:" for is_text in columns.values()])
        body = "\n".join(f"| {' | '.join(line)} |" for line in cells)
        return f"**{escape_markdown(self.title)}**\n\n{body}"

    def _get_heading(self, key: str) -> str:
        return key if key in self.verbatim_keys else format_heading(key)

    def _classify_columns(self) -> dict[str, bool]:
        """Map the key of each displayed column to whether the column holds text."""
        names = [
            name for row in islice(self, 1) for name in row if not name.endswith(_INTERVAL_SUFFIX)
        ]
        return {name: any(isinstance(row[name], str) for row in self) for name in names}

    def __rich__(self) -> RenderableType:
        title = Text(escape_nonprintable(self.title), style="bold")
        if not self.rows:
            return title
        table = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        columns = self._classify_columns()
        cells = {name: [_format_cell(row, name) for row in self] for name in columns}
        for name, is_text in columns.items():
            is_name = is_text and max(map(len, cells[name])) <= _MAX_UNWRAPPED_LENGTH
            if not is_text:  # so that an interval wraps as a whole
                cells[name] = [cell.replace(", ", ",") for cell in cells[name]]
            alignment: Any = "left" if is_text else "right"
            table.add_column(
                Text(escape_nonprintable(self._get_heading(name))),
                justify=alignment,
                overflow="fold",
                no_wrap=is_name,
            )
        for line in zip(*cells.values(), strict=True):
            table.add_row(*map(Text, line))
        return Group(title, table)

    def __repr__(self) -> str:
        return render_text(self)

    def _repr_html_(self) -> str:
        columns = self._classify_columns()

        def render_row(tag: str, texts: list[str]) -> str:
            sides = ("left" if is_text else "right" for is_text in columns.values())
            cells = (
                f'<{tag} style="text-align:{side};white-space:pre-wrap">{html.escape(text)}</{tag}>'
                for side, text in zip(sides, texts, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        headings = [escape_nonprintable(self._get_heading(name)) for name in columns]
        body = "".join(
            render_row("td", [_format_cell(row, name) for name in columns]) for row in self
        )
        return (
            f"<table><caption>{html.escape(escape_nonprintable(self.title))}</caption>"
            f"<thead>{render_row('th', headings)}</thead><tbody>{body}</tbody></table>"
        )


def _format_cell(row: Row, name: str) -> str:
    value = row[name]
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and name.split("_")[-1] in ("p", "q"):
        return f"{value:.2g}"
    if value is None or isinstance(value, float):
        return format_estimate(value, row.get(name + _INTERVAL_SUFFIX))
    return f"{value:,}" if isinstance(value, int) else escape_nonprintable(str(value))


def _split_intervals(row: Row) -> Row:
    flat: Row = {}
    for key, value in row.items():
        if key.endswith(_INTERVAL_SUFFIX):
            name = key.removesuffix(_INTERVAL_SUFFIX)
            flat[f"{name}_low"], flat[f"{name}_high"] = value or (None, None)
        else:
            flat[key] = value
    return flat


def _escape_formula(value: object) -> object:
    """Prepend an apostrophe, which stops a spreadsheet from evaluating text as a formula."""
    return "'" + value if isinstance(value, str) and _FORMULA_START.match(value) else value


def unescape_formula(cell: str) -> str:
    """Return the text that `Table.to_csv` wrote as `cell`."""
    return cell.removeprefix("'") if _FORMULA_START.match(cell) else cell
