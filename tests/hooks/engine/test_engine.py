import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import interp_audit as ia
from interp_audit import Capture, Replace, Run, Scale, Site
from interp_audit.hooks.bridge_adapter import find_user_hooks
from interp_audit.hooks.engine import core as engine_module
from interp_audit.hooks.engine.prefix_tree import PrefixTree
from interp_audit.hooks.interventions import SITE_HOOKS
from interp_audit.hooks.readouts import entropy, log_probability
from tests.helpers.device_profiles import override_cpu_profile
from tests.helpers.model_factory import HEADS, LAYERS, create_model, encode_text, wrap_model
from tests.helpers.reference_forward import capture_activation, compute_logits, create_patch_edit

TEXT = encode_text("The ferry leaves the northern pier every morning.")
TOLERANCE = {"atol": 2e-4, "rtol": 0}

# Few symbols, so that prefixes are often shared.
sequences = st.lists(st.integers(0, 2), min_size=1, max_size=14).map(tuple)


@st.composite
def run_lists(draw):
    pool = st.sampled_from(draw(st.lists(sequences, min_size=1, max_size=5)))

    def draw_position(tokens):
        return draw(st.integers(-len(tokens), len(tokens) - 1))

    def draw_patch(tokens):
        kind, donor = draw(st.sampled_from(["resid", "attn", "mlp", "head"])), draw(pool)
        head = draw(st.integers(0, HEADS - 1)) if kind == "head" else None
        site = Site(kind, draw(st.integers(0, LAYERS - 1)), head)
        return Replace(site, draw_position(tokens), donor, draw_position(donor))

    def draw_run(tokens):
        reads = tuple(draw_position(tokens) for _ in range(draw(st.integers(1, 2))))
        return Run(tokens, reads, tuple(draw_patch(tokens) for _ in range(draw(st.integers(0, 3)))))

    return [draw_run(tokens) for tokens in draw(st.lists(pool, min_size=1, max_size=12))]


def create_edits(reference_model, run):
    return [
        create_patch_edit(
            reference_model, *dataclasses.astuple(r.site), r.position, r.donor, r.donor_position
        )
        for r in run.replace
    ]


def compute_expected_log_probs(reference_model, runs):
    rows = [
        compute_logits(reference_model, run.tokens, create_edits(reference_model, run))[
            list(run.read)
        ]
        for run in runs
    ]
    return torch.cat(rows).log_softmax(-1)


@settings(max_examples=25)
@given(runs=run_lists(), memory=st.sampled_from([None, 1, 100_000]))
def test_runs_match_transformers_for_any_memory_budget(any_family, runs, memory):
    reference_model, model = any_family
    engine = dataclasses.replace(model.engine, memory=memory)
    assert_close(
        engine.read(runs, lambda log_probs: log_probs),
        compute_expected_log_probs(reference_model, runs),
        **TOLERANCE,
    )


@settings(max_examples=10)
@given(
    runs=run_lists(),
    kind=st.sampled_from(["resid", "attn", "mlp", "head"]),
    layer=st.integers(0, LAYERS - 1),
)
def test_captures_include_patches(any_family, runs, kind, layer):
    reference_model, model = any_family
    rows = [
        capture_activation(
            reference_model, r.tokens, kind, layer, create_edits(reference_model, r)
        )[list(r.read)]
        for r in runs
    ]
    assert_close(model.engine.capture(runs, Site(kind, layer)), torch.cat(rows), **TOLERANCE)


@pytest.mark.parametrize("kind", ["resid", "attn", "mlp", "head"])
def test_patching_a_run_into_itself_changes_nothing(any_family, kind):
    patches = [Replace(Site(kind, layer), 4, TEXT, 4) for layer in range(LAYERS)]
    runs = [Run(TEXT), *(Run(TEXT, replace=(patch,)) for patch in patches)]
    log_probs = any_family[1].engine.read(runs, lambda log_probs: log_probs)
    assert_close(log_probs, log_probs[:1].expand_as(log_probs), atol=2e-5, rtol=0)


