"""What an architecture is, and how it is exported."""

import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..workloads.export import save_tensors

OPSET = 18
# An input's shape. A string names a size that varies, and the type is float32 unless it is given.
Shape = tuple[int | str, ...]
Sizes = dict[str, int]


@dataclass(frozen=True)
class Tokens:
    """Integers from 0 up to `limit`."""

    shape: Shape
    limit: int = 100


@dataclass(frozen=True)
class Mask:
    """Ones, with zeros at the end of the first row."""

    shape: Shape


Input = Shape | Tokens | Mask


def shape_of(given: Input) -> Shape:
    return given if isinstance(given, tuple) else given.shape


def draw(given: Input, sizes: Sizes) -> Tensor:
    shape = [sizes[size] if isinstance(size, str) else size for size in shape_of(given)]
    if isinstance(given, Tokens):
        return torch.randint(given.limit, shape)
    if isinstance(given, Mask):
        mask = torch.ones(shape, dtype=torch.long)
        mask[0, -2:] = 0
        return mask
    return torch.randn(shape)


class Adapter(nn.Module):
    """Gives a model positional inputs, and tensors as its outputs."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(self.model, *inputs)


def step_with_past(
    model: nn.Module, tokens: Tensor, mask: Tensor, positions: Tensor, *past: Tensor
) -> tuple[Tensor, ...]:
    """For an Adapter: the inputs and outputs that optimum gives a decoder."""
    cache = transformers.DynamicCache()
    for layer in range(len(past) // 2):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    logits = model(tokens, mask, positions, cache).logits
    return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


@dataclass(frozen=True)
class Architecture:
    name: str
    build: Callable[[], nn.Module]
    inputs: Sequence[Input]
    traced: Sizes
    tested: Sizes

    def model(self) -> nn.Module:
        """Libraries start some scales at 0 and all statistics at 1, which would hide faults."""
        torch.manual_seed(0)
        model = self.build().eval().requires_grad_(False)
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.dim() == 1 and tensor.min() == tensor.max():
                is_scale = name.endswith(("weight", "gamma", "running_var"))
                tensor.uniform_(*((0.6, 1.2) if is_scale else (-0.2, 0.2)))
        return model

    def example(self, sizes: Sizes) -> dict[str, Tensor]:
        torch.manual_seed(1)
        return {f"input{i}": draw(given, sizes) for i, given in enumerate(self.inputs)}

    def export(self, model: nn.Module, folder: Path, dynamo: bool) -> None:
        """Writes model.onnx, and inputs/ at the sizes that were not traced."""
        example = self.example(self.traced)
        axes = [
            {axis: size for axis, size in enumerate(shape_of(given)) if isinstance(size, str)}
            for given in self.inputs
        ]
        automatic = tuple(dict.fromkeys(varying, torch.export.Dim.AUTO) for varying in axes)
        options: dict[str, Any] = (
            {"dynamic_shapes": (automatic,) if isinstance(model, Adapter) else automatic}
            if dynamo
            else {"dynamic_axes": dict(zip(example, axes, strict=True))}
        )
        folder.mkdir(parents=True)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model,
                tuple(example.values()),
                str(folder / "model.onnx"),
                input_names=list(example),
                opset_version=OPSET,
                dynamo=dynamo,
                external_data=False,
                verbose=False,
                **options,
            )
        save_tensors(folder / "inputs", self.example(self.tested))


def write_missing(parent: Path, writers: dict[str, Callable[[Path], None]]) -> bool:
    """True if any failed. A folder is written elsewhere and moved, so if it exists it is whole."""
    parent.mkdir(parents=True, exist_ok=True)
    for name, write in writers.items():
        if (parent / name).exists():
            continue
        with TemporaryDirectory(dir=parent.parent) as scratch:
            try:
                write(Path(scratch, name))
                Path(scratch, name).rename(parent / name)
            except Exception as error:  # exporters and downloads raise many kinds
                print(f"{name}: {error!r:.1500}", file=sys.stderr)
    return not all((parent / name).exists() for name in writers)
