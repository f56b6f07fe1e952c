"""Merge methods that combine the parents' weights element by element, one tensor at a time.

Each tensor is flattened to [elements] and processed in chunks, so that memory holds little more
than the result. `average` and `slerp` are weighted sums of the parents. The other methods:

1. Subtract the base model from each parent, which gives its task vector.
2. Sparsify it: not at all (task arithmetic), by magnitude (TIES) or at random (DARE).
3. Take the weighted sum. TIES instead elects that sum's sign for each element, and takes the
   weighted mean of the task vectors that agree with it.
4. Add the result to the base model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import xxhash
from torch import Tensor

from interp_audit.errors import InputError
from interp_audit.merging.operators.slerp import compute_slerp_coefficients
from interp_audit.merging.operators.sparsification import (
    Sparsifier,
    drop_and_rescale,
    find_magnitude_threshold,
    trim_by_magnitude,
)
from interp_audit.merging.recipe import TASK_VECTOR_OPERATORS
from interp_audit.models.dtypes import get_compute_dtype
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.progress import ProgressCallback

DEFAULT_DENSITIES = {"ties": 0.2, "dare": 0.5}  # the fraction of a task vector that is retained
_CHUNK_SIZE = 2**17  # elements


def compute_weighted_sum(tensors: Sequence[Tensor], coefficients: Sequence[float]) -> Tensor:
    total = tensors[0] * coefficients[0]
    for tensor, coefficient in zip(tensors[1:], coefficients[1:], strict=True):
        total.add_(tensor, alpha=coefficient)
    return total


def normalize_weights(weights: Sequence[float]) -> list[float]:
    """Return `weights` divided by their sum."""
    return [weight / sum(weights) for weight in weights]


@dataclass(frozen=True)
class MergeOperator:
    """An element-wise merge method with its hyperparameters."""

    name: str  # "average", "slerp", "task-arithmetic", "ties" or "dare"
    weights: Sequence[float]  # one per parent
    density: float | None = None
    seed: int = 0

    def merge(
        self,
        parents: Sequence[LazyCheckpoint],
        base: LazyCheckpoint | None,
        dtype: torch.dtype,
        progress_callback: ProgressCallback = lambda tensor_count: None,
        device: torch.device | None = None,
    ) -> LazyCheckpoint:
        """Return a checkpoint whose tensors are merged when they are loaded.

        They are merged on `device`; by default on that of the first parent's tensor. The embeddings
        are tied if those of all inputs are.
        """
        if self.name not in TASK_VECTOR_OPERATORS:
            base = None

        def load_merged_tensor(key: str) -> Tensor:
            operator, inputs = self._select_inputs(key, parents, base)
            _, first = inputs[0]
            progress_callback(1)
            if not first.is_floating_point():
                return first
            flat_tensors = [tensor.to(device or first.device).flatten() for _, tensor in inputs]
            merged = operator._merge_tensors(key, flat_tensors, dtype)
            if merged.numel() and not all(bound.isfinite() for bound in merged.aminmax()):
                invalid_names = (name for name, tensor in inputs if not tensor.isfinite().all())
                source = next(invalid_names, f"the merged model, in {dtype}")
                raise InputError(f"Tensor {key} is not finite in {source}.")
            return merged.view(first.shape)

        models = [*parents, base] if base and parents[0].architecture else parents
        keys = dict.fromkeys(key for model in models for key in model.tensor_loaders)
        extra_keys = dict.fromkeys(key for parent in parents for key in parent.extra_tensor_loaders)
        return replace(
            parents[0],
            tensor_loaders={key: partial(load_merged_tensor, key) for key in keys},
            extra_tensor_loaders={key: partial(load_merged_tensor, key) for key in extra_keys},
        )

    def _select_inputs(
        self, key: str, parents: Sequence[LazyCheckpoint], base: LazyCheckpoint | None
    ) -> tuple[MergeOperator, list[tuple[str, Tensor]]]:
        """Return the operator for tensor `key`, and its inputs with their models' names.

        A task head is merged from the parents that have it. If `base` lacks it, it has no task
        vector, and is averaged.
        """
        indices = [index for index, parent in enumerate(parents) if parent.has_tensor(key)]
        inputs = [(parents[index].name, parents[index].load_tensor(key)) for index in indices]
        weights = [self.weights[index] for index in indices]
        if base and base.has_tensor(key):
            base_tensor = base.load_tensor(key)
            if base_tensor.shape == inputs[0][1].shape:
                if any(weights):
                    return replace(self, weights=weights), [*inputs, (base.name, base_tensor)]
                return MergeOperator("average", [1]), [(base.name, base_tensor)]
        if min(weights) < 0 and len(weights) > 1:
            raise InputError(f"`base` lacks {key}, so it cannot be merged with a negative weight.")
        name = "average" if self.name in TASK_VECTOR_OPERATORS else self.name
        return MergeOperator(name, weights if any(weights) else [1] * len(weights)), inputs

    def _merge_tensors(self, key: str, flat_tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
        """Merge the parents' `flat_tensors` [elements]. That of a base model comes last."""
        compute_dtype = get_compute_dtype(dtype)
        uses_task_vectors = self.name in TASK_VECTOR_OPERATORS
        if uses_task_vectors:
            sparsifiers = self._create_sparsifiers(key, flat_tensors, compute_dtype)
        else:
            coefficients = normalize_weights(self.weights)
            if self.name == "slerp":
                coefficients = compute_slerp_coefficients(flat_tensors, coefficients, _CHUNK_SIZE)
        merged = torch.empty_like(flat_tensors[0], dtype=dtype)
        for offset in range(0, len(merged), _CHUNK_SIZE):
            chunk_slice = slice(offset, offset + _CHUNK_SIZE)
            chunks = [tensor[chunk_slice].to(compute_dtype) for tensor in flat_tensors]
            if uses_task_vectors:
                merged[chunk_slice] = self._add_task_vectors(sparsifiers, chunks, offset)
            else:
                merged[chunk_slice] = compute_weighted_sum(chunks, coefficients)
        return merged

    def _create_sparsifiers(
        self, key: str, flat_tensors: list[Tensor], compute_dtype: torch.dtype
    ) -> list[Sparsifier]:
        """Return one function per parent that sparsifies successive chunks of its task vector."""
        *parents, base = flat_tensors
        density = self.density or DEFAULT_DENSITIES.get(self.name, 1)
        if self.name == "task-arithmetic" or density == 1:
            return [lambda chunk, offset: chunk] * len(parents)
        if self.name == "ties":
            thresholds = [
                find_magnitude_threshold(parent, base, density, compute_dtype, _CHUNK_SIZE)
                for parent in parents
            ]
            return [partial(trim_by_magnitude, threshold) for threshold in thresholds]
        key_hash = xxhash.xxh32_intdigest(key.encode())
        return [
            partial(drop_and_rescale, np.random.default_rng([self.seed, index, key_hash]), density)
            for index in range(len(parents))
        ]

    def _add_task_vectors(
        self, sparsifiers: list[Sparsifier], chunks: list[Tensor], offset: int
    ) -> Tensor:
        """Return the base model's chunk, the last of `chunks`, plus the merged task vectors."""
        *parents, base = chunks
        task_vectors = [
            sparsify(parent - base, offset)
            for sparsify, parent in zip(sparsifiers, parents, strict=True)
        ]
        weighted_delta = compute_weighted_sum(task_vectors, self.weights)
        if self.name != "ties":
            return base + weighted_delta
        elected_sign = weighted_delta.sign_().add_(0.5).sign_()  # 0 maps to +1
        magnitudes = [delta.mul_(elected_sign).relu_() for delta in task_vectors]  # 0 if opposed
        normalizer = compute_weighted_sum([delta.sign() for delta in magnitudes], self.weights)
        disjoint_mean = compute_weighted_sum(magnitudes, self.weights)
        disjoint_mean.div_(normalizer.clamp_(min=1e-30))
        return base + disjoint_mean.mul_(elected_sign)
