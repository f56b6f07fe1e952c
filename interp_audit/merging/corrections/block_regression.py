"""Fit one block of a merged model to its parents' activations by ridge regression.

For attention, and then for the MLP:

1. Regress each parent's norm output [tokens, d_model] on the merged model's, and compose the
   parent's readers (Q, K and V; `gate` and `up`) with that map [d_model, d_model].
2. Average those readers. With `select`, choose among the parents' and the averaged KV heads or
   neurons by greedy forward selection.
3. Regress the writer (`o`; `down`) so that the merged model's residual stream equals the parents'
   mean, which also cancels the errors of earlier layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from interp_audit.hooks.functional_model import HiddenStates
from interp_audit.hooks.kernels import matmul
from interp_audit.merging.alignment.symmetries import get_reader_names
from interp_audit.merging.corrections.mlp import Mlp, MlpBatch
from interp_audit.merging.corrections.regression import (
    RidgeRegression,
    append_bias_feature,
    from_augmented_matrix,
    to_augmented_matrix,
)
from interp_audit.merging.parent_set import ParentSet
from interp_audit.models.weight_mapping import QKV, LayerWeights, WeightAndBias

_READER_RIDGE_PENALTY = 1e-4
_HEAD_RIDGE_PENALTY = 1e-3


@dataclass(frozen=True)
class BlockTargets:
    """The teachers' activations in one block, on one batch."""

    teacher_indices: tuple[int, ...]
    norm_outputs: dict[str, Tensor]  # of "ln1" and "ln2" [tokens, teachers * d_model]
    resid_mid: Tensor  # their mean residual stream after attention [tokens, d_model]
    resid_post: Tensor  # and after the block

    def compute_token_weights(self) -> Tensor:
        """Return 1 / RMS of `resid_post` [tokens, 1], by which later norms scale an error."""
        norms = torch.linalg.vector_norm(self.resid_post, dim=1, keepdim=True)
        return self.resid_post.shape[1] ** 0.5 / norms.clamp(min=1e-3 * norms.median())


