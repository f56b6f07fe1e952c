"""Attaching a controller to a model, and checking that it was fitted on that model."""

import shutil

import pytest
import torch

import interp_audit as ia
from interp_audit.controllers.model_signature import ModelMismatchError
from tests.helpers.controller_factory import (
    create_random_gates,
    read_dense_gates,
    write_controller_file,
)
from tests.helpers.model_factory import create_model, encode_text, wrap_model
from tests.helpers.reference_forward import (
    compute_delta_k,
    compute_logits,
    compute_nll,
    create_gate_edits,
    get_blocks,
)

GATES = {(0, 3): 0.04, (2, 31): -0.01}
TOKEN_IDS = encode_text("The cat sat down")


def test_ntkmirror_file_matches_reference_forward_pass(any_family):
    reference_model, model = any_family
    layer_path = next(
        name
        for name, module in reference_model.named_modules()
        if module is get_blocks(reference_model)
    )
    path = write_controller_file("c.pt", create_random_gates(0), 0.5, layer_path=layer_path)
    edits = create_gate_edits(read_dense_gates(path))
    with ia.Controller.load(path).attached(model):
        torch.testing.assert_close(
            model(list(TOKEN_IDS))[0],
            compute_logits(reference_model, TOKEN_IDS, edits),
            atol=1e-4,
            rtol=0,
        )
    torch.testing.assert_close(
        model(list(TOKEN_IDS))[0], compute_logits(reference_model, TOKEN_IDS), atol=1e-4, rtol=0
    )
    result = ia.eval(model, ["The cat sat down"], controller=path)
    assert result.rows[0].nats == pytest.approx(
        compute_nll(reference_model, TOKEN_IDS, 1, edits), abs=1e-4
    )


def test_layer_input_gates_match_forward_pre_hooks(any_family):
    reference_model, model = any_family
    layer_path = model.network.architecture.layer_path
    path = write_controller_file(
        "c.pt", create_random_gates(1), 0.5, layer_path=layer_path, hook_site="layer_input"
    )
    handles = [
        block.register_forward_pre_hook(
            lambda _, inputs, log_gates=log_gates: (inputs[0] * log_gates.exp(), *inputs[1:])
        )
        for block, log_gates in zip(
            get_blocks(reference_model), read_dense_gates(path), strict=True
        )
    ]
    expected = compute_nll(reference_model, TOKEN_IDS)
    for handle in handles:
        handle.remove()
    assert ia.eval(model, ["The cat sat down"], controller=path).rows[0].nats == pytest.approx(
        expected, abs=1e-4
    )


def test_weight_signature_accepts_moved_or_cast_models_and_rejects_others(model_directories):
    fitted = ia.fit(model_directories[0], "sample", gates=8, steps=1, out="c.pt")
    text = ["The cat sat"]
    assert ia.eval(shutil.copytree(model_directories[0], "moved"), text, controller="c.pt").n == 1
    for dtype in ("bfloat16", "float16", "float64"):
        assert ia.eval(model_directories[0], text, controller="c.pt", dtype=dtype).n == 1
    fine_tuned = create_model("llama")
    get_blocks(fine_tuned)[1].self_attn.v_proj.weight.add_(0.003)
    for other in (wrap_model(create_model("llama", seed=1)), wrap_model(fine_tuned)):
        with (
            pytest.raises(ModelMismatchError, match=r"different weights.*`allow_mismatch=True`"),
            fitted.attached(other),
        ):
            pass
        result = ia.eval(other, text, controller=fitted, allow_mismatch=True)
        assert any("different weights" in note for note in result.notes)
    with pytest.raises(ia.InputError, match=r"3 layers of hidden size 32 at model.layers, and 4"):
        ia.eval(model_directories[1], text, controller="c.pt", allow_mismatch=True)


