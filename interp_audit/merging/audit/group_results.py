"""Derive each merge's metrics from ledger entries: Δfloor, rescue, retained margin and barrier."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import log, sqrt
from statistics import fmean
from typing import Any

from interp_audit.merging.audit.ledger_schema import (
    CorpusPlan,
    Entry,
    GroupPlan,
    ModelPlan,
    PairPlan,
    Score,
)
from interp_audit.merging.audit.results import (
    NAIVE_METHOD,
    CurvePoint,
    LanguageScore,
    MergeRecord,
    ModelScore,
)

_CHANCE_ACCURACY = 0.5
# Rescue is undefined unless the naive merge's Δfloor exceeds this fraction of the floor.
_MIN_RELATIVE_DELTA_FLOOR = 0.01


def average_defined(values: Iterable[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if there are none."""
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


@dataclass(frozen=True)
class GroupResults:
    """Looks up the ledger entries of one group. Jobs without an entry are skipped."""

    plan: GroupPlan
    entries: Mapping[str, Entry]

    def iterate_model_scores(self) -> Iterator[ModelScore]:
        """Yield the metrics of each parent and joint model in each language."""
        plan = self.plan
        for model in plan.evaluated_models:
            for corpus in plan.corpora:
                score = self._get_model_score(model, corpus.key)
                if score is None:
                    continue
                floor = self._compute_floor(plan.models, corpus.key)
                loss = score.get_loss(plan.unit)
                units_per_token = 1 if plan.unit == "nats/token" else score.bytes_per_token
                yield ModelScore(
                    group=plan.name,
                    model=model.name,
                    role="parent" if model.corpus else "joint",
                    language=corpus.name,
                    own=model.corpus in (corpus.key, None),
                    unk_rate=score.unk_rate,
                    bytes_per_token=score.bytes_per_token,
                    marked=score.is_loss_marked,
                    loss=loss,
                    uniform=log(model.vocabulary) / units_per_token,
                    delta_floor=None if floor is None else loss - floor,
                    accuracy=score.accuracy,
                    accuracy_marked=score.is_accuracy_marked,
                )

    def iterate_merge_records(self) -> Iterator[MergeRecord]:
        """Yield a record for each pair and method that has an entry or does not apply."""
        for pair in self.plan.pairs:
            for method in self.plan.methods:
                identity = self._get_identity_fields(pair, method)
                if method in pair.refused:
                    reason = pair.refused[method]
                    yield MergeRecord(**identity, status="not applicable", reason=reason)
                elif entry := self.entries.get(pair.merges[method]):
                    metrics = self._compute_merge_metrics(pair, method) if entry.scores else {}
                    yield MergeRecord(
                        **identity,
                        status=entry.status,
                        reason=entry.reason,
                        chosen=entry.chosen,
                        imbalance=entry.imbalance,
                        **metrics,
                    )

    def compute_language_scores(
        self, pair: PairPlan, method: str, of_control: bool = False
    ) -> list[LanguageScore]:
        """Return the metrics of a merge per language, or with `of_control` those of its control."""
        entry = self.entries.get(pair.merges.get(method, ""))
        if entry is None:
            return []
        scores = entry.control if of_control else entry.scores
        parents = self._get_parents(pair)
        rows = []
        for corpus in self.plan.corpora:
            score = scores.get(corpus.key)
            if score is None:
                continue
            loss = score.get_loss(self.plan.unit)
            floor = self._compute_floor(parents, corpus.key)
            parent_accuracy = self._find_best_accuracy(parents, corpus.key)
            row = LanguageScore(
                **self._get_identity_fields(pair, method),
                language=corpus.name,
                anchors=corpus.key == parents[0].corpus,
                unk_rate=score.unk_rate,
                marked=score.is_loss_marked,
                loss=loss,
                uncharged_loss=score.uncharged_nats_per_byte,
                floor=floor,
                delta_floor=None if floor is None else loss - floor,
                accuracy=score.accuracy,
                ties=score.ties,
                accuracy_marked=score.is_accuracy_marked,
                parent_accuracy=parent_accuracy,
                margin_retained=_compute_margin_retained(score.accuracy, parent_accuracy, corpus),
            )
            rows.append(row)
        return rows

    def build_curve(self, pair: PairPlan, method: str) -> list[CurvePoint]:
        """Return a merge's interpolation curve, or no points if any of them is missing.

        Alignment preserves each parent's function, so the ends are the parents' losses. The
        midpoint is the merge.
        """
        entry = self.entries.get(pair.curves.get(method, ""))
        merge_scores = self.compute_language_scores(pair, method)
        dataset_key = self.plan.corpora[0].key
        score_a, score_b = (self._get_model_score(p, dataset_key) for p in self._get_parents(pair))
        if not (entry and entry.status == "done" and merge_scores and score_a and score_b):
            return []
        loss_a, loss_b = score_a.nats_per_token, score_b.nats_per_token
        points = [(0, loss_a), *entry.losses, (0.5, merge_scores[0].loss), (1, loss_b)]
        return [
            CurvePoint(
                **self._get_identity_fields(pair, method),
                share=weight,
                loss=loss,
                above_chord=loss - (1 - weight) * loss_a - weight * loss_b,
            )
            for weight, loss in sorted(points)
        ]

    def _compute_merge_metrics(self, pair: PairPlan, method: str) -> dict[str, Any]:
        """Return the `MergeRecord` fields that aggregate over languages and curve points."""
        rows = self.compute_language_scores(pair, method)
        loss_rows = _select_unmarked(rows)
        accuracy_rows = [row for row in rows if not row.accuracy_marked]
        naive_rows = _select_unmarked(self.compute_language_scores(pair, NAIVE_METHOD))
        control_rows = _select_unmarked(self.compute_language_scores(pair, method, of_control=True))
        curve = self.build_curve(pair, method)
        return {
            "loss": average_defined(row.loss for row in loss_rows.values()),
            "floor": average_defined(row.floor for row in loss_rows.values()),
            "delta_floor": _average_delta_floor(loss_rows),
            "accuracy": average_defined(row.accuracy for row in accuracy_rows),
            "parent_accuracy": average_defined(row.parent_accuracy for row in accuracy_rows),
            "margin_retained": average_defined(row.margin_retained for row in accuracy_rows),
            "rescue": _compute_rescue(loss_rows, naive_rows),
            "barrier": max((point.above_chord for point in curve), default=None),
            "control_delta_floor": _average_delta_floor(control_rows),
            "marked": _join_languages(row for row in rows if row.language not in loss_rows),
            "accuracy_marked": _join_languages(row for row in rows if row.accuracy_marked),
        }

    def _get_identity_fields(self, pair: PairPlan, method: str) -> dict[str, Any]:
        """Return the fields that identify a merge in every table."""
        return {"group": self.plan.name, "a": pair.a, "b": pair.b, "method": method}

    def _get_parents(self, pair: PairPlan) -> list[ModelPlan]:
        models_by_name = {model.name: model for model in self.plan.models}
        return [models_by_name[pair.a], models_by_name[pair.b]]

    def _get_model_score(self, model: ModelPlan, dataset_key: str) -> Score | None:
        entry = self.entries.get(model.scores[dataset_key])
        return entry.scores.get(dataset_key) if entry else None

    def _get_native_scores(self, models: Iterable[ModelPlan], dataset_key: str) -> list[Score]:
        """Return the scores of the `models` whose language is the dataset's: all, or none."""
        native_models = [model for model in models if model.corpus == dataset_key]
        scores = [self._get_model_score(model, dataset_key) for model in native_models]
        available = [score for score in scores if score is not None]
        return available if len(available) == len(scores) else []

    def _compute_floor(self, models: Iterable[ModelPlan], dataset_key: str) -> float | None:
        """Return the lowest unmarked loss among the `models` whose language is the dataset's."""
        scores = self._get_native_scores(models, dataset_key)
        losses = [score.get_loss(self.plan.unit) for score in scores if not score.is_loss_marked]
        return min(losses, default=None)

    def _find_best_accuracy(self, models: Iterable[ModelPlan], dataset_key: str) -> float | None:
        """Return the best unmarked accuracy among the `models` whose language is the dataset's."""
        accuracies = [
            score.accuracy
            for score in self._get_native_scores(models, dataset_key)
            if score.accuracy is not None and not score.is_accuracy_marked
        ]
        return max(accuracies, default=None)


