"""The sentences that summarize a robustness result."""

from collections.abc import Sequence

from interp_audit.formatting import format_estimate
from interp_audit.patching.results import Agreement, Robustness
from interp_audit.stats import is_significant


def summarize_robustness(result: Robustness) -> list[str]:
    """Return sentences on each operator's effect, on agreement, and on the use of the cache."""
    lines = []
    operators = result.operators
    for operator in operators:
        sentences = _describe_operator(result, operator)
        if len(operators) == 1:
            lines += sentences
        else:  # one line per operator: its effect, and the first sentence on agreement
            lines.append(" ".join(sentences[:2]))
    if result.agreement and all(row.r is None for row in result.agreement):
        lines.append("Agreement is undefined: it requires at least 3 pairs on which K varies.")
    lines += [
        f"{step.operator}: agreement with {step.a} changes sign at {step.b}."
        for step in result.scaling
        if step.clear_sign_change
    ]
    cached_models = [scores.model for scores in result.models if scores.reused]
    if cached_models:
        lines.append(f"Cached scores were reused for {', '.join(cached_models)}.")
    return lines


def _describe_operator(result: Robustness, operator: str) -> list[str]:
    """Return a sentence on the effect of `operator`, followed by up to two on agreement."""
    summaries = [row for row in result.summary if row.operator == operator]
    sharpened = _format_range([row.sharpened for row in summaries], ".0%")
    flip_rate = _format_range([row.flip_rate for row in summaries], ".0%")
    scope = "across models, " if result.agreement else ""
    at_end = [row for row in result.agreement if row.operator == operator]
    at_edit = [
        row
        for row in result.agreement_by_distance
        if row.operator == operator and row.distance == 0
    ]
    return [
        f"{operator} (n = {summaries[0].n:,}): {scope}{sharpened} of pairs sharpen, and the "
        f"top-1 next token changes in {flip_rate}.",
        *_describe_agreement("At the end of the text", at_end),
        *_describe_agreement("Just after the edited word", at_edit),
    ]


def _describe_agreement(location: str, rows: Sequence[Agreement]) -> list[str]:
    """Return a sentence that starts with `location`, or none if no r of `rows` is defined."""
    correlations = [row.r for row in rows if row.r is not None]
    if not correlations:
        return []
    if len(rows) == 1:
        r = format_estimate(rows[0].r, rows[0].r_interval, digits=2)
        return [f"{location} the two models correlate at r = {r}."]
    significant = [row.r or 0 for row in rows if is_significant(row.r_interval)]
    positive_count = sum(value > 0 for value in significant)
    negative_count = sum(value < 0 for value in significant)
    return [
        f"{location} models correlate at r = {_format_range(correlations, 'z.2f')}; of "
        f"{len(rows)} intervals, {positive_count} lie above 0 and {negative_count} below."
    ]


def _format_range(values: Sequence[float], format_spec: str) -> str:
    """Return "MIN to MAX" of `values`, or one value if both are formatted alike."""
    low, high = format(min(values), format_spec), format(max(values), format_spec)
    return low if low == high else f"{low} to {high}"
