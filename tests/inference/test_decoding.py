from collections import Counter

import pytest
import torch

import interp_audit as ia
from interp_audit.hooks.engine import kv_cache
from interp_audit.inference import decoding
from interp_audit.inference.decoding import Sampler, generate_tokens
from tests.helpers.controller_factory import (
    create_random_gates,
    read_dense_gates,
    write_controller_file,
)
from tests.helpers.model_factory import (
    LAYERS,
    create_model,
    encode_text,
    wrap_model,
    wrap_with_chat_template,
)
from tests.helpers.reference_forward import compute_logits, create_gate_edits

PROMPTS = [
    encode_text(text) for text in ["", "The cat sat down on the old mat", "A dog", "Then he"]
]


def decode_greedily(reference_model, ids, count, edits=()):
    """Return `count` greedy tokens after `ids`, computed without a KV cache."""
    ids = list(ids)
    for _ in range(count):
        ids.append(compute_logits(reference_model, ids, edits)[-1].argmax().item())
    return ids[-count:]


def test_batched_decoding_with_gates_matches_uncached_reference(any_family, monkeypatch):
    reference_model, model = any_family
    monkeypatch.setattr(kv_cache, "_PREFILL_CHUNK_SIZE", 16)
    gates = torch.randn(LAYERS, 32, generator=torch.Generator().manual_seed(0)) / 2
    expected = [
        decode_greedily(reference_model, ids, 12, create_gate_edits(gates)) for ids in PROMPTS
    ]
    stop_prefixes = [
        expected[0][:3],
        expected[2][:6],
    ]  # so that rows leave the batch at different times
    expected = [
        next((stop for stop in stop_prefixes if ids[: len(stop)] == stop), ids) for ids in expected
    ]
    with model.attached(*(ia.Scale(ia.Site("resid", i), row) for i, row in enumerate(gates))):
        assert (
            generate_tokens(model.engine, PROMPTS, 12, stop_prefixes.__contains__, Sampler())
            == expected
        )


def test_each_row_stops_at_context_length(any_family):
    reference_model, model = any_family
    prompts = [tuple(range(157)), PROMPTS[2], *PROMPTS]
    actual = generate_tokens(model.engine, prompts, 8, lambda ids: False, Sampler())
    assert actual[:2] == [
        decode_greedily(reference_model, prompts[0], 3),
        decode_greedily(reference_model, prompts[1], 8),
    ]


@pytest.mark.parametrize("correct_count", [0, 2, 9])
def test_draft_tokens_save_passes_without_changing_output(any_family, monkeypatch, correct_count):
    reference_model, model = any_family
    prompt = PROMPTS[1]
    expected = decode_greedily(reference_model, prompt, 20)
    pass_offsets = []

    def propose_draft(tokens):
        offset = len(tokens) - len(prompt)
        pass_offsets.append(offset)
        draft = expected[offset : offset + 6]
        return draft[:correct_count] + [token + 1 for token in draft[correct_count:]]

    monkeypatch.setattr(decoding, "propose_draft_tokens", propose_draft)
    assert generate_tokens(model.engine, [prompt], 20, lambda ids: False, Sampler()) == [expected]
    assert pass_offsets == list(range(0, 20, 1 + min(correct_count, 6)))


def test_draft_continues_longest_suffix_match():
    assert decoding.propose_draft_tokens([1, 2, 3, 4, 5, 9, 3, 7, 2, 3]) == [4, 5, 9]
    assert decoding.propose_draft_tokens([7, 8, 7, 8, 7]) == [8, 7, 8, 7, 8]
    assert decoding.propose_draft_tokens([1, 2, 3, 2]) == decoding.propose_draft_tokens([1]) == []


def test_user_hook_receives_full_sequences(reference_model, model):
    def scale_odd_positions(x, hook=None):
        return x * (1 + torch.arange(x.shape[1])[:, None] % 2)

    with model.hooks([("blocks.0.hook_resid_post", scale_odd_positions)]):
        actual = generate_tokens(model.engine, PROMPTS, 5, lambda ids: False, Sampler())
    assert actual == [
        decode_greedily(reference_model, ids, 5, [("resid", 0, scale_odd_positions)])
        for ids in PROMPTS
    ]


def test_sampler_applies_temperature_and_top_p():
    log_probs = torch.tensor([0.1, 0.5, 0.3, 0.1]).log().expand(4000, -1)
    counts = Counter(Sampler(0.5, 0.9, torch.Generator().manual_seed(0))(log_probs).tolist())
    assert set(counts) == {1, 2} and counts[1] / 4000 == pytest.approx(25 / 34, abs=0.03)


def test_seeded_sample_takes_one_multinomial_draw_per_token(reference_model, model):
    generator = torch.Generator().manual_seed(5)
    expected = list(PROMPTS[0])
    sampler = Sampler(1, 1, generator.clone_state())
    for _ in range(8):
        probabilities, order = (
            compute_logits(reference_model, expected)[-1].double().softmax(-1).sort(descending=True)
        )
        expected.append(int(order[probabilities.multinomial(1, generator=generator)]))
    [actual] = generate_tokens(model.engine, PROMPTS[:1], 8, lambda ids: False, sampler)
    assert actual == expected[-8:]


def test_equal_prompts_get_independent_samples(model):
    sampler = Sampler(1, 1, torch.Generator().manual_seed(0))
    samples = generate_tokens(model.engine, PROMPTS[:1] * 4, 6, lambda ids: False, sampler)
    assert len(set(map(tuple, samples))) == 4


def test_generate_applies_controller_and_chat_template(reference_model):
    model = wrap_with_chat_template(reference_model)
    controller_path = write_controller_file("c.pt", create_random_gates(0, 90, 2), 2)
    prompt = encode_text("[system] Be brief\n[user] Hi\n[assistant]")
    expected = decode_greedily(
        reference_model, prompt, 8, create_gate_edits(read_dense_gates(controller_path))
    )
    result = ia.generate(
        model, "Hi", system="Be brief", controller=controller_path, max_new_tokens=8
    )
    assert expected != decode_greedily(reference_model, prompt, 8)
    assert (result.text, result.stopped) == (model.to_string(expected), "max_new_tokens")
    assert not model.attachments()


def test_generate_stops_at_end_token_and_is_reproducible():
    reference_model = create_model("llama")
    expected = decode_greedily(reference_model, encode_text("The cat"), 4)
    reference_model.generation_config.eos_token_id = [0, expected[3]]
    model = wrap_model(reference_model)
    result = ia.generate(model, "The cat")
    assert (result.text, result.stopped) == (model.to_string(expected[:3]), "end")
    texts = [
        ia.generate(model, "A", temperature=1, seed=seed, max_new_tokens=9).text
        for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]
    assert str(result.model_copy(update={"text": "a\n\tb\x1b[2J"})) == "a\n\tb\\x1b[2J"
