"""Dynamic quantization takes a tensor's range from the kernel that computes the tensor."""

import numpy as np
import pytest
from byte_products import as_architecture
from contrib_models import Contrib
from few_rows import run_steps, stepping
from harness import Model, assert_close, assert_l2, oracle, relative_l2
from many_shapes import assert_right_in_a_row, varying
from quantized_models import IN_BYTES, encoder, quantized

f32 = np.float32


def a_map(m: Contrib):
    return m.node("Exp", m.input(m.noise(3, 2777)))


def a_norm(m: Contrib):
    return m.node("LayerNormalization", m.input(m.noise(85, 99)), m.noise(99), m.noise(99))


def a_pool(m: Contrib):
    return m.node("MaxPool", m.input(m.noise(1, 5, 42, 43)), kernel_shape=[2, 2])


def a_matmul(m: Contrib, rows: int = 83, outputs: int = 100):
    return m.node("MatMul", m.input(m.noise(rows, 32)), m.noise(32, outputs))


def few_rows(m: Contrib):
    return a_matmul(m, 15, 552)


def a_packed_matmul(m: Contrib):
    w = m.node("DequantizeLinear", m.integers(-99, 99, 128, 104).astype(np.int8), m.noise(104))
    return m.node("MatMul", m.input(m.noise(83, 128)), w)


def a_convolution(m: Contrib):
    """The channels that pad its three would reach beyond them."""
    y = m.node("Conv", m.input(m.noise(1, 16, 53, 53)), m.noise(3, 16, 1, 1) / 99, f32([9, 8, 9]))
    return m.node("Sub", f32(10), y)


def attention(m: Contrib):
    """So would queries past the last, which attend to all keys alike."""
    q, k, v = 1 + np.abs(m.noise(1, 2, 210, 20)), m.noise(1, 2, 9, 20), m.noise(1, 2, 9, 20)
    k[:, :, 0], v[:, :, 0] = -9, 999
    scores = m.node("MatMul", m.input(q), m.node("Transpose", m.input(k), perm=[0, 1, 3, 2]))
    return m.node("MatMul", m.node("Softmax", scores), m.input(v))


def an_input(m: Contrib):
    return m.node("Transpose", m.input(-np.abs(m.noise(91, 93))))


def with_its_levels(producer) -> tuple[Model, str, list[str]]:
    m = Contrib()
    x = m.output(producer(m))
    results = m.node("DynamicQuantizeLinear", x, outputs=3)
    m.output(*results)
    return m, x, results


def as_onnx_runtime_quantizes(x: np.ndarray) -> list[np.ndarray]:
    m = Model()
    m.output(*m.node("DynamicQuantizeLinear", m.input(x), outputs=3))
    return [*oracle(m).values()]


CASES = [
    (a_map, "map"),
    (a_norm, "reduce"),
    (a_pool, "reduce"),
    (a_matmul, "mma"),
    (a_matmul, "gemm"),
    (a_matmul, "direct"),
    (few_rows, "gemv"),
    (a_packed_matmul, "packed.mma"),
    (a_convolution, "mma"),
    (attention, "attention.mma"),
    (an_input, "map"),
    (a_matmul, "wgmma"),
    (a_packed_matmul, "packed.wgmma"),
    (attention, "attention.wgmma"),
]


@pytest.mark.parametrize(("producer", "tactic"), CASES)
def test_each_kernel_finds_the_range_of_what_it_stores(gpu, producer, tactic):
    if "wgmma" in tactic:
        gpu = as_architecture(gpu, "sm_90")
    m, x, results = with_its_levels(producer)
    flags = [] if tactic in ("map", "reduce") else [f"--tactic={tactic}"]
    flags += ["--fp16"] * ("wgmma" in tactic)
    launches = gpu.inspect(m, *flags)
    assert any(launch["tactic"].startswith(tactic) for launch in launches)
    outputs = gpu.run(m, *flags)
    levels, scale, zero = as_onnx_runtime_quantizes(outputs[x])
    assert_close(outputs[results[1]], scale, 1e-7, 0)
    assert outputs[results[2]] == zero
    assert np.abs(outputs[results[0]] - levels.astype(int)).max() <= 1


