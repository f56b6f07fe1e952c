"""What every result can do: print itself, draw figures, and write its run directory."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import BaseModel, PrivateAttr
from rich.console import Group, RenderableType
from rich.text import Text

from interp_audit.errors import InputError
from interp_audit.files import StrPath
from interp_audit.formatting import escape_nonprintable
from interp_audit.outputs.inputs import NO_INPUTS, InputFiles
from interp_audit.outputs.names import PAGE_FILE, RESULT_FILE
from interp_audit.outputs.reservation import Output, OutputKind, reserve_output
from interp_audit.records import Provenance, Record
from interp_audit.reports.run_directory import RunDirectory
from interp_audit.tables import Table, render_text
from interp_audit.validation import validate_choice

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True)
class Section:
    """A part of the page. `figures` maps each figure's name to the function that draws it."""

    title: str
    caption: str
    figures: Mapping[str, Callable[[], Figure]] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)


class Report(Record):
    """The base class of results. Each JSON key is an attribute, from which all outputs derive."""

    unit: ClassVar[str] = "pairs"  # what `provenance.data.n` counts
    intervals: ClassVar[str] = ""  # their method, unless it is a bootstrap over the data
    _inputs: InputFiles = PrivateAttr(NO_INPUTS)

    if TYPE_CHECKING:
        provenance: Provenance
        notes: list[str]

    def format_title(self) -> str:
        raise NotImplementedError

    def format_headlines(self) -> list[str]:
        """Return the findings, as sentences that are computed from the metrics."""
        raise NotImplementedError

    def format_conclusions(self) -> list[str]:
        """Return the headlines and, in half precision, each metric's rounding noise."""
        models = self.provenance.models if self.provenance else {}
        return self.format_headlines() + [
            f"In {info.dtype}, rounding moves {entry.figure} of {name} by {entry.noise:.2g}, "
            f"beside a size of {entry.effect:.2g} (root mean squares of {entry.n:,} values, "
            "against float32)."
            for name, info in models.items()
            for entry in info.rounding
        ]

    def build_overview(self) -> list[Table]:
        """Return the tables that the terminal and notebooks show."""
        raise NotImplementedError

    def tables(self) -> dict[str, Table]:
        """Return all metrics as tables, by the names of their CSV files. Each has `to_pandas()`."""
        raise NotImplementedError

    def build_sections(self) -> list[Section]:
        raise NotImplementedError

    def figure(self, name: str | None = None) -> Figure:
        """Return the page's Plotly figure called `name`; by default its first."""
        figures = {
            key: draw for part in self.build_sections() for key, draw in part.figures.items()
        }
        if not figures:
            raise InputError("This result has no figures.")
        return figures[
            validate_choice("figure of this result", name or next(iter(figures)), figures)
        ]()

    def to_json(self) -> str:
        """Return the JSON object that `--json` prints."""
        return json.dumps(self.model_dump(mode="json"))

    def save(self, out: StrPath, force: bool = False) -> Path:
        """Write what the command writes to `out`: a run directory, or a controller file."""
        with reserve_output(out, force, self._get_output_kind(out), self._inputs) as output:
            self._write_to(output)
        return output.path

    def get_input_files(self) -> InputFiles:
        return self._inputs

    def finish_job(self, inputs: InputFiles, output: Output | None) -> Self:
        """Record the `inputs` that `save` must not replace, and write to `output`, if any."""
        self._inputs = inputs
        if output:
            self._write_to(output)
        return self

    def write_run(self, output: Output) -> None:
        from interp_audit.reports.page import render_page

        files = {name: table.to_csv() for name, table in self._get_csv_tables().items()}
        files |= self._render_extra_files() | {
            PAGE_FILE: render_page(self),
            RESULT_FILE: self.to_json(),
        }
        output.write_files(files)

    def list_file_names(self) -> list[str]:
        """Return the files that `write_run` writes."""
        return [*self._get_csv_tables(), *self._render_extra_files(), PAGE_FILE, RESULT_FILE]

    def _write_to(self, output: Output) -> None:
        self.write_run(output)

    def _get_output_kind(self, out: StrPath) -> OutputKind:
        return RunDirectory()

    def _get_csv_tables(self) -> dict[str, Table]:
        return {f"{name}.csv": table for name, table in self.tables().items() if table}

    def _render_extra_files(self) -> dict[str, str]:
        return {}

    def __rich__(self) -> RenderableType:
        sentences = [Text(escape_nonprintable(line)) for line in self.format_conclusions()]
        notes = [Text(escape_nonprintable(note), style="dim") for note in self.notes]
        title = Text(escape_nonprintable(self.format_title()) + "\n", style="bold")
        return Group(title, *filter(None, self.build_overview()), *sentences, *notes)

    def __repr__(self) -> str:
        return render_text(self)

    def __str__(self) -> str:
        return repr(self)

    def _repr_html_(self) -> str:
        from interp_audit.reports.page import render_summary

        return render_summary(self)


def tabulate_records(title: str, records: Iterable[BaseModel]) -> Table:
    """Return a table with one row per record. Nested records' keys get their field as a prefix."""
    rows = []
    for record in records:
        row: dict[str, Any] = {}
        for name, value in record:
            if isinstance(value, BaseModel):
                row |= {f"{name}_{key}": entry for key, entry in value}
            else:
                row[name] = value
        rows.append(row)
    return Table(title, rows)
