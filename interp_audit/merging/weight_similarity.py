"""How closely two models are related, measured from their weights and never from their names."""

import math
import re
from collections.abc import Sequence
from itertools import combinations
from statistics import median

import torch

from interp_audit.errors import InputError
from interp_audit.merging.relations import RELATION_DESCRIPTIONS, Relation
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.records import Record

LAYER_TENSOR_PATTERN = re.compile(r"\.\d+\.")  # a tensor name that contains a layer index

_ENTRIES_PER_MATRIX = 2**16
_MAX_MATRIX_COUNT = 48
# Fine-tuning leaves cosines above 0.9. Full training runs from one initialization end between 0.05
# and 0.3, and those from different initializations within 0.01 of zero.
_MIN_FINE_TUNE_COSINE = 0.7
_MIN_SHARED_INITIALIZATION_COSINE = 0.03
_MIN_STANDARD_ERRORS = 6  # the cosine of n random entries has a standard error of 1 / sqrt(n)


class WeightSimilarity(Record):
    a: str
    b: str
    cosine: float  # the median over the layers' weight matrices
    relation: Relation

    @property
    def is_closely_related(self) -> bool:
        return self.relation in ("identical", "fine-tunes")

    def __str__(self) -> str:
        description = RELATION_DESCRIPTIONS[self.relation]
        return f"{self.a} and {self.b} {description} (cosine {self.cosine:z.3f})."


def compute_weight_similarity(a: LazyCheckpoint, b: LazyCheckpoint) -> WeightSimilarity:
    """Classify the relation of `a` and `b` by the cosine similarity of a sample of weights."""
    names = [name for name in a.tensor_loaders if name in b.tensor_loaders and _is_matrix(name)]
    # An odd stride is less likely to select the same matrix of every layer.
    stride = math.ceil(len(names) / _MAX_MATRIX_COUNT) | 1
    cosines = []
    entry_count = 0
    for name in names[::stride]:
        entries_a, entries_b = (
            model.load_tensor(name).flatten()[:_ENTRIES_PER_MATRIX].double().cpu()
            for model in (a, b)
        )
        cosines.append(torch.cosine_similarity(entries_a, entries_b, 0).nan_to_num().item())
        entry_count += len(entries_a)
    cosine = median(cosines or [0])
    noise_threshold = _MIN_STANDARD_ERRORS / math.sqrt(entry_count or 1)
    relation: Relation = "independent"
    if cosine > _MIN_FINE_TUNE_COSINE:
        is_identical = all(
            b.has_tensor(name) and _are_tensors_equal(a.load_tensor(name), b.load_tensor(name))
            for name in [*names, *a.all_tensor_loaders]
        )
        relation = "identical" if is_identical else "fine-tunes"
    elif cosine > max(_MIN_SHARED_INITIALIZATION_COSINE, noise_threshold):
        relation = "shared initialisation"
    return WeightSimilarity(a=a.name, b=b.name, cosine=cosine, relation=relation)


def _is_matrix(name: str) -> bool:
    """Return whether the tensor `name` is a layer's weight, other than that of a norm."""
    is_layer_weight = bool(LAYER_TENSOR_PATTERN.search(name)) and name.endswith("weight")
    return is_layer_weight and "norm" not in name and "ln_" not in name


def _are_tensors_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Compare values across dtypes and devices, in chunks, stopping at the first difference."""
    chunks_a, chunks_b = (tensor.flatten().split(_ENTRIES_PER_MATRIX) for tensor in (a, b))
    return a.shape == b.shape and all(
        torch.equal(chunk_a.double(), chunk_b.to(chunk_a.device).double())
        for chunk_a, chunk_b in zip(chunks_a, chunks_b, strict=True)
    )


def compute_pairwise_similarities(models: Sequence[LazyCheckpoint]) -> list[WeightSimilarity]:
    return [compute_weight_similarity(a, b) for a, b in combinations(models, 2)]


def describe_unrelated_base(base: LazyCheckpoint, parents: Sequence[LazyCheckpoint]) -> str | None:
    """Return a sentence on the first of `parents` that is not a fine-tune of `base`, if any."""
    for parent in parents:
        similarity = compute_weight_similarity(base, parent)
        if not similarity.is_closely_related:
            return (
                f"{parent.name} is not a fine-tune of {base.name}: the cosine similarity of their "
                f"weights is {similarity.cosine:z.2f}, expected near 1."
            )
    return None


def validate_base_model(base: LazyCheckpoint, parents: Sequence[LazyCheckpoint]) -> None:
    """Raise unless each of `parents` is identical to `base` or is a fine-tune of it."""
    if reason := describe_unrelated_base(base, parents):
        raise InputError(
            f"{reason} Set `base` to the model that was fine-tuned, or omit it and use "
            '`method="auto"`.'
        )
