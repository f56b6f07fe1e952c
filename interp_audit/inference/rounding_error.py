"""Measure the rounding error of half precision by recomputing a subsample in float32."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from interp_audit.hooks.model import HookedTransformer
from interp_audit.inference.scoring import score_sequences
from interp_audit.inference.sequences import TokenSequence
from interp_audit.models.dtypes import is_half_precision
from interp_audit.records import ModelInfo, RoundingNoise
from interp_audit.stats import Floats

_SUBSAMPLE_TOKEN_COUNT = 2048

Metrics = dict[str, Floats]  # values by metric name; 0 means no effect


def measure_rounding_noise(
    model: HookedTransformer, compute_metrics: Callable[[], Metrics]
) -> ModelInfo:
    """Return `model.info`, with the rounding noise of each metric if `model` is in half precision.

    `compute_metrics` is called in the model's dtype and then in float32. User hooks run only in
    the model's dtype, so a model with user modifications is not measured.
    """
    info = model.info
    network = model.network
    if not is_half_precision(network.embedding.dtype) or network.has_user_modifications:
        return info
    half_precision_metrics = compute_metrics()
    with network.upcast_to_float32():
        float32_metrics = compute_metrics()
    rounding = [
        RoundingNoise(
            figure=name,
            n=values.size,
            effect=_compute_rms(values),
            noise=_compute_rms(half_precision_metrics[name] - values),
        )
        for name, values in float32_metrics.items()
    ]
    return info.model_copy(update={"rounding": rounding})


def compute_subsample_losses(
    model: HookedTransformer, sequences: Sequence[TokenSequence]
) -> Floats:
    """Return the nats per token of evenly spaced `sequences`, about 2,048 tokens in all."""
    token_count = sum(len(sequence.ids) for sequence in sequences)
    sequence_count = _SUBSAMPLE_TOKEN_COUNT * len(sequences) // token_count
    subsample = subsample_evenly(sequences, max(sequence_count, 2))
    target_counts = [sequence.target_count for sequence in subsample]
    return score_sequences(model.engine, subsample).nll / target_counts


def subsample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` evenly spaced elements of `items`, and always the first."""
    stride = math.ceil(len(items) / max(max_count, 1))
    return list(items[::stride])


def _compute_rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
