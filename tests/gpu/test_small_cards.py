"""Memory stays within what a card of 4 GB has, at sizes that are only planned and not run."""

import json
import re

import numpy as np
import pytest
from harness import Model, serialized
from many_shapes import assert_right_in_a_row, feeds_at, varying

MIB = 1 << 20


def unfused_attention(width, shows_weights=False):
    """No kernel takes a mask that multiplies, or a head of over 256."""
    model = Model()
    x = varying(model, 1, 2, "length", width)
    scores = model.node("MatMul", x, model.node("Transpose", x, perm=[0, 1, 3, 2]))
    scores = model.node("Mul", scores, varying(model, 1, 1, "length", 1))
    weights = model.node("Softmax", model.node("Clip", scores, np.float32(-3), np.float32(3)))
    weights = model.node("Mul", weights, varying(model, "length"))
    model.output(model.node("MatMul", weights, x))
    if shows_weights:
        model.output(weights)
    return model


def plan_of(cpu, tmp_path, model, shapes, *flags):
    path, summary = tmp_path / "model.onnx", tmp_path / "summary.json"
    path.write_bytes(serialized(model))
    flags += f"--shapes={shapes}", f"--exportSummary={summary}"
    assert cpu.execute(cpu.program, "inspect", path, *flags).returncode == 0, cpu.log
    return json.loads(summary.read_text())


def shapes_at(length, width):
    return f"input0:1x2x{length}x{width},input1:1x1x{length}x1,input2:{length}"


@pytest.mark.parametrize("length", [16_384, 65_537])
def test_attention_that_is_not_fused_takes_linear_memory(cpu, tmp_path, length):
    plan = plan_of(cpu, tmp_path, unfused_attention(512), shapes_at(length, 512), "--fp16")
    assert plan["activationBytes"] < 512 * MIB + 3 * (2 * length * 512 * 4)


def test_scores_that_are_wanted_whole_are_computed_once(cpu, tmp_path):
    model = unfused_attention(8, shows_weights=True)
    small, large = (plan_of(cpu, tmp_path, model, shapes_at(n, 8)) for n in (64, 16_384))
    assert large["launches"] == small["launches"]


def test_blocks_of_queries_give_the_same_results(gpu):
    """The scores alone would be over the limit."""
    model = unfused_attention(4)
    feeds = feeds_at(model, length=[1000, 997, 803])
    plans = assert_right_in_a_row(gpu, model, feeds, memory_limit=7 * MIB, as_architecture="sm_75")
    assert not plans.pins and not plans.guards


@pytest.mark.parametrize("architecture", ["sm_75", "sm_86"])
@pytest.mark.parametrize("flag", ["--fp16", "--noTF32"])
def test_fused_attention_stores_no_scores(cpu, tmp_path, architecture, flag):
    model = Model()
    x = varying(model, 8, "length", 40)
    scores = model.node("MatMul", x, model.node("Transpose", x, perm=[0, 2, 1]))
    model.output(model.node("MatMul", model.node("Softmax", scores), x))
    plan = plan_of(cpu, tmp_path, model, "input0:8x16384x40", flag, f"--arch={architecture}")
    assert plan["activationBytes"] <= 2 * 8 * 16384 * 40 * 4


@pytest.mark.parametrize("architecture", ["sm_75", "sm_86"])
def test_split_k_adds_little_memory(cpu, tmp_path, architecture):
    model = Model()
    model.output(model.node("MatMul", varying(model, "rows", 1024), np.ones((1024, 256), "f")))
    flags = "input0:512x1024", "--fp16", f"--arch={architecture}"
    whole, split = (
        plan_of(cpu, tmp_path, model, *flags, f"--tactic={tactic}")["activationBytes"]
        for tactic in ("mma.64x64", "mma.64x64.split4")
    )
    assert whole < split < whole + 1.01 * MIB


def test_a_tactic_that_needs_far_more_memory_is_not_tried(idle, tmp_path):
    """cuBLASLt would leave all its sums in memory, for a further kernel to finish."""

    def tried(rows):
        model = Model()
        x = varying(model, "rows", 512)
        y = model.node("Tanh", model.node("MatMul", x, np.ones((512, 4096), np.float32)))
        model.output(model.node("MatMul", y, np.ones((4096, 8), np.float32)))
        (tmp_path / "model.onnx").write_bytes(serialized(model))
        flags = f"--shapes=input0:{rows}x512", "--fp16", "--verbose", "--skipInference"
        flags += ("--asArch=sm_86",)
        process = idle.execute(idle.program, "bench", tmp_path / "model.onnx", *flags)
        assert process.returncode == 0, idle.log
        return set(re.findall(r"timed \S+ by 1x512x4096 to \S+ (\w+)", idle.log))

    assert "gemm" in tried(1024)
    assert tried(17_000) == {"mma"}
