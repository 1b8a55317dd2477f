"""Engine and tuning files. The reader and writer here follow docs/engines.md."""

import itertools
import json
import re
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from harness import EMULATOR, ROOT, Model, assert_close, made, oracle, serialized, stage

# Never write these files again: they stand for those that users have saved.
VERSION_1 = ROOT / "tests/fixtures/version-1.engine"
# Release 0.1.0 wrote these two, at the commit that names them, on the idle driver.
RELEASED_ENGINE = ROOT / "tests/fixtures/b239093.engine"
RELEASED_TUNING = ROOT / "tests/fixtures/b239093.tuning"
MAGIC = b"\x89fastinfer\r\n\x1a\n\0\0"
Kind = IntEnum("Kind", "MODEL WEIGHTS KERNEL TUNING PRECISION PORTABLE NO_TUNING RULE")


class Section(NamedTuple):
    kind: int
    number: int = 0
    name: bytes = b""
    data: bytes = b""


def checksum(data):
    sums, result = struct.unpack(f"<{len(data) // 4}I", data), b""
    for _ in range(4):
        sums = list(itertools.accumulate(sums))
        result += struct.pack("<Q", sums[-1] % 2**64)
    return result


def padded(data):
    return data + bytes(-len(data) % 32)


def sealed(body, version=1):
    data = MAGIC + struct.pack("<2Q", version, len(body) + 64) + body
    return data + checksum(data)


def packed(sections):
    return sealed(
        b"".join(
            struct.pack("<4Q", kind, number, len(name), len(data)) + padded(name) + padded(data)
            for kind, number, name, data in sections
        )
    )


def sections_of(path):
    data, at, sections = path.read_bytes(), 32, []
    while at < len(data) - 32:
        kind, number, name_size, data_size = struct.unpack_from("<4Q", data, at)
        name = data[at + 32 :][:name_size]
        at += 32 + len(padded(name))
        sections.append(Section(kind, number, name, data[at:][:data_size]))
        at += len(padded(sections[-1].data))
    return sections


def keys(path, kind):
    return {section.number for section in sections_of(path) if section.kind == kind}


def noise(*shape):
    return np.random.default_rng(shape).uniform(-0.5, 0.5, shape).astype(np.float32)


def product(rows=4):
    model = Model()
    x = model.input(noise(rows, 16), "x", ["rows", 16])
    model.output(model.node("Tanh", model.node("MatMul", x, noise(16, 8), name="dot"), name="y"))
    return model


@pytest.fixture
def run(tmp_path):
    """Runs a file, and gives its outputs by name."""
    numbers = itertools.count()

    def run_file(device, path, *flags, feeds=None, **environment):
        folder = tmp_path / f"run{next(numbers)}"
        folder.mkdir()
        arguments = stage(path, feeds or product().feeds, folder)
        arguments[0] = arguments[0] if arguments[0].endswith(".onnx") else f"--loadEngine={path}"
        arguments += ["--verbose", f"--outputDir={folder}"]
        arguments += ["--device=cpu"] if device.kind == "cpu" else []
        process = device.execute(device.program, "run", *arguments, *flags, **environment)
        assert process.returncode == 0, device.log
        return {file.stem: np.load(file) for file in folder.glob("*.npy")}

    return run_file


def work_done(device):
    return set(re.findall(r"^fastinfer: (compiled|tuned) ", device.log, re.MULTILINE))


def refusal(device, *arguments):
    process = device.execute(device.program, *arguments, "--device=cpu", "--skipInference")
    assert process.returncode == 1, device.log
    return process.stderr


# ---- Starting from an engine ----


def test_same_gpu_neither_compiles_nor_tunes(gpu, run, tmp_path):
    cold, warm, flags = tmp_path / "cold.engine", tmp_path / "warm é.engine", ["--noTF32"]
    cache = tmp_path / "cache"
    built = run(gpu, product(), *flags, f"--saveEngine={cold}", FASTINFER_CACHE_DIR=cache)
    assert work_done(gpu) == {"compiled", "tuned"}
    assert_close(built, oracle(product()))
    run(gpu, product(), *flags, f"--saveEngine={warm}", FASTINFER_CACHE_DIR=cache)
    assert not work_done(gpu)
    for engine in cold, warm:
        assert_close(run(gpu, engine, FASTINFER_CACHE_DIR=""), built, 0, 0)
        assert not work_done(gpu)


