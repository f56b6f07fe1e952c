"""Write `config.json` and `generation_config.json`: the source's, with the changes applied."""

import copy
import json
from pathlib import Path
from typing import Any

from interp_audit.models.export.source_files import (
    PROCESSOR_FILES,
    Settings,
    SourceFiles,
    copy_source_files,
    write_settings,
)
from interp_audit.models.loading import wrap_load_errors

_GENERATION_FILE = "generation_config.json"
# The transformers 4 keys of `rope_parameters` entries, by prefix of `model_type`.
_LEGACY_ROTARY_KEYS = {
    "gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    "modernbert": {"rope_theta": "global_rope_theta"},
}
_LOCAL_THETA_KEYS = {"gemma3": "rope_local_base_freq", "modernbert": "local_rope_theta"}
# Other architectures with settings per layer type have no legacy keys, and misread them.
_PER_LAYER_TYPES = ("gemma3", "modernbert", "olmo3")
# In transformers 4, these reject a `rope_scaling` with any key besides `type` and its factors.
_STRICT_SCALING_TYPES = ("phi3", "phi4_multimodal", "olmo", "olmo2")


def write_config_files(
    directory: Path, config: Any, generation_config: Any, files: SourceFiles
) -> None:
    """Write `config` and `generation_config`. Unchanged settings keep their keys from `files`."""
    source = json.loads(files.get("config.json", "{}"))
    if source.get("model_type") != config.model_type:
        source = json.loads(config.to_json_string())
    # `from_json_file` decodes transformers' encoding of infinite values; `from_dict` does not.
    path = directory / "config.json"
    path.write_text(json.dumps(source))
    with wrap_load_errors("the config"):
        settings = _update_config_settings(source, type(config).from_json_file(path), config)
    write_settings(path, _set_dtype(settings, config.to_dict()["dtype"]))
    copy_source_files(directory, files, PROCESSOR_FILES)
    if generation_config is not None:
        _write_generation_config(directory, generation_config, files)


def _write_generation_config(directory: Path, generation_config: Any, files: SourceFiles) -> None:
    """Write `generation_config.json`. An unchanged source file is copied."""
    source = json.loads(files.get(_GENERATION_FILE) or generation_config.to_json_string())
    with wrap_load_errors("the generation config"):
        original = type(generation_config).from_dict(copy.deepcopy(source))
    before, after = (json.loads(item.to_json_string()) for item in (original, generation_config))
    settings = _apply_changes(source, before, after)
    if _GENERATION_FILE in files and settings == source:
        copy_source_files(directory, files, [_GENERATION_FILE])
    else:
        write_settings(directory / _GENERATION_FILE, settings)


def _apply_changes(source: Settings, before: Settings, after: Settings) -> Settings:
    """Apply to `source` the difference between two serialized objects, `before` and `after`."""
    changed = {
        key
        for key in before.keys() | after.keys()
        if before.get(key) != after.get(key) and not key.startswith("_")
    }
    retained = {key: value for key, value in source.items() if key in after or key not in changed}
    return retained | {key: value for key, value in after.items() if key in changed}


def _update_config_settings(source: Settings, original: Any, config: Any) -> Settings:
    """Return `source` with the changes from `original`, its parsed form, to `config` applied.

    Nested configs are updated recursively.
    """
    before, after = (json.loads(item.to_json_string(use_diff=False)) for item in (original, config))
    settings = _apply_changes(source, before, after)
    for key in config.sub_configs:
        if isinstance(source.get(key), dict) and before.get(key) and after.get(key):
            settings[key] = _update_config_settings(
                source[key], getattr(original, key), getattr(config, key)
            )
    if not (parameters := after.get("rope_parameters")):
        return settings
    legacy = _get_legacy_rotary_settings(config.model_type, parameters)
    if legacy and source.get("rope_scaling") and parameters == before.get("rope_parameters"):
        legacy["rope_scaling"] = source["rope_scaling"]
    return settings | {"rope_parameters": parameters} | legacy


def normalize_rope_parameters(parameters: Any) -> Any:
    """Remove `type`, an alias of `rope_type`, and a `partial_rotary_factor` of 1, at any depth."""
    if not isinstance(parameters, dict):
        return parameters
    return {
        key: normalize_rope_parameters(value)
        for key, value in parameters.items()
        if key != "type" and (key, value) != ("partial_rotary_factor", 1)
    }


def _get_legacy_rotary_settings(model_type: str, parameters: Settings) -> Settings:
    """Convert `rope_parameters` to the keys that transformers 4, vLLM and llama.cpp read."""
    is_per_layer = model_type.startswith(_PER_LAYER_TYPES)
    scaling = dict(parameters.get("full_attention", parameters) if is_per_layer else parameters)
    if "rope_theta" not in scaling:
        return {}
    legacy = {
        key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling
    }
    for prefix, aliases in _LEGACY_ROTARY_KEYS.items():
        if model_type.startswith(prefix):
            legacy |= {alias: legacy[key] for key, alias in aliases.items() if key in legacy}
    for prefix, key in _LOCAL_THETA_KEYS.items():
        if model_type.startswith(prefix) and parameters.get("sliding_attention"):
            legacy[key] = parameters["sliding_attention"]["rope_theta"]
    if normalize_rope_parameters(scaling) in ({}, {"rope_type": "default"}):
        return legacy | {"rope_scaling": None}
    if model_type in _STRICT_SCALING_TYPES:
        scaling["type"] = scaling.pop("rope_type")
        scaling.pop("original_max_position_embeddings", None)
    return legacy | {"rope_scaling": scaling}


def _set_dtype(settings: Settings, dtype: str) -> Settings:
    """Set the keys `dtype` and `torch_dtype`, also in the nested configs that have one."""
    nested = {
        key: _set_dtype(value, dtype)
        for key, value in settings.items()
        if key.endswith("_config") and isinstance(value, dict)
        if value.get("dtype") or value.get("torch_dtype")
    }
    return settings | nested | {"dtype": dtype, "torch_dtype": dtype}
