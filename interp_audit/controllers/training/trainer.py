"""Train a controller on a frozen model.

1. Split off a validation set, which is never trained on (`validation_split`).
2. Take steps on a few hundred tokens each. Each step selects and updates the gates (`optimizer`).
   A step that would destroy an attention sink updates only the layers above it (`attention_sinks`).
3. Compute the validation loss whenever the step count has doubled, and keep the best gates.
4. If the loss regressed, restore the best gates and reduce the step size. If it barely improved,
   stop.
"""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from interp_audit.controllers.controller import Controller
from interp_audit.controllers.model_signature import ModelSignature
from interp_audit.controllers.serialization import ControllerProvenance, FitSettings
from interp_audit.controllers.training.attention_sinks import AttentionSinkGuard
from interp_audit.controllers.training.optimizer import FTRLState
from interp_audit.controllers.training.results import StopReason, TrainingSummary, ValidationResult
from interp_audit.controllers.training.validation_split import (
    collect_text_hashes,
    count_rows,
    count_tokens,
    exclude_texts,
    split_train_validation,
)
from interp_audit.errors import InputError
from interp_audit.hooks.engine.oom_retry import retry_on_oom
from interp_audit.hooks.interventions import Scale, Site
from interp_audit.hooks.model import HookedTransformer
from interp_audit.inference.metrics import RowScores
from interp_audit.inference.scoring import score_sequences
from interp_audit.inference.sequences import TokenSequence
from interp_audit.progress import show_progress
from interp_audit.stats import summarize_bootstrap

_TOKENS_PER_STEP = 256
_VALIDATION_FRACTION = 1 / 8
_VALIDATION_TOKEN_BUDGET = 4000
_FIRST_EVAL_INTERVAL = 32  # in steps, or one epoch if that is shorter
_REGRESSION_THRESHOLD = 0.1  # losing more than this fraction of the best gain is a regression
_MAX_REGRESSION_COUNT = 3
_STEP_SIZE_DIVISOR = 3  # after a regression


def fit_controller(
    model: HookedTransformer,
    train: Sequence[TokenSequence],
    validation: Sequence[TokenSequence],
    settings: FitSettings,
) -> tuple[Controller, TrainingSummary]:
    """Train on `train` minus `validation`. If `validation` is empty, split it off `train`."""
    if validation:
        train = exclude_texts(train, collect_text_hashes(validation))
        if not train:
            raise InputError(
                "Every training row is also a validation row. Pass different rows as `validation`."
            )
    else:
        train, validation = split_train_validation(
            train, _VALIDATION_FRACTION, _VALIDATION_TOKEN_BUDGET, settings.seed
        )
    with torch.inference_mode(False):
        return ControllerTrainer(model, train, validation, settings).run()


@dataclass(frozen=True)
class _TrainingSnapshot:
    """The optimizer state after `step` steps, and its scores on the validation set."""

    state: FTRLState
    scores: RowScores
    step: int


