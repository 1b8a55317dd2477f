"""The ownership of what the library creates."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

from . import _c


def _free(free: Callable[[int], None], created: list[int], needed: object) -> None:
    for handle in created:
        free(handle)


class Handle:
    """Frees what it creates once it has gone itself, and keeps `needed` alive until after that."""

    def __init__(
        self,
        create: Callable[..., int],
        arguments: tuple[Any, ...],
        free: Callable[[int], None],
        needed: object,
    ) -> None:
        created: list[int] = []
        finalizer = weakref.finalize(self, _free, free, created, needed)
        finalizer.atexit = False  # a daemon thread may be in the middle of a run
        # A Ctrl-C during the call is raised by the next step of Python code, before an assignment
        # could keep the result. No such step lies between starmap and extend.
        _c.call(lambda *every: created.extend(itertools.starmap(create, [every])), *arguments)
        self.handle = created[0]
