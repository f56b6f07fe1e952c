"""The private APIs that the hook layer uses work in the installed library versions."""

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn

from interp_audit.hooks import compatibility
from interp_audit.hooks.bridge_adapter import find_user_hooks
from tests.helpers import model_factory


def ignore_call(*arguments, **options):
    return None


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_operator_computes_a_linear_layer():
    x, weight, bias = torch.randn(3, 5), torch.randn(4, 5), torch.randn(4)
    actual = compatibility.run_onednn_linear(x, weight, bias)
    torch.testing.assert_close(actual, x @ weight.T + bias)


def test_pytorch_hooks_are_listed_and_suspended():
    module = nn.Identity()
    module.register_forward_pre_hook(ignore_call)
    module.register_forward_hook(lambda module, inputs, output: output + 1)
    module.register_full_backward_hook(ignore_call)
    assert len(compatibility.list_hooks([module])) == 3
    assert len(compatibility.get_forward_hooks(module)) == 1
    with compatibility.suspend_forward_hooks([module]):
        assert module(torch.zeros(1)) == 0
    assert module(torch.zeros(1)) == 1


def test_child_registry_includes_duplicates():
    child = nn.Identity()
    parent = nn.Sequential(child, child)
    assert compatibility.get_child_registry(parent) == {"0": child, "1": child}
    assert compatibility.list_children([parent, child]) == [child, child]


def test_parameter_registry_accepts_a_tensor_with_a_graph():
    module = nn.Linear(1, 1, bias=False)
    source = torch.ones(1, 1, requires_grad=True)
    registry = compatibility.get_parameter_registry(module)
    registry["weight"] = 3 * source
    module(torch.ones(1)).backward()
    assert source.grad == 3
    assert registry["bias"] is None


@pytest.mark.parametrize("name", ["weight", "running_mean"])
def test_parameter_or_buffer_is_overridden_and_restored(name):
    module = nn.BatchNorm1d(2)
    original = getattr(module, name)
    replacement = torch.zeros(3)
    with compatibility.override_tensor(module, name, replacement):
        assert getattr(module, name) is replacement
    assert getattr(module, name) is original


def test_accelerate_wrapper_is_not_a_patched_forward():
    unpatched, patched = nn.Identity(), nn.Identity()
    patched.forward = lambda x: 2 * x
    assert not compatibility.has_patched_forward(add_hook_to_module(unpatched, ModelHook()))
    assert compatibility.has_patched_forward(add_hook_to_module(patched, ModelHook()))


def test_nnsight_tracing_is_detected_and_is_not_a_patched_forward(reference_model):
    model = model_factory.wrap_model(reference_model)
    with model.trace("The cat"):
        was_tracing = torch.tensor(compatibility.is_tracing(model._envoy)).save()
    assert was_tracing
    assert not compatibility.is_tracing(model._envoy)
    assert not any(map(compatibility.has_patched_forward, model.network.modules))


def test_library_hooks_and_the_pass_counter_are_not_user_hooks(reference_model):
    model = model_factory.wrap_model(reference_model)
    model.bridge.original_model(torch.tensor([[1, 2]]), output_hidden_states=True)
    hooks = compatibility.list_hooks(model.network.modules)
    library_hooks = filter(compatibility.is_library_hook, hooks)
    packages = {hook.__module__.partition(".")[0] for hook in library_hooks}
    assert packages == {"transformer_lens", "transformers"}
    assert model.network._start_forward_pass in hooks
    assert find_user_hooks(model.network.modules) == []


def test_bridge_component_is_unwrapped(model):
    linear = compatibility.unwrap_module(model.unembed)
    assert type(linear) is nn.Linear
    assert compatibility.is_transformer_lens_module(model.unembed)
    assert not compatibility.is_transformer_lens_module(linear)
    paths = {module: path for path, module in model.unembed.named_modules(prefix="unembed")}
    assert compatibility.unwrap_module_path(paths[linear]) == "unembed"


def test_disabled_hook_point_reports_its_flag(model):
    flag = compatibility.get_required_flag(model.bridge, "blocks.0.attn.hook_result")
    assert flag == "use_attn_result"
    assert compatibility.get_required_flag(model.bridge, "blocks.0.attn.hook_z") is None


def test_one_hook_is_removed_from_a_hook_point(model):
    hook_point = model.blocks[0].hook_mlp_out
    removed, retained = (hook_point.add_hook(ignore_call) for _ in range(2))
    compatibility.remove_hook(model.bridge, hook_point, "fwd", removed)
    assert hook_point.fwd_hooks == [retained]
    [wrapper] = compatibility.get_forward_hooks(hook_point).values()
    assert compatibility.is_hook_point_wrapper(wrapper)