@pytest.mark.parametrize("producer", [a_map, a_norm, a_matmul, a_convolution, attention])
def test_quantizing_is_one_launch(cpu, producer):
    plain, m = Contrib(), Contrib()
    plain.output(producer(plain))
    m.output(m.node("DynamicQuantizeLinear", m.output(producer(m)), outputs=3)[0])
    zeroing, *launches = cpu.inspect(m)
    assert zeroing["tactic"] == "arguments" and len(launches) == len(cpu.inspect(plain)) + 1


def test_no_range_is_left_from_the_run_before(gpu):
    m = Contrib()
    x = varying(m, "rows", 100)
    m.output(*m.node("DynamicQuantizeLinear", m.node("Neg", x), outputs=3))
    runs = [(131, 99), (131, 1), (140, 0), (150, 5), (3, 2), (131, 3)]
    feeds = [{x: gain * m.noise(rows, 100)} for rows, gain in runs]
    assert not assert_right_in_a_row(gpu, m, feeds, 0).pins


@pytest.mark.parametrize("odd", [np.nan, -np.nan, np.inf])
def test_what_is_not_finite_reaches_the_scale(cpu, gpu, odd):
    m = Contrib()
    x = m.noise(9000)
    x[-1] = odd
    m.output(m.node("DynamicQuantizeLinear", m.input(x), outputs=3)[1])
    assert_close(gpu.run(m), cpu.run(m))


def test_the_sums_for_a_weights_zero_point_share_the_launch(cpu, gpu):
    m = Contrib()
    x = m.node("Neg", m.input(m.noise(1, 32, 17, 17)))
    levels, scale, zero = m.node("DynamicQuantizeLinear", x, outputs=3)
    w = m.integers(0, 255, 8, 32, 1, 1, dtype=np.uint8)
    sums = m.node("Cast", m.node("ConvInteger", levels, w, zero, np.uint8(77)), to=1)
    m.output(m.node("Mul", sums, m.node("Mul", scale, f32(0.25))))
    tactics = [launch["tactic"] for launch in cpu.inspect(m, IN_BYTES)]
    assert tactics[:-1] == ["arguments", "map", "reduce"]
    assert_l2(gpu.run(m, IN_BYTES), oracle(m), 1e-3)


@pytest.mark.parametrize("flags", [[], [IN_BYTES], [IN_BYTES, "--fp16"]], ids=str)
def test_an_encoder_is_as_close_to_floats_as_onnx_runtimes(gpu, tmp_path, flags):
    model = encoder(64, 72)
    path, [(name, truth)] = quantized(model, "dynamic", tmp_path), oracle(model).items()
    ours, theirs = gpu.run(path, *flags, inputs=model.feeds), oracle(path, model.feeds)
    assert relative_l2(ours[name], truth) < 1.1 * relative_l2(theirs[name], truth)


def test_more_ranges_than_share_a_page_of_memory(cpu, gpu):
    m = Contrib()
    x = m.input(m.noise(8200))
    for factor in range(1, 35):
        scaled = m.node("Add", m.node("Mul", x, f32(factor)), f32(9))
        m.output(*m.node("DynamicQuantizeLinear", scaled, outputs=3)[1:])
    assert_close(gpu.run(m), cpu.run(m))


def test_in_steps(gpu):
    m, noise = stepping(), Contrib().noise
    x = m.input(noise(9, 32), "x", ["rows", 32])
    y = m.output(m.node("Relu", m.node("MatMul", x, noise(32, 1024))))
    results = m.node("DynamicQuantizeLinear", y, outputs=3)
    m.output(*results)
    feeds = [{"x": gain * noise(rows, 32)} for rows, gain in [(12, 9), (12, 1), (11, 3), (1, 1)]]
    for outputs in run_steps(gpu, m, feeds):
        assert_close(outputs[results[1]], as_onnx_runtime_quantizes(outputs[y])[1], 1e-7, 0)
