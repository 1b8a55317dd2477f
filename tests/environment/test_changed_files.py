"""A model keeps the weights that it loaded, whatever happens to its files.

Files are made large by a hole at their end, which costs neither disk nor time.
"""

import os
import re
import resource
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import Model, assert_close, assert_l2, made
from onnx.external_data_helper import set_external_data

FILE_ERROR = 2
TF32, FP16 = 0, 2
WIDTH = 256
SMALL, COPIED_AT_FIRST, NEVER_COPIED = 0, 300 << 20, 3 << 30


def noise(*shape):
    return np.random.default_rng(shape).uniform(-0.5, 0.5, shape).astype(np.float32)


MATRIX, BIAS = noise(WIDTH, WIDTH), noise(WIDTH)


def features(rows, width=WIDTH):
    return ((np.arange(rows * width, dtype=np.float32) % 7 + 1) / 8).reshape(rows, width)


def start_model():
    model = Model()
    return model, model.input(features(1), "x", ["rows", WIDTH])


def layer():
    model, x = start_model()
    model.output(model.node("Add", model.node("MatMul", x, MATRIX), BIAS))
    return model


def export(model, folder, size=SMALL, location=lambda tensor: "weights.bin"):
    """Stores every initializer outside the model, at odd offsets. The last file gets the size."""
    proto = model.proto()
    for tensor in proto.graph.initializer:
        with open(folder / location(tensor), "ab") as file:
            file.write(b"pad")
            set_external_data(tensor, location(tensor), file.tell(), len(tensor.raw_data))
            file.write(tensor.raw_data)
            tensor.ClearField("raw_data")
    if size:
        os.truncate(file.name, size)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


class FileError(Exception):
    pass


class Session:
    """A process of file_calls.c."""

    def __init__(self, device, path, precision=TF32, descriptors=None):
        limits = resource.RLIMIT_NOFILE, (descriptors, descriptors)
        self.result = path.parent / "result"
        options = -1 if device.kind == "cpu" else 0, precision, int(device.kind != "idle")
        self.process = subprocess.Popen(
            [made("build/file_calls"), path, *map(str, options)],
            env=os.environ | device.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            preexec_fn=descriptors and (lambda: resource.setrlimit(*limits)),
        )
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.communicate()
        assert self.process.returncode == 0

    def wait(self):
        status, _, message = self.process.stdout.readline().partition(" ")
        if status == str(FILE_ERROR):
            raise FileError(message)
        assert status == "0", message

    def command(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        self.wait()

    def run(self, rows):
        self.command("run", rows, self.result)
        return np.fromfile(self.result, np.float32).reshape(rows, -1)

    def check(self, rows):
        assert_l2(self.run(rows), features(rows) @ MATRIX + BIAS, 2e-3)

    def save(self, path):
        self.command("save", 0, path)

    def resident_mib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) >> 10


@pytest.fixture(params=["cpu", "emulator"])
def device(request):
    return request.getfixturevalue(request.param)


# ---- What may happen to a file ----


def patch(path, change, at=0, size=1 << 20):
    with open(path, "r+b") as file:
        old = os.pread(file.fileno(), size, at)
        os.pwrite(file.fileno(), change(old), at)


def overwrite(path):
    patch(path, lambda old: old[::-1])


