"""A model's contexts. Each is bound to a stream, and serves one caller at a time.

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
from ._families import Stream
from ._handles import Handle
from ._model import Model

# A program may make a stream for each request, and every context has working memory.
MOST_STREAMS = 8
# A spare context goes when it has been idle for between one and two of these periods.
IDLE_SECONDS = 5.0
POLL_SECONDS = 0.001

Result = TypeVar("Result")


class Context(Handle):
    def __init__(self, model: Model, stream: Stream, seed: int) -> None:
        arguments = model.handle, _c.fi_context_options(stream[0], seed)
        super().__init__(_c.context_create, arguments, _c.context_free, (model, stream))
        self.stream: int | None = stream[0]  # None once it takes no more calls
        self.claim: dict[str, object] = {}
        self.used_at = time.monotonic()
        self.is_prepared = False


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
                    context = self._claim(stream, caller)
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

    def _claim(self, stream: Stream, caller: object) -> Context:
        for context in self._contexts:
            if context.stream == stream[0] and context.claim.setdefault("by", caller) is caller:
                return context
        context = Context(self._model, stream, next(self._seeds))
        context.claim["by"] = caller
        self._contexts.append(context)
        streams = [*dict.fromkeys(other.stream for other in self._contexts)]
        self._drop([other for other in self._contexts if other.stream in streams[:-MOST_STREAMS]])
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
                context.stream = None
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
