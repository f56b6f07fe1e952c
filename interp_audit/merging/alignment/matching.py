"""Match the residual channels and MLP neurons of model 1 to those of model 0.

Residual stream, with one transform for all layers:

1. Sum the cross-correlations or cross-covariances [d_model, d_model] of the normalized stream.
2. Solve the linear assignment problem for a permutation (Git Re-Basin's activation matching), or
   the orthogonal Procrustes problem for a rotation.

Neurons, in each layer:

1. Add the similarities [d_mlp, d_mlp] of activations, input weights and output weights, which
   combines Git Re-Basin's activation matching and weight matching.
2. Solve the linear assignment problem.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from interp_audit.hooks.functional_model import ModelDimensions
from interp_audit.hooks.kernels import linear, matmul
from interp_audit.merging.alignment.moments import (
    ActivationStatistics,
    PairedMoments,
    compute_cosine_similarity,
)
from interp_audit.merging.alignment.solvers import solve_assignment, solve_orthogonal_procrustes
from interp_audit.merging.alignment.symmetries import (
    BasisTransform,
    SpaceTransforms,
    create_neuron_transforms,
    get_reader_names,
)
from interp_audit.models.weight_mapping import LayerWeights

# The weight of the means' outer product, relative to the covariance. The mean is most of Pythia's
# final residual stream, so it must be matched too.
_MEAN_WEIGHT = 0.3


def _get_residual_moments(statistics: ActivationStatistics) -> list[PairedMoments]:
    """Return the moments of the normalized residual stream before each block and after the last."""
    return [layer[name] for layer in statistics for name in ("ln1", "ln_f") if name in layer]


def find_residual_permutation(statistics: ActivationStatistics) -> BasisTransform:
    """Return the permutation of model 1's residual channels that correlates best with model 0's."""
    correlations = [moments.compute_correlation() for moments in _get_residual_moments(statistics)]
    return BasisTransform(permutation=solve_assignment(torch.stack(correlations).sum(0)))


def find_residual_rotation(
    statistics: ActivationStatistics, dimensions: ModelDimensions
) -> BasisTransform:
    """Return the Procrustes rotation of model 1's residual stream onto model 0's, in all layers."""
    cross_products = torch.zeros(dimensions.d_model, dimensions.d_model, dtype=torch.float64)
    for moments in _get_residual_moments(statistics):
        mean_product = moments.get_mean(0).outer(moments.get_mean(1))
        cross_products += (moments.get_covariance(0, 1) + _MEAN_WEIGHT * mean_product).cpu()
    return solve_residual_procrustes(cross_products, dimensions)


def solve_residual_procrustes(
    cross_products: Tensor, dimensions: ModelDimensions
) -> BasisTransform:
    """Return the orthogonal transform nearest to `cross_products` [d_model, d_model].

    Under LayerNorm it must fix the all-ones vector, so it is solved in the orthogonal complement.
    """
    cross_products = cross_products.double().cpu()
    if not dimensions.uses_layer_norm:
        return BasisTransform(matrices=solve_orthogonal_procrustes(cross_products)[None])
    ones = torch.ones(dimensions.d_model, 1, dtype=torch.float64)
    complement = torch.linalg.qr(ones, "complete").Q[:, 1:]
    complement_rotation = solve_orthogonal_procrustes(complement.T @ cross_products @ complement)
    rotation = complement @ complement_rotation @ complement.T + 1 / dimensions.d_model
    return BasisTransform(matrices=rotation[None])


def match_neurons(
    layer_pair: Sequence[LayerWeights],
    moments: dict[str, PairedMoments],
    residual_transform: BasisTransform,
    rescale: bool,
) -> tuple[SpaceTransforms, SpaceTransforms]:
    """Return the transforms of model 0 and of model 1 that match one layer's MLP neurons.

    With `rescale`, gated neurons also get matching signs, and `up` and `down` of equal norm.
    """
    similarities = _compute_weight_similarities(layer_pair, moments["ln2"], residual_transform)
    # These three terms change sign with a gated neuron's scale.
    signed = moments["neurons"].compute_correlation() + similarities["up"] + similarities["down"]
    if not (rescale and "gate" in similarities):
        permutation = solve_assignment(signed + similarities.get("gate", 0))
        return {}, create_neuron_transforms(permutation=permutation)
    permutation = solve_assignment(signed.abs() + similarities["gate"])
    signs = torch.where(signed.gather(1, permutation[:, None])[:, 0] < 0, -1, 1)
    first_scales, second_scales = map(_compute_balancing_scales, layer_pair)
    return (
        create_neuron_transforms(scales=first_scales),
        create_neuron_transforms(
            permutation=permutation, scales=signs * second_scales[permutation]
        ),
    )


def _compute_weight_similarities(
    layer_pair: Sequence[LayerWeights],
    input_moments: PairedMoments,
    residual_transform: BasisTransform,
) -> dict[str, Tensor]:
    """Return the cosines [d_mlp, d_mlp] between the two models' neurons, for each MLP matrix.

    Input weights are compared in the inner product that the inputs' covariance defines.
    """
    second_covariance = residual_transform(input_moments.get_covariance(1, 1), 0)
    covariance = input_moments.get_covariance(0, 0) + residual_transform(second_covariance, 1)
    similarities = {}
    for name in (*get_reader_names(layer_pair[0], "ln2"), "down"):
        first, second = (layer_weights[name].weight for layer_weights in layer_pair)
        if name == "down":
            first, second = first.T, residual_transform(second.T, 1)
            first_weighted, second_weighted = first, second
        else:
            second = residual_transform(second, 1)
            first_weighted, second_weighted = matmul(first, covariance), matmul(second, covariance)
        similarities[name] = compute_cosine_similarity(
            linear(first_weighted, second),
            (first_weighted * first).sum(1),
            (second_weighted * second).sum(1),
        )
    return similarities


def _compute_balancing_scales(layer_weights: LayerWeights) -> Tensor:
    """Return the scales [d_mlp] that give each neuron's `up` row and `down` column equal norms."""
    up_norms = layer_weights["up"].weight.norm(dim=1)
    down_norms = layer_weights["down"].weight.norm(dim=0)
    return torch.where((up_norms > 0) & (down_norms > 0), down_norms / up_norms, 1).sqrt()
