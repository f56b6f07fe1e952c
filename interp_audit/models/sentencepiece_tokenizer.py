"""Load a `tokenizer.model` file as a fast tokenizer that returns SentencePiece's own tokens.

transformers' conversion ignores the file's normalizer settings and merge scores.
"""

import re
from pathlib import Path
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import generate_merges

Piece = ModelProto.SentencePiece

_SPACE = "▁"
_UNMATCHABLE_SCORE = -1e4  # keeps a unigram model from matching a piece such as <0x41> in text
_PRIVATE_USE_START = 0x10F000


def load_sentencepiece_tokenizer(directory: Path) -> Any:
    """Load `tokenizer.model` and the tokenizer settings in `directory` as a fast tokenizer."""
    tokenizer = _SentencePieceLoader.from_pretrained(directory)
    tokenizer.__class__ = PreTrainedTokenizerFast  # `save_pretrained` records the class name
    return tokenizer


class _SentencePieceLoader(PreTrainedTokenizerFast):
    """transformers parses the settings, special tokens and chat templates; this adds the model."""

    @classmethod
    def convert_to_native_format(cls, trust_remote_code: bool = False, **settings: Any) -> Any:
        """Return the constructor's keywords: `settings`, plus a backend built from the file."""
        path = Path(settings["name_or_path"], "tokenizer.model")
        proto = ModelProto.FromString(path.read_bytes())
        added_tokens = _merge_added_tokens(proto, settings["added_tokens_decoder"])
        legacy = settings.get("legacy") is not False
        if not legacy and settings.get("add_prefix_space") is False:
            proto.normalizer_spec.add_dummy_prefix = False
        defaults: dict[str, Any] = {
            f"{role}_token": proto.pieces[index].piece
            for role in ("bos", "eos", "unk", "pad")
            if (index := getattr(proto.trainer_spec, f"{role}_id")) in added_tokens
        }
        defaults["add_bos_token"] = "bos_token" in defaults
        backend = _create_backend(proto, prefix_every_segment=legacy)
        overrides = {"tokenizer_object": backend, "added_tokens_decoder": added_tokens}
        return defaults | settings | overrides


def _merge_added_tokens(proto: Any, configured: dict[int, AddedToken]) -> dict[int, AddedToken]:
    """Write the `configured` tokens into `proto`. Return all tokens that split the raw text."""
    for index in range(len(proto.pieces), max(configured, default=0) + 1):
        proto.pieces.add(piece=f"<|unused_{index}|>", type=Piece.UNUSED)
    added_tokens = {
        index: AddedToken(piece.piece, special=True, normalized=False)
        for index, piece in enumerate(proto.pieces)
        if piece.type in (Piece.CONTROL, Piece.UNKNOWN)
    }
    for index, token in configured.items():
        piece = proto.pieces[index]
        if piece.piece != token.content:
            piece.piece, piece.type = token.content, Piece.CONTROL
        if token.special or piece.type != Piece.USER_DEFINED:
            added_tokens[index] = AddedToken(
                token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                special=token.special,
                normalized=False,  # normalizing would add the dummy prefix to the token itself
            )
    return added_tokens


