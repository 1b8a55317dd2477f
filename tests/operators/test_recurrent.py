"""RNN, GRU and LSTM against ONNX Runtime, in one kernel and unrolled."""

import numpy as np
import pytest
from harness import Model, assert_close, assert_l2, oracle

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.uniform(-1, 1, shape).astype(np.float32)


def add_layer(model, operator, shape=(4, 3, 5), hidden=6, full=True, peepholes=False, **attributes):
    """With `full`, it has every optional input but the peepholes."""
    steps, batch, width = shape
    directions = 1 + (attributes.get("direction") == "bidirectional")
    rows, states = GATES[operator] * hidden, 1 + (operator == "LSTM")
    weights = [noise(directions, rows, depth) / np.float32(depth**0.5) for depth in (width, hidden)]
    inputs = [model.input(noise(*shape)), *weights]
    if full:
        lengths = RANDOM.integers(1, steps + 1, batch, np.int32)
        inputs += [noise(directions, 2 * rows), model.input(lengths)]
        inputs += [model.input(noise(directions, batch, hidden)) for _ in range(states)]
    inputs += [noise(directions, 3 * hidden)] * peepholes
    results = model.node(operator, *inputs, outputs=1 + states, hidden_size=hidden, **attributes)
    model.output(*results)


def usual_layers(**sizes):
    model = Model()
    for direction, full in (("forward", False), ("reverse", True), ("bidirectional", True)):
        add_layer(model, "RNN", direction=direction, full=full, **sizes)
        add_layer(model, "GRU", direction=direction, full=full, linear_before_reset=1, **sizes)
        add_layer(model, "LSTM", direction=direction, full=full, **sizes)
    return model


def test_usual_layers_take_all_steps_in_one_launch(device):
    model = usual_layers()
    assert [launch["tactic"] for launch in device.inspect(model)].count("recurrence") == 9
    assert_close(device.run(model, "--noTF32"), oracle(model))


def test_an_empty_sequence_has_no_state(device):
    model = usual_layers()
    for name, array in model.feeds.items():
        if array.dtype == np.int32:
            model.feeds[name] = np.append(array[1:], np.int32(0))
    assert_close(device.run(model, "--noTF32"), oracle(model))


def test_other_layers_are_unrolled(device):
    model = Model()
    add_layer(model, "GRU", direction="bidirectional")
    add_layer(model, "LSTM", direction="reverse", peepholes=True, clip=0.7)
    add_layer(model, "LSTM", full=False, input_forget=1)
    assert "recurrence" not in [launch["tactic"] for launch in device.inspect(model)]
    assert_close(device.run(model, "--noTF32", "--tactic=gemm"), oracle(model))


def test_activations_take_their_parameters_in_turn(cpu):
    model = Model()
    add_layer(model, "RNN", direction="bidirectional", activations=["Relu", "Softsign"])
    names = ["HardSigmoid", "Elu", "ScaledTanh", "Softplus", "Affine", "LeakyRelu"]
    parameters = {"activation_alpha": [0.3, 0.9, 1.2, 0.5, 0.1], "activation_beta": [0.4, 0.8, 0.1]}
    add_layer(model, "LSTM", direction="bidirectional", activations=names, **parameters)
    assert_close(cpu.run(model), oracle(model))


def test_refusals(cpu):
    model = Model()
    add_layer(model, "RNN", activations=["Swoosh"])
    assert "Swoosh" in cpu.refusal(model)
    model = Model()
    model.output(model.node("GRU", model.input(noise(2, 1, 3)), noise(1, 6, 4), noise(1, 6, 2)))
    assert "is 1x6x4, not 1x6x3" in cpu.refusal(model)


@pytest.mark.real_gpu
@pytest.mark.parametrize("hidden", [128, 250, 400])
def test_real_sizes(gpu, hidden):
    model = usual_layers(shape=(20, 32, 64), hidden=hidden)
    expected = oracle(model)
    assert_l2(gpu.run(model, "--noTF32"), expected, 1e-5)
    assert_l2(gpu.run(model, "--fp16"), expected, 2e-3)
