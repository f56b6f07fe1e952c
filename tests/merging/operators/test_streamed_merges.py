import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import interp_audit as ia
from interp_audit.merging import pipeline
from tests.helpers.model_factory import (
    FAMILIES,
    VOCABULARY,
    create_model,
    get_tokenizer,
    save_checkpoint,
    wrap_model,
)
from tests.helpers.reference_ties import compute_reference_ties
from tests.helpers.synthetic import (
    compute_max_log_prob_difference,
    load_exported_model,
    perturb_weights,
)


@pytest.mark.parametrize("architecture", FAMILIES)
def test_streamed_and_in_memory_merges_match_reference(architecture):
    base = create_model(architecture)
    models = [base, perturb_weights(base, 1), perturb_weights(base, 2)]
    model_directories = [save_checkpoint(model, f"m{i}") for i, model in enumerate(models)]
    wrapped = list(map(wrap_model, models))
    references = {
        "average": lambda origin, a, b: (2 * a + b) / 3,
        "task-arithmetic": lambda origin, a, b: origin + (a - origin) + 0.5 * (b - origin),
        "ties": lambda origin, a, b: compute_reference_ties(
            [a.flatten(), b.flatten()], origin.flatten(), [1, 0.5], 0.2
        ),
        "dare": None,
        "slerp": None,
    }
    for method, reference in references.items():
        needs_base = method not in ("average", "slerp")
        streamed, in_memory = (
            ia.merge(
                inputs[1:],
                method=method,
                weights="1,0.5",
                base=inputs[0] if needs_base else None,
                out=out,
            )
            for inputs, out in ((model_directories, method), (wrapped, None))
        )
        exported = load_exported_model(method)
        assert compute_max_log_prob_difference(exported, in_memory) < 1e-5
        assert compute_max_log_prob_difference(exported, streamed) < 1e-5
        assert exported.config.tie_word_embeddings == base.config.tie_word_embeddings
        if reference is None:
            continue
        for name, weight in exported.named_parameters():
            expected = reference(*(model.get_parameter(name) for model in models))
            torch.testing.assert_close(weight, expected.view_as(weight))
    assert all(
        compute_max_log_prob_difference(a, b) < 1e-5 for a, b in zip(models, wrapped, strict=True)
    )


def _rewrite_checkpoint(directory, transform_state_dict, as_pickle):
    """Replace the weights in `directory` by `transform_state_dict` of them."""
    path = Path(directory, "model.safetensors")
    state_dict = transform_state_dict(load_file(path))
    path.unlink()
    if as_pickle:
        torch.save(state_dict, Path(directory, "pytorch_model.bin"))
    else:
        save_file(state_dict, path)


LEGACY_FORMATS = {
    "bare GPT-2 keys with masks": (
        "gpt2",
        lambda state: (
            {key.removeprefix("transformer."): tensor for key, tensor in state.items()}
            | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
        ),
    ),
    "GPT-2 with its tied head": (
        "gpt2",
        lambda state: state | {"lm_head.weight": state["transformer.wte.weight"].clone()},
    ),
    "GPT-NeoX with buffers": (
        "gpt_neox",
        lambda state: (
            state
            | {
                f"gpt_neox.layers.0.attention.{name}": torch.ones(1)
                for name in ("bias", "masked_bias", "rotary_emb.inv_freq")
            }
        ),
    ),
}


@pytest.mark.parametrize("as_pickle", [False, True])
@pytest.mark.parametrize("format_name", LEGACY_FORMATS)
def test_legacy_checkpoint_merges_with_sharded_checkpoint(format_name, as_pickle, monkeypatch):
    architecture, transform_state_dict = LEGACY_FORMATS[format_name]
    model = create_model(architecture)
    _rewrite_checkpoint(save_checkpoint(model, "old"), transform_state_dict, as_pickle)
    model.save_pretrained("shards", max_shard_size="40KB")
    get_tokenizer().save_pretrained("shards")
    monkeypatch.setattr(pipeline, "_STREAMED_SHARD_BYTES", 50_000)
    merged = ia.merge(["old", "shards"], method="average", out="out")
    assert len(list(Path("out").glob("model-*.safetensors"))) > 2
    assert compute_max_log_prob_difference(model, load_exported_model("out")) == 0
    assert merged.kinship[0].relation == "identical"
    assert load_exported_model("out").config.tie_word_embeddings == model.config.tie_word_embeddings
    monkeypatch.undo()


def test_force_removes_stale_shards_and_preserves_other_files(model_directories):
    create_model("llama", 5).save_pretrained("out", max_shard_size="40KB")
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(ia.InputError, match="not empty"):
        ia.merge(model_directories[:1] * 2, method="average", out="out")
    ia.merge(model_directories[:1] * 2, method="average", out="out", force=True)
    assert [p.name for p in Path("out").glob("model*")] == ["model.safetensors"]
    assert (
        compute_max_log_prob_difference(
            load_exported_model("out"), load_exported_model(model_directories[0])
        )
        == 0
    )
    assert Path("out/notes.txt").exists()


def test_tied_and_untied_parents_merge_untied_and_preserve_padding_rows():
    tied, untied = (create_model("llama", i, tie_word_embeddings=not i) for i in (0, 1))
    merged = ia.merge(
        [save_checkpoint(tied, "a"), save_checkpoint(untied, "b")], method="average", out="out"
    )
    unembedding = load_exported_model("out").lm_head.weight
    torch.testing.assert_close(unembedding, (tied.lm_head.weight + untied.lm_head.weight) / 2)
    assert len(unembedding) == VOCABULARY > len(get_tokenizer())
    assert "tied only in a" in str(merged)
    assert compute_max_log_prob_difference(merged, load_exported_model("out")) < 1e-5


def test_unsupported_architecture_is_streamed_but_not_aligned():
    models = [create_model("opt", seed, ffn_dim=48, word_embed_proj_dim=32) for seed in (0, 1)]
    model_directories = [save_checkpoint(model, f"m{i}") for i, model in enumerate(models)]
    merged = ia.merge(model_directories, method="average", out="out")
    for name, weight in load_exported_model("out").named_parameters():
        torch.testing.assert_close(weight, sum(m.get_parameter(name) for m in models) / 2)
    with pytest.raises(ia.InputError, match="only transformers can run it"):
        merged("text")
    for method in ("rotate", "auto", "average"):
        with pytest.raises(ia.InputError, match="opt model"):
            ia.merge(model_directories, method=method)


def test_half_precision_is_written_only_on_request():
    directory = save_checkpoint(create_model("llama").bfloat16(), "half")
    for dtype, out in ((None, "default"), ("bfloat16", "requested")):
        ia.merge([directory, directory], method="average", dtype=dtype, out=out)
        assert json.loads(Path(out, "config.json").read_text())["dtype"] == (dtype or "float32")
        assert {str(t.dtype) for t in load_file(f"{out}/model.safetensors").values()} == {
            f"torch.{dtype or 'float32'}"
        }


@pytest.mark.parametrize("method", ["average", "rotate"])
def test_non_finite_parent_is_named_and_nothing_is_written(model_directories, method):
    broken = create_model("llama")
    broken.model.layers[2].mlp.up_proj.weight[3, 3] = torch.nan
    with pytest.raises(ia.InputError, match="not finite") as error:
        ia.merge(
            [model_directories[0], save_checkpoint(broken, "broken")], method=method, out="out"
        )
    assert "broken" in str(error.value)
    assert [p.name for p in Path().iterdir()] == ["broken"]
