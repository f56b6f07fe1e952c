"""The `compose` and `inspect` functions."""

import re
from collections.abc import Sequence

import torch

from interp_audit import defaults
from interp_audit.api.controller_context import ControllerLike, resolve_controller
from interp_audit.api.input_files import find_input_files
from interp_audit.controllers.composition import Composition, validate_composable
from interp_audit.controllers.serialization import MAX_LOG_GATE_LIMIT
from interp_audit.data.schemas.registry import ColumnNames
from interp_audit.data.selection import to_source_list
from interp_audit.data.sources import Source
from interp_audit.errors import InputError
from interp_audit.files import StrPath
from interp_audit.hooks.model_loader import ModelInput, ModelLoader
from interp_audit.models.devices import DeviceMap
from interp_audit.outputs.controllers import CompositionFiles
from interp_audit.outputs.reservation import reserve_optional_output
from interp_audit.reports.composition.result import CompositionResult
from interp_audit.validation import (
    Numbers,
    parse_floats,
    parse_weights,
    to_list,
    validate_integer,
    validate_range,
)

Controllers = ControllerLike | Sequence[ControllerLike]

_MAX_WEIGHT = 1e6
_STRAY_WEIGHT_PATTERN = re.compile(r",?\d*\.?\d+")  # what a shell splits off "1 0.5" or "1 ,0.5"


def inspect(
    controllers: Controllers, *, weights: Numbers | None = None, max_log_gate: float | None = None
) -> CompositionResult:
    """Summarize the gates of controllers and their overlap. No model is loaded or file written.

    Args:
        controllers: One or more paths, `Controller` objects, or results of `fit` or `compose`.
        weights: One weight per controller, such as [1, 0.5] or "1,0.5"; by default all 1.
        max_log_gate: The bound that the weighted sum is clipped to; by default the largest of the
            controllers' bounds.

    Returns:
        The same result as `compose` without a model. Controllers that were fitted on different
        model weights give a warning instead of an error.
    """
    return compose(controllers, weights=weights, max_log_gate=max_log_gate, allow_mismatch=True)


