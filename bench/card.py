"""Checks this GPU, and prints tables to send to fastinfer's makers.

Every tactic that the card can run is forced on small layers, and compared with the CPU reference.
Then the workloads are timed against the card's own limits, which needs PyTorch. The exit status is
1 if anything is wrong.
"""

import argparse
import json
import platform
import re
import shlex
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from .layers import LAYERS, Layer
from .measure import ROOT, Engine, Failure, Result, Settings, check_error, export, seconds
from .table import cell, error_cell, table_lines

TARGETS = json.loads((ROOT / "bench/targets.json").read_text())
# Each with the relative error that one layer may have: 8 roundings of its operands.
PRECISIONS = {
    "fp16": (["--fp16"], 8 * 2**-11),
    "bf16": (["--bf16"], 8 * 2**-8),
    "default": ([], 8 * 2**-11),
    "exact": (["--noTF32"], 1e-5),
}


@dataclass
class Trial:
    layer: Layer
    precision: str
    tactic: str = ""
    error: float | None = None
    problem: str = ""

    @property
    def family(self) -> str:
        """The name, short of its sizes and numbers."""
        parts = self.tactic.split(".")
        return ".".join(parts[: 1 + (len(parts) > 2 and parts[1][0].isalpha())])


@dataclass
class Checker:
    folder: Path
    flags: list[str]

    def engine(self, layer: Layer, scratch: Path) -> Engine:
        flags = [*self.flags, *layer.flags, "--noTuning"]
        return Engine(self.folder / layer.name, scratch, flags, self.folder / "cache")

    def prepare(self, layer: Layer) -> None:
        layer.save(self.folder / layer.name)
        expected = self.folder / layer.name / "expected"
        self.engine(layer, expected).call("run", "--device=cpu", f"--outputDir={expected}")

    def launches(self, trial: Trial) -> tuple[list[dict], float | None]:
        """Those of the layer, and the error of its result."""
        flags = PRECISIONS[trial.precision][0] + [f"--tactic={trial.tactic}"] * bool(trial.tactic)
        with TemporaryDirectory() as scratch:
            engine, report = self.engine(trial.layer, Path(scratch)), Path(scratch, "layers.json")
            exports = f"--exportLayerInfo={report}", f"--outputDir={scratch}"
            engine.call("bench", *flags, *exports, "--duration=0", "--warmUp=0", "--iterations=1")
            return [x for x in json.loads(report.read_text()) if x["candidates"]], engine.error()

    def variants(self, trial: Trial) -> list[Trial]:
        try:
            launches, _ = self.launches(trial)
        except Failure as failure:
            return [Trial(trial.layer, trial.precision, "untuned", problem=str(failure))]
        names = dict.fromkeys(name for launch in launches for name in launch["candidates"])
        return [Trial(trial.layer, trial.precision, name) for name in names]

    def check(self, trial: Trial) -> None:
        try:
            launches, trial.error = self.launches(trial)
            if not any(launch["tactic"] == trial.tactic for launch in launches):
                raise Failure("another tactic ran")
            check_error(trial.error, PRECISIONS[trial.precision][1])
        except Failure as failure:
            trial.problem = str(failure)


def check_tactics(args: argparse.Namespace) -> list[Trial]:
    """A variant that several layers offer is tried on the first, and where `again` asks."""
    with TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        checker = Checker(Path(folder), args.flags)
        layers = [layer for layer in LAYERS if layer.name in args.layers]
        list(pool.map(checker.prepare, layers))
        problems = [Trial(layer, precision) for layer in layers for precision in args.precisions]
        trials: dict[tuple[str, str, str], Trial] = {}
        for variants in pool.map(checker.variants, problems):
            for trial in variants:
                layer = trial.layer.name if re.fullmatch(trial.layer.again, trial.tactic) else ""
                trials.setdefault((trial.tactic, trial.precision, layer), trial)
        print(f"trying {len(trials)} variants", file=sys.stderr)
        list(pool.map(checker.check, [trial for trial in trials.values() if not trial.problem]))
    return list(trials.values())


