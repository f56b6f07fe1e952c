"""Select the text pairs that `patch` and `robustness` run on."""

from collections.abc import Sequence
from typing import NamedTuple

from interp_audit.data.selection import BUNDLED_SAMPLE_NOTE
from interp_audit.data.sources import Pair, Source, get_source_name, read_pairs, read_sentence_pool
from interp_audit.errors import InputError
from interp_audit.patching.perturbations import draw_pairs, parse_operators
from interp_audit.records import DataInfo, compute_fingerprint
from interp_audit.validation import validate_integer

DEFAULT_SENTENCE_COUNT = 60


class PairSelection(NamedTuple):
    pairs: list[Pair]
    data_info: DataInfo
    notes: list[str]


def select_pairs(
    data: Source | None,
    pairs: Source | None,
    n: int | None,
    operator: str | Sequence[str] | None,
    column: str | None,
    seed: int,
) -> PairSelection:
    """Read the first `n` of `pairs`, or else perturb `n` sampled sentences of `data`."""
    if n is not None:
        validate_integer("n", n, 1)
    notes = []
    if pairs is not None:
        if data is not None or operator or column:
            raise InputError("`pairs` cannot be combined with `data`, `operator` or `column`.")
        source = pairs
        selected_pairs = read_pairs(pairs, n)
        row_count = len(selected_pairs)
    else:
        source = "sample" if data is None else data
        operators = parse_operators(operator or "merge")
        n = n or DEFAULT_SENTENCE_COUNT
        sentences, pool_size = read_sentence_pool(source, column, n)
        selected_pairs = draw_pairs(sentences, operators, n, seed)
        row_count = len(selected_pairs) // len(operators)
        if pool_size:
            notes.append(f"The sentences are drawn from the source's first {pool_size:,} rows.")
        if get_source_name(source).lower() == "sample":
            notes.append(BUNDLED_SAMPLE_NOTE)
    if n and row_count < n:
        notes.append(f"The source has only {row_count:,} of the {n:,} usable rows requested.")
    data_info = DataInfo(
        source=get_source_name(source),
        fingerprint=compute_fingerprint(
            [(pair.original, pair.modified) for pair in selected_pairs]
        ),
        n=len(selected_pairs),
    )
    return PairSelection(selected_pairs, data_info, notes)
