"""The profile's page, in headless Chromium."""

from contextlib import closing

import pytest
from browser import CHROMIUM, Browser
from command_line import BRIEFLY, convolutions, read_json, succeed, waiting_and_pinned
from harness import emulated_device, stage

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")

MARKUP = '<img src=x onerror="document.title=1"><!--<script></script>&amp;'
LAYER_CELLS = "#rows td.tail"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A browser, a page and the launches that it shows."""
    folder = tmp_path_factory.mktemp("page")
    model = stage(convolutions("/stem", "/body/0", "/body/1", MARKUP), None, folder)
    files = [f"--exportHtml={folder}/page.html", f"--exportLayerInfo={folder}/layers"]
    succeed(emulated_device(), "profile", *model, "--fp16", *BRIEFLY, *files)
    with closing(Browser(folder / "browser")) as browser:
        yield browser, folder / "page.html", read_json(folder / "layers")


def test_a_reader_sorts_filters_zooms_and_opens_a_launch(exported):
    browser, page, layers = exported
    browser.open(page)
    labels = [layer["label"] for layer in layers]
    by_time = sorted(layers, key=lambda layer: -layer["medianMs"])
    assert browser.each(LAYER_CELLS) == [layer["label"] for layer in by_time]
    assert len(browser.each("#flame .leaf")) == len(layers)
    assert len(browser.each("#roofline circle")) == sum(layer["flops"] > 0 for layer in layers)

    browser.click("#columns th", "#")
    assert browser.each(LAYER_CELLS) == labels
    browser.click("#flame .group", "body")
    assert browser.each(LAYER_CELLS) == ["/body/0/Conv", "/body/1/Conv"]
    browser.click("#filter")
    browser.type("1/relu")
    assert browser.each(LAYER_CELLS) == ["/body/1/Conv"]
    browser.click(LAYER_CELLS)
    assert browser.text("#launch h2") == "/body/1/Conv"
    assert browser.text("#launch pre") == layers[labels.index("/body/1/Conv")]["source"]
    browser.click("#reset")
    assert browser.each(LAYER_CELLS) == labels
    assert not browser.seen("Runtime.exceptionThrown", "Log.entryAdded")


def test_names_stay_text_and_nothing_is_fetched(exported):
    browser, page, _ = exported
    browser.open(page)
    browser.click(LAYER_CELLS, MARKUP)
    assert browser.text("#launch h2") == f"{MARKUP}/Conv"
    assert not browser.each("img") and len(browser.each("script")) == 2
    assert len(browser.seen("Network.requestWillBeSent")) == 1


def test_waits_and_pins_are_listed_if_there_are_any(exported, tmp_path):
    browser, page, _ = exported
    browser.open(page)
    assert browser.evaluate("document.getElementById('host-section').hidden")
    model = stage(waiting_and_pinned(), None, tmp_path)
    succeed(emulated_device(), "profile", *model, *BRIEFLY, f"--exportHtml={tmp_path}/page.html")
    browser.open(tmp_path / "page.html")
    assert browser.each("#host td:last-child") == [
        "count (Range) needs total from the GPU",
        *(f"{name} (Det) ties the plan to one size" for name in ("early", "late", "counted")),
    ]


@pytest.mark.parametrize("width", [420, 1440])
def test_the_page_fits_its_window(exported, width):
    browser, page, _ = exported
    browser.open(page, width=width)
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
