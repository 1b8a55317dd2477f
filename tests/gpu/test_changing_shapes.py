"""One model runs at many shapes in a row, and what it keeps from one must not spoil the next.

FASTINFER_TEST_SEEDS=N tries N seeds in each precision, to hunt for faults.
"""

import os
import pickle
import sys

import numpy as np
import pytest
import run_in_a_row as program
from dynamic_graph import DynamicGraph
from harness import EMULATOR, ROOT, assert_close, real_gpu, serialized
from onnx import helper
from sanitized_python import sanitized_python

# As shares of an output's largest value, or of 1.
TOLERANCES = {"exact": 1e-5, "fp16": 8 * 2**-11, "default": 8 * 2**-11}
SEEDS = range(int(os.environ.get("FASTINFER_TEST_SEEDS", 4 if real_gpu() else 2)))
STEPS, RUNS = 10, 24


def reference(model, feed):
    """From a session that has seen no other shape."""
    [outcome] = program.run_in_a_row(model, [feed], {"device": "cpu"})
    return outcome


def on_gpu(gpu, path, *arguments):
    path.write_bytes(pickle.dumps(arguments))
    environment = {} if gpu.is_real else {"FASTINFER_CUDA_PATH": EMULATOR, **sanitized_python()}
    command = sys.executable, program.__file__, path
    assert gpu.execute(*command, PYTHONPATH=ROOT / "python", **environment).returncode == 0, gpu.log
    return pickle.loads(path.read_bytes())


def case(seed):
    graph = DynamicGraph(seed, STEPS)
    for node in graph.model.nodes:  # shown if the test fails
        print(helper.printable_node(node))
    return serialized(graph.model), graph.feeds(RUNS)


def compare(actual, expected, tolerance, feed):
    shapes = f"at {[array.shape for array in feed.values()]}"
    if isinstance(actual, str) or isinstance(expected, str):
        assert actual == expected, shapes
        return
    for name, array in expected.items():
        largest = float(np.abs(array).max(initial=1, where=np.isfinite(array)))
        assert_close(actual[name], array, 0, tolerance * largest, f"{name} {shapes}")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("precision", TOLERANCES)
def test_gpu_agrees_with_reference(gpu, tmp_path, precision, seed):
    model, feeds = case(seed * len(TOLERANCES) + list(TOLERANCES).index(precision))
    options = {"precision": precision, "tuning": gpu.is_real and seed % 2 == 1}
    outcomes = on_gpu(gpu, tmp_path / "case.pickle", model, feeds, options)
    assert any(isinstance(outcome, dict) for outcome in outcomes), outcomes
    for feed, outcome in zip(feeds, outcomes, strict=True):
        compare(outcome, reference(model, feed), TOLERANCES[precision], feed)
