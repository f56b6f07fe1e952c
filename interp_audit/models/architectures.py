"""The supported architectures, and the properties of each that the engine depends on."""

from dataclasses import dataclass
from typing import Any

from interp_audit.errors import InputError
from interp_audit.models.weight_mapping import GEMMA2, GPT2, LLAMA, NEOX, WeightMapping


@dataclass(frozen=True)
class Architecture:
    name: str
    class_name: str  # the transformers class, which selects TransformerLens's adapter
    weight_mapping: WeightMapping = LLAMA
    cache_argument: str = "past_key_values"  # the keyword by which a block takes the KV cache
    has_sliding_window: bool = False  # whether the class applies `config.sliding_window`
    copies_qkv: bool = False  # whether the bridge copies the fused QKV weights
    norm_weight_offset: float = 0  # the constant that a norm adds to its stored weight
    required_settings: tuple[str, ...] = ()  # config keys that the bridge assumes to be true

    @property
    def layer_path(self) -> str:
        """The dotted module path of the block list, such as `model.layers`."""
        return f"{self.weight_mapping.prefix}.{self.weight_mapping.blocks_path}"

    def get_attention_windows(self, config: Any) -> list[int | None]:
        """Return each layer's sliding window size in tokens, or None for full attention."""
        window = config.sliding_window if self.has_sliding_window else None
        layer_types = getattr(config, "layer_types", None)
        if not layer_types or config.model_type == "mistral":  # whose class ignores `layer_types`
            return [window] * config.num_hidden_layers
        return [window if kind == "sliding_attention" else None for kind in layer_types]


# By `config.model_type`.
ARCHITECTURES = {
    "gpt2": Architecture(
        "GPT-2", "GPT2LMHeadModel", GPT2, required_settings=("scale_attn_weights",)
    ),
    "gpt_neox": Architecture(
        "GPT-NeoX",
        "GPTNeoXForCausalLM",
        NEOX,
        cache_argument="layer_past",
        copies_qkv=True,
        required_settings=("attention_bias",),
    ),
    "llama": Architecture("Llama", "LlamaForCausalLM"),
    "mistral": Architecture("Mistral", "MistralForCausalLM", has_sliding_window=True),
    "qwen2": Architecture("Qwen2", "Qwen2ForCausalLM", has_sliding_window=True),
    "qwen3": Architecture("Qwen3", "Qwen3ForCausalLM", has_sliding_window=True),
    "gemma2": Architecture(
        "Gemma-2", "Gemma2ForCausalLM", GEMMA2, has_sliding_window=True, norm_weight_offset=1
    ),
}


def validate_standard_model(settings: dict[str, Any], name: str) -> None:
    """Reject model `name` if its `config.json`, `settings`, needs quantization or remote code."""
    if settings.get("quantization_config"):
        raise InputError(f"{name} is quantized. Use the unquantized checkpoint.")
    if any("ForCausalLM" in auto_class for auto_class in settings.get("auto_map") or {}):
        raise InputError(
            f"{name} requires remote code (auto_map in its config.json), which is never run. "
            "Use a model that transformers implements."
        )


def get_architecture(settings: dict[str, Any], name: str) -> Architecture:
    """Return the architecture of a parsed `config.json`. Reject one that cannot be run exactly."""
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        supported = ", ".join(architecture.name for architecture in ARCHITECTURES.values())
        raise InputError(f"{name} has the architecture {model_type!r}. Supported are {supported}.")
    validate_standard_model(settings, name)
    architecture = ARCHITECTURES[model_type]
    for key in architecture.required_settings:
        if settings.get(key) is False:
            raise InputError(
                f"The config of {name} sets {key} to false, which TransformerLens does not support."
            )
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    if "longrope" in (rope.get("rope_type"), rope.get("type")):
        raise InputError(
            f"{name} uses LongRoPE, so a sequence's logits depend on the lengths of the others in "
            "its batch. Use a model with fixed rotary frequencies."
        )
    return architecture
