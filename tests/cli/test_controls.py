"""The options that turn fusion off, keep float32, add outputs and choose tactics."""

import numpy as np
import pytest
from command_line import complaint, convolutions, counting_loop, succeed
from harness import Model, assert_close, assert_l2, oracle, stage


def launches_of(layers, node):
    return [layer for layer in layers if node in layer["nodes"]]


def tactics_of(layers, node):
    """The families of its matrix work."""
    return {layer["tactic"].split(".")[0] for layer in launches_of(layers, node)} - {"map"}


def written_types(layer):
    return {operand["type"] for operand in layer["operands"] if operand["use"] == "written"}


def test_with_fusion_off_each_node_is_alone_and_stores_float32(gpu):
    model = convolutions("a", "b")
    layers = gpu.inspect(model, "--fp16", "--noFusion")
    assert all(len(layer["nodes"]) <= 1 for layer in layers)
    for node in model.nodes:
        assert written_types(launches_of(layers, node.name)[-1]) == {"float32"}
    assert_l2(gpu.run(model, "--fp16", "--noFusion"), oracle(model), 2e-3)


def test_fusion_goes_off_for_named_nodes_alone(cpu):
    groups = [x["nodes"] for x in cpu.inspect(convolutions("a", "b"), "--fp16", "--noFusion=a/R*")]
    assert ["a/Relu"] in groups and ["b/Conv", "b/Relu"] in groups


def test_naming_a_loop_covers_its_body(cpu):
    assert "next" in launches_of(cpu.inspect(counting_loop()), "dot")[0]["nodes"]
    layers = cpu.inspect(counting_loop(), "--noFusion=loop", "--tactic=loop:direct")
    assert {(x["tactic"], *x["nodes"]) for x in launches_of(layers, "dot")} == {("direct", "dot")}


def test_a_node_kept_in_float32_is_exact(gpu):
    model = convolutions("a")
    assert_l2(gpu.run(model, "--fp16", "--keepFp32=a/*"), oracle(model), 1e-6)
    layers = gpu.inspect(convolutions("a", "b"), "--fp16", "--keepFp32=a/*")
    assert "float16" in {x["type"] for x in launches_of(layers, "b/Conv")[-1]["operands"]}


def test_any_tensor_can_be_an_output(device, tmp_path):
    model = convolutions("a", "b")
    flags = ["--extraOutputs=a/Conv,b/C*", f"--outputDir={tmp_path}", "--noTF32", "--noTuning"]
    where = "--device=cpu" if device.kind == "cpu" else "--device=0"
    succeed(device, "run", *stage(model, None, tmp_path), *flags, where)
    model.output("a/Conv", "b/Conv")
    for name, expected in oracle(model).items():
        assert_close(np.load(tmp_path / f"{name.replace('/', '_')}.npy"), expected)


@pytest.mark.parametrize(
    ("flags", "first", "second"),
    [
        ([], "wgmma", "wgmma"),
        (["--portable"], "mma", "mma"),
        (["--tactic=direct"], "direct", "direct"),
        (["--tactic=b/Conv:direct"], "wgmma", "direct"),
        (["--tactic=direct,a/*:mma"], "mma", "direct"),
        (["--banTactic=a/Conv:wgmma"], "mma", "wgmma"),
    ],
)
def test_tactics_are_forced_and_banned(cpu, flags, first, second):
    layers = cpu.inspect(convolutions("a", "b"), "--fp16", *flags)
    assert (tactics_of(layers, "a/Conv"), tactics_of(layers, "b/Conv")) == ({first}, {second})


def test_a_whole_name_does_not_force_those_that_begin_with_it(cpu):
    model, name = Model(), "wgmma.im2col.64x64x128.g1.o1"
    x = model.input(np.ones((64, 4096), np.float16))
    model.output(model.node("MatMul", x, np.ones((4096, 64), np.float16)))

    def forced(prefix):
        return cpu.inspect(model, f"--tactic={prefix}", architecture="sm_90")[-1]["tactic"]

    assert forced(f"{name}*").startswith(f"{name}.split")
    assert forced(name) == name


def test_one_variant_can_be_forced(cpu):
    model = convolutions("a")
    unlikeliest = launches_of(cpu.inspect(model, "--fp16"), "a/Relu")[0]["candidates"][-1]
    forced = cpu.inspect(model, "--fp16", f"--tactic={unlikeliest}")
    assert unlikeliest in {layer["tactic"] for layer in forced}


@pytest.mark.parametrize("tactic", ["mma", "mma.999x1"])
def test_a_variant_that_never_runs_gets_a_note(cpu, tmp_path, tactic):
    arguments = stage(convolutions("a"), None, tmp_path)
    notes = succeed(cpu, "inspect", *arguments, f"--tactic=a/Conv:{tactic}").stderr
    assert (f'no launch of "a/Conv" runs as {tactic}' in notes) == (tactic != "mma")


def test_a_banned_tactic_is_used_where_there_is_no_other(gpu):
    model = Model()
    model.output(model.node("MatMul", model.input(np.eye(3, dtype=np.int32)), np.int32([[1]] * 3)))
    assert_close(gpu.run(model, "--banTactic=direct"), oracle(model))


@pytest.mark.parametrize(
    "flag",
    [
        "--noFusion=nothing",
        "--keepFp32=nothing",
        "--extraOutputs=nothing",
        "--tactic=nothing",
        "--banTactic=nothing:mma",
    ],
)
def test_a_name_that_matches_nothing_is_refused(cpu, tmp_path, flag):
    arguments = stage(convolutions("a"), None, tmp_path)
    assert '"nothing"' in complaint(cpu, 2, "inspect", *arguments, flag)
