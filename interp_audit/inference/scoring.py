"""Score token sequences: their negative log-likelihood (NLL) and correct top-1 predictions."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from interp_audit.hooks.engine.core import BatchPlan, Engine
from interp_audit.inference.sequences import TokenSequence
from interp_audit.progress import ProgressCallback
from interp_audit.stats import Floats


@dataclass(frozen=True)
class SequenceLosses:
    """Arrays with one entry per sequence, each summed over its target tokens."""

    nll: Floats
    correct_counts: Floats


def score_sequences(
    engine: Engine,
    sequences: Sequence[TokenSequence],
    grad: bool = False,
    progress_callback: ProgressCallback = lambda sequence_count: None,
) -> SequenceLosses:
    """Return the NLL and the number of correct top-1 predictions of each of `sequences`.

    With `grad`, the gradient of the total NLL accumulates in the gates of any attached `Scale`.
    Without it, duplicate sequences are run once, so that their scores are bitwise equal.
    """
    scorer = SequenceScorer(sequences, grad)
    return scorer.compute_losses(engine, scorer.plan_batches(engine), progress_callback)


class SequenceScorer:
    """Scores fixed `sequences`. Its batch plan, stored as a list, is reusable for other weights."""

    def __init__(
        self, sequences: Sequence[TokenSequence], grad: bool = False, compute_top1: bool = True
    ) -> None:
        keys: Iterable[Hashable]
        if grad:  # each duplicate contributes to the gradient
            keys = range(len(sequences))
        else:
            keys = ((sequence.ids, sequence.target_start) for sequence in sequences)
        index_by_key: dict[Hashable, int] = {}
        # For each of `sequences`, its index in `_unique_sequences`.
        self._inverse_indices = np.array(
            [index_by_key.setdefault(key, len(index_by_key)) for key in keys]
        )
        _, first_indices = np.unique(self._inverse_indices, return_index=True)
        self._unique_sequences = [sequences[index] for index in first_indices.tolist()]
        targets = [sequence.ids[sequence.target_start :] for sequence in self._unique_sequences]
        self._target_ends = np.cumsum([len(ids) for ids in targets])
        self._targets = torch.from_numpy(np.concatenate(targets))
        self._grad = grad
        self._compute_top1 = compute_top1

    def plan_batches(self, engine: Engine) -> Iterator[BatchPlan]:
        """Group the sequences into batches for `compute_losses`."""
        runs = (sequence.run for sequence in self._unique_sequences)
        return engine.plan(runs, [engine.final], self._grad)

    def compute_losses(
        self,
        engine: Engine,
        plan: Iterable[BatchPlan],
        progress_callback: ProgressCallback = lambda sequence_count: None,
    ) -> SequenceLosses:
        """Execute `plan`, from `plan_batches`, and return the losses in the sequences' order."""
        nll = np.zeros(len(self._unique_sequences))
        correct_counts = np.zeros_like(nll)
        for batch in engine.execute(plan, [engine.final], self._grad):
            predictions = engine.predict(batch, self._targets[batch.reads], self._compute_top1)
            sequence_indices = np.searchsorted(self._target_ends, batch.reads.numpy(), "right")
            np.subtract.at(nll, sequence_indices, predictions.log_probs.double().cpu().numpy())
            np.add.at(correct_counts, sequence_indices, predictions.is_top1.double().cpu().numpy())
            progress_callback(batch.run_count)
        duplicate_count = len(self._inverse_indices) - len(self._unique_sequences)
        progress_callback(duplicate_count)
        return SequenceLosses(nll[self._inverse_indices], correct_counts[self._inverse_indices])
