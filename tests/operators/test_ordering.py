"""TopK, Unique, NonZero, Compress and NonMaxSuppression: values on both devices, and launches."""

import numpy as np
import pytest
from harness import BFLOAT16, Model, assert_close, oracle

INT64_MAX = 2**63 - 1


def numbers(shape, distinct=1000, dtype=np.float32):
    """With few `distinct` values, there are many ties."""
    return (np.random.default_rng(shape).integers(0, distinct, shape) - distinct // 2).astype(dtype)


def tactics(device, model):
    return [launch["tactic"] for launch in device.inspect(model, architecture="sm_90")]


def assert_as_oracle(device, model):
    assert_close(device.run(model), oracle(model), 0, 0)


# ---- TopK ----


def top_k(*cases):
    """A model that gives only the indices, for each array, K and `largest`."""
    model = Model()
    for x, k, largest in cases:
        model.output(model.node("TopK", model.input(x), [k], largest=largest, outputs=2)[1])
    return model


def test_top_k_of_any_length(device):
    """Lone threads, teams, blocks and merges; then the same after a search for leaders."""
    sizes = [(1, 1, 1), (300, 7, 2), (9, 64, 64), (3, 1000, 5), (1, 2048, 2048), (2, 2049, 1000)]
    sizes += [(1, 8200, 8200), (1, 9000, 2100), (2, 9, 0)]
    sizes += [(130, 65, 4), (1, 20_001, 1), (1, 11_003, 600)]
    cases = [(numbers((rows, length)), k, k % 2) for rows, length, k in sizes]
    rising = np.arange(9001, dtype=np.float32)
    assert_as_oracle(device, top_k(*cases, (rising, 7, 1), (0 * rising, 7, 1)))


def test_top_k_along_any_axis(device):
    model = Model()
    x = model.input(numbers((5, 6, 7), 9))
    for axis in range(3):
        model.output(*model.node("TopK", x, [3], axis=axis, outputs=2))
    assert_as_oracle(device, model)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_of_any_type(device, largest):
    """NaN is the largest, and the two zeros are equal."""
    floats = [-np.nan, -np.inf, -1.5, -0.0, 1e-7, np.inf, np.nan, 0.0]
    ranks = np.array([5, 0, 1, 2, 3, 4, 5, 2])
    picks = np.random.default_rng(0).integers(0, len(ranks), 40)
    arrays = [np.array(floats, dtype) for dtype in (np.float16, BFLOAT16, np.float32, np.float64)]
    for dtype in (np.int8, np.uint32, np.int64):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        arrays.append(np.array([low, low + 1, 2, 3, high - 1, high], dtype)[ranks])
    expected = np.argsort(ranks[picks] * (-1 if largest else 1), kind="stable")
    for indices in device.run(top_k(*[(x[picks], 40, largest) for x in arrays])).values():
        assert_close(indices, expected)


def test_top_k_of_weights_and_with_k_as_an_attribute_or_computed(device):
    old, new = Model(9), Model()
    old.output(old.node("TopK", numbers((2, 4100)), k=70, outputs=2)[1])
    new.output(new.node("TopK", new.input(numbers((2, 50))), new.input([3]), outputs=2)[1])
    assert_as_oracle(device, old)
    assert_as_oracle(device, new)


@pytest.mark.real_gpu
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_top_k_of_millions(gpu, dtype):
    sizes = [(1, 100_000, 5000), (4096, 1000, 5), (1, 4_000_001, 5000), (2, 500_001, 500_001)]
    cases = [(numbers((rows, length), 50_000, dtype), k, 1) for rows, length, k in sizes]
    assert_as_oracle(gpu, top_k(*cases))


@pytest.mark.parametrize(
    ("shape", "k", "expected"),
    [
        ((4096, 64), 8, "tiles"),
        ((4096, 1000), 5, "leaders tiles tiles"),
        ((1, 100_000), 5000, "tiles merge merge merge"),
        ((1, 4_000_000), 10, "leaders tiles merge tiles merge"),
    ],
)
def test_top_k_launches(cpu, shape, k, expected):
    model = top_k((np.zeros(shape, np.float32), k, 1))
    assert tactics(cpu, model) == [f"order.{step}" for step in expected.split()]


# ---- Unique, NonZero and Compress ----


def unique(*cases):
    model = Model()
    for x, attributes in cases:
        model.output(*model.node("Unique", model.input(x), outputs=4, **attributes))
    return model


def test_unique(device):
    flat, slices = numbers((2100,), 300), numbers((5, 60), 2)
    cases = [(flat, {}), (flat, {"sorted": 0}), (slices, {"axis": 1, "sorted": 0})]
    assert_as_oracle(device, unique(*cases))


def test_unique_along_any_axis(cpu):
    x = numbers((3, 40, 2), 2, np.int64)
    cases = [(x, {"axis": axis, "sorted": order}) for axis in (0, 1, -1) for order in (0, 1)]
    assert_as_oracle(cpu, unique(*cases, (np.float32(3), {}), (x[:, :0], {})))


def test_unique_takes_all_nans_and_all_empty_slices_as_one(cpu):
    x = np.float32([np.nan, 0.0, np.inf, -np.nan, -0.0])
    actual = cpu.run(unique((x, {}), (np.zeros((3, 0), np.float32), {"axis": 0}))).values()
    expected = [*np.unique(x, True, True, True), np.zeros((1, 0)), [0], [0, 0, 0], [3]]
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_non_zero_and_compress(device):
    model = Model()
    x = model.input(numbers((3, 70, 5), 3))
    found = model.output(model.node("NonZero", x))
    model.output(model.node("GatherND", x, model.node("Transpose", found)))
    for mask in (numbers((60,), 2) != 0, np.zeros(60, bool), np.ones(60, bool)):
        model.output(model.node("Compress", x, model.input(mask), axis=1))
    assert_as_oracle(device, model)


def test_non_zero_and_compress_of_constants_and_of_nothing(device):
    model = Model()
    ones = model.node("Expand", np.float32(1), model.node("Shape", model.input(numbers((6,)))))
    empty = model.input(np.zeros((2, 0), np.float32))
    model.output(model.node("NonZero", ones), model.node("NonZero", empty))
    model.output(model.node("Compress", numbers((2, 3)), [False, True, True, False, True]))
    model.output(model.node("Compress", empty, [True, True], axis=0))
    assert_as_oracle(device, model)


def test_non_zero_of_a_scalar_has_no_rows(cpu):
    model = Model()
    model.output(*[model.node("NonZero", model.input(np.float32(x))) for x in (0, np.nan)])
    assert [y.shape for y in cpu.run(model).values()] == [(0, 0), (0, 1)]


# ---- NonMaxSuppression ----


def detections(batch, classes, count, side=100):
    """Whole coordinates, so that some ratios are exactly at a threshold; and tied scores."""
    rng = np.random.default_rng([batch, classes, count])
    corner = rng.integers(0, side, (batch, count, 2))
    boxes = np.concatenate([corner, corner + rng.integers(-12, 13, corner.shape)], -1)
    return boxes.astype(np.float32), rng.integers(0, 500, (batch, classes, count)) / np.float32(500)


def add_suppression(model, boxes, scores, most, *thresholds, **attributes):
    inputs = [model.input(np.float32(x)) for x in (boxes, scores)]
    inputs += [[most], *[model.input(np.float32([x])) for x in thresholds]]
    return model.output(model.node("NonMaxSuppression", *inputs, **attributes))


def test_suppression(device):
    model = Model()
    boxes, scores = detections(2, 3, 200, 30)
    scores[0, 1] = 0
    add_suppression(model, boxes, scores, INT64_MAX, 0.25, 0.3)
    add_suppression(model, boxes, scores, 5, 0.5, 0.3)
    add_suppression(model, boxes, scores, 200, 0.5, 2)
    add_suppression(model, boxes - 5, scores, 200, 0.5, 0.1, center_point_box=1)
    add_suppression(model, boxes, scores, 200)
    add_suppression(model, boxes, scores, 0)
    add_suppression(model, boxes[:, :0], scores[..., :0], 5)
    assert_as_oracle(device, model)


def test_suppression_across_panels(device):
    """Of the 3 classes, one goes on to the end, one runs out of candidates and one has none."""
    model = Model()
    boxes, scores = detections(1, 3, 2200, 40)
    scores *= np.reshape([1, 0.02, 0], (3, 1))
    add_suppression(model, boxes, scores, INT64_MAX, 0.2, 0.01)
    assert_as_oracle(device, model)


def test_suppression_of_a_chain(device):
    """Each box overlaps only its neighbours, so every decision depends on the one before."""
    model, left = Model(), np.arange(100)
    boxes = np.stack([left, 0 * left, left + 2, 0 * left + 1], -1)[None]
    scores = np.where(left == 99, np.nan, 1.0)[None, None]
    y = add_suppression(model, boxes, scores, 100, 0.3, 0)
    assert device.run(model)[y].tolist() == [[0, 0, box] for box in range(0, 99, 2)]


def test_suppression_with_a_panel_longer_than_a_block(gpu):
    model = Model()
    boxes, scores = detections(1, 1, 33_000, 40)
    add_suppression(model, boxes, scores, INT64_MAX, 0.2, 0.96)
    assert_as_oracle(gpu, model)


@pytest.mark.real_gpu
def test_suppression_at_real_sizes(gpu):
    model = Model()
    add_suppression(model, *detections(1, 1, 5000), INT64_MAX, 0.5, -1)
    add_suppression(model, *detections(2, 80, 8400), 300, 0.45, 0.9)
    add_suppression(model, *detections(1, 2, 70_000), INT64_MAX, 0.1, 0.5)
    assert_as_oracle(gpu, model)


# ---- Refusals ----


@pytest.mark.parametrize(
    ("operator", "inputs", "message"),
    [
        ("TopK", [numbers((2, 3)), [4]], "K is 4, but axis 1 has size 3"),
        ("TopK", [numbers((2, 3)), [-1]], "K is -1"),
        ("TopK", [np.float32(1), [1]], "out of range for rank 0"),
        ("Compress", [numbers((2, 3)), [1]], "its condition is int64, not bool"),
        ("NonMaxSuppression", [numbers((1, 3, 4)), numbers((1, 1, 4))], "do not fit"),
        ("NonMaxSuppression", [*detections(1, 1, 3), [1], numbers((2,))], "not a scalar"),
    ],
)
def test_refusals(cpu, operator, inputs, message):
    model = Model()
    model.node(operator, *inputs, outputs=2 if operator == "TopK" else 1)
    model.output(model.nodes[0].output[0])
    assert message in cpu.refusal(model)
