"""Each tactic, forced, runs one model at many shapes in a row, and its plans serve whole buckets.

The emulator takes the commonest layers, since each costs it compilations. For all of them, set
FASTINFER_TEST_VARIANTS.
"""

import os

import numpy as np
import pytest
from gpu.test_attention import LOWEST, Attention
from gpu.test_convolution import require
from harness import Model, real_gpu, serialized
from many_shapes import assert_right_in_a_row, feeds_at, outcomes_in_a_row, plans_in, varying
from runtime.test_engines import Kind, Section, packed

IS_THOROUGH = bool(real_gpu() or os.environ.get("FASTINFER_TEST_VARIANTS"))
TOLERANCE = 8 * 2**-11


def forced(model, tactic, node=b"layer"):
    """An engine, which is how Python takes a rule. The log tells if the node cannot follow it."""
    rule = Section(Kind.RULE, 0, tactic.encode(), node)
    return packed([Section(Kind.MODEL, data=serialized(model)), rule])


def weights(*shape):
    scale = np.sqrt(np.prod(shape[1:]))
    return (np.random.default_rng(shape).standard_normal(shape) / scale).astype(np.float32)


def convolution(inputs, outputs, taps, operator="Conv", **attributes):
    model = Model()
    x = varying(model, "n", inputs, *("d", "h", "w")[-len(taps) :])
    groups = attributes.get("group", 1)
    channels = (outputs, inputs // groups) if operator == "Conv" else (inputs, outputs // groups)
    operands = x, weights(*channels, *taps), weights(outputs)
    model.output(model.node("Relu", model.node(operator, *operands, name="layer", **attributes)))
    return model


def projection(depth=24):
    model = Model()
    x, residual = varying(model, "n", "w", depth), varying(model, "n", "w", 40)
    y = model.node("MatMul", x, weights(40, depth).T, name="layer")
    model.output(model.node("Tanh", model.node("Add", y, residual)))
    return model


def pairs(batch):
    """Its depth and its columns vary too."""
    model = Model()
    a, b = varying(model, batch, "h", "w"), varying(model, batch, "w", "h")
    model.output(model.node("MatMul", a, b, name="layer"))
    return model


LAYERS = {
    "square": lambda: convolution(16, 24, [3, 3], pads=[1] * 4),
    "strided": lambda: convolution(32, 16, [3, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
    "projection": projection,
    "pairs": lambda: pairs("n"),
    "one pair": lambda: pairs(1),
    "line": lambda: convolution(24, 40, [5], dilations=[3], pads=[6, 6]),
    "pointwise": lambda: convolution(20, 36, [1, 1]),
    "grouped": lambda: convolution(32, 32, [3, 3], group=8, pads=[1] * 4),
    "transposed": lambda: convolution(16, 8, [4, 4], "ConvTranspose", strides=[2, 2], pads=[1] * 4),
    "volume": lambda: convolution(8, 16, [3, 3, 3], pads=[1] * 6),
    "deep square": lambda: convolution(520, 40, [3, 3], pads=[1] * 4),
    "deep projection": lambda: projection(1100),
}
TILED = ["square", "line", "grouped", "transposed", "volume"]
GATHERED = [*TILED, "strided", "projection", "pointwise"]
CLUSTERS = ["share2", "split2", "split4", "split8"]
ALL = {
    "direct": [*GATHERED, "pairs"],
    "gemm": [*GATHERED, "pairs", "one pair"],
    "mma": GATHERED,
    "wgmma.halo": TILED,
    "wgmma.im2col": GATHERED,
    **{f"wgmma.halo.*.{cluster}": ["deep square"] for cluster in CLUSTERS},
    **{f"wgmma.im2col.*.{cluster}": ["deep projection"] for cluster in CLUSTERS},
}
COMMON = {"direct": ["pairs"], "gemm": ["square", "pairs"], "mma": ["strided", "projection"]}


def cases(table):
    return [(tactic, layer) for tactic, layers in table.items() for layer in layers]


# The first shape is planned by itself. Several of the rest share each bucket, and reach its edges.
SIZES = {
    "n": [2, 3, 4, 2, 3, 2, 4],
    "d": [5, 6, 5, 8, 7, 5, 6],
    "h": [9, 11, 16, 9, 13, 24, 17],
    "w": [12, 11, 16, 9, 10, 17, 31],
}
ODD_SIZES = {
    "n": [1, 1, 1, 2, 0],
    "d": [2, 1, 3, 4, 2],
    "h": [7, 1, 6, 5, 5],
    "w": [8, 40, 1, 5, 5],
}


def assert_served_by_buckets(device, plans):
    assert "cannot run with" not in device.log and "refused" not in device.log, device.log
    assert not plans.pins and not plans.guards


@pytest.mark.parametrize(("tactic", "layer"), cases(ALL if IS_THOROUGH else COMMON))
def test_products(gpu, tactic, layer):
    require(gpu, tactic)
    model = LAYERS[layer]()
    feeds = feeds_at(model, **SIZES) + (feeds_at(model, **ODD_SIZES) if IS_THOROUGH else [])
    plans = assert_right_in_a_row(gpu, forced(model, tactic), feeds, TOLERANCE, precision="fp16")
    assert_served_by_buckets(gpu, plans)


@pytest.mark.parametrize(
    ("tactic", "layer"), cases({"wgmma.im2col": ["strided", "projection"], "gemm": ["square"]})
)
def test_large_plans_serve_whole_buckets(idle, tactic, layer):
    """TMA's limits hold at every size, and no chunk of im2col's windows is empty."""
    model = LAYERS[layer]()
    feeds = feeds_at(model, n=[2, 2, 2], h=[70, 257, 260], w=[90, 258, 257])
    outcomes = outcomes_in_a_row(idle, forced(model, tactic), feeds, precision="fp16")
    plans = plans_in(idle.log)
    assert all(isinstance(outcome, dict) for outcome in outcomes) and len(plans.domains) == 2
    assert_served_by_buckets(idle, plans)


@pytest.mark.real_gpu
@pytest.mark.parametrize("tactic", ["gemm", "wgmma.halo", "wgmma.im2col"])
def test_pictures_of_many_rounds_and_chunks(gpu, tactic):
    """They fill the GPU many times over, so whether a filter stays changes from size to size."""
    require(gpu, tactic)
    model = convolution(64, 160, [3, 3], pads=[1] * 4)
    feeds = feeds_at(
        model, n=[1] * 7, h=[70, 257, 512, 300, 129, 132, 256], w=[300, 511] * 3 + [400]
    )
    plain, actual = (
        outcomes_in_a_row(gpu, forced(model, name), feeds, precision="fp16", tuning=False)
        for name in ("direct", tactic)
    )
    assert "cannot run with" not in gpu.log
    for expected, outcome in zip(plain, actual, strict=True):
        for name, array in expected.items():
            np.testing.assert_allclose(outcome[name], array, TOLERANCE, TOLERANCE)


def attention(is_masked):
    """Heads are split from wider rows, and a mask's rows are aligned at only some lengths."""
    model = Attention()
    q, k, v = (model.split(varying(model, "n", length, 24)) for length in ("h", "w", "w"))
    scores = model.scores(q, k)
    if is_masked:
        hidden = model.node("Less", varying(model, "n", 1, 1, "w"), np.float32(-1))
        scores = model.node("Where", hidden, LOWEST, scores)
        scores = model.node("Add", scores, varying(model, 1, 3, "h", "w"))
    model.output(model.merge(model.attend(scores, v)))
    return model


TILES = [
    *((f"mma.{tile}", True) for tile in ("64x64", "64x32")),
    ("mma.128x64", False),
    ("wgmma.64x64", True),
    ("wgmma.128x64", False),
]


@pytest.mark.parametrize(("tile", "is_masked"), TILES if IS_THOROUGH else TILES[:1])
def test_attention(gpu, tile, is_masked):
    require(gpu, tile.split(".")[0])
    model = attention(is_masked)
    sizes = {"n": [2, 3, 4, 2, 2], "h": [9, 65, 128, 70, 100], "w": [12, 128, 65, 72, 100]}
    feeds = feeds_at(model, **sizes) + (feeds_at(model, **ODD_SIZES) if IS_THOROUGH else [])
    engine = forced(model, f"attention.{tile}", b"Softmax*")
    plans = assert_right_in_a_row(gpu, engine, feeds, TOLERANCE, precision="fp16")
    assert_served_by_buckets(gpu, plans)
