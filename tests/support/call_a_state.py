"""Makes calls on one state. As a program, it swaps a pickle of arguments for the results, and
prints the library's log."""

import ctypes

import fastinfer
from run_in_a_row import serve


def call_a_state(model: bytes, calls: list[tuple], options: dict) -> list:
    """A call is a method's name, of the state or else of its session, and its arguments. Each gives
    its result, or the message with which it was refused. "idle_kernels" gives that counter."""
    session = fastinfer.InferenceSession(model, **options)
    state = session.create_state() if options["state"] else session

    def outcome(name, *arguments):
        try:
            if name == "idle_kernels":
                return ctypes.c_int64.in_dll(ctypes.CDLL("libcuda.so.1"), name).value
            if name == "profile":
                return session.profile(*arguments, seconds=1e-6)
            return getattr(state if hasattr(state, name) else session, name)(*arguments)
        except (fastinfer.Error, ValueError) as error:
            return str(error)

    return [outcome(*call) for call in calls]


if __name__ == "__main__":
    serve(call_a_state)
