"""The Muon optimizer (Jordan et al., 2024): momentum, orthogonalized by Newton-Schulz iteration.

1. Compute the Nesterov momentum of each matrix [d_out, d_in].
2. Stack the matrices of equal shape, and move all their singular values close to 1.
3. Scale the update to the root mean square of an Adam update, and subtract it.

`torch.optim.Muon` computes in bfloat16, which many CPUs only emulate, and one matrix at a time.
"""

from collections import defaultdict
from itertools import batched
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_UPDATE_RMS = 0.2  # at a learning rate of 1, as is typical of Adam
_MAX_STACK_ELEMENTS = 2**24


class Muon(torch.optim.Optimizer):
    """Muon for parameter groups that each hold one matrix and its learning rate."""

    def __init__(self, parameter_groups: list[dict[str, Any]]) -> None:
        super().__init__(parameter_groups, defaults={})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update all matrices. Their gradients are overwritten."""
        entries_by_shape = defaultdict(list)
        for group in self.param_groups:
            [weight] = group["params"]
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            nesterov_update = weight.grad.lerp_(momentum, _MOMENTUM)
            entries_by_shape[weight.shape].append((weight, nesterov_update, group["lr"]))
        for shape, entries in entries_by_shape.items():
            stack_size = max(1, _MAX_STACK_ELEMENTS // shape.numel())
            for batch in batched(entries, stack_size, strict=False):
                updates = _orthogonalize_newton_schulz(torch.stack([u for _, u, _ in batch]))
                for (weight, _, learning_rate), update in zip(batch, updates, strict=True):
                    weight.sub_(update, alpha=learning_rate * _UPDATE_RMS * max(shape) ** 0.5)


def _orthogonalize_newton_schulz(matrices: Tensor) -> Tensor:
    """Return `matrices` [count, m, n] with their singular values moved close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_newton_schulz(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)  # ax + (bG + cG²)x
    return x
