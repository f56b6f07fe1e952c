"""The `align` and `merge` commands."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import interp_audit
from interp_audit import defaults
from interp_audit.cli import options
from interp_audit.cli.options import create_option, create_output_option, format_choices
from interp_audit.cli.output import print_result, print_to_stderr, run_job, to_source_list

_create_calibration_option = partial(create_option, "Calibration")

Calibration = Annotated[
    list[str] | None,
    _create_calibration_option(
        "SOURCE",
        "Text for the steps that use activations. Default: sampled from the parents. "
        "If their tokenizers differ: parallel text, once per model.",
    ),
]
Count = Annotated[
    int | None, _create_calibration_option("N", "Read the first N rows of that text.", "--n")
]
ColumnNames = Annotated[
    list[str] | None, _create_calibration_option("FIELD=NAME", "Its column names, as in text=body.")
]
Tokens = Annotated[
    int | None, _create_calibration_option("N", "Calibration tokens per step of the method.")
]
Context = Annotated[int, _create_calibration_option("N", "Tokens per calibration sequence.")]
Steps = Annotated[
    int, _create_calibration_option("N", "Training steps of learned and distill, of 2,048 tokens.")
]
Seed = Annotated[
    int, _create_calibration_option("N", "Seed for sampling and shuffling text, and for dare.")
]
Density = Annotated[
    float | None,
    Option(metavar="X", help="Fraction of each task vector that ties (0.2) or dare (0.5) retains."),
]


def run_align(
    a: Annotated[str, Argument(metavar="A", help=options.MODEL_HELP)],
    b: Annotated[str, Argument(metavar="B", help="The model to align with A.")],
    out: Annotated[Path, create_output_option("DIR", "Receives the checkpoints a/ and b/.")],
    method: Annotated[
        str,
        Option(
            metavar=format_choices("permute", "procrustes", "rotate", "learned"),
            help="The alignment method.",
        ),
    ] = "rotate",
    calibration: Calibration = None,
    n: Count = None,
    column: ColumnNames = None,
    tokens: Tokens = None,
    context: Context = defaults.CALIBRATION_CONTEXT,
    steps: Steps = defaults.TRAINING_STEPS,
    seed: Seed = 0,
    device: options.Device = None,
    dtype: options.FullPrecisionDtype = "float32",
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Transform two models' weights into a common basis, without changing their outputs."""
    with run_job():
        result = interp_audit.align(
            a=a,
            b=b,
            method=method,
            calibration=to_source_list(calibration),
            n=n,
            column=column,
            tokens=tokens,
            context=context,
            steps=steps,
            seed=seed,
            device=device,
            dtype=dtype,
            out=out,
            force=force,
        )
    print_result(result, json)
    print_to_stderr(f"Models: {out / 'a'} and {out / 'b'}")


def run_merge(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help=f"Two or more. {options.MODEL_HELP}")
    ],
    out: Annotated[Path, create_output_option("DIR", "The merged model's checkpoint directory.")],
    method: Annotated[
        str,
        Option(
            metavar="STEP+STEP",
            help="auto, or steps joined by +: a vocabulary step (vocab, union), "
            "an aligner (permute, procrustes, rotate, learned), "
            "an operator (average, slerp, task-arithmetic, ties, dare), a correction (repair, "
            "refit, select), polish, distill.",
        ),
    ] = "auto",
    base: Annotated[
        str | None, Option(metavar="MODEL", help="The model that the parents were fine-tuned from.")
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="X,X", help="One weight per model, as in 1,0.5. Default: all 1.")
    ] = None,
    density: Density = None,
    calibration: Calibration = None,
    n: Count = None,
    column: ColumnNames = None,
    tokens: Tokens = None,
    context: Context = defaults.CALIBRATION_CONTEXT,
    steps: Steps = defaults.TRAINING_STEPS,
    seed: Seed = 0,
    device: options.Device = None,
    dtype: options.Dtype = "float32",
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Merge fine-tunes or independently trained models into a Hugging Face checkpoint."""
    with run_job():
        result = interp_audit.merge(
            models=models,
            method=method,
            base=base,
            weights=weights,
            density=density,
            calibration=to_source_list(calibration),
            n=n,
            column=column,
            tokens=tokens,
            context=context,
            steps=steps,
            seed=seed,
            device=device,
            dtype=dtype,
            out=out,
            force=force,
        )
    print_result(result, json)
    print_to_stderr(f"Model: {out}")
