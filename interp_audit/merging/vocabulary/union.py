"""Build one standard tokenizer from several. The first keeps its ids and its normalization."""

import json
from collections.abc import Sequence
from typing import Any

from interp_audit.errors import InputError
from interp_audit.merging.vocabulary.remapping import get_special_token_ids, is_byte_level
from interp_audit.models.lazy_checkpoint import LazyCheckpoint

Definition = dict[str, Any]  # tokenizer.json, or a part of it


def validate_union(parents: Sequence[LazyCheckpoint]) -> None:
    """Raise unless the tokenizers have the same Unigram or BPE scheme, and normalize alike."""
    first, *others = parents
    for other in others:
        scheme, other_scheme = _describe_scheme(first), _describe_scheme(other)
        if scheme != other_scheme or not ("Unigram" in scheme or "BPE" in scheme):
            raise InputError(
                "Step 'union' requires Unigram or BPE tokenizers of the same kind, but "
                f"{first.name} has {scheme} and {other.name} has {other_scheme}. Use 'vocab'."
            )
        if letter := _find_normalization_conflict(first, other):
            raise InputError(
                f"Step 'union' requires the same normalization, but the tokenizers of {first.name} "
                f"and {other.name} normalize {letter!r} differently. Use 'vocab'."
            )


def supports_union(parents: Sequence[LazyCheckpoint]) -> bool:
    try:
        validate_union(parents)
    except InputError:
        return False
    return True


def _describe_scheme(model: LazyCheckpoint) -> str:
    """Return the tokenizer's algorithm and its options, as in "BPE with byte fallback"."""
    definition = model.wrap_tokenizer().get_definition()["model"]
    scheme = f"byte-level {definition['type']}" if is_byte_level(model) else definition["type"]
    if definition.get("byte_fallback"):
        scheme += " with byte fallback"
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if marker := definition.get(key):
            scheme += f" marked by {marker}"
    return scheme


def _find_normalization_conflict(*models: LazyCheckpoint) -> str | None:
    """Return a letter of their vocabularies that `models` normalize differently, if there is one.

    For example, one tokenizer may lowercase it or strip its accent.
    """
    texts = (model.tokenizer.decode(list(range(len(model.tokenizer)))) for model in models)
    letters = {letter for text in texts for letter in set(text) if letter.isalpha()}
    normalizers = [model.tokenizer.backend_tokenizer.normalizer for model in models]
    for letter in sorted(letters | {letter.upper() for letter in letters}):
        normalized = {
            (normalizer.normalize_str(letter) if normalizer else letter).lstrip(" ▁")
            for normalizer in normalizers
        }
        if len(normalized) > 1:
            return letter
    return None


def build_union_tokenizer(parents: Sequence[LazyCheckpoint]) -> Any:
    """Return the tokenizer of `parents[0]`, extended by the tokens of the other parents.

    Their unknown, EOS and start tokens are not added, since those map to the first parent's.
    """
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    validate_union(parents)
    definitions = [parent.wrap_tokenizer().get_definition() for parent in parents]
    anchor = parents[0].tokenizer
    anchor_tokens = {index: token for token, index in anchor.get_vocab().items()}
    union_ids = {
        anchor_tokens.get(index, f"<unused {index}>"): index
        for index in range(max(anchor_tokens) + 1)
    }
    union = definitions[0]
    for parent, definition in zip(parents[1:], definitions[1:], strict=True):
        parent_ids = parent.tokenizer.get_vocab()
        special_ids = get_special_token_ids(parent)
        added_tokens = {entry["content"]: entry for entry in definition["added_tokens"]}
        for token in sorted(parent_ids.keys() - union_ids.keys(), key=parent_ids.__getitem__):
            if parent_ids[token] in special_ids:
                continue
            union_ids[token] = len(union_ids)
            if token in added_tokens:
                union["added_tokens"].append(added_tokens[token] | {"id": union_ids[token]})
    models = [definition["model"] for definition in definitions]
    merge_models = _merge_unigram_models if models[0]["type"] == "Unigram" else _merge_bpe_models
    union["model"] |= merge_models(models, union_ids)
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(union)),
        chat_template=anchor.chat_template,
        model_max_length=anchor.model_max_length,
        **anchor.special_tokens_map,
    )


def _merge_unigram_models(models: Sequence[Definition], union_ids: dict[str, int]) -> Definition:
    """Give each token its highest score, which best preserves each parent's segmentation."""
    scores: dict[str, float] = {}
    for model in models:
        for token, score in model["vocab"]:
            scores[token] = max(score, scores.get(token, score))
    min_score = min(scores.values())
    return {"vocab": [[token, scores.get(token, min_score)] for token in union_ids]}


def _merge_bpe_models(models: Sequence[Definition], union_ids: dict[str, int]) -> Definition:
    """Interleave the merge rules by relative rank, which best preserves each parent's order."""
    ranked_pairs = sorted(
        (rank / len(model["merges"]), tuple(pair))
        for model in models
        for rank, pair in enumerate(model["merges"])
    )
    return {"vocab": union_ids, "merges": list(dict.fromkeys(pair for _, pair in ranked_pairs))}