@pytest.fixture
def engine(emulator, run, tmp_path):
    path = tmp_path / "product.engine"
    run(emulator, product(), "--noTF32", f"--saveEngine={path}")
    return path


def test_same_gpu_needs_no_nvrtc(emulator, run, engine, tmp_path):
    (tmp_path / "libnvrtc.so.13").symlink_to(EMULATOR / "libcublasLt.so.13")  # found, but useless
    libraries = {"LD_LIBRARY_PATH": f"{tmp_path}:{EMULATOR}"}
    assert_close(run(emulator, engine, **libraries), oracle(product()))
    assert "lacks nvrtc" in emulator.refusal(product(), **libraries)


def test_other_gpu_starts_afresh_and_can_be_added(emulator, run, engine):
    other = {"EMULATOR_CAPABILITY": 75, "FASTINFER_CACHE_DIR": ""}
    assert_close(run(emulator, engine, f"--saveEngine={engine}", **other), oracle(product()))
    assert work_done(emulator) == {"compiled", "tuned"}
    for capability in 75, 80:
        run(emulator, engine, EMULATOR_CAPABILITY=capability, FASTINFER_CACHE_DIR="")
        assert not work_done(emulator)


def test_kernels_that_the_driver_refuses_are_compiled_again(emulator, run, engine):
    spoilt = [s._replace(data=b"junk") if s.kind == Kind.KERNEL else s for s in sections_of(engine)]
    engine.write_bytes(packed(spoilt))
    assert_close(run(emulator, engine, FASTINFER_CACHE_DIR=""), oracle(product()))
    assert work_done(emulator) == {"compiled"}


def test_engine_takes_new_shapes(emulator, run, engine):
    model = product(rows=33)
    assert_close(run(emulator, engine, feeds=model.feeds), oracle(model))


def test_engine_holds_external_data(cpu, run, tmp_path):
    model, folder, engine = product(), tmp_path / "source", tmp_path / "whole.engine"
    model.output(model.node("Add", "y", noise(8), name="z"))
    folder.mkdir()
    apart = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model.proto(), folder / "model.onnx", save_as_external_data=True, **apart)
    files = {path.name.encode(): path.read_bytes() for path in folder.glob("constant*")}
    run(cpu, folder / "model.onnx", f"--saveEngine={engine}")
    shutil.rmtree(folder)
    assert_close(run(cpu, engine), oracle(model))
    held = {s.name: s.data for s in sections_of(engine) if s.kind == Kind.WEIGHTS}
    assert held == files and len(files) == 2


# ---- Options ----


def plan(cpu, path, *flags):
    report = path.parent / "plan.json"
    flags += ("--shapes=x:64x16", f"--exportLayerInfo={report}")
    assert cpu.execute(cpu.program, "inspect", path, *flags).returncode == 0, cpu.log
    return json.loads(report.read_text())


@pytest.mark.parametrize(
    "flags",
    [
        "--bf16",
        "--fp16 --portable",
        "--fp16 --keepFp32=dot",
        "--noFusion=y",
        "--extraOutputs=dot",
        "--tactic=dot:gemm",
        "--banTactic=mma,wgmma",
    ],
)
def test_engine_keeps_its_options(cpu, run, tmp_path, flags):
    source, engine, flags = tmp_path / "model.onnx", tmp_path / "model.engine", flags.split()
    onnx.save(product().proto(), source)
    run(cpu, source, *flags, f"--saveEngine={engine}")
    assert plan(cpu, engine) == plan(cpu, source, *flags) != plan(cpu, source, *flags[:-1])


