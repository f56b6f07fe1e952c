"""Run one wrapped model with any weights of its shape, optionally one block at a time.

Parents, aligned parents and merges are then only sets of tensors, and none has to be wrapped.
Gradients reach the tensors, including those that are computed from other tensors.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from interp_audit.hooks.block import Block, RotaryEmbedding
from interp_audit.hooks.compatibility import get_parameter_registry
from interp_audit.hooks.engine.core import Engine
from interp_audit.hooks.engine.lm_head import LMHead
from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.verification import wrap_and_verify
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.models.weight_mapping import QKV, LayerWeights, ModelWeights

# The capture name of these site kinds. Other sites and linear components use their own names.
_CAPTURE_NAMES = {"attn_in": "ln1", "head": "heads", "mlp_in": "ln2", "mlp_post": "neurons"}


class StopForward(Exception):
    """Raised by a hook to skip the rest of a block."""


@dataclass(frozen=True)
class ModelDimensions:
    n_layers: int
    d_model: int
    n_heads: int
    n_kv_heads: int
    d_head: int
    rotary_dim: int  # a head's leading channels that are rotated; i pairs with i + rotary_dim / 2
    d_mlp: int
    parallel_residual: bool  # whether the MLP reads the block's input, without attention's output
    uses_layer_norm: bool  # LayerNorm, as opposed to RMSNorm


@dataclass(frozen=True)
class HiddenStates:
    """The residual stream of `sequences` between two blocks."""

    residual: Tensor  # [rows, length, d_model]
    sequences: PackedSequences
    rotary: RotaryEmbedding | None


class FunctionalModel:
    """A model with the architecture of `template`, whose methods take the weights as arguments."""

    def __init__(self, template: LazyCheckpoint) -> None:
        assert template.architecture
        self.template = template
        self.weight_mapping = template.architecture.weight_mapping
        network, _ = wrap_and_verify(template.build_model(), template.architecture, template.name)
        self.network = network
        self.device = network.embedding.device
        self.block_config = network.block_config
        self.activation = network.block_config.activation
        zero = torch.zeros(1, dtype=torch.long, device=self.device)
        _, rotary = network.embed(tokens=zero, positions=zero)
        cfg = network.cfg
        self.dimensions = ModelDimensions(
            n_layers=cfg.n_layers,
            d_model=cfg.d_model,
            n_heads=cfg.n_heads,
            n_kv_heads=cfg.n_key_value_heads or cfg.n_heads,
            d_head=cfg.d_head,
            rotary_dim=int(rotary.rotation_matrix.count_nonzero()) if rotary else 0,
            d_mlp=len(network.get_layer_weights(0)["up"].weight),
            parallel_residual=self.block_config.parallel_residual,
            uses_layer_norm=self.block_config.uses_layer_norm,
        )

    def load_weights(self, checkpoint: LazyCheckpoint) -> ModelWeights:
        """Load `checkpoint` onto this model's device and dtype, copying only where those differ."""
        state_dict = {
            key: load_tensor().to(self.network.embedding)
            for key, load_tensor in checkpoint.tensor_loaders.items()
        }
        return self.weight_mapping.to_weights(
            state_dict, self.dimensions.n_layers, self.dimensions.n_heads
        )

    def to_lazy_checkpoint(
        self, weights: ModelWeights, template: LazyCheckpoint | None = None
    ) -> LazyCheckpoint:
        """Combine `weights` with the config and tokenizer of `template`, or of `self.template`."""
        state_dict = self.weight_mapping.to_state_dict(weights, self.dimensions.n_heads)
        tensor_loaders = {key: tensor.detach for key, tensor in state_dict.items()}
        return replace(template or self.template, tensor_loaders=tensor_loaders)

    def create_engine(self, weights: ModelWeights) -> Engine:
        """Return an engine for `weights`, of any vocabulary size.

        The engine is valid until the next call of `create_engine` or `embed`.
        """
        self.network.cfg.d_vocab = len(weights[-1]["unembed"].weight)
        # The bridge added a zero bias, which has the size of the template's vocabulary.
        self.network.get_components(-1)["unembed"].bias = None
        for layer, layer_weights in enumerate(weights):
            self._set_parameters(layer_weights, layer)
        return Engine(self.network)

    def embed(self, non_layer_weights: LayerWeights, sequences: PackedSequences) -> HiddenStates:
        """Return the first block's input for `sequences`."""
        self._set_parameters(non_layer_weights, self.dimensions.n_layers)
        residual, rotary = self.network.embed(sequences.tokens, sequences.positions)
        return HiddenStates(residual, sequences, rotary)

    def run_block(
        self,
        layer_weights: LayerWeights,
        layer: int,
        hidden_states: HiddenStates,
        capture_names: Sequence[str] = (),
        stop_after_capture: bool = False,
    ) -> tuple[HiddenStates, dict[str, Tensor]]:
        """Return the block's output, and the activations `capture_names` as [tokens, channels].

        With `stop_after_capture`, stop after the last capture and return `hidden_states` unchanged.
        """
        captured = {}

        def capture_activations(hook_name: str, activations: Tensor) -> Tensor:
            name = _CAPTURE_NAMES.get(hook_name, hook_name)
            if name in capture_names:
                captured[name] = activations.flatten(0, 1)
                if stop_after_capture and len(captured) == len(capture_names):
                    raise StopForward
            return activations

        block = Block(self.block_config, layer, layer_weights, capture_activations)
        window = self.network.sliding_windows[layer]
        with suppress(StopForward):
            residual, (q, k, v) = block.project_qkv(hidden_states.residual, hidden_states.rotary)
            mask = hidden_states.sequences.build_attention_mask(window)
            residual = block.apply_output_and_mlp(residual, block.attend(q, k, v, mask))
            hidden_states = replace(hidden_states, residual=residual)
        return hidden_states, captured

    def iterate_layers(
        self, weights: ModelWeights, sequences: PackedSequences, capture_names: Sequence[str] = ()
    ) -> Iterator[tuple[HiddenStates, dict[str, Tensor]]]:
        """Embed `sequences`, and yield the result of `run_block` for each layer."""
        hidden_states = self.embed(weights[-1], sequences)
        for layer, layer_weights in enumerate(weights[:-1]):
            hidden_states, captured = self.run_block(
                layer_weights, layer, hidden_states, capture_names
            )
            yield hidden_states, captured

    def apply_final_norm(
        self, non_layer_weights: LayerWeights, hidden_states: HiddenStates
    ) -> Tensor:
        """Return the unembedding's input, as [tokens, d_model]."""
        normalized = self.block_config.apply_norm(hidden_states.residual, non_layer_weights["ln_f"])
        return normalized.flatten(0, 1)

    def compute_final_hidden_states(
        self, weights: ModelWeights, sequences: PackedSequences
    ) -> Tensor:
        """Run the embedding, all blocks and the final norm, and return [tokens, d_model]."""
        hidden_states = self.embed(weights[-1], sequences)
        for layer, layer_weights in enumerate(weights[:-1]):
            hidden_states, _ = self.run_block(layer_weights, layer, hidden_states)
        return self.apply_final_norm(weights[-1], hidden_states)

    def compute_logits(
        self, non_layer_weights: LayerWeights, final_hidden_states: Tensor
    ) -> Tensor:
        """Return the logits [tokens, d_vocab], up to one additive constant."""
        unembedding = non_layer_weights["unembed"]
        lm_head = LMHead(final_hidden_states, unembedding, self.network.logit_softcap)
        return next(lm_head.iterate_chunks(len(final_hidden_states)))

    def _set_parameters(self, layer_weights: LayerWeights, layer: int) -> None:
        """Make the modules of `layer` use `layer_weights`, keeping their autograd graphs.

        `torch.func.functional_call` does the same, but cannot traverse the bridge's module tree.
        """
        for name, module in self.network.get_components(layer).items():
            has_checkpoint_orientation = layer < self.dimensions.n_layers and name not in QKV
            weight, bias = self.weight_mapping.convert_orientation(
                layer_weights[name], has_checkpoint_orientation
            )
            parameters = get_parameter_registry(module)
            parameters["weight"] = weight
            if bias is not None:
                parameters["bias"] = bias
