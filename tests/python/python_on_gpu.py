"""The Python package on a GPU. test_python.py runs this file, in a process set up for one."""

import gc
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import fastinfer
import mock_cupy as cupy
import numpy as np
import pytest
from bursts import burst
from fastinfer import _c, _contexts
from harness import Model, assert_close, serialized

X = np.arange(-4, 4, dtype=np.float32).reshape(2, 4)

os.environ.pop("LD_PRELOAD", None)  # the emulator's compiler is slow under the sanitizer


@pytest.fixture(autouse=True)
def mocked_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with cupy.primary_context():
        yield
        cupy.exported.clear()
        gc.collect()


@pytest.fixture
def addresses(monkeypatch):
    """Those of the tensors in each fi_run, with None for an output that the context lends."""
    runs, run = [], _c.run

    def spy(context, inputs, input_count, outputs, *rest):
        status = run(context, inputs, input_count, outputs, *rest)
        runs.append([None if tensor.loan else tensor.data for tensor in [*inputs, *outputs]])
        return status

    monkeypatch.setattr(_c, "run", spy)
    return runs


def difference(**options):
    model = Model()
    x, y = (model.input(X, name, ["rows", "columns"]) for name in "xy")
    model.output(model.node("Sub", x, y, name="difference"))
    return fastinfer.InferenceSession(serialized(model), **options)


