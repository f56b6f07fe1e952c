"""Parents with task heads, extra tensors, float64 weights or differing configs."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributions import Categorical, kl_divergence
from transformers import AutoConfig, AutoModelForSequenceClassification

import interp_audit as ia
from interp_audit.merging.audit.input_resolver import AuditInputResolver
from interp_audit.merging.inputs import read_inputs
from interp_audit.merging.merger_factory import MergerFactory
from interp_audit.merging.operators import elementwise
from interp_audit.models.devices import DeviceConfig
from tests.helpers.model_factory import create_model, save_checkpoint, wrap_model
from tests.helpers.reference_forward import compute_logits
from tests.helpers.synthetic import (
    SMALL_CALIBRATION,
    compute_max_log_prob_difference,
    load_exported_model,
    perturb_weights,
)

VALUE_HEAD = "v_head.summary.weight"


def create_classifier(directory, seed, **settings):
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(directory, **settings)
    return perturb_weights(model.requires_grad_(False), seed)


def save_with_value_head(model, directory, value, output_count=1):
    path = Path(save_checkpoint(model, directory), "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {VALUE_HEAD: torch.full((output_count, 32), value)}, path, {"format": "pt"})
    return directory


def read_value_head():
    return load_file("out/model.safetensors")[VALUE_HEAD].unique().item()


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama"])
def test_classifiers_keep_their_head_and_labels(architecture, in_memory):
    base = save_checkpoint(create_model(architecture), "base")
    labels = {0: "no", 1: "yes", 2: "maybe"}
    a, b = (create_classifier(base, seed, id2label=labels) for seed in (1, 2))
    parents = [a, b] if in_memory else [save_checkpoint(a, "a"), save_checkpoint(b, "b")]
    ia.merge(parents, method="task-arithmetic", base=base, out="out")
    config = AutoConfig.from_pretrained("out")
    assert (config.architectures, config.id2label) == ([type(a).__name__], labels)
    actual, base_tensors = load_file("out/model.safetensors"), load_file("base/model.safetensors")
    assert actual.keys() == a.state_dict().keys()
    for name, tensor in actual.items():
        total = a.get_parameter(name) + b.get_parameter(name)
        expected = total - base_tensors[name] if name in base_tensors else total / 2
        torch.testing.assert_close(tensor, expected)


def test_incompatible_task_heads_are_named_in_the_error():
    base = save_checkpoint(create_model("llama", tie_word_embeddings=True), "base")
    a, b = (create_classifier(base, 1, id2label=dict(enumerate(labels))) for labels in ("xy", "yx"))
    wrapped = copy.deepcopy(a)
    wrapped.score = torch.nn.Sequential(wrapped.score)
    for parents, method, message in [
        ([a, b], "average", r"labels \['x', 'y'\] and \['y', 'x'\]"),
        ([base, a], "average", "a language model and LlamaForSequenceClassification"),
        ([a, wrapped], "average", "Module score"),
        ([a, a], "auto", "LlamaForSequenceClassification"),
        ([save_checkpoint(a, "a"), "a"], "rotate", "LlamaForSequenceClassification"),
    ]:
        with pytest.raises(ia.InputError, match=message):
            ia.merge(parents, method=method, out="out")


@pytest.mark.parametrize("method", ["average", "auto", "average+repair"])
def test_value_heads_are_merged(reference_model, method):
    parents = [
        save_with_value_head(perturb_weights(reference_model, seed), f"m{seed}", 4.0 * seed)
        for seed in (1, 2)
    ]
    parents[1] = ia.HookedTransformer.from_pretrained(parents[1])
    options = {} if method == "average" else SMALL_CALIBRATION
    merged = ia.merge(parents, method=method, weights="3,1", **options)
    merged("text")  # wraps the model
    merged.save("out")
    assert read_value_head() == 5


def test_value_head_of_one_parent_is_kept(reference_model):
    module = copy.deepcopy(reference_model)
    module.v_head = torch.nn.ModuleDict({"summary": torch.nn.Linear(32, 1)})
    torch.nn.init.constant_(module.v_head.summary.weight, 3)
    base = save_checkpoint(reference_model, "base")
    ia.merge([base, wrap_model(module)], method="ties", base=base, out="out")
    assert read_value_head() == 3


def test_value_head_files_are_merged_into_a_value_head_file(reference_model):
    parents = [save_checkpoint(reference_model, name) for name in "ab"]
    save_file({VALUE_HEAD: torch.ones(1, 32)}, "a/value_head.safetensors")
    torch.save({VALUE_HEAD: torch.full((1, 32), 3.0)}, "b/value_head.bin")
    ia.merge(parents, method="average", out="out")
    assert load_file("out/value_head.safetensors")[VALUE_HEAD].unique().item() == 2
    assert compute_max_log_prob_difference(load_exported_model("out"), reference_model) < 1e-5


def test_save_keeps_tensors_that_loading_ignores(reference_model):
    directory = save_with_value_head(reference_model, "a", 2.0)
    ia.HookedTransformer.from_pretrained(directory).save("out")
    assert read_value_head() == 2


def test_steps_that_would_invalidate_a_value_head_are_rejected(reference_model):
    a = save_with_value_head(reference_model, "a", 1.0)
    b = save_with_value_head(reference_model, "b", 1.0, output_count=2)
    for method in ("rotate", "refit", "union", "distill"):
        with pytest.raises(ia.InputError, match=VALUE_HEAD):
            ia.merge([a, a], method=method)
    with pytest.raises(ia.InputError, match=VALUE_HEAD):
        ia.align(a, a)
    with pytest.raises(ia.InputError, match=r"\[1, 32\] in a and \[2, 32\] in b"):
        ia.merge([a, b], method="average")


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama"])
def test_float64_parents_are_not_rounded(architecture):
    model = perturb_weights(create_model(architecture).double(), 0, noise_std=1e-9)
    module = load_exported_model(save_checkpoint(model, "source"))
    hooked = ia.HookedTransformer.from_pretrained(module, dtype="float64")
    ia.merge([module, hooked], method="average", dtype="float64", out="merged")
    ia.align(module, hooked, method="permute", dtype="float64", out="aligned", **SMALL_CALIBRATION)
    for output_directory in ("merged", "aligned/a", "aligned/b"):
        actual = load_exported_model(output_directory).state_dict()
        torch.testing.assert_close(actual, model.state_dict(), atol=0, rtol=0)


def test_streamed_merge_computes_on_the_recorded_device(gpu, model_directories, monkeypatch):
    devices = set()
    compute_weighted_sum = elementwise.compute_weighted_sum

    def record_device(tensors, factors):
        devices.add(str(tensors[0].device))
        return compute_weighted_sum(tensors, factors)

    monkeypatch.setattr(elementwise, "compute_weighted_sum", record_device)
    merged = ia.merge(model_directories[:1] * 2, method="average", device="cuda", out="out")
    assert devices == {info.device for info in merged.provenance.models.values()} == {"cuda:0"}


@pytest.mark.parametrize(
    ("architecture", "settings", "overrides"),
    [
        ("qwen2", {"use_sliding_window": False}, {"max_window_layers": 21, "sliding_window": 9}),
        ("qwen2", {"max_window_layers": 3}, {"use_sliding_window": False}),
        ("gpt2", {}, {"n_inner": 128, "activation_function": "gelu_pytorch_tanh"}),
    ],
)
def test_config_keys_without_effect_are_ignored(architecture, settings, overrides):
    a = create_model(architecture, **settings)
    b = create_model(architecture, **settings | overrides)
    merged = ia.merge([wrap_model(a), wrap_model(b)], method="average+repair", **SMALL_CALIBRATION)
    assert merged.notes == []
    assert compute_max_log_prob_difference(merged, b) < 1e-3


def test_each_parent_runs_with_its_rotary_and_window_settings():
    """The weights are equal, so only `rope_theta` and the window separate the parents."""
    models = [
        create_model("mistral"),
        create_model("mistral", rope_theta=50.0, sliding_window=None),
    ]
    device_config = DeviceConfig.from_options("cpu")
    inputs = read_inputs([wrap_model(model) for model in models], device_config)
    factory = MergerFactory.from_options(
        calibration=None, n=None, column=None, tokens=256, context=32, steps=1, seed=0
    )
    merger = factory.create_merger([model.checkpoint for model in inputs], [1, 1], device_config)
    sequences = merger.calibration.validation_sequences
    divergences = []
    for document in sequences.split_documents():
        first, second = (Categorical(logits=compute_logits(model, document)) for model in models)
        divergences.append(kl_divergence(first, second))
    expected = torch.cat(divergences).mean().item()
    assert expected > 0.01
    assert merger.kl_between_parents == pytest.approx(expected, rel=1e-3)
    # The parents' sampling seeds are equal, so only their settings make their samples differ.
    assert not torch.equal(sequences.tokens[0::2], sequences.tokens[1::2])


def test_auto_exports_the_first_parents_rotary_settings():
    long_context = create_model("llama", rope_theta=5e5, max_position_embeddings=320)
    parents = [
        save_checkpoint(long_context, "long"),
        save_checkpoint(create_model("llama", 1), "other"),
    ]
    ia.merge(parents, out="out", **SMALL_CALIBRATION)
    config = AutoConfig.from_pretrained("out")
    assert (config.rope_parameters["rope_theta"], config.max_position_embeddings) == (5e5, 320)
    a, b = ia.align(parents[::-1], out="aligned", **SMALL_CALIBRATION)
    assert compute_max_log_prob_difference(a, load_exported_model("other")) < 1e-3
    assert compute_max_log_prob_difference(b, long_context) < 1e-3
    assert compute_max_log_prob_difference(load_exported_model("aligned/b"), long_context) < 1e-3


def test_classifier_loaded_as_language_model_is_saved_as_classifier():
    base = save_checkpoint(create_model("llama", tie_word_embeddings=True), "base")
    classifier = create_classifier(base, 1, num_labels=1)
    ia.HookedTransformer.from_pretrained(save_checkpoint(classifier, "a")).save("out")
    assert AutoConfig.from_pretrained("out").architectures == [type(classifier).__name__]
    torch.testing.assert_close(load_file("out/model.safetensors"), dict(classifier.state_dict()))


def test_audit_reads_float64_modules_without_rounding():
    module = perturb_weights(create_model("llama").double(), 0, noise_std=1e-9)
    module.config.name_or_path = save_checkpoint(module, "source")
    resolver = AuditInputResolver(
        DeviceConfig.from_options("cpu", "float64"), None, None, is_remote=False
    )
    actual = (
        resolver._resolve_model(module, "source").open_checkpoint().load_tensor("lm_head.weight")
    )
    torch.testing.assert_close(actual, module.lm_head.weight, atol=0, rtol=0)
