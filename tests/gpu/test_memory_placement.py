"""Tensors that are alive together never share memory, however many they are."""

import re

import numpy as np
from command_line import succeed
from harness import Model, assert_close, stage


def test_more_tensors_than_are_fitted_one_by_one(emulator, cpu, tmp_path):
    """Two U-shaped chains of sums, which wrap and so depend on every element of every skip."""
    depth, widths, model = 700, (64, 192), Model()
    axis = model.constant(np.int64(0))
    xs = [model.input(np.arange(width, dtype=np.int32) + 1) for width in widths]
    skips = [xs := [model.node("CumSum", x, axis) for x in xs] for _ in range(depth)]
    for pair in reversed(skips):
        sums = [model.node("Add", x, skip) for x, skip in zip(xs, pair, strict=True)]
        xs = [model.node("CumSum", x, axis) for x in sums]
    model.output(*xs)
    assert_close(emulator.run(model), cpu.run(model))

    printed = succeed(cpu, "inspect", *stage(model, None, tmp_path)).stdout
    alive = depth * sum(widths) * 4 / 2**20
    assert alive <= float(re.search(r"activations +(\S+) MiB", printed)[1]) < 1.5 * alive
