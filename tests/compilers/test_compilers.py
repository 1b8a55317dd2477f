"""Kernels and keys do not depend on the C compiler, which may evaluate arguments in any order."""

import json
import re
import shutil

import numpy as np
import pytest
from harness import ROOT, Model, made, stage
from random_graph import RandomGraph

pytestmark = pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")

FIXTURES = sorted(path.parent for path in (ROOT / "tests/fixtures").glob("*/model.onnx"))


@pytest.fixture
def programs():
    return made("build/fastinfer-by-gcc"), made("build/fastinfer-by-clang")


def assert_same_launches(cpu, programs, report, *arguments):
    reports = []
    for program in programs:
        process = cpu.execute(program, "inspect", *arguments, f"--exportLayerInfo={report}")
        assert process.returncode == 0, cpu.log
        reports.append(json.loads(report.read_text()))
    assert reports[0] and reports[0] == reports[1]


def ones(*shape):
    return np.ones(shape, np.float32)


def assortment(seed):
    """Random operators, and some whose lowerings make many nodes."""
    model = Model()
    for graph in range(4):
        RandomGraph(model, np.float32, 4 * seed + graph).grow(14)
    x = model.input(ones(3, 2, 8))
    model.output(*model.node("DynamicQuantizeLinear", x, outputs=3))
    model.output(model.node("Gather", x, model.input(np.int64([1, 0]))))
    model.output(model.node("GRU", x, ones(1, 12, 8), ones(1, 12, 4), hidden_size=4, clip=3.0))
    grid = model.input(ones(1, 3, 3, 2))
    model.output(model.node("GridSample", model.input(ones(1, 2, 4, 4)), grid, mode="cubic"))
    return model


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_fixtures(cpu, programs, tmp_path, fixture):
    model = fixture / "model.onnx", f"--inputDir={fixture / 'inputs'}"
    for architecture in "--arch=sm_80", "--arch=sm_90":
        for flags in [], ["--fp16"]:
            assert_same_launches(cpu, programs, tmp_path / "report", *model, architecture, *flags)


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(cpu, programs, tmp_path, seed):
    model, flags = stage(assortment(seed), None, tmp_path), ["--fp16"] * (seed % 2)
    assert_same_launches(cpu, programs, tmp_path / "report", *model, "--arch=sm_90", *flags)


def test_a_lowering_that_makes_products_in_argument_lists(cpu, programs, tmp_path):
    model = Model(opset=27)
    inputs = *(model.input(ones(2, 4, 32)) for _ in "qkv"), None, None, model.input(ones(2, 4, 4))
    attributes = {"q_num_heads": 4, "kv_num_heads": 4, "update_rule": "delta"}
    model.output(*model.node("LinearAttention", *inputs, outputs=2, **attributes))
    arguments = stage(model, None, tmp_path)
    assert_same_launches(cpu, programs, tmp_path / "report", *arguments, "--arch=sm_90", "--fp16")


@pytest.mark.parametrize("name", ["gptj_tiny", "rvc", "sd_unet"])
def test_an_engine_of_one_needs_no_work_under_the_other(idle, programs, tmp_path, name):
    fixture, engine = ROOT / "tests/fixtures" / name, tmp_path / "engine"
    flags = f"--inputDir={fixture / 'inputs'}", "--fp16", "--skipInference", "--verbose"
    idle.execute(programs[0], "bench", fixture / "model.onnx", *flags, f"--saveEngine={engine}")
    assert "compiled" in idle.log and "tuned" in idle.log
    assert idle.execute(programs[1], "bench", engine, *flags).returncode == 0, idle.log
    assert not re.search("compiled|timed", idle.log)


def calls_in_two_arguments(code, functions):
    """The argument lists that call some of `functions` in more than one of their arguments."""
    open_lists = []
    for token in re.finditer(r"(\w*)\(|[),]", code):
        if token[0] == ")":
            start, calls = open_lists.pop()
            if sum(calls) > 1:
                yield code[start : token.end()]
        elif token[0] != ",":
            for _, calls in open_lists:
                calls[-1] |= token[1] in functions
            open_lists.append((token.start(), [False]))
        elif open_lists:
            open_lists[-1][1].append(False)


def test_expressions_and_launches_are_made_in_a_fixed_order():
    """Nodes are numbered afresh, but these keep the order in which they are made."""
    paths = [*ROOT.glob("src/codegen/*.[ch]"), *ROOT.glob("src/tactics/*.[ch]")]
    code = re.sub(
        r'/\*.*?\*/|"(\\.|[^"\\])*"', "", "".join(p.read_text() for p in paths), flags=re.S
    )
    bodies = re.findall(r"^\w[^(;\n]*?(\w+)\([^;{]*\{\n(.*?)^}", code, re.M | re.S)
    makers = {"fi__express", "fi__add_field", "fi__add_kernel", "fi__add_product"}
    callees = {name: set(re.findall(r"(\w+)\(", body)) for name, body in bodies}
    while callers := {name for name, called in callees.items() if called & makers} - makers:
        makers |= callers
    assert {"fi__evaluate", "fi__both", "fi__materialize"} <= makers
    assert list(calls_in_two_arguments("f(fi__both(a, b), g(fi__evaluate(c)))", makers))
    assert not list(calls_in_two_arguments(code, makers))
