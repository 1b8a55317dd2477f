"""Exports the shrunk architectures through both exporters, into models/zoo/NAME.EXPORTER/."""

import sys
from functools import partial
from pathlib import Path

from ..measure import ROOT
from .core import Architecture, write_missing
from .shrunk import ARCHITECTURES


def export(architecture: Architecture, dynamo: bool, folder: Path) -> None:
    architecture.export(architecture.model(), folder, dynamo)


if __name__ == "__main__":
    exports = {
        f"{architecture.name}.{exporter}": partial(export, architecture, exporter == "dynamo")
        for architecture in ARCHITECTURES
        for exporter in ("torchscript", "dynamo")
    }
    sys.exit(write_missing(ROOT / "models/zoo", {**exports}))
