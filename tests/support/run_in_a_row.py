"""Runs one session on many feeds. As a program, it swaps a pickle of arguments for the results,
and prints the library's log."""

import ctypes
import functools
import os
import pickle
import sys
from pathlib import Path

import fastinfer
from fastinfer import _c


def run_in_a_row(model: bytes, feeds: list[dict], options: dict) -> list[dict | list | str]:
    """For each feed, the outputs by name, or the message with which it was refused. With the
    option "reports", the tactics of its launches take the place of the outputs."""
    options = dict(options)
    reports = options.pop("reports", False)
    session = fastinfer.InferenceSession(model, **options)
    names = [output.name for output in session.get_outputs()]

    def outcome(feed):
        try:
            if reports:
                return [launch.tactic for launch in session.profile(feed, seconds=1e-6).launches]
            return dict(zip(names, session.run(None, feed), strict=True))
        except fastinfer.Error as error:
            return str(error)

    return [outcome(feed) for feed in feeds]


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)
def log(_, line):
    print(_c.text(line))


def serve(function) -> None:
    os.environ.pop("LD_PRELOAD", None)  # the emulator's compiler is slow under the sanitizer
    _c.fi_options = functools.partial(_c.fi_options, log=ctypes.cast(log, ctypes.c_void_p))
    path = Path(sys.argv[1])
    path.write_bytes(pickle.dumps(function(*pickle.loads(path.read_bytes()))))


if __name__ == "__main__":
    serve(run_in_a_row)
