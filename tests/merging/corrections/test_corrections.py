import copy
from statistics import fmean

import pytest
import torch

import interp_audit as ia
from interp_audit.data.sources import read_sentences
from interp_audit.merging.calibration import Calibration
from tests.helpers.model_factory import create_model, encode_text, wrap_model
from tests.helpers.reference_forward import compute_logits, get_blocks
from tests.helpers.synthetic import (
    SMALL_CALIBRATION,
    compute_log_probs,
    compute_max_log_prob_difference,
    create_random_parents,
    create_trained_parents,
    load_exported_model,
    permute_model,
    perturb_weights,
    train_tiny_model,
)


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama", "qwen3"])
def test_corrections_reduce_kl_and_export_the_evaluated_model(architecture):
    models = create_trained_parents(architecture)
    mean_kls = []
    original_log_probs = [compute_log_probs(model) for model in models]
    for method in ("rotate", "rotate+refit", "rotate+select+polish"):
        merged = ia.merge(models, method=method, out=method, tokens=8192, context=32)
        assert compute_max_log_prob_difference(merged, load_exported_model(method)) < 1e-4
        assert not merged.trained
        mean_kls.append(fmean(merged.kl_to_parents))
    assert mean_kls[0] > 1.2 * max(mean_kls[1:])
    assert merged.balanced
    assert all(
        torch.equal(compute_log_probs(model), expected)
        for model, expected in zip(models, original_log_probs, strict=True)
    )


@pytest.mark.parametrize("method", ["repair", "refit", "select", "select+polish"])
@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "qwen2", "qwen3"])
def test_correction_preserves_a_perfect_merge(architecture, method):
    parent = create_model(architecture)
    models = [wrap_model(parent), wrap_model(permute_model(parent))]
    assert (
        compute_max_log_prob_difference(
            parent, ia.merge(models, method=f"rotate+{method}", **SMALL_CALIBRATION)
        )
        < 5e-3
    )


def _split_documents(sequences):
    starts = (sequences.positions.flatten() == 0).nonzero()[1:, 0]
    return [tuple(part.tolist()) for part in sequences.tokens.flatten().tensor_split(starts)]


def _capture_linear_outputs(model, documents):
    """Return the outputs [tokens, d_out] of every linear module in the blocks, by name."""
    outputs = {}
    for name, module in get_blocks(model).named_modules():
        if isinstance(module, torch.nn.Linear):
            outputs[name] = []
            module.register_forward_hook(
                lambda _, x, y, name=name: outputs[name].append(y[0].detach())
            )
    for tokens in documents:
        compute_logits(model, tokens)
    return {name: torch.cat(values) for name, values in outputs.items()}


@pytest.fixture
def calibration_split(monkeypatch):
    """The sequences that the latest step was fitted on, and the validation sequences."""
    split = []

    def record_calls(method):
        def record_sequences(self, *args, **kwargs):
            split[:] = method(self, *args, **kwargs), self.validation_sequences
            return split[0]

        monkeypatch.setattr(Calibration, method.__name__, record_sequences)

    record_calls(Calibration.get_statistics_sequences)
    record_calls(Calibration.get_sequences)
    return split


@pytest.mark.parametrize("architecture", ["gpt_neox", "qwen2"])
def test_repair_matches_parent_statistics_measured_with_transformers(
    architecture, calibration_split
):
    ia.merge(
        create_random_parents(architecture),
        method="M5_naive_repair",
        weights=[3, 1],
        out="out",
        **SMALL_CALIBRATION,
    )
    models = [
        create_model(architecture, 0),
        create_model(architecture, 1),
        load_exported_model("out"),
    ]
    a, b, merged = (
        _capture_linear_outputs(model, _split_documents(calibration_split[0])) for model in models
    )
    for name in merged:
        has_bias = get_blocks(models[2]).get_submodule(name).bias is not None
        statistics = []
        for values in (a[name], b[name], merged[name]):
            mean = values.mean(0) * has_bias
            variance = (values - mean).square().mean(0)
            if name.endswith(("q_proj", "k_proj")):
                variance = variance.view(-1, 2, 4).mean(1)
            if name.endswith("query_key_value"):
                pairs = variance.view(4, 3, 8)[:, :2, :2]
                pairs[:] = pairs.mean(2, keepdim=True)
            statistics.append(torch.cat([mean, variance.sqrt().flatten()]))
        torch.testing.assert_close(
            statistics[2], 0.75 * statistics[0] + 0.25 * statistics[1], atol=1e-4, rtol=1e-4
        )


