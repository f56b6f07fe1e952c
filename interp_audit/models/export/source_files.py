"""A checkpoint's config and tokenizer files, which an export copies unless they changed."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from interp_audit.models.aliases import HUB_ID_PATTERN

SourceFiles = Mapping[str, bytes]  # by path, relative to the checkpoint directory
Settings = dict[str, Any]  # a parsed JSON file

PROCESSOR_FILES = ("*processor_config.json",)
VOCABULARY_FILES = (
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tekken.json",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
)
SPECIAL_TOKEN_FILES = ("added_tokens.json", "special_tokens_map.json")
CHAT_TEMPLATE_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    *VOCABULARY_FILES,
    *SPECIAL_TOKEN_FILES,
    *CHAT_TEMPLATE_FILES,
)
_CONFIG_FILES = ("config.json", "generation_config.json", *PROCESSOR_FILES)
# These keys refer to code or weight files that an export does not contain.
_FILE_REFERENCE_KEYS = ("auto_map", "custom_pipelines", "transformers_weights")
_PATH_KEY = re.compile(r"_(file|path|dir|directory|folder)$")


def find_source_directory(name_or_path: str) -> Path | None:
    """Resolve a transformers `name_or_path` on disk or in the hub cache, without a request."""
    from huggingface_hub import try_to_load_from_cache

    if name_or_path and Path(name_or_path).is_dir():
        return Path(name_or_path)
    with suppress(ValueError):  # `name_or_path` is not a valid repository id
        if isinstance(cached := try_to_load_from_cache(name_or_path, "config.json"), str):
            return Path(cached).parent
    return None


def read_source_files(directory: Path | None, tokenizer: Any) -> SourceFiles:
    """Read the config files in `directory`, and the files that `tokenizer` was loaded from."""
    tokenizer_directory = find_source_directory(str(getattr(tokenizer, "name_or_path", "")))
    config_files = _read_files(directory, _CONFIG_FILES)
    return config_files | _read_files(tokenizer_directory or directory, TOKENIZER_FILES)


def _read_files(directory: Path | None, patterns: Iterable[str]) -> dict[str, bytes]:
    if directory is None:
        return {}
    paths = (path for pattern in patterns for path in directory.glob(pattern) if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def copy_source_files(directory: Path, files: SourceFiles, patterns: Iterable[str]) -> None:
    """Write the `files` that match `patterns` byte for byte, apart from private settings."""
    for name in {name for pattern in patterns for name in files if Path(name).full_match(pattern)}:
        path = directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(files[name])
        if name.endswith("config.json"):
            settings = json.loads(files[name])
            if _remove_private_settings(settings) != settings:
                write_settings(path, settings)


def write_settings(path: Path, settings: Settings) -> None:
    """Write `settings` as JSON, without local paths and references to code."""
    text = json.dumps(_remove_private_settings(settings), indent=2, ensure_ascii=False)
    path.write_text(text + "\n", "utf-8")


def _remove_private_settings(value: Any) -> Any:
    """Return the JSON `value` without local paths and `_FILE_REFERENCE_KEYS`, at any depth."""
    if isinstance(value, list):
        return [_remove_private_settings(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _remove_private_settings(item)
        for key, item in value.items()
        if key not in _FILE_REFERENCE_KEYS and not _is_local_path(str(key), item)
    }


def _is_local_path(key: str, value: object) -> bool:
    """Return whether the setting `key` = `value` is a file system path, and not a hub id."""
    if not isinstance(value, str) or not re.search(r"[/\\]", value):
        return False
    exists = os.path.exists(value)  # noqa: PTH110 (false for text that is not a valid path)
    if key.endswith("name_or_path") and HUB_ID_PATTERN.fullmatch(value):
        return exists
    is_absolute = Path(value).is_absolute() and len(Path(value).parts) > 2
    return bool(_PATH_KEY.search(key)) or (is_absolute and exists)
