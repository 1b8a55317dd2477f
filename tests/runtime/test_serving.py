"""The tiny workloads as a server runs them, on the idle driver: what is counted, never timed."""

import random

import numpy as np
import pytest
from harness import ROOT, Model, made, serialized
from onnx import TensorProto

from bench.server import serve

FIXTURES = ROOT / "tests/fixtures"
RANGES = {
    "esrgan_u8": (("height", "width"), 64, 512),
    "rvc": (("frames",), 20, 600),
    "gpt2": (("sequence",), 1, 128),
    "bert_base": (("batch", "sequence"), 1, 48),
}


def mixed_runs(workload, count, repeats=1):
    axes, least, most = RANGES[workload]
    rng = random.Random(0)
    shapes = [{axis: rng.randint(least, most) for axis in axes} for _ in range(count)]
    ends = [("prepare", dict.fromkeys(axes, end)) for end in (least, most)]
    return ends + [("run", shape) for shape in shapes for _ in range(repeats)]


def served(idle, workload, commands, program="build/serving"):
    model = FIXTURES / workload / "model.onnx"
    return serve(made(program), model, commands, **idle.environment)


@pytest.mark.parametrize("workload", RANGES)
def test_prepared_sizes_only_run(idle, workload):
    _, ready, *answers = served(idle, workload, mixed_runs(workload, 100, repeats=2))
    assert ready.compiled and ready.tuned
    for count in ("compiled", "tuned", "weight_bytes", "pinned_bytes"):
        assert getattr(answers[-1], count) == getattr(ready, count), count
    for first, again in zip(answers[::2], answers[1::2], strict=True):
        assert (again.allocations, again.working_bytes) == (first.allocations, first.working_bytes)


def ones(*shape):
    return np.ones(shape, np.float32)


def length_of(model, x):
    return model.node("Cast", model.node("Shape", x, start=2, end=3), to=TensorProto.FLOAT)


def scaled_filter(model, x):
    return model.node("Mul", model.node("Conv", x, ones(1, 8, 3)), length_of(model, x))


def shifted_bias(model, x):
    y = model.node("Conv", x, ones(1, 8, 3), ones(1))
    return model.node("Add", y, model.node("Sqrt", length_of(model, x)))


def bias_of_one_column(model, x):
    rows = model.node("Transpose", x, perm=[0, 2, 1])
    return model.node("Add", model.node("MatMul", rows, ones(8, 1)), length_of(model, x))


def filter_of_one_number(model, x):
    filter = model.node("Reshape", length_of(model, x), [1, 1, 1])
    return model.node("Conv", model.node("ReduceSum", x, [1]), filter)


def scaled_weight(model, x):
    scale = model.node("Cast", model.node("Size", x), to=TensorProto.FLOAT)
    return model.node("Conv", x, model.node("Mul", ones(4, 8, 3), scale))


def recurrent(operator, gates, **attributes):
    def layer(model, x):
        steps = model.node("Transpose", x, perm=[2, 0, 1])
        weights = ones(1, 4 * gates, 8), ones(1, 4 * gates, 4)
        return model.node(operator, steps, *weights, hidden_size=4, **attributes)

    return layer


BUILT_ON_SIZES = {
    "scaled_filter": scaled_filter,
    "shifted_bias": shifted_bias,
    "bias_of_one_column": bias_of_one_column,
    "filter_of_one_number": filter_of_one_number,
    "scaled_weight": scaled_weight,
    "lstm": recurrent("LSTM", 4),
    "gru": recurrent("GRU", 3, linear_before_reset=1),
    "unrolled_gru": recurrent("GRU", 3),
}


@pytest.mark.parametrize("case", BUILT_ON_SIZES)
def test_what_follows_from_a_size_is_no_weight(idle, tmp_path, case):
    model, path = Model(), tmp_path / "model.onnx"
    x = model.input(ones(1, 8, 9), shape=["batch", 8, "length"])
    model.output(BUILT_ON_SIZES[case](model, x))
    path.write_bytes(serialized(model))
    # A preparation may lay out the true weights in a few ways, but not once for each size.
    ends = [("prepare", {"batch": 1, "length": 3}), ("prepare", {"batch": 9, "length": 400})]
    runs = [("run", {"batch": max(n % 12 - 3, 1), "length": n}) for n in range(100, 160)]
    _, ready, *answers = serve(made("build/serving"), path, ends + runs, **idle.environment)
    assert answers[-1].weight_bytes == ready.weight_bytes


def test_threads_do_not_race(idle):
    """Under ThreadSanitizer, which fails the process. They race to compile and tune too."""
    steps = ("threads 8 20", 8), ("threads 8 20", 40), ("prepare", 16), ("threads 8 20", 25)
    commands = [(command, {"height": side, "width": side}) for command, side in steps]
    answers = served(idle, "esrgan_u8", commands, "build/serving-threads")
    assert all(answer.loads for answer in answers)


def test_plans_that_serve_one_size_do_not_pile_up(idle, tmp_path):
    """A Slice's step is pinned, and each step gives a weight of its own."""
    model, path = Model(), tmp_path / "model.onnx"
    x = model.input(ones(1, 8, 9), shape=[1, 8, "length"])
    step = model.node("Shape", x, start=2)
    table = model.node("Slice", ones(1 << 16, 8), [0], [1 << 16], [0], step)
    model.output(model.node("MatMul", model.node("Exp", table), x))
    path.write_bytes(serialized(model))
    runs = [("run", {"length": length}) for length in range(2, 1400)]
    answers = serve(made("build/serving"), path, runs, **idle.environment)
    for kind in ("weight_bytes", "host_bytes"):
        middle, late = (getattr(answers[at], kind) for at in (700, -1))
        assert 0 < late <= 1.02 * middle, kind
