"""State: what a model's loop carries from one run to the next, held where the model runs."""

import ctypes
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from . import _c, _runner
from ._contexts import Context
from ._families import NUMPY, Family, Stream, family_of
from ._model import Model
from ._tensors import ABSENT, View, forms_of, point_at, tensors_of

Bindings = Literal["kv_cache"] | Mapping[str, str]
# A call's output names and feed, as its inputs, the outputs' positions, a family and a stream.
Reader = Callable[
    [Sequence[str] | None, Mapping[str, Any]], tuple[list[View], tuple[int, ...], Family, Stream]
]


def bind_states(options: _c.fi_options, state: Bindings | None) -> None:
    if isinstance(state, Mapping):
        pairs = [_c.fi_state_binding(*map(str.encode, names)) for names in state.items()]
        options.state_bindings = (_c.fi_state_binding * len(pairs))(*pairs)
        options.state_binding_count = len(pairs)
    elif state == "kv_cache":
        options.holds_kv_cache = True
    elif state is not None:
        raise ValueError(f'state must be "kv_cache", or map inputs to outputs, not {state!r}')


class State:
    """One conversation, transcript or stream. A session may have many, and each runs by itself."""

    def __init__(self, model: Model, read: Reader, seed: int) -> None:
        self._model, self._read = model, read
        self._positions = {_c.text(info.name): i for i, info in enumerate(model.states)}
        self._context = Context(model, seed)
        self._lock = threading.RLock()

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """As a session's. If it fails, the state is as it was."""
        return self._step(output_names, input_feed, waits=True)

    def enqueue(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]
    ) -> list[Any]:
        """As a queue's `run`, so the host can start the next step while the GPU takes this one."""
        return self._step(output_names, input_feed, waits=False)

    def wait(self) -> None:
        """Waits for the steps so far, and raises an error if one met an index out of range."""
        with self._lock:
            self._context.wait()

    def reset(self) -> None:
        """Starts again from zeros, or from an empty cache."""
        self._call(_c.reset_state)

    def truncate(self, length: int) -> None:
        """Cuts a cache back to its first `length` positions."""
        self._call(_c.truncate_state, ctypes.c_int64(operator.index(length)))

    def reorder(self, rows: Sequence[int]) -> None:
        """Row i of the batch becomes what row rows[i] was. Their number is the new batch size."""
        numbers = np.array([operator.index(row) for row in rows], np.int32)
        self._call(_c.reorder_state, numbers.ctypes.data, len(numbers))

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None until it has a value."""
        tensors = tensors_of([ABSENT])
        self._call(_c.get_state, self._position_of(name), tensors)
        [(element, _, shape)] = forms_of(tensors)
        return shape if element else None

    def get(self, name: str) -> np.ndarray | None:
        """A copy, or None until it has a value."""
        tensors, position = tensors_of([ABSENT]), self._position_of(name)
        with self._lock:
            self._call(_c.get_state, position, tensors)
            if not tensors[0].type:
                return None
            [array], addresses = NUMPY.empty(forms_of(tensors))
            point_at(tensors, [0], addresses)
            self._call(_c.get_state, position, tensors)
        return array

    def set(self, name: str, value: Any) -> None:
        """Copies an array of any kind that a run takes."""
        family, position = family_of(value), self._position_of(name)
        stream = family.stream()
        view = family.view(value, stream[0])
        with self._lock:
            _c.call(_c.set_state, self._context.use(stream).handle, position, tensors_of([view]))

    def _step(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], waits: bool
    ) -> list[Any]:
        if held := input_feed.keys() & self._positions.keys():
            raise ValueError(f"{sorted(held)} are held as state, and cannot be fed: use set()")
        inputs, wanted, family, stream = self._read(output_names, input_feed)
        if not waits:
            _runner.require_gpu(inputs, family)
        with self._lock:
            context = self._context.use(stream)
            return _runner.run(context, self._model, inputs, wanted, family, waits)

    def _call(self, function: Callable[..., int], *arguments: Any) -> None:
        with self._lock:
            _c.call(function, self._context.handle, *arguments)

    def _position_of(self, name: str) -> int:
        if name not in self._positions:
            raise ValueError(f"the model's states are {list(self._positions)}, not {name!r}")
        return self._positions[name]
