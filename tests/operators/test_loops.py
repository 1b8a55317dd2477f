"""What long loops and long rows of segments cost: waits, plans, launches and allocations."""

import re

import numpy as np
import pytest
from harness import assert_close, oracle
from onnx import numpy_helper
from test_control import agrees, launches, parsed, ramp

f32, i32, i64 = np.float32, np.int32, np.int64


def waits(emulator, model, **inputs):
    """Checks the results, and counts the copies to the host other than those of the outputs."""
    inputs = {name: np.asarray(value) for name, value in inputs.items()}
    outputs = emulator.run(model, "--noTF32", inputs=inputs, EMULATOR_TRACE=1)
    assert_close(outputs, oracle(model, inputs))
    return emulator.log.count("call cuMemcpyDtoH") - sum(y.size > 0 for y in outputs.values())


# ---- Loops that only count ----


def while_loop(before, first, step, kind="int32", result="Identity(plain)"):
    """`before` may compute the first count, and `step` gives the next one, `u`, and `on`."""
    return parsed(f"""
    g (float[n, 4] x, int32 given) => (float[4] y, float[m, 4] all)
    <bool yes = {{1}}, int32 zero = {{0}}, int32 one = {{1}}, int32 three = {{3}},
     float tenth = {{0.1}}, int64 start = {{0}}> {{
        sizes = Shape(x)
        rows = Gather(sizes, start)
        length = Cast<to = 6>(rows)
        rest = Gather(x, start)
        {before}
        end, y, all = Loop("", yes, {first}, rest) <body = b (int64 i, bool go, {kind} t,
                float[4] h) => (bool on, {kind} u, float[4] next, float[4] seen) {{
            {step}
            now = Gather(x, i)
            plain = Sub(now, h)
            next = {result}
            seen = Identity(next)
        }}>
    }}""")


UP = "u = Add(t, one) on = Less(u, length)"
COUNTING = {
    "up to a size": while_loop("", "zero", UP),
    "up to an input": while_loop("", "zero", "u = Add(one, t) on = Less(u, given)"),
    "down from an input": while_loop("", "given", "u = Sub(t, one) on = Greater(u, zero)"),
    "in floats": while_loop(
        "top = Cast<to = 1>(given) most = Mul(top, tenth)",
        "tenth",
        "u = Add(t, tenth) on = Less(u, most)",
        "float",
    ),
    "two conditions": while_loop(
        "",
        "zero",
        "u = Add(t, three) j = Cast<to = 6>(i) k = Add(j, one) p = Less(k, given)"
        " q = Greater(u, zero) on = And(p, q)",
    ),
    "a branch on the counter": while_loop(
        "",
        "zero",
        UP + " r = Mod(t, three) third = Equal(r, zero)",
        result="If(third) <then_branch = a () => (float[4] v) { v = Neg(plain) },"
        " else_branch = c () => (float[4] w) { w = Abs(plain) }>",
    ),
    "an inner loop on the counter": while_loop(
        "",
        "zero",
        UP + " r = Mod(t, three)",
        result="""Loop("", yes, plain) <body = c (int64 j, bool in, float[4] s)
                                                   => (bool again, float[4] v) {
            k = Cast<to = 6>(j) again = Less(k, r) v = Neg(s) }>""",
    ),
}


@pytest.mark.parametrize("form", COUNTING)
def test_a_loop_that_only_counts_never_waits(emulator, form):
    assert waits(emulator, COUNTING[form], x=ramp(101, 4), given=i32(100)) == 0


@pytest.mark.parametrize("form", COUNTING)
def test_more_iterations_of_a_counting_loop_take_no_more_plans(cpu, form):
    short, long = (
        len(launches(cpu, COUNTING[form], x=ramp(n + 1, 4), given=i32(n))) for n in (200, 200 + 960)
    )
    assert long <= short + 4  # a float may count one further


@pytest.mark.parametrize("count", [1, 2, 3, 32, 33, 34, 65])
def test_a_counting_loop_ends_anywhere_in_a_batch(cpu, count):
    agrees(cpu, COUNTING["down from an input"], x=ramp(count, 4), given=i32(count))


@pytest.mark.parametrize("given", [7, 30])
def test_a_float16_counter_ends_its_loop_where_the_cpu_does(cpu, emulator, given):
    """A kernel need not round between iterations, but the host, which counts them, does."""
    before = "step = Cast<to = 10>(tenth) most = Cast<to = 10>(given)"
    model = while_loop(before, "step", "u = Add(t, step) on = Less(u, most)", "float16")
    inputs = {"x": ramp(400, 4), "given": np.asarray(i32(given))}
    assert_close(emulator.run(model, inputs=inputs), cpu.run(model, inputs=inputs))


