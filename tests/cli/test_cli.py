"""The command line's contract: files, JSON, exit statuses and messages."""

import io
import re
import subprocess

import numpy as np
import onnx
import pytest
from command_line import (
    CLASSIFIER,
    CONTROL_CHARACTER,
    MATRIX,
    ODD_NAME,
    complaint,
    oddly_named,
    read_json,
    succeed,
    unary,
)
from harness import BFLOAT16, CODES, ROOT, Model, assert_close, load_array, oracle, stage

FLOATS = [np.float16, np.float32, np.float64, BFLOAT16]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)] + [np.bool_]


def type_name(dtype):
    return np.dtype(dtype).name


@pytest.fixture
def run_arguments(tmp_path):
    """Stages a model, and gives the arguments that run it on the CPU into out/."""

    def arguments(model, inputs=None):
        staged = stage(model, inputs, tmp_path)
        return ["run", *staged, f"--outputDir={tmp_path / 'out'}", "--device=cpu"]

    return arguments


# ---- Usage ----


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "give a command"),
        ("walk MODEL", '"walk"'),
        ("bench", "needs a model"),
        ("bench MODEL other.onnx", '"other.onnx"'),
        ("bench MODEL --fp8", "--fp8"),
        ("bench MODEL --fp", "--fp"),
        ("bench MODEL --fp16=1", "--fp16 takes no value"),
        ("bench MODEL --fp16 --bf16", "not both"),
        ("bench MODEL --inputDir", "--inputDir needs a value"),
        ("bench MODEL --inputDir=", "--inputDir needs a value"),
        ("bench MODEL --arch=sm_90", "--arch is not a flag of bench"),
        *[(f"bench MODEL --device={text}", "--device") for text in ("gpu", "-1", "0x", "9" * 30)],
        *[(f"bench MODEL --duration={text}", "--duration") for text in ("1s", "-1", "nan", "inf")],
        ("run MODEL --inputDir=in", "--outputDir"),
        ("run MODEL --outputDir=out --device=cpu", "--inputDir"),
        ("bench MODEL --int8", "quantized"),
        ("bench MODEL --saveEngin=x", "did you mean --saveEngine?"),
        ("bench MODEL --useCudaGraph --noCudaGraph", "not both"),
        ("bench MODEL --percentile=101", "--percentile"),
        ("bench MODEL --device=cpu --shapes=1x3", "name and a colon"),
        ("bench MODEL --device=cpu --shapes=image:1xbig", "1xbig"),
        ("diff one.json", "two files"),
        ("inspect MODEL --arch=hopper", "hopper"),
    ],
)
def test_bad_usage(cpu, line, message):
    arguments = [CLASSIFIER if word == "MODEL" else word for word in line.split()]
    assert message in complaint(cpu, 2, *arguments)


def test_help_and_version(cpu):
    text = succeed(cpu, "--help").stdout
    assert max(map(len, text.splitlines())) <= 80
    pages = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("cli", "profiling"))
    assert set(re.findall(r"--[a-z]\w+", pages)) <= set(re.findall(r"--[a-z]\w+", text))
    assert re.fullmatch(r"fastinfer \d+\.\d+\.\d+\n", succeed(cpu, "--version").stdout)


# ---- run ----


def test_run_creates_the_folder_and_takes_flags_anywhere(device, tmp_path):
    model = Model()
    a, b = model.input(MATRIX, "a"), model.input(MATRIX[0], "b")
    model.output(model.node("Sub", a, b, name="difference"), model.node("Relu", a, name="relu"))
    path, inputs = stage(model, None, tmp_path)
    folder = tmp_path / "deep/down/out"
    where = "--device=cpu" if device.kind == "cpu" else "--device=0"
    process = succeed(device, where, "run", inputs, path, f"--outputDir={folder}/")
    assert device.wrapper or (process.stdout, process.stderr) == ("", "")
    outputs = {file.stem: np.load(file) for file in folder.iterdir()}
    assert outputs.keys() == {"difference", "relu"}
    assert_close(outputs, oracle(model))


def test_no_gpu_is_an_error_with_a_hint(cpu, run_arguments, tmp_path):
    arguments = run_arguments(unary(MATRIX))[:-1]
    message = complaint(cpu, 1, *arguments, CUDA_VISIBLE_DEVICES="")
    assert re.search("libcuda|GPU", message.splitlines()[0])
    assert "--device=cpu" in message
    assert not (tmp_path / "out").exists()


