"""Run merge methods on one set of parents, computing once what several methods share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from statistics import fmean

import torch

from interp_audit.data.row_types import Example
from interp_audit.defaults import CALIBRATION_CONTEXT, TRAINING_STEPS
from interp_audit.errors import InputError
from interp_audit.hooks.engine.oom_retry import retry_on_oom
from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.functional_model import FunctionalModel
from interp_audit.hooks.interventions import Tokens
from interp_audit.merging.alignment.aligners import (
    align_parents,
    amplify_first_mlp,
    compute_mean_relative_distance,
)
from interp_audit.merging.alignment.exactness import verify_outputs_unchanged
from interp_audit.merging.alignment.learned import learn_alignment
from interp_audit.merging.alignment.moments import PairedInputs
from interp_audit.merging.alignment.symmetries import has_known_symmetries
from interp_audit.merging.calibration import (
    REGRESSION_PURPOSE,
    TRAINING_PURPOSE,
    Calibration,
    Parent,
    tokenize_into_windows,
)
from interp_audit.merging.corrections.refit import RegressionBatch, refit_merge
from interp_audit.merging.corrections.repair import apply_repair
from interp_audit.merging.operators.elementwise import MergeOperator, normalize_weights
from interp_audit.merging.parent_set import ParentSet, ValidationEvaluator, ValidationMetrics
from interp_audit.merging.recipe import TASK_VECTOR_OPERATORS, Recipe
from interp_audit.merging.runnable_parent import RunnableParent
from interp_audit.merging.training.distillation import distill_models
from interp_audit.merging.training.loop import TOKENS_PER_STEP
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.models.weight_mapping import ModelWeights
from interp_audit.records import Record

_REGRESSION_TOKENS_PER_NEURON = 32
_MIN_REGRESSION_TOKENS = 65536
_MAX_REGRESSION_TOKENS = 262144
_BARRIER_TOLERANCE = 0.01  # nats per token above the parents' mean loss
_KL_EPSILON = 4e-6  # avoids a division by zero for identical parents
_EXPENSIVE_CANDIDATES = ["rotate", "rotate+select+polish"]


class MergeSettings(Record):
    density: float | None = None
    tokens: int | None = None  # calibration tokens per step; None leaves each step its default
    context: int = CALIBRATION_CONTEXT
    steps: int = TRAINING_STEPS
    seed: int = 0


@dataclass(frozen=True)
class MergeOutput:
    weights: ModelWeights
    recipe: Recipe  # with `auto` replaced by the method that it selected
    template: LazyCheckpoint  # has the merge's config and tokenizer
    candidate_metrics: Mapping[str, ValidationMetrics] = field(default_factory=dict)  # of `auto`
    control: ModelWeights | None = None  # the first parent, after the same training
    notes: Sequence[str] = ()


class Merger:
    """Merges parents that share a tokenizer. Without `datasets`, it calibrates on their samples."""

    def __init__(
        self,
        functional_model: FunctionalModel,
        parents: Sequence[Parent],
        merge_weights: Sequence[float],
        settings: MergeSettings,
        base: LazyCheckpoint | None = None,
        datasets: Sequence[Sequence[Example]] = (),
        preserve_basis: bool = False,
    ) -> None:
        """With `preserve_basis`, `auto` omits aligners and regressions, which change the basis."""
        self.functional_model = functional_model
        self.parents = [RunnableParent.from_parent(parent, functional_model) for parent in parents]
        self.merge_weights = merge_weights
        self.settings = settings
        self.base = base
        self.datasets = datasets
        self.preserve_basis = preserve_basis
        parent_models = [parent.functional_model for parent in self.parents]
        self.parent_set = ParentSet(
            functional_model,
            [parent.weights for parent in parents],
            normalize_weights(merge_weights),
            parent_model_overrides=parent_models,
        )
        max_context_length = min(model.network.cfg.n_ctx for model in parent_models)
        self.context_length = min(settings.context, max_context_length)
        token_count = _REGRESSION_TOKENS_PER_NEURON * functional_model.dimensions.d_mlp
        self.regression_token_count = min(
            max(token_count, _MIN_REGRESSION_TOKENS), _MAX_REGRESSION_TOKENS
        )
        self.alignment_errors: dict[str, float] = {}  # largest log-probability change, by aligner
        self._alignment_cache: dict[tuple[str, str], ParentSet] = {}
        self._output_cache: dict[Recipe, MergeOutput] = {}

    @cached_property
    def calibration(self) -> Calibration:
        examples = [example for dataset in self.datasets for example in dataset]
        documents = None
        if examples:
            documents = tokenize_into_windows(examples, self.parents[0].model, self.context_length)
        return self._create_calibration(self.parents, documents)

    def _create_calibration(
        self, parents: Sequence[Parent], documents: Sequence[Tokens] | None
    ) -> Calibration:
        return Calibration(
            self.functional_model,
            parents,
            documents,
            context_length=self.context_length,
            seed=self.settings.seed,
            token_count=self.settings.tokens,
        )

    @property
    def token_counts(self) -> tuple[int, int]:
        """The numbers of calibration tokens that were used, and of validation tokens."""
        return self.calibration.used_token_count, self.calibration.validation_sequences.token_count

    def prune_caches(self, recipes: Sequence[Recipe]) -> None:
        """Free the cached alignments and merges that none of `recipes` needs."""
        needed = {replace(recipe, distill="") for recipe in recipes}
        for recipe in recipes:
            if recipe.operator == "auto":
                cheap, expensive = self._list_auto_candidates(recipe)
                needed.update(map(Recipe.parse, cheap + expensive))
        alignment_keys = {(recipe.aligner, recipe.forced) for recipe in needed}
        self._alignment_cache = {
            key: aligned for key, aligned in self._alignment_cache.items() if key in alignment_keys
        }
        self._output_cache = {
            recipe: output for recipe, output in self._output_cache.items() if recipe in needed
        }

    @cached_property
    def _evaluator(self) -> ValidationEvaluator:
        return ValidationEvaluator(self.parent_set, self.calibration.validation_sequences)

    def evaluate(
        self, weights: ModelWeights, template: LazyCheckpoint | None = None
    ) -> ValidationMetrics:
        """Score `weights` on the validation set. `template` matters only across tokenizers."""
        return self._evaluator.evaluate([weights])[0]

    @cached_property
    def parent_metrics(self) -> list[ValidationMetrics]:
        return self._evaluator.evaluate(self.parent_set.parents, self.parent_set.parent_models)

    @property
    def kl_between_parents(self) -> float:
        """The mean of KL(parent i ‖ parent j) over all i < j."""
        pairs = combinations(range(len(self.parents)), 2)
        return fmean(self.parent_metrics[j].kl_to_parents[i] for i, j in pairs)

    def compute_imbalance(self, output: MergeOutput) -> float | None:
        """Return the range of the parents' KLs to the merge, divided by the KL between them.

        It is None if the merge weights are unequal, or if the merge's outputs are not finite.
        """
        metrics = self.evaluate(output.weights)
        if not metrics.is_finite or len(set(self.merge_weights)) > 1:
            return None
        kl_range = max(metrics.kl_to_parents) - min(metrics.kl_to_parents)
        return kl_range / (self.kl_between_parents + _KL_EPSILON)

    def get_paired_inputs(self, parent_index: int) -> PairedInputs:
        """Return the inputs on which parents 0 and `parent_index` have activations compared."""
        return PairedInputs([self.calibration.get_statistics_sequences()] * 2)

    def _get_validation_sequences(self) -> list[PackedSequences]:
        """Return the validation set of each parent, in that parent's token ids."""
        return [self.calibration.validation_sequences] * len(self.parents)

    @retry_on_oom
    @torch.no_grad()
    def align(self, aligner: str, forced: str = "") -> ParentSet:
        """Return the parents after `aligner`, if any, verified to give unchanged outputs."""
        if not aligner:
            return self.parent_set
        if (aligner, forced) not in self._alignment_cache:
            aligned = self._compute_alignment(aligner, forced)
            self.alignment_errors[aligner] = verify_outputs_unchanged(
                self.parent_set, aligned, self._get_validation_sequences()
            )
            self._alignment_cache[aligner, forced] = aligned
        return self._alignment_cache[aligner, forced]

    def _compute_alignment(self, aligner: str, forced: str) -> ParentSet:
        """Run `aligner`. `learned` falls back to `rotate` if that has the lower validation loss."""
        if aligner in ("permute", "procrustes"):
            compute_distance = None if forced else self._compute_parent_distance
            return align_parents(self.parent_set, self.get_paired_inputs, aligner, compute_distance)
        rotated = align_parents(self.parent_set, self.get_paired_inputs, "rotate")
        amplified = amplify_first_mlp(rotated, self.calibration.get_statistics_sequences())
        if aligner == "rotate":
            return amplified
        steps = self.settings.steps
        sequences = self.calibration.get_sequences(TRAINING_PURPOSE, steps * TOKENS_PER_STEP // 4)
        learned = learn_alignment(rotated, sequences, steps)
        return min(
            learned, amplified, key=lambda aligned: self.evaluate(aligned.average_parents()).loss
        )

    def _compute_parent_distance(
        self, parent_index: int, anchor: ModelWeights, other: ModelWeights
    ) -> float:
        """Return the distance between the weights of parent 0 and of parent `parent_index`."""
        return compute_mean_relative_distance(anchor, other)

    @retry_on_oom
    @torch.no_grad()
    def run(self, recipe: Recipe) -> MergeOutput:
        """Merge the parents by `recipe`, reusing cached alignments and corrected merges."""
        if recipe in self._output_cache:
            return self._output_cache[recipe]
        if recipe.distill:
            return self._apply_distillation(self.run(replace(recipe, distill="")))
        if recipe.operator == "auto":
            output = self._select_best_method(recipe)
        else:
            output = self._merge_parents(recipe)
        if recipe.correction:  # other merges are cheap to recompute
            self._output_cache[recipe] = output
        return output

    def _merge_parents(self, recipe: Recipe) -> MergeOutput:
        """Apply the aligner, operator and correction of `recipe`."""
        aligned = self.align(recipe.aligner, recipe.forced)
        if recipe.uses_regression:
            sequences = self.calibration.get_sequences(
                REGRESSION_PURPOSE, self.regression_token_count
            )
            parent_indices = tuple(range(len(self.parents)))
            batches = [
                RegressionBatch(batch, parent_indices) for batch in sequences.iterate_batches()
            ]
            merged = refit_merge(
                aligned, batches, select=recipe.correction == "select", polish=bool(recipe.polish)
            )
        else:
            merged = self._apply_operator(aligned, recipe.operator)
            if recipe.correction:
                merged = apply_repair(aligned, merged, self.calibration.get_statistics_sequences())
        return MergeOutput(merged, recipe, self.parents[0].model)

    def _apply_operator(self, parent_set: ParentSet, operator_name: str) -> ModelWeights:
        """Combine the weights of `parent_set` tensor by tensor."""
        if operator_name == "average":
            return parent_set.average_parents()
        model, settings = self.functional_model, self.settings
        operator = MergeOperator(operator_name, self.merge_weights, settings.density, settings.seed)
        parents = [model.to_lazy_checkpoint(parent) for parent in parent_set.parents]
        return model.load_weights(operator.merge(parents, self.base, model.network.embedding.dtype))

    def _list_auto_candidates(self, recipe: Recipe) -> tuple[list[str], list[str]]:
        """Return the cheap methods and the expensive methods that `auto` may try."""
        cheap = ["average", *TASK_VECTOR_OPERATORS] if self.base else ["average"]
        can_align = has_known_symmetries(self.functional_model.template) and not self.preserve_basis
        return cheap, _EXPENSIVE_CANDIDATES if can_align else []

    def _compute_mean_parent_loss(self) -> float:
        """Return the parents' validation losses, averaged with the merge weights."""
        pairs = zip(self.parent_set.merge_weights, self.parent_metrics, strict=True)
        return sum(merge_weight * metrics.loss for merge_weight, metrics in pairs)

    def _select_best_method(self, recipe: Recipe) -> MergeOutput:
        """Return the merge of lowest validation loss among the candidates of `auto`.

        Expensive methods are tried only while that loss exceeds the parents' mean loss.
        """
        cheap, expensive = self._list_auto_candidates(recipe)
        notes = []
        if self.preserve_basis:
            notes = ["An aligner would invalidate the parents' extra tensors, so auto used none."]
        elif not expensive:
            notes = ["This architecture's symmetries are not known, so auto used no aligner."]
        candidate_metrics = {}
        best_output, best_loss = None, torch.inf
        for method in cheap + expensive:
            if (
                best_output
                and method in expensive
                and best_loss <= self._compute_mean_parent_loss() + _BARRIER_TOLERANCE
            ):
                notes = [
                    f"{best_output.recipe} is as good as its parents, so auto skipped the more "
                    "expensive methods."
                ]
                break
            output = self.run(Recipe.parse(method))
            candidate_metrics[method] = self.evaluate(output.weights, output.template)
            if candidate_metrics[method].loss < best_loss:
                best_output, best_loss = output, candidate_metrics[method].loss
        if best_output is None:
            raise InputError(
                "Every method gave a model with non-finite outputs. Check the parents."
            )
        return replace(best_output, candidate_metrics=candidate_metrics, notes=notes)

    def _train_with_control(self, output: MergeOutput) -> list[ModelWeights]:
        """Train the merge and, as its control, the first parent, on the same batches."""
        steps = self.settings.steps
        sequences = self.calibration.get_sequences(TRAINING_PURPOSE, steps * TOKENS_PER_STEP)
        students = [output.weights, self.parent_set.parents[0]]
        return distill_models(
            self.functional_model, students, sequences, steps, self.parent_set.compute_targets
        )

    def _apply_distillation(self, output: MergeOutput) -> MergeOutput:
        """Return the distilled merge if its validation loss is lower, or else `output`."""
        trained, control = self._train_with_control(output)
        trained_loss = self.evaluate(trained, output.template).loss
        if trained_loss < self.evaluate(output.weights, output.template).loss:
            recipe = replace(output.recipe, distill="distill")
            return replace(output, weights=trained, recipe=recipe, control=control)
        note = "Distillation did not lower the validation loss, so the merge is left untrained."
        return replace(output, notes=[*output.notes, note])
