import math

import numpy as np
import pytest
import torch

import interp_audit as ia
from interp_audit.hooks.bridge_adapter import find_user_hooks
from interp_audit.hooks.readouts import entropy
from tests.helpers.model_factory import HEADS, LAYERS, create_model, encode_text, wrap_model
from tests.helpers.reference_forward import (
    compute_delta_k,
    compute_entropy,
    compute_logits,
    create_patch_edit,
)

# Token counts differ; the edit is in the first word, in the last, and no whitespace edit at all.
PAIRS = [
    ("the cat sat down on it", "thecat sat down on it"),
    ("Then the dog ran off", "Then the dog ranoff"),
    ("It is a naïve café 😀 here", "It is a naïvecafé 😀 here"),
    ("Then the dog ran off", "Then the mayor ran off"),
]


def find_edit_position(a, b):
    """Return the negative index of the last edited token of the id sequences `a` and `b`."""
    a, b = list(a), list(b)
    while min(len(a), len(b)) > 1 and a[0] == b[0]:
        del a[0], b[0]
    position = -1
    while min(len(a), len(b)) > 1 and a.pop() == b.pop():
        position -= 1
    return position


def compute_reference_sweep(reference_model, pair, site, mode, edits=()):
    """Return delta_k of `pair` from one forward pass of `reference_model` per patch."""
    a, b = map(encode_text, pair)

    def sweep_positions(layer, head):
        first = -1 if mode == "last" else find_edit_position(a, b)
        positions = range(first, 0) if mode == "each" else [first]
        delta_k = [
            compute_delta_k(reference_model, a, b, site, layer, head, p, edits) for p in positions
        ]
        return delta_k if mode == "each" else delta_k[0]

    def sweep_heads(layer):
        return [sweep_positions(layer, head) for head in range(HEADS)]

    return [sweep_heads(i) if site == "head" else sweep_positions(i, None) for i in range(LAYERS)]


@pytest.mark.parametrize("mode", ["edit", "last", "each"])
@pytest.mark.parametrize("site", ["resid", "attn", "mlp", "head"])
def test_every_patch_matches_reference_hooks(any_family, site, mode):
    reference_model, model = any_family
    result = ia.patch(model, pairs=PAIRS, site=site, positions=mode)
    for pair, actual in zip(PAIRS, result.pairs, strict=True):
        expected = compute_reference_sweep(reference_model, pair, site, mode)
        np.testing.assert_allclose(actual.delta_k, expected, atol=2e-5, rtol=0, strict=True)
        before, after = (
            compute_entropy(compute_logits(reference_model, encode_text(text))[-1]).item()
            for text in pair
        )
        assert actual.k == pytest.approx(math.log(2) - (after - before), abs=2e-5)
    assert max(np.abs(pair.delta_k).max() for pair in result.pairs) > 2e-3


def test_patches_match_nnsight():
    import nnsight

    reference_model = create_model("llama")
    [actual] = ia.patch(wrap_model(reference_model), pairs=PAIRS[:1]).pairs
    traced = nnsight.NNsight(reference_model)
    original, modified = (torch.tensor([encode_text(text)]) for text in PAIRS[0])
    position = find_edit_position(*map(encode_text, PAIRS[0]))
    for layer, block in enumerate(traced.model.layers):
        with traced.trace(modified):
            source_activation = block.output[:, position].save()
        with traced.trace(original):
            block.output[:, position] = source_activation
            patched = traced.output.logits[0, -1].save()
        expected = compute_entropy(reference_model(original).logits[0, -1]) - compute_entropy(
            patched
        )
        assert actual.delta_k[layer] == pytest.approx(expected.item(), abs=2e-5)


def test_patching_last_layer_at_last_token_recovers_total_effect(any_family):
    result = ia.patch(any_family[1], pairs=PAIRS, positions="last")
    for pair in result.pairs:
        assert pair.delta_k[-1] == pytest.approx(pair.k - math.log(2), abs=1e-5)
    assert result.layers[-1].recovery == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("site", ["resid", "attn", "mlp", "head"])
def test_patching_a_run_into_itself_changes_nothing(model, site):
    """The sweep skips such patches, so they are run on the engine."""
    original, modified = map(encode_text, PAIRS[0])
    # A different prompt whose prefix has the original's activations.
    extended = (*original, modified[-1])
    heads = range(HEADS) if site == "head" else [None]
    sites = [ia.Site(site, layer, head) for layer in range(LAYERS) for head in heads]
    last_position = len(original) - 1

    def compute_patched_entropies(source_ids, source_position):
        patches = [ia.Replace(entry, -1, source_ids, source_position) for entry in sites]
        runs = [ia.Run(original, replace=(patch,)) for patch in patches]
        return model.engine.read(runs, entropy)

    unpatched = model.engine.read([ia.Run(original)], entropy)
    for source_ids in (original, extended):
        assert (compute_patched_entropies(source_ids, last_position) - unpatched).abs().max() < 1e-5
    assert (compute_patched_entropies(modified, 1) - unpatched).abs().max() > 1e-3


