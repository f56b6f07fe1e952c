"""Compare a module tree with the one that its config builds.

A checkpoint stores only a config and tensors, so it cannot represent any other difference.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from interp_audit.errors import InputError
from interp_audit.hooks.bridge_adapter import BridgeAdapter, find_user_hooks
from interp_audit.hooks.compatibility import (
    get_child_registry,
    get_parameter_registry,
    has_patched_forward,
    unwrap_module,
    unwrap_module_path,
)
from interp_audit.models.loading import create_meta_model, validate_not_offloaded
from interp_audit.models.weight_mapping import QKV, ModelWeights, WeightAndBias

# Module attributes that are derived from the config and affect the output in evaluation mode.
_CONFIG_ATTRIBUTES = (
    "eps",
    "variance_epsilon",
    "max_norm",
    "scalar_embed_scale",
    "approximate",
    "scaling",
    "sliding_window",
    "attn_logit_softcapping",
    "attention_scaling",
    "head_dim",
    "rotary_ndims",
    "use_parallel_residual",
)


def validate_modules(model: Any, name: str) -> None:
    """Raise `InputError` if a checkpoint cannot represent the modules of `model`."""
    _extract_parameters(model, name)


def extract_weights(network: BridgeAdapter) -> ModelWeights:
    """Return the weights of the modules that the bridge calls, after validating the modules."""
    model = network.bridge.original_model
    mapping = network.architecture.weight_mapping
    if path := network.find_rebound_module():
        raise InputError(
            f"Cannot export {network.name}: {path} was reassigned, but the bridge does not call "
            "the new module. Replace a projection with set_original_component(module)."
        )
    if has_patched_forward(network.bridge):
        raise _create_error(network.name, "the bridge has a patched forward method")
    if find_user_hooks(set(model.modules()).difference(network.modules)):
        raise _create_error(network.name, "a replacement module has PyTorch hooks")
    parameters = _extract_parameters(model, network.name)
    state_dict = {mapping.normalize_key(path): tensor for path, tensor in parameters.items()}
    layer_count = model.config.num_hidden_layers
    split_projections: dict[int, dict[str, WeightAndBias]] = {}
    for layer, paths in enumerate(mapping.get_module_paths(layer_count)):
        prefix = paths.get("qkv", "").rpartition(".")[0]
        if (
            f"{prefix}.q.weight" in state_dict
        ):  # the bridge calls these instead of the fused projection
            del state_dict[f"{paths['qkv']}.weight"]
            split_projections[layer] = {
                part: WeightAndBias(
                    state_dict[f"{prefix}.{part}.weight"], state_dict[f"{prefix}.{part}.bias"]
                )
                for part in QKV
            }
    weights = mapping.to_weights(state_dict, layer_count, network.cfg.n_heads)
    return [
        layer_weights | split_projections.get(layer, {})
        for layer, layer_weights in enumerate(weights)
    ]


def _extract_parameters(model: Any, name: str) -> dict[str, Tensor]:
    """Compare `model` with the modules of its config, and return its parameters by path."""
    for path, module in model.named_modules():
        if has_patched_forward(module):
            path = unwrap_module_path(path) or "the root module"
            raise _create_error(name, f"{path} has a patched forward method")
    parameters = {}
    seen_ids = set()
    embedding = model.get_input_embeddings()
    for path, actual, expected in _pair_modules("", model, create_meta_model(model.config, name)):
        if difference := _find_difference(actual, expected):
            raise _create_error(name, f"{path or 'the root module'} {difference}")
        for key, template in expected.named_parameters(recurse=False):
            if (tensor := getattr(actual, key)) is None:
                tensor = actual.weight.new_zeros(template.shape)
            # safetensors rejects aliased tensors, which a module that is used twice would give.
            # Tied embeddings are stored once.
            is_alias = id(tensor) in seen_ids and tensor is not embedding.weight
            parameters[f"{path}.{key}"] = tensor.clone() if is_alias else tensor
            seen_ids.add(id(tensor))
    return parameters


def _pair_modules(path: str, module: Any, expected: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield each path with its unwrapped module and the expected one, parents first."""
    actual = unwrap_module(module)
    yield path, actual, expected
    children = dict(get_child_registry(actual))
    expected_children = dict(expected.named_children())
    bridge_children = get_child_registry(module)
    if module is not actual and "o" in bridge_children:  # the bridge calls these projections
        children |= {child.name: bridge_children[key] for key, child in module.submodules.items()}
        if "qkv" in bridge_children:
            d_model = expected.config.hidden_size
            expected_children |= dict.fromkeys(QKV, nn.Linear(d_model, d_model, device="meta"))
    for key, child in expected_children.items():
        yield from _pair_modules(f"{path}.{key}".lstrip("."), children[key], child)


