"""Sampling and sequence operators: what they cost, and what ONNX Runtime cannot judge."""

import numpy as np
import pytest
from harness import Model, assert_close, assert_l2, oracle
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

f16, f32 = np.float16, np.float32
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize"}


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape: random.standard_normal(shape).astype(f32)


def by_definition(model):
    results = ReferenceEvaluator(model.proto()).run(None, model.feeds)
    return dict(zip(model.outputs, results, strict=True))


def tactics(device, model, *flags):
    launches = device.inspect(model, *flags, architecture="sm_90")
    return [launch["tactic"].split(".")[0] for launch in launches]


# ---- Resize and sampling ----


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_smooth_resize_is_one_launch(cpu, normal, mode):
    model = Model()
    x = model.input(normal(1, 8, 32, 32))
    model.output(model.node("Resize", x, None, f32([1, 1, 2, 2]), mode=mode))
    assert len(tactics(cpu, model)) == 1


def test_resized_bytes_are_rounded_and_saturate(device):
    model, image = Model(19), np.random.default_rng(0).choice(np.uint8([0, 255]), (1, 1, 9, 7))
    model.output(model.node("Resize", model.input(image), None, None, [1, 1, 9, 28], mode="cubic"))
    assert_close(device.run(model), by_definition(model))


def test_a_crop_that_keeps_its_size(device, normal):
    """ONNX Runtime leaves such an axis as it is."""
    model, roi = Model(19), f32([0.1, 0.3, 0.7, 1.2])
    x = model.input(normal(5, 6))
    model.output(model.node("Resize", x, roi, None, [5, 6], mode="linear", **CROP))
    assert_close(device.run(model), by_definition(model))


def test_wild_coordinates_sample_nothing(device):
    model = Model()
    grid = f32([np.nan, 0, np.inf, 0, 0, -1e30, 3e9, 3e9, -3, 0]).reshape(1, 1, 5, 2)
    x = model.input(np.full((1, 1, 2, 2), np.inf, f32))
    y = model.output(model.node("GridSample", x, model.input(grid)))
    assert not device.run(model)[y].any()


def test_deformed_windows_reach_the_tensor_cores(cpu, normal):
    model = Model()
    x, offsets = model.input(normal(1, 64, 64, 64)), model.input(normal(1, 18, 64, 64))
    x = model.node("Conv", x, normal(64, 64, 1, 1))
    y = model.node("DeformConv", x, normal(64, 64, 3, 3), offsets, normal(64), pads=[1] * 4)
    model.output(model.node("Relu", y))
    assert tactics(cpu, model, "--fp16")[-2:] == ["reduce", "wgmma"]


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("dtype", [f16, f32, np.float64])
def test_a_box_reads_only_its_own_pixels(device, normal, mode, dtype):
    x = normal(2, 8, 9, 9).astype(dtype)
    x[0, :, 8, 8] = x[1] = np.inf
    boxes = np.array([[1, 1, 5, 6], [-60000, 1, 60000, 3], [3, 3, 1, 1]], dtype)
    models = {kind: Model() for kind in (dtype, f32)}
    for kind, model in models.items():
        inputs = map(model.input, [x.astype(kind), boxes.astype(kind), [0, 0, 0]])
        model.output(model.node("RoiAlign", *inputs, mode=mode, output_width=2, name="y"))
    actual = device.run(models[dtype])["y"].astype(f32)
    assert_close(actual, oracle(models[f32])["y"], 2e-3, 1e-5)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_many_samples_to_a_pixel(device, normal, mode):
    model = Model()
    inputs = map(model.input, [normal(1, 2, 5, 5) - 1, f32([[0, 0, 4, 3], [-3, 1, 2, 7]]), [0, 0]])
    model.output(model.node("RoiAlign", *inputs, mode=mode, output_width=2, sampling_ratio=24))
    assert_close(device.run(model), oracle(model))


def test_boxes_of_no_finite_size_end(device, normal):
    model = Model()
    boxes = f32([[0, 0, np.inf, 4], [np.nan] * 4, [-1e30, -1e30, 1e30, 1e30]])
    inputs = map(model.input, [normal(1, 1, 5, 5), boxes, [0, 0, 0]])
    model.output(model.node("RoiAlign", *inputs, name="y"))
    assert_close(device.run(model)["y"], np.zeros((3, 1, 1, 1), f32))


