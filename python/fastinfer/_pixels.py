"""Float NCHW inputs and outputs that are passed as uint8 NHWC."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from . import _c


@dataclass(frozen=True, kw_only=True)
class Pixels:
    """The model sees (byte * scale - mean) / deviation, and an output gets the inverse."""

    bgr: bool = False
    scale: float = 1 / 255
    mean: float | Sequence[float] = 0  # one number, or one for each of the model's channels
    deviation: float | Sequence[float] = 1


def _by_channel(name: str, numbers: float | Sequence[float]) -> tuple[float, ...]:
    if np.shape(numbers) not in ((), (1,), (3,), (4,)):
        raise ValueError(f"{name} must be one number, or 3 or 4, not {numbers!r}")
    return tuple(np.resize(numbers, 4) if np.size(numbers) == 1 else np.asarray(numbers))


def bindings_of(pixels: Mapping[str, Pixels]) -> "ctypes.Array[_c.fi_pixel_binding]":
    bindings = [
        _c.fi_pixel_binding(
            name.encode(),
            each.bgr,
            each.scale,
            _by_channel("mean", each.mean),
            _by_channel("deviation", each.deviation),
        )
        for name, each in pixels.items()
    ]
    return (_c.fi_pixel_binding * len(bindings))(*bindings)
