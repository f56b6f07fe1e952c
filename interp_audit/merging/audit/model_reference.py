"""A resolved model of an audit: identified by its content, and opened only when it is needed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import xxhash

from interp_audit.errors import InputError
from interp_audit.merging.compatibility import has_different_tokenizers
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.models.resolution import Checkpoint, resolve_checkpoint
from interp_audit.records import ModelInfo, compute_fingerprint


@dataclass(frozen=True)
class ModelReference:
    header: LazyCheckpoint  # the name, config and tokenizer, without tensors
    info: ModelInfo
    id: str  # a fingerprint of the content, which ledger keys include
    tokenizer_id: str
    checkpoint_loader: Callable[[], LazyCheckpoint]

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, header: LazyCheckpoint, info: ModelInfo, is_remote: bool
    ) -> ModelReference:
        """Refer to a model on disk. With `is_remote`, it may be opened on another machine."""
        hub_id, revision = checkpoint.hub_id, checkpoint.revision
        if is_remote:
            pinned_source = f"{hub_id}@{revision}" if hub_id else checkpoint.source
            loader = partial(_open_on_worker, pinned_source, revision)
        else:
            loader = partial(_open_if_unchanged, checkpoint, revision)
        return cls(
            header=header,
            info=info,
            id=compute_fingerprint([hub_id, revision]),
            tokenizer_id=_compute_tokenizer_id(header),
            checkpoint_loader=loader,
        )

    @classmethod
    def from_loaded_model(cls, model: LazyCheckpoint, info: ModelInfo) -> ModelReference:
        """Refer to a model in memory, identified by its tensors, config and tokenizer."""
        tensor_hashes = {name: _hash_tensor(load()) for name, load in model.tensor_loaders.items()}
        config = model.config.to_diff_dict()
        eos_token_id = getattr(model.generation_config, "eos_token_id", None)
        tokenizer_id = _compute_tokenizer_id(model)
        return cls(
            header=replace(model, tensor_loaders={}),
            info=info,
            id=compute_fingerprint([tensor_hashes, str(config), eos_token_id, tokenizer_id]),
            tokenizer_id=tokenizer_id,
            checkpoint_loader=lambda: model,
        )

    @property
    def name(self) -> str:
        return self.header.name

    def with_name(self, name: str) -> ModelReference:
        return replace(self, header=replace(self.header, name=name))

    def has_different_tokenizer(self, other: ModelReference) -> bool:
        """Return whether the vocabularies differ. Equal tokenizer ids skip the comparison."""
        headers = [self.header, other.header]
        return self.tokenizer_id != other.tokenizer_id and has_different_tokenizers(headers)

    def open_checkpoint(self) -> LazyCheckpoint:
        """Return the model with its tensors, and with the header's shared tokenizer object."""
        return replace(self.checkpoint_loader(), name=self.name, tokenizer=self.header.tokenizer)


def _open_on_worker(source: str, revision: str) -> LazyCheckpoint:
    """Find the files of `source` on a Ray worker, which has its own hub cache, and open them."""
    return _open_if_unchanged(resolve_checkpoint(source), revision)


def _open_if_unchanged(checkpoint: Checkpoint, revision: str) -> LazyCheckpoint:
    """Open `checkpoint` if its files still have `revision`, from which the ledger keys derive."""
    current_revision = replace(checkpoint).revision  # a copy has no cached hash
    if current_revision != revision:
        raise InputError(f"The files of {checkpoint.name} changed after the audit started.")
    return LazyCheckpoint.from_checkpoint(checkpoint)


def _compute_tokenizer_id(model: LazyCheckpoint) -> str:
    tokenizer = model.wrap_tokenizer()
    definition = tokenizer.get_definition()
    return compute_fingerprint([definition, tokenizer.start_id, tokenizer.unknown_id])


def _hash_tensor(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
