"""In a step, a gate is the epilogue of the product whose halves it combines."""

import numpy as np
import pytest
from few_rows import HOLDING, TILES, assert_as_onnx_runtime, rms_norm, stepping

RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def swiglu(model, first, second):
    return model.node("Mul", model.node("Mul", first, model.node("Sigmoid", first)), second)


def projection(model, x, outputs):
    return model.node("Add", model.node("MatMul", x, noise(72, outputs) / 8), noise(outputs))


def separate(model, x, width):
    return projection(model, x, width), projection(model, x, width)


def split(model, x, width):
    whole = projection(model, x, 2 * width)
    return [model.node("Slice", whole, [at], [at + width], [-1]) for at in (width, 0)]


def gated(halves, width, combine=swiglu):
    model = stepping()
    x = rms_norm(model, model.input(noise(3, 1, 72), "x", ["rows", 1, 72]), noise(72))
    model.output(model.node("Neg", combine(model, *halves(model, x, width)), name="y"))
    return model


def is_fused(device, model, *flags):
    [last] = (each for each in device.inspect(model, HOLDING, *flags) if "y" in each["nodes"])
    return last["tactic"].startswith("gemv")


def check(device, model, *flags):
    feeds = [{"x": noise(rows, 1, 72)} for rows in (3, 4, 1)]
    assert_as_onnx_runtime(device, model, feeds, "--noTF32", *flags)


@pytest.mark.parametrize(("tile", "halves"), list(zip(TILES, [separate, split] * 3, strict=False)))
def test_each_tile(gpu, tile, halves):
    model, flag = gated(halves, 48), f"--tactic=gemv.fused.{tile}"
    assert is_fused(gpu, model, "--noTF32", flag)
    check(gpu, model, flag)


@pytest.mark.parametrize(("width", "tactic"), [(48, "gemm"), (20, "gemv.16x8")])
def test_a_tactic_that_cannot_leaves_it_a_launch(gpu, width, tactic):
    model = gated(split, width)
    assert not is_fused(gpu, model, "--noTF32", f"--tactic={tactic}")
    check(gpu, model, f"--tactic={tactic}")


def reversed_half(model, first, second):
    return swiglu(model, first, model.node("Slice", second, [-1], [-99], [-1], [-1]))


def half_that_is_read_again(model, first, second):
    model.output(model.node("ReduceSum", second, [0]))
    return swiglu(model, first, second)


def half_that_is_read_in_two_orders(model, first, second):
    return model.node("Add", reversed_half(model, first, second), second)


@pytest.mark.parametrize(
    "combine", [reversed_half, half_that_is_read_again, half_that_is_read_in_two_orders]
)
def test_what_is_no_gate(gpu, combine):
    model = gated(split, 48, combine)
    assert not is_fused(gpu, model, "--noTF32", "--tactic=gemv")
    check(gpu, model, "--tactic=gemv")
