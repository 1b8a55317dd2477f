"""Writes the tests' models: `python -m bench.fixtures DIR`.

Each workload gets NAME/model.onnx and NAME/inputs/, and NAME/odd_inputs/ if its shape may vary.
A model that equals an earlier one is a link to it.
"""

import shutil
import sys
from pathlib import Path

from .workloads import WORKLOADS
from .workloads.export import export, save_tensors


def write_fixtures(out: Path) -> None:
    first_with_model: dict[bytes, str] = {}
    for name, workload in WORKLOADS.items():
        shutil.rmtree(out / name, ignore_errors=True)
        model = export(workload, "tiny", out, expected=False) / "model.onnx"
        first = first_with_model.setdefault(model.read_bytes(), name)
        if first != name:
            model.unlink()
            model.symlink_to(Path("..", first, model.name))
        elif workload.dynamic_axes:
            save_tensors(out / name / "odd_inputs", workload.inputs("tiny", **workload.odd_dims()))


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
