"""Runs whose outputs belong to the caller.

The library calls back once it knows the outputs' forms, so a run writes straight into new arrays.
"""

import ctypes
import functools
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from . import _c
from ._contexts import Context
from ._families import Family
from ._model import Model
from ._tensors import Tensors, View, forms_of, point_at, tensors_of

Result = TypeVar("Result")

# An exception cannot cross C, and Ctrl-C would raise one at the start of a function, before any
# `try`. So the library's callback is next(), on a generator that is waiting within one.
_RESUME = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.py_object)(next)
_RESUME_ADDRESS = ctypes.cast(_RESUME, ctypes.c_void_p)


def _allocation(
    allocate: Callable[..., object], arguments: tuple[Any, ...], outcome: list[Any]
) -> Generator[bool, None, None]:
    try:
        yield False
        outcome.append(allocate(*arguments))
        yield True
    except GeneratorExit:
        return
    except BaseException as error:
        outcome[:] = None, error
    yield False


def start(
    call: Callable[..., int],
    context: Context,
    views: list[View],
    outputs: Tensors,
    allocate: Callable[..., Result],
    *arguments: Any,
) -> Result:
    """Calls fi_run or fi_enqueue, and returns what allocate(outputs, *arguments) did within it."""
    outcome: list[Any] = []
    allocation = _allocation(allocate, (outputs, *arguments), outcome)
    try:
        next(allocation)
        if not outcome:
            _c.set_output_allocator(context.handle, _RESUME_ADDRESS, allocation)
            _c.call(call, context.handle, tensors_of(views), len(views), outputs, len(outputs))
    except _c.Error:
        if len(outcome) < 2:
            raise
    finally:
        allocation.close()
    if len(outcome) > 1:
        raise outcome.pop()
    return outcome[0]


@functools.lru_cache(maxsize=64)
def _blank_outputs(count: int, wanted: tuple[int, ...], memory: int, device: int) -> Tensors:
    """An output that nobody wants stays where it is computed."""
    own = _c.FI_MEMORY_HOST if device == _c.FI_DEVICE_CPU else _c.FI_MEMORY_DEVICE
    outputs = tensors_of([((0, own, ()), 0, None)] * count)
    for index in wanted:
        outputs[index].memory = memory
    return outputs


def blank_outputs(model: Model, wanted: tuple[int, ...], memory: int) -> Tensors:
    blank = _blank_outputs(len(model.outputs), wanted, memory, model.device)
    return type(blank).from_buffer_copy(blank)


def _new_arrays(outputs: Tensors, wanted: tuple[int, ...], family: Family) -> list[Any]:
    forms = forms_of(outputs)
    arrays, addresses = family.empty([forms[index] for index in wanted])
    point_at(outputs, wanted, addresses)
    return arrays


def run(
    context: Context,
    model: Model,
    views: list[View],
    wanted: tuple[int, ...],
    family: Family,
    waits: bool = True,
) -> list[Any]:
    """Returns the outputs at the `wanted` positions, as arrays of the family."""
    if len(set(wanted)) == len(wanted):
        outputs = blank_outputs(model, wanted, family.memory)
        call = _c.run if waits else _c.enqueue
        return start(call, context, views, outputs, _new_arrays, wanted, family)

    # A run writes each output to one place, so one that is wanted twice is copied.
    distinct = tuple(set(wanted))
    arrays = dict(zip(distinct, run(context, model, views, distinct, family, waits), strict=True))
    copies = [family.copy(arrays[index]) for index in wanted]
    if waits:
        context.wait()
    return copies
