"""The `fit`, `compose` and `inspect` commands."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import interp_audit
from interp_audit import defaults
from interp_audit.cli import options
from interp_audit.cli.options import create_data_option, create_option, create_output_option
from interp_audit.cli.output import (
    INTERRUPTED_STATUS,
    print_result,
    print_to_stderr,
    run_job,
    to_source_list,
)

_create_evaluation_option = partial(create_option, "Evaluation")

ControllerFiles = Annotated[list[str], Argument(metavar="A.pt B.pt ...", help="Controller files.")]
Weights = Annotated[
    str | None,
    Option(metavar="X,X", help="One weight per controller, as in 1,0.5. Default: all 1."),
]
ClipBound = Annotated[
    float | None,
    Option(metavar="X", help="Clip the summed log-gates here. Default: their largest bound."),
]


def run_fit(
    model: options.Model,
    train: Annotated[
        str,
        Option(metavar="SOURCE", help="Training rows: texts, completions or chats, as for eval."),
    ],
    out: Annotated[str, Option(metavar="FILE", help="The controller file to write, such as A.pt.")],
    gates: Annotated[
        int, Option(metavar="N", help="Number of residual stream channels that get a gate.")
    ] = defaults.GATE_COUNT,
    max_log_gate: Annotated[
        float, Option(metavar="X", help="Bound on the magnitude of each log-gate.")
    ] = defaults.MAX_LOG_GATE,
    layers: Annotated[
        str | None, Option(metavar="LIST", help="Layers to gate, as in 0-3,8. Default: all.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Maximum number of steps.")] = None,
    tolerance: Annotated[
        float,
        Option(
            metavar="X",
            help="Stop when doubling the steps adds less than this fraction of the gain.",
        ),
    ] = defaults.FIT_TOLERANCE,
    validation: Annotated[
        str | None,
        create_data_option("SOURCE", "Rows for early stopping. Default: a part of --train."),
    ] = None,
    n: Annotated[int | None, create_data_option("N", "Read the first N rows.", "--n")] = None,
    column: options.ColumnNames = None,
    context: Annotated[
        int | None, create_data_option("N", "Tokens per window of a long text. Default: 512.")
    ] = None,
    seed: Annotated[
        int, create_data_option("N", "Seed for the validation split and the order of rows.")
    ] = 0,
    device: options.Device = None,
    dtype: options.Dtype = "float32",
    device_map: options.DeviceMap = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Fit a controller: sparse multiplicative gates on a frozen model's residual stream.

    Ctrl-C saves the best controller so far.
    """
    with run_job():
        result = interp_audit.fit(
            model=model,
            train=train,
            gates=gates,
            max_log_gate=max_log_gate,
            layers=layers,
            steps=steps,
            tolerance=tolerance,
            validation=validation,
            n=n,
            column=column,
            context=context,
            seed=seed,
            device=device,
            dtype=dtype,
            device_map=device_map,
            out=out,
            force=force,
        )
    print_result(result, json)
    print_to_stderr(f"Controller: {out}")
    if result.stopped == "interrupted":
        raise Exit(INTERRUPTED_STATUS)


def run_compose(
    controllers: ControllerFiles,
    weights: Weights = None,
    max_log_gate: ClipBound = None,
    allow_mismatch: options.AllowMismatch = False,
    model: Annotated[
        str | None, _create_evaluation_option("MODEL", "Evaluate the composition on this model.")
    ] = None,
    data: Annotated[
        list[str] | None,
        _create_evaluation_option("SOURCE", "A task's test rows; once per controller, in order."),
    ] = None,
    search: Annotated[
        bool,
        _create_evaluation_option(
            "", "Search for the weights that maximize the worst task's retention.", "--search"
        ),
    ] = False,
    validation: Annotated[
        list[str] | None,
        _create_evaluation_option(
            "SOURCE", "Rows for --search; once per controller. Default: a part of --data."
        ),
    ] = None,
    train: Annotated[
        list[str] | None,
        _create_evaluation_option(
            "SOURCE", "Training rows for controllers of other sizes; once per controller."
        ),
    ] = None,
    gates: Annotated[
        str | None, _create_evaluation_option("N,N", "Gate counts to compare, as in 1024,10000.")
    ] = None,
    answers: Annotated[
        int, _create_evaluation_option("N", "Rows per task for which final answers are generated.")
    ] = defaults.ANSWER_COUNT,
    n: Annotated[
        int | None, _create_evaluation_option("N", "Read the first N rows of each --data.", "--n")
    ] = None,
    column: options.ColumnNames = None,
    seed: Annotated[
        int, create_data_option("N", "Seed for the random-gate baseline and the intervals.")
    ] = 0,
    device: options.Device = None,
    dtype: options.Dtype = "float32",
    device_map: options.DeviceMap = None,
    out: Annotated[
        str,
        create_output_option("FILE", "The composed controller. Its report is written beside it."),
    ] = "composed_controller.pt",
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Add controllers' log-gates and, with --model, measure each task's retention."""
    from interp_audit.outputs.controllers import choose_report_file, get_report_files

    with run_job():
        result = interp_audit.compose(
            controllers=controllers,
            weights=weights,
            max_log_gate=max_log_gate,
            allow_mismatch=allow_mismatch,
            model=model,
            data=to_source_list(data),
            search=search,
            validation=validation,
            train=train,
            gates=gates,
            answers=answers,
            n=n,
            column=column,
            seed=seed,
            device=device,
            dtype=dtype,
            device_map=device_map,
            out=out,
            force=force,
        )
    print_result(result, json)
    report, page, _ = get_report_files(choose_report_file(Path(out).expanduser()))
    print_to_stderr(f"Controller: {out}")
    print_to_stderr(f"Report: {report} and {page}" if model else f"Report: {report}")


def run_inspect(
    controllers: ControllerFiles,
    weights: Weights = None,
    max_log_gate: ClipBound = None,
    json: options.Json = False,
) -> None:
    """Show which channels controllers gate, and how much they overlap."""
    with run_job():
        result = interp_audit.inspect(controllers, weights=weights, max_log_gate=max_log_gate)
    print_result(result, json)
