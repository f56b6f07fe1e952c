"""The package's tokenization policy: exactly one start token is prepended, and none appended."""

import inspect
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import Any

from interp_audit.errors import InputError
from interp_audit.formatting import format_excerpt, summarize_error

_ENCODE_CHUNK_SIZE = 256  # texts per call of the backend
# Many chat templates insert the current date. This is the constant in Llama 3.1's template.
_PINNED_DATE = date(2024, 7, 26)
_STRFTIME_CALL = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


@dataclass(frozen=True, slots=True)
class TokenizedText:
    """A text's token ids, with the start and end character offset of each token."""

    text: str
    ids: tuple[int, ...]
    starts: tuple[int, ...]
    ends: tuple[int, ...]

    @property
    def has_added_start_token(self) -> bool:
        """Whether the start token was prepended, and is not part of `text`."""
        return self.ends[0] == 0

    def get_token_text(self, first: int, last: int | None = None) -> str:
        """Return the text of the token at index `first`, or of `first` to `last` inclusive.

        A character that is split across several tokens appears in the text of each.
        """
        return self.text[self.starts[first] : self.ends[first if last is None else last]]


@dataclass(frozen=True)
class Tokenizer:
    """Applies the policy to a transformers tokenizer, `backend`, and enforces a model's limits."""

    backend: Any
    model_name: str
    context_length: int
    embedding_count: int  # rows of the model's embedding matrix

    @property
    def start_id(self) -> int:
        """The id that starts every sequence: BOS, else CLS, else EOS."""
        for token_id in (self.backend.bos_token_id, self.backend.cls_token_id):
            if token_id is not None:
                return token_id
        eos_id = self.backend.eos_token_id
        if eos_id is None:
            raise InputError(
                f"The tokenizer of {self.model_name} needs a BOS or EOS token to start a sequence."
            )
        if self.backend.eos_token == "<|im_end|>":  # ends Qwen's chat turns, not its documents
            return self.backend.get_added_vocab().get("<|endoftext|>", eos_id)
        return eos_id

    @property
    def unknown_id(self) -> int | None:
        """The UNK id, or None if it is an alias of BOS or EOS, as in byte-level tokenizers."""
        unk_id = self.backend.unk_token_id
        return None if unk_id in (self.start_id, self.backend.eos_token_id) else unk_id

    def get_definition(self) -> dict[str, Any]:
        """Return the parsed `tokenizer.json`, without per-call truncation and padding settings."""
        if not hasattr(self.backend, "backend_tokenizer"):
            raise InputError(f"{self.model_name} needs a fast tokenizer (tokenizer.json).")
        definition = json.loads(self.backend.backend_tokenizer.to_str())
        return definition | {"truncation": None, "padding": None}

    def get_end_ids(self, generation_config: Any) -> set[int]:
        """Return the tokenizer's EOS id and all EOS ids of `generation_config`."""
        configured_ids = getattr(generation_config, "eos_token_id", None)
        if not isinstance(configured_ids, list):
            configured_ids = [configured_ids]
        end_ids = [*configured_ids, self.backend.eos_token_id]
        return {token_id for token_id in end_ids if token_id is not None}

    def encode(self, texts: Sequence[str], any_length: bool = False) -> list[TokenizedText]:
        """Tokenize `texts`, each with exactly one start token. No text is ever truncated.

        Args:
            texts: The texts to tokenize.
            any_length: Accept texts that exceed the context length, instead of raising an error.

        Returns:
            One `TokenizedText` per text, whose `ids` are the token ids.
        """
        start_id = self.start_id
        results = []
        for offset in range(0, len(texts), _ENCODE_CHUNK_SIZE):
            chunk = list(texts[offset : offset + _ENCODE_CHUNK_SIZE])
            batch = self.backend(
                chunk, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            if "offset_mapping" not in batch:
                raise InputError(f"{self.model_name} needs a fast tokenizer (tokenizer.json).")
            for text, ids, spans in zip(
                chunk, batch["input_ids"], batch["offset_mapping"], strict=True
            ):
                if ids[:1] != [start_id]:
                    ids = [start_id, *ids]
                    spans = [(0, 0), *spans]
                self._validate_ids(text, ids, any_length)
                span_starts, ends = zip(*spans, strict=True)
                # Some tokenizers exclude a token's leading space from its offsets.
                previous_ends = (0, *ends)
                starts = tuple(map(min, span_starts, previous_ends))
                results.append(TokenizedText(text, tuple(ids), starts, ends))
        return results

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool,
        /,
        **variables: Any,
    ) -> str:
        """Render `messages` with the chat template and `variables`, in Jinja's sandbox."""
        if not self.backend.chat_template:
            raise InputError(
                f"{self.model_name} has no chat template. Use an instruction-tuned model, or "
                "plain prompts instead of chat."
            )
        parameters = inspect.signature(self.backend.apply_chat_template).parameters
        reserved_names = parameters.keys() - {"tools", "documents"}
        if invalid_names := variables.keys() & reserved_names:
            raise InputError(f"{min(invalid_names)!r} is not a chat template variable. Remove it.")
        try:
            template = self.backend.get_chat_template(tools=variables.get("tools"))
            return self.backend.apply_chat_template(
                list(messages),
                chat_template=_pin_date(template),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
        except Exception as error:  # a template can raise any exception
            raise InputError(
                f"The chat template of {self.model_name} rejects the conversation that starts "
                f"{format_excerpt(messages[0]['content'] or '')}: {summarize_error(error)}"
            ) from error

    def compute_unk_rate(self, texts: Iterable[TokenizedText]) -> float:
        """Return the fraction of UNK tokens in `texts`, excluding the start tokens."""
        ids: list[int | None] = [token_id for text in texts for token_id in text.ids[1:]]
        return ids.count(self.unknown_id) / max(len(ids), 1)

    def _validate_ids(self, text: str, ids: list[int], any_length: bool) -> None:
        """Reject `ids` that exceed the context length or the embedding matrix."""
        if len(ids) > self.context_length and not any_length:
            raise InputError(
                f"{format_excerpt(text)} has {len(ids):,} tokens, but the context length of "
                f"{self.model_name} is {self.context_length:,}. Shorten or split the text."
            )
        if max(ids) >= self.embedding_count:
            raise InputError(
                f"{format_excerpt(text)} contains token id {max(ids)}, but {self.model_name} has "
                f"only {self.embedding_count} embeddings. Check that the tokenizer matches the "
                "model."
            )


@lru_cache(maxsize=8)
def _pin_date(template: str) -> str:
    """Replace each `strftime_now(FORMAT)` in `template` by `_PINNED_DATE` in that format."""
    return _STRFTIME_CALL.sub(lambda call: json.dumps(_PINNED_DATE.strftime(call[2])), template)


def count_common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """Return the length of the longest common prefix of `a` and `b`."""
    mismatch_indices = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(mismatch_indices, min(len(a), len(b)))
