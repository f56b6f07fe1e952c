"""An audit's findings as sentences. Each is computed from the tables, and states its n."""

from collections.abc import Iterator, Sequence

from interp_audit.formatting import format_count, format_estimate
from interp_audit.merging.audit.group_results import average_defined
from interp_audit.merging.audit.results import NAIVE_METHOD, AuditAnalysis, MethodSummary
from interp_audit.merging.relations import RELATION_DESCRIPTIONS

_FALSE_DISCOVERY_RATE = 0.05


def format_audit_headlines(analysis: AuditAnalysis) -> list[str]:
    """Return tokenizer warnings, one paragraph per group, and the findings across groups."""
    headlines = list(_describe_unknown_tokens(analysis))
    for group in analysis.groups:
        sentences = [
            *_describe_methods(analysis, group.group),
            *_describe_joint_model(analysis, group.group),
            *_describe_relations(analysis, group.group),
        ]
        if sentences:
            prefix = f"{group.group}: " if len(analysis.groups) > 1 else ""
            headlines.append(prefix + " ".join(sentences))
    return [
        *headlines,
        *_describe_rescue_by_model_size(analysis),
        *_describe_predictor_tests(analysis),
    ]


def format_coverage_notes(analysis: AuditAnalysis) -> Iterator[str]:
    """Yield notes on the jobs that are pending, failed or not applicable."""
    if pending_count := sum(row.waiting for row in analysis.coverage):
        yield f"The audit is not finished: {format_count(pending_count, 'job')} pending."
    if failed := [row for row in analysis.coverage if row.failed]:
        jobs = format_count(sum(row.failed for row in failed), "job")
        yield f"{jobs} failed; resuming the audit retries. One reason: {failed[0].reason}"
    if inapplicable := [row for row in analysis.coverage if row.not_applicable]:
        jobs = format_count(sum(row.not_applicable for row in inapplicable), "job")
        yield f"Not applicable: {jobs}. One reason: {inapplicable[0].reason}"


def _describe_unknown_tokens(analysis: AuditAnalysis) -> Iterator[str]:
    marked_scores = {(s.model, s.language): s for s in analysis.models if s.marked}
    for score in marked_scores.values():
        yield (
            f"{score.unk_rate:.1%} of the tokens of {score.language} are unknown to {score.model}, "
            "so scores on that text with its tokenizer are marked, and excluded from means and "
            "floors."
        )


def _describe_methods(analysis: AuditAnalysis, group_name: str) -> Iterator[str]:
    """Yield sentences on the group's naive merge and on its best other method."""
    summaries = {
        summary.method: summary
        for summary in analysis.summary
        if summary.group == group_name and summary.n and summary.applicable
    }
    if naive := summaries.pop(NAIVE_METHOD, None):
        yield f"The naive merge {_format_method_metrics(analysis, naive)}"
    if not summaries:
        return
    best = min(summaries.values(), key=lambda summary: summary.mean_delta_floor or 0)
    subject = best.method
    if len(summaries) > 1:
        subject += f", the best of {len(summaries)} other methods on this test data,"
    yield f"{subject} {_format_method_metrics(analysis, best)}"
    for gain in analysis.gains:
        if gain.group == group_name and gain.method == best.method and gain.spearman_interval:
            yield (
                "Its gains in likelihood and in accuracy have a rank correlation of "
                f"{format_estimate(gain.spearman, gain.spearman_interval, digits=2)}."
            )


def _format_method_metrics(analysis: AuditAnalysis, summary: MethodSummary) -> str:
    """Return the predicate of a sentence on one method: "has a Δfloor of ..."."""
    records = [
        record
        for record in analysis.records
        if record.group == summary.group and record.method == summary.method and record.is_evaluated
    ]
    delta_floor = format_estimate(summary.mean_delta_floor, summary.mean_delta_floor_interval)
    text = f"has a Δfloor of {delta_floor} {summary.unit} (n = {summary.n})"
    if summary.rescue is not None and summary.method != NAIVE_METHOD:
        text += f", a rescue of {summary.rescue:z.0%}"
        text += _format_defined_count([r.rescue for r in records if not r.marked])
    if summary.accuracy is not None:
        text += f", and an accuracy of {summary.accuracy:.3f}"
    if summary.margin_retained is not None:
        text += f", which is {summary.margin_retained:z.0%} of the parents' margin"
        text += _format_defined_count([r.margin_retained for r in records if not r.accuracy_marked])
    if summary.control_delta_floor is not None:
        text += (
            "; it was trained, and one parent with the same training has a Δfloor of "
            f"{summary.control_delta_floor:z.3f}"
        )
    return text + "."


def _format_defined_count(ratios: Sequence[float | None]) -> str:
    """Return a parenthesis on how many of the pairs' `ratios` are defined, unless all are."""
    count = sum(ratio is not None for ratio in ratios)
    return f" (defined for {count} of {len(ratios)} pairs)" if count < len(ratios) else ""


def _describe_joint_model(analysis: AuditAnalysis, group_name: str) -> Iterator[str]:
    scores = [
        score
        for score in analysis.models
        if score.group == group_name and score.role == "joint" and not score.marked
    ]
    delta_floor = average_defined(score.delta_floor for score in scores)
    if delta_floor is not None:
        languages = format_count(len(scores), "language")
        yield f"The jointly trained model has a Δfloor of {delta_floor:z.3f}, over {languages}."


def _describe_relations(analysis: AuditAnalysis, group_name: str) -> Iterator[str]:
    """Yield how many of the group's pairs have each relation other than "independent"."""
    relations = [pair.relation for pair in analysis.pairs if pair.group == group_name]
    pairs = format_count(len(relations), "pair")
    for relation, description in RELATION_DESCRIPTIONS.items():
        count = relations.count(relation)
        if count and relation != "independent":
            yield f"In {count} of {pairs}, the parents {description}."


def _describe_rescue_by_model_size(analysis: AuditAnalysis) -> Iterator[str]:
    groups = [group for group in analysis.list_scaling_groups() if group.picked_rescue is not None]
    if len({group.parameters for group in groups}) > 1:
        rescues = ", ".join(f"{g.picked_rescue:z.0%} ({g.group}, n = {g.n})" for g in groups)
        yield f"By increasing model size, each pair's best alignment method rescues {rescues}."


def _describe_predictor_tests(analysis: AuditAnalysis) -> Iterator[str]:
    for held_out in ("seed", "size"):
        tests = [test for test in analysis.predictors if test.held_out == held_out]
        if not tests:
            continue
        significant = [test for test in tests if (test.q or 1) <= _FALSE_DISCOVERY_RATE]
        pair_counts = " or ".join(map(str, sorted({test.n for test in tests})))
        text = (
            f"Held out by {held_out}, {len(significant)} of {len(tests)} predictor tests are "
            f"significant at a false discovery rate of {_FALSE_DISCOVERY_RATE:.0%} "
            f"(n = {pair_counts} pairs)."
        )
        if significant:
            best = max(significant, key=lambda test: test.auroc or 0)
            text += (
                f" The strongest is {best.predictor} for {best.outcome} in {best.group}, with an "
                f"AUROC of {best.auroc:.2f}."
            )
        yield text
