"""Fit one MLP to target outputs [tokens, d_model] without backpropagation.

1. `select`: pool the neurons of all parents and of their average, and choose d_mlp of them by
   greedy forward selection. `refit` uses the average's neurons.
2. Solve `down` [d_model, d_mlp] by ridge regression on the neurons' activations.
3. `polish`: alternate a damped Gauss-Newton step on `gate` and on `up` [d_mlp, d_model] with 2.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from interp_audit.hooks.kernels import linear, matmul
from interp_audit.merging.alignment.symmetries import get_reader_names
from interp_audit.merging.corrections.regression import (
    RidgeRegression,
    append_bias_feature,
    from_augmented_matrix,
    solve_conjugate_gradient,
    to_augmented_matrix,
)
from interp_audit.models.weight_mapping import LayerWeights, WeightAndBias

_RIDGE_PENALTY = 1e-3
_MIN_AVERAGING_COSINE = 0.7  # between the parents' neurons; above it their average is a candidate
_DUPLICATE_COSINE = 0.995  # from here on, their average is the only candidate
_POLISH_ROUNDS = 3
_CONJUGATE_GRADIENT_STEPS = 3
_DAMPING = 0.05
_PRECONDITIONER_BATCH_COUNT = 4


@dataclass(frozen=True)
class MlpBatch:
    """One batch of an MLP's regression problem."""

    inputs: Tensor  # [tokens, d_model]
    extra_features: Tensor  # [tokens, any]; regressed onto the targets together with the neurons
    targets: Tensor  # [tokens, d_model]
    token_weights: Tensor  # [tokens, 1]


