"""REPAIR (Jordan et al., 2023): restore the activation statistics that averaging collapses.

For each block, and each of its linear maps in order of execution:

1. Measure the mean and standard deviation [d_out] of the map's outputs in each parent. Their
   weighted averages are the targets.
2. Measure the same in the merged model, whose earlier maps are already repaired.
3. Rescale the map's rows and shift its bias, so that its outputs have the target statistics.
"""

from collections import defaultdict

import torch
from torch import Tensor

from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.functional_model import FunctionalModel, HiddenStates
from interp_audit.merging.alignment.moments import RunningMoments
from interp_audit.merging.operators.elementwise import compute_weighted_sum
from interp_audit.merging.parent_set import ParentSet
from interp_audit.models.weight_mapping import QKV, LayerWeights, ModelWeights, WeightAndBias
from interp_audit.progress import show_progress

_EXECUTION_ORDER = (QKV, ("o",), ("gate", "up"), ("down",))  # each group depends on earlier ones


def apply_repair(
    parent_set: ParentSet, merged: ModelWeights, sequences: PackedSequences
) -> ModelWeights:
    """Return `merged` with its blocks rescaled to the parents' output statistics on `sequences`."""
    model = parent_set.functional_model
    parents = list(zip(parent_set.parent_models, parent_set.parents, strict=True))
    parent_states = [
        [parent_model.embed(weights[-1], batch) for batch in sequences.iterate_batches()]
        for parent_model, weights in parents
    ]
    merged_states = [model.embed(merged[-1], batch) for batch in sequences.iterate_batches()]
    repaired_layers = []
    with show_progress("Applying REPAIR", model.dimensions.n_layers) as advance:
        for layer, layer_weights in enumerate(map(dict, merged[:-1])):
            groups = [
                [name for name in group if name in layer_weights] for group in _EXECUTION_ORDER
            ]
            all_names = [name for names in groups for name in names]
            parent_statistics = [
                _compute_output_statistics(
                    parent_model, weights[layer], layer, states, all_names, advance_states=True
                )
                for (parent_model, weights), states in zip(parents, parent_states, strict=True)
            ]
            for names in groups:
                merged_statistics = _compute_output_statistics(
                    model, layer_weights, layer, merged_states, names, advance_states=False
                )
                for name, actual in merged_statistics.items():
                    target = compute_weighted_sum(
                        [statistics[name] for statistics in parent_statistics],
                        parent_set.merge_weights,
                    )
                    layer_weights[name] = _rescale_outputs(layer_weights[name], actual, target)
            merged_states = [
                model.run_block(layer_weights, layer, states)[0] for states in merged_states
            ]
            repaired_layers.append(layer_weights)
            advance(1)
    return [*repaired_layers, merged[-1]]


def _compute_output_statistics(
    model: FunctionalModel,
    layer_weights: LayerWeights,
    layer: int,
    batch_states: list[HiddenStates],
    names: list[str],
    advance_states: bool,
) -> dict[str, Tensor]:
    """Return the mean and standard deviation [2, d_out] of the outputs of each map in `names`.

    With `advance_states`, the block's outputs replace the entries of `batch_states`.
    """
    moments_by_name: dict[str, RunningMoments] = defaultdict(RunningMoments)
    for index, states in enumerate(batch_states):
        batch_states[index], captured = model.run_block(
            layer_weights, layer, states, names, stop_after_capture=not advance_states
        )
        for name, outputs in captured.items():
            moments_by_name[name].update(outputs)
    d_head, rotary_dim = model.dimensions.d_head, model.dimensions.rotary_dim
    statistics = {}
    for name, moments in moments_by_name.items():
        mean, variance = moments.get_mean(), moments.get_variance()
        if layer_weights[name].bias is None:  # it can only be scaled, so measure it about zero
            variance += mean.square()
            mean.zero_()
        if name in ("q", "k") and rotary_dim:  # the channels of a rotary pair must share a scale
            pair_variances = variance.view(-1, d_head)[:, :rotary_dim].unflatten(1, (2, -1))
            pair_variances[:] = pair_variances.mean(1, keepdim=True)
        statistics[name] = torch.stack([mean, variance.sqrt()])
    return statistics


def _rescale_outputs(linear_map: WeightAndBias, actual: Tensor, target: Tensor) -> WeightAndBias:
    """Return `linear_map` with its output mean and deviation changed from `actual` to `target`."""
    weight, bias = linear_map
    actual_mean, actual_std = actual
    target_mean, target_std = target
    scales = torch.where(actual_std > 1e-6 * actual_std.mean(), target_std / actual_std, 1)
    if bias is not None:
        bias = (bias - actual_mean) * scales + target_mean
    return WeightAndBias(weight * scales[:, None], bias)
