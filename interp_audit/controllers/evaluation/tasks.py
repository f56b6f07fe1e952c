"""A held-out task, and the gain and retention of any controller on it.

Every metric is a ratio of sums over the same rows, so one bootstrap of the rows gives paired
intervals for all of them. A bootstrap series is the point estimate followed by the resampled
values.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import numpy as np

from interp_audit.controllers.controller import Controller
from interp_audit.data.row_types import Example
from interp_audit.hooks.model import HookedTransformer
from interp_audit.inference.metrics import RowScores
from interp_audit.inference.scoring import score_sequences
from interp_audit.inference.sequences import TokenSequence
from interp_audit.progress import show_progress
from interp_audit.stats import Floats, compute_percentile_interval, is_above_zero


@dataclass(frozen=True, eq=False)
class Task:
    """The held-out `sequences` of one task, and the `controller` that was fitted for it."""

    name: str
    model: HookedTransformer
    controller: Controller
    examples: Sequence[Example]  # indexed by the `row_index` of `sequences`
    sequences: Sequence[TokenSequence]
    seed: int
    _score_cache: dict[str | None, RowScores] = field(default_factory=dict, init=False)

    @property
    def row_count(self) -> int:
        """The number of scored rows. This computes the base model's scores, unless cached."""
        return len(self.compute_scores(None).nll)

    def attach_controller(self, controller: Controller | None) -> AbstractContextManager[object]:
        """Attach the already validated `controller` inside a `with` block. None is a no-op."""
        return controller.attached(self.model, allow_mismatch=True) if controller else nullcontext()

    def compute_scores(self, controller: Controller | None) -> RowScores:
        """Score `sequences` with `controller`, or without for None. Cached by fingerprint."""
        cache_key = controller.fingerprint if controller and controller.raw.any() else None
        if cache_key not in self._score_cache:
            label = f"Scoring {self.name} with {controller.name if controller else 'no controller'}"
            with (
                self.attach_controller(controller),
                show_progress(label, len(self.sequences)) as progress_callback,
            ):
                losses = score_sequences(
                    self.model.engine, self.sequences, progress_callback=progress_callback
                )
            self._score_cache[cache_key] = RowScores.from_losses(self.sequences, losses)
        return self._score_cache[cache_key]

    def compute_gain(self, controller: Controller | None) -> Floats:
        """Return the bootstrap series of the loss reduction by `controller`, in nats per token."""
        base = self.compute_scores(None)
        nll_reductions = base.nll - self.compute_scores(controller).nll
        return base.bootstrap_ratio(nll_reductions, base.token_counts, self.seed)

    def compute_retention(
        self, controller: Controller | None, reference: Controller | None = None
    ) -> Floats:
        """Return the bootstrap series of the gain of `controller` divided by that of `reference`.

        `reference` defaults to the task's controller. The series is NaN unless its gain is
        significantly positive.
        """
        reference_gain = self.compute_gain(reference or self.controller)
        if not is_above_zero(compute_percentile_interval(reference_gain)):
            return np.full_like(reference_gain, np.nan)
        return self.compute_gain(controller) / np.where(reference_gain > 0, reference_gain, np.nan)
