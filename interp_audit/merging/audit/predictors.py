"""Predictors of merge quality that are measured on two parents before they are merged.

1. Weights: cosine similarities, and relative distances before and after alignment.
2. Activations: the linear CKA of the residual streams [samples, d_model] after each block, and
   their relative distance under the best permutation, Procrustes rotation and transport plan.
3. The cosine between the task vectors, and the overlap of the vocabularies.
"""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

import torch
from torch import Tensor

from interp_audit.hooks.engine.oom_retry import retry_on_oom
from interp_audit.hooks.functional_model import FunctionalModel
from interp_audit.hooks.kernels import matmul
from interp_audit.merging.alignment.aligners import compute_relative_distance, prepare_parents
from interp_audit.merging.alignment.moments import PairedInputs
from interp_audit.merging.alignment.solvers import (
    solve_assignment,
    solve_entropic_transport,
    solve_orthogonal_procrustes,
)
from interp_audit.merging.alignment.symmetries import has_known_symmetries
from interp_audit.merging.merger import Merger
from interp_audit.merging.vocabulary.remapping import compute_vocabulary_overlap
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.models.weight_mapping import ModelWeights
from interp_audit.stats import to_finite_or_none

_ALIGNERS_BY_SUFFIX = {"perm": "permute", "orth": "procrustes"}
_MAX_SAMPLE_COUNT = 4096
_ENTROPY_REGULARIZATION = 0.1  # in standard deviations of the transport's scores
_SINKHORN_ITERATIONS = 200


@retry_on_oom
def compute_predictors(merger: Merger, base: LazyCheckpoint | None) -> dict[str, float | None]:
    """Return the predictors of the two parents of `merger` by name; None where not finite."""
    model, parent_set = merger.functional_model, merger.parent_set
    a, b = (parent.model for parent in merger.parents)
    body_keys = [key for key in a.tensor_loaders if key not in model.weight_mapping.embedding_keys]
    predictors = {
        "weight_cosine": _compute_cosine(_iterate_tensors([a, b])),
        "weight_cosine_body": _compute_cosine(_iterate_tensors([a, b], body_keys)),
    }
    predictors["d_raw"], predictors["bnd_raw"] = _compute_distances(model, parent_set.parents)
    if has_known_symmetries(a):
        for suffix, aligner in _ALIGNERS_BY_SUFFIX.items():
            before = torch.tensor(_compute_distances(model, prepare_parents(parent_set, aligner)))
            after = _compute_distances(model, merger.align(aligner).parents)
            global_fraction, mean_fraction = ((before - torch.tensor(after)) / before).tolist()
            predictors[f"qmd_{suffix}"], predictors[f"bnd_{suffix}"] = after
            predictors[f"coord_share_{suffix}"] = global_fraction
            predictors[f"coord_share_bnd_{suffix}"] = mean_fraction
    inputs = merger.get_paired_inputs(1).truncate(_MAX_SAMPLE_COUNT)
    predictors |= _compute_activation_predictors(
        parent_set.parent_models, parent_set.parents, inputs
    )
    if base:
        task_vectors = ((x - origin, y - origin) for x, y, origin in _iterate_tensors([a, b, base]))
        predictors["task_vector_cosine"] = _compute_cosine(task_vectors)
    predictors["vocab_overlap"] = compute_vocabulary_overlap(a, b)
    return {name: to_finite_or_none(value) for name, value in predictors.items()}


def _iterate_tensors(
    checkpoints: Sequence[LazyCheckpoint], keys: Sequence[str] | None = None
) -> Iterator[tuple[Tensor, ...]]:
    """Yield each key's tensors from all `checkpoints`, flattened and in float64.

    `keys` defaults to those of the first two. Embeddings of unequal shape are skipped.
    """
    a, b, *_ = checkpoints
    for key in keys or dict.fromkeys([*a.tensor_loaders, *b.tensor_loaders]):
        first, *others = (checkpoint.load_tensor(key) for checkpoint in checkpoints)
        if all(other.shape == first.shape for other in others):
            yield tuple(tensor.to(first.device).flatten().double() for tensor in (first, *others))


def _compute_cosine(vector_pairs: Iterable[tuple[Tensor, ...]]) -> float:
    """Return the cosine between the concatenated first and second vectors of `vector_pairs`."""
    products = [torch.stack([x @ y, x @ x, y @ y]) for x, y in vector_pairs]
    xy, xx, yy = torch.stack(products).sum(0)
    return (xy / (xx * yy).sqrt()).item()


