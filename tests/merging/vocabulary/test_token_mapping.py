"""Matching tokens across tokenizers, estimating embeddings, and building a union tokenizer."""

from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

import interp_audit as ia
from interp_audit.merging.vocabulary.remapping import estimate_embeddings, map_token_ids
from interp_audit.merging.vocabulary.union import build_union_tokenizer
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from tests.helpers.languages import TEXTS, train_tokenizer


def create_empty_checkpoint(language, algorithm="unigram", lowercase=False):
    """Return a checkpoint with a config and a tokenizer, and no tensors."""
    return LazyCheckpoint(
        name=language,
        config=AutoConfig.for_model("gpt2", vocab_size=384),
        tokenizer=train_tokenizer(language, algorithm, lowercase),
        generation_config=None,
        tensor_loaders={},
    )


@cache
def build_union(algorithm):
    parents = [create_empty_checkpoint(language, algorithm) for language in TEXTS]
    return build_union_tokenizer(parents)


def test_tokens_match_by_their_bytes_across_unigram_and_byte_level_bpe():
    unigram = create_empty_checkpoint("other")
    bpe = create_empty_checkpoint("other", "bpe")
    mapping = map_token_ids(unigram, bpe)
    expected = {"▁a": "Ġa", "▁": "Ġ", "α": "Î±", "[CLS]": "[CLS]", ",": ","}
    for unigram_token, bpe_token in expected.items():
        assert mapping[unigram.tokenizer.vocab[unigram_token]] == bpe.tokenizer.vocab[bpe_token]
    assert (mapping[len(unigram.tokenizer) :] == -1).all()


def test_estimated_embeddings_recover_an_affine_map():
    torch.manual_seed(0)
    source = torch.randn(300, 8)
    target = source @ torch.randn(8, 8) + 5
    error = estimate_embeddings(source[:50], source[50:], target[50:]) - target[:50]
    assert error.norm() < 0.1 * (target[:50] - 5).norm()


@given(st.sampled_from(["unigram", "bpe"]), st.sampled_from(list(TEXTS)), st.data())
def test_union_round_trips_any_text_in_either_alphabet(algorithm, language, data):
    letters = sorted(set("".join(TEXTS[language])) - {" "})
    text = " ".join(data.draw(st.lists(st.text(letters, min_size=1), min_size=1)))
    union = build_union(algorithm)
    assert union.decode(union.encode(text), clean_up_tokenization_spaces=False) == text
    english, other = (train_tokenizer(name, algorithm, False).get_vocab() for name in TEXTS)
    assert english.items() <= union.get_vocab().items()
    assert other.keys() <= union.get_vocab().keys()


@pytest.mark.parametrize("algorithm", ["unigram", "bpe"])
def test_union_needs_about_as_many_tokens_as_each_parent(algorithm):
    for language, texts in TEXTS.items():
        text = " ".join(texts)
        parent_token_count = len(train_tokenizer(language, algorithm, False).encode(text))
        assert len(build_union(algorithm).encode(text)) < 1.1 * parent_token_count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "bpe"}, "english has Unigram and other has byte-level BPE"),
        ({"lowercase": True}, "normalize 'A' differently"),
    ],
)
def test_union_rejects_incompatible_tokenizers(options, message):
    parents = [create_empty_checkpoint("english"), create_empty_checkpoint("other", **options)]
    with pytest.raises(ia.InputError, match=message):
        build_union_tokenizer(parents)