def test_options_that_are_given_come_first(cpu, run, tmp_path):
    source, engine = tmp_path / "model.onnx", tmp_path / "model.engine"
    onnx.save(product().proto(), source)
    run(cpu, source, "--bf16", "--tactic=direct", f"--saveEngine={engine}")
    flags = "--fp16", "--tactic=gemm"
    assert plan(cpu, engine, *flags) == plan(cpu, source, *flags)


# ---- The format ----


def test_version_1_still_opens(device, run):
    """It has external weights, every option, and a kernel and tuning that fit no GPU of ours."""
    assert {section.kind for section in sections_of(VERSION_1)} == set(range(1, 12))
    x = np.float32([[1, -2], [3, 4]])
    outputs = run(device, VERSION_1, feeds={"x": x})
    dot = x @ np.float32([[1, 2], [3, -4]])
    assert outputs.keys() == {"dot", "y"}
    assert_close(outputs, {"dot": dot, "y": np.maximum(dot, 0)}, 0, 0)


def test_released_engine_runs(device, run):
    image = np.random.default_rng(0).integers(0, 16, (2, 5, 7, 3), np.uint8)
    planes = (image[..., ::-1] * np.float32(0.5) - np.float32([1, 2, 3])) / np.float32([2, 4, 8])
    conv = np.einsum("nhwc,kc->nkhw", planes, np.arange(-12, 12, dtype=np.float32).reshape(8, 3))
    y = np.maximum(conv + np.arange(8, dtype=np.float32).reshape(8, 1, 1), 0)
    outputs = run(device, RELEASED_ENGINE, feeds={"image": image})
    assert outputs.keys() == {"conv", "y"}
    assert_close(outputs, {"conv": conv, "y": y}, 0, 0)  # float16 holds all of these exactly


@pytest.mark.parametrize("scenario", ["released_options", "undone_precision"])
def test_released_engine_keeps_its_options(cpu, tmp_path, scenario):
    process = cpu.execute(made("build/engine_calls"), scenario, RELEASED_ENGINE, tmp_path / "saved")
    assert process.returncode == 0, cpu.log


def test_released_files_are_saved_again_whole(cpu, tmp_path):
    engine, tuning = tmp_path / "saved.engine", tmp_path / "tuning"
    shutil.copy(RELEASED_TUNING, tuning)
    flags = "--device=cpu", "--skipInference", f"--saveEngine={engine}"
    assert cpu.execute(cpu.program, RELEASED_ENGINE, *flags).returncode == 0, cpu.log
    assert sorted(sections_of(engine)) == sorted(sections_of(RELEASED_ENGINE))
    process = cpu.execute(cpu.program, VERSION_1, *flags, f"--timingCacheFile={tuning}")
    assert process.returncode == 0, cpu.log
    for path in engine, tuning:
        assert set(sections_of(path)) > set(sections_of(RELEASED_TUNING)) != set()


def test_checksum_of_a_long_file(cpu, run, tmp_path):
    """It is joined from those of the file's chunks."""
    path, filling = tmp_path / "long.engine", Section(1000, data=noise(50001).tobytes())
    path.write_bytes(packed([filling, Section(Kind.MODEL, data=serialized(product()))]))
    assert_close(run(cpu, path), oracle(product()))
    path.write_bytes(path.read_bytes().replace(filling.data[70000:70008], bytes(8)))
    assert "checksum is wrong" in refusal(cpu, f"--loadEngine={path}")


def test_files_are_as_documented(engine):
    assert engine.read_bytes() == packed(sections_of(engine))
    assert keys(engine, Kind.KERNEL) and keys(engine, Kind.TUNING)


def test_unknown_sections_are_skipped(cpu, run, tmp_path):
    sections = [Section(1000, 1, b"?", b"?"), Section(Kind.MODEL, data=serialized(product()))]
    (tmp_path / "later.engine").write_bytes(packed(sections))
    assert_close(run(cpu, tmp_path / "later.engine"), oracle(product()))


