"""The `align` function."""

from collections.abc import Sequence

import torch

from interp_audit.api.input_files import find_input_files
from interp_audit.api.merged_model import Alignment, MergedModel
from interp_audit.data.schemas.registry import ColumnNames
from interp_audit.data.selection import Sources, to_source_list
from interp_audit.defaults import CALIBRATION_CONTEXT, TRAINING_STEPS
from interp_audit.errors import InputError
from interp_audit.files import StrPath
from interp_audit.hooks.model_loader import ModelInput
from interp_audit.merging.inputs import select_device_config, validate_model_list
from interp_audit.merging.merger_factory import MergerFactory
from interp_audit.merging.pipeline import run_alignment
from interp_audit.merging.recipe import ALIGNERS, Recipe
from interp_audit.models.dtypes import is_half_precision
from interp_audit.models.export.model_directory import AlignmentDirectory
from interp_audit.outputs.reservation import reserve_optional_output
from interp_audit.reports.merge import AlignResult


def align(
    a: ModelInput | Sequence[ModelInput],
    b: ModelInput | None = None,
    *,
    method: str = "rotate",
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
) -> Alignment:
    """Transform two models' weights into a common basis, without changing their outputs.

    Args:
        a: A model name, checkpoint directory or loaded model; or a list of both models.
        b: The model to align with `a`.
        method: "permute", "procrustes", "rotate" or "learned".
        calibration: The text on which activations are compared. By default it is sampled from the
            models.
        n: The number of rows to read from each `calibration` source. By default all.
        column: The column names of `calibration`, as in `{"text": "body"}`.
        tokens: Calibration tokens per step of the method. By default each step chooses.
        context: Tokens per calibration sequence.
        steps: Training steps of "learned".
        seed: The seed for sampling and shuffling text.
        device: The device to compute on. By default that of `a` if it is loaded, and otherwise a
            GPU if there is one.
        dtype: "float32", the default, or "float64".
        out: A directory to write the Hugging Face checkpoints `a/` and `b/` to.
        force: Whether to replace an earlier output in `out`.

    Returns:
        An `Alignment`, which has a `report` and unpacks into the aligned models `a` and `b`.
    """
    recipe = Recipe.parse(method)
    models = validate_model_list(a if b is None else [a, b])
    if not (recipe.aligner and recipe.is_midpoint):
        raise InputError(
            f"For align, `method` must be one of {', '.join(ALIGNERS)}. For {recipe}, use merge."
        )
    if len(models) != 2:
        raise InputError(f"align takes two models, got {len(models)}. merge takes more.")
    recipe.validate_steps_option(steps != TRAINING_STEPS)
    device_config = select_device_config(models[0], device, dtype)
    if is_half_precision(device_config.dtype):
        raise InputError('Half precision would change the models\' outputs. Use `dtype="float32"`.')
    input_files = find_input_files(models, to_source_list(calibration))
    with reserve_optional_output(out, force, AlignmentDirectory(), input_files) as output:
        factory = MergerFactory.from_options(
            calibration=calibration,
            n=n,
            column=column,
            tokens=tokens,
            context=context,
            steps=steps,
            seed=seed,
        )
        aligned = run_alignment(models, recipe, factory, device_config)
        report = AlignResult(
            method=str(recipe),
            parents=[checkpoint.name for checkpoint in aligned.checkpoints],
            settings=factory.settings,
            kinship=aligned.similarities,
            max_logprob_error=aligned.max_logprob_error,
            distance_before=aligned.distance_before,
            distance_after=aligned.distance_after,
            calibration_tokens=aligned.calibration_token_count,
            provenance=aligned.provenance,
            notes=aligned.notes,
        ).finish_job(input_files, None)
        model_a, model_b = (
            MergedModel.from_checkpoint(f"{checkpoint.name}, aligned", report, checkpoint)
            for checkpoint in aligned.checkpoints
        )
        alignment = Alignment(report, model_a, model_b)
        if output:
            alignment.write_to(output)
    return alignment
