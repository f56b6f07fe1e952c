import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

import interp_audit as ia
from interp_audit.data.sources import Pair, read_sentences
from interp_audit.models.tokenizer import Tokenizer
from interp_audit.patching.perturbations import OPERATORS, draw_pairs, parse_operators, perturb
from interp_audit.patching.token_alignment import align_pairs
from tests.helpers.model_factory import VOCABULARY, get_tokenizer

TOKENIZER = Tokenizer(get_tokenizer(), "tiny", 10_000, VOCABULARY)
words = st.sampled_from(["the", "a", "cat,", "naïve", "cafe\u0301", "😀", "42", "हिंदी", "(it)"])
texts = st.lists(words, min_size=1, max_size=8).map(" ".join)


def align_texts(original, modified):
    return align_pairs([Pair(original, modified)], TOKENIZER)[0]


def test_each_operator_on_text_with_single_match():
    assert {name: perturb("a bc, d", name, 0) for name in OPERATORS} == {
        "merge": "abc, d",
        "split": "a b c, d",
        "double": "a  bc, d",
        "newline": "a\nbc, d",
        "tab": "a\tbc, d",
        "nbsp": "a\u00a0bc, d",
    }


@given(texts, st.sampled_from(list(OPERATORS)), st.integers(0, 99))
def test_perturbation_changes_only_one_whitespace(text, operator, seed):
    if (modified := perturb(text, operator, seed)) is not None:
        assert modified != text
        assert "".join(modified.split()) == "".join(text.split())
        assert len(modified) - len(text) == {"merge": -1, "split": 1, "double": 1}.get(operator, 0)
        assert not any(unicodedata.category(word[0])[0] == "M" for word in modified.split())


def test_sampled_pairs_depend_only_on_seed():
    sentences = read_sentences("sample")
    small_sample = draw_pairs(sentences, ["merge"], 5, 0)
    assert small_sample == draw_pairs(sentences, parse_operators("ALL"), 50, 0)[:5]
    assert small_sample != draw_pairs(sentences, ["merge"], 5, 1)
    tab_pairs = draw_pairs(sentences, ["tab"], 5, 0)
    assert [pair.modified.replace("\t", "") for pair in tab_pairs] == [
        pair.modified for pair in small_sample
    ]


def test_texts_without_match_are_skipped():
    assert draw_pairs(["Word", "Two words"], ["merge"], 5, 0) == [
        Pair("Two words", "Twowords", "merge")
    ]
    with pytest.raises(ia.InputError, match="No text can be perturbed by merge"):
        draw_pairs(["Word"], ["merge"], 5, 0)


@given(texts, texts)
def test_edited_spans_exclude_common_prefix_and_suffix(original, modified):
    pair = align_texts(original, modified)
    a, b = pair.original.ids, pair.modified.ids
    span_a, span_b = pair.get_edited_span(pair.original), pair.get_edited_span(pair.modified)
    assert len(span_a) >= 1 and len(span_b) >= 1
    assert a[: span_a.start] == b[: span_b.start]
    assert a[span_a.stop :] == b[span_b.stop :]
    if min(len(span_a), len(span_b)) > 1:  # otherwise neither could have been stripped further
        assert a[span_a[0]] != b[span_b[0]] and a[span_a[-1]] != b[span_b[-1]]


@pytest.mark.parametrize(
    ("modified", "expected_spans"),
    [
        ("thecat is on the", [" c", "c"]),
        ("the cat is onthe", [" the", "the"]),
        ("a cat is on the", ["the", "a"]),
    ],
)
def test_edited_span_in_first_and_last_word(modified, expected_spans):
    pair = align_texts("the cat is on the", modified)
    actual = [
        get_tokenizer().decode([text.ids[i] for i in pair.get_edited_span(text)])
        for text in (pair.original, pair.modified)
    ]
    assert actual == expected_spans


def test_span_inside_multibyte_character_shows_full_character():
    pair = align_texts("so 😀 then", "so 😁 then")
    assert [pair.original.get_token_text(i) for i in pair.get_edited_span(pair.original)] == ["😀"]
    assert [pair.modified.get_token_text(i) for i in pair.get_edited_span(pair.modified)] == ["😁"]


@pytest.mark.parametrize(
    ("modified", "expected_words"),
    [
        ("It is anaïve café 😀 now", ["naïve", "café", "😀", "now"]),
        ("It is a naïve ca fé 😀 now", ["café", "😀", "now"]),
        ("It is a naïve  café 😀 now", ["café", "😀", "now"]),
        ("It is a naïve\ncafé 😀 now", ["café", "😀", "now"]),
        ("It is a naïve bar 😀 now", ["café", "😀", "now"]),
        ("It is a naïve café 😀now", ["now"]),
        ("It is a naïve café 😀 now ", ["now"]),
    ],
)
def test_word_ends_start_at_the_edited_word(modified, expected_words):
    pair = align_texts("It is a naïve café 😀 now", modified)
    decode = get_tokenizer().decode
    word_ends = pair.find_word_ends(12)
    assert [decode(pair.original.ids[: i + 1]).split()[-1] for i, _ in word_ends] == expected_words
    for i, j in word_ends:
        assert decode(pair.original.ids[i + 1 :]) == decode(pair.modified.ids[j + 1 :])
    assert pair.find_word_ends(1) == word_ends[:2]
