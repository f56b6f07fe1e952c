"""A benchmark case: one API call, from which the Python job and the command line are derived."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

from benchmarks.processes import Job, Timing


@dataclass(frozen=True)
class Peer:
    """The same job, done with another tool."""

    name: str
    job: Job | list[Any]  # a list is the arguments of a Python process
    target_speedup: float = 2  # of this package over the peer
    time_scale: float = 1  # extrapolates the time of a peer that does only part of the work
    compare: Callable[[Timing, Timing], str] | None = None  # takes this package's timing first


@dataclass(frozen=True)
class Case:
    description: str  # of the input
    command: str  # the name of the command, and of the API function
    # Maps the result to the numbers to compare. None if the command has no API function.
    extract_values: Callable[[Any], Any] | None
    arguments: Sequence[Any] = ()  # positional
    options: dict[str, Any] = field(default_factory=dict)  # API keywords, which are also flags
    command_options: dict[str, Any] = field(default_factory=dict)  # passed only to the command
    peers: Sequence[Peer] = ()
    flop_count: float = 0  # the minimum that the job needs

    def create_python_job(self) -> Job:
        return partial(
            _prepare_api_call, self.command, self.arguments, self.options, self.extract_values
        )

    def build_command_line(self) -> list[Any]:
        """Return the arguments of the Python interpreter that run the command."""
        options = self.options | self.command_options
        flags = [_format_flag(name, value) for name, value in options.items()]
        return ["-m", "interp_audit", self.command, *self.arguments, *flags]


def _format_flag(keyword: str, value: Any) -> str:
    name = keyword.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value}"


def _prepare_api_call(
    command: str,
    arguments: Sequence[Any],
    options: dict[str, Any],
    extract_values: Callable[[Any], Any],
) -> Callable[[], Any]:
    """Do the untimed imports and model loading, and return the call to time."""
    import interp_audit as ia

    if "model" in options:
        model = ia.HookedTransformer.from_pretrained(options["model"], dtype=options.get("dtype"))
        options = options | {"model": model}
    elif command in ("align", "audit"):
        import_module("transformer_lens.model_bridge")  # their peers' imports are untimed too
    function = partial(getattr(ia, command), **options)
    if arguments:
        function = partial(function, list(arguments))
    return lambda: extract_values(function())
