"""The `fit` function."""

import torch

from interp_audit import defaults
from interp_audit.api.input_files import find_input_files
from interp_audit.controllers.serialization import MAX_LOG_GATE_LIMIT, FitSettings
from interp_audit.controllers.training.data import read_training_data
from interp_audit.controllers.training.layers import Layers, parse_layers
from interp_audit.controllers.training.pipeline import run_fit
from interp_audit.data.schemas.registry import ColumnNames
from interp_audit.data.sources import Source
from interp_audit.files import StrPath
from interp_audit.hooks.model_loader import ModelInput, ModelLoader
from interp_audit.models.devices import DeviceMap
from interp_audit.outputs.controllers import ControllerFile
from interp_audit.outputs.reservation import reserve_optional_output
from interp_audit.reports.fit import FitResult
from interp_audit.validation import validate_integer, validate_range


def fit(
    model: ModelInput,
    train: Source,
    *,
    gates: int = defaults.GATE_COUNT,
    max_log_gate: float = defaults.MAX_LOG_GATE,
    layers: Layers = None,
    validation: Source | None = None,
    steps: int | None = None,
    tolerance: float = defaults.FIT_TOLERANCE,
    n: int | None = None,
    column: ColumnNames = None,
    context: int | None = None,
    seed: int = 0,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: DeviceMap | None = None,
    out: StrPath | None = None,
    force: bool = False,
) -> FitResult:
    """Select and train sparse log-gates that lower the loss of a frozen model on `train`.

    Training stops when the validation loss converges, after `steps`, or on Ctrl-C. In each case
    the result has the gates with the lowest validation loss.

    Args:
        model: A hub id, an alias, a checkpoint directory, or a loaded model.
        train: A data source of texts, prompts with completions, or chats. If it has splits, the
            training split is used.
        gates: The number of gates. There is at most one per layer and channel.
        max_log_gate: The bound on the absolute value of each log-gate, at most 10.
        layers: The layers that may have gates, such as "0-3,8", -1 or range(4); by default all. A
            range in a string includes both ends.
        validation: The data source for early stopping. By default an eighth of the rows of
            `train` is split off, up to about 4,000 tokens; MBPP uses its validation split.
        steps: The maximum number of training steps; by default no limit.
        tolerance: Stop when doubling the steps adds less than this fraction of the validation gain.
        n: Use only the first `n` rows of `train`.
        column: Maps roles to the column names of the data, such as {"text": "body"}.
        context: The window length in tokens for long texts; by default 512.
        seed: The seed for the validation split, the order of the rows, and the bootstrap.
        device: The device to load the model on, such as "cpu" or "cuda".
        dtype: The dtype to load the model in; by default float32.
        device_map: Distributes the model's layers over devices, such as "auto".
        out: The controller file to write, such as "A.pt". By default nothing is written.
        force: Whether to overwrite an existing `out`.

    Returns:
        The validation losses, with the fitted `Controller` as `.controller`.
    """
    settings = FitSettings(
        gates=validate_integer("gates", gates, 1),
        max_log_gate=validate_range(
            "max_log_gate", max_log_gate, 0, MAX_LOG_GATE_LIMIT, exclude_low=True
        ),
        layers=[],  # set below, when the model's layer count is known
        steps=None if steps is None else validate_integer("steps", steps, 1),
        tolerance=validate_range("tolerance", tolerance, 0, 1),
        context=None if context is None else validate_integer("context", context, 2),
        n=None if n is None else validate_integer("n", n, 1),
        seed=validate_integer("seed", seed, 0),
    )
    inputs = find_input_files([model], [train, validation])
    with reserve_optional_output(out, force, ControllerFile(), inputs) as output:
        data = read_training_data(train, validation, n, column)
        loaded_model = ModelLoader(device, dtype, device_map).load(model)
        layer_indices = parse_layers(layers, loaded_model.cfg.n_layers)
        fitted = run_fit(loaded_model, data, settings.model_copy(update={"layers": layer_indices}))
        result = FitResult(
            **dict(fitted.summary),
            model=loaded_model.name,
            provenance=fitted.provenance,
            notes=fitted.notes,
        )
        return result.set_controller(fitted.controller).finish_job(inputs, output)
