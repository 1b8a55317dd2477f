"""Makes the folders of a decoder: one for plain.onnx and gqa.onnx, and one for int4.onnx."""

import math
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from ..measure import FEW_THREADS, ROOT
from . import DECODERS
from .grouped import grouped_model
from .packed import PackedWeights
from .weights import EMBEDDING, HEAD, Weights

FOLDER = ROOT / "models/decode"


def made(path: Path, write: Callable[[Path], object]) -> Path:
    """It is written elsewhere and moved, so if it exists it is whole."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as draft:
            write(Path(draft, path.name))
            Path(draft, path.name).rename(path)
    return path


def skeleton_path(name: str, skeletons: Path | None) -> Path:
    def export(path: Path) -> None:
        command = [sys.executable, "-m", "bench.decode.export", name, str(path)]
        subprocess.run(command, env=os.environ | FEW_THREADS, stdout=sys.stderr, check=True)

    return made((skeletons or FOLDER) / f"{name}.onnx", export)


def plain_model(skeleton: Path, weights: Weights) -> onnx.ModelProto:
    """A tied head is a Transpose of the embedding, as optimum leaves it."""
    model = onnx.load(skeleton)
    graph = model.graph
    for tensor in list(graph.initializer):
        if tensor.name == HEAD and weights.decoder.is_tied:
            graph.initializer.remove(tensor)
            turn = onnx.helper.make_node("Transpose", [EMBEDDING], [HEAD], "/tie", perm=[1, 0])
            graph.node.insert(0, turn)
        elif tensor.name in weights.shapes:
            tensor.CopyFrom(weights.declared(tensor.name))
    graph.output[0].type.tensor_type.shape.dim[2].dim_value = weights.decoder.vocabulary
    return model


def decoder_folder(name: str, skeletons: Path | None) -> Path:
    def write(folder: Path) -> None:
        folder.mkdir()
        weights = Weights(DECODERS[name], folder)
        with ThreadPoolExecutor() as pool:
            skeleton = pool.submit(skeleton_path, name, skeletons)
            weights.write()
        models = {"plain": plain_model(skeleton.result(), weights), "gqa": grouped_model(weights)}
        for form, model in models.items():
            (folder / f"{form}.onnx").write_bytes(model.SerializeToString())

    return made(FOLDER / name, write)


def packed_folder(name: str) -> Path:
    def write(folder: Path) -> None:
        folder.mkdir()
        weights = PackedWeights(DECODERS[name], folder)
        weights.write()
        (folder / "int4.onnx").write_bytes(grouped_model(weights).SerializeToString())

    return made(FOLDER / f"{name}-int4", write)


def weight_bytes(path: Path) -> int:
    """Of those that the model's file names, with floats in 16 bits."""
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    return sum(
        (1 if tensor.data_type == tensor.UINT8 else 2) * math.prod(tensor.dims)
        for tensor in tensors
        if tensor.external_data
    )
