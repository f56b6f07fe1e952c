"""Ratios and conclusions need a clear effect. The results are built from synthetic effects."""

import numpy as np
import pytest

import interp_audit as ia
from interp_audit.data.sources import Pair
from interp_audit.patching.activation.recovery import analyze_sweep
from interp_audit.patching.activation.sweep import PatchEffects, SweepConfig
from interp_audit.patching.token_alignment import align_pairs
from interp_audit.reports.patch.result import PatchResult

EDIT_CURVE = np.array([1, 0.75, 0.25, 0])
LAST_CURVE = np.array([0, 0.1, 0.5, 1])


@pytest.fixture
def create_result(model):
    provenance = ia.patch(model, n=1).provenance

    def create_from_effects(
        effects, edit_scale=1.0, control=0.01, site="resid", shared_sentence=False
    ):
        indices = [0] * len(effects) if shared_sentence else range(len(effects))
        pairs = [Pair(f"{i} the cat sat on", f"{i} the dog sat on", "custom") for i in indices]
        curves = np.stack([edit_scale * EDIT_CURVE, LAST_CURVE], -1)[:, None]
        sweep = [
            PatchEffects(
                pair=pair,
                total_effect=effect,
                positions=[pair.edit_position, -1],
                delta_k=effect * curves,
                control_delta_k=np.full((4, 1, 1), control),
                kl_to_uniform=5,
            )
            for pair, effect in zip(align_pairs(pairs, model.tokens), effects, strict=True)
        ]
        config = SweepConfig(site, position_mode="edit", control_count=1, seed=0)
        return analyze_sweep(
            PatchResult, pairs, sweep, config, unk_rate=0, provenance=provenance, notes=[]
        )

    return create_from_effects


@pytest.mark.parametrize(
    "options",
    [
        {"effects": [0.02]},
        {"effects": [0.019, -0.108], "edit_scale": -4, "control": 1.9},  # like GPT-2's France/Spain
        {"effects": [0.25], "edit_scale": 4},
        {"effects": [1e-6, -1e-6] * 30},
        {"effects": [0.1] * 60, "shared_sentence": True},
    ],
)
def test_unclear_effect_gives_raw_values_and_no_ratio(create_result, options):
    result = create_result(**options)
    for row in result.layers:
        assert (row.recovery, row.control_recovery, row.excess_recovery) == (None, None, None)
        assert row.recovery_interval is None
    expected = np.mean(options["effects"]) * options.get("edit_scale", 1) * EDIT_CURVE
    assert [row.delta_k for row in result.layers] == pytest.approx(expected)
    assert (result.handoff.half_depth, result.handoff.crossover_depth) == (None, None)
    assert {row.edit_recovery for row in result.handoff.layers} == {None}
    [_, explanation] = result.format_headlines()
    assert explanation.startswith("Recovery is undefined: the edits change the entropy by only")
    for name in ("layers", "handoff"):
        figure = result.figure(name)
        assert "too small to divide by" in figure.layout.title.text and not figure.layout.shapes
    assert result.figure("layers").data[-1].y == pytest.approx(expected)


def test_unclear_effect_shows_raw_values_for_heads(create_result):
    result = create_result([0.02], site="head")
    assert {row.recovery for row in result.heads} == {None}
    assert result.figure("heads").data[0].z[0] == pytest.approx(0.02 * EDIT_CURVE)
    assert "largest delta_k" in str(result)


@pytest.mark.parametrize("effects", [[1.5], [-0.3], [0.2, -0.2], [0.05, -0.05] * 30])
def test_clear_effect_gives_recovery_and_handoff(create_result, effects):
    result = create_result(effects)
    assert [row.recovery for row in result.layers] == pytest.approx(EDIT_CURVE)
    assert result.layers[0].control_recovery is not None
    assert result.handoff.half_depth == pytest.approx(2.5 / 4)


def test_large_baseline_makes_only_baseline_recovery_undefined(create_result):
    result = create_result([0.3], control=2)
    row = result.layers[0]
    assert (row.recovery, row.control_delta_k) == pytest.approx((1, 2))
    assert (row.control_recovery, row.excess_recovery) == (None, None)
    assert "baseline's recovery is undefined" in " ".join(result.format_headlines())
    assert create_result([1], control=3).layers[0].control_recovery == pytest.approx(3)


def test_handoff_needs_a_clear_peak(create_result):
    result = create_result([1.5], edit_scale=0.01)
    assert (result.handoff.half_depth, result.handoff.crossover_depth) == (None, None)
    assert "no clear peak" in result.format_headlines()[-1]
    assert create_result([1.5] * 9, edit_scale=0.01).handoff.half_depth == pytest.approx(2.5 / 4)


def test_handoffs_are_not_compared_if_one_effect_is_unclear(create_result):
    [row] = ia.compare_handoffs([create_result([1.5]), create_result([0.02])])
    assert (row["half_depth"], row["crossover_depth"]) == (None, None)
