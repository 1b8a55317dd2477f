"""The run time: the scenarios in scenarios/, the disk cache, and a GPU that falls short."""

import re
import subprocess
import sys

import numpy as np
import pytest
from harness import EMULATOR, Model, assert_close, stage
from onnx import TensorProto
from runtime.test_state import running_sum
from scenario_models import bare_inputs, noise, two_branches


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
        "refusals_during_capture",
        "several_runs_in_flight",
        "weights_shared_between_streams",
        "contexts_on_threads",
        "beside_an_unrelated_capture",
        "new_pointers_in_every_run",
        "host_memory_marked_as_device",
        "prepared_range",
        "preparing_disturbs_nothing",
        "trimming",
        "contexts_come_and_go",
        "profile",
        "inspect",
    ],
)
def test_scenario(gpu, play, scenario):
    play(gpu, scenario)


def test_the_calls_on_state(gpu, play):
    play(gpu, "held_state", running_sum().model)


def test_steady_state_only_copies_and_replays(emulator, play):
    trace = play(emulator, "replay", EMULATOR_TRACE=1).split("steady state")[1]
    calls = re.findall(r"^call (\w+)", trace, re.MULTILINE)
    assert calls.count("cuGraphLaunch") == 4
    assert not [call for call in calls if re.search("Alloc|Free|Kernel|cublas|Create|Begin", call)]


def calls_while_serving(trace):
    return re.findall(r"^call (\w+)", trace.split("serving")[1], re.MULTILINE)


def test_a_prepared_range_loads_and_allocates_nothing(emulator, play):
    calls = calls_while_serving(play(emulator, "prepared_range", EMULATOR_TRACE=1))
    assert "cuLaunchKernelEx" in calls
    assert not [call for call in calls if re.search("nvrtc|Module|Alloc|Event", call)]


def test_contexts_never_wait_for_the_whole_device(emulator, play):
    calls = calls_while_serving(play(emulator, "contexts_come_and_go", EMULATOR_TRACE=1))
    assert "cuMemFreeAsync" in calls
    assert not {"cuMemFree_v2", "cuMemFreeHost", "cuModuleUnload"} & set(calls)


def test_a_gpu_with_no_memory_pools(emulator, play):
    assert "Async" not in "".join(
        re.findall(
            r"call cuMemAlloc\w+", play(emulator, "trimming", EMULATOR_POOLS=0, EMULATOR_TRACE=1)
        )
    )


def test_changing_pointers_leave_the_interior_a_graph(emulator, play):
    model, image, rows = bare_inputs()
    for _ in range(4):
        image = model.node("Conv", image, noise(4, 4, 3, 3), pads=[1] * 4)
    model.output(image, model.node("Neg", rows))
    trace = play(emulator, "new_pointers_in_every_run", model, EMULATOR_TRACE=1)
    assert (trace.count("call cuGraphInstantiate"), trace.count("call cuGraphLaunch")) == (1, 7)


def test_preparing_leaves_random_numbers_alone(gpu, play):
    model, image, rows = bare_inputs()
    model.output(model.node("RandomUniformLike", image), model.node("RandomUniformLike", rows))
    play(gpu, "random_numbers_around_a_preparation", model)


def test_only_the_first_shape_and_preparations_tune(idle, play):
    play(idle, "who_tunes")


def test_second_device(emulator, play):
    play(emulator, "second_device", EMULATOR_DEVICES=2)


def test_run_that_waits_for_a_shape_is_not_captured(gpu, play):
    model, image, rows = bare_inputs()
    # Always 1, but only the device can tell.
    below = model.node("Less", model.node("ReduceMax", rows, keepdims=0), np.float32(2))
    one = model.node("Cast", below, to=TensorProto.INT64)
    model.output(model.node("Neg", image))
    model.output(model.node("Reshape", rows, model.node("Mul", one, [-1, 8])))
    play(gpu, "capture_of_computed_shapes", model)


