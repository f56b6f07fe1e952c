"""Convert between each architecture's state dict and weights under shared component names.

`ModelWeights` has one entry per block, and a last one for the embeddings, the final norm and the
unembedding. Linear weights are [d_out, d_in], embeddings are [d_vocab, d_model], and Q, K and V are
separate components.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class WeightAndBias(NamedTuple):
    """The parameters of a linear layer, a norm or an embedding."""

    weight: Tensor
    bias: Tensor | None = None


LayerWeights = dict[str, WeightAndBias]  # by component name, such as "q" or "ln1"
ModelWeights = list[LayerWeights]
StateDict = dict[str, Tensor]  # by the keys of a Hugging Face checkpoint
QKV = ("q", "k", "v")


@dataclass(frozen=True, eq=False)
class WeightMapping:
    """The module path of each component in one architecture's checkpoints."""

    prefix: str  # of every key but the unembedding's; a checkpoint of the base model omits it
    blocks_path: str  # relative to `prefix`
    non_layer_modules: dict[str, str]  # component name to path, relative to `prefix`
    layer_modules: dict[str, str]  # component name to path, relative to a block
    unembed_modules: tuple[str, ...] = ("lm_head",)  # the path on disk, and then its aliases
    is_transposed: bool = False  # whether the blocks' matrices are stored as [d_in, d_out]
    is_fused_by_head: bool = False  # whether "qkv" is [head, 3, d_head], or else [3, head, d_head]

    def get_module_paths(self, n_layers: int) -> list[dict[str, str]]:
        """Return the full module path of each component, indexed like `ModelWeights`."""
        layer_paths = [
            {
                component: f"{self.prefix}.{self.blocks_path}.{layer}.{path}"
                for component, path in self.layer_modules.items()
            }
            for layer in range(n_layers)
        ]
        non_layer_paths = {
            component: f"{self.prefix}.{path}" for component, path in self.non_layer_modules.items()
        }
        return [*layer_paths, non_layer_paths | {"unembed": self.unembed_modules[0]}]

    def normalize_key(self, key: str) -> str:
        """Add a missing `prefix` to a state dict `key`, and resolve aliases of the unembedding."""
        module_path, _, parameter_name = key.rpartition(".")
        if module_path in self.unembed_modules:
            return f"{self.unembed_modules[0]}.{parameter_name}"
        return key if key.startswith(f"{self.prefix}.") else f"{self.prefix}.{key}"

    @property
    def embed_key(self) -> str:
        """The state dict key of the token embedding."""
        return f"{self.prefix}.{self.non_layer_modules['embed']}.weight"

    @property
    def unembed_key(self) -> str:
        """The state dict key of the unembedding, which is absent if the embeddings are tied."""
        return f"{self.unembed_modules[0]}.weight"

    @property
    def tied_keys(self) -> tuple[str, str]:
        """`unembed_key` and `embed_key`."""
        return self.unembed_key, self.embed_key

    @property
    def embedding_keys(self) -> set[str]:
        """The keys of the unembedding, the token embedding and the position embedding."""
        return {*self.tied_keys, f"{self.prefix}.{self.non_layer_modules.get('pos')}.weight"}

    def to_weights(
        self, state_dict: Mapping[str, Tensor], n_layers: int, n_heads: int
    ) -> ModelWeights:
        """Convert `state_dict` to `ModelWeights`. A tied unembedding is the embedding tensor."""
        state_dict = {self.unembed_key: state_dict[self.embed_key], **state_dict}
        weights = []
        for layer, paths in enumerate(self.get_module_paths(n_layers)):
            layer_weights = {}
            for component, path in paths.items():
                if f"{path}.weight" not in state_dict:
                    continue
                stored = WeightAndBias(state_dict[f"{path}.weight"], state_dict.get(f"{path}.bias"))
                layer_weights[component] = self.convert_orientation(stored, layer < n_layers)
            if "qkv" in layer_weights:
                layer_weights |= self._split_qkv(layer_weights.pop("qkv"), n_heads)
            weights.append(layer_weights)
        return weights

    def to_state_dict(self, weights: ModelWeights, n_heads: int) -> StateDict:
        """Invert `to_weights`. An unembedding equal to the embedding is omitted, which ties it."""
        n_layers = len(weights) - 1
        state_dict = {}
        for layer, paths in enumerate(self.get_module_paths(n_layers)):
            layer_weights = weights[layer]
            if "qkv" in paths:
                layer_weights = layer_weights | {"qkv": self._fuse_qkv(layer_weights, n_heads)}
            for component, path in paths.items():
                if component not in layer_weights:
                    continue
                weight, bias = self.convert_orientation(layer_weights[component], layer < n_layers)
                state_dict[f"{path}.weight"] = weight.detach().contiguous()
                if bias is not None:
                    state_dict[f"{path}.bias"] = bias.detach().contiguous()
        embedding = state_dict[self.embed_key]
        if torch.equal(state_dict[self.unembed_key].to(embedding.device), embedding):
            del state_dict[self.unembed_key]
        return state_dict

    def convert_orientation(self, component: WeightAndBias, in_block: bool) -> WeightAndBias:
        """Convert a weight from its stored orientation to [d_out, d_in], or back."""
        if self.is_transposed and in_block:
            return component._replace(weight=component.weight.t())
        return component

    def _split_qkv(self, fused: WeightAndBias, n_heads: int) -> LayerWeights:
        """Split a fused projection into the components "q", "k" and "v"."""
        group_count = n_heads if self.is_fused_by_head else 1

        def split_rows(tensor: Tensor) -> list[Tensor]:
            groups = tensor.unflatten(0, (group_count, 3, -1))
            return [projection.flatten(0, 1) for projection in groups.unbind(1)]

        weights = split_rows(fused.weight)
        biases = [None, None, None] if fused.bias is None else split_rows(fused.bias)
        return dict(zip(QKV, map(WeightAndBias, weights, biases), strict=True))

    def _fuse_qkv(self, layer_weights: LayerWeights, n_heads: int) -> WeightAndBias:
        """Invert `_split_qkv`."""
        group_count = n_heads if self.is_fused_by_head else 1

        def fuse_rows(tensors: list[Tensor]) -> Tensor:
            groups = [tensor.unflatten(0, (group_count, -1)) for tensor in tensors]
            return torch.stack(groups, dim=1).flatten(0, 2)

        projections = [layer_weights[component] for component in QKV]
        weights = [weight for weight, _ in projections]
        biases = [bias for _, bias in projections if bias is not None]
        return WeightAndBias(fuse_rows(weights), fuse_rows(biases) if biases else None)


