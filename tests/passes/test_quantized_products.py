"""Quantizers move into products: what is exact, what is stored, and how many launches are left."""

import itertools
import json

import numpy as np
import pytest
from contrib_models import SEEDS, Contrib
from harness import CODES, Model, assert_close, assert_l2, oracle, relative_l2, serialized, stage
from many_shapes import assert_right_in_a_row, feeds_at, varying
from quantized_models import FORMS, IN_BYTES, convolutional, dense_block, encoder, quantized
from rewritten import ROUTES, after_passes

E4M3FN, _, E5M2, _, UINT4, INT4, E2M1 = CODES
f32 = np.float32
FLAGS = {"default": [], "direct": ["--tactic=direct"], "floats": ["--banTactic=mma,wgmma"]}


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


@pytest.mark.parametrize("route", FLAGS)
@pytest.mark.parametrize("case", [integer_matmul, integer_conv])
def test_integer_products_are_numpys(gpu, case, route):
    for seed in range(SEEDS):
        m = Contrib(3 * seed + [*FLAGS].index(route))
        for _ in range(12 if gpu.is_real else 1):
            case(m)
        assert_close(gpu.run(m, *FLAGS[route]), m.expected)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("case", [integer_matmul, integer_conv])
def test_the_passes_keep_integer_products_exact(cpu, tmp_path, case, route):
    for seed in range(SEEDS):
        m = Contrib(seed)
        for _ in range(40):
            case(m)
        assert_close(after_passes(cpu, m, m.expected, tmp_path, *ROUTES[route]), m.expected)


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


def fp8_products() -> Model:
    m = Contrib()
    for left, right in (E4M3FN, E4M3FN), (E5M2, E4M3FN):
        x = rounded(m, m.input(m.noise(20, 32)), f32(0.01), np.array(0, left))
        w = m.node("DequantizeLinear", (50 * m.noise(32, 16)).astype(right), np.abs(m.noise(16)))
        m.output(m.node("MatMul", x, w))
    return m


@pytest.mark.parametrize("route", ["default", "direct"])
def test_fp8_products(gpu, route):
    assert_l2(gpu.run(fp8_products(), *FLAGS[route]), oracle(fp8_products()), 1e-3)


# ---- Whole networks ----


@pytest.mark.parametrize(
    ("network", "form"), [*itertools.product([convolutional, encoder], FORMS), (dense_block, "qdq")]
)
def test_networks_are_as_close_to_floats_as_onnx_runtimes(cpu, tmp_path, network, form):
    model = network()
    path, [(name, truth)] = quantized(model, form, tmp_path), oracle(model).items()
    theirs = oracle(path, model.feeds)
    ours = [cpu.run(path, inputs=model.feeds)]
    ours += [
        after_passes(cpu, path, theirs, tmp_path, *way, inputs=model.feeds)
        for way in ROUTES.values()
    ]
    for each in ours:
        assert relative_l2(each[name], truth) < 1.1 * relative_l2(theirs[name], truth)


def activations(launches) -> list[str]:
    """The type of each tensor that a launch leaves for a later one."""
    written = (x for launch in launches[:-1] for x in launch["operands"] if x["use"] == "written")
    return [x["type"] for x in written]


def is_product(launch) -> bool:
    return bool(launch["candidates"]) and not launch["tactic"].startswith("attention")


def assert_products_take_bytes(launches):
    for launch in filter(is_product, launches):
        assert {x["type"] for x in launch["operands"][:2]} <= {"int8", "uint8"}, launch["name"]
        assert "whyInFloats" not in launch


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_a_convolutional_network_stores_only_bytes(cpu, tmp_path, form):
    model = convolutional()
    launches = cpu.inspect(quantized(model, form, tmp_path), inputs=model.feeds)
    assert len(launches) == len(cpu.inspect(model))
    assert set(activations(launches)) == {"int8", "uint8"}
    assert_products_take_bytes(launches)


@pytest.mark.parametrize(
    ("form", "more"), [("qdq", 0), ("qoperator", 0), ("inputs_only", 0), ("dynamic", 5)]
)
def test_an_encoder_keeps_attention_fused(cpu, tmp_path, form, more):
    """The last takes a launch before each product, and one to zero the ranges."""
    model = encoder(128, 64)
    path = quantized(model, form, tmp_path)
    launches = cpu.inspect(path, "--fp16", IN_BYTES, inputs=model.feeds)
    assert sum(launch["tactic"].startswith("attention") for launch in launches) == 1
    assert len(launches) == len(cpu.inspect(model, "--fp16")) + more
    assert "int32" not in activations(launches)
    assert_products_take_bytes(launches)


def test_exact_precision_rounds_attention_as_the_file_does(cpu, tmp_path):
    model = encoder()
    launches = cpu.inspect(quantized(model, "qdq", tmp_path), "--noTF32", inputs=model.feeds)
    assert not any(launch["tactic"].startswith("attention") for launch in launches)


