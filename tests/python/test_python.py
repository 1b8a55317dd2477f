"""The Python package: here on the CPU reference, and through python_on_gpu.py on a GPU."""

import ctypes
import gc
import itertools
import pickle
import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fastinfer
import numpy as np
import onnx
import onnxruntime
import pytest
from command_line import MATRIX, loosely_declared, waiting_and_pinned, with_defaults
from decoders import Decoder
from fastinfer import _c, _elements, _tensors
from harness import ROOT, Model, assert_close, oracle, serialized
from held_state import fed_back_decoder
from onnx import TensorProto, helper
from pages import code_blocks, run_in_folder
from sanitized_python import run_tests_on

CLASSIFIER = ROOT / "examples/classifier.onnx"
IMAGE = {"image": np.random.default_rng(0).random((1, 3, 96, 96), np.float32)}
X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)


def on_cpu(model, **options):
    return fastinfer.InferenceSession(serialized(model), device="cpu", **options)


def unary(operator, x=X, shape=("rows", None), **attributes):
    model = Model(opset=23)
    model.output(model.node(operator, model.input(x, "x", shape), name="y", **attributes))
    return model


def sum_and_product():
    model = Model()
    x, y = model.input(X, "x", ["rows", 3]), model.input(X + 1, "y", ["rows", 3])
    model.output(model.node("Add", x, y, name="sum"), model.node("Mul", x, y, name="product"))
    return model


def test_on_a_gpu(gpu):
    run_tests_on(gpu, ROOT / "tests/python/python_on_gpu.py")


# ---- The declarations ----


def test_declarations_match_the_header():
    claims = [f"{name} == {value}" for name, value in vars(_c).items() if is_number(name, value)]
    claims += [f"FI_ERROR_{name.upper()} == {i}" for i, name in enumerate(_c.STATUSES) if i]
    header = (ROOT / "src/api.h").read_text()
    for name in filter(re.compile("fi_").match, vars(_c)):
        struct = getattr(_c, name)
        claims.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        for field, field_type in struct._fields_:
            member, is_real = f"(({name} *)0)->{field}", int(field_type is ctypes.c_double)
            claims.append(f"offsetof({name}, {field}) == {getattr(struct, field).offset}")
            claims.append(f"sizeof {member} == {ctypes.sizeof(field_type)}")
            claims.append(f"_Generic({member}, double: 1, default: 0) == {is_real}")
    source = header + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    command = ["cc", "-fsyntax-only", "-xc", "-"]
    assert subprocess.run(command, input=source, capture_output=True, text=True).stderr == ""
    assert f'FI_VERSION "{fastinfer.__version__}"' in header
    assert len(_c.STATUSES) == len(set(re.findall(r"FI_ERROR_\w+", header))) + 1
    types = re.search(r"enum fi_type \{(.*?)\}", header, re.S)[1]
    assert [0, *_elements.ELEMENTS] == [int(code) for code in re.findall(r"= (\d+)", types)]


def test_tensors_as_bytes_match_the_declaration():
    views = [((7, 1, (2, 1 << 40)), 1 << 63, None), ((1, 0, tuple(range(12))), 16, None)]
    tensors = _tensors.tensors_of(views)
    for tensor, (form, address, _) in zip(tensors, views, strict=True):
        assert (tensor.type, tensor.memory, tuple(tensor.shape[: tensor.rank])) == form
        assert (tensor.data, tensor.capacity, tensor.loan) == (address, 0, None)
    assert _tensors.forms_of(tensors) == [view[0] for view in views]


def is_number(name, value):
    return name.startswith("FI_") and isinstance(value, int)


@pytest.mark.parametrize("element", _elements.ELEMENTS)
def test_every_type_passes_through(element):
    x = np.array([[0, 1], [1, 1]]).astype(helper.tensor_dtype_to_np_dtype(element))
    session = on_cpu(unary("Transpose", x))
    assert session.get_inputs()[0].type == f"tensor({TensorProto.DataType.Name(element).lower()})"
    for _ in range(2):
        assert_close(session.run(None, {"x": x})[0], x.T, 0, 0)


# ---- As ONNX Runtime ----


