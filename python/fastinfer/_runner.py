"""Runs whose outputs belong to the caller.

The library says beforehand what forms the outputs will have, so a run writes straight into new
arrays. Where only the run can tell, it borrows the context's buffers, and they are copied.
"""

import functools
from typing import Any

from . import _c
from ._contexts import Context
from ._families import Family
from ._model import Model
from ._tensors import Tensors, View, forms_of, point_at, tensors_of


@functools.lru_cache(maxsize=64)
def _blank_outputs(count: int, wanted: tuple[int, ...], memory: int, device: int) -> Tensors:
    """An output that nobody wants stays where it is computed."""
    own = _c.FI_MEMORY_HOST if device == _c.FI_DEVICE_CPU else _c.FI_MEMORY_DEVICE
    outputs = tensors_of([((0, own, ()), 0, None)] * count)
    for index in wanted:
        outputs[index].memory = memory
    return outputs


def run(
    context: Context, model: Model, views: list[View], wanted: tuple[int, ...], family: Family
) -> list[Any]:
    """Returns the outputs at the `wanted` positions, as arrays of the family."""
    blank = _blank_outputs(len(model.outputs), wanted, family.memory, model.device)
    outputs = type(blank).from_buffer_copy(blank)
    arguments = context.handle, tensors_of(views), len(views), outputs, len(outputs)
    _c.call(_c.output_shapes, *arguments)
    forms = forms_of(outputs)
    # A run writes each output to one place, so one that is wanted twice is copied.
    if wanted and forms[0][0] and len(set(wanted)) == len(wanted):
        arrays, addresses = family.empty([forms[index] for index in wanted])
        point_at(outputs, wanted, addresses)
        _c.call(_c.run, *arguments)
        return arrays

    _c.call(_c.run, *arguments)
    forms = forms_of(outputs)
    copies = [family.copy(forms[index], outputs[index].data) for index in wanted]
    _c.call(_c.wait, context.handle)
    return copies
