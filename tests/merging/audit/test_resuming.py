import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import interp_audit as ia
from tests.helpers.audit_runs import (
    AUDIT_OPTIONS,
    LEDGER_PATH,
    assert_same_records,
    wait_for_first_merge,
)


def test_running_command_excludes_a_second_audit_and_resumes_after_a_kill(
    checkpoints, reference_result
):
    command = [sys.executable, "-m", "interp_audit", "audit", *checkpoints]
    command += [f"--{name}={value}" for name, value in AUDIT_OPTIONS.items()]
    command += ["--out", "run", "--json"]
    with subprocess.Popen(command) as process:
        wait_for_first_merge()
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(ia.InputError, match="Another audit is running"):
                ia.audit(checkpoints, **AUDIT_OPTIONS, out="run")
            partial_result = ia.report("run", out="run")
        finally:
            process.kill()
    assert "not finished" in partial_result.notes[0] and Path("run/report.html").exists()
    resumed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert resumed["reused"] == len(partial_result.records) and 0 < resumed["reused"] < 9
    assert_same_records(ia.load_result("run"), reference_result)


def test_truncated_line_is_recomputed_and_damaged_line_is_noted(
    checkpoints, reference_result, reference_ledger
):
    *lines, last_line = reference_ledger.splitlines(keepends=True)
    Path("run").mkdir()
    LEDGER_PATH.write_bytes(b"".join([*lines, last_line[:50]]))
    result = ia.audit(checkpoints, **AUDIT_OPTIONS, out="run")
    assert_same_records(result, reference_result)
    assert result.reused == 8
    LEDGER_PATH.write_bytes(b"".join([*lines, b"\0\xff\n", last_line]))
    assert "1 damaged line" in ia.report("run").notes[-1]


def test_full_disk_stops_the_audit_and_keeps_its_entries(
    checkpoints, reference_result, monkeypatch
):
    def fail_after_seven_lines(descriptor):
        if LEDGER_PATH.read_bytes().count(b"\n") > 7:
            os.ftruncate(descriptor, LEDGER_PATH.stat().st_size - 9)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ia.InputError, match="No space left"):
        patch.setattr(os, "fsync", fail_after_seven_lines)
        ia.audit(checkpoints, **AUDIT_OPTIONS, out="run")
    result = ia.audit(checkpoints, **AUDIT_OPTIONS, out="run")
    assert_same_records(result, reference_result)
    assert result.reused == 1
