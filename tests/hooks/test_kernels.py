"""The oneDNN code paths match PyTorch's default kernels."""

from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

import interp_audit as ia
from interp_audit.hooks import kernels
from tests.helpers import model_factory, reference_forward
from tests.helpers.device_profiles import override_cpu_profile

pytestmark = pytest.mark.skipif(
    kernels._MAX_ONEDNN_ROWS == 0, reason="oneDNN is used only with AVX2 or AVX-512"
)


@pytest.fixture
def onednn_spy(monkeypatch):
    spy = Mock(wraps=kernels.run_onednn_linear)
    monkeypatch.setattr(kernels, "run_onednn_linear", spy)
    return spy


@pytest.mark.parametrize("transposed", [False, True])
def test_linear_gradients_match_pytorch(onednn_spy, transposed):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 5, 200), (200, 200), (200,))]
    x, weight, bias = inputs
    actual, expected = (
        torch.autograd.grad(linear(x, weight.T if transposed else weight, bias).sin().sum(), inputs)
        for linear in (kernels.linear, torch.nn.functional.linear)
    )
    assert_close(actual, expected, atol=2e-3, rtol=0)
    assert onednn_spy.call_count >= 2  # the forward and the backward pass


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
def test_engine_log_probs_match_transformers(onednn_spy, family, monkeypatch):
    reference_model = model_factory.create_model(
        family, hidden_size=192, vocab_size=30_000, num_hidden_layers=2
    )
    model = model_factory.wrap_model(reference_model)
    override_cpu_profile(monkeypatch, logit_chunk_size=140 * 30_000)
    # These select swapped operands, unswapped operands, and vocabulary slices.
    for lengths in ([3], [40], [150, 140]):
        runs = [ia.Run(tuple(range(n, 2 * n)), tuple(range(n))) for n in lengths]
        onednn_spy.reset_mock()
        actual = model.engine.read(runs, lambda log_probs: log_probs)
        logits = [reference_forward.compute_logits(reference_model, run.tokens) for run in runs]
        assert_close(actual, torch.cat(logits).log_softmax(-1), atol=2e-4, rtol=0)
        if sum(lengths) <= kernels._MAX_ONEDNN_ROWS:
            assert onednn_spy.call_count > 2  # more than the unembedding's calls


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
def test_engine_gradients_match_autograd(onednn_spy, family):
    reference_model = model_factory.create_model(family, hidden_size=256, num_hidden_layers=2)
    model = model_factory.wrap_model(reference_model)
    ids = model_factory.encode_text("The ferry leaves the northern pier.")
    actual, expected = (torch.zeros(1, 256, requires_grad=True) for _ in range(2))
    onednn_spy.reset_mock()
    with model.attached(ia.Scale(ia.Site("resid", 0), actual[0])):
        [batch] = model.engine.stream([ia.Run(ids[:-1], tuple(range(len(ids) - 1)))], grad=True)
        assert onednn_spy.called
        onednn_spy.reset_mock()
        model.engine.predict(batch, torch.tensor(ids[1:]))
    assert onednn_spy.call_count > 3  # more than the unembedding's calls
    edits = reference_forward.create_gate_edits(expected)
    reference_forward.compute_nll(reference_model, ids, 1, edits).backward()
    assert_close(actual.grad, expected.grad, atol=2e-4, rtol=1e-3)
