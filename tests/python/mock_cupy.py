"""As much of CuPy as the Python package uses, on the driver alone, so that the emulator will do.

Like CuPy, it queues its copies on the current stream, which the emulator puts off.
"""

import contextlib
import ctypes
import weakref
from ctypes import POINTER, byref, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_void_p
from types import SimpleNamespace

import numpy as np

LEGACY, NON_BLOCKING, DLPACK_CUDA = 1, 1, 2
DLPACK_KINDS = "iuf"

_driver = ctypes.CDLL("libcuda.so.1")
ctypes.pythonapi.PyCapsule_New.restype = ctypes.py_object
ctypes.pythonapi.PyCapsule_GetPointer.restype = c_void_p


def _cuda(function, *arguments):
    words = [c_size_t(x) if isinstance(x, int) else x for x in arguments]
    assert _driver[function](*words) == 0, function


@contextlib.contextmanager
def primary_context():
    context = c_void_p()
    _cuda("cuInit", 0)
    _cuda("cuDevicePrimaryCtxRetain", byref(context), 0)
    _cuda("cuCtxPushCurrent_v2", context)
    yield
    _cuda("cuCtxPopCurrent_v2", byref(context))
    _cuda("cuDevicePrimaryCtxRelease_v2", 0)


class Stream:
    def __init__(self):
        handle = c_void_p()
        _cuda("cuStreamCreate", byref(handle), NON_BLOCKING)
        self.ptr = handle.value
        weakref.finalize(self, _cuda, "cuStreamDestroy_v2", self.ptr)

    def __enter__(self):
        _streams.append(self)
        return self

    def __exit__(self, *_):
        _streams.pop()


_streams = [SimpleNamespace(ptr=0)]
cuda = SimpleNamespace(
    Stream=Stream, Device=contextlib.nullcontext, get_current_stream=lambda _: _streams[-1]
)


def _stream():
    return _streams[-1].ptr or LEGACY


class DLManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_size_t),
        ("manager_and_deleter", c_void_p * 2),
    )


class ndarray:
    def __init__(self, layout, address, base=None):
        """`layout` is a NumPy array with the same type, shape and strides."""
        self.layout, self.flags, self.base = layout, layout.flags, base
        self.data, self.device = SimpleNamespace(ptr=address), SimpleNamespace(id=0)
        self.streams_made_to_wait = []

    @property
    def T(self):
        return ndarray(self.layout.T, self.data.ptr, self)

    def get(self):
        host = np.empty_like(self.layout)
        _cuda("cuMemcpyDtoHAsync_v2", host.ctypes.data, self.data.ptr, host.nbytes, _stream())
        _cuda("cuStreamSynchronize", _stream())
        return host

    def copy(self):
        if not self.flags.c_contiguous:
            return asarray(self.get())
        copy = empty(self.layout.shape, self.layout.dtype)
        _cuda("cuMemcpyDtoDAsync_v2", copy.data.ptr, self.data.ptr, self.layout.nbytes, _stream())
        return copy

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.device.id

    def __dlpack__(self, *, stream=None):
        if stream not in (-1, _stream()):
            self.streams_made_to_wait.append(stream)
            _cuda("cuStreamSynchronize", _stream())
        layout, offset = self.layout, 256 if self.data.ptr else 0
        sizes = c_int64 * layout.ndim
        tensor = DLManagedTensor(
            data=self.data.ptr - offset,
            byte_offset=offset,
            device=self.__dlpack_device__(),
            ndim=layout.ndim,
            code=DLPACK_KINDS.index(layout.dtype.kind),
            bits=8 * layout.itemsize,
            lanes=1,
            shape=sizes(*layout.shape),
            strides=sizes(*(stride // layout.itemsize for stride in layout.strides)),
        )
        capsule = ctypes.pythonapi.PyCapsule_New(byref(tensor), b"dltensor", None)
        exported.append((self, tensor))
        return capsule


exported = []  # in place of deleters; the tests clear it


def empty(shape, dtype):
    layout, address = np.empty(shape, dtype), c_size_t()
    if layout.nbytes:
        _cuda("cuMemAlloc_v2", byref(address), layout.nbytes)
    array = ndarray(layout, address.value)
    weakref.finalize(array, _cuda, "cuMemFree_v2", address.value)
    return array


def asarray(host):
    host = np.asarray(host, order="C")
    array = empty(host.shape, host.dtype)
    _cuda("cuMemcpyHtoDAsync_v2", array.data.ptr, host.ctypes.data, host.nbytes, _stream())
    return array


def from_dlpack(producer):
    capsule = producer.__dlpack__(stream=_stream(), max_version=(1, 0))
    address = ctypes.pythonapi.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor")
    tensor = DLManagedTensor.from_address(address)
    assert tuple(tensor.device) == producer.__dlpack_device__() == (DLPACK_CUDA, 0)
    dtype = f"{DLPACK_KINDS[tensor.code]}{tensor.bits // 8}"
    return ndarray(np.empty(tensor.shape[: tensor.ndim], dtype), tensor.data, capsule)
