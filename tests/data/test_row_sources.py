"""Rows to score, from files, column mappings and named hub datasets."""

import json
from pathlib import Path

import pandas as pd
import pytest

import interp_audit as ia
from interp_audit.data import blimp
from interp_audit.data.row_types import Chat, Completion, Document, MinimalPair
from interp_audit.data.sources import read_rows
from tests.helpers.data_files import write_hub_dataset

MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]


def write_jsonl(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


def create_mbpp_rows(*task_ids):
    task = {"text": "Add.", "code": "def f():\r\n\treturn 1", "test_setup_code": ""}
    task["test_list"] = ["assert a", "assert b"]
    return [task | {"task_id": task_id} for task_id in task_ids]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": ' "Quoted, here  '}, Document('"Quoted, here')),
        ({"prompt": "a ", "completion": "\tb\n", "text": "c"}, Completion("a ", "\tb\n")),
        ({"question": "Q?", "answer": 4}, Completion("Q?\nAnswer:", " 4")),
        ({"instruction": "Do:", "response": " it"}, Completion("Do:", " it")),
        ({"instruction": "Do", "input": "x", "output": "it"}, Completion("Do\n\nx\n", "it")),
        ({"messages": MESSAGES}, Chat(MESSAGES)),
        (
            create_mbpp_rows(7)[0],
            Completion("Add.\nassert a\nassert b\n", "def f():\r\n\treturn 1", 7),
        ),
        ({"sen": "a", "wrong_sen": "b ", "phenomenon": "SV"}, MinimalPair("a", "b", None, "SV")),
        (
            {
                "sentence_good": "a",
                "sentence_bad": "b",
                "UID": "u",
                "linguistics_term": "s-selection",
            },
            MinimalPair("a", "b", "u", "argument_structure"),
        ),
    ],
)
def test_each_row_type_is_identical_from_every_file_format(record, expected):
    pd.DataFrame([record]).to_parquet("r.parquet")
    cells = {
        name.upper(): json.dumps(value) if isinstance(value, list) else value
        for name, value in record.items()
    }
    pd.DataFrame([cells]).to_csv("r.csv", sep=";", index=False, encoding="utf-16")
    for source in (
        [record],
        write_jsonl("r.jsonl", [record]),
        "r.parquet",
        "r.csv",
        pd.read_parquet("r.parquet"),
    ):
        assert read_rows(source) == ([expected], None)


@pytest.mark.parametrize(
    "column",
    [
        "prompt=q,completion=The A",
        ["Prompt=Q", "completion=the a"],
        {"prompt": "q", "completion": "The A"},
    ],
)
def test_columns_can_be_mapped(column):
    name = write_jsonl("r.jsonl", [{"q": "x", "The A": "y"}])
    with pytest.raises(ia.InputError, match=r"but has: 'q', 'The A'\..*`column=.prompt=q"):
        read_rows(name)
    assert read_rows(name, column=column)[0] == [Completion("x", "y")]
    assert read_rows(create_mbpp_rows(1), column="text")[0] == [Document("Add.", 1)]


def test_mbpp_is_split_by_task_id():
    def read_task_ids(rows, split=None, n=None):
        return [getattr(row, "task_id", None) for row in read_rows(rows, split, n)[0]]

    all_rows = create_mbpp_rows(10, 11, 510, 511, 600, 601, 974)
    assert read_task_ids(all_rows) == [11, 510]
    assert read_task_ids(all_rows, "validation") == [511, 600]
    assert read_task_ids(all_rows, "train") == [601, 974]
    assert (
        read_task_ids(all_rows, "train", n=1) == [601] and len(read_task_ids(all_rows, "all")) == 7
    )
    assert read_task_ids(create_mbpp_rows(601, 602)) == [601, 602] and read_task_ids(
        create_mbpp_rows(1, 11)
    ) == [1, 11]
    assert len(read_rows(all_rows, "train", column="prompt=text,completion=code")[0]) == 2
    assert read_task_ids(["A text", *all_rows], "train") == [None, 601, 974]


@pytest.mark.usefixtures("temporary_datasets_cache")
def test_blimp_paradigms_select_hub_configs_and_label_rows(monkeypatch):
    rows_by_paradigm = {
        uid: [{"sentence_good": good, "sentence_bad": "b", "UID": uid} for good in ("a0", "a1")]
        for uid in ("x", "y")
    }
    local_rows = rows_by_paradigm["x"] + rows_by_paradigm["y"]
    assert read_rows(local_rows, n=1)[0] == [MinimalPair("a0", "b")]

    monkeypatch.setattr(blimp, "PARADIGMS", list(rows_by_paradigm))
    configs = {uid: {"train": rows} for uid, rows in rows_by_paradigm.items()}
    write_hub_dataset("nyu-mll/blimp", configs)
    expected = [MinimalPair("a0", "b", "x"), MinimalPair("a0", "b", "y")]
    assert read_rows("blimp", n=1)[0] == read_rows(local_rows, n=1)[0] == expected


@pytest.mark.usefixtures("temporary_datasets_cache")
def test_named_datasets_give_same_rows_as_their_files():
    mbpp_rows = {
        "train": create_mbpp_rows(601),
        "validation": create_mbpp_rows(511),
        "test": create_mbpp_rows(11, 12),
        "prompt": create_mbpp_rows(1),
    }
    write_hub_dataset("google-research-datasets/mbpp", {"full": mbpp_rows})
    gsm8k_rows = {split: [{"question": split, "answer": "#### 1"}] for split in ("train", "test")}
    write_hub_dataset("openai/gsm8k", {"main": gsm8k_rows})
    write_hub_dataset("jumelet/multiblimp", {"nld": {"train": [{"sen": "a", "wrong_sen": "b"}]}})
    write_hub_dataset(
        "openlanguagedata/flores_plus",
        {"nld_Latn": {split: [{"text": split}] for split in ("dev", "devtest")}},
    )
    for split in (None, "train", "validation"):
        assert read_rows("mbpp", split) == read_rows(create_mbpp_rows(1, 11, 12, 511, 601), split)
        assert (
            read_rows("gsm8k", split)[0] == read_rows(gsm8k_rows["train" if split else "test"])[0]
        )
    assert read_rows("multiblimp:NLD")[0] == [MinimalPair("a", "b")]
    assert read_rows("flores:nld_Latn") == ([Document("devtest")], "test")
    assert read_rows("hf:openai/gsm8k:main", "train")[0] == read_rows(gsm8k_rows["train"])[0]


@pytest.mark.parametrize(
    ("rows", "column", "message"),
    [
        ([{"messages": MESSAGES[::-1]}], None, "row 1: the messages must end with the assistant's"),
        ([{"messages": [{"role": "narrator", "content": "Hi"}]}], None, "the role 'narrator'"),
        ([{"messages": "[{"}], None, "written as JSON"),
        ([{"messages": [{"from": "human"}]}], None, "a role and a content"),
        ([{"prompt": "a", "completion": ""}], None, "'completion' is empty"),
        ([("a", "b")], None, "a text or named columns"),
        ([__file__], None, "not a list of files"),
        ({"text": ["a"]}, None, "not dict"),
        (["a"], "promt=q", "Unknown field in `column` 'promt'"),
        (["a"], "good=a,code=b", "No row schema has the fields good and code"),
        (["a"], "q,a", "names a field twice"),
    ],
)
def test_invalid_rows_or_mapping_error_names_cause(rows, column, message):
    with pytest.raises(ia.InputError, match=message):
        read_rows(rows, column=column)
