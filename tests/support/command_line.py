"""What the tests of the command-line program share."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
from harness import ROOT, Model, serialized, stage
from onnx import TensorProto as Type
from onnx import helper

CLASSIFIER = ROOT / "examples/classifier.onnx"
MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
BRIEFLY = ["--duration=0", "--iterations=1", "--noTuning"]
ODD_NAME = '"\\%s%n\x1b[2J\n\x7f\x9b猫'.encode() + b"\xff\xc0\xaf\xed\xa0\x80\xe7"
CONTROL_CHARACTER = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ufffd]")


def succeed(device, *arguments, **environment):
    process = device.execute(device.program, *arguments, **environment)
    assert process.returncode == 0, device.log
    return process


def complaint(device, status, *arguments, **environment):
    process = device.execute(device.program, *arguments, **environment)
    assert process.returncode == status, device.log
    return process.stderr


def unwrapped(text):
    return " ".join(text.split())


def read_json(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(path.read_text(encoding="utf-8"), parse_constant=refuse)


def unary(array, operator="Identity", shape=None, input_name="x", name="y"):
    model = Model()
    model.output(model.node(operator, model.input(array, input_name, shape), name=name))
    return model


def with_defaults():
    """y = x * scale + bias, where the last two are optional, and come to 2 and 1."""
    model = Model()
    scale = model.constant(np.float32([2]), model.input(np.float32([2]), "scale", ["n"]))
    x = model.input(MATRIX, "x", ["rows", 3])
    bias = model.constant(np.ones(3, np.float32), model.input(MATRIX[0], "bias"))
    model.output(model.node("Add", model.node("Mul", x, scale), bias, name="y"))
    model.feeds = {"x": MATRIX}
    return model


def loosely_declared():
    """Its input is declared as a scalar, and its second output, a float64 weight, as float16."""
    model = unary(np.float32(0), "Neg")
    model.output(model.constant(np.float64(MATRIX) / 3, "weight"))
    proto = model.proto()
    proto.graph.output[1].CopyFrom(helper.make_tensor_value_info("weight", Type.FLOAT16, [2, 3]))
    return proto


def oddly_named(operator):
    """The protobuf library refuses invalid UTF-8, so the name goes into the finished bytes."""
    placeholder = "#" * len(ODD_NAME)
    model = serialized(unary(MATRIX, operator, name=placeholder))
    return model.replace(placeholder.encode(), ODD_NAME)


def counting_loop():
    """It takes a product and a Tanh as often as an input says, which is 9 times."""

    def declared(**types):
        return [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()]

    body = Model()
    body.node(
        "Tanh", body.node("MatMul", "state", np.eye(8, dtype=np.float32), name="dot"), name="next"
    )
    body.node(
        "Greater", body.node("Sub", "left", np.float32(1), name="fewer"), np.float32(0), name="more"
    )
    inputs = declared(i=Type.INT64, go=Type.BOOL, state=Type.FLOAT, left=Type.FLOAT)
    outputs = declared(more=Type.BOOL, next=Type.FLOAT, fewer=Type.FLOAT)
    graph = helper.make_graph(body.nodes, "body", inputs, outputs, body.initializers)
    model = Model()
    states = model.input(np.ones((4, 8), np.float32)), model.input(np.float32(9))
    go = model.constant(True, "always")
    model.output(model.node("Loop", None, go, *states, name="loop", outputs=2, body=graph)[0])
    return model


def waiting_and_pinned():
    """The node "count" waits for "total". Three Det nodes each pin a size: "early" and "late" those
    of inputs, and "counted" the one that is read back."""
    model = Model()
    x = model.input(np.float32([[1, 0], [0, 1]]), "x", ["n", "n"])
    y = model.input(np.float32([[1, 2], [3, 4]]), "y", ["m", "m"])
    early = model.node("Det", x, name="early")
    total = model.node("Cast", model.node("Add", early, np.float32(1)), to=Type.INT64, name="total")
    steps = model.node("Cast", model.node("Range", 0, total, 1, name="count"), to=Type.FLOAT)
    late = model.node("Det", y, name="late")
    square = model.node("Add", steps, model.node("Unsqueeze", steps, [1]))
    model.output(model.node("Add", late, model.node("Det", square, name="counted")))
    return model


def convolutions(*modules):
    """A Conv and a Relu in each, called MODULE/Conv and MODULE/Relu. The images are 8x6x6."""
    random = np.random.default_rng(0)
    model = Model()
    x = model.input(random.standard_normal((1, 8, 6, 6), np.float32), "image")
    for module in modules:
        weights = random.standard_normal((8, 8, 3, 3), np.float32) / 6
        x = model.node("Conv", x, weights, pads=[1] * 4, name=f"{module}/Conv")
        x = model.node("Relu", x, name=f"{module}/Relu")
    model.output(x)
    return model


def waits_in(cpu, model, feed):
    """One lies between each two segments, and a segment's graph ends with what it returns."""
    with tempfile.TemporaryDirectory() as folder:
        succeed(cpu, "inspect", *stage(model, feed, Path(folder)), "--dumpGraph=import")
    return cpu.log.count("\nreturn ") - 1
