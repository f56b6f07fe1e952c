"""Reading and writing controller files."""

import json
import zipfile
from pathlib import Path

import pytest
import torch

import interp_audit as ia
from interp_audit.controllers import serialization
from tests.helpers.controller_factory import (
    read_dense_gates,
    write_controller_file,
)
from tests.helpers.paths import FIXTURES

GATES = {(0, 3): 0.04, (2, 31): -0.01}


def test_saved_file_follows_ntkmirror_schema(model):
    ia.fit(model, "sample", gates=20, steps=2, out="c.pt")
    stored = torch.load("c.pt", weights_only=True)
    assert set(stored) == {
        "schema_version",
        "layer_path",
        "n_layers",
        "hidden_size",
        "layer_indices",
        "raw",
        "channel_indices",
        "max_log_gate",
        "hook_site",
        "theory_version",
        "created_at",
        "model_name",
        "model_revision",
        "tokenizer_name",
        "tokenizer_revision",
        "metadata",
    }
    assert (stored["schema_version"], stored["layer_path"]) == (2, "model.layers")
    assert stored["layer_indices"].dtype == stored["channel_indices"].dtype == torch.int64
    assert stored["raw"].dtype == torch.float32 and stored["raw"].isfinite().all()
    assert len((stored["layer_indices"] * 32 + stored["channel_indices"]).unique()) == 20
    assert json.loads(json.dumps(stored["metadata"])) == stored["metadata"]


def test_format_version_1_round_trips():
    path = FIXTURES / "controller_v1.pt"
    ia.Controller.load(path).save("again.pt")
    old, new = (torch.load(name, weights_only=True) for name in (path, "again.pt"))
    assert old["metadata"] == new["metadata"] and old["metadata"]["interp_audit"]["trained_on"]
    assert torch.equal(read_dense_gates(path), read_dense_gates("again.pt"))


@pytest.mark.parametrize(("branch", "revision"), [("main", None), ("step1000", "step1000")])
def test_file_stores_the_requested_revision_and_the_commit_separately(branch, revision):
    """The input has the layout of release 0.4.0, with the commit in `model_revision`."""
    metadata = {"interp_audit": {"format_version": 1, "branch": branch}}
    identity = {"model_name": "o/m", "model_revision": "a" * 40, "metadata": metadata}
    controller = ia.Controller.load(write_controller_file("old.pt", GATES, **identity))
    stored = torch.load(controller.save("new.pt"), weights_only=True)
    assert (stored["model_name"], stored["tokenizer_name"]) == ("o/m", "o/m")
    assert (stored["model_revision"], stored["tokenizer_revision"]) == (revision, revision)
    signature = ia.Controller.load("new.pt").signature
    assert signature == controller.signature
    assert (signature.branch, signature.model_revision) == (branch, "a" * 40)


class CodeExecutingPickle:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"metadata": {"x": CodeExecutingPickle()}}, "No code in it was executed"),
        ({"raw": ...}, "raw: Field required"),
        ({"raw": torch.tensor([0.0, torch.nan])}, "finite"),
        ({"raw": torch.zeros(3)}, "the same length"),
        ({"raw": torch.zeros(2, 1)}, "dense 1-D tensors"),
        (
            {"layer_indices": torch.tensor([0, 3])},
            "layer_indices must contain integers from 0 to 2",
        ),
        ({"channel_indices": torch.tensor([-1, 3])}, "channel_indices must contain"),
        ({"layer_indices": torch.tensor([0.5, 1])}, "must contain integers"),
        (
            {"layer_indices": torch.tensor([1, 1]), "channel_indices": torch.tensor([2, 2])},
            "two gates",
        ),
        ({"max_log_gate": 0.0}, "max_log_gate"),
        ({"hidden_size": 10**12}, "hidden_size"),
        ({"hook_site": "mlp"}, "hook_site"),
        ({"schema_version": 3}, "schema_version"),
        ({"metadata": {"interp_audit": {"format_version": 2}}}, "Upgrade interp-audit"),
        ({"metadata": {"interp_audit": {"weight_sample": [[1.0]]}}}, "weight_sample"),
        ({"metadata": {"interp_audit": 3}}, "not a controller"),
    ],
)
def test_invalid_field_raises_with_the_file_name(fields, message):
    with pytest.raises(ia.InputError, match=rf"c\.pt.*{message}"):
        ia.Controller.load(write_controller_file("c.pt", GATES, **fields))
    assert not Path("ran").exists()


def test_corrupted_and_unrelated_files_are_rejected(monkeypatch):
    content = Path(write_controller_file("c.pt", GATES)).read_bytes()
    offset = content.index(torch.load("c.pt", weights_only=True)["raw"].numpy().tobytes())
    Path("flipped.pt").write_bytes(
        content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
    )
    Path("truncated.pt").write_bytes(content[:500])
    Path("empty.pt").touch()
    torch.save(torch.zeros(3), "tensor.pt")
    with zipfile.ZipFile("large.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", bytes(2**21))
    monkeypatch.setattr(serialization, "MAX_FILE_BYTES", 2**20)
    expected_messages = {
        "flipped": "checksum mismatch",
        "truncated": "truncated",
        "empty": "not a controller",
        "large": "over 1 MiB",
        "tensor": "not a controller",
        "absent": "No such file",
    }
    for name, message in expected_messages.items():
        with pytest.raises(ia.InputError, match=message):
            ia.Controller.load(f"{name}.pt")
