"""Where a client's tensors are: on the GPU, or on the idle driver, which computes nothing."""

import ctypes
import importlib
from typing import Any

import numpy as np
from fastinfer import _dlpack, _families, _session
from fastinfer._c import FI_MEMORY_DEVICE

from ..server import Sizes

FRAMES_IN_PHONEME = 3


class Gpu:
    def __init__(self) -> None:
        self._torch = importlib.import_module("torch")  # the idle driver does without it

    def upload(self, array: np.ndarray) -> Any:
        return self._torch.from_numpy(array).cuda()

    def expect(self, sizes: Sizes) -> None:
        pass

    def wait(self) -> None:
        self._torch.cuda.synchronize()


class IdleArrays(_families.Family):
    """NumPy's arrays, taken to be on the GPU."""

    precedence, device, memory = 4, 0, FI_MEMORY_DEVICE

    def stream(self) -> _families.Stream:
        return _dlpack.LEGACY_STREAM, None


class IdleDriver:
    def __init__(self) -> None:
        driver, arrays = ctypes.CDLL("libcuda.so.1"), IdleArrays()
        ctypes.c_bool.in_dll(driver, "idle_takes_any_pointer").value = True
        self._readback = ctypes.c_int64.in_dll(driver, "idle_readback")
        _session.family_of = lambda array: arrays

    def upload(self, array: np.ndarray) -> Any:
        return array

    def expect(self, sizes: Sizes) -> None:
        """Only speech has sizes that depend on values, and each is taken to be its duration."""
        self._readback.value = FRAMES_IN_PHONEME * min(sizes.values())

    def wait(self) -> None:
        pass
