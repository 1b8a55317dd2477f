"""Runs one model at many shapes in a row, and says what its plans rest on.

model = Model()
model.output(model.node("Softmax", varying(model, "n", 3)))
plans = assert_right_in_a_row(gpu, model, feeds_at(model, n=[6, 5, 7, 1, 0, 9, 16]))
assert not plans.pins and not plans.guards
"""

import pickle
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import run_in_a_row as program
from harness import EMULATOR, ROOT, AnyModel, Arrays, Device, Model, assert_close, serialized
from sanitized_python import sanitized_python


def varying(model: Model, *shape: int | str, dtype: Any = np.float32) -> str:
    """An input whose named axes vary."""
    return model.input(np.zeros((), dtype), shape=shape)


def feeds_at(model: Model, **sizes: list[int]) -> list[Arrays]:
    """A feed for each place in the lists. Floats are normal noise, and other types 0 or 1."""
    numbers = np.random.default_rng(0)

    def noise(declared, named):
        shape = [
            named[axis.dim_param] if axis.dim_param else axis.dim_value
            for axis in declared.type.tensor_type.shape.dim
        ]
        dtype = model.feeds[declared.name].dtype
        is_float = dtype.kind == "f"
        return (numbers.normal(size=shape) if is_float else numbers.integers(2, size=shape)).astype(
            dtype
        )

    runs = [dict(zip(sizes, run, strict=True)) for run in zip(*sizes.values(), strict=True)]
    return [{declared.name: noise(declared, run) for declared in model.inputs} for run in runs]


@dataclass
class Plans:
    """Lines of the log: one for each plan, each guard beyond the buckets, and each pin."""

    domains: list[str]
    guards: list[str]
    pins: list[str]


def plans_in(log: str) -> Plans:
    starts = "planned for", "  guard", "  pin"
    return Plans(*(re.findall(rf"^{start} (.*)", log, re.MULTILINE) for start in starts))


def in_a_process(device: Device, module: Any, *arguments: Any) -> list:
    """Each new shape is also planned anew, and the two plans compared."""
    environment = {"PYTHONPATH": ROOT / "python", "FASTINFER_CHECK_PLANS": 1}
    if device.kind == "emulator":
        environment |= {"FASTINFER_CUDA_PATH": EMULATOR, **sanitized_python()}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "case.pickle"
        path.write_bytes(pickle.dumps(arguments))
        process = device.execute(sys.executable, module.__file__, path, **environment)
        assert process.returncode == 0, device.log
        return pickle.loads(path.read_bytes())


def outcomes_in_a_row(device: Device, model: AnyModel, feeds: list[Arrays], **options: Any) -> list:
    """Options are a session's."""
    return in_a_process(device, program, serialized(model), feeds, options)


def assert_right_in_a_row(
    device: Device, model: AnyModel, feeds: list[Arrays], tolerance: float = 1e-5, **options: Any
) -> Plans:
    """Outputs and errors are the reference's. `tolerance` is a share of an output's largest value,
    or of 1."""
    model, options = serialized(model), {"precision": "exact", "tuning": False} | options
    outcomes = outcomes_in_a_row(device, model, feeds, **options)
    assert any(isinstance(outcome, dict) for outcome in outcomes), outcomes
    for feed, actual in zip(feeds, outcomes, strict=True):
        [expected] = program.run_in_a_row(model, [feed], {"device": "cpu"})
        shapes = f"at {[array.shape for array in feed.values()]}"
        if isinstance(actual, str) or isinstance(expected, str):
            assert actual == expected, shapes
            continue
        for name, array in expected.items():
            largest = float(np.abs(array).max(initial=1, where=np.isfinite(array)))
            assert_close(actual[name], array, 0, tolerance * largest, f"{name} {shapes}")
    plans = plans_in(device.log)
    assert plans.domains, device.log
    return plans
