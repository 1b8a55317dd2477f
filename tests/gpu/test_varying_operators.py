"""The common operators where sizes vary: one plan serves a whole bucket, and is right for it."""

import numpy as np
import pytest
from harness import Model
from many_shapes import assert_right_in_a_row, feeds_at, outcomes_in_a_row, plans_in, varying
from onnx import TensorProto, numpy_helper

END = np.iinfo(np.int64).max
FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64


class Picture(Model):
    """`x` is n x 2 x h x w. Sizes are lists of one int64, as exporters compute them."""

    def __init__(self):
        super().__init__()
        self.x = varying(self, "n", 2, "h", "w")
        self.n, _, self.h, self.w = (
            self.node("Shape", self.x, start=i, end=i + 1) for i in range(4)
        )

    def of_x(self, operator, *inputs, **attributes):
        return self.node(operator, self.x, *inputs, **attributes)

    def join(self, *sizes):
        return self.node("Concat", *sizes, axis=0)

    def scalar(self, size, to=INT64):
        return self.node("Cast", self.node("Squeeze", size), to=to)

    def weights(self, *shape):
        return np.random.default_rng(0).standard_normal(shape, np.float32)


def shapes(m):
    yield m.node("Reshape", m.of_x("Transpose", perm=[0, 3, 1, 2]), m.join([0, -1], m.h))
    yield m.of_x("Flatten", axis=3)
    yield m.of_x("Tile", m.join([1, 1, 2], m.n))
    yield m.node("Expand", m.node("Unsqueeze", m.x, [2]), m.join(m.n, [1], m.w, [1, 1]))
    yield m.node("DepthToSpace", m.of_x("Tile", [1, 2, 1, 1]), blocksize=2)


def slices(m):
    yield m.of_x("Slice", [1, -5], [END, -1], [2, 3], [2, 1])
    yield m.of_x("Slice", [-1, 19], [-END, 2], [2, 3], [-3, -1])
    yield m.of_x("Slice", m.node("Div", m.h, [4]), m.node("Add", m.w, [9]), [2])
    yield from m.of_x("Split", axis=3, num_outputs=3, outputs=3)
    yield m.of_x("Gather", m.scalar(m.node("Div", m.h, [2])), axis=2)
    yield m.node("Concat", m.x, m.of_x("Gather", [-1], axis=3), axis=3)


def pads(m):
    to_multiple = m.node("Mod", m.node("Neg", m.h), [8])
    for mode in "constant", "edge", "reflect", "wrap":
        yield m.of_x("Pad", m.join([3, -1], to_multiple, m.n), None, [2, 3], mode=mode)
    yield m.of_x("CenterCropPad", [23, 6], axes=[2, 3])


def generators(m):
    yield m.node("Range", m.scalar(m.n), m.scalar(m.h), 3)
    yield m.node("Range", m.scalar(m.w, FLOAT), np.float32(0), np.float32(-1))
    sevens = numpy_helper.from_array(np.int64([7]))
    yield m.node("Mul", m.node("ConstantOfShape", m.join(m.w, m.n), value=sevens), m.of_x("Size"))
    yield m.of_x("Trilu", m.scalar(m.node("Sub", m.w, m.h)), upper=0)
    yield m.node("EyeLike", m.of_x("Flatten", axis=3), k=1)
    yield m.node("OneHot", [0, -1, 5], m.w, np.float32([0, 1]))


def indices(m):
    peaks = m.of_x("ArgMax", axis=2)
    yield m.of_x("GatherElements", peaks, axis=2)
    yield m.of_x("ScatterElements", peaks, m.of_x("ReduceMean", [2]), axis=2)
    yield m.of_x("GatherND", [[-1, 1, -1], [0, 0, 0]])


def statistics(m):
    scale, shift = m.weights(2, 2)
    yield m.of_x("GlobalAveragePool")
    yield m.of_x("InstanceNormalization", scale, shift)
    yield m.of_x("LayerNormalization", np.float32([2]), axis=2)
    yield m.of_x("Softmax")
    yield m.node("LRN", m.of_x("Transpose", perm=[0, 2, 1, 3]), size=5, alpha=1.0)
    yield m.of_x("CumSum", 3, reverse=1, exclusive=1)


