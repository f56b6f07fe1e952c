"""ntkmirror's method of fitting a controller, as a plain transformers loop, in two settings."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import batched, cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

Example = tuple[Sequence[int], int]  # token ids, and the index of the first target token
_BATCH_SIZE = 8
_IGNORE_INDEX = -100


@dataclass(frozen=True)
class Recipe:
    ranking_batch_count: int  # batches on which the channels' importance is measured
    step_count: int
    learning_rate: float

    def fit_log_gates(
        self, model: Any, examples: Sequence[Example], gate_count: int, max_log_gate: float
    ) -> list[Tensor]:
        """Train gates on the `gate_count` most important channels. Return [layer, channel]."""
        base_model = model.base_model
        blocks = base_model.h if hasattr(base_model, "h") else base_model.layers
        batches = list(batched(examples, _BATCH_SIZE, strict=False))
        importance = _compute_importance(model, blocks, batches[: self.ranking_batch_count])
        flat_indices = importance.flatten().topk(min(gate_count, importance.numel())).indices
        parameters = torch.zeros(len(flat_indices), device=model.device, requires_grad=True)

        def compute_log_gates() -> Tensor:
            zeros = importance.new_zeros(importance.numel())
            values = max_log_gate * parameters.tanh()
            return zeros.index_put((flat_indices,), values).view_as(importance)

        optimizer = torch.optim.AdamW([parameters], lr=self.learning_rate, weight_decay=0)
        for batch in islice(cycle(batches), self.step_count):
            optimizer.zero_grad()
            with ExitStack() as stack:
                for block, gates in zip(blocks, compute_log_gates().exp(), strict=True):
                    stack.enter_context(block.register_forward_hook(partial(_scale_output, gates)))
                _compute_loss(model, batch).backward()
            optimizer.step()
        return [compute_log_gates().detach()]


RECIPES = {
    "baseline": Recipe(ranking_batch_count=16, step_count=240, learning_rate=5e-3),
    "tuned": Recipe(ranking_batch_count=4, step_count=24, learning_rate=0.3),
}


def _scale_output(gates: Tensor, block: Any, inputs: Any, hidden_states: Tensor) -> Tensor:
    return hidden_states * gates.to(hidden_states.dtype)


def _compute_loss(model: Any, batch: Sequence[Example]) -> Tensor:
    """Return the mean cross-entropy of the target tokens. Right padding needs no attention mask."""
    input_ids = pad_sequence([torch.tensor(ids) for ids, _ in batch], batch_first=True)
    input_ids = input_ids.to(model.device)
    labels = torch.full_like(input_ids, _IGNORE_INDEX)
    for row, (ids, target_start) in enumerate(batch):
        labels[row, target_start - 1 : len(ids) - 1] = input_ids[row, target_start : len(ids)]
    logits = model(input_ids, use_cache=False).logits
    return cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def _compute_importance(model: Any, blocks: Any, batches: Sequence[Sequence[Example]]) -> Tensor:
    """Return Σ|h·∂L/∂h| over tokens for each block's output h, as [layer, channel]."""
    outputs: list[Tensor] = []

    def capture_output(block: Any, inputs: Any, hidden_states: Tensor) -> None:
        outputs.append(hidden_states.requires_grad_())

    importance = torch.zeros(len(blocks), model.config.hidden_size, device=model.device)
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_hook(capture_output))
        for batch in batches:
            outputs.clear()
            gradients = torch.autograd.grad(_compute_loss(model, batch), outputs)
            for layer, (output, gradient) in enumerate(zip(outputs, gradients, strict=True)):
                importance[layer] += (output.detach() * gradient).abs().sum((0, 1))
    return importance
