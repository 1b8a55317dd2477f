"""When cuBLASLt refuses a product, is missing, or changes its version."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from gpu.test_tactics_in_a_row import forced
from harness import EMULATOR, Model, assert_close, oracle, stage
from many_shapes import assert_right_in_a_row
from onnx import parser

NO_SUGGESTION, NO_LAUNCH = {"EMULATOR_BLAS_SUGGESTIONS": 0}, {"EMULATOR_BLAS_LAUNCHES": 0}
FORCED = "--noTuning", "--tactic=gemm"


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 4


def product(size=64):
    """At 64, cuBLASLt is the favourite and wins. The weight is read as it lies, with no kernel."""
    model = Model()
    x = model.input(noise(size, 4 * size), "x", shape=["rows", 4 * size])
    model.output(model.node("Gemm", x, noise(size, 4 * size), transB=1))
    return model


def useless(folder, name):
    """Variables under which that library is found, but lacks its functions."""
    (folder / name).mkdir()
    (folder / name / name).symlink_to(EMULATOR / "libcuda.so.1")
    return {"FASTINFER_CUDA_PATH": folder / name}


@pytest.fixture(params=["heuristic", "launch", "missing"])
def refusing(request, tmp_path):
    missing = useless(tmp_path, "libcublasLt.so.13")
    return {"heuristic": NO_SUGGESTION, "launch": NO_LAUNCH, "missing": missing}[request.param]


@pytest.fixture
def tactics(emulator, tmp_path):
    """Runs a command on the product, and returns the tactics that it reports."""

    def run(command, size, *flags, **variables):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        flags += "--noTF32", "--verbose", "--duration=0", "--warmUp=0", "--iterations=2"
        flags += *stage(product(size), None, folder), f"--exportLayerInfo={folder / 'report'}"
        process = emulator.execute(emulator.program, command, *flags, **variables)
        assert process.returncode == 0, emulator.log
        return [launch["tactic"] for launch in json.loads((folder / "report").read_text())]

    return run


def has_given_way(emulator):
    return re.search("cuBLASLt refused gemm|doing without cuBLASLt", emulator.log)


@pytest.mark.parametrize("flags", [[], ["--tactic=gemm"]])
def test_an_untuned_run_takes_the_next_tactic(emulator, refusing, flags):
    model = product()
    weight = model.node("MatMul", noise(64, 256), noise(256, 256))  # too large to fold
    model.output(model.node("Mul", "x", weight))
    actual = emulator.run(model, "--noTF32", "--verbose", *flags, **refusing)
    assert_close(actual, oracle(model))
    assert "64x256 by 256x256" in emulator.log or "doing without" in emulator.log


def test_the_profile_names_what_ran(tactics, refusing):
    assert tactics("profile", 4, *FORCED, **refusing) == ["gemv.8x8"]


def test_a_product_that_has_run_may_be_refused_in_a_capture(tactics):
    assert tactics("bench", 4, *FORCED) == ["gemm.0"]
    assert tactics("bench", 4, *FORCED, EMULATOR_BLAS_LAUNCHES=1) == ["gemv.8x8"]


def test_lent_outputs_may_grow_from_one_refusal_to_the_next(emulator, play):
    play(emulator, "lent_outputs_that_grow", **NO_LAUNCH)


LOOP = """
<ir_version: 10, opset_import: ["": 21]>
main (float[4,4] x, float[4,4] w) => (float[4,4] y) <int64 laps = {300}> {
    y = Loop (laps, "", x) <body = lap (int64 i, bool go, float[4,4] a) => (bool on, float[4,4] b) {
        on = Identity(go)
        turned = MatMul(a, w)
        b = Add(turned, x)
    }>
}
"""


@pytest.mark.parametrize("granted", [0, 3, 6])
def test_a_loop_goes_on_after_a_refusal(emulator, granted):
    model, inputs = parser.parse_model(LOOP), {"x": noise(4, 4), "w": np.eye(4, dtype=np.float32)}
    flags = "--noTF32", "--tactic=gemm", "--verbose"
    actual = emulator.run(model, *flags, inputs=inputs, EMULATOR_BLAS_LAUNCHES=granted)
    assert_close(actual, oracle(model, inputs))
    assert has_given_way(emulator)


def test_a_tuning_result_or_known_tactic_gives_way(emulator, tmp_path, refusing):
    model, options = product(), {"tune": True, "FASTINFER_CACHE_DIR": tmp_path / "cache"}
    flags = "--noTF32", "--verbose", f"--timingCacheFile={tmp_path / 'tuning'}"
    emulator.run(model, *flags, **options)
    assert re.search(r"tuned .*: gemm", emulator.log)
    for rows in 64, 100:
        inputs = {"x": noise(rows, 256)}
        actual = emulator.run(model, *flags, inputs=inputs, **options, **refusing)
        assert_close(actual, oracle(model, inputs))
        assert has_given_way(emulator)


def test_a_prepared_range_gives_way(tactics, refusing):
    shapes = "--minShapes=x:3x16", "--maxShapes=x:7x16"
    assert tactics("bench", 4, *FORCED, *shapes, **refusing) == ["gemv.8x8"]


@pytest.mark.parametrize(
    ("variables", "gives_way"),
    [({"EMULATOR_BLAS_IS_FUSSY": 1}, False), ({"EMULATOR_BLAS_LAUNCHES": 2}, True)],
)
def test_a_refusal_at_a_new_size(emulator, monkeypatch, variables, gives_way):
    """An algorithm that does not suit the size is replaced on the spot."""
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    feeds = [{"x": noise(rows, 16)} for rows in (5, 9, 16, 12, 10)]
    assert_right_in_a_row(emulator, forced(product(4), "gemm", b""), feeds)
    assert bool(has_given_way(emulator)) == gives_way


def test_refusals_do_not_replan_for_each_layer(emulator):
    model = Model()
    x = model.input(noise(4, 8))
    for columns in range(8, 48, 8):
        model.output(
            model.node("MatMul", model.node("Add", x, np.float32(columns)), noise(8, columns))
        )
    flags = "--noTF32", "--tactic=gemm", "--verbose"
    assert_close(emulator.run(model, *flags, **NO_LAUNCH), oracle(model))
    assert re.findall(r"refused gemm\.(\d)", emulator.log) == list("000001111122222")


def test_each_version_has_its_own_tuning_result(tactics, emulator, tmp_path):
    cache = {"FASTINFER_CACHE_DIR": tmp_path / "cache"}
    for version, tunes in (120604, True), (130100, True), (120604, False), (130100, False):
        [tactic] = tactics("bench", 64, **cache, EMULATOR_BLAS_VERSION=version)
        assert tactic.startswith("gemm") and ("tuned" in emulator.log) == tunes


def test_a_tuning_file_is_for_one_version_unless_nothing_can_be_compiled(
    tactics, emulator, tmp_path
):
    flag = f"--timingCacheFile={tmp_path / 'tuning'}"
    winner = tactics("bench", 64, flag, FASTINFER_CACHE_DIR="")
    newer = {"FASTINFER_CACHE_DIR": "", "EMULATOR_BLAS_VERSION": 130200}
    assert tactics("bench", 64, flag, **newer, **useless(tmp_path, "libnvrtc.so.13")) == winner
    assert "tuned" not in emulator.log
    tactics("bench", 64, flag, **newer)
    assert "tuned" in emulator.log


def test_a_warm_run_loads_cublaslt_only_if_it_won(idle, tmp_path):
    losses = 0
    for size in 16, 32, 64, 128:
        idle.run(product(size), "--fp16", "--verbose", tune=True, FASTINFER_CACHE_DIR=tmp_path)
        has_won = bool(re.search(r"tuned .*: gemm", idle.log))
        losses += not has_won and bool(re.search(r"timed .*: gemm", idle.log))
        idle.run(product(size), "--fp16", "--verbose", tune=True, FASTINFER_CACHE_DIR=tmp_path)
        assert idle.log.count("using ") == 2 + has_won  # the driver and NVRTC
    assert losses
