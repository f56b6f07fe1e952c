"""How each pair's edit changes one model's prediction: K, KL divergence and top-1 flips.

K = ln 2 − (H_modified − H_original), where H is the entropy of the next-token distribution.
Each text is run once, and read at its end and after every word from the edit on.
"""

from collections.abc import Mapping, Sequence
from itertools import batched
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from interp_audit.data.sources import Pair
from interp_audit.hooks.interventions import Run
from interp_audit.hooks.model import HookedTransformer
from interp_audit.hooks.readouts import entropy, kl_divergence
from interp_audit.inference.rounding_error import Metrics, measure_rounding_noise, subsample_evenly
from interp_audit.patching.results import LN2
from interp_audit.patching.token_alignment import (
    AlignedPair,
    PositionPair,
    align_pairs,
    compute_unk_rate,
)
from interp_audit.progress import show_progress
from interp_audit.records import ModelInfo, Record

MAX_WORD_DISTANCE = 12  # the greatest distance from the edit at which K is read
_PAIR_CHUNK_SIZE = 256
_SUBSAMPLE_PAIR_COUNT = 16  # pairs on which the rounding noise is measured


class PairScore(Record):
    k: float
    kl: float  # KL(original ‖ modified)
    flipped: bool  # whether the top-1 token changes
    k_by_distance: list[float | None]
    token_counts: tuple[int, int]
    token_rank: float  # the mean id of the modified span's tokens, over the vocabulary size
    same_tokens: bool  # whether both texts give the same token ids


class RobustnessScores(Record):
    info: ModelInfo
    unk_rate: float
    pairs: list[PairScore]


class _PredictionChange(NamedTuple):
    entropy_decrease: float
    kl: float
    top1_flip: float  # 1 or 0


def score_pairs(model: HookedTransformer, pairs: Sequence[Pair]) -> RobustnessScores:
    """Return the scores of `model` on each of `pairs`, in order."""
    aligned_pairs = align_pairs(pairs, model.tokens)
    # Pairs with the same original are adjacent, so that they share its forward pass.
    sorted_indices = sorted(range(len(pairs)), key=lambda index: pairs[index].original)
    scores_by_index: dict[int, PairScore] = {}
    with show_progress(f"Scoring {model.name}", len(pairs)) as progress_callback:
        for indices in batched(sorted_indices, _PAIR_CHUNK_SIZE, strict=False):
            chunk_scores = _score_chunk(model, [aligned_pairs[index] for index in indices])
            scores_by_index.update(zip(indices, chunk_scores, strict=True))
            progress_callback(len(indices))

    def compute_subsample_effects() -> Metrics:
        scores = _score_chunk(model, subsample_evenly(aligned_pairs, _SUBSAMPLE_PAIR_COUNT))
        return {"K − ln 2": np.array([score.k - LN2 for score in scores])}

    return RobustnessScores(
        info=measure_rounding_noise(model, compute_subsample_effects),
        unk_rate=compute_unk_rate(aligned_pairs, model.tokens),
        pairs=[scores_by_index[index] for index in range(len(pairs))],
    )


def _score_chunk(model: HookedTransformer, pairs: list[AlignedPair]) -> list[PairScore]:
    """Score `pairs` in one engine call, reading each text at its end and at its word ends."""
    word_ends_by_pair = [pair.find_word_ends(MAX_WORD_DISTANCE) for pair in pairs]
    reads_by_pair = [
        list(dict.fromkeys([pair.last_positions, *filter(None, word_ends)]))
        for pair, word_ends in zip(pairs, word_ends_by_pair, strict=True)
    ]
    original_runs, modified_runs = [], []
    for pair, reads in zip(pairs, reads_by_pair, strict=True):
        original_positions, modified_positions = zip(*reads, strict=True)
        original_runs.append(Run(pair.original.ids, original_positions))
        modified_runs.append(Run(pair.modified.ids, modified_positions))
    hidden_states = torch.stack(model.engine.capture(original_runs + modified_runs).chunk(2), dim=1)
    rows = iter(model.engine.unembed(hidden_states, _compare_predictions).tolist())
    vocabulary_size = len(model.tokenizer)
    scores = []
    for pair, word_ends, reads in zip(pairs, word_ends_by_pair, reads_by_pair, strict=True):
        changes = {read: _PredictionChange(*next(rows)) for read in reads}
        if pair.has_same_tokens:  # rounding error must not count as an effect
            changes = dict.fromkeys(reads, _PredictionChange(0.0, 0.0, 0.0))
        scores.append(_build_pair_score(pair, word_ends, changes, vocabulary_size))
    return scores


def _build_pair_score(
    pair: AlignedPair,
    word_ends: Sequence[PositionPair | None],
    changes: Mapping[PositionPair, _PredictionChange],
    vocabulary_size: int,
) -> PairScore:
    """Build the score of `pair` from the `changes` at its last token and at its `word_ends`."""
    final_change = changes[pair.last_positions]
    edited_ids = [pair.modified.ids[index] for index in pair.get_edited_span(pair.modified)]
    return PairScore(
        k=LN2 + final_change.entropy_decrease,
        kl=final_change.kl,
        flipped=bool(final_change.top1_flip),
        k_by_distance=[
            None if end is None else LN2 + changes[end].entropy_decrease for end in word_ends
        ],
        token_counts=(len(pair.original.ids), len(pair.modified.ids)),
        token_rank=fmean(edited_ids) / vocabulary_size,
        same_tokens=pair.has_same_tokens,
    )


def _compare_predictions(log_probs: Tensor) -> Tensor:
    """Reduce `log_probs` [reads, 2, d_vocab] to the fields of `_PredictionChange` [reads, 3]."""
    entropies = entropy(log_probs)
    entropy_decrease = entropies[:, 0] - entropies[:, 1]
    top1_ids = log_probs.max(-1).indices
    is_flipped = top1_ids[:, 0] != top1_ids[:, 1]
    kl = kl_divergence(log_probs[:, 0], log_probs[:, 1])
    return torch.stack([entropy_decrease, kl, is_flipped.to(entropy_decrease)], -1)