def test_a_computed_limit_is_waited_for_only_at_the_start(emulator):
    """Once for the first condition, and once for the limit itself."""
    before = "same = Equal(x, x) marks = Cast<to = 6>(same) most = ReduceSum<keepdims = 0>(marks)"
    model = while_loop(before, "three", "u = Add(t, three) on = Less(u, most)")
    model.graph.node[-1].input[0] = "rows"
    assert waits(emulator, model, x=ramp(150, 4), given=i32(0)) <= 2


def test_a_batch_of_iterations_takes_one_launch_for_each(cpu):
    model = parsed("""
    g (float[n, 1, 32] x, float[1, 32] rest) => (float[n, 1, 32] y)
    <bool yes = {1}, int32 zero = {0}, int32 one = {1}, int32 length = {96}> {
        end, last, y = Loop("", yes, zero, rest) <body = b (int64 i, bool go, int32 t,
                float[1, 32] h) => (bool on, int32 u, float[1, 32] next, float[1, 32] seen) {
            now = Gather(x, t)
            fed_back = MatMul(h, w)
            next = Add(now, fed_back)
            seen = Identity(next)
            u = Add(t, one)
            on = Less(u, length)
        }>
    }""")
    model.graph.initializer.append(numpy_helper.from_array(ramp(32, 32), "w"))
    assert 96 <= len(launches(cpu, model, x=ramp(96, 1, 32), rest=ramp(1, 32))) < 106


def test_a_state_that_is_only_handed_on_stays_a_constant(cpu):
    model = parsed("""
    g (float[4] x, int64 count) => (float[4] y) <int64[2] square = {2, 2}, int64[1] flat = {4}> {
        y, same = Loop(count, "", x, square) <body = b (int64 i, bool go, float[4] s, int64[2] k)
                                                        => (go, float[4] t, int64[2] m) {
            matrix = Reshape(s, k)
            turned = Transpose(matrix)
            t = Reshape(turned, flat)
            m = Identity(k)
        }>
    }""")
    agrees(cpu, model, x=ramp(4), count=151)
    assert not [
        operand
        for launch in launches(cpu, model, x=ramp(4), count=151)
        for operand in launch["operands"]
        if operand["shape"] == "2"
    ]


def test_a_long_counting_loop_can_be_captured(gpu, play):
    model = parsed("""
    g (float[n, 4, h, w] image, float[m, 8] rows) => (float[n, 4, h, w] a, float[m, 8] b)
    <bool yes = {1}, int32 zero = {0}, int32 one = {1}, int32 most = {100}> {
        a = Neg(image)
        end, b = Loop("", yes, zero, rows) <body = b (int64 i, bool go, int32 t, float[m, 8] s)
                                                      => (bool on, int32 u, float[m, 8] next) {
            u = Add(t, one)
            on = Less(u, most)
            next = Sub(rows, s)
        }>
    }""")
    play(gpu, "callers_capture", model)


def test_an_index_that_the_host_follows_is_checked(device):
    model = while_loop(
        "limits = Constant<value_ints = [9, 9, 9]>()",
        "zero",
        "u = Add(t, given) [past] most = Gather(limits, t) on = Less(i, most)",
    )
    message = device.refusal(model, inputs={"x": ramp(9, 4), "given": np.array(i32(1))})
    assert '"past"' in message and "out of range" in message


# ---- Loops that slice by their inputs ----

BAGS = parsed("""
g (float[n, 2] x, int64[m] offsets) => (float[k, 2] sums, float[j, 2] joined)
<int64[1] first = {0}, int64[1] one = {1}, int64[1] last = {-1}, int64[1] all = {1000000}> {
    starts = Slice(offsets, first, last)
    ends = Slice(offsets, one, all)
    count = Size(starts)
    none = SequenceEmpty()
    bags, sums = Loop(count, "", none) <body = b (int64 i, bool go, seq(float[]) s)
                                                 => (bool on, seq(float[]) t, float[2] sum) {
        on = Identity(go)
        at = Unsqueeze(i, first)
        start = Gather(starts, at)
        end = Gather(ends, at)
        bag = Slice(x, start, end)
        sum = ReduceSum<keepdims = 0>(bag, first)
        t = SequenceInsert(s, bag)
    }>
    joined = ConcatFromSequence<axis = 0>(bags)
}""")


def bags(count):
    offsets = np.cumsum(np.random.default_rng(count).integers(0, 3, count + 1))
    return {"x": ramp(offsets[-1], 2), "offsets": offsets}


