"""Convolutions of volumes whose kernels find each tap in its own plane, with no stacked copy."""

import dataclasses

import pytest
from byte_products import as_architecture
from gpu.test_convolution import Case, bundle, force_each_variant
from harness import Model, assert_l2, oracle, real_gpu
from many_shapes import feeds_at, outcomes_in_a_row, varying
from passes.test_passes import filters, noise

ONES = [1, 1, 1]
# Planes end inside a tile, and taps fall between two volumes and past the ends.
SMOOTH = [
    Case("plain", 2, 32, 24, [3, 9, 10], [3, 3, 3], ONES, ONES, [1] * 6),
    Case("skipping", 2, 16, 16, [5, 4, 17], [2, 1, 3], [2, 1, 1], [3, 1, 1], [2, 0, 1, 3, 0, 1]),
]
STRIDED = [
    Case("strided", 2, 32, 16, [3, 17, 18], [3, 3, 3], [2, 2, 2], ONES, [1] * 6),
    Case("temporal", 1, 64, 32, [3, 9, 9], [3, 1, 1], ONES, ONES, [1, 0, 0] * 2),
]
LARGE = [
    Case("large", 2, 64, 64, [9, 24, 24], [3, 3, 3], ONES, ONES, [1] * 6),
    Case("deep", 1, 256, 128, [4, 16, 18], [3, 3, 3], ONES, ONES, [1] * 6),
]


@pytest.mark.parametrize(
    ("architecture", "family", "cases"),
    [
        ("sm_86", "planes.mma", SMOOTH),
        ("sm_90", "planes.wgmma.halo", SMOOTH),
        ("sm_90", "planes.wgmma.im2col", STRIDED),
    ],
)
def test_values(cpu, gpu, architecture, family, cases):
    gpu = as_architecture(gpu, architecture, "sm_90")
    cases = cases + LARGE * gpu.is_real
    expected = dataclasses.replace(cpu, program=gpu.program).run(bundle(cases))
    variants = 16 if real_gpu() else 2
    force_each_variant(gpu, family, "fp16", cases, expected, variants)


def two_layers(model, x):
    for inputs in 8, 32:
        x = model.node("Conv", x, filters(32, inputs, 3, 3, 3), pads=[1] * 6)
    model.output(x)
    return model


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_only_the_input_is_copied(cpu, architecture):
    model = Model()
    two_layers(model, model.input(noise(1, 8, 32, 48, 48)))
    assert len(cpu.inspect(model, "--fp16", "--tactic=planes", architecture=architecture)) == 3
    guessed = cpu.inspect(model, "--fp16", architecture=architecture)
    assert not any("planes" in launch["tactic"] for launch in guessed)


def test_sizes_may_vary(gpu, tmp_path):
    gpu, model, engine = as_architecture(gpu, "sm_90"), Model(), tmp_path / "model.engine"
    two_layers(model, varying(model, "n", 8, "planes", 16, 16))
    [name], feeds = model.feeds, feeds_at(model, n=[2, 3], planes=[3, 2])
    shapes = f"--minShapes={name}:2x8x2x16x16", f"--maxShapes={name}:3x8x4x16x16"
    flags = "--fp16", "--noTuning", "--tactic=planes"
    gpu.run(model, *flags, *shapes, f"--saveEngine={engine}", inputs=feeds[0])
    assert "planes" in gpu.inspect(engine)[-1]["tactic"]
    [actual] = outcomes_in_a_row(gpu, engine.read_bytes(), feeds[1:])
    assert_l2(actual, oracle(model, feeds[1]), 2e-3)
