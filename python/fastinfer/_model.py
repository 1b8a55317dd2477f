"""An fi_model, and what it declares."""

import contextlib
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import _c
from ._elements import ELEMENTS

LARGEST_COPIED_FILE = 2**31  # protobuf's limit, so only an engine is larger


@dataclass
class NodeArg:
    """An input or output, as the model declares it."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]  # a size that may vary is its symbol, or None if it has none


@dataclass(frozen=True)
class Footprint:
    """The memory that a session holds. The arrays that its runs return are not counted."""

    weight_bytes: int  # on the GPU
    working_bytes: int  # on the GPU
    pinned_bytes: int  # on the host


def node_arg(info: _c.fi_tensor_info) -> NodeArg:
    element = ELEMENTS[info.type].onnx_name if info.type else "undefined"
    shape = [
        info.shape[axis] if info.shape[axis] >= 0 else _c.text(info.symbols[axis]) or None
        for axis in range(info.rank)
    ]
    return NodeArg(_c.text(info.name), f"tensor({element})", shape)


def free_with(owner: object, free: Callable[[int], Any], handle: int, needed: object) -> None:
    """Frees the handle once its owner has gone, and keeps `needed` alive until after that."""
    finalizer = weakref.finalize(owner, lambda _: free(handle), needed)
    finalizer.atexit = False  # a daemon thread may be in the middle of a run


def _load(source: str | os.PathLike | bytes, options: _c.fi_options) -> tuple[int, bytes | None]:
    """Returns an fi_model, and any bytes that it borrows."""
    if isinstance(source, bytes):
        return _c.call(_c.load_memory, source, len(source), options), source
    path = _c.path(source)
    # Programs export over a file that a session has loaded, which a mapping would not survive.
    with contextlib.suppress(OSError, MemoryError, _c.Error):
        if os.path.isfile(path) and os.path.getsize(path) < LARGEST_COPIED_FILE:
            with open(path, "rb") as file:
                return _load(file.read(), options)
    # Given the path, the library finds external weights, and names the file in its errors.
    return _c.call(_c.load_file, path, options), None


class Model:
    def __init__(self, source: str | os.PathLike | bytes, options: _c.fi_options) -> None:
        self.handle, borrowed = _load(source, options)
        free_with(self, _c.model_free, self.handle, borrowed)
        # What loads it again, even from another working folder.
        self.source: str | bytes = borrowed or os.path.abspath(source)
        self.device: int = options.device
        self.inputs: list[_c.fi_tensor_info] = [
            _c.input_info(self.handle, index)[0] for index in range(_c.input_count(self.handle))
        ]
        self.outputs: list[_c.fi_tensor_info] = [
            _c.output_info(self.handle, index)[0] for index in range(_c.output_count(self.handle))
        ]

    def node_name(self, index: int) -> str:
        return _c.text(_c.node(self.handle, index)[0].name)
