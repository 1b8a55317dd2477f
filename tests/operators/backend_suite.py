"""ONNX's own node tests: which of them count, and how a result is judged."""

import copy
import functools
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
from harness import BFLOAT16, CODES, assert_close, assert_l2, cpu_device, oracle, relative_l2
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

BFLOAT16_RTOL = 2**-6  # what ONNX's own runner allows, whatever the case says
LEFT_OUT = "training|adagrad|adam|momentum|gradient|bernoulli|image_decoder|e8m0|INT2"


def float32_oracle(model, inputs):
    model = copy.deepcopy(model)
    for info in [*model.graph.input, *model.graph.output]:
        info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return oracle(model, {name: array.astype(np.float32) for name, array in inputs.items()})


def by_the_case(case, inputs, expected, actual):
    for name, array in actual.items():
        rtol = max(case.rtol, BFLOAT16_RTOL) if array.dtype == BFLOAT16 else case.rtol
        assert_close(array, expected[name], rtol, case.atol, name)


def by_onnx_runtime(case, inputs, expected, actual):
    """ONNX Runtime, which differs from ONNX's expected values here and agrees with PyTorch"""
    by_the_case(case, inputs, oracle(case.model, inputs), actual)


def by_float32(case, inputs, expected, actual):
    """The operator in float32, to which the result must be at least as close as the expected
    values are: those round every step of a softmax to float16"""
    exact = float32_oracle(all_cases()[case.name.removesuffix("_expanded")].model, inputs)
    for name, array in actual.items():
        limit = relative_l2(expected[name], exact[name])
        assert_l2(array.astype(np.float32), exact[name], limit, name)


def by_exact_inverse_dft(case, inputs, expected, actual):
    """The transform in float64: where it is 0, the expected values hold more noise than their own
    tolerance allows"""
    y = np.fft.ifft(inputs["x"].astype(np.float64) @ [1, 1j], axis=1)
    by_the_case(case, inputs, {"y": np.stack([y.real, y.imag], axis=-1).astype("f")}, actual)


OTHER_JUDGES = {
    "test_resize_downsample_scales_cubic_align_corners": by_onnx_runtime,
    "test_resize_downsample_scales_linear_align_corners": by_onnx_runtime,
    "test_maxunpool_export_with_output_shape": by_onnx_runtime,
    "test_attention_4d_fp16": by_float32,
    "test_attention_4d_causal_fp16": by_float32,
    "test_attention_4d_causal_fp16_expanded": by_float32,
    "test_dft_inverse": by_exact_inverse_dft,
    "test_dft_inverse_opset19": by_exact_inverse_dft,
}


@functools.cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose
        return {case.name: case for case in load_model_tests(kind="node")}


def counts(case) -> bool:
    """Whether it is on plain numeric tensors, and neither random nor for training."""
    types = [info.type for info in [*case.model.graph.input, *case.model.graph.output]]
    return not re.search(LEFT_OUT, case.name, re.IGNORECASE) and all(
        kind.HasField("tensor_type") and kind.tensor_type.elem_type != onnx.TensorProto.STRING
        for kind in types
    )


def by_name(infos, values):
    """Leaves out sequences, strings and the types that fastinfer lacks."""
    arrays = {}
    for info, value in zip(infos, values, strict=True):
        value = numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
        dtype = getattr(value, "dtype", np.dtype(object))
        if dtype in (BFLOAT16, *CODES) or (dtype.isbuiltin == 1 and dtype.kind in "biuf"):
            arrays[info.name] = np.asarray(value)
    return arrays


def inputs_of(case):
    ((values, _),) = case.data_sets
    return by_name(case.model.graph.input, values)


def judge(case, actual) -> None:
    expected = by_name(case.model.graph.output, case.data_sets[0][1])
    OTHER_JUDGES.get(case.name, by_the_case)(case, inputs_of(case), expected, actual)


def refusal_by_reference(case) -> str:
    """Empty if the case passes. A wrong answer, or any other failure, raises."""
    cpu = cpu_device()
    actual = cpu.attempt(case.model, inputs=inputs_of(case))
    if actual is None:
        assert re.search("unsupported node|(not|are) supported", cpu.log), cpu.log
        return cpu.log.strip().removeprefix("fastinfer: ")
    judge(case, actual)
    return ""


@functools.cache
def reference_results() -> dict[str, str]:
    """By name, each case's refusal. Random cases expect one draw of NumPy's, and are left out."""
    random = re.compile("bernoulli|training_dropout(?!_zero_ratio)")
    cases = [case for case in all_cases().values() if not random.search(case.name)]
    with ThreadPoolExecutor(4) as pool:
        runs = {case.name: pool.submit(refusal_by_reference, case) for case in cases}
    wrong = [f"{name}: {run.exception()!r:.400}" for name, run in runs.items() if run.exception()]
    assert not wrong, "\n".join(wrong)
    return {name: run.result() for name, run in runs.items()}
