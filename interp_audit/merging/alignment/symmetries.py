"""The weight-space symmetries of GPT-2, GPT-NeoX and Llama: transforms that preserve all outputs.

1. `AXIS_SPACES` names the vector space of each axis of each weight matrix [d_out, d_in].
2. A symmetry is one `BasisTransform` per space. Spaces that meet in an inner product (queries
   and keys; values and the inputs of `o`) get a matrix M and its inverse transpose.
3. `apply_transforms` changes the basis of every axis that lies in a transformed space.

A permutation of the residual stream commutes with the norms. A rotation does so only after
`fold_layer_norms`. A *reader* is a linear map whose input is a norm's output, and a *writer* one
whose output is added to the residual stream. All functions are differentiable and out of place.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from interp_audit.errors import InputError
from interp_audit.hooks.functional_model import ModelDimensions
from interp_audit.hooks.kernels import linear, matmul
from interp_audit.merging.recipe import STREAMED_METHODS
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.models.weight_mapping import (
    GPT2,
    LLAMA,
    NEOX,
    QKV,
    LayerWeights,
    ModelWeights,
    WeightAndBias,
)

# A bias lies in the space of axis 0. An architecture has the components of its weight mapping.
AXIS_SPACES: dict[str, tuple[str, ...]] = {
    "embed": ("tokens", "residual"),
    "pos": ("tokens", "residual"),
    "ln1": ("residual",),
    "q": ("queries", "residual"),
    "k": ("keys", "residual"),
    "v": ("values", "residual"),
    "q_norm": ("head_channels",),
    "k_norm": ("head_channels",),
    "o": ("residual", "heads"),
    "ln2": ("residual",),
    "gate": ("gate_outputs", "residual"),
    "up": ("up_outputs", "residual"),
    "down": ("residual", "neurons"),
    "ln_f": ("residual",),
    "unembed": ("tokens", "residual"),
}
NORM_READERS = {"ln1": QKV, "ln2": ("gate", "up"), "ln_f": ("unembed",)}
_RESIDUAL_WRITERS = ("embed", "pos", "o", "down")


class UnknownSymmetriesError(InputError):
    """`AXIS_SPACES` does not describe the architecture of a model."""


def has_known_symmetries(model: LazyCheckpoint) -> bool:
    """Return whether `AXIS_SPACES` describes the architecture of `model`."""
    architecture = model.architecture
    return architecture is not None and architecture.weight_mapping in (GPT2, NEOX, LLAMA)


def validate_known_symmetries(model: LazyCheckpoint) -> None:
    """Raise `UnknownSymmetriesError` unless `model` can be aligned and refitted."""
    if not has_known_symmetries(model):
        raise UnknownSymmetriesError(
            f"{model.name} is a {model.task_class_name or model.config.model_type} model, whose "
            f"symmetries are not known, so it cannot be aligned or refitted. "
            f"Set `method` to {STREAMED_METHODS}."
        )


@dataclass(frozen=True)
class BasisTransform:
    """A change of basis of a space that consists of equal blocks, such as heads or neurons.

    Block i becomes `matrices[i] @ blocks[permutation[i]]`. None stands for the identity.
    """

    permutation: Tensor | None = None  # [block_count]
    matrices: Tensor | None = None  # [block_count, block_size, block_size]

    def __call__(self, tensor: Tensor, axis: int) -> Tensor:
        """Return `tensor` with the basis of `axis` changed."""
        if self.permutation is not None:
            blocks = tensor.unflatten(axis, (len(self.permutation), -1))
            blocks = blocks.index_select(axis, self.permutation.to(tensor.device))
            tensor = blocks.flatten(axis, axis + 1)
        if self.matrices is None:
            return tensor
        matrices = self.matrices.to(tensor)
        block_count, block_size, _ = matrices.shape
        if block_count == 1 and tensor.ndim == 2:
            return matmul(matrices[0], tensor) if axis == 0 else linear(tensor, matrices[0])
        rows = tensor.movedim(axis, 0)
        blocks = rows.reshape(block_count, block_size, -1)
        transformed = matrices * blocks if block_size == 1 else matrices @ blocks
        return transformed.reshape(rows.shape).movedim(0, axis).contiguous()


SpaceTransforms = dict[str, BasisTransform]  # by the space names of `AXIS_SPACES`


def apply_transforms(
    layer_weights: LayerWeights, transforms: Mapping[str, BasisTransform]
) -> LayerWeights:
    """Return `layer_weights` with the basis of each space in `transforms` changed.

    Norms are permuted but never rotated, so a rotation is exact only after `fold_layer_norms`.
    """
    result = {}
    for name, (weight, bias) in layer_weights.items():
        for axis, space in enumerate(AXIS_SPACES[name]):
            transform = transforms.get(space)
            if transform is None or (name in NORM_READERS and transform.matrices is not None):
                continue
            weight = transform(weight, axis)
            if axis == 0 and bias is not None:
                bias = transform(bias, 0)
        result[name] = WeightAndBias(weight, bias)
    return result


def create_head_transforms(
    dimensions: ModelDimensions,
    *,
    permutation: Tensor | None = None,
    query_matrices: Tensor | None = None,
    value_matrices: Tensor | None = None,
) -> SpaceTransforms:
    """Return the transforms of Q, K, V and O that permute heads and change the basis within each.

    `permutation` [n_heads] must keep the query heads of each KV head together. The matrices are
    [n_kv_heads, d_head, d_head]; K and O get their inverse transposes.
    """
    group_size = dimensions.n_heads // dimensions.n_kv_heads
    kv_permutation = None if permutation is None else permutation[::group_size] // group_size

    def repeat_per_query_head(matrices: Tensor | None) -> Tensor | None:
        return None if matrices is None else matrices.repeat_interleave(group_size, 0)

    return {
        "queries": BasisTransform(permutation, repeat_per_query_head(query_matrices)),
        "keys": BasisTransform(kv_permutation, _invert_and_transpose(query_matrices)),
        "values": BasisTransform(kv_permutation, value_matrices),
        "heads": BasisTransform(
            permutation, repeat_per_query_head(_invert_and_transpose(value_matrices))
        ),
    }


def create_query_matrices(real: Tensor, imaginary: Tensor, non_rotary: Tensor) -> Tensor:
    """Return block-diagonal matrices [..., d_head, d_head] that commute with rotary embeddings.

    Each rotary channel pair is multiplied by a complex number (`real` and `imaginary`, both
    [..., rotary_dim / 2]), and the remaining channels by the square matrix `non_rotary`.
    """
    a, b = real.diag_embed(), imaginary.diag_embed()
    rotary = torch.cat([torch.cat([a, -b], -1), torch.cat([b, a], -1)], -2)
    rotary_dim, non_rotary_dim = rotary.shape[-1], non_rotary.shape[-1]
    upper_left = pad(rotary, (0, non_rotary_dim, 0, non_rotary_dim))
    lower_right = pad(non_rotary, (rotary_dim, 0, rotary_dim, 0))
    return upper_left + lower_right


def create_neuron_transforms(
    *, permutation: Tensor | None = None, scales: Tensor | None = None
) -> SpaceTransforms:
    """Return the transforms that permute MLP neurons and move `scales` from `down` to `up`.

    Both arguments are [d_mlp]. Scaling is a symmetry only of a gated MLP, which is linear in `up`.
    """
    up_scales = None if scales is None else scales.view(-1, 1, 1)
    down_scales = None if scales is None else 1 / scales.view(-1, 1, 1)
    return {
        "gate_outputs": BasisTransform(permutation),
        "up_outputs": BasisTransform(permutation, up_scales),
        "neurons": BasisTransform(permutation, down_scales),
    }


def _invert_and_transpose(matrices: Tensor | None) -> Tensor | None:
    return None if matrices is None else torch.linalg.inv_ex(matrices).inverse.mT


def get_reader_names(layer_weights: LayerWeights, norm_name: str) -> list[str]:
    """Return the names of the linear maps in `layer_weights` whose input is that norm's output."""
    return [name for name in NORM_READERS[norm_name] if name in layer_weights]


