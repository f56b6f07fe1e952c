"""The `robustness` function."""

from collections.abc import Sequence

import torch

from interp_audit.api.controller_context import ControllerContext, ControllerLike
from interp_audit.api.input_files import find_input_files
from interp_audit.data.sources import Source
from interp_audit.errors import InputError
from interp_audit.files import StrPath
from interp_audit.formatting import make_names_unique
from interp_audit.hooks.model_loader import ModelInput, ModelLoader, get_model_name
from interp_audit.models.devices import DeviceMap
from interp_audit.outputs.reservation import reserve_optional_output
from interp_audit.patching.pair_selection import select_pairs
from interp_audit.patching.robustness.pipeline import measure_robustness
from interp_audit.patching.robustness.score_cache import CacheSettings
from interp_audit.reports.robustness.result import RobustnessResult
from interp_audit.reports.run_directory import RunDirectory
from interp_audit.validation import to_list, validate_integer


def robustness(
    model: ModelInput | Sequence[ModelInput],
    *,
    data: Source | None = None,
    pairs: Source | None = None,
    n: int | None = None,
    operator: str | Sequence[str] | None = None,
    reference: str | None = None,
    controller: ControllerLike | None = None,
    allow_mismatch: bool = False,
    column: str | None = None,
    seed: int = 0,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: DeviceMap | None = None,
    cache: bool | StrPath = True,
    out: StrPath | None = None,
    force: bool = False,
) -> RobustnessResult:
    """Measure how whitespace perturbations change predictions, and whether models agree.

    Models that are not yet loaded are loaded one at a time, and only if their scores are not
    cached.

    Args:
        model: One model or several, each a short name, a hub id, a checkpoint directory, or a
            loaded model.
        data: The sentences to perturb: a file, a directory, a dataset name, or rows in memory. By
            default the bundled sample.
        pairs: Your own (original, modified) pairs, instead of `data` and `operator`.
        n: The number of sentences to sample from `data` (60 by default), or of `pairs` to read
            (all by default).
        operator: One or more whitespace perturbations: "merge" (the default), "split", "double",
            "newline", "tab", "nbsp" or "all".
        reference: The name of the model that the scaling sweep compares the others with. By
            default the first model.
        controller: A controller to attach to those models that it was fitted on, of which there
            must be at least one: a file, a `Controller`, or the result of `fit` or `compose`.
        allow_mismatch: Accept a `controller` that was fitted on other weights.
        column: The text column of `data`.
        seed: The seed for sentences, perturbations and confidence intervals.
        device: "cpu", "cuda" or "cuda:N". By default the first GPU, or else the CPU.
        dtype: "float32" (the default), "bfloat16", "float16" or "float64", or a `torch.dtype`.
        device_map: Distributes the model over GPUs: "auto", "balanced", "sequential", or a
            mapping from module names to devices.
        cache: True reads scores from the default cache directory, and also stores them if `out`
            is set. A directory is both read and written. False disables the cache.
        out: The run directory to write. By default, nothing is written.
        force: Replace an earlier result in `out`.

    Returns:
        Each model's K, KL divergence and top-1 flips per pair, their means, and the agreement
        between each two models.
    """
    models = to_list(model)
    if not models:
        raise InputError("`model` must name at least one model.")
    names = [get_model_name(entry) for entry in models]
    unique_names = make_names_unique(names)
    reference = _resolve_reference(reference, names, unique_names) if reference else unique_names[0]
    seed = validate_integer("seed", seed, 0)
    inputs = find_input_files(models, [data, pairs], [controller])
    with reserve_optional_output(out, force, RunDirectory(), inputs) as output:
        selection = select_pairs(data, pairs, n, operator, column, seed)
        controller_context = ControllerContext.from_argument(controller, allow_mismatch)
        result = measure_robustness(
            RobustnessResult,
            dict(zip(unique_names, models, strict=True)),
            selection,
            loader=ModelLoader(device, dtype, device_map),
            controller=controller_context if controller_context.controller else None,
            cache=CacheSettings.from_argument(cache, writes_output=out is not None),
            reference=reference,
            seed=seed,
        )
        return result.finish_job(inputs, output)


def _resolve_reference(reference: str, names: list[str], unique_names: list[str]) -> str:
    """Return the entry of `unique_names` that `reference` selects, preferring the exact case.

    A name that is repeated in `names` selects its first occurrence.
    """
    candidates = list(zip(unique_names + names, unique_names * 2, strict=True))
    matches = [unique for name, unique in candidates if name == reference]
    matches += [unique for name, unique in candidates if name.lower() == reference.lower()]
    if not matches:
        raise InputError(
            f"`reference` {reference!r} must be one of the models: {', '.join(unique_names)}."
        )
    return matches[0]
