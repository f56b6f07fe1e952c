"""Logit attribution applies the final norm's weight exactly once."""

from functools import partial

import pytest
import torch

from tests.helpers.model_factory import FAMILIES, create_model, encode_text, wrap_model
from tests.helpers.reference_forward import compute_logits

TEXT = "The ferry leaves the northern pier."
TOKEN = 300
assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=0)


@pytest.fixture(scope="module", params=FAMILIES)
def attribution_case(request):
    """A model, its cache, the reference logits, and the logits of the final norm's bias."""
    settings = {"final_logit_softcapping": None} if request.param == "gemma2" else {}
    reference = create_model(request.param, **settings)
    model = wrap_model(reference)
    bias_logits = model.unembed(model.ln_final(torch.zeros(1, 1, 32)))[0, 0]
    logits = compute_logits(reference, encode_text(TEXT))
    return model, model.run_with_cache(TEXT)[1], logits, bias_logits


def test_accumulated_residual_gives_the_logits(attribution_case):
    model, cache, logits, _ = attribution_case
    final = cache.accumulated_resid(apply_ln=True)[-1, 0]
    assert_close(final @ model.W_U, logits)
    for token in (TOKEN, torch.tensor([TOKEN]), model.to_single_str_token(TOKEN)):
        assert_close(final @ model.tokens_to_residual_directions(token), logits[:, TOKEN])
    directions = model.tokens_to_residual_directions(torch.tensor([5, TOKEN]))
    assert_close(final @ directions.T, logits[:, [5, TOKEN]])


def test_normalized_decompositions_sum_to_the_logits(attribution_case):
    model, cache, logits, bias_logits = attribution_case
    stacks = [
        cache.apply_ln_to_stack(cache.decompose_resid(), layer=-1),
        cache.decompose_resid(apply_ln=True),
        cache.stack_head_results(apply_ln=True, incl_remainder=True),
        cache.stack_neuron_results(-1, apply_ln=True, incl_remainder=True),
        cache.get_full_resid_decomposition(apply_ln=True),
    ]
    for stack in stacks:
        assert_close(stack.sum(0)[0] @ model.W_U, logits - bias_logits)
    direction = model.tokens_to_residual_directions(TOKEN)
    projected = cache.get_full_resid_decomposition(apply_ln=True, project_output_onto=direction)
    assert_close(projected.sum(0)[0], (logits - bias_logits)[:, TOKEN])


def test_logit_attrs_sum_to_the_logit_difference(attribution_case):
    model, cache, logits, bias_logits = attribution_case
    correct, incorrect = model.to_single_token(" the"), model.to_single_token(" a")
    expected = (logits - bias_logits)[:, correct] - (logits - bias_logits)[:, incorrect]
    generated = model.generate(TEXT, 1, do_sample=False, return_cache=True)[1]
    for source in (cache, cache.apply_slice_to_batch_dim([0]), generated):
        attributions = source.logit_attrs(source.decompose_resid(), " the", incorrect_tokens=" a")
        assert_close(attributions.sum(0)[0, : len(expected)], expected)


def test_final_norm_weight_is_not_applied_at_inner_layers(attribution_case):
    _, cache, _, _ = attribution_case
    actual = cache.decompose_resid(layer=1, apply_ln=True).sum(0)
    assert_close(actual, cache["blocks.1.ln1.hook_normalized"])
