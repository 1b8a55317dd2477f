"""What `profile` and `inspect` say of a plan. Times are those of the emulator's steady clock."""

import re
from collections import Counter
from enum import IntEnum

import numpy as np
import onnx
import pytest
from command_line import BRIEFLY, convolutions, counting_loop, read_json, succeed, unwrapped
from harness import ROOT, Model, assert_close, load_case, made, oracle, stage

Fate = IntEnum("Fate", "LAUNCHED FOLDED VIEW DEAD", start=0)
MODULES = ["/stem", "/body/0", "/body/1"]
# These can only move or relabel elements.
VIEWS = {"Cast", "Concat", "Constant", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape"}
VIEWS |= {"Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}


@pytest.fixture
def network(tmp_path):
    return stage(convolutions(*MODULES), None, tmp_path)


# ---- Every node is accounted for ----


def fates_of(cpu, path, inputs):
    names = [info.name for info in onnx.load(path).graph.input]
    shapes = ["x".join(map(str, inputs[name].shape)) for name in names]
    process = cpu.execute(made("build/node_fates"), path, *shapes)
    assert process.returncode == 0, cpu.log
    lines = (line.split(" ", 1) for line in process.stdout.splitlines())
    return {name: Fate(int(number)) for number, name in lines}


def test_each_kind_of_fate(cpu, tmp_path):
    model = Model()
    x = model.input(np.ones((4, 6), np.float32))
    model.node("Sin", x, name="unused")
    size = model.node("Shape", x, name="shape")
    y = model.node("Reshape", model.node("Tanh", x, name="tanh"), size, name="reshape")
    model.output(model.node("Softmax", y, name="softmax"))
    [path] = stage(model, {}, tmp_path)
    assert fates_of(cpu, path, model.feeds) == {
        "unused": Fate.DEAD,
        "shape": Fate.FOLDED,
        "tanh": Fate.LAUNCHED,
        "reshape": Fate.VIEW,
        "softmax": Fate.LAUNCHED,
    }


def nodes_that_read_elements(graph):
    """Those whose results depend on more than the inputs' shapes."""
    varying = {info.name for info in graph.input}
    for node in graph.node:
        if node.op_type != "Shape" and varying & set(node.input):
            varying |= set(node.output)
            yield node


@pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("tests/fixtures/*/inputs")), ids=lambda path: path.parent.name
)
def test_a_workloads_nodes_are_accounted_for(cpu, folder):
    path, inputs = load_case(folder)
    graph, fates = onnx.load(path).graph, fates_of(cpu, path, inputs)
    assert list(fates) == [node.name for node in graph.node]
    launched = {node for x in cpu.inspect(path, "--fp16", inputs=inputs) for node in x["nodes"]}
    assert launched == {name for name, fate in fates.items() if fate == Fate.LAUNCHED}
    assert Fate.DEAD not in fates.values()
    working = {node.name for node in nodes_that_read_elements(graph) if node.op_type not in VIEWS}
    assert working <= launched


# ---- profile ----


@pytest.mark.parametrize("command", ["bench", "profile"])
def test_timed_commands_export_the_plan(gpu, tmp_path, network, command):
    flags = [f"--exportSummary={tmp_path}/summary", f"--exportLayerInfo={tmp_path}/layers"]
    process = succeed(gpu, command, *network, "--fp16", *BRIEFLY, *flags)
    summary, layers = read_json(tmp_path / "summary"), read_json(tmp_path / "layers")
    assert summary["medianMs"] > 0 and summary["buildSeconds"] > 0
    assert isinstance(summary["activationBytes"], int) and summary["activationBytes"] > 0
    assert summary["launches"] == len(layers)
    assert "whole run" in process.stdout
    assert [layer["nodes"] for layer in layers] == [
        layer["nodes"] for layer in gpu.inspect(convolutions(*MODULES), "--fp16")
    ]


def test_bench_writes_the_outputs(gpu, tmp_path, network):
    succeed(gpu, "bench", *network, "--noTF32", *BRIEFLY, f"--outputDir={tmp_path}")
    expected = oracle(convolutions(*MODULES))["/body/1/Relu"]
    assert_close(np.load(tmp_path / "_body_1_Relu.npy"), expected)


def test_the_table_is_sorted_and_its_totals_add_up(emulator, tmp_path, network):
    flags = [*BRIEFLY, f"--exportLayerInfo={tmp_path}/layers"]
    text = succeed(emulator, "profile", *network, "--fp16", *flags).stdout
    assert max(map(len, text.splitlines())) <= 80
    launches, _, operators, modules = (
        [line.split() for line in block.splitlines()[1:]] for block in text.split("\n\n")[:4]
    )
    layers = read_json(tmp_path / "layers")
    times = sorted((layer["medianMs"] for layer in layers), reverse=True)
    assert [float(row[0]) for row in launches] == pytest.approx(times, abs=1e-4)
    for rows in (launches, operators):
        assert sum(float(row[1][:-1]) for row in rows) == pytest.approx(100, abs=0.5)
    body = sum(layer["medianMs"] for layer in layers if layer["label"].startswith("/body/"))
    assert {row[3]: float(row[0]) for row in modules}["/body"] == pytest.approx(body, abs=1e-4)
    assert all(0 < layer["limitFraction"] <= 1 for layer in layers)