def test_auto_says_that_it_takes_the_cpu(cpu):
    arguments = ["profile", CLASSIFIER, "--device=auto", "--duration=0"]
    process = succeed(cpu, *arguments, CUDA_VISIBLE_DEVICES="")
    assert "no GPU" in process.stderr
    assert "CPU reference" in process.stdout and "stem/conv" in process.stdout


def test_verbose_logs_to_stderr(gpu, tmp_path):
    arguments = ["run", *stage(unary(MATRIX, "Relu"), None, tmp_path), f"--outputDir={tmp_path}"]
    process = succeed(gpu, *arguments, "--verbose", FASTINFER_CACHE_DIR=tmp_path / "cache")
    assert "compil" in process.stderr


@pytest.mark.parametrize(
    "contents",
    [None, b"", b"no model", CLASSIFIER.read_bytes()[:5000]],
    ids=["missing", "empty", "text", "truncated"],
)
def test_a_bad_model_file_is_named(cpu, tmp_path, contents):
    path = tmp_path / "broken.onnx"
    if contents is not None:
        path.write_bytes(contents)
    assert "broken.onnx" in complaint(cpu, 1, "inspect", path, "--arch=sm_90")


def test_an_unknown_operator_is_named_with_its_node(cpu):
    message = cpu.refusal(unary(MATRIX, "Frobnicate", name="the_node"))
    assert "Frobnicate" in message and "the_node" in message


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"other": MATRIX}, ["pixels.npy"]),
        ({"pixels": MATRIX.astype(np.float64)}, ['"pixels"', "float64", "float32"]),
        ({"pixels": MATRIX.T}, ['"pixels"', "3x2"]),
        ({"pixels": MATRIX[None]}, ['"pixels"']),
    ],
    ids=["missing", "type", "shape", "rank"],
)
def test_a_bad_input_is_named(cpu, inputs, words):
    message = cpu.refusal(unary(MATRIX, input_name="pixels"), inputs=inputs)
    assert all(word in message for word in words), message


# ---- .npy ----


def npy_bytes(array, version=(1, 0)):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


@pytest.mark.parametrize("dtype", CODES, ids=type_name)
def test_opaque_bytes_take_the_declared_type(cpu, dtype):
    array = np.abs(MATRIX).astype(dtype)
    assert_close(cpu.run(unary(array))["y"], array, rtol=0, atol=0)
    assert "the model takes float32" in cpu.refusal(unary(MATRIX), inputs={"x": array})


def with_header(header, data=MATRIX.tobytes()):  # noqa: B008 (bytes do not change)
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + data


def with_shape(shape):
    return with_header(f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}")


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=type_name)
def test_every_type_makes_the_round_trip(cpu, dtype):
    array = (MATRIX + 2).astype(dtype)
    assert_close(cpu.run(unary(array))["y"], array, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 0, 3), (1,) * 12], ids=str)
def test_scalars_and_empty_arrays(cpu, shape):
    array = np.full(shape, 7, np.float32)
    assert_close(cpu.run(unary(array))["y"], array)


@pytest.mark.parametrize(
    ("version", "order", "descr"),
    [(1, "F", "<f4"), (2, "C", ">f8"), (3, "F", ">i2"), (2, "F", "|u1"), (3, "C", "<i8")],
)
def test_npy_versions_and_orders(cpu, run_arguments, tmp_path, version, order, descr):
    stored = np.arange(24).reshape(2, 3, 4).astype(descr, order=order)
    native = stored.astype(stored.dtype.newbyteorder("="))
    arguments = run_arguments(unary(native))
    (tmp_path / "inputs/x.npy").write_bytes(npy_bytes(stored, (version, 0)))
    succeed(cpu, *arguments)
    assert_close(np.load(tmp_path / "out/y.npy"), native, rtol=0, atol=0)


def test_a_header_from_another_writer(cpu, run_arguments, tmp_path):
    arguments = run_arguments(unary(MATRIX))
    header = '{"shape":( 2 ,3, ),"fortran_order":False,"descr":"=f4"}'
    (tmp_path / "inputs/x.npy").write_bytes(with_header(header))
    succeed(cpu, *arguments)
    assert_close(np.load(tmp_path / "out/y.npy"), MATRIX)


