"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

MODEL_HELP = (
    "A short name such as smollm2-135m, a hub id, or a checkpoint directory. "
    "Names take an @revision."
)


def create_option(panel: str | None, metavar: str, help: str, *names: str) -> Any:
    """Return a Typer option that `--help` lists under `panel`."""
    return Option(*names, metavar=metavar, help=help, rich_help_panel=panel)


def create_data_option(metavar: str, help: str, *names: str) -> Any:
    return create_option("Data", metavar, help, *names)


def create_output_option(metavar: str, help: str, *names: str) -> Any:
    return create_option("Output", metavar, help, *names)


def format_choices(*choices: str) -> str:
    """Return the metavar of an option with `choices`, which the Python function validates."""
    return f"[{'|'.join(choices)}]"


Model = Annotated[str, Option(metavar="MODEL", help=MODEL_HELP)]
Controller = Annotated[
    str | None, Option(metavar="FILE", help="A controller that acts in every forward pass.")
]
AllowMismatch = Annotated[
    bool, Option("--allow-mismatch", help="Accept a controller that was fitted on other weights.")
]
ColumnNames = Annotated[
    list[str] | None,
    create_data_option(
        "FIELD=NAME", "Map fields to your column names, as in prompt=q,completion=a or text=body."
    ),
]
Device = Annotated[
    str | None,
    create_option(
        "Device", format_choices("cpu", "cuda", "cuda:N"), "Default: the first GPU, else the CPU."
    ),
]
Dtype = Annotated[
    str,
    create_option(
        "Device",
        format_choices("float32", "bfloat16", "float16", "float64"),
        "The floating-point type of the weights.",
    ),
]
FullPrecisionDtype = Annotated[
    str,
    create_option(
        "Device", format_choices("float32", "float64"), "The floating-point type of the weights."
    ),
]
DeviceMap = Annotated[
    str | None,
    create_option(
        "Device",
        format_choices("auto", "balanced", "sequential"),
        "Split the model across all GPUs.",
    ),
]
RunDirectory = Annotated[
    Path | None, create_output_option("DIR", "The run directory. Default: a new one under runs/.")
]
Force = Annotated[
    bool, create_output_option("", "Replace an earlier result at the output path.", "--force")
]
Json = Annotated[
    bool, create_output_option("", "Print one JSON object instead of tables.", "--json")
]
