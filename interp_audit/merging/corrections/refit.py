"""`refit` and `select`: regress each linear map on the merged model's inputs, layer by layer.

1. Fold the parents' norms, scale their residual streams to a common size, and average their
   embeddings [d_vocab, d_model].
2. For each block, run the parents on the regression batches to get targets [tokens, d_model].
3. Fit the block by ridge regression (`block_regression`), and advance the merged model's residual
   stream through it, so that later blocks correct the errors of earlier ones.
4. Fit the unembedding to the parents' mean prediction (`unembedding`).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.functional_model import HiddenStates
from interp_audit.merging.alignment.symmetries import fold_layer_norms
from interp_audit.merging.corrections.block_regression import (
    BlockRegression,
    BlockTargets,
    regress_readers,
)
from interp_audit.merging.corrections.unembedding import fit_unembedding
from interp_audit.merging.operators.elementwise import compute_weighted_sum
from interp_audit.merging.parent_set import ParentSet
from interp_audit.models.weight_mapping import LayerWeights, ModelWeights, WeightAndBias
from interp_audit.progress import show_progress


@dataclass(frozen=True)
class RegressionBatch:
    """One batch of inputs, and the indices of the parents that provide its targets."""

    sequences: PackedSequences
    teacher_indices: tuple[int, ...]


def refit_merge(
    parent_set: ParentSet, batches: Sequence[RegressionBatch], select: bool, polish: bool
) -> ModelWeights:
    """Return merged weights whose linear maps are regressed onto the parents' activations.

    With `select`, each parent's heads and neurons are candidates besides their averages. With
    `polish`, the MLPs' input weights are also fitted to the blocks' outputs.
    """
    dimensions = parent_set.functional_model.dimensions
    folded_parents = [fold_layer_norms(parent, dimensions) for parent in parent_set.parents]
    refitter = _Refitter(parent_set.with_parents(folded_parents), batches)
    layers = []
    with show_progress("Refitting", dimensions.n_layers + 1) as advance:
        for layer in range(dimensions.n_layers):
            layers.append(refitter.fit_block(layer, select, polish))
            advance(1)
        return [*layers, refitter.fit_non_layer_weights()]


class _Refitter:
    """Holds the residual streams of the merged model and the parents while blocks are fitted."""

    def __init__(self, parent_set: ParentSet, batches: Sequence[RegressionBatch]) -> None:
        self.parent_set = parent_set
        self.model = parent_set.functional_model
        self.teacher_indices = [batch.teacher_indices for batch in batches]
        self.residual_scales = _compute_residual_scales(parent_set, batches)
        self.non_layer_weights = self._average_non_layer_weights(batches)
        self.merged_states = [
            self.model.embed(self.non_layer_weights, batch.sequences) for batch in batches
        ]
        self.teacher_states = [  # by batch, then by teacher
            [
                parent_set.parent_models[index].embed(
                    parent_set.parents[index][-1], batch.sequences
                )
                for index in batch.teacher_indices
            ]
            for batch in batches
        ]

    def fit_block(self, layer: int, select: bool, polish: bool) -> LayerWeights:
        """Return the fitted block `layer`, and advance all residual streams through that layer."""
        targets = [
            self._advance_teachers(layer, indices, states)
            for indices, states in zip(self.teacher_indices, self.teacher_states, strict=True)
        ]
        layer_weights = BlockRegression(
            self.parent_set, layer, self.merged_states, targets, select, polish
        ).fit_weights()
        self.merged_states = [
            self.model.run_block(layer_weights, layer, states)[0] for states in self.merged_states
        ]
        return layer_weights

    def fit_non_layer_weights(self) -> LayerWeights:
        """Return the embeddings, final norm and fitted unembedding, once all blocks are fitted."""
        parent_models = self.parent_set.parent_models
        parent_layers = [parent[-1] for parent in self.parent_set.parents]
        merged_inputs = [
            self.model.apply_final_norm(self.non_layer_weights, states)
            for states in self.merged_states
        ]
        teacher_inputs = [
            [
                parent_models[index].apply_final_norm(parent_layers[index], states)
                for index, states in zip(indices, batch_states, strict=True)
            ]
            for indices, batch_states in zip(self.teacher_indices, self.teacher_states, strict=True)
        ]
        parent_readers = regress_readers(
            parent_layers,
            "ln_f",
            merged_inputs,
            teacher_inputs=[torch.cat(inputs, 1) for inputs in teacher_inputs],
            teacher_indices=self.teacher_indices,
        )
        unembedding = fit_unembedding(
            self.parent_set,
            parent_unembeddings=[readers["unembed"].weight for readers in parent_readers],
            merged_inputs=merged_inputs,
            teacher_inputs=teacher_inputs,
            teacher_indices=self.teacher_indices,
        )
        return self.non_layer_weights | {"unembed": WeightAndBias(unembedding)}

    def _average_non_layer_weights(self, batches: Sequence[RegressionBatch]) -> LayerWeights:
        """Return the parents' average non-layer weights, with embeddings at the common scale."""
        parent_layers = [parent[-1] for parent in self.parent_set.parents]
        average = self.parent_set.average_layers(parent_layers)
        for name in {"embed", "pos"} & average.keys():
            embeddings = [layer_weights[name].weight for layer_weights in parent_layers]
            average[name] = WeightAndBias(self._average_scaled(embeddings, range(len(embeddings))))
        vocabulary_mask = self.parent_set.vocabulary_mask
        if vocabulary_mask is not None:
            embeddings = [
                layer_weights["embed"].weight * scale
                for layer_weights, scale in zip(parent_layers, self.residual_scales, strict=True)
            ]
            embedding = _average_by_token_frequency(embeddings, vocabulary_mask, batches)
            average["embed"] = WeightAndBias(embedding)
        return average

    def _average_scaled(self, tensors: Sequence[Tensor], parent_indices: Sequence[int]) -> Tensor:
        """Return the weighted mean of those parents' `tensors`, each times its residual scale."""
        merge_weights = self.parent_set.select_parents(parent_indices).merge_weights
        coefficients = [
            merge_weight * self.residual_scales[index]
            for merge_weight, index in zip(merge_weights, parent_indices, strict=True)
        ]
        return compute_weighted_sum(tensors, coefficients)

    def _advance_teachers(
        self, layer: int, teacher_indices: tuple[int, ...], states: list[HiddenStates]
    ) -> BlockTargets:
        """Run one batch's teachers through `layer`, update `states` in place, return targets."""
        captures, mid_residuals = [], []
        for position, index in enumerate(teacher_indices):
            input_states = states[position]
            states[position], captured = self.parent_set.parent_models[index].run_block(
                self.parent_set.parents[index][layer], layer, input_states, ("ln1", "ln2", "o")
            )
            captures.append(captured)
            mid_residuals.append(input_states.residual.flatten(0, 1) + captured["o"])
        post_residuals = [output_states.residual.flatten(0, 1) for output_states in states]
        return BlockTargets(
            teacher_indices,
            norm_outputs={
                name: torch.cat([captured[name] for captured in captures], 1)
                for name in ("ln1", "ln2")
            },
            resid_mid=self._average_scaled(mid_residuals, teacher_indices),
            resid_post=self._average_scaled(post_residuals, teacher_indices),
        )


