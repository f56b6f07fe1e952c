"""The pages, in a real Chromium."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import interp_audit as ia
from interp_audit.data.sources import read_sentences
from tests.helpers.paths import FIXTURES

TAGS = '</script><img src=x onerror="window.hit=1"><b>'
PAIRS = [(f"{i} the cat <b> sat {TAGS}", f"{i} the cat <unk> sat {TAGS}") for i in range(6)]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if path is None:
        stop_test = pytest.fail if os.environ.get("NEED_CHROMIUM") else pytest.skip
        stop_test("needs chromium on PATH, or CHROMIUM")
    with sync_playwright() as playwright:
        arguments = ["--disable-background-networking", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=path, args=arguments)


@pytest.fixture
def open_page(browser):
    """Yield a function that opens a result's page offline. No request or error may occur."""
    page, errors = browser.new_page(offline=True), []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda r: r.url.startswith(("data:", "blob:")) or errors.append(r.url))

    def open_result(result):
        output = result.save("run")
        path = output / "report.html" if output.is_dir() else Path("composition_report.html")
        address = path.resolve().as_uri()
        page.goto(address)
        errors.remove(address)
        page.wait_for_function("() => !document.querySelector('.figure:not(:has(.main-svg))')")
        return page

    yield open_result
    assert errors == []
    assert page.evaluate("window.hit") is None
    page.close()


def list_figure_names(page):
    return page.eval_on_selector_all(".figure", "all => all.map(figure => figure.id)")


def select_menu_entry(page, figure, index):
    page.click(f"#{figure} .updatemenu-header")
    page.locator(f"#{figure} .updatemenu-dropdown-button").nth(index).click()


def test_patch_page(model, open_page):
    result = ia.patch(model, pairs=PAIRS, positions="each")
    page = open_page(result)
    assert list_figure_names(page) == ["layers", "handoff", "pairs", "tokens"]
    plotted = page.evaluate("layers.data.find(trace => trace.name == 'modified text').y")
    assert plotted == [layer.recovery for layer in result.layers]
    assert page.locator("#layers .js-fill").count() == 2  # the curve's band and the control's
    labels = page.locator("#pairs .ytick text").all_text_contents()
    assert sorted(labels) == [f"#{index} b → un|k" for index in range(6)]
    assert TAGS in page.inner_text("body")
    assert page.locator("img, b").count() == 0
    select_menu_entry(page, "tokens", 2)
    page.wait_for_function("() => tokens.data[2].visible && !tokens.data[0].visible")
    ticks = page.locator("#tokens .ytick text").all_text_contents()
    assert {"<", ">"} <= set(ticks)


def test_head_page(model, open_page):
    result = ia.patch(model, n=5, site="head", controls=0)
    page = open_page(result)
    assert list_figure_names(page) == ["layers", "heads", "pairs"]
    assert page.evaluate("heads.data[0].z[2][1]") == result.heads[1 * 4 + 2].recovery


def test_robustness_page(model_directories, open_page):
    result = ia.robustness(model_directories, n=12, operator=["merge", "tab"])
    page = open_page(result)
    assert list_figure_names(page) == [
        "k",
        "distance",
        "shift",
        "agreement",
        "scatter",
        "agreement_by_distance",
        "scaling",
    ]
    assert page.evaluate("agreement.data[0].z[0][1]") == result.agreement[0].r
    select_menu_entry(page, "scatter", 4)
    page.wait_for_function("() => scatter.data[4].visible")
    assert page.locator("#scatter .point").count() == 12
    assert page.text_content("#scatter .ytitle") == "K of large"
    assert page.evaluate("scatter.data[4].y") == result.models[2].k[12:]


def test_html_tags_in_figure_labels_are_escaped(model, open_page):
    result = ia.robustness([model, model], pairs=PAIRS[:1])
    name = "<a href='x'>$a$"
    page = open_page(type(result).model_validate_json(result.to_json().replace(model.name, name)))
    assert page.locator("#distance .legendtext").first.text_content() == f"{name} (1)"
    assert page.locator(".figure a[href], .figure svg a").count() == 0


def test_pages_of_eval(model, open_page):
    result = ia.eval(model, [{"good": a, "bad": b, "phenomenon": "<b>"} for a, b in PAIRS])
    page = open_page(result)
    assert page.evaluate("accuracy.data[0].y") == [result.accuracy] * 2
    assert page.locator("#accuracy .xtick text").all_text_contents() == ["all", "<b>"]
    shutil.rmtree("run")
    page = open_page(ia.eval(model, [text for text, _ in PAIRS]))
    assert list_figure_names(page) == ["rows"] and TAGS in page.inner_text("body")
    assert page.locator("img, b").count() == 0


def test_composition_page(model, open_page):
    texts, names = read_sentences("sample"), ["<b>.pt", "<img src=x>.pt"]
    for name, rows in zip(names, (texts[:30], texts[30:60]), strict=True):
        ia.fit(model, rows, gates=30, steps=6, out=name)
    result = ia.compose(names, model=model, data=[texts[60:100], texts[100:140]], search=True)
    page = open_page(result)
    assert list_figure_names(page) == ["kept", "causes", "capacity", "search", "layers"]
    plotted = page.evaluate("kept.data.find(trace => trace.name == 'composed').y")
    assert plotted == [result.behaviour.outcome(name[:-3], "composed").kept for name in names]
    assert page.locator("#kept .xtick text").all_text_contents() == ["<b>", "<img src=x>"]
    assert "gate collision" in page.inner_text("body") and page.locator("img, b").count() == 0


def test_audit_page(open_page):
    """Of a stored ledger: two sizes, a control, and a pair of languages."""
    ledger = (FIXTURES / "ledger_v1.jsonl").read_text()
    Path("ledger.jsonl").write_text(ledger.replace("seed1", "<img src=x>").replace("wide", "<b>"))
    page = open_page(result := ia.report("."))
    expected = [
        "delta_floor",
        "languages",
        "dissociation",
        "barriers",
        "scale",
        "predictors",
        "roc",
    ]
    assert list_figure_names(page) == expected
    naive = [r for r in result.records if (r.group, r.method) == ("narrow", "average")]
    assert page.evaluate("delta_floor.data[0].y") == [record.delta_floor for record in naive]
    assert page.evaluate("barriers.data[1].y[1]") == pytest.approx(result.summary[0].barrier)
    select_menu_entry(page, "delta_floor", 1)
    page.wait_for_function("() => !delta_floor.data[0].visible")
    assert "<b>, in nats/token" in page.inner_text("body") and page.locator("img, b").count() == 0
