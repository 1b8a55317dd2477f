"""Each way to install, from a fresh clone, runs a model from outside it."""

import os
import shutil
import subprocess
import sys
import zipfile

import onnxruntime
import pytest
from harness import EMULATOR, ROOT, SANITIZED
from pages import code_blocks
from sanitized_python import sanitized_python

HEADERS = ["fastinfer.h", "fastinfer_kernels.cuh", "onnx_mini.h"]
QUICK = "CFLAGS=-O0"
C_RESULT = "10 results\n"
PYTHON_PROGRAM = """
import fastinfer, numpy, sys
session = fastinfer.InferenceSession("classifier.onnx", device=eval(sys.argv[1]), tuning=False)
print(session.run(None, {"image": numpy.ones((1, 3, 96, 96), "float32")})[0].shape)
del session  # the emulator takes what is left at exit for a leak
"""
PATCHED_PROGRAM = """
import fastinfer, numpy, onnxruntime, sys
fastinfer.patch_onnxruntime(eval(sys.argv[1]), tuning=False)
session = onnxruntime.InferenceSession("classifier.onnx")
(logits,) = session.run(None, {"image": numpy.ones((1, 3, 96, 96), "float32")})
name = session.get_providers()[0]
print(name.removesuffix("ExecutionProvider"), logits.shape)
del session
onnxruntime.unregister_execution_provider_library(name)
"""


def call(folder, *command, **variables):
    """Returns what it prints. It sees nothing of the make and the venv that run these tests."""
    hidden = "MAKEFLAGS", "MAKELEVEL", "PYTHON", "PYTHONPATH", "VIRTUAL_ENV", "FASTINFER_CUDA_PATH"
    inherited = {name: value for name, value in os.environ.items() if name not in hidden}
    environment = inherited | {name: str(value) for name, value in variables.items()}
    process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """A repository with the working tree as its one commit."""
    folder = tmp_path_factory.mktemp("origin")
    git = "git", f"--git-dir={folder}/.git", "-c", "user.name=test", "-c", "user.email=test@invalid"
    call(folder, "git", "init", "--initial-branch=main")
    call(ROOT, *git, "add", ".")
    call(ROOT, *git, "commit", "--message=Everything")
    return folder


@pytest.fixture
def clone(origin, tmp_path):
    call(tmp_path, "git", "clone", origin, "clone")
    return tmp_path / "clone"


@pytest.fixture
def project(tmp_path):
    """A user's folder, with the program of docs/install.md and a model."""
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "main.c").write_text(*code_blocks("install.md", "c"))
    shutil.copy(ROOT / "examples/classifier.onnx", folder)
    return folder


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


# ---- make install ----


def test_make_install(clone, project, tmp_path):
    prefix = tmp_path / "prefix"
    call(clone, "make", QUICK, "install", "PREFIX=../prefix")
    shutil.move(clone / "build", tmp_path / "hidden")
    (commands,) = [block for block in code_blocks("install.md", "sh") if "pkg-config" in block]
    (tmp_path / "home").mkdir()
    (tmp_path / "home/.local").symlink_to(prefix)
    assert call(project, "sh", "-ec", commands, HOME=tmp_path / "home") == C_RESULT
    assert "[libfastinfer.so.0." in call(project, "readelf", "--dynamic", "a.out")
    call(project, prefix / "bin/fastinfer", "classifier.onnx", "--device=cpu", "--duration=0")
    table = call(prefix, "nm", "--dynamic", "--defined-only", "-j", "lib/libfastinfer.so").split()
    assert "fi_run" in table
    assert [name for name in table if not name.startswith(("fi_", "onnx_")) or "__" in name] == []


def test_staged_install(clone, tmp_path):
    stage = tmp_path / "a stage"
    call(clone, "make", QUICK, "install", "PREFIX=/usr", f"DESTDIR={stage}")
    soname = (stage / "usr/lib/libfastinfer.so").readlink()
    assert files_under(stage / "usr") == [
        "bin/fastinfer",
        *[f"include/{header}" for header in HEADERS],
        "lib/libfastinfer.so",
        f"lib/{soname}",
        "lib/libfastinfer_onnxruntime.so",
        "lib/pkgconfig/fastinfer.pc",
    ]
    description = (stage / "usr/lib/pkgconfig/fastinfer.pc").read_text()
    assert description.startswith("prefix=/usr\n") and "rpath" not in description


@pytest.mark.parametrize(("prefix", "folder"), [("~", "bin"), ("~/.local", ".local/bin")])
def test_prefix_with_a_tilde_that_the_shell_left(tmp_path, prefix, folder):
    commands = call(ROOT, "make", "--dry-run", "install", f"PREFIX={prefix}", HOME=tmp_path)
    assert f'build/fastinfer "{tmp_path}/{folder}"' in commands


# ---- CMake ----