class ControllerTrainer:
    """The training loop. The constructor computes the validation loss of the base model."""

    def __init__(
        self,
        model: HookedTransformer,
        train: Sequence[TokenSequence],
        validation: Sequence[TokenSequence],
        settings: FitSettings,
    ) -> None:
        self.model = model
        self.train = train
        self.validation = validation
        self.settings = settings
        self.state = FTRLState.create_initial(
            len(settings.layers), model.cfg.d_model, settings.gates, settings.max_log_gate
        )
        self.sink_guard = AttentionSinkGuard(model.engine, train[0].ids)
        self.step = 0
        self.token_count = 0
        self.trained_hashes: set[int] = set()
        self.validation_history: list[ValidationResult] = []
        self.base_scores = self._score_validation_set()
        self.best = _TrainingSnapshot(self.state, self.base_scores, self.step)

    def run(self) -> tuple[Controller, TrainingSummary]:
        """Train until convergence, the step limit or Ctrl-C, and return the best controller."""
        try:
            stop_reason = self._train_until_stop()
        except KeyboardInterrupt:
            stop_reason = "interrupted"
            with suppress(KeyboardInterrupt):  # a second Ctrl-C skips this final evaluation
                if self.step > self.validation_history[-1].step:
                    self._evaluate_and_update_best()
        controller = self._build_best_controller()
        return controller, self._build_summary(len(controller), stop_reason)

    def _train_until_stop(self) -> StopReason:
        """Alternate training and validation until a stopping rule applies, and return which."""
        batches = self._iterate_batches()
        max_steps = self.settings.steps or sys.maxsize
        steps_per_epoch = count_tokens(self.train) // _TOKENS_PER_STEP
        eval_interval = max(1, min(_FIRST_EVAL_INTERVAL, steps_per_epoch))
        regression_count = 0
        while self.step < max_steps:
            self._take_steps(batches, min(eval_interval, max_steps - self.step))
            best_gain = self._compute_gain(self.best.scores)
            gain = self._evaluate_and_update_best()
            if gain < (1 - _REGRESSION_THRESHOLD) * best_gain:
                regression_count += 1
                if regression_count == _MAX_REGRESSION_COUNT:
                    return "converged"
                step_size = self.state.step_size / _STEP_SIZE_DIVISOR
                self.state = replace(self.best.state, step_size=step_size)
            elif self.step < max_steps and self._has_converged(gain, best_gain):
                return "converged"
            else:
                eval_interval = self.step
        return "steps"

    def _has_converged(self, gain: float, previous_best_gain: float) -> bool:
        """Return whether `gain` did not improve or, late enough, improved below the tolerance."""
        is_below_tolerance = gain - previous_best_gain < self.settings.tolerance * gain
        has_enough_steps = self.step >= 2 * _FIRST_EVAL_INTERVAL
        return gain <= previous_best_gain or (has_enough_steps and is_below_tolerance)

    def _iterate_batches(self) -> Iterator[list[TokenSequence]]:
        """Yield training batches indefinitely, shuffling the sequences in each epoch."""
        rng = random.Random(self.settings.seed)
        batch = []
        while True:
            for sequence in rng.sample(self.train, len(self.train)):
                batch.append(sequence)
                if count_tokens(batch) >= _TOKENS_PER_STEP or len(batch) == len(self.train):
                    yield batch
                    batch = []

    def _take_steps(self, batches: Iterator[list[TokenSequence]], step_count: int) -> None:
        """Train on the next `step_count` of `batches`, showing a progress bar."""
        label = f"Fitting; validation loss {self.validation_history[-1].nll:.4f}"
        with show_progress(label, step_count) as progress_callback:
            for _ in range(step_count):
                self._take_step(next(batches))
                progress_callback(1)

    def _take_step(self, batch: list[TokenSequence]) -> None:
        """Update the gates from `batch`, as far as that preserves the attention sinks.

        It tries the full gradient, then only the layers above the sinks, then skips the update.
        """
        self.trained_hashes |= collect_text_hashes(batch)
        gradient = self._compute_gradient(batch)
        layers = torch.tensor(self.settings.layers)
        is_above_sinks = layers[:, None] > self.sink_guard.formation_layer
        for candidate_gradient in (gradient, gradient * is_above_sinks):
            candidate_state = self.state.apply_gradient(candidate_gradient)
            with self._attach_log_gates(candidate_state.log_gates):
                if self.sink_guard.are_sinks_preserved():
                    self.state = candidate_state
                    break
        self.step += 1
        self.token_count += count_tokens(batch)

    @retry_on_oom
    def _compute_gradient(self, batch: list[TokenSequence]) -> Tensor:
        """Return the gradient of the summed loss of `batch` for all log-gates, [layer, channel]."""
        log_gates = self.state.log_gates.to(self.model.network.embedding.device, copy=True)
        with torch.enable_grad(), self._attach_log_gates(log_gates.requires_grad_()):
            score_sequences(self.model.engine, batch, grad=True)
        gradient = None if log_gates.grad is None else log_gates.grad.cpu()
        if gradient is None or not gradient.isfinite().all():
            raise InputError(
                f'The gradient of {self.model.name} is missing or not finite. Use `dtype="float32"`'
                ", and remove any hooks."
            )
        return gradient

    def _attach_log_gates(self, log_gates: Tensor) -> AbstractContextManager[None]:
        """Scale the residual stream at `settings.layers` by `log_gates` inside a `with` block."""
        scales = [
            Scale(Site("resid", layer), layer_gates)
            for layer, layer_gates in zip(self.settings.layers, log_gates, strict=True)
        ]
        return self.model.attached(*scales)

    def _score_validation_set(self) -> RowScores:
        """Score the validation set with the current gates, and append to `validation_history`."""
        with (
            self._attach_log_gates(self.state.log_gates),
            show_progress("Validating", len(self.validation)) as progress_callback,
        ):
            losses = score_sequences(
                self.model.engine, self.validation, progress_callback=progress_callback
            )
        scores = RowScores.from_losses(self.validation, losses)
        self.validation_history.append(
            ValidationResult(step=self.step, tokens=self.token_count, nll=scores.nats_per_token)
        )
        return scores

    def _evaluate_and_update_best(self) -> float:
        """Return the validation gain of the current gates, and save them if it is the best."""
        scores = self._score_validation_set()
        gain = self._compute_gain(scores)
        if gain > self._compute_gain(self.best.scores):
            self.best = _TrainingSnapshot(self.state, scores, self.step)
        return gain

    def _compute_gain(self, scores: RowScores) -> float:
        """Return the base model's validation loss minus that of `scores`, in nats per token."""
        return self.base_scores.nats_per_token - scores.nats_per_token

    def _build_best_controller(self) -> Controller:
        state, d_model = self.best.state, self.model.cfg.d_model
        # The rows of the state are `settings.layers`; a controller indexes all layers.
        layers = torch.tensor(self.settings.layers)[state.gate_indices // d_model]
        controller = Controller.from_log_gates(
            ModelSignature.from_model(self.model),
            flat_indices=layers * d_model + state.gate_indices % d_model,
            log_gates=state.log_gates.take(state.gate_indices),
            max_log_gate=state.max_log_gate,
        )
        is_trained = self.best.step > 0
        provenance = ControllerProvenance(
            fit=self.settings,
            trained_on=sorted(self.trained_hashes) if is_trained else [],
            validated_on=sorted(collect_text_hashes(self.validation)) if is_trained else [],
        )
        return replace(controller, provenance=provenance)

    def _build_summary(self, gate_count: int, stop_reason: StopReason) -> TrainingSummary:
        base, best = self.base_scores, self.best.scores
        gains = base.bootstrap_ratio(base.nll - best.nll, base.token_counts, self.settings.seed)
        return TrainingSummary(
            gates=gate_count,
            base_nll=base.nats_per_token,
            nll=best.nats_per_token,
            **summarize_bootstrap("gain", gains),
            best_step=self.best.step,
            stopped=stop_reason,
            checks=self.validation_history,
            training_rows=count_rows(self.train),
            validation_rows=len(base.nll),
            settings=self.settings,
        )
