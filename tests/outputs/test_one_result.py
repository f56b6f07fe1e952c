"""A directory contains one result, and `force` preserves the files that no result wrote."""

import os
import shutil
from pathlib import Path

import pytest

import interp_audit as ia
from tests.helpers.disk import read_tree

RUN_COMMANDS = ("patch", "eval")
# The commands that `force` lets replace each command's result.
REPLACED_BY = {
    "patch": {*RUN_COMMANDS, "audit"},
    "audit": {"audit"},
    "merge": {"merge", "save"},
    "align": {"align"},
}


@pytest.mark.parametrize("first", REPLACED_BY)
def test_force_replaces_entire_result_or_is_rejected(jobs, first):
    jobs[first](out="first")
    ia.report("first", out="first")
    Path("first/notes.txt").write_text("user")
    for second in (*RUN_COMMANDS, "audit", "merge", "align", "save"):
        initial_tree = read_tree(shutil.copytree("first", second))
        if second in REPLACED_BY[first]:
            jobs[second](out=second, force=True)
            jobs[second](out=f"new/{second}")
            expected = {name.removeprefix("new/") for name in read_tree(f"new/{second}")}
            assert read_tree(second).keys() == expected | {f"{second}/notes.txt"}
        else:
            with pytest.raises(ia.InputError, match=r"contains a.*\.jsonl?\)"):
                jobs[second](out=second, force=True)
            assert read_tree(second) == initial_tree


def test_ledger_directory_accepts_only_matching_audit_result(jobs):
    result = jobs["audit"](out="out")
    other_result = jobs["audit"](seed=1)
    with pytest.raises(ia.InputError, match="not empty"):
        result.save("out")
    with pytest.raises(ia.InputError, match=r"ledger\.jsonl"):
        other_result.save("out", force=True)
    result.save("out", force=True).joinpath("ledger.jsonl").unlink()
    jobs["patch"](out="out", force=True)
    assert not Path("out/report.md").exists() and not Path("out/records.csv").exists()


@pytest.mark.parametrize(
    "name", ["adapter_config.json", "adapter_model.safetensors", "pytorch_model.bin", "README.md"]
)
def test_merge_does_not_replace_user_file(jobs, name):
    Path("out").mkdir()
    Path("out", name).write_text("user")
    with pytest.raises(ia.InputError, match=name):
        jobs["merge"](out="out", force=True)
    assert read_tree("out") == {f"out/{name}": b"user"}


def test_edited_model_card_is_preserved(jobs):
    jobs["merge"](out="out")
    card = Path("out/README.md")
    expected = card.read_text().replace("\n# ", "\n# Edited: ", 1)
    assert expected != card.read_text()
    card.write_text(expected)
    with pytest.raises(ia.InputError, match=r"README\.md"):
        jobs["merge"](out="out", force=True)
    assert "README.md is not a generated card" in ia.report("out", out="out").notes[-1]
    jobs["save"](out="out", force=True)
    assert card.read_text() == expected and not Path("out/merge.json").exists()


@pytest.mark.parametrize("is_edited", [False, True])
def test_model_card_of_release_0_4_is_removed_unless_edited(jobs, is_edited):
    jobs["merge"](out="out")
    card = Path("out/README.md")
    card.write_text("`merge.json` holds the full record. The licences of the models above apply.\n")
    merge_time = Path("out/merge.json").stat().st_mtime
    os.utime(card, (0, merge_time + 60 if is_edited else merge_time))
    jobs["save"](out="out", force=True)
    assert card.exists() == is_edited


def test_replacing_composed_controller_removes_its_report(jobs):
    jobs["compose"](out="out/a.pt")
    jobs["compose"](out="out/b.pt")
    ia.report("out", out="out")
    jobs["fit"](out="out/a.pt", force=True)
    assert read_tree("out").keys() == {"out/a.pt", "out/b.pt", "out/b_report.json"}
    jobs["compose"](out="out/c.pt")
    with pytest.raises(ia.InputError, match=r"is the report of b\.pt"):
        jobs["compose"](out="out/b.bin", force=True)
