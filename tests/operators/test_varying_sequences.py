"""Operators that sort, scan, sample or recur keep one plan for each bucket of sizes."""

from functools import partial

import numpy as np
import pytest
from call_costs import Case, costs_of
from fastinfer import Pixels
from harness import Model, assert_close, idle_device, serialized
from many_shapes import assert_right_in_a_row, feeds_at, outcomes_in_a_row, plans_in, varying
from onnx import helper
from run_in_a_row import run_in_a_row
from scenario_models import noise

f32, i64 = np.float32, np.int64
# The first shape is planned with plain numbers. Then both ends of a bucket, and what lies between.
SHORT = [12, 11, 9, 16, 13, 10]
BATCHES = [2, 3, 4, 2, 3, 4]


def with_outputs(model, results, **sizes):
    model.output(*([results] if isinstance(results, str) else results))
    return model, feeds_at(model, **sizes)


def recurrent(operator, gates, has_lengths=False, **attributes):
    model, directions = Model(), 2 if attributes.get("direction") == "bidirectional" else 1
    weights = noise(directions, 4 * gates, 3), noise(directions, 4 * gates, 4)
    x, state = varying(model, "n", "b", 3), varying(model, directions, "b", 4)
    lengths = varying(model, "b", dtype=np.int32) if has_lengths else None
    inputs = x, *weights, noise(directions, 8 * gates), lengths, state
    results = model.node(operator, *inputs, outputs=3 if gates == 4 else 2, **attributes)
    model, feeds = with_outputs(model, results, n=[6, 7, 5, 8, 6, 7], b=BATCHES)
    for feed in feeds if has_lengths else []:
        feed[lengths] = len(feed[x]) - 3 * feed[lengths]
    return model, feeds


def cumulative_sum(*shape, **sizes):
    model = Model()
    sums = model.node("CumSum", varying(model, *shape), i64(shape.index("n")))
    return with_outputs(model, sums, **sizes)


def top_k(k, **sizes):
    model = Model()
    x = varying(model, "b", "n")
    if k == "half":
        x = model.node("Slice", x, [5], [1 << 30], [1])  # so that the number of merges could vary
        k = model.node("Div", model.node("Shape", x, start=1), [2])
    return with_outputs(model, model.node("TopK", x, k, outputs=2), **sizes)


def selection(operator, outputs=1, **attributes):
    model = Model()
    inputs = [varying(model, "b", "n", dtype=np.int32)]
    inputs += [varying(model, "n", dtype=bool)] if operator == "Compress" else []
    results = model.node(operator, *inputs, outputs=outputs, **attributes)
    return with_outputs(model, results, n=SHORT, b=[6, 7, 5, 8, 6, 7])


def scattered_rows(reduction):
    model = Model()
    x, updates = varying(model, "n", "b"), varying(model, "k", "b")
    count = model.node("Squeeze", model.node("Shape", updates, end=1))
    rows = model.node("Unsqueeze", model.node("Range", count, i64(0), i64(-1)), [1])
    y = model.node("ScatterND", x, rows, updates, reduction=reduction)
    return with_outputs(model, y, n=SHORT, b=BATCHES, k=[6, 7, 5, 8, 6, 7])


def suppression(n):
    model = Model()
    inputs = varying(model, "b", "n", 4), varying(model, "b", 2, "n")
    kept = model.node("NonMaxSuppression", *inputs, [20], f32([0.3]), f32([0.5]))
    return with_outputs(model, kept, n=n, b=BATCHES[: len(n)])


def detections():
    model = Model()
    model.domains.append(helper.make_opsetid("TRT", 1))
    inputs = varying(model, "b", "n", 4), varying(model, "b", "n", 2)
    results = model.node("EfficientNMS_TRT", *inputs, outputs=4, domain="TRT", max_output_boxes=24)
    return with_outputs(model, results, n=SHORT, b=BATCHES)


def regions(operator):
    model = Model()
    x = varying(model, 2, 4, "n", "m")
    if operator == "RoiAlign":
        boxes = varying(model, "b", 4), varying(model, "b", dtype=i64)
        y = model.node(operator, x, *boxes, output_height=2, output_width=3, spatial_scale=8.0)
    else:
        boxes = model.node("Mul", model.node("Abs", varying(model, "b", 5)), f32([0, 2, 2, 12, 12]))
        y = model.node(operator, x, boxes, pooled_shape=[2, 3])
    return with_outputs(model, y, n=SHORT, m=SHORT[::-1], b=BATCHES)


def grid_sample(**attributes):
    model = Model()
    x = varying(model, "b", 2, "n", "m")
    theta, aligns = varying(model, "b", 2, 3), attributes.get("align_corners", 0)
    grid = model.node("AffineGrid", theta, model.node("Shape", x), align_corners=aligns)
    y = model.node("GridSample", x, grid, **attributes)
    return with_outputs(model, y, n=SHORT, m=SHORT[::-1], b=BATCHES)


def deformed_convolution():
    model = Model()
    x, offsets = varying(model, "b", 2, "n", "m"), varying(model, "b", 18, "n", "m")
    y = model.node("DeformConv", x, noise(3, 2, 3, 3), offsets, pads=[1] * 4)
    return with_outputs(model, y, n=SHORT, m=SHORT[::-1], b=BATCHES)


