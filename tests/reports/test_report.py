import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import interp_audit as ia
from tests.helpers.paths import FIXTURES


def copy_stored_audit(directory, edit_plan=None):
    """Write the stored ledger to `directory`, after `edit_plan` has modified its plan line."""
    lines = [json.loads(line) for line in (FIXTURES / "ledger_v1.jsonl").read_text().splitlines()]
    if edit_plan:
        edit_plan(lines[0])
    Path(directory).mkdir()
    Path(directory, "ledger.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return directory


def copy_first_group(directory, method, **group_fields):
    """Write an audit of the stored ledger's first group, with only `method`."""

    def edit_plan(plan):
        plan["groups"] = [plan["groups"][0] | {"methods": [method]} | group_fields]

    return copy_stored_audit(directory, edit_plan)


def test_report_of_version_1_ledger_matches_stored_result_and_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "interp_audit", "report"]
    command += [copy_stored_audit("run"), "--json"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert {"torch", "transformers"}.isdisjoint(process.stderr.split())
    expected_records = json.loads((FIXTURES / "audit_v1.json").read_text())["records"]
    assert json.loads(process.stdout)["records"] == list(map(pytest.approx, expected_records))
    assert "| permute | 15 |" in Path("run/report.md").read_text()
    records = pd.read_csv("run/records.csv")
    summary = pd.read_csv("run/summary.csv").set_index(["group", "method"])
    delta_floors = records[records.marked.isna()].groupby(["group", "method"]).delta_floor
    expected_columns = {
        "mean_delta_floor": delta_floors.mean(),
        "median_delta_floor": delta_floors.median(),
        "best_delta_floor": delta_floors.min(),
    }
    for column, expected in expected_columns.items():
        assert summary[column].dropna().to_dict() == pytest.approx(expected.dropna().to_dict())


def test_report_pools_methods_of_equal_groups():
    runs = [copy_first_group("a", "average"), copy_first_group("b", "permute")]
    assert ia.report(runs).summary == ia.report(copy_stored_audit("full")).summary[:2]


def test_report_keeps_groups_with_different_settings_apart():
    runs = [copy_first_group("a", "average"), copy_first_group("c", "average", conditions="other")]
    result = ia.report(runs, out="combined")
    assert [group.group for group in result.groups] == ["a: narrow", "c: narrow"]
    with pytest.raises(ia.InputError, match="not empty"):
        ia.report(runs, out="combined")


def test_groups_of_one_size_get_no_size_holdout_tests():
    runs = [copy_first_group("b", "permute"), copy_first_group("d", "permute", conditions="other")]
    assert {test.held_out for test in ia.report(runs).predictors} == {"seed"}


def test_four_seeds_give_an_interval_for_a_mean_but_not_for_a_correlation():
    def select_four_seeds(plan):
        group = plan["groups"][0]
        seeds = {"seed1", "seed2", "seed3", "seed4"}
        group["pairs"] = [pair for pair in group["pairs"] if {pair["a"], pair["b"]} <= seeds]

    gain = ia.report(copy_stored_audit("run", select_four_seeds)).gains[0]
    assert gain.n == 6 and gain.likelihood_gain_interval and gain.spearman_interval is None


def test_result_of_another_command_is_rebuilt_but_not_combined():
    Path("patch").mkdir()
    shutil.copy(FIXTURES / "patch_v1.json", "patch/result.json")
    assert ia.report("patch", out="patch") == ia.load_result(FIXTURES / "patch_v1.json")
    assert Path("patch/report.html").exists()
    with pytest.raises(ia.InputError, match="patch has no ledger"):
        ia.report(["patch", copy_stored_audit("run")])
    with pytest.raises(ia.InputError, match="not a result"):
        ia.report("missing")
