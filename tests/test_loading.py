"""Files that bend the standard, but that ONNX Runtime runs with one clear meaning."""

import numpy as np
import onnx
import pytest
from harness import assert_close, oracle
from onnx import TensorProto, helper

f32 = np.float32
X = {"x": f32([1, -2, 3])}


def graph(nodes, constants="", inputs="float[3] x", outputs="float[] y", opsets='"": 17', more=""):
    """In ONNX's text syntax. `more` may hold functions."""
    header = f"<ir_version: 8, opset_import: [{opsets}]>"
    body = f"g ({inputs}) => ({outputs}) <{constants}> {{ {nodes} }}"
    return onnx.parser.parse_model(f"{header} {body} {more}")


def function(text, opsets='"": 17'):
    return f'<domain: "local", opset_import: [{opsets}]> {text}'


def agrees(device, model, inputs=X):
    assert_close(device.run(model, inputs=inputs), oracle(model, inputs))


# ---- Optional inputs ----


def test_every_call_takes_optional_inputs(gpu, play):
    """The gain is read in a branch, and outlasts the wait for the layout."""
    branches = ", ".join(
        f"{name}_branch = {name} () => (float[] t) {{ t = Mul(rows, gain) }}"
        for name in ("then", "else")
    )
    nodes = f"""
        laid = Reshape(rows, layout)
        flat = If(yes) <{branches}>
        shape = Shape(laid)
        y = Reshape(flat, shape)"""
    constants = "float[1] gain = {2}, int64[2] layout = {-1, 8}, bool yes = {1}"
    inputs = "float[k] gain, float[n, 4, h, w] image, int64[2] layout, float[m, 8] rows"
    play(gpu, "optional_inputs", graph(nodes, constants, inputs, "float[] y, float[] gain"))


def test_a_default_is_planned_as_a_weight(cpu):
    def launches(more_inputs):
        nodes = "v = Exp(w) t = Mul(x, v) y = Reshape(t, s)"
        constants = "float[3] w = {1, 2, 3}, int64[2] s = {3, 1}"
        return cpu.inspect(graph(nodes, constants, "float[3] x" + more_inputs), inputs=X)

    assert launches(", float[n] w, int64[2] s") == launches("")


@pytest.mark.parametrize(
    "declared",
    [
        helper.make_empty_tensor_value_info("w"),
        helper.make_tensor_value_info("w", TensorProto.STRING, [1]),
        helper.make_tensor_value_info("w", TensorProto.FLOAT, [1] * 13),
        helper.make_tensor_sequence_value_info("w", TensorProto.FLOAT, [1]),
    ],
    ids=["untyped", "string", "many_axes", "sequence"],
)
def test_an_odd_declaration_does_not_spoil_a_default(cpu, declared):
    model = graph(
        "y = Add(x, w)", 'float[1] w = {5}, string[1] s = {"a"}', "float[3] x, string[1] s"
    )
    model.graph.input.extend([declared, declared])
    assert_close(cpu.run(model, inputs=X)["y"], X["x"] + 5)


# ---- Declared shapes ----


def test_axes_that_share_a_name_may_differ(device):
    model = graph("y = Concat<axis = 0>(x, z)", inputs="float[n, n] x, float[n, n] z")
    agrees(device, model, {"x": np.ones((0, 3), f32), "z": np.eye(2, 3, dtype=f32)})


def test_names_explain_a_shape_error_after_a_wait(device):
    nodes = "t = Reshape(x, s) y = Add(t, z)"
    model = graph(nodes, inputs="float[n] x, int64[1] s, float[n] z")
    message = device.refusal(model, inputs=X | {"s": np.int64([-1]), "z": f32([1, 2])})
    assert 'do not broadcast; "n" is 3 in input "x", but 2 in input "z"' in message


@pytest.mark.parametrize("shape", [(1,), (1, 1), (2, 3)])
def test_a_declared_scalar_may_have_any_shape(device, shape):
    model = graph("y = Mul(x, s)", inputs="float[3] x, float s")
    agrees(device, model, X | {"s": np.full(shape, 2, f32)})


def test_a_scalar_that_is_none_explains_a_shape_error(cpu):
    model = graph("y = Mul(x, s)", inputs="float[3] x, float s")
    message = cpu.refusal(model, inputs=X | {"s": f32([1, 2])})
    assert 'input "s" has rank 1, but is declared as a scalar' in message


# ---- Opsets ----


@pytest.mark.parametrize(
    "opsets",
    ['"": 11, "": 13', '"": 13, "": 11', '"": 11, "ai.onnx": 13', '"": 0, "": 13', '"other": 1'],
)
def test_the_highest_import_of_a_domain_binds(cpu, opsets):
    """Before opset 13, Softmax would take all four elements together."""
    zeros, softmax = {"x": np.zeros((2, 2), f32)}, "y = Softmax<axis = 0>(x)"
    called = function(f"F (x) => (y) {{ {softmax} }}", opsets)
    for model in (
        graph(softmax, inputs="float[2, 2] x", opsets=opsets),
        graph("y = local.F(x)", inputs="float[2, 2] x", opsets='"local": 1', more=called),
    ):
        assert_close(cpu.run(model, inputs=zeros)["y"], zeros["x"] + 0.5)
