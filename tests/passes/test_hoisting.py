"""A model of one shape computes once what follows from positions alone."""

import numpy as np
import pytest
from harness import Model, assert_close, oracle
from test_passes import noise


@pytest.mark.parametrize(("shape", "launches"), [([3, 200], 1), (["n", 200], 4)])
def test_a_table_of_positions(cpu, gpu, shape, launches):
    model = Model()
    x = model.input(noise(3, 200), shape=shape)
    positions = model.node("Range", *np.float32([0, 200, 1]))
    table = model.node("ScatterND", positions, [[3], [70]], np.float32([-1, -2]))
    model.output(model.node("Add", x, model.node("Softmax", model.node("Sin", table))))
    assert len(cpu.inspect(model)) == launches
    assert_close(gpu.run(model), oracle(model))
