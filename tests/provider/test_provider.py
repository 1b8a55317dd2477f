"""The execution provider: here on the reference, and through provider_on_gpu.py on a GPU."""

import ctypes
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from harness import ROOT, Model, assert_close, oracle
from onnx import parser
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidGraph
from provider_sessions import division, open_session, outputs_of, patched, session_options

X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)
FUSES_CONTROL_FLOW = int(ort.__version__.split(".")[1]) >= 27


@pytest.fixture
def place():
    return "cpu"


def parsed(text):
    opsets = '"" : 21, "ai.onnx.ml" : 3, "local" : 1'
    return parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {text}")


def layer(width=3):
    model, weights = Model(), np.random.default_rng(0).normal(size=(3, width)).astype("f")
    product = model.node("MatMul", model.input(X, "x", ["rows", 3]), weights, name="product")
    model.output(model.node("Relu", product, name="y"))
    return model


def agrees(place, model, feed, **options):
    ort.set_default_logger_severity(2)  # which other tests change
    session = open_session(place, model, **options)
    actual = outputs_of(session, feed)
    for name, expected in oracle(model, feed).items():
        if isinstance(expected, np.ndarray) and expected.dtype != object:
            assert_close(actual[name], expected)
        else:
            np.testing.assert_equal(actual[name], expected)
    return division(session)


def test_a_model_is_one_partition(place):
    image = {"image": np.random.default_rng(0).random((1, 3, 96, 96), np.float32)}
    (partition,), left = agrees(place, ROOT / "examples/classifier.onnx", image)
    assert "Conv" in partition and not left


def test_threads_with_shapes_of_their_own(place):
    session = open_session(place, layer())
    feeds = [{"x": np.resize(X + rows, (rows % 7, 3))} for rows in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda feed: outputs_of(session, feed), feeds)
    for feed, actual in zip(feeds, results, strict=True):
        assert_close(actual, oracle(layer(), feed))


def test_a_string_operator_splits_a_model_in_two(place, capfd):
    model = parsed("""g (float[N] x) => (float[N] y) {
        negated = Neg(x)
        kept = Relu(x)
        [spelling] text = Cast<to = 8>(negated)
        read = Cast<to = 1>(text)
        y = Add(read, kept)
    }""")
    assert agrees(place, model, {"x": X[0]}) == ([["Add"], ["Neg", "Relu"]], ["Cast", "Cast"])
    log = capfd.readouterr().err
    assert log.count("2 node(s) are left to ONNX Runtime") == 1
    assert 'Cast "spelling" (the type of "text" is not supported)' in log


def test_an_unknown_operator_is_left_and_named(place, capfd):
    model = parsed("""g (float[N, 3] x) => (float[N, 3] y) {
        grown = Exp(x)
        y = ai.onnx.ml.Normalizer<norm = "L1">(grown)
    }""")
    assert agrees(place, model, {"x": X}) == ([["Exp"]], ["Normalizer"])
    assert 'Normalizer "y" (ai.onnx.ml.Normalizer is not supported)' in capfd.readouterr().err


def test_the_warning_names_only_what_is_left_in_the_end(capfd):
    model = parsed("""g (float[2, 3] x) => (float[2, 3] y) { y = local.negate(x) }
        <domain: "local", opset_import: ["" : 21]> negate (a) => (b) { b = Neg(a) }""")
    assert agrees("cpu", model, {"x": X}) == ([["Neg"]], [])
    assert "left to" not in capfd.readouterr().err
    model = parsed("g (float[2, 3] x) => (float[2, 3] y) { y = ai.onnx.ml.Binarizer(x) }")
    assert agrees("cpu", model, {"x": X}) == ([], ["Binarizer"])
    assert capfd.readouterr().err.count('left to ONNX Runtime: Binarizer "y"') == 1


def test_sequences_are_taken_only_within_a_partition(place):
    model = parsed("""g (float[2, 3] x) => (float[1, 3] y, seq(float[1, 3]) rows) <int64 at = {1}> {
        inner = SplitToSequence(x)
        y = SequenceAt(inner, at)
        rows = SequenceConstruct(y, y)
    }""")
    assert agrees(place, model, {"x": X}) == (
        [["SequenceAt", "SplitToSequence"]],
        ["SequenceConstruct"],
    )


