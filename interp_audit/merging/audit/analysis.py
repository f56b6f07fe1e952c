"""Compute all tables of an audit from ledger entries. No model is loaded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from interp_audit.merging.audit.group_results import GroupResults
from interp_audit.merging.audit.ledger_schema import Entry, GroupPlan
from interp_audit.merging.audit.predictor_tests import (
    PairGrid,
    apply_fdr_correction,
    compute_rank_correlations,
    run_seed_holdout_tests,
    run_size_holdout_tests,
)
from interp_audit.merging.audit.results import (
    NAIVE_METHOD,
    AuditAnalysis,
    PairRecord,
    PredictorTest,
)
from interp_audit.merging.audit.summaries import GroupSummarizer
from interp_audit.merging.recipe import Recipe

_MULTILINGUAL_GROUP_NAME = "language pairs"
_OUTCOME_GETTERS: dict[str, Callable[[PairRecord], float | None]] = {
    "rescue": lambda pair: pair.rescue,
    "delta_floor": lambda pair: pair.delta_floor,
}


def analyze_audit(
    plans: Sequence[GroupPlan], entries: Mapping[str, Entry], seed: int
) -> AuditAnalysis:
    """Return the tables of the groups in `plans`. `seed` seeds the permutation tests."""
    groups = [GroupSummarizer(GroupResults(plan, entries)) for plan in plans]
    language_scores, curve_points, naive_comparisons, repair_comparisons = [], [], [], []
    for group in groups:
        for pair in group.plan.pairs:
            for method in group.plan.methods:
                if group.plan.unit == "nats/byte":
                    language_scores += group.results.compute_language_scores(pair, method)
                curve_points += group.results.build_curve(pair, method)
        for method in group.plan.methods:
            naive_comparisons.append(group.compare_methods(method, NAIVE_METHOD))
            recipe = Recipe.parse(method)
            if recipe.correction == "repair":
                without_repair = str(replace(recipe, correction=""))
                repair_comparisons.append(group.compare_methods(method, without_repair))
    return AuditAnalysis(
        records=[record for group in groups for record in group.merge_records],
        summary=[summary for group in groups for summary in group.summarize_methods()],
        groups=[group.summarize_group() for group in groups],
        models=[score for group in groups for score in group.results.iterate_model_scores()],
        languages=language_scores,
        curves=curve_points,
        pairs=[pair for group in groups for pair in group.pair_records],
        gains=[comparison for comparison in naive_comparisons if comparison],
        repair=[comparison for comparison in repair_comparisons if comparison],
        predictors=apply_fdr_correction(list(_run_predictor_tests(groups, seed))),
        coverage=[coverage for group in groups for coverage in group.count_jobs()],
    )


def _run_predictor_tests(groups: Sequence[GroupSummarizer], seed: int) -> Iterator[PredictorTest]:
    """Test each predictor against each outcome, within groups and across model sizes.

    Multilingual groups have too few pairs for a test, so they are pooled and only correlated.
    """
    seed_groups = [group for group in groups if group.plan.unit == "nats/token"]
    multilingual_pairs = [
        pair for group in groups if group.plan.unit != "nats/token" for pair in group.pair_records
    ]
    for outcome in _OUTCOME_GETTERS:
        # One grid per size, since otherwise a model could be both fitted on and held out.
        grids_by_size: dict[int, PairGrid] = {}
        for group in seed_groups:
            grid = _build_pair_grid(group.plan.name, outcome, group.pair_records)
            yield from run_seed_holdout_tests(grid, seed)
            if not group.plan.varies:
                grids_by_size.setdefault(group.plan.models[0].info.parameters, grid)
        yield from run_size_holdout_tests(list(grids_by_size.values()), seed)
        multilingual_grid = _build_pair_grid(_MULTILINGUAL_GROUP_NAME, outcome, multilingual_pairs)
        yield from compute_rank_correlations(multilingual_grid)


def _build_pair_grid(group_name: str, outcome: str, pairs: Sequence[PairRecord]) -> PairGrid:
    """Return the `pairs` that have `outcome`, with the predictors that are defined for them all."""
    get_outcome = _OUTCOME_GETTERS[outcome]
    pairs = [pair for pair in pairs if pair.predictors and get_outcome(pair) is not None]
    predictor_names = list(pairs[0].predictors) if pairs else []
    columns = {
        name: np.array([pair.predictors.get(name) for pair in pairs], float)
        for name in predictor_names
    }
    return PairGrid(
        group=group_name,
        outcome=outcome,
        pairs=[(pair.a, pair.b) for pair in pairs],
        predictors={name: column for name, column in columns.items() if np.isfinite(column).all()},
        values=np.array([get_outcome(pair) for pair in pairs]),
    )
