"""Measure exact-match accuracy on rows that end in `#### number`, as in GSM8K.

Generated text is only matched against patterns, never executed.
"""

import re
from collections.abc import Mapping
from decimal import Decimal

import numpy as np

from interp_audit.controllers.controller import Controller
from interp_audit.controllers.evaluation.results import BASE, AnswerMetrics
from interp_audit.controllers.evaluation.tasks import Task
from interp_audit.data.row_types import Completion
from interp_audit.inference.decoding import Sampler, generate_tokens
from interp_audit.progress import show_progress
from interp_audit.stats import Resampler, estimate_proportion, summarize_bootstrap

MAX_ANSWER_TOKENS = 256
_NUMBER_PATTERN = re.compile(r"(?:(?<![\d)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)")
_FINAL_ANSWER_PATTERN = re.compile(rf"####[ \t$]*({_NUMBER_PATTERN.pattern})")
# A base model continues with a new question after its answer.
_ANSWER_END_PATTERN = re.compile(r"(?<=\S)\s*\n(?:Question|Q|Problem|Answer):|####.*\d.*(\n)")


def parse_final_answer(text: str) -> Decimal | None:
    """Return the number after the first `####`, or else the last number in `text`, if any."""
    numbers = _FINAL_ANSWER_PATTERN.findall(text)[:1] or _NUMBER_PATTERN.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def evaluate_exact_answers(
    task: Task, conditions: Mapping[str, Controller | None], max_row_count: int
) -> list[AnswerMetrics]:
    """Return the accuracy of greedy decoding under each of `conditions`, which include `BASE`.

    It uses the first `max_row_count` rows that have a final answer. With none, it returns [].
    """
    rows = _select_rows_with_answers(task)[:max_row_count]
    if not rows:
        return []
    expected_answers = [parse_final_answer(row.completion) for row in rows]
    texts = {
        condition: _generate_answers(task, rows, controller, condition)
        for condition, controller in conditions.items()
    }
    is_correct = {
        condition: np.array(list(map(parse_final_answer, answers))) == expected_answers
        for condition, answers in texts.items()
    }
    row_labels = range(len(rows))
    resampler = Resampler(row_labels, task.seed)
    metrics = []
    for condition in conditions:
        changes = is_correct[condition].astype(float) - is_correct[BASE]
        metrics.append(
            AnswerMetrics(
                task=task.name,
                condition=condition,
                n=len(rows),
                **estimate_proportion("exact", is_correct[condition], row_labels),
                **summarize_bootstrap("change", resampler.resample_means(changes)),
                texts=texts[condition],
            )
        )
    return metrics


def _select_rows_with_answers(task: Task) -> list[Completion]:
    """Return the held-out rows of `task` whose completion contains `#### number`."""
    row_indices = dict.fromkeys(sequence.row_index for sequence in task.sequences)
    rows = [task.examples[row_index] for row_index in row_indices]
    return [
        row
        for row in rows
        if isinstance(row, Completion) and _FINAL_ANSWER_PATTERN.search(row.completion)
    ]


def _generate_answers(
    task: Task, rows: list[Completion], controller: Controller | None, condition: str
) -> list[str]:
    """Return the greedy continuation of each row's prompt, with `controller` attached."""
    model = task.model
    end_ids = model.end_ids

    def is_finished(ids: list[int]) -> bool:
        return ids[-1] in end_ids or bool(_ANSWER_END_PATTERN.search(model.to_string(ids)))

    prompts = [text.ids for text in model.tokens.encode([row.prompt for row in rows])]
    label = f"Answering {task.name} with {condition}"
    with (
        task.attach_controller(controller),
        show_progress(label, len(rows) * MAX_ANSWER_TOKENS) as progress_callback,
    ):
        continuations = generate_tokens(
            model.engine, prompts, MAX_ANSWER_TOKENS, is_finished, Sampler(), progress_callback
        )
    return [
        _truncate_after_answer(model.to_string([token for token in ids if token not in end_ids]))
        for ids in continuations
    ]


def _truncate_after_answer(text: str) -> str:
    """Return `text` up to the next question, or to the end of the line with the final answer."""
    match = _ANSWER_END_PATTERN.search(text)
    return text if match is None else text[: match.start(match.lastindex or 0)]
