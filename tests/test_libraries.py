"""Finding NVIDIA's libraries, and what is said when they or the GPU will not do."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import EMULATOR, ROOT, Model, assert_close, made, oracle

FUNCTIONS = re.findall(r"^ +X\((\w+),", (ROOT / "src/cuda/abi.h").read_text(), re.M)
VARIABLES = ["FASTINFER_CUDA_PATH", "CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"]

# Like the real one, it opens its builtins by their bare name. No toolkit has this minor version.
NVRTC = """
#include <dlfcn.h>
int nvrtcVersion(int *major, int *minor) { *major = MAJOR, *minor = 99; return 0; }
int nvrtcCompileProgram(void) { return !dlopen("libnvrtc-builtins.so.MAJOR.99", RTLD_NOW); }
"""


def build_library(path, source="", *flags):
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-xc", "-", "-o", path]
    subprocess.run([*command, *flags], input=source, text=True, check=True)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A folder of libraries that have the names and symbols of CUDA 12's and 13's."""
    folder = tmp_path_factory.mktemp("stand-ins")
    others = "".join(f"void {name}(void) {{}}\n" for name in FUNCTIONS if name not in NVRTC)
    for major in "12", "13":
        build_library(folder / f"libnvrtc.so.{major}", NVRTC.replace("MAJOR", major) + others)
        build_library(folder / f"libnvrtc-builtins.so.{major}.99")
        build_library(folder / f"libcublasLt.so.{major}", others)
    return folder


class Machine:
    """Has no toolkit but what a test installs."""

    def __init__(self, root, emulator, stand_ins):
        self.root, self.emulator, self.stand_ins = root, emulator, stand_ins

    def install(self, folder, major=13, only="*"):
        """Returns the libraries that are to be found."""
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for library in self.stand_ins.glob(f"lib{only}.so.{major}*"):
            shutil.copy(library, self.root / folder)
        return sorted(map(str, (self.root / folder).glob(f"lib{only}.so.{major}")))

    def search(self, *preloaded, **environment):
        command = made("build/library_calls"), self.root, *preloaded
        return self.emulator.execute(*command, **dict.fromkeys(VARIABLES, "") | environment)

    def found(self, *preloaded, **environment):
        process = self.search(*preloaded, **environment)
        assert process.returncode == 0 and "misses its builtins" not in process.stdout, process
        return sorted(re.findall(r"^using (.*)", process.stdout, re.M))

    def refusal(self, **environment):
        process = self.search(**environment)
        assert process.returncode == 1, process
        return process.stdout.splitlines()[-1]


@pytest.fixture
def machine(tmp_path, emulator, stand_ins):
    return Machine(tmp_path / "café *", emulator, stand_ins)


def negation():
    model = Model()
    model.output(model.node("Neg", model.input(np.float32([1, -2]))))
    return model


# ---- The search ----


def test_order_of_places(machine):
    places = ["FASTINFER_CUDA_PATH", "system", "CUDA_HOME", "CUDA_PATH", "usr/local/cuda"]
    places += ["VIRTUAL_ENV", "CONDA_PREFIX"]
    variables = {name: machine.root / name for name in VARIABLES}
    for position, place in enumerate(reversed(places)):
        # An earlier place wins, even with an older version.
        libraries = machine.install(place, major=13 - position % 2)
        assert machine.found(**variables) == libraries
    preloaded = machine.install("torch", major=12)
    assert machine.found(*preloaded, **variables) == preloaded


@pytest.mark.parametrize("entry", ["", "lib/python3.12/site-packages", "lib/*/*/nvidia"])
@pytest.mark.parametrize(
    ("major", "nvrtc", "blas"), [(12, "cuda_nvrtc", "cublas"), (13, "cu13", "cu13")]
)
def test_pip_packages(machine, entry, major, nvrtc, blas):
    nvidia = "lib/python3.12/site-packages/nvidia"
    libraries = machine.install(f"{nvidia}/{blas}/lib", major, only="cublasLt")
    libraries += machine.install(f"{nvidia}/{nvrtc}/lib", major, only="nvrtc*")
    (folder,) = machine.root.glob(entry) if entry else [machine.root]
    assert machine.found(FASTINFER_CUDA_PATH=folder) == libraries


@pytest.mark.parametrize("folder", ["lib", "lib64"])
def test_a_toolkit_among_other_entries(machine, folder):
    libraries = machine.install(f"cuda/{folder}")
    entries = f"{machine.root}/absent::{machine.root}/cuda:"
    assert machine.found(FASTINFER_CUDA_PATH=entries) == libraries


