"""Delimited text and workbooks: header detection, delimiters and quoting."""

import datetime
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import interp_audit as ia
from interp_audit.data.row_types import MinimalPair
from interp_audit.data.sources import read_rows, read_sentences
from interp_audit.tables import Table
from tests.helpers.data_files import format_csv, read_pair_tuples, read_texts, write_file

TEXTS = ["One, two.", "007", "NA", "2024-01-02", 'A "b"']
CELLS = st.text(st.sampled_from('ab ,;\t"\n\r=é|'), min_size=1, max_size=8).filter(str.strip)


def write_workbook(**rows_by_sheet):
    workbook = openpyxl.Workbook()
    for title, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save("book.xlsx")
    return "book.xlsx"


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_text_round_trips_through_csv(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    try:
        assert read_pair_tuples(write_file(path, format_csv(rows, delimiter=delimiter))) == rows
    except ia.InputError as error:
        assert delimiter == "\t" and "either separate rows or one multi-line cell" in str(error)


def test_space_after_delimiter_is_skipped_if_header_has_one():
    assert read_pair_tuples(write_file("p.csv", 'original, modified\na b, "a, b"\n')) == [
        ("a b", "a, b")
    ]


def test_utf16_spreadsheet_export_is_read_as_table():
    content = "Title\r\nid\tText\r\n1\tHello there\r\n".encode("utf-16")
    assert read_sentences(write_file("s.txt", content)) == ["Hello there"]
    assert read_sentences(write_file("s.txt", "Text, as such, stays")) == ["Text, as such, stays"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_minimal_pairs_are_read_despite_quotes_title_and_padding(encoding):
    content = (
        "Dutch pairs\r\n\r\nSen\tWrong_Sen\tParadigm\r\n"
        '"""Ja,"" zei ze."\t"""Ja,"" zeiden ze."\tSV\r\n\t\t\r\n"a\tb"\ta  b\t SV \r\n'
    )
    assert read_rows(write_file("data.tsv", content.encode(encoding)))[0] == [
        MinimalPair('"Ja," zei ze.', '"Ja," zeiden ze.', "SV"),
        MinimalPair("a\tb", "a  b", "SV"),
    ]


def test_data_row_is_not_detected_as_header():
    Path("posts.csv").write_text("kind,body\nquestion,Where is the pier?\nanswer,To the north.\n")
    with pytest.raises(ia.InputError, match="but has: 'kind', 'body'"):
        read_sentences("posts.csv")
    Path("titled.csv").write_text("Posts,March\ntext,kind\nWhere is the pier?,question\n")
    assert read_sentences("titled.csv") == ["Where is the pier?"]


@pytest.mark.parametrize("title", ["", "Export, March\r\n\r\n"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_table_is_detected_in_txt_file(title, delimiter):
    content = title + format_csv(enumerate(TEXTS), ("id", "text"), delimiter=delimiter)
    assert read_texts(write_file("a.txt", content)) == TEXTS


def test_single_column_and_padded_tables_are_detected_in_txt_file():
    assert read_texts(write_file("a.txt", format_csv(zip(TEXTS), ["text"]))) == TEXTS
    assert read_texts(write_file("a.txt", "id, text\n1, One\n2, Two\n")) == ["One", "Two"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,body\n1,One.\n2,Two.\n", "but has: 'id', 'body'"),
        ("Title\ntext\nOne.\n", "either a header below a title, or a text"),
        ('Title\n{"text": "One."}\n{"text": "Two."}\n', "line 1 is not JSON"),
    ],
)
def test_structured_txt_file_is_never_read_as_lines(content, message):
    with pytest.raises(ia.InputError, match=message):
        read_rows(write_file("a.txt", content))


@pytest.mark.parametrize(
    "lines",
    [
        ["Text, as such, stays", "It does.", "Yes, it does."],
        ["Well, yes", "No, thanks", "Fine, then"],
        ["It cost 1,200 pounds.", "We paid 1,100."],
        ['["Hello"] he wrote.', "[1] A reference."],
    ],
)
def test_prose_is_not_detected_as_table(lines):
    assert read_texts(write_file("a.txt", "\n".join(lines))) == lines


@pytest.mark.parametrize("filler_count", [0, 1500])
@pytest.mark.parametrize(
    "texts",
    [
        ['"We left early," he said.', "It rained."],
        ['"Never closed.', "It rained."],
        ["It rained.", '"Go home."'],
        ['"Go home, now."', "It rained, a lot."],
        ['"Opens here.', "It rained.", 'Closes here."', 'A 5" nail.'],
    ],
)
def test_quotes_are_text_in_unquoted_tsv(texts, filler_count):
    texts = ["Before."] * filler_count + texts + ["After."] * filler_count
    content = "id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(texts))
    assert read_texts(write_file("a.tsv", content)) == texts


def test_tsv_quote_spanning_complete_rows_is_ambiguous():
    content = 'id\ttext\n1\t"Opens here.\n2\tIt rained.\n3\tCloses here."\n'
    with pytest.raises(ia.InputError, match="line 2 is ambiguous: its quote closes on line 4"):
        read_rows(write_file("a.tsv", content))


def test_single_column_csv_preserves_unquoted_prose_commas():
    assert read_texts(write_file("a.csv", 'text\nTea, or not?\n"a; b"\n')) == [
        "Tea, or not?",
        "a; b",
    ]
    with pytest.raises(ia.InputError, match="line 2 has more cells"):
        read_rows(write_file("a.csv", "text\nTea,1\n"))


def test_quoted_tsv_cells_are_unquoted():
    excel = 'id\ttext\n1\t"One, two."\n2\tThree.\n'
    assert read_texts(write_file("a.tsv", excel)) == ["One, two.", "Three."]
    assert read_texts(write_file("a.tsv", 'id\ttext\n1\t"One\ntwo."\n')) == ["One\ntwo."]


def test_run_pairs_csv_round_trips_formula_escapes():
    texts = ["=1+1", "- A dash", " +x", "\tTab", "@a", "'=escaped", "''-x", "'Tis", "a=b"]
    pairs = [(text, text + "!") for text in texts]
    rows = [
        {"pair": 0, "operator": "custom", "original": original, "modified": modified}
        for original, modified in pairs
    ]
    assert read_pair_tuples(write_file("pairs.csv", Table("", rows).to_csv())) == pairs
    user_pairs = [("'-a b'", "'-ab'")]
    assert read_pair_tuples(write_file("pairs.csv", format_csv(user_pairs))) == user_pairs


def test_workbook_cells_are_read_verbatim():
    rows = [["Title"], [], ["date", "Text"], *([datetime.date.min, text] for text in TEXTS)]
    rows += [["#N/A", 12], [], [None, "a_x000D_\nb"]]
    assert read_texts(write_workbook(notes=[["A note"]], data=rows)) == [*TEXTS, "12", "a\r\nb"]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"train": [["text"], ["a"]], "test": [["text"], ["b"]]}, "sheets: 'train', 'test'"),
        ({"data": [["text"], ["#NAME?"]]}, "row 2: column 'text' .*ExcelError"),
        ({"data": [["text"], [datetime.date(2024, 1, 2)]]}, "row 2: column 'text' .*datetime"),
        ({"data": [["id", "body"], [1, "a"]]}, "but has: 'id', 'body'"),
    ],
)
def test_invalid_workbook_is_rejected(sheets, message):
    with pytest.raises(ia.InputError, match=message):
        read_rows(write_workbook(**sheets))
