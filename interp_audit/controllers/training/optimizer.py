"""Select and train gates together with follow-the-regularized-leader (FTRL).

A backward pass gives the gradient for every channel, gated or not. The gradients so far define a
quadratic model of the loss per channel, linear·s + curvature·s²/2, whose minimum within the bound
is one clipped division. The channels with the lowest minima get the gates, and that selection is
repeated at every step. The curvature is AdaGrad's term, which limits the step size, plus a fraction
of the Fisher information, which damps the few channels that the loss is very sensitive to.
"""

from dataclasses import dataclass, replace
from statistics import median

import torch
from torch import Tensor

_STEP_SIZE_FRACTION = 0.5  # of `max_log_gate`
_MAX_STEP_SIZE = 0.15
_FISHER_FRACTION = 0.25
_NORM_HISTORY_LENGTH = 16
_MAX_NORM_RATIO = 2  # a gradient is clipped to this multiple of the median recent norm


@dataclass(frozen=True)
class FTRLState:
    """The optimizer state. It is immutable, so that training can restore an earlier state.

    All tensors except `gate_indices` have shape [layer, channel].
    """

    gate_count: int
    max_log_gate: float
    step_size: float
    log_gates: Tensor
    gate_indices: Tensor  # flat indices into `log_gates`, by decreasing predicted loss reduction
    linear_term: Tensor
    curvature: Tensor
    squared_gradient_sum: Tensor
    recent_gradient_norms: tuple[float, ...] = ()

    @classmethod
    def create_initial(
        cls, layer_count: int, channel_count: int, gate_count: int, max_log_gate: float
    ) -> FTRLState:
        """Return the state before the first step, with all log-gates zero."""
        zeros = torch.zeros(layer_count, channel_count, dtype=torch.float64)
        gate_count = min(gate_count, layer_count * channel_count)
        # The gates of a channel multiply across layers, so more layers need a smaller step.
        step_size = min(_STEP_SIZE_FRACTION * max_log_gate, _MAX_STEP_SIZE, 1 / layer_count)
        return cls(
            gate_count=gate_count,
            max_log_gate=max_log_gate,
            step_size=step_size,
            log_gates=zeros,
            gate_indices=torch.arange(gate_count),
            linear_term=zeros,
            curvature=zeros,
            squared_gradient_sum=zeros,
        )

    def apply_gradient(self, gradient: Tensor) -> FTRLState:
        """Return the next state, given the `gradient` [layer, channel] of a batch's summed loss."""
        norm = gradient.norm().item()
        if not norm:
            return self
        max_norm = _MAX_NORM_RATIO * median(self.recent_gradient_norms or [norm])
        gradient = gradient * min(1, max_norm / norm)
        squared_sum = self.squared_gradient_sum + gradient**2
        curvature = squared_sum.sqrt() / self.step_size + _FISHER_FRACTION * squared_sum
        # The added curvature is centered on the current log-gates, so by itself it moves none.
        linear_term = self.linear_term + gradient - (curvature - self.curvature) * self.log_gates
        minimizers = (-linear_term / curvature).nan_to_num(0)
        minimizers = minimizers.clamp(-self.max_log_gate, self.max_log_gate)
        loss_reductions = -linear_term * minimizers - curvature * minimizers**2 / 2
        gate_indices = loss_reductions.flatten().topk(self.gate_count).indices
        log_gates = torch.zeros_like(minimizers).put_(gate_indices, minimizers.take(gate_indices))
        return replace(
            self,
            log_gates=log_gates,
            gate_indices=gate_indices,
            linear_term=linear_term,
            curvature=curvature,
            squared_gradient_sum=squared_sum,
            recent_gradient_norms=(*self.recent_gradient_norms, norm)[-_NORM_HISTORY_LENGTH:],
        )
