"""The `distill` step: knowledge distillation of the parents into a merge, and into its control.

1. Copy each student's weights, and freeze its norms, whose readers can express the same change.
2. Give each matrix [d_out, d_in], and its bias, a learning rate proportional to the standard
   deviation of its entries.
3. Minimize the cross-entropy to the targets, with Muon for the blocks' matrices and Adam for the
   embeddings and biases.
"""

from collections.abc import Sequence
from typing import Any

import torch

from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.functional_model import FunctionalModel
from interp_audit.merging.training.loop import (
    ADAM_BETAS,
    Student,
    TargetFunction,
    scale_learning_rate,
    train_students,
)
from interp_audit.merging.training.muon import Muon
from interp_audit.models.weight_mapping import ModelWeights, flatten_weights, unflatten_weights

_RELATIVE_LEARNING_RATE = 0.05  # in standard deviations of a matrix's entries


def distill_models(
    model: FunctionalModel,
    initial_weights: Sequence[ModelWeights],
    sequences: PackedSequences,
    step_count: int,
    compute_targets: TargetFunction,
) -> list[ModelWeights]:
    """Return a copy of each of `initial_weights`, trained for `step_count` steps on `sequences`."""
    copies = [
        unflatten_weights(weights, (t.contiguous().clone() for t in flatten_weights(weights)))
        for weights in initial_weights
    ]
    learning_rate = scale_learning_rate(_RELATIVE_LEARNING_RATE, model.dimensions.d_model)
    students = [_create_student(weights, learning_rate) for weights in copies]
    train_students(model, students, sequences, step_count, compute_targets, "Distilling")
    return [
        unflatten_weights(weights, (tensor.detach() for tensor in flatten_weights(weights)))
        for weights in copies
    ]


def _create_student(weights: ModelWeights, relative_learning_rate: float) -> Student:
    """Enable gradients on all `weights` except the norms, and create their optimizers."""
    muon_groups: list[dict[str, Any]] = []
    adam_groups: list[dict[str, Any]] = []
    for layer_weights in weights:
        matrix_groups = adam_groups if layer_weights is weights[-1] else muon_groups
        for weight, bias in layer_weights.values():
            if weight.ndim == 1:  # a norm
                continue
            learning_rate = relative_learning_rate * (weight - weight.mean(0)).std().item()
            matrix_groups.append({"params": [weight.requires_grad_()], "lr": learning_rate})
            if bias is not None:
                adam_groups.append({"params": [bias.requires_grad_()], "lr": learning_rate})
    adam = torch.optim.Adam(adam_groups, betas=ADAM_BETAS, fused=True)
    return Student(get_weights=lambda: weights, optimizers=[Muon(muon_groups), adam])
