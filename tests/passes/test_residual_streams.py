"""What is stored around the norms of a transformer, and in which type."""

import numpy as np
import pytest
from harness import Model, assert_l2, oracle
from test_passes import filters, noise


def three_layers(is_norm_first, gain):
    model = Model()
    x = model.input(noise(24, 32))
    for _ in range(3):
        normal = model.node("LayerNormalization", x, noise(32), noise(32))
        branch = model.node("MatMul", normal, filters(32, 32) * np.float32(gain))
        x = model.node("Add", x if is_norm_first else normal, branch)
    x = model.node("LayerNormalization", x, noise(32))
    model.output(model.node("MatMul", x, filters(32, 8)))
    return model


@pytest.mark.parametrize("is_norm_first", [True, False])
def test_a_stream_that_grows_stays_in_float32(gpu, is_norm_first):
    model = three_layers(is_norm_first, gain=40_000)
    assert_l2(gpu.run(model, "--fp16"), oracle(model), 2e-3)


def test_squares_are_not_stored_beside_a_residual(cpu):
    model = Model()
    x = model.input(noise(64, 32))
    x = model.node("Add", x, model.node("MatMul", x, filters(32, 32)))
    mean = model.node("ReduceMean", model.node("Pow", x, np.float32(2), name="squares"), [-1])
    model.output(model.node("Div", x, model.node("Sqrt", mean)))
    assert "squares" in cpu.inspect(model, "--fp16")[-1]["nodes"]


def test_projections_with_a_norm_of_each_head_are_one_product_in_16_bits(cpu, gpu):
    model = Model()
    x = model.input(noise(24, 32))
    for _ in range(2):
        heads = model.node("Reshape", model.node("MatMul", x, filters(32, 32)), [24, 2, 16])
        mean = model.node("ReduceMean", model.node("Pow", heads, np.float32(2)), [-1])
        heads = model.node("Div", heads, model.node("Sqrt", mean))
        model.output(model.node("MatMul", heads, filters(16, 8)))
    product = next(each for each in cpu.inspect(model, "--fp16") if each["candidates"])
    written = {"use": "written", "type": "float16", "shape": "1x24x64"}
    assert product["operands"][-1] == written
    assert_l2(gpu.run(model, "--fp16"), oracle(model), 2e-3)
