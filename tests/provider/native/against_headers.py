"""What needs ONNX Runtime's headers and its C library. `make test-provider-abi` runs this."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import BUILD, ROOT, Model, assert_l2, oracle, serialized

ABI = (ROOT / "provider/abi.h").read_text()
PREFIX = Path(os.environ["ONNXRUNTIME_PREFIX"]).resolve()
HEADERS = next(PREFIX.rglob("onnxruntime_c_api.h")).parent
LIBRARY = BUILD / "libfastinfer_onnxruntime.so"

PRELUDE = """
#include <onnxruntime_c_api.h>
#include <cstddef>
#include <type_traits>
typedef ORTCHAR_T ort_char;

// A type with int for each enum, and no noexcept.
template <class T> struct Plain { using type = std::conditional_t<std::is_enum_v<T>, int, T>; };
template <class T> using plain = typename Plain<T>::type;
template <class T> struct Plain<T *> { using type = plain<T> *; };
template <class R, class... A> struct Plain<R(A...)> { using type = plain<R>(plain<A>...); };
template <class R, class... A> struct Plain<R(A...) noexcept> : Plain<R(A...)> {};

#define ROW(position, Result, name, parameters) \\
    static_assert(offsetof(TABLE, name) == position * sizeof(void *), #name); \\
    static_assert(std::is_same_v<plain<decltype(TABLE::name)>, Result(*) parameters>, #name);
"""
TABLES = {"ORT": "OrtApi", "ORT_EP": "OrtEpApi", "ORT_EDITOR": "OrtModelEditorApi"}


def complaints_about(abi):
    lines = [PRELUDE, abi[abi.index("#define ORT_FUNCTIONS") : abi.rindex("#endif")]]
    for macro, table in TABLES.items():
        lines += [f"#define TABLE {table}", f"{macro}_FUNCTIONS(ROW)", "#undef TABLE"]
    claims = [f"{name} == {value}" for name, value in re.findall(r"(\w+) = (\d+)", abi)]
    for name, body in re.findall(r"struct (Ort\w+) \{(.*?)\n\}", abi, re.DOTALL):
        lines.append(f"struct Our{name} {{{body}}};")
        claims.append(f"sizeof(Our{name}) == sizeof({name})")
        for member in body.split(";")[:-1]:
            field = re.search(r"\(\*(\w+)\)|$", member)[1] or member.split()[-1]
            if "unused" not in field:
                claims.append(f"offsetof(Our{name}, {field}) == offsetof({name}, {field})")
                ours, theirs = f"decltype(Our{name}::{field})", f"decltype({name}::{field})"
                claims.append(f"std::is_same_v<{ours}, plain<{theirs}>>")
    lines += [f'static_assert({claim}, "{claim}");' for claim in claims]
    command = ["g++", "-std=c++17", "-fsyntax-only", "-w", f"-I{HEADERS}", "-xc++", "-"]
    return subprocess.run(command, input="\n".join(lines), capture_output=True, text=True).stderr


def test_declarations_match_the_headers():
    assert complaints_about(ABI) == ""


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("X(2,", "X(3,"),
        ("uint32_t vendor,", "uint64_t vendor,"),
        ("ORT_OP_ATTR_GRAPH = 7", "ORT_OP_ATTR_GRAPH = 9"),
        ("unused_here[2]", "unused_here[1]"),
        ("bool (*CanCopy)", "int (*CanCopy)"),
    ],
)
def test_a_mistake_would_show(right, wrong):
    assert "static assertion failed" in complaints_about(ABI.replace(right, wrong))


@pytest.fixture(autouse=True)
def without_onnx_runtimes_own_leak(monkeypatch, tmp_path):
    (tmp_path / "leaks.txt").write_text("leak:cpuinfo_\n")
    monkeypatch.setenv("LSAN_OPTIONS", f"suppressions={tmp_path / 'leaks.txt'}")


def compiled(source, folder, gpu):
    sanitizers = [] if gpu.is_real else ["-g", "-fsanitize=address,undefined"]
    linking = [f"-L{PREFIX}/lib", f"-Wl,-rpath,{PREFIX}/lib", "-lonnxruntime", "-ldl", "-pthread"]
    command = ["cc", *sanitizers, f"-I{HEADERS}", ROOT / source, *linking, "-o", folder / "program"]
    subprocess.run(command, check=True)
    return folder / "program"


def test_the_example(gpu, tmp_path):
    model, program = (
        ROOT / "examples/classifier.onnx",
        compiled("examples/onnxruntime.c", tmp_path, gpu),
    )
    process = gpu.execute(program, LIBRARY, model)
    assert process.returncode == 0, gpu.log
    expected = oracle(model, {"image": np.full((1, 3, 96, 96), 0.5, np.float32)})
    assert_l2(np.float32([process.stdout.split()]), expected["logits"], 5e-3)


@pytest.mark.parametrize(
    ("sessions", "threads", "runs"), [(1000, 1, 1), (3, 8, 60)], ids=["in turn", "at once"]
)
def test_sessions_on_the_callers_streams(gpu, tmp_path, sessions, threads, runs):
    """The sanitizer reports leaks on the host, and the emulator those on the GPU."""
    model, path = Model(), tmp_path / "model.onnx"
    model.output(model.node("Neg", model.input(np.float32([0]), "x", ["length"]), name="y"))
    path.write_bytes(serialized(model))
    program = compiled("tests/provider/native/sessions.c", tmp_path, gpu)
    assert gpu.execute(program, LIBRARY, path, sessions, threads, runs).returncode == 0, gpu.log
