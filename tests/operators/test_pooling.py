"""Poolings whose windows reach far outside their input."""

import numpy as np
import pytest
from harness import Model, assert_close, oracle

f32 = np.float32


def add_poolings(model, x, **window):
    model.output(*model.node("MaxPool", x, outputs=2, **window))
    model.output(model.node("LpPool", x, p=3, **window))
    for counts_padding in (0, 1):
        model.output(model.node("AveragePool", x, count_include_pad=counts_padding, **window))


def random_axis(random, size):
    """The taps, dilation, stride and padding of windows that each hold some of the input."""
    while True:
        taps, stride = random.integers(1, [60, 30]).tolist()
        dilation = int(random.integers(1, min(size, 3) + 1))
        pads = random.integers(0, taps, 2).tolist()
        if sum(pads) + size > (taps - 1) * dilation:
            return taps, dilation, stride, *pads


@pytest.mark.parametrize("shape", [(5,), (4, 7), (2, 1, 3)])
def test_random_windows(cpu, shape):
    random, model = np.random.default_rng(len(shape)), Model(19)
    x = model.input(random.integers(-4, 4, (2, 2, *shape)).astype(f32))  # with ties
    for ceil_mode in [0, 1] * 5:
        taps, dilations, strides, *pads = zip(*(random_axis(random, n) for n in shape), strict=True)
        window = {"kernel_shape": taps, "dilations": dilations, "strides": strides}
        add_poolings(model, x, pads=pads[0] + pads[1], ceil_mode=ceil_mode, **window)
    assert_close(cpu.run(model), oracle(model))


@pytest.mark.parametrize("opset", [11, 19])
def test_a_window_that_does_not_fit_leaves_one_result_or_none(cpu, opset):
    model = Model(opset)
    x = model.input(np.random.default_rng(0).standard_normal((1, 2, 4, 4), f32))
    for taps, stride in [(5, 1), (5, 2), (7, 2), (7, 7), (40, 40)]:
        for ceil_mode in (0, 1):
            window = {"kernel_shape": [taps] * 2, "strides": [stride] * 2, "ceil_mode": ceil_mode}
            model.output(model.node("MaxPool", x, **window))
            model.output(model.node("AveragePool", x, count_include_pad=1, **window))
    assert_close(cpu.run(model), oracle(model))


def test_windows_too_large_to_visit(device):
    model, side = Model(19), 2**40
    values = np.random.default_rng(0).standard_normal((1, 3, 7, 7), f32)
    x, flat = model.input(values), values.reshape(1, 3, 1, 1, 49)
    whole = {"kernel_shape": [side] * 2, "strides": [side] * 2, "ceil_mode": 1}
    peaks, places = model.node("MaxPool", x, outputs=2, **whole)
    expected = {
        peaks: flat.max(-1),
        places: flat.argmax(-1) + 49 * np.arange(3)[:, None, None],
        model.node("AveragePool", x, count_include_pad=1, **whole): flat.mean(-1),
    }
    if device.kind == "cpu":
        expected[model.node("LpPool", x, **whole)] = np.linalg.norm(flat, axis=-1)
        same = model.node("AveragePool", x, kernel_shape=[side] * 2, auto_pad="SAME_UPPER")
        expected[same] = np.broadcast_to(flat.mean(-1), values.shape)
        sparse = {"kernel_shape": [3, 3], "dilations": [side] * 2, "pads": [side] * 4}
        expected[model.node("MaxPool", x, **sparse)] = values
        energy = (values**2).sum(1, keepdims=True)
        expected[model.node("LRN", x, size=side, alpha=float(side))] = values / (1 + energy) ** 0.75
    model.output(*expected)
    assert_close(device.run(model), expected)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_counts_dilation_and_is_never_negative(cpu, auto_pad):
    """ONNX Runtime does neither, so it is given the padding that ONNX's shape inference finds."""
    values = np.random.default_rng(0).standard_normal((1, 2, 10), f32)
    automatic, explicit = Model(19), Model(19)
    for taps, dilation, stride, total in [(3, 2, 1, 4), (2, 2, 2, 1), (1, 1, 5, 0), (2, 1, 5, 0)]:
        window = {"kernel_shape": [taps], "dilations": [dilation], "strides": [stride]}
        before = (total + (auto_pad == "SAME_LOWER")) // 2
        pads = [before, total - before]
        add_poolings(automatic, automatic.input(values), auto_pad=auto_pad, **window)
        add_poolings(explicit, explicit.input(values), pads=pads, **window)
    assert_close(cpu.run(automatic), oracle(explicit))