def test_kl_to_parents_matches_exported_model_on_disjoint_validation_set(calibration_split):
    merged = ia.merge(
        create_random_parents("llama"),
        method="rotate+refit",
        calibration="sample",
        out="out",
        context=32,
    )
    training, validation = map(_split_documents, calibration_split)
    assert not {document for document in training if len(document) > 8} & set(validation)
    a, b, exported = (
        torch.cat([compute_logits(model, tokens).detach() for tokens in validation]).log_softmax(-1)
        for model in (
            create_model("llama", 0),
            create_model("llama", 1),
            load_exported_model("out"),
        )
    )
    expected = [(p.exp() * (p - exported)).sum(-1).mean().item() for p in (a, b)]
    assert merged.kl_to_parents == pytest.approx(expected, abs=1e-4)
    assert merged.provenance.data.n == len(read_sentences("sample"))


def test_refit_with_all_weight_on_one_parent_reproduces_it():
    models = create_random_parents("gpt_neox")
    assert (
        compute_max_log_prob_difference(
            models[1], ia.merge(models, method="rotate+refit", weights=[0, 1], **SMALL_CALIBRATION)
        )
        < 2e-3
    )


def test_parent_order_barely_affects_kl():
    forward, backward = (
        ia.merge(create_trained_parents("gpt_neox")[::step], **SMALL_CALIBRATION)
        for step in (1, -1)
    )
    assert forward.kl_to_parents == pytest.approx(backward.kl_to_parents[::-1], rel=0.1)


def test_auto_selects_lowest_validation_loss_without_backpropagation(monkeypatch):
    monkeypatch.setattr(torch.autograd, "backward", None)
    merged = ia.merge(create_trained_parents("llama"), **SMALL_CALIBRATION)
    losses = {
        entry.name.removeprefix("tried: "): entry.loss
        for entry in merged.held_back
        if "tried" in entry.name
    }
    assert {"average", "rotate"} <= set(losses)
    assert merged.method == min(losses, key=losses.get)
    assert merged.held_back[0].loss == pytest.approx(losses[merged.method], abs=1e-5)


def test_auto_skips_expensive_methods_when_there_is_no_loss_barrier(reference_model):
    fine_tunes = [wrap_model(perturb_weights(reference_model, seed)) for seed in (1, 2)]
    merged = ia.merge(fine_tunes, base=wrap_model(reference_model), **SMALL_CALIBRATION)
    assert merged.method == "average"
    assert "skipped the more expensive" in str(merged)
    assert "tried: ties" in [entry.name for entry in merged.held_back]


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "qwen3"])
@pytest.mark.parametrize("method", ["permute+repair", "rotate+select+polish", "learned+distill"])
def test_gpu_merge_matches_cpu_merge(architecture, method):
    options = {"method": method, "calibration": "sample", "context": 32}
    if "learned" in method:
        options["steps"] = 5
    on_cpu, on_gpu = (
        ia.merge(create_trained_parents(architecture), device=device, **options)
        for device in ("cpu", "cuda")
    )
    assert on_gpu.kl_to_parents == pytest.approx(on_cpu.kl_to_parents, rel=0.05)
    assert on_gpu.info.device == "cuda:0"


def test_refit_keeps_token_that_one_parent_suppresses():
    parents = [copy.deepcopy(train_tiny_model("gpt_neox", seed)) for seed in (0, 1)]
    token_id = encode_text(".")[-1]
    norm = parents[1].gpt_neox.final_layer_norm
    unembedding = parents[1].get_output_embeddings().weight
    norm.weight[0] = 0
    norm.bias[0] = 1
    unembedding[token_id, 0] = -300
    merged = ia.merge(map(wrap_model, parents), method="rotate+refit", **SMALL_CALIBRATION)
    expected, actual = (
        compute_log_probs(model)[:, token_id].mean() for model in (parents[0], merged)
    )
    assert abs(actual - expected) < 3
