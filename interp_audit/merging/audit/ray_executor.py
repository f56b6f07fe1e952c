"""Run an audit's tasks on Ray. Only the driver writes the ledger."""

import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from interp_audit.errors import InputError
from interp_audit.formatting import summarize_error
from interp_audit.merging.audit.executor import AuditExecutor, SampleCaches
from interp_audit.merging.audit.jobs import Job, Task
from interp_audit.merging.audit.ledger_schema import Entry
from interp_audit.merging.audit.ray_compat import disable_api_server, restrict_to_loopback
from interp_audit.validation import validate_choice

_MAX_RETRIES = 3  # of a task whose worker died
_worker_executors: dict[str, AuditExecutor] = {}  # in a worker: the latest run's, by run id


@dataclass
class _RunningTask:
    task: Task
    unfinished_jobs: list[Job]


def validate_ray_options(address: str, device: str | None, models: Iterable[object]) -> None:
    """Raise unless Ray is installed, and can run `models` on `device` at `address`."""
    if "://" in address:
        raise InputError(
            f"Ray Client ({address}) cannot stream a task's results. Run the audit on a node of "
            'the cluster, with `ray="auto"` or `ray="HOST:6379"`.'
        )
    if not find_spec("ray"):
        raise InputError("`ray` needs Ray. Install this package with the extra '.[ray]'.")
    validate_choice("device for Ray", device or "auto", ["auto", "cpu", "cuda"])
    if not all(isinstance(model, str | os.PathLike) for model in models):
        raise InputError(
            "Ray's workers load models by name or directory. Save in-memory models first."
        )


@contextmanager
def connect_to_ray(address: str, **local_resources: Any) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address`. An existing connection is used and kept.

    The address "local" starts a cluster on the loopback address, with `local_resources`.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    if ray.is_initialized():
        yield ray
        return
    logging_options = {"logging_level": "error", "log_to_driver": False}
    with ExitStack() as stack:
        try:
            if address.lower() == "local":
                stack.enter_context(restrict_to_loopback())
                stack.enter_context(disable_api_server())
                ray.init("local", include_dashboard=False, **logging_options, **local_resources)
            else:
                ray.init(address, **logging_options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            cause = summarize_error(error)
            raise InputError(f"Could not connect to Ray at {address}: {cause}") from error
        stack.callback(ray.shutdown)
        yield ray


def run_tasks_on_ray(
    address: str, executor: AuditExecutor, tasks: Sequence[Task]
) -> Iterator[Entry]:
    """Yield entries as they finish. A task gets one GPU if the cluster has any, else one core."""
    with connect_to_ray(address) as ray:
        resources = ray.cluster_resources()
        uses_gpu = executor.config.device != "cpu" and resources.get("GPU", 0) > 0
        max_running_count = max(1, int(resources.get("GPU" if uses_gpu else "CPU", 1)))
        remote_function = ray.remote(
            num_cpus=1, num_gpus=1 if uses_gpu else 0, max_retries=_MAX_RETRIES, max_calls=0
        )(_run_task_on_worker)
        run_id = uuid.uuid4().hex
        executor_refs = [ray.put(executor)]  # Ray does not fetch a reference that is in a list
        pending_tasks = list(tasks)
        running: dict[Any, _RunningTask] = {}  # by result stream
        sample_caches = SampleCaches()
        while pending_tasks or running:
            while len(running) < max_running_count:
                task = _pop_ready_task(pending_tasks, running.values(), sample_caches)
                if task is None:
                    break
                task_caches = {model.id: sample_caches.get(model.id, {}) for model in task.models}
                stream = remote_function.remote(run_id, executor_refs, task, task_caches)
                running[stream] = _RunningTask(task, list(task.jobs))

            [stream], _ = ray.wait(list(running))
            state = running[stream]
            try:
                item = ray.get(next(stream))
            except StopIteration:
                del running[stream]
            except ray.exceptions.RayError as error:
                del running[stream]
                reason = summarize_error(getattr(error, "cause", None) or error)
                for job in state.unfinished_jobs:
                    yield state.task.create_entry(job, status="failed", reason=reason)
            else:
                if isinstance(item, Entry):
                    state.unfinished_jobs = [j for j in state.unfinished_jobs if j.key != item.key]
                    yield item
                else:
                    for model_id, samples in item.items():
                        sample_caches[model_id] = sample_caches.get(model_id, {}) | samples


def _pop_ready_task(
    pending_tasks: list[Task], running: Iterable[_RunningTask], sample_caches: SampleCaches
) -> Task | None:
    """Remove and return the first task none of whose models a running task may be sampling.

    A parent's first pair samples its calibration text, and its other pairs wait for those samples.
    """
    blocked_ids = {
        model.id
        for state in running
        for model in state.task.models
        if not sample_caches.get(model.id)
    }
    for index, task in enumerate(pending_tasks):
        if blocked_ids.isdisjoint(model.id for model in task.models):
            return pending_tasks.pop(index)
    return None


def _run_task_on_worker(
    run_id: str, executor_refs: list[Any], task: Task, sample_caches: SampleCaches
) -> Iterator[Entry | SampleCaches]:
    """Yield the task's entries, and then the parents' samples for other workers to reuse."""
    import ray

    if run_id not in _worker_executors:
        _worker_executors.clear()
        _worker_executors[run_id] = ray.get(executor_refs[0])
    executor = _worker_executors[run_id]
    executor.sample_caches = sample_caches
    yield from executor.run_task(task)
    yield sample_caches
