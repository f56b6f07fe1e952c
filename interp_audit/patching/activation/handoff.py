"""The hand-off: the depth at which the edit's effect moves from the edited token to the last one.

The architecture fixes both ends of the recovery curve at the edited token. Models differ in where
that curve halves, and where the last token's curve overtakes it. Relative depth is
(layer + 1) / layers, interpolated between layers. A pair whose last token is edited has no
hand-off, and is excluded.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from interp_audit.errors import InputError
from interp_audit.patching.activation.denominator import explain_unclear_effect
from interp_audit.patching.results import LN2, Handoff, HandoffLayer, PatchedPair, Patching
from interp_audit.stats import (
    Floats,
    Resampler,
    compute_percentile_interval,
    is_above_zero,
    summarize_bootstrap,
)
from interp_audit.tables import Row, Table

_MIN_PEAK = 0.1  # of the recovery at the edited token, unless the peak's interval lies above 0


class _Depths(NamedTuple):
    """Relative depths, as [1 + draw]."""

    half: Floats
    crossover: Floats


def compute_handoff(pairs: Sequence[PatchedPair], seed: int) -> Handoff | None:
    """Return the hand-off depths and curves, or None if all `pairs` are edited at the end."""
    pairs = filter_handoff_pairs(pairs)
    if not pairs:
        return None
    edit_recovery, last_recovery = _bootstrap_recovery_curves(pairs, seed)
    depths = _compute_depths(edit_recovery, last_recovery)
    layer_count = edit_recovery.shape[1]
    return Handoff(
        n=len(pairs),
        **summarize_bootstrap("half_depth", depths.half),
        **summarize_bootstrap("crossover_depth", depths.crossover),
        layers=[
            HandoffLayer(
                layer=layer,
                depth=(layer + 1) / layer_count,
                **summarize_bootstrap("edit_recovery", edit_recovery[:, layer]),
                **summarize_bootstrap("last_recovery", last_recovery[:, layer]),
            )
            for layer in range(layer_count)
        ],
    )


def compare_handoffs(results: Sequence[Patching]) -> Table:
    """Compare the hand-off depths of models that were patched on the same pairs.

    Both models of a comparison get the same bootstrap draws, so the intervals are paired.

    Args:
        results: Results of `patch` with `site="resid"`, all on the same pairs.

    Returns:
        A table with one row for each two results, a and b, and the differences a − b in
        `half_depth` and `crossover_depth`. A difference is None if either model has no such depth
        on the pairs that have a hand-off in both.
    """
    if len({result.provenance.data.fingerprint for result in results}) > 1:
        raise InputError(
            "The results are from different pairs. Use the same `data`, `n` and `seed` for each."
        )
    if any(result.handoff is None for result in results):
        raise InputError(
            'A result has no hand-off, which requires `site="resid"` and text after the edit.'
        )
    rows: list[Row] = []
    for a, b in combinations(results, 2):
        common_pairs = [
            (pair_a, pair_b)
            for pair_a, pair_b in zip(a.pairs, b.pairs, strict=True)
            if not (pair_a.edit_is_last or pair_b.edit_is_last)
        ]
        if not common_pairs:
            continue
        depths_a, depths_b = (
            _compute_depths(*_bootstrap_recovery_curves(pairs, a.provenance.seed))
            for pairs in zip(*common_pairs, strict=True)
        )
        rows.append(
            {"a": a.model, "b": b.model, "n": len(common_pairs)}
            | summarize_bootstrap("half_depth", depths_a.half - depths_b.half)
            | summarize_bootstrap("crossover_depth", depths_a.crossover - depths_b.crossover)
        )
    return Table("Difference in hand-off depth, a − b", rows)


def filter_handoff_pairs(pairs: Sequence[PatchedPair]) -> list[PatchedPair]:
    """Return the `pairs` that have tokens after the edit."""
    return [pair for pair in pairs if not pair.edit_is_last]


def explain_unclear_handoff(pairs: Sequence[PatchedPair]) -> str | None:
    """Apply `explain_unclear_effect` to the pairs and patches of the hand-off curves."""
    pairs = filter_handoff_pairs(pairs)
    return explain_unclear_effect(pairs, stack_handoff_delta_k(pairs))


def stack_handoff_delta_k(pairs: Sequence[PatchedPair]) -> Floats:
    """Return delta_k at the edited and at the last token, as [pair, 2, layer]."""
    return np.array([(pair.edit_delta_k, pair.last_delta_k) for pair in pairs])


def _bootstrap_recovery_curves(pairs: Sequence[PatchedPair], seed: int) -> Floats:
    """Return the recovery at the edited and at the last token, as [2, 1 + draw, layer]."""
    total_effects = np.array([pair.k - LN2 for pair in pairs])
    resampler = Resampler([pair.original for pair in pairs], seed)
    curves = resampler.fit_through_origin(total_effects, stack_handoff_delta_k(pairs))
    curves = curves.swapaxes(0, 1)
    return np.full_like(curves, np.nan) if explain_unclear_handoff(pairs) else curves


def _compute_depths(edit_recovery: Floats, last_recovery: Floats) -> _Depths:
    """Return where `edit_recovery` [1 + draw, layer] halves, and falls below `last_recovery`.

    The search starts at the peak, since after an insertion the effect must first reach the edited
    token. Without a clear peak, that token has no effect to hand off, and both depths are NaN.
    """
    peak = edit_recovery[:, edit_recovery[0].argmax()]
    if not (peak[0] >= _MIN_PEAK or is_above_zero(compute_percentile_interval(peak))):
        return _Depths(np.full_like(peak, np.nan), np.full_like(peak, np.nan))
    half = _find_zero_crossing(edit_recovery - edit_recovery.max(1, keepdims=True) / 2)
    crossover = _find_zero_crossing(edit_recovery - last_recovery)
    last_always_leads = np.isfinite(half) & (edit_recovery <= last_recovery).all(1)
    first_layer_depth = 1 / edit_recovery.shape[1]
    return _Depths(half, np.where(last_always_leads, first_layer_depth, crossover))


def _find_zero_crossing(curves: Floats) -> Floats:
    """Return the relative depth where each of `curves` first reaches 0 after its peak, or NaN."""
    curve_count, layer_count = curves.shape
    rows = np.arange(curve_count)
    peak_layers = curves.argmax(1)
    has_crossed = (curves <= 0) & (np.arange(layer_count) > peak_layers[:, None])
    has_crossing = has_crossed.any(1) & (curves[rows, peak_layers] > 0)
    layers = has_crossed.argmax(1)
    before, after = curves[rows, layers - 1], curves[rows, layers]
    return (layers + before / np.where(has_crossing, before - after, np.nan)) / layer_count
