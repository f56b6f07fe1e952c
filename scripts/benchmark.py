"""Measure the time and peak memory of every feature, in Python and as a command, against its peer.

    python scripts/benchmark.py               # all cases for this device, as a Markdown table
    python scripts/benchmark.py patch eval    # the cases whose names have these prefixes
    python scripts/benchmark.py --list

Each tool runs in a separate process. "Python" and "Peer's job" time the job alone, with the model
loaded; "Command" and "Peer's process" include start-up and loading. The peers need the benchmark
extra, and mergekit on PYTHONPATH.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from benchmarks import controllers, merging, scoring, startup, whitespace
from benchmarks.case import Case, Peer
from benchmarks.flops import measure_matmul_flop_rate
from benchmarks.inputs import Inputs
from benchmarks.processes import Timing, time_job, time_process
from transformers.utils import logging

CASES = whitespace.CASES | scoring.CASES | controllers.CASES | merging.CASES | startup.CASES
COLUMNS = [
    "Case",
    "Input",
    "Python",
    "Command",
    "Peer",
    "Peer's job",
    "Peer's process",
    "Speedup in Python",
    "Speedup as a command",
    "Goal",
    "FLOP utilization",
    "Check",
]

TableRow = dict[str, str]  # by column; a missing column is blank


def run_case(name: str, case: Case) -> Iterator[TableRow]:
    """Time `case` and yield one table row per peer. The first row also has the case's timings."""
    row = {"Case": name, "Input": case.description}
    python_timing = None
    if case.extract_values:
        rate_before = measure_matmul_flop_rate() if case.flop_count else 0
        python_timing = time_job(case.create_python_job())
        row["Python"] = _format_measurement(python_timing.job_seconds, python_timing)
        if case.flop_count:
            peak_rate = max(rate_before, measure_matmul_flop_rate())
            utilization = case.flop_count / python_timing.job_seconds / peak_rate
            row["FLOP utilization"] = f"{utilization:.0%}"
    command_timing = time_process(*case.build_command_line())
    row["Command"] = _format_measurement(command_timing.process_seconds, command_timing)
    if not case.peers:
        yield row
    for peer in case.peers:
        yield row | _run_peer(peer, python_timing, command_timing)
        row = {}


def _run_peer(peer: Peer, python_timing: Timing | None, command_timing: Timing) -> TableRow:
    """Time `peer`, and return the columns that compare it with this package."""
    is_process = isinstance(peer.job, list)  # then the job cannot be timed separately
    timing = time_process(*peer.job) if is_process else time_job(peer.job)
    timing = timing.scale_job_time(peer.time_scale)
    compare = peer.compare or _describe_max_difference
    row = {
        "Peer": peer.name,
        "Peer's job": "" if is_process else f"{timing.job_seconds:.3g} s",
        "Peer's process": _format_measurement(timing.process_seconds, timing),
        "Speedup as a command": f"{timing.process_seconds / command_timing.process_seconds:.2f}×",
        "Goal": f"{peer.target_speedup:.3g}×",
        "Check": compare(python_timing, timing),
    }
    # The goal relative to `import torch` applies only to the command.
    if python_timing and peer.name != startup.TORCH_IMPORT_PEER:
        if is_process:
            speedup = timing.process_seconds / python_timing.process_seconds
        else:
            speedup = timing.job_seconds / python_timing.job_seconds
        row["Speedup in Python"] = f"{speedup:.2f}×"
    return row


def _format_measurement(seconds: float, timing: Timing) -> str:
    """Format `seconds` with the peak memory of `timing`."""
    gpu_memory = f" ({timing.peak_gpu_mib:,.0f} on the GPU)" if timing.peak_gpu_mib else ""
    return f"{seconds:.3g} s, {timing.peak_mib:,.0f} MiB{gpu_memory}"


def _describe_max_difference(timing: Timing | None, peer_timing: Timing) -> str:
    """Format the largest absolute difference between the values that both tools computed."""
    if timing is None or peer_timing.values is None:
        return ""
    differences = timing.values[: len(peer_timing.values)] - peer_timing.values
    return f"max difference {np.abs(differences).max():.0e}"


def _print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help="prefixes of case names; by default all")
    parser.add_argument("--list", action="store_true", help="print the case names and exit")
    parser.add_argument("--data", type=Path, help="a directory of the datasets, instead of the hub")
    parser.add_argument("--seeds", help="the audit's models, with {} for the seed")
    parser.add_argument("--tokenizer", default="smollm2-135m", help="for random-weight models")
    parser.add_argument("--scratch", type=Path, help="a directory that caches generated inputs")
    return parser.parse_args()


def main() -> None:
    options = _parse_options()
    if options.list:
        print(*CASES, sep="\n")
        return
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    has_gpu = torch.cuda.is_available()
    if options.cases:
        names = [name for name in CASES if name.startswith(tuple(options.cases))]
    else:
        names = [name for name in CASES if name.startswith("gpu") == has_gpu]
    device = torch.cuda.get_device_name() if has_gpu else f"{os.cpu_count()} cores"
    gflop_rate = measure_matmul_flop_rate() / 1e9
    print(f"{device}, PyTorch {torch.__version__}: matrix products at {gflop_rate:,.0f} GFLOP/s\n")
    _print_row(COLUMNS)
    _print_row(["---"] * len(COLUMNS))
    with tempfile.TemporaryDirectory() as temporary_directory:
        inputs = Inputs(
            scratch_directory=(options.scratch or Path(temporary_directory)).resolve(),
            data_directory=options.data,
            seed_template=options.seeds,
            tokenizer_model=options.tokenizer,
        )
        for name in names:
            for row in run_case(name, CASES[name](inputs)):
                _print_row([row.get(column, "") for column in COLUMNS])


if __name__ == "__main__":
    main()
