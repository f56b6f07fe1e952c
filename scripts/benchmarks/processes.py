"""Measure the time and peak memory of a job in a separate process."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

# A picklable setup function. It returns the function to time, which returns a list of arrays.
Job = Callable[[], Callable[[], Any]]

# The fastest run counts. No further run starts once the time budget is spent.
_MAX_RUN_COUNT = 3
_JOB_BUDGET_SECONDS = 18
_PROCESS_BUDGET_SECONDS = 6
# A child inherits its parent's peak memory, so a small intermediate process takes the measurement.
_LAUNCHER_SOURCE = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


@dataclass(frozen=True)
class Timing:
    process_seconds: float  # start-up, setup and one run of the job
    peak_mib: float
    job_seconds: float = 0
    peak_gpu_mib: float = 0
    values: Any = None  # the job's output, as one flat array

    def scale_job_time(self, factor: float) -> Timing:
        """Return the timing of a job that is `factor` times as long, with the same start-up."""
        return replace(
            self,
            job_seconds=self.job_seconds * factor,
            process_seconds=self.process_seconds + self.job_seconds * (factor - 1),
        )


def time_process(*arguments: object) -> Timing:
    """Return the fastest of several runs of the Python interpreter with `arguments`."""
    timings: list[Timing] = []
    elapsed_seconds = 0.0
    while len(timings) < _MAX_RUN_COUNT and elapsed_seconds < _PROCESS_BUDGET_SECONDS:
        timings.append(_launch_process(*arguments))
        elapsed_seconds += timings[-1].process_seconds
    return min(timings, key=lambda timing: timing.process_seconds)


def time_job(job: Job) -> Timing:
    """Set up `job` in a new process, and return the fastest of several runs there."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "job")
        path.write_bytes(pickle.dumps(job))
        process_timing = _launch_process("-m", "benchmarks.processes", path)
        durations, peak_gpu_mib, values = pickle.loads(path.read_bytes())
    return Timing(
        process_seconds=process_timing.process_seconds - sum(durations[1:]),
        peak_mib=process_timing.peak_mib,
        job_seconds=min(durations),
        peak_gpu_mib=peak_gpu_mib,
        values=values,
    )


def _launch_process(*arguments: object) -> Timing:
    """Time one run of the Python interpreter with `arguments`. Exit with its stderr if it fails."""
    scripts_directory = Path(__file__).parents[1]
    python_path = os.pathsep.join([str(scripts_directory), os.environ.get("PYTHONPATH", "")])
    process = subprocess.run(
        [sys.executable, "-c", _LAUNCHER_SOURCE, sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        check=False,
        env=os.environ | {"PYTHONPATH": python_path},
    )
    if process.returncode:
        sys.exit(process.stderr)
    seconds, peak_kib = process.stdout.split()
    return Timing(process_seconds=float(seconds), peak_mib=int(peak_kib) / 1024)


def _run_pickled_job(path: Path) -> None:
    """Run the job in `path`, and overwrite the file with the durations, GPU memory and values."""
    import numpy as np
    import torch

    job = pickle.loads(path.read_bytes())
    run_workload = job()
    durations = []
    while len(durations) < _MAX_RUN_COUNT and sum(durations) < _JOB_BUDGET_SECONDS:
        start = time.perf_counter()
        outputs = run_workload()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    tensors = [torch.as_tensor(output, dtype=torch.float64) for output in outputs]
    arrays = [tensor.cpu().numpy().ravel() for tensor in tensors]
    values = np.concatenate(arrays) if arrays else None
    path.write_bytes(pickle.dumps((durations, torch.cuda.max_memory_allocated() / 2**20, values)))


if __name__ == "__main__":
    _run_pickled_job(Path(sys.argv[1]))