def test_einsum_takes_the_smallest_product_first(cpu, normal):
    model = Model()
    operands = map(model.input, [normal(2, 9, 8), normal(2, 9, 8), normal(3, 8, 8)])
    model.output(model.node("Einsum", *operands, equation="bxi,byj,oij->boxy"))
    assert_close(cpu.run(model), oracle(model), atol=1e-4)
    shapes = [x["shape"] for launch in cpu.inspect(model) for x in launch["operands"]]
    assert max(np.prod([*map(int, shape.split("x"))]) for shape in shapes) == 2 * 3 * 9 * 9


def test_tiling_many_axes_and_an_empty_auto_pad(cpu, normal):
    model = Model()
    model.output(model.node("Tile", model.input(normal(*[2] * 7)), [2] * 7))
    model.output(model.node("Conv", model.input(normal(1, 2, 4)), normal(2, 2, 2), auto_pad=""))
    assert_close(cpu.run(model), oracle(model))


@pytest.mark.real_gpu
@pytest.mark.parametrize("ratio", [0, 2])
def test_a_detectors_boxes(gpu, normal, ratio):
    model, near = Model(), np.abs(normal(1000, 2)) * 60
    boxes = model.input(np.hstack([near, near + np.abs(normal(1000, 2)) * 30]))
    x, images = model.input(normal(1, 256, 100, 152)), model.input(np.zeros(1000, np.int64))
    bins = {"output_height": 7, "output_width": 7, "sampling_ratio": ratio}
    model.output(model.node("RoiAlign", x, boxes, images, **bins))
    expected = oracle(model)
    assert_l2(gpu.run(model, "--noTF32"), expected, 1e-4)
    assert_l2(gpu.run(model, "--fp16"), expected, 2e-3)


# ---- Attention ----


@pytest.mark.parametrize("length", [100, 3000])
@pytest.mark.parametrize("declared", ["fixed", "varying"])
def test_causal_grouped_attention_is_one_launch(cpu, length, declared):
    model = Model(25)
    positions = length if declared == "fixed" else "length"
    operands = [
        model.input(np.zeros((2, length, width), f16), shape=[2, positions, width])
        for width in (64, 32, 32)
    ]
    model.output(model.node("Attention", *operands, q_num_heads=4, kv_num_heads=2, is_causal=1))
    assert tactics(cpu, model) == ["attention"]


@pytest.mark.parametrize("past", [3, 2100])
def test_a_sliding_window(device, normal, past):
    model = Model(25)
    q, k, v = (model.input(normal(1, heads, 5, 8)) for heads in (2, 1, 1))
    cache = [model.input(normal(1, 1, past, 8)) for _ in range(2)]
    window = {"left_window_size": 4, "right_window_size": 1}
    model.output(*model.node("Attention", q, k, v, None, *cache, outputs=3, **window))
    assert_close(device.run(model, "--noTF32"), by_definition(model))


def linear_attention(normal, rule, tokens, decay_width=1):
    """Keys are nearly parallel and some decays are total, which naive chunking cannot take."""
    model, keys = Model(27), normal(1, tokens, 2, 16) + 4
    keys = (keys / np.linalg.norm(keys, axis=-1, keepdims=True)).reshape(1, tokens, 32)
    decay = -np.abs(normal(1, tokens, 2 * decay_width)) / 50
    decay[:, 70:73, 0] = -np.inf
    operands = [normal(1, tokens, 64), keys, normal(1, tokens, 8), normal(1, 2, 16, 4)]
    gates = {"gated": decay, "delta": 1 / (1 + np.exp(-normal(1, tokens, 2) - 2))}
    inputs = [model.input(x) for x in operands]
    inputs += [model.input(x) if name in rule else None for name, x in gates.items()]
    heads = {"q_num_heads": 4, "kv_num_heads": 2}
    model.output(*model.node("LinearAttention", *inputs, update_rule=rule, outputs=2, **heads))
    return model


@pytest.mark.parametrize(
    ("rule", "decay_width"),
    [("linear", 1), ("gated", 1), ("gated", 16), ("delta", 1), ("gated_delta", 16)],
)
def test_linear_attention_over_several_chunks(cpu, normal, rule, decay_width):
    model = linear_attention(normal, rule, 300, decay_width)
    assert_l2(cpu.run(model), by_definition(model), 1e-4)


