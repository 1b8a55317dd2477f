"""Bad input gets a quick error that names the cause, and leaks nothing.

Each case goes through `run` and `inspect`, with the plain program in 2 GB of address space and 10 s
of processor time, and then with the sanitized one.
"""

import os
from pathlib import Path

import numpy as np
import pytest
from cli.test_cli import npy_bytes, with_shape
from command_line import CLASSIFIER, MATRIX, complaint, unary
from decoder.test_onnx_mini import field, nested_sequences
from harness import BUILD, Device, serialized
from onnx import TensorProto, numpy_helper
from operators.test_control import chain_of_functions, function, parsed
from runtime.test_engines import VERSION_1

CAPPED = ["prlimit", f"--as={2 * 10**9}", "--cpu=10", "timeout", "60"]
VAST, PRIME = 2**40, 2**40 + 15


def graph(nodes, constants="", functions=""):
    """From x to y, in ONNX's text syntax."""
    return parsed(f"g (float[3] x) => (float[] y) <{constants}> {{ {nodes} }} {functions}", 21)


def with_weight(**fields):
    model = graph("y = Add(x, w)")
    weight = {"name": "w", "data_type": TensorProto.FLOAT, "dims": [3]} | fields
    model.graph.initializer.append(TensorProto(**weight))
    return model


def stored_in(location, **entries):
    entries = [{"key": key, "value": x} for key, x in {"location": location, **entries}.items()]
    return with_weight(data_location=TensorProto.EXTERNAL, external_data=entries)


def nested_branches(depth):
    """Written by hand, since the protobuf library has a limit of its own."""
    body = b""
    for _ in range(depth):
        body = field(1, field(4, b"If") + field(5, field(1, b"then_branch") + field(6, body)))
    return field(7, body)


def reshaped_by(nodes, constants):
    """The nodes make a float `total`, which has to be known while planning."""
    ending = "n = Cast<to = 7>(total) target = Reshape(n, one) y = Reshape(x, target)"
    return graph(f"{nodes} {ending}", f"int64[1] one = {{1}}, {constants}")


def unrolled_layers(count):
    layers = " ".join(
        f"all{i} = RNN<hidden_size = 1, clip = 1.0>(t{i}, w, w) t{i + 1} = Reshape(all{i}, steps)"
        for i in range(count)
    )
    constants = "int64[3] steps = {65536, 1, 1}, float[1, 1, 1] w = {1}"
    start = "sum = ReduceSum(x) t0 = Expand(sum, steps)"
    return graph(f"{start} {layers} y = Identity(t{count})", constants)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :]


BAD_MODELS = {
    # Files that are no model
    "empty": (b"", "the file is empty"),
    "text": (b"no model", "not ONNX"),
    "lfs_pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "web_page": (b"\n<!DOCTYPE html>\n<html></html>", "HTML or XML page"),
    "checkpoint": (b"PK\3\4" + bytes(100), "PyTorch checkpoint"),
    "zeros": (bytes(4096), "not ONNX"),
    "truncated": (CLASSIFIER.read_bytes()[:5000], "truncated"),
    "corrupt": (flipped(serialized(graph("y = Abs(x)")), 2), "damaged"),
    "vast_field": (b"\x3a" + b"\xff" * 8 + b"\x7f", "truncated"),
    "truncated_engine": (VERSION_1.read_bytes()[:-100], "truncated"),
    "corrupt_engine": (flipped(VERSION_1.read_bytes(), 500), "checksum is wrong"),
    # Names
    "cycle": (graph("a = Abs(y) y = Neg(a)"), "form a cycle"),
    "dangling_input": (graph("y = Add(x, q)"), 'nothing defines its input "q"'),
    "dangling_output": (graph("z = Abs(x)"), 'nothing defines output "y"'),
    "defined_twice": (graph("y = Abs(x) y = Neg(x)"), '"y" is defined twice'),
    # Sizes
    "overflowing_weight": (with_weight(dims=[VAST, VAST]), "impossible shape"),
    "negative_size": (with_weight(dims=[-3]), "impossible shape"),
    "weight_without_data": (with_weight(dims=[VAST]), "has 0 values"),
    "overflowing_result": (
        graph("y = Expand(x, s)", f"int64[3] s = {{{VAST}, {VAST}, 3}}"),
        "is too large",
    ),
    "too_many_axes": (
        graph("y = Reshape(x, s)", f"int64[13] s = {{{'1, ' * 12} 3}}"),
        "more than 12 axes",
    ),
    # Nesting and growth
    "nested_types": (nested_sequences(2000), "nested more than 100 deep"),
    "nested_branches": (nested_branches(2000), "nested more than 100 deep"),
    "nested_functions": (chain_of_functions(101, 1), "nest more than 100 deep"),
    "recursion": (
        graph("y = local.F(x)", functions=function("F (a) => (b) { b = local.F(a) }")),
        'function "F" calls itself',
    ),
    "mutual_recursion": (
        graph(
            "y = local.F(x)",
            functions=function("F (a) => (b) { b = local.G(a) }")
            + function("G (a) => (b) { b = local.F(a) }"),
        ),
        'function "F" calls itself',
    ),
    "doubling_functions": (chain_of_functions(64, 2), "expand to more than"),
    "unrolled_layers": (unrolled_layers(100), "primitives"),
    # Constants
    "vast_constant": (
        reshaped_by("c = ConstantOfShape(s) total = ReduceSum(c)", f"int64[1] s = {{{VAST}}}"),
        "too large to fold",
    ),
    "slow_constant": (
        reshaped_by(
            "c = ConstantOfShape(s) d = MatMul(c, c) e = MatMul(d, d) total = ReduceSum(e)",
            "int64[2] s = {3000, 3000}",
        ),
        "too large to fold",
    ),
    # External data. See the fixture `folder`.
    "missing_data": (stored_in("gone.bin"), 'gone.bin": No such file'),
    "short_data": (stored_in("w.bin", offset="4"), "needs 12 bytes at offset 4"),
    "overflowing_offset": (stored_in("w.bin", offset=str(2**63 - 1)), "needs 12 bytes at offset"),
    "data_above": (stored_in("../outside.bin"), 'has a ".." part'),
    "absolute_data": (stored_in("/outside.bin"), "is an absolute path"),
    "linked_data": (stored_in("link.bin"), "leads outside the model's folder"),
    "linked_folder": (stored_in("up/outside.bin"), "leads outside the model's folder"),
    "linked_namesake": (stored_in("up/model2/w.bin"), "leads outside the model's folder"),
    "circular_link": (stored_in("circle.bin"), "symbolic links"),
    "piped_data": (stored_in("pipe.bin"), "not a regular file"),
}

