"""DLPack, by which libraries share tensors: reading another's capsule, and making one of ours."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64
from typing import Any

import numpy as np

from . import _elements
from ._c import FI_DEVICE_CPU, FI_MEMORY_DEVICE, FI_MEMORY_HOST
from ._tensors import Form, View, array_at

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
ON_GPU = CUDA, CUDA_MANAGED
LEGACY_STREAM = 1  # CUDA's default stream, to the driver as well as to DLPack


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_size_t),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(c_size_t, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> DLTensor:
    return DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def is_dense(capsule: object) -> bool:
    tensor, dense_stride = _tensor_in(capsule), 1
    shape = tensor.shape[: tensor.ndim]
    if not tensor.strides or 0 in shape:
        return True
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1 and tensor.strides[axis] != dense_stride:
            return False
        dense_stride *= shape[axis]
    return True


def view(capsule: object) -> View:
    """Of a dense tensor. The capsule is not consumed, so it releases the tensor when it dies."""
    tensor = _tensor_in(capsule)
    form = (
        _elements.from_dlpack(tensor.code, tensor.bits, tensor.lanes),
        FI_MEMORY_DEVICE if tensor.device_type in ON_GPU else FI_MEMORY_HOST,
        tuple(tensor.shape[: tensor.ndim]),
    )
    return form, tensor.data + tensor.byte_offset, capsule


class Loan:
    """Offers a library's from_dlpack some memory that is ready on any stream, for it to copy."""

    def __init__(self, form: Form, address: int, device: int) -> None:
        element, _, shape = form
        self._code, bits = _elements.to_dlpack(element)
        self._array = array_at(address, shape, np.dtype(f"uint{bits}"))
        self._device = (CPU, 0) if device == FI_DEVICE_CPU else (CUDA, device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, **_: Any) -> object:
        # A capsule needs destructors in C, so NumPy makes it, and we correct what it says.
        capsule = self._array.__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.code = self._code
        tensor.device_type, tensor.device_id = self._device
        return capsule
