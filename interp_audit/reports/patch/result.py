"""The result of `patch`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from interp_audit.patching.results import Handoff, Patching
from interp_audit.reports.base import Report, Section, tabulate_records
from interp_audit.reports.patch import figures, summary
from interp_audit.reports.sentence_tables import build_disruption_section
from interp_audit.tables import Row, Table

_TOP_HEAD_COUNT = 10


class PatchResult(Patching, Report):
    def format_title(self) -> str:
        return f"Activation patching of {self.model}"

    def format_headlines(self) -> list[str]:
        return summary.summarize_patching(self)

    def build_overview(self) -> list[Table]:
        columns = ["layer", "delta_k", "recovery", self._control_column]  # fits in 80 characters
        return [self._build_layer_table().select(*columns), self._build_top_head_table()]

    def tables(self) -> dict[str, Table]:
        pairs = [
            {
                "pair": index,
                "operator": pair.operator,
                "original": pair.original,
                "modified": pair.modified,
                "k": pair.k,
                "original_span": "|".join(pair.original_span),
                "modified_span": "|".join(pair.modified_span),
            }
            for index, pair in enumerate(self.pairs)
        ]
        return {
            "pairs": Table("Pairs", pairs),
            "layers": tabulate_records("Layers", self.layers),
            "heads": tabulate_records("Heads", self.heads),
            "handoff": tabulate_records("Hand-off", self.handoff.layers if self.handoff else []),
            "cells": Table("Patches", _PatchRows(self)),
        }

    def build_sections(self) -> list[Section]:
        sections = [self._build_layer_section()]
        if self.heads:
            sections.append(self._build_head_section())
        if self.handoff:
            sections.append(self._build_handoff_section(self.handoff))
        sections.append(self._build_pair_section())
        if self.positions == "each":
            sections.append(self._build_token_section())
        sections.append(build_disruption_section(self.pairs, [pair.k for pair in self.pairs], "K"))
        return sections

    @property
    def _control_column(self) -> str:
        return "control_delta_k" if self.layers[0].control_recovery is None else "control_recovery"

    @property
    def _metric_title(self) -> str:
        return "Recovery" if self.has_recovery else "Mean delta_k"

    @property
    def _title_suffix(self) -> str:
        return ", averaged over heads" if self.heads else ""

    def _build_layer_table(self) -> Table:
        table = tabulate_records(f"By layer{self._title_suffix}", self.layers)
        return table.select("layer", "delta_k", "recovery", self._control_column, "excess_recovery")

    def _build_top_head_table(self) -> Table:
        """Tabulate the heads with the largest absolute recovery, or else delta_k."""
        metric_name = figures.get_metric_name(self)
        heads = sorted(self.heads, key=lambda row: -abs(figures.get_metric_value(row)))
        title = f"The heads with the largest {metric_name}, of either sign"
        table = tabulate_records(title, heads[:_TOP_HEAD_COUNT])
        return table.select("layer", "head", metric_name, self._control_column, "excess_recovery")

    def _build_layer_section(self) -> Section:
        definition = (
            "Recovery is 1 where a patch reproduces the edit's total change in entropy, and 0 "
            "where it reproduces none."
            if self.has_recovery
            else "Recovery is undefined, so this is the raw change in entropy, in nats."
        )
        return Section(
            f"{self._metric_title} by layer{self._title_suffix}",
            f"Each patch copies {summary.describe_patch_location(self)} from the modified text "
            f"into the original's forward pass, at one layer. {definition} The random-source "
            "baseline patches in an activation from an unrelated sentence. It shows the effect of "
            "any disturbance at that site, which can exceed that of the edit.",
            {"layers": partial(figures.plot_layers, self)},
            [self._build_layer_table()],
        )

    def _build_head_section(self) -> Section:
        return Section(
            f"{self._metric_title} by head",
            f"{self._metric_title} when a single head is patched.",
            {"heads": partial(figures.plot_heads, self)},
            [self._build_top_head_table()],
        )

    def _build_handoff_section(self, handoff: Handoff) -> Section:
        if handoff.layers[0].edit_recovery is None:
            caption = f"{summary.explain_missing_handoff(self)} These are the raw changes, in nats."
            plot = partial(figures.plot_handoff_delta_k, self.pairs)
        else:
            caption = (
                "The architecture fixes both ends: the first layer holds the edited token's "
                "identity, and the last layer cannot affect a later position. Models differ in "
                "the depth at which the effect moves from the edited token to the last one."
            )
            plot = partial(figures.plot_handoff, handoff)
        return Section("The hand-off", caption, {"handoff": plot})

    def _build_pair_section(self) -> Section:
        return Section(
            f"Effect by pair{self._title_suffix}",
            f"delta_k = H_original − H_patched, for up to {figures.MAX_HEATMAP_PAIRS} pairs with "
            "the largest effects. Blue sharpens the prediction and red flattens it. Labels give "
            "the pair's index and its edited tokens; · is a space and | a token boundary.",
            {"pairs": partial(figures.plot_pairs, self)},
        )

    def _build_token_section(self) -> Section:
        return Section(
            f"Effect by token{self._title_suffix}",
            "delta_k at each token of the original from the edit on. Select a pair in the menu.",
            {"tokens": partial(figures.plot_tokens, self)},
        )


@dataclass(frozen=True)
class _PatchRows:
    """One table row per patch, generated lazily because there can be millions."""

    result: Patching

    def __len__(self) -> int:
        patches_per_position = len(self.result.heads or self.result.layers)
        return patches_per_position * sum(len(pair.tokens) for pair in self.result.pairs)

    def __iter__(self) -> Iterator[Row]:
        for index, pair in enumerate(self.result.pairs):
            delta_k = np.reshape(pair.delta_k, (len(self.result.layers), -1, len(pair.tokens)))
            baselines = np.ravel(pair.control_delta_k or [None] * delta_k.size).tolist()
            for (layer, head, step), baseline in zip(
                np.ndindex(delta_k.shape), baselines, strict=True
            ):
                yield {
                    "pair": index,
                    "layer": layer,
                    "head": head if self.result.heads else None,
                    "step": step,
                    "token": pair.tokens[step],
                    "delta_k": delta_k.item(layer, head, step),
                    "control_delta_k": baseline,
                }
