"""Compute the log-probabilities of target tokens without materializing a full row of logits.

The unembedding is applied to one slice of the vocabulary at a time, small enough to stay in the
processor's cache, while a running maximum and sum accumulate the softmax. The gradient is
accumulated in the same pass. On a CPU, this takes under half the time of `Engine.unembed`.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from interp_audit.hooks.bridge_adapter import BridgeAdapter
from interp_audit.hooks.engine.lm_head import LMHead
from interp_audit.hooks.engine.oom_retry import retry_on_oom, scale_batch_size
from interp_audit.hooks.kernels import linear
from interp_audit.models.device_profile import get_device_profile
from interp_audit.models.dtypes import get_compute_dtype

_LOG2_E = math.log2(math.e)  # on a CPU, exp2 takes half the time of exp


@dataclass(frozen=True)
class Predictions:
    """Both tensors have one entry per target."""

    log_probs: Tensor
    is_top1: Tensor  # whether the target is the argmax; ties go to the lowest token id


def compute_predictions(
    network: BridgeAdapter,
    residual: Tensor,
    state_indices: Tensor,
    targets: Tensor,
    compute_top1: bool = True,
) -> Predictions:
    """Score `targets[i]` as the next token after the hidden state `residual[state_indices[i]]`.

    If `residual` requires a gradient, backpropagate the summed negative log-likelihood. Without
    `compute_top1`, which is faster, `is_top1` is all False.
    """
    normalized = network.apply_final_norm(residual)
    predictions, gradients = _compute_in_tiles(
        network, normalized, state_indices.to(normalized.device), targets, compute_top1
    )
    if gradients:
        normalized.backward(torch.cat(gradients).to(normalized.dtype))
    return predictions


@retry_on_oom
@torch.no_grad()
def _compute_in_tiles(
    network: BridgeAdapter,
    normalized: Tensor,
    state_indices: Tensor,
    targets: Tensor,
    compute_top1: bool,
) -> tuple[Predictions, list[Tensor]]:
    """Return the predictions and, if `normalized` requires it, its gradient in chunks of rows."""
    lm_head = LMHead(normalized.detach(), network.unembedding, network.logit_softcap)
    hidden_states = lm_head.hidden_states
    targets = targets.to(state_indices.device)
    compute_dtype = get_compute_dtype(hidden_states.dtype)
    log_probs = hidden_states.new_empty(len(state_indices), dtype=compute_dtype)
    is_top1 = torch.empty_like(state_indices, dtype=torch.bool)
    tile_height, _ = get_device_profile(hidden_states.device).cross_entropy_tile
    chunk_count = math.ceil(len(hidden_states) / scale_batch_size(tile_height))
    gradients = []
    start = 0
    for chunk in hidden_states.tensor_split(chunk_count):
        end = start + len(chunk)
        selected = ((start <= state_indices) & (state_indices < end)).nonzero()[:, 0]
        selected = selected[targets[selected].argsort()]
        softmax = OnlineSoftmax(
            lm_head,
            chunk,
            state_indices=state_indices[selected] - start,
            targets=targets[selected],
            compute_gradient=normalized.requires_grad,
            compute_top1=compute_top1,
        )
        log_probs[selected] = softmax.compute_log_probs()
        is_top1[selected] = softmax.compute_top1_mask()
        if normalized.requires_grad:
            gradients.append(softmax.compute_gradient())
        start = end
    return Predictions(log_probs, is_top1), gradients


class OnlineSoftmax:
    """Softmax statistics from one pass over the vocabulary. `targets` must be sorted by id."""

    def __init__(
        self,
        lm_head: LMHead,
        hidden_states: Tensor,
        state_indices: Tensor,
        targets: Tensor,
        compute_gradient: bool,
        compute_top1: bool,
    ) -> None:
        self.weight = lm_head.weight
        self.softcap = lm_head.softcap
        self.state_indices = state_indices
        self.targets = targets
        self.tracks_top1 = compute_top1
        dtype = get_compute_dtype(hidden_states.dtype)
        self.running_max = hidden_states.new_full((len(hidden_states),), -torch.inf, dtype=dtype)
        self.running_sum = torch.zeros_like(self.running_max)
        # The unembedding's rows weighted by exp(logit - running_max), as [states, d_model].
        self.weighted_row_sum = (
            torch.zeros_like(hidden_states, dtype=dtype) if compute_gradient else None
        )
        self.target_logits = hidden_states.new_empty(len(targets), dtype=dtype)
        # Whether the target is the argmax of the vocabulary up to the end of its tile.
        self.is_prefix_argmax = torch.zeros_like(targets, dtype=torch.bool)

        tile_height, tile_width = get_device_profile(hidden_states.device).cross_entropy_tile
        # With fewer hidden states, a wider tile has the same number of logits.
        tile_width *= max(1, scale_batch_size(tile_height) // len(hidden_states))
        tile_bounds = range(0, len(self.weight) + tile_width, tile_width)
        target_bounds = torch.searchsorted(targets, targets.new_tensor(tile_bounds)).tolist()
        for tile_range, target_range in zip(
            pairwise(tile_bounds), pairwise(target_bounds), strict=True
        ):
            vocabulary_slice = slice(*tile_range)
            self._accumulate_tile(
                lm_head.compute_tile(hidden_states, vocabulary_slice),
                vocabulary_slice,
                target_slice=slice(*target_range),
            )

    def _accumulate_tile(
        self, logits: Tensor, vocabulary_slice: slice, target_slice: slice
    ) -> None:
        """Update the statistics with `logits`, which is overwritten.

        `target_slice` selects the targets whose ids are in `vocabulary_slice`.
        """
        if target_slice.stop > target_slice.start:
            rows = self.state_indices[target_slice]
            columns = self.targets[target_slice] - vocabulary_slice.start
            self.target_logits[target_slice] = logits[rows, columns]
            if self.tracks_top1:
                tile_max, tile_argmax = logits.index_select(0, rows).max(-1)
                is_new_max = tile_max > self.running_max[rows]
                self.is_prefix_argmax[target_slice] = (tile_argmax == columns) & is_new_max
        new_max = torch.maximum(self.running_max, logits.amax(-1))
        rescale_factor = (self.running_max - new_max).exp_()
        self.running_max = new_max
        softcap_derivative = None
        if self.softcap and self.weighted_row_sum is not None:
            softcap_derivative = self._compute_softcap_derivative(logits)
        exp_logits = torch.add(-_LOG2_E * new_max[:, None], logits, alpha=_LOG2_E, out=logits)
        exp_logits.exp2_()
        self.running_sum.mul_(rescale_factor).add_(exp_logits.sum(-1))
        if self.weighted_row_sum is not None:
            if softcap_derivative is not None:
                exp_logits.mul_(softcap_derivative)
            weight = self.weight[vocabulary_slice]
            tile_sum = linear(exp_logits.to(weight.dtype), weight.T)
            self.weighted_row_sum.mul_(rescale_factor[:, None]).add_(tile_sum)

    def _compute_softcap_derivative(self, logits: Tensor) -> Tensor:
        """Return the derivative of the softcap at the capped `logits`, or 1 without a softcap."""
        return 1 - (logits / (self.softcap or torch.inf)) ** 2

    def compute_log_probs(self) -> Tensor:
        """Return the log-probability of each target."""
        rows = self.state_indices
        return self.target_logits - self.running_max[rows] - self.running_sum.log()[rows]

    def compute_top1_mask(self) -> Tensor:
        """Return whether each target is the argmax of its logits."""
        return self.is_prefix_argmax & (self.target_logits == self.running_max[self.state_indices])

    def compute_gradient(self) -> Tensor:
        """Return the gradient of the summed negative log-likelihood, as [states, d_model]."""
        assert self.weighted_row_sum is not None
        target_counts = self.state_indices.bincount(minlength=len(self.running_sum))
        softcap_derivative = self._compute_softcap_derivative(self.target_logits)
        target_rows = self.weight[self.targets] * softcap_derivative[:, None]
        gradient = self.weighted_row_sum * (target_counts / self.running_sum)[:, None]
        return gradient.index_add_(0, self.state_indices, -target_rows)
