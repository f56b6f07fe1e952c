"""List the jobs of a group of models, each with its ledger key.

The order and nesting of the values that are passed to `compute_fingerprint` determine the keys. Any
change there invalidates existing ledgers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

from interp_audit.data.row_types import Example
from interp_audit.errors import InputError
from interp_audit.merging.audit.audit_config import AuditConfig
from interp_audit.merging.audit.evaluation_dataset import EvaluationDataset
from interp_audit.merging.audit.jobs import Job, Task
from interp_audit.merging.audit.ledger_schema import (
    GroupPlan,
    LossUnit,
    ModelPlan,
    PairPlan,
)
from interp_audit.merging.audit.model_reference import ModelReference
from interp_audit.merging.compatibility import validate_compatibility
from interp_audit.merging.methods import validate_method
from interp_audit.merging.recipe import CROSS_TOKENIZER_ALIASES, Recipe
from interp_audit.records import compute_fingerprint

_ALGORITHM_VERSION = 3  # increment it whenever a change to the package changes a job's result
_DEFAULT_METHODS = (
    "average",
    "permute",
    "procrustes",
    "permute+repair",
    "average+repair",
    "rotate",
    "rotate+refit",
    "rotate+select",
    "auto",
)
_DEFAULT_CROSS_TOKENIZER_METHODS = (
    "average",
    *CROSS_TOKENIZER_ALIASES.values(),
    "union",
    "union+rotate",
    "auto",
)
_DEFAULT_TASK_VECTOR_METHODS = ("task-arithmetic", "ties")


@dataclass(frozen=True)
class CalibrationDataset:
    key: str  # a fingerprint of the rows
    rows: Sequence[Example]


@dataclass(frozen=True)
class Group:
    """The resolved inputs of a group of models, which are merged pairwise."""

    name: str
    parents: Sequence[ModelReference]
    evaluation_datasets: Sequence[EvaluationDataset]  # one per parent
    calibration_datasets: Sequence[CalibrationDataset]  # one per parent, or empty
    requested_recipes: Sequence[Recipe] | None
    base: ModelReference | None
    joint: ModelReference | None
    varies: str | None
    context_length: int | None

    @property
    def evaluated_models(self) -> list[ModelReference]:
        """The parents, and the jointly trained model if there is one."""
        return [*self.parents, self.joint] if self.joint else list(self.parents)

    @cached_property
    def is_cross_tokenizer(self) -> bool:
        return any(map(self.parents[0].has_different_tokenizer, self.parents[1:]))

    @cached_property
    def recipes(self) -> list[Recipe]:
        """The requested or default methods. A base that none uses adds task-vector methods."""
        defaults = _DEFAULT_CROSS_TOKENIZER_METHODS if self.is_cross_tokenizer else _DEFAULT_METHODS
        recipes = list(self.requested_recipes or map(Recipe.parse, dict.fromkeys(defaults)))
        if self.base and not any(recipe.needs_base for recipe in recipes):
            recipes += map(Recipe.parse, _DEFAULT_TASK_VECTOR_METHODS)
        return recipes


class GroupPlanner:
    """Plans the jobs of one group."""

    def __init__(self, group: Group, config: AuditConfig) -> None:
        self.group = group
        self._config = config
        self._datasets = {dataset.plan.key: dataset for dataset in group.evaluation_datasets}
        self._key_prefix = [_ALGORITHM_VERSION, config.dtype]
        models = group.evaluated_models
        max_context = min(model.header.config.max_position_embeddings for model in models)
        self._context_length = group.context_length or max_context
        if self._context_length > max_context:
            raise InputError(
                f"`context` is {self._context_length:,}, but a model supports at most "
                f"{max_context:,} tokens."
            )
        has_one_tokenizer = not any(map(models[0].has_different_tokenizer, models[1:]))
        are_tokens_comparable = has_one_tokenizer and len(self._datasets) == 1
        self._unit: LossUnit = "nats/token" if are_tokens_comparable else "nats/byte"

    def build_plan(self) -> tuple[GroupPlan, list[Task]]:
        """Return the group's plan for the ledger, and the tasks that compute all its jobs."""
        group = self.group
        tasks, parent_plans, pair_plans = [], [], []
        for parent, dataset in zip(group.parents, group.evaluation_datasets, strict=True):
            parent_plan, task = self._plan_model(parent, dataset)
            parent_plans.append(parent_plan)
            tasks.append(task)
        joint_plan = None
        if group.joint:
            joint_plan, task = self._plan_model(group.joint, native_dataset=None)
            tasks.append(task)
        for indices in self._iterate_pair_indices():
            pair_plan, task = self._plan_pair(indices)
            pair_plans.append(pair_plan)
            tasks.append(task)
        group_plan = GroupPlan(
            name=group.name,
            varies=group.varies,
            unit=self._unit,
            context=self._context_length,
            conditions=self._compute_settings_fingerprint(),
            methods=list(map(str, group.recipes)),
            corpora=[dataset.plan for dataset in self._datasets.values()],
            models=parent_plans,
            joint=joint_plan,
            pairs=pair_plans,
        )
        return group_plan, tasks

    def tokenize_datasets(self) -> None:
        """Fill the tokenization caches, so that invalid rows are rejected before any job runs."""
        for model in self.group.evaluated_models:
            for dataset in self._datasets.values():
                tokenizer = model.header.wrap_tokenizer()
                dataset.tokenize(tokenizer, self._context_length, model.tokenizer_id)

    def _compute_settings_fingerprint(self) -> str:
        """Hash the group's data and settings. Reports pool only groups in which they are equal."""
        group = self.group
        settings = [
            dict(self._config.merge_settings),
            self._config.point_count,
            self._context_length,
            group.base.id if group.base else None,
            group.joint.id if group.joint else None,
        ]
        calibration_keys = [dataset.key for dataset in group.calibration_datasets]
        dataset_keys = list(self._datasets)
        return compute_fingerprint([self._key_prefix, settings, dataset_keys, calibration_keys])

    def _iterate_pair_indices(self) -> Iterator[tuple[int, int]]:
        """Yield each pair of parent indices; in both orders if their tokenizers differ."""
        parents = self.group.parents
        for first, second in combinations(range(len(parents)), 2):
            yield first, second
            if parents[first].has_different_tokenizer(parents[second]):
                yield second, first

    def _plan_model(
        self, model: ModelReference, native_dataset: EvaluationDataset | None
    ) -> tuple[ModelPlan, Task]:
        """Plan one evaluation of `model` per dataset. `native_dataset` is in its language."""
        job_keys = {
            key: compute_fingerprint([self._key_prefix, model.id, key, self._context_length])
            for key in self._datasets
        }
        jobs = [Job("parent", job_key, (dataset_key,)) for dataset_key, job_key in job_keys.items()]
        model_plan = ModelPlan(
            name=model.name,
            id=model.id,
            info=model.info,
            vocabulary=len(model.header.tokenizer),
            corpus=native_dataset.plan.key if native_dataset else None,
            scores=job_keys,
        )
        return model_plan, Task([model], self._context_length, jobs)

    def _plan_pair(self, indices: tuple[int, int]) -> tuple[PairPlan, Task]:
        """Plan the predictors, merges and interpolation curves of the parents at `indices`."""
        group, settings = self.group, self._config.merge_settings
        a, b = (group.parents[index] for index in indices)
        dataset_keys = tuple(dict.fromkeys(group.evaluation_datasets[i].plan.key for i in indices))
        calibration_keys = []
        if group.calibration_datasets:
            calibration_keys = [*dict.fromkeys(group.calibration_datasets[i].key for i in indices)]
        is_cross_tokenizer = a.has_different_tokenizer(b)
        base = group.base
        if base and (is_cross_tokenizer or _find_incompatibility(a, base)):
            base = None
        pair_inputs = [
            self._key_prefix,
            a.id,
            b.id,
            calibration_keys,
            settings.tokens,
            settings.context,
            settings.seed,
        ]

        jobs, rejections = [], {}
        incompatibility = _find_incompatibility(a, b, allow_different_tokenizers=True)
        if not incompatibility:
            jobs.append(Job("pair", compute_fingerprint([pair_inputs, base.id if base else None])))
        for recipe in group.recipes:
            reason = incompatibility or self._find_method_error(recipe, a, b, is_cross_tokenizer)
            if reason:
                rejections[str(recipe)] = reason
            else:
                jobs += self._plan_merge_jobs(recipe, pair_inputs, dataset_keys, base)

        pair_plan = PairPlan(
            a=a.name,
            b=b.name,
            key=next((job.key for job in jobs if job.kind == "pair"), None),
            merges={str(job.recipe): job.key for job in jobs if job.kind == "merge"},
            curves={str(job.recipe): job.key for job in jobs if job.kind == "curve"},
            refused=rejections,
        )
        task = Task(
            models=[a, b],
            context_length=self._context_length,
            jobs=jobs,
            calibration_keys=calibration_keys,
            base=base,
            is_cross_tokenizer=is_cross_tokenizer,
        )
        return pair_plan, task

    def _plan_merge_jobs(
        self,
        recipe: Recipe,
        pair_inputs: list[Any],
        dataset_keys: tuple[str, ...],
        base: ModelReference | None,
    ) -> Iterator[Job]:
        """Yield the merge job of `recipe`, and a curve job if the merge is a line's midpoint.

        `pair_inputs` are the values on which every key of the pair depends.
        """
        settings = self._config.merge_settings
        merge_inputs = [pair_inputs, str(recipe), dataset_keys, self._context_length]
        if recipe.uses_base:
            merge_inputs += [base.id if base else None, settings.density]
        if recipe.needs_training:
            merge_inputs.append(settings.steps)
        yield Job("merge", compute_fingerprint(merge_inputs), dataset_keys, recipe)
        if recipe.is_midpoint and self._unit == "nats/token":
            curve_key = compute_fingerprint([merge_inputs, self._config.interpolation_weights])
            yield Job("curve", curve_key, dataset_keys, recipe)

    def _find_method_error(
        self, recipe: Recipe, a: ModelReference, b: ModelReference, is_cross_tokenizer: bool
    ) -> str | None:
        """Return why `recipe` does not apply to the parents `a` and `b`, or None if it does."""
        try:
            validate_method(recipe, [a.header, b.header], is_cross_tokenizer)
        except InputError as error:
            return str(error)
        if not recipe.needs_base:
            return None
        if self.group.base is None:
            return f"{recipe.operator} needs `base`, the model that the parents were tuned from."
        return _find_incompatibility(a, self.group.base)


def _find_incompatibility(
    a: ModelReference, b: ModelReference, allow_different_tokenizers: bool = False
) -> str | None:
    """Return why `a` and `b` cannot be merged, or None if they can."""
    try:
        validate_compatibility(
            [a.header, b.header],
            runs_models=True,
            allow_different_tokenizers=allow_different_tokenizers,
        )
    except InputError as error:
        return str(error)
    return None
