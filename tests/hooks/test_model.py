import pytest
import torch
from torch.testing import assert_close

import interp_audit as ia
from interp_audit.hooks.bridge_adapter import find_user_hooks
from tests.helpers.model_factory import create_model, encode_text, get_tokenizer, wrap_model
from tests.helpers.reference_forward import capture_activation, compute_entropy, compute_logits

TEXT = "The ferry leaves the northern pier every morning."
IDS = encode_text(TEXT)
TOLERANCE = {"atol": 1e-4, "rtol": 0}


def test_logits_match_transformers(any_family):
    reference_model, model = any_family
    logits = model(TEXT)
    assert_close(logits[0], compute_logits(reference_model, IDS), **TOLERANCE)
    assert not logits.requires_grad


def test_padding_does_not_change_logits(any_family):
    reference_model, model = any_family
    short = "Rain</s> fell"  # a real EOS, which is also the padding
    assert encode_text(short).count(0) == 2
    logits = model([short, TEXT])[0, : len(encode_text(short))]
    assert_close(logits, compute_logits(reference_model, encode_text(short)), **TOLERANCE)


def test_greedy_generation_matches_transformers(any_family):
    reference_model, model = any_family
    expected = list(IDS)
    for _ in range(6):
        expected.append(compute_logits(reference_model, expected)[-1].argmax().item())
    assert model.generate(torch.tensor([IDS]), 6, do_sample=False)[0].tolist() == expected
    assert model.generate(TEXT, 6, do_sample=False) == get_tokenizer().decode(expected[1:])


@pytest.mark.parametrize("adds_bos", [False, True])
def test_tokenization_adds_exactly_one_start_token(reference_model, adds_bos):
    model = ia.HookedTransformer.from_pretrained(reference_model, tokenizer=get_tokenizer(adds_bos))
    start = "<s>" if adds_bos else "</s>"
    expected = [[int(adds_bos), *IDS[1:]]]
    assert model.to_tokens(TEXT).tolist() == model.to_tokens(start + TEXT).tolist() == expected
    assert "".join(model.to_str_tokens(TEXT)) == start + TEXT


def test_text_longer_than_context_is_rejected(model):
    with pytest.raises(ia.InputError, match=r"'Long long.*context length of .* is 160"):
        model("Long " + "long " * 200)


def test_run_with_cache_accepts_glob_patterns(any_family):
    reference_model, model = any_family
    _, cache = model.run_with_cache(
        TEXT, names_filter=["blocks.*.hook_resid_post", "*1.hook_mlp_out"]
    )
    assert_close(
        cache["resid_post", 2][0], capture_activation(reference_model, IDS, "resid", 2), **TOLERANCE
    )
    assert_close(
        cache["mlp_out", 1][0], capture_activation(reference_model, IDS, "mlp", 1), **TOLERANCE
    )
    assert "blocks.0.hook_mlp_out" not in cache.cache_dict


def edit_in_place(x, hook):
    x[:, 2] = 0.5


def return_edited_copy(x, hook=None):
    return x.index_fill(1, torch.tensor(2), 0.5)


@pytest.mark.parametrize(
    "hook", [edit_in_place, return_edited_copy, lambda x, hook: return_edited_copy(x).double()]
)
def test_in_place_and_returned_edits_are_equivalent(any_family, hook):
    reference_model, model = any_family
    actual = model.run_with_hooks(TEXT, fwd_hooks=[("blocks.1.hook_attn_out", hook)])
    assert_close(
        actual[0],
        compute_logits(reference_model, IDS, [("attn", 1, return_edited_copy)]),
        **TOLERANCE,
    )


def test_in_place_edit_does_not_affect_skip_connection(model):
    edited, replaced = (
        model.run_with_hooks(TEXT, [("blocks.1.ln1.hook_in", hook)])
        for hook in (edit_in_place, return_edited_copy)
    )
    assert edited.equal(replaced)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "gpt_neox"])
@pytest.mark.parametrize("hook", [edit_in_place, return_edited_copy])
def test_resid_mid_hook_edits_the_residual_stream(family, hook):
    sequential = {"use_parallel_residual": False} if family == "gpt_neox" else {}
    reference_model = create_model(family, **sequential)
    block_input = capture_activation(reference_model, IDS, "resid", 0)
    expected = compute_logits(
        reference_model,
        IDS,
        [("attn", 1, lambda x: return_edited_copy(block_input + x) - block_input)],
    )
    actual = wrap_model(reference_model).run_with_hooks(TEXT, [("blocks.1.hook_resid_mid", hook)])
    assert_close(actual[0], expected, **TOLERANCE)


def test_hook_receives_the_requested_alias(model):
    received = []
    model.run_with_hooks(
        TEXT, [("*.attn.hook_z", lambda x, hook: received.append((hook.name, x.shape[2])))]
    )
    assert received == [(f"blocks.{layer}.attn.hook_z", 4) for layer in range(3)]


@pytest.mark.filterwarnings("ignore:Backward hooks on hook_scale")
@pytest.mark.parametrize(("name", "site"), [("resid_post", "resid"), ("resid_mid", "attn")])
def test_backward_hooks_receive_the_gradient(reference_model, model, name, site):
    shift = torch.zeros(len(IDS), 32, requires_grad=True)
    received = []
    loss = compute_logits(reference_model, IDS, [(site, 1, lambda x: x + shift)])[-1, 5]
    with model.hooks(bwd_hooks=[(f"blocks.1.hook_{name}", lambda g, hook: received.append(g))]):
        model(TEXT)[0, -1, 5].backward()
    assert_close(received[0][0], torch.autograd.grad(loss, shift)[0], **TOLERANCE)
    _, cache = model.run_with_cache(TEXT, return_type="loss", incl_bwd=True)
    assert cache["blocks.1.hook_resid_post_grad"].abs().max() > 0
    assert not model(TEXT).requires_grad