def test_every_replay_draws_fresh_numbers(gpu, play):
    model, image, rows = bare_inputs()
    model.output(model.node("RandomUniformLike", image))
    model.output(model.node("RandomUniformLike", rows, seed=3.0))
    play(gpu, "fresh_random_numbers", model)


def test_buffers_grow_geometrically(emulator, play):
    """An input, an output and the arena grow fourfold in 47 steps, and by half each time."""
    model, image, rows = bare_inputs()
    model.output(model.node("Neg", model.node("CumSum", image, np.int64(3))))
    model.output(model.node("Neg", rows))
    trace = play(emulator, "creeping_sizes", model, EMULATOR_TRACE=1).split("growth begins")[1]
    assert trace.count("call cuMemAllocFromPool") == 3 * 4


# ---- Tuning ----

REFUSING_BLAS = "int FUNCTION(void) { return 15; /* CUBLAS_STATUS_NOT_SUPPORTED */ }"


def small_convolution():
    model = Model()
    convolved = model.node("Conv", model.input(noise(1, 8, 6, 6)), noise(8, 8, 3, 3))
    model.output(model.node("Tanh", convolved))
    return model


def refusing_blas(folder, function):
    """A library path on which one function of cuBLASLt refuses, and the rest are the emulator's."""
    name, alias = "libcublasLt.so.13", "libcublasLt.so.00"
    original = (EMULATOR / name).read_bytes()
    (folder / alias).write_bytes(original.replace(name.encode(), alias.encode()))
    command = ["cc", "-shared", "-fPIC", f"-DFUNCTION={function}", "-o", folder / name]
    command += ["-Wl,--no-as-needed", folder / alias, "-x", "c", "-"]
    subprocess.run(command, input=REFUSING_BLAS, text=True, check=True)
    return f"{folder}:{EMULATOR}"


@pytest.mark.parametrize("function", ["cublasLtMatmulAlgoGetHeuristic", "cublasLtMatmul"])
def test_trial_that_cublaslt_refuses_only_loses(emulator, cpu, tmp_path, function):
    model = small_convolution()
    model.output(model.node("MatMul", model.input(noise(64, 256)), noise(256, 64)))
    environment = {"LD_LIBRARY_PATH": refusing_blas(tmp_path, function)}
    actual = emulator.run(
        model, "--noTF32", "--verbose", tune=True, FASTINFER_CACHE_DIR=tmp_path, **environment
    )
    assert_close(actual, cpu.run(model))
    assert emulator.log.count("refused gemm.0") == 2


def test_tuning_is_put_off_while_there_is_no_room(emulator, cpu, tmp_path):
    model, flags = small_convolution(), ("--noTF32", "--verbose")
    options = {"tune": True, "FASTINFER_CACHE_DIR": tmp_path}
    # Less than cuBLASLt's workspace, which the likeliest tactic does without.
    assert_close(emulator.run(model, *flags, EMULATOR_MEMORY=1 << 20, **options), cpu.run(model))
    assert "not tuning" in emulator.log and "tuned" not in emulator.log
    emulator.run(model, *flags, **options)
    assert "tuned" in emulator.log


def test_chunks_of_windows_share_the_tuners_memory(emulator, tmp_path):
    """The windows take 1.3 GB in all, and are written out 128 MiB at a time."""
    model = Model()
    x = model.input(np.zeros((1, 16, 512, 512), np.float32))
    model.output(model.node("Conv", x, noise(16, 16, 9, 9), pads=[4] * 4))
    flags = ("--noTF32", "--tactic=gemm", "--verbose")
    log = emulator.refusal(
        model, *flags, tune=True, FASTINFER_CACHE_DIR=tmp_path, EMULATOR_MEMORY=32 << 20
    )
    wanted = int(re.search(r"no room for (\d+) bytes", log)[1])
    assert 128 << 20 < wanted < 192 << 20


# ---- Large weights ----

