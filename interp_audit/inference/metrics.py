"""Likelihood and accuracy of a dataset, with confidence intervals over its rows."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import computed_field

from interp_audit.data.row_types import Example, MinimalPair, MultipleChoice
from interp_audit.inference.scoring import SequenceLosses
from interp_audit.inference.sequences import TokenSequence
from interp_audit.records import Interval, Record
from interp_audit.stats import Floats, Resampler, estimate_proportion, summarize_bootstrap

_UNIFORM_NATS_PER_BYTE = math.log(256)
_MAX_EXPONENT = math.log(sys.float_info.max)
_MAX_CLUSTER_COUNT = 10_000  # with more rows, the bootstrap draws interleaved clusters of rows


class Likelihood(Record):
    n: int
    tokens: int
    bytes: int
    nats_per_token: float
    nats_per_token_interval: Interval
    nats_per_byte: float  # includes a penalty for each byte of an unknown token
    nats_per_byte_interval: Interval
    uncharged_nats_per_byte: float  # without that penalty
    token_accuracy: float
    token_accuracy_interval: Interval
    unk_rate: float


class Perplexity(Likelihood):
    """Computes the perplexity from the loss, so that results stored without it have it too."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def perplexity(self) -> float | None:
        return math.exp(self.nats_per_token) if self.nats_per_token < _MAX_EXPONENT else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def perplexity_interval(self) -> Interval:
        bounds = self.nats_per_token_interval
        if bounds is None or bounds[1] >= _MAX_EXPONENT:
            return None
        return math.exp(bounds[0]), math.exp(bounds[1])


class Accuracy(Record):
    n: int
    accuracy: float  # a tie counts 0.5
    accuracy_interval: Interval
    ties: int


@dataclass(frozen=True)
class RowScores:
    """Arrays with one entry per dataset row, each summed over the row's sequences."""

    nll: Floats
    correct_counts: Floats
    token_counts: Floats
    byte_counts: Floats
    unknown_counts: Floats
    unknown_byte_counts: Floats

    @classmethod
    def from_losses(cls, sequences: Sequence[TokenSequence], losses: SequenceLosses) -> RowScores:
        """Sum the `losses` and counts of `sequences` by row, in order of `row_index`."""
        _, rows = np.unique([sequence.row_index for sequence in sequences], return_inverse=True)

        def sum_by_row(values: Floats | list[int]) -> Floats:
            return np.bincount(rows, values).astype(float)

        return cls(
            nll=sum_by_row(losses.nll),
            correct_counts=sum_by_row(losses.correct_counts),
            token_counts=sum_by_row([sequence.target_count for sequence in sequences]),
            byte_counts=sum_by_row([sequence.byte_count for sequence in sequences]),
            unknown_counts=sum_by_row([sequence.unknown_count for sequence in sequences]),
            unknown_byte_counts=sum_by_row([sequence.unknown_byte_count for sequence in sequences]),
        )

    @property
    def nats_per_token(self) -> float:
        return self.nll.sum() / self.token_counts.sum()

    @property
    def penalized_nll(self) -> Floats:
        """`nll`, plus ln 256 for each byte of text that an unknown token replaces."""
        return self.nll + _UNIFORM_NATS_PER_BYTE * self.unknown_byte_counts

    @property
    def nats_per_byte(self) -> float:
        return self.penalized_nll.sum() / self.byte_counts.sum()

    @property
    def unpenalized_nats_per_byte(self) -> float:
        return self.nll.sum() / self.byte_counts.sum()

    @property
    def bytes_per_token(self) -> float:
        return self.byte_counts.sum() / self.token_counts.sum()

    @property
    def unk_rate(self) -> float:
        return self.unknown_counts.sum() / self.token_counts.sum()

    def bootstrap_ratio(self, numerator: Floats, denominator: Floats, seed: int) -> Floats:
        """Return sum(`numerator`) / sum(`denominator`) for the sample and each draw of its rows.

        Calls with the same `seed` use the same draws, so their results are paired.
        """
        resampler = Resampler((np.arange(len(numerator)) % _MAX_CLUSTER_COUNT).tolist(), seed)
        sums = resampler.resample_sums(np.stack([numerator, denominator], -1))
        return sums[:, 0] / sums[:, 1]

    def summarize_likelihood(self, seed: int) -> Likelihood:
        """Return the corpus-level loss and token accuracy, with bootstrap intervals."""
        nats_per_token = self.bootstrap_ratio(self.nll, self.token_counts, seed)
        nats_per_byte = self.bootstrap_ratio(self.penalized_nll, self.byte_counts, seed)
        token_accuracy = self.bootstrap_ratio(self.correct_counts, self.token_counts, seed)
        return Likelihood(
            n=len(self.nll),
            tokens=int(self.token_counts.sum()),
            bytes=int(self.byte_counts.sum()),
            **summarize_bootstrap("nats_per_token", nats_per_token),
            **summarize_bootstrap("nats_per_byte", nats_per_byte),
            uncharged_nats_per_byte=self.unpenalized_nats_per_byte,
            **summarize_bootstrap("token_accuracy", token_accuracy),
            unk_rate=self.unk_rate,
        )


def flatten_candidates(rows: Sequence[MinimalPair | MultipleChoice]) -> list[Example]:
    """Return the candidates of all `rows` in order. A pair's good sentence precedes its bad one."""
    return [candidate for row in rows for candidate in row.candidates]


def compute_choice_credit(scores: Floats, answer_index: int) -> float:
    """Return 1 if the answer has the highest of `scores`, 1/k in a tie of k, and else 0."""
    is_best = scores == scores.max()
    return float(is_best[answer_index] / is_best.sum())


def compute_pair_margins(scores: RowScores) -> Floats:
    """Return log P(good) − log P(bad) per pair, from `scores` that alternate good and bad."""
    return scores.nll[1::2] - scores.nll[::2]


def compute_pair_accuracy(scores: RowScores) -> Floats:
    """Return each pair's credit: 1 if its good sentence is more likely, 0.5 for a tie, else 0."""
    return (1 + np.sign(compute_pair_margins(scores))) / 2


def summarize_accuracy(credits: Floats) -> Accuracy:
    """Return the mean of the pairs' `credits`, with Wilson's interval and the number of ties."""
    return Accuracy(
        n=len(credits),
        **estimate_proportion("accuracy", credits, range(len(credits))),
        ties=int((credits == 0.5).sum()),
    )
