"""What conv_mma's main loop can be given: its loaders, its arithmetic and split-K, on each card."""

import dataclasses
import re

import numpy as np
import pytest
from byte_products import as_architecture
from gpu.test_convolution import (
    DENSE,
    PADDED,
    PRECISIONS,
    RARE,
    STRIDED,
    bundle,
    draw,
    force_each_variant,
    square,
    with_gaps,
)
from harness import Model, assert_l2, oracle, real_gpu, relative_l2
from many_shapes import assert_right_in_a_row, feeds_at, outcomes_in_a_row, varying

CASES, VARIANTS = (26, 26) if real_gpu() else (3, 3)


def running_as(gpu, architecture):
    if not architecture:
        return gpu
    environment = gpu.environment | {"FASTINFER_AS_ARCH": architecture}
    return dataclasses.replace(gpu, architecture=architecture, environment=environment)


def check_variants(gpu, cpu, family, precision, cases, ending=""):
    expected = dataclasses.replace(cpu, program=gpu.program).run(bundle(cases))
    force_each_variant(gpu, family, precision, cases, expected, VARIANTS, ending)


def require_ampere(gpu, precision):
    if gpu.architecture == "sm_75" and precision != "fp16":
        pytest.skip("needs a GPU after Turing")


@pytest.mark.parametrize(
    ("family", "precision"), [("mma", "fp16"), ("fma", "bf16"), ("fma", "exact")]
)
def test_turing(gpu, cpu, family, precision):
    first = CASES * list(PRECISIONS).index(precision)
    cases = draw([*DENSE, *STRIDED, *RARE], first, CASES)
    check_variants(running_as(gpu, "sm_75"), cpu, family, precision, cases)


