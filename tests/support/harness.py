"""What the tests share: a model builder, the ONNX Runtime oracle, comparisons and a CLI runner."""

import fcntl
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
EMULATOR = BUILD / "emulator"
BFLOAT16 = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
# The 8-bit floats and the 4-bit types.
CODES = [
    helper.tensor_dtype_to_np_dtype(element)
    for element in range(onnx.TensorProto.FLOAT8E4M3FN, onnx.TensorProto.FLOAT4E2M1 + 1)
]
# By default a sanitizer exits with 1, which would pass for a refused model.
SANITIZER_EXIT = 99

Arrays = dict[str, np.ndarray]


class Model:
    """A graph and its inputs. Values are names, and an array given to a node is an initialiser.

    model = Model()
    x = model.input(np.ones((2, 3), np.float32))
    y = model.output(model.node("Add", x, np.float32(1)))
    assert_close(device.run(model)[y], oracle(model)[y])
    """

    def __init__(self, opset: int = 21):
        self.opset = opset
        self.domains: list[onnx.OperatorSetIdProto] = []  # other than ONNX's own
        self.feeds: Arrays = {}
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.outputs: list[str] = []

    def input(self, array: Any, name: str = "", shape: Any = None) -> str:
        """`shape`, which may hold names of varying sizes, is declared in place of the array's."""
        name = name or f"input{len(self.inputs)}"
        self.feeds[name] = array = np.asarray(array)
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        declared = array.shape if shape is None else shape
        self.inputs.append(helper.make_tensor_value_info(name, element, declared))
        return name

    def constant(self, array: Any, name: str = "") -> str:
        name = name or f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def node(self, operator: str, *inputs: Any, name: str = "", outputs: int = 1, **attributes):
        """Returns its output, which has the node's name, or a list of several. None omits an input.

        As numpy has it, a list of ints is an int64 initialiser and a Python float a float64 one.
        """
        name = name or f"{operator}{len(self.nodes)}"
        operands = [
            "" if x is None else x if isinstance(x, str) else self.constant(x) for x in inputs
        ]
        results = [name] if outputs == 1 else [f"{name}.{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(operator, operands, results, name, **attributes))
        return name if outputs == 1 else results

    def output(self, *values: str):
        """Makes outputs of the values, and returns what it was given."""
        self.outputs += [value for value in dict.fromkeys(values) if value not in self.outputs]
        return values[0] if len(values) == 1 else values

    def proto(self) -> onnx.ModelProto:
        """The types and shapes of the outputs are declared as far as ONNX can infer them."""
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        version = max(4, helper.find_min_ir_version_for(opsets))
        model = helper.make_model(graph, opset_imports=opsets + self.domains, ir_version=version)
        model = onnx.shape_inference.infer_shapes(model)
        del model.graph.value_info[:]
        return model


AnyModel = Model | onnx.ModelProto | Path | bytes


def serialized(model: AnyModel) -> bytes:
    if isinstance(model, Model):
        model = model.proto()
    if isinstance(model, Path):
        return model.read_bytes()
    return model if isinstance(model, bytes) else model.SerializeToString()


def feeds_of(model: AnyModel, inputs: Arrays | None) -> Arrays:
    if inputs is not None:
        return inputs
    return model.feeds if isinstance(model, Model) else {}


def oracle(model: AnyModel, inputs: Arrays | None = None) -> Arrays:
    """The outputs by name, from ONNX Runtime with its graph rewrites off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    source = str(model) if isinstance(model, Path) else serialized(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds_of(model, inputs)), strict=True))


# ---- Comparing ----


def doubles(array: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return array.astype(np.float64)


def relative_l2(actual: np.ndarray, expected: np.ndarray) -> float:
    """Absolute if `expected` is all zeros. Infinite unless NaNs and infinities match."""
    assert actual.shape == expected.shape, f"shape {actual.shape}, not {expected.shape}"
    actual, expected = doubles(actual), doubles(expected)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    scale = np.linalg.norm(expected[finite]) or 1
    return float(np.linalg.norm(actual[finite] - expected[finite]) / scale)


def assert_same_form(actual: np.ndarray, expected: np.ndarray, what: str) -> None:
    assert actual.dtype == expected.dtype, f"{what}: type {actual.dtype}, not {expected.dtype}"
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, not {expected.shape}"


def assert_close(actual: Any, expected: Any, rtol=1e-4, atol=1e-5, what: str = "output") -> None:
    """Element by element, on arrays or dicts of them. Integers and booleans must be equal."""
    if isinstance(expected, dict):
        for name in expected:
            assert_close(actual[name], expected[name], rtol, atol, name)
        return
    assert_same_form(actual, expected, what)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, err_msg=what)
    else:
        np.testing.assert_allclose(doubles(actual), doubles(expected), rtol, atol, err_msg=what)


def assert_l2(actual: Any, expected: Any, limit: float, what: str = "output") -> None:
    """By relative L2 error, on arrays or dicts of them. Integers and booleans must be equal."""
    if isinstance(expected, dict):
        for name in expected:
            assert_l2(actual[name], expected[name], limit, name)
    elif expected.dtype.kind in "biu":
        assert_close(actual, expected, what=what)
    else:
        assert_same_form(actual, expected, what)
        error = relative_l2(actual, expected)
        assert error <= limit, f"{what}: relative L2 error {error:.3g} exceeds {limit:.3g}"


# ---- Running ----

FIND_GPU = """
import ctypes
cuda, name = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(256)
major, minor = ctypes.c_int(), ctypes.c_int()
if not (cuda.cuInit(0) or cuda.cuDeviceGetName(name, 256, 0)
        or cuda.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), 0)):
    print(f"sm_{major.value}{minor.value} {name.value.decode()}")
