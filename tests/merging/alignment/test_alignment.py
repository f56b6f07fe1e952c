import json

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import interp_audit as ia
from interp_audit.merging.alignment import aligners
from interp_audit.merging.alignment.exactness import InexactAlignmentError
from interp_audit.merging.alignment.symmetries import BasisTransform
from tests.helpers.model_factory import create_model, wrap_model
from tests.helpers.reference_forward import get_blocks
from tests.helpers.synthetic import (
    ALIGNABLE_ARCHITECTURES,
    SMALL_CALIBRATION,
    compute_max_log_prob_difference,
    get_block_views,
    load_exported_model,
    permute_model,
    perturb_weights,
    reset_norm_weights,
    rotate_model,
)

VARIANTS = [
    *((architecture, {}) for architecture in ALIGNABLE_ARCHITECTURES),
    ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    ("gpt_neox", {"use_parallel_residual": False, "rotary_pct": 1.0}),
]


@pytest.mark.parametrize("method", ["permute+forced", "procrustes+forced", "rotate", "learned"])
@pytest.mark.parametrize(("architecture", "config_overrides"), VARIANTS)
def test_alignment_changes_weights_but_preserves_log_probs(architecture, config_overrides, method):
    parents = [create_model(architecture, seed, **config_overrides) for seed in (0, 1)]
    steps = {"steps": 6} if method == "learned" else {}
    result = ia.align(
        *map(wrap_model, parents), method=method, out="out", **steps, **SMALL_CALIBRATION
    )
    for parent, subdirectory, wrapped in zip(parents, "ab", result, strict=True):
        assert (
            compute_max_log_prob_difference(parent, load_exported_model(f"out/{subdirectory}"))
            < 1e-4
        )
        assert compute_max_log_prob_difference(parent, wrapped) < 1e-4
    assert 0 < result.max_logprob_error < 2e-4
    aligned_embeddings, original_embeddings = (
        model.get_input_embeddings().weight for model in (load_exported_model("out/b"), parents[1])
    )
    assert not torch.allclose(aligned_embeddings, original_embeddings, atol=0.1)


@pytest.mark.parametrize("architecture", ALIGNABLE_ARCHITECTURES)
def test_permute_exactly_inverts_a_known_permutation(architecture):
    parent = create_model(architecture)
    permuted = permute_model(parent)
    assert compute_max_log_prob_difference(parent, permuted) < 1e-4
    ia.align(
        wrap_model(parent), wrap_model(permuted), method="permute", out="out", **SMALL_CALIBRATION
    )
    for subdirectory in "ab":
        actual = load_exported_model(f"out/{subdirectory}")
        assert actual.config.tie_word_embeddings == parent.config.tie_word_embeddings
        torch.testing.assert_close(actual.state_dict(), parent.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["procrustes", "rotate"])
@pytest.mark.parametrize("architecture", ALIGNABLE_ARCHITECTURES)
def test_merge_with_rotated_copy_equals_parent(architecture, method):
    parent = reset_norm_weights(create_model(architecture))
    rotated = rotate_model(parent, within_heads=method == "rotate")
    models = [wrap_model(parent), wrap_model(rotated)]
    assert compute_max_log_prob_difference(parent, rotated) < 1e-4
    assert compute_max_log_prob_difference(parent, ia.merge(models, method="average")) > 0.5
    assert (
        compute_max_log_prob_difference(
            parent, ia.merge(models, method=method, **SMALL_CALIBRATION)
        )
        < 1e-3
    )
    assert ia.align(models, method=method, **SMALL_CALIBRATION).distance_after < 2e-3


@settings(max_examples=6, phases=[Phase.generate])
@given(st.sampled_from(ALIGNABLE_ARCHITECTURES), st.integers(0, 10**6), st.floats(0.1, 3))
def test_merge_of_three_rotated_copies_equals_parent(architecture, seed, weight):
    parent = reset_norm_weights(create_model(architecture, seed))
    copies = [rotate_model(parent, seed + i) for i in range(3)]
    merged = ia.merge(
        map(wrap_model, copies), method="rotate", weights=[1, weight, 2], **SMALL_CALIBRATION
    )
    assert compute_max_log_prob_difference(parent, merged) < 2e-3


def test_rotate_aligns_multi_query_attention():
    parent = reset_norm_weights(create_model("llama", num_key_value_heads=1))
    models = [wrap_model(parent), wrap_model(rotate_model(parent))]
    assert (
        compute_max_log_prob_difference(
            parent, ia.merge(models, method="rotate", **SMALL_CALIBRATION)
        )
        < 1e-3
    )


def test_transform_that_increases_weight_distance_is_skipped_unless_forced(
    reference_model, monkeypatch
):
    bad_permutation = BasisTransform(torch.arange(32).roll(1))
    monkeypatch.setattr(aligners, "find_residual_permutation", lambda statistics: bad_permutation)
    models = [wrap_model(reference_model), wrap_model(perturb_weights(reference_model, 0))]
    default, forced = (
        ia.align(models, method=method, **SMALL_CALIBRATION)
        for method in ("M1_perm_avg", "permute+forced")
    )
    assert default.distance_after == default.distance_before < 0.2
    assert forced.distance_after > 0.8


def test_inexact_alignment_raises_and_writes_nothing(reference_model, monkeypatch, tmp_path):
    monkeypatch.setattr(aligners, "fold_layer_norms", lambda weights, dimensions: weights)
    with pytest.raises(InexactAlignmentError, match="changed a log-probability of parent 2"):
        ia.align(
            wrap_model(reference_model),
            wrap_model(create_model("llama", 1)),
            out="out",
            **SMALL_CALIBRATION,
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("architecture", ["gpt_neox", "llama"])
def test_alignment_is_exact_with_dead_heads_and_neurons(architecture):
    parents = [create_model(architecture, seed) for seed in (0, 1)]
    for block in get_blocks(parents[1]):
        views = get_block_views(parents[1], block)
        q, _, v = views.qkv
        q.weight[0] = 0
        v.weight[1] = 0
        views.o.weight[:, :8] = 0
        views.mlp_inputs[-1].weight[:5] = 0
    result = ia.align(*map(wrap_model, parents), **SMALL_CALIBRATION)
    assert compute_max_log_prob_difference(parents[1], result.b) < 1e-3


def test_report_is_saved_with_both_models_and_force_preserves_other_files(
    reference_model, tmp_path
):
    result = ia.align(
        wrap_model(reference_model), wrap_model(reference_model), out="out", **SMALL_CALIBRATION
    )
    assert ia.load_result("out/b") == result.report
    assert json.loads(result.to_json())["kinship"][0]["relation"] == "identical"
    with pytest.raises(ia.InputError, match="not empty"):
        result.save("out")
    (tmp_path / "out/a/notes.txt").write_text("mine")
    result.save("out", force=True)
    assert (tmp_path / "out/a/notes.txt").read_text() == "mine"
    assert compute_max_log_prob_difference(reference_model, load_exported_model("out/a")) < 1e-4


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("gemma2", {}, "gemma2 model, whose symmetries are not known"),
        ("llama", {"method": "rotate+refit"}, "use merge"),
        ("llama", {"dtype": "bfloat16"}, "Half precision"),
        ("llama", {"calibration": ["Too short."]}, r"only \d tokens"),
    ],
)
def test_align_rejects_invalid_input(architecture, options, message):
    model = wrap_model(create_model(architecture))
    with pytest.raises(ia.InputError, match=message):
        ia.align(model, model, **options)
