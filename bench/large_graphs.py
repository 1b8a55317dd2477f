"""Graphs of many forms and any size, on which planning has to take linear time and memory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH = 16


class Graph:
    def __init__(self, size: int):
        self.size = size
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[str] = []
        self.random = np.random.default_rng(0)

    def has_room(self, share: float = 1) -> bool:
        return len(self.nodes) < share * self.size

    def input(self, *shape: int) -> str:
        name = f"x{len(self.inputs)}"
        self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def constant(self, array: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, *shape: int) -> str:
        return self.constant(self.random.random(shape, np.float32))

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"/block.{len(self.nodes) // 20}/{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def linear(self, x: str, outputs: int = WIDTH, inputs: int = WIDTH) -> str:
        product = self.node("MatMul", x, self.weight(inputs, outputs))
        return self.node("Add", product, self.weight(outputs))

    def sliced(self, x: str, axis: int, start: int, count: int = 1) -> str:
        return self.node("Slice", x, *(self.constant([n]) for n in (start, start + count, axis)))

    def shuffled(self, x: str) -> str:
        """Views that do not merge into one."""
        split = self.node("Reshape", x, self.constant([1, WIDTH // 2, -1, WIDTH]))
        swapped = self.node("Transpose", split, perm=[0, 2, 1, 3])
        return self.node("Reshape", swapped, self.constant([1, WIDTH, WIDTH, WIDTH]))

    def convolved(self, x: str, outputs: int = WIDTH) -> str:
        return self.node("Conv", x, self.weight(outputs, WIDTH, 3, 3), pads=[1] * 4)


# ---- The forms. Each takes a tensor with WIDTH on all axes but the first. ----

Form = Callable[[Graph, str], str]
FORMS: dict[str, Form] = {}


def form(build: Form) -> Form:
    FORMS[build.__name__] = build
    return build


@form
def elementwise_chain(g: Graph, x: str) -> str:
    while g.has_room():
        x = g.node("Tanh", g.node("Add", x, g.weight(WIDTH)))
    return x


@form
def product_chain(g: Graph, x: str) -> str:
    """Every node is a launch."""
    while g.has_room():
        x = g.node("MatMul", x, g.weight(WIDTH, WIDTH))
    return x


@form
def shape_chain(g: Graph, x: str) -> str:
    """Slices at a running offset, which is computed from shapes."""
    offset, rows = g.constant([0]), g.node("Shape", x, start=3)
    while g.has_room():
        offset = g.node("Add", offset, g.node("Shape", x, end=1))
        start = g.node("Mod", offset, rows)
        end = g.node("Add", start, g.constant([1]))
        x = g.node("Sub", x, g.node("Slice", x, start, end, g.constant([3])))
    return x


@form
def fan_out(g: Graph, x: str) -> str:
    """One tensor has all the readers, and one Concat joins them."""
    branches = []
    while g.has_room():
        branches.append(g.node("Softmax", g.linear(x)))
    return g.node("Concat", *branches, axis=1)


@form
def long_skips(g: Graph, x: str) -> str:
    """As in a U-Net, all that the first half makes stays alive for the second."""
    skips = []
    while g.has_room(1 / 3):
        skips.append(x := g.node("MatMul", x, g.weight(WIDTH, WIDTH)))
    for skip in reversed(skips):
        x = g.node("Add", g.node("MatMul", x, g.weight(WIDTH, WIDTH)), skip)
    return x


@form
def tangled_skips(g: Graph, x: str) -> str:
    """The same, but with tensors of many sizes that die in no order."""
    skips = []
    while g.has_room(2 / 5):
        width = int(g.random.integers(2, 10))
        skips.append((g.node("MatMul", x, g.weight(WIDTH, width)), width))
        x = g.node("MatMul", skips[-1][0], g.weight(width, WIDTH))
    for skip, width in (skips[i] for i in g.random.permutation(len(skips))):
        x = g.node("MatMul", g.node("Relu", g.node("MatMul", x, skip)), g.weight(width, WIDTH))
    return x


@form
def transformer_blocks(g: Graph, x: str) -> str:
    """Heads are split with shapes that the graph computes, as PyTorch exports them."""

    def reshaped(x: str, like: str, *last: int) -> str:
        target = g.node("Concat", g.node("Shape", like, end=2), g.constant(last), axis=0)
        return g.node("Reshape", x, target)

    def normalized(x: str) -> str:
        return g.node("LayerNormalization", x, g.weight(WIDTH), g.weight(WIDTH))

    x = g.node("Reshape", x, g.constant([1, -1, WIDTH]))
    while g.has_room():
        y = normalized(x)
        q, k, v = (
            g.node("Transpose", reshaped(g.linear(y), y, 2, WIDTH // 2), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = g.node("Mul", g.node("MatMul", q, k), g.constant(np.float32(0.25)))
        heads = g.node("MatMul", g.node("Softmax", scores), v)
        merged = reshaped(g.node("Transpose", heads, perm=[0, 2, 1, 3]), y, WIDTH)
        x = g.node("Add", x, g.linear(merged))
        hidden = g.node("Gelu", g.linear(normalized(x), 2 * WIDTH))
        x = g.node("Add", x, g.linear(hidden, WIDTH, 2 * WIDTH))
    return x


@form
def convolution_blocks(g: Graph, x: str) -> str:
    while g.has_room():
        y = g.node("BatchNormalization", g.convolved(x), *(g.weight(WIDTH) for _ in range(4)))
        halves = [g.convolved(g.node("Relu", y), WIDTH // 2) for _ in range(2)]
        x = g.node("Add", x, g.node("Concat", *halves, axis=1))
    return x


@form
def weighted_slices(g: Graph, x: str) -> str:
    """Slice, Mul and Add, with a scalar weight for each step. The same slices recur."""
    total = x
    while g.has_room():
        term = g.node("Mul", g.sliced(x, 3, len(g.nodes) % WIDTH), g.weight())
        total = g.node("Add", total, term)
    return total


@form
def slices_of_slices(g: Graph, x: str) -> str:
    """The same, but each step takes the head of what the last one left."""
    rest = g.input(g.size, WIDTH)
    while g.has_room():
        x = g.node("Add", x, g.node("Mul", g.sliced(rest, 0, 0), g.weight()))
        rest = g.sliced(rest, 0, 1, g.size)
    return x


@form
def repeated_view(g: Graph, x: str) -> str:
    """Every product has a Transpose of its own, and they are all the same."""
    products = []
    while g.has_room():
        swapped = g.node("Transpose", x, perm=[0, 1, 3, 2])
        products.append(g.node("MatMul", swapped, g.weight(WIDTH, WIDTH)))
    return g.node("Sum", *products)


@form
def weight_chain(g: Graph, x: str) -> str:
    """Each layer's weight is computed from the last."""
    weight = g.weight(WIDTH, WIDTH)
    while g.has_room():
        weight = g.node("Tanh", g.node("Add", weight, g.weight(WIDTH)))
        x = g.node("MatMul", x, weight)
    return x


