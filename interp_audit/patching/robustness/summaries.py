"""One model's scores under one operator, as arrays and as means with confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from interp_audit.patching.results import LN2, DistanceSummary, OperatorSummary
from interp_audit.patching.robustness.scores import MAX_WORD_DISTANCE, PairScore
from interp_audit.stats import Floats, Resampler, estimate_proportion, summarize_bootstrap


@dataclass(frozen=True)
class OperatorScores:
    model: str
    operator: str
    scores: Sequence[PairScore]
    sentences: Sequence[str]  # the original of each pair, which is its bootstrap cluster
    seed: int

    @cached_property
    def k(self) -> Floats:
        return np.array([score.k for score in self.scores], float)

    @cached_property
    def token_counts(self) -> Floats:
        """[pair, 2], for the original and the modified text."""
        return np.array([score.token_counts for score in self.scores], float)

    @cached_property
    def normalized_token_ids(self) -> Floats:
        """The mean token id of each modified span over `d_vocab`: a proxy for rarity."""
        return np.array([score.token_rank for score in self.scores], float)

    @cached_property
    def k_by_distance(self) -> Floats:
        """[distance, pair], with NaN where a pair has no word at that distance."""
        padding = [None] * MAX_WORD_DISTANCE
        rows = [(score.k_by_distance + padding)[: MAX_WORD_DISTANCE + 1] for score in self.scores]
        return np.array(rows, float).T

    def summarize(self) -> OperatorSummary:
        """Return the mean K and KL, and the rates of sharpening and flips, at the last token."""
        kl = [score.kl for score in self.scores]
        flips = [score.flipped for score in self.scores]
        resampler = Resampler(self.sentences, self.seed)
        mean_k, mean_kl = resampler.resample_means(np.stack([self.k, kl], -1)).T
        return OperatorSummary(
            model=self.model,
            operator=self.operator,
            n=len(self.scores),
            **summarize_bootstrap("mean_k", mean_k),
            **estimate_proportion("sharpened", self.k > LN2, self.sentences),
            **summarize_bootstrap("mean_kl", mean_kl),
            **estimate_proportion("flip_rate", flips, self.sentences),
            same_tokens=sum(score.same_tokens for score in self.scores),
        )

    def summarize_by_distance(self) -> list[DistanceSummary]:
        """Return the mean K and |K − ln 2| at each distance from the edit that any pair reaches."""
        resampler = Resampler(self.sentences, self.seed)
        return [
            DistanceSummary(
                model=self.model,
                operator=self.operator,
                distance=distance,
                n=int(np.isfinite(k).sum()),
                **summarize_bootstrap("mean_k", resampler.resample_nanmeans(k)),
                **summarize_bootstrap("mean_shift", resampler.resample_nanmeans(abs(k - LN2))),
            )
            for distance, k in enumerate(self.k_by_distance)
            if np.isfinite(k).any()
        ]
