"""Dense tensors as tuples, which are quick to make and compare, and as arrays of fi_tensor."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._c import FI_MAX_RANK, fi_tensor

# An fi_type, an fi_memory and a shape.
Form = tuple[int, int, tuple[int, ...]]
# A form, the address of the first element, and an object that keeps that memory alive.
View = tuple[Form, int, Any]

ABSENT: View = (0, 0, ()), 0, None  # an optional input that keeps its default


@functools.lru_cache(maxsize=1024)
def _blank_tensors(forms: tuple[Form, ...]) -> ctypes.Array[fi_tensor]:
    # The library refuses a rank that is too high.
    tensors = [
        fi_tensor(element, len(shape), shape[:FI_MAX_RANK], None, memory)
        for element, memory, shape in forms
    ]
    return (fi_tensor * len(tensors))(*tensors)


def tensors_of(views: Sequence[View]) -> ctypes.Array[fi_tensor]:
    blank = _blank_tensors(tuple([view[0] for view in views]))
    tensors = type(blank).from_buffer_copy(blank)
    for index, view in enumerate(views):
        tensors[index].data = view[1]
    return tensors


def form_of(tensor: fi_tensor) -> Form:
    return tensor.type, tensor.memory, tuple(tensor.shape[: tensor.rank])


def array_at(address: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Neither owns the memory nor touches it."""
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory))
