"""Fit the unembedding [d_vocab, d_model] to the parents' mean prediction by logistic regression.

Ordinary least squares on the logits would be dominated by tokens that are too unlikely to matter.

1. Average the parents' unembeddings.
2. Give each frequent token a correction [d_model], and let the rare tokens share one.
3. Solve the corrections by iteratively reweighted least squares, with each logit weighted by its
   token's probability.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from interp_audit.hooks.kernels import linear, matmul
from interp_audit.merging.corrections.regression import solve_conjugate_gradient
from interp_audit.merging.parent_set import ParentSet

_FREQUENT_TOKEN_COUNT = 4096  # the others have too few observations for a correction each
_FREQUENCY_CHUNK_COUNT = 8  # chunks from which token frequencies are estimated
_MAX_LOGIT_DEFICIT = 5  # nats below another parent, beyond which a parent's row is downweighted
_MISSING_TOKEN_LOGIT = -100
_REWEIGHTING_ROUNDS = 3
_CONJUGATE_GRADIENT_STEPS = 3
_DAMPING = 0.05

# Inputs [tokens, d_model], and a function that computes their targets [tokens, d_vocab].
_Chunk = tuple[Tensor, Callable[[], Tensor]]


def fit_unembedding(
    parent_set: ParentSet,
    parent_unembeddings: Sequence[Tensor],
    merged_inputs: Sequence[Tensor],
    teacher_inputs: Sequence[Sequence[Tensor]],
    teacher_indices: Sequence[Sequence[int]],
) -> Tensor:
    """Return the merged model's unembedding [d_vocab, d_model].

    `parent_unembeddings` are already adapted to the merged model's inputs. The other sequences have
    one entry per batch: the merged model's final hidden states [tokens, d_model], each teacher's,
    and the teachers' indices.
    """
    unembedding = _average_unembeddings(parent_unembeddings, parent_set, merged_inputs[0].mean(0))
    chunks: list[_Chunk] = []
    for merged, teachers, indices in zip(
        merged_inputs, teacher_inputs, teacher_indices, strict=True
    ):
        compute_targets = parent_set.select_parents(indices).compute_mean_prediction
        for inputs, *teacher_chunks in parent_set.split_into_chunks(merged, *teachers):
            chunks.append((inputs, partial(compute_targets, teacher_chunks)))
    frequencies = torch.stack(
        [compute_chunk().sum(0) for _, compute_chunk in chunks[:_FREQUENCY_CHUNK_COUNT]]
    ).sum(0)
    frequent_count = min(_FREQUENT_TOKEN_COUNT, len(frequencies) - 1)
    frequent_ids, rare_ids = frequencies.argsort(descending=True).tensor_split([frequent_count])
    if parent_set.vocabulary_mask is None:
        return _fit_corrections(unembedding, chunks, frequent_ids, [rare_ids], _REWEIGHTING_ROUNDS)

    # Group tokens by the set of parents that have them. One correction per group comes first,
    # which suppresses each language's tokens in the other language's text.
    _, labels = parent_set.vocabulary_mask.unique(dim=1, return_inverse=True)
    groups = [(labels == label).nonzero()[:, 0] for label in labels.unique()]
    no_ids = frequent_ids.new_empty(0)
    unembedding = _fit_corrections(unembedding, chunks, no_ids, groups, 3 * _REWEIGHTING_ROUNDS)
    rare_groups = [rare_ids[labels[rare_ids] == label] for label in labels[rare_ids].unique()]
    return _fit_corrections(unembedding, chunks, frequent_ids, rare_groups, _REWEIGHTING_ROUNDS)


def _fit_corrections(
    unembedding: Tensor,
    chunks: Sequence[_Chunk],
    individual_ids: Tensor,
    token_groups: Sequence[Tensor],
    round_count: int,
) -> Tensor:
    """Return `unembedding` plus a fitted correction per token of `individual_ids` and per group.

    Each of those is one class of the logistic regression. Together they partition the vocabulary.
    """
    d_vocab, d_model = unembedding.shape
    individual_rows = unembedding[individual_ids]
    group_rows = [unembedding[token_ids] for token_ids in token_groups]
    membership = unembedding.new_zeros(len(token_groups), d_vocab)
    for group_index, token_ids in enumerate(token_groups):
        membership[group_index, token_ids] = 1
    inputs, targets, initial_logits = [], [], []
    for x, compute_targets in chunks:
        inputs.append(x)
        probabilities = compute_targets()
        individual_targets = probabilities.index_select(1, individual_ids)
        targets.append(torch.cat([individual_targets, linear(probabilities, membership)], 1))
        group_logits = [linear(x, rows).logsumexp(1, keepdim=True) for rows in group_rows]
        initial_logits.append(torch.cat([linear(x, individual_rows), *group_logits], 1))
    individual_count = len(individual_ids)
    corrections = unembedding.new_zeros(individual_count + len(token_groups), d_model)
    for _ in range(round_count):
        predictions = [
            (logits + linear(x, corrections)).softmax(1)
            for x, logits in zip(inputs, initial_logits, strict=True)
        ]
        corrections += _solve_reweighted_step(inputs, targets, predictions)
    corrected = unembedding + membership.T @ corrections[individual_count:]
    return corrected.index_add_(0, individual_ids, corrections[:individual_count])


def _average_unembeddings(
    unembeddings: Sequence[Tensor], parent_set: ParentSet, mean_input: Tensor
) -> Tensor:
    """Average `unembeddings`, but take a token that a parent lacks or suppresses from the others.

    Suppression is measured at `mean_input` [d_model]. Pythia's deduplicated models give the
    end-of-text token a logit of minus several hundred, and half of that would still suppress it.
    """
    log_merge_weights = mean_input.new_tensor(parent_set.merge_weights).log()
    logits = torch.stack([rows @ mean_input for rows in unembeddings], 1)  # [d_vocab, parents]
    if parent_set.vocabulary_mask is not None:
        logits = _MISSING_TOKEN_LOGIT * (~parent_set.vocabulary_mask.T).to(logits)
    deficits = (logits + log_merge_weights).amax(1, keepdim=True) - logits - _MAX_LOGIT_DEFICIT
    row_weights = (log_merge_weights - deficits.clamp(min=0)).softmax(1)
    terms = (rows * row_weights[:, index, None] for index, rows in enumerate(unembeddings))
    return sum(terms, start=mean_input.new_zeros(()))


def _solve_reweighted_step(
    inputs: list[Tensor], targets: list[Tensor], predictions: list[Tensor]
) -> Tensor:
    """Return the update [classes, d_model] from one damped, weighted regression per class.

    Each chunk has `inputs` [tokens, d_model], and `targets` and `predictions` [tokens, classes].
    `predictions` is overwritten.
    """
    token_count = sum(map(len, inputs))

    def average_outer_products(chunk_values: Iterable[Tensor]) -> Tensor:
        terms = (matmul(values.T, x) for values, x in zip(chunk_values, inputs, strict=True))
        return sum(terms, start=inputs[0].new_zeros(())) / token_count

    input_moments = average_outer_products(inputs)
    input_moments.diagonal().add_(1e-3)
    input_inverse = input_moments.double().inverse().to(input_moments)
    pairs = list(zip(targets, predictions, strict=True))
    negative_gradient = average_outer_products(target - prediction for target, prediction in pairs)
    logit_weights = [prediction.lerp_(target, 0.5) for target, prediction in pairs]
    class_totals = torch.stack([weights.sum(0) for weights in logit_weights]).sum(0)
    damping = _DAMPING * (class_totals[:, None] + 1) / token_count

    def apply_normal_matrix(update: Tensor) -> Tensor:
        logit_changes = (
            linear(x, update).mul_(weights)
            for x, weights in zip(inputs, logit_weights, strict=True)
        )
        return average_outer_products(logit_changes) + damping * matmul(update, input_moments)

    return solve_conjugate_gradient(
        apply_normal_matrix,
        precondition=lambda residual: matmul(residual, input_inverse),
        right_hand_side=negative_gradient,
        step_count=_CONJUGATE_GRADIENT_STEPS,
        independent_rows=True,
    )
