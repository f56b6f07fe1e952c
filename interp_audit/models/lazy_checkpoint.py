"""A model as a config, a tokenizer and one loader function per tensor.

Merging and export use this form, so that they hold only the tensors that they are working on.
"""

import copy
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from interp_audit.errors import InputError
from interp_audit.models.architectures import ARCHITECTURES, Architecture
from interp_audit.models.devices import DeviceConfig
from interp_audit.models.export.config_files import write_config_files
from interp_audit.models.export.source_files import SourceFiles, read_source_files
from interp_audit.models.export.tokenizer_files import write_tokenizer_files
from interp_audit.models.loading import (
    create_meta_model,
    load_config,
    load_generation_config,
    load_tokenizer,
    validate_state_dict_keys,
    wrap_load_errors,
)
from interp_audit.models.resolution import Checkpoint
from interp_audit.models.tensor_io import (
    VALUE_HEAD_PREFIX,
    create_tensor_loaders,
    open_value_head,
    write_shards,
    write_value_head,
)
from interp_audit.models.tokenizer import Tokenizer
from interp_audit.models.weight_mapping import StateDict, WeightMapping
from interp_audit.outputs.reservation import Output

MAX_SHARD_BYTES = 5 * 10**9
# The attention masks and rotary tables that old checkpoints store.
_BUFFER_KEY = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")
_TASK_CLASS = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]|DoubleHeads|Reward")
_BACKBONE_CLASS = re.compile(r"(?<!Head)Model$")

TensorLoaders = Mapping[str, Callable[[], Tensor]]  # by state dict key


@dataclass(frozen=True)
class LazyCheckpoint:
    name: str
    config: Any
    tokenizer: Any
    generation_config: Any
    tensor_loaders: TensorLoaders
    # Tensors that a supported architecture's language model does not use, such as a value head.
    extra_tensor_loaders: TensorLoaders = field(default_factory=dict)
    source_files: SourceFiles = field(default_factory=dict, repr=False)

    @classmethod
    def from_state_dict(
        cls, name: str, config: Any, tokenizer: Any, generation_config: Any, state_dict: StateDict
    ) -> LazyCheckpoint:
        """Wrap tensors that are already in memory, without copying them."""
        loaders = {key: tensor.detach for key, tensor in state_dict.items()}
        return cls(name, config, tokenizer, generation_config, loaders)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> LazyCheckpoint:
        """Open a checkpoint of any transformers architecture. Tensors are memory-mapped on use."""
        config = load_config(checkpoint)
        tokenizer = load_tokenizer(checkpoint.directory, checkpoint.name)
        loaders = open_tensors(checkpoint)
        model = cls(
            name=checkpoint.name,
            config=config,
            tokenizer=tokenizer,
            generation_config=load_generation_config(checkpoint),
            tensor_loaders=loaders,
            source_files=read_source_files(checkpoint.directory, tokenizer),
        )
        if model.architecture is None:
            return model
        mapping = model.architecture.weight_mapping
        model_loaders = _select_model_tensors(loaders, mapping, config, checkpoint.name)
        used_keys = {*model_loaders, *mapping.tied_keys}
        extra_loaders = {
            key: load
            for key, load in loaders.items()
            if mapping.normalize_key(key) not in used_keys
        }
        return replace(model, tensor_loaders=model_loaders, extra_tensor_loaders=extra_loaders)

    @property
    def task_class_name(self) -> str | None:
        """The transformers class of a model with a task head, such as a classifier, else None."""
        class_name = self.config.architectures[0] if self.config.architectures else ""
        return class_name if is_task_architecture(class_name, self.config) else None

    @property
    def architecture(self) -> Architecture | None:
        """The architecture of a supported causal language model, else None."""
        return None if self.task_class_name else ARCHITECTURES.get(self.config.model_type)

    @property
    def all_tensor_loaders(self) -> TensorLoaders:
        return {**self.tensor_loaders, **self.extra_tensor_loaders}

    @property
    def has_tied_embeddings(self) -> bool:
        if self.architecture is None:
            return bool(getattr(self.config, "tie_word_embeddings", False))
        return self.architecture.weight_mapping.unembed_key not in self.tensor_loaders

    def wrap_tokenizer(self) -> Tokenizer:
        """Return `self.tokenizer` as a `Tokenizer` with no limit on the context length."""
        if self.tokenizer is None:
            raise InputError(f"{self.name} needs from_pretrained(..., tokenizer=) for this method.")
        return Tokenizer(
            backend=self.tokenizer,
            model_name=self.name,
            context_length=sys.maxsize,
            embedding_count=self.config.vocab_size,
        )

    def has_tensor(self, key: str) -> bool:
        """Return whether `load_tensor` accepts `key`."""
        if self.architecture and key in self.architecture.weight_mapping.tied_keys:
            return True
        return key in self.tensor_loaders or key in self.extra_tensor_loaders

    def load_tensor(self, key: str) -> Tensor:
        """Load the tensor `key`. With tied embeddings, the unembedding key gives the embedding."""
        if self.architecture and self.has_tied_embeddings:
            mapping = self.architecture.weight_mapping
            if key == mapping.unembed_key:
                key = mapping.embed_key
        load = self.tensor_loaders.get(key) or self.extra_tensor_loaders[key]
        return load()

    def to(self, device_config: DeviceConfig, copy: bool = False) -> LazyCheckpoint:
        """Return a checkpoint that moves each tensor on load, and casts floating-point ones."""

        def load_converted(key: str) -> Tensor:
            tensor = self.load_tensor(key)
            dtype = device_config.dtype if tensor.is_floating_point() else None
            return tensor.to(device_config.devices[0], dtype, copy=copy)

        return self._map_loaders(lambda key: partial(load_converted, key))

    def materialize(self) -> LazyCheckpoint:
        """Load every tensor once, and return a checkpoint that holds them in memory."""
        return self._map_loaders(lambda key: self.load_tensor(key).detach)

    def _map_loaders(self, create_loader: Callable[[str], Callable[[], Tensor]]) -> LazyCheckpoint:
        """Return a copy in which the loader of each key is `create_loader(key)`."""
        return replace(
            self,
            tensor_loaders={key: create_loader(key) for key in self.tensor_loaders},
            extra_tensor_loaders={key: create_loader(key) for key in self.extra_tensor_loaders},
        )

    def build_model(self) -> Any:
        """Build a transformers model whose parameters share memory with the loaded tensors."""
        import transformers

        assert self.architecture
        model_class = getattr(transformers, self.architecture.class_name)
        state_dict = {key: load() for key, load in self.tensor_loaders.items()}
        first_tensor = next(iter(state_dict.values()))
        with wrap_load_errors(self.name):
            model = model_class.from_pretrained(
                None,
                config=self._create_export_config(first_tensor.dtype),
                state_dict=state_dict,
                dtype=first_tensor.dtype,
                device_map=first_tensor.device,
                attn_implementation="eager",
            )
        model.generation_config = copy.deepcopy(self.generation_config) or model.generation_config
        return model

    def save(
        self, output: Output, files: Mapping[str, str], shard_bytes: int = MAX_SHARD_BYTES
    ) -> None:
        """Call `write_directory` atomically: `output` gets all files or none."""
        with output.stage() as directory:
            self.write_directory(directory, files, shard_bytes)

    def write_directory(
        self, directory: Path, files: Mapping[str, str], shard_bytes: int = MAX_SHARD_BYTES
    ) -> None:
        """Write a Hugging Face checkpoint directory, holding one shard in memory at a time.

        `files` maps the names of additional text files, such as the model card, to their content.
        """
        directory.mkdir(exist_ok=True)
        loaders = self.all_tensor_loaders
        value_head = {
            key: load() for key, load in loaders.items() if key.startswith(VALUE_HEAD_PREFIX)
        }
        write_value_head(directory, value_head)
        tensors = ((key, load()) for key, load in loaders.items() if key not in value_head)
        dtype = write_shards(directory, tensors, shard_bytes)
        config = self._create_export_config(dtype)
        if self.config.architectures and (self.extra_tensor_loaders or self._is_tied_backbone):
            config.architectures = self.config.architectures
        write_config_files(directory, config, self.generation_config, self.source_files)
        if self.tokenizer is not None:
            write_tokenizer_files(directory, self.tokenizer, self.source_files)
        for name, text in files.items():
            (directory / name).write_text(text, "utf-8")

    @property
    def _is_tied_backbone(self) -> bool:
        """Whether the class has no head, as `Qwen3Model`, and the embeddings are tied."""
        is_backbone = bool(_BACKBONE_CLASS.search(self.config.architectures[0]))
        return is_backbone and self.has_tied_embeddings

    def _create_export_config(self, dtype: torch.dtype) -> Any:
        """Copy `self.config` with `dtype`, no source path, and the tensors' class and tying."""
        config = copy.deepcopy(self.config)
        config.dtype = dtype
        config.name_or_path = ""
        if self.architecture:
            config.architectures = [self.architecture.class_name]
            config.tie_word_embeddings = self.has_tied_embeddings
        return config


