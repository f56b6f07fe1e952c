"""Verify that an alignment changes no log-probability by more than rounding error.

1. Compare each parent's log-probabilities [tokens, d_vocab] before and after the alignment.
2. Accept a difference of at most `_ABSOLUTE_TOLERANCE` machine epsilons.
3. Otherwise perturb the original weights by a few epsilons, and accept a difference of at most
   `_NOISE_TOLERANCE` times the one that this causes.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from interp_audit.errors import InputError
from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.merging.parent_set import ParentSet
from interp_audit.models.weight_mapping import ModelWeights, flatten_weights, unflatten_weights

_MAX_TOKEN_COUNT = 512  # otherwise an eighth of the validation set
_ABSOLUTE_TOLERANCE = 2000
_NOISE_TOLERANCE = 10


class InexactAlignmentError(InputError):
    """An alignment changed a parent's outputs by more than rounding error."""


def verify_outputs_unchanged(
    before: ParentSet, after: ParentSet, validation_sequences: Sequence[PackedSequences]
) -> float:
    """Return the largest change of any log-probability of any parent from `before` to `after`.

    `validation_sequences` has one entry per parent. Raise `InexactAlignmentError` if rounding does
    not explain the change.
    """
    errors = []
    for index, (original, aligned) in enumerate(zip(before.parents, after.parents, strict=True)):
        sequences = validation_sequences[index]
        sequences = sequences.take_tokens(min(_MAX_TOKEN_COUNT, sequences.token_count // 8 + 1))
        parent_set = replace(before, functional_model=before.parent_models[index])
        error = _compute_max_log_prob_difference(parent_set, original, aligned, sequences)
        errors.append(error)
        epsilon = torch.finfo(original[0]["up"].weight.dtype).eps
        if error <= _ABSOLUTE_TOLERANCE * epsilon:
            continue
        perturbed = _add_relative_noise(original, 4 * epsilon)
        noise = _compute_max_log_prob_difference(parent_set, original, perturbed, sequences)
        del perturbed  # a full copy of the weights
        if not error <= _NOISE_TOLERANCE * noise:  # also true for NaN
            raise InexactAlignmentError(
                f"Alignment changed a log-probability of parent {index + 1} by {error:.2g}, but "
                f'rounding explains only {noise:.2g}. Nothing was written. Try `dtype="float64"`.'
            )
    return max(errors)


def _compute_max_log_prob_difference(
    parent_set: ParentSet, a: ModelWeights, b: ModelWeights, sequences: PackedSequences
) -> float:
    """Return the largest absolute difference between the log-probabilities of `a` and `b`."""
    model = parent_set.functional_model
    chunks = parent_set.split_into_chunks(
        model.compute_final_hidden_states(a, sequences),
        model.compute_final_hidden_states(b, sequences),
    )
    differences = []
    for states_a, states_b in chunks:
        log_probs_a = model.compute_logits(a[-1], states_a).log_softmax(-1)
        log_probs_b = model.compute_logits(b[-1], states_b).log_softmax(-1)
        differences.append(log_probs_a.sub_(log_probs_b).abs_().max())
    return torch.stack(differences).max().item()


def _add_relative_noise(weights: ModelWeights, amplitude: float) -> ModelWeights:
    """Return `weights` with each entry multiplied by a seeded uniform factor in 1 ± `amplitude`."""
    generator = torch.Generator(weights[0]["up"].weight.device).manual_seed(0)
    low, high = 1 - amplitude, 1 + amplitude
    tensors = (
        torch.empty_like(tensor).uniform_(low, high, generator=generator).mul_(tensor)
        for tensor in flatten_weights(weights)
    )
    return unflatten_weights(weights, tensors)
