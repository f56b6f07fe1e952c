"""The real hub client, against a mock server on localhost."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, snapshot_download

import interp_audit as ia
from tests.helpers.disk import limit_file_size
from tests.helpers.model_factory import save_checkpoint

load_model = ia.HookedTransformer.from_pretrained
COMMITS = {"main": "a" * 40, "step1000": "b" * 40}


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves `server.directory` as every EleutherAI model, and as gated meta-llama models."""

    def do_GET(self):
        parts = urlsplit(self.path).path.strip("/").split("/")
        is_api = parts[0] == "api"
        owner, name, action, revision, *file_names = parts[2:] if is_api else parts
        commit = COMMITS.get(revision, revision)
        files = {path.name: path.read_bytes() for path in self.server.directory.iterdir()}
        self.server.requested_files += file_names
        if owner not in ("EleutherAI", "meta-llama"):
            self.send_reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif commit not in COMMITS.values():
            self.send_reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif action == "revision":
            self.send_reply(200, json.dumps({"id": f"{owner}/{name}", "sha": commit}).encode(), {})
        elif action == "tree":
            tree = [
                {
                    "type": "file",
                    "path": path,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for path, data in files.items()
            ]
            self.send_reply(200, json.dumps(tree).encode(), {})
        elif self.server.denial_headers:
            self.send_reply(403, b"", self.server.denial_headers)
        elif owner == "meta-llama":
            self.send_reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif file_names[0] == self.server.interrupted_file and self.command == "GET":
            self.close_connection = True
        else:
            data = files[file_names[0]]
            self.send_reply(
                200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}
            )

    do_HEAD = do_GET

    def send_reply(self, status, body, headers):
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def set_hub_port(monkeypatch, port):
    """Direct the hub client to `port` on localhost."""
    address = f"http://127.0.0.1:{port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def mock_hub(reference_model, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.directory = Path(save_checkpoint(reference_model, tmp_path / "served"))
        server.requested_files = []
        server.denial_headers = None  # of a 403 response to every file request
        server.interrupted_file = None  # a file whose download loses the connection
        (server.directory / "pytorch_model.bin").write_bytes(b"a second copy of the weights")
        set_hub_port(monkeypatch, server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_alias_with_revision_loads_online_and_then_offline(mock_hub, model, monkeypatch):
    loaded = load_model("Pythia-70M@step1000")
    assert (loaded.info.source, loaded.info.revision) == ("EleutherAI/pythia-70m", "b" * 40)
    assert "pytorch_model.bin" not in mock_hub.requested_files
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_model("EleutherAI/pythia-70m@step1000")("Rain").equal(model("Rain"))
    with pytest.raises(ia.InputError, match="cannot be reached"):
        load_model("pythia-70m")


@contextmanager
def refuse_connections(monkeypatch):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))  # it never listens, so every connection is refused
        set_hub_port(monkeypatch, unused_socket.getsockname()[1])
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
        yield


@pytest.mark.parametrize("offline_flag", [True, False])
@pytest.mark.parametrize("sharded", [True, False])
def test_snapshot_without_unused_files_loads_offline(
    mock_hub, reference_model, model, monkeypatch, sharded, offline_flag
):
    if sharded:
        (mock_hub.directory / "model.safetensors").unlink()
        reference_model.save_pretrained(mock_hub.directory, max_shard_size="100KB")
    unused_files = ["trainer_state.json", "model.fp16.safetensors", "pytorch_model.bin"]
    for unused_file in unused_files:
        (mock_hub.directory / unused_file).write_text("{}")
    snapshot_download("EleutherAI/pythia-70m", ignore_patterns=unused_files)  # as transformers does
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline_flag)
    with refuse_connections(monkeypatch):
        for name in ("pythia-70m", f"pythia-70m@{COMMITS['main']}"):
            assert load_model(name)("Rain").equal(model("Rain"))
        min(Path(constants.HF_HUB_CACHE).glob("*/snapshots/*/*.safetensors")).unlink()
        with pytest.raises(ia.InputError, match="not in the local cache"):
            load_model("pythia-70m")


@pytest.mark.parametrize("name", ["pythia-70m", "llama-3.2-3b"])
@pytest.mark.parametrize(
    "headers",
    [
        {"X-Error-Code": "GatedRepo", "X-Error-Message": "Your request is awaiting a review."},
        {"X-Error-Message": "Enable access to [gated] repositories in your fine-grained token."},
    ],
)
def test_access_error_includes_the_server_message(mock_hub, name, headers):
    mock_hub.denial_headers = headers
    with pytest.raises(ia.InputError, match=re.escape(headers["X-Error-Message"])):
        load_model(name)


def test_only_cached_models_load_without_a_network(mock_hub, model, monkeypatch):
    load_model("pythia-70m")
    with refuse_connections(monkeypatch):
        assert load_model("pythia-70m")("Rain").equal(model("Rain"))
        with pytest.raises(ia.InputError, match=r"cannot be reached.*pythia-160m is not in the"):
            ia.merge(["pythia-70m", "pythia-160m"], method="average", out="out/merged")
    assert not Path("out").exists()


def test_download_can_be_retried_after_a_dropped_connection(mock_hub, model, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    mock_hub.interrupted_file = "model.safetensors"
    with pytest.raises(ia.InputError, match="pythia-70m"):
        load_model("pythia-70m")
    mock_hub.interrupted_file = None
    assert load_model("pythia-70m")("Rain").equal(model("Rain"))


@pytest.mark.usefixtures("capsys")  # pytest's default capture writes to a file
def test_download_can_be_retried_after_a_full_disk(mock_hub, model):
    with (
        pytest.raises(ia.InputError, match=r"pythia-70m.*File too large"),
        limit_file_size(100_000),
    ):
        load_model("pythia-70m")
    assert load_model("pythia-70m")("Rain").equal(model("Rain"))


def test_oversized_model_is_not_downloaded(mock_hub, monkeypatch):
    monkeypatch.setattr("interp_audit.models.devices.get_free_memory", lambda device: 1000)
    with pytest.raises(ia.InputError, match="No dtype would fit"):
        load_model("pythia-70m")
    assert "config.json" in mock_hub.requested_files
    assert "model.safetensors" not in mock_hub.requested_files


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("llama-3.2-3b", r"huggingface.co/meta-llama/Llama-3.2-3B,.*hf auth login.*smollm2-135m"),
        ("pythia-70m@step7", "no revision 'step7'"),
        ("Eleuther/pythia-70m", "Check the name.*Did you mean pythia-70m"),
    ],
)
def test_download_errors_include_a_hint(mock_hub, name, message):
    with pytest.raises(ia.InputError, match=message):
        load_model(name)


@pytest.mark.parametrize("status", [429, 503])
def test_http_429_and_503_are_not_reported_as_gated_repository(mock_hub, monkeypatch, status):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(MockHubHandler, "do_GET", lambda self: self.send_reply(status, b"", {}))
    with pytest.raises(ia.InputError, match=rf"busy or down \(HTTP {status}\)"):
        load_model("llama-3.2-3b")
