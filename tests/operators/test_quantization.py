"""The 8-bit floats and 4-bit types, operators on bits, and linear quantization."""

import re

import numpy as np
import pytest
from harness import BFLOAT16, CODES, Model, assert_close, assert_l2, doubles, oracle
from onnx import TensorProto, helper, numpy_helper

E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, UINT4, INT4, E2M1 = CODES
SMALL_FLOATS = [E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, E2M1]
MODES = [[], ["--noTF32"], ["--fp16"], ["--bf16"]]
f32 = np.float32


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def element(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def every_code(dtype):
    return np.arange(16 if dtype in (UINT4, INT4, E2M1) else 256, dtype=np.uint8).view(dtype)


def any_integers(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def assert_identical(actual, expected):
    """Zeros keep their signs, and any NaN will do for another."""
    assert_close(actual, expected, rtol=0, atol=0)
    for name, array in expected.items():
        is_zero = doubles(array) == 0
        signs = [np.signbit(doubles(each)[is_zero]) for each in (actual[name], array)]
        np.testing.assert_array_equal(*signs, err_msg=name)


# ---- Types and bits ----


def test_every_code_is_decoded(device):
    model, expected = Model(23), {}
    for dtype in CODES:
        codes = every_code(dtype)
        expected[model.node("Cast", model.input(codes), to=TensorProto.FLOAT)] = codes.astype(f32)
    model.output(*expected)
    assert_identical(device.run(model), expected)


@pytest.mark.parametrize("dtype", [INT4, UINT4], ids=str)
def test_a_cast_to_four_bits_rounds_to_even_and_wraps(device, dtype):
    model, x = Model(21), f32([-9, -8.6, -2.5, 0.5, 1.5, 2.7, 7.6, 15, 17, 300])
    y = model.output(model.node("Cast", model.input(x), to=element(dtype)))
    assert device.run(model)[y].view(np.uint8).tolist() == [7, 7, 14, 0, 2, 3, 8, 15, 1, 12]


def test_floats_round_to_the_nearest_code(device):
    model, expected = Model(23), {}
    for dtype in SMALL_FLOATS:
        grid = np.unique(every_code(dtype).astype(f32))
        grid = grid[np.isfinite(grid)]
        grid = np.append(grid, 2 * grid[-1] - grid[-2])
        ties = (grid[1:] + grid[:-1]) / 2
        near = [np.nextafter(ties, f32(side)) for side in (-np.inf, np.inf)]
        x = np.concatenate([grid, ties, *near, f32([-0.0, -1e-40, 1e38, np.inf, -np.inf])])
        x = x if dtype == E2M1 else np.append(x, f32(np.nan))
        name = model.input(x)
        expected[model.node("Cast", name, to=element(dtype), saturate=0)] = x.astype(dtype)
        expected[model.node("Cast", name, to=element(dtype))] = numpy_helper.saturate_cast(x, dtype)
    model.output(*expected)
    assert_identical(device.run(model), expected)


def test_packed_weights_are_unpacked_and_moved(device, rng):
    model, expected = Model(23), {}
    rows = model.input(np.array([4, 0, -1]))
    for dtype in (INT4, E2M1):
        table = rng.integers(0, 16, (5, 7), np.uint8).view(dtype)
        expected[model.node("Transpose", model.node("Gather", table, rows))] = table[[4, 0, -1]].T
    scalar = model.node("Constant", value=numpy_helper.from_array(np.array(-3, INT4)))
    expected[model.node("Cast", scalar, to=TensorProto.INT32)] = np.array(-3, np.int32)
    model.output(*expected)
    assert_identical(device.run(model), expected)


def test_bit_casts(device, rng):
    model, expected = Model(26), {}
    x = rng.standard_normal(9)
    for source, target in [(f32, np.uint32), (np.float16, BFLOAT16), (np.float64, np.int64)]:
        name = model.node("BitCast", model.input(x.astype(source)), to=element(target))
        expected[name] = x.astype(source).view(target)
    # A kernel gets a uniform half as a float32 argument.
    uniform = model.node("Expand", np.array(1.5, BFLOAT16), [9])
    expected[model.node("BitCast", uniform, to=TensorProto.INT16)] = np.full(9, 0x3FC0, np.int16)
    model.output(*expected)
    assert_identical(device.run(model), expected)


def test_a_bit_cast_of_what_is_stored_in_16_bits(gpu):
    model, eye = Model(26), np.eye(8, dtype=f32)
    x = model.node("Clip", model.node("MatMul", model.input(eye * 3), eye), f32(1), f32(2))
    y = model.node("MatMul", x, eye)
    bits = model.node("BitCast", x, to=TensorProto.INT32)
    z = model.output(model.node("Where", model.node("Less", y, f32(9)), bits, np.int32(0)))
    assert_close(gpu.run(model, "--fp16", "--tactic=gemm")[z], (eye + 1).view(np.int32))


def test_shifts_and_inverse_trigonometry(device, rng):
    model, expected = Model(28), {}
    amounts = np.array([0, 1, 7, 8, 31, 32, 63, 64, 100, -1])
    for dtype in (np.int8, np.int32, np.uint64):
        x, by = any_integers(rng, dtype, 6, 1), amounts.astype(dtype)
        operands = model.input(x), model.input(by)
        both = [model.node("BitShift", *operands, direction=way) for way in ("LEFT", "RIGHT")]
        expected[model.node("Concat", *both, axis=0)] = np.concatenate([x << by, x >> by])
    x = rng.uniform(-1, 1, 9).astype(f32)
    name = model.input(x)
    three = [model.node(operator, name) for operator in ("Asin", "Acos", "Atan")]
    expected[model.node("Concat", *three, axis=0)] = np.r_[np.arcsin(x), np.arccos(x), np.arctan(x)]
    model.output(*expected)
    assert_close(device.run(model), expected, rtol=1e-6, atol=0)


# ---- QuantizeLinear and DequantizeLinear ----


def round_trip(model, x, scale, zero, **attributes):
    levels = model.node("QuantizeLinear", x, scale, zero, **attributes)
    return model.node("DequantizeLinear", levels, scale, zero, **attributes)


def test_granularities_and_types(device, rng):
    model = Model()
    x = model.input((rng.standard_normal((3, 10, 4)) * 60).astype(f32))
    blocked = {"axis": 1, "block_size": 4}
    for dtype, shape, attributes in [
        (np.uint8, (), {}),
        (np.int8, (4,), {"axis": -1}),
        (np.int16, (10,), {}),
        (np.uint16, (3, 3, 4), blocked),
    ]:
        scale, zero = rng.uniform(0.2, 1, shape).astype(f32), any_integers(rng, dtype, *shape)
        model.output(model.node("QuantizeLinear", x, scale, zero, **attributes))
        model.output(round_trip(model, x, scale, zero, **attributes))
    scale = rng.uniform(5, 20, (3, 3, 4)).astype(f32)
    for dtype in (INT4, UINT4):
        zero = rng.integers(0, 16, scale.shape, np.uint8).view(dtype)
        model.output(round_trip(model, x, scale, zero, **blocked))
    model.output(round_trip(model, x, f32(0.3), np.array(0, E4M3FN)))
    # The pair must not cancel if the zero points differ.
    levels = model.node("QuantizeLinear", x, f32(0.5), np.uint8(100))
    model.output(model.node("DequantizeLinear", levels, f32(2), np.uint8(3)))
    assert_close(device.run(model), oracle(model), rtol=0, atol=0)


def test_dynamic_quantization(device, rng):
    model = Model()
    x = rng.standard_normal((4, 8)).astype(f32)
    for array in (x, np.abs(x), -np.abs(x), 0 * x):
        model.output(*model.node("DynamicQuantizeLinear", model.input(array), outputs=3))
    assert_close(device.run(model), oracle(model), rtol=0, atol=0)


def test_empty_tensors_and_scalars(cpu):
    model = Model()
    for x in (np.zeros((0, 3), f32), f32(2.6)):
        model.output(round_trip(model, model.input(x), f32(0.5), np.int8(1)))
    empty = [model.input(np.zeros(shape, np.uint8)) for shape in ((2, 0), (0, 3))]
    model.output(model.node("MatMulInteger", *empty))
    expected = [np.zeros((0, 3), f32), np.array(2.5, f32), np.zeros((2, 3), np.int32)]
    assert_close(cpu.run(model), dict(zip(model.outputs, expected, strict=True)))


def residual_network(rng, quantized_type):
    """With no type, the same network in plain floats."""
    model = Model()

    def coarse(x):
        return round_trip(model, x, f32(0.03), np.array(0, quantized_type)) if quantized_type else x

    def conv(x):
        levels, scales = any_integers(rng, np.int8, 16, 16, 1, 1), np.full(16, 0.003, f32)
        weights = model.node("DequantizeLinear", levels, scales, axis=0)
        return coarse(model.node("Conv", x, weights))

    x = conv(coarse(model.input(rng.standard_normal((1, 16, 8, 8)).astype(f32))))
    for _ in range(2):
        x = coarse(model.node("Add", conv(conv(x)), x))
    model.output(conv(x))
    return model


@pytest.mark.parametrize("dtype", [np.int8, np.int16, INT4, E4M3FN], ids=lambda t: np.dtype(t).name)
def test_pairs_cost_no_launch(cpu, rng, dtype):
    plain, quantized = (
        cpu.inspect(residual_network(rng, each), "--fp16", "--tactic=wgmma")
        for each in (None, np.dtype(dtype).type)
    )
    assert len(quantized) == len(plain)


def test_a_quantized_residual_stays_narrow(gpu, rng):
    model = residual_network(rng, np.int8)
    for launch in gpu.inspect(model, "--fp16", "--tactic=mma")[1:-1]:
        types = {each["type"] for each in launch["operands"] if each["use"] != "weight"}
        assert types <= {"int8", "float16"}
        assert not re.search(r"\] / |i32\(", launch["source"])
    # A value near the edge of a level may land in the next, and a level is 3% of the deviation.
    assert_l2(gpu.run(model, "--fp16", "--tactic=mma"), oracle(model), 0.03)


# ---- Products ----


def high_bytes(rng, *shape):
    """Their sums are as large as can be, and odd as often as even."""
    return rng.integers(250, 256, shape, np.uint8)


def exact_product(a, b):
    return (a.astype(np.int64) @ b.astype(np.int64)).astype(np.int32)


def check_deep_products(device, rng, flags, depths, rows):
    model, expected = Model(), {}
    for depth in depths:
        a, b = high_bytes(rng, rows, depth), high_bytes(rng, depth, rows)
        expected[model.node("MatMulInteger", model.input(a), b)] = exact_product(a, b)
    model.output(*expected)
    assert_close(device.run(model, *flags), expected)


@pytest.mark.parametrize("flags", MODES, ids=str)
def test_integer_products_are_exact_in_every_mode(gpu, rng, flags):
    check_deep_products(gpu, rng, [*flags, "--tactic=gemm"], [256, 600], 8)


def test_integer_products_of_any_depth(cpu, rng):
    check_deep_products(cpu, rng, [], [1, 258, 259, 4112, 4113, 30000, 65793, 65794], 2)


@pytest.mark.real_gpu
@pytest.mark.parametrize("tactic", ["gemm", "mma", "wgmma"])
@pytest.mark.parametrize("flags", MODES, ids=str)
def test_tensor_cores_sum_whole_numbers_exactly(gpu, rng, flags, tactic):
    check_deep_products(gpu, rng, [*flags, f"--tactic={tactic}"], [256, 4112, 11008], 128)


def test_integer_products_reach_the_tensor_cores(cpu, rng):
    model = Model()
    x = model.input(any_integers(rng, np.uint8, 8, 128, 28, 28))
    w = any_integers(rng, np.int8, 128, 128, 3, 3)
    model.output(model.node("ConvInteger", x, w, np.uint8(9), pads=[1] * 4))
    tactics = [launch["tactic"].split(".")[0] for launch in cpu.inspect(model, "--fp16")]
    assert tactics == ["map", "wgmma"]


def test_zero_points_of_rows_and_columns(cpu, rng):
    model, expected = Model(), {}
    a, b = any_integers(rng, np.uint8, 2, 3, 700), any_integers(rng, np.int8, 2, 700, 4)
    rows, columns = any_integers(rng, np.uint8, 2, 3, 1), any_integers(rng, np.int8, 2, 1, 4)
    product = exact_product(a.astype(int) - rows, b.astype(int) - columns)
    expected[model.node("MatMulInteger", model.input(a), b, rows, columns)] = product
    vectors = rows[0, :, 0], columns[0, 0]
    expected[model.node("MatMulInteger", model.input(a[0]), b[0], *vectors)] = product[0]
    model.output(*expected)
    assert_close(cpu.run(model), expected)


def test_quantized_convolutions_and_products(device, rng):
    """The sums are far beyond float16, and lie between matrix work."""
    model = Model()
    x = model.input(any_integers(rng, np.uint8, 1, 8, 6, 6))
    w = any_integers(rng, np.uint8, 8, 4, 3, 3)
    geometry = {"group": 2, "pads": [1, 0, 1, 2], "strides": [1, 2]}
    model.output(model.node("ConvInteger", x, w, np.uint8(7), np.uint8(200), **geometry))
    unit, scales = (f32(0.1), np.uint8(120)), rng.uniform(0.001, 0.002, 8).astype(f32)
    bias = rng.integers(-9999, 9999, 8, np.int32)
    zeros = np.full(8, 130, np.uint8)
    y = model.node("QLinearConv", x, *unit, w, scales, zeros, *unit, bias, **geometry)
    for shape in ((8, 3, 8), (8, 8)):
        b = any_integers(rng, np.uint8, *shape)
        scale = scales * 5 if len(shape) == 2 else f32(0.006)
        y = model.node(
            "QLinearMatMul", y, *unit, b, scale, np.full(scale.shape, 9, np.uint8), *unit
        )
    model.output(y)
    expected = oracle(model)
    assert len(np.unique(expected[y])) > 20
    assert_close(device.run(model, "--fp16", "--tactic=gemm"), expected)


# ---- Refusals ----

FLOATS, BYTES = np.ones((2, 6), f32), np.ones((6, 6), np.uint8)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("QuantizeLinear", [FLOATS, FLOATS[0, :5]], {}, "does not fit axis 1"),
        ("QuantizeLinear", [FLOATS, FLOATS[0]], {"axis": 2}, "out of range"),
        ("QuantizeLinear", [FLOATS, FLOATS], {"block_size": 2}, "blocks need 2x3"),
        ("QuantizeLinear", [FLOATS, FLOATS], {"block_size": 2**62}, "blocks need 2x1"),
        ("QuantizeLinear", [FLOATS, FLOATS], {"block_size": -1}, "negative"),
        ("QuantizeLinear", [FLOATS, f32(1), f32(0)], {}, "cannot quantize to float32"),
        ("QuantizeLinear", [FLOATS, f32(1)], {"output_dtype": 26}, "unsupported node"),
        ("DequantizeLinear", [BYTES, f32(1), np.int8(0)], {}, "is int8, not uint8"),
        ("DequantizeLinear", [FLOATS, f32(1)], {}, "cannot dequantize"),
        ("MatMulInteger", [FLOATS, BYTES], {}, "not 8-bit"),
        ("MatMulInteger", [BYTES, BYTES, BYTES], {}, "does not fit"),
        ("MatMulInteger", [np.uint8(1), BYTES], {}, "scalar"),
        ("ConvInteger", [BYTES, np.uint8(1)], {}, "no spatial axis"),
        ("BitCast", [BYTES], {"to": TensorProto.INT4}, "differ in width"),
        ("Add", [BYTES.view(E5M2)] * 2, {}, "does not take float8e5m2"),
    ],
)
def test_malformed_nodes(cpu, operator, inputs, attributes, message):
    model = Model(26)
    model.output(model.node(operator, model.input(inputs[0]), *inputs[1:], **attributes))
    assert message in cpu.refusal(model)
