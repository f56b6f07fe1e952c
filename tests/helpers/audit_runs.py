"""Compare audits that were interrupted or distributed with one that ran in a single process."""

import json
import time
from pathlib import Path

import pytest

from interp_audit.outputs.names import LEDGER_FILE

AUDIT_OPTIONS = {"n": 6, "tokens": 512, "methods": "average,permute,permute+repair"}
LEDGER_PATH = Path("run", LEDGER_FILE)


def assert_same_records(actual, expected):
    """Assert that the records of 3 pairs and 3 methods agree, and that no job ran twice."""
    assert len(actual.records) == 9
    for record, expected_record in zip(actual.records, expected.records, strict=True):
        assert dict(record) == pytest.approx(dict(expected_record), abs=1e-4)
    lines = map(json.loads, LEDGER_PATH.read_text().splitlines())
    keys = [line["key"] for line in lines if line["kind"] != "plan"]
    assert len(keys) == len(set(keys))


def wait_for_first_merge(timeout=200):
    """Block until the ledger at `LEDGER_PATH` has a merge entry."""
    deadline = time.monotonic() + timeout
    while not (LEDGER_PATH.exists() and b'"kind":"merge"' in LEDGER_PATH.read_bytes()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
