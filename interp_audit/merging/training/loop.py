"""The training loop that `learned` and `distill` share.

1. Take the next `TOKENS_PER_STEP` tokens, cycling through the training sequences.
2. Compute their targets once: distributions [tokens, d_vocab] or next-token labels [tokens].
3. Backpropagate each student's mean cross-entropy.
4. Step every optimizer, with a linear warm-up and then a linear decay to zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR

from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.functional_model import FunctionalModel
from interp_audit.models.weight_mapping import ModelWeights
from interp_audit.progress import show_progress

TOKENS_PER_STEP = 2048
ADAM_BETAS = (0.9, 0.99)
_WARMUP_STEPS = 20
_REFERENCE_D_MODEL = 128  # the width for which learning rates are specified
_IGNORE_INDEX = -100  # the default of `cross_entropy`

TargetFunction = Callable[[PackedSequences], Tensor]  # returns a distribution or label per token


@dataclass(frozen=True)
class Student:
    """A model in training. Its weights are a differentiable function of the optimized tensors."""

    get_weights: Callable[[], ModelWeights]
    optimizers: Sequence[torch.optim.Optimizer]


def scale_learning_rate(learning_rate: float, d_model: int) -> float:
    """Return `learning_rate`, reduced as 1 / sqrt(`d_model`) above `_REFERENCE_D_MODEL`."""
    return learning_rate * min(1, _REFERENCE_D_MODEL / d_model) ** 0.5


def get_next_token_labels(sequences: PackedSequences) -> Tensor:
    """Return each token's successor [tokens], or the ignore index at the end of a document."""
    labels = sequences.tokens.masked_fill(sequences.positions == 0, _IGNORE_INDEX)
    return labels.flatten().roll(-1)


def train_students(
    model: FunctionalModel,
    students: Sequence[Student],
    sequences: PackedSequences,
    step_count: int,
    compute_targets: TargetFunction,
    description: str,
) -> None:
    """Train all `students` in place on the same batches. `description` labels the progress bar."""

    def compute_learning_rate_factor(step: int) -> float:
        return min((step + 1) / _WARMUP_STEPS, 1 - step / step_count)

    batch_size = max(1, TOKENS_PER_STEP // sequences.tokens.shape[1])
    optimizers = [optimizer for student in students for optimizer in student.optimizers]
    schedulers = [LambdaLR(optimizer, compute_learning_rate_factor) for optimizer in optimizers]
    with show_progress(description, step_count) as advance:
        for step in range(step_count):
            indices = torch.arange(step * batch_size, (step + 1) * batch_size, device=model.device)
            batch = sequences[indices % len(sequences)]
            for micro_batch in batch.iterate_batches():
                targets = compute_targets(micro_batch)
                for student in students:
                    with torch.enable_grad():
                        weights = student.get_weights()
                        final_states = model.compute_final_hidden_states(weights, micro_batch)
                        logits = model.compute_logits(weights[-1], final_states)
                        loss = cross_entropy(logits, targets, reduction="sum") / batch.token_count
                        loss.backward()
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            advance(1)