def is_task_architecture(class_name: str, config: Any) -> bool:
    """Return whether `class_name` has a task head, or is a backbone with no tied unembedding."""
    is_tied = getattr(config, "tie_word_embeddings", False)
    return bool(
        _TASK_CLASS.search(class_name) or (_BACKBONE_CLASS.search(class_name) and not is_tied)
    )


def open_tensors(checkpoint: Checkpoint) -> TensorLoaders:
    """Return a loader for each tensor of `checkpoint`, except attention masks and rotary tables."""
    paths = checkpoint.fetch_weights()
    loaders: dict[str, Callable[[], Tensor]] = {}
    with wrap_load_errors(checkpoint.name):
        for path in paths:
            loaders |= create_tensor_loaders(path)
        loaders |= open_value_head(checkpoint.directory)
    return {key: load for key, load in loaders.items() if not _BUFFER_KEY.search(key)}


def _select_model_tensors(
    file_loaders: TensorLoaders, mapping: WeightMapping, config: Any, name: str
) -> TensorLoaders:
    """Return the loaders of the parameters that `config` defines, under their normalized keys.

    As in transformers, a stored unembedding that differs from the embedding unties the two.
    """
    loaders = {mapping.normalize_key(key): load for key, load in file_loaders.items()}
    parameters = create_meta_model(config, name).named_parameters()
    shapes = {mapping.normalize_key(key): parameter.shape for key, parameter in parameters}
    is_tied_in_config = mapping.unembed_key not in shapes
    if is_tied_in_config and mapping.unembed_key in loaders:
        load_unembedding = loaders[mapping.unembed_key]
        load_embedding = loaders.setdefault(mapping.embed_key, load_unembedding)
        if not torch.equal(load_unembedding(), load_embedding()):
            shapes[mapping.unembed_key] = shapes[mapping.embed_key]
    validate_state_dict_keys(
        name,
        missing=shapes.keys() - loaders.keys(),
        mismatched=[
            key for key in shapes if key in loaders and loaders[key]().shape != shapes[key]
        ],
        unexpected=loaders.keys() - shapes.keys(),
    )
    return {key: loaders[key] for key in shapes}
