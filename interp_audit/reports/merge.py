"""The results of `merge` and `align`, and the model cards of their checkpoint directories."""

from typing import ClassVar, Literal

from interp_audit.formatting import escape_markdown
from interp_audit.merging.recipe import Recipe
from interp_audit.merging.results import MergeMetrics, MergeProvenance
from interp_audit.models.aliases import HUB_ID_PATTERN
from interp_audit.outputs.model_card import append_checksum
from interp_audit.outputs.names import CARD_FILE, MERGE_FILE
from interp_audit.records import Provenance
from interp_audit.reports.base import Report, Section, tabulate_records
from interp_audit.tables import Table

_BALANCE_SENTENCES = {True: " It is balanced.", False: " It is not balanced.", None: ""}


class _ModelReport(MergeProvenance, Report):
    """The result of a job that exports models."""

    card_tags: ClassVar[tuple[str, ...]] = ("interp-audit",)

    format_version: int = 1
    provenance: Provenance
    notes: list[str]

    def build_overview(self) -> list[Table]:
        return list(self.tables().values())

    def build_sections(self) -> list[Section]:
        tables = [self._tabulate_recipe(), *self.build_overview()]
        return [Section("The recipe", "The method's settings, and its metrics.", tables=tables)]

    def get_recipe_settings(self) -> dict[str, object]:
        """Return the settings by name, with None for those that the method did not use."""
        steps = self.settings.steps if Recipe.parse(self.method).needs_training else None
        return dict(self.settings) | {"steps": steps}

    def _tabulate_recipe(self) -> Table:
        settings = {
            "method": self.method,
            **self.get_recipe_settings(),
            "calibration": self.provenance.data.source,
        }
        rows = [
            {"setting": name, "value": str(value)}
            for name, value in settings.items()
            if value is not None
        ]
        return Table("Recipe", rows)

    def get_sidecar_files(self) -> dict[str, str]:
        """Return the model card and this record as JSON, by their file names in a checkpoint."""
        return {CARD_FILE: self.render_card(), MERGE_FILE: self.to_json()}

    def render_card(self) -> str:
        """Return the Hugging Face model card, as Markdown that ends in a checksum."""
        model_rows = [
            {"model": name, "source": info.source, "revision": info.revision}
            for name, info in self.provenance.models.items()
        ]
        tables = [Table("Models", model_rows), self._tabulate_recipe(), *self.build_overview()]
        paragraphs = [
            f"---\n{self._render_card_metadata()}\n---",
            f"# {escape_markdown(self.format_title())}",
            *map(escape_markdown, [*self.format_headlines(), *self.notes]),
            *(table.to_markdown() for table in tables if table),
            f"Made with interp-audit {self.provenance.version}; `{MERGE_FILE}` holds the full "
            "record. The licenses of the models above apply.",
        ]
        return append_checksum("\n\n".join(paragraphs) + "\n")

    def _render_card_metadata(self) -> str:
        """Return the card's YAML header, whose base models are the inputs from the hub."""
        from huggingface_hub import ModelCardData

        sources = dict.fromkeys(info.source for info in self.provenance.models.values())
        return ModelCardData(
            base_model=list(filter(HUB_ID_PATTERN.fullmatch, sources)) or None,
            library_name="transformers",
            pipeline_tag="text-generation",
            tags=list(self.card_tags),
        ).to_yaml()


class MergeResult(MergeMetrics, _ModelReport):
    card_tags: ClassVar[tuple[str, ...]] = ("interp-audit", "merge")

    kind: Literal["merge"] = "merge"
    asked_for: str  # the requested method; in `method`, `auto` is replaced by its selection
    weights: list[float]
    base: str | None
    trained: bool  # whether the merged weights were trained by gradient descent

    def format_title(self) -> str:
        return f"A merge of {' and '.join(self.parents)}"

    def get_recipe_settings(self) -> dict[str, object]:
        weights = ", ".join(f"{weight:g}" for weight in self.weights)
        settings = {"weights": weights, "base": self.base, **super().get_recipe_settings()}
        if not self.held_back:  # a streamed merge uses no text
            settings["context"] = None
        return settings

    def format_headlines(self) -> list[str]:
        lines = []
        if self.vocab_overlap is not None:
            lines.append(self._describe_vocabulary_overlap())
        selection = ", chosen by auto" if self.asked_for.startswith("auto") else ""
        lines.append(f"The method is {self.method}{selection}.")
        lines += map(str, self.kinship)
        if self.trained:
            lines.append("These weights were trained, so compare them with the control.")
        if self.kl_to_parents is not None:
            divergences = " and ".join(f"{kl:.3f}" for kl in self.kl_to_parents)
            lines.append(
                f"The KL divergences from the parents to the merge are {divergences} nats per "
                f"token, against {self.kl_between_parents:.3f} between the parents."
                + _BALANCE_SENTENCES[self.balanced]
            )
        if self.max_logprob_error is not None:
            lines.append(
                f"Alignment changed no log-probability by more than {self.max_logprob_error:.1e}."
            )
        return lines

    def _describe_vocabulary_overlap(self) -> str:
        """Return the overlap, with a warning for each text that the merge cannot tokenize well."""
        merge_rows = self.tokenizers[-len(self.parents) :]
        warnings = [
            f"{row.unk_rate:.0%} of the text of {row.text_of} is unknown to the merge, so its "
            "score there is unreliable."
            for row in merge_rows
            if row.marked
        ]
        return " ".join([f"The vocabularies overlap by {self.vocab_overlap:.0%}.", *warnings])

    def tables(self) -> dict[str, Table]:
        tokenizers_title = "Tokenizers, on each parent's validation text"
        return {
            "tokenizers": tabulate_records(tokenizers_title, self.tokenizers),
            "held-back_text": self._tabulate_validation_losses(),
        }

    def _tabulate_validation_losses(self) -> Table:
        rows = []
        for entry in self.held_back:
            kl_columns = {
                f"kl_from_{index + 1}": entry.kl_to_parents[index] if entry.kl_to_parents else None
                for index in range(len(self.parents))
            }
            rows.append({"model": entry.name, "loss": entry.loss, **kl_columns})
        return Table(f"Validation set, {self.held_back_tokens:,} tokens, in nats per token", rows)


class AlignResult(_ModelReport):
    kind: Literal["align"] = "align"
    max_logprob_error: float
    # Relative distances between the weights. Norms are folded either in both or in neither.
    distance_before: float
    distance_after: float
    calibration_tokens: int

    def format_title(self) -> str:
        return f"{' and '.join(self.parents)}, aligned by {self.method}"

    def format_headlines(self) -> list[str]:
        return [
            *map(str, self.kinship),
            "The models' outputs are unchanged: no log-probability on the validation set changed "
            f"by more than {self.max_logprob_error:.1e}.",
            f"The distance between their weights went from {self.distance_before:.3f} to "
            f"{self.distance_after:.3f}.",
        ]

    def tables(self) -> dict[str, Table]:
        return {}
