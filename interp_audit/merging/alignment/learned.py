"""The `learned` aligner: optimize the parents' continuous symmetries by gradient descent.

1. Parameterize each parent's symmetries, with zero as the identity: a rotation of the residual
   stream [d_model, d_model], QK and OV matrices [n_layers, n_kv_heads, d_head, d_head], scales of
   the norms [d_model] and of gated neurons [d_mlp], and bias offsets [d_model].
2. In each step, transform the parents, average them, and take an Adam step on the cross-entropy
   between the average's prediction and the parents' mean prediction.
3. Apply the final transforms, with their matrices computed in float64.

Each set of scales has a geometric mean of 1, and each head matrix a determinant of ±1, so no
parent can be shrunk to let another dominate. Neurons and heads are not permuted.
"""

import torch
from torch import Tensor

from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.functional_model import ModelDimensions
from interp_audit.merging.alignment.symmetries import (
    NORM_READERS,
    BasisTransform,
    apply_transforms,
    create_head_transforms,
    create_neuron_transforms,
    create_query_matrices,
    scale_norm_weight,
    shift_bias,
)
from interp_audit.merging.parent_set import ParentSet
from interp_audit.merging.training.loop import (
    ADAM_BETAS,
    Student,
    scale_learning_rate,
    train_students,
)
from interp_audit.models.weight_mapping import LayerWeights, ModelWeights

_LEARNING_RATES = {"rotation": 0.008, "matrices": 0.025, "vectors": 0.035}  # by parameter group
_SHIFTABLE_BIASES = ("ln1", "ln2", "v")


def learn_alignment(
    parent_set: ParentSet, sequences: PackedSequences, step_count: int
) -> ParentSet:
    """Return the parents under the symmetries that minimize the loss of their average.

    The parents' norms must already be folded.
    """
    model = parent_set.functional_model
    symmetries = [SymmetryParameters(parent, model.dimensions) for parent in parent_set.parents]
    parameter_groups = [
        {
            "params": [tensor for symmetry in symmetries for tensor in symmetry.groups[group_name]],
            "lr": scale_learning_rate(learning_rate, model.dimensions.d_model),
        }
        for group_name, learning_rate in _LEARNING_RATES.items()
    ]

    def transform_parents(matrix_dtype: torch.dtype | None = None) -> ParentSet:
        parents = [symmetry.transform_weights(matrix_dtype) for symmetry in symmetries]
        return parent_set.with_parents(parents)

    student = Student(
        get_weights=lambda: transform_parents().average_parents(),
        optimizers=[torch.optim.Adam(parameter_groups, betas=ADAM_BETAS, fused=True)],
    )
    train_students(
        model,
        [student],
        sequences,
        step_count,
        parent_set.compute_targets,
        description="Learning the alignment",
    )
    return transform_parents(torch.float64)


