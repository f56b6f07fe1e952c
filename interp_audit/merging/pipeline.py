"""The pipelines of `merge` and `align`: read and validate the models, then run the method."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from interp_audit.hooks.model_loader import ModelInput
from interp_audit.merging.alignment.aligners import compute_mean_relative_distance, prepare_parents
from interp_audit.merging.alignment.symmetries import validate_known_symmetries
from interp_audit.merging.compatibility import has_different_tokenizers, validate_compatibility
from interp_audit.merging.inputs import (
    read_inputs,
    validate_merge_memory,
    validate_runnable,
)
from interp_audit.merging.merger import MergeSettings
from interp_audit.merging.merger_factory import MergerFactory
from interp_audit.merging.methods import (
    select_merger_class,
    validate_extra_tensor_support,
    validate_method,
)
from interp_audit.merging.operators.elementwise import DEFAULT_DENSITIES, MergeOperator
from interp_audit.merging.recipe import Recipe
from interp_audit.merging.results import MergeMetrics, compute_merge_metrics
from interp_audit.merging.stop_tokens import add_stop_tokens
from interp_audit.merging.weight_similarity import (
    WeightSimilarity,
    compute_pairwise_similarities,
    validate_base_model,
)
from interp_audit.models.devices import DeviceConfig
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.outputs.reservation import Output
from interp_audit.progress import ProgressCallback, show_progress
from interp_audit.records import Provenance

_STREAMED_SHARD_BYTES = 10**8


@dataclass(frozen=True)
class MergeSummary:
    """What a merge's result reports."""

    recipe: Recipe  # with `auto` replaced by the method that it selected
    settings: MergeSettings  # with the density that the operator used
    metrics: MergeMetrics
    similarities: list[WeightSimilarity]
    provenance: Provenance
    notes: list[str]


@dataclass(frozen=True)
class CalibratedMerge:
    """A merge whose method used activations."""

    checkpoint: LazyCheckpoint
    control: LazyCheckpoint | None  # after `distill`: the first parent, with the same training
    summary: MergeSummary


@dataclass(frozen=True)
class AlignedModels:
    """Two aligned checkpoints, and what the result of `align` reports."""

    checkpoints: list[LazyCheckpoint]
    similarities: list[WeightSimilarity]
    max_logprob_error: float
    distance_before: float
    distance_after: float
    calibration_token_count: int
    provenance: Provenance
    notes: list[str]


