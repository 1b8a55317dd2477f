"""A model's contexts. Each serves one caller at a time, on that caller's stream.

There are no locks here, since Ctrl-C can strike between taking a lock and noting that it was taken.
A claim is one step that also says whose it is, so it can be found and given up afterwards.
"""

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from . import _c
from ._allocator import Allocator
from ._families import Stream
from ._handles import Handle
from ._model import Model

# A spare context goes when it has been idle for between one and two of these periods.
IDLE_SECONDS = 5.0
POLL_SECONDS = 0.001

Result = TypeVar("Result")


class Context(Handle):
    def __init__(self, model: Model, seed: int) -> None:
        self._streams: list[Stream] = []  # the latest is the one in use
        self.in_flight: set[object] = set()  # what queued runs still read and write
        arguments = model.handle, _c.fi_context_options(None, seed)
        needed = model, self._streams, self.in_flight
        super().__init__(_c.context_create, arguments, _c.context_free, needed)
        self.allocator = Allocator(self.handle)
        self._stream: int | None = 0  # None while it is not known
        self.is_retired = False
        self.claim: dict[str, object] = {}
        self.used_at = time.monotonic()
        self.is_prepared = False

    def use(self, stream: Stream) -> "Context":
        if stream[0] != self._stream:
            self._stream = None
            self._streams.append(stream)
            _c.call(_c.set_stream, self.handle, stream[0])
            del self._streams[:-1]
            self._stream = stream[0]
        return self

    def wait(self) -> None:
        _c.call(_c.wait, self.handle)
        self.in_flight.clear()


class Contexts:
    def __init__(self, model: Model, seed: int) -> None:
        self._model = model
        self._seeds = itertools.count(seed)  # or all would draw the same numbers
        self._contexts: list[Context] = []
        self._timer: threading.Timer | None = None

    def call(self, stream: Stream, work: Callable[..., Result], *arguments: Any) -> Result:
        """Calls work(context, *arguments), with an idle context or else a new one."""
        caller = object()
        try:
            # Other contexts may hold the memory that this one lacks. Prepared ones go last.
            for make_room in (Contexts._clear_unprepared, Contexts.clear, None):
                try:
                    context = self._claim(caller).use(stream)
                    result = work(context, *arguments)
                    break
                except _c.Error as error:
                    self._release(caller)
                    if error.status != "memory" or not make_room:
                        raise
                    make_room(self)
            context.used_at = time.monotonic()
            context.claim.clear()
            return result
        except BaseException:
            self._release(caller)
            raise

    def clear(self) -> None:
        self._drop_and_wait(self._contexts.copy())

    def _clear_unprepared(self) -> None:
        self._drop_and_wait([each for each in self._contexts.copy() if not each.is_prepared])

    def _drop_and_wait(self, contexts: list[Context]) -> None:
        """Waits for their calls in progress."""
        while contexts := self._drop(contexts):
            time.sleep(POLL_SECONDS)

    def _claim(self, caller: object) -> Context:
        for context in self._contexts:
            if not context.is_retired and context.claim.setdefault("by", caller) is caller:
                return context
        context = Context(self._model, next(self._seeds))
        context.claim["by"] = caller
        self._contexts.append(context)
        self._sweep_later()
        return context

    def _release(self, caller: object) -> None:
        for context in self._contexts.copy():
            if context.claim.get("by") is caller:
                context.claim.clear()

    def _drop(self, contexts: list[Context]) -> list[Context]:
        """Returns those that have to stay until their calls end."""
        caller = object()
        try:
            for context in contexts:
                context.is_retired = True
                if context.claim.setdefault("by", caller) is caller:
                    # Forgetting it is not enough, as a traceback may hold it.
                    _c.trim(context.handle, None)
                    self._contexts.remove(context)
        except BaseException:
            self._release(caller)
            raise
        return [context for context in contexts if context in self._contexts]

    def _spare(self) -> list[Context]:
        """All but the latest to be used, and those that were prepared."""
        by_age = sorted(self._contexts, key=lambda context: context.used_at)
        return [context for context in by_age[:-1] if not context.is_prepared]

    def _sweep_later(self) -> None:
        if self._spare() and not (self._timer and self._timer.is_alive()):
            sweep = weakref.WeakMethod(self._sweep)  # the timer must not keep the model
            self._timer = timer = threading.Timer(IDLE_SECONDS, lambda: (f := sweep()) and f())
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # no thread starts while Python exits
                timer.start()

    def _sweep(self) -> None:
        stale = time.monotonic() - IDLE_SECONDS
        self._drop([spare for spare in self._spare() if spare.used_at < stale and not spare.claim])
        self._timer = None
        self._sweep_later()
