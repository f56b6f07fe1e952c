"""The result of `robustness`."""

from functools import partial
from statistics import fmean

from interp_audit.patching.results import Robustness
from interp_audit.reports.base import Report, Section, tabulate_records
from interp_audit.reports.robustness import figures
from interp_audit.reports.robustness.summary import summarize_robustness
from interp_audit.reports.sentence_tables import K_DEFINITION, build_disruption_section
from interp_audit.tables import Table

_MODEL_COLUMNS = ("model", "a", "b")


class RobustnessResult(Robustness, Report):
    def format_title(self) -> str:
        subject = self.models[0].model if len(self.models) == 1 else f"{len(self.models)} models"
        return f"Whitespace robustness of {subject}"

    def format_headlines(self) -> list[str]:
        return summarize_robustness(self)

    def build_overview(self) -> list[Table]:
        return [
            self._build_summary_table(),
            self._build_agreement_table(),
            self._build_control_table(),
            self._build_scaling_table(),
        ]

    def tables(self) -> dict[str, Table]:
        pairs = [{"pair": index, **dict(pair)} for index, pair in enumerate(self.pairs)]
        score_rows = [
            {
                "pair": index,
                "model": scores.model,
                "k": scores.k[index],
                "kl": scores.kl[index],
                "flipped": scores.flipped[index],
                "token_rank": scores.token_rank[index],
                "original_tokens": original_count,
                "modified_tokens": modified_count,
            }
            for scores in self.models
            for index, (original_count, modified_count) in enumerate(scores.token_counts)
        ]
        return {
            "pairs": Table("Pairs", pairs),
            "scores": Table("Scores", score_rows),
            "summary": tabulate_records("Summary", self.summary),
            "by_distance": tabulate_records("K by distance", self.by_distance),
            "agreement": tabulate_records("Agreement", self.agreement),
            "agreement_by_distance": tabulate_records(
                "Agreement by distance", self.agreement_by_distance
            ),
            "controls": tabulate_records("Controls", self.controls),
            "scaling": tabulate_records("Scaling", self.scaling),
        }

    def build_sections(self) -> list[Section]:
        sections = [
            Section(
                "Change in predictions",
                f"{K_DEFINITION} KL divergence and top-1 flips also detect a change that preserves "
                "the entropy.",
                {"k": partial(figures.plot_k_distribution, self)},
                [self._build_summary_table()],
            ),
            Section(
                "K by distance from the edit",
                "The same two forward passes, read after the edited word and after each later "
                "word. Fewer sentences reach the greater distances.",
                {
                    "distance": partial(figures.plot_k_by_distance, self),
                    "shift": partial(figures.plot_shift_by_distance, self),
                },
            ),
        ]
        if any(row.r is not None for row in self.agreement):
            sections += self._build_agreement_sections()
        k_by_pair = zip(*(scores.k for scores in self.models), strict=True)
        mean_k = [fmean(values) for values in k_by_pair]
        metric_name = "mean K" if self.agreement else "K"
        return [*sections, build_disruption_section(self.pairs, mean_k, metric_name)]

    def _build_agreement_sections(self) -> list[Section]:
        return [
            Section(
                "Agreement between models",
                "Pearson's r of K over pairs, read at the end of the text. Above 0, the same "
                "sentences disrupt both models; below 0, their rankings invert. A few large "
                "effects can dominate r, so compare it with Spearman's ρ and the scatter plot.",
                {
                    "agreement": partial(figures.plot_agreement_matrix, self),
                    "scatter": partial(figures.plot_k_scatter, self),
                },
                [self._build_agreement_table()],
            ),
            Section(
                "Agreement by distance from the edit",
                "Agreement depends on the position at which the prediction is read.",
                {"agreement_by_distance": partial(figures.plot_agreement_by_distance, self)},
            ),
            Section(
                "Controls",
                "The token count control is r on the pairs that both tokenizers split into equally "
                "many tokens, before and after the edit. The token rank control correlates the "
                "models' disagreement with their difference in the edited tokens' vocabulary rank; "
                "it is undefined for a shared tokenizer. The curve shows the agreement with the "
                "reference model by parameter count.",
                {"scaling": partial(figures.plot_scaling, self)},
                [self._build_control_table(), self._build_scaling_table()],
            ),
        ]

    def _build_summary_table(self) -> Table:
        columns = ["model", "mean_k", "sharpened", "mean_kl", "flip_rate"]
        if any(row.same_tokens for row in self.summary):
            columns.append("same_tokens")
        table = tabulate_records("At the end of the text; K = 0.693 is no change", self.summary)
        return self._format_for_display(table, columns)

    def _build_agreement_table(self) -> Table:
        table = tabulate_records("Agreement on K", self.agreement)
        return self._format_for_display(table, ["a", "b", "r", "p", "spearman", "n"])

    def _build_control_table(self) -> Table:
        columns = ["a", "b", "token_count_r", "token_count_n", "token_rank_r"]
        return self._format_for_display(tabulate_records("Controls", self.controls), columns)

    def _build_scaling_table(self) -> Table:
        """Tabulate the scaling sweep. The table is empty for fewer than 3 models."""
        steps = self.scaling if len(self.models) > 2 else []
        table = tabulate_records("Agreement with the reference a, by the size of b", steps)
        columns = ["a", "b", "parameters", "r", "sign_change", "clear_sign_change"]
        return self._format_for_display(table, columns)

    def _format_for_display(self, table: Table, columns: list[str]) -> Table:
        """Shorten model names, and select `columns`, plus the operator if there are several."""
        names = figures.get_short_names(self)
        rows = [
            row | {column: names[row[column]] for column in _MODEL_COLUMNS if column in row}
            for row in table
        ]
        if len(self.operators) > 1:
            columns = ["operator", *columns]
        return Table(table.title, rows).select(*columns)
