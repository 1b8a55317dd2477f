"""ONNX's own node tests, on the CPU reference: each passes, or is refused as unsupported."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from harness import BFLOAT16, CODES, assert_close, assert_l2, cpu_device, oracle, relative_l2
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

# Raise it with each new operator.
PASSING_AT_LEAST = 1371
BFLOAT16_RTOL = 2**-6  # what ONNX's own runner allows, whatever the case says

# With align_corners and a size that `scales` leaves fractional, ONNX's expected values divide by
# that fraction. ONNX Runtime and PyTorch divide by the whole size, and models are trained on that.
JUDGED_BY_ONNX_RUNTIME = {
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}
# The expected values round every step of a softmax to float16, and we do not. Ours must be at least
# as close as they are to the unexpanded operator in float32.
JUDGED_IN_FLOAT32 = {"test_attention_4d_causal_fp16_expanded"}
# The expected values hold the noise of a float32 FFT where the result is 0, beyond their own
# tolerance.
JUDGED_BY_EXACT_INVERSE_DFT = {"test_dft_inverse", "test_dft_inverse_opset19"}


def by_name(infos, values):
    """Leaves out sequences, strings and the types that fastinfer lacks."""
    arrays = {}
    for info, value in zip(infos, values, strict=True):
        value = numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
        dtype = getattr(value, "dtype", np.dtype(object))
        if dtype in (BFLOAT16, *CODES) or (dtype.isbuiltin == 1 and dtype.kind in "biuf"):
            arrays[info.name] = np.asarray(value)
    return arrays


def float32_oracle(model, inputs):
    model = copy.deepcopy(model)
    for info in [*model.graph.input, *model.graph.output]:
        info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return oracle(model, {name: array.astype(np.float32) for name, array in inputs.items()})


def exact_inverse_dft(x):
    y = np.fft.ifft(x.astype(np.float64) @ [1, 1j], axis=1)
    return np.stack([y.real, y.imag], axis=-1).astype(x.dtype)


def passes(case, cases) -> bool:
    cpu = cpu_device()
    for values, results in case.data_sets:
        inputs = by_name(case.model.graph.input, values)
        actual = cpu.attempt(case.model, inputs=inputs)
        if actual is None:
            assert re.search("unsupported node|(not|are) supported", cpu.log), cpu.log
            return False
        expected = by_name(case.model.graph.output, results)
        if case.name in JUDGED_BY_ONNX_RUNTIME:
            expected = oracle(case.model, inputs)
        if case.name in JUDGED_BY_EXACT_INVERSE_DFT:
            expected = {"y": exact_inverse_dft(inputs["x"])}
        for name, array in actual.items():
            if case.name in JUDGED_IN_FLOAT32:
                exact = float32_oracle(cases[case.name.removesuffix("_expanded")].model, inputs)[
                    name
                ]
                assert_l2(array.astype(np.float32), exact, relative_l2(expected[name], exact), name)
            else:
                rtol = max(case.rtol, BFLOAT16_RTOL) if array.dtype == BFLOAT16 else case.rtol
                assert_close(array, expected[name], rtol, case.atol, name)
    return True


@pytest.mark.filterwarnings("ignore::RuntimeWarning:onnx")  # some cases overflow on purpose
def test_no_case_gives_a_wrong_answer():
    # The expected values of Bernoulli are one draw of NumPy's generator.
    cases = {
        case.name: case for case in load_model_tests(kind="node") if "bernoulli" not in case.name
    }
    with ThreadPoolExecutor(4) as pool:
        runs = {name: pool.submit(passes, case, cases) for name, case in cases.items()}
    wrong = [f"{name}: {run.exception()!r:.400}" for name, run in runs.items() if run.exception()]
    assert not wrong, "\n".join(wrong)
    assert sum(run.result() for run in runs.values()) >= PASSING_AT_LEAST
