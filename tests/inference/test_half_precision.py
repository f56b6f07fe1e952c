from pathlib import Path

import numpy as np
import pytest

import interp_audit as ia
from interp_audit.data.sources import read_sentences
from tests.helpers.model_factory import create_model, wrap_model


def create_dtype_pair(family, device="cpu"):
    """Return two models with the same bfloat16 weights, in bfloat16 and in float32."""
    reference_model = create_model(family)
    for weight in reference_model.parameters():
        weight.copy_(weight.bfloat16())
    return [
        wrap_model(reference_model, dtype=dtype, device=device) for dtype in ("bfloat16", "float32")
    ]


def get_effect_and_noise(result, metric_name):
    [info] = result.provenance.models.values()
    [rounding] = [entry for entry in info.rounding if metric_name in entry.figure]
    return rounding.effect, rounding.noise


def compute_expected_rms(half_values, float32_values):
    """Return the root mean squares of `float32_values` and of the differences, within 10%."""
    arrays = np.array(float32_values), np.subtract(half_values, float32_values)
    return pytest.approx([np.sqrt(np.mean(values**2)) for values in arrays], rel=0.1)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3", "gemma2"])
def test_noise_equals_difference_from_float32(family, device, request):
    if device == "cuda":
        request.getfixturevalue("gpu")
    results = [ia.patch(model, n=6, controls=0) for model in create_dtype_pair(family, device)]
    delta_k = [[pair.delta_k for pair in result.pairs] for result in results]
    assert get_effect_and_noise(results[0], "delta_k") == compute_expected_rms(*delta_k)
    assert not any(info.rounding for info in results[1].provenance.models.values())


def test_every_analysis_reports_noise_and_effect():
    models = create_dtype_pair("llama")
    texts = read_sentences("sample")[:8]
    half_result, float32_result = (ia.robustness(model, n=8) for model in models)
    assert get_effect_and_noise(half_result, "K") == compute_expected_rms(
        *(np.array(result.models[0].k) - np.log(2) for result in (half_result, float32_result))
    )
    sentence = "by {1:.2g}, beside a size of {0:.2g}".format(
        *get_effect_and_noise(half_result, "K")
    )
    assert sentence in " ".join(repr(half_result).split())
    assert sentence in Path(half_result.save("run"), "report.html").read_text()
    assert ia.load_result("run").provenance == half_result.provenance

    likelihood_results = [ia.eval(model, texts) for model in models]
    losses = [[row.nats / row.tokens for row in result.rows] for result in likelihood_results]
    assert get_effect_and_noise(likelihood_results[0], "nats/token") == compute_expected_rms(
        *losses
    )
    pair_results = [ia.eval(model, create_minimal_pairs(texts)) for model in models]
    margins = [
        [row.good_log_prob - row.bad_log_prob for row in result.rows] for result in pair_results
    ]
    assert get_effect_and_noise(pair_results[0], "margin") == compute_expected_rms(*margins)

    fitted = ia.fit(models[0], read_sentences("sample")[20:60], gates=40, max_log_gate=0.5, steps=4)
    composition = ia.compose(fitted, model=models[0], data=[texts])
    controlled_results = [ia.eval(model, texts, controller=fitted) for model in models]
    gains = np.subtract(
        losses, [[row.nats / row.tokens for row in result.rows] for result in controlled_results]
    )
    assert get_effect_and_noise(composition, "gain") == compute_expected_rms(*gains)
    assert 0 < get_effect_and_noise(fitted, "gain")[1] < get_effect_and_noise(fitted, "gain")[0]


def create_minimal_pairs(texts):
    return [{"good": text, "bad": text.replace(" ", "", 1)} for text in texts]


def test_user_hook_limits_report_to_load_time_kl():
    model = create_dtype_pair("llama")[0]
    with model.hooks([("blocks.0.hook_mlp_out", lambda x, hook: x)]):
        result = ia.robustness(model, n=2)
    assert not result.provenance.models[model.name].rounding
    assert "differs from float32" in " ".join(result.notes)
