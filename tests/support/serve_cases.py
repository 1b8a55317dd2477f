"""Prepares and runs sessions. As a program, it swaps a pickle of cases for what each call cost."""

import ctypes
import functools
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path

import fastinfer
from fastinfer import _c

lines: list[str] = []


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)
def keep_line(_, line):
    lines.append(_c.text(line))


def serve(model: bytes, preparations: list, feeds: list[dict], options: dict) -> list:
    """For each preparation and then each run: its log, its error if any, and the memory held."""
    session = fastinfer.InferenceSession(model, **options)

    def cost(call: Callable, *arguments: object) -> tuple:
        lines.clear()
        refusal = None
        try:
            call(*arguments)
        except fastinfer.Error as error:
            refusal = str(error)
        return "\n".join(lines), refusal, session.memory_held()

    costs = [
        cost(session.run, None, ends) if isinstance(ends, dict) else cost(session.prepare, *ends)
        for ends in preparations
    ]
    return costs + [cost(session.run, None, feed) for feed in feeds]


if __name__ == "__main__":
    os.environ.pop("LD_PRELOAD", None)  # the emulator's compiler is slow under the sanitizer
    _c.fi_options = functools.partial(_c.fi_options, log=ctypes.cast(keep_line, ctypes.c_void_p))
    path = Path(sys.argv[1])
    path.write_bytes(pickle.dumps([serve(*case) for case in pickle.loads(path.read_bytes())]))
