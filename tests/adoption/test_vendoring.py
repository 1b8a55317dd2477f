"""The three shipped files, alone in a folder, are all that a user's program needs."""

import shutil
import subprocess

import numpy as np
import pytest
from harness import ROOT, assert_l2, oracle
from sanitized_python import sanitized_python
from toolkit import nvcc

SHIPPED = ["fastinfer.h", "fastinfer_kernels.cuh", "onnx_mini.h"]
CLASSIFIER = ROOT / "examples/classifier.onnx"
IMPLEMENTATION = '#define FASTINFER_IMPLEMENTATION\n#include "fastinfer.h"\n'
SYSTEM_HEADERS = "".join(
    f"#include <{name}.h>\n"
    for name in ["stdio", "stdlib", "math", "time", "unistd", "fcntl", "pthread", "sys/stat"]
)
C99 = ["cc", "-std=c99", "-Wall", "-Wextra", "-Werror"]
CPP = ["c++", "-Wall", "-Wextra", "-Werror"]


def call(folder, *command):
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert process.returncode == 0 and not process.stderr, process.stderr
    return process.stdout


def vendor(folder, suffix, library=IMPLEMENTATION):
    """Writes the two files of a program beside the shipped ones, and returns their names."""
    for name in SHIPPED:
        shutil.copy(ROOT / name, folder)
    shutil.copy(ROOT / "tests/adoption/vendored.c", folder / f"main{suffix}")
    (folder / f"library{suffix}").write_text(library)
    return [f"main{suffix}", f"library{suffix}"]


def assert_runs_alone(folder, device, **environment):
    for path in folder.iterdir():
        if path.name != "program":
            path.unlink()
    where = "cpu" if device.kind == "cpu" else "gpu"
    process = device.execute(folder / "program", CLASSIFIER, where, **environment)
    assert process.returncode == 0, device.log
    image = (np.arange(3 * 96 * 96) % 7 / 8).astype(np.float32).reshape(1, 3, 96, 96)
    expected = oracle(CLASSIFIER, {"image": image})["logits"][0]
    assert_l2(np.array(process.stdout.split(), np.float32), expected, 1e-4)


def test_one_command_builds_a_program_that_needs_no_source_file(cpu, gpu, tmp_path):
    call(tmp_path, *C99, *vendor(tmp_path, ".c"), "-o", "program", "-lm")
    assert_runs_alone(tmp_path, cpu)
    # Like Python, it lacks the runtimes that the emulator needs.
    runtimes = {} if gpu.is_real else sanitized_python()
    assert_runs_alone(tmp_path, gpu, FASTINFER_CACHE_DIR=tmp_path / "cache", **runtimes)


@pytest.mark.parametrize(
    ("compiler", "suffix"),
    [
        pytest.param(C99, ".c", id="cc"),
        pytest.param(CPP, ".cpp", id="c++"),
        pytest.param(["nvcc"], ".c", id="nvcc_c"),
        pytest.param(["nvcc"], ".cu", id="nvcc_cu"),
    ],
)
def test_the_implementation_may_follow_system_headers(cpu, tmp_path, compiler, suffix):
    """It comes first in the other tests here, and for nvcc in the examples."""
    sources = vendor(tmp_path, suffix, SYSTEM_HEADERS + IMPLEMENTATION)
    libraries = ["-lm"] if compiler is C99 else []
    compiler = [nvcc()] if compiler == ["nvcc"] else compiler
    call(tmp_path, *compiler, *sources, "-o", "program", *libraries)
    assert_runs_alone(tmp_path, cpu)


@pytest.mark.parametrize(
    ("compiler", "suffix"), [(C99, ".c"), ([*CPP, "-std=c++11"], ".cpp")], ids=["cc", "c++11"]
)
def test_exports_are_prefixed_and_have_c_linkage(tmp_path, compiler, suffix):
    # Including it again, as a user's own headers would, must do no harm.
    include = '#include "fastinfer.h"\n'
    _, library = vendor(tmp_path, suffix, include + IMPLEMENTATION + include)
    call(tmp_path, *compiler, "-c", library)
    table = call(tmp_path, "nm", "--defined-only", "--extern-only", "library.o").splitlines()
    # Weak symbols are the C++ library's own inline functions.
    symbols = [name for _, kind, name in map(str.split, table) if kind not in "VW"]
    assert {"fi_run", "onnx_parse"} <= set(symbols)
    assert [name for name in symbols if not name.startswith(("fi_", "onnx_")) or "__" in name] == []


def test_embedded_kernel_text_survives_any_character(tmp_path):
    text = 'asm("a\\n\\tb" "??/ ???= \\\\"); // 100% \\\n\n\t& é ?\n'
    (tmp_path / "odd.cuh").write_text(text)
    embedded = call(tmp_path, "env", "LC_ALL=C", "awk", "-f", ROOT / "tools/embed.awk", "odd.cuh")
    printer = """
        #include <stdio.h>
        int main(void) {
            puts(fi__kernel_files[0].name);
            for (const char *const *at = fi__kernel_files[0].lines; *at; at++) fputs(*at, stdout);
        }
    """
    (tmp_path / "print.c").write_text(embedded + printer)
    call(tmp_path, *C99, "print.c", "-o", "print")
    assert call(tmp_path, "./print") == "odd.cuh\n" + text
