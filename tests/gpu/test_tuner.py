"""Where the tuner spends its trials, on a driver whose timings are noise."""

import re
import sys
from itertools import pairwise

import numpy as np
import pytest
from harness import ROOT, Model, made, serialized

from bench.server import serve


def layers(*widths, rows=1024):
    model = Model()
    x = model.input(np.ones((rows, widths[0]), np.float32), shape=["rows", widths[0]])
    for inputs, outputs in pairwise(widths):
        x = model.node("Relu", model.node("MatMul", x, np.ones((inputs, outputs), np.float32)))
    model.output(x)
    return model


def log_of(idle, model, cache):
    idle.run(model, "--fp16", "--verbose", tune=True, FASTINFER_CACHE_DIR=cache)
    return idle.log


def trials(log, inputs, outputs):
    return re.findall(rf"timed \S+ by 1x{inputs}x{outputs} to \S+ (\S+) ([\d.]+) us", log)


def test_trials_follow_a_layers_share_of_the_time(idle, tmp_path):
    model = layers(1024, 4096, 64, 32, rows=2048)
    x = model.input(np.ones((1, 16), np.float32))
    for _ in range(400):  # so that what follows is a small part of the whole
        x = model.node("Relu", model.node("MatMul", x, np.ones((16, 16), np.float32)))
    model.output(x)
    small = model.input(np.ones((1, 24), np.float32))
    model.output(model.node("MatMul", small, np.ones((24, 24), np.float32)))
    log = log_of(idle, model, tmp_path)
    assert len(trials(log, 1024, 4096)) > len(trials(log, 4096, 64)) >= 2
    assert not trials(log, 24, 24)
    assert not re.search("compiled|timed", log_of(idle, model, tmp_path))


def test_a_short_layer_that_recurs_is_chosen_by_the_whole_plan(idle, tmp_path):
    model = layers(*[512] * 7)
    log = log_of(idle, model, tmp_path)
    finals = re.findall(r"timed the plan with (\S+): ([\d.]+) us", log)
    assert len(finals) > 1
    winner = min(finals, key=lambda final: float(final[1]))[0]
    assert re.search(rf"^fastinfer: tuned .*: {re.escape(winner)}$", log, re.MULTILINE)
    assert not re.search("compiled|timed", log_of(idle, model, tmp_path))


def test_a_tactic_is_open_to_every_number_of_rows(cpu):
    """So that a new size can follow a prepared one. Only gemv has a limit."""
    few, many = (
        set(
            cpu.inspect(layers(2048, 512, rows=rows), "--fp16", architecture="sm_90")[-1][
                "candidates"
            ]
        )
        for rows in (3, 5000)
    )
    assert {name for name in few if "gemv" not in name} == many
    assert any("split8" in name for name in few)


def test_a_layer_that_stands_alone_is_timed_alone(idle, tmp_path):
    log = log_of(idle, layers(512, 512), tmp_path)
    assert trials(log, 512, 512) and "the plan" not in log


def test_guesses_follow_the_cards_rates(emulator):
    """The emulator's clocks and memory are the same for each. Its tensor cores follow the card."""

    def guess(capability):
        flags = ["--tactic=gemm", "--verbose"]
        settings = {"EMULATOR_CAPABILITY": capability, "FASTINFER_CACHE_DIR": ""}
        emulator.run(layers(64, 64, rows=64), *flags, tune=True, **settings)
        return float(re.findall(r"gemm\.0 \S+ us, guessed (\S+)", emulator.log)[0])

    assert guess(80) < guess(86) == guess(89)


def test_two_cards_with_the_same_tactics_rank_them_differently(cpu):
    """An RTX 3090 and an RTX 4090 differ only in their rates and their multiprocessors."""
    older, newer = (
        list(cpu.inspect(layers(512, 512), "--fp16", architecture=name)[-1]["candidates"])
        for name in ("sm_86", "sm_89")
    )
    assert set(older) == set(newer) and older != newer


def served(idle, folder, model, rows):
    (folder / "model.onnx").write_bytes(serialized(model))
    commands = [("run", {"rows": count}) for count in rows]
    return serve(made("build/serving"), folder / "model.onnx", commands, **idle.environment)


RISING = [2**power + 1 for power in range(1, 14)]


@pytest.mark.parametrize("rows", [RISING, RISING[::-1]], ids=["rising", "falling"])
def test_new_sizes_are_never_tuned_and_seldom_compiled_for(idle, tmp_path, rows):
    answers = served(idle, tmp_path, layers(384, 1152, 384, 1536, 384), rows + rows)
    assert answers[-1].tuned == answers[0].tuned > 0
    waits = sum(after.compiled > before.compiled for before, after in pairwise(answers))
    assert 1 <= waits <= 3  # a tile that suits one end is very slow at the other
    assert answers[-1].compiled == answers[len(rows) - 1].compiled


def filters():
    model = Model()
    x = model.input(np.ones((1, 64, 16, 16), np.float32), shape=["rows", 64, 16, 16])
    for shape in (256, 64, 3, 3), (96, 256, 1, 1), (512, 96, 5, 5):
        x = model.node("Relu", model.node("Conv", x, np.ones(shape, np.float32)))
    model.output(x)
    return model


@pytest.mark.parametrize("model", [lambda: layers(1024, 4096, 1000), filters])
def test_weights_are_held_once_whatever_the_shapes(idle, tmp_path, model):
    model = model()
    answers = served(idle, tmp_path, model, [*RISING[:11], 1])
    elements = sum(np.prod(each.dims) for each in model.initializers)
    assert 2 * elements <= answers[-1].weight_bytes <= 1.05 * 2 * elements  # float16


PREPARE = """
import sys, numpy
from bench.traffic.client import Session
ends = ({"input0": numpy.ones((rows, 256), "float32")} for rows in (2, 8192))
Session(sys.argv[1], "", is_verbose=True).prepare(*ends)
"""


def test_a_range_is_tuned_once_and_its_layers_share_kernels(idle, tmp_path):
    """Forty layers that differ only in their widths would each like a tile for each size. Only the
    last is worth a trial."""
    path = tmp_path / "model.onnx"
    path.write_bytes(serialized(layers(*range(256, 256 + 40 * 8, 8), 4096)))
    folders = f"{ROOT}:{ROOT / 'python'}"
    process = idle.execute(sys.executable, "-c", PREPARE, path, PYTHONPATH=folders)
    assert process.returncode == 0, idle.log
    assert set(re.findall(r"timed 1x(\d+)x", idle.log)) == {"8192"}
    assert idle.log.count("planned for") == 12
    assert idle.log.count("compiled conv") <= 64
