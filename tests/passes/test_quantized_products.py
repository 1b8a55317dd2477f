"""Quantizers move into products: what is exact, what is stored, and how many launches are left."""

import itertools

import numpy as np
import pytest
from contrib_models import SEEDS, Contrib
from harness import CODES, Model, assert_close, assert_l2, oracle, relative_l2
from many_shapes import assert_right_in_a_row, feeds_at, varying
from quantized_models import FORMS, convolutional, encoder, quantized
from rewritten import after_passes

E4M3FN, _, E5M2, _, UINT4, INT4, E2M1 = CODES
f32 = np.float32
BYTES = "--tactic=direct"  # it takes any product of bytes, so none falls back to floats
ROUTES = [("90", "direct"), ("75",)]  # in bytes, and in floats: Turing has no kernel for bytes


def levels(m: Contrib, dtype, *shape: int) -> np.ndarray:
    return m.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)


def zero_point(m: Contrib, dtype, *shape: int):
    """Its name and its value. The lowest and the middle are those that change signedness."""
    lowest = np.iinfo(dtype).min
    value = m.pick(dtype(lowest), dtype(lowest + 128), levels(m, dtype), levels(m, dtype, *shape))
    return m.pick(m.constant, m.constant, m.input)(value), value.astype(np.int64)


def convolved(x, w, pads, strides, dilations, group):
    """NumPy's, in int64, over two axes."""
    x = np.pad(x, [(0, 0), (0, 0), pads[::2], pads[1::2]])
    reach = [(taps - 1) * gap + 1 for taps, gap in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    pairs = zip(np.split(windows, group, 1), np.split(w, group), strict=True)
    return np.concatenate([np.einsum("ncyxij,ocij->noyx", *pair) for pair in pairs], 1)


def integer_matmul(m: Contrib):
    left, right = m.pick(np.uint8, np.int8), m.pick(np.uint8, np.int8)
    rows, depth, columns = m.pick(1, 5, 20), m.pick(3, 32, 600), m.pick(3, 16)
    a, b = levels(m, left, rows, depth), levels(m, right, depth, columns)
    (a_name, a_zero), (b_name, b_zero) = zero_point(m, left, rows), zero_point(m, right, columns)
    y = m.node("MatMulInteger", m.input(a), m.pick(m.constant, m.input)(b), a_name, b_name)
    m.expected[m.output(y)] = np.int32((a - a_zero.reshape(-1, 1)) @ (b - b_zero))


def integer_conv(m: Contrib):
    left, right, group = m.pick(np.uint8, np.int8), m.pick(np.uint8, np.int8), m.pick(1, 1, 2, 8)
    taps = m.pick((1, 1), (3, 3), (2, 5), (9, 9))
    options = {"pads": [m.pick(0, 1, size - 1, size) for size in 2 * taps], "group": group}
    options |= {"strides": [m.pick(1, 2), m.pick(1, 3)], "dilations": [m.pick(1, 2), 1]}
    channels = m.pick(1, 3, 16)
    x = levels(m, left, 2, channels * group, 2 * taps[0] + 1, taps[1] + 3)
    w = levels(m, right, 8, channels, *taps)
    (x_name, x_zero), (w_name, w_zero) = zero_point(m, left), zero_point(m, right, 8)
    y = m.node("ConvInteger", m.input(x), w, x_name, w_name, **options)
    m.expected[m.output(y)] = np.int32(
        convolved(x - x_zero, w - w_zero.reshape(-1, 1, 1, 1), **options)
    )


@pytest.mark.parametrize("flags", [[], [BYTES]], ids=["default", "direct"])
@pytest.mark.parametrize("case", [integer_matmul, integer_conv])
def test_integer_products_are_numpys(gpu, case, flags):
    for seed in range(SEEDS):
        m = Contrib(seed + len(flags))
        for _ in range(12 if gpu.is_real else 2):
            case(m)
        assert_close(gpu.run(m, *flags), m.expected)


@pytest.mark.parametrize("route", ROUTES, ids=str)
@pytest.mark.parametrize("case", [integer_matmul, integer_conv])
def test_the_passes_keep_integer_products_exact(cpu, tmp_path, case, route):
    for seed in range(SEEDS):
        m = Contrib(seed)
        for _ in range(40):
            case(m)
        assert_close(after_passes(cpu, m, m.expected, tmp_path, *route), m.expected)


def test_borders_at_many_shapes(gpu):
    m = Contrib()
    x = m.node("DynamicQuantizeLinear", varying(m, 1, 16, "h", "w"), outputs=3)
    options = {"pads": [1] * 4, "strides": [2, 1], "group": 16}  # any card takes its bytes
    w = levels(m, np.uint8, 16, 1, 3, 3)
    m.output(m.node("ConvInteger", x[0], w, x[2], np.uint8(9), **options))
    feeds = feeds_at(m, h=[5, 6, 7, 8], w=[6, 7, 8, 5])
    plans = assert_right_in_a_row(gpu, m, feeds, 0)
    assert not plans.pins


def rounded(m: Model, x, scale, zero, **options):
    stored = m.node("QuantizeLinear", x, scale, zero, **options)
    return m.node("DequantizeLinear", stored, scale, zero, **options)


@pytest.mark.parametrize("flags", [[], [BYTES]], ids=["default", "direct"])
def test_fp8_products(gpu, flags):
    m = Contrib()
    for left, right in (E4M3FN, E4M3FN), (E5M2, E4M3FN):
        x = rounded(m, m.input(m.noise(20, 32)), f32(0.01), np.array(0, left))
        w = m.node("DequantizeLinear", (50 * m.noise(32, 16)).astype(right), np.abs(m.noise(16)))
        m.output(m.node("MatMul", x, w))
    assert_l2(gpu.run(m, *flags), oracle(m), 1e-3)


# ---- Whole networks ----


@pytest.mark.parametrize(("network", "form"), itertools.product([convolutional, encoder], FORMS))
def test_networks_are_as_close_to_floats_as_onnx_runtimes(cpu, tmp_path, network, form):
    model = network()
    path, [(name, truth)] = quantized(model, form, tmp_path), oracle(model).items()
    theirs = oracle(path, model.feeds)
    ours = [cpu.run(path, inputs=model.feeds)]
    ours += [after_passes(cpu, path, theirs, tmp_path, *way, inputs=model.feeds) for way in ROUTES]
    for each in ours:
        assert relative_l2(each[name], truth) < 1.1 * relative_l2(theirs[name], truth)
