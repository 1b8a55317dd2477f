"""What each call of a session logs and holds, with many sessions to one process."""

import pickle
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import serve_cases
from fastinfer import Footprint
from harness import EMULATOR, ROOT, Arrays, Device
from sanitized_python import sanitized_python


class Case(NamedTuple):
    model: bytes
    # Each is a list of one feed or of the two ends of a range; or a bare feed, which is only run.
    preparations: list[list[Arrays] | Arrays]
    feeds: list[Arrays]
    options: dict


class Cost(NamedTuple):
    log: str
    refusal: str | None
    held: Footprint


def costs_of(device: Device, cases: list[Case], **environment: object) -> list[list[Cost]]:
    """By case, those of its preparations and then of its runs."""
    if device.kind == "emulator":
        environment |= {"FASTINFER_CUDA_PATH": EMULATOR, **sanitized_python()}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "cases.pickle"
        path.write_bytes(pickle.dumps([tuple(case) for case in cases]))
        command = sys.executable, serve_cases.__file__, path
        process = device.execute(*command, PYTHONPATH=ROOT / "python", **environment)
        assert process.returncode == 0, device.log
        return [[Cost(*cost) for cost in costs] for costs in pickle.loads(path.read_bytes())]
