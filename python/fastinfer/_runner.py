"""Runs whose outputs belong to the caller.

Only a run can tell the forms of its outputs. So the first run of a shape borrows the context's
buffers and copies from them, and later ones write straight into new arrays of the same forms.
"""

from typing import Any

from . import _c
from ._contexts import Context
from ._families import Family
from ._model import Model
from ._tensors import Form, View, form_of, tensors_of

MOST_REMEMBERED_SHAPES = 1024


def _borrowed(memory: int) -> View:
    return (0, memory, ()), 0, None


class Runner:
    def __init__(self, model: Model) -> None:
        # An output that nobody wants stays where it is computed.
        memory = _c.FI_MEMORY_HOST if model.device == _c.FI_DEVICE_CPU else _c.FI_MEMORY_DEVICE
        self._unwanted = [_borrowed(memory)] * len(model.outputs)
        self._output_forms: dict[tuple, list[Form]] = {}
        self._forms_depend_on_values = False

    def run(
        self, context: Context, inputs: list[View], wanted: tuple[int, ...], family: Family
    ) -> list[Any]:
        """Returns the outputs at the `wanted` positions, as arrays of the family."""
        key = family, wanted, *[view[0] for view in inputs]
        expected = None if self._forms_depend_on_values else self._output_forms.get(key)
        if expected:
            outputs = [family.empty(form) for form in expected]
            try:
                results = self._call(context, inputs, wanted, outputs)
                if [form_of(result) for result in results] == expected:
                    return [view[2] for view in outputs]
            except _c.Error as error:
                # Either an array was too small, or the run below fails in the same way.
                if error.status != "input":
                    raise

        results = self._call(
            context, inputs, wanted, [_borrowed(family.memory)] * len(wanted)
        )
        if expected:
            self._forms_depend_on_values = True
        if len(self._output_forms) >= MOST_REMEMBERED_SHAPES:
            self._output_forms.clear()
        # A run writes each output to one place, so one that is wanted twice is always copied.
        if len(set(wanted)) == len(wanted):
            self._output_forms[key] = [form_of(result) for result in results]
        copies = [family.copy(form_of(result), result.data) for result in results]
        _c.call(_c.wait, context.handle)
        return copies

    def _call(
        self, context: Context, inputs: list[View], wanted: tuple[int, ...], outputs: list[View]
    ) -> list[_c.fi_tensor]:
        views = self._unwanted.copy()
        for place, index in enumerate(wanted):
            views[index] = outputs[place]
        results = tensors_of(views)
        _c.call(_c.run, context.handle, tensors_of(inputs), len(inputs), results, len(views))
        return [results[index] for index in wanted]
