"""How launches are laid on the GPU."""

import math
import re

import numpy as np
import pytest
from harness import Model, assert_l2, oracle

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


@pytest.mark.parametrize(("tiles", "capability"), [(13, 90), (1, 80)])
def test_large_grids_and_cards_with_no_overlap_ask_only_for_what_they_use(
    emulator, tiles, capability
):
    assert product(emulator, 64 * tiles, capability) == (tiles, 4)
