"""The `audit` and `report` commands."""

import hashlib
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import interp_audit
from interp_audit import defaults
from interp_audit.cli import merging, options
from interp_audit.cli.options import create_data_option, create_option, create_output_option
from interp_audit.cli.output import (
    create_run_directory_name,
    get_page_path,
    print_result,
    run_job,
    to_source_list,
)

_PER_LANGUAGE = "Once per model if their languages differ."


def run_audit(
    models: Annotated[
        list[str] | None, Argument(metavar="MODEL...", help=f"Two or more. {options.MODEL_HELP}")
    ] = None,
    groups: Annotated[
        Path | None, Option(metavar="FILE", help="A TOML file of named groups, instead of models.")
    ] = None,
    methods: Annotated[
        list[str] | None,
        Option(
            metavar="LIST",
            help="Merge methods, separated by commas. Default: nine gradient-free ones.",
        ),
    ] = None,
    base: Annotated[
        str | None,
        Option(metavar="MODEL", help="The models' base model. Adds task-arithmetic and ties."),
    ] = None,
    joint: Annotated[
        str | None,
        Option(metavar="MODEL", help="A model trained on all the languages, as a reference."),
    ] = None,
    data: Annotated[
        list[str] | None,
        create_data_option("SOURCE", f"Text for the loss. Default: sample. {_PER_LANGUAGE}"),
    ] = None,
    minimal_pairs: Annotated[
        list[str] | None,
        create_data_option(
            "SOURCE", f"Pairs for the accuracy, or none. Default: sample-pairs. {_PER_LANGUAGE}"
        ),
    ] = None,
    n: Annotated[
        int | None,
        create_data_option("N", "Read the first N rows, and N pairs per paradigm.", "--n"),
    ] = None,
    column: options.ColumnNames = None,
    context: Annotated[
        int | None,
        create_data_option("N", "Tokens per window. Default: the models' shortest context."),
    ] = None,
    points: Annotated[
        int, create_data_option("N", "Points on each interpolation curve, including its ends.")
    ] = defaults.INTERPOLATION_POINTS,
    calibration: merging.Calibration = None,
    tokens: merging.Tokens = None,
    steps: merging.Steps = defaults.TRAINING_STEPS,
    density: merging.Density = None,
    seed: merging.Seed = 0,
    device: options.Device = None,
    dtype: options.FullPrecisionDtype = "float32",
    ray: Annotated[
        str | None, create_option("Device", "ADDRESS", "Run on a Ray cluster; local starts one.")
    ] = None,
    out: Annotated[
        Path | None,
        create_output_option("DIR", "The run directory, which is resumed. Default: under runs/."),
    ] = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Merge every pair of models by every method, and evaluate each merge's loss and accuracy."""
    # The keys and their order determine the directories of earlier audits, so they are fixed.
    out = out or _derive_audit_directory(
        {
            "models": models,
            "groups": groups,
            "base": base,
            "joint": joint,
            "data": data,
            "minimal_pairs": minimal_pairs,
            "n": n,
            "column": column,
            "context": context,
            "points": points,
            "calibration": calibration,
            "tokens": tokens,
            "steps": steps,
            "density": density,
            "seed": seed,
            "dtype": dtype,
            "out": None,
        }
    )
    with run_job():
        result = interp_audit.audit(
            models=models,
            groups=groups,
            methods=methods,
            base=base,
            joint=joint,
            data=to_source_list(data),
            minimal_pairs=to_source_list(minimal_pairs),
            n=n,
            column=column,
            context=context,
            points=points,
            calibration=to_source_list(calibration),
            tokens=tokens,
            steps=steps,
            density=density,
            seed=seed,
            device=device,
            dtype=dtype,
            ray=ray,
            out=out,
            force=force,
        )
    print_result(result, json, get_page_path(out))


def _derive_audit_directory(settings: dict[str, Any]) -> Path:
    """Return the same path for the same `settings`, so that a repeated command resumes."""
    return Path("runs", f"audit-{hashlib.sha256(ascii(settings).encode()).hexdigest()[:8]}")


def run_report(
    folders: Annotated[
        list[Path], Argument(metavar="DIR...", help="One result's directory, or several audits'.")
    ],
    out: Annotated[
        Path | None,
        create_output_option("DIR", "Default: the result's directory; for several, a new one."),
    ] = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Regenerate a result's tables and page without a model, also while an audit is running."""
    from interp_audit.reports.rebuild import find_in_place_page

    page = None
    if len(folders) == 1:
        [path] = folders
        out = out or (path.parent if path.is_file() else path)
        page = find_in_place_page(path, out)
    out = out or create_run_directory_name("report")
    with run_job():
        result = interp_audit.report(folders, out=out, force=force)
    print_result(result, json, page or get_page_path(out))