def short_time_transform():
    model = Model()
    y = model.node("STFT", varying(model, "b", "n", 1), i64(5), noise(20))
    return with_outputs(model, y, n=[70, 65, 128, 97, 100, 75], b=BATCHES)


def windowed_round_trip():
    model = Model()
    x = varying(model, 2, "n", 1)
    length = model.node("Squeeze", model.node("Shape", x, start=1, end=2))
    x = model.node("Mul", x, model.node("Unsqueeze", model.node("HannWindow", length), [1]))
    spectrum = model.node("DFT", x, onesided=1)
    back = model.node("DFT", spectrum, length, onesided=1, inverse=1)
    return with_outputs(model, [spectrum, back], n=SHORT)


def cached_attention(has_mask=False, **attributes):
    model = Model(25)
    new = [varying(model, "b", heads, "n", 8) for heads in (4, 2, 2)]
    past = [varying(model, "b", 2, "p", 8) for _ in range(2)]
    mask = varying(model, "n", "all") if has_mask else None
    results = model.node("Attention", *new, mask, *past, outputs=3, **attributes)
    n, p = [3, 4, 2, 3, 1, 1, 1], [40, 33, 64, 47, 40, 33, 63]
    p[2] -= 4
    return with_outputs(model, results, n=n, p=p, all=np.add(n, p).tolist(), b=[2] * len(n))


def attention_to_a_fixed_cache():
    model = Model(24)
    q, new = varying(model, "b", 2, "k", 8), varying(model, "b", 2, "k", 8)
    starts = model.node("Add", varying(model, "b", dtype=i64), [3])
    cache = model.node("TensorScatter", varying(model, "b", 2, "n", 8), new, starts)
    counts = model.node("Add", starts, model.node("Shape", q, start=2, end=3))
    y = model.node("Attention", q, cache, cache, None, None, None, counts, is_causal=1)
    return with_outputs(model, [y, cache], n=SHORT, b=BATCHES, k=BATCHES[::-1])


def rotary_embedding():
    model = Model(23)
    x, positions = varying(model, "b", "n", 16), varying(model, "b", "n", dtype=i64)
    y = model.node("RotaryEmbedding", x, noise(5, 4), -noise(5, 4), positions, num_heads=2)
    return with_outputs(model, y, n=SHORT, b=BATCHES)


def causal_convolution():
    model = Model(27)
    x, past = varying(model, "b", 3, "n"), varying(model, "b", 3, 3)
    results = model.node("CausalConvWithState", x, noise(3, 1, 4), noise(3), past, outputs=2)
    return with_outputs(model, results, n=SHORT, b=BATCHES)


def linear_attention(n):
    model = Model(27)
    q, k, v, gate = (varying(model, 1, "n", width) for width in (8, 4, 4, 1))
    k, rate = model.node("Mul", k, f32(0.3)), model.node("Sigmoid", gate)
    inputs = q, k, v, None, model.node("Log", rate), rate
    results = model.node("LinearAttention", *inputs, outputs=2, q_num_heads=2, kv_num_heads=1)
    return with_outputs(model, results, n=n)


def quantized_product():
    model = Model()
    levels, scale, zero = model.node("DynamicQuantizeLinear", varying(model, "b", "n"), outputs=3)
    sums = model.node("MatMulInteger", levels, varying(model, "n", 3, dtype=np.int8), zero)
    return with_outputs(model, model.node("DequantizeLinear", sums, scale), n=SHORT, b=BATCHES)


