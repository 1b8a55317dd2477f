"""An fi_model, and what it declares."""

import ctypes
import os
from collections.abc import Callable
from dataclasses import dataclass

from . import _c
from ._elements import ELEMENTS
from ._handles import Handle


@dataclass
class NodeArg:
    """An input or output, as the model declares it."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]  # a size that may vary is its symbol, or None if it has none


@dataclass
class ModelMetadata:
    """What the file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    version: int
    custom_metadata_map: dict[str, str]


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


class Model(Handle):
    def __init__(self, source: str | os.PathLike | bytes, options: _c.fi_options) -> None:
        if isinstance(source, bytes):  # which the library borrows
            super().__init__(_c.load_memory, (source, len(source), options), _c.model_free, source)
        else:
            super().__init__(_c.load_file, (_c.path(source), options), _c.model_free, None)
        self.precision: int = _c.model_options(self.handle)[0].precision
        self.device: int = options.device
        self.inputs = self._infos(_c.input_count, _c.input_info)
        self.optional_inputs = self._infos(_c.optional_input_count, _c.optional_input_info)
        self.states = self._infos(_c.state_count, _c.state_info)
        self.outputs = self._infos(_c.output_count, _c.output_info)

    def _infos(self, count: Callable, info: Callable) -> list[_c.fi_tensor_info]:
        return [info(self.handle, index)[0] for index in range(count(self.handle))]

    def metadata(self) -> ModelMetadata:
        info = _c.describe(self.handle)
        entries = [_c.metadata(self.handle, index) for index in range(info.metadata_count)]
        return ModelMetadata(
            producer_name=_c.text(info.producer),
            graph_name=_c.text(info.graph_name),
            domain=_c.text(info.domain),
            version=info.version,
            custom_metadata_map={
                _c.text(entry.key): _c.text(ctypes.string_at(entry.value, entry.size))
                for entry in entries
            },
        )

    def node_name(self, index: int) -> str:
        return _c.text(_c.node(self.handle, index)[0].name)