def tactic_rows(trials: list[Trial]) -> list[dict[str, str]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.family, trial.precision].append(trial)

    def verdict(group: list[Trial]) -> str:
        worst = max((trial.error for trial in group if trial.error is not None), default=None)
        right = sum(not trial.problem for trial in group)
        return f"{right} of {len(group)}, {error_cell(worst)}" if group else ""

    precisions = dict.fromkeys(trial.precision for trial in trials)
    return [
        {"Tactic": family} | {name: verdict(groups[family, name]) for name in precisions}
        for family in sorted({trial.family for trial in trials})
    ]


def time_workload(result: Result, settings: Settings) -> dict[str, str]:
    """The limit is the sum of each launch's least time, by the card's arithmetic or its memory."""
    row = dict.fromkeys(("Workload", "fp16, ms", "Limit, ms", "Of the limit", "Error", "MiB"), "")
    row["Workload"] = result.name
    with result.recording_failure("--fp16"), TemporaryDirectory() as scratch:
        engine = Engine(export(result.name, settings), Path(scratch), [*settings.flags, "--fp16"])
        summary = engine.summary(f"--duration={settings.duration_s}", f"--outputDir={scratch}")
        report = Path(scratch, "layers.json")
        engine.call("profile", "--duration=0", f"--exportLayerInfo={report}")
        limit = sum(
            (launch["limitFraction"] or 0) * launch["medianMs"]
            for launch in json.loads(report.read_text())
        )
        row["fp16, ms"], row["Limit, ms"] = cell(summary["medianMs"], ".3f"), cell(limit, ".3f")
        row["Of the limit"] = cell(limit / summary["medianMs"], ".0%")
        row["MiB"] = cell(summary["activationBytes"] / 2**20, ".0f")
        row["Error"] = error_cell(engine.error())
        check_error(engine.error(), result.max_error if settings.size == "full" else None)
    return row


def heading(flags: list[str]) -> str:
    with TemporaryDirectory() as scratch:
        engine = Engine(LAYERS[0].save(Path(scratch)), Path(scratch), flags)
        device = engine.summary("--noTuning", "--duration=0", "--warmUp=0")["device"]
        version = engine.call("bench", "--version").strip()
    return f"{device}, {platform.system()} on {platform.machine()}, {version}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.card", description=__doc__)
    add, layers = parser.add_argument, [layer.name for layer in LAYERS]
    add("--workloads", nargs="*", choices=TARGETS, default=list(TARGETS), metavar="NAME")
    add("--layers", nargs="+", choices=layers, default=layers)
    add("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    add("--size", choices=("full", "tiny"), default="full", help="of the workloads")
    add("--duration", type=seconds, default=1.0, metavar="SECONDS", help="of each timing")
    add("--jobs", type=int, default=4, help="tactics that are checked at once")
    add("--flags", type=shlex.split, default=[], help="for fastinfer, as in --flags=--device=1")
    add("--out", type=Path, default=ROOT / "build/card.md", metavar="FILE", help="for the tables")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    try:
        lines = [heading(args.flags), ""]
    except Failure as failure:
        sys.exit(str(failure))
    trials = check_tactics(args)
    lines += [
        "Variants that are right, and their worst error:",
        "",
        *table_lines(tactic_rows(trials)),
    ]
    problems = [
        f"{x.tactic} on {x.layer.name}, {x.precision}: {x.problem}" for x in trials if x.problem
    ]
    if args.workloads and not find_spec("torch"):
        lines += ["", "The workloads were not timed: they need bench/requirements.txt."]
    elif args.workloads:
        results = [Result(name, **TARGETS[name]) for name in args.workloads]
        settings = Settings(args.size, False, args.duration, args.flags)
        lines += ["", *table_lines([time_workload(result, settings) for result in results])]
        problems += [f"{x.name}, {problem}" for x in results for problem in x.problems]
    lines += ["", *([f"- {problem}" for problem in problems] or ["Nothing was wrong."])]
    print(text := "\n".join(lines))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(text + "\n", encoding="utf-8")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