@dataclass(frozen=True)
class Mlp:
    """An MLP, plus a linear map from `MlpBatch.extra_features` to its output."""

    weights: LayerWeights  # "up", "down" and, if gated, "gate"
    activation: Callable[[Tensor], Tensor]
    extra_weight: Tensor  # [d_model, extra features]

    @classmethod
    def from_candidates(
        cls,
        candidates: list[LayerWeights],
        batches: Sequence[MlpBatch],
        activation: Callable[[Tensor], Tensor],
    ) -> Mlp:
        """Select d_mlp neurons from the `candidates` MLPs, and regress `down` on `batches`.

        The last candidate is the parents' average, and any others are the parents.
        """
        average = candidates[-1]
        d_model, d_mlp = average["down"].weight.shape
        # Each has one row per pooled neuron.
        reader_rows = {
            name: torch.cat([to_augmented_matrix(candidate[name]) for candidate in candidates])
            for name in get_reader_names(average, "ln2")
        }
        down_rows = torch.cat([candidate["down"].weight.T for candidate in candidates])
        extra_weight = down_rows.new_zeros(d_model, batches[0].extra_features.shape[1])

        def build_mlp(neurons: Tensor) -> Mlp:
            weights = {
                name: from_augmented_matrix(rows[neurons], average[name])
                for name, rows in reader_rows.items()
            }
            weights["down"] = WeightAndBias(down_rows[neurons].T.contiguous(), average["down"].bias)
            return cls(weights, activation, extra_weight)

        neurons = torch.arange(len(down_rows), device=down_rows.device)
        if len(candidates) == 1:
            mlp = build_mlp(neurons)
            return mlp._solve_output_weights(mlp._build_regression(batches))
        parent_rows = torch.cat(list(reader_rows.values()), 1)[:-d_mlp].split(d_mlp)
        neurons = neurons[_compute_candidate_mask(parent_rows)]
        regression = build_mlp(neurons)._build_regression(batches)
        selected = regression.select_feature_groups(
            group_count=len(neurons), group_size=1, selection_count=d_mlp
        )
        other_features = torch.arange(len(neurons), len(regression.gram), device=neurons.device)
        regression = regression.restrict_to_features(torch.cat([selected, other_features]))
        return build_mlp(neurons[selected])._solve_output_weights(regression)

    def refine_weights(self, batches: Sequence[MlpBatch]) -> Mlp:
        """Return this MLP after alternating least squares on its input and output weights."""
        mlp = self
        for _ in range(_POLISH_ROUNDS):
            for name in get_reader_names(self.weights, "ln2"):
                mlp = mlp._update_reader(name, batches)
            mlp = mlp._solve_output_weights(mlp._build_regression(batches))
        return mlp

    def _compute_neurons(
        self, inputs: Tensor, activation: Callable[[Tensor], Tensor], apply_up: bool = True
    ) -> Tensor:
        """Return activation(gate) * up [tokens, d_mlp], or activation(up) if there is no gate.

        Without `apply_up`, a gated MLP omits the factor `up`.
        """
        is_gated = "gate" in self.weights
        neurons = activation(linear(inputs, *self.weights["gate" if is_gated else "up"]))
        if is_gated and apply_up:
            neurons *= linear(inputs, *self.weights["up"])
        return neurons

    def _compute_derivatives(self, reader_name: str, inputs: Tensor) -> Tensor:
        """Return each neuron's derivative [tokens, d_mlp] by the output of "gate" or "up"."""
        if reader_name == "up" and "gate" in self.weights:
            return self._compute_neurons(inputs, self.activation, apply_up=False)
        return self._compute_neurons(inputs, self._compute_activation_derivative)

    def _compute_activation_derivative(self, pre_activations: Tensor) -> Tensor:
        # The Jacobian is diagonal, so `jvp` would give the same, but it warns about TorchScript.
        compute_vjp = torch.func.vjp(self.activation, pre_activations)[1]
        return compute_vjp(torch.ones_like(pre_activations))[0]

    def _compute_features(self, batch: MlpBatch) -> Tensor:
        """Return the neurons, extra features and bias feature, times the token weights."""
        neurons = self._compute_neurons(batch.inputs, self.activation)
        features = torch.cat([neurons, batch.extra_features], 1)
        return append_bias_feature(features, self.weights["down"]).mul_(batch.token_weights)

    def _build_regression(self, batches: Sequence[MlpBatch]) -> RidgeRegression:
        """Return the token-weighted regression of the targets on `_compute_features`."""
        weighted_batches = (
            (self._compute_features(batch), batch.targets * batch.token_weights)
            for batch in batches
        )
        return RidgeRegression.from_batches(weighted_batches, _RIDGE_PENALTY)

    def _get_output_matrix(self) -> Tensor:
        """Return the map [d_model, features] from `_compute_features` to the output."""
        weight, bias = self.weights["down"]
        return to_augmented_matrix(WeightAndBias(torch.cat([weight, self.extra_weight], 1), bias))

    def _solve_output_weights(self, regression: RidgeRegression) -> Mlp:
        """Return this MLP with `down` and `extra_weight` set to the solution of `regression`."""
        down = self.weights["down"]
        weight, bias = from_augmented_matrix(regression.solve(self._get_output_matrix()), down)
        down_weight, extra_weight = weight.tensor_split([down.weight.shape[1]], 1)
        weights = self.weights | {"down": WeightAndBias(down_weight.contiguous(), bias)}
        return replace(self, weights=weights, extra_weight=extra_weight)

    def _update_reader(self, name: str, batches: Sequence[MlpBatch]) -> Mlp:
        """Return this MLP after one damped Gauss-Newton step on `name`, "gate" or "up"."""
        reader = self.weights[name]
        down_weight = self.weights["down"].weight
        inputs = [append_bias_feature(batch.inputs, reader) for batch in batches]
        derivatives = [
            self._compute_derivatives(name, batch.inputs).mul_(batch.token_weights)
            for batch in batches
        ]
        token_count = sum(map(len, inputs))

        def apply_jacobian_transpose(outputs: Iterable[Tensor]) -> Tensor:
            """Map each batch's [tokens, d_model] to the reader's shape, averaged over tokens."""
            total = torch.zeros_like(to_augmented_matrix(reader))
            for output, derivative, x in zip(outputs, derivatives, inputs, strict=True):
                total += matmul(matmul(output, down_weight).mul_(derivative).T, x)
            return total / token_count

        # The preconditioner is a Kronecker product of neuron and input second moments (K-FAC).
        input_moments = torch.stack([matmul(x.T, x) for x in inputs]).sum(0) / token_count
        input_moments.diagonal().add_(1e-3)
        sample = torch.cat(derivatives[:_PRECONDITIONER_BATCH_COUNT])
        neuron_moments = matmul(down_weight.T, down_weight) * matmul(sample.T, sample) / len(sample)
        curvatures = neuron_moments.diagonal()
        damping = _DAMPING * (curvatures + 0.01 * curvatures.mean() + 1e-20)
        neuron_inverse = (neuron_moments + 4 * damping.diag()).inverse()
        input_inverse = input_moments.inverse()

        def apply_normal_matrix(update: Tensor) -> Tensor:
            output_changes = (
                linear(linear(x, update).mul_(derivative), down_weight)
                for x, derivative in zip(inputs, derivatives, strict=True)
            )
            damping_term = damping[:, None] * matmul(update, input_moments)
            return apply_jacobian_transpose(output_changes) + damping_term

        output_matrix = self._get_output_matrix()
        errors = (
            batch.targets * batch.token_weights
            - linear(self._compute_features(batch), output_matrix)
            for batch in batches
        )
        update = solve_conjugate_gradient(
            apply_normal_matrix,
            precondition=lambda residual: matmul(matmul(neuron_inverse, residual), input_inverse),
            right_hand_side=apply_jacobian_transpose(errors),
            step_count=_CONJUGATE_GRADIENT_STEPS,
            independent_rows=False,
        )
        reader = from_augmented_matrix(to_augmented_matrix(reader) + update, reader)
        return replace(self, weights=self.weights | {name: reader})


def _compute_candidate_mask(parent_rows: Sequence[Tensor]) -> Tensor:
    """Return which neurons [(parents + 1) * d_mlp] of the parents and their average are eligible.

    `parent_rows` holds each parent's input weights [d_mlp, any].
    """
    first, *others = parent_rows
    cosines = torch.stack([torch.cosine_similarity(first, other) for other in others])
    parent_mask = cosines.amin(0) < _DUPLICATE_COSINE
    average_mask = cosines.amax(0) > _MIN_AVERAGING_COSINE
    return torch.cat([parent_mask.repeat(len(parent_rows)), average_mask])
