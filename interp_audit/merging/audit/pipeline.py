"""Run an audit: resolve its inputs, plan its jobs, and compute those that its ledger lacks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from interp_audit.data.schemas.registry import ColumnNames
from interp_audit.errors import InputError
from interp_audit.merging.audit.audit_config import AuditConfig
from interp_audit.merging.audit.config import GroupConfig
from interp_audit.merging.audit.executor import AuditExecutor
from interp_audit.merging.audit.input_resolver import AuditInputResolver
from interp_audit.merging.audit.jobs import Task
from interp_audit.merging.audit.ledger import Ledger
from interp_audit.merging.audit.ledger_schema import Entry, GroupPlan, Plan
from interp_audit.merging.audit.planner import Group, GroupPlanner
from interp_audit.merging.audit.ray_executor import run_tasks_on_ray
from interp_audit.models.devices import DeviceConfig
from interp_audit.outputs.reservation import Output
from interp_audit.progress import show_progress
from interp_audit.records import DataInfo, Provenance


@dataclass(frozen=True)
class AuditRun:
    ledger: Ledger
    reused_count: int  # planned merges that the ledger already had


def run_audit(
    group_configs: Mapping[str, GroupConfig],
    config: AuditConfig,
    *,
    n: int | None,
    column: ColumnNames,
    output: Output | None,
) -> AuditRun:
    """Compute the missing jobs into the ledger in `output`, or else into one in memory.

    `n` and `column` select the rows and the text column of the data. All inputs are validated
    before anything is written.
    """
    device_config = config.driver_device_config
    resolver = AuditInputResolver(device_config, n, column, is_remote=bool(config.ray_address))
    with show_progress("Checking the models and the data"):
        planners = [GroupPlanner(group, config) for group in resolver.resolve_groups(group_configs)]
        group_plans, tasks = [], []
        for planner in planners:
            group_plan, group_tasks = planner.build_plan()
            _validate_has_merges(group_plan)
            group_plans.append(group_plan)
            tasks += group_tasks
        plan = _build_audit_plan(group_plans, config, resolver)
        for planner in planners:
            planner.tokenize_datasets()
            if not config.ray_address:
                _validate_free_memory(planner.group, device_config)

    ledger = _open_ledger(output)
    pairs = [pair for group_plan in group_plans for pair in group_plan.pairs]
    reused_count = sum(ledger.has_result(key) for pair in pairs for key in pair.merges.values())
    ledger.add(plan)
    pending_tasks = list(_select_pending_tasks(tasks, ledger))
    executor = AuditExecutor(config, resolver.evaluation_datasets, resolver.calibration_datasets)
    job_count = sum(len(task.jobs) for task in pending_tasks)
    with show_progress("Auditing", job_count) as advance_progress:
        for entry in _run_tasks(pending_tasks, executor, config.ray_address):
            ledger.add(entry)
            advance_progress(1)
    return AuditRun(ledger, reused_count)


def _validate_has_merges(group_plan: GroupPlan) -> None:
    """If no method applies to any pair, raise the reason of the first pair's first method."""
    if not any(pair.merges for pair in group_plan.pairs):
        raise InputError(next(iter(group_plan.pairs[0].refused.values())))


def _validate_free_memory(group: Group, device_config: DeviceConfig) -> None:
    """Raise unless the group's most demanding method fits in memory for its largest parent."""
    copy_count = max(recipe.estimate_model_copies(2) for recipe in group.recipes)
    largest = max(group.parents, key=lambda parent: parent.info.parameters)
    device_config.validate_free_memory(
        f"An audit of {largest.name}",
        copy_count * largest.info.parameters,
        "Use a device with more memory, or run merge with an elementwise method and then eval",
    )


def _build_audit_plan(
    group_plans: Sequence[GroupPlan], config: AuditConfig, resolver: AuditInputResolver
) -> Plan:
    """Return the ledger's plan line: `group_plans` with the settings, provenance and notes."""
    data_by_fingerprint = {
        corpus.data.fingerprint: corpus.data for group in group_plans for corpus in group.corpora
    }
    return Plan(
        groups=list(group_plans),
        settings=dict(config.merge_settings) | {"points": config.point_count},
        provenance=Provenance(
            models={model.name: model.info for model in resolver.models.values()},
            data=DataInfo.from_parts(list(data_by_fingerprint.values())),
            seed=config.merge_settings.seed,
        ),
        notes=list(dict.fromkeys(resolver.notes)),
    )


def _open_ledger(output: Output | None) -> Ledger:
    """Open or create the ledger in `output`. Without an output, return one in memory."""
    if output is None:
        return Ledger()
    if not output.kind.can_resume(output.path):
        output.write_files({})  # removes the previous run, which must not stay beside the ledger
    return Ledger.open_for_append(output.path)


def _select_pending_tasks(tasks: Iterable[Task], ledger: Ledger) -> Iterator[Task]:
    """Yield `tasks` without the jobs that `ledger` or an earlier task already has."""
    scheduled_keys: set[str] = set()
    for task in tasks:
        jobs = [
            job
            for job in task.jobs
            if job.key not in scheduled_keys and not ledger.has_result(job.key)
        ]
        scheduled_keys |= {job.key for job in jobs}
        if jobs:
            yield replace(task, jobs=jobs)


def _run_tasks(
    tasks: Sequence[Task], executor: AuditExecutor, ray_address: str | None
) -> Iterator[Entry]:
    """Yield one ledger entry per job, computed on Ray or in this process."""
    if ray_address and tasks:
        return run_tasks_on_ray(ray_address, executor, tasks)
    return (entry for task in tasks for entry in executor.run_task(task))
