"""The results of `eval`: the likelihood of texts, or the accuracy on pairs or choices."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from interp_audit.data.row_types import MinimalPair, MultipleChoice
from interp_audit.formatting import format_count, format_estimate
from interp_audit.inference.metrics import (
    Accuracy,
    Perplexity,
    RowScores,
    compute_pair_accuracy,
    summarize_accuracy,
)
from interp_audit.inference.scored_rows import (
    GroupAccuracy,
    ScoredPair,
    ScoredQuestion,
    ScoredRow,
    build_scored_pairs,
    build_scored_questions,
    build_scored_rows,
    summarize_groups,
    summarize_questions,
)
from interp_audit.records import Interval, Provenance
from interp_audit.reports.base import Report, Section, tabulate_records
from interp_audit.reports.plotting import REFERENCE_LINE, add_bars, create_figure, get_color
from interp_audit.tables import Table

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MAX_EXAMPLE_ROWS = 8


class _EvaluationResult(Report):
    unit: ClassVar[str] = "rows"

    format_version: int = 1
    model: str
    controller: str | None
    split: str | None
    context: int
    provenance: Provenance
    notes: list[str]

    def format_title(self) -> str:
        suffix = f" with {self.controller}" if self.controller else ""
        return f"{self.model}{suffix} on {self.provenance.data.source}"


class LikelihoodResult(Perplexity, _EvaluationResult):
    kind: Literal["likelihood"] = "likelihood"
    concatenated: bool = False  # whether `rows` are the windows of one token stream
    rows: list[ScoredRow]

    @classmethod
    def from_scores(
        cls, previews: Sequence[str], scores: RowScores, seed: int, **fields: Any
    ) -> Self:
        """Summarize the `scores` of the rows with `previews`. `fields` describe the job."""
        likelihood = scores.summarize_likelihood(seed)
        return cls(**dict(likelihood), rows=build_scored_rows(previews, scores), **fields)

    def format_headlines(self) -> list[str]:
        scope = (
            f"one stream, in {format_count(self.n, 'window')} of up to {self.context:,} tokens"
            if self.concatenated
            else f"{format_count(self.n, 'row')}, each scored separately"
        )
        return [
            f"The loss is {self.nats_per_token:.4f} nats per token (perplexity "
            f"{format_estimate(self.perplexity, digits=2)}), over {self.tokens:,} scored tokens in "
            f"{scope}. Top-1 accuracy is {self.token_accuracy:.1%}."
        ]

    def build_overview(self) -> list[Table]:
        columns = ["nats_per_token", "perplexity", "nats_per_byte", "token_accuracy", "unk_rate"]
        return [self._build_summary_table().select(*columns)]

    def tables(self) -> dict[str, Table]:
        return {"summary": self._build_summary_table(), "rows": tabulate_records("Rows", self.rows)}

    def build_sections(self) -> list[Section]:
        by_loss = sorted(self.rows, key=lambda row: -row.nats / row.tokens)
        table = tabulate_records("Rows with the highest loss", by_loss[:_MAX_EXAMPLE_ROWS])
        tables = [*self.build_overview(), table.select("row", "nats", "tokens", "start")]
        caption = "The distribution of the rows' losses. The dashed line is the loss of all tokens."
        return [Section("Loss by row", caption, {"rows": self._plot_loss_histogram}, tables)]

    def _build_summary_table(self) -> Table:
        names = [*Perplexity.model_fields, *Perplexity.model_computed_fields]
        return Table("Likelihood", [{name: getattr(self, name) for name in names}])

    def _plot_loss_histogram(self) -> Figure:
        figure = create_figure("nats per token", "rows")
        losses = [row.nats / row.tokens for row in self.rows]
        figure.add_histogram(x=losses, marker_color=get_color(0))
        return figure.add_vline(self.nats_per_token, line=REFERENCE_LINE)


class MinimalPairResult(Accuracy, _EvaluationResult):
    kind: Literal["minimal_pairs"] = "minimal_pairs"
    unk_rate: float
    phenomena: list[GroupAccuracy]
    paradigms: list[GroupAccuracy]
    rows: list[ScoredPair]

    @classmethod
    def from_scores(cls, pairs: Sequence[MinimalPair], scores: RowScores, **fields: Any) -> Self:
        """Summarize the `scores` of the sentences of `pairs`. `fields` describe the job."""
        credits = compute_pair_accuracy(scores)
        return cls(
            **dict(summarize_accuracy(credits)),
            unk_rate=scores.unk_rate,
            phenomena=summarize_groups([pair.phenomenon for pair in pairs], credits),
            paradigms=summarize_groups([pair.paradigm for pair in pairs], credits),
            rows=build_scored_pairs(pairs, scores),
            **fields,
        )

    def format_headlines(self) -> list[str]:
        ties = f"{self.ties:,} are ties, which count half." if self.ties else "There are no ties."
        return [
            f"Accuracy is {format_estimate(self.accuracy, self.accuracy_interval)} on {self.n:,} "
            f"minimal pairs; chance is 0.5. {ties} {self.unk_rate:.2%} of the tokens are unknown."
        ]

    def build_overview(self) -> list[Table]:
        return list(reversed(self._build_group_tables().values()))

    def tables(self) -> dict[str, Table]:
        summary = self.model_dump(include=set(Accuracy.model_fields)) | {"unk_rate": self.unk_rate}
        if any(row.prompt is not None for row in self.rows):
            rows = tabulate_records("Pairs", self.rows)
        else:  # `model_dump` omits the empty prompt column
            rows = Table("Pairs", [row.model_dump() for row in self.rows])
        return {"summary": Table("Accuracy", [summary]), **self._build_group_tables(), "rows": rows}

    def build_sections(self) -> list[Section]:
        errors = [row for row in self.rows if not row.credit]
        errors.sort(key=lambda row: row.good_log_prob - row.bad_log_prob)
        error_table = tabulate_records("The most confident errors", errors[:_MAX_EXAMPLE_ROWS])
        tables = [
            *self._build_group_tables().values(),
            error_table.select("prompt", "good", "bad", "good_log_prob", "bad_log_prob"),
        ]
        caption = (
            "The fraction of pairs whose good sentence is more likely. The dashed line is chance."
        )
        return [Section("Accuracy", caption, {"accuracy": self._plot_accuracy}, tables)]

    def _build_group_tables(self) -> dict[str, Table]:
        """Return the accuracy by phenomenon and by paradigm, under their CSV names."""
        return {
            "phenomena": tabulate_records("By phenomenon", self.phenomena),
            "paradigms": tabulate_records("By paradigm", self.paradigms),
        }

    def _plot_accuracy(self) -> Figure:
        groups = self.phenomena or self.paradigms
        bars = [("all", self.accuracy, self.accuracy_interval)]
        bars += [(group.name, group.accuracy, group.accuracy_interval) for group in groups]
        figure = create_figure("", "accuracy", height=480)
        add_bars(figure, "accuracy", bars, get_color(0))
        figure.update_xaxes(tickangle=-30)  # with a positive angle, Plotly drops the last label
        return figure.add_hline(0.5, line=REFERENCE_LINE).update_layout(showlegend=False)


class MultipleChoiceResult(_EvaluationResult):
    kind: Literal["multiple_choice"] = "multiple_choice"
    n: int
    accuracy: float  # by summed log-probability; a tie of k choices counts 1/k
    accuracy_interval: Interval
    accuracy_norm: float  # by log-probability per byte
    accuracy_norm_interval: Interval
    chance: float
    ties: int
    unk_rate: float
    rows: list[ScoredQuestion]

    @classmethod
    def from_scores(
        cls, questions: Sequence[MultipleChoice], scores: RowScores, **fields: Any
    ) -> Self:
        """Summarize the `scores` of the choices of `questions`. `fields` describe the job."""
        rows = build_scored_questions(questions, scores)
        return cls(**summarize_questions(rows), unk_rate=scores.unk_rate, rows=rows, **fields)

    def format_headlines(self) -> list[str]:
        headline = (
            f"Accuracy is {format_estimate(self.accuracy, self.accuracy_interval)} on "
            f"{format_count(self.n, 'multiple-choice question')}, and "
            f"{format_estimate(self.accuracy_norm, self.accuracy_norm_interval)} with length "
            f"normalization; chance is {self.chance:.3g}."
        )
        if self.ties:
            headline += f" {format_count(self.ties, 'question')} had a tie for the top choice."
        return [headline]

    def build_overview(self) -> list[Table]:
        columns = ["accuracy", "accuracy_norm", "chance", "unk_rate"]
        return [self._build_summary_table().select(*columns)]

    def tables(self) -> dict[str, Table]:
        questions = [row.model_dump(exclude={"choices", "log_probs"}) for row in self.rows]
        choices = [
            {"row": row.row, "choice": index, "text": text, "log_prob": row.log_probs[index]}
            for row in self.rows
            for index, text in enumerate(row.choices)
        ]
        return {
            "summary": self._build_summary_table(),
            "rows": Table("Questions", questions),
            "choices": Table("Choices", choices),
        }

    def build_sections(self) -> list[Section]:
        errors = [row for row in self.rows if not row.credit]
        errors.sort(key=lambda row: row.log_probs[row.answer] - row.log_probs[row.prediction])
        error_rows = [
            {
                "row": row.row,
                "prompt": row.prompt,
                "answer": row.choices[row.answer],
                "prediction": row.choices[row.prediction],
            }
            for row in errors[:_MAX_EXAMPLE_ROWS]
        ]
        caption = (
            "The fraction of questions whose correct choice is the most likely, by summed "
            "log-probability and by log-probability per byte. The dashed line is chance."
        )
        tables = [*self.build_overview(), Table("The most confident errors", error_rows)]
        return [Section("Accuracy", caption, {"accuracy": self._plot_accuracy}, tables)]

    def _build_summary_table(self) -> Table:
        excluded_fields = {*_EvaluationResult.model_fields, "kind", "rows"}
        return Table("Multiple choice", [self.model_dump(exclude=excluded_fields)])

    def _plot_accuracy(self) -> Figure:
        figure = create_figure("", "accuracy")
        bars = [
            ("summed", self.accuracy, self.accuracy_interval),
            ("per byte", self.accuracy_norm, self.accuracy_norm_interval),
        ]
        add_bars(figure, "accuracy", bars, get_color(0))
        return figure.add_hline(self.chance, line=REFERENCE_LINE).update_layout(showlegend=False)
