"""The benchmark's networks at their tiny size: results against ONNX Runtime, and plans."""

import json

import numpy as np
import onnx
import pytest
from harness import ROOT, assert_l2, assert_same_form, load_case, oracle
from onnx import TensorProto, helper

FIXTURES = ROOT / "tests/fixtures"
CLASSIFIER = ROOT / "examples/classifier.onnx"
TARGETS = json.loads((ROOT / "bench/targets.json").read_text())
EXACT_LIMIT = 1e-4

CONVOLUTIONAL = {"esrgan", "esrgan_100", "esrgan_u8", "dla34", "resnet50_b1", "resnet50_b32"}
# It draws random numbers, so no other engine gives its result.
RANDOM = "rvc"

CASES = [
    folder.relative_to(FIXTURES).as_posix()
    for folder in sorted(FIXTURES.glob("*/*inputs"))
    if folder.parent.name != RANDOM
]
# The others would take minutes on the emulator.
GPU_CASES = [
    pytest.param(case, marks=[] if case.split("/")[0] in CONVOLUTIONAL else pytest.mark.real_gpu)
    for case in CASES
]


def with_exact_sums(path):
    """ONNX Runtime's CumSum drifts in float32, so the oracle gets one in float64."""
    model, nodes = onnx.load(path), []
    for node in model.graph.node:
        if node.op_type != "CumSum":
            nodes.append(node)
            continue
        (x, axis), (y,) = node.input, node.output
        nodes += [
            helper.make_node("Cast", [x], [f"{y}.terms"], to=TensorProto.DOUBLE),
            helper.make_node("CumSum", [f"{y}.terms", axis], [f"{y}.sums"]),
            helper.make_node("Cast", [f"{y}.sums"], [y], to=TensorProto.FLOAT),
        ]
    graph = model.graph
    graph.CopyFrom(helper.make_graph(nodes, "exact", graph.input, graph.output, graph.initializer))
    return model


def assert_agrees(device, case, limit, *flags):
    model, inputs = load_case(FIXTURES / case)
    outputs = device.run(model, *flags, inputs=inputs, tune=device.is_real)
    for name, expected in oracle(with_exact_sums(model), inputs).items():
        if expected.dtype == np.uint8:
            assert_same_form(outputs[name], expected, name)
            assert np.abs(outputs[name].astype(int) - expected).max() <= 1
        else:
            assert_l2(outputs[name], expected, limit, name)


def test_every_workload_has_a_fixture():
    assert {model.parent.name for model in FIXTURES.glob("*/model.onnx")} == set(TARGETS)


@pytest.mark.parametrize("case", CASES)
def test_reference(cpu, case):
    assert_agrees(cpu, case, EXACT_LIMIT)


@pytest.mark.parametrize("case", GPU_CASES)
def test_exact(gpu, case):
    assert_agrees(gpu, case, EXACT_LIMIT, "--noTF32")


@pytest.mark.parametrize("case", GPU_CASES)
def test_fp16(gpu, case):
    assert_agrees(gpu, case, TARGETS[case.split("/")[0]]["max_error"], "--fp16")


@pytest.mark.real_gpu
@pytest.mark.parametrize("case", CASES)
def test_fusion_off(gpu, case):
    limit = TARGETS[case.split("/")[0]]["max_error"]
    assert_agrees(gpu, case, limit, "--fp16", "--noFusion", "--noTuning")


@pytest.mark.real_gpu
def test_the_random_model_draws_as_the_reference_does(cpu, gpu):
    model, inputs = load_case(FIXTURES / f"{RANDOM}/inputs")
    assert_l2(gpu.run(model, "--noTF32", inputs=inputs), cpu.run(model, inputs=inputs), 1e-2)


def test_bundled_example(device):
    inputs = {"image": np.random.default_rng(0).random((1, 3, 96, 96), np.float32)}
    outputs = device.run(CLASSIFIER, "--noTF32", inputs=inputs)
    assert_l2(outputs, oracle(CLASSIFIER, inputs), EXACT_LIMIT)


# ---- Plans ----


@pytest.fixture(params=["sm_80", "sm_90", "sm_80 --fp16", "sm_90 --fp16"])
def plan(request, cpu):
    """Gives the names of the nodes in each launch of a model."""
    architecture, *flags = request.param.split()

    def launches(model, inputs=None):
        found = cpu.inspect(model, *flags, inputs=inputs, architecture=architecture)
        return [set(launch["nodes"]) for launch in found]

    return launches


def joined_pairs(model, producer, consumer):
    """The names of each `producer` node and of the `consumer` node that reads it."""
    nodes = onnx.load(model).graph.node
    producers = {node.output[0]: node.name for node in nodes if node.op_type == producer}
    return [
        {producers[value], node.name}
        for node in nodes
        for value in node.input
        if node.op_type == consumer and value in producers
    ]


@pytest.mark.parametrize("name", ["esrgan", "esrgan_u8"])
def test_no_launch_only_concatenates_or_activates(plan, name):
    model, inputs = load_case(FIXTURES / f"{name}/inputs")
    operators = {node.name: node.op_type for node in onnx.load(model).graph.node}
    launches = [{operators[node] for node in nodes} for nodes in plan(model, inputs)]
    assert any("LeakyRelu" in launch for launch in launches)
    assert not [launch for launch in launches if launch and launch <= {"Concat", "LeakyRelu"}]


def test_each_upsampling_is_one_launch_with_its_add(plan):
    model, inputs = load_case(FIXTURES / "dla34/inputs")
    pairs, launches = joined_pairs(model, "ConvTranspose", "Add"), plan(model, inputs)
    assert len(pairs) == 8
    for pair in pairs:
        assert [nodes & pair for nodes in launches if nodes & pair] == [pair]


def test_a_folded_batch_norm_is_among_its_launchs_nodes(plan):
    pairs, launches = joined_pairs(CLASSIFIER, "Conv", "BatchNormalization"), plan(CLASSIFIER)
    assert len(pairs) == 5
    for pair in pairs:
        assert any(pair <= nodes for nodes in launches), pair
