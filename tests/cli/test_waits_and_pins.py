"""Reports name each wait for the GPU, and each node that ties a plan to one size."""

import numpy as np
import pytest
from command_line import BRIEFLY, read_json, succeed, unwrapped, waiting_and_pinned
from harness import Model, stage
from onnx import helper


def summary(device, folder, command, model):
    flags = [] if command == "inspect" else BRIEFLY
    flags = [*flags, "--device=cpu"] if flags and device.kind == "cpu" else flags
    path = folder / "summary.json"
    succeed(device, command, *stage(model, None, folder), *flags, f"--exportSummary={path}")
    return read_json(path)


def determinant(side, declared):
    """Its elimination is unrolled, and so pins the side of a matrix but not how many there are."""
    model = Model()
    x = model.input(np.ones((5, side, side), np.float32), "x", declared)
    model.output(model.node("Det", model.node("Relu", x), name="det"))
    return model


@pytest.mark.parametrize(
    "where, command", [("cpu", "inspect"), ("cpu", "profile"), ("gpu", "profile")]
)
def test_a_wait_and_the_pins_on_both_sides_of_it(request, tmp_path, where, command):
    device = request.getfixturevalue(where)
    report = summary(device, tmp_path, command, waiting_and_pinned())
    assert report["waits"] == [{"node": "count", "tensors": ["total"], "calls": 1}]
    assert report["pinnedNodes"] == ["early", "late", "counted"]
    assert "host waits count (Range) needs total from the GPU" in unwrapped(device.log)
    assert "late (Det) ties the plan to one size" in unwrapped(device.log)


@pytest.mark.parametrize(
    "side, declared, pinned",
    [
        (2, [5, 2, 2], []),
        (2, ["batch", 2, 2], []),
        (2, [5, "side", "side"], ["det"]),
        (1, [5, "side", "side"], ["det"]),
    ],
)
def test_only_a_size_that_may_vary_is_pinned(cpu, tmp_path, side, declared, pinned):
    report = summary(cpu, tmp_path, "inspect", determinant(side, declared))
    assert report["pinnedNodes"] == pinned and report["waits"] == []
    assert ("pins none" in unwrapped(cpu.log)) == (not pinned)


def test_a_shape_that_is_given_on_the_host_is_no_wait(cpu, tmp_path):
    model = Model()
    x, shape = model.input(np.ones(6, np.float32)), model.input(np.int64([2, 3]))
    model.output(model.node("Reshape", x, shape))
    assert summary(cpu, tmp_path, "inspect", model)["waits"] == []
    assert "host waits none" in unwrapped(cpu.log)


def halving_loop():
    """It halves a thousand ones while their sum is over 10, which is 7 times."""
    body = Model()
    halves = body.node("Mul", "state", np.float32(0.5), name="halves")
    body.node("Greater", body.node("ReduceSum", halves, keepdims=0), np.float32(10), name="more")
    inputs, outputs = (
        list(map(helper.make_empty_tensor_value_info, names))
        for names in (["i", "go", "state"], ["more", "halves"])
    )
    graph = helper.make_graph(body.nodes, "body", inputs, outputs, body.initializers)
    model = Model()
    go, ones = model.constant(True, "always"), model.input(np.ones(1000, np.float32))
    model.output(model.node("Loop", None, go, ones, name="loop", body=graph))
    return model


def test_a_loop_waits_in_each_iteration_and_bench_looks_for_no_pins(gpu, tmp_path):
    report = summary(gpu, tmp_path, "bench", halving_loop())
    assert [(wait["node"], wait["calls"]) for wait in report["waits"]] == [("loop", 7)]
    assert "pinnedNodes" not in report