@form
def view_chain(g: Graph, x: str) -> str:
    while g.has_room():
        x = g.shuffled(x)
    return x


def read_at_each_link(g: Graph, x: str, link: str, step: Callable[[str], str]) -> str:
    while g.has_room():
        link = step(link)
        x = g.node("Softmax", g.node("Mul", x, link))
    return x


@form
def read_view_chain(g: Graph, x: str) -> str:
    return read_at_each_link(g, x, x, g.shuffled)


@form
def read_views_of_a_weight(g: Graph, x: str) -> str:
    return read_at_each_link(g, x, g.weight(1, WIDTH, WIDTH, WIDTH), g.shuffled)


@form
def read_pad_chain(g: Graph, x: str) -> str:
    pads = g.constant([0, 0, 0, 1, 0, 0, 0, 0])
    return read_at_each_link(g, x, x, lambda y: g.sliced(g.node("Pad", y, pads), 3, 0, WIDTH))


@form
def read_table_chain(g: Graph, x: str) -> str:
    """Constants that follow from a shape."""
    width = g.node("Squeeze", g.node("Shape", x, start=3))
    positions = g.node("Range", g.constant(0), width, g.constant(1))
    table = g.node("Cast", positions, to=TensorProto.FLOAT)
    return read_at_each_link(g, x, table, lambda y: g.node("Sin", y))


@form
def folded_chain(g: Graph, x: str) -> str:
    """Each slice's bounds come from a long list, which is computed from the last."""
    bounds, one = g.node("Expand", g.node("Shape", x, end=1), g.constant([100])), g.constant([1])
    while g.has_room():
        bounds = g.node("Mod", g.node("Add", bounds, one), g.constant([WIDTH]))
        start = g.sliced(bounds, 0, 0)
        x = g.node("Sub", x, g.node("Slice", x, start, g.node("Add", start, one), g.constant([3])))
    return x


@form
def nested_concats(g: Graph, x: str) -> str:
    while g.has_room():
        x = g.node("Concat", x, g.weight(1, 1, WIDTH, WIDTH), axis=1)
    return x


@form
def inputs_and_outputs(g: Graph, x: str) -> str:
    while g.has_room():
        g.outputs.append(g.node("Relu", g.input(WIDTH)))
    return g.node("Relu", x)


@form
def appends_of_differing_shapes(g: Graph, x: str) -> str:
    """A loop with an iteration for each three nodes of the other forms."""
    body = onnx.parser.parse_graph(f"""
        body (int64 i, bool go, seq(float[]) before) => (go, seq(float[]) after)
        <int64[1] zero = {{0}}, int64[1] three = {{3}}> {{
            end = Mod(i, three)
            part = Slice({x}, zero, end, three)
            after = SequenceInsert(before, part)
        }}""")
    parts = g.node("Loop", g.constant(g.size // 3), "", g.node("SequenceEmpty"), body=body)
    return g.node("ConcatFromSequence", parts, axis=3)


def form_names() -> list[str]:
    return list(FORMS)


def write_model(name: str, size: int, path: Path) -> None:
    g = Graph(size)
    last = FORMS[name](g, g.input(1, WIDTH, WIDTH, WIDTH))
    outputs = [helper.make_empty_tensor_value_info(y) for y in (*g.outputs, last)]
    graph = helper.make_graph(g.nodes, name, g.inputs, outputs, g.constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), path)
