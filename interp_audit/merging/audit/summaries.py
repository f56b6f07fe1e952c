"""Aggregate one group's merge records over its pairs. Intervals are jackknifes over models."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from interp_audit.merging.audit.group_results import GroupResults, average_defined
from interp_audit.merging.audit.ledger_schema import GroupPlan, PairPlan
from interp_audit.merging.audit.predictor_tests import MIN_TESTABLE_SEED_COUNT
from interp_audit.merging.audit.results import (
    NAIVE_METHOD,
    Coverage,
    GroupSummary,
    MergeRecord,
    MethodComparison,
    MethodSummary,
    PairRecord,
)
from interp_audit.merging.recipe import Recipe
from interp_audit.stats import compute_jackknife_interval, compute_spearman

PairNames = tuple[str, str]
PairValues = dict[PairNames, float]


@dataclass(frozen=True)
class GroupSummarizer:
    results: GroupResults

    @property
    def plan(self) -> GroupPlan:
        return self.results.plan

    @cached_property
    def merge_records(self) -> list[MergeRecord]:
        return list(self.results.iterate_merge_records())

    @cached_property
    def pair_records(self) -> list[PairRecord]:
        return list(map(self._build_pair_record, self.plan.pairs))

    @cached_property
    def _evaluated_records(self) -> dict[str, dict[PairNames, MergeRecord]]:
        """The records that have metrics, by method in the plan's order, and then by pair."""
        by_method: dict[str, dict[PairNames, MergeRecord]] = {m: {} for m in self.plan.methods}
        for record in self.merge_records:
            if record.is_evaluated:
                by_method[record.method][record.a, record.b] = record
        return {method: records for method, records in by_method.items() if records}

    @cached_property
    def _alignment_methods(self) -> list[str]:
        """The planned methods that have an M1 alias; if there are none, all that align."""
        recipes = {method: Recipe.parse(method) for method in self.plan.methods}
        aligning = [m for m, recipe in recipes.items() if recipe.aligner or recipe.vocabulary]
        return [method for method in aligning if recipes[method].is_m1_alias] or aligning

    def summarize_methods(self) -> Iterator[MethodSummary]:
        """Yield the means over pairs of each method that has any result."""
        for method, records_by_pair in self._evaluated_records.items():
            records = list(records_by_pair.values())
            loss_records = [record for record in records if not record.marked]
            accuracy_records = [record for record in records if not record.accuracy_marked]
            delta_floors = _collect_values(loss_records, lambda record: record.delta_floor)
            rescues = _collect_values(loss_records, lambda record: record.rescue)
            barriers = _collect_values(loss_records, lambda record: record.barrier)
            accuracies = _collect_values(accuracy_records, lambda record: record.accuracy)
            margins = _collect_values(accuracy_records, lambda record: record.margin_retained)
            imbalances = _collect_values(records, lambda record: record.imbalance)
            gains = self._compute_likelihood_gains(method, NAIVE_METHOD)
            yield MethodSummary(
                group=self.plan.name,
                method=method,
                n=len(delta_floors),
                unit=self.plan.unit,
                mean_loss=average_defined(record.loss for record in loss_records),
                **compute_jackknife_interval("mean_delta_floor", delta_floors),
                median_delta_floor=median(delta_floors.values()) if delta_floors else None,
                best_delta_floor=min(delta_floors.values(), default=None),
                worst_delta_floor=max(delta_floors.values(), default=None),
                beats_naive=sum(gain > 0 for gain in gains.values()) if gains else None,
                **compute_jackknife_interval("rescue", rescues),
                **compute_jackknife_interval("accuracy", accuracies),
                **compute_jackknife_interval("margin_retained", margins),
                **compute_jackknife_interval("barrier", barriers),
                worst_imbalance=max(imbalances.values(), default=None),
                control_delta_floor=average_defined(r.control_delta_floor for r in loss_records),
                marked=len(records) - len(loss_records),
                applicable=all(record.status == "done" for record in records),
            )

    def summarize_group(self) -> GroupSummary:
        """Return the group's means, which the scaling trend and the controls compare."""
        plan, pairs = self.plan, self.pair_records
        # The parents' metrics come from the method that covers the most pairs.
        records = max(self._evaluated_records.values(), key=len, default={}).values()
        parent_accuracies = [
            score.accuracy
            for score in self.results.iterate_model_scores()
            if score.own and score.role == "parent" and not score.accuracy_marked
        ]
        picked_rescues = _collect_values(pairs, lambda pair: pair.rescue)
        return GroupSummary(
            group=plan.name,
            varies=plan.varies,
            parameters=plan.models[0].info.parameters,
            n=len(records),
            unit=plan.unit,
            related=sum(pair.relation not in (None, "independent") for pair in pairs),
            floor=average_defined(record.floor for record in records),
            parent_accuracy=average_defined(parent_accuracies),
            better_parent_accuracy=average_defined(record.parent_accuracy for record in records),
            **compute_jackknife_interval("naive_delta_floor", self._get_delta_floors(NAIVE_METHOD)),
            picked_delta_floor=average_defined(pair.delta_floor for pair in pairs),
            **compute_jackknife_interval("picked_rescue", picked_rescues),
            picked_from=", ".join(self._alignment_methods),
            weight_cosine_body=self._average_predictor("weight_cosine_body"),
            cka_mean=self._average_predictor("cka_mean"),
            coord_share_bnd_perm=self._average_predictor("coord_share_bnd_perm"),
        )

    def compare_methods(self, method: str, baseline: str) -> MethodComparison | None:
        """Return the gains of `method` over `baseline`, or None if they share no unmarked pair."""
        likelihood_gains = self._compute_likelihood_gains(method, baseline)
        if not likelihood_gains or method == baseline:
            return None
        accuracy_gains = _subtract_by_pair(
            self._get_accuracies(method), self._get_accuracies(baseline)
        )
        paired_gains = {
            pair: (gain, accuracy_gains[pair])
            for pair, gain in likelihood_gains.items()
            if pair in accuracy_gains
        }
        return MethodComparison(
            group=self.plan.name,
            method=method,
            against=baseline,
            n=len(likelihood_gains),
            **compute_jackknife_interval("likelihood_gain", likelihood_gains),
            **compute_jackknife_interval("accuracy_gain", accuracy_gains),
            **compute_jackknife_interval(
                "spearman",
                paired_gains,
                statistic=lambda gains: compute_spearman(*gains.T),
                limit=1,
                min_seed_count=MIN_TESTABLE_SEED_COUNT,
            ),
        )

    def count_jobs(self) -> Iterator[Coverage]:
        """Yield the job counts by status of the parents, predictors, each method and the curves."""
        plan, all_entries = self.plan, self.results.entries
        keys_by_category = {
            "parents": [key for model in plan.evaluated_models for key in model.scores.values()],
            "predictors": [pair.key for pair in plan.pairs if pair.key],
        }
        for method in plan.methods:
            keys_by_category[method] = [p.merges[method] for p in plan.pairs if method in p.merges]
        keys_by_category["curves"] = [key for pair in plan.pairs for key in pair.curves.values()]
        for category, keys in keys_by_category.items():
            rejections = [pair.refused[category] for pair in plan.pairs if category in pair.refused]
            if not keys and not rejections:
                continue
            entries = [all_entries[key] for key in keys if key in all_entries]
            status_counts = Counter(entry.status for entry in entries)
            reasons = [entry.reason for entry in entries if entry.reason] + rejections
            yield Coverage(
                group=plan.name,
                cells=category,
                planned=len(keys) + len(rejections),
                done=status_counts["done"],
                failed=status_counts["failed"],
                not_applicable=status_counts["not applicable"] + len(rejections),
                waiting=len(keys) - len(entries),
                reason=reasons[0] if reasons else None,
            )

    def _build_pair_record(self, pair: PairPlan) -> PairRecord:
        entry = self.results.entries.get(pair.key or "")
        best = self._select_best_aligned_merge(pair)
        return PairRecord(
            group=self.plan.name,
            a=pair.a,
            b=pair.b,
            relation=entry.relation if entry else None,
            predictors=entry.predictors if entry else {},
            picked=best.method if best else None,
            rescue=best.rescue if best else None,
            delta_floor=best.delta_floor if best else None,
        )

    def _select_best_aligned_merge(self, pair: PairPlan) -> MergeRecord | None:
        """Return the aligned merge with the lowest Δfloor, or None while any is missing."""
        candidates = []
        for method in self._alignment_methods:
            if method in pair.refused:
                continue
            record = self._evaluated_records.get(method, {}).get((pair.a, pair.b))
            if record is None:
                return None
            if record.delta_floor is not None and not record.marked:
                candidates.append(record)
        return min(candidates, key=lambda record: record.delta_floor or 0, default=None)

    def _average_predictor(self, name: str) -> float | None:
        return average_defined(pair.predictors.get(name) for pair in self.pair_records)

    def _get_delta_floors(self, method: str) -> PairValues:
        """Return the Δfloor of `method` for each pair without a marked language."""
        records = self._evaluated_records.get(method, {}).values()
        return _collect_values(records, lambda r: None if r.marked else r.delta_floor)

    def _get_accuracies(self, method: str) -> PairValues:
        """Return the accuracy of `method` for each pair without a marked language."""
        records = self._evaluated_records.get(method, {}).values()
        return _collect_values(records, lambda r: None if r.accuracy_marked else r.accuracy)

    def _compute_likelihood_gains(self, method: str, baseline: str) -> PairValues:
        """Return by how much the Δfloor of `method` is below that of `baseline`, for each pair."""
        return _subtract_by_pair(self._get_delta_floors(baseline), self._get_delta_floors(method))


def _collect_values[T: (MergeRecord, PairRecord)](
    records: Iterable[T], get_value: Callable[[T], float | None]
) -> PairValues:
    """Return the value of each record by pair, omitting those that are None."""
    values = {(record.a, record.b): get_value(record) for record in records}
    return {pair: value for pair, value in values.items() if value is not None}


def _subtract_by_pair(first: PairValues, second: PairValues) -> PairValues:
    """Return `first` minus `second`, for the pairs that both have."""
    return {pair: value - second[pair] for pair, value in first.items() if pair in second}
