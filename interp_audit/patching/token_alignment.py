"""Align the tokens of an original text with those of its modified text."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from interp_audit.data.sources import Pair
from interp_audit.models.tokenizer import TokenizedText, Tokenizer, count_common_prefix

PositionPair = tuple[int, int]  # token indices in the original and in the modified text


@dataclass(frozen=True, slots=True)
class AlignedPair:
    """Two texts, each a common prefix, an edited span of at least one token, and a common suffix.

    Positions correspond when they are counted from the end, as negative indices.
    """

    original: TokenizedText
    modified: TokenizedText
    prefix_length: int
    edit_position: int  # the negative index of the last token of both edited spans

    @classmethod
    def from_texts(cls, original: TokenizedText, modified: TokenizedText) -> AlignedPair:
        """Align by the longest common prefix, and then the longest common suffix of the rest."""
        max_common_length = min(len(original.ids), len(modified.ids)) - 1
        prefix_length = min(count_common_prefix(original.ids, modified.ids), max_common_length)
        suffix_length = min(
            count_common_prefix(original.ids[::-1], modified.ids[::-1]),
            max_common_length - prefix_length,
        )
        return cls(original, modified, prefix_length, edit_position=-suffix_length - 1)

    @property
    def has_same_tokens(self) -> bool:
        return self.original.ids == self.modified.ids

    @property
    def last_positions(self) -> PositionPair:
        return len(self.original.ids) - 1, len(self.modified.ids) - 1

    def get_patch_positions(self, mode: str) -> range:
        """Return the negative indices to patch for the `mode` "edit", "last" or "each"."""
        if mode == "edit":
            return range(self.edit_position, self.edit_position + 1)
        return range(-1 if mode == "last" else self.edit_position, 0)

    def get_edited_span(self, text: TokenizedText) -> range:
        """Return the indices of the edited tokens in `text`, which is `original` or `modified`."""
        return range(self.prefix_length, len(text.ids) + self.edit_position + 1)

    def find_word_ends(self, max_distance: int) -> list[PositionPair | None]:
        """Return the last token of the edited word and of up to `max_distance` later words.

        An entry is None if a token extends past the word's end, so that nothing can be compared.
        """
        original, modified = self.original.text, self.modified.text
        suffix_length = min(
            count_common_prefix(original[::-1], modified[::-1]),
            min(len(original), len(modified)) - count_common_prefix(original, modified),
        )
        word_ends: list[PositionPair | None] = []
        for offset in range(-suffix_length, 0):
            original_end, modified_end = len(original) + offset, len(modified) + offset
            if _is_word_end(original, original_end) and _is_word_end(modified, modified_end):
                original_index = _find_token_ending_at(self.original, original_end)
                modified_index = _find_token_ending_at(self.modified, modified_end)
                if original_index is None or modified_index is None:
                    word_ends.append(None)
                else:
                    word_ends.append((original_index, modified_index))
                if len(word_ends) > max_distance:
                    return word_ends
        # The last word is already listed if whitespace follows it.
        if not (word_ends and original[-1].isspace()):
            word_ends.append(self.last_positions)
        return word_ends


def align_pairs(pairs: Sequence[Pair], tokenizer: Tokenizer) -> list[AlignedPair]:
    """Tokenize both texts of each of `pairs`, and align their tokens."""
    original_texts = tokenizer.encode([pair.original for pair in pairs])
    modified_texts = tokenizer.encode([pair.modified for pair in pairs])
    return list(map(AlignedPair.from_texts, original_texts, modified_texts))


def compute_unk_rate(pairs: Iterable[AlignedPair], tokenizer: Tokenizer) -> float:
    """Return the fraction of unknown tokens in both texts of all `pairs`."""
    texts = (text for pair in pairs for text in (pair.original, pair.modified))
    return tokenizer.compute_unk_rate(texts)


def _is_word_end(text: str, offset: int) -> bool:
    """Return whether `text[offset]` is whitespace that directly follows a word."""
    return offset > 0 and text[offset].isspace() and not text[offset - 1].isspace()


def _find_token_ending_at(text: TokenizedText, offset: int) -> int | None:
    """Return the index of the last token that ends at the character `offset`, or None.

    Several tokens end there if one character is split into byte tokens.
    """
    start, stop = bisect_left(text.ends, offset), bisect_right(text.ends, offset)
    return stop - 1 if start < stop else None