class SymmetryParameters:
    """The trainable parameters of one parent's continuous symmetries. Zero is the identity."""

    def __init__(self, weights: ModelWeights, dimensions: ModelDimensions) -> None:
        self.weights = weights
        self.dimensions = dimensions
        n_layers, d_model, d_head = dimensions.n_layers, dimensions.d_model, dimensions.d_head
        head_shape = (n_layers, dimensions.n_kv_heads)
        non_rotary_dim = d_head - dimensions.rotary_dim
        shapes_by_group: dict[str, dict[str, tuple[int, ...]]] = {
            "rotation": {"residual": (d_model, d_model)},
            "matrices": {
                "values": (*head_shape, d_head, d_head),
                "non_rotary_queries": (*head_shape, non_rotary_dim, non_rotary_dim),
                "rotary_angles": (*head_shape, dimensions.rotary_dim // 2),
                "rotary_log_scales": (*head_shape, dimensions.rotary_dim // 2),
            },
            "vectors": {
                "ln1": (n_layers + 1, d_model),  # log-scales, indexed like `ModelWeights`
                "ln2": (n_layers + 1, d_model),
                "ln_f": (n_layers + 1, d_model),
                "bias_offsets": (len(_SHIFTABLE_BIASES), n_layers, d_model),
                "neuron_log_scales": (n_layers, dimensions.d_mlp),
            },
        }
        template = weights[0]["up"].weight
        self.parameters = {
            name: template.new_zeros(shape, requires_grad=True)
            for shapes in shapes_by_group.values()
            for name, shape in shapes.items()
        }
        self.groups = {
            group_name: [self.parameters[name] for name in shapes]
            for group_name, shapes in shapes_by_group.items()
        }

    def transform_weights(self, matrix_dtype: torch.dtype | None = None) -> ModelWeights:
        """Return the transformed parent. The matrices are computed in `matrix_dtype`, if given."""

        def cast_parameter(name: str) -> Tensor:
            return self.parameters[name].to(dtype=matrix_dtype)

        rotation = self._compute_cayley_rotation(cast_parameter("residual"))
        residual_transforms = {"residual": BasisTransform(matrices=rotation[None])}
        value_matrices = _to_volume_preserving_matrices(cast_parameter("values"))
        rotary_scales = _to_normalized_scales(cast_parameter("rotary_log_scales"))
        angles = cast_parameter("rotary_angles")
        non_rotary = _to_volume_preserving_matrices(cast_parameter("non_rotary_queries"))
        query_matrices = create_query_matrices(
            rotary_scales * angles.cos(), rotary_scales * angles.sin(), non_rotary
        )
        result = []
        for layer, layer_weights in enumerate(self.weights[:-1]):
            transforms = residual_transforms | create_head_transforms(
                self.dimensions,
                query_matrices=None if "q_norm" in layer_weights else query_matrices[layer],
                value_matrices=value_matrices[layer],
            )
            if "gate" in layer_weights:
                neuron_scales = _to_normalized_scales(self.parameters["neuron_log_scales"][layer])
                transforms |= create_neuron_transforms(scales=neuron_scales)
            layer_weights = self._scale_norms(apply_transforms(layer_weights, transforms), layer)
            if self.dimensions.uses_layer_norm:
                bias_offsets = self.parameters["bias_offsets"]
                for name, offsets in zip(_SHIFTABLE_BIASES, bias_offsets, strict=True):
                    layer_weights = shift_bias(layer_weights, name, offsets[layer])
            result.append(layer_weights)
        non_layer_weights = apply_transforms(self.weights[-1], residual_transforms)
        return [*result, self._scale_norms(non_layer_weights, self.dimensions.n_layers)]

    def _scale_norms(self, layer_weights: LayerWeights, layer: int) -> LayerWeights:
        """Apply the learned scales of `layer` to each norm in `layer_weights`, and its readers."""
        for norm_name in NORM_READERS:
            if norm_name in layer_weights:
                scales = _to_normalized_scales(self.parameters[norm_name][layer])
                layer_weights = scale_norm_weight(layer_weights, norm_name, scales)
        return layer_weights

    def _compute_cayley_rotation(self, parameter: Tensor) -> Tensor:
        """Return the Cayley transform of the skew-symmetric part of `parameter`.

        Under LayerNorm, the rotation fixes the all-ones vector.
        """
        skew = (parameter - parameter.T) / 2
        if self.dimensions.uses_layer_norm:
            skew = skew - skew.mean(0) - skew.mean(1, keepdim=True)
        identity = torch.eye(len(parameter), dtype=parameter.dtype, device=parameter.device)
        return torch.linalg.solve_ex(identity - skew, identity + skew).result


def _to_normalized_scales(log_scales: Tensor) -> Tensor:
    """Return exp(`log_scales`), normalized to a geometric mean of 1 over the last axis."""
    return (log_scales - log_scales.mean(-1, keepdim=True)).exp()


def _to_volume_preserving_matrices(parameter: Tensor) -> Tensor:
    """Return the identity plus `parameter` [..., n, n], scaled to a determinant of ±1."""
    size = parameter.shape[-1]
    if size == 0:
        return parameter
    matrices = parameter + torch.eye(size, dtype=parameter.dtype, device=parameter.device)
    return matrices * (-matrices.slogdet().logabsdet / size).exp()[..., None, None]
