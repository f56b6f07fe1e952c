"""`force` neither replaces an input nor adds a file that would be read as one."""

import os
import shutil
import time
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import interp_audit as ia
from interp_audit.outputs.inputs import InputOverwriteError
from tests.helpers.disk import read_tree

ROWS = "".join(f"The queen rode {count} miles.\n" for count in range(8))


def assert_rejected(job, *arguments, message="input", **options):
    """Assert that calling `job` with `force=True` raises, and changes no file."""
    expected = read_tree()
    with pytest.raises(InputOverwriteError, match=message):
        job(*arguments, **options, force=True)
    assert read_tree() == expected


@pytest.fixture
def data_directory():
    Path("data").mkdir()
    Path("data/train.txt").write_text(ROWS)


@pytest.mark.parametrize(
    "out",
    [
        "source/model.safetensors",
        "source/config.json",
        "link/tokenizer.json",
        "absent/../source/tokenizer_config.json",
        "source/added_tokens.json",
    ],
)
def test_controller_does_not_replace_model_file(jobs, out):
    Path("link").symlink_to("source")
    assert_rejected(jobs["fit"], out=out)


def test_files_of_loaded_models_are_inputs(jobs):
    module = AutoModelForCausalLM.from_pretrained("source")
    for model in (module, *map(ia.HookedTransformer.from_pretrained, ("source", module))):
        assert_rejected(ia.fit, model, "sample", out="source/config.json")
        assert_rejected(ia.merge, [model, model], out="source")


@pytest.mark.parametrize("has_merge", [False, True])
def test_vocabulary_of_no_model_is_not_removed(jobs, has_merge):
    if has_merge:
        jobs["merge"](out="out")
    else:
        Path("out").mkdir()
        Path("out/config.json").write_text('{"learning_rate": 0.1}')
    Path("out/vocab.txt").write_text("queen")
    os.utime("out/vocab.txt", (time.time() + 60,) * 2)
    expected = read_tree()
    with pytest.raises(ia.InputError, match=r"vocab\.txt belongs to no model"):
        jobs["merge"](out="out", force=True)
    assert read_tree() == expected


def test_hub_cache_is_never_overwritten(jobs):
    repository = Path("hub/models--owner--name")
    (repository / "snapshots/abc").mkdir(parents=True)
    (repository / "blobs").mkdir()
    blob = repository / "blobs/123"
    blob.write_text("weights")
    link = repository / "snapshots/abc/model.safetensors"
    link.symlink_to("../../blobs/123")
    for command, out in (("fit", blob), ("fit", link), ("merge", link.parent)):
        assert_rejected(jobs[command], out=out, message="Hugging Face cache")


@pytest.mark.usefixtures("data_directory")
@pytest.mark.parametrize("source", ["data", "data/*.txt", "**/train.txt", "data/train.txt"])
def test_controller_does_not_replace_training_data(jobs, source):
    assert_rejected(jobs["fit"], train=source, out="data/train.txt")


@pytest.mark.usefixtures("data_directory")
def test_result_is_not_written_where_it_would_be_read_as_data(jobs):
    for command, options in (
        ("eval", {"data": "data"}),
        ("patch", {"data": "data/*.csv"}),
        ("audit", {"data": "data"}),
        ("align", {"calibration": "data/*/*.json"}),
    ):
        assert_rejected(jobs[command], **options, out="data", message="by the next job")


@pytest.mark.usefixtures("data_directory")
def test_new_name_under_input_directory_is_allowed(jobs):
    for force in (False, True):
        jobs["fit"](train="data", out="source/controller.pt", force=force)
        jobs["fit"](train="data", out="data/controller.pt", force=force)
        jobs["compose"](out="data/composed.pt", force=force)
        assert jobs["eval"](data="data", out="data/runs/x", force=force).n == 8


def test_controller_and_groups_file_are_inputs(jobs):
    fitted = jobs["fit"](out="a.pt")
    for controller in (fitted, ia.Controller.load("a.pt")):
        assert_rejected(ia.compose, [controller], out="a.pt")
    Path("out").mkdir()
    shutil.copy("a.pt", "out/report.html")
    assert_rejected(jobs["patch"], controller="out/report.html", out="out")
    Path("out/result.json").write_text('[groups.one]\nmodels = ["../source", "../source"]')
    assert_rejected(ia.audit, groups="out/result.json", out="out")


def test_save_does_not_replace_inputs_of_finished_job(jobs):
    Path("pairs.csv").write_text("original,modified\na b,ab\nc d,cd\n")
    fitted = jobs["fit"]()
    for result, out in (
        (jobs["patch"](pairs="pairs.csv"), "."),
        (fitted, "source/model.safetensors"),
        (fitted.controller, "source/model.safetensors"),
        (jobs["merge"](), "source"),
        (jobs["align"]().b, "source"),
    ):
        assert_rejected(result.save, out)