def scale_norm_weight(layer_weights: LayerWeights, norm_name: str, scales: Tensor) -> LayerWeights:
    """Multiply a norm's weight and bias by `scales` [d_model], and divide its readers by them."""
    result = dict(layer_weights)
    weight, bias = layer_weights[norm_name]
    result[norm_name] = WeightAndBias(weight * scales, None if bias is None else bias * scales)
    for name in get_reader_names(layer_weights, norm_name):
        weight, bias = layer_weights[name]
        result[name] = WeightAndBias(weight / scales, bias)
    return result


def shift_bias(layer_weights: LayerWeights, source_name: str, offset: Tensor) -> LayerWeights:
    """Add `offset` to the bias of "ln1", "ln2" or "v", and cancel it in the next linear maps.

    All components involved must have a bias.
    """
    consumer_names = ["o"] if source_name == "v" else get_reader_names(layer_weights, source_name)
    result = dict(layer_weights)
    for name in (source_name, *consumer_names):
        weight, bias = layer_weights[name]
        assert bias is not None
        shifted_bias = bias + offset if name == source_name else bias - weight @ offset
        result[name] = WeightAndBias(weight, shifted_bias)
    return result


def fold_layer_norms(weights: ModelWeights, dimensions: ModelDimensions) -> ModelWeights:
    """Fold each norm's weight and bias into its readers, and center the unembedding.

    Under LayerNorm the writers are centered too. Log-probabilities do not change.
    """
    result = []
    for layer_weights in map(dict, weights):
        if "unembed" in layer_weights:  # Pythia's logits share an offset that dominates the weights
            unembedding = layer_weights["unembed"].weight
            layer_weights["unembed"] = WeightAndBias(_subtract_mean(unembedding, 0))
        for norm_name in NORM_READERS.keys() & layer_weights.keys():
            norm = layer_weights[norm_name]
            for name in get_reader_names(layer_weights, norm_name):
                layer_weights[name] = _fold_norm_into_reader(norm, layer_weights[name])
            bias_value = 1 if norm_name == "ln_f" else 0  # see `_fold_norm_into_reader`
            bias = None if norm.bias is None else torch.full_like(norm.bias, bias_value)
            layer_weights[norm_name] = WeightAndBias(torch.ones_like(norm.weight), bias)
        if dimensions.uses_layer_norm:
            for name in layer_weights.keys() & _RESIDUAL_WRITERS:
                weight, bias = layer_weights[name]
                layer_weights[name] = WeightAndBias(
                    _subtract_mean(weight, AXIS_SPACES[name].index("residual")),
                    None if bias is None else _subtract_mean(bias, 0),
                )
        result.append(layer_weights)
    return result


def _fold_norm_into_reader(norm: WeightAndBias, reader: WeightAndBias) -> WeightAndBias:
    """Return the linear map that applies the affine part of `norm` and then `reader`.

    The unembedding has no bias to absorb LayerNorm's. So the final norm, whose output otherwise
    sums to 0, gets a bias of all ones, and the unembedding stores its bias along that direction.
    """
    weight = reader.weight * norm.weight
    if norm.bias is None:
        return WeightAndBias(weight, reader.bias)
    weight = _subtract_mean(weight, 1)
    folded_bias = reader.weight @ norm.bias
    if reader.bias is None:
        return WeightAndBias(weight.add_(folded_bias[:, None] / len(norm.bias)))
    return WeightAndBias(weight, reader.bias + folded_bias)


def _subtract_mean(tensor: Tensor, axis: int) -> Tensor:
    return tensor - tensor.mean(axis, keepdim=True)
