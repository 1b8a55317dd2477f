"""IOBinding and OrtValue, beside ONNX Runtime's own; and through bindings_on_gpu.py on a GPU."""

import copy
import pickle
import subprocess
import sys
import warnings

import fastinfer
import numpy as np
import onnxruntime
import pytest
from harness import ROOT, Model, assert_close, serialized
from sanitized_python import run_tests_on

X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)


def sum_and_product():
    model = Model()
    x, y = (model.input(X, name, ["rows", 3]) for name in "xy")
    model.output(model.node("Add", x, y, name="sum"), model.node("Mul", x, y, name="product"))
    return serialized(model)


def on_cpu(ort):
    options = {"device": "cpu"} if ort is fastinfer else {}
    return ort.InferenceSession(sum_and_product(), **options)


def test_on_a_gpu(gpu):
    run_tests_on(gpu, ROOT / "tests/python/bindings_on_gpu.py")


@pytest.mark.parametrize("ort", [onnxruntime, fastinfer])
def test_a_program_that_binds(ort):
    session, buffer = on_cpu(ort), np.zeros_like(X)
    binding, y = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(X + 1)
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_input("y", y)
    binding.bind_output("product")
    binding.bind_output("sum", "cpu", 0, np.float32, X.shape, buffer.ctypes.data)
    y.update_inplace(X + 2)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    assert_close(buffer, 2 * X + 2)
    product, total = binding.get_outputs()
    assert total.data_ptr() == buffer.ctypes.data
    facts = product.shape(), product.data_type(), product.element_type(), product.device_name()
    assert facts == ([2, 3], "tensor(float)", 1, "cpu") and product.tensor_size_in_bytes() == 24
    assert_close(binding.copy_outputs_to_cpu()[0], X * (X + 2))

    kept = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    binding.clear_binding_outputs()
    binding.bind_ortvalue_output("sum", kept)
    binding.bind_input("y", "cpu", 0, 1, X.shape, buffer.ctypes.data)
    session.run_with_iobinding(binding)
    assert_close(kept.numpy(), 3 * X + 2)
    (again,) = session.run_with_ort_values(["sum"], {"x": kept, "y": y})
    assert_close(again.numpy(), 4 * X + 4)


def test_mistakes_are_named_and_the_binding_stays_usable():
    session = on_cpu(fastinfer)
    binding, small = session.io_binding(), fastinfer.OrtValue.ortvalue_from_numpy(X[:1].copy())
    binding.bind_cpu_input("x", X)
    binding.bind_output("sum")
    for mistake, message in [
        (lambda: binding.bind_cpu_input("z", X), "inputs are .*'z'"),
        (lambda: binding.bind_output("z"), "outputs are .*'z'"),
        (lambda: binding.bind_output("sum", "cuda"), "cannot be on GPU 0"),
        (lambda: binding.bind_output("sum", "dml"), "'dml'"),
        (lambda: binding.bind_output("sum", buffer_ptr=8), "needs its element_type"),
        (lambda: binding.bind_input("y", "cpu", 0, 1, [-1], 8), "the shape"),
        (lambda: binding.bind_output("sum", "cpu", 0, 1, X.shape, 0), "buffer_ptr cannot be 0"),
        (lambda: binding.bind_output("sum", "cuda", -1), "'cuda' -1"),
        (lambda: session.run_with_iobinding(binding), r"\['y'\] are not bound"),
        (lambda: on_cpu(fastinfer).run_with_iobinding(binding), "another session"),
        (lambda: small.update_inplace(X), "cannot take"),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()
    for bind, name in (binding.bind_ortvalue_input, "y"), (binding.bind_ortvalue_output, "sum"):
        with pytest.raises(TypeError, match="not ndarray"):
            bind(name, X)
    binding.bind_input("y", "cpu", 0, 1, (0, 3), 0)
    binding.bind_input("y", "cpu", -1, 1, X.shape, X.ctypes.data)  # PyTorch's number for the CPU
    binding.bind_ortvalue_output("sum", small)
    with pytest.raises(ValueError, match=r'"sum" of shape \[2, 3\]'):
        session.run_with_iobinding(binding)
    binding.bind_output("sum")
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu()[0], 2 * X)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_value_has_memory_of_its_own(duplicate):
    value = fastinfer.OrtValue.ortvalue_from_numpy(X.copy())
    other = duplicate(value)
    value.update_inplace(-X)
    assert_close(other.numpy(), X)


def test_asking_for_the_cpu_provider_warns_once():
    fastinfer._onnxruntime.warn_of_reference.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        on_cpu(fastinfer).set_providers(["CPUExecutionProvider"])
        assert not caught
        for _ in range(2):
            fastinfer.InferenceSession(sum_and_product(), providers=["CPUExecutionProvider"])
    assert [(each.filename, "very slow" in str(each.message)) for each in caught] == [
        (__file__, True)
    ]


def test_the_package_starts_the_command_line():
    def start(*arguments):
        command = [sys.executable, "-m", "fastinfer", *arguments]
        return subprocess.run(command, cwd=ROOT / "python", capture_output=True, text=True)

    assert "Conv" in start("inspect", ROOT / "examples/classifier.onnx", "--arch=sm_80").stdout
    refused = start("inspect", "no such.onnx")
    assert refused.returncode == 1 and "no such.onnx" in refused.stderr