def quantized_blocks():
    model = Model()
    x, scales = varying(model, "b", "n"), model.node("Exp", varying(model, "b", "blocks"))
    levels = model.node("QuantizeLinear", x, scales, block_size=4, output_dtype=3)
    y = model.node("DequantizeLinear", levels, scales, block_size=4)
    return with_outputs(model, y, n=SHORT, b=BATCHES, blocks=[-(-n // 4) for n in SHORT])


def loss(operator):
    model = Model()
    scores, labels = varying(model, "b", "n", "m"), varying(model, "b", "m", dtype=i64)
    y = model.node(operator, scores, labels, ignore_index=0)
    return with_outputs(model, y, n=SHORT, m=SHORT[::-1], b=BATCHES)


def ngrams():
    model = Model()
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 2}
    pool = {"pool_int64s": [1, 0, 1, 1, 1], "ngram_counts": [0, 1], "ngram_indexes": [2, 0, 1]}
    x = varying(model, "b", "n", dtype=i64)
    y = model.node("TfIdfVectorizer", x, mode="TF", **lengths, **pool)
    return with_outputs(model, y, n=SHORT, b=BATCHES)


CASES = {
    "lstm": partial(recurrent, "LSTM", 4, direction="bidirectional"),
    "gru": partial(recurrent, "GRU", 3, has_lengths=True, linear_before_reset=1),
    "unrolled_gru": partial(recurrent, "GRU", 3, direction="reverse"),
    "unrolled_rnn": partial(recurrent, "RNN", 1, has_lengths=True, clip=0.9),
    "sums_along_rows": partial(cumulative_sum, "b", "n", n=SHORT, b=BATCHES),
    "sums_down_columns": partial(cumulative_sum, "n", "m", n=SHORT, m=SHORT[::-1]),
    "sums_in_chunks": partial(cumulative_sum, "n", n=[40000, 65536, 32769, 50021]),
    "top_k": partial(top_k, [3], n=SHORT, b=BATCHES),
    "top_half": partial(top_k, "half", n=[9000, 16384, 8193, 8197, 8198], b=[1] * 5),
    "top_of_many": partial(top_k, [5], n=[140000, 262144, 131073, 150001], b=[2] * 4),
    "non_zero": partial(selection, "NonZero"),
    "compress": partial(selection, "Compress", axis=1),
    "unique": partial(selection, "Unique", 4, sorted=0),
    "unique_columns": partial(selection, "Unique", 4, axis=1),
    "replaced_rows": partial(scattered_rows, "none"),
    "added_rows": partial(scattered_rows, "add"),
    "suppression": partial(suppression, SHORT),
    "suppression_in_panels": partial(suppression, [2100, 4096, 2049]),
    "detections": detections,
    "roi_align": partial(regions, "RoiAlign"),
    "max_roi_pool": partial(regions, "MaxRoiPool"),
    "grid_sample": grid_sample,
    "mirrored_sample": partial(grid_sample, padding_mode="reflection", align_corners=1),
    "deformed_convolution": deformed_convolution,
    "stft": short_time_transform,
    "dft": windowed_round_trip,
    "causal_attention": partial(cached_attention, is_causal=1, left_window_size=45),
    "masked_attention": partial(cached_attention, has_mask=True),
    "fixed_cache": attention_to_a_fixed_cache,
    "rotary_embedding": rotary_embedding,
    "causal_convolution": causal_convolution,
    "linear_attention": partial(linear_attention, SHORT),
    "linear_attention_in_chunks": partial(linear_attention, [130, 256, 129, 200]),
    "quantized_product": quantized_product,
    "quantized_blocks": quantized_blocks,
    "likelihood_loss": partial(loss, "NegativeLogLikelihoodLoss"),
    "cross_entropy_loss": partial(loss, "SoftmaxCrossEntropyLoss"),
    "ngrams": ngrams,
}


# The emulator takes seconds to compile for each.
QUICK_CASES = "lstm", "sums_in_chunks", "top_half"
# ONNX has the number of scales follow from the size.
GUARDED_CASES = {"quantized_blocks"}


@pytest.fixture(scope="module")
def logs():
    cases = [make() for make in CASES.values()]
    cases = [Case(serialized(model), [], feeds, {"tuning": False}) for model, feeds in cases]
    costs = costs_of(idle_device(), cases, FASTINFER_CHECK_PLANS=1)
    return dict(zip(CASES, costs, strict=True))


@pytest.mark.parametrize("case", CASES)
def test_one_plan_serves_a_bucket(logs, case):
    """The idle driver computes no length, so a later segment may fail, and does not count."""
    assert all(not run.refusal or "computed length" in run.refusal for run in logs[case])
    log = logs[case][1].log
    second = plans_in("planned for" + log.split("planned for")[1])
    assert " in " in second.domains[0] and not second.pins
    assert not second.guards or case in GUARDED_CASES


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=() if x in QUICK_CASES else pytest.mark.real_gpu) for x in CASES]
)
def test_results(gpu, case):
    assert not assert_right_in_a_row(gpu, *CASES[case](), 1e-4).pins


def test_pixels(gpu):
    model = Model()
    x = varying(model, 1, 3, "height", "width")
    y = model.output(model.node("Mul", x, f32([1, 0.5, 0.25]).reshape(3, 1, 1)))
    numbers, sides = np.random.default_rng(0), zip(SHORT, SHORT[::-1], strict=True)
    feeds = [{x: numbers.integers(64, size=(1, *pair, 3), dtype=np.uint8) * 4} for pair in sides]
    pixels = dict.fromkeys([x, y], Pixels(bgr=True))
    outcomes = outcomes_in_a_row(gpu, model, feeds, pixels=pixels, precision="exact")
    for feed, outcome in zip(feeds, outcomes, strict=True):
        assert_close(outcome[y], feed[x] // np.uint8([4, 2, 1]))
    assert len(plans_in(gpu.log).domains) == 2


def test_random_numbers_are_those_of_plain_sizes(gpu):
    model = Model()
    x = varying(model, "b", "n")
    model.output(*(model.node(name, x) for name in ("RandomNormalLike", "Multinomial")))
    feeds = feeds_at(model, n=[*SHORT, 300, 257, 512], b=[*BATCHES, 1, 1, 1])
    outcomes = outcomes_in_a_row(gpu, model, feeds, tuning=False)
    assert not plans_in(gpu.log).pins
    expected = run_in_a_row(serialized(model), feeds, {"device": "cpu"})
    for actual, wanted in zip(outcomes, expected, strict=True):
        assert_close(actual, wanted)
