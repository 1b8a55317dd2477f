"""Branches, loops, sequences and sizes that values decide, at many shapes in a row."""

import numpy as np
import pytest
from many_shapes import assert_right_in_a_row, outcomes_in_a_row, plans_in
from test_control import f32, i64, parsed, ramp
from test_loops import BAGS, COUNTING, bags

LENGTHS = [6, 7, 5, 8, 1, 0, 2, 3, 13, 16, 9, 7]


def rows(lengths=LENGTHS):
    return [{"x": ramp(length, 4)} for length in lengths]


def assert_unpinned(gpu, model, feeds):
    plans = assert_right_in_a_row(gpu, model, feeds)
    assert not plans.pins
    return plans


def plan_count(device, model, feeds):
    outcomes = outcomes_in_a_row(device, model, feeds, tuning=False)
    assert all(isinstance(outcome, dict) for outcome in outcomes), outcomes
    return len(plans_in(device.log).domains)


# ---- Sizes that are read back ----

SELECTED = parsed("""
g (float[n, 4] x, float bar) => (float[m, 4] y, float[n, 4] z)
<int64 zero = {0}, int64 one = {1}, int64[1] across = {1}> {
    sizes = Shape(x)
    length = Gather(sizes, zero)
    real = Cast<to = 1>(length)
    scale = Sqrt(real)
    steps = Range(zero, length, one)
    firsts = Gather<axis = 1>(x, zero)
    passes = Greater(firsts, bar)
    kept = Compress<axis = 0>(x, passes)
    y = Mul(kept, scale)
    places = Cast<to = 1>(steps)
    column = Unsqueeze(places, across)
    z = Add(x, column)
}""")


def test_sizes_and_formulas_outlive_a_wait(gpu):
    bars = [-2, -2, -0.8, -2, -2, 0, 2, 0, 0, -0.8, 0.5, 0]
    feeds = [feed | {"bar": np.array(f32(bar))} for feed, bar in zip(rows(), bars, strict=True)]
    assert_unpinned(gpu, SELECTED, feeds)


@pytest.mark.parametrize("kind", ["int64", "int32", "float"])
def test_a_duration_that_is_read_back_is_a_variable(gpu, kind):
    model = parsed(f"""
    g ({kind}[3] durations) => ({kind}[n] y) <{kind} zero = {{0}}, {kind} one = {{1}}> {{
        total = ReduceSum<keepdims = 0>(durations)
        y = Range(zero, total, one)
    }}""")
    dtype = f32 if kind == "float" else kind
    feeds = [{"durations": np.array([9, 8, extra], dtype)} for extra in [*range(16), -17, -20, -16]]
    assert len(assert_unpinned(gpu, model, feeds).domains) <= 6


def test_a_shape_that_is_given_may_change_its_meaning(gpu):
    model = parsed("g (float[n, 4] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }")
    shapes = [6, 4], [4, 7], [10, 2], [-1, 8], [0, 4], [-1, 5], [7, 4], [-1, 2], [14, -1], [-2, 2]
    feeds = rows([6, 7, 5, 8, 7, 7, 6, 6, 7, 7])
    feeds = [feed | {"shape": i64(shape)} for feed, shape in zip(feeds, shapes, strict=True)]
    assert_unpinned(gpu, model, feeds)


def test_a_list_that_is_read_back_may_change_its_length(gpu):
    """It has two names, of which the first is only handed on."""
    model = parsed("""
    g (float[6, 4] x, int64[n] given) => (float[] y, int64[n] z) {
        other = Abs(given)
        shape = Identity(other)
        y = Reshape(x, shape)
        z = Neg(other)
    }""")
    shapes = [24], [6, 4], [2, 3, 4], [4, 6], [2, 2, 3, 2], [3, 4, 2]
    assert_right_in_a_row(gpu, model, [{"x": ramp(6, 4), "given": i64(s)} for s in shapes])


def test_one_wait_brings_every_size_that_is_ready(gpu):
    """The second is needed only later, and through more arithmetic."""
    model = parsed("""
    g (int64[3] x) => (int64[a] y, int64[b] z) <int64 zero = {0}, int64 one = {1}> {
        total = ReduceSum<keepdims = 0>(x)
        most = ReduceMax<keepdims = 0>(x)
        longer = Add(total, one)
        y = Range(zero, longer, one)
        rest = Sub(total, most)
        z = Range(zero, rest, one)
    }""")
    assert len(assert_unpinned(gpu, model, [{"x": i64([2, 5, 3])}]).domains) == 2


