"""Verify that the bridge and the engine compute the same function as transformers.

The comparison runs in at least float32, because half-precision rounding alone can cause any
difference. To bound memory, it casts one block at a time and unembeds a subset of the vocabulary.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from interp_audit.errors import InputError
from interp_audit.hooks.bridge_adapter import BridgeAdapter
from interp_audit.hooks.compatibility import override_tensor, unwrap_module
from interp_audit.hooks.engine.core import Engine
from interp_audit.hooks.interventions import Run
from interp_audit.hooks.readouts import kl_divergence
from interp_audit.models.architectures import Architecture
from interp_audit.models.dtypes import get_compute_dtype, is_half_precision

_PROBE_LENGTH = 12
_MAX_WINDOW = 6  # larger sliding windows are reduced to this size, so that the probe exceeds them
_MAX_VOCABULARY_SIZE = 4096
_MAX_KL = 1e-4  # in nats; float32 rounding stays far below it


class VerificationError(InputError):
    """The wrapped model's predictions differ from those of transformers."""


def wrap_and_verify(
    model: Any, architecture: Architecture, name: str
) -> tuple[BridgeAdapter, float | None]:
    """Wrap `model` in place, and raise `VerificationError` if that changes its predictions.

    In half precision, also return the KL divergence from the float32 pass that rounding causes.
    """
    tokens = _create_probe_tokens(model.eval())
    with _configure_probe(model), _upcast_forward(model, architecture):
        expected = _compute_log_probs(model(tokens, use_cache=False).logits)
    network = BridgeAdapter(model, architecture, name)
    windows = [window and min(window, _MAX_WINDOW) for window in network.sliding_windows]
    with _configure_probe(model), _override_attribute(network, "sliding_windows", windows):
        with network.upcast_to_float32():
            engine_kl = _compute_engine_kl(network, tokens, expected)
        with _upcast_forward(model, architecture):
            bridge_kl = _compute_bridge_kl(network, tokens, expected)
        kl = max(bridge_kl, engine_kl)
        if math.isnan(kl) or kl > _MAX_KL:
            raise VerificationError(
                f"{name} gives other predictions with hooks than in transformers (KL divergence "
                f"{kl:.2g} nats, limit {_MAX_KL:g}). Its config has an unsupported setting."
            )
        if not is_half_precision(network.embedding.dtype):
            return network, None
        engine_kl = _compute_engine_kl(network, tokens, expected)
        bridge_kl = _compute_bridge_kl(network, tokens, expected)
    # Eager attention can overflow in float16 where the engine's fused kernel does not.
    return network, max(engine_kl, bridge_kl) if math.isfinite(bridge_kl) else engine_kl


def _create_probe_tokens(model: Any) -> Tensor:
    """Return a fixed sequence of arbitrary token ids, as [1, length]."""
    embedding = model.get_input_embeddings().weight
    length = min(_PROBE_LENGTH, model.config.max_position_embeddings)
    return (262 + 37 * torch.arange(length, device=embedding.device)[None]) % len(embedding)


def _compute_log_probs(logits: Tensor) -> Tensor:
    return logits[0].float().log_softmax(-1).cpu()


def _compute_bridge_kl(network: BridgeAdapter, tokens: Tensor, expected: Tensor) -> float:
    """Return the mean KL divergence of the bridge's predictions from `expected`."""
    unembed = network.get_components(-1)["unembed"]
    with unembed.register_forward_pre_hook(lambda _, inputs: _upcast(inputs[0])):
        return kl_divergence(_compute_log_probs(network.bridge(tokens)), expected).mean().item()


def _compute_engine_kl(network: BridgeAdapter, tokens: Tensor, expected: Tensor) -> float:
    """Return the mean KL divergence of the engine's predictions from `expected`."""
    engine = Engine(network)
    ids = tuple(tokens[0].tolist())
    hidden_states = _upcast(engine.capture([Run(ids, read=tuple(range(len(ids))))]))
    with (
        _override_attribute(network.cfg, "d_vocab", expected.shape[-1]),
        network.upcast_to_float32(),
    ):
        return engine.unembed(hidden_states, kl_divergence, expected).mean().item()


@contextmanager
def _configure_probe(model: Any) -> Iterator[None]:
    """Subsample and upcast the unembedding, and reduce the sliding window."""
    unembed = unwrap_module(model.get_output_embeddings())
    stride = math.ceil(len(unembed.weight) / _MAX_VOCABULARY_SIZE)
    with ExitStack() as stack:
        for key in ("weight", "bias"):
            if (tensor := getattr(unembed, key)) is not None:
                rows = _upcast(tensor[::stride].contiguous())
                parameter = torch.nn.Parameter(rows, requires_grad=False)
                stack.enter_context(override_tensor(unembed, key, parameter))
        for owner in (model.config, *model.modules()):
            if (vars(owner).get("sliding_window") or 0) > _MAX_WINDOW:
                stack.enter_context(_override_attribute(owner, "sliding_window", _MAX_WINDOW))
        yield


@contextmanager
def _upcast_forward(model: Any, architecture: Architecture) -> Iterator[None]:
    """Run `model` in at least float32, with at most one block's weights upcast at a time."""
    with torch.no_grad(), ExitStack() as stack, ExitStack() as block_stack:

        def upcast_block(block: Any, inputs: Any) -> None:
            block_stack.close()
            block_stack.enter_context(_upcast_parameters(block))

        for block in model.get_submodule(architecture.layer_path):
            stack.enter_context(block.register_forward_pre_hook(upcast_block))
        final_norm = getattr(
            model.base_model, architecture.weight_mapping.non_layer_modules["ln_f"]
        )
        stack.enter_context(_upcast_parameters(final_norm))
        embedding = model.get_input_embeddings()
        stack.enter_context(
            embedding.register_forward_hook(lambda _, inputs, output: _upcast(output))
        )
        yield


@contextmanager
def _upcast_parameters(module: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for parameter in module.parameters():
            stack.enter_context(_override_attribute(parameter, "data", _upcast(parameter.data)))
        yield


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.to(get_compute_dtype(tensor.dtype))


@contextmanager
def _override_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
