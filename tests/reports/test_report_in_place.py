import html
from pathlib import Path

import pytest

import interp_audit as ia
from tests.helpers.cli_runner import run_command_in_process
from tests.helpers.controller_factory import write_controller_file
from tests.helpers.disk import read_tree


def run_successful_command(*arguments):
    process = run_command_in_process(*arguments)
    assert process.returncode == 0, process.stderr
    return process


@pytest.mark.parametrize(
    ("command", "argument", "page"),
    [
        ("merge", "out", "out/report.html"),
        ("merge", "out/merge.json", "out/report.html"),
        ("align", "out", "out/report.html"),
        ("align", "out/b/merge.json", "out/b/report.html"),
    ],
)
def test_report_restores_model_card_and_adds_page(model_directories, command, argument, page):
    options = {"method": "average"} if command == "merge" else {"method": "permute", "tokens": 512}
    result = getattr(ia, command)(model_directories[:1] * 2, **options, out="out")
    expected = read_tree("out")
    for card in Path(page).parent.rglob("README.md"):
        card.unlink()
    assert f"Report: {page}" in run_successful_command("report", argument).stderr
    actual = read_tree("out")
    assert html.escape(result.report.format_headlines()[0]) in actual.pop(page).decode()
    assert actual == expected


@pytest.mark.parametrize("has_evaluation", [False, True])
def test_report_writes_page_of_composition(model, has_evaluation):
    texts = [f"The king walked {count} miles." for count in range(8)]
    controller = ia.fit(model, [text.upper() for text in texts], gates=8, steps=1)
    options = {"model": model, "data": [texts, texts], "answers": 0} if has_evaluation else {}
    ia.compose([controller] * 2, **options, out="out/a.pt")
    ia.compose([controller] * 2, weights=[1, 3], out="out/b.pt")
    Path("out/composition_report.html").unlink(missing_ok=True)
    expected = read_tree("out")
    assert "Report: out/composition_report.html" in run_successful_command("report", "out").stderr
    assert (
        "Report: out/b_report.html" in run_successful_command("report", "out/b_report.json").stderr
    )
    actual = read_tree("out")
    assert (b'id="kept"' in actual.pop("out/composition_report.html")) == has_evaluation
    assert "3 × controller" in actual.pop("out/b_report.html").decode()
    assert actual == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("code[v2].pt", "code[v2].pt"),
        ("run[/x].pt", "run[/x].pt"),
        (":smile:<b>.pt", ":smile:<b>.pt"),
        ("\x1b[2J\x1b]0;title\a.pt", "\\x1b[2J\\x1b]0;title\\x07.pt"),
        ("code_interval", "code_interval"),
    ],
)
def test_controller_name_is_shown_as_text(name, expected):
    Path(name).parent.mkdir(exist_ok=True)
    write_controller_file(name, {(0, 0): 0.01})
    write_controller_file("other.pt", {(0, 1): 0.01})
    stdout = run_successful_command("compose", name, "other.pt").stdout
    header = next(line for line in stdout.splitlines() if line.split()[:1] == ["Layer"])
    assert expected in header and "\x1b" not in stdout
    table = ia.report(".", out=".").tables()["layers"]
    assert html.escape(expected) in table._repr_html_()
    body = Path("composition_report.html").read_text().partition("<body>")[2]
    assert html.escape(expected) in body and "\x1b" not in body and "<b>" not in body


def test_controller_name_in_csv_header_is_not_a_formula():
    write_controller_file("=1+1.pt", {(0, 0): 0.01})
    assert "layer,'=1+1.pt" in ia.inspect(["=1+1.pt"]).tables()["layers"].to_csv()
