"""Load checkpoint directories, and wrap models that are in memory."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import interp_audit as ia
from interp_audit.models.aliases import MODEL_ALIASES
from tests.helpers.model_factory import (
    create_model,
    encode_text,
    get_tokenizer,
    save_checkpoint,
    wrap_model,
)
from tests.helpers.reference_forward import compute_logits

load_model = ia.HookedTransformer.from_pretrained
TEXT = "Copper turns green over time."


def assert_same_logits(model, reference_model):
    expected = compute_logits(reference_model, encode_text(TEXT))
    assert_close(model(TEXT)[0], expected, atol=1e-4, rtol=0)


def update_config(directory, **changes):
    path = Path(directory, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_every_architecture_loads_from_a_directory(any_family):
    reference_model, _ = any_family
    model = load_model(save_checkpoint(reference_model, "saved"))
    assert_same_logits(model, reference_model)
    assert model.info.parameters == reference_model.num_parameters()


def test_wrapping_does_not_modify_the_source_model(any_family):
    reference_model, _ = any_family
    model_type = reference_model.config.model_type
    source_model = create_model(model_type).train().requires_grad_()
    attention = "eager" if model_type == "gemma2" else "sdpa"
    source_model.set_attn_implementation(attention)
    module_tree = str(source_model)
    keys = list(source_model.state_dict())
    assert_same_logits(wrap_model(source_model), reference_model)
    assert str(source_model) == module_tree
    assert list(source_model.state_dict()) == keys
    assert source_model.training
    assert all(parameter.requires_grad for parameter in source_model.parameters())
    assert source_model.config._attn_implementation == attention
    assert_same_logits(load_model(save_checkpoint(source_model, "after")), reference_model)


def test_half_precision_weights_load_in_float32_by_default():
    source_model = create_model("gpt_neox").half()
    directory = save_checkpoint(source_model, "half")
    assert load_model(directory).info.dtype == "float32"
    assert wrap_model(source_model).info.dtype == "float32"
    assert load_model(directory, dtype="bfloat16").info.dtype == "bfloat16"
    assert source_model.dtype == torch.float16


def test_bin_file_with_legacy_keys_loads():
    reference_model = create_model("gpt2")
    save_checkpoint(reference_model, "legacy")
    state_dict = {
        key.removeprefix("transformer."): tensor
        for key, tensor in load_file("legacy/model.safetensors").items()
    }
    state_dict["h.0.attn.masked_bias"] = torch.tensor(-1e4)
    torch.save(state_dict, "legacy/pytorch_model.bin")
    Path("legacy/model.safetensors").unlink()
    assert_same_logits(load_model("legacy"), reference_model)


def test_sharded_checkpoint_loads():
    reference_model = create_model("gpt2")
    reference_model.save_pretrained("shards", max_shard_size="50KB")
    assert_same_logits(load_model("shards", tokenizer=get_tokenizer()), reference_model)


@pytest.mark.parametrize("content", ["{", "[]", '{"metadata": {}}'])
def test_invalid_shard_index_is_reported(reference_model, content):
    reference_model.save_pretrained("shards", max_shard_size="50KB")
    Path("shards/model.safetensors.index.json").write_text(content)
    with pytest.raises(ia.InputError, match=r"Could not read model\.safetensors\.index\.json"):
        load_model("shards", tokenizer=get_tokenizer())


def test_pickled_weights_cannot_run_code(reference_model):
    class Payload:
        def __reduce__(self):
            return Path.touch, (Path("executed"),)

    save_checkpoint(reference_model, "m")
    Path("m/model.safetensors").unlink()
    torch.save({"x": Payload()}, "m/pytorch_model.bin")
    with pytest.raises(ia.InputError, match="Could not load m"):
        load_model("m")
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bloom"}, "architecture 'bloom'. Supported are GPT-2"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "remote code"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "LongRoPE"),
        ({"num_hidden_layers": 4}, "9 missing keys"),
        ({"num_hidden_layers": 2}, "9 unexpected keys"),
        ({"intermediate_size": 64}, "9 shape-mismatched keys"),
    ],
)
def test_unsupported_or_inconsistent_config_is_rejected(reference_model, changes, message):
    update_config(save_checkpoint(reference_model, "m"), **changes)
    with pytest.raises(ia.InputError, match=message):
        load_model("m")


def test_unsupported_architecture_in_memory_is_rejected():
    with pytest.raises(ia.InputError, match="architecture 'opt'"):
        wrap_model(create_model("opt", ffn_dim=8, word_embed_proj_dim=32))


@pytest.mark.parametrize(
    ("model_type", "key"), [("gpt2", "scale_attn_weights"), ("gpt_neox", "attention_bias")]
)
def test_setting_that_the_bridge_cannot_run_is_rejected(model_type, key):
    with pytest.raises(ia.InputError, match=key):
        wrap_model(create_model(model_type, **{key: False}))


def test_model_with_pytorch_hooks_is_rejected():
    source_model = create_model("llama")
    source_model.model.layers[0].self_attn.register_forward_hook(lambda *arguments: None)
    with pytest.raises(ia.InputError, match="PyTorch hooks"):
        wrap_model(source_model)


def test_update_of_the_source_model_reaches_all_weights_or_none(any_family):
    reference_model, _ = any_family
    model_type = reference_model.config.model_type
    source_model = create_model(model_type)
    model = wrap_model(source_model)
    updated_model = create_model(model_type, seed=1)
    source_model.load_state_dict(updated_model.state_dict())
    assert_same_logits(model, reference_model if model_type == "gpt_neox" else updated_model)


def test_mistral_uses_its_sliding_window_regardless_of_layer_types():
    source_model = create_model("mistral")
    source_model.config.layer_types = ["full_attention"] * 3
    assert wrap_model(source_model).network.sliding_windows == [5, 5, 5]


@pytest.mark.parametrize(
    ("corrupt_checkpoint", "message"),
    [
        (lambda: Path("m/tokenizer.json").unlink(), "no tokenizer"),
        (lambda: Path("m/model.safetensors").unlink(), "no weights"),
        (lambda: Path("m/model.safetensors").write_bytes(b"truncated"), "Could not load"),
        (lambda: Path("m/config.json").write_text("{"), "config.json"),
        (lambda: Path("m/config.json").unlink(), "no config.json"),
        (lambda: shutil.rmtree("m"), "not a checkpoint directory, a short name"),
    ],
)
def test_missing_or_corrupt_file_is_reported(reference_model, corrupt_checkpoint, message):
    save_checkpoint(reference_model, "m")
    corrupt_checkpoint()
    with pytest.raises(ia.InputError, match=message):
        load_model("m")


def test_revision_of_a_directory_depends_on_its_contents_and_not_its_path(reference_model):
    revision = load_model(save_checkpoint(reference_model, "m")).info.revision
    assert load_model(shutil.move("m", "moved")).info.revision == revision
    path = "moved/model.safetensors"
    save_file({key: tensor * 1.01 for key, tensor in load_file(path).items()}, path)
    assert load_model("moved").info.revision != revision


def test_aliases_include_the_models_of_the_studies():
    assert MODEL_ALIASES["llama-3.2-3b-instruct"] == "meta-llama/Llama-3.2-3B-Instruct"
    assert MODEL_ALIASES["mistral-7b"] == "mistralai/Mistral-7B-v0.1"
    assert MODEL_ALIASES["pythia-1.4b-deduped"] == "EleutherAI/pythia-1.4b-deduped"
    assert MODEL_ALIASES["pythia-14m-seed3"] == "EleutherAI/pythia-14m-seed3"
    assert MODEL_ALIASES["goldfish-ell"] == "goldfish-models/ell_grek_1000mb"


def test_misspelled_alias_gets_a_suggestion():
    with pytest.raises(ia.InputError, match="Did you mean pythia-70m"):
        load_model("pytia-70m")