BAD_NPY = {
    "empty": (b"", "no .npy file"),
    "zip": (b"PK\x03\x04" + bytes(100), "no .npy file"),
    "version": (b"\x93NUMPY\x04" + npy_bytes(MATRIX)[7:], "version 4"),
    "cut_length": (npy_bytes(MATRIX)[:9], "truncated"),
    "cut_header": (npy_bytes(MATRIX)[:40], "truncated"),
    "cut_data": (npy_bytes(MATRIX)[:-1], "truncated"),
    "extra_data": (npy_bytes(MATRIX) + b"\0", "too long"),
    "complex": (npy_bytes(MATRIX.astype(np.complex64)), "'<c8'"),
    "objects": (npy_bytes(np.array([None])), "'|O'"),
    "records": (npy_bytes(np.zeros(2, "f4,i4")), "records"),
    "no_shape": (with_header("{'descr': '<f4', 'fortran_order': False}"), "malformed"),
    "open_string": (with_header("{'descr"), "malformed"),
    "open_shape": (with_shape("(2, 3"), "malformed"),
    "no_comma": (with_shape("(2 3)"), "malformed"),
    "negative": (with_shape("(-2, -3)"), "malformed"),
    "vast_axis": (with_shape((10**30,)), "malformed"),
    "overflow": (with_shape((2**40, 2**40)), "too large"),
    "terabytes": (with_shape((2**40,)), "truncated"),
    "rank": (with_shape((1,) * 13), "axes"),
}


@pytest.mark.parametrize(("contents", "words"), BAD_NPY.values(), ids=BAD_NPY)
def test_a_bad_npy_file_is_named(cpu, run_arguments, tmp_path, contents, words):
    arguments = run_arguments(unary(MATRIX))
    (tmp_path / "inputs/x.npy").write_bytes(contents)
    message = complaint(cpu, 1, *arguments)
    assert "x.npy" in message and words in message


# ---- Names ----


def test_odd_names_become_plain_files(cpu, run_arguments, tmp_path):
    succeed(cpu, *run_arguments(unary(MATRIX, input_name="in:0 é", name="../a/b-1 猫😀")))
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".._a_b-1___.npy"]


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_two_names_may_not_share_a_file(cpu, side):
    model = Model()
    for name in ("a/b", "a:b"):
        x = model.input(MATRIX, name if side == "inputs" else "")
        model.output(model.node("Relu", x, name=name if side == "outputs" else ""))
    message = cpu.refusal(model)
    assert '"a/b"' in message and '"a:b"' in message and "a_b.npy" in message


@pytest.mark.parametrize("line", ["inspect --arch=sm_90", "profile --device=cpu --duration=0"])
def test_names_stay_text(cpu, tmp_path, line):
    report = tmp_path / "layers.json"
    model = stage(oddly_named("Relu"), None, tmp_path)
    process = succeed(cpu, *line.split(), *model, f"--exportLayerInfo={report}", COLUMNS=200)
    assert read_json(report)[0]["nodes"] == [ODD_NAME.decode(errors="replace")]
    assert r"%s%n\x1b[2J\x0a\x7f\x9b猫\xff" in process.stdout
    assert not CONTROL_CHARACTER.search(cpu.log)


def test_names_stay_text_in_errors(cpu):
    message = cpu.refusal(oddly_named("Frobnicate"), inputs={"x": MATRIX})
    assert "%s%n" in message and not CONTROL_CHARACTER.search(message)


# ---- Seeded inputs ----


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=type_name)
def test_seeded_inputs_are_small_and_repeat(cpu, tmp_path, dtype):
    [path] = stage(unary(np.zeros((4, 50), dtype)), {}, tmp_path)
    for folder in "ab":
        flags = ["--device=cpu", "--duration=0", f"--outputDir={tmp_path / folder}"]
        succeed(cpu, "bench", path, *flags)
    first, second = (load_array(tmp_path / folder / "y.npy").astype(float) for folder in "ab")
    np.testing.assert_array_equal(first, second)
    assert 0 <= first.min() < 0.1 and 0.9 < first.max() <= 1


