"""Quantises an exported workload: `python -m bench.quantised.files FOLDER NAME`."""

import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper, version_converter
from onnxruntime import quantization

from ..decode.files import made
from ..measure import distance
from . import PEER_ERROR, QUANTISED, SAMPLE, Quantised

FP8 = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
FP8_OPSET, LARGEST_FP8, LARGEST_INT8 = 19, 448, 127


def tensors_in(folder: Path, rows: slice) -> dict[str, np.ndarray]:
    return {path.stem: np.load(path)[rows].copy() for path in folder.iterdir()}


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self, model: Path) -> None:
        self.batches = iter([tensors_in(model.parent / "inputs", SAMPLE)])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.batches, None)


def qdq(source: Path, target: Path) -> None:
    """As ONNX Runtime's quantiser has it by default, but with a scale for each channel."""
    quantization.quantize_static(source, target, OneBatch(source), per_channel=True)


def dynamic(source: Path, target: Path) -> None:
    quantization.quantize_dynamic(source, target)


def int8_products(source: Path, target: Path) -> None:
    """As files for TensorRT are: only the operands of products by a weight, and symmetrically."""
    graph, products = onnx.load(source).graph, ["MatMul", "Gemm"]
    weights = {tensor.name for tensor in graph.initializer}
    quantization.quantize_static(
        source,
        target,
        OneBatch(source),
        per_channel=True,
        op_types_to_quantize=products,
        nodes_to_quantize=[
            node.name
            for node in graph.node
            if node.op_type in products and node.input[1] in weights
        ],
        extra_options={
            "ActivationSymmetric": True,
            "OpTypesToExcludeOutputQuantization": products,
            "QuantizeBias": False,
        },
    )


def fp8_products(source: Path, target: Path) -> None:
    """The same ranges, spread over those of 8-bit floats."""
    int8_products(source, target)
    model = version_converter.convert_version(onnx.load(target), FP8_OPSET)
    model.ir_version = max(model.ir_version, helper.find_min_ir_version_for(model.opset_import))
    nodes = [node for node in model.graph.node if node.op_type.endswith("uantizeLinear")]
    scales = {node.input[1] for node in nodes}
    for tensor in model.graph.initializer:
        if tensor.name in scales:
            values = numpy_helper.to_array(tensor) * np.float32(LARGEST_INT8 / LARGEST_FP8)
        elif tensor.data_type == TensorProto.INT8:
            values = numpy_helper.to_array(tensor) * np.float32(LARGEST_FP8 / LARGEST_INT8)
            values = values.astype(FP8)
        else:
            continue
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(values), tensor.name))
    del model.graph.value_info[:]
    onnx.save(model, target)


FORMS = {form.__name__: form for form in (qdq, dynamic, int8_products, fp8_products)}


def peer_error(model: Path, rows: slice) -> float:
    """With no rewrites, which would put in 8-bit kernels that saturate on some processors."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    inputs, expected = (tensors_in(model.parent / part, rows) for part in ("inputs", "expected"))
    return max(map(distance, session.run(list(expected), inputs), expected.values()))


def write(plain: Path, file: Quantised, folder: Path) -> None:
    # The quantiser writes beside its source, which others are reading.
    shutil.copytree(plain, folder, copy_function=os.link)
    model = folder / "model.onnx"
    source = model.rename(folder / "float.onnx")
    FORMS[file.form](source, model)
    source.unlink()
    (folder / PEER_ERROR).write_text(json.dumps(peer_error(model, file.rows)))


if __name__ == "__main__":
    workload, name = Path(sys.argv[1]), sys.argv[2]
    made(workload.parent / name, partial(write, workload, QUANTISED[name]))