def _create_backend(proto: Any, prefix_every_segment: bool) -> Tokenizer:
    """Build a `tokenizers` pipeline that reproduces the SentencePiece model `proto`.

    Added tokens split a text into segments. The dummy prefix goes before the first segment, or
    with `prefix_every_segment` before each.
    """
    spec = proto.normalizer_spec
    if proto.trainer_spec.treat_whitespace_as_suffix or not spec.escape_whitespaces:
        raise ValueError("treat_whitespace_as_suffix and escape_whitespaces=false are unsupported.")
    symbols = [piece.piece for piece in proto.pieces if piece.type == Piece.USER_DEFINED]
    prefix_first_segment = spec.add_dummy_prefix and not prefix_every_segment
    normalizer_steps = _create_character_normalizers(proto, symbols)
    pre_tokenizer_steps: list[Any] = []
    if spec.remove_extra_whitespaces:
        strip_pattern = r" \z" if prefix_first_segment else r"\A | \z"
        normalizer_steps.append(normalizers.Replace(Regex(" {2,}"), " "))
        normalizer_steps.append(normalizers.Replace(Regex(strip_pattern), ""))
    normalizer_steps.append(normalizers.Replace(" ", _SPACE))
    if prefix_first_segment:
        # Metaspace adds no prefix to a text that starts with its replacement character. To keep a
        # leading space as well, prepend " ", which no normalized text contains, and convert that.
        prefix = _SPACE if spec.remove_extra_whitespaces else " "
        pre_tokenizer_steps.append(pre_tokenizers.Metaspace(prefix, "first", split=False))
        pre_tokenizer_steps.append(pre_tokenizers.Metaspace(_SPACE, "never", split=False))
    elif spec.add_dummy_prefix:
        normalizer_steps.append(normalizers.Prepend(_SPACE))
    if symbols and proto.trainer_spec.model_type != TrainerSpec.UNIGRAM:
        # The longest match is one token. Unlike an added token, it starts no new segment.
        pattern = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
        pre_tokenizer_steps.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    backend = Tokenizer(_create_model(proto, has_symbols=bool(symbols)))
    backend.normalizer = normalizers.Sequence(normalizer_steps)
    backend.pre_tokenizer = pre_tokenizers.Sequence(pre_tokenizer_steps)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace(_SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=int(spec.add_dummy_prefix)),
        ]
    )
    return backend


def _create_character_normalizers(proto: Any, symbols: list[str]) -> list[Any]:
    """Return normalizers that apply the character map, except to the user-defined `symbols`."""
    if not (character_map := proto.normalizer_spec.precompiled_charsmap):
        return []
    precompiled = normalizers.Precompiled(character_map)
    affected = [symbol for symbol in symbols if precompiled.normalize_str(symbol) != symbol]
    # A run of one-character symbols is protected character by character, which keeps its offsets.
    affected = [symbol for symbol in affected if len(symbol) == 1 or set(symbol) - set(affected)]
    placeholders = {
        symbol: chr(_PRIVATE_USE_START + index)
        for index, symbol in enumerate(sorted(affected, key=len, reverse=True))
    }
    return [
        *(normalizers.Replace(symbol, placeholder) for symbol, placeholder in placeholders.items()),
        precompiled,
        *(normalizers.Replace(placeholder, symbol) for symbol, placeholder in placeholders.items()),
    ]


def _get_unigram_score(piece: Any) -> float:
    if piece.type == Piece.USER_DEFINED:  # SentencePiece's bonus, which exceeds any log-probability
        return 0.1 * (len(piece.piece.encode()) - 1)
    return piece.score if piece.type == Piece.NORMAL else _UNMATCHABLE_SCORE


def _create_model(proto: Any, has_symbols: bool) -> Any:
    """Build the Unigram or BPE model with the pieces and scores of `proto`."""
    spec, pieces = proto.trainer_spec, proto.pieces
    if spec.model_type == TrainerSpec.UNIGRAM:
        scored_pieces = [(piece.piece, _get_unigram_score(piece)) for piece in pieces]
        return models.Unigram(scored_pieces, spec.unk_id, spec.byte_fallback)
    if spec.model_type == TrainerSpec.WORD:
        raise ValueError("SentencePiece's model_type=word is unsupported.")
    vocabulary = {piece.piece: index for index, piece in enumerate(pieces)}
    scores = {piece.piece: piece.score for piece in pieces if piece.type == Piece.NORMAL}
    return models.BPE(
        vocabulary,
        generate_merges(vocabulary, scores),
        unk_token=pieces[spec.unk_id].piece,
        fuse_unk=True,
        byte_fallback=spec.byte_fallback,
        ignore_merges=has_symbols,  # no merge produces a user-defined symbol
    )
