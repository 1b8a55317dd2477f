"""Prints the tuner's time and the cost model's guess for each tactic, on a few large layers."""

import argparse
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from .layers import Layer
from .measure import PROGRAM

TIMED = re.compile(r"timed (?!the plan)(.*): (\S+) ([\d.]+) us, guessed ([\d.]+)")


def product(result: str, x: str, in_bytes: bool) -> str:
    """By the weight and the bias that are named after the result."""
    operands, nodes = [x, f"{result}_w"], ""
    for i, name in enumerate(operands if in_bytes else ()):
        operands[i] = rounded = f"{result}_{i}"
        nodes += f"{rounded}_q = QuantizeLinear({name}, step, zero) "
        nodes += f"{rounded} = DequantizeLinear({rounded}_q, step, zero) "
    nodes += f"{result}_s = MatMul({', '.join(operands)}) "
    return f"{nodes} {result} = Add({result}_s, {result}_b) "


def block(
    name: str, batch: int, tokens: int, heads: int, head: int, in_bytes: bool = False
) -> Layer:
    width = heads * head
    nodes = f"""step = Constant <value = float {{0.03125}}> ()
        zero = Constant <value = int8 {{0}}> ()
        apart = Constant <value_ints = [0, 0, {3 * heads}, {head}]> ()
        joined = Constant <value_ints = [0, 0, {width}]> ()
        normed = LayerNormalization(x, scale) {product("qkv", "normed", in_bytes)}
        rows = Reshape(qkv, apart) heads = Transpose <perm = [0, 2, 1, 3]> (rows)
        q, k, v = Split <axis = 1, num_outputs = 3> (heads)
        turned = Transpose <perm = [0, 1, 3, 2]> (k) scores = MatMul(q, turned)
        weights = Softmax(scores) seen = MatMul(weights, v)
        beside = Transpose <perm = [0, 2, 1, 3]> (seen) merged = Reshape(beside, joined)
        {product("out", "merged", in_bytes)} middle = Add(x, out)
        again = LayerNormalization(middle, scale) {product("up", "again", in_bytes)} bent = Gelu(up)
        {product("down", "bent", in_bytes)} y = Add(middle, down)"""
    weights: dict[str, tuple[int, ...]] = {"scale": (width,)}
    for result, depth, outputs in ("qkv", 1, 3), ("out", 1, 1), ("up", 1, 4), ("down", 4, 1):
        weights[f"{result}_w"] = depth * width, outputs * width
        weights[f"{result}_b"] = (outputs * width,)
    return Layer(name, nodes, {"x": (batch, tokens, width)}, weights)


def convolutions(name: str, batch: int, side: int, *layers: tuple[int, int]) -> Layer:
    """Each layer has a number of outputs, and a side of its filter."""
    nodes, inputs = "", 64
    weights: dict[str, tuple[int, ...]] = {}
    for i, (outputs, taps) in enumerate(layers):
        nodes += f"s{i} = Conv <pads = {[taps // 2] * 4}> (x{i}, w{i}, b{i}) x{i + 1} = Relu(s{i}) "
        weights |= {f"w{i}": (outputs, inputs, taps, taps), f"b{i}": (outputs,)}
        inputs = outputs
    nodes += f"y = GlobalAveragePool(x{len(layers)})"
    return Layer(name, nodes, {"x0": (batch, 64, side, side)}, weights)


BLOCKS = [
    block("vision", 16, 257, 12, 64),
    block("speech", 4, 1500, 16, 64),
    block("small", 32, 384, 12, 32),
    block("prompt", 1, 2048, 16, 128),
    block("int8", 32, 197, 12, 64, in_bytes=True),
    convolutions("picture", 1, 400, (192, 1), (64, 3), (128, 3), (128, 3), (8, 1)),
    convolutions("bottleneck", 32, 14, (1024, 1), (256, 1), (256, 3), (1024, 1), (8, 1)),
]


def report(folder: Path, rules: list[str], flags: list[str]) -> None:
    times: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)
    for rule in rules:
        command = [PROGRAM, "bench", folder / "model.onnx", "--fp16", "--duration=0", "--verbose"]
        process = subprocess.run(
            [*command, *flags, *([f"--tactic={rule}"] if rule else [])],
            env=os.environ | {"FASTINFER_CACHE_DIR": str(folder.parent / "cache")},
            capture_output=True,
            text=True,
            timeout=60,
        )
        if process.returncode:
            raise SystemExit(process.stderr[-2000:])
        for problem, tactic, time, guess in TIMED.findall(process.stderr + process.stdout):
            times[problem][tactic] = float(time), float(guess)
    for problem, tactics in times.items():
        print(f"{folder.name}: {problem}")
        for tactic in sorted(tactics, key=tactics.__getitem__):
            print(
                "  {1:7.1f} us, guessed {2:7.1f}  {0}".format(tactic, *tactics[tactic]), flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tactics", description=__doc__)
    add, names = parser.add_argument, [layer.name for layer in BLOCKS]
    add("names", nargs="*", default=names, metavar="NAME", help=", ".join(names))
    add("--tactic", action="append", default=[""], help="also time all that this rule leaves")
    args, flags = parser.parse_known_args()
    if unknown := set(args.names) - set(names):
        parser.error(f"no such layer: {', '.join(sorted(unknown))}")
    with TemporaryDirectory() as scratch:
        for layer in BLOCKS:
            if layer.name in args.names:
                report(layer.save(Path(scratch, layer.name)), args.tactic, flags)


if __name__ == "__main__":
    main()
