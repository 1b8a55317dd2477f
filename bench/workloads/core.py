"""The Workload record, and the seeded weights and inputs that all workloads share."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

Size = Literal["tiny", "full"]
Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Workload:
    """A model, its inputs, and how to export it."""

    name: str
    summary: str
    build: Callable[[Size], nn.Module]
    """Returns the seeded float32 module, in eval mode, on the default device."""
    make_inputs: Callable[..., Inputs]
    """Takes the size, then `dims[size]` as keywords."""
    dims: Mapping[Size, Mapping[str, int]]
    output_names: tuple[str, ...]
    opset: int
    dynamic_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    float32_inputs: tuple[str, ...] = ()
    """Inputs that stay float32 when the module runs in lower precision."""
    random: bool = False
    """The graph draws random numbers, so its output cannot be compared."""
    drifts_on_gpu: bool = False
    """PyTorch's float32 result is less accurate on a GPU, so the reference comes from the CPU."""
    tolerance: float = 1e-4
    """How far two float32 implementations may differ, relative to the largest output."""

    def inputs(self, size: Size, dtype: torch.dtype = torch.float32, **dims: int) -> Inputs:
        """Seeded inputs on the default device, in the order of `forward`'s arguments.

        `dtype` is the module's precision; `dims` overrides entries of `self.dims[size]`.
        """
        device = _default_device()
        with torch.device("cpu"):
            made = self.make_inputs(size, **{**self.dims[size], **dims})
        return {
            name: x.to(device, dtype)
            if x.is_floating_point() and name not in self.float32_inputs
            else x.to(device)
            for name, x in made.items()
        }

    def odd_dims(self) -> dict[str, int]:
        """Small sizes for the dynamic axes that differ from the traced ones and from each other."""
        return {name: n + 5 + 8 * i for i, (name, n) in enumerate(self.dims["tiny"].items())}


def exporting() -> bool:
    """True while an ONNX exporter traces `forward`.

    Selects the spelling that gives the published graph where PyTorch has a faster equivalent.
    """
    return torch.onnx.is_in_onnx_export()


def rng(name: str) -> np.random.Generator:
    """A random stream that depends on `name` alone, not on the device or the torch version."""
    return np.random.default_rng(zlib.crc32(name.encode()))


def normal(name: str, *shape: int) -> Tensor:
    """Seeded standard normal values."""
    return torch.from_numpy(rng(name).standard_normal(shape, dtype=np.float32))


def integers(name: str, stop: int, *shape: int) -> Tensor:
    """Seeded int64 values in [0, stop)."""
    return torch.from_numpy(rng(name).integers(0, stop, shape, dtype=np.int64))


def picture(batch: int, height: int, width: int) -> Tensor:
    """RGB images in [0, 1], NCHW: waves and grain, with a tint and contrast of their own."""
    random = rng("picture")
    y, x = np.mgrid[:height, :width]
    planes = []
    for _ in range(batch * 3):
        plane = random.uniform(0.25, 0.75) + random.normal(0, random.uniform(0.02, 0.1), y.shape)
        for scale in (0.03, 0.15, 0.7):
            fy, fx = random.normal(0, scale, 2)
            plane += random.uniform(0, 0.2) * np.sin(fy * y + fx * x + random.uniform(0, math.tau))
        planes.append(plane.clip(0, 1).astype(np.float32))
    return torch.from_numpy(np.stack(planes)).reshape(batch, 3, height, width)


def seeded(
    make: Callable[[], nn.Module],
    gains: Mapping[str, float],
    offsets: Mapping[str, float] | None = None,
    centred: Sequence[str] = (),
) -> nn.Module:
    """Constructs `make()` without storage, then fills each tensor once.

    By default a layer preserves the variance of its input. The other arguments pick tensors
    by globs on their names, the last match winning: `gains` multiplies, `offsets` then shifts,
    and `centred` makes each filter sum to zero, so that the mean a ReLU leaves does not drown
    the signal. Constant tables made with `torch.from_numpy` keep their values.
    """
    device = _default_device()
    with torch.device("meta"):
        model = make().eval().requires_grad_(False)
    if device.type == "meta":
        return model.to(device)

    def draw(name: str, old: Tensor) -> Tensor:
        if not old.is_meta:
            return old
        if not old.is_floating_point():
            return torch.zeros_like(old, device="cpu")
        path, _, key = name.rpartition(".")
        mean, std = _moments(model.get_submodule(path), key, old)
        gain, offset = _lookup(gains, name, 1.0), _lookup(offsets or {}, name, 0.0)
        values = _uniform(name, old.shape, gain * mean + offset, gain * std)
        if any(fnmatchcase(name, pattern) for pattern in centred):
            values -= values.mean(tuple(range(1, old.dim())), np.float64, keepdims=True)
        return torch.from_numpy(values)

    tensors = model.state_dict()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        drawn = pool.map(draw, tensors, tensors.values())
        state = {name: x.to(device) for name, x in zip(tensors, drawn, strict=True)}
    model.load_state_dict(state, assign=True)
    return model


def _default_device() -> torch.device:
    return torch.empty(0).device


def _lookup(rules: Mapping[str, float], name: str, default: float) -> float:
    matches = [value for pattern, value in rules.items() if fnmatchcase(name, pattern)]
    return matches[-1] if matches else default


def _moments(module: nn.Module, key: str, tensor: Tensor) -> tuple[float, float]:
    """The mean and standard deviation of one tensor of `module`, before gain and offset."""
    if key in ("bias", "running_mean"):
        return 0.0, 0.1
    if isinstance(module, nn.BatchNorm2d | nn.GroupNorm | nn.LayerNorm):
        return 1.0, 0.2
    if isinstance(module, nn.Embedding):
        return 0.0, 1.0
    if isinstance(module, nn.ConvTranspose1d | nn.ConvTranspose2d):
        taps = math.prod(module.kernel_size) / math.prod(module.stride)
        return 0.0, (taps * module.in_channels / module.groups) ** -0.5
    return 0.0, math.prod(tensor.shape[1:]) ** -0.5


def _uniform(name: str, shape: torch.Size, mean: float, std: float) -> np.ndarray:
    span = std * math.sqrt(12)
    values = rng(name).random(tuple(shape), dtype=np.float32)
    values *= span
    values += mean - span / 2
    return values
