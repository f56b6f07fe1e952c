"""Test six hypotheses for why a composition loses gain, from the metrics of its evaluation."""

from collections.abc import Sequence
from typing import Literal

from interp_audit.controllers.composition import OverlapStatistics
from interp_audit.controllers.evaluation.results import (
    BASE,
    COMPOSED,
    GATE_COLLISION,
    NEGATIVE_TRANSFER,
    SATURATION,
    AnswerMetrics,
    CompositionEvaluation,
    ConditionMetrics,
)
from interp_audit.formatting import format_estimate
from interp_audit.records import Interval, Record
from interp_audit.stats import is_above_zero, is_below_zero

TARGET_RETENTION = 0.9  # a composition succeeds if every task reaches this
_MIN_EFFECT_SIZE = 0.05  # as a fraction of a task's gain, for a cause to be supported
_MIN_ACCURACY_INCREASE = 0.1  # a smaller increase in exact-match accuracy is negligible

Verdict = Literal["supported", "not supported", "unclear", "not tested"]
Effect = tuple[float | None, Interval]  # a point estimate and its confidence interval


class Hypothesis(Record):
    """One possible cause of lost gain, and whether the evaluation supports it."""

    name: str
    verdict: Verdict
    evidence: str
    remedy: str


def diagnose_composition(
    statistics: OverlapStatistics, evaluation: CompositionEvaluation
) -> list[Hypothesis]:
    """Return the six hypotheses, each with its verdict, evidence and remedy."""
    return [
        _diagnose_negative_transfer(evaluation),
        _diagnose_gate_collision(statistics, evaluation),
        _diagnose_saturation(statistics, evaluation),
        _diagnose_under_capacity(evaluation),
        _diagnose_prompt_mismatch(evaluation),
        _diagnose_exact_answers(evaluation),
    ]


def classify_effects(effects: Sequence[Effect]) -> Verdict:
    """Return the verdict on a hypothesis that predicts a positive value for one of `effects`.

    It is supported if one is significant and at least `_MIN_EFFECT_SIZE`, and not supported if
    every interval is below that size.
    """
    if any(
        is_above_zero(interval) and (value or 0) >= _MIN_EFFECT_SIZE for value, interval in effects
    ):
        return "supported"
    intervals = [interval for _, interval in effects]
    if not any(intervals):
        return "not tested"
    are_all_negligible = all(interval and interval[1] < _MIN_EFFECT_SIZE for interval in intervals)
    return "not supported" if are_all_negligible else "unclear"


def _summarize_ablations(
    evaluation: CompositionEvaluation, cause: str, description: str
) -> tuple[Verdict, str]:
    """Return the verdict on the ablations of `cause`, and evidence that starts `description`."""
    ablations = [row for row in evaluation.experiments if row.without == cause]
    verdict = classify_effects([(row.recovered, row.recovered_interval) for row in ablations])
    changes = ", ".join(
        f"{format_estimate(row.recovered, row.recovered_interval, digits=2)} on {row.task}"
        for row in ablations
        if row.recovered is not None
    )
    if not changes:
        return verdict, "No task has a significant gain to retain."
    return verdict, f"{description}, retention changes by {changes}."


def _diagnose_negative_transfer(evaluation: CompositionEvaluation) -> Hypothesis:
    """Test whether gates that only other tasks use reduce a task's gain."""
    verdict, evidence = _summarize_ablations(
        evaluation, NEGATIVE_TRANSFER, "Without the gates that only other tasks use"
    )
    composed = [evaluation.outcome(task, COMPOSED) for task in evaluation.tasks]
    degraded_tasks = [row.task for row in composed if is_below_zero(row.gain_interval)]
    if degraded_tasks and any(is_above_zero(row.gain_interval) for row in composed):
        verdict = "supported"
        evidence = (
            f"The composition is worse than the base model on {', '.join(degraded_tasks)}. "
            f"{evidence}"
        )
    remedy = (
        "Trade the tasks off with other weights, which a weight search finds, or lower the maximum "
        "log-gate."
    )
    return Hypothesis(name=NEGATIVE_TRANSFER, verdict=verdict, evidence=evidence, remedy=remedy)


