"""The tiny workloads as a server runs them, on the idle driver: what is counted, never timed."""

import random

import pytest
from harness import ROOT, made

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
def test_prepared_sizes_are_only_planned(idle, workload):
    _, ready, *answers = served(idle, workload, mixed_runs(workload, 100, repeats=2))
    assert ready.compiled and ready.tuned
    for count in ("compiled", "tuned", "weight_bytes", "pinned_bytes"):
        assert getattr(answers[-1], count) == getattr(ready, count), count
    for first, again in zip(answers[::2], answers[1::2], strict=True):
        assert (again.allocations, again.working_bytes) == (first.allocations, first.working_bytes)


def test_threads_do_not_race(idle):
    """Under ThreadSanitizer, which fails the process. They race to compile and tune too."""
    steps = ("threads 8 20", 8), ("threads 8 20", 40), ("prepare", 16), ("threads 8 20", 25)
    commands = [(command, {"height": side, "width": side}) for command, side in steps]
    answers = served(idle, "esrgan_u8", commands, "build/serving-threads")
    assert all(answer.loads for answer in answers)
