"""A convolution that adds up the moments for the image norm after it."""

from copy import deepcopy

import numpy as np
import onnx
import pytest
from byte_products import as_architecture
from harness import Model, assert_close, oracle, real_gpu, stage
from passes.test_passes import filters, noise

# The result must be a good part of L2, of which the emulator has little.
SIDE = 256 if real_gpu() else 16


def in_float64(model, x, scale, bias):
    """ONNX Runtime's own norm errs by a quarter on a large flat image."""
    x = model.node("Cast", x, to=onnx.TensorProto.DOUBLE)
    x = model.node("Sub", x, model.node("ReduceMean", x, [2]))
    variance = model.node("ReduceMean", model.node("Mul", x, x), [2])
    x = model.node("Div", x, model.node("Sqrt", model.node("Add", variance, np.float64(1e-5))))
    x = model.node("Cast", x, to=onnx.TensorProto.FLOAT)
    return model.node("Add", model.node("Mul", x, scale[:, None]), bias[:, None])


def normed(shape, kernel, groups, has_residual):
    """Means differ from image to image and from channel to channel, and so do spreads.
    Two channels are flat, and far from 0. Returns the model and what it should give."""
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
    scale, shift, last = noise(groups), noise(groups), filters(8, 64, *ones)
    twin = deepcopy(model)
    for each, y in [
        (model, model.node("InstanceNormalization", grouped, scale, shift)),
        (twin, in_float64(twin, grouped, scale, shift)),
    ]:
        each.output(each.node("Conv", each.node("Reshape", y, [2, 64, *shape[2:]]), last, name="y"))
    return model, oracle(twin)


@pytest.mark.parametrize(
    ("loader", "shape", "kernel", "groups", "has_residual"),
    [
        ("planes.halo", [2, 16, 3, SIDE, SIDE], 3, 32, False),
        ("im2col", [2, 16, SIDE, 2 * SIDE], 1, 16, True),
    ],
)
def test_values(gpu, tmp_path, loader, shape, kernel, groups, has_residual):
    gpu, (model, expected) = (
        as_architecture(gpu, "sm_90"),
        normed(shape, kernel, groups, has_residual),
    )
    family, report = f"wgmma.moments.{loader}", tmp_path / "launches.json"
    flags = "--fp16", "--noTuning", f"--tactic=measured:{family}"
    assert_close(gpu.run(model, *flags), expected, 1e-2, 1e-2)
    once = "--duration=0", "--warmUp=0", "--iterations=1", f"--exportLayerInfo={report}"
    gpu.execute(gpu.program, "bench", *stage(model, None, tmp_path), *flags, *once)
    assert family in report.read_text()
