"""The run time: the scenarios of api_scenarios.c, the disk cache, and a GPU that falls short."""

import re

import numpy as np
import pytest
from harness import Model, assert_close


def noise(*shape):
    return np.random.default_rng(shape).uniform(-0.5, 0.5, shape).astype(np.float32)


def two_branches():
    """Our own kernels touch the caller's image, and cuBLASLt the caller's rows."""
    model = Model()
    image = model.input(noise(1, 4, 5, 7), "image", ["n", 4, "h", "w"])
    hidden = model.node("Conv", image, noise(8, 4, 3, 3), noise(8), pads=[1] * 4)
    detail = model.node("Conv", model.node("Tanh", hidden), noise(4, 8, 3, 3), pads=[1] * 4)
    model.output(model.node("Add", detail, image, name="sharpened"))
    rows = model.input(noise(3, 8), "rows", ["m", 8])
    model.output(model.node("Gemm", rows, noise(8, 8), noise(8), name="projected"))
    return model


@pytest.fixture
def play(tmp_path):
    """Runs a scenario, and returns what it printed."""

    def run(device, scenario, **environment):
        path = tmp_path / "model.onnx"
        path.write_bytes(two_branches().proto().SerializeToString())
        process = device.execute(device.build("api_scenarios"), scenario, path, **environment)
        assert process.returncode == 0, device.log
        return device.log

    return run


@pytest.mark.parametrize(
    "scenario",
    [
        "every_kind_of_memory",
        "changing_shapes",
        "more_shapes_than_plans",
        "empty_tensors",
        "changing_pointers",
        "misaligned_pointers",
        "replay",
        "outputs_as_inputs",
        "small_output_buffers",
        "callers_stream",
        "callers_capture",
        "several_runs_in_flight",
        "weights_shared_between_streams",
        "contexts_on_threads",
        "profile",
    ],
)
def test_scenario(gpu, play, scenario):
    play(gpu, scenario)


def test_steady_state_only_copies_and_replays(emulator, play):
    trace = play(emulator, "replay", EMULATOR_TRACE=1).split("steady state")[1]
    calls = re.findall(r"^call (\w+)", trace, re.MULTILINE)
    assert calls.count("cuGraphLaunch") == 4
    assert not [call for call in calls if re.search("Alloc|Free|Kernel|cublas|Create|Begin", call)]


def test_second_device(emulator, play):
    play(emulator, "second_device", EMULATOR_DEVICES=2)


# ---- The disk cache ----


@pytest.fixture
def cached_run(gpu, cpu, tmp_path):
    """Checks a run on a cache that starts empty, and counts what it compiled and tuned."""
    model = Model()
    convolved = model.node("Conv", model.input(noise(1, 8, 6, 6)), noise(8, 8, 3, 3))
    model.output(model.node("Tanh", convolved))
    expected = cpu.run(model)

    def run(cache=tmp_path, tune=True):
        actual = gpu.run(model, "--noTF32", "--verbose", tune=tune, FASTINFER_CACHE_DIR=cache)
        assert_close(actual, expected)
        return [
            len(re.findall(rf"^fastinfer: {verb} ", gpu.log, re.M))
            for verb in ("compiled", "tuned")
        ]

    return run


DAMAGE = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "bit flipped": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
}


def test_second_process_compiles_and_tunes_nothing(cached_run):
    assert all(cached_run())
    assert cached_run() == [0, 0]


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_cache_is_ignored_and_mended(cached_run, tmp_path, damage):
    cold = cached_run()
    assert all(cold)
    for path in tmp_path.rglob("*"):
        if path.is_file():
            path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert cached_run() == cold
    assert cached_run() == [0, 0]


def test_cache_that_cannot_be_written_is_no_error(cached_run, tmp_path):
    (tmp_path / "file").touch()
    compiled, tuned = cached_run(tmp_path / "file/cache", tune=False)
    assert compiled and not tuned


# ---- Shortages ----


def test_context_outlives_a_lack_of_device_memory(emulator, play):
    play(emulator, "device_memory_runs_out", EMULATOR_MEMORY=60 << 20)


def test_each_host_allocation_may_fail(emulator, play):
    play(emulator, "host_memory_runs_out")


def test_device_memory_may_run_out_at_any_point(emulator, cpu):
    model, limit = two_branches(), 1
    while (outputs := emulator.attempt(model, "--noTF32", EMULATOR_MEMORY=limit)) is None:
        assert "memory" in emulator.log
        limit *= 4
    assert limit > 1
    assert_close(outputs, cpu.run(model))


def test_no_gpu(emulator):
    assert "GPU" in emulator.refusal(two_branches(), EMULATOR_DEVICES=0)


def test_no_driver(emulator, tmp_path):
    # The loader stops at the first file of this name, even on a machine that has a driver.
    (tmp_path / "libcuda.so.1").touch()
    assert "libcuda.so.1" in emulator.refusal(two_branches(), LD_LIBRARY_PATH=tmp_path)
