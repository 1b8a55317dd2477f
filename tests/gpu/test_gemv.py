"""Products of few rows in a model that holds state, against ONNX Runtime.

FASTINFER_TEST_SEEDS=N tries N random layers, to hunt for faults.
"""

import os
import random
import re

import numpy as np
import pytest
from byte_products import as_architecture
from command_line import succeed
from few_rows import (
    HOLDING,
    TILES,
    TOLERANCES,
    Layer,
    as_it_is,
    assert_as_onnx_runtime,
    gate,
    layer_norm,
    rms_norm,
    run_steps,
)
from harness import assert_close, oracle, stage

SEEDS = range(int(os.environ.get("FASTINFER_TEST_SEEDS", "2")))


def tactics_of(device, layer, *flags):
    launches = device.inspect(layer.model, HOLDING, *flags)
    return [launch["tactic"] for launch in launches if "product" in launch["nodes"]]


def check_layer(device, layer, rows, precision, tactic, **environment):
    feeds = [layer.feed(count) for count in rows]
    flag = f"--tactic={tactic}"
    assert_as_onnx_runtime(device, layer.model, feeds, precision, flag, **environment)


@pytest.mark.parametrize(
    ("tactic", "precision", "before", "depth", "outputs", "rows"),
    [
        ("gemv.8x8", "--fp16", as_it_is, 2088, 21, [9, 16, 13]),
        ("gemv.16x4", "--noTF32", rms_norm, 268, 35, [5, 8]),
        ("gemv.16x8", "--bf16", as_it_is, 72, 48, [1, 1]),
        ("gemv.16x16", "", as_it_is, 1100, 18, [2, 4, 3]),
        ("gemv.32x8", "--fp16", as_it_is, 520, 70, [7, 5]),
        ("gemv.fused.8x8", "--noTF32", layer_norm, 200, 19, [16, 11]),
        ("gemv.fused.16x4", "--bf16", gate, 616, 33, [3, 2]),
        ("gemv.fused.16x8", "--fp16", rms_norm, 2056, 40, [1, 1]),
        ("gemv.fused.16x16", "--fp16", layer_norm, 136, 17, [4, 16, 17, 9, 2]),
        ("gemv.fused.32x8", "", rms_norm, 36, 100, [12, 10]),
    ],
)
def test_each_variant(gpu, tactic, precision, before, depth, outputs, rows):
    if gpu.architecture == "sm_75" and not precision and "32x" in tactic:
        pytest.skip("needs a GPU with TF32")
    layer = Layer(before, depth, outputs, rows[0])
    assert tactics_of(gpu, layer, *filter(None, [precision]), f"--tactic={tactic}")[-1] == tactic
    check_layer(gpu, layer, rows, precision, tactic)


@pytest.mark.parametrize(
    ("tactic", "before", "depth"),
    [("gemv.by8.16x8", as_it_is, 520), ("gemv.fused.by8.32x8", rms_norm, 264)],
)
def test_bands_of_rows(gpu, tactic, before, depth):
    hopper, layer = as_architecture(gpu, "sm_90"), Layer(before, depth, 21, 16)
    assert tactics_of(hopper, layer, "--fp16", f"--tactic={tactic}")[-1] == tactic
    check_layer(hopper, layer, [16, 9, 13, 5], "--fp16", tactic)


def test_a_block_that_prefetches_several_tiles_of_several_rounds(emulator):
    layer = Layer(gate, 1096, 16 * 20 + 3)
    check_layer(emulator, layer, [1, 1], "--fp16", "gemv.fused.16x4", EMULATOR_CAPABILITY=120)


@pytest.mark.parametrize("precision", ["--fp16", "--bf16"])
def test_turing(emulator, precision):
    layer = Layer(rms_norm, 104, 27)
    check_layer(emulator, layer, [6, 8], precision, "gemv.fused.16x4", EMULATOR_CAPABILITY=75)


def test_a_nan_stays_in_its_row_and_its_column(gpu):
    """Lanes past the last row, output and vector must not spread one."""
    layer = Layer(as_it_is, 520, 70)
    [weight] = (each for each in layer.model.initializers if len(each.dims) == 2)
    weight.raw_data = weight.raw_data[:-4] + np.float32(np.nan).tobytes()
    feeds = [layer.feed(7), layer.feed(7)]
    feeds[1]["x"][-1, -1] = np.nan
    results = run_steps(gpu, layer.model, feeds, "--fp16", "--tactic=gemv.32x8")
    first, second = (outputs["y"] for outputs in results)
    assert np.isnan(first[:, -1]).all()
    assert np.isnan(second[-1]).all()
    assert np.isfinite(first[:, :-1]).all()
    assert np.isfinite(second[:-1, :-1]).all()


@pytest.mark.parametrize(
    ("depth", "rows", "start"),
    [(1024, 1, "gemv.fused."), (4096, 16, "gemv."), (1024, 17, "gemm."), (1023, 1, "gemm.")],
)
def test_the_cost_model_chooses(cpu, depth, rows, start):
    tactic = tactics_of(cpu, Layer(rms_norm, depth, 512, rows), "--fp16", "--portable")[0]
    assert tactic.rstrip("0123456789x") == start


def test_tuning_times_a_product_with_and_without_its_prologue(gpu, tmp_path):
    layer = Layer(rms_norm, 64, 24, 2)
    flags = "--noTF32", "--tactic=gemv.*8x8", "--verbose"
    arguments = [*stage(layer.model, None, tmp_path), HOLDING, f"--outputDir={tmp_path}/out"]
    succeed(gpu, "run", *arguments, *flags, FASTINFER_CACHE_DIR="")
    assert set(re.findall(r"timed .*: (\S+) ", gpu.log)) == {"gemv.8x8", "gemv.fused.8x8"}
    assert_close(np.load(tmp_path / "out/y.npy"), oracle(layer.model)["y"])


def test_a_model_with_no_state_has_it_too(cpu):
    launches = cpu.inspect(Layer(rms_norm, 64, 64).model)
    assert [each for each in launches if each["tactic"].startswith("gemv")]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_layers(gpu, seed):
    rng = random.Random(seed)
    before = rng.choice([as_it_is, gate, layer_norm, rms_norm])
    layer = Layer(before, 8 * rng.randint(1, rng.choice([9, 300])), rng.randint(2, 90))
    tactic = rng.choice(["gemv.", "gemv.fused."]) + rng.choice(TILES)
    rows = [rng.randint(1, 18) for _ in range(3)]
    check_layer(gpu, layer, rows, rng.choice(list(TOLERANCES)), tactic)
