"""Times what the Python package adds to a call, on a model of one tiny kernel.

Each kind of tensor is timed through InferenceSession.run, and beside it a bare fi_run on the same
memory. The exit status is 1 if a session adds 30 us or more to a call with tensors on the GPU.
"""

import argparse
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import fastinfer
import numpy as np
from fastinfer import _c
from fastinfer._contexts import Context
from fastinfer._tensors import tensors_of
from onnx import TensorProto, helper

SHAPE = [1, 16]
MOST_OVERHEAD_US = 30
BATCHES, CALLS_IN_BATCH = 500, 10  # short, so that few are interrupted


def tiny_model() -> bytes:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, SHAPE) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "tiny", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()


def tensors(is_on_gpu: bool) -> Iterator[tuple[str, Any]]:
    array = np.ones(SHAPE, np.float32)
    yield "NumPy", array
    if importlib.util.find_spec("torch"):
        import torch

        yield "PyTorch", torch.tensor(array, device="cuda" if is_on_gpu else "cpu")
    if is_on_gpu and importlib.util.find_spec("cupy"):
        import cupy

        yield "CuPy", cupy.asarray(array)


def median_us(call: Callable[[], object]) -> float:
    def batch_us() -> float:
        start = time.perf_counter()
        for _ in range(CALLS_IN_BATCH):
            call()
        return (time.perf_counter() - start) / CALLS_IN_BATCH * 1e6

    return statistics.median(batch_us() for _ in range(BATCHES))


def bare_us(session: fastinfer.InferenceSession, feed: dict[str, Any]) -> float:
    """On a context of the session's model, with every argument made beforehand."""
    views, family, stream = session._read(feed)
    output = family.view(family.empty([views[0][0]])[0][0], stream[0])
    context = Context(session._model, 0).use(stream)
    arguments = context.handle, tensors_of(views), 1, tensors_of([output]), 1
    _c.call(_c.run, *arguments)
    return median_us(lambda: _c.run(*arguments, None))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="use the CPU reference")
    is_on_gpu = not parser.parse_args().cpu
    session = fastinfer.InferenceSession(tiny_model(), device=0 if is_on_gpu else "cpu")
    is_too_slow = False
    print("| Tensors | `run`, us | `fi_run`, us | Overhead, us |\n|---|---|---|---|")
    for name, tensor in tensors(is_on_gpu):
        feed = {"x": tensor}
        whole, bare = median_us(partial(session.run, None, feed)), bare_us(session, feed)
        print(f"| {name} | {whole:.1f} | {bare:.1f} | {whole - bare:.1f} |")
        is_too_slow |= is_on_gpu and name != "NumPy" and whole - bare >= MOST_OVERHEAD_US
    return is_too_slow


if __name__ == "__main__":
    sys.exit(main())
