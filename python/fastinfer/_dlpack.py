"""DLPack, by which libraries share tensors: reading another's capsule, and making one of ours."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64

import numpy as np

from . import _elements
from ._c import FI_DEVICE_CPU, FI_MEMORY_DEVICE, FI_MEMORY_HOST
from ._tensors import View, array_at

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


def device_of(device: int) -> tuple[int, int]:
    return (CPU, 0) if device == FI_DEVICE_CPU else (CUDA, device)


def capsule_of(tensor: View, device: int) -> object:
    """It keeps the memory alive."""
    (element, _, shape), address, owner = tensor
    code, bits = _elements.to_dlpack(element)
    # A capsule needs destructors in C, so NumPy makes it, and we correct what it says.
    capsule = array_at(address, shape, np.dtype(f"uint{bits}"), owner).__dlpack__()
    described = _tensor_in(capsule)
    described.code = code
    described.device_type, described.device_id = device_of(device)
    return capsule
