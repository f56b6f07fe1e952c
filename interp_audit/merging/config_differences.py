"""Compare two configs by the settings that affect a model's output."""

import re
from collections.abc import Iterator
from typing import Any

from interp_audit.models.architectures import ARCHITECTURES
from interp_audit.models.export.config_files import normalize_rope_parameters

# Config keys that do not affect a model's logits.
_IGNORED_KEY = re.compile(
    r"^_|drop|token_id$|^summary_|loss_coef$|^(architectures|dtype|torch_dtype|transformers_version"
    r"|use_cache|cache_implementation|initializer_range|init_std|tie_word_embeddings|pretraining_tp"
    r"|reorder_and_upcast_attn|id2label|label2id|problem_type|return_dict|output_\w+|is_decoder"
    r"|chunk_size_feed_forward|router_jitter_noise)$"
)
_WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
_ACTIVATION_ALIASES = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new"}


def find_config_differences(a: Any, b: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield each effective setting that differs between configs `a` and `b`, with its values."""
    settings_a, settings_b = _get_effective_settings(a), _get_effective_settings(b)
    for key in settings_a | settings_b:
        if settings_a.get(key) != settings_b.get(key):
            yield key, settings_a.get(key), settings_b.get(key)


def _get_effective_settings(config: Any) -> dict[str, Any]:
    """Return the settings of `config` that affect outputs, flattened and in canonical form."""
    values = config.to_dict()
    settings = {
        key: values.get(key) for key in type(config)().to_dict() if not _IGNORED_KEY.search(key)
    }
    for key in config.sub_configs:
        if settings.pop(key, None):
            nested = _get_effective_settings(getattr(config, key))
            settings |= {f"{key}.{name}": value for name, value in nested.items()}
    if rotary := normalize_rope_parameters(settings.pop("rope_parameters", None)):
        settings |= {f"rope_parameters.{key}": value for key, value in rotary.items()}
    if architecture := ARCHITECTURES.get(config.model_type):
        settings = {key: value for key, value in settings.items() if key not in _WINDOW_KEYS}
        windows = architecture.get_attention_windows(config)
        settings["sliding_window"] = windows[0] if len(set(windows)) == 1 else windows
    elif settings.get("use_sliding_window") is False:
        settings |= {"sliding_window": None, "max_window_layers": None}
    if config.model_type == "gpt2":
        settings["n_inner"] = config.n_inner or 4 * config.n_embd
    if "use_bidirectional_attention" in settings:
        settings["use_bidirectional_attention"] = settings["use_bidirectional_attention"] or False
    return {
        key: _ACTIVATION_ALIASES.get(value, value) if isinstance(value, str) else value
        for key, value in settings.items()
    }
