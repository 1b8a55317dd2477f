"""Measures how loading and planning grow with a graph: the CPU time and peak memory of
`fastinfer inspect` on graphs of several forms, at 6,000 and at 60,000 nodes. It needs no GPU.

The exit status is 1 if a larger graph takes 5 s, or grows over 1.5 times as fast as its nodes.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

PROGRAM = Path(__file__).resolve().parent.parent / "build/fastinfer"
SMALL, LARGE = 6_000, 60_000
MOST_SECONDS, MOST_GROWTH = 5, 1.5 * LARGE / SMALL
WIDTH = 16


class Graph:
    def __init__(self, size: int):
        self.size = size
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.random = np.random.default_rng(0)

    def has_room(self, share: float = 1) -> bool:
        return len(self.nodes) < share * self.size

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

    def convolved(self, x: str, outputs: int = WIDTH) -> str:
        return self.node("Conv", x, self.weight(outputs, WIDTH, 3, 3), pads=[1] * 4)


# ---- The forms. Each takes a tensor with WIDTH on all axes but the first. ----


def elementwise_chain(g: Graph, x: str) -> str:
    while g.has_room():
        x = g.node("Tanh", g.node("Add", x, g.weight(WIDTH)))
    return x


def product_chain(g: Graph, x: str) -> str:
    """Every node is a launch."""
    while g.has_room():
        x = g.node("MatMul", x, g.weight(WIDTH, WIDTH))
    return x


def shape_chain(g: Graph, x: str) -> str:
    """Slices at a running offset, which is computed from shapes."""
    offset, rows = g.constant([0]), g.node("Shape", x, start=3)
    while g.has_room():
        offset = g.node("Add", offset, g.node("Shape", x, end=1))
        start = g.node("Mod", offset, rows)
        end = g.node("Add", start, g.constant([1]))
        x = g.node("Sub", x, g.node("Slice", x, start, end, g.constant([3])))
    return x


def fan_out(g: Graph, x: str) -> str:
    """One tensor has all the readers, and one Concat joins them."""
    branches = []
    while g.has_room():
        branches.append(g.node("Softmax", g.linear(x)))
    return g.node("Concat", *branches, axis=1)


def long_skips(g: Graph, x: str) -> str:
    """As in a U-Net, all that the first half makes stays alive for the second."""
    skips = []
    while g.has_room(1 / 3):
        skips.append(x := g.node("MatMul", x, g.weight(WIDTH, WIDTH)))
    for skip in reversed(skips):
        x = g.node("Add", g.node("MatMul", x, g.weight(WIDTH, WIDTH)), skip)
    return x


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


def convolution_blocks(g: Graph, x: str) -> str:
    while g.has_room():
        y = g.node("BatchNormalization", g.convolved(x), *(g.weight(WIDTH) for _ in range(4)))
        halves = [g.convolved(g.node("Relu", y), WIDTH // 2) for _ in range(2)]
        x = g.node("Add", x, g.node("Concat", *halves, axis=1))
    return x


FORMS: dict[str, Callable[[Graph, str], str]] = {
    form.__name__: form
    for form in (
        elementwise_chain,
        product_chain,
        shape_chain,
        fan_out,
        long_skips,
        tangled_skips,
        transformer_blocks,
        convolution_blocks,
    )
}


def write_model(form: str, size: int, path: Path) -> None:
    g = Graph(size)
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, WIDTH, WIDTH, WIDTH])
    y = helper.make_empty_tensor_value_info(FORMS[form](g, x.name))
    graph = helper.make_graph(g.nodes, form, [x], [y], g.constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), path)


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def cost_of(path: Path) -> Cost:
    process = subprocess.Popen([PROGRAM, "inspect", path], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"fastinfer failed on {path.name}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", default=list(FORMS), help=", ".join(FORMS))
    parser.add_argument("--runs", type=int, default=3, help="of each graph; the fastest counts")
    arguments = parser.parse_args()
    print("| Form | 6,000 nodes | 60,000 nodes | Growth of time | Growth of memory |")
    print("|---|---|---|---|---|")
    is_met = True
    for form in arguments.forms:
        costs = []
        for size in (SMALL, LARGE):
            # A child's peak memory starts from its parent's, so another process builds the graph.
            with TemporaryDirectory() as folder, ProcessPoolExecutor(1) as builder:
                path = Path(folder) / f"{form}.onnx"
                builder.submit(write_model, form, size, path).result()
                costs.append(min(cost_of(path) for _ in range(arguments.runs)))
        growths = [large / small for small, large in zip(*costs, strict=True)]
        cells = [f"{cost.seconds:.2f} s, {cost.mebibytes:.0f} MiB" for cost in costs]
        print("|", " | ".join([form, *cells, *(f"{x:.1f}x" for x in growths)]), "|", flush=True)
        is_met &= costs[-1].seconds < MOST_SECONDS and max(growths) <= MOST_GROWTH
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