def test_slices_at_offsets_wait_only_for_the_offsets(emulator):
    assert waits(emulator, BAGS, **bags(150)) <= 3


def test_tensors_of_differing_shapes_are_appended_by_a_few_plans(cpu):
    agrees(cpu, BAGS, **bags(5000))
    assert len(launches(cpu, BAGS, **bags(2000))) < 150


@pytest.mark.parametrize("seed", range(4))
def test_an_append_buffer_of_differing_shapes_is_a_sequence_like_any_other(cpu, seed):
    model = parsed("""
    g (float[3, 3] x, int64[n] widths, int64 at) => (float[] joined, float[] picked, int64 length)
    <int64[1] zero = {0}, int64[1] axis = {1}> {
        count = Size(widths)
        some = SplitToSequence<axis = 1>(x)
        parts = Loop(count, "", some) <body = b (int64 i, bool go, seq(float[]) s)
                                                => (bool on, seq(float[]) v) {
            on = Identity(go)
            place = Unsqueeze(i, zero)
            width = Gather(widths, place)
            step = Cast<to = 1>(i)
            moved = Add(x, step)
            t = SequenceInsert(s, moved)
            part = Slice(moved, zero, width, axis)
            v = SequenceInsert(t, part)
        }>
        fewer = SequenceErase(parts, at)
        joined = ConcatFromSequence<axis = 1>(fewer)
        picked = SequenceAt(fewer, at)
        length = SequenceLength(fewer)
    }""")
    random = np.random.default_rng(seed)
    widths = random.integers(0, 4, random.integers(1, 80))
    agrees(cpu, model, x=ramp(3, 3), widths=widths, at=random.integers(2 * len(widths)))


# ---- Growth ----


def allocated_mib(cpu, model, inputs):
    """All that a run on the CPU allocates, freed or not."""
    options = cpu.environment["ASAN_OPTIONS"] + ":atexit=1:print_stats=1"
    cpu.run(model, inputs=inputs, ASAN_OPTIONS=options)
    return int(re.search(r"Stats: (\d+)M malloced", cpu.log)[1])


def row_of_computed_shapes(count):
    """It also sums their sizes."""
    links = " ".join(
        f"k{i} = Greater(x{i}, low) c{i} = Compress(x{i}, k{i}) x{i + 1} = Neg(c{i})"
        f" s{i} = Size(c{i}) n{i + 1} = Add(n{i}, s{i})"
        for i in range(count)
    )
    signature = f"(float[4] x0) => (float[] x{count}, int64 n{count})"
    graph = f"g {signature} <float low = {{-2}}, int64 n0 = {{0}}> {{ {links} }}"
    return parsed(graph), {"x0": ramp(4)}


def classes(count):
    """What each class selects stays alive until the end, with its size, and a loop reads some."""
    links = " ".join(
        f"y{i} = Add(x, bar{i % 5}) k{i} = Greater(y{i}, zero) c{i} = Compress(y{i}, k{i})"
        f" s{i} = Shape(c{i}) t{i} = Identity(c{i})"
        + (i % 40 == 39)
        * f""" l{i} = Loop(laps, "", x) <body = b (int64 j, bool go, float[4] h)
                => (bool on, float[4] next) {{
                    on = Identity(go) sum = ReduceSum(c{i - 38}) next = Sub(sum, h) }}>"""
        for i in range(count)
    )
    parts = [f"{kind}{i}" for i in range(count) for kind in ("c", "t", "l")[: 2 + (i % 40 == 39)]]
    bars = ", ".join(f"float bar{i} = {{{i - 2}}}" for i in range(5))
    graph = f"""g (float[4] x) => (float[] all, int64[] sizes, float[] c0)
    <float zero = {{0}}, int64 laps = {{70}}, {bars}> {{
        {links}
        all = Concat<axis = 0>(x, {", ".join(parts)})
        sizes = Concat<axis = 0>({", ".join(f"s{i}" for i in range(count))})
    }}"""
    return parsed(graph), {"x": f32([-1.5, -0.5, 0.5, 1.5])}


def test_many_tensors_outlive_many_segments(device):
    model, inputs = classes(85)
    assert_close(device.run(model, inputs=inputs), oracle(model, inputs))


@pytest.mark.parametrize(
    "form", [row_of_computed_shapes, classes, lambda count: (BAGS, bags(count))]
)
def test_ten_times_the_segments_allocate_under_fifteen_times_as_much(cpu, form):
    small, large = (allocated_mib(cpu, *form(count)) for count in (200, 2000))
    assert large < 15 * small