def _compute_residual_scales(
    parent_set: ParentSet, batches: Sequence[RegressionBatch]
) -> list[float]:
    """Return a factor per parent that brings its residual norm to the parents' geometric mean.

    Otherwise the parent with the largest residual stream would dominate the targets.
    """
    mean_log_norms = []
    for index, weights in enumerate(parent_set.parents):
        sequences = next(batch.sequences for batch in batches if index in batch.teacher_indices)
        outputs = parent_set.parent_models[index].iterate_layers(weights, sequences)
        layer_log_norms = [states.residual.norm(dim=-1).median().log() for states, _ in outputs]
        mean_log_norms.append(torch.stack(layer_log_norms).mean())
    log_norms = torch.stack(mean_log_norms)
    return (log_norms.new_tensor(parent_set.merge_weights) @ log_norms - log_norms).exp().tolist()


def _average_by_token_frequency(
    embeddings: Sequence[Tensor], vocabulary_mask: Tensor, batches: Sequence[RegressionBatch]
) -> Tensor:
    """Average the parents' `embeddings` [d_vocab, d_model] with separate weights for each token.

    A parent's weight is the token's count in the batches that it teaches, plus 1 if the token is
    in its vocabulary (`vocabulary_mask` [parents, d_vocab]).
    """
    counts = vocabulary_mask.to(embeddings[0]) + 1e-6
    for batch in batches:
        batch_counts = batch.sequences.tokens.flatten().bincount(minlength=counts.shape[1])
        counts[list(batch.teacher_indices)] += batch_counts
    return torch.einsum("pv,pvd->vd", counts / counts.sum(0), torch.stack(list(embeddings)))
