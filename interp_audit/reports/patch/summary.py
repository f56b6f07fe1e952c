"""The sentences that summarize a patch sweep."""

from collections.abc import Sequence

import numpy as np

from interp_audit.formatting import format_estimate
from interp_audit.patching.activation.denominator import explain_unclear_recovery
from interp_audit.patching.activation.handoff import explain_unclear_handoff
from interp_audit.patching.results import LN2, HeadRecovery, LayerRecovery, Patching
from interp_audit.stats import is_above_zero

_SITE_DESCRIPTIONS = {
    "resid": "the residual stream",
    "attn": "the attention output",
    "mlp": "the MLP output",
    "head": "one head's output",
}


def summarize_patching(result: Patching) -> list[str]:
    """Return sentences on the edits' total effect, the peak recovery, and the hand-off."""
    sentences = [_describe_total_effect(result)]
    if result.has_recovery:
        return sentences + _describe_recovery(result) + _describe_handoff(result)
    sentences.append(
        f"Recovery is undefined: {explain_unclear_recovery(result.pairs)}. The raw delta_k are "
        "given instead, and support no conclusion about the layers. Use more pairs, or pairs "
        "with a larger effect."
    )
    return sentences


def describe_patch_location(result: Patching) -> str:
    """Return the patched site and position, as in "the MLP output at the last token"."""
    position = "last" if result.positions == "last" else "edited"
    return f"{_SITE_DESCRIPTIONS[result.site]} at the {position} token"


def explain_missing_handoff(result: Patching) -> str:
    """Return a sentence on why the hand-off depths of `result` are undefined."""
    reason = explain_unclear_handoff(result.pairs) or (
        "recovery at the edited token has no clear peak after which the last token overtakes it"
    )
    return f"The hand-off is undefined: {reason}."


def _describe_total_effect(result: Patching) -> str:
    """Return the mean change in entropy that the edits cause, and how often it is a decrease."""
    pairs = result.pairs
    operator = pairs[0].operator
    subject = "The edits change" if operator == "custom" else f"The {operator} edit changes"
    mean_shift = np.mean([abs(pair.k - LN2) for pair in pairs])
    sharpened_fraction = sum(pair.k > LN2 for pair in pairs) / len(pairs)
    return (
        f"{subject} the next-token entropy by {mean_shift:.3f} nats on average, up or down. It "
        f"falls, so the prediction sharpens, in {sharpened_fraction:.0%} of pairs "
        f"(n = {len(pairs):,})."
    )


def _describe_recovery(result: Patching) -> list[str]:
    """Return sentences on where recovery peaks, and how it compares with the baseline."""
    rows: Sequence[LayerRecovery] = result.heads or result.layers
    peak = max(rows, key=lambda row: row.recovery or 0)
    location = describe_patch_location(result)
    if (peak.recovery or 0) <= 0:
        return [f"Patching {location} recovers none of the effect, at any layer."]
    component = f"layer {peak.layer}"
    if isinstance(peak, HeadRecovery):
        component += f", head {peak.head}"
    recovery = format_estimate(peak.recovery, peak.recovery_interval, digits=2)
    clause = f"Patching {location} recovers most at {component}: {recovery} of the effect"
    if peak.control_recovery is not None:
        baseline = format_estimate(peak.control_recovery, peak.control_recovery_interval, digits=2)
        sentences = [f"{clause}, against {baseline} for the random-source baseline."]
    else:
        sentences = [f"{clause}."]
        if result.controls:
            reason = explain_unclear_recovery(result.pairs, control=True)
            sentences.append(f"The random-source baseline's recovery is undefined: {reason}.")
    if peak.excess_recovery_interval:
        significant_count = sum(is_above_zero(row.excess_recovery_interval) for row in rows)
        sentences.append(
            f"Recovery is significantly above the baseline at {significant_count} of {len(rows)} "
            f"{'heads' if result.heads else 'layers'} (paired 95% intervals, not corrected for "
            "multiple comparisons)."
        )
    return sentences


def _describe_handoff(result: Patching) -> list[str]:
    """Return a sentence on the hand-off depths, or none if `result` has no hand-off."""
    handoff = result.handoff
    if handoff is None:
        return []
    if handoff.half_depth is None or handoff.crossover_depth is None:
        return [explain_missing_handoff(result)]
    half = format_estimate(handoff.half_depth, handoff.half_depth_interval, digits=2)
    crossover = format_estimate(handoff.crossover_depth, handoff.crossover_depth_interval, digits=2)
    return [
        f"Hand-off: recovery at the edited token halves at relative depth {half}, and the last "
        f"token overtakes it at {crossover} (n = {handoff.n:,})."
    ]
