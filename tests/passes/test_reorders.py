"""Maps that read a result in another order run in the kernel that computes it."""

import os
import random

import numpy as np
import pytest
from harness import Model, assert_l2, oracle
from many_shapes import assert_right_in_a_row, feeds_at, varying
from test_passes import after_conversion, conv, filters, noise

SEEDS = 10 * int(os.environ.get("FASTINFER_TEST_SEEDS", 1))


def upsampled(model, x, kernel=2, **attributes):
    x = conv(model, x, 8, 16, "first")
    weights = filters(16, 16, kernel, kernel)
    x = model.node("ConvTranspose", x, weights, noise(16), strides=[2, 2], name="up", **attributes)
    return conv(model, model.node("Relu", x, name="relu"), 16, 4, "last")


@pytest.mark.parametrize(("tactic", "kernel", "pad"), [("mma", 3, 1), ("gemm", 2, 0)])
def test_a_transposed_convolution_interleaves_its_own_phases(cpu, gpu, tactic, kernel, pad):
    model, image = Model(), noise(2, 8, 5, 6)
    image[1, 2, 4, 5] = np.nan
    model.output(upsampled(model, model.input(image), kernel, pads=[pad] * 4))
    assert after_conversion(cpu, model, "--tactic=mma") == [["first"], ["up", "relu"], ["last"]]
    (actual,), (expected,) = (
        gpu.run(model, "--fp16", f"--tactic=up:{tactic}").values(),
        cpu.run(model).values(),
    )
    assert np.array_equal(np.isnan(actual), np.isnan(expected))
    assert_l2(np.nan_to_num(actual), np.nan_to_num(expected), 2e-3)


def test_sizes_may_vary(gpu):
    model = Model()
    model.output(upsampled(model, varying(model, 1, 8, "h", "w"), 4, pads=[1] * 4))
    plans = assert_right_in_a_row(gpu, model, feeds_at(model, h=[5, 7, 6], w=[7, 5, 8]))
    assert not plans.pins


def windows(model, x):
    x = model.node("Transpose", model.node("Reshape", x, [2, 3, 2, 4, 16]), perm=[0, 2, 1, 3, 4])
    return model.node("MatMul", model.node("Reshape", x, [4, 12, 16]), filters(16, 8))


def test_a_norm_stores_the_windows_that_a_product_reads(cpu, gpu):
    model = Model()
    x = model.node("LayerNormalization", model.input(noise(6, 8, 16)), noise(16))
    model.output(windows(model, x))
    assert len(cpu.inspect(model, "--fp16", "--tactic=mma")) == 2
    assert_l2(gpu.run(model, "--fp16"), oracle(model), 2e-3)


def test_sequence_first_layers_need_no_copy(cpu, gpu):
    """As in PyTorch's MultiheadAttention. The product adds the residual, for the norm to read."""
    model = Model()
    x = model.node("LayerNormalization", model.input(noise(3, 7, 16)), noise(16))
    y = model.node("MatMul", model.node("Transpose", x, perm=[1, 0, 2]), filters(16, 16))
    x = model.node("Add", x, model.node("Transpose", y, perm=[1, 0, 2]), name="sum")
    model.output(x, model.node("LayerNormalization", x, noise(16)))
    _, product, _ = cpu.inspect(model, "--tactic=mma")
    assert "sum" in product["nodes"]
    assert_l2(gpu.run(model, "--tactic=mma"), oracle(model), 2e-3)


def test_rolls_take_no_launch(cpu, gpu):
    model = Model()
    x = model.input(noise(6, 8, 16))
    for axis, shift in (0, 1), (1, 5):
        pieces = [model.node("Slice", x, [a], [b], [axis]) for a, b in ((shift, 99), (0, shift))]
        x = model.node("Concat", *pieces, axis=axis)
    model.output(windows(model, x))
    assert len(cpu.inspect(model, "--fp16", "--tactic=mma")) == 2
    assert_l2(gpu.run(model, "--fp16"), oracle(model), 2e-3)


def add_random_reordering(model, rng):
    shape = [4, 3, 6, 32]
    x = model.input(noise(*shape))
    x = rng.choice(
        [
            lambda: model.node("MatMul", x, filters(32, 32)),
            lambda: model.node("Softmax", x),
        ]
    )()
    if rng.random() < 0.3:
        model.output(rng.choice([x, model.node("Neg", x)]))
    for _ in range(rng.randint(1, 3)):
        axis, kind = rng.randrange(len(shape) - 1), rng.choice(["swap", "crop", "merge", "roll"])
        if kind == "swap":
            order = [*rng.sample(range(len(shape) - 1), len(shape) - 1), len(shape) - 1]
            x, shape = model.node("Transpose", x, perm=order), [shape[at] for at in order]
        elif kind == "merge":
            shape = [shape[0] * shape[1], *shape[2:]] if len(shape) > 2 else shape
            x = model.node("Reshape", x, shape)
        else:
            start = rng.randrange(shape[axis])
            end = shape[axis] if kind == "roll" else rng.randint(start + 1, shape[axis])
            pieces = [
                model.node("Slice", x, [a], [b], [axis]) for a, b in ((start, end), (0, start))
            ]
            x = model.node("Concat", *pieces, axis=axis) if kind == "roll" else pieces[0]
            shape[axis] = shape[axis] if kind == "roll" else end - start
    y = model.node("Add", x, model.input(noise(*shape)))
    if rng.random() < 0.3:
        y = model.node("Mul", y, model.node("Slice", x, [-1], [-999], [0], [-1]))
    model.output(y, *(model.node(op, y) for op in ("Tanh", "Softmax") if rng.random() < 0.3))


def test_random_reorderings(cpu, gpu):
    model = Model()
    for seed in range(SEEDS):
        add_random_reordering(model, random.Random(seed))
    launches = [launch["name"] for launch in cpu.inspect(model, "--tactic=direct")]
    assert sum("Add" in name and name.startswith(("MatMul", "Softmax")) for name in launches) >= 2
    assert_l2(gpu.run(model, "--noTF32", "--tactic=direct"), oracle(model), 1e-5)
