"""Composed operators at the ends of each float type's range and near zero, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from harness import BFLOAT16, Model, assert_close, oracle

TYPES = [np.float32, np.float64, np.float16, BFLOAT16]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def softplus(x):
    return np.logaddexp(0, x)


def elu(x):
    return np.where(x < 0, np.expm1(x), x)


FUNCTIONS = {
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Tan": np.tan,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Elu": elu,
    "Celu": elu,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Reciprocal": np.reciprocal,
}


def telling_numbers(dtype):
    info = ml_dtypes.finfo(dtype)
    most, least, step = float(info.max), float(info.tiny), float(info.eps)
    sizes = [0, least * 4, least**0.5 / 4, step, 0.3, 1 - step, 1, 1 + step, 2, 20]
    sizes += [np.log(most) + 0.2, np.log(most) + 2, most**0.5 * 4, most / 2, most]
    return np.array(sizes + [-size for size in sizes]).astype(dtype)


def assert_rounded(actual, exact, dtype):
    """Within a few steps of the type, or where it has lost its precision, near zero."""
    info = ml_dtypes.finfo(dtype)
    expected = {name: array.astype(np.float64).astype(dtype) for name, array in exact.items()}
    assert_close(actual, expected, rtol=4 * float(info.eps), atol=float(info.tiny))


def types_for(device):
    """Kernels compute halves as float32."""
    return TYPES if device.kind == "cpu" else TYPES[:2]


def test_elementwise_functions(device):
    for dtype in types_for(device):
        model, values = Model(22), telling_numbers(dtype)
        x, wide = model.input(values), values.astype(np.float64)
        results = [model.node(name, x) for name in FUNCTIONS]
        results += [model.node("Mean", x, x), model.node("Mod", x, np.array(3, dtype), fmod=1)]
        exact = [function(wide) for function in FUNCTIONS.values()] + [wide, np.fmod(wide, 3)]
        # One result makes one kernel.
        y = model.output(model.node("Concat", *results, axis=0))
        assert_rounded(device.run(model), {y: np.concatenate(exact)}, dtype)


def test_infinite_arguments(cpu):
    model, values = Model(), np.float32([np.inf, -np.inf, np.nan])
    x = model.input(values)
    names = ["Sinh", "Cosh", "Asinh", "Acosh", "Softplus"]
    exact = {model.output(model.node(name, x)): FUNCTIONS[name](values) for name in names}
    assert_close(cpu.run(model), exact)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing_spreads_a_nan_no_further_than_its_kernel(device, mode):
    impulses = np.eye(23, dtype=np.float32)[None, None]
    model = Model()
    x = model.input(impulses, "x")
    scales = np.float32([1, 1, 1, 0.4])
    y = model.output(model.node("Resize", x, None, scales, mode=mode, antialias=1))
    gaps = device.run(model, inputs={x: np.where(impulses, np.float32("nan"), impulses)})[y]
    assert_close(np.isnan(gaps), oracle(model)[y] != 0)


def test_reductions(device):
    for dtype in types_for(device):
        sizes = np.append(np.abs(telling_numbers(dtype)).astype(np.float64), np.inf)[:, None]
        values = (sizes * [0.25, 0.5, 0.375]).astype(dtype)
        model, wide = Model(), values.astype(np.float64)
        x = model.input(values)
        exact = {
            model.node("ReduceLogSumExp", x, [1]): np.logaddexp.reduce(wide, 1, keepdims=True),
        }
        if device.kind == "cpu":
            unit = np.where(np.isfinite(sizes) & (sizes > 0), sizes, 1)
            scaled = wide / unit
            norm = (scaled**8).sum(1, keepdims=True) ** (1 / 8) * unit
            rows = model.node("Unsqueeze", x, [1])
            exact[model.node("GlobalLpPool", rows, p=8)] = norm[..., None]
            exact[model.node("LpPool", rows, p=8, kernel_shape=[3])] = norm[..., None]
        model.output(*exact)
        assert_rounded(device.run(model), exact, dtype)


def test_a_large_odd_exponent_keeps_the_sign(cpu):
    model, odd = Model(), np.int64([2**24 + 1])
    x = model.input(np.float32([-1]))
    names = model.output(model.node("Pow", x, odd), model.node("Pow", x, model.input(odd)))
    assert_close(cpu.run(model), dict.fromkeys(names, np.float32([-1])))