class Foreign:
    """A tensor of a library that the package does not know."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_threads_with_numpy_arrays():
    session = difference()
    with ThreadPoolExecutor(3) as pool:
        outputs = pool.map(lambda i: session.run(None, {"x": i * X, "y": X})[0], range(20))
    for i, output in enumerate(outputs):
        assert_close(output, (i - 1) * X)


def test_new_and_repeated_shapes_are_read_and_written_in_place(addresses):
    session, y, heights = difference(), cupy.asarray(X[:1]), [2, 2, 5, 6, 2]
    hosts = [np.resize(i * X, (height, 4)) for i, height in enumerate(heights)]
    inputs = [cupy.asarray(host) for host in hosts]
    outputs = [session.run(None, {"x": x, "y": y})[0] for x in inputs]
    del session
    for i, (x, output) in enumerate(zip(inputs, outputs, strict=True)):
        assert addresses[i] == [x.data.ptr, y.data.ptr, output.data.ptr]
        assert_close(output.get(), hosts[i] - X[:1])


@pytest.mark.parametrize("place", [np.asarray, cupy.asarray])
def test_output_that_is_named_twice(place):
    session = difference()
    for i in range(3):
        first, second = session.run(["difference"] * 2, {"x": place(i * X), "y": X})
        assert first is not second
        for output in first, second:
            assert_close(output if place is np.asarray else output.get(), (i - 1) * X)


def test_runs_follow_the_current_stream_and_end_before_returning():
    session = difference()
    for i, stream in enumerate([cupy.Stream(), cupy.Stream()] * 3):
        with stream:
            x = cupy.asarray(i * X)
            (output,) = session.run(None, {"x": x, "y": X})
        assert x.streams_made_to_wait == []
        assert_close(output.get(), (i - 1) * X)


def test_one_context_serves_every_stream():
    session, streams, held = difference(), weakref.WeakSet(), set()
    for _ in range(4):
        with cupy.Stream() as stream:
            streams.add(stream)
            session.run(None, {"x": cupy.asarray(X), "y": X})
        held.add(session.memory_held())
    assert len(streams) == len(held) == 1


@pytest.mark.parametrize("host", [X.T, X[:0]], ids=["transposed", "empty"])
def test_odd_tensors(host):
    session, x = difference(), cupy.asarray(host.T).T
    for _ in range(2):
        assert_close(session.run(None, {"x": x, "y": -host})[0].get(), 2 * host)


def test_other_libraries_are_told_the_stream(addresses):
    with cupy.Stream():
        x = cupy.asarray(3 * X)
        (output,) = difference().run(None, {"x": Foreign(x), "y": X})
    assert x.streams_made_to_wait == [cupy.LEGACY] and addresses[0][0] == x.data.ptr
    assert_close(output, 2 * X)
    with pytest.raises(ValueError, match="must be contiguous"):
        difference().run(None, {"x": Foreign(x.T), "y": X.T})


def test_tensor_on_another_device():
    x = cupy.asarray(X)
    with pytest.raises(ValueError, match='"y" is on GPU 0, but the session is on the CPU'):
        difference(device="cpu").run(None, {"x": X, "y": x})
    x.device.id = 1
    with pytest.raises(ValueError, match='"x" is on GPU 1, but the session is on GPU 0'):
        difference().run(None, {"x": x, "y": X})


def test_shape_that_an_input_gives_is_written_in_place(addresses):
    model = Model()
    x, size = model.input(X[0], "x"), model.input([1, 4], "size")
    model.output(model.node("Expand", x, size))
    session, x = fastinfer.InferenceSession(serialized(model)), cupy.asarray(X[0])
    heights = [2, 2, 3, 2, 3]
    for height in heights:
        (output,) = session.run(None, {"x": x, "size": [height, 4]})
        assert_close(output.get(), X[[0] * height])
        assert addresses.pop()[-1] == output.data.ptr and not addresses


def test_shape_that_a_launch_computes_is_written_in_place(addresses):
    model = Model()
    model.output(model.node("NonZero", model.node("Relu", model.input(X, "x"))))
    session = fastinfer.InferenceSession(serialized(model))
    hosts = [X, X, X + 2, X - 9, X]
    outputs = [session.run(None, {"x": cupy.asarray(host)})[0] for host in hosts]
    assert [run[-1] for run in addresses] == [output.data.ptr or None for output in outputs]
    for host, output in zip(hosts, outputs, strict=True):
        assert_close(output.get(), np.array(np.nonzero(host > 0)))


def test_bad_index_is_raised_by_its_own_run(addresses):
    model = Model()
    model.output(model.node("Gather", X, model.input([0], "index"), name="lookup"))
    session = fastinfer.InferenceSession(serialized(model))
    session.run(None, {"index": cupy.asarray([0])})
    with pytest.raises(fastinfer.Error, match="lookup"):
        session.run(None, {"index": cupy.asarray([2])})
    (output,) = session.run(None, {"index": cupy.asarray([1])})
    assert_close(output.get(), X[1:])
    assert addresses[-1][-1] == output.data.ptr


def test_engine_holds_its_kernels(tmp_path):
    engine, cache, feed = tmp_path / "model.engine", tmp_path / "cache", {"x": 3 * X, "y": X}
    session = difference()
    session.run(None, feed)
    session.save_engine(engine)
    for source in engine, engine.read_bytes():
        assert_close(fastinfer.InferenceSession(source, cache_dir=cache).run(None, feed)[0], 2 * X)
    assert not list(cache.rglob("*"))
    difference(cache_dir=cache).run(None, feed)
    assert list(cache.rglob("*"))


def test_profile_of_tensors_on_the_gpu():
    x = cupy.asarray(X)
    (launch,) = difference().profile({"x": x, "y": x}, seconds=0.001).launches
    assert (launch.name, launch.nodes, launch.bytes) == ("Sub", ["difference"], 3 * X.nbytes)
    assert launch.median_ms > launch.memory_limit_ms > 0


def test_prepare_makes_room_and_trim_gives_it_back():
    session = difference()
    session.prepare({"x": (100, 400), "y": np.ones((100, 400), np.float32)})
    prepared = session.memory_held()
    assert prepared.working_bytes >= 3 * 100 * 400 * X.itemsize and prepared.weight_bytes == 0
    session.run(None, {"x": X, "y": X})
    session.trim()
    assert session.memory_held().working_bytes == 0
    assert_close(session.run(None, {"x": 3 * X, "y": X})[0], 2 * X)


def test_memory_limit():
    session, large = difference(memory_limit=1 << 20), np.ones((512, 512), np.float32)
    with pytest.raises(fastinfer.Error) as caught:
        session.run(None, {"x": large, "y": large})
    session.trim()  # while the traceback still holds the context
    assert caught.value.status == "memory" and session.memory_held().working_bytes == 0
    assert_close(session.run(None, {"x": 3 * X, "y": X})[0], 2 * X)


def test_a_context_makes_room_for_new_weights_by_itself(monkeypatch):
    """Each length has a table of its own."""
    model = Model()
    x = model.input(X[0], shape=["length"])
    rows = np.ones(1 << 16, np.float32)
    table = model.node(
        "Exp", model.node("Slice", rows, [0], [rows.size], [0], model.node("Shape", x))
    )
    model.output(model.node("ReduceSum", model.node("Mul", table, model.node("ReduceSum", x))))
    session = fastinfer.InferenceSession(serialized(model), memory_limit=3 * rows.nbytes)
    monkeypatch.setattr(_contexts.Contexts, "_clear_unprepared", lambda _: pytest.fail("no room"))
    for length in range(2, 30):
        (total,) = session.run(None, {x: np.ones(length, np.float32)})
        assert total == pytest.approx(np.e * length * rows[::length].size, rel=1e-3)


def test_idle_contexts_make_way_for_a_request_that_fitted():
    session, large = difference(memory_limit=1 << 20), np.ones((200, 256), np.float32)
    session.run(None, {"x": large, "y": large})
    session.trim()
    feed = {"x": large[:60], "y": large[:60]}
    burst(session, feed, 4)
    assert session.memory_held().working_bytes >= 4 * 3 * feed["x"].nbytes
    assert_close(session.run(None, {"x": 3 * large, "y": large})[0], 2 * large)


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ({}, "fp16"),
        ({"providers": ["CUDAExecutionProvider"]}, "fp16"),
        ({"precision": "default"}, "default"),
        ({"providers": [("TensorrtExecutionProvider", {"trt_fp16_enable": False})]}, "default"),
    ],
)
def test_an_engine_keeps_its_precision_unless_told(tmp_path, options, precision):
    model = Model()
    model.output(model.node("MatMul", model.input(X, "x"), np.eye(4, dtype=np.float32)))
    engine = tmp_path / "model.engine"
    fastinfer.InferenceSession(serialized(model), precision="fp16").save_engine(engine)
    session = fastinfer.InferenceSession(engine, tuning=False, **options)
    (y,) = session.run(None, {"x": np.full_like(X, 2**17)})  # beyond float16
    assert np.all(y == 2**17) == (precision == "default")


def test_setting_providers_moves_the_session():
    session = difference(providers=["CPUExecutionProvider"])
    for provider in "CUDAExecutionProvider", "CPUExecutionProvider":
        session.set_providers([provider])
        assert_close(session.run(None, {"x": 3 * X, "y": X})[0], 2 * X)
        assert session.get_providers() == [provider]
        assert bool(session.memory_held().working_bytes) == (provider == "CUDAExecutionProvider")


def test_pixel_conversion_fuses():
    rng = np.random.default_rng(0)
    model, pixels = Model(), rng.integers(0, 256, (1, 9, 11, 3), np.uint8)
    x = model.input(np.zeros((1, 3, 9, 11), np.float32), "x")
    for channels in ((8, 3), (3, 8)):
        x = model.node("Conv", x, rng.normal(0, 0.2, (*channels, 3, 3)).astype("f"), pads=[1] * 4)
    model.output(x)
    bound = {"*": fastinfer.Pixels(bgr=True, mean=(0.4, 0.5, 0.6), deviation=0.25)}
    plain, on_gpu, on_cpu = (
        fastinfer.InferenceSession(serialized(model), precision="fp16", tuning=False, **options)
        for options in ({}, {"pixels": bound}, {"pixels": bound, "device": "cpu"})
    )
    [actual], [expected] = (session.run(None, {"x": pixels}) for session in (on_gpu, on_cpu))
    np.testing.assert_allclose(actual.astype(int), expected, atol=1)
    *computing, reordering = on_gpu.profile({"x": pixels}, seconds=0).launches
    assert len(computing) == len(plain.profile(model.feeds, seconds=0).launches)
    assert reordering.flops == 0 and reordering.bytes == 2 * pixels.size
