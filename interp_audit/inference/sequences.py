"""Tokenize dataset rows into sequences, and mark the target tokens that are scored."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import xxhash

from interp_audit.data.row_types import Chat, Completion, Example
from interp_audit.errors import InputError
from interp_audit.formatting import format_count, format_excerpt
from interp_audit.hooks.interventions import Run, Tokens
from interp_audit.models.chat import split_chat
from interp_audit.models.tokenizer import TokenizedText, Tokenizer

_ROW_CHUNK_SIZE = 1024


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """The input of one forward pass: a dataset row, or one window of a long document."""

    row_index: int
    ids: Tokens
    target_start: int  # the index of the first target token
    byte_count: int = 0  # UTF-8 bytes of the target text
    unknown_count: int = 0  # targets that are the unknown token
    unknown_byte_count: int = 0  # bytes of the text that those tokens replace
    text_hash: int = 0  # of the row's full text

    @property
    def target_count(self) -> int:
        return len(self.ids) - self.target_start

    @property
    def run(self) -> Run:
        """The engine run that reads before each target. The last token is not an input."""
        return Run(self.ids[:-1], tuple(range(self.target_start - 1, len(self.ids) - 1)))


def tokenize_examples(
    rows: Sequence[Example], tokenizer: Tokenizer, context: int | None = None
) -> list[TokenSequence]:
    """Tokenize `rows` into sequences of at most `context` tokens, by default the model's limit.

    A longer document is split into windows. A longer row with a prompt raises an `InputError`.
    """
    context = context or tokenizer.context_length
    if context > tokenizer.context_length:
        raise InputError(
            f"`context` is {context:,}, but the context length of {tokenizer.model_name} is "
            f"{tokenizer.context_length:,}."
        )
    sequences: list[TokenSequence] = []
    overlong_rows = []
    for offset in range(0, len(rows), _ROW_CHUNK_SIZE):
        chunk = rows[offset : offset + _ROW_CHUNK_SIZE]
        parts = [_split_prompt_and_target(row, tokenizer) for row in chunk]
        texts = tokenizer.encode([prompt + target for prompt, target in parts], any_length=True)
        prompts = [prompt for prompt, _ in parts]
        for row_index, (prompt, text) in enumerate(zip(prompts, texts, strict=True), offset):
            if prompt and len(text.ids) > context:
                overlong_rows.append(
                    f"Row {row_index + 1}, {format_excerpt(prompt)}, has {len(text.ids):,} tokens"
                )
            elif len(text.ids) == 1:
                raise InputError(
                    f"Row {row_index + 1}, {format_excerpt(text.text)}, has no token to score."
                )
            else:
                sequences += _split_into_windows(row_index, text, len(prompt), tokenizer, context)
    if overlong_rows:
        raise InputError(
            f"{overlong_rows[0]}, but the context length is {context:,}, and a row with a prompt "
            f"is never truncated. Shorten or remove the "
            f"{format_count(len(overlong_rows), 'such row')}, or use a longer context."
        )
    return sequences


def _split_prompt_and_target(row: Example, tokenizer: Tokenizer) -> tuple[str, str]:
    """Return the prompt of `row`, which is empty for a document, and the text to score."""
    if isinstance(row, Chat):
        return split_chat(row, tokenizer)
    return (row.prompt, row.completion) if isinstance(row, Completion) else ("", row.text)


def _split_into_windows(
    row_index: int, text: TokenizedText, prompt_length: int, tokenizer: Tokenizer, context: int
) -> list[TokenSequence]:
    """Split `text` into windows of up to `context` tokens, each beginning with the start token.

    A token is a target if it contains any character after the first `prompt_length`.
    """
    token_count = len(text.ids)
    target_start = 1
    if prompt_length:
        target_start = min(bisect_right(text.ends, prompt_length, lo=1), token_count - 1)
    text_hash = xxhash.xxh3_64_intdigest(text.text.encode()) >> 1  # fits in an int64
    unknown_id = tokenizer.unknown_id
    windows = []
    char_start = prompt_length
    for start in range(1, token_count, context - 1):
        end = min(start + context - 1, token_count)
        char_end = max(char_start, text.ends[end - 1]) if end < token_count else len(text.text)
        unknown_texts = [
            text.get_token_text(index)
            for index in range(max(start, target_start), end)
            if text.ids[index] == unknown_id
        ]
        windows.append(
            TokenSequence(
                row_index=row_index,
                ids=(text.ids[0], *text.ids[start:end]),
                target_start=target_start,
                byte_count=len(text.text[char_start:char_end].encode()),
                unknown_count=len(unknown_texts),
                unknown_byte_count=len("".join(unknown_texts).encode()),
                text_hash=text_hash,
            )
        )
        char_start = char_end
    return windows
