"""Command lines that were written for trtexec, and the text and JSON that their scripts read."""

import os
import pty
import re
import subprocess

import numpy as np
import pytest
from command_line import BRIEFLY, MATRIX, complaint, convolutions, read_json, succeed, unary
from harness import ROOT, stage

STAMP = r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] \[I\] "
NUMBER = r"[\d.e+-]+"


def summary_pattern(*percentiles):
    names = ["min", "max", "mean", "median", *(rf"percentile\({p}%\)" for p in percentiles)]
    statistics = ", ".join(f"{name} = {NUMBER} ms" for name in names)
    phases = ["Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency"]
    lines = ["=== Performance summary ===", f"Throughput: {NUMBER} qps"]
    lines += [f"{phase}: {statistics}" for phase in phases]
    lines += [f"Total Host Walltime: {NUMBER} s", f"Total GPU Compute Time: {NUMBER} s"]
    return "".join(f"{STAMP}{line}\n" for line in lines)


@pytest.fixture
def relu(tmp_path):
    [path] = stage(unary(MATRIX, "Relu", ["rows", 3]), {}, tmp_path)
    return [f"--onnx={path}", "--shapes=x:2x3", *BRIEFLY]


@pytest.mark.real_gpu
def test_a_voice_model_is_built_saved_and_loaded(gpu, tmp_path):
    folder = ROOT / "tests/fixtures/rvc"
    shapes = ",".join(
        f"{path.stem}:{'x'.join(map(str, np.load(path).shape))}" for path in folder.glob("inputs/*")
    )
    flags = [f"--shapes={shapes}", "--duration=0"]
    build = ["--fp16", f"--saveEngine={tmp_path}/test.engine", "--builderOptimizationLevel=5"]
    succeed(gpu, f"--onnx={folder}/model.onnx", *flags, *build)
    text = succeed(gpu, f"--loadEngine={tmp_path}/test.engine", *flags).stdout
    assert re.search(summary_pattern(90, 95, 99), text) and "fp16" in text


@pytest.mark.parametrize(
    "flags",
    [
        "--useCudaGraph --noDataTransfers --separateProfileRun --warmUp=0",
        "--noCudaGraph --includeDataTransfers --infStreams=2 --avgRuns=1 --device=0",
    ],
)
def test_the_summary(gpu, relu, flags):
    text = succeed(gpu, *relu, *flags.split(), "--percentile=50,99.9").stdout
    assert re.search(summary_pattern(50, 99.9), text), text
    assert ("Average on 1 runs" in text) == ("--avgRuns" in flags)


def test_a_flag_with_no_meaning_gets_one_line(cpu, relu):
    flags = """--memPoolSize=workspace:4096 --useSpinWait --precisionConstraints=obey --strictTypes
        --sparsity=enable --minTiming=1 --maxBatch=8 --exposeDMA --refit --vc --maxAuxStreams=2
        --hardwareCompatibilityLevel=ampere+ --preview=+profileSharing0806 --allowGPUFallback
        --useManagedMemory --idleTime=5 --tilingOptimizationLevel=2 --nvtxMode=verbose""".split()  # noqa: SIM905
    lines = succeed(cpu, *relu, "--device=cpu", *flags).stderr.splitlines()
    for flag, line in zip(flags, lines, strict=True):
        assert f"{flag.split('=')[0]} has no effect" in line


@pytest.mark.parametrize("flag", ["--batch=8", "--safe", "--dynamicPlugins=a.so", "--uff=a.uff"])
def test_a_flag_that_cannot_be_honoured_is_an_error(cpu, relu, flag):
    assert f"{flag.split('=')[0]} is not supported: " in complaint(cpu, 2, *relu, flag)


def test_the_older_name_for_streams(cpu, tmp_path, relu):
    flags = ["--device=cpu", "--streams=3", f"--exportTimes={tmp_path}/times"]
    assert "--streams is taken as --infStreams" in succeed(cpu, *relu, *flags).stderr
    assert len(read_json(tmp_path / "times")) == 3


@pytest.mark.parametrize("transfers", ["--noDataTransfers", "--includeDataTransfers"])
def test_exported_times(emulator, tmp_path, relu, transfers):
    succeed(emulator, *relu, "--iterations=5", transfers, f"--exportTimes={tmp_path}/times")
    runs = read_json(tmp_path / "times")
    assert len(runs) == 5
    for run in runs:
        phases = [run["h2dMs"], run["computeMs"], run["d2hMs"]]
        assert run["latencyMs"] == pytest.approx(sum(phases))
        assert run["endComputeMs"] - run["startComputeMs"] == pytest.approx(run["computeMs"])
        assert (run["h2dMs"] > 0) == (transfers == "--includeDataTransfers")


def test_the_profile(emulator, tmp_path):
    arguments = [*stage(convolutions("a", "b"), None, tmp_path), *BRIEFLY, "--dumpProfile"]
    text = succeed(emulator, *arguments, f"--exportProfile={tmp_path}/profile").stdout
    head, *layers = read_json(tmp_path / "profile")
    assert head == {"count": 1} and "b/Conv + b/Relu" in [layer["name"] for layer in layers]
    assert sum(layer["percentage"] for layer in layers) == pytest.approx(100)
    assert all(layer["timeMs"] == layer["averageMs"] == layer["medianMs"] for layer in layers)
    assert "=== Profile (1 iterations ) ===" in text and re.search(r" 100.0 +Total\n", text)


def test_raw_inputs_and_exported_outputs(cpu, tmp_path, relu):
    np.float32([[-1, 0.1, np.inf], [3, 4, 5]]).tofile(tmp_path / "x.bin")
    arguments = [*relu, "--device=cpu", f"--loadInputs=x:{tmp_path}/x.bin"]
    text = succeed(cpu, *arguments, "--dumpOutput", f"--exportOutput={tmp_path}/out").stdout
    [output] = read_json(tmp_path / "out")
    assert (output["name"], output["dimensions"]) == ("y", "2x3") and "y: (2x3)" in text
    np.testing.assert_array_equal(
        np.float32(output["values"]), np.float32([0, 0.1, np.inf, 3, 4, 5])
    )
    assert "36 bytes" in complaint(cpu, 1, *arguments, "--shapes=x:3x3")


def test_skipping_inference_still_saves_the_engine(gpu, tmp_path, relu):
    text = succeed(gpu, *relu, "--skipInference", f"--saveEngine={tmp_path}/engine").stdout
    assert "Throughput" not in text
    succeed(gpu, f"--loadEngine={tmp_path}/engine", *BRIEFLY)


def test_a_build_shows_progress_only_on_a_terminal(emulator, tmp_path, relu):
    assert not succeed(emulator, *relu).stderr
    screen, terminal = pty.openpty()
    environment = os.environ | emulator.environment | {"FASTINFER_CACHE_DIR": "", "TERM": "xterm"}
    command = [emulator.program, *relu]
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    assert re.search(rb"compiling[a-z ]* \d+ of \d+", os.read(screen, 1 << 16))
    os.close(screen)
    os.close(terminal)


def test_an_engine_runs_at_the_shapes_it_was_built_for(device, tmp_path, relu):
    flags = [*BRIEFLY, "--device=cpu" if device.kind == "cpu" else "--device=0"]
    succeed(device, *relu, *flags, "--shapes=x:7x3", f"--saveEngine={tmp_path}/engine")
    assert "x:7x3" in succeed(device, f"--loadEngine={tmp_path}/engine", *flags).stdout
    assert "x:5x3" in succeed(device, tmp_path / "engine", *flags, "--shapes=x:5x3").stdout
