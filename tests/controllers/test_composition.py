import json
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import interp_audit as ia
from tests.helpers.controller_factory import (
    create_random_gates,
    read_dense_gates,
    write_controller_file,
)


@pytest.fixture
def controller_files():
    a = {(0, 0): 0.04, (0, 1): 0.03, (1, 0): -0.02}
    b = {(0, 0): 0.04, (0, 1): -0.04, (2, 5): 0.02, (2, 6): 0.02}
    return [write_controller_file("A.pt", a), write_controller_file("B.pt", b)]


def test_overlap_statistics_match_hand_computed_values(controller_files):
    result = ia.compose(controller_files, weights="1,0.5", out="c.pt")
    [pair] = result.pairs
    assert (pair.overlap_gates, pair.union_gates, pair.opposing_gates) == (2, 5, 1)
    assert (pair.gate_l2_a, pair.gate_l2_b) == pytest.approx((29**0.5 / 100, 40**0.5 / 100))
    assert pair.gate_cosine == pytest.approx(4 / (29 * 40) ** 0.5, abs=1e-6)
    assert result.clipped_fraction == 0.2 and result.composed.by_layer == [2, 1, 2]
    gates = read_dense_gates("c.pt")
    assert gates[gates != 0].tolist() == pytest.approx([0.05, 0.01, -0.02, 0.01, 0.01], abs=1e-7)
    assert json.loads(Path("composition_report.json").read_text()) == json.loads(result.to_json())
    [flipped] = ia.inspect(controller_files, weights=[1, -1]).pairs
    assert flipped.gate_cosine == pytest.approx(-pair.gate_cosine)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.floats(-3, 3), st.sampled_from([0.05, 0.5])),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([None, 0.1]),
)
def test_composition_is_the_weighted_sum_clipped_once(components, max_log_gate):
    """Each of `components` is a seed, a weight and a bound."""
    paths = [
        write_controller_file(f"{index}.pt", create_random_gates(seed, 50, bound), bound)
        for index, (seed, _, bound) in enumerate(components)
    ]
    weights = [weight for _, weight, _ in components]
    ia.compose(paths, weights=weights, max_log_gate=max_log_gate, out="c.pt", force=True)
    weighted_sum = sum(
        weight * read_dense_gates(path) for weight, path in zip(weights, paths, strict=True)
    )
    expected_bound = max_log_gate or max(bound for _, _, bound in components)
    expected = weighted_sum.clamp(-expected_bound, expected_bound)
    torch.testing.assert_close(read_dense_gates("c.pt"), expected, atol=1e-6, rtol=0)


def test_opposite_weights_cancel_and_a_unit_weight_is_the_identity(model):
    fitted = ia.fit(model, "sample", gates=30, steps=4, max_log_gate=0.3, out="A.pt")
    base_logits = model("The cat sat")
    [pair] = ia.compose([fitted, "A.pt"], weights=[1, -1], out="zero.pt").pairs
    with ia.Controller.load("zero.pt").attached(model):
        assert torch.equal(model("The cat sat"), base_logits)
    assert pair.gate_cosine == pytest.approx(-1)
    assert pair.opposing_gates == 30
    identity = ia.compose("A.pt", weights=1, out="same.pt")
    assert torch.equal(identity.controller.raw, fitted.controller.raw)
    assert identity.clipped_fraction == 0
    assert torch.load("same.pt", weights_only=True)["metadata"]["interp_audit"]["fit"] is None


def test_outputs_are_overwritten_only_with_force(controller_files):
    ia.compose(controller_files, out="ab.pt")
    report = Path("composition_report.json").read_text()
    with pytest.raises(ia.InputError, match=r"ab\.pt exists"):
        ia.compose(controller_files, out="ab.pt")
    for force in (False, True):
        ia.compose(controller_files, weights=[1, 2], out="other.pt", force=force)
    assert Path("composition_report.json").read_text() == report
    assert ia.load_result("other_report.json").weights == [1, 2]
    ia.compose(controller_files, weights=[3, 1], out="ab.pt", force=True)
    assert ia.load_result(".").weights == [3, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "1"}, "one finite number per controller"),
        ({"weights": "1,0,5"}, r"2 in all.*got \[1.0, 0.0, 5.0\]"),
        ({"weights": "1,half"}, "comma-separated numbers"),
        ({"weights": "1,nan"}, "one finite number"),
        ({"weights": "1,1e7"}, "`weights` must be at least"),
        ({"max_log_gate": 0}, "must be above 0"),
        ({"search": True}, "requires `model`"),
        (
            {"model": "m", "data": ["sample"]},
            "`data` needs one source per controller.*expected 2, got 1",
        ),
        ({"model": "m"}, "`data` needs one source per controller.*got 0"),
        ({"out": "composition_report.json"}, "a name of the report"),
        ({"out": "A.pt", "force": True}, "also an input"),
        ({"out": "x" * 300}, "too long"),
        ({"out": "."}, "is a directory"),
    ],
)
def test_invalid_arguments_raise_and_write_no_files(controller_files, options, message):
    with pytest.raises(ia.InputError, match=message):
        ia.compose(controller_files, **({"out": "c.pt"} | options))
    assert sorted(path.name for path in Path().iterdir()) == controller_files


def test_different_hook_sites_are_rejected(controller_files):
    other = write_controller_file("in.pt", {(0, 0): 0.01}, hook_site="layer_input")
    with pytest.raises(ia.InputError, match="stores only one hook site"):
        ia.compose([controller_files[0], other])


def test_layer_table_has_a_distinct_column_for_each_controller():
    names = ["a", "a", "layer", "b_interval", "c"]
    paths = [write_controller_file(name, {(0, 0): 0.01}) for name in names]
    first_row, *_ = ia.inspect(paths).tables()["layers"]
    assert list(first_row) == [
        "layer",
        "a (1)",
        "a (2)",
        "layer (3)",
        "b_interval (4)",
        "c",
        "composed",
    ]
