"""Load an `AlbertTokenizer` with a custom SentencePiece model, as Goldfish and B-GPT have.

The class in transformers 5 assumes ALBERT's vocabulary: it fails if [CLS] is an added token, and
uses id 1 as the unknown token. So only its text pipeline is used, in a `PreTrainedTokenizerFast`.
"""

import json
from pathlib import Path
from typing import Any


def is_albert_tokenizer(directory: Path) -> bool:
    """Return whether `tokenizer_config.json` in `directory` names an Albert tokenizer class."""
    settings = _read_settings(directory / "tokenizer_config.json")
    return str(settings.get("tokenizer_class")).startswith("Albert")


def load_albert_tokenizer(directory: Path) -> Any:
    """Load a fast tokenizer from `tokenizer.json`, or else from `spiece.model`."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto
    from tokenizers.models import Unigram
    from transformers import AlbertTokenizer, PreTrainedTokenizerFast

    if (directory / "tokenizer.json").is_file():
        return PreTrainedTokenizerFast.from_pretrained(directory)
    proto = ModelProto.FromString((directory / "spiece.model").read_bytes())
    settings = _read_settings(directory / "tokenizer_config.json")
    token_entries = settings.get("added_tokens_decoder", {})
    added_tokens = {int(index): entry["content"] for index, entry in token_entries.items()}
    for token, index in _read_settings(directory / "added_tokens.json").items():
        added_tokens[index] = token
    vocabulary = [(piece.piece, piece.score) for piece in proto.pieces]
    added_ids = range(len(proto.pieces), max(added_tokens, default=0) + 1)
    vocabulary += [(added_tokens[index], 0) for index in added_ids]
    options = {key: settings[key] for key in ("do_lower_case", "keep_accents") if key in settings}
    albert = AlbertTokenizer(
        vocabulary,
        _spm_precompiled_charsmap=proto.normalizer_spec.precompiled_charsmap or None,
        **options,
    )
    backend = albert.backend_tokenizer
    backend.model = Unigram(vocabulary, proto.trainer_spec.unk_id)
    backend.add_special_tokens(list(added_tokens.values()))
    return PreTrainedTokenizerFast(tokenizer_object=backend, **albert.special_tokens_map)


def _read_settings(path: Path) -> dict[str, Any]:
    """Parse the JSON file at `path`. A missing file gives an empty dict."""
    return json.loads(path.read_bytes()) if path.is_file() else {}
