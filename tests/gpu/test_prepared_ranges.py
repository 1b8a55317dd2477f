"""Once both ends of a range are prepared, no shape in it compiles, tunes, plans or takes memory.

FASTINFER_TEST_SEEDS=N tries N random graphs, to hunt for faults.
"""

import os
import re

import numpy as np
import pytest
from call_costs import Case, costs_of
from dynamic_graph import DynamicGraph
from harness import Model, idle_device, serialized
from many_shapes import varying
from onnx import helper

SEEDS = range(int(os.environ.get("FASTINFER_TEST_SEEDS", "12")))
STEPS, RUNS = 8, 100


class PreparedGraph(DynamicGraph):
    """With a range for each axis. One of `other` follows that of `x`, or else is always 1."""

    def __init__(self, seed):
        super().__init__(seed)
        self.grow(STEPS)
        sides = [(self.rng.choice([1, 3, 6, 9]), self.rng.randint(10, 40)) for _ in range(2)]
        self.ranges = [(1, self.rng.randint(1, 5)), (self.channels, self.channels), *sides]
        self.follows = [self.rng.random() < 0.5 for _ in self.ranges]

    def compress(self, x):
        """No range of inputs bounds the shapes that follow from values."""
        return

    def feed(self, shape):
        other = np.where(self.follows, shape, 1)
        return {"x": np.zeros(shape, np.float32), "other": np.zeros(other, np.float32)}

    def ends(self):
        return [self.feed(shape) for shape in zip(*self.ranges, strict=True)]

    def feed_in_range(self):
        """Often at an end of a range."""
        sizes = [[*ends, *(self.rng.randint(*ends) for _ in range(4))] for ends in self.ranges]
        return self.feed([self.rng.choice(choices) for choices in sizes])


def random_case(seed):
    """The range is given in one call, or by its ends in either order."""
    graph = PreparedGraph(seed)
    smallest, largest = graph.ends()
    ways = [[smallest, largest]], [[smallest], [largest]], [[largest], [smallest]]
    options = {"precision": graph.rng.choice(["fp16", "default", "exact"])}
    feeds = [graph.feed_in_range() for _ in range(RUNS)]
    return Case(serialized(graph.model), ways[seed % len(ways)], feeds, options)


def waits_in(log):
    return set(re.findall("^(compiled|tuned|planned) ", log, re.MULTILINE))


def assert_only_runs(case, costs):
    assert not [cost.refusal for cost in costs if cost.refusal]
    preparations, runs = costs[: -len(case.feeds)], costs[-len(case.feeds) :]
    assert "planned" in waits_in(preparations[0].log)
    for feed, run in zip(case.feeds, runs, strict=True):
        shapes = [array.shape for array in feed.values()]
        assert not waits_in(run.log), (shapes, run.log)
        assert run.held == preparations[-1].held, shapes


@pytest.fixture(scope="module")
def served():
    cases = [random_case(seed) for seed in SEEDS]
    return list(zip(cases, costs_of(idle_device(), cases), strict=True))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(served, seed):
    graph = PreparedGraph(seed)
    print(graph.ranges, *map(helper.printable_node, graph.model.nodes), sep="\n")
    case, costs = served[seed]
    assert any("compiled" in waits_in(cost.log) for cost in costs)
    assert_only_runs(case, costs)


def test_a_length_that_follows_from_values(gpu):
    """Preparing also tries lengths beyond the input's, which no run can give."""
    model = Model()
    x = varying(model, "n")
    model.output(model.node("NonZero", x))

    def feed(size, count):
        return {x: np.float32(np.arange(size) < count)}

    runs = [feed(20, 5), feed(20, 20), feed(33, 31), feed(9, 2)]
    case = Case(serialized(model), [[feed(5, 2)], [feed(40, 40)]], runs, {})
    assert_only_runs(case, *costs_of(gpu, [case]))


def test_a_length_that_follows_from_a_float(gpu):
    model = Model()
    x = model.input(np.zeros(2, np.float32))
    limit = model.node("ReduceSum", x, keepdims=0)
    model.output(model.node("Range", np.float32(0), limit, np.float32(1)))
    few, many, *runs = ({x: np.float32([n, 0])} for n in (10, 200, 10.5, 16, 16.001, 77, 199.9))
    case = Case(serialized(model), [[few, many]], runs, {})
    assert_only_runs(case, *costs_of(gpu, [case]))


def sizes_of(**shapes):
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def test_axes_that_are_equal_or_broadcast():
    model = Model()
    a, b = varying(model, "m"), varying(model, "n")
    model.output(model.node("Add", a, b))
    pairs = [(1, 1), (40, 40), (7, 1), (1, 23), (9, 9), (40, 1), (1, 2)]
    smallest, largest, *runs = (sizes_of(**{a: m, b: n}) for m, n in pairs)
    case = Case(serialized(model), [[smallest, largest]], runs, {})
    assert_only_runs(case, *costs_of(idle_device(), [case]))


