import math

import numpy as np
import pytest

import interp_audit as ia
from interp_audit.patching.activation.handoff import compute_handoff


def create_synthetic_pairs(template, edit_recovery, last_recovery, noise=0.0, n=40):
    """Return `n` pairs with the recovery curves `edit_recovery` and `last_recovery`."""
    rng = np.random.default_rng(0)

    def compute_delta_k(curve, effect):
        return (np.array(curve) * effect + noise * rng.normal(size=len(curve))).tolist()

    return [
        template.model_copy(
            update={"original": str(index), "k": math.log(2) + effect, "edit_is_last": False}
            | {
                "edit_delta_k": compute_delta_k(edit_recovery, effect),
                "last_delta_k": compute_delta_k(last_recovery, effect),
            }
        )
        for index, effect in enumerate(rng.normal(size=n))
    ]


@pytest.fixture
def result(model):
    return ia.patch(model, n=6)


def test_known_depths_are_recovered(result):
    pairs = create_synthetic_pairs(result.pairs[0], [0.8, 0.6, 0.2, 0], [0, 0, 0.1, 0.9])
    edited_at_end = pairs[0].model_copy(update={"edit_is_last": True, "k": 50.0})
    handoff = compute_handoff([*pairs, edited_at_end], 0)
    assert handoff.n == 40
    assert handoff.half_depth == pytest.approx(2.5 / 4)
    assert handoff.crossover_depth == pytest.approx(3.1 / 4)


def test_interval_covers_true_depth_and_narrows_with_n(result):
    curves = [1, 0.75, 0.25, 0], [0, 0.1, 0.5, 1]
    small_sample, large_sample = (
        compute_handoff(create_synthetic_pairs(result.pairs[0], *curves, 0.3, n), 0)
        for n in (30, 480)
    )
    assert large_sample.half_depth_interval[0] < 2.5 / 4 < large_sample.half_depth_interval[1]
    assert np.ptp(large_sample.half_depth_interval) < np.ptp(small_sample.half_depth_interval) / 2


def test_depths_are_searched_from_peak_of_edit_curve(result):
    handoff = compute_handoff(
        create_synthetic_pairs(result.pairs[0], [0.01, 0.4, 0.1, 0], [0.04, 0.1, 0.7, 1]), 0
    )
    assert handoff.half_depth == pytest.approx((2 + 2 / 3) / 4)
    assert handoff.crossover_depth == pytest.approx((2 + 1 / 3) / 4)


def test_crossover_is_first_layer_if_last_token_always_leads(result):
    handoff = compute_handoff(
        create_synthetic_pairs(result.pairs[0], [0.4, 0.2, 0.1, 0], [0.5, 0.6, 0.7, 1]), 0
    )
    assert handoff.crossover_depth == 1 / 4


def test_depths_are_undefined_without_positive_recovery(result):
    handoff = compute_handoff(
        create_synthetic_pairs(result.pairs[0], [-0.2, -0.1, 0], [0, 0.5, 1]), 0
    )
    assert (handoff.half_depth, handoff.crossover_depth) == (None, None)


def test_handoff_is_independent_of_positions(model, result):
    last = ia.patch(model, n=6, positions="last")
    curve = [row.last_recovery for row in result.handoff.layers]
    assert curve == pytest.approx([row.recovery for row in last.layers], abs=1e-3)
    assert last.handoff.crossover_depth == pytest.approx(result.handoff.crossover_depth, abs=1e-3)


def test_models_are_compared_on_paired_draws(model, result):
    early, late = (
        result.model_copy(
            update={
                "pairs": create_synthetic_pairs(
                    result.pairs[0], edit_recovery, [0, 0, 0.5, 1], 0.05
                )
            }
        )
        for edit_recovery in ([1, 0.5, 0.2, 0], [1, 0.9, 0.5, 0])
    )
    shifted, identical, _ = ia.compare_handoffs([early, late, early])
    assert shifted["half_depth"] == pytest.approx(-0.25, abs=0.02)
    assert shifted["half_depth_interval"][1] < 0
    assert identical["half_depth_interval"] == (0, 0)
    with pytest.raises(ia.InputError, match="different pairs"):
        ia.compare_handoffs([result, ia.patch(model, n=6, seed=1)])
