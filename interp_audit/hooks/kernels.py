"""The operations that dominate run time, each dispatched to PyTorch's fastest kernel.

On x86, PyTorch computes float32 linear layers with MKL. oneDNN is up to twice as fast for a few
rows, and on AMD processors with AVX-512 for any number. Both compute in full float32. Setting
`torch.backends.mkldnn.enabled = False` selects MKL for all of them.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from interp_audit.hooks.compatibility import run_onednn_linear
from interp_audit.models.dtypes import is_half_precision

_CPU_CAPABILITY = (
    torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else ""
)
_MAX_ONEDNN_ROWS = {"AVX2": 64, "AVX512": torch.inf}.get(_CPU_CAPABILITY, 0)
_MAX_SWAPPED_ROWS = 16  # up to this many input rows, the operands of oneDNN are swapped
_MIN_ELEMENT_COUNT = 2**15  # for smaller tensors, the call overhead exceeds the saving
_UPCAST_CHUNK_SIZE = 4096  # rows of a half-precision weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `functional.linear(x, weight, bias)`, computed by oneDNN where that is faster."""
    row_count = x.numel() // max(x.shape[-1], 1)
    use_onednn = (
        x.is_cpu
        and x.dtype == torch.float32
        and 0 < row_count <= _MAX_ONEDNN_ROWS
        and weight.numel() >= _MIN_ELEMENT_COUNT
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and torch.backends.mkldnn.enabled
    )
    if not use_onednn:
        return functional.linear(x, weight, bias)
    if torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)
    ):
        return _OneDNNLinear.apply(x, weight, bias)
    if not 1 < row_count <= _MAX_SWAPPED_ROWS or not weight.is_contiguous():
        return run_onednn_linear(x, weight, None if bias is None else bias.contiguous())
    # oneDNN reorders its second operand on every call, so pass the smaller tensor there.
    output = run_onednn_linear(weight, x.reshape(row_count, -1).contiguous(), None).T.contiguous()
    if bias is not None:
        output.add_(bias)
    return output.view(*x.shape[:-1], -1)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` for a matrix `b`, computed by oneDNN where that is faster."""
    return linear(a, b.T)


def apply_precise_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply `linear` to a matrix `x`, returning float32 if `weight` is in half precision."""
    if not is_half_precision(weight.dtype):
        return linear(x, weight, bias)
    if x.is_cuda and x.dtype == weight.dtype and not x.requires_grad:
        output = torch.mm(x, weight.T, out_dtype=torch.float32)
    else:
        chunks = weight.split(_UPCAST_CHUNK_SIZE)
        output = torch.cat([linear(x.float(), chunk.float()) for chunk in chunks], -1)
    return output if bias is None else output.add_(bias)


def apply_rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Apply RMSNorm over the last dimension of `x`.

    PyTorch's kernel is fused only on a GPU. For many rows on a CPU, it takes three times as long.
    """
    if not x.is_cpu or is_half_precision(x.dtype) or x.numel() < _MIN_ELEMENT_COUNT:
        return functional.rms_norm(x, weight.shape, weight, epsilon)
    squared_norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square()
    return (x * (squared_norms / len(weight) + epsilon).rsqrt()).mul_(weight)


def compute_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Compute scaled dot-product attention without cuDNN, which recompiles for each length."""
    backends = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(backends) if q.is_cuda else nullcontext():
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)


class _OneDNNLinear(torch.autograd.Function):
    """Adds a gradient to oneDNN's operator. It saves the input only if the weight is trainable."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return linear(x, weight, bias).detach()  # autograd forbids in-place writes to a view

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        [gradient] = output_gradients
        row_gradients = gradient.flatten(0, -2)
        return (
            matmul(gradient, weight) if ctx.needs_input_grad[0] else None,
            matmul(row_gradients.T, x.flatten(0, -2)) if ctx.needs_input_grad[1] else None,
            row_gradients.sum(0) if ctx.needs_input_grad[2] else None,
        )
