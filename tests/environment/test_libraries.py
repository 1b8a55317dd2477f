"""Finding NVIDIA's libraries, and what is said when they or the GPU will not do."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import EMULATOR, ROOT, Model, assert_close, made, oracle, serialized

FUNCTIONS = re.findall(r"^ +X\((\w+),", (ROOT / "src/cuda/abi.h").read_text(), re.M)
VARIABLES = ["FASTINFER_CUDA_PATH", "CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"]

# Like the real one, it opens its builtins by their bare name. No toolkit has this minor version.
NVRTC = """
#include <dlfcn.h>
int nvrtcVersion(int *major, int *minor) { *major = MAJOR, *minor = 99; return 0; }
int nvrtcCompileProgram(void) { return !dlopen("libnvrtc-builtins.so.MAJOR.99", RTLD_NOW); }
int nvrtcGetNumSupportedArchs(int *count) { *count = 2; return 0; }
int nvrtcGetSupportedArchs(int *list) { list[0] = 80, list[1] = MAJOR == 12 ? 101 : 120; return 0; }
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
        self.driver = root / "path"
        self.driver.mkdir(parents=True)
        for name in "libcuda.so.1", "libemulator.so":
            (self.driver / name).symlink_to(EMULATOR / name)

    def install(self, folder, major=13, only="*"):
        """Returns the libraries that are to be found."""
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for library in self.stand_ins.glob(f"lib{only}.so.{major}*"):
            shutil.copy(library, self.root / folder)
        return sorted(map(str, (self.root / folder).glob(f"lib{only}.so.{major}")))

    def search(self, *preloaded, **environment):
        command = made("build/library_calls"), self.root, *preloaded
        bare = dict.fromkeys(VARIABLES, "") | {"LD_LIBRARY_PATH": self.driver}
        return self.emulator.execute(*command, **bare | environment)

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
    assert machine.found(*preloaded, **variables | {"FASTINFER_CUDA_PATH": ""}) == preloaded


@pytest.mark.parametrize(("loaded", "named"), [(12, 12), (12, 13), (13, 12)])
def test_the_variable_beats_what_is_loaded(machine, loaded, named):
    preloaded, libraries = machine.install("torch", loaded), machine.install("named", named)
    assert machine.found(*preloaded, FASTINFER_CUDA_PATH=machine.root / "named") == libraries


@pytest.mark.parametrize(("capability", "fit", "unfit"), [(120, 13, 12), (101, 12, 13)])
@pytest.mark.parametrize("place", ["torch", "named", "system"])
def test_an_nvrtc_that_does_not_know_the_gpu_is_passed_over(machine, place, capability, fit, unfit):
    _, useless = libraries = machine.install(place, unfit)
    preloaded = libraries if place == "torch" else []
    variables = {"EMULATOR_CAPABILITY": capability, "FASTINFER_CUDA_PATH": machine.root / "named"}
    message = machine.search(*preloaded, **variables).stdout.splitlines()[-1]
    assert f"{useless} is version {unfit}.99, which cannot compile for this GPU" in message
    assert (
        f"sm_{capability}. Install" in message and "CUDA 13.0 Toolkit or pip's nvidia-" in message
    )
    _, nvrtc = machine.install("venv", fit)
    assert nvrtc in machine.found(*preloaded, **variables, VIRTUAL_ENV=machine.root / "venv")


@pytest.mark.parametrize("place", ["path", "usr/local/cuda-13.1/lib64", "usr/lib/x86_64-linux-gnu"])
def test_an_unfit_nvrtc_does_not_hide_others_of_its_name(machine, place):
    _, nvrtc = machine.install(place)
    machine.install("torch")
    old = machine.root / "torch/libnvrtc.so.13"
    build_library(old, NVRTC.replace("MAJOR", "12"))
    assert nvrtc in machine.found(old, EMULATOR_CAPABILITY=120)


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


# ---- Several versions in one process ----


def variant(folder, name, source=""):
    """A copy of one of the emulator's libraries, with the functions in `source` replaced."""
    shutil.copytree(EMULATOR, folder, ignore=shutil.ignore_patterns("lib[cn]*"))
    original = f"{name.rpartition('.')[0]}.13"
    inner = folder / original.replace(".13", ".00")
    inner.write_bytes((EMULATOR / original).read_bytes().replace(b".so.13\0", b".so.00\0"))
    build_library(
        folder / name, source, "-xnone", "-Wl,--no-as-needed", inner, "-Wl,-rpath,$ORIGIN"
    )
    return folder / name


def libraries_used(emulator, tmp_path, model, *steps):
    """With None among the steps standing for the model."""
    path = tmp_path / "model.onnx"
    path.write_bytes(serialized(model))
    process = emulator.execute(made("build/host_program"), *(step or path for step in steps))
    assert process.returncode == 0 and "refused" not in emulator.log, emulator.log
    return [Path(path) for path in re.findall(r"^using (.*)", process.stdout, re.M)]


def test_a_handle_meets_only_the_cublaslt_that_made_it(emulator, tmp_path):
    model = Model()
    model.output(model.node("MatMul", *[model.input(np.ones((8, 8), np.float32))] * 2))
    old, new = variant(tmp_path / "old", "libcublasLt.so.12"), EMULATOR / "libcublasLt.so.13"
    steps = [f"FASTINFER_CUDA_PATH={old.parent}", None, "FASTINFER_CUDA_PATH=", new, None]
    used = libraries_used(emulator, tmp_path, model, *steps)
    assert [path for path in used if "cublas" in path.name] == [old, new]


def test_each_gpu_gets_an_nvrtc_that_knows_it(emulator, tmp_path):
    source = "int nvrtcGetNumSupportedArchs(int *count) { *count = 2; return 0; }"
    source += "int nvrtcGetSupportedArchs(int *list) { list[0] = 80, list[1] = 101; return 0; }"
    old, new = variant(tmp_path / "old", "libnvrtc.so.12", source), EMULATOR / "libnvrtc.so.13"
    steps = ["FASTINFER_CACHE_DIR=", "EMULATOR_CAPABILITY=101", old, None]
    used = libraries_used(emulator, tmp_path, negation(), *steps, "EMULATOR_CAPABILITY=120", None)
    assert [path for path in used if "nvrtc" in path.name] == [old, new]


def test_an_nvrtc_whose_kernels_the_driver_refuses_gives_way(emulator, tmp_path):
    source = "int nvrtcVersion(int *major, int *minor) { *major = 13, *minor = 9; return 0; }"
    source += "int nvrtcGetCUBIN(void *program, char *image) { *image = 0; return 0; }"
    new = variant(tmp_path / "new", "libnvrtc.so.13", source)
    outputs = emulator.run(negation(), "--verbose", FASTINFER_CUDA_PATH=new.parent)
    assert_close(outputs, oracle(negation()))
    assert f"{new} is version 13.9, whose kernels need a newer driver" in emulator.log


# ---- Messages ----


@pytest.mark.parametrize("lack", [{"EMULATOR_DEVICES": 0}, {"EMULATOR_CAPABILITY": 70}])
def test_with_no_usable_gpu_the_library_names_the_cpu_device(emulator, tmp_path, lack):
    (tmp_path / "model.onnx").write_bytes(serialized(negation()))
    message = emulator.execute(made("build/host_program"), tmp_path / "model.onnx", **lack).stdout
    assert all(way in message for way in ("--device=cpu", 'device="cpu"', "FI_DEVICE_CPU"))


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
    assert message.startswith(f"cannot load NVRTC from {damaged}: file too short. ")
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
    assert "FI_DEVICE_CPU" in message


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
