"""The arrays that a run takes and returns. A family is those of one library on one device."""

import functools
import operator
import sys
from collections.abc import Iterable
from itertools import groupby, repeat
from typing import Any

import numpy as np

from . import _dlpack, _elements
from ._c import FI_DEVICE_CPU, FI_MEMORY_DEVICE, FI_MEMORY_HOST
from ._tensors import Form, View

# A CUDA stream, or 0 to let the library make one; and an object that keeps it alive.
Stream = tuple[int, Any]

# A decoder has 60 tensors and more. From this many on, map() is quicker than a loop in Python.
MANY = 6
_device_of, _dtype_of, _shape_of = map(operator.attrgetter, ("device", "dtype", "shape"))


class Family:
    """NumPy's arrays, and whatever can become one. Other families replace what they need to."""

    # Among a run's inputs, the highest decides its stream and the family of its outputs.
    precedence = 0
    device = FI_DEVICE_CPU
    memory = FI_MEMORY_HOST

    def stream(self) -> Stream:
        return 0, None

    def view(self, array: Any, stream: int) -> View:
        """Of a dense form of the array, which is ready for work on the stream."""
        if not isinstance(array, np.ndarray):
            array = np.from_dlpack(array) if hasattr(array, "__dlpack__") else np.asarray(array)
        flags = array.flags
        if not (flags.c_contiguous and flags.aligned):
            array = array.copy()
        form = _elements.from_numpy(array.dtype), self.memory, array.shape
        return form, array.ctypes.data, array

    def views(self, arrays: list[Any], stream: int) -> Iterable[View]:
        return map(self.view, arrays, repeat(stream))

    def empty(self, forms: list[Form]) -> tuple[list[Any], list[int]]:
        """New arrays, and their addresses."""
        arrays = [np.empty(shape, _elements.to_numpy(element)) for element, _, shape in forms]
        return arrays, [array.ctypes.data for array in arrays]

    def copy(self, array: Any) -> Any:
        """Of one that `empty` made. It may still be under way on the family's stream."""
        return array.copy()


class Foreign(Family):
    """Another library's tensors on a GPU, which DLPack lets us read but not make."""

    precedence = 2

    def __init__(self, device: int) -> None:
        self.device = device

    def stream(self) -> Stream:
        return _dlpack.LEGACY_STREAM, None

    def view(self, array: Any, stream: int) -> View:
        capsule = array.__dlpack__(stream=stream)
        if not _dlpack.is_dense(capsule):
            raise ValueError(f"a {type(array).__name__} on a GPU must be contiguous")
        return _dlpack.view(capsule)


class CuPy(Family):
    precedence = 3
    memory = FI_MEMORY_DEVICE

    def __init__(self, device: int) -> None:
        self.device = device
        self._cupy = sys.modules["cupy"]

    def stream(self) -> Stream:
        stream = self._cupy.cuda.get_current_stream(self.device)
        return stream.ptr or _dlpack.LEGACY_STREAM, stream

    def view(self, array: Any, stream: int) -> View:
        with self._cupy.cuda.Device(self.device):
            dense = array if array.flags.c_contiguous else array.copy()
            return _dlpack.view(dense.__dlpack__(stream=stream))

    def empty(self, forms: list[Form]) -> tuple[list[Any], list[int]]:
        with self._cupy.cuda.Device(self.device):
            arrays = [self._cupy.empty(form[2], _elements.to_numpy(form[0])) for form in forms]
        return arrays, [array.data.ptr for array in arrays]

    def copy(self, array: Any) -> Any:
        with self._cupy.cuda.Device(self.device):
            return array.copy()


class Torch(Family):
    def __init__(self, device: Any) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"fastinfer cannot use a tensor on {device}")
        self._torch, self._torch_device = sys.modules["torch"], device
        self.precedence = 1
        if device.type == "cuda":
            self.precedence, self.device, self.memory = 4, device.index, FI_MEMORY_DEVICE

    def stream(self) -> Stream:
        if self.device == FI_DEVICE_CPU:
            return super().stream()
        # As Triton does: torch.cuda.current_stream builds an object, which takes microseconds.
        return self._torch._C._cuda_getCurrentRawStream(self.device) or _dlpack.LEGACY_STREAM, None

    def view(self, array: Any, stream: int) -> View:
        # On a GPU no family precedes this one, so the stream is PyTorch's own.
        dense = array.contiguous()
        # PyTorch may put off a negation, or the writing of zeros. A copy holds the values.
        if dense.is_neg() or dense._is_zerotensor():
            dense = dense.clone()
        form = _elements.from_torch(dense.dtype), self.memory, dense.shape
        address, offset = dense.data_ptr(), dense.storage_offset()
        if offset and address == offset * dense.element_size():
            address = 0  # it has no storage, which the library reports
        return form, address, dense

    def views(self, arrays: list[Any], stream: int) -> Iterable[View]:
        kind = self._torch.Tensor
        is_plain = (
            len(arrays) >= MANY
            and all(map(kind.is_contiguous, arrays))
            and not any(map(kind.is_neg, arrays))
            and not any(map(kind.storage_offset, arrays))
            # One whose zeros are put off has no address.
            and all(addresses := list(map(kind.data_ptr, arrays)))
        )
        if not is_plain:
            return map(self.view, arrays, repeat(stream))
        elements = map(_elements.from_torch, map(_dtype_of, arrays))
        forms = zip(elements, repeat(self.memory), map(_shape_of, arrays))
        return zip(forms, addresses, arrays, strict=True)

    def empty(self, forms: list[Form]) -> tuple[list[Any], list[int]]:
        # The fewer arguments PyTorch has to parse, the sooner; and it is slow over an unnamed size.
        torch, tensors = self._torch, []
        firsts: dict[Form, Any] = {}
        for form, alike in groupby(forms):
            count = len(list(alike))
            if (first := firsts.get(form)) is None:
                dtype = _elements.to_torch(form[0])
                first = torch.empty(size=form[2], dtype=dtype, device=self._torch_device)
                tensors.append(firsts.setdefault(form, first))
                count -= 1
            if count:
                tensors += map(torch.empty_like, repeat(first, count))
        return tensors, list(map(torch.Tensor.data_ptr, tensors))

    def copy(self, array: Any) -> Any:
        return array.clone()


NUMPY = Family()
_foreign_on, _cupy_on, _torch_on = map(functools.cache, (Foreign, CuPy, Torch))


def family_of(array: Any) -> Family:
    """Imports nothing: a program that holds a library's array has already done so."""
    if isinstance(array, np.ndarray):
        return NUMPY
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return _torch_on(array.device)
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        return _cupy_on(array.device.id)
    if hasattr(array, "__dlpack_device__"):
        device_type, device = array.__dlpack_device__()
        if device_type in _dlpack.ON_GPU:
            return _foreign_on(device)
    return NUMPY


def alike_runs(arrays: Iterable[Any]) -> list[list[Any]]:
    """Cuts the arrays into stretches, each of which is sure to have one family."""
    runs, torch = [], sys.modules.get("torch")
    for kind, run in groupby(arrays, type):
        if kind is np.ndarray:
            runs.append(list(run))
        elif torch and issubclass(kind, torch.Tensor):
            for _, placed in groupby(run, _device_of):
                runs.append(list(placed))
        else:
            runs += ([array] for array in run)
    return runs
