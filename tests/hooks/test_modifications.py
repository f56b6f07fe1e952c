"""A modified module is exported exactly, or rejected."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM

import interp_audit as ia
from tests.helpers.model_factory import VOCABULARY, create_model, encode_text, wrap_model
from tests.helpers.reference_forward import compute_logits, compute_nll, get_blocks

TEXT = "The cat sat on the mat"
IDS = encode_text(TEXT)


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


class LoraLinear(nn.Linear):
    """Has the attributes of a Linear and another forward method."""

    def forward(self, x):
        return super().forward(x) + 1e-4 * x[..., :1]


def get_mlp(model):
    return model.base_model.layers[1].mlp


def get_block(model):
    return model.base_model.layers[1]


def patch_forward(module):
    original_forward = module.forward
    module.forward = lambda *arguments, **options: 2 * original_forward(*arguments, **options)


def create_hooked_linear():
    linear = nn.Linear(48, 32, bias=False)
    linear.register_forward_hook(lambda *call: 2 * call[-1])
    return linear


def assert_export_matches(model, expected, directory="exported"):
    exported = AutoModelForCausalLM.from_pretrained(
        model.save(directory), attn_implementation="eager"
    )
    torch.testing.assert_close(compute_logits(exported, IDS), expected, atol=1e-4, rtol=0)


# Each applies to a transformers model, wrapped or not.
UNSUPPORTED_EDITS = {
    "act_fn has type Tanh": lambda m: setattr(get_mlp(m), "act_fn", nn.Tanh()),
    "type LoraLinear": lambda m: setattr(get_mlp(m), "down_proj", LoraLinear(48, 32, bias=False)),
    "nonzero bias": lambda m: setattr(get_mlp(m), "down_proj", nn.Linear(48, 32)),
    r"shape \[7, 32\]": lambda m: setattr(m, "lm_head", nn.Linear(32, 7, bias=False)),
    "PyTorch hooks": lambda m: setattr(get_mlp(m), "down_proj", create_hooked_linear()),
    "mlp has type Identity": lambda m: setattr(get_block(m), "mlp", nn.Identity()),
    "norm has type Identity": lambda m: setattr(m.model, "norm", nn.Identity()),
    "layers.1.mlp has a patched forward": lambda m: patch_forward(get_mlp(m)),
    "lacks the submodule '2'": lambda m: m.model.layers.pop(1),
    "unexpected submodule '3'": lambda m: m.model.layers.append(get_block(m)),
    "scaling=1": lambda m: setattr(get_block(m).self_attn, "scaling", 1),
    "rotary frequencies": lambda m: m.model.rotary_emb.inv_freq.mul_(2),
}


@pytest.mark.parametrize("message", UNSUPPORTED_EDITS)
def test_unrepresentable_modification_is_rejected(message):
    reference, modified = (create_model("llama"), wrap_model(create_model("llama")))
    UNSUPPORTED_EDITS[message](modified.bridge.original_model)
    UNSUPPORTED_EDITS[message](reference)
    with pytest.raises(ia.InputError, match=message):
        modified.save("exported")
    with pytest.raises(ia.InputError, match=message):
        wrap_model(reference)
    assert not Path("exported").exists()


def test_merge_rejects_modified_parents(model):
    reference, modified = (create_model("llama"), wrap_model(create_model("llama")))
    get_mlp(reference).act_fn = modified.blocks[1].mlp.act_fn = nn.Tanh()
    for parent in (reference, modified):
        with pytest.raises(ia.InputError, match="has type Tanh"):
            ia.merge([model, parent], method="average")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.blocks[0].attn.q.set_original_component(LoraLinear(32, 32)),
        lambda m: setattr(m.blocks[0].attn, "o", nn.Linear(32, 32, bias=False)),
        lambda m: m.blocks[0].attn.original_component.add_module(
            m.blocks[0].attn.o.name, nn.Linear(32, 32, bias=False)
        ),
        lambda m: setattr(m.blocks[0], "hook_out", Doubling()),
        lambda m: setattr(m.bridge, "blocks", m.blocks[:2]),
        lambda m: patch_forward(m.blocks[0].attn.v),
        lambda m: patch_forward(m.bridge),
    ],
)
def test_modified_bridge_component_is_rejected(family, edit):
    edit(model := wrap_model(create_model(family)))
    with pytest.raises(ia.InputError, match=r"cannot represent|was reassigned"):
        model.save("exported")


def test_replacement_modules_of_the_same_type_are_exported(any_family):
    family = any_family[0].config.model_type
    model, donor = (wrap_model(create_model(family)), create_model(family, seed=1))
    model.unembed.set_original_component(donor.get_output_embeddings())
    query = model.blocks[0].attn.q
    query.set_original_component(nn.Linear(32, len(query.weight), bias=False))
    model.blocks[0].mlp = get_blocks(donor)[0].mlp
    model.blocks[1].mlp.set_original_component(get_blocks(donor)[0].mlp)
    model.blocks[2] = get_blocks(donor)[2]
    expected = model(TEXT, use_cache=False)[0].detach()
    assert not expected.allclose(any_family[1](TEXT)[0], atol=0.1)
    assert_export_matches(model, expected)


def test_replaced_linear_is_scored_and_exported():
    reference, donor = (create_model("llama"), create_model("llama", seed=1))
    model = wrap_model(reference)
    for target in (reference, model.bridge.original_model):
        target.lm_head = donor.lm_head
        get_mlp(target).down_proj = get_mlp(donor).down_proj
    assert ia.eval(model, [TEXT]).rows[0].nats == pytest.approx(
        compute_nll(reference, IDS), abs=1e-3
    )
    assert_export_matches(model, compute_logits(reference, IDS))


def test_parametrizations_are_exported():
    reference = create_model("gpt_neox")
    model = wrap_model(reference)
    for linear in (get_mlp(reference).dense_4h_to_h, model.blocks[1].mlp.out.original_component):
        for key in ("weight", "bias"):
            register_parametrization(linear, key, Doubling())
    assert_export_matches(model, compute_logits(reference, IDS))
    assert_export_matches(wrap_model(reference), compute_logits(reference, IDS), "from_memory")


def test_layer_removal_with_an_updated_config_is_exported():
    reference = create_model("llama")
    del reference.model.layers[2]
    reference.config.num_hidden_layers = 2
    assert_export_matches(wrap_model(reference), compute_logits(reference, IDS))


def test_tracing_is_not_a_modification(reference_model):
    model = wrap_model(copy.deepcopy(reference_model))
    with model.trace(TEXT):
        logits = model.output.save()
    assert not model.network.has_user_modifications
    assert_export_matches(model, logits[0])


def test_patched_forward_takes_effect_in_analyses():
    reference = create_model("llama")
    model = wrap_model(reference)
    patch_forward(get_mlp(reference))
    patch_forward(model.blocks[1].mlp.original_component)
    assert ia.eval(model, [TEXT]).rows[0].nats == pytest.approx(
        compute_nll(reference, IDS), abs=1e-3
    )
    model.unembed.set_original_component(LoraLinear(32, VOCABULARY, bias=False))
    with pytest.raises(ia.InputError, match="must be a Linear"):
        ia.eval(model, [TEXT])


def test_engine_uses_the_original_unembedding_after_it_is_restored():
    reference = create_model("llama")
    model = wrap_model(reference)
    original = model.unembed.original_component
    model.unembed.set_original_component(create_model("llama", seed=1).lm_head)
    expected = pytest.approx(compute_nll(reference, IDS), abs=1e-3)
    assert ia.eval(model, [TEXT]).rows[0].nats != expected
    model.unembed.set_original_component(original)
    assert ia.eval(model, [TEXT]).rows[0].nats == expected