def _select_unmarked(rows: Iterable[LanguageScore]) -> dict[str, LanguageScore]:
    """Return the rows that have an unmarked loss and a floor, by language."""
    return {row.language: row for row in rows if not row.marked and row.floor is not None}


def _average_delta_floor(rows: Mapping[str, LanguageScore]) -> float | None:
    return average_defined(row.delta_floor for row in rows.values())


def _join_languages(rows: Iterable[LanguageScore]) -> str | None:
    return ", ".join(row.language for row in rows) or None


def _compute_margin_retained(
    accuracy: float | None, parent_accuracy: float | None, corpus: CorpusPlan
) -> float | None:
    """Return the merge's margin over chance as a fraction of the parent's, if that is reliable."""
    if corpus.minimal_pairs is None or accuracy is None or parent_accuracy is None:
        return None
    parent_margin = parent_accuracy - _CHANCE_ACCURACY
    two_standard_errors = 1 / sqrt(corpus.minimal_pairs.n)
    if parent_margin <= two_standard_errors:
        return None
    return (accuracy - _CHANCE_ACCURACY) / parent_margin


def _compute_rescue(
    rows: Mapping[str, LanguageScore], naive_rows: Mapping[str, LanguageScore]
) -> float | None:
    """Return 1 − Δfloor / the naive merge's Δfloor, if both cover the same languages."""
    if rows.keys() != naive_rows.keys():
        return None
    delta_floor = _average_delta_floor(rows)
    naive_delta_floor = _average_delta_floor(naive_rows)
    floor = average_defined(row.floor for row in rows.values())
    if delta_floor is None or naive_delta_floor is None or floor is None:
        return None
    if naive_delta_floor <= _MIN_RELATIVE_DELTA_FLOOR * floor:
        return None
    return 1 - delta_floor / naive_delta_floor
