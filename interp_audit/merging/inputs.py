"""Read the models that are passed to `merge` and `align`, and choose their names and device."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from interp_audit.errors import InputError
from interp_audit.files import strip_directory
from interp_audit.formatting import make_names_unique
from interp_audit.hooks.model import HookedTransformer
from interp_audit.hooks.model_loader import ModelInput, get_model_name
from interp_audit.hooks.module_source import read_task_module
from interp_audit.merging.recipe import STREAMED_METHODS, Recipe
from interp_audit.models.architectures import get_architecture
from interp_audit.models.devices import DeviceConfig, format_dtype
from interp_audit.models.lazy_checkpoint import LazyCheckpoint, is_task_architecture
from interp_audit.models.loading import create_meta_model, load_config
from interp_audit.models.resolution import Checkpoint, resolve_checkpoint
from interp_audit.records import ModelInfo
from interp_audit.validation import to_list


@dataclass(frozen=True)
class MergeInput:
    """A parent or a base. Its name and source contain no local path, as exports are published."""

    checkpoint: LazyCheckpoint
    info: ModelInfo
    notes: Sequence[str] = ()


def validate_model_list(models: object) -> list[ModelInput]:
    """Return `models` as a list, if it has at least two."""
    model_list = to_list(models)
    if len(model_list) < 2:
        raise InputError(f"Expected two or more models (in Python, a list), got {len(model_list)}.")
    return model_list


def get_unique_model_names(models: Sequence[ModelInput]) -> list[str]:
    return make_names_unique([strip_directory(get_model_name(model)) for model in models])


def read_inputs(models: Sequence[ModelInput], device_config: DeviceConfig) -> list[MergeInput]:
    """Open each of `models` as a lazy checkpoint with a unique name."""
    names = get_unique_model_names(models)
    return [
        read_input(model, name, device_config) for model, name in zip(models, names, strict=True)
    ]


def read_input(model: ModelInput, name: str, device_config: DeviceConfig) -> MergeInput:
    """Open a model name, directory, transformers module or `HookedTransformer` as `name`."""
    if isinstance(model, str | os.PathLike):
        checkpoint = resolve_checkpoint(model, any_architecture=True)
        lazy_checkpoint = replace(LazyCheckpoint.from_checkpoint(checkpoint), name=name)
        if lazy_checkpoint.task_class_name and checkpoint.settings.get("auto_map"):
            _validate_transformers_class(lazy_checkpoint.task_class_name, name)
        info = describe_checkpoint(checkpoint, lazy_checkpoint, device_config)
        return MergeInput(lazy_checkpoint, info)
    config = getattr(model, "config", None)
    is_transformers_model = hasattr(config, "model_type") and hasattr(model, "save_pretrained")
    if is_transformers_model and is_task_architecture(type(model).__name__, config):
        lazy_checkpoint = read_task_module(model, name)
        info = describe_checkpoint(None, lazy_checkpoint, device_config)
        return MergeInput(lazy_checkpoint, info)
    if not isinstance(model, HookedTransformer):
        compute_dtype = device_config.with_compute_dtype().dtype
        model = HookedTransformer.from_pretrained(model, dtype=compute_dtype)
    return _read_hooked_model(model, name, device_config)


def _read_hooked_model(
    model: HookedTransformer, name: str, device_config: DeviceConfig
) -> MergeInput:
    """Take the current weights of `model`, with a note if it has hooks or interventions."""
    info = model.info
    notes = []
    if info.attached:
        notes.append(
            f"The hooks and interventions attached to {name} are not weights, and were left out."
        )
    public_info = info.model_copy(
        update={
            "source": strip_directory(info.source),
            "attached": [],
            "device": str(device_config.devices[0]),
        }
    )
    return MergeInput(replace(model.to_lazy_checkpoint(), name=name), public_info, notes)


def describe_checkpoint(
    checkpoint: Checkpoint | None, model: LazyCheckpoint, device_config: DeviceConfig
) -> ModelInfo:
    """Return the `ModelInfo` of `model` without wrapping it. `checkpoint` is None for a module."""
    return ModelInfo(
        source=strip_directory(checkpoint.source) if checkpoint else "in-memory",
        revision=checkpoint.revision if checkpoint else None,
        family=model.architecture.name if model.architecture else model.config.model_type,
        parameters=_count_parameters(model),
        layers=getattr(model.config, "num_hidden_layers", 0),
        dtype=format_dtype(device_config.dtype),
        device=str(device_config.devices[0]),
    )


def _count_parameters(model: LazyCheckpoint) -> int:
    if model.task_class_name:
        return sum(load().numel() for load in model.tensor_loaders.values())
    return create_meta_model(model.config, model.name).num_parameters()


def _validate_transformers_class(class_name: str, model_name: str) -> None:
    """Raise unless transformers itself implements `class_name`."""
    import transformers

    if not hasattr(transformers, class_name):
        raise InputError(
            f"{model_name} needs custom code for {class_name}, and code is never exported."
        )


def validate_runnable(model: LazyCheckpoint) -> None:
    """Raise unless `model` is a language model whose architecture and config are supported."""
    if model.architecture is None:
        raise InputError(
            f"{model.name} is a {model.task_class_name or model.config.model_type} model, which "
            f"cannot be run or aligned here. Set `method` to {STREAMED_METHODS}, and set `out`."
        )
    get_architecture(model.config.to_dict(), model.name)


def select_device_config(
    first_model: ModelInput, device: str | None, dtype: str | torch.dtype | None
) -> DeviceConfig:
    """Resolve `device` and `dtype`. If `first_model` is in memory, its device is the default."""
    if device is None and isinstance(first_model, HookedTransformer | torch.nn.Module):
        device = str(next(first_model.parameters()).device)
    return DeviceConfig.from_options(device, dtype)


def validate_merge_memory(
    models: Sequence[ModelInput], device_config: DeviceConfig, recipe: Recipe
) -> None:
    """Raise if `recipe` would run out of memory. Only the first config is read, and no weights."""
    if not isinstance(models[0], str | os.PathLike):
        return
    checkpoint = resolve_checkpoint(models[0], any_architecture=True)
    header = LazyCheckpoint(
        checkpoint.name,
        load_config(checkpoint),
        tokenizer=None,
        generation_config=None,
        tensor_loaders={},
    )
    validate_runnable(header)
    device_config.with_compute_dtype().validate_free_memory(
        f"{recipe} on {checkpoint.name}",
        _count_parameters(header) * recipe.estimate_model_copies(len(models)),
        f"Set `method` to {STREAMED_METHODS}, which read a tensor at a time",
    )
