"""The parents' mean weights and mean prediction, and a model's loss against that prediction."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from interp_audit.hooks.engine.oom_retry import retry_on_oom, scale_batch_size
from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.functional_model import FunctionalModel
from interp_audit.merging.operators.elementwise import compute_weighted_sum, normalize_weights
from interp_audit.models.device_profile import get_device_profile
from interp_audit.models.weight_mapping import (
    LayerWeights,
    ModelWeights,
    flatten_weights,
    unflatten_weights,
)

_MIN_CHUNK_TOKEN_COUNT = 256


@dataclass(frozen=True)
class ParentSet:
    """The weights of the parents of a merge, and the models that run them."""

    functional_model: FunctionalModel  # runs the merge
    parents: Sequence[ModelWeights]
    merge_weights: Sequence[float]  # sum to 1
    # [parents, vocabulary]: whether a parent has a token. None if every parent has every token.
    vocabulary_mask: Tensor | None = None
    # One per parent, with that parent's config. If empty, `functional_model` runs every parent.
    parent_model_overrides: Sequence[FunctionalModel] = ()

    @property
    def parent_models(self) -> Sequence[FunctionalModel]:
        """The `FunctionalModel` that runs each parent."""
        return self.parent_model_overrides or [self.functional_model] * len(self.parents)

    def with_parents(self, parents: Sequence[ModelWeights]) -> ParentSet:
        """Return a copy in which `parents` replace the parents' weights."""
        return replace(self, parents=parents)

    def select_parents(self, indices: Sequence[int]) -> ParentSet:
        """Return the subset of parents at `indices`, with renormalized merge weights."""
        merge_weights = [self.merge_weights[index] for index in indices]
        mask = self.vocabulary_mask
        return ParentSet(
            self.functional_model,
            parents=[self.parents[index] for index in indices],
            merge_weights=normalize_weights(merge_weights) if len(indices) > 1 else [1],
            vocabulary_mask=None if mask is None else mask[list(indices)],
            parent_model_overrides=[self.parent_models[index] for index in indices],
        )

    def average_parents(self) -> ModelWeights:
        """Return the weighted mean of the parents' weights."""
        tensor_groups = zip(*map(flatten_weights, self.parents), strict=True)
        means = (compute_weighted_sum(tensors, self.merge_weights) for tensors in tensor_groups)
        return unflatten_weights(self.parents[0], means)

    def average_layers(self, layers: Sequence[LayerWeights]) -> LayerWeights:
        """Return the weighted mean of `layers`, which holds one layer per parent."""
        return self.with_parents([[layer] for layer in layers]).average_parents()[0]

    def compute_final_hidden_states(self, sequences: PackedSequences) -> list[Tensor]:
        """Return each parent's input to its unembedding, as [tokens, d_model]."""
        return [
            model.compute_final_hidden_states(parent, sequences)
            for model, parent in zip(self.parent_models, self.parents, strict=True)
        ]

    def compute_mean_prediction(self, final_hidden_states: Sequence[Tensor]) -> Tensor:
        """Return the parents' mean next-token distribution, as [tokens, vocabulary]."""
        parent_logits = [
            self.functional_model.compute_logits(parent[-1], hidden_states)
            for parent, hidden_states in zip(self.parents, final_hidden_states, strict=True)
        ]
        if self.vocabulary_mask is not None:
            parent_logits = [
                logits.where(mask, -torch.inf)
                for logits, mask in zip(parent_logits, self.vocabulary_mask, strict=True)
            ]
        probabilities = [logits.softmax(-1) for logits in parent_logits]
        return compute_weighted_sum(probabilities, self.merge_weights)

    def compute_targets(self, sequences: PackedSequences) -> Tensor:
        """Run the parents on `sequences`, and return their mean next-token distribution."""
        return self.compute_mean_prediction(self.compute_final_hidden_states(sequences))

    def split_into_chunks(self, *hidden_states: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Split all `hidden_states` by token into chunks whose logits fit in memory."""
        vocabulary_size = len(self.parents[0][-1]["unembed"].weight)
        logit_count = get_device_profile(self.functional_model.device).validation_logit_count
        chunk_size = scale_batch_size(max(_MIN_CHUNK_TOKEN_COUNT, logit_count // vocabulary_size))
        return zip(*(states.split(chunk_size) for states in hidden_states), strict=True)


@dataclass(frozen=True)
class ValidationMetrics:
    """A model's scores on the validation set, in nats per token."""

    loss: float  # the cross-entropy against the parents' mean prediction
    kl_to_parents: list[float]  # KL(parent ‖ model)

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, (self.loss, *self.kl_to_parents)))


class ValidationEvaluator:
    """Compares models with the parents on `sequences`. The parents' layers are run only once."""

    @retry_on_oom
    def __init__(self, parent_set: ParentSet, sequences: PackedSequences) -> None:
        self._parent_set = parent_set
        self._token_count = sequences.token_count
        self._batches = [
            (batch, parent_set.compute_final_hidden_states(batch))
            for batch in sequences.iterate_batches()
        ]

    @retry_on_oom
    def evaluate(
        self, candidates: Sequence[ModelWeights], models: Sequence[FunctionalModel] = ()
    ) -> list[ValidationMetrics]:
        """Score each of `candidates`, run by its entry in `models` or by the merge's model."""
        parent_set = self._parent_set
        parent_count = len(parent_set.parents)
        models = models or [parent_set.functional_model] * len(candidates)
        # For each candidate: the loss, and then the KL from each parent.
        totals = torch.zeros(
            (len(candidates), 1 + parent_count),
            dtype=torch.float64,
            device=parent_set.functional_model.device,
        )
        for batch, parent_states in self._batches:
            candidate_states = [
                model.compute_final_hidden_states(weights, batch)
                for model, weights in zip(models, candidates, strict=True)
            ]
            for chunk in parent_set.split_into_chunks(*parent_states, *candidate_states):
                self._accumulate(totals, candidates, chunk[:parent_count], chunk[parent_count:])
        means = (totals / self._token_count).nan_to_num(nan=torch.inf, posinf=torch.inf).tolist()
        return [ValidationMetrics(loss, kl_to_parents) for loss, *kl_to_parents in means]

    def _accumulate(
        self,
        totals: Tensor,
        candidates: Sequence[ModelWeights],
        parent_states: Sequence[Tensor],
        candidate_states: Sequence[Tensor],
    ) -> None:
        """Add each candidate's loss and KL divergences on one chunk to its row of `totals`."""
        parent_log_probs = list(
            map(self._compute_log_probs, self._parent_set.parents, parent_states)
        )
        parent_probs = [log_probs.exp() for log_probs in parent_log_probs]
        entropies = -torch.stack(list(map(torch.linalg.vecdot, parent_probs, parent_log_probs)))
        for total, weights, states in zip(totals, candidates, candidate_states, strict=True):
            log_probs = self._compute_log_probs(weights, states)
            losses = -torch.stack([torch.linalg.vecdot(probs, log_probs) for probs in parent_probs])
            total[0] += losses.sum(1) @ losses.new_tensor(self._parent_set.merge_weights)
            total[1:] += (losses - entropies).clamp(min=0).sum(1)

    def _compute_log_probs(self, weights: ModelWeights, final_hidden_states: Tensor) -> Tensor:
        model = self._parent_set.functional_model
        return model.compute_logits(weights[-1], final_hidden_states).log_softmax(-1)
