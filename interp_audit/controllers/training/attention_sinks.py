"""Protect attention sinks: early tokens whose hidden state norm is many times that of the others.

Even small gates can prevent a sink from forming. The loss then jumps, and its gradient does not
lead back. The norms of a few tokens show this without noise, at a fraction of the cost of a step.
"""

import torch
from torch import Tensor

from interp_audit.hooks.engine.core import Engine
from interp_audit.hooks.interventions import Capture, Run, Site, Tokens

_PROBE_TOKEN_COUNT = 16
_SINK_NORM_RATIO = 5  # a sink's peak norm over layers exceeds this multiple of the median token's
_MIN_NORM_FRACTION = 0.6  # of its peak norm that a sink must keep


class AttentionSinkGuard:
    """Find the attention sinks among the first `tokens`, and check later that they still form.

    Attributes:
        formation_layer: The first layer by which every sink has formed; 0 if there is no sink.
    """

    def __init__(self, engine: Engine, tokens: Tokens) -> None:
        self._engine = engine
        self._tokens = tokens[:_PROBE_TOKEN_COUNT]
        norms = self._compute_residual_norms()
        peak_norms = norms.amax(0)
        is_sink = peak_norms > _SINK_NORM_RATIO * peak_norms.median()
        self._min_norms = torch.where(is_sink, _MIN_NORM_FRACTION * peak_norms, 0)
        is_before_formation = (norms < self._min_norms).int().cumprod(0)  # [layer, token]
        self.formation_layer = int(is_before_formation.sum(0).max())

    def are_sinks_preserved(self) -> bool:
        """Return whether every sink still forms with the interventions that are attached now."""
        if not self._min_norms.any():
            return True
        return bool((self._compute_residual_norms().amax(0) >= self._min_norms).all())

    def _compute_residual_norms(self) -> Tensor:
        """Return the L2 norms of the residual stream, shape [layer, token]."""
        layers = range(self._engine.network.cfg.n_layers)
        run = Run(self._tokens, tuple(range(len(self._tokens))))
        [batch] = self._engine.stream([run], [Capture(Site("resid", layer)) for layer in layers])
        norms = [activation.float().norm(dim=-1).cpu() for activation in batch.captured.values()]
        return torch.stack(norms)
