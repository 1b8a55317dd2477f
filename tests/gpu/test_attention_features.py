"""Soft caps, sinks, key counts and sliding windows are fused, in prompts and in steps."""

import numpy as np
import pytest
from gpu.test_attention import EXACT, LIMITS, Attention, positions, tactics
from gpu.test_attention_decode import Stepping, check_steps, launches_of, run_steps
from harness import assert_l2, oracle
from onnx import helper
from passes.test_passes import check_values_kept

WIDTH = 16
HIDDEN = np.float32(-np.inf)


def attention_launch(launches):
    """What comes before it works out the bounds of the keys."""
    *before, launch = launches
    assert launch["tactic"].startswith("attention") and len(before) <= 2
    assert all(x["tactic"] == "map" for x in before)
    return launch


def features_of(launch):
    names = "CAP", "SINKS", "BEGINS", "ENDS"
    return {name for name in names if f"#define HAS_{name} 1" in launch["source"]}


# ---- As PyTorch's exporters spell them ----


def capped(m, scores):
    return m.times(m.node("Tanh", m.node("Div", scores, np.float32(1.5))), 1.5)


def attend_with_sinks(m, scores, v, queries):
    sinks = m.node("Expand", m.array(1, 3, 1, 1), [2, 3, queries, 1])
    both = m.node("Concat", scores, sinks, axis=-1)
    weights = m.node("Softmax", m.node("Sub", both, m.node("ReduceMax", both, [-1])))
    return m.node("MatMul", m.node("Slice", weights, [0], [-1], [-1]), v)


