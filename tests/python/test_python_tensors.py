"""The Python package with the real PyTorch and CuPy, where they are installed."""

import fastinfer
import numpy as np
import pytest
from harness import BFLOAT16, BUILD, Model, assert_close, serialized
from pages import code_blocks, run_in_folder

X = np.arange(-4, 4, dtype=np.float32).reshape(2, 4)
BUSY_CYCLES = 200_000_000  # far longer than a run takes to start

on_each_device = pytest.mark.parametrize(
    "place", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)]
)


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy", reason="needs CuPy")


def session_of(operator, place="cuda", dtype=np.float32, names="x"):
    model = Model()
    inputs = [model.input(X.astype(dtype), name, ["rows", "columns"]) for name in names]
    model.output(model.node(operator, *inputs))
    device, cache = "cpu" if place == "cpu" else 0, BUILD / "test-cache/gpu"
    return fastinfer.InferenceSession(serialized(model), device=device, cache_dir=cache)


@on_each_device
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16, np.int64, np.bool_])
def test_torch_types(torch, place, dtype):
    session = session_of("Transpose", place, dtype)
    x = torch.tensor(X, device=place).to(getattr(torch, np.dtype(dtype).name))
    inputs = [x, x.flip(0), x.T, x.T, x[:, 1:], x[1:], x[:0], x[:0]]
    outputs = [session.run(None, {"x": x})[0] for x in inputs]
    del session
    for x, y in zip(inputs, outputs, strict=True):
        torch.testing.assert_close(y, x.T, rtol=0, atol=0)


@on_each_device
def test_torch_parameters_and_shapes_that_depend_on_values(torch, place):
    session = session_of("NonZero", place)
    for least in 1, 1, -2, 9:
        x = torch.nn.Parameter(torch.tensor(np.float32(least < X), device=place))
        torch.testing.assert_close(session.run(None, {"x": x})[0], x.nonzero().T)


@on_each_device
def test_torch_tensors_whose_values_are_put_off(torch, place):
    session, x = session_of("Neg", place), torch.tensor(X, device=place)
    imaginary = torch.complex(x, x).conj().imag
    zeros = torch._efficientzerotensor(X.shape, device=place)
    for lazy in [
        x._neg_view(),
        x._neg_view().T,
        imaginary,
        imaginary[:1, :1],
        zeros,
        zeros[1:],
    ] * 2:
        assert lazy.is_neg() or lazy._is_zerotensor()
        torch.testing.assert_close(session.run(None, {"x": lazy})[0], -lazy.clone())


@on_each_device
def test_one_odd_tensor_among_many(torch, place):
    names, x = "abcdefgh", torch.tensor(X, device=place)
    session, feed = session_of("Sum", place, names=names), dict.fromkeys(names, x)
    zeros = torch._efficientzerotensor((3, 4), device=place)
    for odd in x, x.T.contiguous().T, x._neg_view(), x[1:], zeros[:2], zeros[1:], X, X.tolist():
        expected = 7 * x + torch.as_tensor(odd, device=place).clone()
        torch.testing.assert_close(session.run(None, feed | {"h": odd})[0], expected)
    with pytest.raises(fastinfer.Error, match='"c" is float16'):
        session.run(None, feed | {"c": x.half()})
    with pytest.raises(ValueError, match="on meta"):
        session.run(None, feed | {"c": x.to("meta")})
    for start in 0, 1:
        freed = x.clone()[start:]
        freed.untyped_storage().resize_(0)
        with pytest.raises(fastinfer.Error, match='"c" has no data'):
            session.run(None, feed | {"c": freed})


def test_torch_outputs_of_one_form_share_no_storage(torch):
    model = Model()
    x = model.input(X, "x")
    model.output(*[model.node("Add", x, np.float32(n)) for n in range(8)])
    session = fastinfer.InferenceSession(serialized(model), device="cpu")
    outputs = session.run(None, {"x": torch.tensor(X)})
    assert len({y.untyped_storage().data_ptr() for y in outputs}) == 8
    assert_close(torch.stack(outputs).numpy(), np.stack([X + n for n in range(8)]))


def test_torch_tensor_of_a_conjugate_is_refused(torch):
    with pytest.raises(TypeError, match=r"torch\.complex64"):
        session_of("Neg", "cpu").run(None, {"x": torch.tensor(X + 1j).conj()})


def test_torch_tensor_with_no_data(torch):
    with pytest.raises(ValueError, match="on meta"):
        session_of("Neg", "cpu").run(None, {"x": torch.empty(2, 4, device="meta")})
    freed = torch.tensor(X)[1:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(fastinfer.Error, match='"x" has no data'):
        session_of("Neg", "cpu").run(None, {"x": freed})


@on_each_device
def test_code_in_the_docs(torch, place, tmp_path):
    block, queued = [block for block in code_blocks("python.md", "python") if "torch" in block]
    if place == "cpu":
        block = block.replace('"cuda"', '"cpu"').replace("device=0", 'device="cpu"')
    assert run_in_folder([block], tmp_path)["logits"].device.type == place
    if place == "cuda":
        after = run_in_folder([block, queued], tmp_path)
        after["feed"]["image"].uniform_()
        after["graph"].replay()
        assert torch.equal(after["logits"], after["session"].run(None, after["feed"])[0])


@pytest.mark.real_gpu
def test_torch_tensors_are_not_copied(torch):
    session, x = session_of("Neg"), torch.tensor(X, device="cuda")
    session.run(None, {"x": x})
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        session.run(None, {"x": x})
    work = [event.name for event in profiler.events() if event.device_type.name == "CUDA"]
    assert len(work) == 1 and "memcpy" not in work[0].lower(), work


@pytest.mark.real_gpu
def test_run_waits_for_torchs_current_stream(torch):
    session, x = session_of("Neg"), torch.zeros(2, 4, device="cuda")
    torch.cuda.synchronize()
    for value, stream in enumerate([torch.cuda.default_stream(), torch.cuda.Stream()] * 4):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(BUSY_CYCLES)
            (y,) = session.run(None, {"x": x.fill_(value)})
        assert_close(y.cpu().numpy(), np.full_like(X, -value))


@pytest.mark.real_gpu
def test_cupy_on_its_current_stream(cupy):
    source = f"for (long long start = clock64(); clock64() - start < {BUSY_CYCLES};); y = x"
    slow_copy = cupy.ElementwiseKernel("T x", "T y", source)
    session = session_of("Neg")
    for value, stream in enumerate(
        [cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)] * 4
    ):
        with stream:
            x = slow_copy(cupy.asarray(X + value))
            (y,) = session.run(None, {"x": x.T if value > 5 else x})
        assert isinstance(y, cupy.ndarray)
        assert_close(y.get(), -(X.T if value > 5 else X) - value)


@pytest.mark.real_gpu
def test_torch_and_cupy_in_one_feed(torch, cupy):
    with cupy.cuda.Stream(non_blocking=True):
        feed = {"x": cupy.asarray(X) * 3, "y": torch.tensor(X, device="cuda")}
        (difference,) = session_of("Sub", names="xy").run(None, feed)
    assert_close(difference.cpu().numpy(), 2 * X)
