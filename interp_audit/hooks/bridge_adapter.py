"""Wrap a transformers model in a TransformerLens bridge, and expose its weights to the engine."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import type_before_parametrizations

from interp_audit.errors import InputError
from interp_audit.hooks import compatibility
from interp_audit.hooks.block import ActivationHook, Block, BlockConfig, RotaryEmbedding
from interp_audit.hooks.compatibility import has_patched_forward, unwrap_module
from interp_audit.hooks.interventions import SITE_HOOKS, Scale, Site
from interp_audit.models.architectures import Architecture
from interp_audit.models.dtypes import get_compute_dtype
from interp_audit.models.weight_mapping import (
    NEOX,
    QKV,
    LayerWeights,
    WeightAndBias,
    flatten_weights,
    unflatten_weights,
)

# The bridge's module path for each key of `LayerWeights`.
_NON_LAYER_PATHS = {"embed": "embed", "pos": "pos_embed", "ln_f": "ln_final", "unembed": "unembed"}
_LAYER_PATHS = {
    "ln1": "ln1",
    "ln1_post": "ln1_post",
    "ln2": "ln2",
    "ln2_post": "ln2_post",
    "q": "attn.q",
    "k": "attn.k",
    "v": "attn.v",
    "o": "attn.o",
    "q_norm": "attn.q_norm",
    "k_norm": "attn.k_norm",
    "gate": "mlp.gate",
    "up": "mlp.in",
    "down": "mlp.out",
}


def find_user_hooks(modules: Iterable[torch.nn.Module]) -> list[Callable[..., Any]]:
    """Return the user's hooks on `modules`, except `Scale`.

    They may depend on token positions, so the prefix tree would give them the wrong tensors.
    """
    return [
        hook
        for hook in compatibility.list_hooks(modules)
        if not isinstance(hook, Scale)
        and getattr(hook, "__func__", None) is not BridgeAdapter._start_forward_pass
        and not compatibility.is_library_hook(hook)
    ]


class BridgeAdapter:
    """A bridge with its hook points and weights indexed by layer. This is `model.network`."""

    def __init__(self, model: Any, architecture: Architecture, name: str) -> None:
        """Wrap `model`, whose module tree is rewritten in place."""
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        from interp_audit.hooks.activation_cache import install_activation_cache

        self.architecture = architecture
        self.name = name
        self.parameter_count: int = model.num_parameters()
        self.sliding_windows = architecture.get_attention_windows(model.config)
        self.logit_softcap: float | None = getattr(model.config, "final_logit_softcapping", None)
        self.bridge = build_bridge_from_module(
            model, architecture.class_name, hf_config=model.config, model_name=name
        )
        for root in (self.bridge, model):
            root.eval().requires_grad_(False)
        install_activation_cache(self.bridge)
        self.cfg = self.bridge.cfg
        self.hook_points: dict[str, Any] = self.bridge.hook_dict
        self.modules = list(dict.fromkeys([*model.modules(), *self.hook_points.values()]))
        # The modules whose forward hooks fire after the last block.
        self.readout_modules = [*self.bridge.ln_final.modules(), *self.bridge.unembed.modules()]
        self.readout_modules += [model, model.base_model]
        self.block_config = _read_block_config(self.bridge, architecture)
        self._components = [self._find_components(layer) for layer in range(self.cfg.n_layers + 1)]
        self._site_hook_points = [
            {kind: self.hook_points[Site(kind, layer).hook_name] for kind in SITE_HOOKS}
            for layer in range(self.cfg.n_layers)
        ]
        self._original_children = compatibility.list_children(self.modules)
        self._bindings = list(_iterate_bindings(self.bridge))
        self._upcast_dtype: torch.dtype | None = None
        self.forward_pass_count = 0
        self.bridge.embed.original_component.register_forward_hook(self._start_forward_pass)
        for hook_name, hook_point in self.hook_points.items():
            if hook_name.endswith("hook_resid_mid"):
                hook_point.__class__ = _create_in_place_subclass(type(hook_point))

    def _start_forward_pass(self, module: Any, inputs: Any, embeddings: Tensor) -> None:
        """Count the pass, and start an autograd graph if a backward hook needs one."""
        self.forward_pass_count += 1
        # The weights are frozen, so no graph is built otherwise.
        if torch.is_grad_enabled() and any(point.bwd_hooks for point in self.hook_points.values()):
            embeddings.requires_grad_()

    @property
    def embedding(self) -> Tensor:
        """The token embedding's weight, as [d_vocab, d_model]."""
        return self._components[-1]["embed"].weight

    @property
    def unembedding(self) -> WeightAndBias:
        """The unembedding's weight, as [d_vocab, d_model], and its bias."""
        module = self._get_readout_module("unembed")
        return WeightAndBias(module.weight, module.bias)

    @property
    def devices(self) -> list[torch.device]:
        """The distinct devices of the weights, in layer order."""
        modules = (module for components in self._components for module in components.values())
        return list(dict.fromkeys(module.weight.device for module in modules))

    def get_components(self, layer: int) -> dict[str, Any]:
        """Return the modules with a block's weights, or for layer -1 the non-layer modules."""
        return self._components[layer]

    def _find_components(self, layer: int) -> dict[str, Any]:
        """Look up the unwrapped modules of a block, or after the last one the non-layer modules."""
        if layer < self.cfg.n_layers:
            root, prefix, paths = self.bridge.blocks[layer], f"blocks.{layer}.", _LAYER_PATHS
        else:
            root, prefix, paths = self.bridge, "", _NON_LAYER_PATHS
        return {
            name: attrgetter(path)(root).original_component
            for name, path in paths.items()
            if f"{prefix}{path}.hook_out" in self.hook_points
        }

    def get_layer_weights(self, layer: int) -> LayerWeights:
        """Return views of a block's current weights, with matrices as [outputs, inputs]."""
        # The bridge already stores Q, K and V in that orientation.
        return {
            name: self.architecture.weight_mapping.convert_orientation(
                _get_weight_and_bias(module), name not in QKV
            )
            for name, module in self._components[layer].items()
        }

    def get_layer_device(self, layer: int) -> torch.device:
        return self._components[layer]["ln1"].weight.device

    @property
    def has_user_modifications(self) -> bool:
        """Whether a user hooked or replaced a module, so that runs must go through the bridge."""
        has_patched_module = any(map(has_patched_forward, self.modules))
        children = compatibility.list_children(self.modules)
        if has_patched_module or children != self._original_children:
            self._validate_readout_module("ln_f")
            self._validate_readout_module("unembed")
            return True
        return bool(find_user_hooks(self.modules))

    def _get_readout_module(self, name: str) -> Any:
        """Return the model's current final norm ("ln_f") or unembedding ("unembed"), unwrapped."""
        module = unwrap_module(self._get_readout_wrapper(name))
        if module is not self._components[-1][name]:
            self._validate_readout_module(name)
        return module

    def _get_readout_wrapper(self, name: str) -> Any:
        model = self.bridge.original_model
        if name == "unembed":
            return model.get_output_embeddings()
        return getattr(model.base_model, self.architecture.weight_mapping.non_layer_modules[name])

    def _validate_readout_module(self, name: str) -> None:
        """Reject another type or forward method, because the engine never calls the module."""
        wrapper = self._get_readout_wrapper(name)
        expected_type = type_before_parametrizations(self._components[-1][name])
        actual_type = type_before_parametrizations(unwrap_module(wrapper))
        if actual_type is not expected_type or any(map(has_patched_forward, wrapper.modules())):
            raise InputError(
                f"{_NON_LAYER_PATHS[name]} of {self.name} must be a {expected_type.__name__} with "
                "an unpatched forward method, because analyses use only its weights."
            )

    def find_rebound_module(self) -> str | None:
        """Return the path of a submodule whose reassignment the forward pass would not follow."""
        for path, parent, key, child in self._bindings:
            if compatibility.get_child_registry(parent).get(key) is not child:
                return compatibility.unwrap_module_path(f"{path}.{key}").lstrip(".")
        return None

    def validate_site(self, site: Site) -> None:
        """Raise `InputError` if the layer or head of `site` is out of range."""
        n_layers, n_heads = self.cfg.n_layers, self.cfg.n_heads
        if not 0 <= site.layer < n_layers or not 0 <= (site.head or 0) < n_heads:
            raise InputError(
                f"{site} is out of range: {self.name} has {n_layers} layers and {n_heads} heads."
            )

    def get_channel_slice(self, site: Site) -> slice:
        """Return the channels of `site` within its hook point: one head's, or all."""
        if site.head is None:
            return slice(None)
        return slice(site.head * self.cfg.d_head, (site.head + 1) * self.cfg.d_head)

    @contextmanager
    def attach_site_hook(self, site: Site, hook: Callable[..., Tensor | None]) -> Iterator[None]:
        """Register a PyTorch forward hook at `site`. It receives all channels, of every head."""
        self.validate_site(site)
        with self.hook_points[site.hook_name].register_forward_hook(hook):
            yield

    def suspend_hooks(self) -> AbstractContextManager[None]:
        """Disable all forward hooks for the duration of a `with` block."""
        return compatibility.suspend_forward_hooks(self.modules)

    @contextmanager
    def upcast_to_float32(self) -> Iterator[None]:
        """Make the engine compute in at least float32, casting one block's weights at a time."""
        previous_dtype = self._upcast_dtype
        self._upcast_dtype = get_compute_dtype(self.embedding.dtype)
        try:
            yield
        finally:
            self._upcast_dtype = previous_dtype

    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, RotaryEmbedding | None]:
        """Return the first block's input and any rotary embedding, for ids of any shape."""
        components = self._components[-1]
        residual = components["embed"](tokens).to(self._upcast_dtype or self.embedding.dtype)
        if "pos" in components:
            return residual + components["pos"](positions).to(residual), None
        tables = self.bridge.rotary_emb.original_component(residual, positions.reshape(1, -1))
        cos, sin = (table.view(*positions.shape, -1).to(residual.device) for table in tables)
        return residual, RotaryEmbedding.from_tables(cos, sin, self.block_config.d_head)

    def create_block(self, layer: int, post_hook: ActivationHook | None = None) -> Block:
        """Return a `Block` that calls the currently hooked sites, each followed by `post_hook`."""
        hooked_points = {
            kind: hook_point
            for kind, hook_point in self._site_hook_points[layer].items()
            if compatibility.get_forward_hooks(hook_point)
        }

        def run_hooks(name: str, activations: Tensor) -> Tensor:
            if name in hooked_points:
                activations = hooked_points[name](activations)
            return post_hook(name, activations) if post_hook else activations

        weights = self._upcast_weights(self.get_layer_weights(layer))
        return Block(self.block_config, layer, weights, run_hooks)

    def apply_final_norm(self, residual: Tensor) -> Tensor:
        """Normalize the last block's output, and move it to the unembedding's device."""
        weights = {"ln_f": _get_weight_and_bias(self._get_readout_module("ln_f"))}
        norm = self._upcast_weights(weights)["ln_f"]
        normalized = self.block_config.apply_norm(residual.to(norm.weight.device), norm)
        return normalized.to(self.unembedding.weight.device)

    def _upcast_weights(self, weights: LayerWeights) -> LayerWeights:
        """Cast `weights` inside `upcast_to_float32`, and otherwise return them unchanged."""
        if self._upcast_dtype is None:
            return weights
        tensors = (tensor.to(self._upcast_dtype) for tensor in flatten_weights([weights]))
        return unflatten_weights([weights], tensors)[0]


