"""Measures how loading and planning grow with a graph: the CPU time and peak memory of
`fastinfer inspect` on graphs of several forms, at 6,000 and at 60,000 nodes. It needs no GPU.

The exit status is 1 if a larger graph takes 5 s, or grows over 1.5 times as fast as its nodes.
"""

import argparse
import importlib
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

PROGRAM = Path(__file__).resolve().parent.parent / "build/fastinfer"
SMALL, LARGE = 6_000, 60_000
MOST_SECONDS, MOST_GROWTH = 5, 1.5 * LARGE / SMALL


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def cost_of(path: Path) -> Cost:
    process = subprocess.Popen([PROGRAM, "inspect", path], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"fastinfer failed on {path.name}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def call_here(function: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module("bench.large_graphs"), function)(*arguments)


def call_apart(function: str, *arguments: Any) -> Any:
    """A child's peak memory starts from its parent's, so this process never imports onnx."""
    with ProcessPoolExecutor(1) as process:
        return process.submit(call_here, function, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    forms = call_apart("form_names")
    parser.add_argument("forms", nargs="*", default=forms, help=", ".join(forms))
    parser.add_argument("--runs", type=int, default=3, help="of each graph; the fastest counts")
    arguments = parser.parse_args()
    print("| Form | 6,000 nodes | 60,000 nodes | Growth of time | Growth of memory |")
    print("|---|---|---|---|---|")
    is_met = True
    for form in arguments.forms:
        costs = []
        for size in (SMALL, LARGE):
            with TemporaryDirectory() as folder:
                path = Path(folder) / f"{form}.onnx"
                call_apart("write_model", form, size, path)
                costs.append(min(cost_of(path) for _ in range(arguments.runs)))
        growths = [large / small for small, large in zip(*costs, strict=True)]
        cells = [f"{cost.seconds:.2f} s, {cost.mebibytes:.0f} MiB" for cost in costs]
        print("|", " | ".join([form, *cells, *(f"{x:.1f}x" for x in growths)]), "|", flush=True)
        is_met &= costs[-1].seconds < MOST_SECONDS and max(growths) <= MOST_GROWTH
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