def _diagnose_gate_collision(
    statistics: OverlapStatistics, evaluation: CompositionEvaluation
) -> Hypothesis:
    """Test whether other tasks' gates of the opposite sign reduce a task's gain."""
    verdict, evidence = _summarize_ablations(
        evaluation, GATE_COLLISION, "Without other tasks' gates of the opposite sign"
    )
    if statistics.pairs:
        pair = max(statistics.pairs, key=lambda pair: pair.opposing_gates)
        evidence = (
            f"{pair.a} and {pair.b} share {pair.overlap_gates:,} gates; {pair.opposing_gates:,} "
            f"have opposite signs (cosine {format_estimate(pair.gate_cosine, digits=2)}). "
            f"{evidence}"
        )
    remedy = (
        "The tasks need opposite signs on the same channels, which no weights can satisfy. Fit one "
        "controller on a directory with both tasks' rows, or attach each only for its task."
    )
    return Hypothesis(name=GATE_COLLISION, verdict=verdict, evidence=evidence, remedy=remedy)


def _diagnose_saturation(
    statistics: OverlapStatistics, evaluation: CompositionEvaluation
) -> Hypothesis:
    """Test whether clipping the summed log-gates reduces a task's gain."""
    verdict, evidence = _summarize_ablations(evaluation, SATURATION, "Without clipping")
    evidence = f"{statistics.clipped_fraction:.0%} of the gates are clipped. {evidence}"
    remedy = (
        "Fit more gates, or lower the weights. A larger maximum log-gate gives the change measured "
        "here, but also lets the composition change the model more than each controller may."
    )
    return Hypothesis(name=SATURATION, verdict=verdict, evidence=evidence, remedy=remedy)


def _diagnose_under_capacity(evaluation: CompositionEvaluation) -> Hypothesis:
    """Test whether controllers with more gates would have a larger gain."""
    at_input_size = {row.task: row for row in evaluation.capacity if row.given_size}
    resized = [row for row in evaluation.capacity if not row.given_size and row.growth is not None]
    larger = [row for row in resized if row.gates > at_input_size[row.task].gates]
    # Without larger sizes, each task's nearest smaller size shows whether the gain still rises.
    compared = larger or list({row.task: row for row in resized}.values())
    changes = ", ".join(
        f"{format_estimate(row.growth, row.growth_interval, digits=2)} on {row.task} with "
        f"{row.gates:,} gates"
        for row in compared
    )
    is_refitted = evaluation.capacity[0].refitted
    method = "refitting" if is_refitted else "pruning"
    evidence = f"After {method}, the relative change in gain is {changes}."
    verdict: Verdict
    if all(row.gates == row.channels for row in at_input_size.values()):
        verdict = "not supported"
        evidence = "Every channel already has a gate."
    elif larger:
        verdict = classify_effects([(row.growth, row.growth_interval) for row in larger])
    elif compared:
        is_still_rising = any((row.growth or 0) <= -_MIN_EFFECT_SIZE for row in compared)
        verdict = "unclear" if is_still_rising else "not supported"
        if not is_refitted:
            evidence += " Larger controllers are tested only if training data is given."
    else:
        verdict = "not tested"
        evidence = "No other gate count could be compared with a significant gain."
    remedy = "Fit again with more gates."
    return Hypothesis(name="under-capacity", verdict=verdict, evidence=evidence, remedy=remedy)


