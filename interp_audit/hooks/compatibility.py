"""This layer's uses of private APIs of PyTorch, TransformerLens, transformers and nnsight.

`tests/hooks/test_compatibility.py` tests each against the installed version. The only other use is
the override of a private method in `activation_cache`.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

Hook = Callable[..., Any]

ORIGINAL_COMPONENT_KEY = "_original_component"  # a bridge component's key for the wrapped module
_BRIDGE_PACKAGE = "transformer_lens.model_bridge."


def run_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias` from oneDNN's CPU operator, which has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def list_hooks(modules: Iterable[nn.Module]) -> list[Hook]:
    """Return the forward pre-hooks, forward hooks and backward hooks of `modules`."""
    return [
        hook
        for module in modules
        for hooks in (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks)
        for hook in hooks.values()
    ]


def get_forward_hooks(module: nn.Module) -> dict[int, Hook]:
    """Return the forward hooks of `module` by handle id."""
    return module._forward_hooks


@contextmanager
def suspend_forward_hooks(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Remove the forward hooks of `modules` for the duration of the block."""
    saved_hooks = [module._forward_hooks for module in modules]
    try:
        for module in modules:
            module._forward_hooks = OrderedDict()
        yield
    finally:
        for module, hooks in zip(modules, saved_hooks, strict=True):
            module._forward_hooks = hooks


def get_child_registry(module: nn.Module) -> dict[str, Any]:
    """Return the children by name. Unlike `named_children`, this includes duplicates and None."""
    return module._modules


def list_children(modules: Iterable[nn.Module]) -> list[Any]:
    """Return the values of `get_child_registry` for all `modules`, as one list."""
    return [child for module in modules for child in module._modules.values()]


def get_parameter_registry(module: nn.Module) -> dict[str, Any]:
    """Return the mutable dict of a module's parameters. It has None for a disabled bias.

    Unlike `setattr`, it accepts a tensor that is not a `Parameter`, and so keeps its graph.
    """
    return module._parameters


@contextmanager
def override_tensor(module: nn.Module, name: str, tensor: Tensor) -> Iterator[None]:
    """Replace the parameter or buffer `name` for the duration of the block."""
    registry_name = "_buffers" if name in module._buffers else "_parameters"
    registry = getattr(module, registry_name)
    setattr(module, registry_name, registry | {name: tensor})
    try:
        yield
    finally:
        setattr(module, registry_name, registry)


def has_patched_forward(module: Any) -> bool:
    """Whether the instance overrides `forward`, apart from nnsight's and accelerate's wrappers."""
    forward = vars(module).get("forward")
    if forward is None:
        return False
    if type(forward).__module__.startswith("nnsight."):
        return forward.state.original is not type(module).forward
    if isinstance(forward, partial) and forward.func.__module__ == "accelerate.hooks":
        forward = module._old_forward
    return forward != MethodType(type(module).forward, module)


def is_tracing(envoy: Any) -> bool:
    """Whether the nnsight wrapper `envoy` is executing the body of a trace."""
    return envoy.interleaver.interleaving


def is_library_hook(hook: Hook) -> bool:
    """Whether the bridge or transformers registered `hook` for its internal use."""
    module_name = getattr(hook, "__module__", None) or ""
    return module_name.startswith((_BRIDGE_PACKAGE, "transformers."))


def is_hook_point_wrapper(hook: Hook) -> bool:
    """Whether `hook` is the PyTorch hook that `HookPoint.add_hook` wraps around a function."""
    return getattr(hook, "__module__", None) == "transformer_lens.hook_points"


def is_transformer_lens_module(module: nn.Module) -> bool:
    """Whether TransformerLens defines the class of `module`."""
    return type(module).__module__.startswith("transformer_lens.")


def unwrap_module(module: Any) -> Any:
    """Return the module inside a bridge component, or `module` itself if it is not one."""
    while type(module).__module__.startswith(_BRIDGE_PACKAGE):
        module = module.original_component
    return module


def unwrap_module_path(path: str) -> str:
    """Remove the levels that bridge components add to a dotted module path."""
    return path.replace(f".{ORIGINAL_COMPONENT_KEY}", "")


def get_required_flag(bridge: Any, hook_name: str) -> str | None:
    """Return the disabled config flag that prevents the hook point from firing, or None."""
    return bridge._gated_hook_reason(hook_name)


def remove_hook(bridge: Any, hook_point: Any, direction: str, handle: Any) -> None:
    """Remove one non-permanent hook. The public API can remove only all hooks of a hook point."""
    bridge._remove_temporary_hook(hook_point, direction, handle)
