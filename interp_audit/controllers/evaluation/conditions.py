"""Evaluate a composition, its components and a random baseline on every task, and run ablations.

Task i belongs to component i. Each ablation removes one suspected cause from the composed gates,
and measures how much of the task's gain is recovered.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from interp_audit.controllers.composition import Composition
from interp_audit.controllers.controller import Controller
from interp_audit.controllers.evaluation.answers import evaluate_exact_answers
from interp_audit.controllers.evaluation.capacity import RefitFunction, sweep_gate_counts
from interp_audit.controllers.evaluation.results import (
    BASE,
    COMPOSED,
    GATE_COLLISION,
    INITIAL_WEIGHTS,
    NEGATIVE_TRANSFER,
    RANDOM_GATES,
    SATURATION,
    Ablation,
    CompositionEvaluation,
    ConditionMetrics,
    WeightSearch,
)
from interp_audit.controllers.evaluation.tasks import Task
from interp_audit.stats import summarize_bootstrap


def evaluate_composition(
    composition: Composition,
    tasks: Sequence[Task],
    *,
    search: WeightSearch | None,
    gate_counts: Sequence[int],
    refit: RefitFunction | None,
    answer_count: int,
) -> CompositionEvaluation:
    """Score every condition, then run the ablations, the capacity sweep and answer generation."""
    outcomes = _evaluate_conditions(composition, tasks, search)
    ablations = _run_ablations(composition, tasks)
    capacity = sweep_gate_counts(composition, tasks, gate_counts, refit)
    answers = []
    for task in tasks:
        conditions = {BASE: None, task.name: task.controller, COMPOSED: composition.controller}
        answers += evaluate_exact_answers(task, conditions, answer_count)
    return CompositionEvaluation(
        tasks=[task.name for task in tasks],
        outcomes=outcomes,
        experiments=ablations,
        capacity=capacity,
        answers=answers,
        search=search,
    )


def shuffle_gate_channels(controller: Controller, seed: int) -> Controller:
    """Return the random-gates baseline: the same values in each layer, at random channels."""
    layer_count, hidden_size = controller.signature.n_layers, controller.signature.hidden_size
    generator = torch.Generator().manual_seed(seed % 2**64)
    permutations = torch.rand(layer_count, hidden_size, generator=generator).argsort()
    flat_indices = controller.layers * hidden_size + permutations.take(controller.flat_indices)
    return replace(controller, flat_indices=flat_indices, name=RANDOM_GATES)


def _evaluate_conditions(
    composition: Composition, tasks: Sequence[Task], search: WeightSearch | None
) -> list[ConditionMetrics]:
    """Return the metrics of every condition on every task."""
    conditions: dict[str, Controller | None] = {BASE: None}
    conditions |= {task.name: task.controller for task in tasks}
    conditions[COMPOSED] = composition.controller
    if search:
        initial_weights = search.trials[0].weights
        conditions[INITIAL_WEIGHTS] = replace(composition, weights=initial_weights).controller
    random_baseline = shuffle_gate_channels(composition.controller, tasks[0].seed)
    conditions[RANDOM_GATES] = random_baseline
    return [
        _compute_condition_metrics(task, condition, controller, random_baseline)
        for task in tasks
        for condition, controller in conditions.items()
    ]


def _compute_condition_metrics(
    task: Task, condition: str, controller: Controller | None, random_baseline: Controller
) -> ConditionMetrics:
    gain = task.compute_gain(controller)
    retention = task.compute_retention(controller)
    return ConditionMetrics(
        task=task.name,
        condition=condition,
        **summarize_bootstrap("gain", gain),
        **summarize_bootstrap("kept", retention),
        **summarize_bootstrap("excess_kept", retention - task.compute_retention(random_baseline)),
        **dict(task.compute_scores(controller).summarize_likelihood(task.seed)),
    )


def _run_ablations(composition: Composition, tasks: Sequence[Task]) -> list[Ablation]:
    """Return, for each task and cause, the retention that removing the cause recovers."""
    ablations = []
    for index, task in enumerate(tasks):
        composed_retention = task.compute_retention(composition.controller)
        for cause, controller in _create_ablated_controllers(composition, index).items():
            recovered = task.compute_retention(controller) - composed_retention
            estimate = summarize_bootstrap("recovered", recovered)
            ablations.append(Ablation(task=task.name, without=cause, **estimate))
    return ablations


def _create_ablated_controllers(composition: Composition, task_index: int) -> dict[str, Controller]:
    """Return, by cause, the composed controller without that cause for the task `task_index`."""
    terms, log_gates = composition.weighted_log_gates, composition.unclipped_log_gates
    bound = composition.max_log_gate
    is_used_by_task = composition.components[task_index].dense().take(composition.flat_indices) != 0
    is_not_opposing = terms * terms[task_index] >= 0
    unclipped_bound = max(bound, log_gates.abs().max().item())
    controllers = {
        NEGATIVE_TRANSFER: composition.create_controller(log_gates * is_used_by_task, bound),
        GATE_COLLISION: composition.create_controller((terms * is_not_opposing).sum(0), bound),
        SATURATION: composition.create_controller(log_gates, unclipped_bound),
    }
    return {
        cause: replace(controller, name=f"no {cause}") for cause, controller in controllers.items()
    }