BAD_FILES = {
    "truncated: it has 100 bytes": lambda good: good[:100],
    "damaged: it has": lambda good: good + bytes(32),
    "checksum is wrong": lambda good: good[:64] + good[96:128] + good[64:96] + good[128:],
    "copied as text": lambda good: good.replace(b"\r\n", b"\n"),
    "version 2, and needs a fastinfer newer": lambda good: sealed(good[32:-32], version=2),
    "runs past its end": lambda good: sealed(struct.pack("<4Q", 1, 0, 0, 2**64 - 1)),
    "has precision 99": lambda good: packed([Section(Kind.PRECISION, 99), Section(Kind.MODEL)]),
    "is a tuning file": lambda good: packed([Section(Kind.TUNING, 1, data=b"direct")]),
    "is a TensorRT engine": lambda good: b"ftrt" + bytes(100),
    "only TensorRT can read": lambda good: b"\2\0\0\0{}ftrt" + bytes(100),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_file_is_refused_with_its_cause(cpu, tmp_path, message):
    path = tmp_path / "bad.engine"
    path.write_bytes(BAD_FILES[message](VERSION_1.read_bytes()))
    assert re.search(f"bad.engine: .*{message}", refusal(cpu, f"--loadEngine={path}"))


@pytest.mark.parametrize(
    "scenario",
    ["any_address", "every_truncation", "every_damaged_byte", "bad_arguments", "memory_runs_out"],
)
def test_calls(cpu, tmp_path, scenario):
    process = cpu.execute(made("build/engine_calls"), scenario, VERSION_1, tmp_path / "saved")
    assert process.returncode == 0, cpu.log


# ---- Writing ----


def test_failed_write_keeps_the_old_file(cpu, tmp_path):
    path = tmp_path / "old.engine"
    path.write_text("old")
    with_full_disk = "sh", "-c", 'trap "" XFSZ; ulimit -f 1; exec "$@"', "sh"
    flags = "--device=cpu", "--skipInference", f"--saveEngine={path}"
    assert cpu.execute(*with_full_disk, cpu.program, VERSION_1, *flags).returncode == 1
    assert "old.engine: cannot write it: File too large" in cpu.log
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("name, cause", [("no/x", "No such file"), (".", "not a regular file")])
def test_path_that_cannot_be_written(cpu, tmp_path, name, cause):
    assert cause in refusal(cpu, VERSION_1, f"--saveEngine={tmp_path / name}")


def test_saving_keeps_a_link_and_permissions(cpu, run, tmp_path):
    path, link = tmp_path / "private.engine", tmp_path / "latest.engine"
    path.touch(0o600)
    link.symlink_to(path)
    run(cpu, product(), f"--saveEngine={link}")
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert_close(run(cpu, path), oracle(product()))


# ---- Tuning files ----


def test_tuning_file_spares_the_tuning(emulator, run, tmp_path):
    path = tmp_path / "tuning"
    path.touch()  # as mktemp leaves it
    flags = "--noTF32", f"--timingCacheFile={path}"
    run(emulator, product(), *flags)
    assert {section.kind for section in sections_of(path)} == {Kind.TUNING}
    assert_close(run(emulator, product(), *flags, FASTINFER_CACHE_DIR=""), oracle(product()))
    assert work_done(emulator) == {"compiled"}


def test_processes_add_to_one_tuning_file(cpu, run, tmp_path):
    path, model = tmp_path / "tuning", Section(Kind.MODEL, data=serialized(product()))

    def add(key):
        engine = tmp_path / f"{key}.engine"
        engine.write_bytes(packed([model, Section(Kind.TUNING, key, data=b"direct")]))
        run(cpu, engine, f"--timingCacheFile={path}")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(8)))
    assert sorted(section.number for section in sections_of(path)) == list(range(8))


@pytest.mark.parametrize(
    "content, cause", [(b"my notes", "not a tuning file"), (packed([])[:-1], "truncated")]
)
def test_tuning_never_replaces_what_it_cannot_read(cpu, tmp_path, content, cause):
    path = tmp_path / "precious"
    path.write_bytes(content)
    assert cause in refusal(cpu, VERSION_1, f"--timingCacheFile={path}")
    assert path.read_bytes() == content