@pytest.mark.parametrize(("driver", "major"), [(12000, 12), (12090, 12), (13000, 13), (14010, 13)])
def test_the_newest_version_that_the_driver_runs_is_chosen(machine, driver, major):
    libraries = {version: machine.install("system", version) for version in (12, 13)}
    assert machine.found(EMULATOR_DRIVER_VERSION=driver) == libraries[major]


def test_a_loaded_library_that_is_too_new_for_the_driver_is_passed_over(machine):
    preloaded, libraries = machine.install("torch", 13), machine.install("system", 12)
    assert machine.found(*preloaded, EMULATOR_DRIVER_VERSION=12040) == libraries


@pytest.mark.parametrize("entry", [":", ".", "lib"])
def test_the_current_folder_is_never_searched(machine, monkeypatch, entry):
    machine.install(".")
    machine.install("lib")
    monkeypatch.chdir(machine.root)
    message = machine.refusal(**dict.fromkeys(VARIABLES, entry))
    assert "cannot find NVRTC" in message and "by an absolute path" in message


def test_a_run_uses_the_named_folder(emulator, tmp_path):
    shutil.copytree(EMULATOR, tmp_path / "cuda/lib")
    outputs = emulator.run(negation(), "--verbose", FASTINFER_CUDA_PATH=tmp_path / "cuda")
    assert_close(outputs, oracle(negation()))
    assert f"using {tmp_path}/cuda/lib/libnvrtc.so.13" in emulator.log


# ---- Messages ----


def test_missing_libraries(machine):
    message = machine.refusal()
    assert message.startswith("cannot find NVRTC (libnvrtc.so.13 or libnvrtc.so.12,")
    assert "pip's nvidia-cuda-nvrtc, or name its folder in FASTINFER_CUDA_PATH" in message
    machine.install("system", only="nvrtc*")
    assert machine.refusal().startswith("cannot find cuBLASLt (libcublasLt.so.13 or")


def test_libraries_too_new_for_the_driver(machine):
    machine.install("system", 13)
    message = machine.refusal(EMULATOR_DRIVER_VERSION=12040)
    assert "(libnvrtc.so.12, as the driver is for CUDA 12.4)" in message
    assert "CUDA 12 Toolkit or pip's nvidia-cuda-nvrtc-cu12" in message


@pytest.mark.parametrize("place", ["cuda", "system"])
def test_a_damaged_library_is_passed_over_or_else_named(machine, place):
    _, damaged = machine.install(place)
    open(damaged, "w").close()
    message = machine.refusal(CUDA_HOME=machine.root / "cuda")
    assert message == f"cannot load NVRTC from {damaged}: file too short"
    _, sound = machine.install("venv")
    assert sound in machine.found(
        CUDA_HOME=machine.root / "cuda", VIRTUAL_ENV=machine.root / "venv"
    )


def test_a_library_that_needs_a_missing_one_is_not_called_missing(machine, tmp_path):
    _, nvrtc = machine.install("system")
    build_library(tmp_path / "libneeded.so")
    build_library(Path(nvrtc), "", "-Wl,--no-as-needed", f"-L{tmp_path}", "-lneeded")
    assert machine.refusal().startswith("cannot load NVRTC from libnvrtc.so.13: libneeded.so: ")


def test_a_library_that_lacks_a_function(machine):
    blas, _ = machine.install("system")
    shutil.copy(machine.stand_ins / "libnvrtc-builtins.so.13.99", blas)
    assert machine.refusal().startswith(f"{blas} lacks cublasLtCreate")


def test_missing_driver(emulator, tmp_path):
    # The loader stops at the first file of this name, even on a machine that has a driver.
    (tmp_path / "libcuda.so.1").touch()
    message = emulator.refusal(negation(), LD_LIBRARY_PATH=tmp_path)
    assert "cannot load the NVIDIA driver, libcuda.so.1: install one" in message


def test_the_toolkits_stub_of_a_driver(emulator, tmp_path):
    build_library(tmp_path / "libcuda.so.1", "int cuDriverGetVersion(void) { return 34; }")
    message = emulator.refusal(negation(), LD_LIBRARY_PATH=tmp_path)
    assert f"{tmp_path}/libcuda.so.1 is not a working NVIDIA driver" in message


def test_old_driver(emulator, tmp_path):
    """It also lacks functions, but its version is the better thing to say."""
    source = "int cuDriverGetVersion(int *version) { *version = 11080; return 0; }"
    build_library(tmp_path / "libcuda.so.1", source)
    message = emulator.refusal(negation(), LD_LIBRARY_PATH=tmp_path)
    assert "the NVIDIA driver is too old: it is for CUDA 11.8" in message


def test_old_gpu(emulator):
    message = emulator.refusal(negation(), EMULATOR_CAPABILITY=70)
    assert "is sm_70, and fastinfer needs sm_75 or later" in message
