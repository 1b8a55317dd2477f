"""The scenarios of scenarios/custom.c, on a model that is also spelled with ONNX operators."""

import numpy as np
import pytest
from onnx import helper
from scenario_models import bare_inputs, noise

# Neither may reach the kernel's source.
HOSTILE_ATTRIBUTES = {"x; } #error": 1.0, "unused": 2.0}


def model_with(gate, halves):
    model, image, rows = bare_inputs()
    convolved = model.node("Conv", image, noise(4, 4, 3, 3), pads=[1] * 4)
    model.output(gate(model, convolved, noise(4, 1, 1)))
    first, second = halves(model, model.node("Abs", rows))
    swapped = model.node("Concat", model.node("Neg", second), first, axis=0)
    model.output(model.node("Reshape", swapped, model.node("Shape", rows), allowzero=1))
    return model


def plain_gate(model, x, factor):
    bent = model.node("Tanh", model.node("Mul", x, np.float32(1.5)))
    return model.node("Add", model.node("Mul", factor, bent), np.float32(-2))


def plain_halves(model, x):
    return model.node("Split", model.node("Reshape", x, [-1]), outputs=2, num_outputs=2)


def custom_gate(model, x, factor):
    attributes = {"alpha": 1.5, "shift": -2, **HOSTILE_ATTRIBUTES}
    return model.node("Gate", x, factor, name="gate", domain="test", **attributes)


def custom_halves(model, x):
    return model.node("Halves", x, None, [2], name="halves", outputs=2, domain="test", mode="even")


@pytest.fixture
def play_custom(gpu, play, tmp_path):
    custom = model_with(custom_gate, custom_halves)
    custom.domains.append(helper.make_opsetid("test", 1))
    (tmp_path / "model.onnx.custom").write_bytes(custom.proto().SerializeToString())
    return lambda scenario: play(gpu, scenario, model_with(plain_gate, plain_halves))


@pytest.mark.parametrize("scenario", ["custom_operators", "faulty_custom_operators"])
def test_scenario(play_custom, scenario):
    play_custom(scenario)


def test_an_expression_fuses_and_both_kinds_are_profiled(play_custom):
    printed = play_custom("custom_operators_in_a_profile")
    assert "launch Conv+Gate by " in printed
    assert printed.count("launch Halves by custom\n") == 1
