"""The pipeline that `compose` runs when it has a model.

1. Create one task per controller from its held-out rows (`data`).
2. Optionally, search for better weights on a validation set (`weight_search`).
3. Score every condition, ablation and gate count on every task (`conditions`).
4. Classify six hypotheses for why the composition loses gain (`diagnosis`).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from interp_audit.controllers.composition import Composition, OverlapStatistics
from interp_audit.controllers.controller import Controller, get_attached_controllers
from interp_audit.controllers.evaluation.conditions import evaluate_composition
from interp_audit.controllers.evaluation.data import (
    EvaluationData,
    create_test_tasks,
    create_validation_task,
    split_off_validation_tasks,
)
from interp_audit.controllers.evaluation.diagnosis import Hypothesis, diagnose_composition
from interp_audit.controllers.evaluation.results import CompositionEvaluation, WeightSearch
from interp_audit.controllers.evaluation.tasks import Task
from interp_audit.controllers.evaluation.weight_search import search_weights
from interp_audit.controllers.rounding_error import measure_gain_rounding
from interp_audit.controllers.serialization import FitSettings
from interp_audit.controllers.training.data import TrainingData, tokenize_training_examples
from interp_audit.controllers.training.trainer import fit_controller
from interp_audit.controllers.training.validation_split import collect_text_hashes, exclude_texts
from interp_audit.data.selection import Dataset
from interp_audit.errors import InputError
from interp_audit.hooks.model import HookedTransformer
from interp_audit.inference.notes import build_model_notes
from interp_audit.records import DataInfo, Provenance, compute_fingerprint


@dataclass(frozen=True)
class EvaluationSettings:
    """The validated arguments of `compose` that control the evaluation."""

    search: bool
    gate_counts: list[int]  # for the capacity sweep; empty for its defaults
    answer_count: int
    allow_mismatch: bool
    seed: int


@dataclass(frozen=True)
class EvaluationOutput:
    controller: Controller  # composed with the best weights, if they were searched
    statistics: OverlapStatistics
    evaluation: CompositionEvaluation
    hypotheses: list[Hypothesis]
    provenance: Provenance
    notes: list[str]


def run_evaluation(
    model: HookedTransformer,
    composition: Composition,
    data: EvaluationData,
    settings: EvaluationSettings,
) -> EvaluationOutput:
    """Evaluate and diagnose `composition` on `model`, after a weight search if one is requested."""
    mismatch_notes = []
    for component in composition.components:
        mismatch_notes += component.validate_model(model, settings.allow_mismatch)
    _validate_preconditions(model, composition, data, settings)

    tasks, task_notes = create_test_tasks(model, composition, data.test, settings.seed)
    data_notes = [note for dataset in data.test for note in dataset.notes]
    notes = mismatch_notes + data_notes + task_notes
    search = None
    if settings.search:
        search, tasks, search_notes = _run_weight_search(composition, tasks, data.validation)
        notes += search_notes
    if search:
        composition = replace(composition, weights=search.best.weights)

    evaluation = evaluate_composition(
        composition,
        tasks,
        search=search,
        gate_counts=settings.gate_counts,
        refit=partial(_refit_controller, tasks, data.train) if data.train else None,
        answer_count=settings.answer_count,
    )
    test_sequences = [sequence for task in tasks for sequence in task.sequences]
    model_info = measure_gain_rounding(model, composition.controller, test_sequences)
    max_unk_rate = max(outcome.unk_rate for outcome in evaluation.outcomes)
    notes += build_model_notes(model.name, model_info, max_unk_rate)
    data_info = DataInfo(
        source=", ".join(dataset.source for dataset in data.test),
        fingerprint=compute_fingerprint([dataset.info.fingerprint for dataset in data.test]),
        n=sum(task.row_count for task in tasks),
    )
    statistics = composition.compute_overlap_statistics(mismatch_notes)
    return EvaluationOutput(
        controller=composition.controller,
        statistics=statistics,
        evaluation=evaluation,
        hypotheses=diagnose_composition(statistics, evaluation),
        provenance=Provenance(models={model.name: model_info}, data=data_info, seed=settings.seed),
        notes=list(dict.fromkeys(notes)),
    )


def _validate_preconditions(
    model: HookedTransformer,
    composition: Composition,
    data: EvaluationData,
    settings: EvaluationSettings,
) -> None:
    """Raise if a gate count needs missing training data, or if `model` has a controller."""
    max_gate_count = max(settings.gate_counts, default=0)
    min_controller_size = min(map(len, composition.components))
    if not data.train and max_gate_count > min_controller_size:
        raise InputError(
            f"`gates` includes {max_gate_count:,}, but a controller has only "
            f"{min_controller_size:,} gates. Fitting a larger one requires `train`."
        )
    attached_controllers = get_attached_controllers(model)
    if attached_controllers:
        raise InputError(
            f"Evaluating a composition requires the base model, but {attached_controllers[0].name} "
            "is attached to it."
        )


def _run_weight_search(
    composition: Composition, tasks: list[Task], validation_sets: Sequence[Dataset]
) -> tuple[WeightSearch | None, list[Task], list[str]]:
    """Search on `validation_sets`, or else on rows split off `tasks`.

    Return the search (None if it was skipped), the tasks with their remaining test rows, and notes.
    """
    notes = []
    if validation_sets:
        used_hashes = _collect_task_hashes(tasks).union(
            composition.controller.provenance.trained_on
        )
        validation_tasks = [
            create_validation_task(task, dataset, used_hashes)
            for task, dataset in zip(tasks, validation_sets, strict=True)
        ]
    else:
        tasks, validation_tasks = split_off_validation_tasks(tasks)
        notes.append(
            "Some rows of each task form the validation set of the weight search, and are excluded "
            "from the reported metrics."
        )
    search = search_weights(composition, validation_tasks)
    if search is None:
        notes.append(
            "The weight search was skipped: a task has no significant gain on the validation set."
        )
    return search, tasks, notes


def _refit_controller(
    tasks: Sequence[Task],
    training_data: Sequence[TrainingData],
    task_index: int,
    settings: FitSettings,
) -> Controller:
    """Fit a new controller for one task, on its training data without any task's test rows."""
    model, data = tasks[task_index].model, training_data[task_index]
    test_hashes = _collect_task_hashes(tasks)
    train = tokenize_training_examples(model, data.train.examples[: settings.n], settings)
    validation = tokenize_training_examples(model, data.validation_examples, settings)
    controller, summary = fit_controller(
        model, exclude_texts(train, test_hashes), exclude_texts(validation, test_hashes), settings
    )
    if summary.stopped == "interrupted":
        raise KeyboardInterrupt  # the trainer caught Ctrl-C, which must end the evaluation too
    return controller


def _collect_task_hashes(tasks: Sequence[Task]) -> set[int]:
    """Return the `text_hash` of every row of `tasks`."""
    return collect_text_hashes(sequence for task in tasks for sequence in task.sequences)
