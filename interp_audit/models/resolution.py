"""Resolve an alias, hub id or path to a checkpoint directory. Weights are downloaded on demand."""

import hashlib
import json
import os
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from interp_audit.data.hub_errors import explain_hub_error
from interp_audit.errors import InputError
from interp_audit.files import StrPath
from interp_audit.formatting import summarize_error
from interp_audit.models.aliases import (
    GATED_PREFIXES,
    HUB_ID_PATTERN,
    MODEL_ALIASES,
    UNGATED_MODEL,
    format_alias_suggestion,
    validate_revision,
)
from interp_audit.models.architectures import (
    Architecture,
    get_architecture,
    validate_standard_model,
)
from interp_audit.records import compute_fingerprint

_METADATA_PATTERNS = ["*.json", "merges.txt", "vocab.txt", "*.model", "*.jinja", "value_head.*"]
# Every nested file except a chat template, as in additional_chat_templates/tool_use.jinja.
_IGNORED_PATTERNS = ["*/*[!a]", "*/*[!j]a"]
_WEIGHT_PATTERNS = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference


@dataclass(frozen=True)
class Checkpoint:
    """A local checkpoint directory, or a hub snapshot whose weights may not be downloaded yet."""

    name: str  # the user's argument
    directory: Path
    settings: dict[str, Any]  # the parsed config.json
    hub_id: str | None = None

    @property
    def architecture(self) -> Architecture:
        return get_architecture(self.settings, self.name)

    @property
    def source(self) -> str:
        """The hub id, or the absolute path of a local directory."""
        return self.hub_id or str(self.directory.resolve())

    @cached_property
    def revision(self) -> str:
        """The hub commit, or a hash of a local directory's model and tokenizer files."""
        if self.hub_id:
            return self.directory.name
        patterns = _METADATA_PATTERNS + _WEIGHT_PATTERNS
        paths = {path for pattern in patterns for path in self.directory.glob(pattern)}
        hashes = {path.name: _hash_file(path) for path in paths if path.is_file()}
        return compute_fingerprint(hashes)

    def fetch_weights(self) -> list[Path]:
        """Return the paths of the weight files, after downloading any that are not cached."""
        for pattern in _WEIGHT_PATTERNS:
            if self.hub_id and not _has_all_weights(self.directory, [pattern], self.name):
                patterns = [pattern, "config.json"]
                _download_snapshot(self.hub_id, self.revision, patterns, quiet=False)
            if any(self.directory.glob(pattern)):
                unsharded_path = self.directory / pattern.replace("*", "")
                return _list_weight_files(self.directory, [pattern], self.name) or [unsharded_path]
        message = f"{self.name} has no weights ({' or '.join(_WEIGHT_PATTERNS)})."
        if self.hub_id:
            message += (
                " If they are on a branch, name it, as in @step143000."
                " Offline, weights that are not in the local cache cannot be loaded."
            )
        raise InputError(message)


def _list_weight_files(directory: Path, patterns: list[str], name: str) -> list[Path]:
    """Return the files that transformers would read: the unsharded file, else an index's shards."""
    for pattern in patterns:
        unsharded_path = directory / pattern.replace("*", "")
        if unsharded_path.is_file():
            return [unsharded_path]
        index_path = directory / f"{unsharded_path.name}.index.json"
        if index_path.exists():
            return _list_shards(index_path, name)
    return []


def _list_shards(index_path: Path, name: str) -> list[Path]:
    """Return the shard paths in a shard index, confined to the directory of `index_path`."""
    from transformers.utils.hub import get_checkpoint_shard_files

    try:
        shard_paths, _ = get_checkpoint_shard_files(index_path.parent, index_path)
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"Could not read {index_path.name} of {name}.") from error
    return [index_path.parent / Path(path).name for path in shard_paths]


def _has_all_weights(directory: Path, patterns: list[str], name: str) -> bool:
    paths = _list_weight_files(directory, patterns, name)
    return bool(paths) and all(path.is_file() for path in paths)


def resolve_checkpoint(model: StrPath, any_architecture: bool = False) -> Checkpoint:
    """Find `model` on disk or on the hub, and validate its `config.json`.

    A local checkpoint directory takes precedence over an alias or hub id of the same name.
    With `any_architecture`, architectures that the engine does not support are accepted.
    """
    name = os.fspath(model)
    directory = Path(name).expanduser()
    hub_id = None
    if not (directory / "config.json").is_file():
        hub_id, revision = _parse_hub_reference(model)
        directory = _download_snapshot(hub_id, revision, _METADATA_PATTERNS, quiet=True)
    try:
        settings = dict(json.loads((directory / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Could not read config.json of {name}: {summarize_error(error)}"
        ) from error
    if any_architecture:
        validate_standard_model(settings, name)
    else:
        get_architecture(settings, name)
    return Checkpoint(name, directory, settings, hub_id)


def _parse_hub_reference(model: StrPath) -> tuple[str, str | None]:
    """Return the hub id and revision of `ALIAS[@REVISION]` or `OWNER/MODEL[@REVISION]`."""
    name = os.fspath(model)
    repository, _, revision = name.partition("@")
    is_alias = isinstance(model, str) and repository.lower() in MODEL_ALIASES
    if not is_alias:
        if Path(name).expanduser().exists():
            raise InputError(f"{name} is not a checkpoint directory: it has no config.json.")
        if revision and Path(repository).is_dir():
            raise InputError(
                f"{repository} is a directory, which has no revisions. Remove @{revision}."
            )
        if not (isinstance(model, str) and HUB_ID_PATTERN.fullmatch(repository)):
            raise InputError(
                f"{name!r} is not a checkpoint directory, a short name or a hub id (owner/model)."
                + format_alias_suggestion(repository)
            )
    hub_id = MODEL_ALIASES.get(repository.lower(), repository)
    validate_revision(hub_id, revision)
    return hub_id, revision or None


def _download_snapshot(hub_id: str, revision: str | None, patterns: list[str], quiet: bool) -> Path:
    """Download the files that match `patterns`, and return the snapshot's cache directory."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars() if quiet else nullcontext():
            directory = snapshot_download(
                hub_id,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=_IGNORED_PATTERNS,
            )
    except Exception as error:  # the hub client, HTTP and the disk have separate exception types
        # Offline, the client also requires matching files that transformers never downloads.
        if isinstance(error, LocalEntryNotFoundError):
            snapshot = _find_cached_model(hub_id, revision)
            if snapshot is not None:
                return snapshot
        raise InputError(_describe_download_error(error, hub_id, revision)) from error
    return Path(directory)


def _describe_download_error(error: Exception, hub_id: str, revision: str | None) -> str:
    """Return the message for a failed download, with similar aliases and an ungated model."""
    has_alias = hub_id in MODEL_ALIASES.values()
    is_gated = has_alias and hub_id.startswith(GATED_PREFIXES)
    message = explain_hub_error(error, hub_id, is_gated, revision)
    if not has_alias:
        message += format_alias_suggestion(hub_id)
    if hub_id != MODEL_ALIASES[UNGATED_MODEL]:
        message += f" An open model to try: {UNGATED_MODEL}."
    return message


def _find_cached_model(hub_id: str, revision: str | None) -> Path | None:
    """Return the cached snapshot if it has the config and all weights, which are fetched last."""
    from huggingface_hub import try_to_load_from_cache

    config_path = try_to_load_from_cache(hub_id, "config.json", revision=revision)
    if not isinstance(config_path, str):
        return None
    snapshot = Path(config_path).parent
    return snapshot if _has_all_weights(snapshot, _WEIGHT_PATTERNS, hub_id) else None


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
