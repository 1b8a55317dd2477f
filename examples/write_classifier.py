"""Writes classifier.onnx, the small convolutional network with seeded weights behind `make run`."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

CLASSES = 10
random = np.random.default_rng(0)
nodes: list[onnx.NodeProto] = []
weights: list[onnx.TensorProto] = []


def node(operator: str, name: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
    """Arrays become weights. Returns the output, which has the node's name."""
    operands = [x if isinstance(x, str) else f"{name}.{i}" for i, x in enumerate(inputs)]
    for operand, x in zip(operands, inputs, strict=True):
        if isinstance(x, np.ndarray):
            weights.append(numpy_helper.from_array(x.astype(np.float32), operand))
    nodes.append(helper.make_node(operator, operands, [name], name, **attributes))
    return name


def filters(*shape: int) -> np.ndarray:
    return random.normal(0, math.prod(shape[1:]) ** -0.5, shape)


def conv_norm(name: str, x: str, inputs: int, outputs: int, size: int, **attributes: Any) -> str:
    """`inputs` counts the channels of one group."""
    kernel = filters(outputs, inputs, size, size)
    x = node("Conv", f"{name}/conv", x, kernel, pads=[size // 2] * 4, **attributes)
    scale, variance = random.uniform(0.5, 1.5, (2, outputs))
    bias, mean = random.normal(0, 0.1, (2, outputs))
    return node("BatchNormalization", f"{name}/norm", x, scale, bias, mean, variance)


def layer(name: str, x: str, inputs: int, outputs: int, size: int, **attributes: Any) -> str:
    return node("Relu", f"{name}/relu", conv_norm(name, x, inputs, outputs, size, **attributes))


def classifier() -> onnx.ModelProto:
    x = layer("stem", "image", 3, 32, 3, strides=[2, 2])
    x = node("MaxPool", "stem/pool", x, kernel_shape=[2, 2], strides=[2, 2])
    branch = conv_norm("block/2", layer("block/1", x, 32, 32, 3), 32, 32, 3)
    x = node("Relu", "block/relu", node("Add", "block/add", x, branch))
    x = layer("depthwise", x, 1, 32, 3, group=32, strides=[2, 2])
    x = layer("pointwise", x, 32, 128, 1)
    x = node("Flatten", "head/flatten", node("GlobalAveragePool", "head/pool", x))
    node("Gemm", "logits", x, filters(CLASSES, 128), random.normal(0, 0.1, CLASSES), transB=1)

    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 96, 96])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, [1, CLASSES])
    graph = helper.make_graph(nodes, "classifier", [image], [logits], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    model = classifier()
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, Path(__file__).with_name("classifier.onnx"))