"""


def real_gpu() -> str:
    """Such as "sm_90 NVIDIA H100", or "". Setting FASTINFER_TEST_GPU= chooses the emulator."""
    # Starting CUDA is slow, so worker processes inherit the answer.
    if "FASTINFER_TEST_GPU" not in os.environ:
        command = [sys.executable, "-c", FIND_GPU]
        found = subprocess.run(command, capture_output=True, text=True, check=False)
        os.environ["FASTINFER_TEST_GPU"] = found.stdout.strip()
    return os.environ["FASTINFER_TEST_GPU"]


def file_name(tensor: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "_", tensor) + ".npy"


def load_array(path: Path, declared: int = onnx.TensorProto.UNDEFINED) -> np.ndarray:
    """A file of single opaque bytes does not name its type, and so needs the `declared` one."""
    array = np.load(path)
    if array.dtype.kind != "V":
        return array
    is_bfloat16 = array.itemsize == BFLOAT16.itemsize
    return array.view(BFLOAT16 if is_bfloat16 else helper.tensor_dtype_to_np_dtype(declared))


def load_case(folder: Path) -> tuple[Path, Arrays]:
    """The model beside a folder of inputs, and those."""
    return folder.parent / "model.onnx", {path.stem: np.load(path) for path in folder.iterdir()}


def stage(model: AnyModel, inputs: Arrays | None, folder: Path) -> list[str]:
    """Writes a model and its inputs, and returns the arguments that name them."""
    path = model if isinstance(model, Path) else folder / "model.onnx"
    if path is not model:
        path.write_bytes(serialized(model))
    feeds = feeds_of(model, inputs)
    (folder / "inputs").mkdir()
    for name, array in feeds.items():
        np.save(folder / "inputs" / file_name(name), np.asarray(array, order="C"))
    return [str(path), f"--inputDir={folder / 'inputs'}"] if feeds else [str(path)]


@functools.cache
def made(target: str) -> Path:
    BUILD.mkdir(exist_ok=True)
    with open(BUILD / "make.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(["make", "--silent", "-C", ROOT, target], check=True)
    return ROOT / target


class Crash(AssertionError):
    """A signal, or a report from a sanitizer or the emulator."""


@dataclass
class Device:
    """The command-line program on one device. Flags are its own, such as "--fp16"."""

    kind: str  # "cpu", "gpu", "emulator" or "idle"
    program: Path
    architecture: str
    environment: dict[str, str]
    wrapper: list[str] = field(default_factory=list)
    log: str = ""  # what the latest process printed

    @property
    def is_real(self) -> bool:
        return self.kind == "gpu"

    def build(self, program: str) -> Path:
        """A C program from a rules.mk, in the form that suits this device."""
        return made(f"build/{program}" if self.is_real else f"build/{program}-sanitized")

    def execute(self, *command: Any, **environment: Any) -> subprocess.CompletedProcess:
        """Runs any program against this device. It may fail, but a crash raises Crash."""
        variables = {**os.environ, **self.environment, **environment}
        process = subprocess.run(
            [*self.wrapper, *map(str, command)],
            env={name: str(value) for name, value in variables.items()},
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        self.log = process.stdout + process.stderr
        if process.returncode not in (0, 1, 2):
            raise Crash(f"exit status {process.returncode}\n{self.log}")
        return process

    def attempt(
        self, model: AnyModel, *flags: str, inputs: Arrays | None = None, tune=False, **environment
    ) -> Arrays | None:
        """The outputs by name, or None if the model or its inputs were refused."""
        flags += ("--device=cpu" if self.kind == "cpu" else "--device=0",)
        flags += () if tune else ("--noTuning",)
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            arguments = [*stage(model, inputs, folder), f"--outputDir={folder / 'outputs'}"]
            process = self.execute(self.program, "run", *arguments, *flags, **environment)
            assert process.returncode != 2, self.log
            if process.returncode:
                return None
            graph = onnx.load(arguments[0], load_external_data=False).graph
            return {
                output.name: load_array(
                    folder / "outputs" / file_name(output.name), output.type.tensor_type.elem_type
                )
                for output in graph.output
            }

    def run(self, model: AnyModel, *flags: str, **options: Any) -> Arrays:
        """The outputs by name. Options are `inputs`, `tune` and environment variables."""
        outputs = self.attempt(model, *flags, **options)
        assert outputs is not None, self.log
        return outputs

    def refusal(self, model: AnyModel, *flags: str, **options: Any) -> str:
        """The message of a run that must exit with 1."""
        assert self.attempt(model, *flags, **options) is None, "the run succeeded"
        return self.log

    def inspect(
        self, model: AnyModel, *flags: str, inputs: Arrays | None = None, architecture: str = ""
    ) -> list[dict[str, Any]]:
        """The untuned launches, each with its "name", "tactic", "nodes" and "candidates"."""
        with tempfile.TemporaryDirectory() as temporary:
            report = Path(temporary) / "launches.json"
            arguments = [*stage(model, inputs, report.parent), f"--exportLayerInfo={report}"]
            arguments.append(f"--arch={architecture or self.architecture}")
            # A wrapper such as compute-sanitizer objects to a process that never starts CUDA.
            bare = Device(self.kind, self.program, self.architecture, self.environment)
            process = bare.execute(self.program, "inspect", *arguments, *flags)
            assert process.returncode == 0, bare.log
            return json.loads(report.read_text())


SANITIZED = {
    # The leak check crashes if it tracks a loaded library's thread-local storage, and that happens
    # to lie 16 bytes into a page.
    "ASAN_OPTIONS": f"exitcode={SANITIZER_EXIT}:allocator_may_return_null=1"
    ":intercept_tls_get_addr=0",
    "UBSAN_OPTIONS": f"exitcode={SANITIZER_EXIT}:halt_on_error=1:print_stacktrace=1",
}


@functools.cache
def emulator_cache() -> Path:
    """Its kernels hold parts of the emulator, so each version of that has a cache of its own."""
    digest = hashlib.sha256()
    for path in sorted((ROOT / "tests/emulator").glob("*.[ch]*")):
        digest.update(path.read_bytes())
    return BUILD / "test-cache" / f"emulator-{digest.hexdigest()[:12]}"


def cpu_device() -> Device:
    environment = {**SANITIZED, "FASTINFER_CACHE_DIR": str(BUILD / "test-cache/cpu")}
    return Device("cpu", BUILD / "fastinfer-sanitized", "sm_90", environment)


def emulated_device() -> Device:
    environment = {"FASTINFER_CACHE_DIR": str(emulator_cache()), "LD_LIBRARY_PATH": str(EMULATOR)}
    environment["FASTINFER_CUDA_PATH"] = ""  # the user's own would come before the emulator
    environment["FASTINFER_AS_ARCH"] = ""
    return Device("emulator", BUILD / "fastinfer-sanitized", "sm_80", SANITIZED | environment)


def idle_device() -> Device:
    """It computes nothing: see emulator/idle.c."""
    folder = str(made("build/idle/libcuda.so.1").parent)
    environment = {"FASTINFER_CACHE_DIR": "", "FASTINFER_AS_ARCH": "", "LD_LIBRARY_PATH": folder}
    return Device("idle", BUILD / "fastinfer-sanitized", "sm_90", SANITIZED | environment)


def gpu_device() -> Device:
    """The real GPU if there is one, and otherwise the emulator; as $FASTINFER_AS_ARCH, if set."""
    other = os.environ.get("FASTINFER_AS_ARCH", "")
    if not real_gpu():
        device = emulated_device()
        if other:
            device.architecture = other
            device.environment |= {"FASTINFER_AS_ARCH": other, "EMULATOR_CAPABILITY": "90"}
        return device
    environment = {"FASTINFER_CACHE_DIR": str(BUILD / "test-cache/gpu")}
    wrapper = shlex.split(os.environ.get("FASTINFER_TEST_WRAPPER", ""))
    return Device("gpu", BUILD / "fastinfer", other or real_gpu().split()[0], environment, wrapper)