def test_sequences_of_mixed_lengths_match_transformers(any_family):
    reference_model, model = any_family
    generator = torch.Generator().manual_seed(0)
    texts = [torch.randint(600, (n,), generator=generator).tolist() for n in (160, 3, 70, 1, 33)]
    runs = [Run(tuple(text), tuple(range(len(text)))) for text in texts]
    assert_close(
        model.engine.read(runs, lambda log_probs: log_probs),
        compute_expected_log_probs(reference_model, runs),
        **TOLERANCE,
    )


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen2", "gemma2"])
def test_patches_in_long_sequences_match_transformers(family):
    reference_model = create_model(family, max_position_embeddings=400)
    text, donor = torch.randint(600, (2, 300), generator=torch.Generator().manual_seed(0)).tolist()
    patches = [(Site("head", 0, 1), 20), (Site("resid", 0), 297), (Site("mlp", 1), 296)]
    runs = [Run(tuple(text), (21, -1), (Replace(*patch, tuple(donor), 150),)) for patch in patches]
    actual = wrap_model(reference_model).engine.read(runs, lambda log_probs: log_probs)
    assert_close(actual, compute_expected_log_probs(reference_model, runs), **TOLERANCE)


@pytest.mark.parametrize("kind", list(SITE_HOOKS))
def test_scale_at_any_site_matches_the_bridge(any_family, kind):
    _, model = any_family
    run, site = Run(TEXT, tuple(range(len(TEXT)))), Site(kind, 1)
    gates = torch.linspace(-0.5, 0.5, model.engine.capture([run], site).shape[1])
    baseline = model(torch.tensor(TEXT))
    with model.attached(Scale(site, gates)):
        expected, actual = (
            model(torch.tensor(TEXT)),
            model.engine.read([run], lambda log_probs: log_probs),
        )
    assert_close(actual, expected[0].log_softmax(-1), **TOLERANCE)
    assert (expected - baseline).abs().max() > 0.01


def test_streamed_activations_match_run_with_cache(any_family):
    _, model = any_family
    texts = [TEXT, TEXT[:6], encode_text("Copper turns green.")]
    sites = [Site(kind, 1) for kind in SITE_HOOKS]
    engine = dataclasses.replace(model.engine, memory=1)
    runs = (Run(text, tuple(range(len(text)))) for text in texts)
    batches = list(engine.stream(runs, [Capture(site) for site in sites]))
    caches = [model.run_with_cache(torch.tensor(text))[1] for text in texts]
    assert len(batches) == 3
    for site in sites:
        expected = torch.cat([cache[site.hook_name][0].flatten(1) for cache in caches])
        streamed = sum(batch.captured[site].T @ batch.captured[site] for batch in batches)
        assert_close(streamed, expected.T @ expected, atol=1e-2, rtol=1e-4)


def test_log_gate_gradients_match_autograd(any_family):
    reference_model, model = any_family
    texts = [TEXT, (*TEXT[:5], 7, 8, 9)]
    gates = (torch.randn(32, generator=torch.Generator().manual_seed(0)) / 10).requires_grad_()
    loss = sum(
        torch.nn.functional.cross_entropy(
            compute_logits(reference_model, text, [("resid", 0, lambda x: x * gates.exp())])[:-1],
            torch.tensor(text[1:]),
            reduction="sum",
        )
        for text in texts
    )
    [expected] = torch.autograd.grad(loss, gates)
    engine, targets = model.engine, torch.tensor([t for text in texts for t in text[1:]])
    runs = [Run(text[:-1], tuple(range(len(text) - 1))) for text in texts]
    with model.attached(Scale(Site("resid", 0), gates)):
        for batch in engine.stream(runs, grad=True):
            states = batch.captured[engine.final]
            (-engine.unembed(states, log_probability, targets[batch.reads]).sum()).backward()
        assert not engine.read(runs, entropy).requires_grad
    assert_close(gates.grad, expected, atol=1e-3, rtol=1e-3)


def test_result_order_is_preserved_across_chunks(reference_model, model, monkeypatch):
    monkeypatch.setattr(engine_module, "_SORT_CHUNK_SIZE", 3)
    override_cpu_profile(monkeypatch, logit_chunk_size=3 * 600, readout_chunk_size=2 * 600)
    runs = [Run((0, 9 - i, i), (2, 1)) for i in range(8)]
    targets = torch.arange(16)
    expected = compute_expected_log_probs(reference_model, runs)[range(16), targets]
    assert_close(model.engine.read(iter(runs), log_probability, targets), expected, **TOLERANCE)


