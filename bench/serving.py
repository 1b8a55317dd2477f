"""Measures what a server cares about: new shapes, threads, and memory over a long time.

Everything is in fp16, from host memory to host memory. The exit status is 1 if a limit is exceeded.
"""

import argparse
import json
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from .measure import ROOT, Engine, Settings, export
from .server import Answer, Sizes, serve
from .workloads.decoder import write_decoder

MIB = 1 << 20
REPEATS = 5
"""Of each shape. The first is planned, the second captured, and the rest are steady."""


@dataclass
class Figure:
    subject: str
    value: float
    limit: float | None = None

    @property
    def fails(self) -> bool:
        return self.limit is not None and self.value > self.limit


@dataclass
class Range:
    workload: str
    axes: tuple[str, ...]
    least: int
    most: int
    extra_ms: float

    def preparation(self) -> list[tuple[str, Sizes]]:
        return [("prepare", dict.fromkeys(self.axes, end)) for end in (self.least, self.most)]

    def draw(self, rng: random.Random) -> Sizes:
        return {axis: rng.randint(self.least, self.most) for axis in self.axes}


PICTURES = Range("esrgan_u8", ("height", "width"), 64, 512, 10)
RANGES = [
    PICTURES,
    Range("rvc", ("frames",), 50, 1200, 15),
    Range("gpt2", ("sequence",), 1, 1024, 15),
]


def folder_of(workload: str) -> Path:
    return export(workload, Settings("full", False, 0, []))


def served(model: Path | str, commands: list[tuple[str, Sizes]]) -> list[Answer]:
    path = model if isinstance(model, Path) else folder_of(model) / "model.onnx"
    return serve(ROOT / "build/serving", path, commands)


def new_sizes() -> Iterator[Figure]:
    for sizes in RANGES:
        rng, name = random.Random(0), sizes.workload
        shapes = [sizes.draw(rng) for _ in range(200)]
        runs = [("run", shape) for shape in shapes for _ in range(REPEATS)]
        smallest, ready, *answers = served(name, sizes.preparation() + runs)
        turns = [answers[at : at + REPEATS] for at in range(0, len(answers), REPEATS)]
        steady = [median(answer.ms for answer in turn[2:]) for turn in turns]
        first = [turn[0].ms - ms for turn, ms in zip(turns, steady, strict=True)]
        second = [turn[1].ms - ms for turn, ms in zip(turns, steady, strict=True)]
        yield Figure(f"{name}: preparing with an empty cache, s", (smallest.ms + ready.ms) / 1000)
        yield Figure(f"{name}: kernels compiled since", answers[-1].compiled - ready.compiled, 0)
        yield Figure(f"{name}: problems tuned since", answers[-1].tuned - ready.tuned, 0)
        yield Figure(f"{name}: a new size's extra ms, median", median(first), sizes.extra_ms)
        yield Figure(f"{name}: a new size's extra ms, worst", max(first), sizes.extra_ms)
        yield Figure(f"{name}: its second run's extra ms, median", median(second))
        repeated = sum(turn[-1].allocations - turn[0].allocations for turn in turns)
        yield Figure(f"{name}: allocations for repeated shapes", repeated, 0)


def large_pictures() -> Iterator[Figure]:
    sides, commands = (400, 1264), PICTURES.preparation()
    runs = [("run", dict.fromkeys(PICTURES.axes, side)) for side in sides for _ in range(12)]
    answers = served(PICTURES.workload, commands + runs)[len(commands) :]
    small, large = (median(answer.ms for answer in answers[at + 2 : at + 12]) for at in (0, 12))
    ratio = large / small * (sides[0] / sides[1]) ** 2
    yield Figure("esrgan_u8: time per pixel at 1264x1264, over that at 400x400", ratio, 1.15)


def decoding() -> Iterator[Figure]:
    with TemporaryDirectory() as folder:
        model = write_decoder(Path(folder))
        commands: list[tuple[str, Sizes]] = [("prepare", {"past": 1}), ("prepare", {"past": 256})]
        commands += [("run", {"past": past}) for past in range(1, 257)]
        commands += [("run", {"past": 128})] * 12
        answers = served(model, commands)[2:]
    yield Figure("decoder: ms for a token, cache growing", median(a.ms for a in answers[:256]))
    yield Figure("decoder: ms for a token, cache fixed", median(a.ms for a in answers[-10:]))


def activations() -> Iterator[Figure]:
    for name, limit in json.loads((ROOT / "bench/activations.json").read_text()).items():
        with TemporaryDirectory() as scratch:
            summary = Engine(folder_of(name), Path(scratch), []).summary("--fp16", "--duration=0")
        yield Figure(f"{name}: activations, MiB", summary["activationBytes"] / MIB, limit)


def threads() -> Iterator[Figure]:
    [answer] = served(PICTURES.workload, [("threads 8 1000", dict.fromkeys(PICTURES.axes, 64))])
    yield Figure("8 threads of 1,000 runs: runs that differ", answer.differing_runs, 0)
    yield Figure("models loaded and freed meanwhile", answer.loads)


def long_run() -> Iterator[Figure]:
    """Plans differ in size, so the peak of an early stretch is compared with that of the last."""
    rng, sizes = random.Random(0), Range(PICTURES.workload, PICTURES.axes, 64, 128, 0)
    runs = [("run", shape) for _ in range(5000) for shape in [sizes.draw(rng)] * 2]
    answers = served(sizes.workload, sizes.preparation() + runs)
    for kind in ("host", "resident", "pinned", "weight", "working", "gpu"):
        early, late = (
            max(getattr(answer, f"{kind}_bytes") for answer in stretch)
            for stretch in (answers[1000:2000], answers[-1000:])
        )
        yield Figure(f"10,000 mixed runs: growth of {kind} memory, MiB", (late - early) / MIB, 4)


PARTS: dict[str, Callable[[], Iterator[Figure]]] = {
    part.__name__: part
    for part in (new_sizes, large_pictures, decoding, activations, threads, long_run)
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.serving", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"no such part: {', '.join(unknown)}")
    failed = False
    print("| Figure | Value | Limit |\n|---|---|---|")
    for part in parts:
        for figure in PARTS[part]():
            limit = "" if figure.limit is None else f"{figure.limit:g}"
            verdict = ", **exceeded**" if figure.fails else ""
            print(f"| {figure.subject} | {figure.value:.4g} | {limit}{verdict} |", flush=True)
            failed |= figure.fails
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
