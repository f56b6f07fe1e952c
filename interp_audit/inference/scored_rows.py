"""The per-row and per-group records that the results of `eval` store."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import Field

from interp_audit.data.row_types import MinimalPair, MultipleChoice
from interp_audit.inference.metrics import (
    Accuracy,
    RowScores,
    compute_choice_credit,
    compute_pair_accuracy,
    summarize_accuracy,
)
from interp_audit.records import Record
from interp_audit.stats import Floats, estimate_proportion

PREVIEW_LENGTH = 80


class ScoredRow(Record):
    row: int
    nats: float
    tokens: int
    bytes: int
    correct_tokens: int
    unknown_tokens: int
    start: str  # the first characters of the text


class ScoredPair(Record):
    good: str
    bad: str
    paradigm: str | None
    phenomenon: str | None
    good_log_prob: float
    bad_log_prob: float
    credit: float
    prompt: str | None = Field(default=None, exclude_if=lambda prompt: prompt is None)


class ScoredQuestion(Record):
    row: int
    prompt: str
    choices: list[str]
    log_probs: list[float]  # of each choice, summed over its tokens
    answer: int  # the index of the correct choice
    prediction: int
    prediction_norm: int  # by log-probability per byte
    credit: float
    credit_norm: float


class _NamedRecord(Record):
    name: str


class GroupAccuracy(Accuracy, _NamedRecord):
    """The accuracy on one paradigm or phenomenon. The order of the bases puts `name` first."""


def build_scored_rows(previews: Sequence[str], scores: RowScores) -> list[ScoredRow]:
    """Return one record per row of `scores`, labeled with the start of its preview."""
    return [
        ScoredRow(
            row=index,
            nats=scores.nll[index],
            tokens=scores.token_counts[index],
            bytes=scores.byte_counts[index],
            correct_tokens=scores.correct_counts[index],
            unknown_tokens=scores.unknown_counts[index],
            start=preview[:PREVIEW_LENGTH],
        )
        for index, preview in enumerate(previews)
    ]


def build_scored_pairs(pairs: Sequence[MinimalPair], scores: RowScores) -> list[ScoredPair]:
    """Return one record per pair, from `scores` that alternate good and bad sentences."""
    return [
        ScoredPair(
            good=pair.good,
            bad=pair.bad,
            paradigm=pair.paradigm,
            phenomenon=pair.phenomenon,
            good_log_prob=-good_nll,
            bad_log_prob=-bad_nll,
            credit=credit,
            prompt=pair.prompted[0].preview if pair.prompted else None,
        )
        for pair, (good_nll, bad_nll), credit in zip(
            pairs, scores.nll.reshape(-1, 2), compute_pair_accuracy(scores), strict=True
        )
    ]


def summarize_groups(labels: Sequence[str | None], credits: Floats) -> list[GroupAccuracy]:
    """Return the accuracy of the pairs with each of `labels`, sorted by label. None is skipped."""
    indices_by_label = defaultdict(list)
    for index, label in enumerate(labels):
        if label is not None:
            indices_by_label[label].append(index)
    return [
        GroupAccuracy(name=label, **dict(summarize_accuracy(credits[indices])))
        for label, indices in sorted(indices_by_label.items())
    ]


def build_scored_questions(
    questions: Sequence[MultipleChoice], scores: RowScores
) -> list[ScoredQuestion]:
    """Return one record per question, from the `scores` of all their choices in order."""
    boundaries = np.cumsum([len(question.choices) for question in questions])[:-1]
    log_probs = np.split(-scores.nll, boundaries)
    return [
        _build_scored_question(index, question, log_probs[index])
        for index, question in enumerate(questions)
    ]


def summarize_questions(questions: Sequence[ScoredQuestion]) -> dict[str, Any]:
    """Return the summary fields of a multiple-choice result: accuracies, chance level and ties."""
    labels = range(len(questions))
    return {
        "n": len(questions),
        **estimate_proportion("accuracy", [row.credit for row in questions], labels),
        **estimate_proportion("accuracy_norm", [row.credit_norm for row in questions], labels),
        "chance": float(np.mean([1 / len(row.choices) for row in questions])),
        "ties": sum(row.log_probs.count(max(row.log_probs)) > 1 for row in questions),
    }


def _build_scored_question(
    index: int, question: MultipleChoice, log_probs: Floats
) -> ScoredQuestion:
    """Grade `question` by the `log_probs` of its choices, both summed and per byte."""
    log_probs_per_byte = log_probs / question.byte_counts
    return ScoredQuestion(
        row=index,
        prompt=question.candidates[question.answer_index].preview,
        choices=list(question.choices),
        log_probs=log_probs.tolist(),
        answer=question.answer_index,
        prediction=int(log_probs.argmax()),
        prediction_norm=int(log_probs_per_byte.argmax()),
        credit=compute_choice_credit(log_probs, question.answer_index),
        credit_norm=compute_choice_credit(log_probs_per_byte, question.answer_index),
    )
