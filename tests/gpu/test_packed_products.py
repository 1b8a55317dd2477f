"""Each tactic for packed weights, forced in turn, is exact on round numbers."""

import os

import numpy as np
import pytest
from byte_products import Products, as_architecture, check_forced
from harness import real_gpu

# Depths and outputs leave parts of vectors, blocks, stages and tiles over.
FORMS = [
    {"depth": 2656, "outputs": 40},
    {"depth": 200, "outputs": 35, "zeros": np.uint8, "block": 16},
    {"depth": 328, "outputs": 40, "bits": 8, "block": 128, "zeros": np.uint8},
    {"depth": 512, "outputs": 20, "bits": 2, "block": 64, "zeros": np.float32},
    {"depth": 160, "outputs": 272, "block": 256, "zeros": np.uint8},
    {"depth": 96, "outputs": 24, "bits": 2, "block": 16},
    {"depth": 128, "outputs": 24, "codebook": True},
]
# Each round pairs the variants with other forms. The emulator takes a few variants of each round.
ROUNDS = range(int(os.environ.get("FASTINFER_TEST_SEEDS", 2 if real_gpu() else 1)))
MOST_VARIANTS = int(os.environ.get("FASTINFER_TEST_VARIANTS", 10 if real_gpu() else 3))
PRECISIONS = ["--fp16", "--bf16", "--verbose"]  # the last is the default one


def add_form(model, name, rows, codebook=False, **form):
    (model.codebook if codebook else model.packed)(name, rows, **form)


def variants_for(device, family, rows, form, precision):
    model = Products()
    add_form(model, "y", rows, **form)
    [names] = (
        each["candidates"] for each in device.inspect(model, precision) if each["candidates"]
    )
    return sorted(name for name in names if name.startswith(family))


def check_family(device, family, rows, precision, turn):
    model, tactics = Products(), {}
    first = turn * MOST_VARIANTS
    for at in range(first, first + MOST_VARIANTS):
        form = FORMS[at % len(FORMS)]
        if precision == "--bf16" and form.get("bits") == 8:
            form = form | {"zeros": None}  # its steps would need nine bits
        names = variants_for(device, family, rows, form, precision)
        add_form(model, f"y{at}", rows, **form)
        tactics[f"y{at}"] = names[(at + at // len(FORMS)) % len(names)]
    check_forced(device, model, tactics, precision)


@pytest.mark.parametrize("round_", ROUNDS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_mma(gpu, precision, round_):
    device = as_architecture(gpu, "sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_120")
    check_family(device, "packed.mma", 70, precision, 3 * round_ + PRECISIONS.index(precision))


@pytest.mark.parametrize("round_", ROUNDS)
@pytest.mark.parametrize("precision", PRECISIONS[:2])
def test_wgmma(gpu, precision, round_):
    turn = 2 * round_ + PRECISIONS.index(precision)
    check_family(as_architecture(gpu, "sm_90"), "packed.wgmma", 70, precision, turn)


@pytest.mark.parametrize("tactic", ["gemm", "mma", "wgmma"])
def test_other_tactics_decode_it_in_each_run(gpu, tactic):
    model = Products()
    model.packed("y", 20, 96, 40, zeros=np.uint8)
    check_forced(as_architecture(gpu, "sm_90"), model, {"y": tactic}, "--fp16")


@pytest.mark.parametrize("round_", ROUNDS)
@pytest.mark.parametrize(
    ("precision", "rows", "turn"),
    [("--fp16", 1, 0), ("--fp16", 13, 1), ("--verbose", 3, 2), ("--noTF32", 2, 3)],
)
def test_gemv(gpu, precision, rows, turn, round_):
    check_family(gpu, "gemv", rows, precision, turn + 4 * round_)
