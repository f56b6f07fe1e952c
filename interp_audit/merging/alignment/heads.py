"""Match the attention heads of model 1 to those of model 0, and align the basis within each.

1. Compute second moments [d_head, d_head] of the queries (q), keys (k), head outputs (z) and
   output weights (o): for each head, and for each pair of heads of the two models.
2. Balance each head, so that q and k, and z and o, have equal second moments. That equalizes the
   two models' norms, and leaves only orthogonal transforms free.
3. Score each pair of heads [n_heads, n_heads] by the similarity of their QK and OV circuits.
4. Solve the linear assignment problem for KV heads together with their query heads.
5. Solve the orthogonal Procrustes problem within each matched KV head. Rotary channel pairs can
   only be rotated, and under a QK norm only negated.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from interp_audit.hooks.functional_model import ModelDimensions
from interp_audit.hooks.kernels import linear, matmul
from interp_audit.merging.alignment.moments import PairedMoments, compute_cosine_similarity
from interp_audit.merging.alignment.solvers import solve_assignment, solve_orthogonal_procrustes
from interp_audit.merging.alignment.symmetries import (
    BasisTransform,
    SpaceTransforms,
    create_head_transforms,
    create_query_matrices,
)
from interp_audit.models.weight_mapping import LayerWeights

_MIN_EIGENVALUE_RATIO = 1e-6  # to the largest; bounds the condition number of a balancing matrix


class _HeadMatrices(NamedTuple):
    """Matrices [..., d_head, d_head] for the QK circuit and for the OV circuit."""

    query: Tensor
    value: Tensor


def match_heads(
    layer_pair: Sequence[LayerWeights],
    moments: dict[str, PairedMoments],
    residual_transform: BasisTransform,
    dimensions: ModelDimensions,
    within_heads: bool,
) -> tuple[SpaceTransforms, SpaceTransforms]:
    """Return the transforms of model 0 and of model 1 that match one layer's attention heads.

    Without `within_heads`, heads are only permuted.
    """
    group_size = dimensions.n_heads // dimensions.n_kv_heads
    has_qk_norm = "q_norm" in layer_pair[0]

    def compute_moment_blocks(model_indices: tuple[int, int]) -> dict[str, Tensor]:
        matrices = _compute_second_moments(
            layer_pair, moments, residual_transform, dimensions, model_indices
        )
        return {name: _split_by_head(m, dimensions.d_head) for name, m in matrices.items()}

    balancing, self_circuits = [], []
    for index in (0, 1):
        diagonal_blocks = {
            name: blocks.diagonal().movedim(-1, 0).cpu().double()
            for name, blocks in compute_moment_blocks((index, index)).items()
        }
        matrices = _compute_head_balancing(diagonal_blocks, dimensions, within_heads, has_qk_norm)
        balancing.append(matrices)
        self_circuits.append(_compute_circuits(diagonal_blocks, matrices, matrices, group_size))
    cross_circuits = _compute_circuits(
        {name: blocks.cpu().double() for name, blocks in compute_moment_blocks((0, 1)).items()},
        row_balancing=_HeadMatrices(balancing[0].query[:, None], balancing[0].value[:, None]),
        column_balancing=_HeadMatrices(balancing[1].query[None], balancing[1].value[None]),
        group_size=group_size,
    )

    circuits = (cross_circuits, *self_circuits)
    qk_overlaps = [_compute_overlap(c.query, dimensions.rotary_dim, within_heads) for c in circuits]
    ov_overlaps = [_compute_overlap(c.value, 0, within_heads) for c in circuits]
    scores = compute_cosine_similarity(*qk_overlaps) + compute_cosine_similarity(*ov_overlaps)
    permutation = _solve_grouped_assignment(scores, group_size)
    if not within_heads:
        return {}, create_head_transforms(dimensions, permutation=permutation)

    rotations = _solve_head_procrustes(cross_circuits, permutation, dimensions, has_qk_norm)
    kv_permutation = permutation[::group_size] // group_size
    return (
        create_head_transforms(
            dimensions, query_matrices=balancing[0].query, value_matrices=balancing[0].value
        ),
        create_head_transforms(
            dimensions,
            permutation=permutation,
            query_matrices=rotations.query @ balancing[1].query[kv_permutation],
            value_matrices=rotations.value @ balancing[1].value[kv_permutation],
        ),
    )


def _compute_second_moments(
    layer_pair: Sequence[LayerWeights],
    moments: dict[str, PairedMoments],
    residual_transform: BasisTransform,
    dimensions: ModelDimensions,
    model_indices: tuple[int, int],
) -> dict[str, Tensor]:
    """Return the products of q, k, z and o between all head channels of the two `model_indices`."""
    row_output, column_output = (
        residual_transform(layer_pair[1]["o"].weight, 0) if index else layer_pair[0]["o"].weight
        for index in model_indices
    )
    second_moments = {
        "z": moments["heads"].get_covariance(*model_indices),
        "o": matmul(row_output.T, column_output),
    }
    input_covariance = moments["ln1"].get_covariance(*model_indices)
    for name in ("q", "k"):
        row_weight, column_weight = (layer_pair[index][name].weight for index in model_indices)
        means = [
            torch.nn.functional.linear(moments["ln1"].get_mean(index), *layer_pair[index][name])
            for index in model_indices
        ]
        if name == "k":  # the mean key affects the attention pattern only in rotary channels
            is_rotary = torch.arange(len(means[0])) % dimensions.d_head < dimensions.rotary_dim
            means = [mean * is_rotary.to(mean.device) for mean in means]
        covariance = linear(matmul(row_weight, input_covariance), column_weight)
        second_moments[name] = covariance + means[0].outer(means[1])
    return second_moments


def _split_by_head(matrix: Tensor, d_head: int) -> Tensor:
    """View `matrix` [heads * d_head, heads * d_head] as [heads, heads, d_head, d_head]."""
    head_count = len(matrix) // d_head
    return matrix.view(head_count, d_head, head_count, d_head).transpose(1, 2)


def _compute_head_balancing(
    blocks: dict[str, Tensor], dimensions: ModelDimensions, within_heads: bool, has_qk_norm: bool
) -> _HeadMatrices:
    """Return the matrices [n_kv_heads, d_head, d_head] that balance q with k, and z with o.

    `blocks` holds each head's second moments. A circuit that cannot be rescaled gets the identity.
    """
    k = blocks["k"]
    identity = torch.eye(dimensions.d_head, dtype=k.dtype).expand_as(k)
    if not within_heads:
        return _HeadMatrices(identity, identity)
    q, z, o = (blocks[name].unflatten(0, (dimensions.n_kv_heads, -1)).sum(1) for name in "qzo")
    value_matrices = _compute_balancing_transform(z, o)
    if has_qk_norm:
        return _HeadMatrices(identity, value_matrices)
    rotary_dim = dimensions.rotary_dim
    query_energy, _ = _project_rotary_pairs(q, rotary_dim)
    key_energy, _ = _project_rotary_pairs(k, rotary_dim)
    is_active = (query_energy > 0) & (key_energy > 0)
    scales = torch.where(is_active, key_energy / query_energy, 1) ** 0.25
    non_rotary = _compute_balancing_transform(
        q[:, rotary_dim:, rotary_dim:], k[:, rotary_dim:, rotary_dim:]
    )
    query_matrices = create_query_matrices(scales, torch.zeros_like(scales), non_rotary)
    return _HeadMatrices(query_matrices, value_matrices)


def _compute_balancing_transform(x: Tensor, y: Tensor) -> Tensor:
    """Return the symmetric M with M x M = M⁻¹ y M⁻¹, for second moments `x` and `y` [heads, n, n].

    A head whose `x` or `y` is zero gets the identity.
    """
    if x.numel() == 0:
        return x
    x_traces, y_traces = (matrices.diagonal(dim1=1, dim2=2).sum(1) for matrices in (x, y))
    is_active = torch.minimum(x_traces, y_traces)[:, None, None] > 1e-20
    identity = torch.eye(x.shape[-1])
    x = _compute_matrix_power(torch.where(is_active, x, identity), 1, _MIN_EIGENVALUE_RATIO)
    y = _compute_matrix_power(torch.where(is_active, y, identity), 1, _MIN_EIGENVALUE_RATIO)
    root = _compute_matrix_power(x, 0.5)
    inverse_root = _compute_matrix_power(x, -0.5)
    geometric_mean = inverse_root @ _compute_matrix_power(root @ y @ root, 0.5) @ inverse_root
    return _compute_matrix_power(geometric_mean, 0.5)


def _compute_matrix_power(
    matrices: Tensor, exponent: float, min_eigenvalue_ratio: float = 1e-15
) -> Tensor:
    """Raise symmetric `matrices` [heads, n, n] to `exponent`, with small eigenvalues clamped."""
    eigenvalues, eigenvectors = torch.linalg.eigh(matrices)
    eigenvalues = eigenvalues.clamp(min=min_eigenvalue_ratio * eigenvalues[:, -1:])
    return (eigenvectors * eigenvalues[:, None] ** exponent) @ eigenvectors.mT


def _compute_circuits(
    blocks: dict[str, Tensor],
    row_balancing: _HeadMatrices,
    column_balancing: _HeadMatrices,
    group_size: int,
) -> _HeadMatrices:
    """Balance the second moments in `blocks`, and return q + k and z + o for each query head."""

    def repeat_per_query_head(tensor: Tensor) -> Tensor:
        for axis in range(tensor.ndim - 2):
            if tensor.shape[axis] > 1:
                tensor = tensor.repeat_interleave(group_size, axis)
        return tensor

    def change_basis(block: Tensor, row_matrices: Tensor, column_matrices: Tensor) -> Tensor:
        left = repeat_per_query_head(row_matrices)
        right = repeat_per_query_head(column_matrices)
        return left @ block @ right.mT

    row_query, row_value = row_balancing
    column_query, column_value = column_balancing
    key_blocks = repeat_per_query_head(blocks["k"])
    q = change_basis(blocks["q"], row_query, column_query)
    k = change_basis(key_blocks, row_query.inverse().mT, column_query.inverse().mT)
    z = change_basis(blocks["z"], row_value, column_value)
    o = change_basis(blocks["o"], row_value.inverse().mT, column_value.inverse().mT)
    return _HeadMatrices(query=q + k / group_size, value=z + o)


def _project_rotary_pairs(blocks: Tensor, rotary_dim: int) -> tuple[Tensor, Tensor]:
    """Project each rotary pair's 2 x 2 submatrix of `blocks` onto the scaled rotations.

    Return twice the real and imaginary parts of that complex number, each [..., rotary_dim / 2].
    """
    first = torch.arange(rotary_dim // 2)
    second = first + rotary_dim // 2
    real = blocks[..., first, first] + blocks[..., second, second]
    imaginary = blocks[..., second, first] - blocks[..., first, second]
    return real, imaginary


def _compute_overlap(blocks: Tensor, rotary_dim: int, within_heads: bool) -> Tensor:
    """Return the norm of each block's projection onto the transforms that a head permits.

    Without `within_heads` only the identity is permitted, and the overlap is the trace.
    """
    if not within_heads:
        return blocks.diagonal(dim1=-2, dim2=-1).sum(-1)
    rotary_energy = torch.cat(_project_rotary_pairs(blocks, rotary_dim), -1).square().sum(-1) / 2
    non_rotary_energy = blocks[..., rotary_dim:, rotary_dim:].square().sum((-2, -1))
    return (rotary_energy + non_rotary_energy).sqrt()


def _solve_grouped_assignment(scores: Tensor, group_size: int) -> Tensor:
    """Return the best permutation [n_heads] that keeps each `group_size` query heads together."""
    if group_size == 1:
        return solve_assignment(scores)
    # [n_kv_heads, n_kv_heads, group_size, group_size]
    blocks = scores.unflatten(0, (-1, group_size)).unflatten(2, (-1, group_size)).transpose(1, 2)
    inner_permutations = torch.empty(blocks.shape[:3], dtype=torch.long)
    for group_pair in np.ndindex(blocks.shape[:2]):
        inner_permutations[group_pair] = solve_assignment(blocks[group_pair])
    kv_permutation = solve_assignment(blocks.gather(3, inner_permutations[..., None]).sum((2, 3)))
    offsets = inner_permutations[torch.arange(len(kv_permutation)), kv_permutation]
    return (kv_permutation[:, None] * group_size + offsets).flatten()


def _solve_head_procrustes(
    cross_circuits: _HeadMatrices,
    permutation: Tensor,
    dimensions: ModelDimensions,
    has_qk_norm: bool,
) -> _HeadMatrices:
    """Return the orthogonal matrices [n_kv_heads, d_head, d_head] that align the matched heads."""
    rotary_dim = dimensions.rotary_dim
    head_indices = torch.arange(dimensions.n_heads)
    query, value = (
        circuit[head_indices, permutation].unflatten(0, (dimensions.n_kv_heads, -1)).sum(1)
        for circuit in cross_circuits
    )
    real, imaginary = _project_rotary_pairs(query, rotary_dim)
    angles = torch.pi * (real < 0).double() if has_qk_norm else torch.atan2(imaginary, real)
    non_rotary = solve_orthogonal_procrustes(query[:, rotary_dim:, rotary_dim:])
    return _HeadMatrices(
        query=create_query_matrices(angles.cos(), angles.sin(), non_rotary),
        value=solve_orthogonal_procrustes(value),
    )
