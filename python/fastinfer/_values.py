"""OrtValue: a tensor on the host or a GPU, for programs that have no other library for those."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _c, _dlpack, _elements
from ._families import NUMPY, family_of
from ._handles import Handle
from ._tensors import Form, View, array_at, tensors_of


class Gpu(Handle):
    def __init__(self, device: int) -> None:
        super().__init__(_c.gpu_open, (device,), _c.gpu_close, None)


_open_gpus: weakref.WeakValueDictionary[int, Gpu] = weakref.WeakValueDictionary()


def gpu_numbered(device: int) -> Gpu:
    return _open_gpus.get(device) or _open_gpus.setdefault(device, Gpu(device))


def device_named(device_type: str, device_id: int) -> int:
    if device_type == "cpu":
        return _c.FI_DEVICE_CPU
    if device_type != "cuda" or device_id < 0:
        raise ValueError(
            f'a device is "cpu", or "cuda" with a number, not {device_type!r} {device_id}'
        )
    return device_id


def form_of(element_type: Any, shape: Sequence[int], device: int) -> Form:
    """The type is NumPy's, or one of ONNX's codes."""
    is_code = isinstance(element_type, int)
    element = element_type if is_code else _elements.from_numpy(np.dtype(element_type))
    sizes = tuple(map(int, shape))
    if element not in _elements.ELEMENTS:
        raise TypeError(f"fastinfer has no type like ONNX's {element}")
    if len(sizes) > _c.FI_MAX_RANK or min(sizes, default=0) < 0 or math.prod(sizes) >= 2**60:
        raise ValueError(f"no tensor can have the shape {list(sizes)}")
    return element, _c.FI_MEMORY_HOST if device == _c.FI_DEVICE_CPU else _c.FI_MEMORY_DEVICE, sizes


def _bytes_in(form: Form) -> int:
    dlpack = _elements.ELEMENTS[form[0]].dlpack
    return math.prod(form[2]) * (dlpack[1] // 8 if dlpack else 1)


def new_value(form: Form, device: int) -> "OrtValue":
    if device == _c.FI_DEVICE_CPU:
        memory = np.empty(_bytes_in(form), np.uint8)
        return OrtValue((form, memory.ctypes.data, memory), device)
    gpu = gpu_numbered(device)
    free = functools.partial(_c.gpu_free, gpu.handle)
    block = Handle(_c.gpu_allocate, (gpu.handle, _bytes_in(form)), free, gpu)
    return OrtValue((form, block.handle, block), device)


def copy_value(to: "OrtValue", source: "OrtValue", stream: int = 0) -> "OrtValue":
    """It follows the work on the stream, or on the default one, and waits. Returns `to`."""
    device = max(to._device, source._device)
    if device == _c.FI_DEVICE_CPU:
        np.copyto(to.numpy(), source.numpy())
        return to
    gpu = gpu_numbered(device)
    _c.call(_c.gpu_copy, gpu.handle, tensors_of([to._view]), tensors_of([source._view]), 1, stream)
    return to


def moved_to(device: int, value: "OrtValue", stream: int = 0) -> "OrtValue":
    """The value itself if it is there."""
    if value._device == device:
        return value
    form = form_of(value.element_type(), value.shape(), device)
    return copy_value(new_value(form, device), value, stream)


class OrtValue:
    """Make one with a class method."""

    def __init__(self, view: View, device: int) -> None:
        self._view, self._device = view, device

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        """On the CPU it shares the memory of a contiguous array."""
        on_host = cls(NUMPY.view(numpy_obj, 0), _c.FI_DEVICE_CPU)
        return moved_to(device_named(device_type, device_id), on_host)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        device = device_named(device_type, device_id)
        return new_value(form_of(element_type, shape, device), device)

    @classmethod
    def from_dlpack(cls, data: Any) -> "OrtValue":
        """Shares the memory of another library's tensor, if that is contiguous."""
        family = family_of(data)
        (element, memory, shape), address, owner = family.view(data, _dlpack.LEGACY_STREAM)
        return cls(((element, memory, tuple(shape)), address, owner), family.device)

    def numpy(self) -> np.ndarray:
        """A copy, if it is on a GPU."""
        (element, _, shape), address, owner = moved_to(_c.FI_DEVICE_CPU, self)._view
        return array_at(address, shape, _elements.to_numpy(element), owner)

    def update_inplace(self, data: "np.ndarray | OrtValue") -> None:
        source = data if isinstance(data, OrtValue) else OrtValue.ortvalue_from_numpy(data)
        if (source.element_type(), source.shape()) != (self.element_type(), self.shape()):
            raise ValueError(f"{self!r} cannot take {source!r}")
        copy_value(self, source)

    def shape(self) -> list[int]:
        return list(self._view[0][2])

    def element_type(self) -> int:
        return self._view[0][0]

    def data_type(self) -> str:
        return f"tensor({_elements.ELEMENTS[self.element_type()].onnx_name})"

    def data_ptr(self) -> int:
        return self._view[1]

    def tensor_size_in_bytes(self) -> int:
        return _bytes_in(self._view[0])

    def device_name(self) -> str:
        return "cpu" if self._device == _c.FI_DEVICE_CPU else "cuda"

    def is_tensor(self) -> bool:
        return True

    def has_value(self) -> bool:
        return True

    def __dlpack__(self, **_: Any) -> object:
        return _dlpack.capsule_of(self._view, self._device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.device_of(self._device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = self.numpy()
        return array.astype(dtype or array.dtype, copy=bool(copy))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle takes the elements, since the address would dangle."""
        return self.ortvalue_from_numpy, (self.numpy().copy(), self.device_name(), self._device)

    def __repr__(self) -> str:
        return f"OrtValue({self.data_type()}, {self.shape()}, {self.device_name()})"
