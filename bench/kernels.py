"""Times norms, CumSum and attention, each alone, against the rate at which the card copies memory.

The exit status is 1 if a limit is missed or a figure is missing.
"""

import argparse
import importlib
import json
import math
import shlex
import statistics
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from subprocess import SubprocessError
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .measure import Engine, Failure, seconds
from .table import cell, table_lines

LEAST_NORM_SHARE = 0.75
MOST_SCAN_COPIES = 2
MOST_ATTENTION_BYTES = 200_000_000
GROUPS = 32
MOST_PROCESSES = 8
STAGGER_S = 0.4


@dataclass(frozen=True)
class Sizes:
    copy_bytes: int
    norm_bytes: int
    image: tuple[int, int, int]
    """Channels, height and width. The batch makes up the bytes."""
    scan_length: int
    attention: tuple[int, int, int, int]


SIZES = {
    "full": Sizes(1 << 30, 1 << 29, (128, 256, 256), 1 << 27, (2, 5, 16384, 64)),
    "tiny": Sizes(1 << 20, 1 << 16, (64, 8, 8), 1 << 12, (1, 2, 64, 64)),
}


# ---- The models ----


class Graph:
    """Its inputs and its one output have the same type and shape."""

    def __init__(self, dtype: type, shape: tuple[int, ...]) -> None:
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.shape = shape
        self.inputs: list[str] = []
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    @property
    def tensor_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def input(self) -> str:
        self.inputs.append(f"input{len(self.inputs)}")
        return self.inputs[-1]

    def constant(self, array: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(array, f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, length: int) -> str:
        """Neither zeros nor ones, which could be folded away."""
        rng = np.random.default_rng(len(self.weights))
        return self.constant(rng.uniform(0.5, 1.5, length).astype(self.dtype))

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def save(self, path: Path) -> None:
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        names = [*self.inputs, self.nodes[-1].name]
        *inputs, output = (helper.make_tensor_value_info(n, element, self.shape) for n in names)
        graph = helper.make_graph(self.nodes, "kernel", inputs, [output], self.weights)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]), path)


@dataclass
class Case:
    name: str
    graph: Graph
    copy_bytes: int
    """The size of the copy that it is compared with."""
    passes: int = 2
    """How often the whole tensor has to be read or written."""
    flags: tuple[str, ...] = ()
    summary: dict[str, Any] = field(default_factory=dict)
    failure: str = ""
    timed: tuple[float, float] = (0, 0)
    """From when to when."""

    def overlaps(self, other: "Case") -> bool:
        return (
            self is not other and self.timed[0] < other.timed[1] and other.timed[0] < self.timed[1]
        )

    def rate(self) -> float:
        """In bytes a second."""
        return self.passes * self.graph.tensor_bytes / (self.summary["medianMs"] / 1e3)

    def judge(self, copy_rate: float) -> tuple[str, str, bool]:
        """Its figure, its limit, and whether the one is within the other."""
        share = self.rate() / copy_rate
        return f"{share:.1%} of the copy rate", f"{LEAST_NORM_SHARE:.0%}", share >= LEAST_NORM_SHARE


class Scan(Case):
    def judge(self, copy_rate: float) -> tuple[str, str, bool]:
        copies = copy_rate / self.rate()
        return f"{copies:.2f}x a copy", f"{MOST_SCAN_COPIES}x", copies <= MOST_SCAN_COPIES


class Attention(Case):
    def judge(self, copy_rate: float) -> tuple[str, str, bool]:
        used, most = self.summary["activationBytes"], MOST_ATTENTION_BYTES
        return f"{used / 1e6:.1f} MB of activations", f"{most / 1e6:.0f} MB", used <= most


