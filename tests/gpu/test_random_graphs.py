"""On seeded random graphs, the GPU agrees with the reference, and that with ONNX Runtime.

FASTINFER_TEST_SEEDS=N tries N seeds in each mode, to hunt for faults.
"""

import os

import numpy as np
import pytest
from harness import Model, assert_close, oracle, real_gpu
from onnx import helper
from random_graph import RandomGraph

# The element type, the flags, and the tolerance as a share of an output's largest value, or of 1.
MODES = {
    "exact": (np.float32, ["--noTF32"], 1e-5),
    "tf32": (np.float32, [], 8 * 2**-11),
    "fp16": (np.float32, ["--fp16"], 8 * 2**-11),
    "bf16": (np.float32, ["--bf16"], 8 * 2**-8),
    "float16": (np.float16, [], 16 * 2**-11),
    "float64": (np.float64, [], 1e-12),
    "int32": (np.int32, [], 0),
    "int64": (np.int64, [], 0),
    "uint8": (np.uint8, [], 0),
}
STEPS = 14
GRAPHS_PER_MODEL = 4 if real_gpu() else 1


def seeds(mode):
    usual = (3 if mode in ("exact", "fp16") else 1) * (4 if real_gpu() else 1)
    return range(int(os.environ.get("FASTINFER_TEST_SEEDS", usual)))


def random_model(mode, seed, graphs=GRAPHS_PER_MODEL):
    model = Model()
    for graph in range(graphs):
        number = (seed * len(MODES) + list(MODES).index(mode)) * 100 + graph
        RandomGraph(model, MODES[mode][0], number).grow(STEPS)
    for node in model.nodes:  # shown if the test fails
        print(helper.printable_node(node))
    return model


def compare(actual, expected, tolerance):
    for name, array in expected.items():
        largest = max(1, float(np.abs(array).max()))
        assert_close(actual[name], array, 0, tolerance * largest, name)


@pytest.mark.parametrize(("mode", "seed"), [(mode, seed) for mode in MODES for seed in seeds(mode)])
def test_gpu_agrees_with_reference(gpu, cpu, mode, seed):
    _, flags, tolerance = MODES[mode]
    model = random_model(mode, seed)
    compare(gpu.run(model, *flags), cpu.run(model), tolerance)


@pytest.mark.parametrize("seed", seeds("tf32"))
@pytest.mark.parametrize("mode", ["exact", "fp16"])
def test_a_nan_goes_where_it_does_on_the_reference(gpu, cpu, mode, seed):
    model, rng = random_model(mode, seed), np.random.default_rng(seed)
    for x in model.feeds.values():
        if x.dtype.kind == "f" and x.size > 8:
            x.flat[rng.integers(x.size)] = np.nan
    actual, expected = gpu.run(model, *MODES[mode][1]), cpu.run(model)
    for name, array in expected.items():
        np.testing.assert_array_equal(np.isnan(actual[name]), np.isnan(array), name)


@pytest.mark.parametrize("mode", ["exact", "float16", "float64", "int32", "int64", "uint8"])
def test_reference_agrees_with_onnx_runtime(cpu, mode):
    model = random_model(mode, 0, graphs=12)
    compare(cpu.run(model), oracle(model), MODES[mode][2])


@pytest.mark.parametrize("capability", [75, 89])
def test_other_generations(emulator, cpu, capability):
    """One has no mma.sync of our kind, and the other has less shared memory."""
    _, flags, tolerance = MODES["fp16"]
    model = random_model("fp16", 0, graphs=1)
    compare(emulator.run(model, *flags, EMULATOR_CAPABILITY=capability), cpu.run(model), tolerance)