@pytest.mark.parametrize("way", ["FetchContent", "add_subdirectory"])
def test_cmake(origin, project, way):
    lists, with_subdirectory = code_blocks("install.md", "cmake")
    if way == "add_subdirectory":
        call(project, "git", "clone", origin, "fastinfer")
        lists = with_subdirectory
    (project / "CMakeLists.txt").write_text(lists.replace("/path/to/fastinfer", str(origin)))
    shared = f"-DBUILD_SHARED_LIBS={way == 'FetchContent'}"
    hidden = "-DCMAKE_C_VISIBILITY_PRESET=hidden"
    call(project, "cmake", "-B", "build", "-DCMAKE_BUILD_TYPE=Debug", shared, hidden)
    call(project, "cmake", "--build", "build")
    assert call(project, "build/app") == C_RESULT


# ---- pip ----


def new_python(folder):
    call(folder, sys.executable, "-m", "venv", "environment")
    return folder / "environment/bin/python"


def pip_install(python, source, **variables):
    # Python's own flags come first, and so this one prevails.
    call(python.parent, python, "-m", "pip", "install", source, CFLAGS="-O0", **variables)


@pytest.mark.parametrize("way", ["folder", "git", "sdist", "wheel"])
def test_pip(clone, project, tmp_path, way):
    python, source = new_python(tmp_path), f"git+file://{clone}" if way == "git" else clone
    if way in ("sdist", "wheel"):
        builder = new_python(clone)
        pip_install(builder, "build")
        call(clone, builder, "-m", "build", f"--{way}", f"--outdir={tmp_path}", CFLAGS="-O0")
        (source,) = tmp_path.glob("fastinfer-*")
    pip_install(python, source)
    shutil.rmtree(clone)
    assert call(project, python, "-c", PYTHON_PROGRAM, "'cpu'") == "(1, 10)\n"
    installed = call(project, python, "-m", "pip", "freeze").splitlines()
    assert [line[:5] for line in installed] == ["fasti", "numpy"]
    assert list(tmp_path.glob("environment/lib/*/site-packages/fastinfer/py.typed"))
    for program in [python.with_name("fastinfer")], [python, "-m", "fastinfer"]:
        assert "Conv" in call(project, *program, "inspect", "classifier.onnx", "--arch=sm_80")
    pip_install(python, f"onnxruntime=={onnxruntime.__version__}")
    assert call(project, python, "-c", PATCHED_PROGRAM, "'cpu'") == "FastinferReference (1, 10)\n"


# ---- A GPU with no toolkit: an emulated driver for CUDA 12, and wheels that hold the emulator ----


def write_wheel(folder, component, files):
    name, version = f"nvidia_{component}_cu12", "12.99"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for file in files:
            wheel.write(EMULATOR / file, f"nvidia/{component}/lib/{file.replace('.13', '.12')}")
        info = f"{name}-{version}.dist-info"
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def driver_only(tmp_path):
    """The environment variables of such a machine."""
    if "libnvrtc.so.12" in call(tmp_path, "/sbin/ldconfig", "--print-cache"):
        pytest.skip("needs a machine without CUDA 12's toolkit")
    folder = tmp_path / "driver"
    folder.mkdir()
    for name in "libcuda.so.1", "libemulator.so":
        shutil.copy(EMULATOR / name, folder)
    beside_nvrtc = ["libemulator.so", "builtins.h", "kernel.h", "ptx.cuh"]
    write_wheel(folder, "cuda_nvrtc", ["libnvrtc.so.13", *beside_nvrtc])
    write_wheel(folder, "cublas", ["libcublasLt.so.13"])
    return {
        "LD_LIBRARY_PATH": folder,
        "EMULATOR_DRIVER_VERSION": 12080,
        "PIP_FIND_LINKS": folder,
        "FASTINFER_CACHE_DIR": tmp_path / "cache",
        **SANITIZED,
    }


def test_extra_brings_wheels_that_the_package_finds(clone, project, tmp_path, driver_only):
    python = new_python(tmp_path)
    pip_install(python, f"{clone}[cuda12]", **driver_only)
    variables = driver_only | sanitized_python()
    assert call(project, python, "-c", PYTHON_PROGRAM, "0", **variables) == "(1, 10)\n"
    pip_install(python, f"onnxruntime=={onnxruntime.__version__}")
    assert call(project, python, "-c", PATCHED_PROGRAM, "0", **variables) == "Fastinfer (1, 10)\n"


def test_make_takes_only_the_wheels_that_are_missing(clone, driver_only):
    make = "make", "CFLAGS=-O0 -fsanitize=address,undefined", "toolkit"
    call(clone, *make, **driver_only, EMULATOR_DEVICES=0)
    call(clone, *make, LD_LIBRARY_PATH=EMULATOR)
    assert not (clone / ".venv").exists()

    call(clone, *make, **driver_only, PIP_NO_INDEX=1)
    run = "build/fastinfer examples/classifier.onnx --noTuning --tactic=gemm --skipInference"
    log = call(clone, "sh", "-c", f". .venv/bin/activate && {run} --verbose 2>&1", **driver_only)
    assert "cuda_nvrtc/lib/libnvrtc.so.12" in log and "cublas/lib/libcublasLt.so.12" in log
