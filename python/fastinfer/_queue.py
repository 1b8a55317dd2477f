"""Runs that do not wait for the GPU."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from . import _runner
from ._contexts import Context
from ._model import Model
from ._state import Reader


class Queue:
    """It has working memory of its own, so a CUDA graph that captures one of its runs stays valid
    for as long as the queue lives and meets no new shape."""

    def __init__(self, model: Model, read: Reader, seed: int) -> None:
        self._model, self._read = model, read
        self._context = Context(model, seed)
        self._lock = threading.RLock()

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """As a session's, but the outputs are ready only for later work on the current stream."""
        inputs, wanted, family, stream = self._read(output_names, input_feed)
        _runner.require_gpu(inputs, family)
        with self._lock:
            context = self._context.use(stream)
            return _runner.run(context, self._model, inputs, wanted, family, waits=False)

    def wait(self) -> None:
        """Waits for the runs so far, and raises an error if one met an index out of range."""
        with self._lock:
            self._context.wait()
