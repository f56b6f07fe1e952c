from statistics import fmean

import pytest
import torch

import interp_audit as ia
from interp_audit.merging.training.muon import Muon
from tests.helpers.model_factory import create_model
from tests.helpers.synthetic import (
    SMALL_CALIBRATION,
    compute_max_log_prob_difference,
    create_random_parents,
    load_exported_model,
)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
def test_distill_reduces_kl_and_trains_a_control(architecture):
    models = create_random_parents(architecture)
    untrained = ia.merge(models, method="average+repair", **SMALL_CALIBRATION)
    merged = ia.merge(
        models, method="average+repair+distill", steps=25, out="out", **SMALL_CALIBRATION
    )
    assert merged.trained
    assert fmean(merged.kl_to_parents) < 0.8 * fmean(untrained.kl_to_parents)
    assert compute_max_log_prob_difference(merged, load_exported_model("out")) < 1e-4
    _, first_parent, _, control = merged.held_back
    assert control.name.startswith("control")
    assert control.loss < first_parent.loss
    assert compute_max_log_prob_difference(merged.control, models[0]) > 0.01
    assert compute_max_log_prob_difference(models[0], create_model(architecture, 0)) < 1e-5


def test_learned_alignment_has_lower_kl_than_rotate():
    rotated, learned = (
        ia.merge(create_random_parents("gpt_neox"), **options, **SMALL_CALIBRATION)
        for options in ({"method": "rotate"}, {"method": "learned", "steps": 30})
    )
    assert fmean(learned.kl_to_parents) < 0.9 * fmean(rotated.kl_to_parents)
    assert learned.balanced
    assert not learned.trained


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_matches_torch_muon(shape):
    torch.manual_seed(0)
    actual, expected = (torch.zeros(shape, requires_grad=True) for _ in range(2))
    optimizers = [
        Muon([{"params": [actual], "lr": 0.1}]),
        torch.optim.Muon(
            [expected], lr=0.1, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw"
        ),
    ]
    for gradient in torch.randn(4, *shape):
        actual.grad, expected.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm() < 0.03 * expected.norm()
