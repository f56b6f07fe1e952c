"""Transform the parents into the basis of the first parent, without changing their outputs.

For each other parent:

1. Fold the norms into the linear maps, unless the aligner is `permute`.
2. Collect the cross-covariances of its activations with those of the first parent (`moments`).
3. Align the residual stream with one matrix [d_model, d_model]: a permutation as in Git Re-Basin
   (`permute`), or an orthogonal Procrustes rotation (`procrustes`, `rotate`).
4. Permute the MLP neurons [d_mlp] (`matching`) and attention heads [n_heads] (`heads`) of each
   layer. `rotate` also rescales gated neurons, and changes the basis [d_head, d_head] of each head.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.functional_model import FunctionalModel
from interp_audit.hooks.kernels import matmul
from interp_audit.merging.alignment.heads import match_heads
from interp_audit.merging.alignment.matching import (
    find_residual_permutation,
    find_residual_rotation,
    match_neurons,
    solve_residual_procrustes,
)
from interp_audit.merging.alignment.moments import (
    ActivationStatistics,
    PairedInputs,
    collect_activation_statistics,
)
from interp_audit.merging.alignment.symmetries import (
    BasisTransform,
    SpaceTransforms,
    apply_transforms,
    fold_layer_norms,
    scale_norm_weight,
)
from interp_audit.merging.parent_set import ParentSet, ValidationEvaluator
from interp_audit.models.weight_mapping import ModelWeights, flatten_weights
from interp_audit.progress import show_progress

LayerTransforms = list[SpaceTransforms]  # one entry per entry of `ModelWeights`
_MAX_WORKER_COUNT = 4

_AMPLIFICATION_LOG_SCALES = (0.35, 0.7)
_MIN_AMPLIFICATION_TOKENS, _MAX_AMPLIFICATION_TOKENS = 256, 1024
_MIN_LOSS_IMPROVEMENT = 0.01  # nats per token


def align_parents(
    parent_set: ParentSet,
    get_paired_inputs: Callable[[int], PairedInputs],
    aligner: str,
    compute_distance: Callable[[int, ModelWeights, ModelWeights], float] | None = None,
) -> ParentSet:
    """Align all parents to the first by `aligner`: "permute", "procrustes" or "rotate".

    The residual, neuron and head transforms are applied in that order. With `compute_distance`,
    each is skipped if it increases the distance to the first parent. Both callbacks take the index
    of the parent that is being aligned.
    """
    model = parent_set.functional_model
    anchor, *other_parents = prepare_parents(parent_set, aligner)
    aligned_parents = []
    for index, parent in enumerate(other_parents, 1):
        statistics = collect_activation_statistics(
            (model, parent_set.parent_models[index]), (anchor, parent), get_paired_inputs(index)
        )
        if aligner == "permute":
            residual_transform = find_residual_permutation(statistics)
        else:
            residual_transform = find_residual_rotation(statistics, model.dimensions)
        anchor_transforms, steps = _match_layers(
            model, (anchor, parent), statistics, residual_transform, rescale=aligner == "rotate"
        )
        for transforms in steps:
            candidate = _transform_model(parent, transforms)
            if compute_distance is None or (
                compute_distance(index, anchor, candidate)
                <= compute_distance(index, anchor, parent)
            ):
                parent = candidate
        aligned_parents.append(parent)
    # The anchor is only balanced, which does not depend on the parent that it is paired with.
    return parent_set.with_parents([_transform_model(anchor, anchor_transforms), *aligned_parents])


def align_by_embeddings(
    parent_set: ParentSet,
    source_token_ids: Tensor,
    get_paired_inputs: Callable[[int], PairedInputs] | None,
) -> ParentSet:
    """Rotate each parent onto the first by Procrustes on the embeddings of their shared tokens.

    `source_token_ids` [parents, d_vocab] holds each parent's id for each token of the first parent,
    or -1. With `get_paired_inputs`, neurons and heads are permuted too.
    """
    model = parent_set.functional_model
    anchor, *other_parents = prepare_parents(parent_set, "procrustes")
    for index, token_ids in enumerate(source_token_ids[1:], 1):
        parent = other_parents[index - 1]
        is_shared = token_ids >= 0
        anchor_embeddings = anchor[-1]["embed"].weight[is_shared]
        parent_embeddings = parent[-1]["embed"].weight[token_ids[is_shared]]
        rotation = solve_residual_procrustes(
            matmul(anchor_embeddings.T, parent_embeddings), model.dimensions
        )
        if get_paired_inputs is None:
            steps = [[{"residual": rotation}] * len(parent)]
        else:
            statistics = collect_activation_statistics(
                (model, parent_set.parent_models[index]), (anchor, parent), get_paired_inputs(index)
            )
            _, steps = _match_layers(model, (anchor, parent), statistics, rotation, rescale=False)
        for transforms in steps:
            parent = _transform_model(parent, transforms)
        other_parents[index - 1] = parent  # frees the unaligned copy
    return parent_set.with_parents([anchor, *other_parents])


def prepare_parents(parent_set: ParentSet, aligner: str) -> list[ModelWeights]:
    """Return the parents with folded norms; for "permute", which needs no folding, unchanged."""
    if aligner == "permute":
        return list(parent_set.parents)
    dimensions = parent_set.functional_model.dimensions
    return [fold_layer_norms(parent, dimensions) for parent in parent_set.parents]


def _match_layers(
    model: FunctionalModel,
    weight_pair: Sequence[ModelWeights],
    statistics: ActivationStatistics,
    residual_transform: BasisTransform,
    rescale: bool,
) -> tuple[LayerTransforms, list[LayerTransforms]]:
    """Match the neurons and heads of every layer. Without `rescale` they are only permuted.

    Return the first model's transforms, and the second's in three steps: residual, neurons, heads.
    """
    dimensions = model.dimensions

    def match_layer(layer: int) -> tuple[SpaceTransforms, SpaceTransforms, SpaceTransforms]:
        layer_pair = [weights[layer] for weights in weight_pair]
        anchor_neurons, neurons = match_neurons(
            layer_pair, statistics[layer], residual_transform, rescale
        )
        anchor_heads, heads = match_heads(
            layer_pair, statistics[layer], residual_transform, dimensions, within_heads=rescale
        )
        advance(1)
        return anchor_neurons | anchor_heads, neurons, heads

    # The assignment solver uses one CPU core, during which a GPU would be idle.
    on_cpu = model.device.type == "cpu"
    worker_count = 1 if on_cpu else min(_MAX_WORKER_COUNT, torch.get_num_threads())
    with (
        show_progress("Matching neurons and heads", dimensions.n_layers) as advance,
        ThreadPoolExecutor(worker_count) as pool,
    ):
        map_layers = pool.map if worker_count > 1 else map
        matches = list(map_layers(match_layer, range(dimensions.n_layers)))
    matches.append(({}, {}, {}))  # the non-layer weights have no neurons or heads
    anchor_transforms, neuron_transforms, head_transforms = map(list, zip(*matches, strict=True))
    residual_transforms = [{"residual": residual_transform}] * len(matches)
    return anchor_transforms, [residual_transforms, neuron_transforms, head_transforms]


def _transform_model(weights: ModelWeights, transforms: LayerTransforms) -> ModelWeights:
    """Apply each layer's entry of `transforms` to that layer's `weights`."""
    return list(map(apply_transforms, weights, transforms, strict=True))


def compute_relative_distance(a: Tensor, b: Tensor) -> Tensor:
    """Return ‖a − b‖ divided by the mean of ‖a‖ and ‖b‖."""
    return 2 * (a - b).norm() / (a.norm() + b.norm()).clamp(min=1e-30)


def compute_mean_relative_distance(a: ModelWeights, b: ModelWeights) -> float:
    """Return the mean of `compute_relative_distance` over the tensors of two models."""
    distances = list(map(compute_relative_distance, flatten_weights(a), flatten_weights(b)))
    return torch.stack(distances).mean().item()


def amplify_first_mlp(parent_set: ParentSet, sequences: PackedSequences) -> ParentSet:
    """Rescale the parents so that their average has a larger first MLP, if that lowers its loss.

    The first MLP computes most of a token's early residual stream, and averaging shrinks its
    output. Scaling a channel of its norm up in one parent and down in the others preserves each
    parent's outputs, and amplifies the average. Channels are assigned to the parents round-robin,
    so that none is favored. The loss is measured on a sixteenth of `sequences`, within limits.
    """
    parent_count = len(parent_set.parents)
    norm_weight = parent_set.parents[0][0]["ln2"].weight
    channel_parents = torch.arange(len(norm_weight), device=norm_weight.device) % parent_count

    def rescale_parents(log_scale: float) -> ParentSet:
        parents = []
        for index, (first_layer, *later_layers) in enumerate(parent_set.parents):
            log_scales = torch.where(channel_parents == index, log_scale, -log_scale)
            scaled_layer = scale_norm_weight(first_layer, "ln2", log_scales.to(norm_weight).exp())
            parents.append([scaled_layer, *later_layers])
        return parent_set.with_parents(parents)

    candidates = [parent_set, *map(rescale_parents, _AMPLIFICATION_LOG_SCALES)]
    later_averages = parent_set.average_parents()[1:]
    averages = [
        [candidate.average_layers([parent[0] for parent in candidate.parents]), *later_averages]
        for candidate in candidates
    ]
    token_count = max(sequences.token_count // 16, _MIN_AMPLIFICATION_TOKENS)
    token_count = min(token_count, _MAX_AMPLIFICATION_TOKENS)
    evaluator = ValidationEvaluator(parent_set, sequences.take_tokens(token_count))
    losses = [metrics.loss for metrics in evaluator.evaluate(averages)]
    losses[0] -= _MIN_LOSS_IMPROVEMENT
    return candidates[losses.index(min(losses))]
