"""Checkpoints in the format of the Goldfish models: a SentencePiece file and pickled weights."""

import io
import json
import math
from pathlib import Path

import pytest
import sentencepiece
import torch

import interp_audit as ia
from tests.helpers.languages import (
    CALIBRATION_OPTIONS,
    ENGLISH,
    OTHER,
    TEXTS,
    compute_nats_per_byte,
)
from tests.helpers.model_factory import create_model
from tests.helpers.reference_forward import compute_nll

BOS_ID = 300


def save_goldfish_checkpoint(language, seed):
    """Write the directory `language`, and return its model and its SentencePiece processor."""
    directory = Path(language)
    directory.mkdir()
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[language]),
        model_writer=proto,
        vocab_size=300,
        character_coverage=1,
        minloglevel=2,
    )
    (directory / "spiece.model").write_bytes(proto.getvalue())
    placeholders = [f"[XXXXX{index}]" for index in range(16)]
    added_tokens = ["[CLS]", "[SEP]", "<pad>", "[MASK]", *placeholders]
    special_tokens = {
        "bos_token": "[CLS]",
        "cls_token": "[CLS]",
        "eos_token": "[SEP]",
        "sep_token": "[SEP]",
        "unk_token": "<unk>",
        "pad_token": "<pad>",
        "mask_token": "[MASK]",
        "additional_special_tokens": placeholders,
    }
    options = {"tokenizer_class": "AlbertTokenizer", "do_lower_case": False, "keep_accents": True}
    files = {
        "added_tokens": {token: index for index, token in enumerate(added_tokens, start=BOS_ID)},
        "special_tokens_map": special_tokens,
        "tokenizer_config": special_tokens | options,
    }
    for name, content in files.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    model = create_model(
        "gpt2",
        seed,
        vocab_size=320,
        bos_token_id=BOS_ID,
        eos_token_id=BOS_ID + 1,
        activation_function="gelu",
    )
    model.config.save_pretrained(directory)
    torch.save(model.state_dict(), directory / "pytorch_model.bin")
    return model, sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())


def test_goldfish_checkpoints_are_scored_and_merged():
    for seed, (language, texts) in enumerate(TEXTS.items()):
        model, processor = save_goldfish_checkpoint(language, seed)
        sequences = [(BOS_ID, *processor.encode(text)) for text in texts[:40]]
        result = ia.eval(language, texts[:40])
        assert result.tokens == sum(len(ids) - 1 for ids in sequences)
        expected = sum(compute_nll(model, ids) for ids in sequences) / result.tokens
        assert result.nats_per_token == pytest.approx(expected, abs=1e-4)
        assert ia.eval(language, ["The 猫 sat."]).unk_rate > 0
    for method in ("vocab+procrustes", "union+rotate+refit"):
        merged = ia.merge(list(TEXTS), method=method, out=method, **CALIBRATION_OPTIONS)
        expected = ia.eval(merged, ENGLISH[:5]).nats_per_byte
        assert compute_nats_per_byte(method, ENGLISH[:5]) == pytest.approx(expected, abs=1e-5)
    assert math.isfinite(compute_nats_per_byte("union+rotate+refit", OTHER[:5]))