def compose(
    controllers: Controllers,
    *,
    weights: Numbers | None = None,
    max_log_gate: float | None = None,
    allow_mismatch: bool = False,
    model: ModelInput | None = None,
    data: Sequence[Source] | None = None,
    search: bool = False,
    validation: Sequence[Source] | None = None,
    train: Sequence[Source] | None = None,
    gates: Numbers | None = None,
    answers: int = defaults.ANSWER_COUNT,
    n: int | None = None,
    column: ColumnNames = None,
    seed: int = 0,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: DeviceMap | None = None,
    out: StrPath | None = None,
    force: bool = False,
) -> CompositionResult:
    """Compose controllers as the weighted sum of their log-gates, clipped to `max_log_gate`.

    With `model` and `data`, also measure each task's retention (the fraction of its controller's
    gain that the composition keeps), and diagnose what causes any loss.

    Args:
        controllers: One or more paths, `Controller` objects, or results of `fit` or `compose`.
        weights: One weight per controller, such as [1, 0.5] or "1,0.5"; by default all 1.
        max_log_gate: The bound that the weighted sum is clipped to; by default the largest of the
            controllers' bounds.
        allow_mismatch: Whether to accept controllers that were fitted on different model weights.
        model: The model to evaluate on: a hub id, an alias, a checkpoint directory, or a loaded
            model. By default there is no evaluation.
        data: One held-out data source per controller, in the same order.
        search: Whether to search for the weights, from 0 to 2, with the highest worst-task
            retention. The search starts at `weights`.
        validation: One data source per controller for the weight search. By default a quarter of
            the rows of `data` is split off.
        train: One training data source per controller, to refit it at other gate counts. By
            default the controllers are pruned instead.
        gates: The gate counts to compare. By default they are half and twice each controller's
            with `train`, and a quarter and a half without.
        answers: The number of rows per task to generate final answers for; 0 disables that.
        n: Use only the first `n` rows of each source in `data`.
        column: Maps roles to the column names of the data, such as {"text": "body"}.
        seed: The seed for the random-gates baseline, the validation split, and the bootstrap.
        device: The device to load the model on, such as "cpu" or "cuda".
        dtype: The dtype to load the model in; by default float32.
        device_map: Distributes the model's layers over devices, such as "auto".
        out: The file to write the composed controller to. Its report goes into the same
            directory. By default nothing is written.
        force: Whether to overwrite an existing `out`.

    Returns:
        The overlap statistics, with the composed `Controller` as `.controller`. With a model, it
        also has the evaluation as `.behaviour` and the diagnosis as `.hypotheses`.
    """
    composition = _create_composition(controllers, weights, max_log_gate)
    components = composition.components
    mismatch_notes = validate_composable(components, allow_mismatch)
    evaluation_arguments = (data, validation, train, gates, n, column)
    if model is None and (search or any(value is not None for value in evaluation_arguments)):
        raise InputError("Evaluating a composition requires `model`, and `data` per controller.")
    if validation is not None and not search:
        raise InputError("`validation` is only for the weight search. Add `search=True`.")

    sources = to_source_list(data) + to_source_list(validation) + to_source_list(train)
    inputs = find_input_files([model], sources, components)
    output_kind = CompositionFiles(has_evaluation=model is not None)
    with reserve_optional_output(out, force, output_kind, inputs) as output:
        controller_file = output.path.name if output else None
        if model is None:
            statistics = composition.compute_overlap_statistics(mismatch_notes)
            result = CompositionResult(**dict(statistics), controller_file=controller_file)
            return result.set_controller(composition.controller).finish_job(inputs, output)

        # Imported here, so that composing without a model starts quickly.
        from interp_audit.controllers.evaluation.data import read_evaluation_data
        from interp_audit.controllers.evaluation.pipeline import EvaluationSettings, run_evaluation

        settings = EvaluationSettings(
            search=search,
            gate_counts=[] if gates is None else _parse_gate_counts(gates),
            answer_count=validate_integer("answers", answers, 0),
            allow_mismatch=allow_mismatch,
            seed=validate_integer("seed", seed, 0),
        )
        # All data is read before the model is loaded, so that invalid input fails early.
        datasets = read_evaluation_data(
            len(components), data=data, validation=validation, train=train, n=n, column=column
        )
        loaded_model = ModelLoader(device, dtype, device_map).load(model)
        evaluated = run_evaluation(loaded_model, composition, datasets, settings)
        result = CompositionResult(
            **dict(evaluated.statistics),
            controller_file=controller_file,
            behaviour=evaluated.evaluation,
            hypotheses=evaluated.hypotheses,
            provenance=evaluated.provenance,
            notes=evaluated.notes,
        )
        return result.set_controller(evaluated.controller).finish_job(inputs, output)


def _create_composition(
    controllers: Controllers, weights: Numbers | None, max_log_gate: float | None
) -> Composition:
    """Load `controllers`, and validate `weights` and `max_log_gate` or apply their defaults."""
    arguments = to_list(controllers)
    if not arguments:
        raise InputError("Give at least one controller.")
    for argument in arguments:
        if isinstance(argument, str) and _STRAY_WEIGHT_PATTERN.fullmatch(argument):
            raise InputError(
                f"Expected a controller, got the number {argument!r}. Separate the values of "
                "`weights` with commas, as in 1,0.5."
            )
    components = [resolve_controller(argument) for argument in arguments]
    weight_values = [
        validate_range("weights", weight, -_MAX_WEIGHT, _MAX_WEIGHT)
        for weight in parse_weights(weights, len(components), "controller")
    ]
    if max_log_gate is None:
        max_log_gate = max(component.max_log_gate for component in components)
    bound = validate_range("max_log_gate", max_log_gate, 0, MAX_LOG_GATE_LIMIT, exclude_low=True)
    return Composition(components, weight_values, bound)


def _parse_gate_counts(gates: Numbers) -> list[int]:
    """Return `gates` as positive integers. A fractional value is an error."""
    values = [int(value) if value.is_integer() else value for value in parse_floats("gates", gates)]
    return [validate_integer("gates", value, 1) for value in values]  # type: ignore[arg-type]
