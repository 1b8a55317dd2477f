"""Checks an export against PyTorch with ONNX Runtime."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime

from .core import Size, Workload
from .export import reference


def check(workload: Workload, size: Size, folder: Path) -> Iterator[tuple[str, bool]]:
    """Yields a description and a verdict per output; dynamic models also get a second shape."""
    session = onnxruntime.InferenceSession(
        folder / "model.onnx", providers=["CPUExecutionProvider"]
    )
    model = workload.build(size)
    shapes = [workload.dims[size]]
    if workload.dynamic_axes:
        shapes.append(workload.odd_dims())
    for dims in shapes:
        inputs = workload.inputs(size, **dims)
        results = session.run(None, {name: x.cpu().numpy() for name, x in inputs.items()})
        expected = reference(workload, model, inputs)
        for (name, want), got in zip(expected.items(), results, strict=True):
            detail, ok = _compare(got, want.numpy(), workload)
            yield f"{workload.name} {name}{list(got.shape)}: {detail}", ok


def _compare(got: np.ndarray, want: np.ndarray, workload: Workload) -> tuple[str, bool]:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"got {got.dtype}, expected {want.dtype}{list(want.shape)}", False
    if workload.random:
        return "random, checked only to be finite", bool(np.isfinite(got).all())
    error = float(np.abs(got.astype(np.float32) - want).max())
    limit = 1 if want.dtype == np.uint8 else workload.tolerance * float(np.abs(want).max())
    return f"max error {error:.2g}, std {want.std():.3g}", error <= limit
