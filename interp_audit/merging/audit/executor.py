"""Compute jobs. Each model is opened and sampled once; only one pair's tensors are in memory."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from interp_audit.errors import InputError
from interp_audit.formatting import summarize_error
from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.functional_model import FunctionalModel
from interp_audit.merging.audit.audit_config import AuditConfig
from interp_audit.merging.audit.evaluation_dataset import EvaluationDataset, TokenizedDataset
from interp_audit.merging.audit.jobs import Job, Task
from interp_audit.merging.audit.ledger_schema import Entry, Score
from interp_audit.merging.audit.model_reference import ModelReference
from interp_audit.merging.audit.planner import CalibrationDataset
from interp_audit.merging.audit.predictors import compute_predictors
from interp_audit.merging.calibration import Parent
from interp_audit.merging.merger import Merger
from interp_audit.merging.methods import select_merger_class
from interp_audit.merging.recipe import Recipe
from interp_audit.merging.weight_similarity import (
    compute_weight_similarity,
    describe_unrelated_base,
)
from interp_audit.models.devices import DeviceConfig
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.models.weight_mapping import ModelWeights

# The calibration sequences that were sampled from each parent, by model id.
SampleCaches = dict[str, dict[object, PackedSequences]]
EntryFields = dict[str, Any]  # keyword arguments of `Entry`


@dataclass
class AuditExecutor:
    """Runs tasks, and caches what they share. On Ray, each worker has a copy."""

    config: AuditConfig
    evaluation_datasets: Mapping[str, EvaluationDataset]
    calibration_datasets: Mapping[str, CalibrationDataset]
    sample_caches: SampleCaches = field(default_factory=dict)
    _checkpoints: dict[str, LazyCheckpoint] = field(default_factory=dict)
    _functional_model: FunctionalModel | None = None

    def run_task(self, task: Task) -> Iterator[Entry]:
        """Yield one entry per job. A job that raises gets a "failed" entry, and the rest run."""
        context = TaskContext(self, task)
        for index, job in enumerate(task.jobs):
            start_time = time.perf_counter()
            try:
                with torch.no_grad():
                    fields = context.compute_job(job)
                entry = task.create_entry(job, **fields, seconds=time.perf_counter() - start_time)
            except Exception as error:
                prefix = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
                reason = prefix + summarize_error(error)
                entry = task.create_entry(job, status="failed", reason=reason)
            context.prune_caches(remaining_jobs=task.jobs[index + 1 :])
            yield entry

    def get_checkpoint(self, model: ModelReference) -> LazyCheckpoint:
        """Return the checkpoint of `model`, which is opened on the first call."""
        if model.id not in self._checkpoints:
            self._checkpoints[model.id] = model.open_checkpoint()
        return replace(self._checkpoints[model.id], name=model.name)

    def get_functional_model(self, model: ModelReference) -> FunctionalModel:
        """Return a module that runs the weights of `model`; the last one if its config is equal."""
        if self._functional_model is None or not _are_configs_equal(
            self._functional_model.template, model.header
        ):
            self._functional_model = None  # frees its memory before the next one is allocated
            device_config = DeviceConfig.from_options(self.config.device, self.config.dtype)
            self._functional_model = FunctionalModel(self.get_checkpoint(model).to(device_config))
        return self._functional_model


def _are_configs_equal(first: LazyCheckpoint, second: LazyCheckpoint) -> bool:
    """Compare the models' configs, ignoring private keys such as `_name_or_path`."""
    first_config, second_config = (
        {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
        for model in (first, second)
    )
    return first_config == second_config


class TaskContext:
    """Computes the jobs of one task, which share the loaded parents and the mergers' caches."""

    def __init__(self, executor: AuditExecutor, task: Task) -> None:
        self._executor = executor
        self._task = task
        self._mergers: dict[type[Merger], Merger] = {}

    def compute_job(self, job: Job) -> EntryFields:
        """Run `job`, and return the fields of its ledger entry."""
        match job.kind:
            case "parent":
                return self._evaluate_parent(job)
            case "pair":
                return self._compute_pair_predictors()
            case "merge":
                return self._evaluate_merge(job)
            case "curve":
                return self._compute_interpolation_curve(job)

    def prune_caches(self, remaining_jobs: Sequence[Job]) -> None:
        """Free the mergers' intermediate results that `remaining_jobs` do not need."""
        recipes = [job.recipe for job in remaining_jobs if job.recipe]
        for merger in self._mergers.values():
            merger.prune_caches(recipes)

    @cached_property
    def _functional_model(self) -> FunctionalModel:
        return self._executor.get_functional_model(self._task.models[0])

    @cached_property
    def _parents(self) -> list[Parent]:
        return [
            Parent.from_checkpoint(
                self._executor.get_checkpoint(model),
                self._functional_model,
                self._executor.sample_caches.setdefault(model.id, {}),
            )
            for model in self._task.models
        ]

    @cached_property
    def _base(self) -> LazyCheckpoint | None:
        return self._executor.get_checkpoint(self._task.base) if self._task.base else None

    def _get_merger(self, recipe: Recipe) -> Merger:
        """Return the merger for `recipe`, with the base model set only if `recipe` uses it."""
        merger_class = select_merger_class(recipe, self._task.is_cross_tokenizer)
        if merger_class not in self._mergers:
            datasets = self._executor.calibration_datasets
            self._mergers[merger_class] = merger_class(
                self._functional_model,
                self._parents,
                merge_weights=[1, 1],
                settings=self._executor.config.merge_settings,
                datasets=[datasets[key].rows for key in self._task.calibration_keys],
            )
        merger = self._mergers[merger_class]
        merger.base = self._base if recipe.uses_base else None
        return merger

    def _tokenize_dataset(
        self, dataset_key: str, template: LazyCheckpoint | None = None
    ) -> TokenizedDataset:
        """Return a dataset under the tokenizer of `template`, by default the first parent's."""
        anchor = self._task.models[0]
        is_anchor_tokenizer = (
            template is None or template.tokenizer is self._parents[0].model.tokenizer
        )
        return self._executor.evaluation_datasets[dataset_key].tokenize(
            (template or anchor.header).wrap_tokenizer(),
            self._task.context_length,
            tokenizer_id=anchor.tokenizer_id if is_anchor_tokenizer else None,
        )

    def _evaluate_weights(
        self, weights: ModelWeights, job: Job, template: LazyCheckpoint | None = None
    ) -> dict[str, Score]:
        """Return the score of `weights` on each dataset of `job`, by dataset key."""
        engine = self._functional_model.create_engine(weights)
        return {
            key: self._tokenize_dataset(key, template).evaluate_model(engine)
            for key in job.dataset_keys
        }

    def _evaluate_parent(self, job: Job) -> EntryFields:
        return {"scores": self._evaluate_weights(self._parents[0].weights, job)}

    def _compute_pair_predictors(self) -> EntryFields:
        """Compute the predictors of merge quality, and how the parents are related."""
        predictors = compute_predictors(self._get_merger(Recipe()), self._base)
        a, b = self._parents
        similarity = compute_weight_similarity(a.model, b.model)
        return {"predictors": predictors, "relation": similarity.relation}

    def _evaluate_merge(self, job: Job) -> EntryFields:
        """Merge the parents by `job.recipe`, and evaluate the merge and any trained control."""
        assert job.recipe
        merger = self._get_merger(job.recipe)
        output = merger.run(job.recipe)
        fields: EntryFields = {
            "scores": self._evaluate_weights(output.weights, job, output.template),
            "chosen": str(output.recipe),
        }
        if output.control:
            fields["control"] = self._evaluate_weights(output.control, job, output.template)
        fields["imbalance"] = merger.compute_imbalance(output)
        if job.recipe.needs_base and self._base is not None:
            checkpoints = [parent.model for parent in self._parents]
            if reason := describe_unrelated_base(self._base, checkpoints):
                fields |= {"status": "not applicable", "reason": reason}
        return fields

    def _compute_interpolation_curve(self, job: Job) -> EntryFields:
        """Compute the loss at each interpolation weight between the aligned parents."""
        assert job.recipe
        parent_set = self._get_merger(job.recipe).align(job.recipe.aligner, job.recipe.forced)
        dataset = self._tokenize_dataset(job.dataset_keys[0])
        losses = []
        for weight in self._executor.config.interpolation_weights:
            interpolated = replace(parent_set, merge_weights=[1 - weight, weight]).average_parents()
            engine = self._functional_model.create_engine(interpolated)
            losses.append((weight, dataset.compute_loss(engine)))
        return {"losses": losses}
