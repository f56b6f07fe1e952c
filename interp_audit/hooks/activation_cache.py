"""An activation cache that applies the final norm's weight, which is not folded into `W_U`."""

from functools import partial
from typing import Any

from torch import Tensor
from transformer_lens import ActivationCache as FoldedActivationCache


class ActivationCache(FoldedActivationCache):
    """The base class only centers and rescales a stack, which is correct for folded weights."""

    def apply_ln_to_stack(
        self,
        residual_stack: Tensor,
        layer: int | None = None,
        mlp_input: bool = False,
        pos_slice: Any = None,
        batch_slice: Any = None,
        has_batch_dim: bool = True,
        recompute_ln: bool = False,
    ) -> Tensor:
        """Normalize `residual_stack`, and at the last layer apply the final norm's weight."""
        normalized = super().apply_ln_to_stack(
            residual_stack, layer, mlp_input, pos_slice, batch_slice, has_batch_dim, recompute_ln
        )
        # With `recompute_ln`, the base class calls `ln_final`, which applies its own weight.
        if recompute_ln or layer not in (None, -1, self.model.cfg.n_layers):
            return normalized
        return normalized * self._get_final_norm_weight().to(normalized.device)

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> ActivationCache:
        sliced = super().apply_slice_to_batch_dim(batch_slice)
        sliced.__class__ = ActivationCache
        return sliced

    def _stack_neuron_results_apply_ln_projected(
        self, layer: int, pos_slice: Any, neuron_slice: Any, project_2d: Tensor, **options: Any
    ) -> Tensor:
        """Apply the norm's weight on the only path that bypasses `apply_ln_to_stack`."""
        if layer == self.model.cfg.n_layers:
            project_2d = project_2d * self._get_final_norm_weight().to(project_2d.device)[:, None]
        return super()._stack_neuron_results_apply_ln_projected(
            layer, pos_slice, neuron_slice, project_2d, **options
        )

    def _get_final_norm_weight(self) -> Tensor:
        norm = self.model.ln_final
        return norm.weight + 1 if norm.uses_weight_offset else norm.weight


def install_activation_cache(bridge: Any) -> None:
    """Make `bridge.run_with_cache`, which `generate` also calls, return this module's class."""
    bridge.run_with_cache = partial(_run_with_cache, bridge)  # deepcopy rebinds a partial


def _run_with_cache(bridge: Any, *arguments: Any, **options: Any) -> Any:
    output, cache = type(bridge).run_with_cache(bridge, *arguments, **options)
    if isinstance(cache, FoldedActivationCache):
        cache.__class__ = ActivationCache
    return output, cache
