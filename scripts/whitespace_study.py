"""Reproduce the whitespace study: agreement, its baselines, the scaling sweep, and patching.

    python scripts/whitespace_study.py            # the study's models; some are gated
    python scripts/whitespace_study.py --small    # five open models that run on a laptop
    python scripts/whitespace_study.py --model gpt2 --model pythia-70m --data sample

The first model is the scaling sweep's reference. The study patched only Llama; this script patches
every model, and compares their hand-off depths.
"""

import argparse
import gc
from pathlib import Path

from rich.console import Console

import interp_audit as ia
from interp_audit.cli.flag_names import format_as_flags
from interp_audit.files import validate_output_directory, write_files
from interp_audit.tables import Table, get_screen_width

STUDY_MODELS = [
    "llama-3.2-3b-instruct",
    "mistral-7b",
    "pythia-1.4b-deduped",
    "pythia-2.8b-deduped",
    "pythia-6.9b-deduped",
]
SMALL_MODELS = ["smollm2-135m", "gpt2", "pythia-14m", "pythia-70m", "pythia-160m"]


def run_study(models: list[str], operator: str, out: Path, force: bool, **options: object) -> None:
    """Run `robustness` on all `models` and `patch` on each, passing `options` to both."""
    console = Console(width=get_screen_width())
    validate_output_directory(out, force)
    console.print(
        ia.robustness(models, operator=operator, out=out / "robustness", force=force, **options)
    )
    results = []
    for number, model in enumerate(models, start=1):
        patch_directory = out / f"patch-{number}-{Path(model).name}"
        results.append(ia.patch(model, out=patch_directory, force=force, **options))
        gc.collect()  # frees the model before the next one loads
    depths = [
        {"model": result.model, **result.handoff.model_dump(exclude={"layers"})}
        for result in results
    ]
    tables = {
        "handoff.csv": Table("Hand-off depth", depths),
        "handoff_differences.csv": ia.compare_handoffs(results),
    }
    write_files(out, {name: table.to_csv() for name, table in tables.items() if table})
    console.print(*tables.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    model_options = parser.add_mutually_exclusive_group()
    model_options.add_argument("--model", dest="models", action="append", help="repeatable")
    model_options.add_argument("--small", dest="models", action="store_const", const=SMALL_MODELS)
    parser.add_argument("--data", default="wikitext")
    parser.add_argument("--n", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--operator", default="merge", help="for robustness; patching uses merge")
    parser.add_argument("--device")
    parser.add_argument("--device-map")
    parser.add_argument("--dtype")
    parser.add_argument("--out", type=Path, default=Path("runs/whitespace_study"))
    parser.add_argument("--force", action="store_true")
    options = vars(parser.parse_args())
    options["models"] = options["models"] or STUDY_MODELS
    try:
        run_study(**options)
    except ia.InputError as error:
        parser.exit(2, f"Error: {format_as_flags(str(error), options)}\n")


if __name__ == "__main__":
    main()