def test_a_length_that_is_the_sum_of_others():
    """As a decoder's mask is. Only the sums are planned, and not every triple."""
    model = Model()
    past, new, mask = (varying(model, name) for name in ("past", "new", "total"))
    model.output(model.node("Mul", model.node("Concat", past, new, axis=0), mask))
    pairs = [(2, 2), (3000, 500), (2, 500), (3000, 2), (1020, 5), (1019, 5), (255, 255)]
    smallest, largest, *runs = (sizes_of(**{past: p, new: n, mask: p + n}) for p, n in pairs)
    case = Case(serialized(model), [[smallest, largest]], runs, {})
    [costs] = costs_of(idle_device(), [case])
    assert_only_runs(case, costs)
    assert costs[0].log.count("planned for") <= 11 * 8 + 1


def test_a_prepared_shape_with_other_values(gpu):
    model = Model()
    x = model.input(np.zeros(40, np.float32))
    model.output(model.node("NonZero", x))
    few, many, *runs = ({x: np.float32(np.arange(40) < count)} for count in (4, 30, 3, 9, 17, 37))
    case = Case(serialized(model), [[few], [many]], runs, {})
    assert_only_runs(case, *costs_of(gpu, [case]))


@pytest.mark.parametrize(("least", "earlier"), [(80, []), (72, [(70, 3), (71, 4)])])
def test_the_values_at_both_ends_count(gpu, least, earlier):
    """Also where the ends have one shape, or a run has made a plan for the smaller already."""
    model = Model()
    x = varying(model, "n")
    model.output(model.node("NonZero", x))

    def feed(size, count):
        return {x: np.float32(np.arange(size) < count)}

    calls = [feed(*sizes) for sizes in earlier] + [[feed(least, 4), feed(80, 70)]]
    case = Case(serialized(model), calls, [feed(80, count) for count in (4, 9, 17, 40)], {})
    assert_only_runs(case, *costs_of(gpu, [case]))


def test_an_engine_holds_its_range(emulator, tmp_path):
    """In a process that has no disk cache, and has not prepared."""
    model, engine = Model(), tmp_path / "model.engine"
    rows = model.node("MatMul", varying(model, "n", "t", 16), np.ones((16, 16), np.float32))
    model.output(model.node("Softmax", rows, axis=1))
    [name] = model.feeds
    shapes = f"--minShapes={name}:1x1x16", f"--shapes={name}:2x7x16", f"--maxShapes={name}:3x20x16"
    model.feeds[name] = np.ones((2, 7, 16), np.float32)
    emulator.run(model, *shapes, "--noTuning", f"--saveEngine={engine}")
    feeds = [sizes_of(**{name: (n, t, 16)}) for n, t in [(3, 11), (1, 5), (2, 7), (2, 1), (3, 20)]]
    [costs] = costs_of(emulator, [Case(engine.read_bytes(), [], feeds, {"cache_dir": ""})])
    assert not [cost.log for cost in costs if cost.refusal or "compiled" in waits_in(cost.log)]
    assert "planned for fixed sizes" in costs[2].log
    assert "2x7x16" in [each["shape"] for each in emulator.inspect(engine)[0]["operands"]]


def test_a_range_of_too_many_plans():
    """Twelve axes with two buckets each. What was prepared still runs."""
    model = Model()
    inputs = [varying(model, f"a{i}", f"b{i}", f"c{i}") for i in range(4)]
    for x in inputs:
        model.output(model.node("Shape", x))
    smallest, largest = (sizes_of(**dict.fromkeys(inputs, (n, n, n))) for n in (4, 5))
    case = Case(serialized(model), [[smallest, largest]], [largest], {})
    [[preparing, run]] = costs_of(idle_device(), [case])
    assert "only part of the range is prepared: all of it takes over 2048" in preparing.refusal
    assert not run.refusal and not waits_in(run.log)


def test_shapes_that_are_refused_do_not_count_as_plans():
    """With no names to say so, three inputs have the same sizes, or 1."""
    model = Model()
    inputs = [varying(model, None, None) for _ in range(3)]
    model.output(model.node("Sum", *inputs))
    shapes = [(1, 1), (8, 32), (1, 1), (3, 17), (8, 2), (1, 9)]
    smallest, largest, *runs = (sizes_of(**dict.fromkeys(inputs, shape)) for shape in shapes)
    case = Case(serialized(model), [[smallest, largest]], runs, {})
    assert_only_runs(case, *costs_of(idle_device(), [case]))