@pytest.mark.parametrize("rule", ["linear", "gated_delta"])
def test_linear_attention_keeps_a_nan_from_earlier_tokens(cpu, normal, rule):
    model = linear_attention(normal, rule, 100)
    for name in [name for name, x in model.feeds.items() if x.ndim == 3]:
        feeds = model.feeds | {name: model.feeds[name].copy()}
        feeds[name][0, 83, 1] = np.nan
        y, clean = (cpu.run(model, inputs=inputs)[model.outputs[0]] for inputs in (feeds, None))
        assert_close(y[:, :83], clean[:, :83])
        assert np.isnan(y[:, 83]).any()


@pytest.mark.parametrize("tokens", [1, pytest.param(300, marks=pytest.mark.real_gpu)])
def test_gated_delta_rule(gpu, normal, tokens):
    model = linear_attention(normal, "gated_delta", tokens)
    assert_l2(gpu.run(model, "--noTF32"), by_definition(model), 1e-4)


def test_linear_attention_is_not_unrolled(cpu, normal):
    short, long = (tactics(cpu, linear_attention(normal, "gated_delta", n)) for n in (512, 8192))
    assert len(long) < 2 * len(short)


def test_causal_convolution_carries_its_state(device, normal):
    model, x, filters = Model(27), normal(2, 3, 10), normal(3, 1, 4)
    first, state = model.node("CausalConvWithState", model.input(x[..., :2]), filters, outputs=2)
    second = model.node(
        "CausalConvWithState", model.input(x[..., 2:]), filters, None, state, outputs=2
    )[0]
    y = model.output(model.node("Concat", first, second, axis=2))
    whole = Model()
    whole.output(whole.node("Conv", whole.input(x), filters, group=3, pads=[3, 0], name=y))
    assert_close(device.run(model), oracle(whole))


# ---- Draws and statistics ----


def test_bernoulli_and_multinomial_follow_their_odds(device):
    model, draws = Model(), 2000
    chances, classes, odds = f32([0, 0.2, 0.9, 1]), [0, 255, 256, 299], f32([0.1, 0.2, 0.3, 0.4])
    logits = np.full((2, 300), -np.inf, f32)
    logits[:, classes] = np.log([odds, odds[::-1]]) + 200
    coins = model.node("Bernoulli", model.input(np.tile(chances, (draws, 1))))
    picks = model.node("Multinomial", model.input(logits), sample_size=draws)
    model.output(coins, picks)
    drawn = device.run(model, "--seed=1")
    limits = 4 * np.sqrt(chances * (1 - chances) / draws)
    assert (np.abs(drawn[coins].mean(axis=0) - chances) <= limits).all()
    assert drawn[picks].dtype == np.int32
    assert set(drawn[picks].flat) == set(classes)
    shares = (drawn[picks][..., None] == classes).mean(axis=1)
    assert np.abs(shares - [odds, odds[::-1]]).max() < 4 * 0.5 / np.sqrt(draws)


def test_statistics_can_be_stashed_in_float64(device):
    model = Model(23)
    x = model.input(f32([[3e30, -4e30]]))
    y = model.node("RMSNormalization", x, f32([1, 1]), stash_type=TensorProto.DOUBLE)
    model.output(y)
    assert_close(device.run(model)[y], f32([[3, -4]]) / f32(np.sqrt(12.5)))


# ---- Empty and malformed nodes ----


def lone_node(operator, operands, attributes):
    """Tuples are the shapes of float inputs. Shape inference could itself stumble on these."""
    model = Model(27)
    inputs = [model.input(np.ones(x, f32)) if isinstance(x, tuple) else x for x in operands]
    outputs = [helper.make_empty_tensor_value_info(model.node(operator, *inputs, **attributes))]
    graph = helper.make_graph(model.nodes, "lone", model.inputs, outputs, model.initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 27)]), model.feeds