def test_files_without_weight_signature_are_compared_by_hub_id():
    names = [
        "EleutherAI/pythia-70m",
        "pythia-70m",
        "EleutherAI/pythia-70m-deduped",
        "/full_id/directory",
    ]
    full_id, alias, other, local = (
        write_controller_file(f"{index}.pt", GATES, model_name=name)
        for index, name in enumerate(names)
    )
    assert not any(
        "weights" in warning
        for warning in ia.compose([full_id, alias], weights=[0.5, 0.5]).warnings
    )
    assert "cannot be compared" in ia.compose([full_id, local]).warnings[0]
    assert "different weights" in ia.inspect([full_id, other]).warnings[0]
    with pytest.raises(ia.InputError, match="different weights"):
        ia.compose([full_id, other])


def test_controller_applies_to_both_runs_of_patch_and_robustness(
    reference_model, model, model_directories
):
    path = write_controller_file("c.pt", create_random_gates(0), 0.5)
    edits = create_gate_edits(read_dense_gates(path))
    pair = ("the cat sat down", "thecat sat down")
    original, modified = map(encode_text, pair)
    [patched] = ia.patch(model, pairs=[pair], positions="last", controller=path).pairs
    expected = compute_delta_k(reference_model, original, modified, "resid", 1, None, -1, edits)
    assert patched.delta_k[1] == pytest.approx(expected, abs=1e-4)
    options = {"pairs": [pair], "cache": "cache"}
    base = ia.robustness(model_directories[:2], **options)
    controlled = ia.robustness(model_directories[:2], controller=path, **options)
    assert controlled.models[0].k == pytest.approx([patched.k], abs=1e-4) != base.models[0].k
    assert controlled.models[1].k == pytest.approx(base.models[1].k)
    [[attached], unattached] = (info.attached for info in controlled.provenance.models.values())
    assert attached.startswith("blocks.{0,1,2}.hook_resid_post: c.pt") and unattached == []
    assert ia.robustness(model_directories[:1], **options).models[0].k == base.models[0].k
    with pytest.raises(ia.InputError, match="have different shapes"):
        ia.robustness(model_directories[1:], controller=path, **options)


def test_attached_controller_is_reported_and_cannot_be_attached_twice(model):
    controller = ia.Controller.load(write_controller_file("c.pt", GATES))
    with controller.attached(model):
        assert ia.eval(model, ["The cat"]).controller == "c.pt"
        for result in (
            ia.patch(model, n=1),
            ia.generate(model, "A", max_new_tokens=1),
            ia.fit(model, "sample", steps=1),
        ):
            assert "throughout: c.pt" in " ".join(result.notes)
        with pytest.raises(ia.InputError, match="would be applied twice"):
            ia.eval(model, ["The cat"], controller="c.pt")
        with pytest.raises(ia.InputError, match="requires the base model"):
            ia.compose("c.pt", model=model, data=["sample"])
    assert ia.eval(model, ["The cat"]).controller is None


@pytest.mark.parametrize(
    ("stored_revision", "requested_revision", "expected"),
    [
        (None, "main", True),
        (None, "step1000", False),
        ("step1000", "step1000", True),
        ("step1000", "main", False),
        ("a" * 40, "main", True),
        ("b" * 40, "main", None),
    ],
)
def test_file_without_weight_signature_is_compared_by_revision(
    stored_revision, requested_revision, expected
):
    path = write_controller_file("c.pt", GATES, model_name="o/m", model_revision=stored_revision)
    signature = ia.Controller.load(path).signature
    assert (
        signature.has_same_weights(
            signature.model_copy(update={"model_revision": "a" * 40, "branch": requested_revision})
        )
        is expected
    )


def test_attaching_to_a_transformers_model_is_rejected(reference_model):
    controller = ia.Controller.load(write_controller_file("c.pt", GATES))
    with (
        pytest.raises(ia.InputError, match="got LlamaForCausalLM"),
        controller.attached(reference_model),
    ):
        pass
