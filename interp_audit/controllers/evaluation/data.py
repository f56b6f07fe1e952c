"""Read each task's data, and keep its training, validation and test rows disjoint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from interp_audit.controllers.composition import Composition
from interp_audit.controllers.controller import Controller
from interp_audit.controllers.evaluation.results import RESERVED_CONDITIONS
from interp_audit.controllers.evaluation.tasks import Task
from interp_audit.controllers.training.data import TrainingData, read_training_data
from interp_audit.controllers.training.overlap import describe_data_overlap
from interp_audit.controllers.training.validation_split import (
    count_rows,
    exclude_texts,
    sample_sequences,
    split_train_validation,
)
from interp_audit.data.schemas.registry import ColumnNames
from interp_audit.data.selection import Dataset
from interp_audit.data.sources import Source
from interp_audit.data.splits import MissingSplitError
from interp_audit.errors import InputError
from interp_audit.formatting import format_count, make_names_unique
from interp_audit.hooks.model import HookedTransformer
from interp_audit.inference.sequences import tokenize_examples
from interp_audit.stats import MIN_CLUSTER_COUNT
from interp_audit.validation import to_list

_VALIDATION_FRACTION = 1 / 4  # of a task's test rows, if there is no validation source
_VALIDATION_TOKEN_BUDGET = 8000  # per task


@dataclass(frozen=True)
class EvaluationData:
    """One entry per task in each list. `validation` and `train` may be empty."""

    test: list[Dataset]
    validation: list[Dataset]  # for the weight search
    train: list[TrainingData]  # for the capacity sweep


def read_evaluation_data(
    controller_count: int,
    *,
    data: Sequence[Source] | None,
    validation: Sequence[Source] | None,
    train: Sequence[Source] | None,
    n: int | None,
    column: ColumnNames,
) -> EvaluationData:
    """Read one source per controller from each argument. `n` limits only the rows of `data`."""
    return EvaluationData(
        test=[
            Dataset.from_source(source, None, n, column)
            for source in _validate_one_per_controller("data", data or [], controller_count)
        ],
        validation=[
            _read_validation_set(source, column)
            for source in _validate_one_per_controller("validation", validation, controller_count)
        ],
        train=[
            read_training_data(source, validation=None, n=None, column=column)
            for source in _validate_one_per_controller("train", train, controller_count)
        ],
    )


def _validate_one_per_controller(
    name: str, sources: Sequence[Source] | None, controller_count: int
) -> list[Source]:
    """Return `sources` as a list of `controller_count`, or [] for None. One is not broadcast."""
    if sources is None:
        return []
    source_list = to_list(sources)
    if len(source_list) != controller_count:
        raise InputError(
            f"`{name}` needs one source per controller, in the same order: expected "
            f"{controller_count}, got {len(source_list)}."
        )
    return source_list


def _read_validation_set(source: Source, column: ColumnNames) -> Dataset:
    """Read the validation split, or else the training split, whose used rows are excluded later."""
    try:
        return Dataset.from_source(source, "validation", None, column)
    except MissingSplitError:
        return Dataset.from_source(source, "train", None, column)


def create_test_tasks(
    model: HookedTransformer, composition: Composition, datasets: Sequence[Dataset], seed: int
) -> tuple[list[Task], list[str]]:
    """Return one task per component, without rows that any was trained on; and notes on those."""
    trained_hashes = set(composition.controller.provenance.trained_on)
    names = _create_task_names(composition.components)
    tasks, notes = [], []
    for name, controller, dataset in zip(names, composition.components, datasets, strict=True):
        sequences = exclude_texts(tokenize_examples(dataset.examples, model.tokens), trained_hashes)
        row_count = count_rows(sequences)
        if row_count < MIN_CLUSTER_COUNT:
            raise InputError(
                f"A task needs at least {MIN_CLUSTER_COUNT} rows that no controller was trained "
                f"on, got {row_count} of the {len(dataset.rows):,} rows of {dataset.source}. Give "
                "more rows."
            )
        if row_count < len(dataset.rows):
            excluded_rows = format_count(len(dataset.rows) - row_count, "row")
            notes.append(f"Excluded as training data: {excluded_rows} of {dataset.source}.")
        notes += describe_data_overlap(controller, sequences, dataset.source)
        tasks.append(Task(name, model, controller, dataset.examples, sequences, seed))
    return tasks, notes


def _create_task_names(controllers: Sequence[Controller]) -> list[str]:
    """Name each task after its controller's file, avoiding duplicates and reserved conditions."""
    names = [Path(controller.name).stem.removesuffix("_controller") for controller in controllers]
    return make_names_unique([*names, *RESERVED_CONDITIONS])[: len(names)]


def split_off_validation_tasks(tasks: Sequence[Task]) -> tuple[list[Task], list[Task]]:
    """Split the rows of each task, and return the test tasks and the validation tasks."""
    test_tasks, validation_tasks = [], []
    for task in tasks:
        test, validation = split_train_validation(
            task.sequences, _VALIDATION_FRACTION, _VALIDATION_TOKEN_BUDGET, task.seed
        )
        test_tasks.append(replace(task, sequences=test))
        validation_tasks.append(replace(task, sequences=validation))
    return test_tasks, validation_tasks


def create_validation_task(task: Task, dataset: Dataset, excluded_hashes: set[int]) -> Task:
    """Return `task` with a sample of `dataset` as its rows, without those in `excluded_hashes`."""
    sequences = tokenize_examples(dataset.examples, task.model.tokens)
    sequences = exclude_texts(sequences, excluded_hashes)
    if not sequences:
        raise InputError(
            f"Every row of {dataset.source} was trained on, or is in `data`. Pass different rows "
            "as `validation`."
        )
    sample = sample_sequences(sequences, _VALIDATION_TOKEN_BUDGET, task.seed)
    return replace(task, examples=dataset.examples, sequences=sample)
