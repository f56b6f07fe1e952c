import csv
import errno
import json
import math
from pathlib import Path

import pandas as pd
import pytest

import interp_audit as ia
from tests.helpers.controller_factory import write_controller_file
from tests.helpers.paths import FIXTURES

PAIRS_WITH_MARKUP = [
    ("=1+1 is [bold]two[/bold] <b>", "=1+1is [bold]two[/bold] <b>"),
    ("@a \x1b[2J b", "-a b"),
]


def list_file_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def test_run_directory_round_trips(model, model_directories):
    for result in (
        ia.patch(model, n=5, site="head", positions="each", out="patch"),
        ia.robustness(model_directories, n=5, out="robustness"),
    ):
        assert ia.load_result(result.kind) == result


@pytest.mark.parametrize("kind", ["patch", "robustness", "merge", "align", "audit"])
def test_format_version_1_loads_without_loss(kind):
    path = FIXTURES / f"{kind}_v1.json"
    result = ia.load_result(path)
    assert json.loads(result.to_json()) == json.loads(path.read_text())
    assert "report.html" in list_file_names(result.save("again"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_result_loads_after_reencoding_and_reformatting(encoding):
    stored = json.loads((FIXTURES / "patch_v1.json").read_text())
    text = json.dumps(stored, indent=2, ensure_ascii=False, sort_keys=True)
    Path("result.json").write_text(text, encoding, newline="\r\n")
    assert json.loads(ia.report(".").to_json()) == stored


def test_invalid_result_file_is_rejected():
    for content, message in [
        ("[]", "not a result.*must be one object"),
        ('{"kind": "patch"}', "format_version must be a number"),
        ('{"kind": "patch", "format_version": 1}', r"interp-audit: \w+: Field required"),
        ('{\n"kind": "patch",\n}', "trailing comma.*line 2"),
        ('{"kind": "patch", "format_version": 2}', "Upgrade"),
    ]:
        Path("result.json").write_text(content)
        with pytest.raises(ia.InputError, match=message):
            ia.load_result(".")


def test_csv_values_equal_the_result(model):
    result = ia.patch(model, n=5, site="head", positions="each", out="run")
    cells = pd.read_csv("run/cells.csv").set_index(["pair", "layer", "head", "step"])
    assert cells.loc[3, 1, 2, 1].delta_k == pytest.approx(result.pairs[3].delta_k[1][2][1])
    assert cells.loc[3, 1, 2, 1].token == result.pairs[3].tokens[1]
    layer = pd.read_csv("run/layers.csv").loc[1]
    assert (layer.recovery_low, layer.recovery_high) == pytest.approx(
        result.layers[1].recovery_interval
    )


def test_user_text_is_escaped_in_csv_terminal_and_html(model):
    result = ia.patch(model, pairs=PAIRS_WITH_MARKUP, out="run")
    with Path("run/pairs.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["original"], row["modified"]) for row in csv.DictReader(file)]
    assert rows == [("'" + a, "'" + b) for a, b in PAIRS_WITH_MARKUP]
    table = result.tables()["pairs"].select("original")
    assert PAIRS_WITH_MARKUP[0][0] in repr(table) and "\\x1b[2J" in repr(table)
    assert "&lt;b&gt;" in table._repr_html_()
    renamed = result.model_copy(update={"model": "<i>[red]"})
    assert "<i>[red]" in str(renamed) and "&lt;i&gt;[red]" in renamed._repr_html_()


def test_overwrite_requires_force_and_preserves_unrelated_files(model):
    ia.patch(model, n=2, site="head", out="run")
    Path("run/handoff.csv").write_text("mine")
    with pytest.raises(ia.InputError, match="force=True"):
        ia.patch("a model that is never looked for", out="run")
    ia.patch(model, n=2, site="mlp", out="run", force=True)
    assert Path("run/handoff.csv").read_text() == "mine"
    assert "heads.csv" not in list_file_names("run")
    assert ia.load_result("run").site == "mlp"


def test_run_never_replaces_its_input(model):
    Path("pairs.csv").write_text(content := "original,modified\na b,ab\nc d,cd\n")
    with pytest.raises(ia.InputError, match="input"):
        ia.patch(model, pairs="pairs.csv", n=1, out=".", force=True)
    assert Path("pairs.csv").read_text() == content


def test_sentence_tables_are_sorted_by_k(model):
    result = ia.patch(model, n=30)
    k = [pair.k for pair in result.pairs]
    first_values = [next(iter(table))["K"] for table in result.build_sections()[-1].tables]
    assert first_values == [min(k), min(k, key=lambda value: abs(value - math.log(2))), max(k)]


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (OSError(errno.ENOSPC, "No space left"), ia.InputError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_failed_write_preserves_the_previous_result(model, monkeypatch, error, expected_type):
    previous = ia.patch(model, n=2, out="runs/old")
    file_names, write_bytes = list_file_names("runs/old"), Path.write_bytes

    def fail_on_page(path, content):
        if path.name == "report.html":
            raise error
        write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", fail_on_page)
    for out in ("runs/new", "runs/old"):
        with pytest.raises(expected_type):
            ia.patch(model, n=3, out=out, force=True)
    assert list_file_names("runs") == ["old"] and list_file_names("runs/old") == file_names
    assert ia.load_result("runs/old") == previous


def test_displayed_tables_have_headings_and_csv_files_keep_their_keys():
    table = ia.load_result(FIXTURES / "patch_v1.json").tables()["layers"]
    for displayed in (repr(table), table._repr_html_(), table.to_markdown()):
        assert "ΔK" in displayed and "delta" not in displayed
    assert table.to_csv().startswith("\ufefflayer,delta_k,")


def test_controller_named_like_a_key_keeps_its_name_as_heading():
    table = ia.inspect([write_controller_file("cells", {(0, 0): 0.01})]).tables()["layers"]
    assert ">cells<" in table._repr_html_() and ">Layer<" in table._repr_html_()
