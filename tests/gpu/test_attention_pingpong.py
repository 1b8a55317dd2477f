"""Hopper's persistent attention kernel, with more tiles than the emulator has multiprocessors."""

import re

import numpy as np
import pytest
from byte_products import as_architecture
from gpu.test_attention import LIMITS, LOWEST, Attention
from gpu.test_attention_masks import BIASES, KEYS, MASKS, QUERIES, attending, attention
from gpu.test_tactics_in_a_row import forced
from harness import assert_l2, oracle
from many_shapes import assert_right_in_a_row, feeds_at, varying

FAMILY = "attention.wgmma.pingpong"
TILES = ["128x128", "128x96", "128x64", "192x128", "192x96", "192x64"]
ONLY_ON_A_GPU = pytest.mark.real_gpu


@pytest.fixture
def hopper(gpu):
    return as_architecture(gpu, "sm_90")


def check(hopper, model, tile, flag="--fp16"):
    flags = flag, f"--tactic={FAMILY}.{tile}"
    assert attending(hopper, model, *flags)["tactic"] == f"{FAMILY}.{tile}"
    assert_l2(hopper.run(model, *flags), oracle(model), LIMITS[flag])


def causal(length, fill):
    return lambda m, scores: m.node("Where", np.tri(length, dtype=bool), scores, np.float32(fill))


@pytest.mark.parametrize(
    "tile", [TILES[1], TILES[3], *(pytest.param(x, marks=ONLY_ON_A_GPU) for x in TILES[::2])]
)
def test_ragged_tiles(hopper, tile):
    batch = 70 if hopper.is_real else 2
    check(hopper, attention(lambda _, scores: scores, batch, 200, 141, 24), tile)


@pytest.mark.parametrize(("mask", "tile"), [("chosen", "192x96")])
def test_bounded_masks(hopper, mask, tile):
    check(hopper, attention(MASKS[mask], 3, width=24), tile)


def test_a_computed_bias(hopper):
    add, batch, keys = BIASES["masked table"]
    check(hopper, attention(add, batch, keys=keys, width=24), "128x96", "--bf16")


@pytest.mark.parametrize(
    ("width", "tile"), [(128, "128x128"), pytest.param(256, "128x64", marks=ONLY_ON_A_GPU)]
)
def test_wide_heads_that_share_their_keys(hopper, width, tile):
    model = Attention(np.float16)
    groups, queries = (9, KEYS) if hopper.is_real else (1, 130)
    q = model.noise(1, groups, 2, queries, width)
    k, v = (model.noise(1, groups, 1, KEYS, width) for _ in range(2))
    is_seen = np.tri(queries, KEYS, dtype=bool)
    scores = model.node("Where", is_seen, model.scores(q, k, 5, width), np.float16(-np.inf))
    model.output(model.attend(scores, v))
    check(hopper, model, tile)


@ONLY_ON_A_GPU
@pytest.mark.parametrize("tile", ["128x128", "128x64", "192x96"])
@pytest.mark.parametrize("mask", MASKS)
def test_every_mask(hopper, mask, tile):
    check(hopper, attention(MASKS[mask], 100 if hopper.is_real else 3, QUERIES, KEYS, 40), tile)


@ONLY_ON_A_GPU
@pytest.mark.parametrize("bias", BIASES)
def test_every_bias(hopper, bias):
    add, batch, keys = BIASES[bias]
    check(hopper, attention(add, batch, keys=keys, width=64), "128x64")


@ONLY_ON_A_GPU
@pytest.mark.parametrize("fill", [LOWEST, -np.inf])
@pytest.mark.parametrize("tile", [tile for tile in TILES if tile != "192x128"])
def test_a_causal_mask(hopper, tile, fill):
    batch, length = (12, 1100) if hopper.is_real else (1, 1030)
    check(hopper, attention(causal(length, fill), batch, length, length, 32), tile)


def test_only_the_tuner_prefers_it_and_it_takes_no_other_trial(cpu, idle):
    model = attention(lambda _, scores: scores, 16, 1024, 1024, 64)
    launch = attending(cpu, model, "--fp16")
    assert "pingpong" not in launch["tactic"] and "pingpong" in launch["candidates"][1]

    def timed(*flags):
        idle.run(model, "--fp16", "--verbose", *flags, tune=True)
        return set(re.findall(r"timed .*: (attention\S+)", idle.log))

    assert timed(f"--banTactic={FAMILY}") < timed()


def test_one_plan_serves_many_lengths(hopper):
    model = Attention()
    q, k = varying(model, 1, 2, "queries", 24), varying(model, 1, 2, "keys", 24)
    keep = varying(model, 1, 1, "queries", "keys", dtype=bool)
    bias = model.node("Where", keep, np.float32(0), LOWEST)
    model.output(model.attend(model.node("Add", model.scores(q, k, width=24), bias), k))
    feeds = feeds_at(model, queries=[70, 65], keys=[1027, 1040])
    engine = forced(model, FAMILY, b"Softmax*")
    plans = assert_right_in_a_row(hopper, engine, feeds, 5e-3, precision="fp16")
    assert "1025..2048" in plans.domains[-1] and not plans.pins and not plans.guards