def overwrite_and_restore_time(path):
    status = path.stat()
    overwrite(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate(path):
    os.truncate(path, 0)


def delete(path):
    path.unlink()


def rename_over(path):
    path.with_suffix(".new").write_bytes(b"other")
    path.with_suffix(".new").replace(path)


def link_and_change_mode(path):
    os.link(path, path.with_suffix(".link"))
    path.chmod(0o400)


def write_the_same(path):
    patch(path, lambda old: old)


HARMFUL = [overwrite, overwrite_and_restore_time, truncate]
HARMLESS = [delete, rename_over, link_and_change_mode, write_the_same]


def changed(name):
    return pytest.raises(FileError, match=f'{name}" has changed since the model was loaded')


# ---- Ordinary models ----


@pytest.mark.parametrize("change", [overwrite, truncate])
@pytest.mark.parametrize("form", ["one file", "external", "engine"])
def test_ordinary_model_outlives_its_files(device, cpu, tmp_path, form, change):
    path = export(layer(), tmp_path)
    if form == "one file":
        onnx.save(layer().proto(), path)
    if form == "engine":
        with Session(device, path) as builder:
            builder.check(2)
            builder.save(path)
    with Session(device, path) as session:
        change(path)
        change(tmp_path / "weights.bin")
        session.check(2)
        session.check(40)
        session.save(path)
    with Session(cpu, path) as saved:
        saved.check(3)


# ---- Large models ----


@pytest.mark.parametrize("change", HARMFUL)
def test_copy_lasts_until_the_first_run(device, tmp_path, change):
    with Session(device, export(layer(), tmp_path, COPIED_AT_FIRST)) as session:
        change(tmp_path / "weights.bin")
        session.check(2)


@pytest.mark.parametrize("change", HARMFUL)
def test_change_to_a_file_too_large_to_copy_is_an_error(device, tmp_path, change):
    with Session(device, export(layer(), tmp_path, NEVER_COPIED)) as session:
        change(tmp_path / "weights.bin")
        with changed("weights.bin"):
            session.run(2)
        with changed("weights.bin"):
            session.save(tmp_path / "model.onnx")
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "weights.bin"}


@pytest.mark.parametrize("change", HARMLESS)
def test_large_model_needs_only_the_bytes(device, tmp_path, change):
    with Session(device, export(layer(), tmp_path, NEVER_COPIED)) as session:
        truncate(tmp_path / "model.onnx")
        change(tmp_path / "weights.bin")
        session.check(2)


def test_every_bit_counts_and_may_be_put_back(emulator, tmp_path):
    random, weights = np.random.default_rng(0), tmp_path / "weights.bin"
    with Session(emulator, export(layer(), tmp_path, NEVER_COPIED)) as session:
        for at in [3, *random.integers(3, 4 << 16, 20)]:
            bit = 1 << random.integers(8)
            patch(weights, lambda old, bit=bit: bytes([old[0] ^ bit]), at, 1)
            with changed("weights.bin"):
                session.run(2)
            patch(weights, lambda old, bit=bit: bytes([old[0] ^ bit]), at, 1)
        session.check(2)


@pytest.mark.parametrize(
    "size, first, later", [(COPIED_AT_FIRST, 1, [300, 17]), (NEVER_COPIED, 300, [1, 17])]
)
def test_warm_session_serves_new_shapes(emulator, tmp_path, size, first, later):
    with Session(emulator, export(layer(), tmp_path, size)) as session:
        session.check(first)
        overwrite(tmp_path / "weights.bin")
        for rows in [first, *later]:
            session.check(rows)


def many_kinds_of_layer():
    model, x = start_model()
    queries, keys, values = (model.node("MatMul", x, MATRIX + i) for i in range(3))
    scores = model.node("MatMul", queries, model.node("Transpose", keys))
    x = model.node("MatMul", model.node("Softmax", scores), values)
    x = model.node("Gemm", x, noise(1024, WIDTH), noise(1024), transB=1)
    x = model.node(
        "Conv", model.node("Reshape", x, [1, 64, -1, 8]), noise(128, 64, 3, 3), pads=[1] * 4
    )
    x = model.node("BatchNormalization", x, *[noise(128) + 1] * 4)
    x = model.node(
        "Conv", model.node("Relu", x), noise(128, 128, 3, 3), strides=[2, 2], pads=[1] * 4
    )
    x = model.node("ConvTranspose", x, noise(128, 64, 4, 4), strides=[2, 2], pads=[1] * 4)
    model.output(model.node("GlobalMaxPool", model.node("Conv", x, noise(1024, 64, 1, 1))))
    return model


