"""Where the models come from: their sources, or skeletons for a machine with no network.

A skeleton is an ONNX file whose large weights are declared as external data, but left out. Each
notes its mean and spread, with which seeded random numbers take its place.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.external_data_helper import ExternalDataInfo, set_external_data

from ..measure import FEW_THREADS, ROOT

MOST_KEPT_ELEMENTS = 16384
WEIGHTS_FILE = "weights.bin"


def write_skeleton(model_path: Path, skeleton_path: Path) -> None:
    model, offset = onnx.load(model_path), 0
    for tensor in model.graph.initializer:
        if tensor.data_type != tensor.FLOAT or math.prod(tensor.dims) <= MOST_KEPT_ELEMENTS:
            continue
        values = numpy_helper.to_array(tensor)
        tensor.doc_string = json.dumps([float(values.mean()), float(values.std())])
        tensor.raw_data = b""
        set_external_data(tensor, WEIGHTS_FILE, offset, values.nbytes)
        tensor.ClearField("raw_data")
        tensor.ClearField("float_data")
        offset += values.nbytes
    skeleton_path.write_bytes(model.SerializeToString())


def fill_skeleton(skeleton_path: Path, folder: Path) -> None:
    def fill(tensor: onnx.TensorProto) -> None:
        (mean, spread), offset = json.loads(tensor.doc_string), ExternalDataInfo(tensor).offset or 0
        values = np.random.default_rng(offset).random(tuple(tensor.dims), np.float32)
        values *= spread * math.sqrt(12)
        values += mean - spread * math.sqrt(3)
        os.pwrite(weights.fileno(), values.data, offset)

    folder.mkdir()
    shutil.copyfile(skeleton_path, folder / "model.onnx")
    tensors = onnx.load(skeleton_path, load_external_data=False).graph.initializer
    with open(folder / WEIGHTS_FILE, "wb") as weights, ThreadPoolExecutor() as pool:
        list(pool.map(fill, [tensor for tensor in tensors if tensor.external_data]))


def fetch(name: str, folder: Path) -> None:
    command = [sys.executable, "-m", "bench.traffic.sources", name, str(folder.parent)]
    subprocess.run(command, env=os.environ | FEW_THREADS, stdout=sys.stderr, check=True)


def model_path(name: str, skeletons: Path | None) -> Path:
    """Makes the model if it is missing. It is written elsewhere and moved, so it is whole."""
    folder, write = ROOT / "models/traffic" / name, partial(fetch, name)
    if skeletons:
        skeleton = skeletons / f"{name}.onnx"
        folder = ROOT / "models/filled" / f"{name}-{zlib.crc32(skeleton.read_bytes()):08x}"
        write = partial(fill_skeleton, skeleton)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as draft:
            write(Path(draft, name))
            try:
                Path(draft, name).rename(folder)
            except OSError:
                if not folder.exists():  # or another process has made it meanwhile
                    raise
    return folder / "model.onnx"