HEADS = {"q_num_heads": 2, "kv_num_heads": 2}
NO_INDICES = np.zeros(0, np.int64)
EMPTY_NODES = [
    ("GridSample", [(1, 2, 3, 3), (1, 0, 4, 2)], {}, np.zeros((1, 2, 0, 4))),
    ("DeformConv", [(0, 2, 3, 3), (4, 2, 2, 2), (0, 8, 2, 2)], {}, np.zeros((0, 4, 2, 2))),
    ("RoiAlign", [(1, 2, 3, 3), (0, 4), NO_INDICES], {}, np.zeros((0, 2, 1, 1))),
    ("MaxRoiPool", [(1, 2, 3, 3), (0, 5)], {"pooled_shape": [2, 2]}, np.zeros((0, 2, 2, 2))),
    ("Col2Im", [(0, 4, 4), [3, 3], [2, 2]], {}, np.zeros((0, 1, 3, 3))),
    ("Attention", [(1, 3, 8), (1, 0, 8), (1, 0, 8)], HEADS, np.zeros((1, 3, 8))),
    ("Attention", [(1, 0, 8), (1, 3, 8), (1, 3, 8)], HEADS | {"is_causal": 1}, np.zeros((1, 0, 8))),
    ("LinearAttention", [(1, 0, 8)] * 3, HEADS | {"update_rule": "linear"}, np.zeros((1, 0, 8))),
    ("CausalConvWithState", [(1, 2, 0), (2, 1, 3)], {}, np.zeros((1, 2, 0))),
    ("TensorScatter", [(1, 3, 2), (1, 0, 2)], {}, np.ones((1, 3, 2))),
    ("SoftmaxCrossEntropyLoss", [(0, 3), NO_INDICES], {"reduction": "sum"}, np.zeros(())),
    ("Det", [(2, 0, 0)], {}, np.ones(2)),
]


@pytest.mark.parametrize(("operator", "operands", "attributes", "expected"), EMPTY_NODES)
def test_empty_tensors(cpu, operator, operands, attributes, expected):
    model, inputs = lone_node(operator, operands, attributes)
    assert_close(*cpu.run(model, inputs=inputs).values(), expected.astype(f32))


IMAGE = (1, 2, 4, 4)
BAD_NODES = [
    ("Resize", [IMAGE, (3,), None, [1, 2, 3, 3]], CROP, '"roi" must hold 8 floats'),
    ("GridSample", [IMAGE, (1, 4, 4, 3)], {}, "does not fit input of 1x2x4x4"),
    ("AffineGrid", [(1, 2, 3), [2, 1, 4, 4]], {}, "do not fit a size of 2x1x4x4"),
    ("DeformConv", [IMAGE, (2, 2, 3, 3), (1, 9, 2, 2)], {}, "not float32 of 1x18x2x2"),
    ("Range", [[2], [9], [0.5]], {}, "different types, int64 and float64"),
    ("RoiAlign", [IMAGE, (1, 5), [0]], {}, "not rows of 4 float32"),
    ("RoiAlign", [IMAGE, (1, 4), [1]], {}, "index 1 is out of range"),
    ("RoiAlign", [IMAGE, (1, 4), [0]], {"sampling_ratio": 2**62}, "too large"),
    ("MaxRoiPool", [IMAGE, (1, 5)], {"pooled_shape": [2]}, "has 1 entries, not 2"),
    ("MaxUnpool", [IMAGE, [0]], {"kernel_shape": [2, 2]}, "its indices must be int64, of 1x2x4x4"),
    ("Col2Im", [(1, 4, 5), [3, 3], [2, 2]], {}, "does not hold 4 blocks of 4"),
    ("Attention", [(1, 3, 8)] * 3, {}, "does not hold q_num_heads=0 heads"),
    ("Attention", [(1, 3, 4, 4), IMAGE, IMAGE], {}, "3 heads of queries cannot share 2"),
    ("Attention", [IMAGE, IMAGE, IMAGE, (2, 1, 4, 4)], {}, "does not fit scores of 1x2x4x4"),
    ("Attention", [IMAGE, IMAGE, IMAGE, None, IMAGE], {}, "comes to"),
    ("RotaryEmbedding", [IMAGE, (1, 4, 3), (1, 4, 3)], {}, "comes to 1x4x3, not 1x4x2"),
    ("TensorScatter", [IMAGE, (1, 2, 2, 4), [3]], {}, "index 4 is out of range"),
    ("LinearAttention", [(1, 3, 8)] * 3, HEADS, 'the rule "gated_delta" needs "decay"'),
    ("NegativeLogLikelihoodLoss", [(2, 3), [0]], {}, "labels of 1 do not fit"),
    ("Einsum", [(2, 1)], {"equation": "ii"}, "has no such diagonal"),
    ("Einsum", [(2,)], {"equation": "i->ii"}, "the equation is malformed"),
    ("Det", [(2, 3)], {}, "not square matrices"),
    ("Det", [(257, 257)], {}, "more than 256 rows is not supported"),
]


@pytest.mark.parametrize(("operator", "operands", "attributes", "message"), BAD_NODES)
def test_a_bad_node_is_refused(cpu, operator, operands, attributes, message):
    model, inputs = lone_node(operator, operands, attributes)
    assert message in cpu.refusal(model, inputs=inputs)
