"""Each tactic for 8-bit operands, forced in turn, is exact. A real GPU takes more variants."""

import itertools
import os
import random

import numpy as np
import pytest
from byte_products import E4M3, E5M2, Products, as_architecture, check_forced
from gpu.test_tiles import running_as
from harness import assert_close, real_gpu

i8, u8 = np.int8, np.uint8
ROUNDS = range(int(os.environ.get("FASTINFER_TEST_SEEDS", 4 if real_gpu() else 1)))
ARCHITECTURES = {
    "mma": ("sm_89", "sm_90", "sm_100", "sm_120"),
    "wgmma": ("sm_90",),
}


def check_variants(device, model, pattern, seed):
    """Draws a variant for each product."""
    family, ending = pattern.split("*")
    tactics, lot = {}, random.Random(seed)
    for launch in device.inspect(model):
        names = [name for name in launch["candidates"] if name.startswith(family)]
        for node in set(launch["nodes"]) & set(model.expected) if launch["candidates"] else ():
            tactics[node] = lot.choice([name for name in names if name.endswith(ending)])
    assert set(tactics) == set(model.expected)
    check_forced(device, model, tactics)


def for_family(gpu, family, *older):
    return as_architecture(gpu, *ARCHITECTURES[family], *older * (family == "mma"))


@pytest.mark.parametrize("seed", ROUNDS)
@pytest.mark.parametrize("family", [*ARCHITECTURES, "Turing's mma"])
def test_integers(gpu, family, seed):
    m = Products()
    m.matmul("ragged", u8, i8, 70, 139, 35)
    m.matmul("variable", i8, u8, 33, 48, 72, is_variable=True)
    m.conv("square", i8, i8, 40, 24, 9, 3)
    m.conv("grouped", u8, u8, 32, 64, 7, 3, stride=2, groups=4)
    m.requantized("requantized", [u8, i8][seed % 2], 40, 64, 128)
    if family in ARCHITECTURES:
        check_variants(for_family(gpu, family, "sm_80", "sm_86", "sm_87"), m, f"{family}*", seed)
    else:
        check_variants(running_as(gpu, "sm_75"), m, "mma*", seed)


@pytest.mark.parametrize("seed", ROUNDS)
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_fp8(gpu, family, seed):
    m = Products()
    types = list(itertools.product([E4M3, E5M2], repeat=2))
    m.matmul("ragged", *types[(seed + 1) % 4], 70, 139, 35)
    m.conv("grouped", *types[(seed + 2) % 4], 32, 64, 7, 3, groups=2)
    check_variants(for_family(gpu, family), m, f"{family}*", seed)


@pytest.mark.parametrize(
    "cluster", ["split4", *(["share2", "split2", "split8"] * bool(real_gpu()))]
)
def test_clusters_keep_large_sums_exact(gpu, cluster):
    m = Products()
    m.large_sums("deep", 70, 1100, 32)
    check_variants(for_family(gpu, "wgmma"), m, f"wgmma*{cluster}", 0)


@pytest.mark.parametrize("tactic", ["mma.64x64", "wgmma.im2col.64x64x64.g1.o1"])
def test_bytes_are_stored_in_whole_vectors(gpu, tactic):
    device, m = for_family(gpu, tactic.split(".")[0]), Products()
    m.requantized("y", u8, 40, 64, 128)
    [launch] = (each for each in device.inspect(m, f"--tactic={tactic}") if each["candidates"])
    assert f"LANES = {8 if tactic == 'mma.64x64' else 16};" in launch["source"]
    check_forced(device, m, {"y": tactic})


def test_cublaslt(gpu):
    m = Products()
    m.matmul("signed", i8, i8, 33, 48, 40)
    m.matmul("variable", i8, i8, 16, 32, 16, is_variable=True)
    m.conv("square", i8, i8, 16, 16, 5, 3)
    m.matmul("floats", E5M2, E4M3, 32, 64, 48)
    device = for_family(gpu, "mma")
    check_forced(device, m, dict.fromkeys(m.expected, "gemm"), "--verbose")
    assert "refused" not in device.log


@pytest.mark.parametrize(
    ("architecture", "left", "family"),
    [
        ("sm_80", u8, "mma"),
        ("sm_90", u8, "wgmma"),
        ("sm_120", E4M3, "mma"),
        ("sm_90", E4M3, "wgmma"),
    ],
)
def test_they_are_the_default(cpu, architecture, left, family):
    m = Products()
    m.conv("y", left, i8 if left == u8 else left, 128, 128, 28, 3)
    [launch] = (each for each in cpu.inspect(m, architecture=architecture) if each["candidates"])
    assert launch["tactic"].startswith(family)
    assert f"typedef {'u8' if left == u8 else 'e4m3'} Element;" in launch["source"]


def test_few_rows(gpu):
    m = Products()
    m.matmul("one", u8, i8, 1, 2064, 35)
    m.large_sums("deep", 13, 1104, 40)
    m.matmul("floats", E4M3, E5M2, 3, 80, 24)
    check_variants(for_family(gpu, "mma"), m, "gemv*", 0)


@pytest.mark.parametrize(
    ("architecture", "zero"), [("sm_90", i8(-5)), ("sm_90", E4M3.type(0)), ("sm_80", u8(77))]
)
def test_attention_stores_levels(gpu, cpu, architecture, zero):
    m, scale = Products(), np.float32(1 / 64)
    q, k, v = (m.input(m.random.standard_normal((2, 3, 20, 16), np.float32)) for _ in range(3))
    scores = m.node("MatMul", q, m.node("Transpose", k, perm=[0, 1, 3, 2]))
    y = m.node("Transpose", m.node("MatMul", m.node("Softmax", scores), v), perm=[0, 2, 1, 3])
    y = m.node("QuantizeLinear", m.node("Reshape", y, [2, 20, 48]), scale, zero, name="levels")
    identity = np.eye(48).astype(i8 if zero.dtype.kind in "iu" else E4M3)
    weight = m.node("DequantizeLinear", identity, np.float32(1))
    y = m.output(m.node("MatMul", m.node("DequantizeLinear", y, scale, zero), weight))
    device = as_architecture(gpu, architecture, "sm_89", "sm_90", "sm_120")
    [launch] = (each for each in device.inspect(m, "--fp16") if "levels" in each["nodes"])
    assert launch["tactic"].startswith("attention")
    actual, expected = device.run(m, "--fp16")[y], cpu.run(m)[y]
    # What lies at the edge of a level may land in the next.
    assert_close(actual, expected, 1 / 8 if zero.dtype == E4M3 else 0, 1.01 * scale)
    assert np.mean(actual == expected) > 0.9


def test_the_exact_precision_adds_fp8_in_floats(cpu):
    m = Products()
    m.matmul("y", E4M3, E4M3, 64, 64, 64)
    [launch] = (each for each in cpu.inspect(m, "--noTF32") if each["candidates"])
    assert "exact" in launch["whyInFloats"]
