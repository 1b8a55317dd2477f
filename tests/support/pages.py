"""The code that the documentation shows, for tests to run."""

import contextlib
import re
import shutil
from pathlib import Path
from typing import Any

from harness import ROOT


def code_blocks(page: str, language: str) -> list[str]:
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_in_folder(blocks: list[str], folder: Path) -> dict[str, Any]:
    """Runs them as one Python program beside the example model, and returns its variables."""
    shutil.copy(ROOT / "examples/classifier.onnx", folder)
    variables: dict[str, Any] = {}
    with contextlib.chdir(folder):
        exec("\n".join(blocks), variables)
    return variables