# Valid, but for no machine: nodes that read `t` and `w`, and the shapes of those.
VAST_NODES = {
    "elements": ("y = Add(t, w)", [2**46], [1]),
    "rows": ("y = LayerNormalization<axis = 1>(t, w)", [6, 2**41, 5], [1]),
    "channels": ("y = GroupNormalization<num_groups = 2>(t, w, w)", [4, VAST, 4], [VAST]),
    "groups": (f"y = Conv<group = {PRIME}>(t, w)", [1, 2 * PRIME, 8], [PRIME, 2, 1]),
    "windows": ("y = Conv(t, w)", [2047, 2047, 2**22], [2047, 2047, 3]),
    "strides": (
        f"y = ConvTranspose<strides = [{VAST}], output_shape = [4096]>(t, w)",
        [1, 1, 3],
        [1, 2**34, 3],
    ),
    "padded_crop": (
        "size = Shape(w) stored = Softmax(t) y = CenterCropPad(stored, size)",
        [2, 2**20, 2**16],
        [2**30, 1, 1],
    ),
}

BAD_INPUTS = {
    "type": (npy_bytes(MATRIX.astype(np.float64)), '"x" is float64, but the model takes float32'),
    "shape": (npy_bytes(MATRIX.T), '"x" has shape 3x2, but the model takes [2, 3]'),
    "rank": (npy_bytes(MATRIX[None]), '"x" has shape 1x2x3, but the model takes [2, 3]'),
    "truncated": (npy_bytes(MATRIX)[:-1], "x.npy is truncated"),
    "vast": (with_shape((VAST,)), "x.npy is truncated"),
    "overflowing": (with_shape((VAST, VAST)), "x.npy has too large a shape"),
    "overflowing_but_empty": (with_shape((0, VAST, VAST))[: -MATRIX.nbytes], "too large"),
}


@pytest.fixture
def folder(tmp_path):
    """The model's own. It has a good input and weights file, and links that lead out of it."""
    for name in ("model/w.bin", "model2/w.bin", "outside.bin"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(bytes(12))
    folder = tmp_path / "model"
    for link, target in {
        "link.bin": "../outside.bin",
        "up": "..",
        "circle.bin": "circle.bin",
    }.items():
        (folder / link).symlink_to(target)
    os.mkfifo(folder / "pipe.bin")
    np.save(folder / "x.npy", np.ones(3, np.float32))
    return folder


def check_refused(cpu: Device, folder: Path, model, cause: str, cause_on_cpu: str = ""):
    (folder / "model.onnx").write_bytes(serialized(model))
    plain = Device("cpu", BUILD / "fastinfer", cpu.architecture, cpu.environment, CAPPED)
    arguments = [folder / "model.onnx", f"--inputDir={folder}"]
    for device in (plain, cpu):
        assert cause in complaint(device, 1, "inspect", *arguments)
        refusal = complaint(device, 1, "run", *arguments, "--device=cpu", "--dumpOutput")
        assert (cause_on_cpu or cause) in refusal


@pytest.mark.parametrize(("model", "cause"), BAD_MODELS.values(), ids=BAD_MODELS)
def test_bad_model(cpu, folder, model, cause):
    check_refused(cpu, folder, model, cause)


@pytest.mark.parametrize(("nodes", "t", "w"), VAST_NODES.values(), ids=VAST_NODES)
def test_vast_tensors(cpu, folder, nodes, t, w):
    model = graph(f"s = ReduceSum(x) t = Expand(s, t_shape) w = Expand(s, w_shape) {nodes}")
    for name, shape in {"t_shape": t, "w_shape": w}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.int64(shape), name))
    check_refused(cpu, folder, model, "too large", "out of host memory")


@pytest.mark.parametrize(("contents", "cause"), BAD_INPUTS.values(), ids=BAD_INPUTS)
def test_bad_input(cpu, folder, contents, cause):
    (folder / "x.npy").write_bytes(contents)
    check_refused(cpu, folder, unary(MATRIX), cause)
