"""Directories, globs and `DatasetDict`s: which files are data, and which split is read."""

import gzip
import json
from pathlib import Path

import datasets
import pytest

import interp_audit as ia
from interp_audit.data.sources import read_rows
from interp_audit.data.splits import MissingSplitError


def write_named_files(names, root="d"):
    """Write a file for each of the space-separated `names`, with its name as its only text."""
    for name in names.split():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        content = (json.dumps({"text": name}) if ".json" in name else name).encode()
        path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return root


def read_split(source, split=None):
    """Return the space-separated texts of `source`, and the split that was selected."""
    rows, selected_split = read_rows(source, split)
    return " ".join(row.text for row in rows), selected_split


def create_dataset_dict(*names):
    return datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"text": [name]}) for name in names}
    )


@pytest.mark.parametrize(
    ("training", "held_out", "split"),
    [
        ("train.txt", "eval.txt", "test"),
        ("Training.txt", "Testing.txt", "test"),
        ("train.jsonl", "evaluation.jsonl.gz", "test"),
        ("wiki.train.raw", "wiki.valid.raw", "validation"),
        ("a.train", "a.dev", "validation"),
        ("train/a.txt train/b.txt.gz", "test/a.txt test/b/c.txt", "test"),
        ("eval/train.txt", "eval/val.txt", "validation"),
        ("train0.jsonl train1.jsonl.gz", "test0.jsonl.gz test1.jsonl", "test"),
        ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl", "test"),
    ],
)
def test_split_is_selected_by_path(training, held_out, split):
    write_named_files(f"{training} {held_out}")
    write_named_files("README.md LICENSE dataset_info.json train.py .cache/a.txt __MACOSX/._a.txt")
    assert read_split("d") == read_split("d/**") == (held_out, split)
    assert read_split("d", "train") == (training, "train")
    assert set(read_split("d", "all")[0].split()) == {*training.split(), *held_out.split()}


def test_validation_split_substitutes_for_missing_training_split():
    write_named_files("eng_Latn.dev eng_Latn.devtest")
    assert read_split("d") == ("eng_Latn.devtest", "test")
    assert read_split("d", "train") == ("eng_Latn.dev", "validation")


def test_only_split_is_used_and_reported():
    write_named_files("train.txt")
    assert read_split("d") == ("train.txt", "train")
    assert read_split("d/train.txt") == ("train.txt", None)
    with pytest.raises(MissingSplitError, match="has no test split"):
        read_rows("d/train.txt", "test")


def test_hub_shards_can_have_custom_split_names():
    write_named_files(
        " ".join(f"data/{name}-00000-of-00001.jsonl" for name in ("test", "unsupervised"))
    )
    assert read_split("d") == ("data/test-00000-of-00001.jsonl", "test")


@pytest.mark.parametrize(
    ("names", "split", "message"),
    [
        ("data.txt test.txt", None, r"data\.txt is ambiguous.*names no split"),
        ("train.txt heldout.txt", "train", r"heldout\.txt is ambiguous"),
        ("train/test_cases.txt dev/a.txt", None, "names several splits"),
        ("train.txt test.xml", None, r"test\.xml has an unknown format"),
        ("a.txt b.zip", None, r"b\.zip has an unknown format"),
        ("train.txt dev.txt", "test", "no test split, only: train, validation"),
        ("trainData.txt devset.txt", "test", "no test split, only: train, validation"),
        ("train.txt test.txt", "validation", "no validation split"),
        ("train.txt", "test", "no test split"),
        ("README.md", None, "contains no data files"),
    ],
)
def test_ambiguous_directory_is_rejected(names, split, message):
    with pytest.raises(ia.InputError, match=message):
        read_rows(write_named_files(names), split)


def test_glob_matches_files_and_literal_path_takes_precedence():
    write_named_files("a.en b.en c.nl [a].en license_plates.txt", "test")
    assert read_split("test/?.en") == ("a.en b.en", None)
    assert read_split("test/[a].en")[0] == "[a].en"
    assert read_split("test/*.txt")[0] == "license_plates.txt"
    with pytest.raises(ia.InputError, match="There is no file"):
        read_rows("test/*.csv")


def test_dataset_card_declares_files_and_splits():
    write_named_files("en/a.jsonl en/b.jsonl nl/b.jsonl")
    files = "[{split: train, path: a.*}, {split: dev, path: [b.*]}]"
    configs = [
        f"- {{config_name: {name}, data_dir: {name}, data_files: {files}}}\n"
        for name in ("en", "nl")
    ]
    card = Path("d/README.md")
    card.write_text(f"---\nconfigs:\n{configs[0]}---\n")
    assert read_split("d") == ("en/b.jsonl", "validation")
    card.write_text(f"---\nconfigs:\n{configs[1]}---\n")
    with pytest.raises(ia.InputError, match=r"lacks 'nl/a\.\*'"):
        read_rows("d")
    card.write_text(f"---\nconfigs:\n{''.join(configs)}---\n")
    with pytest.raises(ia.InputError, match="several configs and no default: en, nl"):
        read_rows("d")


def test_saved_dataset_ignores_cache_files_and_writes_nothing():
    create_dataset_dict("train", "test", "unsupervised").save_to_disk("d[1]")
    datasets.load_from_disk("d[1]").map(lambda _: {"text": "cached"})
    files = set(Path().rglob("*"))
    assert any(file.name.startswith("cache-") for file in files)
    assert read_split("d[1]") == ("test", "test")
    assert read_split("d[1]", "train") == ("train", "train")
    assert read_split("d[1]/unsupervised") == ("unsupervised", None)
    assert set(Path().rglob("*")) == files


def test_dataset_dict_split_names_are_normalized():
    splits = create_dataset_dict("train_sft", "test_sft")
    assert read_split(splits) == ("test_sft", "test")
    assert read_split(splits, "train") == ("train_sft", "train")
    assert read_split(splits, "all") == ("train_sft test_sft", None)
    assert read_split(create_dataset_dict("test_hard", "test")) == ("test", "test")
    with pytest.raises(
        MissingSplitError, match="no test or validation split, only: holdout, train"
    ):
        read_rows(create_dataset_dict("train", "holdout"))


@pytest.mark.usefixtures("temporary_datasets_cache")
def test_hub_dataset_prefers_held_out_split_of_any_name():
    write_named_files("data/train-00000-of-00001.jsonl data/val-00000-of-00001.jsonl", "owner/name")
    assert read_split("hf:owner/name") == ("data/val-00000-of-00001.jsonl", "validation")
