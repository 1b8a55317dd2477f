"""The manual: its C compiles, its links lead somewhere, and its chart shows its table."""

import re
import subprocess
from pathlib import Path

import pytest
from harness import ROOT
from pages import code_blocks
from toolkit import toolkit_file

from bench.chart import chart

PAGES = ["../README.md", *(path.name for path in sorted((ROOT / "docs").glob("*.md")))]
C_BLOCKS = [
    pytest.param(block, id=f"{Path(page).stem}-{number}")
    for page in PAGES
    for number, block in enumerate(code_blocks(page, "c"))
]


@pytest.mark.parametrize("block", C_BLOCKS)
def test_c_compiles(block):
    command = ["cc", "-std=c99", "-Wall", "-Werror", "-fsyntax-only", f"-I{ROOT}"]
    if "cuda_runtime" in block:
        command += ["-isystem", toolkit_file("include")]
    source = block if "fastinfer.h" in block else f'#include "fastinfer.h"\n{block}'
    subprocess.run([*command, "-x", "c", "-"], input=source, text=True, check=True)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    path = ROOT / "docs" / page
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_chart_is_current():
    assert (ROOT / "docs/speed.svg").read_text() == chart(), "run python -m bench.chart"