def test_resid_mid_edit_is_equal_through_nnsight_and_add_hook(reference_model):
    model = wrap_model(reference_model)
    expected = model.run_with_hooks(TEXT, [("blocks.1.hook_resid_mid", return_edited_copy)])
    with model.trace(TEXT):
        point = model.blocks[1].hook_resid_mid
        point.output = return_edited_copy(point.output)
        traced = model.output.save()
    model.blocks[1].hook_resid_mid.add_hook(return_edited_copy)
    assert traced.equal(expected) and model(TEXT).equal(expected)
    model.reset_hooks()
    assert not model.attachments()


def test_token_conversion_methods_are_consistent(model):
    assert model.to_tokens(TEXT, prepend_bos=False).tolist() == [list(IDS[1:])]
    assert model.to_str_tokens(model.to_tokens(TEXT)) == model.to_str_tokens(TEXT)
    assert model(list(IDS[1:])).equal(model(TEXT, prepend_bos=False))
    with pytest.raises(ia.InputError, match="expected 1"):
        model.to_single_token(TEXT)


def test_hook_after_last_block_is_rejected_in_analyses(model):
    model.add_hook("ln_final.hook_out", return_edited_copy)
    with pytest.raises(ia.InputError, match=r"Move it to blocks\.2\.hook_resid_post"):
        ia.robustness(model, n=2)


def test_hook_points_does_not_count_as_forward_pass(model):
    with model.hooks([("blocks.1.hook_mlp_out", return_edited_copy)]):
        assert [row["attached"] for row in model.hook_points("*1.hook_mlp_out")] == [
            "return_edited_copy"
        ]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_hooks_are_removed_after_an_exception(any_family, error):
    _, model = any_family
    baseline = model(TEXT)

    def raise_error(x, hook):
        raise error

    hooks = [
        ("blocks.0.hook_resid_post", return_edited_copy),
        ("blocks.1.mlp.hook_post", raise_error),
    ]
    with pytest.raises(error):
        model.run_with_hooks(TEXT, hooks)
    with pytest.raises(error), model.hooks(hooks):
        ia.patch(model, n=1, site="mlp")
    assert model(TEXT).equal(baseline)
    assert not model.attachments()


@pytest.mark.parametrize(
    ("hook", "options", "message"),
    [
        (
            ("blocks.1.hook_resid_pots", return_edited_copy),
            {},
            "Did you mean blocks.1.hook_resid_post",
        ),
        (("blocks.1.attn.hook_result", return_edited_copy), {}, r"set_use_attn_result\(True\)"),
        (("blocks.2.hook_mlp_out", return_edited_copy), {"stop_at_layer": 1}, "never fired"),
        (("blocks.1.hook_mlp_out", lambda x, hook: x[0]), {}, "a tensor of shape"),
    ],
)
def test_invalid_hook_raises_input_error(model, hook, options, message):
    with pytest.raises(ia.InputError, match=message):
        model.run_with_hooks(TEXT, [hook], **options)


def test_hook_points_lists_shapes_and_attachments(model):
    def raise_if_called(x, hook):
        raise AssertionError("listing must not run users' hooks")

    model.add_hook("blocks.1.attn.hook_z", raise_if_called)
    with model.attached(ia.Scale(ia.Site("resid", 1), torch.zeros(32))):
        rows = {row["name"]: row for row in model.hook_points("blocks.1.*")}
    assert rows["blocks.1.attn.hook_pattern"]["shape"] == "[batch, 4, pos, pos]"
    assert rows["blocks.1.attn.hook_k"]["shape"] == "[batch, pos, 2, 8]"
    assert rows["blocks.1.attn.hook_z"]["attached"] == "raise_if_called"
    assert rows["blocks.1.hook_resid_post"]["attached"] == "Scale"
    assert all(name.startswith("blocks.1.") for name in rows)
    assert list(model.attachments()) == [
        {"name": "blocks.1.attn.hook_z", "attached": "raise_if_called"}
    ]
    model.reset_hooks()
    assert not model.attachments()


def test_logit_lens_last_layer_matches_model_prediction(any_family):
    reference_model, model = any_family
    rows, logits = (
        model.logit_lens(TEXT, position=3).rows,
        compute_logits(reference_model, IDS)[3],
    )
    assert len(rows) == 3
    assert rows[-1]["entropy"] == pytest.approx(compute_entropy(logits).item(), abs=1e-4)
    assert rows[-1]["top 1"].startswith(repr(get_tokenizer().decode([logits.argmax()])))


def test_nnsight_traces_and_edits_the_same_model(any_family):
    reference_model, _ = any_family
    model = wrap_model(reference_model)
    with model.trace(TEXT):
        residual = model.blocks[0].output.save()
        model.blocks[1].hook_mlp_out.output[:, 2] = 0.5
        logits = model.output.save()
    assert_close(residual[0], capture_activation(reference_model, IDS, "resid", 0), **TOLERANCE)
    assert_close(
        logits[0],
        compute_logits(reference_model, IDS, [("mlp", 1, return_edited_copy)]),
        **TOLERANCE,
    )
    assert isinstance(model.blocks[0], torch.nn.Module)
    assert find_user_hooks(model.network.modules) == []  # so the engine keeps its speed
    assert ia.patch(model, n=2).pairs == ia.patch(wrap_model(reference_model), n=2).pairs