def test_patched_nodes_are_active_only_above_the_patch():
    original, modified = (0, 1, 2, 3, 4, 5), (0, 1, 9, 4, 5)
    tree = PrefixTree([Run(original, replace=(Replace(Site("resid", 1), -2, modified, -3),))])
    # The original's six tokens and one of the source prompt; then two more, above the patch.
    assert [(tree.first_active_layer <= layer).sum() for layer in range(3)] == [7, 7, 9]


def test_batches_do_not_grow_with_the_number_of_runs(model):
    def compute_max_run_count(count):
        runs = (Run((0, i % 500, i // 500, 1, 2, 3, 4, 5)) for i in range(count))
        engine = dataclasses.replace(model.engine, memory=2**20)
        return max(batch.run_count for batch in engine.stream(runs))

    assert compute_max_run_count(1000) <= 1.25 * compute_max_run_count(100) < 100


def test_position_dependent_hook_receives_full_sequences(reference_model, model):
    def increment_last_position(x, hook=None):
        return torch.cat([x[:, :-1], x[:, -1:] + 1], 1)

    donor = encode_text("The ferry left.")
    run = Run(TEXT, replace=(Replace(Site("resid", 1), 3, donor, -1),))
    edits = [("resid", 0, increment_last_position)]
    patch = create_patch_edit(reference_model, "resid", 1, None, 3, donor, -1, edits)
    expected = compute_logits(reference_model, TEXT, [*edits, patch])[-1:].log_softmax(-1)
    with model.hooks([("blocks.0.hook_resid_post", increment_last_position)]):
        assert_close(model.engine.read([run], lambda log_probs: log_probs), expected, **TOLERANCE)
    with model.blocks[0].register_forward_hook(
        lambda module, inputs, output: increment_last_position(output)
    ):
        assert_close(model.engine.read([run], lambda log_probs: log_probs), expected, **TOLERANCE)
    assert find_user_hooks(model.network.modules) == []


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (Run(()), "1 to 160 tokens"),
        (Run((1,) * 161), "1 to 160 tokens"),
        (Run((600,)), "between 0 and 599"),
        (Run((1, 2), read=(2,)), "Position 2 is out of range"),
        (Run((1, 2), read=()), "at least one"),
        (Run((1,), replace=(Replace(Site("resid", 3), 0, (1,), 0),)), "3 layers"),
        (Run((1,), replace=(Replace(Site("head", 0, 4), 0, (1,), 0),)), "4 heads"),
        (Run((1,), replace=(Replace(Site("k", 0), 0, (1,), 0),)), "can be replaced"),
        (Run((1,), replace=(Replace(Site("mlp", 0), 0, (1,), -2),)), "Position -2 is out of range"),
    ],
)
def test_invalid_runs_are_rejected(model, run, message):
    with pytest.raises(ia.InputError, match=message):
        model.engine.read([run], entropy)


def test_sequence_that_exceeds_free_memory_is_rejected(model, monkeypatch):
    monkeypatch.setattr("interp_audit.hooks.engine.batching.get_free_memory", lambda device: 10_000)
    with pytest.raises(ia.InputError, match="160 tokens needs"):
        model.engine.read([Run((1,) * 160)], entropy)


def test_overflow_error_names_the_dtype(reference_model):
    model = wrap_model(reference_model, dtype="float16")
    with (
        model.attached(Scale(Site("resid", 0), torch.full((32,), 15.0))),
        pytest.raises(ia.InputError, match=r"non-finite value in float16.*float32"),
    ):
        model.engine.read([Run(TEXT)], entropy)


def test_small_log_gate_has_an_effect_in_bfloat16():
    activations = torch.linspace(1, 2, 128).bfloat16()
    scaled = Scale(Site("resid", 0), torch.full((128,), 0.002))(None, None, activations)
    assert scaled.equal((activations.double() * 1.002002).bfloat16())
    assert not scaled.equal(activations)
