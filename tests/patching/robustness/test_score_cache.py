import gc
import weakref
from pathlib import Path

import pytest
import torch

import interp_audit as ia
from tests.helpers.model_factory import create_model, save_checkpoint


@pytest.fixture
def loaded_names(monkeypatch):
    """Record the names of loaded models, and assert at each load that earlier ones are freed."""
    names = []
    weight_references = []
    from_pretrained = ia.HookedTransformer.from_pretrained

    def record_load(checkpoint, **options):
        assert all(weight() is None for weight in weight_references)
        model = from_pretrained(checkpoint, **options)
        names.append(model.name)
        weight_references.append(weakref.ref(model.network.embedding))
        return model

    monkeypatch.setattr(ia.HookedTransformer, "from_pretrained", record_load)
    gc.disable()
    yield names
    gc.enable()


def test_cached_models_are_not_loaded_again(model_directories, loaded_names):
    first = ia.robustness(model_directories[:2], n=6, out="first")
    second = ia.robustness(model_directories, n=6, out="second")
    assert loaded_names == model_directories
    assert [model.reused for model in second.models] == [True, True, False]
    assert second.agreement[0] == first.agreement[0]
    assert not any(first.pairs[0].original in path.read_text() for path in Path("cache").iterdir())


def test_changed_options_weights_or_invalid_entry_miss_cache(reference_model, loaded_names):
    directory = save_checkpoint(reference_model, "m")
    for options in ({}, {"seed": 1}, {"dtype": torch.float64}, {"operator": "tab"}, {}):
        ia.robustness(directory, n=2, cache="scores", **options)
    assert len(loaded_names) == 4
    save_checkpoint(create_model("llama", seed=1), "m")
    ia.robustness(directory, n=2, cache="scores")
    for entry in Path("scores").iterdir():
        entry.write_text('{"info": ')
    ia.robustness(directory, n=2, cache="scores")
    ia.robustness(directory, n=2, cache=False)
    assert len(loaded_names) == 7


def test_scores_stay_cached_if_later_model_fails(model_directories, reference_model, loaded_names):
    Path(save_checkpoint(reference_model, "broken"), "model.safetensors").write_bytes(b"cut")
    with pytest.raises(ia.InputError):
        ia.robustness([model_directories[0], "broken"], n=2, out="run")
    assert not Path("run").exists()
    assert ia.robustness(model_directories[0], n=2, out="run").models[0].reused


def test_nothing_is_written_without_out_or_cache(model_directories, tmp_path):
    ia.robustness(model_directories[0], n=2)
    ia.patch(model_directories[0], n=2)
    assert list(tmp_path.iterdir()) == []


def test_loaded_model_bypasses_cache(model_directories):
    model = ia.HookedTransformer.from_pretrained(model_directories[0])
    before = ia.robustness(model_directories[0], n=2, cache="scores")
    model.add_hook("blocks.0.hook_mlp_out", lambda x, hook: x * 0)
    assert ia.robustness(model, n=2, cache="scores").models[0].k != before.models[0].k
