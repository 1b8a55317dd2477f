"""Times workloads through ONNX Runtime's IOBinding on the provider, and beside it a bare fi_run.

Both use the same tensors on the GPU, in float16, by the host's clock. The exit status is 1 if the
provider adds over 30 us to any.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import fastinfer
import numpy as np
import onnxruntime
from fastinfer import OrtValue, _c
from fastinfer._contexts import Context
from fastinfer._tensors import tensors_of

from .measure import ROOT, Settings, export

MOST_OVERHEAD_US = 30
WARM_UPS = 5

Values = dict[str, OrtValue]


def bare_run(
    session: fastinfer.InferenceSession, inputs: Values, outputs: Values
) -> Callable[[], object]:
    context = Context(session._model, 0)
    given, taken = (
        tensors_of([value._view for value in each.values()]) for each in (inputs, outputs)
    )
    return lambda: _c.call(_c.run, context.handle, given, len(given), taken, len(taken))


def bound_run(model: Path, inputs: Values, outputs: Values) -> Callable[[], object]:
    session = onnxruntime.InferenceSession(model)
    binding = session.io_binding()
    for bind, values in (binding.bind_input, inputs), (binding.bind_output, outputs):
        for name, value in values.items():
            bind(name, "cuda", 0, value.element_type(), value.shape(), value.data_ptr())
    return partial(session.run_with_iobinding, binding)


def medians_us(calls: list[Callable[[], object]], seconds: float) -> list[float]:
    """They take turns, so that a change of the GPU's clock falls on all alike."""
    for call in calls * WARM_UPS:
        call()
    times: list[list[float]] = [[] for _ in calls]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        for call, taken in zip(calls, times, strict=True):
            call()  # which brings its weights back into the cache
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) * 1e6 for taken in times]


def measure(folder: Path, seconds: float) -> list[float]:
    session = fastinfer.InferenceSession(folder / "model.onnx", precision="fp16")
    feed = {each.name: np.load(folder / f"inputs/{each.name}.npy") for each in session.get_inputs()}
    names = [each.name for each in session.get_outputs()]
    inputs, outputs = (
        {name: OrtValue.ortvalue_from_numpy(array, "cuda") for name, array in arrays.items()}
        for arrays in (feed, dict(zip(names, session.run(None, feed), strict=True)))
    )
    session.trim()
    calls = [bare_run(session, inputs, outputs), bound_run(folder / "model.onnx", inputs, outputs)]
    return medians_us(calls, seconds)


def main() -> int:
    known = list(json.loads((ROOT / "bench/targets.json").read_text()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=known, help="names, or their folders")
    parser.add_argument("--seconds", type=float, default=1)
    arguments = parser.parse_args()
    fastinfer.patch_onnxruntime(precision="fp16")
    is_too_slow = False
    print("| Workload | `fi_run`, us | The provider, us | Overhead, us |\n|---|---|---|---|")
    for name in arguments.workloads:
        folder = export(name, Settings("full", False, 0, [])) if name in known else Path(name)
        bare, whole = measure(folder, arguments.seconds)
        print(f"| {name} | {bare:.1f} | {whole:.1f} | {whole - bare:.1f} |", flush=True)
        is_too_slow |= whole - bare > MOST_OVERHEAD_US
    return is_too_slow


if __name__ == "__main__":
    sys.exit(main())
