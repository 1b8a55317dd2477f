"""GroupQueryAttention and TensorScatter write each row of a held cache at its own position."""

import os
import random

import numpy as np
import pytest
from byte_products import as_architecture
from contrib_models import Contrib
from harness import Model, assert_close
from held_state import assert_as_fed_back, fed_back_cache, outcomes_of
from onnx import helper

SEEDS = range(int(os.environ.get("FASTINFER_TEST_SEEDS", "3")))
CACHES = ["past_key_values.0.key", "past_key_values.0.value"]
WIDTH = 16
RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def group_query(width=WIDTH, dtype=np.float32):
    m = Contrib()
    x = m.input(dtype([0]), "x", ["batch", "tokens", 4 * WIDTH])
    last = m.input(np.int32([0]), "last", ["batch"])
    mask = m.input(np.int64([0]), "mask", ["batch", "total"])
    past = [m.input(dtype([0]), name, ["batch", 1, "past", width]) for name in CACHES]
    total = m.node("Cast", m.node("Gather", m.node("Shape", mask), np.int64(1)), to=6)
    inputs = x, None, None, *past, last, total
    y, *present = m.fused("GroupQueryAttention", *inputs, outputs=3, num_heads=2, kv_num_heads=1)
    m.output(y)
    for name, value in zip(CACHES, present, strict=True):
        m.output(m.node("Identity", value, name=name.replace("past_key_values", "present")))
    proto = m.proto()
    for output in proto.graph.output[1:]:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        shape = ["batch", 1, "total", width]
        output.CopyFrom(helper.make_tensor_value_info(output.name, element, shape))
    return proto


def step(lengths, total, tokens=1):
    """`lengths` are those of the rows after it."""
    feed = {"x": noise(len(lengths), tokens, 4 * WIDTH), "last": np.int32(lengths) - 1}
    return "run", None, feed | {"mask": np.ones((len(lengths), total), np.int64)}


@pytest.mark.parametrize("width", [WIDTH, "width"])
def test_rows_of_different_lengths(device, width):
    calls = [step([509, 3], 509, 509), *(step([510 + i, 4 + i], 510 + i) for i in range(5))]
    calls += [("reorder", [0]), step([517], 517, 3), ("get", CACHES[0]), ("get", CACHES[1])]
    assert_as_fed_back(device, fed_back_cache(group_query(width), CACHES, 1, WIDTH, "f"), calls)


def test_keys_that_are_loaded_early_are_loaded_again_where_a_step_writes(cpu, gpu):
    """Only a real GPU starts attention before the step's tokens are stored."""
    model = group_query(dtype=np.float16)
    calls = [step([140, 3], 140, 140), *(step([141 + i, 12 + i], 141 + i) for i in range(8))]
    calls += [step([total], total, 3) for total in range(151, 166, 3)]
    for _, _, feed in calls:
        feed["x"] = np.float16(feed["x"])
    calls.insert(9, ("reorder", [0]))
    feed = calls[1][2] | {name: np.zeros((2, 1, 140, WIDTH), np.float16) for name in CACHES}
    launches = cpu.inspect(model, "--kvCache", inputs=feed, architecture="sm_90")
    [source] = [x["source"] for x in launches if x["tactic"].startswith("attention.decode.mma")]
    assert "LOADS_EARLY = 1" in source
    by_hand = fed_back_cache(model, CACHES, 1, WIDTH, np.float16)
    assert_as_fed_back(as_architecture(gpu, "sm_90"), by_hand, calls, 2**-9, precision="fp16")


def test_what_a_short_row_does_not_reach_is_zero(device):
    """Also where the memory held tokens that were cut off."""
    calls = [step([6, 6], 6, 6), ("truncate", 4), step([5, 2], 5), ("get", CACHES[1])]
    *_, cache = outcomes_of(device, group_query(), calls)
    prompt, fresh = (call[2]["x"][..., -WIDTH:] for call in calls[::2])
    expected = np.concatenate([prompt[:, :4], np.zeros_like(fresh)], 1)
    expected[0, 4], expected[1, 1] = fresh[:, 0]
    assert_close(cache[:, 0], expected, 0, 0)


def test_a_length_out_of_range_leaves_its_row(device):
    calls = [step([4], 4, 4), ("get", CACHES[0]), step([1], 6, 2), ("get", CACHES[0])]
    _, before, error, after = outcomes_of(device, group_query(), calls)
    assert "out of range" in error
    assert_close(after, before, 0, 0)


def test_a_step_stores_only_its_tokens(gpu):
    feed = step([301], 301)[2] | {name: noise(1, 1, 300, WIDTH) for name in CACHES}
    feed |= {name: np.float16(feed[name]) for name in ["x", *CACHES]}
    [profile] = outcomes_of(
        gpu, group_query(dtype=np.float16), [("profile", feed)], precision="fp16"
    )
    writers = [launch for launch in profile.launches if launch.tactic == "map"]
    assert 0 < sum(launch.bytes for launch in writers) < feed[CACHES[0]].nbytes / 2


def scattered(shape, axis, mode, reads_past=False):
    m = Model(opset=24)
    cache = m.input(noise(), CACHES[0], shape)
    update = m.input(noise(), "update", [*shape[:axis], "new", *shape[axis + 1 :]])
    starts = m.input(np.int64([0]), "starts", shape[:1])
    update = m.node("Neg", update)
    present = m.node("TensorScatter", cache, update, starts, axis=axis, mode=mode)
    m.output(m.node("Add", present, cache) if reads_past else m.node("Abs", present))
    m.output(m.node("Identity", present, name="present.0.key"))
    return m


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_cache_of_fixed_size(device, mode, seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 3]), *rng.choices([1, 3, 8, 12], k=rng.randint(1, 3))]
    axis, reads_past = rng.randrange(1, len(shape)), seed % 3 == 2
    room = shape[axis] = rng.choice([5, 8])
    calls, expected, cache = [], [], np.zeros(shape, np.float32)
    for new in 1, 1, 4, 3, room:
        update = noise(*shape[:axis], new, *shape[axis + 1 :])
        starts = [rng.randint(0, room - new if mode == "linear" else 3 * room) for _ in update]
        past, cache = cache, cache.copy()
        for row, start in enumerate(starts):
            positions = (start + np.arange(new)) % room
            cache[row].swapaxes(0, axis - 1)[positions] = -update[row].swapaxes(0, axis - 1)
        calls.append(("run", None, {"update": update, "starts": np.int64(starts)}))
        expected.append(cache + past if reads_past else np.abs(cache))
    outcomes = outcomes_of(device, scattered(shape, axis, mode, reads_past), calls)
    for [ours], theirs in zip(outcomes, expected, strict=True):
        assert_close(ours, theirs, 0, 0)


def test_a_scatter_stores_only_its_update(gpu):
    feed = {"update": noise(2, 1, 8), "starts": np.int64([3, 99]), CACHES[0]: noise(2, 100, 8)}
    [profile] = outcomes_of(gpu, scattered([2, 100, 8], 1, "linear"), [("profile", feed)])
    [write] = [launch for launch in profile.launches if "Neg" in launch.name]
    assert write.bytes < 4 * feed["update"].nbytes
