"""IOBinding: a run's inputs and outputs, given by name beforehand."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from . import _c, _runner
from ._contexts import Context, Contexts
from ._model import Model
from ._tensors import ABSENT, Tensors, View, forms_of, tensors_of
from ._values import OrtValue, device_named, form_of, moved_to, new_value


def _names(infos: list[_c.fi_tensor_info]) -> list[str]:
    return [_c.text(info.name) for info in infos]


def _value_at(device: int, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    value = OrtValue((form_of(element_type, shape, device), address, None), device)
    if not address and value.tensor_size_in_bytes():
        raise ValueError(f"buffer_ptr cannot be {address} for {value!r}")
    return value


def _checked(value: object) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise TypeError(f"only an OrtValue can be bound like this, not {type(value).__name__}")
    return value


def _hold(context: Context, values: Iterable[OrtValue]) -> None:
    """Until the context's queued runs have ended. A bare address is the caller's to keep."""
    context.in_flight.update(value for value in values if value._view[2] is not None)


class IOBinding:
    """It belongs to one thread at a time."""

    def __init__(self, model: Model, contexts: Contexts, stream: int, seed: int) -> None:
        self._model, self._contexts, self._stream, self._seed = model, contexts, stream, seed
        self._input_names = dict.fromkeys(_names(model.inputs + model.optional_inputs))
        self._output_positions = {name: i for i, name in enumerate(_names(model.outputs))}
        self._inputs: dict[str, OrtValue] = {}
        # A value, or the device on which each run makes one.
        self._targets: dict[str, OrtValue | int] = {}
        self._results: dict[str, OrtValue] = {}
        self._queue: Context | None = None  # for runs that do not wait

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """One that is not on the session's device is copied there now."""
        if name not in self._input_names:
            raise ValueError(f"the model's inputs are {list(self._input_names)}, not {name!r}")
        self._inputs[name] = moved_to(self._model.device, _checked(ortvalue), self._stream)
        if self._queue and ortvalue._device == _c.FI_DEVICE_CPU:
            self._queue.in_flight.clear()  # the copy has waited for the stream

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = device_named(device_type, device_id)
        self.bind_ortvalue_input(name, _value_at(device, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_output(name, ortvalue, _checked(ortvalue)._device)
        self._results[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """With no buffer, each run gives a new value, of whatever shape."""
        device = device_named(device_type, device_id)
        if buffer_ptr is None:
            self._bind_output(name, device, device)
        elif element_type is None or shape is None:
            raise ValueError("an output's buffer needs its element_type and its shape")
        else:
            self.bind_ortvalue_output(name, _value_at(device, element_type, shape, buffer_ptr))

    def _bind_output(self, name: str, target: OrtValue | int, device: int) -> None:
        if name not in self._output_positions:
            known = list(self._output_positions)
            raise ValueError(f"the model's outputs are {known}, not {name!r}")
        if device not in (_c.FI_DEVICE_CPU, self._model.device):
            raise ValueError(f'output "{name}" cannot be on GPU {device}, as the session is not')
        self._targets[name] = target
        self._results.pop(name, None)

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Nothing is left to wait for, as a run follows the work on its stream."""

    def synchronize_outputs(self) -> None:
        if self._queue:
            self._queue.wait()

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        if len(self._results) < len(self._targets):
            raise RuntimeError("the outputs do not exist yet: call run_with_iobinding")
        return [self._results[name] for name in self._targets]

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        self.synchronize_outputs()
        values = self.get_outputs()
        return [v.numpy().copy() if v.device_name() == "cpu" else v.numpy() for v in values]

    def _run(self, model: Model, waits: bool) -> None:
        if model is not self._model:
            raise ValueError("the binding is of another session, or from before set_providers")
        if waits:
            self.synchronize_outputs()
            self._contexts.call((self._stream, None), self._start, self._views(), waits)
            return
        self._queue = self._queue or Context(model, self._seed).use((self._stream, None))
        _hold(self._queue, self._inputs.values())
        self._start(self._queue, self._views(), waits)

    def _views(self) -> list[View]:
        views = [
            self._inputs[name]._view if name in self._inputs else ABSENT
            for name in self._input_names
        ]
        required = list(self._input_names)[: len(self._model.inputs)]
        if missing := [name for name in required if name not in self._inputs]:
            raise ValueError(f"the inputs {missing} are not bound")
        return views

    def _start(self, context: Context, views: list[View], waits: bool) -> None:
        outputs = _runner.blank_outputs(self._model, (), _c.FI_MEMORY_HOST)
        call = _c.run if waits else _c.enqueue
        self._results = context.allocator.run(
            call, tensors_of(views), outputs, self._place, context, waits
        )

    def _place(self, outputs: Tensors, context: Context, waits: bool) -> dict[str, OrtValue]:
        forms, results = forms_of(outputs), {}
        for name, target in self._targets.items():
            position = self._output_positions[name]
            element, _, shape = forms[position]
            # Queued runs write over the last, so that a loop of them holds no more.
            value = self._results.get(name) if isinstance(target, OrtValue) or not waits else None
            if not value or value._view[0][::2] != (element, shape):
                if isinstance(target, OrtValue):
                    raise ValueError(f'output "{name}" of shape {list(shape)} cannot be {target!r}')
                value = new_value(form_of(element, shape, target), target)
            results[name] = value
            (_, outputs[position].memory, _), outputs[position].data, _ = value._view
        if not waits:
            _hold(context, results.values())
        return results
