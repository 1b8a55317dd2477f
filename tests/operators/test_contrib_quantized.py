"""The quantized operators of com.microsoft, and TensorRT's FP8 quantizers."""

import numpy as np
import pytest
from contrib_models import SEEDS, Contrib, assert_random_nodes_agree, plain, refusal_of
from harness import CODES, assert_close, assert_l2, oracle
from many_shapes import assert_right_in_a_row, feeds_at, varying
from onnx import helper, numpy_helper

E4M3FN, _, _, _, UINT4, INT4, _ = CODES
f32 = np.float32


def levels(m: Contrib, dtype, *shape: int) -> np.ndarray:
    return m.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)


def weights(m: Contrib, dtype, *shape: int) -> np.ndarray:
    """Of seven bits, since ONNX Runtime's sums saturate on hosts with only AVX2."""
    return levels(m, dtype, *shape) // 2


def scales(m: Contrib, *shape: int, around: float = 0.02) -> np.ndarray:
    return np.asarray(m.random.uniform(around / 2, 2 * around, shape), f32)


def parameters(m: Contrib, dtype, around: float = 0.02) -> list[str]:
    return [m.constant(scales(m, around=around)), m.constant(levels(m, dtype))]


# ---- Operators that give levels ----


def binary(m: Contrib):
    dtype = m.pick(np.uint8, np.int8)
    a, b = levels(m, dtype, 2, 3, 8), levels(m, dtype, *m.pick((2, 3, 8), (8,), (3, 1), ()))
    rest = *parameters(m, dtype), b, *parameters(m, dtype), *parameters(m, dtype, 0.05)
    m.case(m.pick("QLinearAdd", "QLinearMul"), a, *rest)


def unary(m: Contrib):
    dtype = m.pick(np.uint8, np.int8)
    operator, options = m.pick(
        ("QLinearSigmoid", {}),
        ("QLinearLeakyRelu", {"alpha": m.pick(None, 0.3)}),
        ("QLinearGlobalAveragePool", {"channels_last": m.pick(0, 1)}),
        (
            "QLinearAveragePool",
            {"kernel_shape": [3, 2], "strides": m.pick(None, [2, 1])}
            | {"pads": m.pick(None, [1, 0, 1, 1]), "count_include_pad": m.pick(0, 1)}
            | {"channels_last": m.pick(0, 1)},
        ),
    )
    x = levels(m, dtype, 2, 4, 5, 6)
    m.case(operator, x, *parameters(m, dtype), *parameters(m, dtype, 0.01), **options)


def softmax(m: Contrib):
    dtype = m.pick(np.uint8, np.int8)
    result = m.constant(f32(1 / 256)), m.constant(dtype(np.iinfo(dtype).min))
    # A shape that is declared lets ONNX Runtime's table of exponentials fit its sums.
    x = m.input(levels(m, dtype, 2, 3, 4))
    options = {"opset": m.pick(11, 13), "axis": m.pick(None, 1, -1)}
    m.case("QLinearSoftmax", x, *parameters(m, dtype), *result, **options)


def selections(m: Contrib):
    dtype = m.pick(np.uint8, np.int8)
    a, b = ([levels(m, dtype, 3, 4), *parameters(m, dtype)] for _ in range(2))
    m.case("QLinearConcat", *m.pick(a[1:], parameters(m, dtype)), *a, *b, axis=m.pick(0, -1))
    m.case("QLinearWhere", m.noise(3, 4) > 0, *a, *b, *parameters(m, dtype))


def gemm(m: Contrib):
    left, right = m.pick((np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8))
    flips, each = (m.pick(0, 1), m.pick(0, 1)), m.pick((), (5,))
    a = levels(m, left, *(3, 20)[:: 1 - 2 * flips[0]])
    b = weights(m, right, *(20, 5)[:: 1 - 2 * flips[1]])
    b = [m.constant(x) for x in (b, scales(m, *each), weights(m, right, *each))]
    bias = m.maybe(m.integers(-9000, 9000, *m.pick((5,), (3, 5), (1,))))
    result = m.pick([], parameters(m, left, 0.3))
    options = {"transA": flips[0], "transB": flips[1], "alpha": m.pick(None, 0.5)}
    m.case("QGemm", a, *parameters(m, left), *b, bias, *result, **options)