def products(m):
    gram = m.node("MatMul", m.x, m.of_x("Transpose", perm=[0, 1, 3, 2]))
    yield m.node("Einsum", gram, equation="ncii->ni")
    yield m.node("MatMul", m.node("ReduceSum", gram, [0]), m.x)


def windows(m):
    taps = m.weights(2, 2, 3, 3)
    yield m.of_x("Conv", taps, strides=[2, 3], auto_pad="SAME_LOWER")
    yield m.of_x("ConvTranspose", taps, strides=[2, 1], auto_pad="SAME_UPPER")
    yield from m.of_x("MaxPool", kernel_shape=[2, 2], strides=[2, 2], outputs=2)
    rounding = {"kernel_shape": [2, 3], "strides": [3, 2], "pads": [1] * 4, "ceil_mode": 1}
    yield m.of_x("AveragePool", **rounding)
    yield m.of_x("AveragePool", kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_UPPER")
    yield m.of_x("LpPool", kernel_shape=[1, 81], pads=[0, 40, 0, 40])


def resizing(m):
    def by(*scales, **attributes):
        return m.of_x("Resize", None, np.float32(scales), axes=[2, 3], **attributes)

    def to(*sizes, **attributes):
        return m.of_x("Resize", None, None, m.join(*sizes), axes=[2, 3], **attributes)

    yield by(2, 1.5)
    yield by(1.3, 1 / 3, mode="linear", coordinate_transformation_mode="half_pixel_symmetric")
    yield to(m.node("Mul", m.h, [3]), m.node("Mul", m.w, m.n))
    yield to([7], m.w, mode="linear", coordinate_transformation_mode="align_corners")
    yield to([5, 7], mode="linear", antialias=1, keep_aspect_ratio_policy="not_smaller")


FAMILIES = [shapes, slices, pads, generators, indices, statistics, products, windows, resizing]


def model_of(family):
    model = Picture()
    model.output(*family(model))
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_one_plan_serves_a_bucket(idle, family):
    model = model_of(family)
    heights, widths = [17, 32, 24, 23, 19, 30, 29], [20, 17, 24, 32, 31, 23, 18]
    feeds = feeds_at(model, n=[2, 3, 4, 2, 3, 4, 2], h=heights, w=widths)
    outcomes = outcomes_in_a_row(idle, model, feeds, tuning=False)
    assert all(isinstance(outcome, dict) for outcome in outcomes), outcomes
    plans = plans_in(idle.log)
    assert not plans.pins and not plans.guards
    assert len(plans.domains) == 2  # the first shape has a plan of its own


@pytest.mark.parametrize("family", FAMILIES)
def test_results_are_right_at_every_size(gpu, family):
    model = model_of(family)
    sizes = [(2, 9, 10), (3, 16, 9), (4, 13, 16), (2, 12, 12), (2, 11, 13), (3, 5, 7), (2, 7, 7)]
    sizes += [(2, 8, 5), (2, 2, 3), (2, 4, 2), (2, 3, 4), (2, 1, 6), (0, 9, 9), (2, 0, 9)]
    batches, heights, widths = map(list, zip(*sizes, strict=True))
    plans = assert_right_in_a_row(gpu, model, feeds_at(model, n=batches, h=heights, w=widths))
    assert not plans.pins


@pytest.mark.parametrize("spelling", ["scales", "sizes", "float sizes"])
def test_doubling_any_picture_still_merges_into_the_next_convolution(idle, spelling):
    model = Picture()
    sides = model.join(model.h, model.w)
    floats = model.node("Mul", model.node("Cast", sides, to=FLOAT), np.float32(2))
    target = {
        "scales": [np.float32([2, 2])],
        "sizes": [None, model.node("Mul", sides, [2])],
        "float sizes": [None, model.node("Cast", model.node("Floor", floats), to=INT64)],
    }[spelling]
    features = model.of_x("Conv", model.weights(64, 2, 1, 1))
    doubled = model.node("Resize", features, None, *target, axes=[2, 3])
    model.output(model.node("Conv", doubled, model.weights(64, 64, 3, 3), pads=[1] * 4))
    feeds = feeds_at(model, n=[1] * 3, h=[200, 256, 131], w=[200, 129, 250])
    outcomes_in_a_row(idle, model, feeds, tuning=False, precision="fp16")
    plans = plans_in(idle.log)
    fixed, symbolic = (domain.split(": ")[1] for domain in plans.domains)
    assert symbolic == fixed and not plans.guards
