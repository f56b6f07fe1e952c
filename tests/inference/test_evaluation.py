"""Multiple choice, prompted pairs and perplexity, against plain transformers."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import interp_audit as ia
from interp_audit.data.sources import read_sentences
from tests.helpers.model_factory import encode_text
from tests.helpers.paths import FIXTURES
from tests.helpers.reference_forward import compute_nll

CHOICES = ["no", "a much longer answer than the others", "the cat"]


def compute_log_prob(reference_model, prompt, completion):
    ids = encode_text(prompt + completion)
    return -float(compute_nll(reference_model, ids, len(encode_text(prompt))))


def test_multiple_choice_accuracy_with_and_without_length_normalization(reference_model, model):
    questions = read_sentences("sample")[:6]
    expected = np.array(
        [
            [
                compute_log_prob(reference_model, f"{question}\nAnswer:", f" {choice}")
                for choice in CHOICES
            ]
            for question in questions
        ]
    )
    predictions_norm = (expected / [len(choice) for choice in CHOICES]).argmax(1)
    rows = [{"question": question, "choices": CHOICES, "answer": "A"} for question in questions]
    result = ia.eval(model, rows, out="run")
    np.testing.assert_allclose([row.log_probs for row in result.rows], expected, atol=1e-3)
    assert [row.prediction_norm for row in result.rows] == predictions_norm.tolist()
    assert result.accuracy == pytest.approx(np.mean(expected.argmax(1) == 0))
    assert result.accuracy_norm == pytest.approx(np.mean(predictions_norm == 0))
    assert result.accuracy != result.accuracy_norm and result.chance == pytest.approx(1 / 3)
    assert ia.load_result("run") == result
    assert pd.read_csv("run/choices.csv")["text"].tolist() == CHOICES * 6


def test_multiple_choice_format_version_1_loads_without_loss():
    path = FIXTURES / "multiple_choice_v1.json"
    result = ia.load_result(path)
    assert json.loads(result.to_json()) == json.loads(path.read_text())
    assert (result.save("run") / "choices.csv").exists()


def test_tied_choices_split_credit(model):
    result = ia.eval(model, [{"prompt": "It is", "choices": ["x", "x"], "answer": 1}])
    assert (result.accuracy, result.accuracy_norm, result.ties) == (0.5, 0.5, 1)


def test_pair_prompt_is_context_but_not_scored(reference_model, model):
    [row] = ia.eval(model, [{"prompt": "She gave it to", "good": "him", "bad": "her"}]).rows
    expected = [
        compute_log_prob(reference_model, "She gave it to", word) for word in (" him", " her")
    ]
    assert [row.good_log_prob, row.bad_log_prob] == pytest.approx(expected, abs=1e-4)
    assert row.prompt == "She gave it to"


def test_fit_on_multiple_choice_trains_on_correct_choice(model):
    prompts = read_sentences("sample")[:8]
    questions = [{"prompt": prompt, "choices": CHOICES, "answer": 2} for prompt in prompts]
    completions = [{"prompt": prompt, "completion": " the cat"} for prompt in prompts]
    actual, expected = (ia.fit(model, rows, gates=4, steps=1) for rows in (questions, completions))
    assert actual.nll == expected.nll


def test_concatenate_scores_the_lines_as_one_stream(reference_model, model):
    text = " \n\n ".join(read_sentences("sample")[:8])
    Path("lf.txt").write_text(text + "\n")
    Path("crlf.txt").write_bytes(text.replace("\n", "\r\n").encode())
    hub_rows = [{"text": line and line + "\n"} for line in text.split("\n")]
    tokens = encode_text(text)[1:]
    windows = [(0, *tokens[start : start + 31]) for start in range(0, len(tokens), 31)]
    expected = math.exp(
        sum(compute_nll(reference_model, window) for window in windows) / len(tokens)
    )
    for source in ("lf.txt", "crlf.txt", hub_rows):
        result = ia.eval(model, source, concatenate=True, context=32)
        assert (result.n, result.tokens, result.bytes) == (len(windows), len(tokens), len(text))
        assert result.perplexity == pytest.approx(expected, rel=1e-4)
    assert result.perplexity_interval[0] < result.perplexity < result.perplexity_interval[1]
    assert result.model_dump()["perplexity"] == result.perplexity


def test_concatenate_rejects_rows_with_prompts(model):
    with pytest.raises(ia.InputError, match="requires plain text"):
        ia.eval(model, [{"prompt": "a", "completion": "b"}], concatenate=True)
