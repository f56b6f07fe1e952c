"""The `eval`, `generate` and `repl` commands."""

from pathlib import Path
from typing import Annotated

from typer import Option

import interp_audit
from interp_audit import defaults
from interp_audit.cli import options
from interp_audit.cli.options import create_data_option, create_output_option, format_choices
from interp_audit.cli.output import get_page_path, print_result, print_to_stderr, run_job


def run_eval(
    model: options.Model,
    data: Annotated[
        str,
        Option(
            metavar="SOURCE",
            help="A file, a directory, a glob, - for standard input, sample, wikitext, "
            "flores:LANG, blimp, multiblimp:LANG, gsm8k, mbpp or hf:ID.",
        ),
    ],
    controller: options.Controller = None,
    allow_mismatch: options.AllowMismatch = False,
    n: Annotated[
        int | None, create_data_option("N", "Read the first N rows, or N per paradigm.", "--n")
    ] = None,
    split: Annotated[
        str | None,
        create_data_option(
            format_choices("train", "validation", "test", "all"), "Default: the held-out split."
        ),
    ] = None,
    column: options.ColumnNames = None,
    context: Annotated[
        int | None,
        create_data_option("N", "Tokens per window of a long text. Default: the model's context."),
    ] = None,
    concatenate: Annotated[
        bool,
        create_data_option(
            "", "Score all texts as one token stream, as papers do for perplexity.", "--concatenate"
        ),
    ] = False,
    seed: Annotated[int, create_data_option("N", "Seed for the bootstrap intervals.")] = 0,
    device: options.Device = None,
    dtype: options.Dtype = "float32",
    device_map: options.DeviceMap = None,
    out: Annotated[
        Path | None,
        create_output_option("DIR", "Write a run directory with each row's score and a page."),
    ] = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Compute loss and perplexity, or accuracy on minimal pairs or multiple choice.

    The source's columns determine which.
    """
    with run_job():
        result = interp_audit.eval(
            model=model,
            data=data,
            controller=controller,
            allow_mismatch=allow_mismatch,
            n=n,
            split=split,
            column=column,
            context=context,
            concatenate=concatenate,
            seed=seed,
            device=device,
            dtype=dtype,
            device_map=device_map,
            out=out,
            force=force,
        )
    print_result(result, json, get_page_path(out) if out else None)


def run_generate(
    model: options.Model,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")],
    controller: options.Controller = None,
    allow_mismatch: options.AllowMismatch = False,
    chat: Annotated[
        bool, Option("--chat", help="Make the prompt a user message in the chat template.")
    ] = False,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="A system message; implies --chat.")
    ] = None,
    max_new_tokens: Annotated[
        int, Option(metavar="N", help="Maximum number of tokens to generate.")
    ] = defaults.MAX_NEW_TOKENS,
    temperature: Annotated[
        float, Option(metavar="X", help="Sampling temperature; 0 is greedy decoding.")
    ] = 0,
    top_p: Annotated[float, Option(metavar="X", help="Probability mass of nucleus sampling.")] = 1,
    seed: Annotated[int, Option(metavar="N", help="Seed for sampling.")] = 0,
    device: options.Device = None,
    dtype: options.Dtype = "float32",
    device_map: options.DeviceMap = None,
    json: options.Json = False,
) -> None:
    """Generate a continuation of a prompt, with or without a controller."""
    with run_job():
        result = interp_audit.generate(
            model=model,
            prompt=prompt,
            controller=controller,
            allow_mismatch=allow_mismatch,
            chat=chat,
            system=system,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            device=device,
            dtype=dtype,
            device_map=device_map,
        )
    if json:
        print(result.to_json())
        return
    print(result)
    for note in result.notes:
        print_to_stderr(note)


def run_repl(
    model: options.Model,
    controller: options.Controller = None,
    allow_mismatch: options.AllowMismatch = False,
    device: options.Device = None,
    dtype: options.Dtype = "float32",
    device_map: options.DeviceMap = None,
) -> None:
    """Open IPython with the model loaded as a HookedTransformer."""
    interp_audit.repl(
        model=model,
        controller=controller,
        allow_mismatch=allow_mismatch,
        device=device,
        dtype=dtype,
        device_map=device_map,
    )