def _compute_distances(
    model: FunctionalModel, weight_pair: Sequence[ModelWeights]
) -> tuple[float, float]:
    """Return the relative distance of all weights as one vector, and its mean over tensors."""
    checkpoints = [model.to_lazy_checkpoint(weights) for weights in weight_pair]
    rows = [
        torch.stack([compute_relative_distance(x, y), (x - y).norm(), x.norm(), y.norm()])
        for x, y in _iterate_tensors(checkpoints)
    ]
    table = torch.stack(rows)
    difference_norm, *parent_norms = table[:, 1:].norm(dim=0).tolist()
    return difference_norm / fmean(parent_norms), table[:, 0].mean().item()


def _compute_activation_predictors(
    models: Sequence[FunctionalModel], weight_pair: Sequence[ModelWeights], inputs: PairedInputs
) -> dict[str, float]:
    """Return the CKA and the aligned distances of the two models' residual streams x and y.

    Each layer's samples are centered and scaled to unit norm. One alignment serves all layers.
    """
    d_model, n_layers = models[0].dimensions.d_model, models[0].dimensions.n_layers
    cross_products = torch.zeros(d_model, d_model, dtype=torch.float64)  # xᵀy
    second_gram = torch.zeros_like(cross_products)  # yᵀy
    layer_ckas = []
    sample_iterators = [
        _iterate_residual_samples(models[index], weight_pair[index], inputs, index)
        for index in (0, 1)
    ]
    for layer_samples in zip(*sample_iterators, strict=True):
        x, y = map(_center_and_normalize, layer_samples)
        layer_ckas.append(compute_linear_cka(x, y))
        cross_products += matmul(x.T, y).cpu() / n_layers
        second_gram += matmul(y.T, y).cpu() / n_layers
    transport_logits = cross_products / (_ENTROPY_REGULARIZATION * cross_products.std())
    alignments = {
        "perm": torch.eye(d_model, dtype=torch.float64)[solve_assignment(cross_products)],
        "procrustes": solve_orthogonal_procrustes(cross_products),
        "ot": solve_entropic_transport(transport_logits, _SINKHORN_ITERATIONS),
    }
    predictors = {"cka_mean": fmean(layer_ckas), "cka_last": layer_ckas[-1]}
    for name, matrix in alignments.items():
        aligned_squared_norm = (matrix @ second_gram * matrix).sum()  # that of x is 1
        squared_distance = 1 + aligned_squared_norm - 2 * (matrix * cross_products).sum()
        distance = squared_distance.clamp(min=0).sqrt()
        predictors[f"qmd_act_{name}"] = (2 * distance / (1 + aligned_squared_norm.sqrt())).item()
    return predictors


def _center_and_normalize(samples: Tensor) -> Tensor:
    """Return `samples` [count, channels] with zero mean per channel, and a Frobenius norm of 1."""
    centered = samples - samples.mean(0)
    return centered / centered.norm()


def _iterate_residual_samples(
    model: FunctionalModel, weights: ModelWeights, inputs: PairedInputs, model_index: int
) -> Iterator[Tensor]:
    """Yield the residual stream [samples, d_model] after each block.

    Start tokens are excluded: their states are identical, and often have very large norms.
    """
    batches = list(inputs.sequences[model_index].iterate_batches())
    for outputs in zip(*(model.iterate_layers(weights, batch) for batch in batches), strict=True):
        samples = [
            inputs.extract_samples(batch, states.residual.flatten(0, 1), skip_start_tokens=True)
            for batch, (states, _) in zip(batches, outputs, strict=True)
        ]
        yield torch.cat(samples)


def compute_linear_cka(x: Tensor, y: Tensor) -> float:
    """Return the linear CKA of `x` and `y` [samples, channels], from the unbiased HSIC estimator.

    No [samples, samples] matrix is formed.
    """
    n = len(x)
    x, y = x - x.mean(0), y - y.mean(0)

    def compute_hsic(a: Tensor, b: Tensor) -> Tensor:
        a_diagonal, b_diagonal = a.square().sum(1).double(), b.square().sum(1).double()
        kernel_product = matmul(a.T, b).double().square().sum()
        diagonal_term = a_diagonal @ b_diagonal * n / (n - 2)
        trace_term = a_diagonal.sum() * b_diagonal.sum() / ((n - 1) * (n - 2))
        return kernel_product - diagonal_term + trace_term

    return (compute_hsic(x, y) / (compute_hsic(x, x) * compute_hsic(y, y)).sqrt()).item()
