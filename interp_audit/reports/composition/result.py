"""The result of `compose` and `inspect`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from interp_audit.controllers.composition import ControllerSummary, OverlapStatistics
from interp_audit.controllers.evaluation.diagnosis import Hypothesis
from interp_audit.controllers.evaluation.results import CompositionEvaluation
from interp_audit.files import StrPath
from interp_audit.formatting import make_names_unique
from interp_audit.outputs.controllers import CompositionFiles, choose_report_file, get_report_files
from interp_audit.outputs.reservation import Output, OutputKind
from interp_audit.records import Provenance
from interp_audit.reports.base import Section, tabulate_records
from interp_audit.reports.composition.summary import summarize_evaluation
from interp_audit.reports.controller_report import ControllerReport
from interp_audit.reports.run_directory import lock_report_files
from interp_audit.staging import wrap_write_errors
from interp_audit.tables import Table
from interp_audit.version import VERSION


class CompositionResult(OverlapStatistics, ControllerReport):
    """A composed controller, its overlap statistics, and its evaluation if a model was given."""

    unit: ClassVar[str] = "held-out rows"

    kind: Literal["composition"] = "composition"
    format_version: int = 1
    version: str = VERSION
    controller_file: str | None = None  # the name of that file, in the stored report's directory
    behaviour: CompositionEvaluation | None = None
    hypotheses: list[Hypothesis] = Field(default_factory=list)
    provenance: Provenance | None = None  # type: ignore[assignment]  # None without a model
    notes: list[str] = Field(default_factory=list)

    @property
    def _is_single_controller(self) -> bool:
        """Whether there is one controller, and the composition has the same gates."""
        fingerprints = [summary.fingerprint for summary in self.controllers]
        return fingerprints == [self.composed.fingerprint]

    def format_title(self) -> str:
        if self._is_single_controller:
            title = self.controllers[0].name
        else:
            terms = [f"{summary.weight:g} × {summary.name}" for summary in self.controllers]
            title = f"Composition of {', '.join(terms)}"
        return f"{title}, for {self.composed.model}" if self.composed.model else title

    def format_headlines(self) -> list[str]:
        size_sentence = (
            f"The composition has {self.composed.gates:,} gates, of which "
            f"{self.clipped_fraction:.1%} are clipped at ±{self.max_log_gate:g}."
        )
        if self.behaviour is None:
            return self.warnings if self._is_single_controller else [size_sentence, *self.warnings]
        remedies = [
            f"Remedy for {hypothesis.name}: {hypothesis.remedy}"
            for hypothesis in self.hypotheses
            if hypothesis.verdict == "supported"
        ]
        return [*summarize_evaluation(self.behaviour), size_sentence, *remedies]

    def build_overview(self) -> list[Table]:
        """Return the printed tables, with few enough columns for a terminal of width 80."""
        tables = self.tables()
        controllers = tables["controllers"].select(
            "name", "gates", "max_log_gate", "gate_l2", "at_bound"
        )
        pair_rows = [
            {
                "a": pair.a,
                "b": pair.b,
                "overlap": pair.overlap_gates,
                "union": pair.union_gates,
                "opposing": pair.opposing_gates,
                "cosine": pair.gate_cosine,
            }
            for pair in self.pairs
        ]
        pairs = Table("Pairs", pair_rows)
        if self.behaviour is None:
            return [tables["layers"], controllers, pairs]
        outcomes = tables["outcomes"].select("task", "condition", "nats_per_token", "kept")
        hypotheses = tables["hypotheses"].select("name", "verdict", "evidence")
        return [controllers, pairs, outcomes, hypotheses]

    def tables(self) -> dict[str, Table]:
        summaries = list(self.controllers)
        if not self._is_single_controller:
            summaries.append(self.composed)
        controller_rows = [summary.model_dump(exclude={"by_layer"}) for summary in summaries]
        tables = {
            "controllers": Table("Controllers", controller_rows),
            "pairs": tabulate_records("Pairs", self.pairs),
            "layers": _tabulate_gates_by_layer(summaries),
        }
        evaluation = self.behaviour
        if evaluation is None:
            return tables
        answer_rows = [row.model_dump(exclude={"texts"}) for row in evaluation.answers]
        return tables | {
            "outcomes": tabulate_records("Metrics by task and condition", evaluation.outcomes),
            "experiments": tabulate_records("Ablations", evaluation.experiments),
            "capacity": tabulate_records("Gain by gate count", evaluation.capacity),
            "answers": Table("Exact-match accuracy of final answers", answer_rows),
            "hypotheses": tabulate_records("Hypotheses", self.hypotheses),
        }

    def build_sections(self) -> list[Section]:
        from interp_audit.reports.composition import figures  # Plotly is slow to import

        tables = self.tables()
        gates_section = Section(
            "Gates",
            "The gate count per layer, and the overlap of each pair of controllers. The cosine and "
            "the opposing gates account for the signs of the weights. Chance overlap is the "
            "expected overlap with random channels in each layer.",
            {"layers": partial(figures.plot_gates_by_layer, self)},
            [tables["controllers"], tables["pairs"]],
        )
        evaluation = self.behaviour
        if evaluation is None:
            return [gates_section]
        outcomes = tables["outcomes"].select(
            "task",
            "condition",
            "nats_per_token",
            "token_accuracy",
            "gain",
            "kept",
            "excess_kept",
            "unk_rate",
        )
        sections = [
            Section(
                "Retention",
                "Gain is the reduction in nats/token from the base model. Retention (kept) is the "
                "gain divided by that of the task's controller. The random-gates baseline has the "
                "composition's values in the same layers, at random channels; excess retention is "
                "the difference from it.",
                {"kept": partial(figures.plot_retention, evaluation)},
                [outcomes],
            ),
            Section(
                "Ablations",
                "Each bar removes one suspected cause from the composed gates, and shows how much "
                "retention is recovered. Causes interact, so the bars need not add up.",
                {"causes": partial(figures.plot_ablations, evaluation)},
                [tables["hypotheses"], tables["answers"]],
            ),
            Section(
                "Capacity",
                "The gain of each task's controller at several gate counts. Growth is the relative "
                "change from the given size. Retention (kept) is that of a composition of the "
                "resized controllers, with the same weights.",
                {"capacity": partial(figures.plot_capacity, evaluation)},
                [tables["capacity"].select("task", "gates", "refitted", "gain", "growth", "kept")],
            ),
        ]
        if evaluation.search:
            sections.append(
                Section(
                    "Weight search",
                    "Retention on the validation set, which is disjoint from the rows above.",
                    {"search": partial(figures.plot_weight_search, evaluation.search)},
                )
            )
        return [*sections, gates_section]

    def render_report_files(self, report_file: Path) -> dict[str, str]:
        """Return the HTML page and any CSV table that accompany `report_file`, by file name."""
        from interp_audit.reports.page import render_page

        _, page_file, table_file = get_report_files(report_file)
        files = {page_file.name: render_page(self)}
        if self.behaviour:
            files[table_file.name] = self.tables()["outcomes"].to_csv()
        return files

    def _get_output_kind(self, out: StrPath) -> OutputKind:
        return CompositionFiles(has_evaluation=self.behaviour is not None)

    def _write_to(self, output: Output) -> None:
        """Write the controller, and its report into the same directory."""
        stored_result = self.model_copy(update={"controller_file": output.path.name})
        # Compositions in one directory compete for the default name of the report.
        with wrap_write_errors(output.path), lock_report_files(output.directory):
            report_file = choose_report_file(output.path)
            files: dict[str, str | bytes] = {
                output.path.name: self.controller.to_bytes(),
                report_file.name: stored_result.to_json(),
            }
            if self.behaviour:
                files |= self.render_report_files(report_file)
            output.write_files(files)


def _tabulate_gates_by_layer(summaries: Sequence[ControllerSummary]) -> Table:
    """Return the gate counts, with one row per layer and one column per controller."""
    names = [summary.name for summary in summaries]
    # A `Table` treats a key that ends in _interval as the confidence interval of another column.
    reserved_names = ["layer", *(name for name in names if name.endswith("_interval"))]
    columns = make_names_unique(names + reserved_names)[: len(names)]
    counts_by_layer = zip(*(summary.by_layer for summary in summaries), strict=True)
    rows = [
        {"layer": layer} | dict(zip(columns, gate_counts, strict=True))
        for layer, gate_counts in enumerate(counts_by_layer)
    ]
    return Table("Gates by layer", rows, verbatim_keys=columns)
