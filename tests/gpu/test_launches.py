"""How launches are laid on the GPU."""

import math
import re
import shutil

import numpy as np
import pytest
from harness import EMULATOR, Model, assert_l2, oracle, stage

MULTIPROCESSORS, SHARED_BYTES, BYTES_FOR_A_BLOCK = 4, 228 << 10, 1 << 10  # of the emulated sm_90


def product(emulator, rows, capability):
    """The blocks of a product on 64x32 tiles, and how many of them fit on a multiprocessor."""
    model, rng = Model(), np.random.default_rng(0)
    x = model.input(rng.standard_normal((rows, 16), np.float32))
    model.output(model.node("MatMul", x, rng.standard_normal((16, 32), np.float32)))
    environment = {"EMULATOR_CAPABILITY": capability, "EMULATOR_TRACE": 1}
    assert_l2(emulator.run(model, "--tactic=mma.64x32", **environment), oracle(model), 2e-3)
    [(blocks, shared)] = re.findall(r"launch conv_mma\w+: (\d+) blocks, (\d+) shared", emulator.log)
    return int(blocks), SHARED_BYTES // (int(shared) + BYTES_FOR_A_BLOCK)


@pytest.mark.parametrize("tiles", [1, 4, 5, 8, 9])
def test_a_small_grid_cannot_crowd_a_multiprocessor(emulator, tiles):
    assert product(emulator, 64 * tiles, 90) == (tiles, math.ceil(tiles / MULTIPROCESSORS))


@pytest.mark.parametrize(("tiles", "capability", "fitting"), [(13, 90, 4), (1, 80, 6)])
def test_large_grids_and_cards_with_no_overlap_ask_only_for_what_they_use(
    emulator, tiles, capability, fitting
):
    """With less shared memory, sm_80 has three stages and not four."""
    assert product(emulator, 64 * tiles, capability) == (tiles, fitting)


def test_a_recurrence_waits_for_a_multiprocessor_with_its_cache(emulator):
    model, rng = Model(), np.random.default_rng(0)
    x = model.input(rng.standard_normal((5, 2, 8), np.float32))
    weights = [rng.standard_normal((1, 8, 8), np.float32) for _ in range(2)]
    model.output(model.node("Neg", model.node("RNN", x, *weights, hidden_size=8)))
    actual = emulator.run(model, "--noTF32", EMULATOR_CAPABILITY=90, EMULATOR_TRACE=1)
    assert_l2(actual, oracle(model), 1e-5)
    *_, recurrence, after = re.findall(r"^launch .*", emulator.log, re.MULTILINE)
    assert "recurrence" in recurrence and "early" not in recurrence and "early" in after


def test_equal_products_ask_for_one_algorithm(emulator):
    model, rng = Model(), np.random.default_rng(0)
    x = model.node("Neg", model.input(rng.standard_normal((24, 16), np.float32)))
    for depth, columns in [(16, 16)] * 4 + [(16, 8)]:
        x = model.node("MatMul", x, rng.standard_normal((depth, columns), np.float32))
    model.output(x)
    actual = emulator.run(model, "--noTF32", "--tactic=gemm.0", EMULATOR_TRACE=1)
    assert_l2(actual, oracle(model), 1e-5)
    calls = re.findall(r"^call (\w+)", emulator.log, re.MULTILINE)
    assert (calls.count("cublasLtMatmul"), calls.count("cublasLtMatmulAlgoGetHeuristic")) == (5, 2)


@pytest.mark.parametrize(("driver", "in_graph"), [(12020, False), (12030, True)])
def test_a_graph_has_programmatic_edges_if_the_driver_does(emulator, tmp_path, driver, in_graph):
    model = Model()
    x = model.node("Softmax", model.input(np.ones((8, 8), np.float32)), axis=0)
    model.output(model.node("Softmax", x, axis=1))
    command = "bench", *stage(model, None, tmp_path), "--noTuning", "--duration=0", "--warmUp=0"
    variables = {"EMULATOR_CAPABILITY": 90, "EMULATOR_TRACE": 1, "EMULATOR_DRIVER_VERSION": driver}
    variables["FASTINFER_CUDA_PATH"] = folder = shutil.copytree(EMULATOR, tmp_path / "cuda")
    (folder / "libnvrtc.so.13").rename(folder / "libnvrtc.so.12")
    assert emulator.execute(emulator.program, *command, **variables).returncode == 0, emulator.log
    direct, captured = emulator.log.split("call cuStreamBeginCapture_v2", 1)
    assert ", early" in direct
    assert (", early" in captured.split("call cuStreamEndCapture")[0]) == in_graph
