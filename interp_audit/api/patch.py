"""The `patch` function."""

import torch

from interp_audit.api.controller_context import ControllerContext, ControllerLike
from interp_audit.api.input_files import find_input_files
from interp_audit.data.sources import Source
from interp_audit.errors import InputError
from interp_audit.files import StrPath
from interp_audit.hooks.interventions import REPLACEABLE_SITE_KINDS
from interp_audit.hooks.model_loader import ModelInput, ModelLoader
from interp_audit.models.devices import DeviceMap
from interp_audit.outputs.reservation import reserve_optional_output
from interp_audit.patching.activation.pipeline import run_activation_patching
from interp_audit.patching.activation.sweep import SweepConfig
from interp_audit.patching.pair_selection import select_pairs
from interp_audit.reports.patch.result import PatchResult
from interp_audit.reports.run_directory import RunDirectory
from interp_audit.validation import validate_choice, validate_integer


def patch(
    model: ModelInput,
    *,
    data: Source | None = None,
    pairs: Source | None = None,
    n: int | None = None,
    operator: str | None = None,
    site: str = "resid",
    positions: str = "edit",
    controls: int = 1,
    controller: ControllerLike | None = None,
    allow_mismatch: bool = False,
    column: str | None = None,
    seed: int = 0,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: DeviceMap | None = None,
    out: StrPath | None = None,
    force: bool = False,
) -> PatchResult:
    """Find the layers that carry an edit's effect on the next-token entropy.

    This is activation patching with the modified text as the source prompt: its activation is
    patched into the original text's forward pass, one layer, head and position at a time. Recovery
    is the fraction of the edit's effect on the entropy that a patch reproduces.

    Args:
        model: A short name, a hub id, a checkpoint directory, or a loaded model.
        data: The sentences to perturb: a file, a directory, a dataset name, or rows in memory. By
            default the bundled sample.
        pairs: Your own (original, modified) pairs, instead of `data` and `operator`.
        n: The number of sentences to sample from `data` (60 by default), or of `pairs` to read
            (all by default).
        operator: The whitespace perturbation: "merge" (the default), "split", "double", "newline",
            "tab" or "nbsp".
        site: The activation to patch: "resid" (the residual stream after a block), "attn", "mlp",
            or "head" (each attention head's output).
        positions: The tokens to patch: "edit" (the last edited token), "last", or "each" token
            from the edit on.
        controls: The number of random-source baselines per patch; 0 disables them.
        controller: A controller to attach in every forward pass: a file, a `Controller`, or the
            result of `fit` or `compose`.
        allow_mismatch: Accept a `controller` that was fitted on other weights.
        column: The text column of `data`.
        seed: The seed for sentences, perturbations, baselines and confidence intervals.
        device: "cpu", "cuda" or "cuda:N". By default the first GPU, or else the CPU.
        dtype: "float32" (the default), "bfloat16", "float16" or "float64", or a `torch.dtype`.
        device_map: Distributes the model over GPUs: "auto", "balanced", "sequential", or a
            mapping from module names to devices.
        out: The run directory to write. By default, nothing is written.
        force: Replace an earlier result in `out`.

    Returns:
        The effect of every patch, the recovery by layer and head, and for `site="resid"` the
        hand-off depths.
    """
    config = SweepConfig(
        site=validate_choice("site", site, REPLACEABLE_SITE_KINDS),
        position_mode=validate_choice("positions", positions, ["edit", "last", "each"]),
        control_count=validate_integer("controls", controls, 0),
        seed=validate_integer("seed", seed, 0),
    )
    inputs = find_input_files([model], [data, pairs], [controller])
    with reserve_optional_output(out, force, RunDirectory(), inputs) as output:
        selection = select_pairs(data, pairs, n, operator, column, config.seed)
        if len({pair.operator for pair in selection.pairs}) > 1:
            raise InputError("patch takes one `operator` at a time.")
        controller_context = ControllerContext.from_argument(controller, allow_mismatch)
        loaded_model = ModelLoader(device, dtype, device_map).load(model)
        with controller_context.attach(loaded_model) as controller_notes:
            result = run_activation_patching(
                PatchResult, loaded_model, selection, config, controller_notes
            )
        return result.finish_job(inputs, output)
