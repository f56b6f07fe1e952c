"""How `eval` tokenizes and scores each type of row, against plain transformers."""

import math
from pathlib import Path

import pandas as pd
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import interp_audit as ia
from interp_audit.data.row_types import Completion
from interp_audit.data.sources import read_sentences
from interp_audit.inference.sequences import tokenize_examples
from tests.helpers.model_factory import encode_text, wrap_with_chat_template
from tests.helpers.reference_forward import compute_nll

TEXTS = ["The cat sat.", "The cat sat down on the mat.", "The cat ran", "naïve café 😀", "A"]


def test_eval_sums_over_the_corpus(reference_model, model):
    Path("t.txt").write_text("\n\n".join(f"  {text} " for text in [*TEXTS, TEXTS[0]]))
    result = ia.eval(model, "t.txt")
    sequences = [encode_text(text) for text in [*TEXTS, TEXTS[0]]]
    total_nll = sum(compute_nll(reference_model, ids) for ids in sequences)
    assert result.tokens == sum(len(ids) - 1 for ids in sequences)
    assert result.nats_per_token == pytest.approx(total_nll / result.tokens)
    assert result.nats_per_byte == pytest.approx(
        total_nll / len("".join([*TEXTS, TEXTS[0]]).encode())
    )
    low, high = result.nats_per_token_interval
    assert low < result.nats_per_token < high and result.unk_rate == 0
    assert list(Path().iterdir()) == [Path("t.txt")]


@pytest.mark.parametrize("context", [None, 2, 16])
def test_long_text_is_scored_in_windows(reference_model, model, context):
    text = " ".join(read_sentences("sample")[: 3 if context else 20])
    tokens = encode_text(text)[1:]
    window_length = (context or 160) - 1
    windows = [(0, *tokens[i : i + window_length]) for i in range(0, len(tokens), window_length)]
    result = ia.eval(model, [text], context=context)
    assert len(windows) > 1 and (result.n, result.tokens, result.bytes) == (
        1,
        len(tokens),
        len(text),
    )
    assert result.rows[0].nats == pytest.approx(
        sum(compute_nll(reference_model, window) for window in windows)
    )


@pytest.mark.parametrize(
    ("prompt", "completion", "expected_target"),
    [
        ("In th", "e", " the"),
        ("Ans", "wer", "wer"),
        ("Answer:", " the", " the"),
        ("Answer: ", "the end", " the end"),
        ("a", "😀", "😀"),
        ("a😀", "b", "b"),
        ("a", "  \n\tb", "  \n\tb"),
    ],
)
def test_prompt_and_completion_are_encoded_together(model, prompt, completion, expected_target):
    [sequence] = tokenize_examples([Completion(prompt, completion)], model.tokens)
    assert sequence.ids == encode_text(prompt + completion)
    assert model.to_string(sequence.ids[sequence.target_start :]) == expected_target


def test_only_the_answer_is_scored(reference_model, model):
    result = ia.eval(model, [{"Question": "What is 2+2?", "Answer": 4}])
    ids = encode_text("What is 2+2?\nAnswer: 4")
    prompt_ids = encode_text("What is 2+2?\nAnswer:")
    assert result.rows[0].nats == pytest.approx(
        compute_nll(reference_model, ids, len(prompt_ids)), abs=1e-4
    )


def test_chat_scores_last_reply_after_one_start_token(reference_model, model):
    turns = [("user", "Hi"), ("assistant", "Yes?"), ("user", "Go"), ("assistant", "the end")]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns]}]
    prompt = "[user] Hi\n[assistant] Yes?\n[user] Go\n[assistant]"
    expected = compute_nll(
        reference_model, encode_text(prompt + " the end\n"), len(encode_text(prompt))
    )
    assert ia.eval(wrap_with_chat_template(reference_model), rows).rows[0].nats == pytest.approx(
        expected
    )
    with pytest.raises(ia.InputError, match="has no chat template"):
        ia.eval(model, rows)


def test_minimal_pairs_by_group_with_ties(reference_model, model):
    pairs = [
        ("Who left?", "Whom left?"),
        ("Whom left?", "Who left?"),
        ("Same.", "Same."),
        ("A b", "A b c d"),
    ]
    rows = [
        {"sentence_good": good, "sentence_bad": bad, "UID": f"p{i // 2}", "linguistics_term": "=x"}
        for i, (good, bad) in enumerate(pairs)
    ]
    result = ia.eval(model, rows, out="run")
    assert result.rows[0].good_log_prob == pytest.approx(
        -compute_nll(reference_model, encode_text("Who left?"))
    )
    assert (result.accuracy, result.ties, result.n) == (2.5 / 4, 1, 4)
    assert [(group.name, group.accuracy) for group in result.paradigms] == [
        ("p0", 0.5),
        ("p1", 0.75),
    ]
    assert ia.eval(model, rows, n=1).n == 2
    assert ia.load_result("run") == result
    assert pd.read_csv("run/phenomena.csv")["name"].tolist() == ["'=x"]


def test_unknown_tokens_are_penalized_per_byte_and_tie(reference_model):
    backend = Tokenizer(models.WordLevel({"[CLS]": 0, "<unk>": 1, "cat": 2}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_next")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, cls_token="[CLS]", unk_token="<unk>"
    )
    model = ia.HookedTransformer.from_pretrained(reference_model, tokenizer=tokenizer)
    result = ia.eval(model, ["cat γάτα"])
    nll = compute_nll(reference_model, (0, 2, 1))
    assert result.unk_rate == 0.5 and result.uncharged_nats_per_byte == pytest.approx(nll / 12)
    assert result.nats_per_byte == pytest.approx((nll + 9 * math.log(256)) / 12)
    tied = ia.eval(model, [{"good": "γάτα", "bad": "γάτες"}])
    assert (tied.accuracy, tied.ties, tied.unk_rate) == (0.5, 1, 1)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (
            ["A", {"prompt": "word " * 200, "completion": "x"}],
            {},
            "Row 2, 'word .*context length is 160",
        ),
        (TEXTS, {"context": 161}, "`context` is 161"),
        (TEXTS, {"context": 1}, "at least 2"),
        (TEXTS, {"split": "train"}, "has no split 'train'"),
        (["</s>"], {}, "no token to score"),
        ([], {}, "contains no rows"),
    ],
)
def test_eval_rejects_invalid_input(model, data, options, message):
    with pytest.raises(ia.InputError, match=message):
        ia.eval(model, data, **options)