PEAK_KIB = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def lookup_in_sparse_file(folder, rows, offset):
    """Picks rows from a table of `rows` x 1024 at `offset` in a file that is otherwise a hole."""
    picked, values = [0, rows // 2, rows - 1], noise(3, 1024)
    with open(folder / "weights.bin", "wb") as file:
        for row, numbers in zip(picked, values, strict=True):
            file.seek(offset + row * numbers.nbytes)
            file.write(numbers.tobytes())
    table = TensorProto(name="table", data_type=TensorProto.FLOAT, dims=[rows, 1024])
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="weights.bin")
    table.external_data.add(key="offset", value=str(offset))
    model = Model()
    model.initializers.append(table)
    model.output(model.node("Gather", "table", model.input(picked), name="picked"))
    (folder / "model.onnx").write_bytes(model.proto().SerializeToString())
    return folder / "model.onnx", model.feeds, values


@pytest.mark.parametrize("offset", [0, 4097])
def test_weights_do_not_pass_through_the_allocator(cpu, tmp_path, offset):
    path, inputs, expected = lookup_in_sparse_file(tmp_path, (5 << 30) // 4096, offset)
    arguments = stage(path, inputs, tmp_path)
    for command, *flags in [
        ("run", "--device=cpu", f"--outputDir={tmp_path}"),
        ("inspect", "--arch=sm_90", "--fp16"),
    ]:
        process = cpu.execute(
            sys.executable, "-c", PEAK_KIB, cpu.program, command, *arguments, *flags
        )
        assert process.returncode == 0, cpu.log
        assert int(process.stdout.split()[-1]) < 200 << 10
    assert_close(np.load(tmp_path / "picked.npy"), expected, 0, 0)


def test_weights_far_into_a_file_are_uploaded_once(emulator, tmp_path):
    path, inputs, expected = lookup_in_sparse_file(tmp_path, 1024, 5 << 30)
    # There is room for only one copy of the table.
    actual = emulator.run(path, inputs=inputs, EMULATOR_TRACE=1, EMULATOR_MEMORY=5 << 20)
    assert_close(actual["picked"], expected, 0, 0)
    assert emulator.log.count("call cuMemcpyHtoD") == 2  # the indices and the table


@pytest.mark.real_gpu
def test_one_weight_of_more_than_2_gb(gpu, tmp_path):
    path, inputs, expected = lookup_in_sparse_file(tmp_path, (2 << 30) // 4096 + 1000, 0)
    assert_close(gpu.run(path, inputs=inputs)["picked"], expected, 0, 0)


# ---- The disk cache ----


@pytest.fixture
def cached_run(gpu, cpu, tmp_path):
    """Checks a run on a cache that starts empty, and counts what it compiled and tuned."""
    model = small_convolution()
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


def test_growth_makes_do_without_room_to_spare(emulator, play):
    model, image, rows = bare_inputs()
    model.output(model.node("ReduceMax", image, [1]), model.node("Neg", rows))
    play(emulator, "no_room_to_spare", model, EMULATOR_MEMORY=1400 << 10)


def test_memory_limit(gpu, play):
    model, image, rows = bare_inputs()
    model.output(model.node("Neg", image), model.node("Neg", rows))
    play(gpu, "memory_limit", model)


@pytest.mark.parametrize("driver", ["emulator", "idle"])
def test_each_host_allocation_may_fail(request, play, driver):
    play(request.getfixturevalue(driver), "host_allocations_fail_in_turn")


def test_each_device_allocation_may_fail(emulator, play):
    refused = 1  # the first is the test program's own context
    while "refusing" in play(emulator, "a_device_allocation_fails", EMULATOR_REFUSAL=refused):
        refused += 1
    assert refused > 12


def test_device_memory_may_run_out_at_any_point(emulator, cpu):
    model, limit = two_branches(), 1
    while (outputs := emulator.attempt(model, "--noTF32", EMULATOR_MEMORY=limit)) is None:
        assert "memory" in emulator.log
        limit *= 4
    assert limit > 1
    assert_close(outputs, cpu.run(model))


def test_no_gpu(emulator):
    assert "GPU" in emulator.refusal(two_branches(), EMULATOR_DEVICES=0)
