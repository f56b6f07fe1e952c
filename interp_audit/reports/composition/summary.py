"""Summarize a composition's evaluation in sentences that are computed from its metrics."""

from collections.abc import Sequence

from interp_audit.controllers.evaluation.diagnosis import TARGET_RETENTION, classify_effects
from interp_audit.controllers.evaluation.results import (
    COMPOSED,
    INITIAL_WEIGHTS,
    RANDOM_GATES,
    CompositionEvaluation,
    ConditionMetrics,
    WeightSearch,
)
from interp_audit.formatting import format_estimate


def summarize_evaluation(evaluation: CompositionEvaluation) -> list[str]:
    """Return one sentence per task, one on any weight search, and the overall conclusion."""
    rows = [evaluation.outcome(task, COMPOSED) for task in evaluation.tasks]
    sentences = [_describe_retention(evaluation, row) for row in rows]
    rows_with_retention = [row for row in rows if row.kept is not None]
    if not rows_with_retention:
        return sentences
    worst = min(rows_with_retention, key=lambda row: row.kept or 0)
    if evaluation.search:
        sentences.append(_describe_weight_search(evaluation, evaluation.search, worst))
    if (worst.kept or 0) < TARGET_RETENTION:
        cause = _describe_largest_cause(evaluation, worst)
        sentences.append(f"{worst.task} retains less than {TARGET_RETENTION:.0%}. {cause}")
    elif len(rows_with_retention) == len(rows):
        is_significant = all(
            row.kept_interval and row.kept_interval[0] >= TARGET_RETENTION for row in rows
        )
        caveat = "" if is_significant else ", though a confidence interval extends below that"
        sentences.append(f"Every task retains at least {TARGET_RETENTION:.0%} of its gain{caveat}.")
    return sentences


def format_weights(weights: Sequence[float]) -> str:
    """Return `weights` as comma-separated text, such as "1,0.5"."""
    return ",".join(f"{weight:g}" for weight in weights)


def _describe_retention(evaluation: CompositionEvaluation, composed: ConditionMetrics) -> str:
    """Return a sentence on the retention in `composed`, compared with that of random gates."""
    task = composed.task
    alone = evaluation.outcome(task, condition=task)
    if composed.kept is None:
        return (
            f"On {task}, the task's controller has no significant gain to retain: "
            f"{format_estimate(alone.gain, alone.gain_interval)} nats/token (n = {composed.n:,})."
        )
    retention = format_estimate(composed.kept, composed.kept_interval, digits=2)
    random_retention = format_estimate(evaluation.outcome(task, RANDOM_GATES).kept, digits=2)
    return (
        f"On {task}, the composition retains {retention} of the {alone.gain:.3f} nats/token that "
        f"the task's controller gains; random gates retain {random_retention} (n = {composed.n:,})."
    )


def _describe_weight_search(
    evaluation: CompositionEvaluation, search: WeightSearch, worst: ConditionMetrics
) -> str:
    """Compare the best weights with the initial ones. `worst` is the former's worst task."""
    initial = search.trials[0]
    if search.best == initial:
        return "On the validation set, the search found no better weights than the given ones."
    retentions = [evaluation.outcome(task, INITIAL_WEIGHTS).kept for task in evaluation.tasks]
    is_initial_better = min(value for value in retentions if value is not None) > (worst.kept or 0)
    caveat = ", so the search did not help on the test set" if is_initial_better else ""
    return (
        f"The search selected the weights {format_weights(search.best.weights)} on the validation "
        f"set. The given weights {format_weights(initial.weights)} retain "
        f"{' and '.join(format_estimate(value, digits=2) for value in retentions)}{caveat}."
    )


def _describe_largest_cause(evaluation: CompositionEvaluation, worst: ConditionMetrics) -> str:
    """Name the supported cause whose removal recovers the most retention on `worst.task`."""
    supported_ablations = [
        row
        for row in evaluation.experiments
        if row.task == worst.task
        and classify_effects([(row.recovered, row.recovered_interval)]) == "supported"
    ]
    if not supported_ablations:
        return "No single cause is supported; try other weights, or more rows."
    largest = max(supported_ablations, key=lambda row: row.recovered or 0)
    retention = (worst.kept or 0) + (largest.recovered or 0)
    return f"The largest cause is {largest.without}: without it, retention is {retention:.2f}."
