"""Streaming means and covariances of activations, for activation matching and REPAIR.

1. Run two models on paired inputs, and capture activations [tokens, channels] in every layer.
2. Subtract the first batch's mean, since a large mean would cancel the variance's precision.
3. Accumulate each model's sums [channels] and products, and the cross products [channels,
   channels]. Memory does not grow with the number of tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.functional_model import FunctionalModel, HiddenStates
from interp_audit.hooks.kernels import matmul
from interp_audit.models.weight_mapping import ModelWeights
from interp_audit.progress import show_progress

_CAPTURE_NAMES = ("ln1", "ln2", "heads", "neurons")


class RunningMoments:
    """The mean and variance of streamed samples; with `full_covariance`, their covariance too."""

    def __init__(self, full_covariance: bool = False) -> None:
        self._full_covariance = full_covariance
        self.sample_count = 0

    def update(self, samples: Tensor) -> Tensor:
        """Accumulate `samples` [count, channels], and return them minus the first batch's mean."""
        if self.sample_count == 0:
            channel_count = samples.shape[1]
            shape = (channel_count, channel_count) if self._full_covariance else (channel_count,)
            self._shift = samples.mean(0)
            self._sum = samples.new_zeros(channel_count)
            self._product_sum = samples.new_zeros(shape)
        shifted = samples - self._shift
        self._sum += shifted.sum(0)
        if self._full_covariance:
            self._product_sum += matmul(shifted.T, shifted)
        else:
            self._product_sum += shifted.square().sum(0)
        self.sample_count += len(samples)
        return shifted

    def get_shifted_mean(self) -> Tensor:
        """Return the mean [channels] of the values that `update` has returned."""
        return self._sum / self.sample_count

    def get_mean(self) -> Tensor:
        return self._shift + self.get_shifted_mean()

    def get_covariance(self) -> Tensor:
        """Return the covariance [channels, channels]; without `full_covariance`, its diagonal."""
        mean = self.get_shifted_mean()
        mean_product = mean.outer(mean) if self._full_covariance else mean * mean
        return self._product_sum / self.sample_count - mean_product

    def get_variance(self) -> Tensor:
        covariance = self.get_covariance()
        return (covariance.diagonal() if self._full_covariance else covariance).clamp(min=0)


class PairedMoments:
    """The `RunningMoments` of model 0 and model 1 at one site, and their cross-covariance."""

    def __init__(self, full_covariance: bool = True) -> None:
        self._moments = [RunningMoments(full_covariance), RunningMoments(full_covariance)]
        self._cross_sum: Tensor | None = None

    def update(self, first_samples: Tensor, second_samples: Tensor) -> None:
        """Accumulate the two models' activations [count, channels] on the same inputs."""
        first_shifted = self._moments[0].update(first_samples)
        second_shifted = self._moments[1].update(second_samples)
        cross = matmul(first_shifted.T, second_shifted)
        self._cross_sum = cross if self._cross_sum is None else self._cross_sum.add_(cross)

    def get_mean(self, model_index: int) -> Tensor:
        return self._moments[model_index].get_mean()

    def get_covariance(self, row_model: int, column_model: int) -> Tensor:
        """Return the covariance between the channels of models (0, 0), (1, 1) or (0, 1)."""
        if row_model == column_model:
            return self._moments[row_model].get_covariance()
        assert self._cross_sum is not None
        first, second = self._moments
        mean_product = first.get_shifted_mean().outer(second.get_shifted_mean())
        return self._cross_sum / first.sample_count - mean_product

    def get_variance(self, model_index: int) -> Tensor:
        return self._moments[model_index].get_variance()

    def compute_correlation(self) -> Tensor:
        """Return the Pearson correlations [model 0's channels, model 1's channels]."""
        return compute_cosine_similarity(
            self.get_covariance(0, 1), self.get_variance(0), self.get_variance(1)
        )


def compute_cosine_similarity(
    inner_products: Tensor, row_squared_norms: Tensor, column_squared_norms: Tensor
) -> Tensor:
    """Divide `inner_products` [m, n] by the norms. Near-zero vectors get similarity 0."""
    row_scales, column_scales = (
        (squared_norms + 1e-9 * squared_norms.mean() + 1e-30).rsqrt()
        for squared_norms in (row_squared_norms, column_squared_norms)
    )
    return inner_products * row_scales[:, None] * column_scales


ActivationStatistics = list[dict[str, PairedMoments]]  # by layer and site; "ln_f" comes last


@dataclass(frozen=True)
class PairedInputs:
    """Parallel inputs of two models. They correspond token by token or, if `pooled`, row by row."""

    sequences: Sequence[PackedSequences]  # one per model
    pooled: bool = False

    def truncate(self, sample_count: int) -> PairedInputs:
        """Return the inputs of the first `sample_count` samples: rows if `pooled`, else tokens."""
        if self.pooled:
            return replace(self, sequences=[rows[:sample_count] for rows in self.sequences])
        return replace(self, sequences=[rows.take_tokens(sample_count) for rows in self.sequences])

    def extract_samples(
        self, batch: PackedSequences, activations: Tensor, skip_start_tokens: bool = False
    ) -> Tensor:
        """Convert `activations` [tokens, channels] on `batch` to [samples, channels].

        If `pooled`, a sample is the mean of a row without its start token and padding.
        """
        mask = batch.positions > 0
        if not self.pooled:
            return activations[mask.flatten()] if skip_start_tokens else activations
        row_sums = (activations.view(*mask.shape, -1) * mask[..., None]).sum(1)
        return row_sums / mask.sum(1, keepdim=True)


def collect_activation_statistics(
    models: Sequence[FunctionalModel], weight_pair: Sequence[ModelWeights], inputs: PairedInputs
) -> ActivationStatistics:
    """Run both models on `inputs` once, and return the paired moments of every layer's sites."""
    layer_moments = [
        {name: PairedMoments(full_covariance=name != "neurons") for name in _CAPTURE_NAMES}
        for _ in range(models[0].dimensions.n_layers)
    ]
    final_moments = PairedMoments()
    with show_progress("Comparing activations", inputs.sequences[0].token_count) as advance:
        for batches in zip(*(rows.iterate_batches() for rows in inputs.sequences), strict=True):
            layer_iterators = [
                model.iterate_layers(weights, batch, _CAPTURE_NAMES)
                for model, weights, batch in zip(models, weight_pair, batches, strict=True)
            ]
            for moments, *outputs in zip(layer_moments, *layer_iterators, strict=True):
                activations = [_downweight_outlier_tokens(*output) for output in outputs]
                for name in _CAPTURE_NAMES:
                    site_activations = [captured[name] for captured in activations]
                    moments[name].update(*map(inputs.extract_samples, batches, site_activations))
            final_states = [
                model.apply_final_norm(weights[-1], states)
                for model, weights, (states, _) in zip(models, weight_pair, outputs, strict=True)
            ]
            final_moments.update(*map(inputs.extract_samples, batches, final_states))
            advance(batches[0].token_count)
    return [*layer_moments, {"ln_f": final_moments}]


def _downweight_outlier_tokens(
    hidden_states: HiddenStates, captured: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Scale down head and neuron activations at tokens whose residual norm exceeds the median.

    What a block adds has less effect on a large residual stream, as at an attention sink.
    """
    norms = torch.linalg.vector_norm(hidden_states.residual, dim=-1).view(-1, 1)
    token_weights = (norms.median() / norms).clamp(max=1)
    return captured | {name: captured[name] * token_weights for name in ("heads", "neurons")}
