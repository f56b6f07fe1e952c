"""Which parents can be merged, and how their relation is reported."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import interp_audit as ia
from interp_audit.merging.compatibility import IncompatibleModelsError
from tests.helpers.model_factory import create_model, save_checkpoint, wrap_model
from tests.helpers.synthetic import perturb_weights


def add_token(directory, token):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens([token])
    tokenizer.save_pretrained(directory)


def test_added_token_may_share_an_id_with_a_placeholder(parent_directories):
    add_token("a", "<tool>")
    add_token("b", "<|reserved_special_token_2|>")
    assert "2 added tokens" in ia.merge(parent_directories, method="average").notes[0]


def test_different_added_tokens_with_one_id_are_rejected(parent_directories):
    add_token("a", "<tool>")
    add_token("b", "<|im_end|>")
    with pytest.raises(IncompatibleModelsError, match="different tokenizers"):
        ia.merge(parent_directories, method="average")


def test_tokenizers_with_swapped_ids_are_rejected(parent_directories):
    tokenizer_file = Path("b/tokenizer.json")
    definition = json.loads(tokenizer_file.read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    tokenizer_file.write_text(json.dumps(definition))
    message = r"different tokenizers \(2 tokens, such as 'a'\)"
    with pytest.raises(IncompatibleModelsError, match=message):
        ia.merge(parent_directories, method="average", out="out")


def test_position_embeddings_of_different_lengths_are_rejected():
    models = [
        wrap_model(create_model("gpt2", max_position_embeddings=length)) for length in (160, 200)
    ]
    with pytest.raises(IncompatibleModelsError, match="n_positions 160 and 200"):
        ia.merge(models, method="average")


def test_error_lists_every_mismatch():
    other = create_model("llama", num_key_value_heads=4, intermediate_size=40, hidden_act="gelu")
    models = [
        save_checkpoint(create_model("llama"), "a"),
        save_checkpoint(other, "c", size=560),
        save_checkpoint(create_model("gpt2"), "d"),
    ]
    with pytest.raises(IncompatibleModelsError) as error:
        ia.merge(models)
    for mismatch in (
        "num_key_value_heads 2 and 4",
        "intermediate_size 48 and 40",
        "hidden_act silu and gelu",
        "different tokenizers",
        "a and d have architectures llama and gpt2",
    ):
        assert mismatch in str(error.value)


def test_different_rope_theta_is_noted(parent_directories):
    long_context = save_checkpoint(create_model("llama", rope_theta=5e5), "long")
    assert "500000" in ia.merge(["a", long_context], method="average").notes[0]


def test_relation_is_measured_from_the_weights(reference_model):
    others = {
        "identical": reference_model,
        "fine-tunes": perturb_weights(reference_model, 0),
        "shared initialisation": perturb_weights(reference_model, 0, noise_std=0.8),
        "independent": create_model("llama", 1),
    }
    for relation, other in others.items():
        merged = ia.merge([wrap_model(reference_model), wrap_model(other)], method="average")
        assert [similarity.relation for similarity in merged.kinship] == [relation]
        printed = " ".join(str(merged).split())
        assert ("identical" in printed) == (relation == "identical")
        assert ("share an initialization" in printed) == (relation == "shared initialisation")
