"""Concurrent jobs, files that appear during a job, and killed processes."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import interp_audit as ia
from interp_audit.files import OutputExistsError
from interp_audit.outputs.reservation import Output, OutputKind, OutputLockedError, reserve_output
from interp_audit.staging import Transaction
from tests.helpers.disk import list_temporary_files, read_tree

COMMANDS = ["patch", "robustness", "eval", "fit", "compose", "merge", "align", "audit", "save"]
# Writes a, sub/b and c to `out`, and is killed before the rename with the given index.
KILLED_WRITER = """
import os, signal, sys
from interp_audit.outputs.reservation import OutputKind, reserve_output

def kill_at_rename(event, _, renames=iter(range(99))):
    if event == "os.rename" and next(renames) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

with reserve_output("out", True, OutputKind()) as output:
    sys.addaudithook(kill_at_rename)
    output.write_files({"a": "new", "sub/b": "new", "c": "new"})
"""


def call_before(monkeypatch, owner, name, callback):
    """Call `callback` once, before the next call of `owner.name`."""
    original = getattr(owner, name)

    def call_with_callback(*arguments):
        monkeypatch.setattr(owner, name, original)
        callback()
        return original(*arguments)

    monkeypatch.setattr(owner, name, call_with_callback)


@pytest.mark.parametrize("command", COMMANDS)
def test_second_job_is_rejected_until_first_has_written(jobs, command, monkeypatch):
    errors = []

    def start_second_job():
        with ThreadPoolExecutor() as pool:
            errors.append(pool.submit(jobs[command], out="link/out", force=True).exception())

    Path("link").symlink_to(".")
    call_before(monkeypatch, Transaction, "commit", start_second_job)
    jobs[command](out="out")
    assert isinstance(errors[0], OutputLockedError) and "is running" in str(errors[0])
    assert Path("out").exists() and not list_temporary_files()


@pytest.mark.parametrize("exists", [False, True])
def test_reserved_directory_is_rejected_before_models_are_loaded(exists):
    if exists:
        Path("out").mkdir()
    with reserve_output("out", False, OutputKind()):
        Path("out").mkdir(exist_ok=True)
        for function in (ia.merge, ia.align, ia.audit, ia.robustness):
            with pytest.raises(OutputLockedError, match="Another job is running"):
                function(["absent", "absent"], out="out", force=True)
    assert read_tree() == {"out": False}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("patch", "out/pairs.csv"),
        ("fit", "out"),
        ("compose", "composition_report.json"),
        ("merge", "out/config.json"),
        ("align", "out/b/model.safetensors"),
        ("audit", "out/summary.csv"),
    ],
)
def test_file_created_during_job_is_not_overwritten(jobs, command, name, monkeypatch):
    def create_file():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("user")

    call_before(monkeypatch, Output, "stage", create_file)
    with pytest.raises(OutputExistsError, match=f"{name} exists"):
        jobs[command](out="out")
    assert Path(name).read_text() == "user" and not list_temporary_files()


def test_unrelated_file_created_during_job_does_not_discard_result():
    with reserve_output("out", False, OutputKind()) as output, output.stage() as directory:
        (directory / "a").write_text("new")
        Path("out").mkdir()
        Path("out/log").write_text("user")
    assert read_tree() == {"out": False, "out/a": b"new", "out/log": b"user"}


def test_concurrent_compositions_get_separate_reports(jobs, monkeypatch):
    composition_type = type(jobs["compose"]())
    call_before(monkeypatch, composition_type, "_write_to", lambda: jobs["compose"](out="b.pt"))
    jobs["compose"](out="a.pt", force=True)
    assert ia.load_result("composition_report.json").controller_file == "b.pt"
    assert ia.load_result("a_report.json").controller_file == "a.pt"


def test_failed_job_removes_its_parent_directories():
    for job in (
        lambda: ia.patch("absent", out="runs/new/out"),
        lambda: ia.fit("absent", "sample", out="runs/new/a.pt"),
        lambda: ia.audit(["absent", "absent"], out="runs/new/out"),
    ):
        with pytest.raises(ia.InputError, match="absent"):
            job()
        assert not read_tree()


@pytest.mark.parametrize(
    ("initial_names", "rename_index"), [(None, 0), ("", 0), ("", 2), ("ac", 1), ("ac", 4)]
)
def test_killed_write_is_rolled_back_by_next_job(initial_names, rename_index):
    if initial_names is not None:
        Path("out").mkdir()
        for name in initial_names:
            Path("out", name).write_text("old")
    expected = read_tree()
    process = subprocess.run([sys.executable, "-c", KILLED_WRITER, str(rename_index)], check=False)
    assert process.returncode == -signal.SIGKILL and list_temporary_files()
    with reserve_output("out", bool(initial_names), OutputKind()):
        pass
    assert read_tree() == expected


def test_staging_directory_of_release_0_4_is_removed(jobs):
    Path("out/.partial-0123abcd").mkdir(parents=True)
    Path("out/.partial-0123abcd/result.json").write_text("{")
    jobs["patch"](out="out")
    assert ia.load_result("out").kind == "patch" and not list_temporary_files()


def test_journal_cannot_move_files_outside_its_directory():
    Path("out/.partial-00").mkdir(parents=True)
    Path("out/.partial-00/journal.json").write_text(json.dumps([["moved", "../notes.txt"]]))
    Path("notes.txt").write_text("user")
    with reserve_output("out", False, OutputKind()):
        assert Path("notes.txt").read_text() == "user"


def test_failed_rename_restores_previous_files(jobs, monkeypatch):
    jobs["patch"](out="out")
    expected = read_tree("out")
    replace = Path.replace

    def fail_at_new_page(source, target):
        if source.match("new/report.html"):
            raise OSError("Input/output error")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", fail_at_new_page)
    with pytest.raises(ia.InputError, match="Could not write out"):
        jobs["patch"](n=3, out="out", force=True)
    assert read_tree("out") == expected


def test_terminated_command_removes_its_lock():
    arguments = ["patch", "--model", "absent", "--data", "-", "--out", "runs/out"]
    command = [sys.executable, "-m", "interp_audit", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        # More than a pipe's buffer, so this returns once the command is reading its data.
        process.stdin.write(b"The king walked a mile. " * 2**14)
        process.stdin.flush()
        assert list_temporary_files()
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert not read_tree()
