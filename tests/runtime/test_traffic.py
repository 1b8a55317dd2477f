"""What the benchmark of new shapes rests on: its requests, its skeletons, and its table."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from harness import ROOT, Model, made, serialized
from onnx import numpy_helper

from bench.traffic import TRAFFIC
from bench.traffic.models import fill_skeleton, write_skeleton


@pytest.mark.parametrize("name", TRAFFIC)
def test_every_shape_is_new_and_within_the_ends(name):
    (least, most), shapes = TRAFFIC[name].ends(), TRAFFIC[name].draw()
    assert len({str(sizes) for sizes in [least, most, *shapes]}) == len(shapes) + 2 > 170
    assert all(least[axis] <= sizes[axis] <= most[axis] for sizes in shapes for axis in sizes)


def test_a_filled_skeleton_has_the_same_small_weights_and_similar_large_ones(tmp_path):
    rng, model = np.random.default_rng(0), Model()
    x = model.input(np.ones((1, 300), np.float32))
    for mean, spread, shape in (1, 2, (300, 300)), (0, 1, (300,)), (-3, 0.1, (200, 300)):
        x = model.node("Add", x, rng.normal(mean, spread, shape).astype(np.float32))
    model.output(x)
    whole, skeleton, filled = (tmp_path / name for name in ("whole.onnx", "bare.onnx", "filled"))
    whole.write_bytes(serialized(model))
    write_skeleton(whole, skeleton)
    fill_skeleton(skeleton, filled)
    assert skeleton.stat().st_size < 4000
    before, after = (
        [numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]
        for path in (whole, filled / "model.onnx")
    )
    assert np.array_equal(before[1], after[1])
    for old, new in zip(before, after, strict=True):
        assert new.shape == old.shape
        np.testing.assert_allclose([new.mean(), new.std()], [old.mean(), old.std()], rtol=0.03)


def test_a_model_that_fails_costs_no_other_its_figures(tmp_path):
    made("build/idle/libcuda.so.1"), made("python/fastinfer/libfastinfer.so")
    write_skeleton(ROOT / "tests/fixtures/esrgan_u8/model.onnx", tmp_path / "esrgan_u8.onnx")
    command = [sys.executable, "-m", "bench.serving", "idle", "minilm", "esrgan_u8"]
    command += [f"--skeletons={tmp_path}", "--requests=3"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    failure, header, _, row = (
        line.split(" | ") for line in process.stdout.splitlines() if line.startswith("|")
    )
    assert process.returncode == 1 and "minilm.onnx" in process.stderr
    assert failure == ["| minilm", "**failed with status 1** |"]
    assert row[0] == "| esrgan_u8" and len(row) == len(header) and header[-1] == "Ratio |"
