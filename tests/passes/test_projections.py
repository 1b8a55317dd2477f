"""Matrix products by weights: what fuses into them, and which of them merge."""

import math

import numpy as np
import pytest
from harness import Model, assert_l2, oracle

RANDOM = np.random.default_rng(0)
WIDTH = 32


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def linear(model, x, outputs, name="", inputs=WIDTH):
    weight = noise(inputs, outputs) / np.float32(np.sqrt(inputs))
    return model.node("Add", noise(outputs), model.node("MatMul", x, weight, name=name))


def erf_gelu(model, x):
    gate = model.node("Erf", model.node("Div", x, np.float32(np.sqrt(2))))
    gated = model.node("Mul", x, model.node("Add", gate, np.float32(1)))
    return model.node("Mul", gated, np.float32(0.5))


def launched(device, model, architecture):
    return [launch["nodes"] for launch in device.inspect(model, architecture=architecture)]


EPILOGUES = {
    "bias": lambda model, y, x: y,
    "gelu": lambda model, y, x: model.node("Gelu", y),
    "tanh gelu": lambda model, y, x: model.node("Gelu", y, approximate="tanh"),
    "spelled gelu": lambda model, y, x: erf_gelu(model, y),
    "silu": lambda model, y, x: model.node("Mul", y, model.node("Sigmoid", y)),
    "gate": lambda model, y, x: model.node("Mul", model.node("Sigmoid", y), x),
    "residual": lambda model, y, x: model.node("Add", y, x),
}


def with_epilogue(name):
    model = Model()
    x = model.input(noise(2, 300, WIDTH))
    model.output(EPILOGUES[name](model, linear(model, x, WIDTH), x))
    return model


@pytest.mark.parametrize("name", EPILOGUES)
def test_an_epilogue_is_part_of_its_product(gpu, name):
    model = with_epilogue(name)
    for architecture in ("sm_80", "sm_90"):
        assert len(launched(gpu, model, architecture)) == 1
    assert_l2(gpu.run(model), oracle(model), 1e-3)


def test_erf_stays_erf(gpu):
    """The tanh form is 1e-4 away."""
    model = with_epilogue("gelu")
    assert_l2(gpu.run(model, "--noTF32"), oracle(model), 1e-6)


@pytest.mark.parametrize(("operator", "exact"), [("Erf", math.erf), ("Tanh", math.tanh)])
def test_short_forms_are_right_for_every_float16(gpu, operator, exact):
    model, x = Model(), np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    model.output(model.node(operator, model.input(x)))
    assert f"rough_{operator.lower()}" in gpu.inspect(model)[0]["source"]
    [actual] = gpu.run(model).values()
    expected = [exact(value) for value in x.tolist()]
    np.testing.assert_allclose(actual.astype(float), expected, 2**-11 + 1e-4, 2**-25 + 1e-9)


@pytest.mark.parametrize(("operator", "exact"), [("Erf", math.erf), ("Tanh", math.tanh)])
def test_so_are_those_that_gelu_takes(gpu, operator, exact):
    model, x = Model(), np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    model.output(model.node("Add", model.node(operator, model.input(x)), np.float16(1)))
    assert f"rough_{operator.lower()}_plus_one" in gpu.inspect(model)[0]["source"]
    [actual] = gpu.run(model).values()
    expected = [1 + exact(value) for value in x.tolist()]
    np.testing.assert_allclose(actual.astype(float), expected, 2**-11, 1e-6)


@pytest.mark.parametrize("tactic", ["gemm", "mma", "mma.128x128", "wgmma", "direct"])
@pytest.mark.parametrize("outputs", [5, 43, 301])
def test_rows_that_are_no_whole_vectors(gpu, tactic, outputs):
    model = Model()
    x = linear(model, model.input(noise(3, 47, 13)), outputs, inputs=13)
    model.output(x, model.node("Add", model.node("Relu", x), model.input(noise(3, 47, outputs))))
    assert_l2(gpu.run(model, "--fp16", f"--tactic={tactic}"), oracle(model), 1e-3)


def test_projections_of_one_input_are_one_product(gpu):
    model = Model()
    x = model.input(noise(2, 9, WIDTH))
    heads = [model.node("Reshape", linear(model, x, 16, name), [2, 9, 2, 8]) for name in "qkv"]
    heads = [model.node("Transpose", head, perm=[0, 2, 1, 3]) for head in heads]
    model.output(model.node("Sum", *heads))
    product, _ = launched(gpu, model, "sm_90")
    assert set("qkv") <= set(product)
    assert_l2(gpu.run(model, "--noTF32"), oracle(model), 1e-6)


def test_halves_that_gate_each_other_need_no_launch_of_their_own(gpu):
    model = Model()
    both = linear(model, model.input(noise(2, 300, WIDTH)), 2 * WIDTH, "expand")
    value, gate = model.node("Split", both, axis=-1, num_outputs=2, outputs=2)
    model.output(model.node("Mul", value, erf_gelu(model, gate)))
    assert ["expand" in nodes for nodes in launched(gpu, model, "sm_90")] == [True, True]
    assert_l2(gpu.run(model, "--noTF32"), oracle(model), 1e-6)


def test_a_product_that_is_also_read_whole_is_not_split(gpu):
    model = Model()
    both = linear(model, model.input(noise(300, WIDTH)), 2 * WIDTH, "expand")
    model.output(model.node("Slice", both, [0], [WIDTH], [1]), model.node("Neg", both))
    assert sum("expand" in nodes for nodes in launched(gpu, model, "sm_90")) == 1
    assert_l2(gpu.run(model, "--noTF32"), oracle(model), 1e-6)


@pytest.mark.parametrize("tactic", ["gemm", "mma"])
def test_sums_beyond_float16_are_scaled_before_they_are_rounded(gpu, tactic):
    model = Model()
    x = model.node("MatMul", model.input(noise(8, WIDTH) * 500), noise(WIDTH, WIDTH) * 500)
    model.output(linear(model, model.node("Div", x, np.float32(1e6)), 8))
    assert_l2(gpu.run(model, "--fp16", f"--tactic={tactic}"), oracle(model), 2e-3)


def test_a_product_of_weights_feeds_a_product(gpu):
    model = Model()
    weight = model.node("MatMul", noise(WIDTH, 8), noise(8, 16))
    model.output(model.node("MatMul", model.input(noise(4, WIDTH)), weight))
    assert_l2(gpu.run(model, "--fp16", "--tactic=gemm"), oracle(model), 1e-3)


def test_rotating_pairs_is_one_launch(gpu):
    """Neither concatenation has a piece that some other kernel could store."""
    model = Model()
    x = model.input(noise(5, 12))
    even, odd = (model.node("Slice", x, [first], [8], [1], [2]) for first in (0, 1))
    pair = [model.node("Unsqueeze", y, [-1]) for y in (model.node("Neg", odd), even)]
    turned = model.node("Reshape", model.node("Concat", *pair, axis=-1), [5, 8])
    rest = model.node("Slice", x, [8], [12], [1])
    model.output(model.node("Concat", model.node("Mul", turned, noise(5, 8)), rest, axis=1))
    assert len(launched(gpu, model, "sm_90")) == 1
    assert_l2(gpu.run(model), oracle(model), 0)
