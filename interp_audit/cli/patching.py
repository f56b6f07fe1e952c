"""The `patch` and `robustness` commands."""

from typing import Annotated

from typer import Option

import interp_audit
from interp_audit.cli import options
from interp_audit.cli.options import create_data_option, format_choices
from interp_audit.cli.output import create_run_directory_name, get_page_path, print_result, run_job

_OPERATORS = ("merge", "split", "double", "newline", "tab", "nbsp")
_OPERATOR_HELP = "The whitespace perturbation. Default: merge, which removes one space."

Data = Annotated[
    str | None,
    create_data_option(
        "SOURCE",
        "Sentences to perturb: a file, a directory, wikitext or hf:ID. Default: sample.",
    ),
]
Pairs = Annotated[
    str | None,
    create_data_option("FILE", "Your own text pairs, in the columns original and modified."),
]
Count = Annotated[
    int | None,
    create_data_option(
        "N", "Number of sentences to sample (60), or of pairs to read (all).", "--n"
    ),
]
Column = Annotated[str | None, create_data_option("NAME", "The text column of --data.")]
Seed = Annotated[
    int, create_data_option("N", "Seed for sentences, perturbations, baselines and intervals.")
]


def run_patch(
    model: options.Model,
    site: Annotated[
        str,
        Option(
            metavar=format_choices("resid", "attn", "mlp", "head"),
            help="The activation to patch: the residual stream after a block, the attention or "
            "MLP output, or each head's output.",
        ),
    ] = "resid",
    positions: Annotated[
        str,
        Option(
            metavar=format_choices("edit", "last", "each"),
            help="Patch the edited token, the last token, or each token from the edit on.",
        ),
    ] = "edit",
    controls: Annotated[
        int,
        Option(metavar="N", help="Number of random-source baselines per patch; 0 disables them."),
    ] = 1,
    operator: Annotated[
        str | None, Option(metavar=format_choices(*_OPERATORS), help=_OPERATOR_HELP)
    ] = None,
    controller: options.Controller = None,
    allow_mismatch: options.AllowMismatch = False,
    data: Data = None,
    pairs: Pairs = None,
    n: Count = None,
    column: Column = None,
    seed: Seed = 0,
    device: options.Device = None,
    dtype: options.Dtype = "float32",
    device_map: options.DeviceMap = None,
    out: options.RunDirectory = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Find the layers that carry an edit's effect, by activation patching.

    The modified text is the source: its activation is patched into the original
    text's forward pass, one layer and position at a time.

    The metric is the next-token entropy after the last token. Recovery is the
    fraction of the edit's effect on that entropy which a patch reproduces.
    """
    out = out or create_run_directory_name("patch")
    with run_job():
        result = interp_audit.patch(
            model=model,
            site=site,
            positions=positions,
            controls=controls,
            operator=operator,
            controller=controller,
            allow_mismatch=allow_mismatch,
            data=data,
            pairs=pairs,
            n=n,
            column=column,
            seed=seed,
            device=device,
            dtype=dtype,
            device_map=device_map,
            out=out,
            force=force,
        )
    print_result(result, json, get_page_path(out))


def run_robustness(
    model: Annotated[
        list[str],
        Option(metavar="MODEL", help=f"{options.MODEL_HELP} Repeat it to compare models."),
    ],
    operator: Annotated[
        list[str] | None,
        Option(metavar=format_choices(*_OPERATORS, "all"), help=f"{_OPERATOR_HELP} Repeatable."),
    ] = None,
    reference: Annotated[
        str | None,
        Option(
            metavar="MODEL", help="The reference of the scaling sweep. Default: the first model."
        ),
    ] = None,
    cache: Annotated[bool, Option(help="Store and reuse each model's scores.")] = True,
    controller: options.Controller = None,
    allow_mismatch: options.AllowMismatch = False,
    data: Data = None,
    pairs: Pairs = None,
    n: Count = None,
    column: Column = None,
    seed: Seed = 0,
    device: options.Device = None,
    dtype: options.Dtype = "float32",
    device_map: options.DeviceMap = None,
    out: options.RunDirectory = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Measure how whitespace perturbations change predictions, and whether models agree."""
    out = out or create_run_directory_name("robustness")
    with run_job():
        result = interp_audit.robustness(
            model=model,
            operator=operator,
            reference=reference,
            cache=cache,
            controller=controller,
            allow_mismatch=allow_mismatch,
            data=data,
            pairs=pairs,
            n=n,
            column=column,
            seed=seed,
            device=device,
            dtype=dtype,
            device_map=device_map,
            out=out,
            force=force,
        )
    print_result(result, json, get_page_path(out))