def test_a_weights_zero_point_leaves_the_product_its_epilogue(cpu, tmp_path):
    model = convolutional()
    launches = cpu.inspect(quantized(model, "qdq_unsigned", tmp_path), IN_BYTES, inputs=model.feeds)
    products = list(filter(is_product, launches))
    assert_products_take_bytes(products)
    assert len(products) == 8 and "int32" not in activations(products)


def test_the_profile_says_why_a_product_ran_in_floats(cpu):
    for architecture, count in ("sm_80", 2), ("sm_89", 0):
        launches = cpu.inspect(fp8_products(), architecture=architecture)
        reasons = [launch["whyInFloats"] for launch in launches if "whyInFloats" in launch]
        assert reasons == ["this GPU has no kernel for its 8-bit operands"] * count


def weights_only(m: Contrib) -> Contrib:
    """A table by rows, then products by channel, in blocks, and merged."""

    def matrix(dtype, **options):
        stored = m.integers(-8, 7, 512, 512).astype(dtype)
        scales = np.abs(m.noise(*((8, 512) if "block_size" in options else (512,))))
        return m.node("DequantizeLinear", stored, scales / 100, **options)

    x = m.node("Gather", matrix(np.int8, axis=0), m.input(m.integers(0, 511, 3)))
    x = m.node("MatMul", x, matrix(np.int8))
    for _ in range(2):
        y = m.node("MatMul", x, matrix(INT4, axis=0, block_size=64))
        m.output(m.node("Transpose", y))
    return m


def filters_only(m: Contrib) -> Contrib:
    x, channels = m.input(m.noise(1, 3, 9, 9)), [3, 32, 64, 256, 256]
    for inputs, outputs in itertools.pairwise(channels):
        stored = m.integers(-99, 99, outputs, inputs, 3, 3, dtype=np.int8)
        x = m.node("Conv", x, m.node("DequantizeLinear", stored, m.noise(outputs), axis=0))
    m.output(x)
    return m


def test_a_packed_weight_may_be_an_output(gpu):
    m = Contrib()
    stored, scales = m.integers(-8, 7, 3, 20).astype(INT4), m.noise(3, 3)
    m.output(m.node("DequantizeLinear", stored, scales, block_size=8))
    assert_close(gpu.run(m), oracle(m), 0, 0)


def test_quantized_weights_of_float_products(gpu):
    model = weights_only(Contrib())
    assert_l2(gpu.run(model), oracle(model), 2e-3)


@pytest.mark.parametrize(
    "form", ["qdq", "inputs_only", "dynamic", "weights_only", "filters", "lstm"]
)
def test_weights_held_are_no_more_than_the_files(idle, tmp_path, form):
    if form in FORMS:
        model = encoder(256)
        file = quantized(model, form, tmp_path)
    else:
        makers = {"weights_only": weights_only, "filters": filters_only}
        model = file = quantized_lstm(np.int8, 256) if form == "lstm" else makers[form](Contrib())
    summary = tmp_path / "summary.json"
    flags = "--noTuning", "--duration=0", "--warmUp=0", f"--exportSummary={summary}"
    process = idle.execute(idle.program, "bench", *stage(file, model.feeds, tmp_path), *flags)
    assert process.returncode == 0, idle.log
    # One form keeps float weights in the file, and rounds them itself.
    size = len(serialized(file)) / (3 if form == "inputs_only" else 1)
    assert 0 < json.loads(summary.read_text())["weightBytes"] <= 1.1 * size


def quantized_lstm(dtype, units: int, *each: int) -> Model:
    m, parts = Contrib(), []
    for depth in 32, units:
        scale, zero = np.abs(m.noise(2, *each)) / 999, levels(m, dtype, 2, *each)
        parts.append([levels(m, dtype, 2, depth, 4 * units), scale, zero])
    (w, *w_parameters), (r, *r_parameters) = parts
    inputs = m.input(m.noise(5, 2, 32)), w, r, m.noise(2, 8 * units), *[None] * 4
    options = {"hidden_size": units, "direction": "bidirectional", "domain": "com.microsoft"}
    m.output(m.node("DynamicQuantizeLSTM", *inputs, *w_parameters, *r_parameters, **options))
    return m


@pytest.mark.parametrize("form", [(np.int8, 6), (np.uint8, 11, 44)], ids=["whole", "by_output"])
def test_an_lstm_reads_its_weights_as_bytes(cpu, gpu, form):
    model = quantized_lstm(*form)
    [launch] = (launch for launch in gpu.inspect(model) if launch["tactic"] == "recurrence")
    assert launch["operands"][1]["type"] == "uint8"
    assert_close(gpu.run(model, "--noTF32"), cpu.run(model))