def test_a_slow_tactic_is_flagged_and_diff_ranks_it_first(emulator, tmp_path, network):
    for name, tactics in [("a", "mma"), ("b", "mma,/body/0/Conv:direct")]:
        flags = ["--fp16", f"--tactic={tactics}", f"--exportProfile={tmp_path / name}"]
        text = succeed(emulator, "profile", *network, *BRIEFLY, *flags).stdout
    assert re.search(r"!.* /body/0/Conv$", text.splitlines()[1])
    assert unwrapped(text.split("\n! ")[1]).startswith("/body/0/Conv (Conv+Relu, as direct)")
    first = succeed(emulator, "diff", tmp_path / "a", tmp_path / "b").stdout.splitlines()[1]
    assert "/body/0/Conv" in first and "now direct" in first


def test_a_loops_launches_count_for_each_iteration(gpu, tmp_path):
    model = counting_loop()
    arguments = stage(model, model.feeds | {"input1": np.float32(131)}, tmp_path)
    succeed(gpu, "profile", *arguments, *BRIEFLY, f"--exportLayerInfo={tmp_path}/layers")
    products = [layer for layer in read_json(tmp_path / "layers") if "dot" in layer["nodes"]]
    assert sum(layer["calls"] for layer in products) == 131 > len(products)
    assert len({layer["flops"] / layer["calls"] for layer in products}) == 1


def test_time_in_copies_is_a_finding(emulator, tmp_path):
    model = Model()
    model.output(model.node("Transpose", model.input(np.ones((64, 64), np.float32))))
    text = succeed(emulator, "profile", *stage(model, None, tmp_path), *BRIEFLY).stdout
    assert "100% of the time only changes the layout or type" in unwrapped(text)


def test_the_trace_nests_launches_in_their_modules(emulator, tmp_path, network):
    succeed(emulator, "profile", *network, *BRIEFLY, f"--exportTrace={tmp_path}/trace")
    inside, seen = [], {}
    for event in read_json(tmp_path / "trace")["traceEvents"]:
        if event["ph"] == "B":
            inside.append(event["name"])
        elif event["ph"] == "E":
            inside.pop()
        elif "nodes" in event.get("args", {}):
            assert event["dur"] > 0
            seen[event["name"]] = "/".join(["", *inside])
    assert not inside and {f"{module}/Conv": module for module in MODULES}.items() <= seen.items()


# ---- inspect ----


def test_a_launch_has_its_work_and_the_end_of_its_fusion(cpu):
    cpu.environment["CUDA_VISIBLE_DEVICES"] = ""
    layers = cpu.inspect(convolutions(*MODULES), "--fp16")
    [layer] = [layer for layer in layers if "/body/0/Conv" in layer["nodes"]]
    assert (layer["name"], layer["nodes"]) == ("Conv+Relu", ["/body/0/Conv", "/body/0/Relu"])
    assert Counter(tuple(operand.values()) for operand in layer["operands"]) == Counter(
        [
            ("read", "float16", "1x8x6x6"),
            ("weight", "float16", "8x8x3x3"),
            ("written", "float16", "1x8x6x6"),
        ]
    )
    assert layer["bytes"] == 2 * (288 + 576 + 288)
    assert layer["flops"] == pytest.approx(2 * 288 * 72, rel=0.02)
    assert layer["kernel"] in layer["source"] and layer["tactic"] == layer["candidates"][0]
    assert "matrix work reads it" in layer["boundary"]
    assert all(layer["boundary"] for layer in layers)


def test_inspect_prints_the_model_the_passes_and_the_source(cpu, network):
    text = unwrapped(succeed(cpu, "inspect", *network).stdout)
    assert "input image float32 1 x 8 x 6 x 6" in text and "Conv:3 Relu:3" in text
    passes = re.findall(
        "---- after (.*) ----", succeed(cpu, "inspect", *network, "--dumpGraph").stdout
    )
    assert len(set(passes)) == len(passes) > 5
    text = succeed(cpu, "inspect", *network, "--dumpSource=/body/1/Conv").stdout
    assert "#include" in text and "/body/1/Relu" in text and "/stem" not in text


def test_a_nodes_name_never_reaches_kernel_source(gpu):
    name = '*/ #error "injected"\\\n/*'
    model = convolutions(name)
    assert_close(gpu.run(model, "--noTF32"), oracle(model))
    assert not any("injected" in layer["source"] for layer in gpu.inspect(model))