def test_spilled_tensors_keep_their_formulas(gpu):
    """More names outlive both waits than a checkpoint lists."""
    count = 70
    links = " ".join(f"t{i} = Identity(turned) s{i} = Shape<end = 1>(x)" for i in range(count))
    later = " ".join(f"u{i + 1} = Identity(u{i})" for i in range(count))
    model = parsed(f"""
    g (float[n, 4] x) => (float[] u{count}, float[] y, int64[] sizes) <float zero = {{0}}> {{
        turned = Neg(x)
        {links}
        flat = Flatten<axis = 0>(x)
        above = Greater(flat, zero)
        some = Compress(flat, above)
        less = Neg(some)
        below = Less(less, zero)
        fewer = Compress(less, below)
        u0 = Abs(fewer)
        {later}
        y = Max({", ".join(f"t{i}" for i in range(count))})
        sizes = Max({", ".join(f"s{i}" for i in range(count))})
    }}""")
    assert_unpinned(gpu, model, rows([6, 7, 5, 8, 1, 13, 7]))


# ---- If ----


def test_a_branch_on_a_size_is_a_guard(gpu):
    model = parsed("""
    g (float[n, 4] x) => (float[] y) <int64[1] six = {6}> {
        length = Shape<end = 1>(x)
        is_long = Greater(length, six)
        y = If(is_long) <then_branch = a () => (float[] v) { v = Neg(x) },
                         else_branch = b () => (float[] w) { w = Abs(x) }>
    }""")
    plans = assert_unpinned(gpu, model, rows([20, *LENGTHS]))
    assert plans.guards and all("If" in guard for guard in plans.guards)


# ---- Loops ----

RUNNING_SUMS = parsed("""
g (float[n, m] x, float[m] rest) => (float[m] last, float[n, m] y) {
    last, y = Scan(rest, x) <num_scan_inputs = 1,
            body = b (float[m] h, float[m] now) => (float[m] next, float[m] seen) {
        next = Add(h, now)
        seen = Identity(next)
    }>
}""")


def sums(lengths, widths):
    return [{"x": ramp(n, m), "rest": ramp(m)} for n, m in zip(lengths, widths, strict=True)]


def test_a_scan_of_a_varying_length_is_not_unrolled(gpu):
    assert_unpinned(gpu, RUNNING_SUMS, sums([3, 7, 5, 8, 1, 6, 2], [6, 5, 7, 6, 5, 6, 8]))


def test_a_few_plans_serve_every_length_of_a_scan(idle):
    lengths = [*range(129, 257)]
    assert plan_count(idle, RUNNING_SUMS, sums(lengths, [4] * len(lengths))) < 40


@pytest.mark.parametrize("form", ["up to a size", "an inner loop on the counter"])
def test_a_loop_may_count_up_to_a_size(gpu, form):
    feeds = [feed | {"given": np.array(np.int32(0))} for feed in rows([2, 3, 4, 1, 0, 6, 5, 3])]
    assert_unpinned(gpu, COUNTING[form], feeds)


GROWING = parsed("""
g (float[n, 4] x, int64 count) => (float[] y) <int64[1] down = {0}> {
    y = Loop(count, "", x) <body = b (int64 i, bool go, float[] s) => (go, float[] t) {
        top = ReduceMax(s, down)
        next = Neg(top)
        t = Concat<axis = 0>(s, next)
    }>
}""")


def growths(lengths, counts):
    return [
        feed | {"count": np.array(count)} for feed, count in zip(rows(lengths), counts, strict=True)
    ]


def test_a_state_may_grow(gpu):
    assert_unpinned(gpu, GROWING, growths([5, 6, 7, 5, 1, 6], [1, 2, 1, 3, 2, 0]))


def test_a_state_that_grows_meets_the_same_plans_again(idle):
    short, long = (
        plan_count(idle, GROWING, growths([1100, 1101, 1102], [1, 2, count])) for count in (95, 895)
    )
    assert long <= short + 2


def test_tensors_of_differing_shapes_are_appended(gpu):
    assert_right_in_a_row(gpu, BAGS, [bags(count) for count in (2, 3, 4, 1, 3)])


# ---- Sequences ----


def test_a_sequence_may_have_a_varying_length(gpu):
    model = parsed("""
    g (float[n, 4] x, int64 at) => (float[] joined, float[] picked, int64 length)
    <int64 two = {2}, int64 last = {-1}> {
        pairs = SplitToSequence(x, two)
        picked = SequenceAt(pairs, last)
        fewer = SequenceErase(pairs, at)
        more = SequenceInsert(fewer, picked, at)
        joined = ConcatFromSequence<axis = 0>(more)
        length = SequenceLength(fewer)
    }""")
    lengths, places = [12, 14, 13, 16, 15, 10, 9, 1, 0, 14], [2, 3, 2, 3, -3, 5, 4, 0, 0, 2]
    feeds = [feed | {"at": np.array(at)} for feed, at in zip(rows(lengths), places, strict=True)]
    assert_unpinned(gpu, model, feeds)


def test_a_sequence_of_a_varying_length_is_mapped(gpu):
    model = parsed("""
    g (float[n, 4] x) => (float[] y) {
        all = SplitToSequence<keepdims = 0>(x)
        turned = SequenceMap(all) <body = b (float[4] s) => (float[4] t) { t = Neg(s) }>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(turned)
    }""")
    assert_unpinned(gpu, model, rows([2, 3, 4, 1, 0, 6, 3]))