def _get_weight_and_bias(module: Any) -> WeightAndBias:
    """Return the weight of `module`, and its bias if that is a parameter."""
    return WeightAndBias(module.weight, compatibility.get_parameter_registry(module).get("bias"))


def _create_in_place_subclass(hook_point_class: type) -> type:
    """Return a subclass of the hook point that copies its hooks' result into its input.

    `hook_resid_mid` is the MLP norm's input, so only an in-place edit reaches the skip connection.
    """

    def call_in_place(hook_point: Any, residual: Tensor) -> Tensor:
        edited = hook_point_class.__call__(hook_point, residual)
        return residual if edited is residual else residual.copy_(edited)

    return type(hook_point_class.__name__, (hook_point_class,), {"__call__": call_in_place})


def _iterate_bindings(bridge: Any) -> Iterator[tuple[str, Any, str, Any]]:
    """Yield (parent path, parent, key, child) for each submodule that must not be reassigned.

    A bridge component calls its original component, and its other submodules are aliases. Attention
    is the reverse: it calls its own projections, and not the original module or a fused projection.
    """
    attentions = {block.attn for block in bridge.blocks}
    bypassed = attentions | {attention.original_component for attention in attentions}
    bypassed |= {compatibility.get_child_registry(attention).get("qkv") for attention in attentions}
    for path, parent in bridge.named_modules():
        is_component = compatibility.is_transformer_lens_module(parent)
        for key, child in compatibility.get_child_registry(parent).items():
            is_alias = is_component and key != compatibility.ORIGINAL_COMPONENT_KEY
            if (is_alias or parent in bypassed) and not isinstance(child, torch.nn.Dropout):
                yield path, parent, key, child


def _read_block_config(bridge: Any, architecture: Architecture) -> BlockConfig:
    """Read the blocks' hyperparameters from the wrapped transformers modules."""
    config = bridge.original_model.config
    mlp = bridge.blocks[0].mlp.original_component
    attentions = [block.attn.original_component for block in bridge.blocks]
    activation = getattr(mlp, "act_fn", None) or mlp.act
    if type(activation).__name__ == "NewGELUActivation":  # the same function in eight operations
        activation = torch.nn.GELU("tanh")
    norm = bridge.ln_final.original_component
    return BlockConfig(
        d_head=bridge.cfg.d_head,
        parallel_residual=architecture.weight_mapping is NEOX and config.use_parallel_residual,
        uses_layer_norm=isinstance(norm, torch.nn.LayerNorm),
        norm_epsilon=getattr(norm, "variance_epsilon", None) or norm.eps,
        norm_weight_offset=architecture.norm_weight_offset,
        activation=activation,
        attention_scales=[attention.scaling for attention in attentions],
        attention_softcap=getattr(attentions[0], "attn_logit_softcapping", None),
    )