def test_a_large_seeded_input_is_filled_to_its_end(cpu, tmp_path):
    [path] = stage(unary(np.zeros(150_000, np.float16)), {}, tmp_path)
    succeed(cpu, "bench", path, "--device=cpu", "--duration=0", f"--outputDir={tmp_path}")
    values = np.load(tmp_path / "y.npy")
    assert values.min() > 0 and len(np.unique(values[-1000:])) > 500


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ([], (1, 1)),
        (["--shapes=x:4x5"], (4, 5)),
        (["--shapes='x':4x5", "--optShapes=x:2x2"], (4, 5)),
        (["--minShapes=x:1x1", "--optShapes=*:2x7", "--maxShapes=x:9x9"], (2, 7)),
    ],
)
def test_varying_sizes_come_from_flags_or_are_one(cpu, tmp_path, flags, shape):
    [path] = stage(unary(MATRIX, shape=["batch", "width"]), {}, tmp_path)
    process = succeed(cpu, path, *flags, "--device=cpu", "--duration=0", f"--outputDir={tmp_path}")
    assert np.load(tmp_path / "y.npy").shape == shape
    assert ('taking the shape 1x1 for input "x"' in process.stderr) == (not flags)


def test_seeded_integers_are_valid_indices_and_lengths(device, tmp_path):
    model = Model()
    model.input(np.zeros((1, 9, 4), np.float32), "phone", [1, "frames", 4])
    lengths, speaker = model.input([9], "phone_lengths"), model.input([0] * 40, "speaker")
    model.output(model.node("Identity", lengths, name="lengths"))
    model.output(model.node("Gather", np.float32([7]), speaker, name="voice"))
    where = "--device=cpu" if device.kind == "cpu" else "--device=0"
    flags = ["--shapes=phone:1x33x4", "--duration=0", where, f"--outputDir={tmp_path}"]
    succeed(device, *stage(model, {}, tmp_path), *flags)
    assert np.load(tmp_path / "lengths.npy").tolist() == [33]
    assert np.load(tmp_path / "voice.npy").tolist() == [7] * 40


# ---- Failures to write ----


def test_an_export_may_not_replace_the_model(cpu, tmp_path):
    [path] = stage(unary(MATRIX), {}, tmp_path)
    assert "would overwrite the model" in complaint(cpu, 2, path, f"--saveEngine={path}")
    twice = f"--saveEngine={tmp_path}/new", f"--exportProfile={tmp_path}/./new"
    assert "would both write" in complaint(cpu, 2, path, *twice)


@pytest.mark.parametrize("flag", ["--saveEngine", "--exportSummary", "--exportProfile"])
def test_an_export_may_not_replace_the_weights(cpu, tmp_path, flag):
    model, path, weights = Model(), tmp_path / "model.onnx", tmp_path / "weights"
    model.output(model.node("Add", model.input(MATRIX), MATRIX))
    onnx.save(model.proto(), path, save_as_external_data=True, location="weights", size_threshold=0)
    (tmp_path / "link").symlink_to(weights)
    for target in weights, tmp_path / "link":
        message = complaint(cpu, 2, path, "--device=cpu", f"{flag}={target}")
        assert f"{flag} would overwrite the model's weights" in message
    assert weights.read_bytes() == MATRIX.tobytes()


@pytest.mark.parametrize("flag", ["--exportSummary", "--exportLayerInfo", "--outputDir"])
@pytest.mark.parametrize("path", ["/dev/full", "/dev/null/below"])
def test_a_failed_write_is_an_error(cpu, tmp_path, flag, path):
    arguments = ["bench", *stage(unary(MATRIX), None, tmp_path), "--device=cpu", "--duration=0"]
    assert path in complaint(cpu, 1, *arguments, f"{flag}={path}")


def test_a_full_disk_under_an_output_is_an_error(cpu, run_arguments, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/y.npy").symlink_to("/dev/full")
    assert "y.npy" in complaint(cpu, 1, *run_arguments(unary(MATRIX)))


def test_a_failed_write_to_stdout_is_an_error(cpu):
    with open("/dev/full", "w") as full:
        command = [cpu.program, "inspect", CLASSIFIER, "--arch=sm_90"]
        process = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert process.returncode == 1 and "standard output" in process.stderr