def _diagnose_prompt_mismatch(evaluation: CompositionEvaluation) -> Hypothesis:
    """Test whether a controller alone degrades its task, or another more than random gates do."""
    tasks = evaluation.tasks
    gain_intervals = {task: evaluation.outcome(task, task).gain_interval for task in tasks}
    tasks_without_gain = [task for task in tasks if not is_above_zero(gain_intervals[task])]
    cross_task_rows = [
        evaluation.outcome(task, other_task)
        for task in tasks
        for other_task in tasks
        if other_task != task and task not in tasks_without_gain
    ]
    verdict = classify_effects(list(filter(None, map(_compute_degradation, cross_task_rows))))
    if any(map(is_below_zero, gain_intervals.values())):
        verdict = "supported"
    elif tasks_without_gain and verdict != "supported":
        verdict = "unclear"

    sentences = [
        f"On {task}, the task's controller has no significant gain." for task in tasks_without_gain
    ]
    sentences += [
        f"Alone on {row.task}, the {row.condition} controller has a retention of "
        f"{format_estimate(row.kept, row.kept_interval, digits=2)}, or "
        f"{format_estimate(row.excess_kept, row.excess_kept_interval, digits=2)} relative to "
        "random gates."
        for row in cross_task_rows
    ]
    evidence = " ".join(sentences) or "There is no other task to evaluate the controller on."
    if tasks_without_gain:
        remedy = (
            "Check that the data sources are in the controllers' order, and in their training "
            "format."
        )
    else:
        remedy = (
            "A controller degrades another task even before composition. Write all tasks' prompts "
            "in one format and fit again; any remaining degradation is due to the tasks' content."
        )
    return Hypothesis(name="prompt mismatch", verdict=verdict, evidence=evidence, remedy=remedy)


def _compute_degradation(row: ConditionMetrics) -> Effect | None:
    """Return the retention lost against the base model or random gates, whichever is less."""
    if row.kept is None or row.excess_kept is None:
        return None
    if row.kept_interval is None or row.excess_kept_interval is None:
        return None
    low, high = map(max, row.kept_interval, row.excess_kept_interval)
    return -max(row.kept, row.excess_kept), (-high, -low)


def _diagnose_exact_answers(evaluation: CompositionEvaluation) -> Hypothesis:
    """Test whether the composition lowers the loss without raising exact-match accuracy."""
    answers = {(row.task, row.condition): row for row in evaluation.answers}
    verdicts = set()
    sentences = []
    for task in dict.fromkeys(row.task for row in evaluation.answers):
        base, composed = answers[task, BASE], answers[task, COMPOSED]
        metrics = evaluation.outcome(task, COMPOSED)
        verdicts.add(_classify_accuracy_change(base, composed, metrics.gain_interval))
        sentences.append(
            f"On {task}, the composition gains {metrics.gain:z.3f} nats/token, and exact-match "
            f"accuracy goes from {base.exact:.0%} to {composed.exact:.0%} (n = {base.n:,})."
        )
    precedence: list[Verdict] = ["supported", "unclear", "not supported"]
    verdict: Verdict = min(verdicts, key=precedence.index) if verdicts else "not tested"
    evidence = " ".join(sentences) or (
        "No answers were generated. That requires rows that end in #### and a number; code is "
        "never executed."
    )
    remedy = (
        "Report the gain as one in NLL and token accuracy, not in solved problems. To measure "
        "those, generate more answers, with a model that solves some."
    )
    return Hypothesis(name="exact answers", verdict=verdict, evidence=evidence, remedy=remedy)


def _classify_accuracy_change(
    base: AnswerMetrics, composed: AnswerMetrics, gain_interval: Interval
) -> Verdict:
    """Return "supported" if the gain is significant while accuracy rises negligibly at most."""
    if is_above_zero(composed.change_interval):
        return "not supported"
    _, max_accuracy = composed.exact_interval or (0, 1)
    is_increase_negligible = max_accuracy < base.exact + _MIN_ACCURACY_INCREASE
    return "supported" if is_increase_negligible and is_above_zero(gain_interval) else "unclear"