def filling(total_bytes: int, dtype: type, item: tuple[int, ...]) -> Graph:
    """On as many items as fit."""
    return Graph(dtype, (total_bytes // (math.prod(item) * np.dtype(dtype).itemsize), *item))


def norms(sizes: Sizes, dtype: type) -> list[Case]:
    cases = []
    for operator, weights in (("LayerNormalization", 2), ("RMSNormalization", 1), ("Softmax", 0)):
        for width in (768, 4096):
            g = filling(sizes.norm_bytes, dtype, (width,))
            g.node(operator, g.input(), *(g.weight(width) for _ in range(weights)))
            cases.append(Case(operator, g, sizes.copy_bytes))

    channels = sizes.image[0]
    g = filling(sizes.norm_bytes, dtype, sizes.image)
    g.node("InstanceNormalization", g.input(), g.weight(channels), g.weight(channels))
    cases.append(Case("InstanceNormalization", g, sizes.copy_bytes, passes=3))

    g = filling(sizes.norm_bytes, dtype, sizes.image)
    operands = g.input(), g.weight(channels), g.weight(channels)
    y = g.node("GroupNormalization", *operands, num_groups=GROUPS)
    g.node("Mul", y, g.node("Sigmoid", y))
    return [*cases, Case("GroupNormalization + SiLU", g, sizes.copy_bytes, passes=3)]


def scan(sizes: Sizes) -> Case:
    g = Graph(np.float32, (sizes.scan_length,))
    g.node("CumSum", g.input(), g.constant(np.array(0, np.int64)))
    return Scan("CumSum", g, g.tensor_bytes)


def attention(sizes: Sizes) -> Case:
    g = Graph(np.float32, sizes.attention)
    queries, keys, values = g.input(), g.input(), g.input()
    scores = g.node("MatMul", queries, g.node("Transpose", keys, perm=[0, 1, 3, 2]))
    scaled = g.node("Mul", scores, g.constant(np.array(g.shape[-1] ** -0.5, np.float32)))
    g.node("MatMul", g.node("Softmax", scaled), values)
    return Attention("Self-attention, --fp16", g, sizes.copy_bytes, passes=0, flags=("--fp16",))


# ---- Measuring ----


def copy_rates(sizes: set[int], needs_gpu: bool) -> tuple[str, dict[int, float]]:
    """The device's name and, by size, the bytes that a copy reads and writes in a second."""
    import torch

    on_gpu = torch.cuda.is_available()
    if needs_gpu and not on_gpu:
        sys.exit("PyTorch finds no GPU, so there is no copy rate to compare with")

    def copy_s(source: Any, target: Any) -> float:
        if not on_gpu:
            begin = time.perf_counter()
            target.copy_(source)
            return time.perf_counter() - begin
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        target.copy_(source)  # keeps the GPU busy while the timed copy is queued
        start.record()
        target.copy_(source)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    rates = {}
    for size in sizes:
        source = torch.rand(size // 4, device="cuda" if on_gpu else "cpu")
        target = torch.empty_like(source)
        rates[size] = 2 * size / statistics.median(copy_s(source, target) for _ in range(51))
    return torch.cuda.get_device_name() if on_gpu else "the CPU", rates


def measure(case: Case, folder: Path, args: argparse.Namespace) -> None:
    folder.mkdir(exist_ok=True)
    case.graph.save(folder / "model.onnx")
    path = folder / "summary.json"
    flags = f"--duration={args.duration}", f"--exportSummary={path}", *case.flags
    try:
        Engine(folder, folder, args.flags).call("bench", *flags)
    except (Failure, SubprocessError) as failure:
        case.failure = str(failure)
        return
    case.summary = json.loads(path.read_text())
    # The summary is written as the timing ends. The start allows for warming up and whole batches.
    end = path.stat().st_mtime
    case.timed = end - 1.5 * args.duration - 30 * case.summary["medianMs"] / 1e3 - 0.02, end


def measure_all(cases: list[Case], scratch: Path, args: argparse.Namespace) -> None:
    """Most of a process's life is start-up, so they overlap. Timings that did are taken again."""
    folders = [scratch / str(number) for number in range(len(cases))]
    with ThreadPoolExecutor(MOST_PROCESSES) as pool:
        tasks: list[Future[Any]] = [pool.submit(importlib.import_module, "torch")]
        for case, folder in zip(cases, folders, strict=True):
            tasks.append(pool.submit(measure, case, folder, args))
            time.sleep(STAGGER_S + args.duration)
        for task in tasks:
            task.result()
    disturbed = [any(case.overlaps(other) for other in cases) for case in cases]
    for case, folder in compress(zip(cases, folders, strict=True), disturbed):
        measure(case, folder, args)


def row(case: Case, rates: dict[int, float]) -> tuple[dict[str, str], bool]:
    """Its cells, and whether it is within its limit."""
    timed = not case.failure
    figure, limit, holds = case.judge(rates[case.copy_bytes]) if timed else ("", "", False)
    cells = {
        "Work": case.name,
        "Type": case.graph.dtype.name,
        "Shape": "x".join(map(str, case.graph.shape)),
        "Launches": cell(case.summary.get("launches"), "d"),
        "ms": cell(case.summary.get("medianMs"), ".3f"),
        "GB/s": f"{case.rate() / 1e9:.4g}" if timed and case.passes else "",
        "Figure": figure,
        "Limit": limit,
        "Verdict": "ok" if holds else "MISSED",
    }
    return cells, holds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.kernels", description=__doc__)
    add = parser.add_argument
    add("--size", choices=SIZES, default="full", help="limits are for the full size")
    add("--duration", type=seconds, default=0.05, metavar="SECONDS", help="of each timing")
    add("--flags", type=shlex.split, default=[], help="for fastinfer, as in --flags=--device=cpu")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    sizes = SIZES[args.size]
    cases = [*norms(sizes, np.float32), *norms(sizes, np.float16), scan(sizes), attention(sizes)]
    with TemporaryDirectory() as scratch:
        measure_all(cases, Path(scratch), args)
    copier, rates = copy_rates({case.copy_bytes for case in cases}, args.size == "full")
    rows = [row(case, rates) for case in cases]

    print(*table_lines([cells for cells, _ in rows]), "", sep="\n")
    for size, rate in sorted(rates.items(), reverse=True):
        print(f"A copy of {size / 2**20:g} MiB in PyTorch on {copier}: {rate / 1e9:.4g} GB/s")
    for device in {case.summary["device"] for case in cases if case.summary}:
        print(f"fastinfer on {device}")
    for case in cases:
        if case.failure:
            print(f"- {case.name} in {case.graph.dtype.name}, {case.failure}")
    return int(not all(holds for _, holds in rows))


if __name__ == "__main__":
    sys.exit(main())
