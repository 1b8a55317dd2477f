"""A convolution that adds up the moments for the image norm after it."""

import numpy as np
import pytest
from byte_products import as_architecture
from harness import Model, assert_close, oracle, real_gpu, stage
from passes.test_passes import filters, noise

# The result must be a good part of L2, of which the emulator has little.
SIDE = 256 if real_gpu() else 16


def normed(shape, kernel, groups, has_residual):
    """Means differ from image to image and from channel to channel, and so do spreads.
    Two channels are flat, and far from 0."""
    model, spatial = Model(), len(shape) - 2
    ones = [1] * spatial
    x = noise(*shape) * np.float32([1, 3]).reshape(2, 1, *ones) + noise(*shape[:2], *ones)
    weights, pads = filters(64, shape[1], *[kernel] * spatial), [kernel // 2] * 2 * spatial
    bias = 4 * noise(64)
    weights[:2], bias[:2] = 0, 30.137
    y = model.node("Conv", model.input(x), weights, bias, pads=pads, name="measured")
    if has_residual:
        y = model.node("Add", y, model.input(noise(2, 64, *shape[2:])))
    grouped = model.node("Reshape", y, [2, groups, -1])
    y = model.node("InstanceNormalization", grouped, noise(groups), noise(groups))
    y = model.node("Reshape", y, [2, 64, *shape[2:]])
    model.output(model.node("Conv", y, filters(8, 64, *ones)))
    return model


@pytest.mark.parametrize(
    ("loader", "shape", "kernel", "groups", "has_residual"),
    [
        ("planes.halo", [2, 16, 3, SIDE, SIDE], 3, 32, False),
        ("im2col", [2, 16, SIDE, 2 * SIDE], 1, 16, True),
    ],
)
def test_values(gpu, tmp_path, loader, shape, kernel, groups, has_residual):
    gpu, model = as_architecture(gpu, "sm_90"), normed(shape, kernel, groups, has_residual)
    family, report = f"wgmma.moments.{loader}", tmp_path / "launches.json"
    flags = "--fp16", "--noTuning", f"--tactic=measured:{family}"
    assert_close(gpu.run(model, *flags), oracle(model), 1e-2, 1e-2)
    once = "--duration=0", "--warmUp=0", "--iterations=1", f"--exportLayerInfo={report}"
    gpu.execute(gpu.program, "bench", *stage(model, None, tmp_path), *flags, *once)
    assert family in report.read_text()
