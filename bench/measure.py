"""What is measured for one workload, through the command-line program and a PyTorch process."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from types import EllipsisType
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = os.environ.get("FASTINFER_PROGRAM", ROOT / "build/fastinfer")
EXACT_LIMIT = 1e-4
OTHER_MODES = {"Portable": ["--fp16", "--portable"], "TF32": [], "noTF32": ["--noTF32"]}
TIMEOUT_S = 180
# PyTorch processes run side by side, and would each start a spinning thread on every core.
FEW_THREADS = {"OMP_NUM_THREADS": "2"}


class Failure(Exception):
    """A figure could not be had."""


def seconds(text: str) -> float:
    """Parses an option."""
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


@dataclass
class Settings:
    size: str
    dynamo: bool
    duration_s: float
    flags: list[str]
    """For every call of fastinfer."""
    cache: Path | None = None
    """For the builds that are not timed."""


@dataclass
class Result:
    """Errors are relative L2 distances from float32 PyTorch or, for uint8 outputs, levels."""

    name: str
    target_ms: float | None = None
    max_error: float | None = None
    as_arch_target_ms: dict[str, float] = field(default_factory=dict)
    fastinfer: dict[str, Any] = field(default_factory=dict)
    """The summary of `fastinfer bench --fp16` with a filled cache."""
    pytorch: dict[str, Any] = field(default_factory=dict)
    cold_build_s: float | None = None
    fp16_error: float | None = None
    exact_error: float | None = None
    other_modes_ms: dict[str, float | None] = field(default_factory=dict)
    as_arch: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Like `fastinfer`, with its "error", for each architecture whose plan this GPU ran."""
    problems: list[str] = field(default_factory=list)

    @contextmanager
    def recording_failure(self, step: str) -> Iterator[None]:
        try:
            yield
        except (Failure, subprocess.SubprocessError) as failure:
            self.problems.append(f"{step}: {failure}")


def export(name: str, settings: Settings) -> Path:
    """The workload's folder. It is written elsewhere and moved, so if it exists it is whole."""
    size = settings.size
    folder = ROOT / "models" / (f"{size}-dynamo" if settings.dynamo else size) / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as draft:
            command = [sys.executable, "-m", "bench.workloads", "export", name, f"--size={size}"]
            command += [f"--out={draft}", *(["--dynamo"] if settings.dynamo else [])]
            environment = os.environ | FEW_THREADS
            subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
            Path(draft, name).rename(folder)
    return folder


def distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """An int for uint8 images, and otherwise a float."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise Failure(f"got {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}")
    if not np.isfinite(actual).all():
        raise Failure("an output is not finite")
    difference = actual.astype(np.float64) - expected
    if expected.dtype == np.uint8:
        return int(np.abs(difference).max())
    return float(np.linalg.norm(difference) / np.linalg.norm(expected.astype(np.float64)))


@dataclass
class Engine:
    """fastinfer on `folder`/model.onnx, with the inputs beside it or else seeded ones.

    Unless it is given a cache, that is in `scratch`, and so starts empty.
    """

    folder: Path
    scratch: Path
    flags: list[str]
    cache: Path | None = None

    def call(self, command: str, *flags: str, **environment: str) -> str:
        model = [str(self.folder / "model.onnx")]
        if (inputs := self.folder / "inputs").exists():
            model.append(f"--inputDir={inputs}")
        process = subprocess.run(
            [PROGRAM, command, *model, *flags, *self.flags],
            env=os.environ
            | {"FASTINFER_CACHE_DIR": str(self.cache or self.scratch / "cache")}
            | environment,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
        if process.returncode:
            verdict = "refused" if process.returncode == 1 else f"status {process.returncode}"
            raise Failure(f"{verdict}: {process.stderr.strip()}")
        sys.stderr.write(process.stderr)
        return process.stdout

    def summary(self, *flags: str, **environment: str) -> dict[str, Any]:
        path = self.scratch / "summary.json"
        self.call("bench", f"--exportSummary={path}", *flags, **environment)
        return json.loads(path.read_text())

    def save_profile(self, stem: Path, duration_s: float, *flags: str) -> None:
        timing = "--top=0", f"--duration={min(duration_s, 0.3)}"
        table = self.call("profile", *flags, *timing, f"--exportHtml={stem}.html")
        Path(f"{stem}.txt").write_text(table)

    def error(self, rows: slice | EllipsisType = ...) -> float | None:
        """Of the worst output in `scratch`. A model that draws random numbers has none."""
        pairs = [(self.scratch / path.name, path) for path in self.folder.glob("expected/*.npy")]
        errors = (distance(np.load(ours)[rows], np.load(want)[rows]) for ours, want in pairs)
        return max(errors, default=None)


def check_error(error: float | None, limit: float | None) -> None:
    if error is not None and limit is not None and error > limit:
        raise Failure(f"the error is {error:.3g}, over the limit of {limit:.3g}")


def measure_exact(result: Result, settings: Settings) -> None:
    """Times nothing, so several may run at once."""
    with result.recording_failure("--noTF32"), TemporaryDirectory() as scratch:
        engine = Engine(
            export(result.name, settings), Path(scratch), settings.flags, settings.cache
        )
        engine.call("run", "--noTF32", f"--outputDir={scratch}")
        error = result.exact_error = engine.error()
        check_error(error, result.max_error if isinstance(error, int) else EXACT_LIMIT)


def measure_fp16(result: Result, settings: Settings, profiles: Path | None) -> None:
    with result.recording_failure("--fp16"), TemporaryDirectory() as scratch:
        engine = Engine(export(result.name, settings), Path(scratch), settings.flags)
        cold = engine.summary("--fp16", "--duration=0", CUDA_CACHE_DISABLE="1")
        result.cold_build_s = cold["buildSeconds"]
        result.fastinfer = engine.summary(
            "--fp16", f"--duration={settings.duration_s}", f"--outputDir={scratch}"
        )
        if profiles:
            engine.save_profile(profiles / result.name, settings.duration_s, "--fp16")
        result.fp16_error = engine.error()
        check_error(result.fp16_error, result.max_error)


def measure_other_modes(result: Result, settings: Settings) -> None:
    for mode, flags in OTHER_MODES.items():
        result.other_modes_ms[mode] = None
        with result.recording_failure(mode), TemporaryDirectory() as scratch:
            engine = Engine(
                export(result.name, settings), Path(scratch), settings.flags, settings.cache
            )
            timing = f"--duration={settings.duration_s}", f"--outputDir={scratch}"
            result.other_modes_ms[mode] = engine.summary(*flags, *timing)["medianMs"]
            check_error(engine.error(), result.max_error)


def measure_as(architecture: str, result: Result, settings: Settings) -> None:
    summary = result.as_arch[architecture] = {}
    with result.recording_failure(f"as {architecture}"), TemporaryDirectory() as scratch:
        engine = Engine(
            export(result.name, settings), Path(scratch), settings.flags, settings.cache
        )
        timing = f"--duration={settings.duration_s}", f"--outputDir={scratch}"
        summary |= engine.summary("--fp16", f"--asArch={architecture}", *timing)
        summary["error"] = engine.error()
        check_error(summary["error"], result.max_error)


class PeerProcess:
    """Orders the steps of `bench.peers`, and adds their figures to a result."""

    def __init__(self, result: Result, size: str) -> None:
        self.result = result
        self.process = subprocess.Popen(
            [sys.executable, "-m", "bench.peers", result.name, size],
            env=os.environ | FEW_THREADS,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def step(self, line: str) -> None:
        """Waits for it. After one step has failed, the rest do nothing."""
        assert self.process.stdin and self.process.stdout
        if self.process.returncode is not None:
            return
        print(line, file=self.process.stdin, flush=True)
        if answer := self.process.stdout.readline():
            self.result.pytorch |= json.loads(answer)
        else:
            self.result.problems.append(f"PyTorch: {line} ended with status {self.process.wait()}")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
