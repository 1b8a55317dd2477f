"""Quantised files beside their float forms: time, weights held, and error."""

import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..figures import Figure, Row
from ..measure import Engine, Failure, Settings, export

MOST_WEIGHTS = 1.1
# Two right runtimes round some activations to neighbouring levels, so their errors differ a little.
MOST_ERROR = 1.1
PEER_ERROR = "onnx_runtime_error.json"
# ONNX Runtime is slow on a whole batch, so these rows calibrate a file and measure its error.
SAMPLE = slice(None, None, 11)


@dataclass(frozen=True)
class Quantised:
    workload: str
    form: str
    """A function in files.py."""
    speed_up: float
    """The goal, over the workload in fp16."""

    @property
    def rows(self) -> slice:
        """Those whose error is measured. A dynamic range depends on the whole batch."""
        return slice(None) if self.form == "dynamic" else SAMPLE


QUANTISED = {
    "resnet50_int8": Quantised("resnet50_32x224", "qdq", 1.4),
    "bert_int8": Quantised("bert_base_32x128", "int8_products", 1.35),
    "bert_fp8": Quantised("bert_base_32x128", "fp8_products", 1.35),
    "bert_dynamic": Quantised("bert_base_32x128", "dynamic", 1),
    "vit_int8": Quantised("vit_b_16_b32", "int8_products", 1.35),
    "vit_fp8": Quantised("vit_b_16_b32", "fp8_products", 1.35),
}


def folder_of(name: str, settings: Settings) -> Path:
    return export(QUANTISED[name].workload, settings).parent / name


def write_files(names: list[str], settings: Settings) -> None:
    """Those of one workload. What fails here is missing in its row."""
    plain = export(QUANTISED[names[0]].workload, settings)
    command = [sys.executable, "-m", "bench.quantised.files", str(plain)]
    processes = [
        subprocess.Popen([*command, name], stdout=sys.stderr)
        for name in names
        if not folder_of(name, settings).exists()
    ]
    for process in processes:
        process.wait()


def by_workload(names: list[str]) -> list[list[str]]:
    workloads = dict.fromkeys(QUANTISED[name].workload for name in names)
    return [[name for name in names if QUANTISED[name].workload == each] for each in workloads]


class Comparison:
    def __init__(self, settings: Settings, all_modes: bool, profiles: Path | None) -> None:
        self.settings, self.all_modes, self.profiles = settings, all_modes, profiles
        self.summaries: dict[tuple[Path, str], dict[str, Any]] = {}
        self.is_right = True
        """No figure is missing, and no error is over its limit."""

    def summary(self, folder: Path, precision: str, rows: slice) -> dict[str, Any]:
        if (folder, precision) not in self.summaries:
            with TemporaryDirectory() as scratch:
                flags = [*precision.split(), *self.settings.flags]
                engine = Engine(folder, Path(scratch), flags, self.settings.cache)
                timing = f"--duration={self.settings.duration_s}", f"--outputDir={scratch}"
                summary = engine.summary(*timing)
                self.summaries[folder, precision] = summary | {"error": engine.error(rows)}
                if self.profiles:
                    stem = self.profiles / (folder.name + precision)
                    engine.save_profile(stem, self.settings.duration_s)
        return self.summaries[folder, precision]

    def figures(self, name: str) -> Iterator[Figure]:
        plain = export(QUANTISED[name].workload, self.settings)
        folder, rows = folder_of(name, self.settings), QUANTISED[name].rows
        theirs, ours = (self.summary(each, "--fp16", rows) for each in (plain, folder))
        yield Figure("Float, ms", theirs["medianMs"])
        yield Figure(
            "Quantised, ms", ours["medianMs"], theirs["medianMs"] / QUANTISED[name].speed_up
        )
        yield Figure("Speed-up", theirs["medianMs"] / ours["medianMs"])
        share = ours["weightBytes"] / (folder / "model.onnx").stat().st_size
        yield Figure("Weights, over the file's", share, MOST_WEIGHTS)
        peer_error = json.loads((folder / PEER_ERROR).read_text())
        error = Figure("Error", ours["error"], MOST_ERROR * peer_error)
        self.is_right &= not error.fails
        yield error
        yield Figure("ONNX Runtime's", peer_error)
        if self.all_modes:
            theirs, ours = (self.summary(each, "", rows) for each in (plain, folder))
            yield Figure("Float by default, ms", theirs["medianMs"])
            yield Figure("Quantised by default, ms", ours["medianMs"], theirs["medianMs"])

    def row(self, name: str) -> Row:
        row = Row(name, [])
        try:
            row.figures.extend(self.figures(name))
        except (Failure, subprocess.SubprocessError) as failure:
            row.failure, self.is_right = str(failure), False
        return row