def quantizers(m: Contrib):
    dtype, each = m.pick(np.uint8, np.int8, np.uint16, np.int16), m.pick((), (3,))
    both = scales(m, *each), levels(m, dtype, *each)
    m.case("QuantizeLinear", m.noise(2, 3, 3), *both, axis=m.pick(None, -1))
    m.case("DequantizeLinear", levels(m, dtype, 2, 3, 3), *both, axis=m.pick(None, -1))


GIVING_LEVELS = [binary, unary, softmax, selections, gemm, quantizers]


@pytest.mark.parametrize("case", GIVING_LEVELS)
def test_levels_are_within_one(device, case):
    """Few may differ even by that: those that lie on the edge of a level."""
    for seed in range(SEEDS):
        model = Contrib(seed)
        for _ in range(1 if device.kind == "emulator" else 24):
            case(model)
        actual, gaps = device.run(model, "--noTF32"), [np.zeros(1)]
        for name, expected in oracle(model).items():
            if expected.dtype == f32:
                assert_close(actual[name], expected, what=name)
                continue
            assert (actual[name].dtype, actual[name].shape) == (expected.dtype, expected.shape)
            gaps.append(np.abs(actual[name].astype(int) - expected).ravel())
        gaps = np.concatenate(gaps)
        assert gaps.max() <= 1 and gaps.mean() < 0.01


# ---- Operators that give floats ----


def quantized_weight(m: Contrib, depth: int, outputs: int) -> list[str]:
    dtype, each = m.pick(np.uint8, np.int8), m.pick((), (outputs,))
    parts = weights(m, dtype, depth, outputs), scales(m, *each), weights(m, dtype, *each)
    return [m.constant(part) for part in parts]


def dynamic_products(m: Contrib):
    b, scale, zero = quantized_weight(m, 24, 7)
    rows, bias = m.pick((3,), (2, 3)), m.maybe(m.noise(7))
    m.case("DynamicQuantizeMatMul", m.noise(*rows, 24), b, scale, m.maybe(zero), bias)
    a, (a_scale, a_zero) = levels(m, np.uint8, *rows, 24), parameters(m, np.uint8)
    m.case("MatMulIntegerToFloat", a, b, a_scale, scale, m.maybe(a_zero), m.maybe(zero), bias)


def attention(m: Contrib):
    x, (scale, zero) = levels(m, np.uint8, 2, 5, 16), parameters(m, np.uint8, 0.005)
    w, w_scale, w_zero = quantized_weight(m, 16, 48)
    mask, causal = m.pick(None, m.integers(1, 5, 2)), m.pick(0, 1)
    past = m.maybe(m.noise(2, 2, 2, 3, 8)) if mask is None else None
    inputs = x, w, m.noise(48), scale, w_scale, mask, zero, w_zero, past
    outputs = 1 if past is None else 2
    m.case("QAttention", *inputs, num_heads=2, unidirectional=causal, outputs=outputs)


def embedding(m: Contrib):
    tables = [levels(m, np.uint8, *shape) for shape in ((9, 8), (6, 8), (2, 8), (8,), (8,))]
    rest = [*(scales(m) for _ in tables), *(levels(m, np.uint8) for _ in tables)]
    ids, segments, mask = m.integers(0, 8, 2, 4), m.integers(0, 1, 2, 4), m.integers(0, 1, 2, 4)
    tables, rest = ([m.constant(x) for x in each] for each in (tables, rest))
    m.case("QEmbedLayerNormalization", ids, segments, *tables, mask, *rest, outputs=2)


