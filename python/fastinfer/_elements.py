"""The types of a tensor's elements, as fastinfer, ONNX Runtime, NumPy and DLPack each name them."""

import functools
import importlib
import sys
from typing import NamedTuple

import numpy as np


class Element(NamedTuple):
    onnx_name: str
    name: str  # in NumPy or ml_dtypes, and in PyTorch
    dlpack: tuple[int, int] | None  # its code and its bits; DLPack packs types of four bits


# By fi_type.
ELEMENTS = {
    1: Element("float", "float32", (2, 32)),
    2: Element("uint8", "uint8", (1, 8)),
    3: Element("int8", "int8", (0, 8)),
    4: Element("uint16", "uint16", (1, 16)),
    5: Element("int16", "int16", (0, 16)),
    6: Element("int32", "int32", (0, 32)),
    7: Element("int64", "int64", (0, 64)),
    9: Element("bool", "bool", (6, 8)),
    10: Element("float16", "float16", (2, 16)),
    11: Element("double", "float64", (2, 64)),
    12: Element("uint32", "uint32", (1, 32)),
    13: Element("uint64", "uint64", (1, 64)),
    16: Element("bfloat16", "bfloat16", (4, 16)),
    17: Element("float8e4m3fn", "float8_e4m3fn", (10, 8)),
    18: Element("float8e4m3fnuz", "float8_e4m3fnuz", (11, 8)),
    19: Element("float8e5m2", "float8_e5m2", (12, 8)),
    20: Element("float8e5m2fnuz", "float8_e5m2fnuz", (13, 8)),
    21: Element("uint4", "uint4", None),
    22: Element("int4", "int4", None),
    23: Element("float4e2m1", "float4_e2m1fn", None),
}


@functools.cache
def to_numpy(element: int) -> np.dtype:
    name = ELEMENTS[element].name
    if name not in np.sctypeDict:
        importlib.import_module("ml_dtypes")  # which teaches NumPy the other names
    return np.dtype(name)


@functools.cache
def from_numpy(dtype: np.dtype) -> int:
    for element, known in ELEMENTS.items():
        if known.name == dtype.name and dtype.isnative:
            return element
    raise TypeError(f"fastinfer has no type like {dtype}")


@functools.cache
def to_torch(element: int) -> object:
    return getattr(sys.modules["torch"], ELEMENTS[element].name)


@functools.cache
def from_torch(dtype: object) -> int:
    for element, known in ELEMENTS.items():
        if f"torch.{known.name}" == str(dtype) and known.dlpack:
            return element
    raise TypeError(f"fastinfer has no type like {dtype}")


def to_dlpack(element: int) -> tuple[int, int]:
    known = ELEMENTS[element]
    if not known.dlpack:
        raise TypeError(f"only a NumPy array can hold {known.name}")
    return known.dlpack


@functools.cache
def from_dlpack(code: int, bits: int, lanes: int) -> int:
    for element, known in ELEMENTS.items():
        if known.dlpack == (code, bits) and lanes == 1:
            return element
    raise TypeError(f"fastinfer has no type like DLPack's code {code} with {lanes}x{bits} bits")
