"""Sentences, text streams and in-memory tables, read lazily from a source."""

import json
import subprocess
import sys
import tracemalloc
from itertools import count
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pytest

import interp_audit as ia
from interp_audit.data import sources
from interp_audit.data.readers.records import iterate_rows
from interp_audit.data.row_types import Document
from interp_audit.data.selection import to_source_list
from interp_audit.data.sources import (
    read_rows,
    read_sentence_pool,
    read_sentences,
    read_text_stream,
)
from interp_audit.patching.pair_selection import select_pairs
from tests.helpers.data_files import write_hub_dataset

# Model-written, in WikiText's format.
WIKITEXT = """ 
 = Harbour Mill = 
 
 The mill , built by Dr. A. Stone , is a 12 @.@ 5 @-@ metre ( 41 ft ) tower . It cost \
£ 1 @,@ 200 in 1820 – 21 , about 5 % of the town 's budget . It fell . 
 
 = = History = = 
 
 The millers ' guild called it " the old giant " and didn 't repair it . The sails were \
lost in a storm / flood that nobody had foreseen . The parts that remain today are the following : 
"""  # noqa: W291, W293
SENTENCES = [
    "The mill, built by Dr. A. Stone, is a 12.5-metre (41 ft) tower.",
    "It cost £1,200 in 1820–21, about 5% of the town's budget.",
    "The millers' guild called it \"the old giant\" and didn't repair it.",
]


def test_bundled_sample_has_200_declarative_sentences():
    sentences = read_sentences("sample")
    assert len(sentences) >= 200
    for sentence in sentences:
        assert sentence[0].isupper() and sentence.endswith(".") and len(sentence.split()) >= 6


def test_wikitext_is_detokenized_into_sentences():
    Path("wiki.valid.raw").write_text(WIKITEXT)
    assert read_sentences("wiki.valid.raw") == SENTENCES


def test_other_text_is_not_detected_as_wikitext():
    lines = ["= Notes =", "Plain prose stays as it is. Even this.", "So does x @-@ y."]
    assert read_sentences(lines) == lines


@pytest.mark.usefixtures("temporary_datasets_cache")
def test_wikitext_hub_rows_give_same_sentences_as_raw_file():
    lines = [line if line.strip() else "" for line in WIKITEXT.splitlines(keepends=True)]
    splits = {"train": {"text": ["Training text"]}, "validation": {"text": lines}}
    write_hub_dataset("Salesforce/wikitext", {"wikitext-103-raw-v1": splits})
    assert read_sentences("WikiText") == SENTENCES
    assert read_sentences("hf:Salesforce/wikitext:wikitext-103-raw-v1") == SENTENCES
    assert read_sentences("hf:Salesforce/wikitext:wikitext-103-raw-v1:train") == ["Training text"]
    with pytest.raises(ia.InputError, match="wikitext-103-raw-v1"):
        read_sentences("hf:Salesforce/wikitext:mistyped")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("wikitext", "cannot be reached.*as a file"),
        ("flores:nld_Latn", "gated: accept its terms"),
        ("wikitxt", "no file or directory wikitxt. The named datasets are: sample, "),
    ],
)
@pytest.mark.usefixtures("temporary_datasets_cache")
def test_unavailable_source_error_names_cause(source, message):
    with pytest.raises(ia.InputError, match=message):
        read_sentences(source)


def test_text_stream_is_verbatim():
    texts = [" ", " = Title = ", "", "\tBody  ", "", "End"]
    Path("a.txt").write_bytes("\r\n".join([*texts, ""]).encode("utf-8-sig"))
    frame = pd.DataFrame({"id": range(6), "body": [text or None for text in texts]})
    frame.to_csv("a.csv", index=False)
    assert read_text_stream("a.txt") == read_text_stream(texts) == (texts, None)
    assert read_text_stream("a.txt", n=2)[0] == texts[:4]
    for source in (frame, "a.csv"):
        assert read_text_stream(source, column="text=body")[0] == texts
    with pytest.raises(ia.InputError, match=r"row 1 is a Completion row.*plain text"):
        read_text_stream([{"prompt": "a", "completion": "b"}])


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        pa.Table.from_pylist,
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows).with_format("pandas"),
        lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset().with_format("arrow"),
    ],
)
def test_table_object_is_source(convert):
    table = convert([{"text": f"00{index}"} for index in range(100)])
    assert read_rows(table) == ([Document(f"00{index}") for index in range(100)], None)
    assert len(to_source_list([table, table])) == 2


def test_numpy_cells_become_builtin_values():
    rows = [{"id": 1, "messages": [{"role": "user", "tags": ["a", "b"]}]}]
    frame = pa.Table.from_pylist(rows).to_pandas()
    assert json.dumps(list(iterate_rows(frame))) == json.dumps(rows)


MBPP_ROW = {"text": "x" * 200, "code": "pass", "test_list": ["f()"]}


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("a.txt", "", "word " * 40),
        ("a.csv", "id,text\n", "1," + "word " * 40),
        ("a.jsonl", "", json.dumps({"text": "word " * 40})),
        ("list.json", "[", json.dumps({"text": "word " * 40}) + ","),
        ("pairs.tsv", "good\tbad\n", "a\t" + "word " * 40),
    ],
    ids=lambda value: value[:10],
)
def test_first_rows_are_read_in_bounded_memory(name, header, line):
    Path(name).write_bytes((header + (line + "\n") * 100_000).encode() + b"\xff")
    tracemalloc.start()
    try:
        assert len(read_rows(name, n=10)[0]) == 10
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_mbpp_selection_stops_at_n_rows():
    rows = (MBPP_ROW | {"task_id": 974 - index} for index in count())
    assert [row.task_id for row in read_rows(rows, n=2)[0]] == [510, 509]
    assert next(rows)["task_id"] == 508


def test_text_stream_selects_mbpp_split():
    rows = [MBPP_ROW | {"code": f" {task_id} ", "task_id": task_id} for task_id in (601, 11)]
    assert read_text_stream(rows, column="text=code") == ([" 11 "], "test")


def test_sentence_pool_is_bounded(monkeypatch):
    monkeypatch.setattr(sources, "_POOL_ROWS", 50)
    texts = [f"Text {index}" for index in range(50)]
    assert read_sentence_pool(texts, None, 3) == (texts, None)
    assert read_sentence_pool((f"Text {index}" for index in count()), None, 3) == (texts, 50)
    options = {"pairs": None, "n": 3, "operator": None, "column": None, "seed": 0}
    pairs, _, notes = select_pairs((f"Text {index}" for index in count()), **options)
    assert pairs == select_pairs(texts, **options)[0]
    assert notes == ["The sentences are drawn from the source's first 50 rows."]
    assert read_sentence_pool((f"{index}" * 2**22 for index in count()), None, 3)[1] == 4


def test_csv_file_imports_no_heavy_library():
    Path("a.csv").write_text("text\nOne\n")
    program = (
        "import sys; from interp_audit.data.sources import read_rows; read_rows('a.csv'); "
        "print({'datasets', 'pandas', 'pyarrow', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
