"""Every file format, encoding and compression gives the same rows, or names the error."""

import csv
import io
import json
import os
import sys
from compression import bz2, gzip, lzma, zstd
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import interp_audit as ia
from interp_audit.data.readers import json_reader, streams
from interp_audit.data.sources import read_pairs, read_rows, read_sentences
from tests.helpers.data_files import format_csv, read_pair_tuples, read_texts, write_file

PAIRS = [("Tea, or café?", "Tea,or café?"), ('He said "no"; NA', '007\t= "x"\r\nend ')]
RECORDS = [{"original": original, "modified": modified} for original, modified in PAIRS]
TEXTS = ["One, two.", "007", "NA", "2024-01-02", 'A "b"']
JSONL = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


def serialize_arrow(create_writer):
    arrow_table = pa.Table.from_pylist(RECORDS)
    sink = io.BytesIO()
    with create_writer(sink, arrow_table.schema) as writer:
        writer.write_table(arrow_table, max_chunksize=1)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", format_csv(PAIRS)),
        ("P.CSV", format_csv(PAIRS).encode("utf-8-sig")),
        ("p.csv", format_csv(PAIRS, delimiter=";")),
        ("p.csv", "sep=;\r\n" + format_csv(PAIRS, delimiter=";")),
        ("p.csv", format_csv(PAIRS, quoting=csv.QUOTE_ALL)),
        ("p.csv", format_csv(PAIRS, header=(" Original", "MODIFIED "))),
        ("p.csv", "My pairs, second draft\r\n\r\n" + format_csv(PAIRS)),
        ("p.csv", format_csv([(), PAIRS[0], ("", ""), PAIRS[1], ()])),
        (
            "p.csv",
            format_csv([(1, b, a, "") for a, b in PAIRS], ("id", "modified", "original", "")),
        ),
        ("p.csv", format_csv(PAIRS[:1]) + "\ufeff" + format_csv(PAIRS[1:])),
        ("p.tsv", format_csv(PAIRS, delimiter="\t")),
        ("p.txt", format_csv(PAIRS, delimiter="\t").encode("utf-16")),
        ("p.jsonl", JSONL),
        ("p.jsonl", ("\r\n" + JSONL.replace("\n", "\r\n\r\n")).encode("utf-8-sig")),
        ("p.jsonl", JSONL.replace("original", "Original")),
        ("p.jsonl", json.dumps(RECORDS, indent=2)),
        ("p.json", JSONL),
        ("p.json", json.dumps(PAIRS)),
        ("p.json", json.dumps({"notes": [], "pairs": RECORDS})),
        ("p.txt", JSONL),
        ("p.txt", json.dumps(RECORDS, indent=2)),
        ("p.jsonl", JSONL.encode("utf-16")),
        ("p.parquet", pd.DataFrame(RECORDS).to_parquet()),
        ("p.parquet.gz", gzip.compress(pd.DataFrame(RECORDS).to_parquet())),
        ("p.CSV.GZ", gzip.compress(format_csv(PAIRS).encode("utf-16"))),
        ("p.tsv.bz2", bz2.compress(format_csv(PAIRS, delimiter="\t").encode())),
        ("p.json.xz", lzma.compress(json.dumps(RECORDS).encode())),
        ("p.jsonl.zst", b"".join(map(zstd.compress, JSONL.encode().splitlines(keepends=True)))),
        ("p.jsonl", "\n".join(map(json.dumps, PAIRS))),
        ("p.txt", json.dumps(PAIRS)),
        ("p.arrow", serialize_arrow(pa.ipc.new_stream)),
        ("p.arrow", serialize_arrow(pa.ipc.new_file)),
        (
            "p.parquet",
            pd.DataFrame([(None, ""), *PAIRS], columns=["Original", "MODIFIED"]).to_parquet(),
        ),
    ],
    ids=lambda value: str(value)[:12],
)
def test_pairs_are_read_from_every_format_and_encoding(name, content):
    assert read_pair_tuples(write_file(name, content)) == PAIRS


def test_pairs_are_read_from_in_memory_sources():
    for source in (pd.DataFrame(RECORDS), RECORDS, read_pairs(PAIRS)):
        assert read_pair_tuples(source) == PAIRS
    with pytest.raises(ia.InputError, match="row 1 must contain 'original' and 'modified', got"):
        read_pairs(PAIRS[0])


def test_each_line_is_one_text_with_inner_whitespace_preserved():
    content = '\ufeff"Quoted," she said.  \r\n\r\n \r\n\tA\tb  c\u2028d\x0ce\rLast\nLast'
    expected = ['"Quoted," she said.', "A\tb  c\u2028d\x0ce", "Last"]
    assert read_sentences(write_file("s.devtest", content)) == expected


