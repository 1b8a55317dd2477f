"""If, loops, sequences, optionals and local functions. The models are in ONNX's text syntax."""

import re
import sys

import numpy as np
import onnx
import pytest
from harness import assert_close, oracle, stage

f32, i64 = np.float32, np.int64
LONG = 150  # more iterations than are unrolled, with whole batches and a part of one


def ramp(*shape):
    return np.sin(np.arange(np.prod(shape), dtype=f32)).reshape(shape)


def parsed(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(header + text)


def function(text, opset=18, overload=""):
    imports = f'opset_import: ["": {opset}, "local": 1]'
    return f'<domain: "local", overload: "{overload}", {imports}> {text}\n'


def agrees(device, model, **inputs):
    inputs = {name: np.asarray(value) for name, value in inputs.items()}
    assert_close(device.run(model, "--noTF32", inputs=inputs), oracle(model, inputs))


def launches(cpu, model, **inputs):
    return cpu.inspect(model, inputs={name: np.asarray(value) for name, value in inputs.items()})


# ---- If ----

SQUEEZE_IF_ONE = parsed("""
g (float[n, 4] x) => (float[] y) <int64[1] zero = {0}, int64[1] one = {1}> {
    rows = Shape<end = 1>(x)
    is_one = Equal(rows, one)
    before = Neg(x)
    picked = If(is_one) <
        then_branch = a () => (float[] squeezed) { [drop] squeezed = Squeeze(before, zero) },
        else_branch = b () => (float[] kept) { kept = Abs(before) }>
    y = Neg(picked)
}""")


@pytest.mark.parametrize("rows", [1, 3])
def test_a_branch_that_shapes_decide_fuses_with_its_surroundings(cpu, rows):
    agrees(cpu, SQUEEZE_IF_ONE, x=ramp(rows, 4))
    (launch,) = launches(cpu, SQUEEZE_IF_ONE, x=ramp(rows, 4))
    assert ("If_3/else_branch/Abs_0" in launch["nodes"]) == (rows == 3)


@pytest.mark.parametrize("x", [[1, 2, 3, 4], [1, -9, 3, 4], [-1, -2, -3, -4]])
def test_nested_branches_that_values_decide(device, x):
    model = parsed("""
    g (float[4] x) => (float[] y, float[] z) <float zero = {0}> {
        z = Neg(x)
        total = ReduceSum(x)
        is_positive = Greater(total, zero)
        y = If(is_positive) <
            then_branch = a () => (float[] same) { same = Identity(z) },
            else_branch = b () => (float[] inner) {
                most = ReduceMax(x)
                has_positive = Greater(most, zero)
                inner = If(has_positive) <
                    then_branch = c () => (float[] square) <int64[2] shape = {2, 2}> {
                        square = Reshape(z, shape)
                    },
                    else_branch = d () => (float[] none) { none = Constant<value = float[0] {}>() }>
            }>
    }""")
    agrees(device, model, x=f32(x))


# ---- Loop ----

COUNTED = parsed("""
g (float[4] x, int64 count) => (float[4] y, float[n, 4] all) {
    start = Neg(x)
    last, all = Loop(count, "", start) <body = b (int64 i, bool go, float[4] s)
                                                 => (bool go_on, float[4] next, float[4] seen) {
        go_on = Identity(go)
        step = Cast<to = 1>(i)
        [inner] next = Sub(step, s)
        seen = Identity(s)
    }>
    y = Abs(last)
}""")


@pytest.mark.parametrize("count", [-1, 0, 1, 3, 64, 65, 96, 97, LONG])
def test_counted_loop(cpu, count):
    agrees(cpu, COUNTED, x=ramp(4), count=count)


def test_a_short_loop_fuses_with_its_surroundings(cpu):
    model = parsed("""
    g (float[4] x) => (float[4] y) <int64 count = {5}> {
        [before] start = Neg(x)
        last = Loop(count, "", start) <body = b (int64 i, bool go, float[4] s) => (go, next) {
            [inner] next = Sin(s)
        }>
        [after] y = Abs(last)
    }""")
    assert [launch["nodes"] for launch in launches(cpu, model, x=ramp(4))] == [
        ["before", "inner", "after"]
    ]


WHILE = parsed("""
g (float[4] x, float limit) => (float[4] y, int64 steps, float[n, 4] all)
<bool yes = {1}, int64 zero = {0}, int64 one = {1}, int64 most = {100000}> {
    y, steps, all = Loop(most, yes, x, zero) <body = b (int64 i, bool go, float[4] s, int64 n)
                                    => (bool go_on, float[4] next, int64 more, float[4] seen) {
        next = Add(s, x)
        more = Add(n, one)
        top = ReduceMax<keepdims = 0>(next)
        go_on = Less(top, limit)
        seen = Identity(next)
    }>
}""")


def test_loop_that_data_ends(device):
    agrees(device, WHILE, x=f32([1, 0.5, -2, 0]), limit=f32(40))


def test_a_long_loop_replays_the_same_few_plans(emulator):
    inputs = {"x": f32([1, 0.5, -2, 0]), "limit": np.array(f32(1000))}
    assert_close(emulator.run(WHILE, inputs=inputs, EMULATOR_TRACE=1), oracle(WHILE, inputs))
    assert emulator.log.count("call cuGraphLaunch") > 990
    assert emulator.log.count("call cuGraphInstantiate") <= 4
    assert emulator.log.count("call cuMemAlloc") < 40


PEAK_KIB = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def test_a_long_loop_holds_no_memory_for_its_iterations(cpu, tmp_path):
    arguments = stage(COUNTED, {"x": ramp(4), "count": np.array(30000)}, tmp_path)
    arguments += ["--device=cpu", f"--outputDir={tmp_path}"]
    options = cpu.environment["ASAN_OPTIONS"] + ":quarantine_size_mb=1"
    command = [sys.executable, "-c", PEAK_KIB, cpu.program, "run", *arguments]
    process = cpu.execute(*command, ASAN_OPTIONS=options)
    assert process.returncode == 0, cpu.log
    assert int(process.stdout.split()[-1]) < 60 << 10
    assert np.load(tmp_path / "all.npy").shape == (30000, 4)


def test_states_that_trade_places_and_nested_loops(cpu):
    model = parsed("""
    g (float[2] x, int64 outer, int64 inner) => (float[2] p, float[2] q, float[2] r, all) {
        minus = Neg(x)
        p, q, r, all = Loop(outer, "", x, minus, x) <body = b (int64 i, bool go, float[2] a,
                float[2] b, float[2] c) => (go, b, c, float[2] d, float[m, 2] rows) {
            d, rows = Loop(inner, "", a) <body = c (int64 j, bool on, float[2] s)
                                                    => (on, float[2] t, float[2] u) {
                u = Add(s, b)
                t = Sin(u)
            }>
        }>
    }""")
    for outer, inner in [(3, 2), (70, 3), (3, 70), (64, 64)]:
        inputs = {"x": ramp(2), "outer": np.array(outer), "inner": np.array(inner)}
        a, b, c, rows = ramp(2), -ramp(2), ramp(2), []
        for _ in range(outer):
            for _ in range(inner):
                rows.append(a + b)
                a = np.sin(rows[-1])
            a, b, c = b, c, a
        expected = {"p": a, "q": b, "r": c, "all": f32(rows).reshape(outer, inner, 2)}
        assert_close(cpu.run(model, inputs=inputs), expected, atol=1e-4)


GROWING = parsed("""
g (float[1] x, float limit) => (float[n] y) <bool yes = {1}, int64[1] last = {-1}> {
    y = Loop("", yes, x) <body = b (int64 i, bool go, float[n] s) => (bool go_on, float[m] next) {
        tail = Gather(s, last)
        token = Add(tail, x)
        next = Concat<axis = 0>(s, token)
        go_on = Less(token, limit)
    }>
}""")


def test_a_state_that_grows_past_the_cache_of_plans(device):
    agrees(device, GROWING, x=f32([1]), limit=f32(600))


def test_a_slice_that_moves_takes_no_plan_for_each_place(cpu):
    model = parsed("""
    g (float[2, n] x, int64 count) => (float[2, m] y)
    <int64[1] three = {3}, int64[1] axis = {1}> {
        empty = SequenceEmpty()
        parts = Loop(count, "", empty) <body = b (int64 i, bool go, seq(float[]) s)
                                                 => (bool go_on, seq(float[]) next) {
            go_on = Identity(go)
            start = Mul(i, three)
            end = Add(start, three)
            part = Slice(x, start, end, axis)
            next = SequenceInsert(s, part)
        }>
        y = ConcatFromSequence<axis = 1>(parts)
    }""")
    agrees(cpu, model, x=ramp(2, 3 * LONG - 4), count=LONG)
    counts = [len(launches(cpu, model, x=ramp(2, 3 * n), count=n)) for n in (100, 200)]
    assert counts[0] == counts[1]


def test_each_iteration_draws_its_own_numbers(cpu):
    model = parsed("""
    g (int64 count) => (double[n] all) {
        all = Loop(count, "") <body = b (int64 i, bool go) => (go, double[1] drawn) {
            drawn = RandomUniform<shape = [1], dtype = 11>()
        }>
    }""")
    assert len(np.unique(cpu.run(model, inputs={"count": np.array(LONG)})["all"])) == LONG


def test_a_loop_that_builds_strides_from_shapes(cpu):
    """As exporters spell as_strided: every condition and length is known, so nothing waits."""
    model = parsed("""
    g (float[n] x) => (float[] y)
    <int64[2] sizes = {3, 2}, int64[2] strides = {2, 5}, int64 zero = {0}, int64 one = {1},
     int64[1] unit = {1}, int64[1] flat = {-1}> {
        rank = Size(sizes)
        empty = SequenceEmpty<dtype = 7>()
        indices, ones = Loop(rank, "", zero, empty) <body = b (int64 i, bool go, int64[] sum,
                seq(int64[]) units) => (bool go_on, int64[] more, seq(int64[]) longer) {
            go_on = Identity(go)
            back = Sub(rank, i)
            axis = Sub(back, one)
            size = Gather(sizes, axis)
            stride = Gather(strides, axis)
            steps = Range(zero, size, one)
            offsets = Mul(steps, stride)
            is_first = Equal(i, zero)
            shape = If(is_first) <
                then_branch = t () => (int64[] only) { only = Identity(flat) },
                else_branch = e () => (int64[] joined) {
                    tail = ConcatFromSequence<axis = 0>(units)
                    joined = Concat<axis = 0>(flat, tail)
                }>
            placed = Reshape(offsets, shape)
            more = Add(sum, placed)
            longer = SequenceInsert(units, unit)
        }>
        y = Gather(x, indices)
    }""")
    agrees(cpu, model, x=ramp(12))
    assert len(launches(cpu, model, x=ramp(12))) == 1


# ---- Scan ----

SCAN = parsed("""
g (float[2] h, float[2, n] x, float[n, 2] w) => (float[2] y, float[2, n] p, float[n, 2] q) {
    y, p, q = Scan(h, x, w) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
            scan_input_directions = [1, 0], scan_output_axes = [1, 0],
            scan_output_directions = [0, 1],
            body = b (float[2] s, float[2] a, float[2] b) => (float[2] t, float[2] u, float[2] v) {
        t = Add(s, a)
        u = Identity(t)
        v = Mul(a, b)
    }>
}""")


@pytest.mark.parametrize("length", [1, 5, LONG])
def test_scan_on_any_axis_in_either_direction(cpu, length):
    agrees(cpu, SCAN, h=ramp(2), x=ramp(2, length), w=ramp(length, 2))


def test_scan_of_nothing(cpu):
    outputs = cpu.run(SCAN, inputs={"h": ramp(2), "x": ramp(2, 0), "w": ramp(0, 2)})
    assert_close(outputs, {"y": ramp(2), "p": ramp(2, 0), "q": ramp(0, 2)})


BATCHED_SCAN = """
g (float[2, 3] h, float[2, n, 3] x, int64[2] lengths) => (float[2, 3] y, float[2, n, 3] all) {
    y, all = Scan(LENGTHS, h, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[3] s, float[3] a) => (float[3] t, float[3] u) {
        t = Add(s, a)
        u = Neg(t)
    }>
}"""


@pytest.mark.parametrize("length", [4, 70])
def test_scan_of_opset_8_has_a_batch(cpu, length):
    model = parsed(BATCHED_SCAN.replace("LENGTHS", '""'), 8)
    agrees(cpu, model, h=ramp(2, 3), x=ramp(2, length, 3), lengths=[1, 1])


# ---- Sequences and optionals ----


def test_sequence_operators(device):
    model = parsed("""
    g (float[7, 2] x, int64 at) => (float[] joined, float[] picked, float[] row, int64 length,
                                    float[] stacked, float[] listed)
    <int64 three = {3}, int32 back = {-2}, int64 one = {1}, int64[4] sizes = {2, 2, 0, 3}> {
        threes = SplitToSequence(x, three)
        minus = Neg(x)
        more = SequenceInsert(threes, minus, one)
        fewer = SequenceErase(more, back)
        longer = SequenceInsert(fewer, x)
        other = SequenceInsert(fewer, minus)
        shorter = SequenceErase(longer)
        length = SequenceLength(shorter)
        joined = ConcatFromSequence<axis = 0>(longer)
        picked = SequenceAt(other, at)
        rows = SplitToSequence<keepdims = 0>(x)
        row = SequenceAt(rows, at)
        stacked = ConcatFromSequence<axis = -1, new_axis = 1>(rows)
        parts = SplitToSequence<axis = -2>(x, sizes)
        rest = SequenceErase(parts, one)
        listed = ConcatFromSequence<axis = 0>(rest)
    }""")
    agrees(device, model, x=ramp(7, 2), at=-1)


@pytest.mark.parametrize("new_axis", [0, 1])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_parts_are_joined_along_another_axis(cpu, axis, new_axis):
    model = parsed(f"""
    g (float[2, 6, 3] x) => (float[] y) <int64 two = {{2}}> {{
        parts = SplitToSequence<axis = 1>(x, two)
        y = ConcatFromSequence<axis = {axis}, new_axis = {new_axis}>(parts)
    }}""")
    agrees(cpu, model, x=ramp(2, 6, 3))


RECURRENCE = parsed("""
g (float[n, 4] x, float[4] h) => (float[n, 4] y) <int64 one = {1}> {
    rows = SplitToSequence<keepdims = 0>(x, one)
    count = SequenceLength(rows)
    empty = SequenceEmpty()
    last, states = Loop(count, "", h, empty) <body = b (int64 i, bool go, float[4] s,
            seq(float[4]) all) => (bool go_on, float[4] next, seq(float[4]) more) {
        go_on = Identity(go)
        row = SequenceAt(rows, i)
        next = Sub(row, s)
        more = SequenceInsert(all, next)
    }>
    y = ConcatFromSequence<axis = 0, new_axis = 1>(states)
}""")


def test_a_long_loop_reads_one_sequence_and_grows_another(device):
    agrees(device, RECURRENCE, x=ramp(LONG, 4), h=ramp(4))


def test_more_iterations_take_no_more_plans(cpu):
    counts = [len(launches(cpu, RECURRENCE, x=ramp(n, 4), h=ramp(4))) for n in (200, 2120)]
    assert counts[0] == counts[1]


def test_sequences_that_part_ways_in_long_loops(cpu):
    """Both later loops append to what the first has piled up, one of them only now and then."""
    model = parsed("""
    g (float[n, 1] x, int64 count) => (float[] p, float[] q, float[] r) <float zero = {0}> {
        empty = SequenceEmpty()
        base = Loop(count, "", empty) <body = a (int64 i, bool go, seq(float[]) s)
                                                => (bool on, seq(float[]) t) {
            on = Identity(go)
            row = Gather(x, i)
            t = SequenceInsert(s, row)
        }>
        some, every = Loop(count, "", base, base) <body = b (int64 i, bool go, seq(float[]) s,
                seq(float[]) u) => (bool on, seq(float[]) t, seq(float[]) v) {
            on = Identity(go)
            row = Gather(x, i)
            minus = Neg(row)
            v = SequenceInsert(u, minus)
            is_positive = Greater(row, zero)
            t = If(is_positive) <
                then_branch = c () => (seq(float[]) longer) { longer = SequenceInsert(s, row) },
                else_branch = d () => (seq(float[]) same) { same = Identity(s) }>
        }>
        p = ConcatFromSequence<axis = 0>(base)
        q = ConcatFromSequence<axis = 0>(some)
        r = ConcatFromSequence<axis = 0>(every)
    }""")
    agrees(cpu, model, x=ramp(LONG, 1), count=LONG)


@pytest.mark.parametrize("length", [7, 2 * LONG, 2 * LONG + 1])
def test_sequence_map(cpu, length):
    model = parsed("""
    g (float[n] x, float[1] shift) => (float[] y, int64[] z) <int64 two = {2}> {
        parts = SplitToSequence(x, two)
        sums, shapes = SequenceMap(parts, shift, parts) <body = b (float[] a, float[1] s,
                float[] again) => (float[] sum, int64[1] shape) {
            square = Mul(a, again)
            sum = Add(square, s)
            shape = Shape(a)
        }>
        y = ConcatFromSequence<axis = 0>(sums)
        z = ConcatFromSequence<axis = 0>(shapes)
    }""")
    agrees(cpu, model, x=ramp(length), shift=f32([3]))


@pytest.mark.parametrize("wanted", [True, False])
def test_optionals(cpu, wanted):
    model = parsed("""
    g (float[3] x, bool wanted) => (float[3] y, bool has) {
        maybe = If(wanted) <
            then_branch = a () => (optional(float[3]) some) { some = Optional(x) },
            else_branch = b () => (optional(float[3]) none) { none = Optional<type = float[3]>() }>
        has = OptionalHasElement(maybe)
        y = If(has) <
            then_branch = c () => (float[3] got) { got = OptionalGetElement(maybe) },
            else_branch = d () => (float[3] minus) { minus = Neg(x) }>
    }""")
    agrees(cpu, model, x=ramp(3), wanted=wanted)


# ---- Functions ----


def test_functions_with_attributes_defaults_and_omitted_inputs(cpu):
    model = parsed(
        """
        g (float[4] x) => (float[4] a, float[4] b, float[4] c, float[4] d) <float top = {0.1}> {
            a = local.Outer<slope = 0.5>(x)
            b = local.Outer(x)
            c = local.Leak(x, top)
            [call] d = local.Twice<slope = 3.0>(x)
        }"""
        + function("Outer <slope> (x) => (y) { y = local.Leak<alpha: float = @slope>(x) }")
        + function("""Leak <alpha: float = 0.25> (x, most) => (y) {
            [leak] t = LeakyRelu<alpha: float = @alpha>(x)
            y = Clip(t, "", most)
        }""")
        + function("""Twice <slope> (x) => (y) {
            two = Constant<value_int = 2>()
            y = Loop(two, "", x) <body = b (int64 i, bool go, float[4] s) => (go, next) {
                [again] next = local.Leak<alpha: float = @slope>(s)
            }>
        }""")
    )
    x = ramp(5)[1:]
    slopes = {"a": 0.5, "b": 0.25, "c": 0.25, "d": 9}
    expected = {name: np.where(x < 0, f32(slope) * x, x) for name, slope in slopes.items()}
    expected["c"] = np.minimum(expected["c"], f32(0.1))
    assert_close(cpu.run(model, inputs={"x": x}), expected)
    nodes = [node for launch in launches(cpu, model, x=x) for node in launch["nodes"]]
    assert {"call/again/leak", "Outer_0/Leak_0/leak"} <= set(nodes)


def test_overloads_have_their_own_opsets(cpu):
    """Softmax takes all axes from the second on before opset 13, and only the last since."""
    body = "Soft (x) => (y) { y = Softmax(x) }"
    graph = "g (float[1, 2, 4] x) => (a, b) { a = local.Soft:old(x) b = local.Soft:new(x) }"
    model = parsed(graph + function(body, 11, "old") + function(body, 13, "new"))
    outputs = cpu.run(model, inputs={"x": np.zeros((1, 2, 4), f32)})
    assert (outputs["a"] == 0.125).all() and (outputs["b"] == 0.25).all()


def test_a_graph_that_is_passed_to_a_function_sees_its_callers_names(cpu):
    model = parsed(
        """
        g (float[3] x, bool c) => (float[3] y) {
            t = Abs(x)
            y = local.Unless<action = a () => (float[3] r) { r = Add(t, t) }>(c, x)
        }"""
        + function("""Unless <action> (c, x) => (y) {
            t = Neg(x)
            y = If(c) <then_branch = a () => (t) {}, else_branch: graph = @action>
        }""")
    )
    for c, y in [(True, -ramp(3)), (False, 2 * abs(ramp(3)))]:
        assert_close(cpu.run(model, inputs={"x": ramp(3), "c": np.array(c)})["y"], y)


def chain_of_functions(depth, calls):
    """Each function calls the next `calls` times."""
    text = "g (float[3] x) => (float[3] y) { y = local.F0(x) }"
    for i in range(depth - 1):
        body = " ".join(f"t{j + 1} = local.F{i + 1}(t{j})" for j in range(calls))
        text += function(f"F{i} (t0) => (t{calls}) {{ {body} }}")
    return parsed(text + function(f"F{depth - 1} (x) => (y) {{ y = Neg(x) }}"))


def test_limits_of_nesting_and_size(cpu):
    inputs = {"x": ramp(3)}
    assert_close(cpu.run(chain_of_functions(100, 1), inputs=inputs)["y"], -ramp(3))
    assert "nest more than 100 deep" in cpu.refusal(chain_of_functions(101, 1), inputs=inputs)
    assert "expand to more than" in cpu.refusal(chain_of_functions(6, 100), inputs=inputs)


# ---- Refusals ----


def test_one_message_lists_unsupported_nodes_at_every_depth(cpu):
    model = parsed(
        """
        g (float[3] x, bool c) => (float[3] y) {
            [top] t = Unheard(x)
            [choice] y = If(c) <
                then_branch = a () => (r) { unused = Unneeded(t) r = Unheard(t) },
                else_branch = b () => (r) { [call] r = local.F(t) }>
        }"""
        + function("F (x) => (y) { [odd] t = Relu<slope = 2.0>(x) y = local.Missing(t) }")
    )
    assert (
        'The nodes: Unheard ("top", "choice/then_branch/Unheard_1"); '
        'Relu with attribute slope ("call/odd"); local.Missing ("call/Missing_1")'
    ) in cpu.refusal(model, inputs={"x": ramp(3), "c": np.array(True)})


BRANCHES = "then_branch = a () => (x) {}, else_branch = b () => (x) {}"
BAD_GRAPHS = [
    (f"y = If(x) <{BRANCHES}>", "its condition is 3 float32, not one bool"),
    (f"y, z = If(yes) <{BRANCHES}>", '"then_branch" has 1 outputs, not 2'),
    ("y = If(yes) <then_branch = a () => (x) {}>", '"else_branch" is missing'),
    (f"y = If(yes) <{BRANCHES.replace('(x)', '(y)')}>", "form a cycle"),
    (f"y = If(yes) <{BRANCHES.replace('(x)', '(q)')}>", 'nothing defines output "q"'),
    ("y = Loop(two, yes, x) <body = b (i, c) => (c, x) {}>", '"body" has 2 inputs, not 3'),
    ("y = Loop(two, yes, x) <body = b (i, c, s) => (c) {}>", "needs at least 2"),
    ("y, z = Loop(two, yes, x) <body = b (i, c, s) => (c, s) {}>", "its body gives 1"),
    ('y = Loop(two, yes, "") <body = b (i, c, s) => (c, s) {}>', "input 3 of 3 is missing"),
    ('y = Loop(two, yes, x) <body = b (i, c, s) => (c, t) { t = Identity("") }>', "missing"),
    ("y = Loop(x, yes) <body = b (i, c) => (c, x) {}>", "trip count is 3 float32, not one int64"),
    ("y = Loop(two, yes) <body = b (i, c) => (i, x) {}>", "body's condition is scalar int64"),
    ("y = Loop(two, no) <body = b (i, c) => (c, x) {}>", "scan output is not declared"),
    (
        "z, y = Loop(two, yes, x) <body = b (i, c, s) => (c, t, s) { t = ReduceSum(s) }>",
        'scan output "s" changes from 3 to 1',
    ),
    ("y = Scan(x) <num_scan_inputs = 2, body = b (a) => (a) {}>", "must be from 1 to 1"),
    ("y = Scan(two) <num_scan_inputs = 1, body = b (a) => (a) {}>", "out of range for rank 0"),
    ("y = Scan(x, pair) <num_scan_inputs = 2, body = b (a, c) => (a) {}>", "lengths of 3 and 2"),
    (
        "y = Scan(x) <num_scan_inputs = 1, scan_output_axes = [0, 0], body = b (a) => (a) {}>",
        "must be a list of 1 integers",
    ),
    (
        "y = Scan(x) <num_scan_inputs = 1, scan_input_directions = [2], body = b (a) => (a) {}>",
        "only 0 and 1",
    ),
    ("y = SequenceMap(x) <body = b (a) => (a) {}>", '"x" is a tensor, not a sequence'),
    ("s = SequenceConstruct(x) y = Neg(s)", '"s" is a sequence, not a tensor'),
    ("s = SequenceConstruct(x) y = SequenceAt(s, two)", "2 is out of range for a sequence of 1"),
    ("s = SequenceConstruct(x) y = SequenceAt(s, pair)", "not one int32 or int64"),
    ("y = SequenceConstruct(x, two)", "a sequence of float32 cannot hold int64"),
    ("s = SequenceEmpty() y = SequenceErase(s)", "its sequence is empty"),
    ("s = SequenceEmpty() y = ConcatFromSequence<axis = 0>(s)", "its sequence is empty"),
    ("s = SequenceConstruct(pair, two) y = ConcatFromSequence<axis = 0>(s)", "cannot join"),
    ("y = SplitToSequence(x, pair)", "the parts do not add up to 3"),
    ("n = Neg(two) y = SplitToSequence(x, n)", "its parts have a size of -2"),
    ("y = SequenceConstruct(x)", 'output "y" is a sequence: only dense tensors are supported'),
    ("o = Optional<type = float[3]>() y = OptionalGetElement(o)", "its optional is empty"),
    ("y = local.Ping(x)", 'node "Ping_0/Pong_0/Ping_0" (Ping): function "Ping" calls itself'),
    ("y = local.Ping(x, x)", "it has 2 inputs and 1 outputs, but its function has 1 and 1"),
    ("y = local.Future(x)", "its function uses opset 99"),
]


@pytest.mark.parametrize(("nodes", "message"), BAD_GRAPHS, ids=[row[1] for row in BAD_GRAPHS])
def test_bad_graphs(cpu, nodes, message):
    constants = "<bool yes = {1}, bool no = {0}, int64 two = {2}, int64[2] pair = {2, 2}>"
    model = parsed(
        f"g (float[3] x) => (y) {constants} {{ {nodes} }}"
        + function("Ping (x) => (y) { y = local.Pong(x) }")
        + function("Pong (x) => (y) { y = local.Ping(x) }")
        + function("Future (x) => (y) { y = Neg(x) }", 99)
    )
    assert message in cpu.refusal(model, inputs={"x": ramp(3)})


def test_too_many_separate_tensors_cannot_outlast_a_segment(cpu):
    model = parsed("""
    g (float[n] x, int64[m] sizes, int64 at) => (float[] y) {
        parts = SplitToSequence(x, sizes)
        next = Neg(at)
        y = SequenceAt(parts, next)
    }""")
    inputs = {"x": ramp(6000), "sizes": i64([1, 2] * 2000), "at": np.array(3)}
    agrees(cpu, model, **inputs)
    inputs |= {"x": ramp(15000), "sizes": i64([1, 2] * 5000)}
    assert "more than 4096 separate tensors" in cpu.refusal(model, inputs=inputs)


def test_what_is_valid_but_not_supported(cpu):
    assert "Scan with sequence_lens" in cpu.refusal(
        parsed(BATCHED_SCAN.replace("LENGTHS", "lengths"), 8), inputs={"h": ramp(2, 3)}
    )
    for declared in ["seq(float[3])", "optional(seq(float[3]))"]:
        model = parsed(f"g ({declared} x) => (y) {{ y = Identity(x) }}")
        message = cpu.refusal(model, inputs={"x": ramp(3)})
        assert 'input "x": only dense tensors are supported' in message


# ---- The run time ----

# It has the interface that tests/runtime/scenarios/ expects.
SCENARIO_MODEL = parsed("""
g (float[n, 4, h, w] image, float[m, 8] rows) => (float[n, 4, h, w] a, float[m, 8] b)
<bool yes = {1}, float zero = {0}, int64[1] first = {0}> {
    a = Neg(image)
    count = Shape<end = 1>(rows)
    b = Loop(count, yes) <body = b (int64 i, bool go) => (bool go_on, float[8] out) {
        row = Gather(rows, i)
        head = Gather(row, first)
        is_positive = Greater(head, zero)
        go_on = Identity(go)
        out = If(is_positive) <
            then_branch = t () => (float[8] same) { same = Identity(row) },
            else_branch = e () => (float[8] minus) { minus = Neg(row) }>
    }>
}""")


@pytest.mark.parametrize("scenario", ["changing_shapes", "more_shapes_than_plans", "profile"])
def test_scenario_with_a_loop(gpu, play, scenario):
    play(gpu, scenario, SCENARIO_MODEL)


def test_steady_state_of_a_loop_only_copies_and_replays(emulator, play):
    trace = play(emulator, "replay", SCENARIO_MODEL, EMULATOR_TRACE=1).split("steady state")[1]
    assert "call cuGraphLaunch" in trace
    assert not re.search(r"^call \w*(Alloc|Free|Kernel|Create|Begin)", trace, re.MULTILINE)


def test_a_run_that_overflows_the_cache_keeps_its_earliest_plans(emulator, play):
    """Its 560 iterations each need a plan. Dropping the oldest would leave none to replay."""
    model = parsed("""
    g (float[n, 4, h, w] image, float[m, 8] rows) => (float[n, 4, h, w] a, float[k] b)
    <bool yes = {1}, float[1] one = {1}, float limit = {560}, int64[1] last = {-1}> {
        a = Neg(image)
        start = ReduceMax<keepdims = 0>(rows)
        first = Mul(start, one)
        b = Loop("", yes, first) <body = b (int64 i, bool go, float[] s) => (bool on, float[] t) {
            tail = Gather(s, last)
            token = Add(tail, one)
            t = Concat<axis = 0>(s, token)
            on = Less(token, limit)
        }>
    }""")
    trace = play(emulator, "replay", model, EMULATOR_TRACE=1).split("steady state")[1]
    assert trace.count("call cuGraphLaunch") > 4 * 400
