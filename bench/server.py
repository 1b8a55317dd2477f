"""Drives build/serving, which serves a model as a server would."""

import json
import os
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

Sizes = Mapping[str, int]
"""Of the inputs' named axes. One that is left out is 1."""


@dataclass
class Answer:
    """Counts run from the start of the process, and bytes are those held after the command."""

    ms: float
    compiled: int
    tuned: int
    allocations: int
    host_bytes: int
    resident_bytes: int
    weight_bytes: int
    working_bytes: int
    pinned_bytes: int
    gpu_bytes: int
    differing_runs: int
    loads: int


def shapes_text(graph: onnx.GraphProto, sizes: Sizes) -> str:
    shapes = [tensor.type.tensor_type.shape.dim for tensor in graph.input]
    return " ".join(
        "x".join(str(axis.dim_value or sizes.get(axis.dim_param, 1)) for axis in shape)
        for shape in shapes
    )


def serve(
    program: Path, model: Path, commands: Iterable[tuple[str, Sizes]], **environment: str
) -> list[Answer]:
    """In one process, whose disk cache starts empty so that no compiling goes unseen."""
    graph = onnx.load(model, load_external_data=False).graph
    script = "".join(f"{command} {shapes_text(graph, sizes)}\n" for command, sizes in commands)
    with TemporaryDirectory() as cache:
        printed = subprocess.run(
            [program, model],
            env=os.environ | {"FASTINFER_CACHE_DIR": cache} | environment,
            input=script,
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout
    return [Answer(**json.loads(line)) for line in printed.splitlines()]