@pytest.mark.parametrize("precision, first", [(FP16, 3), (TF32, 2000)])
def test_tuned_layers_keep_to_the_weights_on_the_gpu(idle, tmp_path, precision, first):
    path = export(many_kinds_of_layer(), tmp_path, NEVER_COPIED)
    with Session(idle, path, precision) as session:
        session.command("run", first, os.devnull)
        truncate(tmp_path / "weights.bin")
        for rows in 2, 64, 4096:
            session.command("run", rows, os.devnull)


def test_weight_that_never_reached_the_gpu_is_an_error(emulator, tmp_path):
    model, x = start_model()
    helper, is_tall = onnx.helper, model.node("Greater", model.node("Size", x), np.int64(WIDTH))
    branches = {
        f"{name}_branch": helper.make_graph(
            [helper.make_node("MatMul", [x, model.constant(matrix)], [name])],
            name,
            [],
            [helper.make_empty_tensor_value_info(name)],
        )
        for name, matrix in [("else", MATRIX), ("then", -MATRIX)]
    }
    model.output(model.node("Add", model.node("If", is_tall, **branches), BIAS))
    with Session(emulator, export(model, tmp_path, COPIED_AT_FIRST)) as session:
        session.check(1)
        overwrite(tmp_path / "weights.bin")
        with changed("weights.bin"):
            session.run(2)
        session.check(1)


def test_planning_reads_long_constants_as_they_were(device, tmp_path):
    """The sizes of a Split, and a scalar that is picked from a table."""
    model, x = start_model()
    table, sizes = np.arange(40000) % 251, np.int64([100, WIDTH - 100] + [0] * 20000)
    scale = model.node("Cast", model.node("Gather", table, np.int64(30000)), to=1)
    pieces = model.node("Split", x, sizes, axis=1, outputs=len(sizes))
    model.output(model.node("Mul", pieces[0], scale))
    with Session(device, export(model, tmp_path, NEVER_COPIED)) as session:
        assert_close(session.run(2), features(2)[:, :100] * np.float32(table[30000]))
        truncate(tmp_path / "weights.bin")
        assert_close(session.run(3), features(3)[:, :100] * np.float32(table[30000]))


def test_long_weight_that_is_written_twice(cpu, tmp_path):
    model = layer()
    model.initializers.append(model.initializers[0])
    with Session(cpu, export(model, tmp_path, NEVER_COPIED)) as session:
        session.check(2)


def test_large_model_is_saved_over_its_own_file(emulator, tmp_path):
    engine = tmp_path / "weights.bin"
    with Session(emulator, export(layer(), tmp_path, (256 << 20) + 5)) as session:
        session.check(2)
        session.save(engine)
        session.check(300)
    with Session(emulator, engine) as saved:
        saved.check(2)
    engine.unlink()


def test_host_memory_is_given_back(idle, tmp_path):
    model, x = start_model()
    model.output(model.node("MatMul", x, "wide"))
    proto, path, columns = model.proto(), tmp_path / "model.onnx", 260 << 10
    wide = proto.graph.initializer.add(name="wide", data_type=1, dims=[WIDTH, columns])
    wide.raw_data = bytes(4 * WIDTH * columns)
    path.write_bytes(proto.SerializeToString())
    with Session(idle, path) as session:
        loaded = session.resident_mib()
        session.command("run", 1, os.devnull)
        assert session.resident_mib() < 100 and loaded > 260
    path.unlink()


def test_more_files_than_descriptors(cpu, tmp_path):
    model, x = start_model()
    terms = [model.node("Slice", noise(70, WIDTH) + i, [i % 70], [i % 70 + 1]) for i in range(100)]
    model.output(model.node("Sum", x, *terms))
    path = export(model, tmp_path, location=lambda tensor: tensor.name)
    os.truncate(tmp_path / "constant0", NEVER_COPIED)
    expected = features(2) + sum(noise(70, WIDTH)[i % 70] + i for i in range(100))
    with Session(cpu, path, descriptors=32) as session:
        assert_close(session.run(2), expected)
