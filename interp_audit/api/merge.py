"""The `merge` function."""

from collections.abc import Iterable

import torch

from interp_audit.api.input_files import find_input_files
from interp_audit.api.merged_model import MergedModel
from interp_audit.data.schemas.registry import ColumnNames
from interp_audit.data.selection import Sources, to_source_list
from interp_audit.defaults import CALIBRATION_CONTEXT, TRAINING_STEPS
from interp_audit.errors import InputError
from interp_audit.files import StrPath
from interp_audit.hooks.model import HookedTransformer
from interp_audit.hooks.model_loader import ModelInput
from interp_audit.merging.inputs import select_device_config, validate_model_list
from interp_audit.merging.merger_factory import MergerFactory
from interp_audit.merging.operators.elementwise import DEFAULT_DENSITIES
from interp_audit.merging.pipeline import MergePipeline, MergeSummary
from interp_audit.merging.recipe import Recipe, is_method_alias
from interp_audit.models.export.model_directory import ModelDirectory
from interp_audit.outputs.reservation import Output, reserve_optional_output
from interp_audit.reports.merge import MergeResult
from interp_audit.validation import Numbers, parse_weights, validate_range

_MODEL_NAME = "merged"


def merge(
    models: Iterable[ModelInput],
    *,
    method: str = "auto",
    base: ModelInput | None = None,
    weights: Numbers | None = None,
    density: float | None = None,
    calibration: Sources | None = None,
    n: int | None = None,
    column: ColumnNames = None,
    tokens: int | None = None,
    context: int = CALIBRATION_CONTEXT,
    steps: int = TRAINING_STEPS,
    seed: int = 0,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    out: StrPath | None = None,
    force: bool = False,
) -> MergedModel:
    """Merge two or more models, either fine-tunes of one model or independently trained.

    A method that is only an operator is streamed, one tensor at a time: with `out`, no model is in
    memory until you use the result. Other methods load the parents and use their activations.

    Args:
        models: The parents: model names, checkpoint directories or loaded models. The merge takes
            the config and tokenizer of the first.
        method: "auto", or steps joined by "+", such as "rotate+select" or "ties".
        base: The model that the parents were fine-tuned from. Required by task-arithmetic, ties
            and dare. With it, "auto" tries those too.
        weights: One weight per parent, as a list or as text such as "1,0.5". By default all 1.
        density: The fraction of each task vector that ties (0.2) or dare (0.5) retains.
        calibration: Text for the steps that use activations. By default it is sampled from the
            parents. If their tokenizers differ: parallel text, one source per parent.
        n: The number of rows to read from each `calibration` source. By default all.
        column: The column names of `calibration`, as in `{"text": "body"}`.
        tokens: Calibration tokens per step of the method. By default each step chooses.
        context: Tokens per calibration sequence.
        steps: Training steps of learned and distill.
        seed: The seed for sampling and shuffling text, and for dare.
        device: The device to compute on. By default that of the first model if it is loaded, and
            otherwise a GPU if there is one.
        dtype: The dtype of the merged weights. By default float32.
        out: A directory to write the merge to, as a Hugging Face checkpoint with a model card.
        force: Whether to replace an earlier output in `out`.

    Returns:
        A `HookedTransformer` whose `report` records the method and its metrics. After distill, its
        `control` is the first parent with the same training.
    """
    recipe = Recipe.parse(method)
    parents = validate_model_list(models)
    merge_weights = parse_weights(weights, len(parents), "model")
    _validate_weight_signs(merge_weights, recipe)
    _validate_options_apply(recipe, has_base=base is not None, has_density=density is not None)
    recipe.validate_steps_option(steps != TRAINING_STEPS)
    if density is not None:
        density = validate_range("density", density, 0, 1, exclude_low=True)
    all_models = parents if base is None else [*parents, base]
    input_files = find_input_files(all_models, to_source_list(calibration))
    with reserve_optional_output(out, force, ModelDirectory(has_card=True), input_files) as output:
        factory = MergerFactory.from_options(
            calibration=calibration,
            n=n,
            column=column,
            tokens=tokens,
            context=context,
            steps=steps,
            seed=seed,
            density=density,
        )
        pipeline = MergePipeline(
            parents,
            base,
            recipe=recipe,
            is_alias=is_method_alias(method),
            merge_weights=merge_weights,
            factory=factory,
            device_config=select_device_config(parents[0], device, dtype),
        )
        if not pipeline.is_streamed:
            merged = _run_calibrated_merge(pipeline, output)
        elif calibration is None and tokens is None and context == CALIBRATION_CONTEXT:
            merged = _run_streamed_merge(pipeline, output)
        else:
            raise InputError(f"{recipe} uses no text. Omit `calibration`, `tokens` and `context`.")
    merged.report.finish_job(input_files, None)
    return merged


def _run_streamed_merge(pipeline: MergePipeline, output: Output | None) -> MergedModel:
    """Stream the merge to `output`, or into memory if there is none."""
    report = _build_result(pipeline, pipeline.summarize_streamed_merge())
    if output is None:
        return MergedModel.from_checkpoint(_MODEL_NAME, report, pipeline.stream_to_memory())
    pipeline.stream_to_directory(output, report.get_sidecar_files())
    return MergedModel.from_directory(_MODEL_NAME, report, output.path, pipeline.device_config)


def _run_calibrated_merge(pipeline: MergePipeline, output: Output | None) -> MergedModel:
    """Compute the merge in memory, and save it to `output`, if any."""
    merge = pipeline.run_calibrated_merge()
    report = _build_result(pipeline, merge.summary)
    model = MergedModel.from_checkpoint(_MODEL_NAME, report, merge.checkpoint)
    if merge.control:
        model.control = HookedTransformer.from_lazy_checkpoint(merge.control)
    if output:
        merge.checkpoint.save(output, report.get_sidecar_files())
    return model


def _build_result(pipeline: MergePipeline, summary: MergeSummary) -> MergeResult:
    return MergeResult(
        **dict(summary.metrics),
        method=str(summary.recipe),
        asked_for=str(pipeline.recipe),
        parents=[parent.name for parent in pipeline.parents],
        weights=list(pipeline.merge_weights),
        base=pipeline.base.name if pipeline.base else None,
        trained=bool(summary.recipe.distill),
        settings=summary.settings,
        kinship=summary.similarities,
        provenance=summary.provenance,
        notes=summary.notes,
    )


def _validate_weight_signs(merge_weights: list[float], recipe: Recipe) -> None:
    """Reject negative or all-zero weights, unless `recipe` only adds scaled task vectors."""
    allows_any_sign = recipe.is_streamable and recipe.operator in ("task-arithmetic", "dare")
    if not allows_any_sign and (min(merge_weights) < 0 or not any(merge_weights)):
        raise InputError(
            f"For {recipe}, `weights` must be non-negative and not all zero, got {merge_weights}. "
            "To subtract a model, use task-arithmetic alone."
        )


def _validate_options_apply(recipe: Recipe, has_base: bool, has_density: bool) -> None:
    """Reject a missing `base`, and options that `recipe` would silently ignore."""
    if recipe.needs_base and not has_base:
        raise InputError(f"{recipe.operator} needs `base`, the model that was fine-tuned.")
    if has_base and not recipe.uses_base:
        raise InputError(
            f"{recipe} takes no `base`, which is for task-arithmetic, ties, dare and auto."
        )
    uses_density = recipe.operator in DEFAULT_DENSITIES or (recipe.operator == "auto" and has_base)
    if has_density and not uses_density:
        raise InputError(f"{recipe} takes no `density`, which is for ties and dare.")
