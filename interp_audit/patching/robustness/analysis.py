"""Build the robustness result from each model's scores. Operators are never pooled."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from itertools import combinations
from statistics import fmean

from interp_audit.data.sources import Pair
from interp_audit.patching.results import LN2, ModelScores, Robustness, ScalingStep, TextPair
from interp_audit.patching.robustness.agreement import (
    compute_agreement,
    compute_agreement_by_distance,
    compute_controls,
    compute_scaling_steps,
)
from interp_audit.patching.robustness.scores import RobustnessScores
from interp_audit.patching.robustness.summaries import OperatorScores
from interp_audit.records import Provenance


def analyze_robustness[Result: Robustness](
    result_type: type[Result],
    pairs: Sequence[Pair],
    scores_by_model: Mapping[str, RobustnessScores],
    *,
    cached_models: Collection[str],
    reference: str,
    provenance: Provenance,
    notes: list[str],
) -> Result:
    """Return a `result_type` with each model's summaries and the agreement of each two models."""
    parameter_counts = {name: scores.info.parameters for name, scores in scores_by_model.items()}
    operator_scores: list[OperatorScores] = []
    model_pairs: list[tuple[OperatorScores, OperatorScores]] = []
    scaling_steps: list[ScalingStep] = []
    for operator in dict.fromkeys(pair.operator for pair in pairs):
        by_model = _filter_by_operator(pairs, scores_by_model, operator, provenance.seed)
        operator_scores += by_model.values()
        model_pairs += combinations(by_model.values(), 2)
        others = [scores for name, scores in by_model.items() if name != reference]
        scaling_steps += compute_scaling_steps(by_model[reference], others, parameter_counts)
    return result_type(
        provenance=provenance,
        notes=notes,
        pairs=[TextPair(**asdict(pair)) for pair in pairs],
        models=[
            _build_model_scores(name, scores, is_cached=name in cached_models)
            for name, scores in scores_by_model.items()
        ],
        summary=[scores.summarize() for scores in operator_scores],
        by_distance=[row for scores in operator_scores for row in scores.summarize_by_distance()],
        agreement=[compute_agreement(a, b) for a, b in model_pairs],
        agreement_by_distance=[
            row for a, b in model_pairs for row in compute_agreement_by_distance(a, b)
        ],
        controls=[compute_controls(a, b) for a, b in model_pairs],
        scaling=scaling_steps,
    )


def _build_model_scores(name: str, scores: RobustnessScores, is_cached: bool) -> ModelScores:
    """Transpose the per-pair `scores` of the model `name` into one list per metric."""
    return ModelScores(
        model=name,
        reused=is_cached,
        unk_rate=scores.unk_rate,
        sharpened=fmean(pair.k > LN2 for pair in scores.pairs),
        k=[pair.k for pair in scores.pairs],
        kl=[pair.kl for pair in scores.pairs],
        flipped=[pair.flipped for pair in scores.pairs],
        k_by_distance=[pair.k_by_distance for pair in scores.pairs],
        token_counts=[pair.token_counts for pair in scores.pairs],
        token_rank=[pair.token_rank for pair in scores.pairs],
    )


def _filter_by_operator(
    pairs: Sequence[Pair], scores_by_model: Mapping[str, RobustnessScores], operator: str, seed: int
) -> dict[str, OperatorScores]:
    """Return each model's scores on those of `pairs` that `operator` produced."""
    indices = [index for index, pair in enumerate(pairs) if pair.operator == operator]
    sentences = [pairs[index].original for index in indices]
    return {
        name: OperatorScores(
            model=name,
            operator=operator,
            scores=[scores.pairs[index] for index in indices],
            sentences=sentences,
            seed=seed,
        )
        for name, scores in scores_by_model.items()
    }
