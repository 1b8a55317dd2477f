"""Dense tensors as tuples, which are quick to make and compare, and as arrays of fi_tensor."""

import ctypes
import functools
import itertools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ._c import FI_MAX_RANK, fi_tensor

# An fi_type, an fi_memory and a shape.
Form = tuple[int, int, tuple[int, ...]]
# A form, the address of the first element, and an object that keeps that memory alive.
View = tuple[Form, int, Any]
Tensors = ctypes.Array[fi_tensor]

ABSENT: View = (0, 0, ()), 0, None  # an optional input that keeps its default


# Through ctypes a field costs as much as all of a tensor does as bytes, and a decoder has hundreds.
_FORM = struct.Struct(f"ii{FI_MAX_RANK}q8xi20x")
_FORM_BYTES = struct.Struct(f"{fi_tensor.data.offset}s8xi20x")
_DATA_WORDS = slice(fi_tensor.data.offset // 8, None, ctypes.sizeof(fi_tensor) // 8)


@functools.lru_cache(maxsize=1024)
def _packed(form: Form) -> bytes:
    element, memory, shape = form
    # The library refuses a rank that is too high.
    return _FORM.pack(element, len(shape), *(*shape, *[0] * FI_MAX_RANK)[:FI_MAX_RANK], memory)


@functools.lru_cache(maxsize=1024)
def _unpacked(head: bytes, memory: int) -> Form:
    element, rank, *sizes = struct.unpack(f"ii{FI_MAX_RANK}q", head)
    return element, memory, tuple(sizes[:rank])


def point_at(tensors: Tensors, positions: Iterable[int], addresses: list[int]) -> None:
    if not addresses:
        return  # an empty view cannot be cast
    data = memoryview(tensors).cast("B").cast("Q")[_DATA_WORDS]
    for position, address in zip(positions, addresses, strict=True):
        data[position] = address


def tensors_of(views: Sequence[View]) -> Tensors:
    packed = b"".join([_packed(view[0]) for view in views])
    tensors = (fi_tensor * len(views)).from_buffer_copy(packed)
    point_at(tensors, range(len(views)), [view[1] for view in views])
    return tensors


def forms_of(tensors: Tensors) -> list[Form]:
    return list(itertools.starmap(_unpacked, _FORM_BYTES.iter_unpack(tensors)))


def array_at(address: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Neither owns the memory nor touches it."""
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory))