def test_packed_tensors_do_not_cross_an_edge(place):
    model = parsed("""g (float[2, 3] x) => (float[2, 3] y) <float scale = {0.5}> {
        codes = QuantizeLinear<output_dtype = 22>(x, scale)
        y = DequantizeLinear(codes, scale)
    }""")
    assert agrees(place, model, {"x": X})[1] == []
    model.graph.output.append(onnx.helper.make_tensor_value_info("codes", 22, [2, 3]))
    assert division(open_session(place, model))[0] == []


BRANCHES = """g (float[N] x, bool is_scaled) => (float[N] y) <float[1] scale = {3}> {
    y = If(is_scaled) <
        then_branch = a () => (float[N] scaled) { scaled = Mul(x, scale) },
        else_branch = b () => (float[N] other) { %s }
    >
}"""


@pytest.mark.parametrize("is_scaled", [False, True])
def test_branches(place, is_scaled):
    feed = {"x": X[0], "is_scaled": np.array(is_scaled)}
    expected = ([["If"]], []) if FUSES_CONTROL_FLOW else ([["Mul"], ["Neg"]], ["If"])
    assert agrees(place, parsed(BRANCHES % "other = Neg(x)"), feed) == expected
    with_text = parsed(BRANCHES % "text = Cast<to = 8>(x) other = Cast<to = 1>(text)")
    assert agrees(place, with_text, feed) == ([["Mul"]], ["Cast", "Cast", "If"])


def test_an_initializer_that_a_feed_overrides(place):
    model = parsed("g (float[3] x, float[1] w = {2}) => (float[3] y) { y = Mul(x, w) }")
    for feed in {"x": X[0]}, {"x": X[0], "w": np.float32([5])}:
        assert agrees(place, model, feed) == ([["Mul"]], [])


@pytest.mark.parametrize("more_inputs", ["", ", float[1] w"], ids=["constant", "overridable"])
def test_nodes_that_read_an_added_initializer_are_left(place, capfd, more_inputs):
    model = parsed(f"""g (float[3] x{more_inputs}) => (float[3] y)
        <float[1] w = {{2}}, float[1] b = {{1}}> {{
        scaled = Mul(x, w)
        y = Add(scaled, b)
    }}""")
    ort.set_default_logger_severity(2)
    options, value = session_options(), ort.OrtValue.ortvalue_from_numpy(np.float32([7]))
    options.add_initializer("w", value)
    for _ in range(2):  # the options stay as they were
        session = open_session(place, model, options)
        assert_close(session.run(None, {"x": X[0]})[0], 7 * X[0] + 1)
        assert division(session) == ([["Add"]], ["Mul"])
    assert 'Mul "scaled" (a provider cannot see "w" of AddInitializer' in capfd.readouterr().err


def test_a_branch_that_reads_an_added_initializer_is_left(place):
    options, value = session_options(), ort.OrtValue.ortvalue_from_numpy(np.float32([7]))
    options.add_initializer("scale", value)
    session = open_session(place, parsed(BRANCHES % "other = Neg(x)"), options)
    assert_close(session.run(None, {"x": X[0], "is_scaled": np.array(True)})[0], 7 * X[0])
    assert division(session) == ([["Neg"]], ["If", "Mul"])


def test_a_failure_is_an_error_of_that_run_alone(place):
    model = Model()
    model.output(model.node("Gather", X, model.input([0], "index"), name="lookup"))
    session = open_session(place, model)
    session.enable_fallback()
    with pytest.raises(InvalidArgument, match=r'fastinfer: node "lookup".*out of range'):
        session.run(None, {"index": [2]})
    assert_close(session.run(None, {"index": [1]})[0], X[1:])
    assert session.get_providers()[0].startswith("Fastinfer")


def test_a_bound_output_of_the_wrong_shape_is_refused(place):
    session, buffer = open_session(place, layer()), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_output("y", "cpu", 0, np.float32, X.shape, buffer.ctypes.data)
    binding.bind_cpu_input("x", np.tile(X, (2, 1)))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    binding.bind_cpu_input("x", X)
    session.run_with_iobinding(binding)
    assert_close(buffer, oracle(layer())["y"])