def n_bits_inputs(m: Contrib, outputs: int, depth: int, bits: int, block: int) -> list:
    blocks = -(-depth // block)
    shape = m.pick((outputs, blocks), (outputs * blocks,))
    zeros = [None, levels(m, np.uint8, outputs, -(-blocks * bits // 8))]
    zeros += [scales(m, *shape, around=4)] * (bits == 4)
    codes = levels(m, np.uint8, outputs, blocks, block * bits // 8)
    return [codes, scales(m, *shape, around=0.1 / bits), m.pick(*zeros)]


def n_bits(m: Contrib):
    bits, block = m.pick(2, 4, 4, 8), m.pick(16, 32, 128)
    outputs, depth = m.pick(1, 5, 16), m.pick(16, 40, 64, 135)
    parts = n_bits_inputs(m, outputs, depth, bits, block)
    # With groups, ONNX Runtime reads packed zero points otherwise than it does without.
    takes_groups = bits == 4 and (parts[2] is None or parts[2].dtype == f32)
    parts = [x if x is None else m.constant(x) for x in parts]
    runs = np.arange(depth, dtype=np.int32) // block
    groups = m.pick(None, runs, m.random.permutation(runs), m.integers(0, runs[-1], depth))
    groups = m.constant(groups) if takes_groups and groups is not None else None
    x, bias = m.noise(*m.pick((1,), (2, 3)), depth), m.maybe(m.noise(outputs))
    m.case("MatMulNBits", x, *parts, groups, bias, K=depth, N=outputs, bits=bits, block_size=block)


def bnb4(m: Contrib):
    outputs, depth, block = m.pick(3, 16), m.pick(7, 24, 64), m.pick(16, 64)
    count, flips = outputs * depth, m.pick(None, 1)
    parts = levels(m, np.uint8, -(-count // 2)), scales(m, -(-count // block), around=1)
    options = {"K": depth, "N": outputs, "block_size": block, "quant_type": m.pick(0, 1)}
    m.case("MatMulBnb4", m.noise(2, depth), *map(m.constant, parts), transB=flips, **options)


def gather_blocks(m: Contrib):
    dtype, shape = m.pick(np.uint8, np.uint8, INT4, UINT4), m.pick([6, 40], [3, 18, 32])
    is_bytes = dtype == np.uint8
    bits = m.pick(2, 4, 8) if is_bytes else 4
    axis = len(shape) - 1 if is_bytes else m.pick(0, 1, -1)
    blocks = list(shape)
    blocks[axis] = -(-shape[axis] // 16)

    def codes(dims):
        if not is_bytes:
            return m.constant(m.integers(0, 15, *dims, dtype=np.uint8).view(dtype))
        return m.constant(levels(m, np.uint8, *dims[:-1], -(-dims[-1] * bits // 8)))

    picked = 0 if is_bytes else m.pick(0, 1)
    indices = m.integers(-3, 2, *m.pick((4,), (2, 2)), dtype=m.pick(np.int32, np.int64))
    inputs = codes(shape), indices, m.constant(scales(m, *blocks)), m.maybe(codes(blocks))
    options = {"bits": bits, "block_size": 16, "quantize_axis": axis, "gather_axis": picked}
    m.case("GatherBlockQuantized", *inputs, **options)


GIVING_FLOATS = [dynamic_products, attention, embedding, n_bits, bnb4, gather_blocks]
NODES = GIVING_LEVELS + GIVING_FLOATS


@pytest.mark.parametrize("case", GIVING_FLOATS)
def test_random_nodes(device, case):
    is_long = case in (dynamic_products, attention, embedding)
    assert_random_nodes_agree(device, case, 8 if is_long else 16)


@pytest.mark.parametrize("each", [(), (24,)], ids=["tensor", "channel"])
def test_an_lstm_has_float_states(cpu, each):
    m = Contrib()
    x, bias, inputs, real = m.noise(5, 2, 7), m.noise(2, 48), [], []
    for depth in 7, 6:
        w, zero = weights(m, np.int8, 2, depth, 24), np.zeros((2, *each), np.int8)
        scale = scales(m, 2, *each) / 2
        inputs.append([m.constant(part) for part in (w, scale, zero)])
        real.append((w * scale.reshape(2, 1, -1)).transpose(0, 2, 1))
    (w, *w_parameters), (r, *r_parameters) = inputs
    options = {"hidden_size": 6, "direction": "bidirectional"}
    rest = bias, *[None] * 4, *w_parameters, *r_parameters
    [y] = m.case("DynamicQuantizeLSTM", x, w, r, *rest, **options)
    actual = cpu.run(m)[y]
    assert_close(actual, plain("LSTM", x, *real, bias, **options))
    assert_l2(actual, oracle(m)[y], 0.03)  # it also rounds the input and each state


def test_groups_with_packed_zero_points(cpu):
    m = Contrib()
    codes, zeros, steps = levels(m, np.uint8, 5, 3, 8), levels(m, np.uint8, 5, 2), scales(m, 5, 3)
    x, groups = m.noise(2, 48), m.random.permutation(np.arange(48, dtype=np.int32) // 16)

    def unpacked(packed):
        return np.stack([packed & 15, packed >> 4], -1).reshape(5, -1).astype(f32)

    w = (unpacked(codes) - unpacked(zeros)[:, groups]) * steps[:, groups]
    parts = map(m.constant, (codes, steps, zeros, groups))
    m.case("MatMulNBits", x, *parts, K=48, N=5, block_size=16, expect=[x @ w.T])
    assert_close(cpu.run(m), m.expected)


def test_tensorrt_quantizers(device):
    m = Contrib()
    m.domains.append(helper.make_opsetid("trt", 1))
    x, scale = m.noise(4, 9), f32(0.004)
    stored = m.node("TRT_FP8QuantizeLinear", m.input(x), scale, domain="trt")
    y = m.output(m.node("TRT_FP8DequantizeLinear", stored, scale, domain="trt"))
    expected = numpy_helper.saturate_cast(x / scale, E4M3FN).astype(f32) * scale
    assert_close(device.run(m)[y], expected, rtol=0, atol=0)


def test_packed_weights_at_many_shapes(gpu):
    m = Contrib()
    codes, steps, _ = n_bits_inputs(m, 16, 64, 4, 32)
    rows = m.fused(
        "GatherBlockQuantized",
        codes.reshape(16, 32),
        varying(m, "n", dtype=np.int64),
        steps.reshape(16, 2),
        block_size=32,
    )
    m.output(m.fused("MatMulNBits", rows, codes, steps, K=64, N=16, block_size=32))
    plans = assert_right_in_a_row(gpu, m, feeds_at(m, n=[3, 4, 0, 1, 20]))
    assert not plans.pins and not plans.guards


# ---- Refusals ----

X, CODED, SCALES = np.ones((2, 32), f32), np.ones((4, 2, 8), np.uint8), np.ones((4, 2), f32)
SIZES, UNIT = {"K": 32, "N": 4, "block_size": 16}, [f32(1), np.uint8(0)]


@pytest.mark.parametrize(
    ("operator", "inputs", "options", "message"),
    [
        ("MatMulNBits", [X, CODED, SCALES], SIZES | {"weight_prepacked": 1}, "weight_prepacked"),
        ("MatMulNBits", [X, CODED, SCALES], SIZES | {"bits": 3}, "bits"),
        ("MatMulNBits", [X, CODED, SCALES], SIZES | {"shuffled": 1}, "shuffled"),
        ("MatMulNBits", [X, CODED, SCALES], SIZES | {"block_size": 24}, "power of two"),
        ("MatMulNBits", [X, CODED, SCALES], SIZES | {"K": 31}, '"K" is 31'),
        ("MatMulNBits", [X, CODED[1:], SCALES], SIZES, "does not make 4 rows of 16"),
        ("MatMulNBits", [X, CODED, SCALES, CODED], SIZES, "does not make 4 rows of 1"),
        ("MatMulNBits", [X, CODED, SCALES, None, None, None, X], SIZES, "input6|input3"),
        ("MatMulBnb4", [X, CODED, SCALES], SIZES | {"quant_type": 2}, "quant_type"),
        ("GatherBlockQuantized", [X, np.int64([0]), SCALES], {}, "does not hold codes"),
        ("GatherBlockQuantized", [CODED[:, 0], np.int64([0]), SCALES], {}, "not 4x1"),
        ("QLinearAdd", [CODED, *UNIT], {}, "input 3 is left out"),
        ("QLinearAdd", [X, *UNIT, X, *UNIT, *UNIT], {}, "not 8-bit"),
        ("QLinearConcat", [*UNIT, CODED, *UNIT, CODED], {"axis": 0}, "each piece"),
        ("QGemm", [CODED, *UNIT, CODED, *UNIT], {}, "not a matrix"),
        ("DynamicQuantizeLSTM", [X, CODED, CODED], {}, "a scale and a zero point"),
    ],
)
def test_refusals(cpu, operator, inputs, options, message):
    refusal = refusal_of(cpu, operator, inputs, options)
    assert any(words in refusal for words in message.split("|")), refusal
