from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import interp_audit as ia
from interp_audit.merging.audit.predictors import compute_linear_cka
from tests.helpers.synthetic import load_exported_model

OPTIONS = {"n": 6, "tokens": 512, "methods": "average,permute"}


def flatten_weights(state_dict, include_embeddings=True):
    names = [name for name in sorted(state_dict) if include_embeddings or "embed" not in name]
    return torch.cat([state_dict[name].flatten() for name in names])


def compute_relative_distance(x, y):
    return (2 * (x - y).norm() / (x.norm() + y.norm())).item()


def compute_cosine(x, y):
    return torch.cosine_similarity(x, y, 0).item()


def compute_reference_hsic(x, y):
    """Return the unbiased HSIC estimate from full Gram matrices, up to a constant factor."""
    gram_x, gram_y = (x @ x.T).fill_diagonal_(0), (y @ y.T).fill_diagonal_(0)
    n = len(x)
    sum_term = gram_x.sum() * gram_y.sum() / (n - 1) / (n - 2)
    return (gram_x * gram_y).sum() + sum_term - 2 * (gram_x @ gram_y).sum() / (n - 2)


def test_predictors_match_their_definitions(checkpoints):
    [pair] = ia.audit(checkpoints[:2], **OPTIONS, base=checkpoints[2]).pairs
    states = [load_file(Path(directory, "model.safetensors")) for directory in checkpoints]
    a, b, base = map(flatten_weights, states)
    body_a, body_b = (flatten_weights(state, include_embeddings=False) for state in states[:2])
    tensor_distances = [compute_relative_distance(states[0][k], states[1][k]) for k in states[0]]
    ia.align(*checkpoints[:2], method="permute", tokens=512, out="aligned")
    aligned = [flatten_weights(load_exported_model(f"aligned/{s}").state_dict()) for s in "ab"]
    raw_distance = compute_relative_distance(a, b)
    aligned_distance = compute_relative_distance(*aligned)
    expected = {
        "weight_cosine": compute_cosine(a, b),
        "weight_cosine_body": compute_cosine(body_a, body_b),
        "d_raw": raw_distance,
        "bnd_raw": np.mean(tensor_distances),
        "qmd_perm": aligned_distance,
        "coord_share_perm": 1 - aligned_distance / raw_distance,
        "task_vector_cosine": compute_cosine(a - base, b - base),
        "vocab_overlap": 1,
    }
    actual = pair.predictors
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert 0 < actual["qmd_act_procrustes"] < actual["qmd_act_perm"] < 2**0.5
    assert 0 < actual["cka_mean"] < 1 and len(actual) == 19


def test_model_paired_with_itself_is_reported_as_identical(checkpoints):
    result = ia.audit([checkpoints[0]] * 2, **OPTIONS)
    [pair] = result.pairs
    assert "identical weights" in " ".join(result.format_headlines())
    assert pair.predictors["cka_last"] == pytest.approx(1) and pair.predictors["d_raw"] == 0
    assert pair.predictors["qmd_act_perm"] == pytest.approx(0, abs=2e-3)
    assert pair.predictors["coord_share_perm"] is None
    assert [record.rescue for record in result.records] == [None, None]


def test_linear_cka_uses_the_unbiased_hsic_estimator():
    torch.manual_seed(0)
    x, noise = torch.randn(2, 32, 200, dtype=torch.float64) + 3
    y = x[:, :50] + noise[:, :50]
    normalizer = (compute_reference_hsic(x, x) * compute_reference_hsic(y, y)).sqrt()
    assert compute_linear_cka(x, y) == pytest.approx(compute_reference_hsic(x, y) / normalizer)
    rotation = torch.linalg.qr(torch.randn(200, 200).double()).Q
    assert compute_linear_cka(x, x @ rotation) == pytest.approx(1)
    independent_ckas = [compute_linear_cka(*torch.randn(2, 32, 200)) for _ in range(20)]
    assert abs(np.mean(independent_ckas)) < 0.03
