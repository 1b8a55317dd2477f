"""The program and the shared library on other systems, against the same on this one."""

import json
import shutil

import numpy as np
import pytest
from harness import BUILD, ROOT, Model, assert_close, assert_l2, load_case, oracle, stage

CLASSIFIER = ROOT / "examples/classifier.onnx"
CASES = sorted(path for path in (ROOT / "tests/fixtures").glob("*/inputs*") if path.is_dir())


def case_name(folder):
    return f"{folder.parent.name}/{folder.name}"


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_the_cpu_reference_agrees(platform, cpu, case):
    model, inputs = load_case(case)
    cpu.program = BUILD / "fastinfer"
    assert_l2(platform.device("cpu").run(model, inputs=inputs), cpu.run(model, inputs=inputs), 1e-4)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_87"])
@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_the_kernels_are_the_same(platform, cpu, tmp_path, case, architecture):
    model, inputs = load_case(case)
    cpu.program, report = BUILD / "fastinfer", tmp_path / "launches.json"
    flags = "--fp16", f"--arch={architecture}", f"--exportLayerInfo={report}"
    platform.run("inspect", *stage(model, inputs, tmp_path), *flags)
    native = cpu.inspect(model, "--fp16", inputs=inputs, architecture=architecture)
    assert [x["source"] for x in json.loads(report.read_text())] == [x["source"] for x in native]


def test_signed_bytes(platform):
    """A plain char is unsigned on aarch64."""
    model = Model()
    x = model.input(np.int8([-128, -1, 0, 127]))
    model.output(model.node("Cast", model.node("Min", x, np.int8(-2)), to=1))
    assert_close(platform.device("cpu").run(model), oracle(model))


def test_tuning_threads_the_cache_and_engines(platform, tmp_path):
    """On the idle driver, in a folder that no single code page can spell."""
    folder = tmp_path / "é 模型"
    folder.mkdir()
    model, engine, page = folder / "model.onnx", folder / "model.engine", folder / "page.html"
    shutil.copy(CLASSIFIER, model)
    cache = {"FASTINFER_CACHE_DIR": folder / "cache"}
    flags = "--fp16", "--verbose", "--duration=0"
    log = platform.run("bench", model, *flags, "--infStreams=3", f"--saveEngine={engine}", **cache)
    assert "compiled " in log and "tuned " in log
    assert "compiled " not in platform.run("bench", model, *flags, **cache)
    assert "compiled " not in platform.run("profile", engine, *flags, f"--exportHtml={page}")
    assert "</html>" in page.read_text()


def test_a_failure_deep_in_the_library_is_reported(platform, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(CLASSIFIER.read_bytes()[:5000])
    assert "cut.onnx" in platform.run("inspect", tmp_path / "cut.onnx", status=1)
    assert "No such file" in platform.run("inspect", tmp_path / "none.onnx", status=1)


def on_drive(path):
    return "Z:" + str(path).replace("/", "\\")


def test_windows_paths(windows, tmp_path):
    model = Model()
    model.output(model.node("Neg", model.input(np.float32([1, 2]), "x"), name="y"))
    path = on_drive(stage(model, None, tmp_path)[0])
    given = f"--loadInputs=x:{on_drive(tmp_path / 'inputs/x.npy')}"
    windows.run("run", path, "--device=cpu", given, f"--outputDir={on_drive(tmp_path / 'a/b')}")
    assert np.load(tmp_path / "a/b/y.npy").tolist() == [-1, -2]

    before = (tmp_path / "model.onnx").read_bytes()
    windows.run("run", path, "--device=cpu", given, f"--exportOutput={path.upper()}", status=2)
    assert (tmp_path / "model.onnx").read_bytes() == before


def test_windows_refuses_outputs_that_differ_only_in_case(windows):
    model = Model()
    x = model.input(np.float32([1]))
    model.output(model.node("Neg", x, name="y"), model.node("Abs", x, name="Y"))
    assert "would share the file" in windows.device("cpu").refusal(model)
