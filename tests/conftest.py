import os
from functools import cache

import pytest
import torch
from hypothesis import settings

os.environ["HF_HUB_OFFLINE"] = "1"  # the suite needs no network; tests of the hub bring their own

from tests.helpers.model_factory import FAMILIES, create_model, save_checkpoint, wrap_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


# Reference values are computed on the CPU, so only tests with the `gpu` fixture see a GPU.
GPU_COUNT = torch.cuda.device_count()
if GPU_COUNT:
    torch.cuda.init()
    torch.cuda.device_count = lambda: 0


@pytest.fixture
def gpu(monkeypatch):
    if not GPU_COUNT:
        pytest.skip("needs a GPU")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: GPU_COUNT)


@cache
def _get_model_pair(family):
    reference_model = create_model(family)
    return reference_model, wrap_model(reference_model)


@pytest.fixture(scope="session", params=FAMILIES)
def any_family(request):
    """A transformers model and its `HookedTransformer`, for each architecture."""
    return _get_model_pair(request.param)


@pytest.fixture
def reference_model():
    return _get_model_pair("llama")[0]


@pytest.fixture
def model():
    model = _get_model_pair("llama")[1]
    yield model
    model.reset_hooks()


@pytest.fixture(scope="session")
def model_directories(tmp_path_factory):
    """Three saved models of increasing size; the last has another tokenizer."""
    root = tmp_path_factory.mktemp("models")
    return [
        save_checkpoint(create_model("llama"), root / "small"),
        save_checkpoint(create_model("gpt_neox", num_hidden_layers=4), root / "medium"),
        save_checkpoint(create_model("gpt2", hidden_size=64), root / "large", size=560),
    ]


@pytest.fixture(autouse=True)
def _isolate_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for the commands that tests start
    monkeypatch.setenv("INTERP_AUDIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
