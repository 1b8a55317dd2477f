"""A model of one shape computes once what follows from positions alone."""

import numpy as np
import pytest
from harness import Model, assert_close, oracle
from test_passes import noise


@pytest.mark.parametrize("rows", [3, "n"])
def test_a_table_of_positions(cpu, gpu, rows):
    model = Model()
    x = model.input(noise(3, 200), shape=[rows, 200])
    places = model.node("Range", *np.int64([0, 200, 1]))
    waves = model.node("Sin", model.node("Cast", places, to=1))
    backwards = model.node("Unsqueeze", model.node("Sub", np.int64(199), places), [1])
    table = model.node("ScatterND", waves, backwards, model.node("Abs", waves))
    table = model.node("CumSum", model.node("Neg", table), np.int64(0))
    table = model.node("TopK", model.node("Neg", table), [200], outputs=2)[0]
    model.output(model.node("Add", x, model.node("Softmax", table)))
    assert (len(cpu.inspect(model)) == 1) == (rows == 3)
    assert_close(gpu.run(model), oracle(model), 1e-4, 1e-4)