def windowed(m, queries, keys, window):
    """With the padding of a ragged batch, which hides some rows wholly."""
    query, key = positions(m, queries, 1, keys - queries), positions(m, keys, 0)
    is_near = m.node("Greater", key, m.node("Sub", query, np.int64(window)))
    is_real = m.input(np.arange(keys) < np.array([keys, keys // 3]).reshape(2, 1, 1, 1))
    return m.node("And", m.node("And", m.node("LessOrEqual", key, query), is_near), is_real)


def exported(m, queries, keys):
    q, k, v = m.operands(queries=queries, keys=keys, width=WIDTH)
    bias = m.node("Where", windowed(m, queries, keys, 40), np.float32(0), HIDDEN)
    scores = m.node("Add", capped(m, m.scores(q, k, width=WIDTH)), bias)
    m.output(attend_with_sinks(m, scores, v, queries))
    return m


@pytest.mark.parametrize(
    ("flag", "tactic"),
    [
        (EXACT, "attention.mma"),
        ("--fp16", "attention.mma.128x64"),
        pytest.param("--fp16", "attention.wgmma", marks=pytest.mark.real_gpu),
    ],
)
def test_an_exported_prompt(cpu, gpu, flag, tactic):
    m = exported(Attention(), 150, 210)
    assert features_of(cpu.inspect(m, EXACT)[-1]) == {"CAP", "SINKS", "BEGINS", "ENDS"}
    assert_l2(gpu.run(m, flag, f"--tactic={tactic}"), oracle(m), LIMITS[flag])


def test_an_exported_step(cpu, gpu, tmp_path):
    m = exported(Stepping(), 2, 300)
    assert len(features_of(launches_of(cpu, m, m.feeds)[-1])) == 4
    check_steps(gpu, m, [m.feeds], tmp_path, EXACT, "--tactic=attention.decode.group.w4")


def test_the_primitive_means_what_it_replaces(cpu, tmp_path):
    check_values_kept(cpu, exported(Attention(), 50, 70), tmp_path, LIMITS[EXACT])


@pytest.mark.parametrize("operator", ["Less", "LessOrEqual", "Greater", "GreaterOrEqual"])
@pytest.mark.parametrize("hides", [False, True])
def test_each_comparison_with_a_bound(cpu, tmp_path, operator, hides):
    m = Attention()
    q, k, v = m.operands(heads=(4, 1), queries=3, keys=9)
    bounds = m.input(np.int64([4, 8, 2**63 - 1, -(2**63)]).reshape(4, 1, 1, 1))
    sides = [capped(m, m.scores(q, k)), HIDDEN][:: -1 if hides else 1]
    m.output(m.attend(m.node("Where", m.node(operator, positions(m, 9, 0), bounds), *sides), v))
    bound = "ENDS" if operator.startswith("Less") != hides else "BEGINS"
    assert features_of(attention_launch(cpu.inspect(m))) == {"CAP", bound}
    check_values_kept(cpu, m, tmp_path, LIMITS[EXACT])


def test_a_cap_after_the_mask_is_not_fused(cpu):
    m = Attention()
    m.output(m.masked(lambda scores: capped(m, m.node("Add", scores, m.noise(37)))))
    assert "attention" not in tactics(cpu, m)


# ---- The operators ----


class Counted(Stepping):
    """ONNX's Attention on a cache of which each row uses its own part."""

    def __init__(self, dtype):
        super().__init__(dtype, opset=24)
        q = self.varying("q", "batch", 4, "queries", WIDTH)
        k, v = (self.varying(name, "batch", 2, "room", WIDTH) for name in "kv")
        counts = self.varying("counts", "batch", dtype=np.int64)
        self.output(self.node("Attention", q, k, v, None, None, None, counts, name="y"))

    def feed(self, queries, room, counts):
        feed = {name: self.array(len(counts), 2, room, WIDTH) for name in "kv"}
        for row, count in enumerate(counts):
            feed["k"][row, :, count:] = feed["v"][row, :, count:] = np.nan
        return feed | {"q": self.array(len(counts), 4, queries, WIDTH), "counts": np.int64(counts)}

    @staticmethod
    def expected(feed):
        y = np.zeros_like(feed["q"])
        for row, count in enumerate(feed["counts"]):
            k, v = (np.float64(feed[name][row, :, :count]).repeat(2, 0) for name in "kv")
            odds = np.exp(feed["q"][row] @ k.transpose(0, 2, 1) / WIDTH**0.5)
            y[row] = odds / odds.sum(-1, keepdims=True) @ v
        return y


on_each_walk = pytest.mark.parametrize(
    ("dtype", "flag"), [(np.float32, EXACT), (np.float16, "--fp16")]
)


@on_each_walk
def test_unused_room_may_hold_anything(cpu, gpu, tmp_path, dtype, flag):
    m = Counted(dtype)
    feeds = [m.feed(1, 700, [length, 0, 700 - length]) for length in (1, 63, 64, 65, 300)]
    feeds.append(m.feed(70, 200, [131, 0, 5]))
    for feed in feeds[0], feeds[-1]:
        assert features_of(attention_launch(launches_of(cpu, m, feed, flag))) == {"ENDS"}
        y = cpu.run(m, inputs=feed | {"tick": np.float32([0])})["y"]
        assert_l2(y, m.expected(feed), 1e-6 if flag == EXACT else LIMITS[flag])
    for result, feed in zip(run_steps(gpu, m, feeds, tmp_path, flag), feeds, strict=True):
        assert_l2(result["y"], m.expected(feed), LIMITS[flag])


def group_query(dtype, width=WIDTH):
    m = Stepping(dtype)
    m.domains.append(helper.make_opsetid("com.microsoft", 1))
    new = [
        m.varying(name, "batch", "tokens", n * width)
        for name, n in zip("qkv", (4, 2, 2), strict=True)
    ]
    past = [m.varying(name, "batch", 2, "room", width) for name in ("keys", "values")]
    lengths = m.varying("last", "batch", dtype=np.int32), m.varying("total", dtype=np.int32)
    inputs = *new, *past, *lengths, None, None, None, None, m.array(4)
    options = {"num_heads": 4, "kv_num_heads": 2, "softcap": 2.0, "local_window_size": 50}
    m.output(
        m.node("GroupQueryAttention", *inputs, outputs=3, domain="com.microsoft", **options)[0]
    )
    return m


def group_query_feed(m, tokens, room, last, width=WIDTH):
    feed = {
        name: m.array(len(last), tokens, n * width)
        for name, n in zip("qkv", (4, 2, 2), strict=True)
    }
    feed |= {name: m.array(len(last), 2, room, width) for name in ("keys", "values")}
    return feed | {"last": np.int32(last), "total": np.array(max(last) + 1, np.int32)}


def test_group_query_attention(cpu, gpu, tmp_path):
    m = group_query(np.float16)
    feeds = [group_query_feed(m, 140, 0, [139, 70]), group_query_feed(m, 1, 600, [520, 30])]
    for feed in feeds:
        assert max(len(features_of(x)) for x in launches_of(cpu, m, feed)) == 4
    check_steps(gpu, m, feeds, tmp_path, "--fp16")


@on_each_walk
def test_keys_before_a_window_are_not_read(cpu, gpu, tmp_path, dtype, flag):
    m = Stepping(dtype, opset=25)
    q, k, v = m.operands(queries=1, keys=1, width=WIDTH)
    past = [m.noise(2, 3, 99, WIDTH) for _ in "kv"]
    y = m.output(m.node("Attention", q, k, v, None, *past, is_causal=1, left_window_size=10))
    expected = cpu.run(m)[y]
    for name in past:
        m.feeds[name][:, :, :89] = np.nan
    assert_l2(run_steps(gpu, m, [m.feeds], tmp_path, flag)[0][y], expected, LIMITS[flag])
