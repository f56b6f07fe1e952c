import pytest

import interp_audit as ia
from tests.helpers.controller_factory import read_dense_gates
from tests.helpers.model_factory import encode_text, wrap_model
from tests.helpers.reference_forward import compute_delta_k, create_gate_edits
from tests.helpers.synthetic import SMALL_CALIBRATION, load_exported_model, train_tiny_model


def test_patching_a_merge_with_a_controller_matches_transformers():
    parents = [wrap_model(train_tiny_model("llama", seed)) for seed in (0, 1)]
    merged = ia.merge(parents, method="rotate", out="merged", **SMALL_CALIBRATION)
    fitted = ia.fit(merged, "sample", gates=40, steps=8, out="gates.pt")
    pair = ("The cat sat down on the mat", "Thecat sat down on the mat")
    with fitted.controller.attached(merged):
        [actual] = ia.patch(merged, pairs=[pair], positions="last", controls=0).pairs
    reference_model, texts = (
        load_exported_model("merged").requires_grad_(False),
        list(map(encode_text, pair)),
    )
    with_gates, without_gates = (
        [
            compute_delta_k(reference_model, *texts, "resid", layer, None, -1, edits)
            for layer in range(3)
        ]
        for edits in (create_gate_edits(read_dense_gates("gates.pt")), ())
    )
    assert actual.delta_k == pytest.approx(with_gates, abs=2e-5)
    assert actual.delta_k != pytest.approx(without_gates, abs=2e-4)