def test_names_of_nodes_may_be_in_any_partition(place):
    model = parsed("""g (float[N, 3] x) => (float[N, 3] y) {
        [first] grown = Exp(x)
        shares = ai.onnx.ml.Normalizer<norm = "L1">(grown)
        y = Neg(shares)
    }""")
    assert len(agrees(place, model, {"x": X}, fp32_nodes=["f*t"])[0]) == 2
    with pytest.raises(InvalidArgument, match="prodcut"):
        open_session(place, layer(), fp32_nodes="prodcut")


# ---- Weights and memory ----


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_external_weights_beyond_two_gigabytes_are_not_copied(tmp_path):
    """Linked as in Hugging Face's cache. The file is sparse."""
    rows, last = (3 << 30) // 4096, np.arange(1024, dtype=np.float32)
    model = parsed("g (int64[1] at) => (float[1, 1024] y) { y = Gather(table, at) }")
    table = model.graph.initializer.add(name="table", data_type=1, dims=[rows, 1024])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="weights")
    for folder in "blobs", "snapshot":
        (tmp_path / folder).mkdir()
    onnx.save(model, tmp_path / "blobs/1")
    with open(tmp_path / "blobs/2", "wb") as file:
        file.seek((rows - 1) * last.nbytes)
        file.write(last.tobytes())
    (tmp_path / "snapshot/model.onnx").symlink_to("../blobs/1")
    (tmp_path / "snapshot/weights").symlink_to("../blobs/2")
    before = resident_bytes()
    session = open_session("cpu", tmp_path / "snapshot/model.onnx")
    assert resident_bytes() - before < 100 << 20
    assert_close(session.run(None, {"at": [rows - 1]})[0][0], last)


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("others", ctypes.c_size_t * 7),
        ("in_use", ctypes.c_size_t),
        ("rest", ctypes.c_size_t * 2),
    )


def test_a_thousand_sessions_leak_nothing():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    source, used = layer().proto().SerializeToString(), []
    for count in 50, 1000:
        with patched("cpu"):
            for _ in range(count):
                ort.InferenceSession(source, session_options()).run(None, {"x": X})
        gc.collect()
        used.append(mallinfo().in_use)
    assert used[1] - used[0] < 16 * 1000  # less than the smallest block for each


# ---- Engines ----


@pytest.mark.parametrize("is_embedded", [0, 1])
def test_a_compiled_model_holds_its_engines(place, tmp_path, is_embedded):
    model = layer()
    model.domains.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    shares = model.node("Normalizer", "y", domain="ai.onnx.ml")
    model.output(model.node("Neg", shares))
    (tmp_path / "made").mkdir()
    settings = session_options(
        context_enable=1,
        context_file_path=tmp_path / "made/model.onnx",
        context_embed_mode=is_embedded,
    )
    open_session(place, model, settings, min_shapes="x:1x3", max_shapes="x:4x3")
    moved = (tmp_path / "made").rename(tmp_path / "moved")
    assert len(list(moved.glob("*.engine"))) == (0 if is_embedded else 2)
    assert not onnx.load(moved / "model.onnx").graph.initializer
    session = open_session(place, moved / "model.onnx", precision=None)
    assert division(session) == ([["EPContext"]] * 2, ["Normalizer"])
    assert_close(outputs_of(session, model.feeds), oracle(model))


def test_an_engine_that_is_missing_or_wrong_or_elsewhere(place, tmp_path):
    path, engine = tmp_path / "model.onnx", tmp_path / "model_fastinfer_0.engine"
    open_session(place, layer(), session_options(context_enable=1, context_file_path=path))
    onnx.save(parsed("g (float[2] x) => (int64[1] y) { y = Shape(x) }"), engine)
    with pytest.raises(InvalidGraph, match='"y" in another type'):
        open_session(place, path)
    engine.unlink()
    with pytest.raises(Fail, match=engine.name):
        open_session(place, path)
    model = onnx.load(path)
    (name,) = [a for a in model.graph.node[0].attribute if a.name == "ep_cache_context"]
    name.s = b"../" + name.s
    onnx.save(model, path)
    with pytest.raises(InvalidGraph, match="must lie beside"):
        open_session(place, path)
