"""Writes a workload's ONNX model, inputs and expected outputs."""

import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from .core import Inputs, Size, Workload

DYNAMO_MIN_OPSET = 18


def export(
    workload: Workload, size: Size, out: Path, dynamo: bool = False, expected: bool = True
) -> Path:
    """Writes `out/NAME/{model.onnx,inputs/,expected/}` and returns `out/NAME`."""
    folder = out / workload.name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx.data").unlink(missing_ok=True)
    for stale in (folder / "inputs", folder / "expected"):
        if stale.exists():
            shutil.rmtree(stale)

    # The graph comes from the CPU, so it does not depend on which GPU is present.
    with torch.device("cpu"):
        model, inputs = workload.build(size), workload.inputs(size)
        # Dynamic axes are traced at their tiny extent: the same graph, much sooner.
        example = workload.inputs(size, **workload.dims["tiny" if workload.dynamic_axes else size])
    write = _write_with_dynamo if dynamo else _write_with_torchscript
    with torch.no_grad():
        write(workload, model, example, folder / "model.onnx")

    save_tensors(folder / "inputs", inputs)
    if expected and not workload.random:
        save_tensors(folder / "expected", reference(workload, model, inputs))
    return folder


def reference(workload: Workload, model: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
    """The outputs with TF32 off. May move `model` to the GPU."""
    device = "cuda" if torch.cuda.is_available() and not workload.drifts_on_gpu else "cpu"
    with torch.no_grad(), _no_tf32():
        result = model.to(device)(*(x.to(device) for x in inputs.values()))
    outputs = result if isinstance(result, tuple) else (result,)
    return {name: y.cpu() for name, y in zip(workload.output_names, outputs, strict=True)}


@contextmanager
def _no_tf32() -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def save_tensors(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    folder.mkdir()
    for name, tensor in tensors.items():
        np.save(folder / f"{name}.npy", tensor.contiguous().numpy())


def _write_with_torchscript(
    workload: Workload, model: nn.Module, example: Inputs, path: Path
) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", "Constant folding - Only steps=1")
        draft = Path(scratch) / path.name
        torch.onnx.export(
            model,
            tuple(example.values()),
            str(draft),
            input_names=list(example),
            output_names=list(workload.output_names),
            dynamic_axes={name: dict(axes) for name, axes in workload.dynamic_axes.items()},
            opset_version=workload.opset,
            dynamo=False,
        )
        if len(list(draft.parent.iterdir())) == 1:
            draft.replace(path)
        else:  # Past 2 GB the exporter writes one file per tensor; gather them into one.
            data = path.with_name(f"{path.name}.data")
            onnx.save(onnx.load(draft), path, save_as_external_data=True, location=data.name)
            shutil.copymode(path, data)  # onnx makes it readable by its owner alone


def _write_with_dynamo(workload: Workload, model: nn.Module, example: Inputs, path: Path) -> None:
    shapes = tuple(dict(workload.dynamic_axes.get(name, {})) or None for name in example)
    torch.onnx.export(
        model,
        tuple(example.values()),
        str(path),
        input_names=list(example),
        output_names=list(workload.output_names),
        dynamic_shapes=shapes if workload.dynamic_axes else None,
        opset_version=max(workload.opset, DYNAMO_MIN_OPSET),
        dynamo=True,
        # onnxscript 0.5's BatchNorm folding gives two convolutions of one input the same bias.
        optimize=not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()),
        external_data=False,  # still used past 2 GB
        verbose=False,
    )
