"""Attention's tiles are tactics like any other: rules name them, and the tuner times them."""

import re

import numpy as np
import pytest
from gpu.test_attention import (
    BATCH,
    EXACT,
    LIMITS,
    LOWEST,
    Attention,
    additive,
    left_padding,
    plain,
    triangle,
)
from harness import assert_l2, made, oracle, serialized

from bench.server import serve

MMA_TILES = {"--fp16": ["128x64", "64x64", "64x32"], "": ["128x32", "64x32", "64x16", "32x16"]}
TURING_TILES = {
    "--fp16": ["mma.128x32", "mma.64x64", "mma.64x32", "mma.32x32"],
    "": ["fma.128x32", "fma.64x32", "fma.64x16", "fma.32x16", "fma.16x16"],
}
WGMMA_TILES = ["128x64", "64x64"]


def masked(length=139):
    """Causal and padded, with lengths that end inside every tile."""
    model = Attention()
    q, k, v = model.operands((BATCH, 1), length, length)
    scores = model.node("Where", triangle(length), model.scores(q, k), LOWEST)
    scores = model.node("Add", scores, model.input(additive(left_padding(length), LOWEST)))
    model.output(model.attend(scores, v))
    return model


def unmasked():
    return plain(2, 139, 77, 8)


def launch_of(cpu, model, *flags, architecture="sm_90"):
    launches = cpu.inspect(model, *filter(None, flags), architecture=architecture)
    (launch,) = (x for x in launches if x["tactic"].startswith("attention"))
    return launch


def check_forced(cpu, gpu, model, flag, tactic):
    flags = [*filter(None, [flag]), f"--tactic={tactic}"]
    assert launch_of(cpu, model, *flags, architecture=gpu.architecture)["tactic"] == tactic
    assert_l2(gpu.run(model, *flags), oracle(model), LIMITS[flag])


@pytest.mark.parametrize("flag", MMA_TILES)
def test_these_are_all_the_tiles(cpu, flag):
    expected = {f"attention.mma.{tile}" for tile in MMA_TILES[flag]}
    expected |= {f"attention.wgmma.{tile}" for tile in WGMMA_TILES if flag}
    assert set(launch_of(cpu, unmasked(), flag)["candidates"]) == expected


@pytest.mark.parametrize("make", [masked, unmasked])
@pytest.mark.parametrize(("flag", "tile"), [(f, t) for f in MMA_TILES for t in MMA_TILES[f]])
def test_each_tile_on_mma(cpu, gpu, flag, tile, make):
    if gpu.architecture == "sm_75":
        pytest.skip("needs a GPU after Turing")
    check_forced(cpu, gpu, make(), flag, f"attention.mma.{tile}")


@pytest.mark.parametrize(("flag", "tile"), [(f, t) for f in TURING_TILES for t in TURING_TILES[f]])
def test_each_tile_on_turing(cpu, gpu, flag, tile):
    offered = launch_of(cpu, masked(), flag, architecture="sm_75")["candidates"]
    assert set(offered) == {f"attention.{name}" for name in TURING_TILES[flag]}
    flags = *filter(None, [flag]), "--asArch=sm_75", f"--tactic=attention.{tile}"
    assert_l2(gpu.run(masked(), *flags), oracle(masked()), LIMITS[flag or EXACT])


@pytest.mark.parametrize(
    ("flag", "width"), [("--fp16", 20), ("--fp16", 256), ("--bf16", 20), (EXACT, 13), (EXACT, 256)]
)
def test_turing_takes_every_type_and_width(cpu, gpu, flag, width):
    model, flags = plain(1, 33, 70, width), (flag, "--asArch=sm_75")
    assert launch_of(cpu, model, *flags)
    assert_l2(gpu.run(model, *flags), oracle(model), LIMITS[flag])


@pytest.mark.real_gpu
@pytest.mark.parametrize("flag", ["--fp16", "--bf16"])
@pytest.mark.parametrize(
    ("make", "tile"), [(masked, "64x64"), *((unmasked, tile) for tile in WGMMA_TILES)]
)
def test_each_tile_on_wgmma(cpu, gpu, flag, make, tile):
    if gpu.architecture != "sm_90":
        pytest.skip("needs wgmma")
    check_forced(cpu, gpu, make(), flag, f"attention.wgmma.{tile}")


@pytest.mark.parametrize(
    ("rule", "tactic"),
    [
        ("--tactic=attention.mma", "mma.64x64"),
        ("--tactic=attention", "wgmma.64x64"),
        ("--tactic=attention.wgmma.128x64", "wgmma.128x64"),
        ("--tactic=Softmax*:attention.mma.64x32", "mma.64x32"),
        ("--tactic=mma", "wgmma.64x64"),
        ("--banTactic=attention.wgmma", "mma.64x64"),
        ("--banTactic=attention.wgmma,attention.mma.64x64", "mma.64x32"),
        ("--banTactic=attention", "wgmma.64x64"),
    ],
)
def test_rules_choose_among_the_tiles(cpu, rule, tactic):
    assert launch_of(cpu, unmasked(), "--fp16", rule)["tactic"] == f"attention.{tactic}"


def test_the_tiles_are_timed_once_and_the_fastest_wins(idle, tmp_path):
    def log():
        idle.run(unmasked(), "--fp16", "--verbose", tune=True, FASTINFER_CACHE_DIR=tmp_path)
        return idle.log

    first = log()
    times = {name: float(us) for name, us in re.findall(r"(attention\S+) ([\d.]+) us", first)}
    assert {name.split(".")[1] for name in times} == {"mma", "wgmma"}
    assert re.findall(r"tuned .*: (\S+)", first) == [min(times, key=times.__getitem__)]
    assert not re.search("compiled|timed", log())


@pytest.mark.parametrize(
    ("start", "lengths"),
    [([("run", 100)], [71, 140]), ([("prepare", 2), ("prepare", 2000)], [3, 65, 129, 1000, 9000])],
    ids=["near", "prepared"],
)
def test_a_new_length_follows_a_known_tile(idle, tmp_path, start, lengths):
    model = Attention()
    x = model.input(np.ones((1, 64, 4, 8), np.float32), shape=[1, 64, "length", 8])
    model.output(model.attend(model.scores(x, x), x))
    path = tmp_path / "model.onnx"
    path.write_bytes(serialized(model))
    steps = [*start, *(("run", length) for length in lengths)]
    commands = [(command, {"length": length}) for command, length in steps]
    answers = serve(made("build/serving"), path, commands, **idle.environment)
    ready, last = answers[len(start) - 1], answers[-1]
    assert ready.tuned and (last.compiled, last.tuned) == (ready.compiled, ready.tuned)
