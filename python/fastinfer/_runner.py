"""Runs whose outputs belong to the caller.

The library calls back once it knows the outputs' forms, so a run writes straight into new arrays.
"""

import functools
from typing import Any

from . import _c
from ._contexts import Context
from ._families import Family
from ._model import Model
from ._tensors import ABSENT, Tensors, View, forms_of, point_at, tensors_of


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


@functools.lru_cache(maxsize=64)
def _are_distinct(wanted: tuple[int, ...]) -> bool:
    return len(set(wanted)) == len(wanted)


def _new_arrays(outputs: Tensors, wanted: tuple[int, ...], family: Family) -> list[Any]:
    forms = forms_of(outputs)
    arrays, addresses = family.empty(list(map(forms.__getitem__, wanted)))
    point_at(outputs, wanted, addresses)
    return arrays


def require_gpu(views: list[View], family: Family) -> None:
    if _c.FI_MEMORY_HOST in {family.memory, *(view[0][1] for view in views if view is not ABSENT)}:
        raise ValueError("a queued run takes only tensors of PyTorch or CuPy that are on the GPU")


def run(
    context: Context,
    model: Model,
    views: list[View],
    wanted: tuple[int, ...],
    family: Family,
    waits: bool = True,
) -> list[Any]:
    """Returns the outputs at the `wanted` positions, as arrays of the family."""
    if _are_distinct(wanted):
        outputs = blank_outputs(model, wanted, family.memory)
        call = _c.run if waits else _c.enqueue
        return context.allocator.run(call, tensors_of(views), outputs, _new_arrays, wanted, family)

    # A run writes each output to one place, so one that is wanted twice is copied.
    distinct = tuple(set(wanted))
    arrays = dict(zip(distinct, run(context, model, views, distinct, family, waits), strict=True))
    copies = [family.copy(arrays[index]) for index in wanted]
    if waits:
        context.wait()
    return copies
