"""Measures what a server cares about: new shapes, waits, threads, and memory over a long time.

Everything is in fp16. The exit status is 1 if a limit is exceeded or a figure is missing.
"""

import argparse
import json
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile

from .figures import Figure, Row, print_table
from .measure import ROOT, Engine, Failure, Settings, export, seconds
from .server import Answer, Sizes, serve
from .traffic import TRAFFIC
from .traffic.models import model_path

MIB = 1 << 20
MOST_ACTIVATION_MIB = json.loads((ROOT / "bench/activations.json").read_text())

Options = argparse.Namespace


def through_python(
    measure: str, name: str, options: Options, **environment: str
) -> Iterator[Figure]:
    """If the client fails, the figures that it had by then come first."""
    command = [sys.executable, "-m", "bench.traffic.client", measure, name]
    command += [f"--skeletons={options.skeletons}"] if options.skeletons else []
    command += [f"--requests={options.requests}"] if options.requests else []
    command += ["--verbose"] if options.verbose else []
    environment |= {"PYTHONPATH": str(ROOT / "python"), "CUDA_CACHE_DISABLE": "1"}
    with TemporaryFile() as printed:
        try:
            subprocess.run(
                command, env=os.environ | environment, stdout=printed, timeout=options.timeout
            ).check_returncode()
        finally:
            printed.seek(0)
            yield from (Figure(**json.loads(line)) for line in printed)


def new_shapes(name: str, options: Options) -> Iterator[Figure]:
    return through_python("new_shapes", name, options)


def waits(name: str, options: Options) -> Iterator[Figure]:
    return through_python("waits", name, options)


def idle(name: str, options: Options) -> Iterator[Figure]:
    folder = str(ROOT / "build/idle")
    return through_python("idle", name, options, LD_LIBRARY_PATH=folder, FASTINFER_CUDA_PATH=folder)


def square(side: int) -> Sizes:
    return {"height": side, "width": side}


def served(name: str, options: Options, commands: list[tuple[str, Sizes]]) -> list[Answer]:
    return serve(ROOT / "build/serving", model_path(name, options.skeletons), commands)


def large_pictures(name: str, options: Options) -> Iterator[Figure]:
    sides, commands = (400, 1264), [("prepare", square(side)) for side in (64, 512)]
    runs = [("run", square(side)) for side in sides for _ in range(12)]
    answers = served(name, options, commands + runs)[len(commands) :]
    small, large = (median(answer.ms for answer in answers[at + 2 : at + 12]) for at in (0, 12))
    ratio = large / small * (sides[0] / sides[1]) ** 2
    yield Figure("Time per pixel at 1264x1264, over that at 400x400", ratio, 1.15)


def activations(name: str, options: Options) -> Iterator[Figure]:
    folder = export(name, Settings("full", False, 0, []))
    with TemporaryDirectory() as scratch:
        summary = Engine(folder, Path(scratch), []).summary("--fp16", "--duration=0")
    yield Figure("Activations, MiB", summary["activationBytes"] / MIB, MOST_ACTIVATION_MIB[name])


def threads(name: str, options: Options) -> Iterator[Figure]:
    [answer] = served(name, options, [("threads 8 1000", square(64))])
    yield Figure("Runs that differ, of 8 threads of 1,000", answer.differing_runs, 0)
    yield Figure("Models loaded and freed meanwhile", answer.loads)


def long_run(name: str, options: Options) -> Iterator[Figure]:
    """Plans differ in size, so the peak of an early stretch is compared with that of the last."""
    rng, ends = random.Random(0), (64, 128)
    shapes = [{axis: rng.randint(*ends) for axis in ("height", "width")} for _ in range(5000)]
    commands = [("prepare", square(side)) for side in ends]
    answers = served(name, options, commands + [("run", shape) for shape in shapes for _ in (1, 2)])
    for kind in ("host", "resident", "pinned", "weight", "working", "gpu"):
        early, late = (
            max(getattr(answer, f"{kind}_bytes") for answer in stretch)
            for stretch in (answers[1000:2000], answers[-1000:])
        )
        yield Figure(f"Growth of {kind} memory, MiB", (late - early) / MIB, 4)


@dataclass
class Part:
    measure: Callable[[str, Options], Iterator[Figure]]
    models: list[str]

    def chosen(self, options: Options) -> list[str]:
        return [name for name in self.models if name in options.models]

    def row(self, name: str, options: Options) -> Row:
        row = Row(name, [])
        try:
            row.figures.extend(self.measure(name, options))
        except subprocess.TimeoutExpired:
            row.failure = "timed out"
        except subprocess.CalledProcessError as error:
            row.failure = f"failed with status {error.returncode}"
        except (Failure, OSError) as error:
            row.failure = str(error)
        return row


PARTS = {
    part.measure.__name__: part
    for part in (
        Part(new_shapes, list(TRAFFIC)),
        Part(waits, [name for name, traffic in TRAFFIC.items() if traffic.goal_ms]),
        Part(idle, list(TRAFFIC)),
        Part(large_pictures, ["esrgan_u8"]),
        Part(activations, list(MOST_ACTIVATION_MIB)),
        Part(threads, ["esrgan_u8"]),
        Part(long_run, ["esrgan_u8"]),
    )
}
MODELS = list(TRAFFIC | MOST_ACTIVATION_MIB)


def parse_options() -> Options:
    parser = argparse.ArgumentParser(prog="python -m bench.serving", description=__doc__)
    add = parser.add_argument
    add(
        "names", nargs="*", metavar="NAME", help=f"parts and models: {', '.join([*PARTS, *MODELS])}"
    )
    add("--skeletons", type=Path, metavar="FOLDER", help="from `python -m bench.traffic FOLDER`")
    add("--requests", type=int, metavar="N", help="send each model no more than this many")
    add("--timeout", type=seconds, default=120, help="seconds for a model's requests in a part")
    add("--verbose", action="store_true", help="print the library's log for those requests")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in [*PARTS, *MODELS]]:
        parser.error(f"no such part or model: {', '.join(unknown)}")
    if options.requests is not None and options.requests < 2:
        parser.error("--requests must be at least 2")
    options.parts = [name for name in options.names if name in PARTS] or list(PARTS)
    options.models = [name for name in options.names if name in MODELS] or MODELS
    options.parts = [name for name in options.parts if PARTS[name].chosen(options)]
    if not options.parts:
        parser.error("none of those parts measures any of those models")
    return options


def main() -> int:
    options = parse_options()
    parts = {name: PARTS[name] for name in options.parts}
    # Side by side, before anything is timed. What fails here fails again in its row.
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
        for name in {name for part in parts.values() for name in part.chosen(options)}:
            if name in TRAFFIC:
                pool.submit(model_path, name, options.skeletons)
    is_good = True
    for title, part in parts.items():
        print(f"\n## {title}", flush=True)
        is_good &= print_table(part.row(name, options) for name in part.chosen(options))
    return int(not is_good)


if __name__ == "__main__":
    sys.exit(main())
