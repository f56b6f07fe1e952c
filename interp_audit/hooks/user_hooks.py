"""Attach users' hook functions to the bridge's hook points."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from interp_audit.errors import InputError
from interp_audit.hooks.bridge_adapter import BridgeAdapter
from interp_audit.hooks.compatibility import get_required_flag, remove_hook

HookFunction = Callable[..., Tensor | None]
Selector = str | Callable[[str], bool]  # a hook name, a glob pattern, or a predicate on names
HookList = Sequence[tuple[Selector, HookFunction]]


@dataclass(eq=False)
class HookWrapper:
    """Calls `function` on a copy of the activation, so an in-place edit equals a returned one."""

    function: HookFunction
    name: str
    has_fired: bool = False

    def __call__(self, activation: Tensor, hook: Any) -> Tensor:
        self.has_fired = True
        copy = activation.clone()
        result = self.function(copy, hook=hook)
        if result is None:
            result = copy
        if not isinstance(result, Tensor) or result.shape != activation.shape:
            actual = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise InputError(
                f"The hook on {self.name} returned {actual}. "
                f"Return None, or a tensor of shape {list(activation.shape)}."
            )
        return result.to(activation)

    def __repr__(self) -> str:
        return get_function_name(self.function)


def get_function_name(function: Callable[..., Any]) -> str:
    """Return the name of `function`, or of its class if it has none."""
    return getattr(function, "__name__", type(function).__name__)


def get_active_hook_points(network: BridgeAdapter) -> dict[str, Any]:
    """Return the enabled hook points under all their names, with aliases such as `hook_z` first."""
    active = {
        name: hook_point
        for name, hook_point in network.hook_points.items()
        if not get_required_flag(network.bridge, name)
    }
    aliases = {name: hook_point for name, hook_point in active.items() if name != hook_point.name}
    return aliases | active


def select_hook_names(network: BridgeAdapter, selector: Selector) -> list[str]:
    """Return one matching name per hook point. Raise `InputError` if there is no match."""
    is_match = selector if callable(selector) else lambda name: fnmatchcase(name, selector)
    name_by_hook_point: dict[Any, str] = {}
    for name, hook_point in get_active_hook_points(network).items():
        if is_match(name):
            name_by_hook_point.setdefault(hook_point, name)
    if name_by_hook_point:
        return list(name_by_hook_point.values())
    if isinstance(selector, str) and selector in network.hook_points:
        flag = get_required_flag(network.bridge, selector)
        raise InputError(f"{selector} fires only after model.set_{flag}(True).")
    suggestions = difflib.get_close_matches(str(selector), network.hook_points, n=1)
    hint = f"Did you mean {suggestions[0]}?" if suggestions else "model.hook_points() lists them."
    raise InputError(f"No hook point of {network.name} matches {selector!r}. {hint}")


def attach_hook(
    network: BridgeAdapter,
    selector: Selector,
    function: HookFunction,
    direction: str,
    is_permanent: bool,
) -> list[Any]:
    """Add `function` to every hook point that matches, and return TransformerLens's handles."""
    return [
        network.hook_points[name].add_hook(
            HookWrapper(function, name), direction, is_permanent, alias_names=[name]
        )
        for name in select_hook_names(network, selector)
    ]


@contextmanager
def attach_temporary_hooks(
    network: BridgeAdapter, forward_hooks: HookList, backward_hooks: HookList
) -> Iterator[None]:
    """Attach (selector, function) pairs for the duration of the block.

    Raise `InputError` afterwards if the model ran but a forward hook fired at none of its matches.
    """
    initial_pass_count = network.forward_pass_count
    forward_wrapper_groups = []
    with ExitStack() as stack:
        for direction, hooks in (("fwd", forward_hooks), ("bwd", backward_hooks)):
            for hook in hooks:
                if not isinstance(hook, tuple | list) or len(hook) != 2:
                    raise InputError(
                        f"`{direction}_hooks` must be a list of (name, function) pairs."
                    )
                selector, function = hook
                handles = attach_hook(network, selector, function, direction, is_permanent=False)
                for handle in handles:
                    hook_point = network.hook_points[handle.user_hook.name]
                    stack.callback(remove_hook, network.bridge, hook_point, direction, handle)
                if direction == "fwd":
                    forward_wrapper_groups.append([handle.user_hook for handle in handles])
        yield
    has_run = network.forward_pass_count > initial_pass_count
    for wrappers in forward_wrapper_groups:
        if has_run and not any(wrapper.has_fired for wrapper in wrappers):
            raise InputError(
                f"The hook on {wrappers[0].name} never fired: no forward pass reached it."
            )
