"""The `eval` function."""

from typing import Any

import torch

from interp_audit.api.controller_context import ControllerContext, ControllerLike
from interp_audit.api.input_files import find_input_files
from interp_audit.controllers.controller import get_attached_controllers
from interp_audit.controllers.training.overlap import describe_data_overlap
from interp_audit.data.schemas.registry import ColumnNames
from interp_audit.data.sources import Source
from interp_audit.data.splits import SPLITS
from interp_audit.files import StrPath
from interp_audit.hooks.model_loader import ModelInput, ModelLoader
from interp_audit.inference.evaluation import EvaluationData, ScoredDataset, score_dataset
from interp_audit.inference.notes import build_model_notes
from interp_audit.models.devices import DeviceMap
from interp_audit.outputs.reservation import reserve_optional_output
from interp_audit.records import Provenance
from interp_audit.reports.evaluation import (
    LikelihoodResult,
    MinimalPairResult,
    MultipleChoiceResult,
)
from interp_audit.reports.run_directory import RunDirectory
from interp_audit.validation import validate_choice, validate_integer


def eval(
    model: ModelInput,
    data: Source,
    *,
    controller: ControllerLike | None = None,
    allow_mismatch: bool = False,
    n: int | None = None,
    split: str | None = None,
    column: ColumnNames = None,
    context: int | None = None,
    concatenate: bool = False,
    seed: int = 0,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: DeviceMap | None = None,
    out: StrPath | None = None,
    force: bool = False,
) -> LikelihoodResult | MinimalPairResult | MultipleChoiceResult:
    """Score a model on texts, completions, chats, minimal pairs or multiple-choice questions.

    The columns of `data` determine which of these it contains.

    Args:
        model: A short name, a hub id, a checkpoint directory, or a loaded model.
        data: A file, a directory, a dataset name, or rows in memory.
        controller: A controller to attach in every forward pass: a file, a `Controller`, or the
            result of `fit` or `compose`.
        allow_mismatch: Accept a `controller` that was fitted on other weights.
        n: Score only the first `n` rows, or the first `n` of each paradigm.
        split: The split of `data`, or "all". By default the held-out split, if it has several.
        column: Maps fields to other column names, as in "prompt=q,completion=a".
        context: The window size for long documents, in tokens. By default the context length.
        concatenate: Score all texts as one token stream, as papers do for perplexity.
        seed: The seed for the bootstrap confidence intervals.
        device: "cpu", "cuda" or "cuda:N". By default the first GPU, or else the CPU.
        dtype: "float32" (the default), "bfloat16", "float16" or "float64", or a `torch.dtype`.
        device_map: Distributes the model over GPUs: "auto", "balanced", "sequential", or a
            mapping from module names to devices.
        out: The run directory to write. By default, nothing is written.
        force: Replace an earlier result in `out`.

    Returns:
        The loss and perplexity for texts, completions and chats, or the accuracy for minimal pairs
        and multiple choice. Each result also has the scores of every row.
    """
    seed = validate_integer("seed", seed, 0)
    context = None if context is None else validate_integer("context", context, 2)
    split = None if split is None else validate_choice("split", split, [*SPLITS, "all"])
    inputs = find_input_files([model], [data], [controller])
    with reserve_optional_output(out, force, RunDirectory(), inputs) as output:
        controller_context = ControllerContext.from_argument(controller, allow_mismatch)
        evaluation_data = EvaluationData.from_source(
            data, split=split, n=n, column=column, concatenate=concatenate
        )
        loaded_model = ModelLoader(device, dtype, device_map).load(model)
        with controller_context.attach(loaded_model) as controller_notes:
            scored = score_dataset(loaded_model, evaluation_data, context)
            result = _build_result(scored, controller_notes, context, seed)
        return result.finish_job(inputs, output)


def _build_result(
    scored: ScoredDataset, controller_notes: list[str], context: int | None, seed: int
) -> LikelihoodResult | MinimalPairResult | MultipleChoiceResult:
    """Build the result for the row type of `scored`, while its controllers are still attached."""
    model = scored.model
    dataset = scored.data.dataset
    controllers = get_attached_controllers(model)
    notes = controller_notes + dataset.notes
    notes += build_model_notes(model.name, scored.model_info, scored.scores.unk_rate)
    if controllers:
        sequences = scored.tokenize_source_rows()
        for controller in controllers:
            notes += describe_data_overlap(controller, sequences, dataset.source)
    notes += scored.describe_missing_intervals()
    provenance = Provenance(
        models={model.name: scored.model_info}, data=scored.data.info, seed=seed
    )
    common_fields: dict[str, Any] = {
        "model": model.name,
        "controller": ", ".join(controller.name for controller in controllers) or None,
        "split": dataset.split,
        "context": context or model.tokens.context_length,
        "provenance": provenance,
        "notes": notes,
    }
    if dataset.has_minimal_pairs:
        return MinimalPairResult.from_scores(dataset.rows, scored.scores, **common_fields)
    if dataset.has_multiple_choice:
        return MultipleChoiceResult.from_scores(dataset.rows, scored.scores, **common_fields)
    return LikelihoodResult.from_scores(
        scored.get_previews(),
        scored.scores,
        seed,
        concatenated=scored.data.is_concatenated,
        **common_fields,
    )