def flatten_weights(weights: ModelWeights) -> Iterator[Tensor]:
    """Yield every tensor of `weights`: by layer, then by component name, weight before bias."""
    for layer_weights in weights:
        for component in sorted(layer_weights):
            yield from (tensor for tensor in layer_weights[component] if tensor is not None)


def unflatten_weights(template: ModelWeights, tensors: Iterator[Tensor]) -> ModelWeights:
    """Invert `flatten_weights`: arrange `tensors` in the structure of `template`."""

    def take_component(component: WeightAndBias) -> WeightAndBias:
        weight = next(tensors)
        return WeightAndBias(weight, None if component.bias is None else next(tensors))

    return [{name: take_component(layer[name]) for name in sorted(layer)} for layer in template]


GPT2 = WeightMapping(
    prefix="transformer",
    blocks_path="h",
    non_layer_modules={"embed": "wte", "pos": "wpe", "ln_f": "ln_f"},
    layer_modules={
        "ln1": "ln_1",
        "qkv": "attn.c_attn",
        "o": "attn.c_proj",
        "ln2": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
    is_transposed=True,
)
NEOX = WeightMapping(
    prefix="gpt_neox",
    blocks_path="layers",
    non_layer_modules={"embed": "embed_in", "ln_f": "final_layer_norm"},
    layer_modules={
        "ln1": "input_layernorm",
        "qkv": "attention.query_key_value",
        "o": "attention.dense",
        "ln2": "post_attention_layernorm",
        "up": "mlp.dense_h_to_4h",
        "down": "mlp.dense_4h_to_h",
    },
    unembed_modules=("embed_out", "lm_head"),
    is_fused_by_head=True,
)
LLAMA = WeightMapping(
    prefix="model",
    blocks_path="layers",
    non_layer_modules={"embed": "embed_tokens", "ln_f": "norm"},
    layer_modules={
        "ln1": "input_layernorm",
        "ln2": "post_attention_layernorm",
        "q": "self_attn.q_proj",
        "k": "self_attn.k_proj",
        "v": "self_attn.v_proj",
        "o": "self_attn.o_proj",
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
    },
)
GEMMA2 = WeightMapping(
    prefix="model",
    blocks_path="layers",
    non_layer_modules=LLAMA.non_layer_modules,
    layer_modules={
        **LLAMA.layer_modules,
        "ln1_post": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ln2_post": "post_feedforward_layernorm",
    },
)
