"""The `interp-audit` command. Each subcommand's options are its Python function's keywords."""

import atexit
import gc
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

import interp_audit
from interp_audit.cli import audit, controllers, inference, merging, patching
from interp_audit.cli.flag_names import format_as_flags
from interp_audit.cli.output import INTERRUPTED_STATUS, print_to_stderr
from interp_audit.errors import InputError

COMMANDS_BY_PANEL: dict[str, dict[str, Callable[..., None]]] = {
    "Activation patching": {"patch": patching.run_patch, "robustness": patching.run_robustness},
    "Controllers": {
        "fit": controllers.run_fit,
        "compose": controllers.run_compose,
        "inspect": controllers.run_inspect,
    },
    "Merging": {"merge": merging.run_merge, "align": merging.run_align, "audit": audit.run_audit},
    "Models and results": {
        "eval": inference.run_eval,
        "generate": inference.run_generate,
        "repl": inference.run_repl,
        "report": audit.run_report,
    },
}

# If one of these is repeated, its last value would silently replace the others.
_SINGLE_USE_FLAGS = {
    "--base", "--calibration", "--controller", "--data", "--density", "--gates", "--groups",
    "--joint", "--layers", "--method", "--model", "--operator", "--pairs", "--positions",
    "--prompt", "--site", "--train", "--validation", "--weights",
}  # fmt: skip


def _hide_switch_types(parameters: list[Any]) -> list[Any]:
    """Typer would print `<bool>` after each switch, as if it took a value."""
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""
    return parameters


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_switch_types(super().get_params(ctx))


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_switch_types(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flag_counts = Counter(argument.partition("=")[0] for argument in args)
        for option in self.params:
            flag = f"--{option.name}"
            if flag in _SINGLE_USE_FLAGS and flag_counts[flag] > 1 and not option.multiple:
                raise InputError(f"{self.name} takes one {flag} at a time.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            option_names = {p.name for p in self.params if isinstance(p, TyperOption)}
            raise InputError(format_as_flags(str(error), option_names)) from error
        except KeyboardInterrupt:
            hint = " Run the same command to resume." if self.name == "audit" else ""
            print_to_stderr(f"Interrupted. No partial output was written.{hint}")
            raise typer.Exit(INTERRUPTED_STATUS) from None


app = typer.Typer(
    cls=_Group,
    help="Activation patching, sparse controllers and model merging on one HookedTransformer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(requested: bool) -> None:
    if requested:
        print(interp_audit.__version__)
        raise typer.Exit


@app.callback()
def _define_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


for _panel, _commands in COMMANDS_BY_PANEL.items():
    for _name, _function in _commands.items():
        app.command(_name, cls=_Command, rich_help_panel=_panel)(_function)


def run() -> None:
    """Run the command in `sys.argv`. An `InputError` exits with status 2."""
    try:
        app()
    except InputError as error:
        print_to_stderr(f"Error: {error}")
        sys.exit(2)


def main() -> None:
    """Tune the process for PyTorch, and call `run`. This is the console script's entry point."""
    # Importing PyTorch creates millions of long-lived objects, which each collection would scan.
    gc.set_threshold(200_000)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # far fewer page faults in PyTorch
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "32")  # the default of 1,024 kernels takes 300 MB
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Unwinding removes lock files and staging directories, which the default action leaves.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    _run_without_teardown()


def _run_without_teardown() -> None:
    """Call `run`, and exit before the interpreter unloads PyTorch, which takes a second."""
    exit_status: int | None = None

    @atexit.register  # registered first, so it runs after all other exit handlers
    def exit_immediately() -> None:
        if exit_status is not None:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_status)

    try:
        run()
    except SystemExit as exit_request:
        if isinstance(exit_request.code, int):
            exit_status = exit_request.code
        raise
