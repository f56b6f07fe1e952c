"""The result of `fit`."""

from typing import TYPE_CHECKING, Literal

from interp_audit.controllers.training.results import StopReason, TrainingSummary
from interp_audit.files import StrPath
from interp_audit.formatting import format_count, format_estimate
from interp_audit.outputs.controllers import ControllerFile
from interp_audit.outputs.reservation import Output, OutputKind
from interp_audit.records import Provenance
from interp_audit.reports.base import Section, tabulate_records
from interp_audit.reports.controller_report import ControllerReport
from interp_audit.reports.plotting import add_curve, create_figure, get_color
from interp_audit.tables import Table

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_STOP_DESCRIPTIONS: dict[StopReason, str] = {
    "converged": "Training converged",
    "steps": "Training reached the step limit",
    "interrupted": "Training was interrupted",
}


class FitResult(TrainingSummary, ControllerReport):
    """A fitted controller and its validation losses."""

    kind: Literal["fit"] = "fit"
    model: str
    provenance: Provenance
    notes: list[str]

    def format_title(self) -> str:
        return f"A controller for {self.model}, fitted on {self.provenance.data.source}"

    def format_headlines(self) -> list[str]:
        validation_rows = format_count(self.validation_rows, "validation row")
        steps = format_count(self.checks[-1].step, "step")
        stop_sentence = f"{_STOP_DESCRIPTIONS[self.stopped]} after {steps}."
        if not self.best_step:
            return [
                f"No step lowered the loss on the {validation_rows}, so every gate is zero and the "
                f"controller changes nothing. {stop_sentence}"
            ]
        return [
            f"{self.gates:,} gates within ±{self.settings.max_log_gate:g} lower the loss from "
            f"{self.base_nll:.4f} to {self.nll:.4f} nats/token on {validation_rows}, a gain of "
            f"{format_estimate(self.gain, self.gain_interval)}.",
            f"{stop_sentence} The gates are those of step {self.best_step:,}.",
        ]

    def build_overview(self) -> list[Table]:
        return list(self.tables().values())

    def tables(self) -> dict[str, Table]:
        return {"checks": tabulate_records("Validation loss", self.checks)}

    def build_sections(self) -> list[Section]:
        figures = {"loss": self._plot_validation_loss}
        return [Section("Training", "The loss on the validation set.", figures)]

    def _plot_validation_loss(self) -> Figure:
        figure = create_figure("step", "loss (nats/token)")
        points = [(check.step, check.nll, None) for check in self.checks]
        add_curve(figure, "validation", points, get_color(0))
        return figure

    def _get_output_kind(self, out: StrPath) -> OutputKind:
        return ControllerFile()

    def _write_to(self, output: Output) -> None:
        output.write_files({output.path.name: self.controller.to_bytes()})
