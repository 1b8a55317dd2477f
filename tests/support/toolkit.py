"""The CUDA Toolkit that tests compile with. It needs no GPU, so a missing one is a failure."""

import os
import shutil
from pathlib import Path

from harness import ROOT

WHEELS = ROOT / ".venv/cuda/nvidia/cu13"  # see compilers/rules.mk


def toolkit_file(name: str) -> Path:
    """From the wheels that `make test` installs, or else from the machine's own toolkit."""
    own = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve()
    home = WHEELS if WHEELS.exists() else Path(os.environ.get("CUDA_HOME", own.parent.parent))
    assert (home / name).exists(), f"no {home / name}: `make test` installs it, if PYTHON is unset"
    return home / name


def nvcc() -> str:
    """The machine's own comes first, since what it builds suits the driver."""
    return shutil.which("nvcc") or str(toolkit_file("bin/nvcc"))
