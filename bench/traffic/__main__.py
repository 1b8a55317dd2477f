"""Writes the models' skeletons, for `python -m bench.serving --skeletons=FOLDER` to fill."""

import argparse
from pathlib import Path

from . import TRAFFIC
from .models import model_path, write_skeleton

parser = argparse.ArgumentParser(prog="python -m bench.traffic", description=__doc__)
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder
folder.mkdir(parents=True, exist_ok=True)
for name in TRAFFIC:
    write_skeleton(model_path(name, skeletons=None), folder / f"{name}.onnx")
