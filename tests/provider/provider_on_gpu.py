"""The provider on a GPU. test_patch.py runs this file, in a process set up for one."""

import gc
import os
import sys

import fastinfer
import numpy as np
import onnxruntime as ort
import pytest
import test_provider
from harness import Model, assert_close, oracle, serialized
from pages import code_blocks, run_in_folder
from provider_sessions import open_session, outputs_of, patched, session_options
from test_provider import X, layer

from python import mock_cupy as cupy

os.environ.pop("LD_PRELOAD", None)  # the emulator's compiler is slow under the sanitizer

# Those of test_provider.py that take a `place` run here too.
globals().update(
    (name, test)
    for name, test in vars(test_provider).items()
    if name.startswith("test_") and "place" in test.__code__.co_varnames
)


@pytest.fixture
def place():
    return 0


@pytest.fixture(autouse=True, scope="module")
def everything_is_freed():
    """The emulator takes what is left at exit for a leak."""
    with cupy.primary_context():
        yield
        sys.last_traceback = sys.last_value = None
        gc.collect()
        ort.unregister_execution_provider_library("FastinferExecutionProvider")


def difference():
    model = Model()
    x, y = (model.input(X, name, ["rows", 3]) for name in "xy")
    model.output(model.node("Sub", x, y, name="difference"))
    return model


def bound(session, x, y, output):
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, X.shape, x.data.ptr)
    binding.bind_input("y", "cuda", 0, np.float32, X.shape, y.data.ptr)
    binding.bind_output("difference", "cuda", 0, np.float32, X.shape, output.data.ptr)
    return binding


def test_an_output_may_be_bound_over_an_input():
    session, x, y = open_session(0, difference()), cupy.asarray(9 * X), cupy.asarray(X)
    binding = bound(session, x, y, x)
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert_close(x.get(), 6 * X)


@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", "FastinferExecutionProvider"])
def test_a_run_follows_the_callers_stream(provider):
    with cupy.Stream() as stream, patched(0):
        providers = [(provider, {"user_compute_stream": stream.ptr})]
        session = ort.InferenceSession(serialized(difference()), providers=providers)
        for i in range(3):
            x, y, output = cupy.asarray(i * X), cupy.asarray(X), cupy.empty(X.shape, X.dtype)
            session.run_with_iobinding(bound(session, x, y, output))
            assert_close(output.get(), (i - 1) * X)


def test_outputs_stay_on_the_gpu_and_are_fed_back():
    session, addresses = open_session(0, difference()), set()
    value = ort.OrtValue.ortvalue_from_numpy(9 * X)
    for _ in range(8):
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", value)
        binding.bind_cpu_input("y", X)
        binding.bind_output("difference", "cuda")
        session.run_with_iobinding(binding)
        (value,) = binding.get_outputs()
        addresses.add(value.data_ptr())
    assert value.device_name() == "cuda" and len(addresses) <= 4
    assert_close(binding.copy_outputs_to_cpu()[0], X)
    del binding, session
    other = open_session(0, difference())
    assert_close(other.run(None, {"x": value, "y": -X})[0], 2 * X)


def test_precision_and_the_memory_limit_are_passed_on():
    model, huge = Model(), {"x": np.full_like(X, 2**17)}  # beyond float16
    x = model.input(X, "x", ["rows", 3])
    model.output(model.node("MatMul", x, np.eye(3, dtype=np.float32), name="product"))
    for options, is_finite in ({}, False), ({"fp32_nodes": "product"}, True):
        session = open_session(0, model, precision="fp16", **options)
        assert np.all(session.run(None, huge)[0] == 2**17) == is_finite
    session = open_session(0, layer(4096), memory_limit=1 << 10)
    with pytest.raises(test_provider.Fail, match="exceed the limit"):
        session.run(None, {"x": X})


def test_a_compiled_model_compiles_nothing(tmp_path):
    path, cache, feed = tmp_path / "model.onnx", tmp_path / "cache", {"x": np.tile(X, (2, 1))}
    settings = session_options(context_enable=1, context_file_path=path)
    open_session(0, layer(), settings, min_shapes="x:1x3", max_shapes="x:5x3")
    session = open_session(0, path, cache_dir=cache)
    assert_close(outputs_of(session, feed), oracle(layer(), feed))
    assert not list(cache.rglob("*"))
    open_session(0, layer(), cache_dir=cache).run(None, feed)
    assert list(cache.rglob("*"))


def test_code_in_the_docs(tmp_path):
    """Untuned, for speed. The provider is registered already, and may be only once."""
    program = "\n".join(code_blocks("onnxruntime.md", "python"))
    program = program.replace('precision="fp16"', 'precision="exact", tuning=False')
    program = program.replace('"fp16"}', '"exact", "tuning": "0"}')
    program = program.replace("onnxruntime.register_execution_provider_library", "")
    after = run_in_folder([program], tmp_path)
    assert after["logits"].shape == (1, 10) and after["session"].get_providers()[0] == after["name"]
    assert (tmp_path / "compiled_fastinfer_0.engine").exists()


def test_the_last_gpu_and_one_beyond():
    count = fastinfer._c.gpu_count(None)
    session = open_session(count - 1, layer())
    assert session.get_input_memory_infos()[0].device_id == count - 1
    assert_close(outputs_of(session, {"x": X}), oracle(layer()))
    with pytest.raises(ValueError, match=f"no GPU {count}"):
        fastinfer.patch_onnxruntime(count)
