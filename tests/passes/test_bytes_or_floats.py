"""Where bytes need launches of their own, small products run in floats, on a packed weight."""

import numpy as np
import pytest
from contrib_models import Contrib
from harness import assert_close, assert_l2, oracle, relative_l2, serialized
from held_state import outcomes_of
from quantized_models import IN_BYTES, convolutional, dense_block, encoder, quantized
from rewritten import after_passes

f32 = np.float32
WINDOW = {"pads": [1, 1]}


def dynamic(shape, outputs=64, has_bias=False, zero=0, other_scale=None):
    """A matmul, or a convolution for three axes; and the same of floats."""
    m, plain, is_conv = Contrib(), Contrib(), len(shape) == 3
    zero = np.uint8(zero) if zero else np.int8(0)
    x = m.noise(*(3 if isinstance(size, str) else size for size in shape))
    sizes = (outputs, shape[1], 3) if is_conv else (shape[1], outputs)
    w, bias = m.integers(0, 63, *sizes, dtype=zero.dtype), m.noise(outputs)
    operator, window = ("Conv", WINDOW) if is_conv else ("MatMul", {})
    levels, scale, x_zero = m.node("DynamicQuantizeLinear", m.input(x, shape=shape), outputs=3)
    scale = m.node("Mul", other_scale(m) if other_scale else scale, f32(1 / 64))
    sums = m.node(f"{operator}Integer", levels, w, x_zero, zero, **window)
    y = plain.node(operator, plain.input(x), (f32(w) - f32(zero)) / 64, **window)
    if has_bias:
        steps = m.node("Cast", m.node("Floor", m.node("Div", bias, scale)), to=6)
        sums = m.node("Add", sums, m.node("Reshape", steps, [1, -1, 1]))
        y = plain.node("Add", y, bias[:, None])
    m.output(m.node("Mul", m.node("Cast", sums, to=1), scale, name="y"))
    plain.output(plain.node("Identity", y, name="y"))
    return m, plain


def reasons(launches) -> list[str]:
    return [launch["whyInFloats"] for launch in launches if "whyInFloats" in launch]


@pytest.mark.parametrize(
    ("shape", "options"),
    [((5, 40), {}), ((2, 40, 9), {"has_bias": True, "zero": 37})],
    ids=["matmul", "convolution"],
)
def test_a_small_input_is_rounded_only_in_the_exact_precision(cpu, gpu, tmp_path, shape, options):
    m, plain = dynamic(shape, **options)
    rounded, unrounded = oracle(m), oracle(plain)
    assert relative_l2(rounded["y"], unrounded["y"]) > 3e-3
    assert_close(after_passes(cpu, m, rounded, tmp_path), rounded)
    assert_close(after_passes(cpu, m, rounded, tmp_path, "90"), unrounded, atol=1e-4)
    assert_l2(gpu.run(m), unrounded, 1e-3)
    assert reasons(cpu.inspect(m)) == ["rounding its input would take longer than 8 bits save"]


@pytest.mark.parametrize("has_bias", [False, True])
def test_rounding_stays_where_the_scale_is_another(cpu, tmp_path, has_bias):
    m, _ = dynamic((2, 40, 9), has_bias=has_bias, other_scale=lambda m: m.input(f32(7)))
    assert_close(after_passes(cpu, m, oracle(m), tmp_path, "90"), oracle(m), atol=1e-3)


@pytest.mark.parametrize(("step", "is_rounded"), [(0.03, False), (0.015, True)])
def test_a_concatenation_is_rounded_again_if_it_may_saturate(cpu, tmp_path, step, is_rounded):
    m = Contrib()

    def rounded(x, scale):
        parameters = f32(scale), np.int8(3)
        return m.node("DequantizeLinear", m.node("QuantizeLinear", x, *parameters), *parameters)

    pieces = m.output(*(rounded(m.input(m.noise(5, 16)), scale) for scale in (0.01, 0.02)))
    w = m.integers(-60, 60, 32, 8, dtype=np.int8)
    x = rounded(m.node("Concat", *pieces, axis=1), step)
    y = m.output(m.node("MatMul", x, m.node("DequantizeLinear", w, f32(1))))
    expected = oracle(m)
    if not is_rounded:
        expected[y] = np.hstack([expected[piece] for piece in pieces]) @ f32(w)
    assert_close(after_passes(cpu, m, expected, tmp_path, "90"), expected, atol=1e-3)


def test_rounding_stays_where_it_may_saturate(cpu, tmp_path):
    m = Contrib()
    parameters = m.input(f32(0.002)), m.input(np.uint8(99))
    levels = m.node("QuantizeLinear", m.input(m.noise(5, 40)), *parameters)
    w = m.node("DequantizeLinear", m.integers(-99, 99, 40, 8, dtype=np.int8), f32(0.01))
    m.output(m.node("MatMul", m.node("DequantizeLinear", levels, *parameters), w))
    assert_close(after_passes(cpu, m, oracle(m), tmp_path, "90"), oracle(m))


@pytest.mark.parametrize(("shape", "outputs"), [((4096, 768), 2304), ((16, 256, 999), 1024)])
def test_a_large_product_takes_bytes(cpu, shape, outputs):
    assert not reasons(cpu.inspect(dynamic(shape, outputs, len(shape) == 3)[0], "--fp16"))


@pytest.mark.parametrize(
    ("network", "form"),
    [
        (encoder, "dynamic"),
        (encoder, "dynamic_attention"),
        (convolutional, "dynamic"),
        (convolutional, "qdq_unsigned"),
        (dense_block, "qdq"),
        (dense_block, "qoperator"),
    ],
)
def test_small_networks_take_no_more_launches_than_in_floats(cpu, tmp_path, network, form):
    model = network(64, 16)
    path, plain = quantized(model, form, tmp_path), cpu.inspect(model, "--fp16")
    assert len(cpu.inspect(path, "--fp16", "--tactic=packed", inputs=model.feeds)) <= len(plain)
    assert len(cpu.inspect(path, "--fp16", IN_BYTES, inputs=model.feeds)) > len(plain)


def test_projections_merge_whatever_their_zero_points(cpu, tmp_path):
    """That of 128 makes a weight signed."""
    m = Contrib()
    x = m.input(m.noise(20, 32))
    for zero in 128, 120, 0:
        w = m.integers(0, 255, 32, 16, dtype=np.uint8)
        y = m.node("MatMul", x, m.node("DequantizeLinear", w, f32(1 / 64), np.uint8(zero)))
        m.output(m.node("Transpose", y))
    [product] = (launch for launch in cpu.inspect(m) if launch["candidates"])
    assert product["tactic"].startswith("packed")
    assert_close(after_passes(cpu, m, oracle(m), tmp_path, "90"), oracle(m))


@pytest.mark.parametrize("shape", [("n", 520), (1, 250, "n")], ids=["matmul", "convolution"])
def test_both_ways_share_one_copy_of_the_weight(idle, shape):
    m, _ = dynamic(shape, 1000)
    feeds = [np.zeros([n if size == "n" else size for size in shape], f32) for n in (40, 20_000)]
    ways = [reasons(idle.inspect(m, inputs={"input0": x})) for x in feeds]
    assert ways[0] and not ways[1]
    calls = [*(("run", None, {"input0": x}) for x in feeds), ("memory_held",)]
    held = outcomes_of(idle, m, calls, precision="default", state=None)[-1]
    assert 0 < held.weight_bytes <= 1.1 * len(serialized(m))
