"""Write a tokenizer: the source's files, of which only those that changed are replaced."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from interp_audit.errors import InputError
from interp_audit.models.albert_tokenizer import is_albert_tokenizer
from interp_audit.models.export.source_files import (
    CHAT_TEMPLATE_FILES,
    SPECIAL_TOKEN_FILES,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    Settings,
    SourceFiles,
    copy_source_files,
    write_settings,
)
from interp_audit.models.loading import load_tokenizer, wrap_load_errors

_OPTIONS = (
    "model_max_length",
    "padding_side",
    "truncation_side",
    "clean_up_tokenization_spaces",
    "split_special_tokens",
)


@dataclass(frozen=True)
class _TokenizerState:
    """Everything that determines a tokenizer's output, under the keys of transformers 4."""

    pipeline: Settings  # tokenizer.json, without added tokens and per-call settings
    added_tokens: dict[int, Settings]
    special_tokens: Settings
    options: Settings
    chat_template: Any

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> _TokenizerState:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        pipeline = json.loads(backend.to_str()) if backend else {"model": tokenizer.get_vocab()}
        added_tokens = sorted(tokenizer.added_tokens_decoder.items())
        return cls(
            pipeline=pipeline | {"added_tokens": [], "truncation": None, "padding": None},
            added_tokens={index: token.__getstate__() for index, token in added_tokens},
            special_tokens=dict.fromkeys(tokenizer.SPECIAL_TOKENS_ATTRIBUTES)
            | tokenizer.special_tokens_map
            | {"additional_special_tokens": list(map(str, tokenizer.extra_special_tokens))},
            options={key: getattr(tokenizer, key) for key in _OPTIONS},
            chat_template=tokenizer.chat_template,
        )


def write_tokenizer_files(directory: Path, tokenizer: Any, files: SourceFiles) -> None:
    """Write `tokenizer` for transformers 4 and 5. `directory` must contain `config.json`."""
    copy_source_files(directory, files, TOKENIZER_FILES)
    state = _TokenizerState.from_tokenizer(tokenizer)
    original = None  # the state of the copied files, if they have the same vocabulary
    for candidate in map(_TokenizerState.from_tokenizer, _load_candidates(directory)):
        if candidate.pipeline["model"] == state.pipeline["model"]:
            original = candidate
        if candidate.pipeline == state.pipeline:
            break
    # The Albert class of transformers 5 cannot load such files, so they are always rewritten.
    if original and original.pipeline == state.pipeline and not is_albert_tokenizer(directory):
        if state != original:
            _update_files(directory, state, original)
        return
    retained = VOCABULARY_FILES if original else ()
    _remove_files(directory, (name for name in TOKENIZER_FILES if name not in retained))
    if not hasattr(tokenizer, "backend_tokenizer"):
        tokenizer.save_vocabulary(str(directory))
        class_name = type(tokenizer).__name__
    else:
        _write_pipeline(directory, state)
        class_name = "PreTrainedTokenizerFast"  # which applies tokenizer.json as it is
    settings = {"tokenizer_class": class_name, "model_input_names": tokenizer.model_input_names}
    settings |= state.options | _get_token_settings(state) | _get_template_settings(state)
    write_settings(directory / "tokenizer_config.json", settings)


def _load_candidates(directory: Path) -> Iterator[Any]:
    """Yield the tokenizer in `directory` as this package loads it, and as a user would."""
    from transformers import AutoTokenizer

    with suppress(InputError):
        yield load_tokenizer(directory, "the source")
        with wrap_load_errors("the source's tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        yield tokenizer


def _update_files(directory: Path, state: _TokenizerState, original: _TokenizerState) -> None:
    """Apply the changes to added tokens, special tokens, options and the chat template."""
    path = directory / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) if path.is_file() else {}
    settings |= dict(state.options.items() - original.options.items())
    tokens_were_added = state.added_tokens != original.added_tokens
    if tokens_were_added and "version" in state.pipeline:
        _write_pipeline(directory, state)
    if tokens_were_added or state.special_tokens != original.special_tokens:
        _remove_files(directory, SPECIAL_TOKEN_FILES)
        settings |= _get_token_settings(state)
        settings.pop("extra_special_tokens", None)
    if state.chat_template != original.chat_template:
        _remove_files(directory, CHAT_TEMPLATE_FILES)
        settings |= _get_template_settings(state)
    write_settings(path, settings)


def _get_token_settings(state: _TokenizerState) -> Settings:
    """Return the entries of `tokenizer_config.json` for special and added tokens."""
    return state.special_tokens | {"added_tokens_decoder": state.added_tokens}


def _get_template_settings(state: _TokenizerState) -> Settings:
    """Return the entry of `tokenizer_config.json` for one or several named chat templates."""
    template = state.chat_template
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    return {"chat_template": template}


def _write_pipeline(directory: Path, state: _TokenizerState) -> None:
    """Write `tokenizer.json`, with the added tokens."""
    added_tokens = [{"id": index, **token} for index, token in state.added_tokens.items()]
    text = json.dumps(state.pipeline | {"added_tokens": added_tokens}, indent=2, ensure_ascii=False)
    (directory / "tokenizer.json").write_text(text, "utf-8")


def _remove_files(directory: Path, patterns: Iterable[str]) -> None:
    for path in [path for pattern in patterns for path in directory.glob(pattern)]:
        path.unlink()
