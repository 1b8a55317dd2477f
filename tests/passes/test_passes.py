"""The passes keep a graph's values, and leave the launches that they should."""

import numpy as np
import pytest
from harness import Model, assert_close, assert_l2, oracle
from random_graph import RandomGraph
from rewritten import after_passes

RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def filters(*shape):
    return noise(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


def conv(model, x, inputs, outputs, name="", kernel=3, **attributes):
    attributes.setdefault("pads", [kernel // 2] * 4)
    weights = filters(outputs, inputs, kernel, kernel)
    return model.node("Conv", x, weights, noise(outputs), name=name, **attributes)


def batch_norm(model, x, channels, name=""):
    statistics = noise(channels), noise(channels), noise(channels), noise(channels) ** 2 + 1
    return model.node("BatchNormalization", x, *statistics, name=name)


def check_values_kept(cpu, model, folder, tolerance):
    before = cpu.run(model)
    assert_l2(after_passes(cpu, model, before, folder), before, tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_random_graphs_keep_their_values(cpu, tmp_path, dtype):
    model = Model()
    for seed in range(20):
        RandomGraph(model, dtype, 9000 + seed).grow(14)
    check_values_kept(cpu, model, tmp_path, 1e-5)


def rewritten_convolutions():
    """Every form that the passes rewrite, at seeded sizes."""
    model, rng = Model(), np.random.default_rng(1)
    for _ in range(8):
        rank, groups = int(rng.integers(1, 4)), int(rng.integers(1, 3))
        kernel, strides = rng.integers(1, 6, rank).tolist(), rng.integers(1, 4, rank).tolist()
        pads = [int(rng.integers(0, (size + 1) // 2)) for size in kernel * 2]
        x = model.input(noise(2, 2 * groups, *rng.integers(5, 9, rank)))
        padded = model.node("Pad", x, [0, 0, *[1] * rank, 0, 0, *[2] * rank])
        geometry = {"strides": strides, "pads": pads}
        forward = model.node("Conv", padded, filters(5, 2 * groups, *kernel), **geometry)
        weights = filters(2 * groups, 3, *kernel)
        back = model.node("ConvTranspose", x, weights, noise(3 * groups), group=groups, **geometry)
        model.output(batch_norm(model, forward, 5), batch_norm(model, back, 3 * groups))
    return model


def upsampled_convolutions():
    model, rng = Model(), np.random.default_rng(2)
    for scales in ([2, 2], [2, 2], [2, 2], [1, 3], [4], [3], [2, 1, 2]):
        size = {1: [2051], 2: [45, 47], 3: [13, 12, 14]}[len(scales)]
        kernel = [int(rng.integers(scale, 6)) for scale in scales]
        before = [int(rng.integers(0, side)) for side in kernel]
        pads = before + [side - 1 - pad for side, pad in zip(kernel, before, strict=True)]
        x = model.node("Resize", model.input(noise(1, 3, *size)), "", np.float32([1, 1, *scales]))
        y = model.node("Conv", x, filters(2, 3, *kernel), noise(2), pads=pads)
        model.output(model.node("LeakyRelu", y), model.node("Add", y, noise(size[-1] * scales[-1])))
    return model


def long_reductions():
    model = Model()
    x = model.input(noise(2, 3, 131, 173) + 1)
    for axes in ([2, 3], [0, 1, 2, 3], [0, 2, 3]):
        model.output(model.node("ReduceMean", x, axes), model.node("ReduceMax", x, axes))
    model.output(model.node("ReduceSum", model.node("Reshape", x, [-1, 6]), [0]))
    return model


@pytest.mark.parametrize("make", [rewritten_convolutions, upsampled_convolutions, long_reductions])
def test_rewrites_keep_their_values(cpu, gpu, tmp_path, make):
    model = make()
    check_values_kept(cpu, model, tmp_path, 1e-5)
    assert_l2(gpu.run(model, "--noTF32"), oracle(model), 1e-5)


def launched(cpu, model, *flags):
    return [launch["nodes"] for launch in cpu.inspect(model, "--fp16", *flags)]


def after_conversion(cpu, model, *flags):
    """The first convolution needs the model's input in float16 with its channels last."""
    conversion, *others = launched(cpu, model, *flags)
    assert conversion == others[0]
    return others


def test_a_long_reduction_is_split_and_a_short_one_is_not(cpu):
    for shape, launches in (((4, 1_000_000), 2), ((40_000, 100), 1)):
        model = Model()
        model.output(model.node("ReduceSum", model.input(noise(*shape)), [1], name="sum"))
        assert launched(cpu, model) == [["sum"]] * launches


def test_a_convolution_of_an_upsampled_image_is_four_small_ones(cpu, gpu):
    model = Model()
    x = conv(model, model.input(noise(1, 8, 48, 44)), 8, 8, "first")
    x = model.node("Resize", x, "", np.float32([1, 1, 2, 2]), name="resize")
    x = model.node("LeakyRelu", conv(model, x, 8, 8, "second"), name="leaky")
    model.output(conv(model, x, 8, 3, "last"))
    phase = ["resize", "second", "leaky"]
    assert after_conversion(cpu, model) == [["first"], phase, phase, phase, phase, ["last"]]
    assert_l2(gpu.run(model, "--fp16", "--noTuning"), oracle(model), 2e-3)


def test_what_surrounds_a_convolution_joins_its_launch(cpu):
    model = Model()
    x = conv(model, model.input(noise(1, 16, 20, 20)), 16, 16, "first")
    y = model.node("Pad", x, [0, 0, 1, 1, 0, 0, 1, 1], name="pad")
    y = batch_norm(model, conv(model, y, 16, 16, "second", pads=[0] * 4), 16, "norm")
    model.output(model.node("Relu", model.node("Add", y, x, name="add"), name="relu"))
    assert after_conversion(cpu, model) == [["first"], ["pad", "second", "norm", "add", "relu"]]


def test_a_shared_result_is_not_scaled_in_the_weights(device):
    model = Model()
    x = conv(model, model.input(noise(1, 4, 5, 5)), 4, 4)
    model.output(batch_norm(model, x, 4), model.node("Neg", x))
    assert_close(device.run(model, "--noTF32"), oracle(model))


def test_tied_weights_do_not_mix_up_launches(cpu):
    model = Model()
    weights, bias = model.constant(filters(16, 16, 1, 1)), model.constant(noise(16))
    x = model.node("Conv", model.input(noise(1, 16, 8, 8)), weights, bias, name="first")
    x = model.node("MaxPool", x, kernel_shape=[2, 2], name="pool")
    model.output(model.node("Conv", x, weights, bias, name="second"))
    assert after_conversion(cpu, model, "--tactic=mma") == [["first"], ["pool"], ["second"]]


def test_growing_concatenations_cost_no_launch(cpu):
    model = Model()
    pieces = [conv(model, model.input(noise(1, 16, 12, 12)), 16, 16, "conv0")]
    joined = pieces[0]
    for i in range(1, 4):
        pieces.append(conv(model, joined, 16 * i, 16, f"conv{i}"))
        joined = model.node("Concat", *pieces, axis=1)
    model.output(conv(model, joined, 64, 8, "conv4"))
    assert after_conversion(cpu, model) == [[f"conv{i}"] for i in range(5)]


def test_a_phase_stays_in_float32(gpu):
    """In float16, 3000 is known only to within 1."""
    model = Model()
    x = model.node("MatMul", model.input(np.eye(8, dtype=np.float32)), np.eye(8, dtype=np.float32))
    phase = model.node("Add", x, np.float32(3000.3))
    waves = model.node("Add", model.node("Sin", phase), model.node("Transpose", phase))
    waves = model.node("Sub", waves, np.float32(3000))
    model.output(model.node("MatMul", waves, filters(8, 8)))
    assert_l2(gpu.run(model, "--fp16"), oracle(model), 2e-3)


def test_a_long_chain_is_cut_into_kernels(device):
    model = Model()
    x = model.input(noise(6, 4))
    for _ in range(150):
        x = model.node("Reshape", model.node("Transpose", x), [6, 4])
    model.output(x)
    assert_close(device.run(model), oracle(model), 0, 0)


@pytest.mark.parametrize(("length", "launches"), [(40, 2), (1 << 18, 4)])
def test_short_independent_maps_share_a_launch(cpu, gpu, length, launches):
    """The last reads the others out of step, and so must come after them."""
    model = Model()
    x = model.input(np.linspace(-1, 1, 2 * length, dtype=np.float32).reshape(2, length))
    rows = [model.node("Slice", x, [row], [row + 1]) for row in (0, 1, 0)]
    results = [model.node(op, row) for op, row in zip(("Exp", "Sin", "Cos"), rows, strict=True)]
    flipped = model.node("Slice", model.node("Sum", *results), [-1], [-length - 1], [1], [-1])
    model.output(*results, flipped)
    assert len(cpu.inspect(model)) == launches
    assert_close(gpu.run(model), oracle(model))
