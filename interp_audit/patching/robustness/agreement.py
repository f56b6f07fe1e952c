"""Whether two models are disrupted by the same pairs, and controls for confounders of that."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from interp_audit.patching.results import (
    Agreement,
    AgreementAtDistance,
    AgreementControls,
    ScalingStep,
)
from interp_audit.patching.robustness.summaries import OperatorScores
from interp_audit.stats import Floats, correlate, is_significant


def compute_agreement(a: OperatorScores, b: OperatorScores) -> Agreement:
    """Correlate the K of two models over pairs, at the end of the text."""
    return Agreement(**_get_pair_fields(a, b), **dict(correlate(a.k, b.k, a.sentences)))


def compute_agreement_by_distance(
    a: OperatorScores, b: OperatorScores
) -> list[AgreementAtDistance]:
    """Correlate the K of two models at each distance from the edit that any pair reaches."""
    correlations = [
        correlate(k_a, k_b, a.sentences)
        for k_a, k_b in zip(a.k_by_distance, b.k_by_distance, strict=True)
    ]
    return [
        AgreementAtDistance(**_get_pair_fields(a, b), **dict(correlation), distance=distance)
        for distance, correlation in enumerate(correlations)
        if correlation.n
    ]


def compute_controls(a: OperatorScores, b: OperatorScores) -> AgreementControls:
    """Test whether tokenization explains the agreement of two models.

    `token_count` is the agreement on the pairs whose token counts match. `token_rank` correlates
    the difference in standardized K with the difference in vocabulary rank.
    """
    has_same_counts = (a.token_counts == b.token_counts).all(-1)
    disagreement = _standardize(a.k) - _standardize(b.k)
    rank_a, rank_b = a.normalized_token_ids, b.normalized_token_ids
    # Equal ids in vocabularies of different sizes give proportional ranks, which is no difference.
    has_same_ids = np.allclose(rank_a * rank_b.sum(), rank_b * rank_a.sum(), rtol=1e-9, atol=0)
    rank_difference = np.zeros_like(rank_a) if has_same_ids else rank_a - rank_b
    return AgreementControls(
        **_get_pair_fields(a, b),
        token_count=correlate(np.where(has_same_counts, a.k, np.nan), b.k, a.sentences),
        token_rank=correlate(disagreement, rank_difference, a.sentences),
    )


def compute_scaling_steps(
    reference: OperatorScores, others: Sequence[OperatorScores], parameter_counts: Mapping[str, int]
) -> list[ScalingStep]:
    """Return the agreement of `others` with `reference` by model size, and mark sign changes."""
    steps: list[ScalingStep] = []
    for other in sorted(others, key=lambda scores: parameter_counts[scores.model]):
        current = compute_agreement(reference, other)
        previous = next((step for step in reversed(steps) if step.r is not None), current)
        changes_sign = (current.r or 0) * (previous.r or 0) < 0
        are_significant = is_significant(current.r_interval) and is_significant(previous.r_interval)
        steps.append(
            ScalingStep(
                **dict(current),
                parameters=parameter_counts[other.model],
                sign_change=changes_sign,
                clear_sign_change=changes_sign and are_significant,
            )
        )
    return steps


def _get_pair_fields(a: OperatorScores, b: OperatorScores) -> dict[str, Any]:
    """Return the fields of `ModelPair`."""
    return {"a": a.model, "b": b.model, "operator": a.operator}


def _standardize(values: Floats) -> Floats:
    """Return the z-scores of `values`, which are NaN if `values` is constant."""
    return (values - values.mean()) / (values.std() if np.ptp(values) else np.nan)
