"""The Python package as a wheel for Windows, under conda-forge's Python for Windows."""

import os
import shutil
import sys

import pytest
from harness import ROOT
from platforms.conftest import FOLDER, WINE, call

PYTHON_VERSION = "3.11"
SOURCES = "setup.py pyproject.toml README.md LICENSE fastinfer.h fastinfer_kernels.cuh onnx_mini.h"
SCRIPT = """
import sys, numpy as np, fastinfer
session = fastinfer.InferenceSession(sys.argv[1], device=sys.argv[2] if sys.argv[2] == "cpu" else 0)
(scores,) = session.run(None, {"image": np.ones((1, 3, 96, 96), np.float32)})
print(scores.shape, scores.argmax(), round(float(scores.max()), 3))
"""


def build_wheel(windows, folder):
    for name in SOURCES.split():
        shutil.copy(ROOT / name, folder)
    for name in "src", "cli", "provider", "python":
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pyc*"))
    cross = {"_PYTHON_HOST_PLATFORM": "win-amd64", "CC": windows.compiler, "CFLAGS": "-O0"}
    cross["LDSHARED"] = f"{windows.compiler} -shared"
    pip = sys.executable, "-m", "pip"
    call(*pip, "wheel", "--no-deps", "-w", folder, folder, env=os.environ | cross)
    (wheel,) = folder.glob("fastinfer-*-py3-none-win_amd64.whl")
    return wheel


@pytest.fixture(scope="module")
def python(windows, tmp_path_factory):
    """Runs it with the package, beside the idle driver."""
    home, packages = FOLDER / "python", tmp_path_factory.mktemp("packages")
    if not (home / "python.exe").exists():
        assert shutil.which("micromamba"), "micromamba is missing"
        create = "micromamba create -y --platform win-64 -c conda-forge"
        call(*create.split(), "-p", home, f"python={PYTHON_VERSION}")
    for library in windows.cuda_libraries:
        shutil.copy(windows.folder / library, home)
    install = f"-m pip install --platform win_amd64 --python-version {PYTHON_VERSION}"
    wheel = build_wheel(windows, tmp_path_factory.mktemp("source"))
    # NumPy 2 calls functions that Wine 8 lacks.
    call(sys.executable, *install.split(), "--only-binary=:all:", "-t", packages, wheel, "numpy<2")
    environment = os.environ | WINE | {"PYTHONPATH": f"Z:{packages}", "FASTINFER_CACHE_DIR": ""}
    return lambda *arguments: call(
        "wine", home / "python.exe", *arguments, env=environment, input="", cwd=packages
    )


def test_a_session_agrees_with_this_system(python):
    arguments = "-c", SCRIPT, ROOT / "examples/classifier.onnx", "cpu"
    native = call(sys.executable, *arguments, env=os.environ | {"PYTHONPATH": str(ROOT / "python")})
    assert python(*arguments) == native


def test_a_session_finds_the_driver(python):
    assert python("-c", SCRIPT, ROOT / "examples/classifier.onnx", "gpu").startswith("(1, ")


def test_the_program_is_in_the_package(python):
    assert "planned for" in python("-m", "fastinfer", "inspect", ROOT / "examples/classifier.onnx")
