"""The sections of an audit's page."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from plotly.graph_objects import Figure

from interp_audit.merging.audit.results import AuditAnalysis, GroupSummary
from interp_audit.merging.vocabulary import MAX_UNKNOWN_RATE
from interp_audit.reports.audit.figures import FIGURES
from interp_audit.reports.base import Section
from interp_audit.tables import Row, Table


@dataclass(frozen=True)
class SectionBuilder:
    """Selects the page's tables from `tables`. Column lists are keys separated by spaces."""

    analysis: AuditAnalysis
    tables: Mapping[str, Table]

    def build_sections(self) -> list[Section]:
        """Return the sections that have a figure or a table with rows."""
        sections = [
            self._build_tokenizer_section(),
            self._build_likelihood_section(),
            self._build_language_section(),
            self._build_accuracy_section(),
            self._build_barrier_section(),
            self._build_scaling_section(),
            self._build_predictor_section(),
            self._build_coverage_section(),
        ]
        return [section for section in sections if section.figures or any(section.tables)]

    def build_tokenizer_tables(self) -> list[Table]:
        """Return the tokenizer diagnostics of the groups whose loss is per byte."""
        group_names = {group.group for group in self.analysis.groups if group.unit == "nats/byte"}
        model_rows = [row for row in self.tables["models"] if row["group"] in group_names]
        pair_rows = [row for row in self.tables["pairs"] if row["group"] in group_names]
        columns = "model role language unk_rate bytes_per_token marked loss delta_floor accuracy"
        if len(group_names) > 1:
            columns = f"group {columns}"
        model_table = Table("Each model, with its tokenizer, on each language", model_rows)
        return [
            model_table.select(*columns.split()),
            Table("Vocabulary overlap", pair_rows).select("a", "b", "vocab_overlap"),
        ]

    def build_loss_tables(self, columns: str) -> list[Table]:
        """Return one table per group with each method's `columns`, and any marked count."""
        tables = []
        for group in self.analysis.groups:
            rows = self._get_method_rows(group)
            keys = ["method", *columns.split()]
            if any(row["marked"] for row in rows):
                keys.append("marked")
            tables.append(Table(f"{group.group}, in {group.unit}", rows).select(*keys))
        return tables

    def _build_tokenizer_section(self) -> Section:
        return Section(
            "Tokenizers",
            f"Read this first. A score is marked if at least {MAX_UNKNOWN_RATE:.0%} of its tokens "
            "are unknown, and is then excluded from means and floors. Loss is in nats per byte, at "
            "the same context length for all models.",
            tables=self.build_tokenizer_tables(),
        )

    def _build_likelihood_section(self) -> Section:
        return Section(
            "Likelihood",
            "Δfloor is the merge's loss minus the better parent's, or in each language minus that "
            "of the language's parent. Rescue is the fraction of the naive merge's Δfloor that a "
            "method removes; it is undefined unless that Δfloor exceeds 1% of the floor.",
            figures=self._select_figures("delta_floor"),
            tables=self.build_loss_tables(
                "n mean_loss mean_delta_floor median_delta_floor best_delta_floor beats_naive "
                "rescue control_delta_floor"
            ),
        )

    def _build_language_section(self) -> Section:
        columns = "a b method language unk_rate marked delta_floor accuracy ties"
        return Section(
            "By language",
            "A merge has the first parent's vocabulary, unless it is a union. Hatched bars are "
            "marked scores.",
            figures=self._select_figures("languages"),
            tables=[self._select_table("languages", "Each merge in each language", columns)],
        )

    def _build_accuracy_section(self) -> Section:
        tables = []
        for group in self.analysis.groups:
            rows = [row for row in self._get_method_rows(group) if row["accuracy"] is not None]
            tables.append(Table(group.group, rows).select("method", "accuracy", "margin_retained"))
        columns = "group method n likelihood_gain accuracy_gain"
        tables += [
            self._select_table("gains", "Gains over the naive merge", f"{columns} spearman"),
            self._select_table("repair", "Gains from REPAIR", columns),
        ]
        return Section(
            "Accuracy",
            "Accuracy on minimal pairs, where chance is 0.5. The retained margin is the merge's "
            "margin over chance as a fraction of the better parent's; it is undefined unless that "
            "parent is two standard errors above chance. Likelihood is no proxy for accuracy.",
            figures=self._select_figures("dissociation"),
            tables=tables,
        )

    def _build_barrier_section(self) -> Section:
        rows = [row for row in self.tables["summary"] if row["barrier"] is not None]
        return Section(
            "Barriers",
            "The loss along the linear interpolation between two parents, minus the chord between "
            "their losses. The barrier is its maximum. A band spans the range over pairs.",
            figures=self._select_figures("barriers"),
            tables=[Table("Loss barriers", rows).select("group", "method", "barrier")],
        )

    def _build_scaling_section(self) -> Section:
        size_columns = (
            "group parameters n unit floor naive_delta_floor picked_rescue cka_mean "
            "coord_share_bnd_perm"
        )
        parent_columns = "group parent_accuracy better_parent_accuracy picked_from"
        tables = [
            self._select_table("groups", "Groups", size_columns, varies=None),
            self._select_table("groups", "Parents", parent_columns),
        ]
        if any(group.varies for group in self.analysis.groups):
            title = "Initialization versus data order"
            columns = "group varies n related naive_delta_floor picked_delta_floor picked_rescue"
            tables.append(self._select_table("groups", title, columns, unit="nats/token"))
        return Section(
            "Sizes and controls",
            "The picked metrics use each pair's best alignment method on the test data, so they "
            "are optimistic. Relatedness is measured from the weights.",
            figures=self._select_figures("scale"),
            tables=tables,
        )

    def _build_predictor_section(self) -> Section:
        columns = "group outcome predictor n spearman auroc null_mean p q"
        titles = {
            "seed": "Held out by seed",
            "size": "Held out by size",
            None: "Too few pairs for a test",
        }
        return Section(
            "Predictors",
            "Each predictor is computed before merging. The outcomes are those of the picked "
            "alignment method, split at the median. The null distribution permutes seeds, and q "
            "controls the false discovery rate over all tests here.",
            figures=self._select_figures("predictors", "roc"),
            tables=[
                self._select_table("predictors", title, columns, held_out=held_out)
                for held_out, title in titles.items()
            ],
        )

    def _build_coverage_section(self) -> Section:
        columns = "group cells planned done failed not_applicable waiting reason"
        return Section(
            "Coverage",
            "The jobs that ran, that failed, and that do not apply.",
            tables=[self._select_table("coverage", "Jobs", columns)],
        )

    def _get_method_rows(self, group: GroupSummary) -> list[Row]:
        """Return the summary rows of `group`, with inapplicable methods labeled as such."""
        return [
            row if row["applicable"] else row | {"method": f"{row['method']} (not applicable)"}
            for row in self.tables["summary"]
            if row["group"] == group.group
        ]

    def _select_table(self, name: str, title: str, columns: str, **filters: object) -> Table:
        """Return `columns` of the rows of the table `name` that have the values in `filters`."""
        rows = [row for row in self.tables[name] if filters.items() <= row.items()]
        return Table(title, rows).select(*columns.split())

    def _select_figures(self, *names: str) -> dict[str, Callable[[], Figure]]:
        """Return the drawing functions of the figures among `names` that have data."""
        return {
            name: partial(FIGURES[name].plot, self.analysis)
            for name in names
            if FIGURES[name].has_plot_data(self.analysis)
        }
