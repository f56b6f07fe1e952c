"""Collect a model's source files and extra tensors, such as task heads, for export."""

import copy
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from interp_audit.errors import InputError
from interp_audit.hooks.compatibility import has_patched_forward
from interp_audit.models.architectures import ARCHITECTURES, validate_standard_model
from interp_audit.models.export.source_files import find_source_directory, read_source_files
from interp_audit.models.lazy_checkpoint import LazyCheckpoint, TensorLoaders, open_tensors
from interp_audit.models.loading import load_tokenizer, wrap_load_errors
from interp_audit.models.resolution import Checkpoint


def read_origin(checkpoint: Checkpoint, module: Any, tokenizer: Any) -> LazyCheckpoint:
    """Copy the files and tensors that `module` did not load, since `checkpoint` may be deleted."""
    mapping = checkpoint.architecture.weight_mapping
    loaded_names = {
        *(mapping.normalize_key(name) for name in module.state_dict()),
        *mapping.tied_keys,
    }
    extra_loaders = {
        name: load_tensor().clone().detach
        for name, load_tensor in open_tensors(checkpoint).items()
        if mapping.normalize_key(name) not in loaded_names
    }
    files = read_source_files(checkpoint.directory, tokenizer)
    config = copy.deepcopy(module.config)
    return LazyCheckpoint(checkpoint.name, config, tokenizer, None, {}, extra_loaders, files)


def attach_source(
    model: LazyCheckpoint, module: Any, origin: LazyCheckpoint | None
) -> LazyCheckpoint:
    """Return `model` (the weights of `module`) with the files and extra tensors of `origin`."""
    config = copy.deepcopy(model.config)
    extra_loaders = _find_added_tensors(module)
    if origin:
        files = origin.source_files
        config.architectures = origin.config.architectures
        extra_loaders = {**origin.extra_tensor_loaders, **extra_loaders}
    else:
        files = read_source_files(find_source_directory(config.name_or_path), model.tokenizer)
        config.architectures = [type(module).__name__]
    model = replace(model, config=config, source_files=files)
    if model.task_class_name:
        return replace(model, tensor_loaders={**model.tensor_loaders, **extra_loaders})
    return replace(model, extra_tensor_loaders=extra_loaders)


def _find_added_tensors(module: Any) -> TensorLoaders:
    """Return the tensors of the modules that were attached beside the backbone, such as heads."""
    mapping = ARCHITECTURES[module.config.model_type].weight_mapping
    tensors = dict(module.named_parameters(recurse=False))
    for name, child in module.named_children():
        if name not in (mapping.prefix, *mapping.unembed_modules):
            tensors |= child.state_dict(prefix=f"{name}.")
    return {name: tensor.detach for name, tensor in tensors.items()}


def read_task_module(module: Any, name: str) -> LazyCheckpoint:
    """Return the tensors of a transformers model with a task head, such as a classifier."""
    config = copy.deepcopy(module.config)
    config.architectures = [type(module).__name__]
    validate_standard_model(config.to_dict(), name)
    _validate_modules(module, name)
    tokenizer = None
    if directory := find_source_directory(config.name_or_path):
        with suppress(InputError):  # operators need no tokenizer
            tokenizer = load_tokenizer(directory, name)
    unique_names = dict(module.named_parameters()).keys()
    tied_names = dict(module.named_parameters(remove_duplicate=False)).keys() - unique_names
    state_dict = {
        key: tensor for key, tensor in module.state_dict().items() if key not in tied_names
    }
    model = LazyCheckpoint.from_state_dict(name, config, tokenizer, None, state_dict)
    return replace(model, source_files=read_source_files(directory, tokenizer))


def _validate_modules(module: Any, name: str) -> None:
    """Reject a `module` that its class would not rebuild from its config and tensors."""
    if not type(module).__module__.startswith("transformers.models."):
        raise InputError(f"{type(module).__name__} is not a transformers class. Load it as one.")
    with wrap_load_errors(name), torch.device("meta"):
        expected = type(module)(copy.deepcopy(module.config))

    def describe_module(child: Any) -> object:
        shapes = {key: tensor.shape for key, tensor in child.named_parameters(recurse=False)}
        length = len(child) if isinstance(child, torch.nn.ModuleList) else None
        return type(child), shapes, length, has_patched_forward(child)

    actual = dict(module.named_modules(remove_duplicate=False))
    for path, child in expected.named_modules():
        if path not in actual or describe_module(actual[path]) != describe_module(child):
            raise InputError(
                f"Module {path} of {name} differs from the one that its config describes, so a "
                "checkpoint cannot represent it."
            )
    if any(parameter.is_meta for parameter in module.parameters()):
        raise InputError(f"Part of {name} is offloaded. Pass its checkpoint directory.")