class MergePipeline:
    """Runs one merge: streamed, one tensor at a time, or calibrated, with the models in memory."""

    def __init__(
        self,
        models: Sequence[ModelInput],
        base: ModelInput | None,
        *,
        recipe: Recipe,
        is_alias: bool,
        merge_weights: Sequence[float],
        factory: MergerFactory,
        device_config: DeviceConfig,
    ) -> None:
        """Open and validate the models. `is_alias` is whether an alias named the method."""
        self.recipe = recipe
        self.merge_weights = merge_weights
        self._factory = factory
        self.device_config = device_config
        if not recipe.is_streamable:
            validate_merge_memory(models, device_config, recipe)
        with show_progress("Checking the models"):
            self._inputs = read_inputs(models if base is None else [*models, base], device_config)
            self.parents = [model.checkpoint for model in self._inputs[: len(models)]]
            self.base = None if base is None else self._inputs[-1].checkpoint
            self._tokenizers_differ = has_different_tokenizers(self.parents)
            self.is_streamed = recipe.is_streamable and not self._tokenizers_differ
            self._input_notes = factory.collect_notes(self._inputs) + self._validate(is_alias)

    def _validate(self, is_alias: bool) -> list[str]:
        """Raise unless the method applies to the inputs, and return notes on them."""
        recipe, parents = self.recipe, self.parents
        remaps_vocabulary = bool(recipe.vocabulary) or recipe.operator == "auto"
        notes = validate_compatibility(
            parents,
            runs_models=not self.is_streamed,
            # The merging study's baselines average embedding rows by index on purpose.
            allow_different_tokenizers=(is_alias or remaps_vocabulary) and not self.base,
            base=self.base,
        )
        validate_method(recipe, parents, self._tokenizers_differ)
        validate_extra_tensor_support(recipe, parents, self._tokenizers_differ)
        is_cross_tokenizer = self._tokenizers_differ or bool(recipe.vocabulary)
        self._factory.validate_datasets(len(parents), parallel=is_cross_tokenizer)
        if is_cross_tokenizer and self._factory.datasets:
            notes.append("Only aligners use the calibration text. Other steps use sampled text.")
        if self.base:
            validate_base_model(self.base, parents)
        if self._tokenizers_differ and not remaps_vocabulary:
            notes.append(
                "Embedding rows of different tokens were averaged, as the method requires."
            )
        return notes

    @cached_property
    def _streamed_template(self) -> tuple[LazyCheckpoint, list[str]]:
        """The first parent with the stop tokens of all parents, and the notes on those."""
        return add_stop_tokens(self.parents[0], self.parents)

    def summarize_streamed_merge(self) -> MergeSummary:
        """Return the summary, which is needed before streaming, since it is exported too."""
        _, notes = self._streamed_template
        similarities = compute_pairwise_similarities(self.parents)
        are_related = all(pair.is_closely_related for pair in similarities)
        if not (are_related or self.recipe.needs_base):
            notes = [
                *notes,
                "Parents that are not fine-tunes of one model rarely merge well without "
                "alignment. Try the method auto.",
            ]
        return self._build_summary(self.recipe, MergeMetrics(), similarities, notes)

    def stream_to_memory(self) -> LazyCheckpoint:
        """Compute every tensor of a streamed merge, and hold them all on the device."""
        validate_runnable(self.parents[0])
        self.device_config.validate_model_fits("The merge", self._inputs[0].info.parameters)
        with self._stream_tensors() as merged:
            return merged.to(self.device_config).materialize()

    def stream_to_directory(self, output: Output, sidecar_files: dict[str, str]) -> None:
        """Write a streamed merge to `output` shard by shard, with `sidecar_files` beside it."""
        with self._stream_tensors() as merged:
            merged.save(output, sidecar_files, _STREAMED_SHARD_BYTES)

    @contextmanager
    def _stream_tensors(self) -> Iterator[LazyCheckpoint]:
        """Yield the lazy merge. Reading its tensors computes them, and advances a progress bar."""
        template, _ = self._streamed_template
        with show_progress("Merging", len(template.all_tensor_loaders)) as advance:
            yield self._apply_operator(self.recipe, [template, *self.parents[1:]], advance)

    def run_calibrated_merge(self) -> CalibratedMerge:
        """Load the parents, run the method on calibration text, and score the merge."""
        merger = self._factory.create_merger(
            self.parents,
            self.merge_weights,
            self.device_config,
            base=self.base,
            merger_class=select_merger_class(self.recipe, self._tokenizers_differ),
        )
        model = merger.functional_model
        output = merger.run(self.recipe)
        template, stop_token_notes = add_stop_tokens(output.template, self.parents)
        extra_loaders = self._apply_operator(output.recipe, self.parents).extra_tensor_loaders
        template = replace(template, extra_tensor_loaders=extra_loaders)
        merged = model.to_lazy_checkpoint(output.weights, template)
        merged = merged.to(self.device_config, copy=True).materialize()
        # Score the weights as they will be saved, after any rounding to the output dtype.
        output = replace(output, weights=model.load_weights(merged))
        summary = self._build_summary(
            output.recipe,
            compute_merge_metrics(merger, output),
            compute_pairwise_similarities(self.parents),
            [*output.notes, *stop_token_notes],
        )
        control = None
        if output.control:
            control = model.to_lazy_checkpoint(output.control, output.template)
            control = replace(control.to(self.device_config), name="control")
        return CalibratedMerge(merged, control, summary)

    def _apply_operator(
        self,
        recipe: Recipe,
        parents: Sequence[LazyCheckpoint],
        progress_callback: ProgressCallback = lambda count: None,
    ) -> LazyCheckpoint:
        """Return a checkpoint whose tensors the operator of `recipe` computes when read."""
        settings = self._factory.settings
        dtype, device = self.device_config.dtype, self.device_config.devices[0]
        operator = MergeOperator(
            recipe.operator, self.merge_weights, settings.density, settings.seed
        )
        return operator.merge(parents, self.base, dtype, progress_callback, device)

    def _build_summary(
        self,
        recipe: Recipe,
        metrics: MergeMetrics,
        similarities: list[WeightSimilarity],
        notes: Sequence[str],
    ) -> MergeSummary:
        """Add the settings, the provenance and the notes on the inputs to a merge's results."""
        settings = self._factory.settings
        density = None
        if recipe.operator in DEFAULT_DENSITIES:
            density = settings.density or DEFAULT_DENSITIES[recipe.operator]
        return MergeSummary(
            recipe=recipe,
            settings=settings.model_copy(update={"density": density}),
            metrics=metrics,
            similarities=similarities,
            provenance=self._factory.build_provenance(self._inputs, uses_text=not self.is_streamed),
            notes=[*self._input_notes, *notes],
        )


def run_alignment(
    models: Sequence[ModelInput],
    recipe: Recipe,
    factory: MergerFactory,
    device_config: DeviceConfig,
) -> AlignedModels:
    """Open and validate two `models`, and align them with the aligner of `recipe`."""
    factory.validate_datasets(len(models), parallel=False)
    validate_merge_memory(models, device_config, recipe)
    with show_progress("Checking the models"):
        inputs = read_inputs(models, device_config)
        parents = [model.checkpoint for model in inputs]
        validate_known_symmetries(parents[0])
        validate_compatibility(parents, runs_models=True)
        validate_extra_tensor_support(recipe, parents)
    merger = factory.create_merger(parents, [1, 1], device_config)
    aligned_weights = merger.align(recipe.aligner, recipe.forced).parents
    calibration_token_count, _ = merger.token_counts
    return AlignedModels(
        similarities=compute_pairwise_similarities(parents),
        max_logprob_error=merger.alignment_errors[recipe.aligner],
        distance_before=compute_mean_relative_distance(
            *prepare_parents(merger.parent_set, recipe.aligner)
        ),
        distance_after=compute_mean_relative_distance(*aligned_weights),
        calibration_token_count=calibration_token_count,
        provenance=factory.build_provenance(inputs),
        notes=factory.collect_notes(inputs),
        checkpoints=[
            merger.functional_model.to_lazy_checkpoint(weights, parent).to(device_config, copy=True)
            for weights, parent in zip(aligned_weights, parents, strict=True)
        ],
    )