def ordinary_program(ort):
    ort.set_default_logger_severity(3)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(CLASSIFIER, options, providers=["CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    names = [output.name for output in session.get_outputs()]
    return session.run(output_names=names, input_feed=IMAGE, run_options=ort.RunOptions())[0]


def test_ordinary_program():
    assert_close(ordinary_program(fastinfer), ordinary_program(onnxruntime))


def test_inputs_and_outputs_are_described_alike():
    model = sum_and_product()
    model.output(model.node("Not", model.input(np.array([[True]]), "unnamed", [None, 1])))
    model.output(model.node("Neg", model.input(np.int64(1), "scalar")))

    def described(session):
        return [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()]

    assert described(on_cpu(model)) == described(onnxruntime.InferenceSession(serialized(model)))


def test_metadata_is_described_alike(tmp_path):
    model = unary("Neg").proto()
    model.producer_name, model.model_version = "écrivain", 2**40
    helper.set_model_props(model, {"names": "{0: '猫'}", "empty": "", "odd": "a\0b"})
    on_cpu(model).save_engine(tmp_path / "engine")
    expected = onnxruntime.InferenceSession(serialized(model)).get_modelmeta()
    for source in model, tmp_path / "engine":
        described = vars(on_cpu(source).get_modelmeta())
        assert described == {name: getattr(expected, name) for name in described}
        assert len(described["custom_metadata_map"]) == 3


@pytest.mark.parametrize(
    ("providers", "options", "settings"),
    [
        ([], [], (0, None)),
        (["CPUExecutionProvider"], [], ("cpu", None)),
        (["CPUExecutionProvider", "CUDAExecutionProvider"], [], (0, None)),
        (["CoreMLExecutionProvider", "CPUExecutionProvider"], [], (0, None)),
        (["CUDAExecutionProvider"], [{"use_tf32": "1"}], (0, "default")),
        (["CUDAExecutionProvider"], [{"device_id": "2", "use_tf32": 0}], (2, "exact")),
        ([("TensorrtExecutionProvider", {"trt_fp16_enable": True})], [], (0, "fp16")),
        ([("TensorrtExecutionProvider", {"trt_fp16_enable": "0"})], [], (0, "default")),
    ],
)
def test_providers(providers, options, settings):
    assert fastinfer._onnxruntime.settings_of(providers, options) == settings


def test_missing_gpu_is_no_reason_to_use_the_cpu():
    providers = [("CUDAExecutionProvider", {"device_id": 99}), "CPUExecutionProvider"]
    with pytest.raises(fastinfer.Error) as caught:
        fastinfer.InferenceSession(CLASSIFIER, providers=providers)
    assert caught.value.status == "no_gpu"
    assert fastinfer.InferenceSession(CLASSIFIER, providers=providers, device="cpu").run([], IMAGE)


def test_providers_that_cannot_be_set_change_nothing():
    session = fastinfer.InferenceSession(serialized(unary("Neg")), None, ["CPUExecutionProvider"])
    with pytest.raises(fastinfer.Error) as caught:
        session.set_providers(["CUDAExecutionProvider"], [{"device_id": 99}])
    assert caught.value.status == "no_gpu" and session.get_providers() == ["CPUExecutionProvider"]
    assert_close(session.run(None, {"x": X})[0], -X)


@pytest.mark.parametrize(("saved", "number"), [("default", 0), ("bf16", _c.FI_PRECISION_BF16)])
def test_setting_providers_forgets_the_precision_of_earlier_ones(tmp_path, saved, number):
    on_cpu(unary("Neg"), precision=saved).save_engine(tmp_path / "engine")
    session = on_cpu(tmp_path / "engine")
    session.set_providers([("TensorrtExecutionProvider", {"trt_fp16_enable": True})])
    assert session._model.precision == _c.FI_PRECISION_FP16
    session.set_providers(["CUDAExecutionProvider"])
    assert session._model.precision == number


def test_setting_providers_keeps_the_keywords():
    session = on_cpu(unary("RandomUniformLike"), seed=7)
    [first] = session.run(None, {"x": X})
    session.set_providers([("CUDAExecutionProvider", {"device_id": 99})])
    assert_close(session.run(None, {"x": X})[0], first, 0, 0)


FP16 = [("TensorrtExecutionProvider", {"trt_fp16_enable": True})]


@pytest.mark.parametrize(
    ("source", "providers"),
    [(CLASSIFIER, []), (CLASSIFIER.read_bytes(), FP16)],
    ids=["same", "bytes"],
)
def test_setting_providers_needs_no_temporary_folder(tmp_path, monkeypatch, source, providers):
    session = fastinfer.InferenceSession(source, device="cpu")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    session.set_providers(providers)
    assert (session._model.precision == _c.FI_PRECISION_FP16) == bool(providers)
    assert_close(session.run(None, IMAGE)[0], oracle(CLASSIFIER, IMAGE)["logits"])


@pytest.mark.parametrize("providers", [[], FP16], ids=["same", "other"])
@pytest.mark.parametrize("is_bytes", [False, True])
@pytest.mark.parametrize("is_external", [False, True])
def test_setting_providers_keeps_the_weights(
    tmp_path, monkeypatch, is_external, is_bytes, providers
):
    model, path = Model(), tmp_path / "model.onnx"
    model.output(model.node("Add", model.input(X, "x"), X))
    monkeypatch.chdir(tmp_path)
    onnx.save(model.proto(), path, save_as_external_data=is_external, size_threshold=0)
    source, folder = (path.read_bytes(), ".") if is_bytes else (path.name, None)
    session = fastinfer.InferenceSession(source, device="cpu", data_dir=folder)
    model.initializers[0].raw_data = (5 * X).tobytes()
    for path in tmp_path.iterdir():
        path.write_bytes(serialized(model))
    monkeypatch.chdir(ROOT)
    session.set_providers(providers)
    assert_close(session.run(None, {"x": X})[0], 2 * X)


# ---- Runs ----


@pytest.mark.parametrize("names", [None, [], ["product"], ["product", "sum", "product"]])
def test_outputs_are_chosen_by_name(names):
    model = sum_and_product()
    session = on_cpu(model)
    for factor in 1, 2, 3:
        feed = {name: factor * x for name, x in reversed(model.feeds.items())}
        outputs, expected = session.run(names, feed), oracle(model, feed)
        np.testing.assert_array_equal(outputs, [expected[name] for name in names or expected])
        assert not any(np.shares_memory(*pair) for pair in itertools.combinations(outputs, 2))


def test_output_that_the_model_lists_twice_or_only_passes_on():
    model = unary("Neg")
    model.outputs += ["y", "x"]
    session = on_cpu(model)
    for x in X, 2 * X, 3 * X:
        np.testing.assert_array_equal(session.run(None, {"x": x}), [-x, -x, x])
        np.testing.assert_array_equal(session.run(["x", "y", "x"], {"x": x}), [x, -x, x])


def test_outputs_outlive_later_runs_and_the_session():
    session = on_cpu(unary("Neg"))
    inputs = [np.full((rows, 3), i, np.float32) for i, rows in enumerate([2, 2, 2, 0, 0, 900, 2])]
    outputs = [session.run(None, {"x": x})[0] for x in inputs]
    del session
    for x, y in zip(inputs, outputs, strict=True):
        assert y.flags.owndata and y.flags.writeable
        assert_close(y, -x)


@pytest.mark.parametrize("counts", [[3, 3, 1, 3], [1, 1, 3, 0], [0, 0, 2]])
def test_shapes_that_depend_on_values(counts):
    session = on_cpu(unary("NonZero"))
    for count in counts:
        x = np.float32([np.arange(4) < count])
        assert_close(session.run(None, {"x": x})[0], np.array(x.nonzero()))


class OnlyDLPack:
    __dlpack__, __dlpack_device__ = X.T.__dlpack__, X.T.__dlpack_device__


@pytest.mark.parametrize(
    ("given", "dense"),
    [
        (X.T, X.T),
        (X[::-1, ::2], X[::-1, ::2]),
        (np.broadcast_to(X[0], (2, 3)), X[[0, 0]]),
        (np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(2, 3), X),
        (X.tolist(), X),
        (OnlyDLPack(), X.T),
    ],
    ids=["transposed", "strided", "broadcast", "misaligned", "list", "dlpack"],
)
def test_inputs_in_any_layout(given, dense):
    assert_close(on_cpu(unary("Neg")).run(None, {"x": given})[0], -dense)


def test_list_for_a_scalar_and_an_output_of_another_type():
    session = on_cpu(loosely_declared())
    for x in [2], [3], np.float32([2]), np.float32(2):
        y, weight = session.run(None, {"x": x})
        assert_close(y, -np.float32(x))
        assert_close(weight, np.float64(MATRIX) / 3, 0, 0)


def test_optional_inputs():
    model = with_defaults()
    session, reference = on_cpu(model), onnxruntime.InferenceSession(serialized(model))
    for method in "get_inputs", "get_overridable_initializers":
        ours, theirs = (getattr(each, method)() for each in (session, reference))
        assert [(x.name, x.type, x.shape) for x in ours] == [
            (x.name, x.type, x.shape) for x in theirs
        ]
    scale, bias = {"scale": np.float32([5])}, {"bias": X[1]}
    for given in [{}, bias, scale, bias | scale, {"scale": [1, 2, 3]}] * 2:
        expected = np.float32(X * given.get("scale", 2) + given.get("bias", 1))
        assert_close(session.run(None, given | {"x": X})[0], expected)
    session.prepare({"x": X, "bias": (3,)})
    assert session.profile({"x": X} | bias, seconds=0).launches
    for feed in bias, {"x": X, "basis": X}:
        with pytest.raises(ValueError, match=r"\['x'\] and optionally \['scale', 'bias'\], not"):
            session.run(None, feed)
    with pytest.raises(fastinfer.Error, match=r'"bias".*float64'):
        session.run(None, {"x": X, "bias": np.ones(3)})


def test_scalars_keep_their_rank():
    session = on_cpu(unary("Neg", np.int64(0), shape=[]))
    for x in np.int64(3), np.array(3), 3:
        assert_close(session.run(None, {"x": x})[0], np.array(-3))


def test_seed():
    def draws(seed):
        session = on_cpu(unary("RandomUniformLike"), seed=seed)
        return [session.run(None, {"x": X})[0].tolist() for _ in range(2)]

    assert draws(1) == draws(1) != draws(2)
    assert draws(1)[0] != draws(1)[1]


def test_each_context_draws_its_own_numbers():
    session = on_cpu(unary("RandomUniformLike"))
    (first,) = session.run(None, {"x": X})
    session.trim()
    assert not np.array_equal(session.run(None, {"x": X})[0], first)


def test_profile():
    profile = on_cpu(sum_and_product()).profile(sum_and_product().feeds, seconds=0.01)
    assert [(launch.name, launch.nodes) for launch in profile.launches] == [
        ("Add", ["sum"]),
        ("Mul", ["product"]),
    ]
    assert profile.device == "CPU reference" and profile.median_ms > 0
    assert sum(launch.share for launch in profile.launches) == pytest.approx(1)


def test_profile_names_waits_and_pins():
    profile = on_cpu(waiting_and_pinned()).profile(waiting_and_pinned().feeds, seconds=0)
    assert profile.waits == [fastinfer.Wait(node="count", tensors=["total"], calls=1)]
    assert profile.pinned_nodes == ["early", "late", "counted"]


def test_bytes_are_kept_and_may_name_external_weights(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load(CLASSIFIER), path, save_as_external_data=True)
    session = fastinfer.InferenceSession(path.read_bytes(), device="cpu", data_dir=tmp_path)
    _litter = [bytes([0xFF]) * path.stat().st_size for _ in range(10)]
    assert_close(session.run(None, IMAGE)[0], oracle(CLASSIFIER, IMAGE)["logits"])


def test_file_may_be_written_again_under_a_session(tmp_path):
    path, sessions = tmp_path / "model.onnx", {}
    for factor in 2, 3:
        model = Model()
        model.output(model.node("Mul", model.input(X, "x"), np.full((999, 2, 3), factor, "f")))
        path.write_bytes(serialized(model))
        sessions[factor] = fastinfer.InferenceSession(path, device="cpu")
    for factor, session in sessions.items():
        assert_close(session.run(None, {"x": X})[0][-1], factor * X)


def test_path_finds_external_weights_and_is_named_in_errors(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load(CLASSIFIER), path, save_as_external_data=True)
    session = fastinfer.InferenceSession(path, device="cpu")
    assert_close(session.run(None, IMAGE)[0], oracle(CLASSIFIER, IMAGE)["logits"])
    with pytest.raises(fastinfer.Error, match=r"README\.md: "):
        fastinfer.InferenceSession(ROOT / "README.md", device="cpu")


def test_session_in_a_cycle_frees_its_contexts_before_its_model(monkeypatch):
    freed = []
    monkeypatch.setattr(_c, "model_free", lambda _: freed.append("model"))
    monkeypatch.setattr(_c, "context_free", lambda _: freed.append("context"))
    session = on_cpu(unary("Neg"))
    session.run(None, {"x": X})
    session.itself = session
    del session
    gc.collect()
    assert freed == ["context", "model"]


def test_code_in_the_docs(tmp_path, monkeypatch):
    """With the CPU in place of the GPU. test_python_tensors.py runs what needs PyTorch."""
    monkeypatch.setattr(fastinfer._session, "_device_number", lambda _: _c.FI_DEVICE_CPU)
    blocks = [x for x in code_blocks("python.md", "python") if "torch" not in x]
    assert run_in_folder(blocks, tmp_path)["logits"].shape == (1, 10)


# ---- Threads ----


def test_threads_share_a_session():
    session = on_cpu(unary("Neg"))
    inputs = [np.full((1 + i % 3, 20_000), i, np.float32) for i in range(60)]
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(lambda x: session.run(None, {"x": x})[0], inputs)
    assert all(np.array_equal(y, -x) for x, y in zip(inputs, outputs, strict=True))


def test_a_run_releases_the_gil():
    session, ticks = on_cpu(CLASSIFIER), 0
    worker = threading.Thread(target=session.run, args=(None, IMAGE))
    worker.start()
    while worker.is_alive():
        ticks += 1
        time.sleep(1e-4)
    assert ticks > 20


# ---- Errors ----


@pytest.mark.parametrize(
    ("names", "feed", "kind", "message"),
    [
        (None, {}, ValueError, r"inputs are \['x'\], not \[\]"),
        (None, {"x": X, "z": X}, ValueError, r"not \['x', 'z'\]"),
        (["z"], {"x": X}, ValueError, r"outputs are \['y'\], not \['z'\]"),
        ("sum", {"x": X}, TypeError, r"must be a list, such as \['sum'\]"),
        (None, {"x": X.astype(np.float64)}, fastinfer.Error, 'input "x".*float64'),
        (None, {"x": X.astype(">f4")}, TypeError, "no type like >f4"),
        (None, {"x": None}, TypeError, "no type like object"),
        (None, {"x": X[0]}, fastinfer.Error, 'input "x"'),
        (None, {"x": np.ones([1] * 30, np.float32)}, fastinfer.Error, 'input "x"'),
    ],
)
def test_bad_call_leaves_the_session_usable(names, feed, kind, message):
    session = on_cpu(unary("Neg"))
    with pytest.raises(kind, match=message):
        session.run(names, feed)
    assert_close(session.run(None, {"x": X})[0], -X)


@pytest.mark.parametrize(
    ("source", "options", "kind", "message"),
    [
        ("missing.onnx", {}, fastinfer.Error, "missing.onnx: No such file"),
        (f"{CLASSIFIER}\0", {}, ValueError, "null character"),
        (CLASSIFIER, {"device": -1}, ValueError, "not -1"),
        (CLASSIFIER, {"device": "tpu"}, ValueError, "not 'tpu'"),
        (CLASSIFIER, {"memory_limit": -1}, ValueError, "not -1"),
        (CLASSIFIER, {"memory_limit": 0.5}, ValueError, "number of bytes.*not 0.5"),
        (CLASSIFIER, {"precision": "int8"}, ValueError, "fp16.*not 'int8'"),
        (CLASSIFIER, {"precison": "fp16"}, TypeError, "precison"),
        (CLASSIFIER, {"providers": "CPUExecutionProvider"}, TypeError, "must be a list"),
        (CLASSIFIER, {"provider_options": {"device_id": 1}}, TypeError, "must be a list"),
    ],
)
def test_bad_session(source, options, kind, message):
    with pytest.raises(kind, match=message):
        fastinfer.InferenceSession(source, **{"device": "cpu", **options})


@pytest.mark.parametrize("misplaced", ["cpu", 1, ["CPUExecutionProvider"]])
def test_device_in_the_place_of_the_session_options(misplaced):
    with pytest.raises(TypeError, match="use device= or providers="):
        fastinfer.InferenceSession(CLASSIFIER, misplaced)


def test_error_crosses_processes():
    with pytest.raises(fastinfer.Error) as caught:
        on_cpu(b"not a model")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.status, str(copy)) == ("model", str(caught.value))


def test_the_token_loop_in_the_docs(tmp_path):
    decoder = Decoder()
    (tmp_path / "model.onnx").write_bytes(decoder.bytes())
    (block,) = code_blocks("state.md", "python")
    tokens = run_in_folder([block.replace("state=", 'device="cpu", state=')], tmp_path)["tokens"]
    feed = decoder.feed(np.ones((1, len(tokens))), len(tokens)) | {"input_ids": np.int64([tokens])}
    [logits] = fed_back_decoder(decoder).run(None, feed)
    assert tokens[3:] == list(logits[0, 2:-1].argmax(-1)) and len(tokens) == 23