def stretched(case, kernel, dilations):
    pads = [(size - 1) * step // 2 for size, step in zip(kernel, dilations, strict=True)] * 2
    rest = {"size": case.size[: len(kernel)], "strides": [1] * len(kernel), "pads": pads}
    return dataclasses.replace(case, kernel=kernel, dilations=dilations, **rest)


# Their pictures and channels end inside a tile, and one's channels inside a vector.
WITH_HALO = [
    square("picture", 2, 44, 24, 17, 3),
    square("wide", 1, 48, 72, 5, 3),
    stretched(square("dilated", 1, 40, 16, 9, 3), [3, 2], [2, 3]),
    stretched(square("line", 2, 40, 40, 70, 3), [7], [3]),
]


@pytest.mark.parametrize(
    ("architecture", "precision"), [("", "bf16"), ("", "tf32"), ("", "exact"), ("sm_75", "fp16")]
)
def test_halo(gpu, cpu, architecture, precision):
    require_ampere(gpu, precision)
    check_variants(running_as(gpu, architecture), cpu, "mma.halo", precision, WITH_HALO)


DEEP = [square("small-image", 1, 264, 40, 3, 3), square("few-rows", 1, 2100, 72, 2, 1)]


@pytest.mark.parametrize(
    ("architecture", "family", "precision", "ending"),
    [
        ("", "mma", "fp16", "split4"),
        ("", "fma", "exact", "split8"),
        ("sm_75", "mma", "fp16", "split2"),
    ],
)
def test_split_k(gpu, cpu, architecture, family, precision, ending):
    check_variants(running_as(gpu, architecture), cpu, family, precision, DEEP, ending)


def test_tma(gpu, cpu):
    if gpu.is_real and int(gpu.architecture.removeprefix("sm_")) < 90:
        pytest.skip("needs a GPU with TMA")
    if not gpu.is_real:
        gpu = as_architecture(gpu, "sm_90")
    gpu, strided = running_as(gpu, "sm_120"), square("strided", 2, 44, 24, 11, 3, 2)
    check_variants(gpu, cpu, "mma.halo", "fp16", WITH_HALO[::3], "tma")
    check_variants(gpu, cpu, "mma", "tf32", [strided, DEEP[1]], "tma")


@pytest.mark.parametrize(("outputs", "columns"), [(8, set()), (16, {"16"}), (17, {"16", "32"})])
def test_tma_reads_no_further_than_a_filters_spare_rows(cpu, outputs, columns):
    model = Model()
    x = model.input(np.ones((300, 64), np.float32))
    model.output(model.node("MatMul", x, np.ones((64, outputs), np.float32)))
    names = " ".join(cpu.inspect(model, architecture="sm_120")[-1]["candidates"])
    assert set(re.findall(r"x(\d+)\.tma", names)) == columns


@pytest.mark.parametrize(
    ("architecture", "tactic", "taps"),
    [
        ("", "mma.64x64.persistent", 1),
        ("sm_75", "mma.halo.128x32x32.persistent", 3),
        ("sm_120", "mma.halo.128x32x32.tma", 3),
    ],
)
def test_a_block_takes_tile_after_tile(gpu, architecture, tactic, taps):
    """Small images make many tiles out of little work. The depth is no multiple of the stages."""
    if architecture == "sm_120":
        gpu = as_architecture(gpu, "sm_90", "sm_100", "sm_120")
    gpu, random, model = running_as(gpu, architecture), np.random.default_rng(0), Model()
    images = (3000 if gpu.is_real else 20) * (3 if taps == 1 else 1)
    x = model.input(random.standard_normal((images, 72 if taps == 1 else 24, 3, 4), np.float32))
    weights = random.standard_normal((40, 72 if taps == 1 else 24, taps, taps), np.float32)
    model.output(model.node("Conv", x, weights, pads=[taps // 2] * 4))
    flags = "--fp16", f"--tactic={tactic}"
    assert tactic in [launch["tactic"] for launch in gpu.inspect(model, *flags)]
    assert_l2(gpu.run(model, *flags), oracle(model), PRECISIONS["fp16"][1])


@pytest.mark.parametrize(
    ("architecture", "tactic", "precision"),
    [("", "mma.32x32", "fp16"), ("sm_75", "fma.64x32", "bf16")],
)
def test_batched_products(gpu, architecture, tactic, precision):
    """Right operands: by rows, by columns, a weight, and one for all the left's transposes."""
    gpu, random, model = running_as(gpu, architecture), np.random.default_rng(0), Model()

    def numbers(*shape):
        return random.standard_normal(shape, np.float32)

    def turned(*shape):
        return model.node("Transpose", model.input(numbers(*shape)), perm=[0, 2, 1])

    left = model.input(numbers(3, 70, 44))
    for right in (model.input(numbers(3, 44, 36)), turned(3, 36, 44), numbers(3, 44, 36)):
        model.output(model.node("Add", model.node("MatMul", left, right), numbers(3, 1, 36)))
    shared = model.node("Expand", model.input(numbers(44, 36)), [3, 44, 36])
    model.output(model.node("MatMul", turned(3, 44, 70), shared))
    flags, tolerance = PRECISIONS[precision]
    flags = *flags, f"--tactic={tactic}"
    assert [launch["tactic"] for launch in gpu.inspect(model, *flags)].count(tactic) == 4
    assert_l2(gpu.run(model, *flags), oracle(model), tolerance)


def test_a_batch_of_varying_products_is_left_to_the_tuner(idle):
    """There cuBLASLt pays a toll for its time on the host."""
    model = Model()
    left, right = varying(model, 8, "n", 128), varying(model, 8, 128, 256)
    model.output(model.node("Tanh", model.node("MatMul", left, right)))
    feeds = feeds_at(model, n=[32, 128, 384])
    assert "mma.32x32" in idle.inspect(model, inputs=feeds[1])[-2]["candidates"]
    tactics = outcomes_in_a_row(idle, model, feeds, reports=True, tuning=False)
    assert tactics == [["gemm.0", "map"]] * 3


@pytest.mark.parametrize("family", ["mma", "fma"])
def test_exact_mode_keeps_infinities(gpu, cpu, family):
    require_ampere(gpu, "fp16" if family == "fma" else "exact")
    check_variants(gpu, cpu, family, "exact", [with_gaps("plain", 8, 8, [9, 9], 3), PADDED[0]])


def deep_layer(shape=(1, 256, 6, 6)):
    random, model = np.random.default_rng(0), Model()
    x = model.input(random.standard_normal(shape, np.float32))
    weights = random.standard_normal((32, shape[1], 3, 3), np.float32)
    model.output(model.node("Conv", x, weights, pads=[1] * 4))
    return model


@pytest.mark.parametrize("tactic", ["mma.32x32", "fma.64x32"])
def test_exact_tiles_are_as_good_as_float32(gpu, tactic):
    require_ampere(gpu, "fp16" if "fma" in tactic else "exact")
    model = deep_layer()
    assert_l2(gpu.run(model, "--noTF32", f"--tactic={tactic}"), oracle(model), 2e-6)


@pytest.mark.parametrize("architecture", ["", "sm_75"])
def test_short_sums_in_float16(gpu, architecture):
    """docs/precision.md has the figures."""
    gpu, model = running_as(gpu, architecture), deep_layer()
    (expected,) = oracle(model).values()

    def error(tactic):
        flags = "--fp16", "--fp16Sums", f"--tactic={tactic}"
        assert tactic in [launch["tactic"] for launch in gpu.inspect(model, *flags)]
        return relative_l2(*gpu.run(model, *flags).values(), expected)

    plain, short = error("mma.halo.128x32x32"), error("mma.halo.128x32x32.sum16")
    assert plain < short < 2 * plain


@pytest.mark.parametrize("flags", [["--fp16"], ["--fp16Sums"], ["--fp16Sums", "--bf16"]], ids=str)
def test_short_sums_need_the_option_and_float16(cpu, flags):
    launches = cpu.inspect(deep_layer(), *flags, architecture="sm_86")
    assert not [name for x in launches for name in x["candidates"] if "sum16" in name]


@pytest.mark.parametrize("flags", [["--fp16"], ["--bf16"], []], ids=str)
def test_turing_has_tiles_for_every_precision(cpu, flags):
    model = deep_layer((1, 64, 128, 128))
    tactics = [launch["tactic"] for launch in cpu.inspect(model, *flags, architecture="sm_75")]
    assert any(re.match("mma.halo" if "--fp16" in flags else "fma", name) for name in tactics)


def test_turing_takes_batches_of_bfloat16_in_cublaslt(gpu):
    gpu, random, model = running_as(gpu, "sm_75"), np.random.default_rng(0), Model()
    left, right = (model.input(random.standard_normal((3, 40, 40), np.float32)) for _ in "lr")
    model.output(model.node("MatMul", model.node("MatMul", left, right), right))
    tactics = [launch["tactic"] for launch in gpu.inspect(model, "--bf16", "--tactic=gemm")]
    assert tactics.count("gemm.0") == 2
    assert_l2(gpu.run(model, "--bf16", "--tactic=gemm"), oracle(model), PRECISIONS["bf16"][1])


def test_one_plan_of_tiles_serves_many_sizes(gpu):
    model, weights = Model(), np.random.default_rng(0).standard_normal((16, 40, 3, 3), np.float32)
    x = varying(model, "batch", 40, "height", "width")
    model.output(model.node("Conv", x, weights, pads=[1] * 4))
    feeds = feeds_at(model, batch=[2, 2, 3], height=[17, 19, 18], width=[33, 35, 40])
    plans = assert_right_in_a_row(gpu, model, feeds)
    assert not plans.pins and not plans.guards
