"""Tables of the most and least disrupted sentences, for `patch` and `robustness` reports."""

import math
from collections.abc import Sequence

from interp_audit.models.tokenizer import count_common_prefix
from interp_audit.patching.results import LN2, TextPair
from interp_audit.reports.base import Section
from interp_audit.tables import Table

_MAX_TABLE_ROWS = 6
K_DEFINITION = (
    "K = ln 2 − (H_modified − H_original), where H is the next-token entropy after the text. "
    "ln 2 = 0.693 is no change. Below it, the edit flattens the prediction; above it, the edit "
    "sharpens it."
)


def build_disruption_section(
    pairs: Sequence[TextPair], k: Sequence[float], metric_name: str
) -> Section:
    """Tabulate the `pairs` whose `k` is lowest, nearest to ln 2, and highest."""
    row_count = min(_MAX_TABLE_ROWS, math.ceil(len(pairs) / 3))

    def build_table(title: str, indices: list[int]) -> Table:
        rows = [
            {metric_name: k[i], "edit": format_edit(pairs[i]), "original": pairs[i].original}
            for i in indices[:row_count]
        ]
        return Table(title, rows)

    ascending = sorted(range(len(pairs)), key=lambda index: k[index])
    flattened = [index for index in ascending if k[index] < LN2]
    least_changed = sorted(ascending, key=lambda index: abs(k[index] - LN2))
    sharpened = [index for index in reversed(ascending) if k[index] > LN2]
    return Section(
        "Most and least disrupted sentences",
        K_DEFINITION,
        tables=[
            build_table("Most disrupted: lowest K", flattened),
            build_table("Least disrupted: K nearest ln 2", least_changed),
            build_table("Most sharpened: highest K", sharpened),
        ],
    )


def format_edit(pair: TextPair) -> str:
    """Return the words that differ in `pair`, as in "the·cat → thecat"."""
    original, modified = pair.original, pair.modified
    prefix_length = count_common_prefix(original, modified)
    suffix_length = count_common_prefix(
        original[prefix_length:][::-1], modified[prefix_length:][::-1]
    )
    # Extend the differing characters to word boundaries on both sides.
    start = original.rstrip(" ").rfind(" ", 0, max(prefix_length - 1, 0)) + 1
    word_remainder = original[len(original) - suffix_length :].partition(" ")[0]
    omitted_length = suffix_length - len(word_remainder)
    spans = [text[start : len(text) - omitted_length] for text in (original, modified)]
    return " → ".join(span.replace(" ", "·") for span in spans)
