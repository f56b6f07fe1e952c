import math
from functools import cache
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import interp_audit as ia
from interp_audit.data.row_types import Document
from interp_audit.inference.scoring import score_sequences
from interp_audit.inference.sequences import TokenSequence, tokenize_examples
from tests.helpers.device_profiles import override_cpu_profile
from tests.helpers.model_factory import LAYERS, create_model, encode_text, wrap_model
from tests.helpers.reference_forward import compute_logits, compute_nll, create_gate_edits

TEXTS = ["The cat sat.", "The cat sat down on the mat.", "The cat ran", "naïve café 😀", "A"]


@pytest.fixture(params=[(2048, 1024), (7, 128)], ids=["one tile", "many tiles"])
def tile_size(request, monkeypatch):
    override_cpu_profile(monkeypatch, cross_entropy_tile=request.param)


def test_losses_and_top1_counts_match_reference(any_family, tile_size):
    reference_model, model = any_family
    top1_id = compute_logits(reference_model, encode_text("The cat"))[-1].argmax().item()
    sequences = [*map(encode_text, TEXTS), (*encode_text("The cat"), top1_id), (0, 5, 0, 0, 7)]
    losses = score_sequences(model.engine, [TokenSequence(0, ids, 1) for ids in sequences])
    assert losses.nll == pytest.approx(
        [compute_nll(reference_model, ids) for ids in sequences], abs=1e-4
    )
    correct_counts = [
        (compute_logits(reference_model, ids)[:-1].argmax(-1) == torch.tensor(ids[1:])).sum()
        for ids in sequences
    ]
    assert losses.correct_counts.tolist() == correct_counts and sum(correct_counts) > 0


def test_gate_gradient_matches_reference_autograd(any_family, tile_size):
    reference_model, model = any_family
    sequences = [TokenSequence(0, encode_text(text), 2) for text in [*TEXTS[:4], TEXTS[0]]]
    actual_gates, expected_gates = (
        torch.full((LAYERS, 32), 0.1).requires_grad_() for _ in range(2)
    )
    with model.attached(
        *(ia.Scale(ia.Site("resid", i), row) for i, row in enumerate(actual_gates))
    ):
        score_sequences(model.engine, sequences, grad=True)
    sum(
        compute_nll(reference_model, sequence.ids, 2, create_gate_edits(expected_gates))
        for sequence in sequences
    ).backward()
    torch.testing.assert_close(actual_gates.grad, expected_gates.grad, atol=2e-4, rtol=1e-3)


@pytest.mark.skipif(
    not torch.backends.mkldnn.is_available()
    or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="oneDNN is used only with AVX2 or AVX-512",
)
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
def test_gate_gradient_through_onednn_matches_reference(family, monkeypatch):
    reference_model = create_model(family, hidden_size=256, num_hidden_layers=2)
    model = wrap_model(reference_model)
    ids = encode_text(TEXTS[1])
    actual_gates, expected_gates = (torch.zeros(1, 256, requires_grad=True) for _ in range(2))
    onednn_linear = Mock(wraps=torch.ops.mkldnn._linear_pointwise)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", onednn_linear)
    with model.attached(ia.Scale(ia.Site("resid", 0), actual_gates[0])):
        score_sequences(model.engine, [TokenSequence(0, ids, 1)], grad=True)
    assert onednn_linear.called
    compute_nll(reference_model, ids, 1, create_gate_edits(expected_gates)).backward()
    torch.testing.assert_close(actual_gates.grad, expected_gates.grad, atol=2e-4, rtol=1e-3)


@cache
def create_llama_pair():
    """Return a reference model and its wrapped copy. Hypothesis rejects per-test fixtures."""
    reference_model = create_model("llama")
    return reference_model, wrap_model(reference_model)


@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 3), min_size=1, max_size=6), st.integers(0, 5)),
        min_size=1,
        max_size=8,
    )
)
def test_batched_losses_match_unbatched_reference(rows):
    reference_model, model = create_llama_pair()
    sequences = [TokenSequence(0, (0, *ids), 1 + offset % len(ids)) for ids, offset in rows]
    expected = [
        compute_nll(reference_model, sequence.ids, sequence.target_start) for sequence in sequences
    ]
    assert score_sequences(model.engine, sequences).nll == pytest.approx(expected, abs=1e-4)


def test_top1_tie_resolves_to_lowest_token_id(tile_size):
    reference_model = create_model("llama", tie_word_embeddings=False)
    reference_model.lm_head.weight.zero_()
    losses = score_sequences(
        wrap_model(reference_model).engine, [TokenSequence(0, (0, 0, 1, 128, 599), 1)]
    )
    assert losses.correct_counts == [1] and losses.nll == pytest.approx([4 * math.log(600)])


def test_user_hooks_affect_losses(reference_model, model):
    def scale_by_position(x, hook=None):
        return x * (1 + torch.arange(x.shape[1])[:, None])

    with model.hooks([("blocks.1.hook_resid_post", scale_by_position)]):
        losses = score_sequences(
            model.engine, tokenize_examples(list(map(Document, TEXTS)), model.tokens)
        )
    expected = [
        compute_nll(reference_model, encode_text(text), 1, [("resid", 1, scale_by_position)])
        for text in TEXTS
    ]
    np.testing.assert_allclose(losses.nll, expected, atol=1e-4)
