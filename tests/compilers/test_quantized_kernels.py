"""The kernels for 8-bit operands and packed weights that hold the most spill nothing."""

import numpy as np
import pytest
from byte_products import E4M3, E5M2, Products
from compilers.test_kernels import check_compiles, nvrtc
from passes.test_rounded_scores import FUSED, RoundedScores
from passes.test_rounded_softmax import HIGHEST, RoundedSoftmax

__all__ = ["nvrtc"]


def check_forced(nvrtc, cpu, model, tactic, architecture, *flags):
    launches = cpu.inspect(model, f"--tactic={tactic}", *flags, architecture=architecture)
    [launch] = (each for each in launches if each["candidates"])
    assert launch["tactic"].startswith(tactic)
    check_compiles(nvrtc, launch, architecture)


@pytest.mark.parametrize(
    ("architecture", "tactic", "left", "right"),
    [
        ("sm_75", "mma.128x128", np.uint8, np.int8),
        ("sm_120", "mma.128x128", E4M3, E5M2),
        ("sm_90a", "wgmma.im2col.128x256x128.g2.o1", np.uint8, np.int8),
        ("sm_90a", "wgmma.im2col.64x128x128.g1.o2", np.int8, np.int8),
        ("sm_90a", "wgmma.im2col.128x128x128.g2.o1.split2", E5M2, E4M3),
    ],
)
def test_a_requantized_product_with_a_residual(nvrtc, cpu, architecture, tactic, left, right):
    m, scale = Products(), np.float32(0.5)
    x, residual = (
        m.node("DequantizeLinear", m.input(m.levels(left, 256, width)), scale)
        for width in (1024, 256)
    )
    channels = np.linspace(1, 2, 256, dtype=np.float32)
    y = m.node("MatMul", x, m.node("DequantizeLinear", m.levels(right, 1024, 256), channels))
    y = m.node("Add", m.node("Add", y, channels), residual)
    m.output(m.node("QuantizeLinear", y, scale, np.zeros((), left)))
    check_forced(nvrtc, cpu, m, tactic, architecture, "--fp16")


def test_attention_whose_scores_saturate(nvrtc, cpu):
    check_forced(nvrtc, cpu, RoundedScores(FUSED["swin"]), "attention.wgmma", "sm_90a", "--fp16")


@pytest.mark.parametrize(
    ("architecture", "tactic", "width"),
    [("sm_90a", "attention.wgmma", 64), ("sm_75", "attention.mma", 256)],
)
def test_attention_whose_softmax_saturates(nvrtc, cpu, architecture, tactic, width):
    model = RoundedSoftmax(HIGHEST, width=width, has_sinks=True)
    check_forced(nvrtc, cpu, model, tactic, architecture, "--fp16")


@pytest.mark.parametrize(
    ("architecture", "tactic", "rows", "precision", "form"),
    [
        ("sm_90a", "packed.wgmma.128x256", 512, "--fp16", {"zeros": np.uint8}),
        ("sm_90a", "packed.wgmma.256x128", 512, "--bf16", {"bits": 8}),
        ("sm_90a", "packed.wgmma.64x64.split2", 512, "--verbose", {}),
        ("sm_80", "packed.mma.128x256", 512, "--fp16", {"zeros": np.uint8}),
        ("sm_120", "packed.mma.64x256", 512, "--verbose", {}),
        ("sm_90a", "gemv.32x8", 1, "--fp16", {"zeros": np.uint8, "block": 16}),
        ("sm_75", "gemv.16x8", 16, "--fp16", {}),
        ("sm_86", "gemv.8x8", 4, "--noTF32", {}),
    ],
)
def test_packed_weights(nvrtc, cpu, architecture, tactic, rows, precision, form):
    m = Products()
    m.packed("y", rows, 4096, 64, **form)
    m.outputs = [m.node("Add", "y", m.input(np.ones((rows, 64), np.float32)))]
    check_forced(nvrtc, cpu, m, tactic, architecture, precision)


@pytest.mark.parametrize(
    ("architecture", "tactic"),
    [("sm_90a", "packed.wgmma.256x128"), ("sm_80", "packed.mma.128x256")],
)
def test_packed_filters(nvrtc, cpu, architecture, tactic):
    m = Products()
    m.packed_conv("y", (1, 100, 20, 20), 64, (3, 3), pads=[1] * 4)
    m.outputs = [m.node("Add", "y", m.input(np.ones((1, 64, 20, 20), np.float32)))]
    check_forced(nvrtc, cpu, m, tactic, architecture, "--fp16")