def _find_difference(actual: Any, expected: Any) -> str | None:
    """Describe the first difference between two modules, ignoring weight values and descendants."""
    if type(expected) is nn.Dropout and type(actual) in (nn.Dropout, nn.Identity):
        return None
    actual_type, expected_type = type_before_parametrizations(actual), type(expected)
    if actual_type is not expected_type:
        return f"has type {actual_type.__name__}, expected {expected_type.__name__}"
    actual_keys = {key for key, child in get_child_registry(actual).items() if child is not None}
    expected_keys = {key for key, _ in expected.named_children()}
    if missing := expected_keys - actual_keys:
        return f"lacks the submodule {min(missing)!r}"
    unexpected = actual_keys - expected_keys - {"parametrizations"}
    if unexpected and "lm_head" not in expected_keys:  # extra heads beside it are exported too
        return f"has the unexpected submodule {min(unexpected)!r}"
    for key in _CONFIG_ATTRIBUTES:
        if key in vars(expected) and (value := getattr(actual, key)) != getattr(expected, key):
            return f"has {key}={value!r}, expected {getattr(expected, key)!r}"
    if hasattr(expected, "inv_freq") and not _has_expected_frequencies(actual, expected):
        return "has rotary frequencies that differ from those of the config"
    return _find_parameter_difference(actual, expected)


def _find_parameter_difference(actual: Any, expected: Any) -> str | None:
    """Describe the first parameter that is missing, unexpected or of another shape."""
    for key, template in get_parameter_registry(expected).items():
        tensor = getattr(actual, key)
        if template is None:
            if tensor is not None and tensor.any():
                return f"has a nonzero {key}, expected none"
        elif tensor is None:
            if key != "bias":  # a missing bias is stored as zeros
                return f"has no {key}"
        elif tensor.shape != template.shape:
            return f"has a {key} of shape {list(tensor.shape)}, expected {list(template.shape)}"
    return None


def _has_expected_frequencies(actual: Any, expected: Any) -> bool:
    """Compare the rotary frequencies, allowing for the rounding of a cast to half precision."""
    key = "original_inv_freq" if expected.rope_type == "dynamic" else "inv_freq"
    frequencies = getattr(actual, key).float().cpu()
    expected_frequencies = type(expected)(expected.config).inv_freq
    return frequencies.shape == expected_frequencies.shape and torch.allclose(
        frequencies, expected_frequencies, rtol=2**-7, atol=2**-24
    )


def _create_error(name: str, difference: str) -> InputError:
    return InputError(
        f"{name} has a modification that a checkpoint cannot represent: {difference}. Revert it, "
        "or fold it into the weights or the config (for LoRA, call merge_and_unload())."
    )


def validate_shareable(model: Any, name: str) -> None:
    """Raise `InputError` if `model` has offloaded weights or user hooks."""
    validate_not_offloaded(name, model)
    if find_user_hooks(model.modules()):
        raise InputError(
            f"{name} carries PyTorch hooks. Remove them, and use add_hook once wrapped."
        )
