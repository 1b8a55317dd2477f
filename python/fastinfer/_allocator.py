"""The output allocator, by which a run calls back into Python once it knows its outputs' forms.

An exception cannot cross C, and Ctrl-C would raise one at the start of a function, before any
`try`. So the library's callback is next(), on a generator that is waiting within one.
"""

import ctypes
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from . import _c
from ._tensors import Tensors

Result = TypeVar("Result")

_RESUME = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.py_object)(next)


def _serve(task: list[Any], failures: list[BaseException]) -> Generator[bool, None, None]:
    """Each step replaces `task`, a function and its arguments, with the result."""
    try:
        while True:
            yield True
            task[:] = [task[0](*task[1:])]
    except GeneratorExit:
        return
    except BaseException as error:
        failures.append(error)
    yield False


class Allocator:
    def __init__(self, context: int) -> None:
        self._context = context
        self._task: list[Any] = []
        self._failures: list[BaseException] = []
        self._server: Generator[bool, None, None] | None = None

    def _install(self) -> Generator[bool, None, None]:
        self._failures.clear()
        server = _serve(self._task, self._failures)
        if not next(server):
            raise self._failures.pop()
        _c.set_output_allocator(self._context, _RESUME, server)
        return server

    def run(
        self,
        call: Callable[..., int],
        inputs: Tensors,
        outputs: Tensors,
        allocate: Callable[..., Result],
        *arguments: Any,
    ) -> Result:
        """Calls fi_run or fi_enqueue, and returns what allocate(outputs, *arguments) did in it."""
        # A failure may have ended the generator, so only a run that succeeds puts it back.
        server, self._server = self._server or self._install(), None
        try:
            self._task[:] = allocate, outputs, *arguments
            _c.call(call, self._context, inputs, len(inputs), outputs, len(outputs))
        except BaseException:
            self._task.clear()
            if self._failures:
                raise self._failures.pop() from None
            raise
        self._server = server
        return self._task.pop()
