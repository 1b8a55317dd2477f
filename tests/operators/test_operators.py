"""Each family of operators against ONNX Runtime. A family's cases share a model, for speed."""

import itertools
import zlib

import numpy as np
import pytest
from harness import Model, assert_close, oracle
from onnx import TensorProto

f32 = np.float32
INT64 = np.iinfo(np.int64)
FAMILIES = []


class Cases(Model):
    def __init__(self, opset, seed):
        super().__init__(opset)
        self.random = np.random.default_rng(seed)

    def normal(self, *shape, dtype=f32):
        return self.random.standard_normal(shape).astype(dtype)

    def x(self, *shape, dtype=f32):
        return self.input(self.normal(*shape, dtype=dtype))

    def integers(self, low, high, *shape, dtype=np.int64):
        return self.input(self.random.integers(low, high, shape).astype(dtype))

    def add(self, operator, *inputs, **attributes):
        results = self.node(operator, *inputs, **attributes)
        self.output(*([results] if isinstance(results, str) else results))


def family(*opsets, rtol=1e-4, atol=1e-5):
    def register(build):
        for opset in opsets:
            FAMILIES.append(pytest.param(build, opset, rtol, atol, id=f"{build.__name__}-{opset}"))

    return register


# ---- Element by element ----


@family(21)
def unary(m):
    x = m.input(np.append(m.normal(25) * 3, f32([0, 0.5, 1.5, -2.5, 1e-6, np.nan])))
    for operator in ["Abs", "Neg", "Floor", "Ceil", "Round", "Exp", "Sin", "Cos", "Tan", "Tanh"]:
        m.add(operator, x)
    for operator in ["Sqrt", "Log", "Erf", "Reciprocal", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"]:
        m.add(operator, x)
    special = m.input(f32([np.inf, -np.inf, np.nan, 0, -1, 3e38]))
    m.add("IsNaN", special)
    m.add("Asinh", special)
    for negative, positive in [(0, 1), (1, 0), (1, 1)]:
        m.add("IsInf", special, detect_negative=negative, detect_positive=positive)
    for values in [m.x(9), m.integers(-3, 3, 9), m.integers(0, 3, 9, dtype=np.uint8)]:
        m.add("Sign", values)


@family(22)
def activations(m):
    x = m.input(np.append(m.normal(2, 3, 5) * 3, f32([0, 100, -100] * 2).reshape(2, 3, 1), axis=2))
    for operator in ["Relu", "Sigmoid", "Softplus", "Softsign", "Mish", "HardSwish", "Gelu"]:
        m.add(operator, x)
    for operator in ["LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid", "ThresholdedRelu"]:
        m.add(operator, x)
        m.add(operator, x, alpha=0.3)
    m.add("Gelu", x, approximate="tanh")
    m.add("Shrink", x, bias=0.25, lambd=1.5)
    m.add("PRelu", x, m.normal(3, 1))
    m.add("Clip", x, f32(-1), f32(2))
    m.add("Clip", x, None, m.input(f32(0.5)))
    m.add("Clip", x, f32(2), f32(1))


@family(21)
def broadcasts(m):
    for left, right in [((2, 3, 4), (4,)), ((3, 1), (2, 1, 5)), ((), (2, 3)), ((2, 0, 3), (1, 3))]:
        a, b = m.x(*left), m.x(*right)
        for operator in ["Add", "Sub", "Mul", "Div", "Less", "GreaterOrEqual"]:
            m.add(operator, a, b)
        m.add("Where", m.node("Greater", a, b), a, b)
    three = m.x(2, 3), m.x(3), m.x(2, 1)
    for operator in ["Sum", "Mean", "Min", "Max"]:
        m.add(operator, *three)
    m.add("Max", m.input(f32([np.nan, 1, 2])), m.input(f32([0, np.nan, 3])))


@family(21)
def integers(m):
    for dtype in [np.int32, np.int64, np.uint32]:
        low = 0 if dtype == np.uint32 else -40
        a, b = (
            m.integers(low, 40, 4, 5, dtype=dtype),
            m.input(np.array([3, -7, 1, 40, -2]).astype(dtype)),
        )
        for operator in ["Add", "Sub", "Mul", "Div", "Mod", "Min", "Equal", "LessOrEqual"]:
            m.add(operator, a, b)
        m.add(
            "BitwiseXor",
            m.node("BitwiseAnd", a, b),
            m.node("BitwiseNot", m.node("BitwiseOr", a, b)),
        )
    m.add("Mod", m.integers(-40, 40, 20), [-7], fmod=1)
    m.add("Mod", m.x(20), f32(0.3), fmod=1)
    m.add("Add", m.integers(200, 256, 9, dtype=np.uint8), np.uint8(100))
    p, q = m.integers(0, 2, 4, 4, dtype=bool), m.integers(0, 2, 4, dtype=bool)
    for operator in ["And", "Or", "Xor", "Equal"]:
        m.add(operator, m.node("Not", p), q)


@family(21)
def powers(m):
    positive = m.input(np.abs(m.normal(3, 4)) + f32(0.1))
    for exponent in [2, 3, 0.5, -0.5, -1, 1, 0, 1.7]:
        m.add("Pow", positive, f32(exponent))
    m.add("Pow", positive, m.x(4))
    m.add("Pow", m.x(4), np.full((1, 1, 1), 2, f32))
    m.add("Pow", m.x(4), m.node("Cast", np.int64(3), to=TensorProto.FLOAT))
    m.add("Pow", m.x(9), m.integers(-2, 5, 9))
    m.add("Pow", m.integers(-9, 9, 20), m.integers(0, 9, 20))
    m.add("Pow", m.integers(1, 90, 20, dtype=np.int32), f32(0.5))


@family(21, rtol=0, atol=0)
def casts(m):
    types = ["FLOAT", "FLOAT16", "DOUBLE", "INT64", "INT32", "INT8", "UINT16", "BOOL"]
    for source in [
        m.input(np.abs(m.normal(9)) * 40),
        m.integers(-300, 300, 9),
        m.integers(0, 2, 9, dtype=bool),
    ]:
        for name in types:
            m.add("Cast", source, to=getattr(TensorProto, name))
    m.add("Cast", m.node("Cast", m.x(9), to=TensorProto.BFLOAT16), to=TensorProto.FLOAT)
    m.add("CastLike", m.x(9), np.float16(0))
    for dtype in (np.float32, np.float64):
        m.add("Cast", m.input(dtype([0, 2.5, 5e9, 2**63, 1e19])), to=TensorProto.UINT64)


# ---- Reductions and norms ----


@family(11, 20)
def reductions(m):
    def reduce(operator, x, axes, **attributes):
        if m.opset >= 18:
            m.add(operator, x, axes, **attributes)
        else:
            m.add(operator, x, axes=axes, **attributes)

    x = m.input(np.abs(m.normal(2, 3, 4, 5)) + f32(0.2))
    choices = itertools.cycle([[1], [-1], [0, 2], [2, 3], None, [3, 0, 1], [0]])
    for name in [
        "Sum",
        "Mean",
        "Min",
        "Max",
        "Prod",
        "SumSquare",
        "L1",
        "L2",
        "LogSum",
        "LogSumExp",
    ]:
        for keepdims in [0, 1]:
            reduce(f"Reduce{name}", x, next(choices), keepdims=keepdims)
    for name in ["Sum", "Mean", "Max", "L1"]:
        reduce(f"Reduce{name}", m.integers(-50, 50, 3, 7, dtype=np.int32), [1])
    reduce("ReduceLogSumExp", m.input(m.normal(3, 9) * 200), [1])
    reduce("ReduceSum", m.x(3, 0, 2), [1])
    reduce("ReduceMean", m.x(2, 3000), [1])
    if m.opset >= 18:
        m.add("ReduceSum", x, noop_with_empty_axes=1)
        m.add("ReduceMax", m.integers(0, 2, 5, 2, dtype=bool), [1])


@family(12, 13)
def extremes(m):
    ties, x = m.integers(0, 3, 3, 4, 6, dtype=f32), m.input(m.normal(2, 3, 7) * 40)
    for operator, last in itertools.product(["ArgMax", "ArgMin"], [0, 1]):
        m.add(operator, ties, axis=-1 - last, keepdims=last, select_last_index=last)
    m.add("ArgMax", m.integers(-9, 9, 5, 4, dtype=np.int32))
    for operator in ["Softmax", "LogSoftmax", "Hardmax"]:
        m.add(operator, x)
        m.add(operator, x, axis=1)
    m.add("Softmax", m.input(f32([[0, -np.inf, 1]])))


@family(23)
def norms(m):
    for shape in [(2, 6, 5), (2, 6, 4, 3)]:
        x, scale, bias = m.input(m.normal(*shape) + 3), m.normal(6), m.normal(6)
        m.add("BatchNormalization", x, scale, bias, m.normal(6), m.normal(6) ** 2, epsilon=0.01)
        m.add("InstanceNormalization", x, scale, bias)
        m.add("GroupNormalization", x, scale, bias, num_groups=3)
        m.add("LayerNormalization", x, m.normal(shape[-1]))
        m.add(
            "LayerNormalization", x, m.normal(*shape[1:]), m.normal(*shape[1:]), axis=1, outputs=3
        )
        m.add("RMSNormalization", x, m.normal(*shape[2:]), axis=2, epsilon=0.1)
    m.add("MeanVarianceNormalization", m.x(3, 2, 4, 4))
    m.add("LRN", m.x(2, 7, 3, 3), size=5, alpha=0.3, beta=0.6, bias=2.0)
    m.add("LRN", m.x(1, 4, 3, 3), size=3)
    for p in [1, 2]:
        m.add("LpNormalization", m.input(m.normal(3, 4) * f32([[1], [0], [1]])), p=p)
    m.add("BatchNormalization", m.x(4, 3), m.x(3), m.x(3), m.x(3), m.input(f32([1, 2, 3])))


@family(21, rtol=2e-3, atol=2e-3)
def half_statistics(m):
    """The squares of these numbers, and their sums, overflow float16."""
    x = m.input((m.normal(2, 4, 300) * 300 + 900).astype(np.float16))
    m.add("ReduceMean", x, [2])
    m.add("ReduceL2", x, [1])
    m.add("InstanceNormalization", x, np.ones(4, np.float16), np.zeros(4, np.float16))
    m.add("LayerNormalization", x, np.ones(300, np.float16))
    m.add("GlobalAveragePool", x)
    m.add("AveragePool", x, kernel_shape=[100], strides=[100])
    m.add("Softmax", x)


# ---- Products and windows ----


@family(21)
def products(m):
    for left, right in [
        ((3, 4), (4, 5)),
        ((2, 3, 4), (4, 5)),
        ((3, 4), (2, 4, 5)),
        ((2, 1, 3, 4), (3, 4, 2)),
        ((2, 3, 4), (1, 1, 4, 5)),
        ((4,), (2, 4, 5)),
        ((2, 3, 4), (4,)),
        ((4,), (4,)),
        ((3, 1), (1, 5)),
        ((3, 0), (0, 5)),
    ]:
        m.add("MatMul", m.x(*left), m.x(*right))
    m.add("MatMul", m.x(2, 3, 8), m.normal(8, 16))
    m.add("MatMul", m.x(3, 4, dtype=np.float64), m.x(4, 2, dtype=np.float64))
    m.add("MatMul", *(m.integers(-(2**30), 2**30, 3, 3, dtype=np.int32) for _ in range(2)))
    for flip_a, flip_b, bias in [(0, 0, (5,)), (0, 1, (3, 1)), (1, 0, ()), (1, 1, (3, 5))]:
        a, b = m.x(*(4, 3) if flip_a else (3, 4)), m.normal(*(5, 4) if flip_b else (4, 5))
        m.add("Gemm", a, b, m.normal(*bias), transA=flip_a, transB=flip_b, alpha=0.5, beta=2.0)
    m.add("Gemm", m.x(3, 4), m.x(4, 5))


@family(21)
def einsums(m):
    for equation, *shapes in [
        ("i , j -> i j", (3,), (4,)),
        ("bhqd,bhkd->bqhk", (2, 3, 4, 5), (2, 3, 6, 5)),
        ("kj,ji", (3, 4), (4, 2)),
        ("...ij,...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
        ("ab,bc,cd->da", (2, 3), (3, 4), (4, 5)),
        ("ijx,jky->k", (2, 3, 2), (3, 4, 2)),
        ("i...j->j...", (2, 3, 4, 5)),
        ("i,i", (5,), (5,)),
        ("ii", (4, 4)),
        ("iji,jk->ki", (3, 2, 3), (2, 4)),
        ("...iii->...i", (2, 3, 3, 3)),
    ]:
        m.add("Einsum", *(m.x(*shape) for shape in shapes), equation=equation)


@family(21)
def determinants(m):
    m.add("Det", m.x(2, 3, 4, 4))
    m.add("Det", m.x(1, 1))
    needs_pivots = [[0, 2, 1], [1e-20, 0, 3], [4, 1, 0]]
    singular = [[0, 1, 2], [0, 3, 4], [0, 5, 7]]
    m.add("Det", m.input(f32([needs_pivots, singular, np.eye(3)[::-1]])))


def random_window(m, spatial):
    def sizes(high):
        return m.random.integers(1, high + 1, spatial).tolist()

    taps = sizes(3)
    pads = [int(m.random.integers(size)) for size in taps * 2]
    extents = [size + 4 for size in sizes(4)]
    return extents, {"kernel_shape": taps, "strides": sizes(3), "dilations": sizes(2), "pads": pads}


@family(21)
def convolutions(m):
    for spatial, groups in [(1, 1), (1, 2), (2, 1), (2, 2), (2, 4), (3, 1), (3, 2)]:
        extents, window = random_window(m, spatial)
        filters = m.normal(8, 4 // groups, *window["kernel_shape"])
        m.add("Conv", m.x(2, 4, *extents), filters, m.normal(8), group=groups, **window)
    x = m.x(1, 3, 7, 6)
    for mode in ["SAME_UPPER", "SAME_LOWER", "VALID"]:
        m.add("Conv", x, m.normal(2, 3, 2, 3), auto_pad=mode, strides=[2, 2])
    m.add("Conv", x, m.x(2, 3, 1, 1), m.x(2), pads=[2, 0, 0, 3])


@family(21)
def transposed_convolutions(m):
    for spatial, groups in [(1, 1), (1, 2), (2, 1), (2, 2), (2, 4), (3, 2)]:
        extents, window = random_window(m, spatial)
        extra = [stride - 1 for stride in window["strides"]]
        x, filters = m.x(2, 4, *extents), m.normal(4, 2, *window["kernel_shape"])
        m.add(
            "ConvTranspose",
            x,
            filters,
            m.normal(2 * groups),
            group=groups,
            output_padding=extra,
            **window,
        )
    x, filters = m.x(1, 3, 4, 3), m.normal(3, 2, 3, 4)
    for mode in ["SAME_UPPER", "SAME_LOWER", "VALID"]:
        m.add("ConvTranspose", x, filters, auto_pad=mode, strides=[2, 3])
    for shape in [[8, 7], [10, 8]]:
        m.add("ConvTranspose", x, filters, output_shape=shape, strides=[2, 2])


@family(22)
def pools(m):
    for spatial, ceil_mode in itertools.product([1, 2, 3], [0, 1]):
        extents, window = random_window(m, spatial)
        x = m.x(2, 3, *extents)
        m.add("MaxPool", x, ceil_mode=ceil_mode, outputs=1 + ceil_mode, **window)
        m.add("LpPool", x, ceil_mode=ceil_mode, p=spatial, **window)
        for counted in [0, 1]:
            m.add("AveragePool", x, ceil_mode=ceil_mode, count_include_pad=counted, **window)
    x = m.x(1, 2, 7, 6)
    for operator, mode in itertools.product(
        ["MaxPool", "AveragePool"], ["SAME_UPPER", "SAME_LOWER"]
    ):
        m.add(operator, x, kernel_shape=[2, 3], strides=[2, 2], auto_pad=mode)
    m.add("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
    m.add("MaxPool", m.integers(-128, 0, 1, 2, 5, dtype=np.int8), kernel_shape=[3], pads=[1, 1])
    m.add("GlobalAveragePool", x)
    m.add("GlobalMaxPool", x)


@family(21)
def global_lp_pools(m):
    for p in [1, 2, 3]:
        m.add("GlobalLpPool", m.x(2, 3, 4, 5), p=p)


@family(21)
def windows_to_images(m):
    x, window = m.x(2, 2, 7, 5), {"kernel_shape": [2, 2], "strides": [2, 2]}
    peaks = m.node("MaxPool", x, outputs=2, **window)
    m.add("MaxUnpool", *peaks, m.node("Shape", x), **window)
    indices = m.input(m.random.permutation(14)[:8].reshape(1, 2, 4))
    m.add("MaxUnpool", m.x(1, 2, 4), indices, kernel_shape=[3], strides=[2], pads=[1, 1])
    m.add("MaxPool", m.x(2, 2, 3, 4, 5), kernel_shape=[2, 2, 2], storage_order=1, outputs=2)
    m.add("Col2Im", m.x(2, 3 * 15, 4 * 2), [7, 8], [3, 5], strides=[2, 3], pads=[1, 0, 1, 1])
    m.add("Col2Im", m.x(1, 2 * 6, 2 * 3), [8, 9], [3, 2], strides=[2, 3], dilations=[2, 1])


# ---- Moving elements ----


@family(21, rtol=0, atol=0)
def rearrangements(m):
    x = m.x(2, 1, 3, 4)
    for shape in [[6, 4], [0, -1, 2], [-1]]:
        m.add("Reshape", x, shape)
    m.add("Reshape", m.x(0, 3), [3, 0], allowzero=1)
    for axis in [0, 2, -1, 4]:
        m.add("Flatten", x, axis=axis)
    m.add("Squeeze", x)
    m.add("Squeeze", m.x(1, 3, 1), [-1])
    m.add("Unsqueeze", x, [-1, 0])
    m.add("Transpose", x)
    m.add("Transpose", x, perm=[2, 0, 3, 1])
    m.add("Expand", x, [2, 1, 5, 1, 4])
    m.add("Tile", x, [2, 3, 1, 2])
    m.add("Tile", x, [1, 0, 1, 1])
    m.add("Identity", x)
    m.add("Dropout", x, f32(0.5), np.bool_(False), outputs=2)
    for mode in ["DCR", "CRD"]:
        m.add("DepthToSpace", m.x(2, 12, 2, 3), blocksize=2, mode=mode)
    m.add("SpaceToDepth", m.x(2, 2, 6, 3), blocksize=3)


@family(21, rtol=0, atol=0)
def selections(m):
    x = m.x(4, 5, 6)
    m.add("Slice", x, [1, -4], [3, 100])
    m.add("Slice", x, [-1, 1], [INT64.min, INT64.max], [2, 0], [-2, 2])
    m.add("Slice", x, [100], [-100], [-2], [-1])
    m.add("Slice", x, [3], [1], [1])
    m.add("Slice", x, *np.int32([[4], [0], [2], [-100]]))
    m.add("Split", x, [1, 0, 4], axis=1, outputs=3)
    m.add("Split", x, axis=-2, num_outputs=2, outputs=2)
    m.add("Concat", x, m.x(4, 0, 6), m.normal(4, 2, 6), x, axis=-2)
    for indices in [np.int64(-2), [1], [[0, -1], [3, 3]], m.integers(-4, 4, 2, 3, dtype=np.int32)]:
        m.add("Gather", x, indices, axis=1)
    m.add("Gather", m.normal(9, 4), m.integers(0, 9, 2, 3))
    m.add("Gather", x, np.zeros(0, np.int64))
    m.add("GatherElements", x, m.integers(-5, 5, 4, 7, 6), axis=1)
    m.add("GatherElements", x, m.integers(0, 6, 1, 3, 2), axis=-1)
    for upper, k in [(1, 0), (0, -1), (1, 2), (0, 100)]:
        m.add("Trilu", x, np.int64(k), upper=upper)


@family(21, rtol=0, atol=0)
def padding(m):
    x = m.x(2, 4, 5)
    for mode in ["constant", "edge", "reflect", "wrap"]:
        m.add("Pad", x, [0, 1, 3, 1, 2, 0], mode=mode)
        m.add("Pad", x, [-1, 2], None, [-1], mode=mode)
    m.add("Pad", x, [1, 0, -2, 0, -1, 1], m.input(f32(7)))
    m.add("Pad", m.integers(0, 9, 3, dtype=np.uint8), [2, 1], np.uint8(255))
    m.add("CenterCropPad", x, [7, 2], axes=[1, 2])


@family(21, rtol=1e-6, atol=1e-6)
def generators(m):
    x = m.x(3, 4, 5)
    m.add("Shape", x)
    m.add("Shape", x, start=-2, end=100)
    m.add("Size", x)
    for name, value in [("float", 1.5), ("floats", [1.0, 2.0]), ("int", 3), ("ints", [4, 5])]:
        m.add("Constant", **{f"value_{name}": value})
    m.add("ConstantOfShape", m.node("Shape", x))
    for bounds in [
        np.int64([2, 11, 3]),
        np.int32([5, -4, -2]),
        np.int64([3, 3, 1]),
        f32([0.5, 2, 0.25]),
    ]:
        m.add("Range", *bounds)
    m.add("EyeLike", m.x(3, 5), k=1, dtype=TensorProto.INT32)
    m.add("OneHot", m.integers(-6, 6, 2, 3), np.int64(4), f32([-1, 2]), axis=1)


# ---- Resizing ----

TRANSFORMS = [
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@family(19, rtol=0, atol=0)
def nearest_resizes(m):
    x = m.x(1, 2, 14, 6)
    for transform, rounding in itertools.product(TRANSFORMS, ROUNDINGS):
        rule = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
        m.add("Resize", x, None, f32([1, 1, 2, 3]), **rule)
        m.add("Resize", x, None, f32([1, 1, 0.5, 1.7]), **rule)
        m.add("Resize", x, None, None, [1, 2, 21, 1], **rule)
    # In float32, these ties come out just below and just above the middle.
    for size, rounding in [(4, "round_prefer_ceil"), (76, "round_prefer_floor")]:
        rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        m.add("Resize", x, None, None, [1, 2, size, 6], **rule)
    m.add("Resize", x, None, f32([1, 1, 1, 1.1]))
    for policy in ["not_larger", "not_smaller"]:
        m.add("Resize", x, None, None, [9, 9], axes=[3, 2], keep_aspect_ratio_policy=policy)
    m.add("Resize", m.integers(0, 256, 1, 3, 3, 2, dtype=np.uint8), None, f32([1, 2, 2, 1]))


@family(19)
def smooth_resizes(m):
    x = m.x(1, 2, 5, 6)
    for transform in TRANSFORMS:
        rule = {"coordinate_transformation_mode": transform}
        m.add("Resize", x, None, f32([1, 1, 2, 0.6]), mode="linear", **rule)
        m.add("Resize", x, None, None, [1, 2, 1, 6], mode="linear", **rule)
        m.add("Resize", x, None, None, [1, 2, 5, 11], mode="cubic", **rule)
    m.add(
        "Resize", x, None, f32([1, 1, 1.5, 2]), mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5
    )
    m.add("Resize", m.x(1, 1, 3, 4, 2), None, f32([1, 1, 2, 2, 2]), mode="linear")


@family(19)
def antialiased_resizes(m):
    x = m.x(1, 2, 23, 9)
    for mode, outside in [("linear", 0), ("cubic", 1)]:
        rule = {"mode": mode, "antialias": 1, "exclude_outside": outside}
        m.add("Resize", x, None, None, [1, 2, 5, 13], **rule)
    m.add("Resize", x, None, f32([1, 1, 0.7, 0.6]), mode="linear", antialias=1)


@family(19)
def cropping_resizes(m):
    x, roi = m.x(1, 2, 7, 6), f32([0, 0, -0.21, 0.93, 1, 1, 0.8, 0.1])
    rule = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    for mode in ["nearest", "linear", "cubic"]:
        m.add("Resize", x, roi, None, [1, 2, 8, 4], mode=mode, **rule)
    m.add("Resize", x, m.input(roi), None, [1, 2, 1, 9], mode="linear", **rule)


@family(7, 9, 10)
def old_resizes(m):
    x = m.x(1, 2, 5, 4)
    for mode, scales in itertools.product(["nearest", "linear"], [[1, 1, 2, 3], [1, 1, 1.5, 1.3]]):
        if m.opset == 7:
            m.add("Upsample", x, scales=f32(scales).tolist(), mode=mode)
        else:
            m.add("Upsample" if m.opset == 9 else "Resize", x, f32(scales), mode=mode)
    if m.opset == 10:
        m.add("Resize", x, f32([1, 1, 0.7, 0.6]))


# ---- Sampling ----


@family(20)
def grid_samples(m):
    x, grid = m.x(2, 3, 5, 4), m.input(m.normal(2, 3, 7, 2) * f32(1.5))
    paddings = ["zeros", "border", "reflection"]
    for i, (mode, padding) in enumerate(
        itertools.product(["nearest", "linear", "cubic"], paddings)
    ):
        m.add("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=i % 2)
    grid = m.node("AffineGrid", m.x(2, 3, 4), [2, 2, 3, 2, 4])
    m.add("GridSample", m.x(2, 2, 3, 1, 4), m.output(grid), padding_mode="reflection")
    m.add("AffineGrid", m.x(2, 2, 3), [2, 1, 3, 4], align_corners=1)


@family(22)
def deformable_convolutions(m):
    x, offsets, mask = m.x(2, 6, 7, 5), m.x(2, 3 * 6 * 2, 3, 4), m.x(2, 3 * 6, 3, 4)
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    filters, bias = m.normal(4, 3, 3, 2), m.normal(4)
    m.add("DeformConv", x, filters, offsets, bias, mask, group=2, offset_group=3, **window)


def boxes(m):
    """For images of 9 by 13 at a scale of a half: ordinary, tiny, outside and far larger."""
    near = m.random.uniform(-4, 16, (8, 2))
    odd = [[3, 3, 3.1, 3.2], [60, 50, 70, 90], [-301, -203, 410, 333], [-3.3, 15, 30.2, 21]]
    return f32([*np.hstack([near, near + m.random.uniform(0, 20, (8, 2))]), *odd])


@family(10, 16)
def aligned_boxes(m):
    x, corners, images = m.x(2, 3, 9, 13), m.input(boxes(m)), m.integers(0, 2, 12)
    bins = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    if m.opset == 10:
        m.add("RoiAlign", x, corners, images, **bins)
        return
    for mode, ratio in itertools.product(["avg", "max"], [0, 2]):
        m.add("RoiAlign", x, corners, images, mode=mode, sampling_ratio=ratio, **bins)


@family(21, rtol=0, atol=0)
def pooled_boxes(m):
    rois = np.hstack([m.random.integers(0, 2, (12, 1)).astype(f32), boxes(m)])
    m.add("MaxRoiPool", m.x(2, 3, 9, 19), m.input(rois), pooled_shape=[2, 3], spatial_scale=0.5)


# ---- Sequence models and losses ----


@family(24)
def attentions(m):
    packed = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1}
    q, k, v = m.x(2, 5, 32), m.x(2, 5, 16), m.x(2, 5, 16)
    m.add("Attention", q, k, v, **packed)
    padding = m.input(np.tile(np.arange(8) != [[[[2]]], [[[6]]]], (1, 1, 5, 1)))
    past = m.x(2, 2, 3, 8), m.x(2, 2, 3, 8)
    m.add("Attention", q, k, v, padding, *past, outputs=3, **packed)
    step = m.x(2, 1, 32), m.x(2, 1, 16), m.x(2, 1, 16)
    m.add("Attention", *step, m.x(2, 4, 1, 4), *past, outputs=3, **packed)
    cache = m.node("TensorScatter", m.x(2, 9, 16), k, m.input([1, 4]), axis=1)
    m.add("Attention", q, m.output(cache), cache, None, None, None, m.input([6, 9]), **packed)
    m.add("Attention", q, k, v, softcap=1.5, **packed)


@family(23)
def rotary_embeddings(m):
    tables, positions = (m.normal(9, 2), m.normal(9, 2)), m.integers(0, 9, 2, 5)
    m.add("RotaryEmbedding", m.x(2, 3, 5, 4), *tables, positions)
    partial = {"num_heads": 3, "rotary_embedding_dim": 4, "interleaved": 1}
    m.add("RotaryEmbedding", m.x(2, 5, 18), *tables, positions, **partial)


@family(21)
def losses(m):
    x, labels = m.input(m.normal(3, 5, 4) * 30), m.integers(0, 5, 3, 4)
    m.add("SoftmaxCrossEntropyLoss", x, labels, np.abs(m.normal(5)), ignore_index=2, outputs=2)
    m.add("NegativeLogLikelihoodLoss", x, labels, reduction="none")


@family(7)
def norm_of_each_element(m):
    scale, bias, mean = (m.normal(3, 4) for _ in range(3))
    m.add("BatchNormalization", m.x(2, 3, 4), scale, bias, mean, m.normal(3, 4) ** 2, spatial=0)


@family(9)
def attributes_that_became_inputs(m):
    x = m.x(2, 1, 6)
    m.add("Slice", x, starts=[1], ends=[-1], axes=[2])
    m.add("Clip", x, min=-0.5, max=0.25)
    m.add("Pad", x, pads=[0, 1, 2, 1, 0, 0], value=3.0)
    m.add("Split", x, axis=2, split=[4, 2], outputs=2)
    m.add("Split", x, axis=2, outputs=3)
    m.add("Squeeze", x, axes=[1])
    m.add("Unsqueeze", x, axes=[0, 4])
    m.add("Dropout", x, ratio=0.2)


@family(9)
def ngrams(m):
    pool = {
        "pool_int64s": [0, 2, 0, 1, 2, 2, 1, 0, 0, 1, 2],
        "ngram_counts": [0, 2, 8],
        "ngram_indexes": [5, 0, 1, 2, 4, 3],
        "weights": [0.5, 2.0, 3.0, 0.25, 1.5, 4.0],
    }
    for x in [m.integers(0, 3, 4, 9), m.integers(0, 3, 2, dtype=np.int32)]:
        for mode, least, most, skip in [("TF", 1, 3, 0), ("IDF", 2, 2, 1), ("TFIDF", 1, 3, 9)]:
            lengths = {"min_gram_length": least, "max_gram_length": most}
            m.add("TfIdfVectorizer", x, mode=mode, max_skip_count=skip, **lengths, **pool)


@pytest.mark.parametrize(("build", "opset", "rtol", "atol"), FAMILIES)
def test_agrees_with_onnx_runtime(device, build, opset, rtol, atol):
    cases = Cases(opset, seed=zlib.crc32(build.__name__.encode()))
    build(cases)
    model = cases.proto()
    actual = device.run(model, "--noTF32", inputs=cases.feeds)
    assert_close(actual, oracle(model, cases.feeds), rtol, atol)


def test_padding_wider_than_its_axis(device):
    """ONNX defines these modes by numpy, and ONNX Runtime stops after one period."""
    model, x = Model(), np.arange(4, dtype=f32)
    expected = {
        model.output(model.node("Pad", model.input(x), [9, 7], mode=mode)): np.pad(x, (9, 7), mode)
        for mode in ["wrap", "reflect"]
    }
    assert_close(device.run(model), expected, rtol=0, atol=0)
