"""Convolutions of volumes whose kernels find each tap in its own plane, with no stacked copy."""

import dataclasses

import pytest
from gpu.test_convolution import Case, bundle, force_each_variant
from harness import Model, real_gpu
from many_shapes import assert_right_in_a_row, feeds_at, varying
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


def as_card(gpu, architecture):
    variables = {"FASTINFER_AS_ARCH": architecture, "EMULATOR_CAPABILITY": "90"}
    return dataclasses.replace(
        gpu, architecture=architecture, environment=gpu.environment | variables
    )


@pytest.mark.parametrize(
    ("architecture", "family", "cases"),
    [
        ("sm_86", "mma.halo", SMOOTH),
        ("sm_120", "mma.halo", SMOOTH),
        ("sm_90", "wgmma.halo", SMOOTH),
        ("sm_90", "wgmma.im2col", STRIDED),
    ],
)
def test_values(cpu, gpu, architecture, family, cases):
    if gpu.is_real and gpu.architecture != "sm_90":
        pytest.skip("needs a Hopper GPU")
    cases = cases + LARGE * gpu.is_real
    expected = dataclasses.replace(cpu, program=gpu.program).run(bundle(cases))
    variants = 16 if real_gpu() else 2
    force_each_variant(as_card(gpu, architecture), family, "fp16", cases, expected, variants)


def two_layers(model, x):
    for inputs in 8, 32:
        x = model.node("Conv", x, filters(32, inputs, 3, 3, 3), pads=[1] * 6)
    model.output(x)
    return model


@pytest.mark.parametrize("architecture", ["sm_75", "sm_86", "sm_90", "sm_120"])
def test_only_the_input_is_copied(cpu, architecture):
    model = Model()
    two_layers(model, model.input(noise(1, 8, 32, 48, 48)))
    assert len(cpu.inspect(model, "--fp16", architecture=architecture)) == 3


def test_sizes_may_vary(gpu):
    model = Model()
    two_layers(model, varying(model, "n", 8, "planes", 16, 16))
    feeds = feeds_at(model, n=[2, 1, 2], planes=[3, 2, 4])
    assert not assert_right_in_a_row(gpu, model, feeds, 4e-3, precision="fp16").pins
