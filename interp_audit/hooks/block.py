"""A transformer block of any supported architecture, as a function of its weights.

The block is split at attention, so that the engine, generation and merging can each supply their
own keys and values. The bridge's blocks cannot be split there, and their wrappers dominate the time
of a small forward pass. `verification` compares both with transformers whenever a model is loaded.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from interp_audit.hooks.kernels import apply_rms_norm, compute_attention, linear
from interp_audit.models.dtypes import get_compute_dtype
from interp_audit.models.weight_mapping import QKV, LayerWeights, WeightAndBias

# Takes a name and an activation [..., channels], and returns that activation or a replacement.
# The name is a site kind, or the name of the linear component that produced the activation.
ActivationHook = Callable[[str, Tensor], Tensor]


class RotaryEmbedding(NamedTuple):
    """Rotary position embedding, applied per head as `x * cos + (x @ rotation_matrix) * sin`."""

    cos: Tensor  # [..., 1, d_head]
    sin: Tensor  # [..., 1, d_head]
    rotation_matrix: Tensor  # [d_head, d_head]

    @classmethod
    def from_tables(cls, cos: Tensor, sin: Tensor, d_head: int) -> RotaryEmbedding:
        """Pad transformers' tables [..., rotary_dim] so that the other channels stay unchanged."""
        pair_count = cos.shape[-1] // 2
        unrotated_count = d_head - cos.shape[-1]
        identity = torch.eye(pair_count, dtype=cos.dtype, device=cos.device)
        upper = functional.pad(identity, (pair_count, unrotated_count, 0, d_head - pair_count))
        cos = functional.pad(cos, (0, unrotated_count), value=1)
        sin = functional.pad(sin, (0, unrotated_count))
        return cls(cos.unsqueeze(-2), sin.unsqueeze(-2), upper - upper.T)

    def select_tokens(self, indices: Tensor) -> RotaryEmbedding:
        """Return the embedding for the tokens at `indices`, on the device of `indices`."""
        cos, sin, rotation_matrix = self.to(indices.device)
        return RotaryEmbedding(
            cos.index_select(0, indices), sin.index_select(0, indices), rotation_matrix
        )

    def to(self, device: torch.device) -> RotaryEmbedding:
        if self.cos.device == device:
            return self
        return RotaryEmbedding(*(tensor.to(device) for tensor in self))

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate queries or keys [..., heads, d_head]."""
        cos, sin, rotation_matrix = self.to(x.device)
        return (x * cos).addcmul_(x @ rotation_matrix, sin)


@dataclass(frozen=True)
class BlockConfig:
    """The hyperparameters of a model's blocks."""

    d_head: int
    parallel_residual: bool  # whether the MLP reads the block's input, without attention's output
    uses_layer_norm: bool  # LayerNorm, as opposed to RMSNorm
    norm_epsilon: float
    norm_weight_offset: float  # added to each norm's weight
    activation: Callable[[Tensor], Tensor]
    attention_scales: list[float]  # the factor on each layer's attention scores
    attention_softcap: float | None

    def apply_norm(self, x: Tensor, parameters: WeightAndBias) -> Tensor:
        """Apply the model's LayerNorm or RMSNorm with `parameters` to the last dimension of `x`."""
        weight, bias = parameters
        if self.uses_layer_norm:
            return functional.layer_norm(x, weight.shape, weight, bias, self.norm_epsilon)
        if not self.norm_weight_offset:
            return apply_rms_norm(x, weight, self.norm_epsilon)
        dtype = get_compute_dtype(x.dtype)
        weight = weight.to(dtype) + self.norm_weight_offset
        return apply_rms_norm(x.to(dtype), weight, self.norm_epsilon).to(x)


@dataclass(frozen=True)
class Block:
    """One block. A forward pass calls `project_qkv`, `attend` and `apply_output_and_mlp`."""

    config: BlockConfig
    layer: int
    weights: LayerWeights
    hook: ActivationHook

    def project_qkv(
        self, residual: Tensor, rotary: RotaryEmbedding | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the hooked block input, and queries, keys and values as [..., heads, d_head]."""
        residual = self.hook("resid_pre", residual)
        x = self.hook("attn_in", self._apply_norm("ln1", residual))
        q, k, v = (
            self._apply_linear(name, x).unflatten(-1, (-1, self.config.d_head)) for name in QKV
        )
        q = self._apply_norm("q_norm", q)
        k = self._apply_norm("k_norm", k)
        if rotary:
            q, k = rotary(q), rotary(k)
        return residual, [q, k, v]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        """Return the concatenated head outputs, as [rows, queries, heads * d_head].

        `q`, `k` and `v` are [rows, positions, heads, d_head], and the boolean `mask` is [rows,
        queries, keys]. Query heads that share a key head are passed as additional queries, which
        every fused kernel supports.
        """
        row_count, query_count, n_heads, d_head = q.shape
        scale = self.config.attention_scales[self.layer]
        softcap = self.config.attention_softcap
        # The kernel would also convert the mask to an additive one, but more slowly.
        mask = mask.to(q.dtype).sub_(1).mul_(torch.finfo(q.dtype).max)[:, None]
        group_size = n_heads // k.shape[2]
        if group_size > 1:
            q = q.unflatten(2, (-1, group_size)).movedim(3, 1).flatten(1, 2)
            mask = mask.repeat(1, 1, group_size, 1) if query_count > 1 else mask
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if softcap:  # no fused kernel supports it
            scores = ((q @ k.mT) * (scale / softcap)).tanh() * softcap
            outputs = (scores + mask).softmax(-1) @ v
        else:
            outputs = compute_attention(q, k, v, mask, scale)
        outputs = outputs.unflatten(2, (group_size, query_count)).permute(0, 3, 1, 2, 4)
        return outputs.reshape(row_count, query_count, n_heads * d_head)

    def apply_output_and_mlp(self, residual: Tensor, head_outputs: Tensor) -> Tensor:
        """Return the block's output, given its input `residual` and the result of `attend`."""
        attention_output = self._apply_linear("o", self.hook("head", head_outputs))
        attention_output = self.hook("attn", self._apply_norm("ln1_post", attention_output))
        residual_mid = residual + attention_output
        del attention_output  # lowers the peak memory, which the MLP reaches

        mlp_input = residual if self.config.parallel_residual else residual_mid
        x = self.hook("mlp_in", self._apply_norm("ln2", mlp_input))
        is_gated = "gate" in self.weights
        neurons = self.config.activation(
            self.hook("mlp_pre", self._apply_linear("gate" if is_gated else "up", x))
        )
        if is_gated:
            up = self._apply_linear("up", x)
            neurons = neurons * up if neurons.requires_grad else neurons.mul_(up)
        mlp_output = self._apply_linear("down", self.hook("mlp_post", neurons))
        mlp_output = self.hook("mlp", self._apply_norm("ln2_post", mlp_output))
        return self.hook("resid", residual_mid + mlp_output)

    def _apply_linear(self, name: str, x: Tensor) -> Tensor:
        """Apply the linear component `name`, and then the hook."""
        return self.hook(name, linear(x, *self.weights[name]))

    def _apply_norm(self, name: str, x: Tensor) -> Tensor:
        """Apply the norm `name`, or return `x` if the architecture does not have it."""
        return self.config.apply_norm(x, self.weights[name]) if name in self.weights else x
