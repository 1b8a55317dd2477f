"""Dense tensors as tuples, which are quick to make and compare, and as arrays of fi_tensor."""

import ctypes
import functools
import itertools
import math
import operator
import struct
from array import array
from collections.abc import Sequence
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
_ONE_TENSOR = fi_tensor * 1
_form_of, _address_of = operator.itemgetter(0), operator.itemgetter(1)


@functools.lru_cache(maxsize=1024)
def _packed(form: Form) -> bytes:
    element, memory, shape = form
    # The library refuses a rank that is too high.
    return _FORM.pack(element, len(shape), *(*shape, *[0] * FI_MAX_RANK)[:FI_MAX_RANK], memory)


@functools.lru_cache(maxsize=1024)
def _unpacked(head: bytes, memory: int) -> Form:
    element, rank, *sizes = struct.unpack(f"ii{FI_MAX_RANK}q", head)
    return element, memory, tuple(sizes[:rank])


def point_at(tensors: Tensors, positions: Sequence[int], addresses: list[int]) -> None:
    if len(addresses) == 1:
        tensors[positions[0]].data = addresses[0]
    elif addresses:  # an empty view cannot be cast
        data = memoryview(tensors).cast("B").cast("Q")[_DATA_WORDS]
        for position, address in zip(positions, addresses, strict=True):
            data[position] = address


def tensors_of(views: Sequence[View]) -> Tensors:
    if len(views) == 1:
        [(form, address, _)] = views
        tensors = _ONE_TENSOR.from_buffer_copy(_packed(form))
        tensors[0].data = address
        return tensors
    words = array("Q", b"".join(map(_packed, map(_form_of, views))))
    words[_DATA_WORDS] = array("Q", map(_address_of, views))
    return (fi_tensor * len(views)).from_buffer_copy(words)


def forms_of(tensors: Tensors) -> list[Form]:
    return list(itertools.starmap(_unpacked, _FORM_BYTES.iter_unpack(tensors)))


def array_at(address: int, shape: tuple[int, ...], dtype: np.dtype, owner: object) -> np.ndarray:
    """It does not touch the memory, and keeps its owner alive."""
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    return np.ndarray(shape, dtype, memoryview(memory))
