"""NVIDIA's own NVRTC compiles our kernels for every generation, with nothing spilled to memory."""

import ctypes
import re

import numpy as np
import pytest
from few_rows import HOLDING, Layer, as_it_is, gate, rms_norm
from gpu.test_attention_decode import Grouped, launches_of
from gpu.test_attention_features import group_query, group_query_feed
from harness import ROOT, Model
from passes.test_extremes import a_matmul, a_packed_matmul, attention, few_rows, with_its_levels
from passes.test_quantized_products import quantized_lstm
from toolkit import toolkit_file

ARCHITECTURES = ["sm_75", "sm_80", "sm_89", "sm_90a", "sm_120"]
HEADERS = {path.name: path.read_bytes() for path in (ROOT / "src/kernels").glob("*.cuh")}


@pytest.fixture(scope="module")
def nvrtc():
    library = toolkit_file("lib64/libnvrtc.so.13")
    # NVRTC asks for these by name alone, and no library path may lead to them.
    ctypes.CDLL(str(max(library.parent.glob("libnvrtc-builtins.so.13.*"))))
    return ctypes.CDLL(str(library))


def strings(items):
    return (ctypes.c_char_p * len(items))(*items)


def check_compiles(nvrtc, launch, architecture):
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    headers = strings(list(HEADERS.values())), strings([name.encode() for name in HEADERS])
    source = launch["source"].encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernel", len(HEADERS), *headers)
    options = f"-arch={architecture} -std=c++17 --minimal --no-cache -Xptxas=-v".encode().split()
    status = nvrtc.nvrtcCompileProgram(program, len(options), strings(options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    report = f"{launch['name']} as {launch['tactic']}:\n{log.value.decode()}"
    assert status == 0, report
    assert re.findall(r"(\d+) bytes spill stores", report) == ["0"], report
    assert "serialized" not in report, report  # how ptxas says that it gave up on overlapping wgmma
    return report


def check_plan(nvrtc, launches, architecture):
    distinct = {launch["source"]: launch for launch in launches if launch["source"]}
    assert distinct
    for launch in distinct.values():
        check_compiles(nvrtc, launch, architecture)


def ones(*shape):
    return np.ones(shape, np.float32)


def residual_block(channels, side):
    model = Model()
    x = model.node("Conv", model.input(ones(1, 8, side, side)), ones(channels, 8, 1, 1))
    y = model.node("Conv", x, ones(channels, channels, 3, 3), ones(channels), pads=[1] * 4)
    y = model.node("Relu", model.node("Add", y, x), name="block")
    model.output(model.node("Conv", y, ones(8, channels, 1, 1)))
    return model


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kind_of_kernel(nvrtc, cpu, architecture):
    model = Model()
    x = model.node("Cast", model.input(np.ones((2, 40, 40, 3), np.uint8)), to=1)
    x = model.node("Conv", model.node("Transpose", x, perm=[0, 3, 1, 2]), ones(20, 3, 3, 3))
    x = model.node("MaxPool", model.node("Gelu", x), kernel_shape=[3, 3], strides=[2, 2])
    x = model.node("ConvTranspose", x, ones(20, 1, 4, 4), group=20, strides=[2, 2])
    model.output(model.node("Softmax", x), model.node("GlobalAveragePool", x))
    for flags in (["--fp16"], ["--bf16"], []):
        check_plan(nvrtc, cpu.inspect(model, *flags, architecture=architecture), architecture)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90a"])
def test_sorting_suppression_and_atomics(nvrtc, cpu, architecture):
    model = Model(26)
    for dtype in (np.float16, np.float64):
        x = model.input(np.ones((1, 400_000), dtype))
        model.output(model.node("TopK", x, [100], outputs=2)[1])
        model.output(model.node("CumProd", x, np.int64(1)))
        for reduction in ("add", "max"):
            model.output(model.node("ScatterND", x, [[0]], x, reduction=reduction))
    huge = model.node("Expand", model.input(ones(1)), [3 << 30])
    model.output(model.node("TopK", model.node("Sin", huge), [100], outputs=2)[1])
    launches = cpu.inspect(model, architecture=architecture)
    # To find a size that depends on data, `inspect` runs the model; so this one stays small.
    model = Model()
    model.output(model.node("NonMaxSuppression", model.input(ones(1, 9, 4)), ones(1, 1, 9), [9]))
    launches += cpu.inspect(model, architecture=architecture)
    check_plan(nvrtc, [launch for launch in launches if launch["tactic"] != "map"], architecture)


@pytest.mark.parametrize(
    ("family", "architecture"),
    [("wgmma.halo", "sm_90a"), ("wgmma.im2col", "sm_90a")],
)
def test_the_tiles_with_most_sums(nvrtc, cpu, family, architecture):
    """For each register budget, the largest tile, with a residual to fetch as well."""
    model = residual_block(256, 64)

    def block(tactic):
        launches = cpu.inspect(model, "--fp16", f"--tactic={tactic}", architecture=architecture)
        return next(launch for launch in launches if "block" in launch["nodes"])

    def area(name):
        return np.prod([int(size) for size in re.search(r"(\d+)x(\d+)", name).groups()])

    largest = {}
    variants = [name for name in block(family)["candidates"] if name.startswith(family)]
    variants = [name for name in variants if not re.search("share|split|coop|ping", name)]
    for name in sorted(variants, key=area):
        largest[name[name.find(".g") + 1 :]] = name
    assert len(largest) >= 5
    for name in largest.values():
        check_compiles(nvrtc, block(name), architecture)


@pytest.mark.parametrize("family", ["mma.128x128", "wgmma.halo.256x64", "wgmma.im2col.128x128"])
def test_tiles_that_may_recompute_a_nan(nvrtc, cpu, family):
    model = Model()
    x = model.input(ones(1, 3, 128, 128))
    y = model.node("Conv", x, ones(256, 3, 7, 7), ones(256), strides=[2, 2], name="stem")
    model.output(model.node("Conv", model.node("Relu", y), ones(8, 256, 1, 1)))
    launches = cpu.inspect(model, "--fp16", f"--tactic=stem:{family}", architecture="sm_90a")
    (launch,) = (launch for launch in launches if "IS_PADDED = 1" in launch["source"])
    assert launch["tactic"].startswith(family)
    check_compiles(nvrtc, launch, "sm_90a")


@pytest.mark.parametrize(
    ("tactic", "registers"),
    [
        ("wgmma.im2col.128x128x128.g1.o1.pingpong", 168),
        ("wgmma.halo.192x128x128.g3.o1.cooperative", 128),
        ("attention.wgmma.pingpong.192x128", 128),
    ],
)
def test_warpgroups_that_trade_registers(nvrtc, cpu, tactic, registers):
    """With fewer at the start, one of them would wait for ever."""
    model = residual_block(128, 24)
    x = model.input(np.ones((2, 200, 64), np.float16))
    scores = model.node("MatMul", x, model.node("Transpose", x, perm=[0, 2, 1]))
    model.output(model.node("MatMul", model.node("Softmax", scores), x))
    launches = cpu.inspect(model, "--fp16", f"--tactic={tactic}", architecture="sm_90a")
    launch = next(launch for launch in launches if launch["tactic"] == tactic)
    assert f"Used {registers} registers" in check_compiles(nvrtc, launch, "sm_90a")


@pytest.mark.parametrize("cluster", ["share2", "split2", "split8"])
def test_clusters(nvrtc, cpu, cluster):
    flags = "--fp16", f"--tactic=block:wgmma.*{cluster}"
    launches = cpu.inspect(residual_block(520, 8), *flags, architecture="sm_90a")
    (launch,) = (launch for launch in launches if "block" in launch["nodes"])
    assert launch["tactic"].endswith(cluster)
    check_compiles(nvrtc, launch, "sm_90a")


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90a", "sm_120"])
@pytest.mark.parametrize("flags", [["--fp16"], [], ["--noTF32"]], ids=str)
def test_attention(nvrtc, cpu, flags, architecture):
    """The tile with most queries, and the widest head with both kinds of mask."""
    model = Model()
    for heads, width in ((400, 64), (1, 256)):
        x = model.input(ones(heads, 70, width))
        scores = model.node("MatMul", x, model.node("Transpose", x, perm=[0, 2, 1]))
        if heads == 1:
            scores = model.node("Where", ones(70, 70) > 0, scores, np.float32(-np.inf))
            scores = model.node("Add", scores, model.input(ones(70, 70)))
        model.output(model.node("MatMul", model.node("Softmax", scores), x))
    launches = cpu.inspect(model, *flags, architecture=architecture)
    fused = [launch for launch in launches if launch["tactic"].startswith("attention")]
    assert len(fused) == 2
    check_plan(nvrtc, fused, architecture)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90a"])
def test_products_of_few_rows(nvrtc, cpu, architecture):
    """Those with most in registers: a long norm, a long gate, and many rows in both units."""
    for before, depth, rows, precision, tactic in [
        (rms_norm, 8192, 1, "--fp16", "gemv.fused.16x8"),
        (gate, 14336, 1, "--bf16", "gemv.fused.32x8"),
        (as_it_is, 4096, 16, "--fp16", "gemv.32x8"),
        (as_it_is, 11008, 16, "--noTF32", "gemv.8x8"),
    ]:
        model, flags = Layer(before, depth, 32, rows).model, (precision, f"--tactic={tactic}")
        launches = cpu.inspect(model, HOLDING, *flags, architecture=architecture)
        (launch,) = (launch for launch in launches if launch["tactic"] == tactic)
        check_compiles(nvrtc, launch, architecture)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90a"])
def test_flash_decoding(nvrtc, cpu, architecture):
    """With the most threads, and so the fewest registers: every feature, and the widest head."""
    has_clusters, featured = architecture == "sm_90a", group_query(np.float16, 128)
    scalar = ["head.w16", "cluster" if has_clusters else "group.w8"]
    on_tensor_cores = ["mma.cluster16" if has_clusters else "mma.w8"]
    widest = Grouped(8, 256, shows_weights=True), Grouped(8, 128, np.float16, shows_weights=True)
    for model, feed, names in [
        (widest[0], widest[0].feed(1, 1, 300), scalar),
        (widest[1], widest[1].feed(1, 1, 300), on_tensor_cores),
        (featured, group_query_feed(featured, 1, 300, [299], 128), on_tensor_cores),
    ]:
        for tactic in (f"attention.decode.{name}" for name in names):
            launches = launches_of(
                cpu, model, feed, f"--tactic={tactic}", architecture=architecture
            )
            check_plan(nvrtc, [x for x in launches if x["tactic"] == tactic], architecture)


@pytest.mark.parametrize("family", ["mma", "wgmma"])
def test_attention_with_every_feature(nvrtc, cpu, family):
    model = group_query(np.float16, 128)
    feed = group_query_feed(model, 140, 0, [139], 128)
    launches = launches_of(cpu, model, feed, f"--tactic=attention.{family}", architecture="sm_90a")
    check_plan(nvrtc, [x for x in launches if f"attention.{family}" in x["tactic"]], "sm_90a")


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90a"])
def test_kernels_that_find_ranges_or_read_recurrent_codes(nvrtc, cpu, architecture):
    models = [with_its_levels(each)[0] for each in (a_matmul, a_packed_matmul, few_rows, attention)]
    models.append(quantized_lstm(np.int8, 256))
    plans = (cpu.inspect(model, "--fp16", architecture=architecture) for model in models)
    check_plan(nvrtc, [launch for plan in plans for launch in plan], architecture)
