"""After a full disk, a read-only directory or Ctrl-C, each output is complete or absent."""

import os
from itertools import count
from pathlib import Path

import pytest

import interp_audit as ia
from interp_audit.files import write_files
from interp_audit.merging.audit.ledger import Ledger
from interp_audit.merging.audit.ledger_schema import Entry
from tests.helpers.disk import limit_file_size, read_tree
from tests.helpers.model_factory import create_model, save_checkpoint, wrap_model
from tests.helpers.paths import FIXTURES


@pytest.fixture(params=["run", "controller", "composition", "model", "merge", "alignment"])
def save_output(request, model, model_directories):
    """Return a function that writes one kind of output to a path, with `force=True`."""
    controller = FIXTURES / "controller_v1.pt"
    if request.param == "merge":
        return lambda out: ia.merge(
            model_directories[:1] * 2, method="average", out=out, force=True
        )
    result = {
        "run": lambda: ia.load_result(FIXTURES / "likelihood_v1.json"),
        "controller": lambda: ia.Controller.load(controller),
        "composition": lambda: ia.compose([controller]),
        "model": lambda: model,
        "alignment": lambda: ia.align([model, model], method="permute", tokens=512),
    }[request.param]()
    return lambda out: result.save(out, force=True)


def interrupt_once(monkeypatch, method, call_index=0):
    """Raise `KeyboardInterrupt` in place of call number `call_index` of `Path.method`."""
    original = getattr(Path, method)
    call_indices = count()

    def raise_interrupt(*arguments, **options):
        if next(call_indices) == call_index:
            raise KeyboardInterrupt
        return original(*arguments, **options)

    monkeypatch.setattr(Path, method, raise_interrupt)


@pytest.fixture
def read_only_directory(monkeypatch):
    directory = Path("locked")
    directory.mkdir(0o555)
    if os.geteuid() == 0:  # root may write anywhere
        access = os.access
        monkeypatch.setattr(
            os, "access", lambda path, mode: access(path, mode) and not directory.samefile(path)
        )
    return directory


@pytest.mark.usefixtures("capsys")  # pytest's default capture writes to a file
def test_failed_write_leaves_previous_files_unchanged(
    save_output, read_only_directory, monkeypatch
):
    save_output("out/old")
    expected = read_tree("out")
    for out in ("out/old", "out/new"):
        message = "Could not write out.*File too large"
        with pytest.raises(ia.InputError, match=message), limit_file_size(1000):
            save_output(out)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt_once(patch, "write_bytes")
            interrupt_once(patch, "write_text")
            save_output(out)
    assert read_tree("out") == expected
    with pytest.raises(ia.InputError, match="locked is read-only"):
        save_output(read_only_directory / "new")
    assert not read_tree(read_only_directory)


@pytest.mark.usefixtures("capsys")
def test_full_disk_while_saving_tokenizer_leaves_no_output():
    small_model = create_model("gpt2", hidden_size=4, num_hidden_layers=1)
    sizes = {
        path.name: path.stat().st_size for path in Path(save_checkpoint(small_model, "m")).iterdir()
    }
    max_bytes = sizes["tokenizer.json"] - 1000
    assert sizes["model.safetensors"] < max_bytes
    model = wrap_model(small_model)
    with pytest.raises(ia.InputError, match="Could not write out"), limit_file_size(max_bytes):
        model.save("out")
    assert [path.name for path in Path().iterdir()] == ["m"]


@pytest.mark.parametrize(("method", "call_index"), [("unlink", 0), ("replace", 0), ("replace", 1)])
def test_interrupted_commit_is_completed(monkeypatch, method, call_index):
    write_files(Path("out"), {"a": "old", "b": "old", "stale": "old", "other": "user"})
    interrupt_once(monkeypatch, method, call_index)
    with pytest.raises(KeyboardInterrupt):
        write_files(Path("out"), {"a": "new", "b": "new"}, remove=["a", "b", "stale"])
    assert read_tree("out") == {"out/a": b"new", "out/b": b"new", "out/other": b"user"}


def test_read_only_output_is_rejected_before_models_are_resolved(read_only_directory):
    for job in (
        lambda: ia.audit(["absent", "absent"], out=read_only_directory),
        lambda: ia.merge(["absent", "absent"], out=read_only_directory),
        lambda: ia.fit("absent", "sample", out=read_only_directory / "c.pt"),
        lambda: ia.patch("absent", out=read_only_directory),
    ):
        with pytest.raises(ia.InputError, match="locked is read-only"):
            job()


def test_interrupted_audit_stores_finished_jobs_and_releases_lock(model_directories, monkeypatch):
    models = [model_directories[0], save_checkpoint(create_model("llama", 1), "other")]
    options = {"methods": "average", "n": 2, "tokens": 512, "points": 3, "minimal_pairs": "none"}
    add_entry = Ledger.add

    def raise_interrupt(ledger, line):
        add_entry(ledger, line)
        if isinstance(line, Entry) and line.kind == "merge":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Ledger, "add", raise_interrupt)
        ia.audit(models, **options, out="out")
    assert [path.name for path in Path("out").glob("[!.]*")] == ["ledger.jsonl"]
    result = ia.audit(models, **options, out="out")
    assert result.reused == 1 and [record.status for record in result.records] == ["done"]
