"""TransformerLens's tokenization methods, with exactly one start token per text."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp_audit.errors import InputError
from interp_audit.formatting import format_excerpt
from interp_audit.hooks.bridge_adapter import BridgeAdapter
from interp_audit.models.tokenizer import TokenizedText, Tokenizer

TextOrTokens = str | Sequence[str] | Sequence[int] | Tensor


class TokenizationMixin:
    """The methods of `HookedTransformer` that convert between text and token ids."""

    name: str
    network: BridgeAdapter
    tokenizer: Any

    @property
    def tokens(self) -> Tokenizer:
        """The tokenizer that analyses use. `tokens.encode(texts)[i].ids` are a text's token ids."""
        if self.tokenizer is None:
            raise InputError(
                f"{self.name} has no tokenizer. Pass `tokenizer` to from_pretrained to use text."
            )
        cfg = self.network.cfg
        return Tokenizer(self.tokenizer, self.name, cfg.n_ctx, cfg.d_vocab)

    @property
    def end_ids(self) -> set[int]:
        """The token ids that end generation."""
        return self.tokens.get_end_ids(self.network.bridge.original_model.generation_config)

    def to_tokens(self, text: str | Sequence[str], prepend_bos: bool | None = None) -> Tensor:
        """Tokenize one or more texts.

        Args:
            text: A text or a list of texts.
            prepend_bos: If False, do not add a start token.

        Returns:
            Token ids [texts, positions]. Shorter texts are right-padded with the start token.
        """
        return self._prepare_input(text, prepend_bos)[0]

    def to_str_tokens(self, input: TextOrTokens, prepend_bos: bool | None = None) -> list[Any]:
        """Split the input into the strings of its tokens.

        Args:
            input: A text, a list of texts, or token ids.
            prepend_bos: If False, do not add a start token to a text.

        Returns:
            A list of strings, or for several sequences a list of such lists.
        """
        if isinstance(input, str):
            [text] = self.tokens.encode([input])
            strings = [self.to_single_str_token(text.ids[0])]
            strings += [text.get_token_text(index) for index in range(1, len(text.ids))]
            return strings[_get_start_index(text, prepend_bos) :]
        if is_text_input(input):
            return [self.to_str_tokens(str(text), prepend_bos) for text in input]
        ids, _ = self._prepare_input(input)
        rows = [list(map(self.to_single_str_token, row)) for row in ids.tolist()]
        return rows if len(rows) > 1 else rows[0]

    def to_string(self, tokens: Tensor | Sequence[int]) -> Any:
        """Decode token ids, including special tokens.

        Args:
            tokens: Token ids, as [positions] or [texts, positions].

        Returns:
            A text, or for two-dimensional input a list of texts.
        """
        return self.tokens.backend.decode(tokens, clean_up_tokenization_spaces=False)

    def to_single_token(self, text: str) -> int:
        """Look up the id of one token.

        Args:
            text: A text that is exactly one token. Any other raises `InputError`.

        Returns:
            The token id.
        """
        ids = self.tokens.backend.encode(text, add_special_tokens=False)
        if len(ids) != 1:
            raise InputError(
                f"{format_excerpt(text)} is {len(ids)} tokens for {self.name}, expected 1."
            )
        return ids[0]

    def to_single_str_token(self, token: int) -> str:
        """Decode one token.

        Args:
            token: The token id.

        Returns:
            The token's text.
        """
        return self.to_string([token])

    def _prepare_input(
        self, input: TextOrTokens, prepend_bos: bool | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return token ids [batch, positions], and an `attention_mask` keyword if any is padded."""
        device = self.network.embedding.device
        if not is_text_input(input):
            ids = torch.atleast_2d(torch.as_tensor(input, device=device))
            n_ctx = self.network.cfg.n_ctx
            if not 0 < ids.shape[1] <= n_ctx:
                raise InputError(f"{self.name} takes 1 to {n_ctx:,} tokens, got {ids.shape[1]:,}.")
            return ids, {}
        texts = self.tokens.encode([input] if isinstance(input, str) else list(map(str, input)))
        rows = [torch.tensor(text.ids[_get_start_index(text, prepend_bos) :]) for text in texts]
        if any(len(row) == 0 for row in rows):
            raise InputError("With `prepend_bos=False`, an empty text has no tokens.")
        ids = pad_sequence(rows, batch_first=True, padding_value=-1).to(device)
        is_token = ids >= 0
        mask_options = {} if is_token.all() else {"attention_mask": is_token.long()}
        return ids.where(is_token, self.tokens.start_id), mask_options


def is_text_input(input: TextOrTokens) -> bool:
    """Whether `input` is a text or a list of texts, as opposed to token ids."""
    if isinstance(input, Tensor):
        return False
    return isinstance(input, str) or any(isinstance(entry, str) for entry in input)


def _get_start_index(text: TokenizedText, prepend_bos: bool | None) -> int:
    """Return 1 if `prepend_bos` is False and tokenization added a start token, and else 0."""
    return 1 if prepend_bos is False and text.has_added_start_token else 0
