"""Queues and bindings on a GPU. test_bindings.py runs this file, in a process set up for one."""

import copy
import ctypes
import gc

import fastinfer
import mock_cupy as cupy
import numpy as np
import pytest
from fastinfer import OrtValue
from harness import Model, assert_close, serialized
from python_on_gpu import X, difference, mocked_cupy  # noqa: F401


def captured(stream, work):
    """Returns a function that launches what `work` queued, and what `work` returned."""
    graph, executable = ctypes.c_void_p(), ctypes.c_void_p()
    cupy._cuda("cuStreamBeginCapture_v2", stream.ptr, 0)
    result = work()
    cupy._cuda("cuStreamEndCapture", stream.ptr, ctypes.byref(graph))
    cupy._cuda("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, 0)
    cupy._cuda("cuGraphDestroy", graph)

    def launch_once():
        cupy._cuda("cuGraphLaunch", executable, stream.ptr)
        cupy._cuda("cuStreamSynchronize", stream.ptr)
        cupy._cuda("cuGraphExecDestroy", executable)

    return launch_once, result


def without_waiting():
    options = fastinfer.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


def test_queued_runs_follow_one_another_across_streams(monkeypatch):
    queue, y = difference().create_queue(), cupy.asarray(X)
    values = [cupy.asarray(9 * X)]
    monkeypatch.delattr(fastinfer._c, "run")
    for stream in [cupy.Stream(), cupy.Stream()] * 2:
        with stream:
            values += queue.run(None, {"x": values[-1], "y": y})
    queue.wait()
    assert_close(values[-1].get(), 5 * X)
    with pytest.raises(ValueError, match="on the GPU"):
        queue.run(None, {"x": y, "y": X})


def test_queue_reports_a_bad_index_when_it_is_waited_for():
    model = Model()
    model.output(model.node("Gather", X, model.input([0], "index"), name="lookup"))
    queue, index = fastinfer.InferenceSession(serialized(model)).create_queue(), cupy.asarray([2])
    outputs = queue.run(None, {"index": index})
    with pytest.raises(fastinfer.Error, match="lookup"):
        queue.wait()
    assert outputs[0].layout.shape == (1, 4)


def test_steps_may_be_queued(monkeypatch):
    model = Model()
    total = model.node("Add", model.input(X, "sum"), model.input(X, "x"), name="next")
    model.output(total, model.node("Gather", total, model.input([0], "index"), name="lookup"))
    state = fastinfer.InferenceSession(serialized(model), state={"sum": "next"}).create_state()
    feed = {"x": cupy.asarray(X), "index": cupy.asarray([1])}
    monkeypatch.delattr(fastinfer._c, "run")
    rows = [state.enqueue(None, feed)[0] for _ in range(3)]
    state.wait()
    assert_close(rows[-1].get(), 3 * X[1:])
    state.enqueue(None, feed | {"index": cupy.asarray([2])})
    with pytest.raises(fastinfer.Error, match="lookup"):
        state.wait()
    with pytest.raises(ValueError, match="on the GPU"):
        state.enqueue(None, feed | {"x": X})


def test_failure_to_allocate_an_output_is_the_librarys_own(monkeypatch):
    session, x = difference(), cupy.asarray(X)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(cupy, "empty", lambda *_: 1 / 0)
        session.run(None, {"x": x, "y": x})
    assert_close(session.run(None, {"x": x, "y": -X})[0].get(), 2 * X)


def test_values_are_fed_back_on_the_gpu_at_addresses_that_recur():
    session, addresses = difference(), set()
    binding = session.io_binding()
    binding.bind_cpu_input("x", 9 * X)
    binding.bind_ortvalue_input("y", OrtValue.ortvalue_from_numpy(X, "cuda", 0))
    binding.bind_output("difference", "cuda")
    for _ in range(6):
        session.run_with_iobinding(binding)
        binding.bind_ortvalue_input("x", *binding.get_outputs())
        addresses.add(binding.get_outputs()[0].data_ptr())
    (value,) = binding.get_outputs()
    assert (value.device_name(), value.shape(), len(addresses)) == ("cuda", [2, 4], 2)
    assert_close(binding.copy_outputs_to_cpu()[0], 3 * X)
    assert_close(session.run(None, {"x": value, "y": X})[0], 2 * X)
    shared = cupy.from_dlpack(value)
    del session, binding, value
    gc.collect()
    assert_close(shared.get(), 3 * X)


def test_a_copy_of_a_value_outlives_it():
    other = copy.deepcopy(OrtValue.ortvalue_from_numpy(X, "cuda"))
    OrtValue.ortvalue_from_numpy(-X, "cuda")
    assert other.device_name() == "cuda"
    assert_close(other.numpy(), X)


def test_another_librarys_memory_is_bound_in_place_and_may_be_both_input_and_output():
    session, x, y = difference(), cupy.asarray(9 * X), cupy.asarray(X)
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, X.shape, x.data.ptr)
    binding.bind_ortvalue_input("y", OrtValue.from_dlpack(y))
    binding.bind_output("difference", "cuda", 0, np.float32, X.shape, x.data.ptr)
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert_close(x.get(), 6 * X)


def test_a_loop_that_never_synchronizes_its_binding_holds_no_more():
    session, y, addresses = difference(), cupy.asarray(X), set()
    binding = session.io_binding()
    binding.bind_output("difference", "cuda")
    for i in range(8):
        binding.bind_cpu_input("x", i * X)
        addresses.add(binding._inputs["x"].data_ptr())
        for _ in range(3):
            binding.bind_input("y", "cuda", 0, np.float32, X.shape, y.data.ptr)
            session.run_with_iobinding(binding, without_waiting())
    assert len(addresses) == 2 and len(binding._queue.in_flight) == 2
    assert_close(binding.get_outputs()[0].numpy(), 6 * X)


def test_bound_run_is_captured():
    stream = cupy.Stream()
    cupy.exported.append(stream)  # it must outlive the session
    session = difference(providers=[("CUDAExecutionProvider", {"user_compute_stream": stream.ptr})])
    binding, x = session.io_binding(), OrtValue.ortvalue_from_numpy(X, "cuda")
    binding.bind_ortvalue_input("x", x)
    binding.bind_cpu_input("y", X)
    binding.bind_output("difference", "cuda")
    session.run_with_iobinding(binding, without_waiting())
    assert_close(binding.copy_outputs_to_cpu()[0], 0 * X)
    launch, _ = captured(stream, lambda: session.run_with_iobinding(binding, without_waiting()))
    x.update_inplace(4 * X)
    session.run(None, {"x": np.tile(X, (9, 9)), "y": np.tile(X, (9, 9))})
    session.trim()
    launch()
    assert_close(binding.get_outputs()[0].numpy(), 3 * X)


def test_queued_run_is_captured_on_another_stream():
    queue, x, y = difference().create_queue(), cupy.asarray(3 * X), cupy.asarray(X)
    (first,) = queue.run(None, {"x": y, "y": y})
    with pytest.MonkeyPatch.context() as patch, cupy.Stream() as stream:
        patch.setattr(cupy, "empty", lambda *_: first)  # as from a pool, which a capture needs
        launch, (output,) = captured(stream, lambda: queue.run(None, {"x": x, "y": y}))
    assert_close(output.get(), 0 * X)
    launch()
    assert_close(output.get(), 2 * X)
