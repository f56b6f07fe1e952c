"""Every path that runs a model first compares its forward pass with transformers."""

import dataclasses

import pytest
import torch

import interp_audit as ia
from interp_audit.hooks import verification
from interp_audit.models.architectures import ARCHITECTURES
from tests.helpers.model_factory import (
    VOCABULARY,
    create_model,
    encode_text,
    save_checkpoint,
    wrap_model,
)
from tests.helpers.reference_forward import compute_logits, get_blocks


def override_architecture(monkeypatch, family, **changes):
    monkeypatch.setitem(
        ARCHITECTURES, family, dataclasses.replace(ARCHITECTURES[family], **changes)
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_setting_that_the_bridge_ignores_is_rejected(monkeypatch, dtype):
    override_architecture(monkeypatch, "gpt2", required_settings=())
    with pytest.raises(verification.VerificationError):
        wrap_model(create_model("gpt2", scale_attn_weights=False), dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["mistral", "qwen2", "gemma2"])
def test_sliding_window_longer_than_the_probe_is_verified(monkeypatch, family, dtype):
    reference = create_model(family, sliding_window=100)
    model = wrap_model(reference, dtype=dtype)
    assert model.bridge.original_model.config.sliding_window == 100
    assert set(model.network.sliding_windows) - {None} == {100}
    override_architecture(monkeypatch, family, has_sliding_window=False)
    with pytest.raises(verification.VerificationError):
        wrap_model(reference, dtype=dtype)


def test_half_precision_is_verified_without_rounding_or_side_effects(any_family, monkeypatch):
    monkeypatch.setattr(verification, "_MAX_KL", 1e-6)
    monkeypatch.setattr(verification, "_MAX_VOCABULARY_SIZE", 70)
    reference = create_model(any_family[0].config.model_type).bfloat16()
    model = wrap_model(reference, dtype="bfloat16")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert model("The cat").shape[-1] == model.cfg.d_vocab == VOCABULARY
    assert not model.network.has_user_modifications


def test_merge_align_and_audit_verify_checkpoints(monkeypatch):
    paths = [save_checkpoint(create_model("mistral", seed), f"seed{seed}") for seed in (1, 2)]
    override_architecture(monkeypatch, "mistral", has_sliding_window=False)
    with pytest.raises(verification.VerificationError):
        ia.merge(paths, method="average+repair", tokens=256)
    with pytest.raises(verification.VerificationError):
        ia.align(paths, tokens=256)
    with pytest.raises(ia.InputError, match="other predictions with hooks"):
        ia.audit(paths, methods="average", data=["The cat sat on the mat."] * 4)


def test_overflow_in_eager_attention_does_not_reject_a_float16_model():
    """Pythia's attention scores exceed the float16 range before they are scaled."""
    reference = create_model("gpt_neox")
    get_blocks(reference)[2].attention.query_key_value.bias.view(4, 3, 8)[:, :2, -1] = 260
    model = wrap_model(reference, dtype="float16")
    assert not compute_logits(reference.half(), encode_text("The cat")).isfinite().all()
    assert 0 < model.info.rounding_kl < 1
