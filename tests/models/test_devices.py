"""Devices, dtypes and memory use."""

import gc
import json
import math
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import interp_audit as ia
from interp_audit.models import devices, loading
from interp_audit.models.devices import DeviceConfig
from interp_audit.models.resolution import resolve_checkpoint
from tests.helpers.model_factory import create_model, encode_text, save_checkpoint, wrap_model
from tests.helpers.reference_forward import compute_logits, get_blocks

load_model = ia.HookedTransformer.from_pretrained
TEXT = "Copper turns green over time."
LLAMA_3B_CONFIG = {
    "model_type": "llama",
    "hidden_size": 3072,
    "num_hidden_layers": 28,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}


@pytest.fixture
def from_pretrained_spy(monkeypatch):
    """Record the calls of `AutoModelForCausalLM.from_pretrained`."""
    spy = Mock(wraps=AutoModelForCausalLM.from_pretrained)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", spy)
    return spy


def get_total_effects(result):
    """Return K − ln 2 of every pair."""
    return torch.tensor([pair.k - math.log(2) for pair in result.pairs])


def get_patch_effects(result):
    """Return delta_k of every patch of every pair, as one vector."""
    return torch.cat([torch.tensor(pair.delta_k).flatten() for pair in result.pairs])


@pytest.mark.parametrize(
    ("dtype", "max_relative_error"), [("bfloat16", 0.3), ("float16", 0.04), ("float64", 1e-3)]
)
def test_patch_effects_in_other_dtypes_are_close_to_float32(any_family, dtype, max_relative_error):
    """The tolerance is a fraction of the effects' norm, so zero or shuffled effects fail."""
    reference_model, model = any_family
    # An edit in the last word has an effect well above the rounding noise.
    pairs = [
        ("It is a cat", "It is acat"),
        ("We go to the", "We go tothe"),
        ("Rain in it", "Rain init"),
    ]
    options = {"pairs": pairs, "site": "head", "positions": "last", "controls": 0}
    result = ia.patch(wrap_model(reference_model, dtype=dtype), **options)
    float32_result = ia.patch(model, **options)
    for get_effects in (get_total_effects, get_patch_effects):
        actual, expected = get_effects(result), get_effects(float32_result)
        assert (actual - expected).norm() / expected.norm() < max_relative_error
    reports_rounding = any("rounding" in line.lower() for line in result.format_conclusions())
    assert reports_rounding == (dtype != "float64")


@pytest.mark.parametrize(
    ("free_gib", "message"),
    [(8, r'13\.2 GiB.*`dtype="bfloat16"` would fit'), (4, "No dtype would fit")],
)
def test_oversized_model_is_rejected_before_its_weights_are_read(monkeypatch, free_gib, message):
    Path("large").mkdir()
    Path("large/config.json").write_text(json.dumps(LLAMA_3B_CONFIG))
    monkeypatch.setattr(devices, "get_free_memory", lambda device: free_gib * 2**30)
    with pytest.raises(ia.InputError, match=message):
        load_model("large")


def test_default_device_is_the_first_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert DeviceConfig.from_options().devices == (torch.device("cuda:0"),)


def test_unavailable_device_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ia.InputError, match="no device cuda:2"):
        DeviceConfig.from_options("cuda:2")
    with pytest.raises(ia.InputError, match="Unknown device 'disk'"):
        DeviceConfig.from_options(device_map={"": "disk"})


@pytest.mark.parametrize(
    ("device_map", "expected_device_map"),
    [
        ({"model": "cpu", "lm_head": "cpu"}, {"model": "cpu", "lm_head": "cpu"}),
        ("auto", torch.device("cpu")),  # without a GPU, a strategy selects the CPU
    ],
)
def test_device_map_loads_on_the_cpu(
    model_directories, reference_model, from_pretrained_spy, device_map, expected_device_map
):
    model = load_model(model_directories[0], device_map=device_map)
    assert from_pretrained_spy.call_args.kwargs["device_map"] == expected_device_map
    expected = compute_logits(reference_model, encode_text(TEXT))
    assert_close(model(TEXT)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "max_memory"), [("llama", {0: 950, 1: 1900}), ("gpt_neox", {0: 750, 1: 1500})]
)
def test_device_map_strategy_is_limited_to_the_free_memory_of_the_gpus(
    monkeypatch, from_pretrained_spy, model_type, max_memory
):
    """GPT-NeoX gets less, because the bridge copies its QKV weights after loading."""
    model = create_model(model_type)
    checkpoint = resolve_checkpoint(save_checkpoint(model, "m"))
    loading_info = {"missing_keys": [], "mismatched_keys": [], "unexpected_keys": []}
    from_pretrained_spy.return_value = model, loading_info
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(loading, "get_free_memory", lambda device: 1000 * (device.index + 1))
    loading.load_model(checkpoint, DeviceConfig.from_options(device_map="balanced"))
    assert from_pretrained_spy.call_args.kwargs["device_map"] == "balanced"
    assert from_pretrained_spy.call_args.kwargs["max_memory"] == max_memory


def test_accelerate_dispatch_hooks_do_not_change_patch_results(any_family):
    """These hooks move tensors between GPUs. `force_hooks` adds them on a single device."""
    from accelerate import dispatch_model

    reference_model, model = any_family
    dispatched_model = create_model(reference_model.config.model_type)
    blocks = get_blocks(dispatched_model)
    paths = {module: path for path, module in dispatched_model.named_modules()}
    modules = [
        *dispatched_model.base_model.children(),
        dispatched_model.get_output_embeddings(),
        *blocks,
    ]
    device_map = {paths[module]: "cpu" for module in modules if module is not blocks}
    dispatch_model(dispatched_model, device_map, force_hooks=True)
    assert hasattr(blocks[1], "_hf_hook")
    assert ia.patch(wrap_model(dispatched_model), n=2).pairs == ia.patch(model, n=2).pairs


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("site", ["resid", "head"])
def test_patch_effects_on_gpus_equal_those_on_the_cpu(any_family, site):
    reference_model, cpu_model = any_family
    gpu_model = load_model(save_checkpoint(reference_model, "m"), device_map="balanced")
    actual = get_patch_effects(ia.patch(gpu_model, n=3, site=site, positions="each"))
    expected = get_patch_effects(ia.patch(cpu_model, n=3, site=site, positions="each"))
    assert_close(actual, expected, atol=1e-3, rtol=0)


def test_patching_builds_no_autograd_graph_and_leaks_no_tensors():
    model = wrap_model(create_model("llama").requires_grad_())
    log_gates = torch.zeros(32, requires_grad=True)
    saved_tensors = []

    def count_tensors_after_patching(pair_count):
        pairs = [(f"the {i} cat sat", f"the {i}cat sat") for i in range(pair_count)]
        result = ia.patch(model, pairs=pairs, n=pair_count, controls=0)
        assert len(result.pairs) == pair_count
        return sum(type(instance) is torch.Tensor for instance in gc.get_objects())

    with (
        model.attached(ia.Scale(ia.Site("resid", 0), log_gates)),
        torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda _: None),
    ):
        count_after_100 = count_tensors_after_patching(100)
        count_after_1000 = count_tensors_after_patching(1000)
    assert count_after_1000 <= count_after_100
    assert not saved_tensors