@dataclass(frozen=True)
class BlockRegression:
    """The regression problem of one block. `input_states` and `targets` have an entry per batch."""

    parent_set: ParentSet
    layer: int
    input_states: Sequence[HiddenStates]  # the merged model's
    targets: Sequence[BlockTargets]
    select: bool
    polish: bool

    @property
    def parent_layers(self) -> list[LayerWeights]:
        return [parent[self.layer] for parent in self.parent_set.parents]

    def fit_weights(self) -> LayerWeights:
        """Return the block's weights: the parents' average, with attention and the MLP refitted."""
        weights = self.parent_set.average_layers(self.parent_layers)
        weights |= self._fit_attention(weights)
        return weights | self._fit_mlp(weights)

    def _capture_activations(
        self, weights: LayerWeights, states: HiddenStates, *names: str
    ) -> dict[str, Tensor]:
        """Run the block with `weights` on `states` until it has computed the sites `names`."""
        model = self.parent_set.functional_model
        return model.run_block(weights, self.layer, states, names, stop_after_capture=True)[1]

    def _create_candidates(
        self, weights: LayerWeights, norm_name: str, writer_name: str, merged_inputs: list[Tensor]
    ) -> list[LayerWeights]:
        """Return the readers and writer of each parent if `select`, and then of their average."""
        parent_readers = regress_readers(
            self.parent_layers,
            norm_name,
            merged_inputs,
            teacher_inputs=[target.norm_outputs[norm_name] for target in self.targets],
            teacher_indices=[target.teacher_indices for target in self.targets],
        )
        average = self.parent_set.average_layers(parent_readers)
        average[writer_name] = weights[writer_name]
        if not self.select:
            return [average]
        parents = [
            readers | {writer_name: parent_layer[writer_name]}
            for readers, parent_layer in zip(parent_readers, self.parent_layers, strict=True)
        ]
        return [*parents, average]

    def _fit_attention(self, weights: LayerWeights) -> LayerWeights:
        """Return Q, K and V of the selected KV heads, and `o` regressed on their outputs."""
        model = self.parent_set.functional_model
        dimensions = model.dimensions
        output_map = weights["o"]
        merged_inputs = [
            self._capture_activations(weights, states, "ln1")["ln1"] for states in self.input_states
        ]
        candidates = self._create_candidates(weights, "ln1", "o", merged_inputs)

        def build_batch(states: HiddenStates, target: BlockTargets) -> tuple[Tensor, Tensor]:
            head_outputs = [
                self._capture_activations(weights | candidate, states, "heads")["heads"]
                for candidate in candidates
            ]
            features = append_bias_feature(torch.cat(head_outputs, 1), output_map)
            target_output = target.resid_mid - states.residual.flatten(0, 1)
            token_weights = target.compute_token_weights()
            return features * token_weights, target_output * token_weights

        batches = map(build_batch, self.input_states, self.targets)
        regression = RidgeRegression.from_batches(batches, _HEAD_RIDGE_PENALTY)
        # A group consists of the output channels of all query heads of one KV head.
        group_count = len(candidates) * dimensions.n_kv_heads
        group_size = dimensions.n_heads // dimensions.n_kv_heads * dimensions.d_head
        selected = regression.select_feature_groups(group_count, group_size, dimensions.n_kv_heads)

        def gather_selected_rows(tensors: list[Tensor]) -> Tensor:
            return torch.cat(tensors).unflatten(0, (group_count, -1))[selected].flatten(0, 1)

        result = {}
        for name in QKV:
            matrices = [to_augmented_matrix(candidate[name]) for candidate in candidates]
            result[name] = from_augmented_matrix(gather_selected_rows(matrices), weights[name])
        all_features = torch.arange(len(regression.gram), device=model.device)
        head_features, bias_feature = all_features.tensor_split([group_count * group_size])
        features = torch.cat([gather_selected_rows([head_features]), bias_feature])
        prior_weight = gather_selected_rows([candidate["o"].weight.T for candidate in candidates]).T
        prior = to_augmented_matrix(WeightAndBias(prior_weight, output_map.bias))
        solution = regression.restrict_to_features(features).solve(prior)
        return result | {"o": from_augmented_matrix(solution, output_map)}

    def _fit_mlp(self, weights: LayerWeights) -> LayerWeights:
        """Return the fitted MLP. With a parallel residual, `o` is solved again, with `down`."""
        model = self.parent_set.functional_model
        is_parallel = model.dimensions.parallel_residual
        batches = []
        for states, target in zip(self.input_states, self.targets, strict=True):
            captured = self._capture_activations(weights, states, "heads", "o", "ln2")
            batch = MlpBatch(
                inputs=captured["ln2"],
                extra_features=captured["heads"] if is_parallel else captured["heads"][:, :0],
                targets=target.resid_post - states.residual.flatten(0, 1) - captured["o"],
                token_weights=target.compute_token_weights(),
            )
            batches.append(batch)
        merged_inputs = [batch.inputs for batch in batches]
        candidates = self._create_candidates(weights, "ln2", "down", merged_inputs)
        mlp = Mlp.from_candidates(candidates, batches, model.activation)
        if self.polish:
            mlp = mlp.refine_weights(batches)
        if not is_parallel:
            return mlp.weights
        output_weight, output_bias = weights["o"]
        return mlp.weights | {"o": WeightAndBias(output_weight + mlp.extra_weight, output_bias)}


def regress_readers(
    parent_layers: Sequence[LayerWeights],
    norm_name: str,
    merged_inputs: Sequence[Tensor],
    teacher_inputs: Sequence[Tensor],
    teacher_indices: Sequence[tuple[int, ...]],
) -> list[LayerWeights]:
    """Return each parent's readers of `norm_name`, adapted to the merged model's norm output.

    The last three arguments have one entry per batch: the merged model's norm output
    [tokens, d_model], the teachers' [tokens, teachers * d_model], and the teachers' indices.
    """
    reader_names = get_reader_names(parent_layers[0], norm_name)
    template = parent_layers[0][reader_names[0]]
    d_model = template.weight.shape[1]
    input_maps: dict[int, Tensor] = {}  # by parent: from the merged model's inputs to its own
    for teachers in dict.fromkeys(teacher_indices):
        batches = (
            (append_bias_feature(x, template), y)
            for x, y, indices in zip(merged_inputs, teacher_inputs, teacher_indices, strict=True)
            if indices == teachers
        )
        regression = RidgeRegression.from_batches(batches, _READER_RIDGE_PENALTY)
        identity = torch.eye(d_model, len(regression.gram)).to(template.weight)
        solution = regression.solve(prior=identity.repeat(len(teachers), 1))
        input_maps |= zip(teachers, solution.split(d_model), strict=True)
    parent_readers = []
    for index, layer_weights in enumerate(parent_layers):
        readers = {}
        for name in reader_names:
            parent_weight, parent_bias = layer_weights[name]
            weight, bias = from_augmented_matrix(matmul(parent_weight, input_maps[index]), template)
            if bias is not None and parent_bias is not None:
                bias += parent_bias
            readers[name] = WeightAndBias(weight, bias)
        parent_readers.append(readers)
    return parent_readers