@pytest.mark.parametrize("site", ["resid", "attn", "mlp", "head"])
def test_identical_texts_have_zero_effect_and_no_recovery(model, site):
    result = ia.patch(model, pairs=[(a, a) for a, _ in PAIRS], site=site, positions="each")
    assert max(np.abs(pair.delta_k).max() for pair in result.pairs) == 0
    assert [layer.recovery for layer in result.layers] == [None] * 3
    assert "no effect to recover" in str(result)


def test_attached_scale_applies_to_both_runs_and_stays_attached(reference_model, model):
    gates = torch.linspace(-0.5, 0.5, 32)
    edits = [("resid", 1, lambda x: x * gates.exp())]
    with model.attached(ia.Scale(ia.Site("resid", 1), gates)):
        assert find_user_hooks(model.network.modules) == []
        result = ia.patch(model, pairs=PAIRS[:1], positions="each")
        logits, _ = model.run_with_cache(PAIRS[0][0])
    expected = compute_reference_sweep(reference_model, PAIRS[0], "resid", "each", edits)
    np.testing.assert_allclose(result.pairs[0].delta_k, expected, atol=2e-5)
    np.testing.assert_allclose(
        logits[0], compute_logits(reference_model, encode_text(PAIRS[0][0]), edits), atol=1e-4
    )
    assert result.provenance.models[model.name].attached == ["blocks.1.hook_resid_post: Scale"]


def test_baseline_patches_same_layer_from_unrelated_text(reference_model, model, monkeypatch):
    unrelated_text = "Salt melts ice."
    monkeypatch.setattr(
        "interp_audit.patching.activation.sweep.read_sentences",
        lambda _: [*PAIRS[0], unrelated_text],
    )
    original, unrelated_ids = encode_text(PAIRS[0][0]), encode_text(unrelated_text)
    before = compute_entropy(compute_logits(reference_model, original)[-1])

    def compute_reference_curve(position):
        patches = [
            create_patch_edit(reference_model, "resid", i, None, -1, unrelated_ids, position)
            for i in range(3)
        ]
        return [
            (before - compute_entropy(compute_logits(reference_model, original, [p])[-1])).item()
            for p in patches
        ]

    for seed in range(5):
        result = ia.patch(model, pairs=[PAIRS[0], PAIRS[0][::-1]], positions="last", seed=seed)
        actual = pytest.approx(result.pairs[0].control_delta_k, abs=2e-5)
        assert (
            sum(
                compute_reference_curve(position) == actual
                for position in range(1, len(unrelated_ids))
            )
            == 1
        )


def test_baselines_are_seeded_averaged_and_optional(model):
    def compute_baseline(**options):
        return ia.patch(model, pairs=PAIRS[:1], **options).pairs[0].control_delta_k

    assert (
        compute_baseline()
        == compute_baseline()
        != compute_baseline(seed=1)
        == compute_baseline(seed=np.int64(1))
    )
    assert [delta_k[0] for delta_k in compute_baseline(positions="each")] == pytest.approx(
        compute_baseline(), abs=1e-5
    )
    assert compute_baseline(controls=0) is None
    single_baselines, averaged_baselines = (
        [compute_baseline(controls=count, seed=seed)[0] for seed in range(12)] for count in (1, 16)
    )
    assert np.std(averaged_baselines) < np.std(single_baselines) / 2


def test_recovery_equals_regression_through_origin(model):
    result = ia.patch(model, n=12, site="head")
    total_effects = np.array([[pair.k - math.log(2)] for pair in result.pairs])
    for row in result.heads:
        delta_k, control = (
            [getattr(pair, name)[row.layer][row.head] for pair in result.pairs]
            for name in ("delta_k", "control_delta_k")
        )
        assert row.recovery == pytest.approx(np.linalg.lstsq(total_effects, delta_k)[0][0])
        assert row.control_recovery == pytest.approx(np.linalg.lstsq(total_effects, control)[0][0])
        assert row.excess_recovery == pytest.approx(row.recovery - row.control_recovery)
        assert row.delta_k == pytest.approx(np.mean(delta_k))
    first = [row.recovery for row in result.heads if row.layer == 0]
    assert result.layers[0].recovery == pytest.approx(np.mean(first))


def test_edited_span_is_reported(model):
    [pair] = ia.patch(model, pairs=[("on the cat sat", "on thecat sat")], positions="each").pairs
    assert "".join(pair.original_span).replace(" ", "") == "".join(pair.modified_span)
    assert pair.original_span[0].startswith(" c")
    assert "".join(pair.tokens).endswith(" sat")
    assert pair.tokens[0] == pair.original_span[-1]
