import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import interp_audit as ia
from interp_audit.merging.audit.ledger import Ledger
from interp_audit.merging.audit.ledger_schema import Entry
from interp_audit.outputs.names import LEDGER_FILE
from tests.helpers.paths import FIXTURES

LEDGER_PATH = Path(LEDGER_FILE)
STORED_LEDGER = FIXTURES / "ledger_v1.jsonl"


@given(
    jobs=st.lists(st.tuples(st.sampled_from("abc"), st.booleans(), st.text())),
    fraction=st.floats(0, 1),
)
def test_ledger_truncated_anywhere_keeps_its_complete_lines(tmp_path_factory, jobs, fraction):
    directory = tmp_path_factory.mktemp("ledger")
    ledger = Ledger.open_for_append(directory)
    for key, is_done, name in jobs:
        ledger.add(Entry(kind="merge", key=key, a=name, status="done" if is_done else "failed"))
    content = ledger.file.read_bytes()
    truncated_size = int(fraction * len(content))
    ledger.file.write_bytes(content[:truncated_size])
    Ledger.open_for_append(directory).add(Entry(kind="merge", key="d", a=""))
    # A line that lacks only its newline is complete.
    complete_count = content[: truncated_size + 1].count(b"\n")
    expected_keys = {key for key, is_done, _ in jobs[:complete_count] if is_done} | {"d"}
    reloaded = Ledger.read(directory)
    assert set(filter(reloaded.has_result, "abcd")) == expected_keys
    assert reloaded.damaged_line_count == 0


def test_last_line_without_newline_is_kept():
    Ledger.open_for_append(Path()).add(Entry(kind="merge", key="a", a=""))
    LEDGER_PATH.write_bytes(LEDGER_PATH.read_bytes().rstrip())
    Ledger.open_for_append(Path()).add(Entry(kind="merge", key="b", a=""))
    assert [json.loads(line)["key"] for line in LEDGER_PATH.read_text().splitlines()] == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 2}\n', "newer format version 2"),
        ('{"other": 1}\n{"truncated": ', "is not an audit ledger"),
        ("my notes", "is not an audit ledger"),
    ],
)
def test_file_in_another_format_is_not_modified(content, message):
    LEDGER_PATH.write_text(content)
    with pytest.raises(ia.InputError, match=message):
        Ledger.open_for_append(Path())
    assert LEDGER_PATH.read_text() == content


def test_ledger_with_cr_line_endings_is_not_truncated():
    content = STORED_LEDGER.read_bytes().replace(b"\n", b"\r")
    LEDGER_PATH.write_bytes(content)
    with pytest.raises(ia.InputError, match="CR alone"):
        Ledger.open_for_append(Path())
    assert LEDGER_PATH.read_bytes() == content


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: ("\n" + text.replace("\n", "\n\n")).encode("utf-8-sig"),
        lambda text: text.rstrip().encode(),
    ],
    ids=["bom_and_crlf", "blank_lines", "no_final_newline"],
)
def test_ledger_saved_by_a_text_editor_is_read(encode):
    text = STORED_LEDGER.read_text()
    LEDGER_PATH.write_bytes(encode(text))
    ledger = Ledger.read(Path())
    assert list(ledger.entries) == [json.loads(line)["key"] for line in text.splitlines()[1:]]
    assert ledger.plan and ledger.damaged_line_count == 0


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps([*map(json.loads, text.splitlines())], indent=1).encode(),
        lambda text: text.replace('"format_version":1', '"format_version":Infinity', 1).encode(),
    ],
    ids=["utf_16", "json_array", "infinite_version"],
)
def test_error_for_unreadable_plan_names_the_line(encode):
    LEDGER_PATH.write_bytes(encode(STORED_LEDGER.read_text()))
    with pytest.raises(ia.InputError, match=r"ledger.jsonl, line 1 is damaged.*per line, in UTF-8"):
        ia.report(".")
