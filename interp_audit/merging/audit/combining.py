"""Combine the groups of several ledgers for one report."""

from collections.abc import Sequence

from interp_audit.formatting import make_names_unique
from interp_audit.merging.audit.ledger_schema import GroupPlan, PairPlan


def combine_groups(runs: Sequence[tuple[str, Sequence[GroupPlan]]]) -> list[GroupPlan]:
    """Return the groups of all `runs`, each of which is a run name and its groups.

    Groups with equal names, models, data and settings become one, with the methods of all. Other
    groups whose names collide get their run's name as a prefix.
    """
    pooled: dict[object, tuple[str, GroupPlan]] = {}
    for run_name, groups in runs:
        for group in groups:
            models = tuple((model.name, model.id) for model in group.models)
            key = (group.name, group.conditions, models)
            if key in pooled:
                _, earlier_group = pooled[key]
                group = _pool_group_plans(earlier_group, group)
            pooled[key] = (run_name, group)
    group_names = [group.name for _, group in pooled.values()]
    prefixed_names = [
        f"{run_name}: {group.name}" if group_names.count(group.name) > 1 else group.name
        for run_name, group in pooled.values()
    ]
    return [
        group.model_copy(update={"name": name})
        for name, (_, group) in zip(make_names_unique(prefixed_names), pooled.values(), strict=True)
    ]


def _pool_group_plans(first: GroupPlan, second: GroupPlan) -> GroupPlan:
    """Return `second` with the methods and jobs of `first` added."""
    return second.model_copy(
        update={
            "methods": list(dict.fromkeys(first.methods + second.methods)),
            "pairs": list(map(_pool_pair_plans, first.pairs, second.pairs)),
            "joint": second.joint or first.joint,
        }
    )


def _pool_pair_plans(first: PairPlan, second: PairPlan) -> PairPlan:
    """Return the jobs of both plans. A method that either plan merges is not listed as refused."""
    merges = first.merges | second.merges
    refused = {
        method: reason
        for method, reason in (first.refused | second.refused).items()
        if method not in merges
    }
    curves = first.curves | second.curves
    return second.model_copy(update={"merges": merges, "refused": refused, "curves": curves})
