"""Maps, views, reductions and norms whose sizes are formulas: one kernel is right at every size."""

import random

import numpy as np
import pytest
from harness import Model, made, serialized
from many_shapes import assert_right_in_a_row, feeds_at, varying

from bench.server import serve

CHANNELS, END = 8, 1 << 30


def size_of(model, x, axis):
    return model.node("Shape", x, start=axis, end=axis + 1)


def ramp(*shape):
    return np.linspace(0.5, 1.5, np.prod(shape), dtype=np.float32).reshape(shape)


def swapped(model, x):
    return model.node("Transpose", x, perm=[0, 2, 1])


def broadcasts(model, x):
    first = model.node("Slice", x, [0], [1], [1])
    return model.node("Add", model.node("Mul", x, ramp(CHANNELS, 1)), first)


def size_as_a_number(model, x):
    return model.node("Div", x, model.node("Cast", size_of(model, x, 2), to=1))


def transpose_into_ragged_rows(model, x):
    return swapped(model, model.node("Reshape", x, [0, -1, CHANNELS]))


def skew(model, x):
    """As relative positions are made absolute: a pad, a reshape across the rows, and a slice."""
    longer = model.node("Reshape", model.node("Pad", x, [0, 1], None, [2]), [0, -1])
    rows = model.node("Slice", longer, [CHANNELS], [END], [1])
    return model.node("Reshape", rows, model.node("Shape", x))


def join_with_reverse(model, x):
    return model.node("Concat", model.node("Slice", x, [-1], [-END], [2], [-1]), x, axis=2)


def last_of_each_row(model, x):
    return model.node("Gather", x, [-1, 0], axis=2)


def softmax_of_ragged_rows(model, x):
    return model.node("Softmax", x)


def softmax_of_skewed_rows(model, x):
    return model.node("Softmax", skew(model, x))


def norm_of_two_axes(model, x):
    return model.node("Sub", x, model.node("ReduceMean", x, [1, 2]))


def norm_of_fixed_rows(model, x):
    rows = model.node("Reshape", model.node("Tile", x, [1, 1, 48]), [0, -1, 48 * CHANNELS])
    return model.node("LayerNormalization", rows, ramp(48 * CHANNELS))


def sums_along_rows(model, x):
    return model.node("ReduceMean", x, [2])


def sums_across_rows(model, x):
    return model.node("ReduceMax", x, [0])


def window(model, x):
    return model.node("MaxPool", x, kernel_shape=[3], strides=[2], pads=[2, 2])


CASES = [broadcasts, size_as_a_number, swapped, transpose_into_ragged_rows, skew]
CASES += [join_with_reverse, last_of_each_row, softmax_of_ragged_rows, softmax_of_skewed_rows]
CASES += [norm_of_two_axes, norm_of_fixed_rows, sums_along_rows, sums_across_rows, window]


def model_of(*cases):
    model = Model()
    x = varying(model, "batch", CHANNELS, "length")
    model.output(*[case(model, x) for case in cases])
    return model


def test_values(gpu):
    model = model_of(*CASES)
    lengths = [2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 32, 33, 64, 67, 128, 257]
    # The first shape is planned with plain numbers, and an empty one compiles nothing.
    feeds = feeds_at(model, batch=[0] + [2, 3, 4, 5] * 4, length=[1, *lengths])
    plans = assert_right_in_a_row(gpu, model, feeds)
    assert not plans.pins and not plans.guards


@pytest.mark.parametrize("case", CASES)
def test_one_kernel_serves_every_bucket(idle, tmp_path, case):
    path, rng = tmp_path / "model.onnx", random.Random(0)
    path.write_bytes(serialized(model_of(case)))
    shapes = [(2, 20), (3, 30)]
    shapes += [(rng.randint(2, 2**i), rng.randint(9, 2**j)) for i in (2, 6) for j in range(4, 11)]
    runs = [("run", {"batch": batch, "length": length}) for batch, length in shapes]
    _, second, *others = serve(made("build/serving"), path, runs, **idle.environment)
    assert second.compiled and others[-1].compiled == second.compiled
