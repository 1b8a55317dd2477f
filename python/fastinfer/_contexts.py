"""A model's contexts. Each is bound to a stream, and serves one thread at a time."""

import itertools
import threading

from . import _c
from ._families import Stream
from ._model import Model, free_with

# A program may make a stream for each request, and every context has working memory.
MOST_STREAMS = 8


class Context:
    def __init__(self, model: Model, stream: Stream, seed: int) -> None:
        options = _c.fi_context_options(stream[0], seed)
        self.handle: int = _c.call(_c.context_create, model.handle, options)
        free_with(self, _c.context_free, self.handle, (model, stream))
        self.lock = threading.Lock()


class Contexts:
    def __init__(self, model: Model, seed: int) -> None:
        self._model, self._next_seed = model, seed
        self._by_stream: dict[int, list[Context]] = {}
        self._lock = threading.Lock()

    def acquire(self, stream: Stream) -> Context:
        """An idle context, or else a new one. The caller releases its lock."""
        for context in self._by_stream.get(stream[0], ()):
            if context.lock.acquire(blocking=False):
                return context
        with self._lock:
            context = Context(self._model, stream, self._next_seed)
            context.lock.acquire()
            self._next_seed += 1  # or all would draw the same numbers
            self._by_stream.setdefault(stream[0], []).append(context)
            if len(self._by_stream) > MOST_STREAMS:
                del self._by_stream[next(iter(self._by_stream))]
            return context

    def clear(self) -> None:
        with self._lock:
            dropped, self._by_stream = self._by_stream, {}
        # Dropping is not enough: the traceback of a run that ran out of memory holds its context.
        for context in itertools.chain(*dropped.values()):
            with context.lock:
                _c.call(_c.trim, context.handle)