def test_indented_json_list_is_detected_in_txt_file():
    content = json.dumps([{"text": "One two"}, {"text": "Three"}], indent=2)
    assert read_sentences(write_file("s.txt", content)) == ["One two", "Three"]


def test_directory_is_read_in_file_name_order():
    Path("d").mkdir()
    write_file("d/b.jsonl", '{"sentence_good": "Two", "sentence_bad": "x"}')
    write_file("d/a.tsv", 'sen\twrong_sen\n"One ""1"""\tx\n')
    for name in ("README.txt", ".hidden.txt", "notes.md"):
        write_file(f"d/{name}", "Not data")
    assert read_sentences("d") == ['One "1"', "Two"]


def test_column_parameter_selects_sentence_column():
    name = write_file("s.csv", "id,Body Text\n1,Hello there\n")
    with pytest.raises(ia.InputError, match=r"has: 'id', 'Body Text'.*`column`"):
        read_sentences(name)
    assert read_sentences(name, column="body text") == ["Hello there"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "p.csv",
            'a,b\n"1, 2","3, 4"\n',
            "needs a column 'original' and 'modified', but has: 'a', 'b'",
        ),
        ("p.csv", "original,modified\nx,y\none, two,three\n", "line 3 has more cells"),
        ("p.csv", "original,modified\nx,\n", "line 2: column 'modified' is empty"),
        ("p.csv", 'original,modified\n"open,x\ny,z\n', "line 2: unexpected end"),
        ("p.csv", "original,modified,Original\na,b,c\n", "two columns named 'original'"),
        (
            "p.csv",
            "original,modified\ncafé,x\n".encode("cp1252"),
            "line 2 is not UTF-8.*1252.*CSV UTF-8",
        ),
        ("p.csv", "original,modified\n", "contains no pairs"),
        ("p.jsonl", JSONL + '\n{"original": "cut', "line 3 is not JSON"),
        ("p.jsonl", '\n{"original": 1, "modified": "x"}', "line 2: column 'original' must be text"),
        ("p.jsonl", '{"original": "\\ud83d", "modified": "x"}', "unpaired UTF-16 surrogate"),
        ("p.json", "[" * 100_000, "nested too deeply"),
        ("p.parquet", "text", "Could not read p.parquet: Parquet"),
        ("p.xlsx", b"PK\x03\x04\x00\x00", "not a zip file"),
        ("p.xls", b"\xd0\xcf\x11\xe0\x00\x00", "not a text file"),
        ("p.arrow", "text", "Could not read p.arrow"),
        ("p.csv.gz", format_csv(PAIRS), "Not a gzipped file"),
        ("p.csv.zst", zstd.compress(format_csv(PAIRS).encode())[:-5], "Could not read p.csv.zst"),
        ("p.txt", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("p.csv", "original,modified\na,b\0\n", "NUL byte at or after line 2"),
        ("p.json", '{"pairs": 5}', "line 1 needs a column 'original'"),
    ],
)
def test_invalid_file_error_names_cause_and_line(name, content, message):
    with pytest.raises(ia.InputError, match=message):
        read_pairs(write_file(name, content))


@pytest.mark.parametrize("use_stdin", [True, False])
def test_pipe_can_be_read_repeatedly(use_stdin, monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, format_csv(enumerate(TEXTS), ("id", "text")).encode("utf-16"))
    os.close(write_descriptor)
    with os.fdopen(read_descriptor) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        source = "-" if use_stdin else f"/dev/fd/{read_descriptor}"
        assert len(read_rows(source, n=1)[0]) == 1
        assert read_texts(source) == read_texts(source) == TEXTS


@pytest.mark.parametrize("chunk_length", [1, 2, 3, 7, 20])
def test_chunk_boundaries_do_not_change_rows(chunk_length, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_LENGTH", chunk_length)
    monkeypatch.setattr(json_reader, "_MIN_STREAMED_LIST_LENGTH", 8)
    # Both patches take effect: only a streamed list yields a row before its syntax error is seen.
    truncated = write_file("truncated.json", json.dumps(RECORDS)[:-1])
    assert len(next(streams.InputFile(Path(truncated)).read_chunks())) == chunk_length
    assert len(read_pairs(truncated, n=1)) == 1

    records = [record | {"extra": [-1.5e-7, None, False, "😀"]} for record in RECORDS]
    assert read_pair_tuples(write_file("p.json", json.dumps(records, indent=1))) == PAIRS
    assert read_pair_tuples(write_file("p.jsonl", "\r\n".join(map(json.dumps, records)))) == PAIRS
    assert read_pair_tuples(write_file("p.csv", format_csv(PAIRS))) == PAIRS
    for content in (json.dumps(records)[:-1], json.dumps(records) * 2):
        with pytest.raises(ia.InputError, match="line 1 is not JSON"):
            read_pairs(write_file("p.json", content))
