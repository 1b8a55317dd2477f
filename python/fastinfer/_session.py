"""InferenceSession: checks a call's arguments, and hands it to one of the model's contexts."""

import itertools
import operator
import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn

import numpy as np

from . import _c, _dlpack, _elements, _onnxruntime, _profile, _runner
from ._binding import IOBinding
from ._contexts import Context, Contexts
from ._families import NUMPY, Family, Stream, alike_runs, family_of
from ._model import Footprint, Model, ModelMetadata, NodeArg, node_arg
from ._onnxruntime import Precision, Provider
from ._pixels import Pixels, bindings_of
from ._queue import Queue
from ._state import Bindings, State, bind_states
from ._tensors import ABSENT, View, tensors_of
from ._values import Gpu, OrtValue, gpu_numbered

Path = str | os.PathLike[str]

PRECISIONS = {
    "default": _c.FI_PRECISION_TF32,
    "exact": _c.FI_PRECISION_EXACT,
    "fp16": _c.FI_PRECISION_FP16,
    "bf16": _c.FI_PRECISION_BF16,
}


def _device_number(device: int | str) -> int:
    if device == "cpu":
        return _c.FI_DEVICE_CPU
    if isinstance(device, str) or operator.index(device) not in range(2**31):
        raise ValueError(f'device must be the number of a GPU, or "cpu", not {device!r}')
    return device


def _device_text(device: int) -> str:
    return "the CPU" if device == _c.FI_DEVICE_CPU else f"GPU {device}"


def _precision_number(precision: str) -> int:
    if precision not in list(PRECISIONS):
        raise ValueError(f"precision must be one of {list(PRECISIONS)}, not {precision!r}")
    return PRECISIONS[precision]


def _limit_number(memory_limit: int | None) -> int:
    if memory_limit is not None and not 1 <= memory_limit < 2**64:
        raise ValueError(f"memory_limit must be a number of bytes, or None, not {memory_limit!r}")
    return int(memory_limit or 0)


def _refuse_state() -> NoReturn:
    raise ValueError("the model holds state: call run() on what create_state() returns")


def _prepare(context: Context, *ends: list[View]) -> None:
    call = _c.prepare_range if len(ends) > 1 else _c.prepare
    _c.call(call, context.handle, *map(tensors_of, ends), len(ends[0]))
    context.is_prepared = True


class InferenceSession:
    """An ONNX model or an engine, loaded on one device. Any number of threads may call it."""

    def __init__(
        self,
        path_or_bytes: Path | bytes,
        sess_options: object = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        device: int | Literal["cpu"] | None = None,
        precision: Precision | None = None,
        tuning: bool = True,
        fp16_sums: bool = False,
        pixels: Mapping[str, Pixels] | None = None,
        state: Bindings | None = None,
        seed: int = 0,
        memory_limit: int | None = None,
        cache_dir: Path | None = None,
        data_dir: Path | None = None,
        as_architecture: str | None = None,
        disabled_optimizers: object = None,
        enable_fallback: object = None,
    ) -> None:
        """`device` and `precision` prevail over what the providers say; the default is GPU 0.

        `sess_options`, `disabled_optimizers` and `enable_fallback` are ONNX Runtime's, and ignored.
        """
        if isinstance(sess_options, str | int | list | tuple):
            raise TypeError(f"sess_options cannot be {sess_options!r}: use device= or providers=")
        self._device, self._precision, self._seed = device, precision, seed
        self._options = _c.fi_options(
            no_tuning=not tuning,
            fp16_sums=fp16_sums,
            pixel_bindings=bindings_of(pixels or {}),
            pixel_binding_count=len(pixels or {}),
            memory_limit=_limit_number(memory_limit),
            cache_dir=None if cache_dir is None else _c.path(cache_dir),
            data_dir=None if data_dir is None else _c.path(data_dir),
            as_architecture=None if as_architecture is None else _c.path(as_architecture),
        )
        bind_states(self._options, state)
        self._usual_precision = _c.FI_PRECISION_DEFAULT  # which leaves it to an engine
        self._choose(providers, provider_options)
        self._stream = _onnxruntime.stream_of(providers or (), provider_options or ())
        is_left_to_engine = not self._options.precision
        self._adopt(Model(path_or_bytes, self._options))
        # What set_providers goes back to, whatever the providers before it asked for.
        saved = is_left_to_engine and self._model.precision
        self._usual_precision = saved or _c.FI_PRECISION_TF32
        # Without a folder for external data, bytes are the whole model, and cannot change.
        is_whole = isinstance(path_or_bytes, bytes) and data_dir is None
        self._whole_model = path_or_bytes if is_whole else None

    def _choose(
        self,
        providers: Sequence[Provider] | None,
        provider_options: Sequence[Mapping[str, Any]] | None,
    ) -> None:
        """Sets the device and precision of the next load."""
        device, precision = _onnxruntime.settings_of(providers or (), provider_options or ())
        if device == "cpu" and self._device is None:
            _onnxruntime.warn_of_reference()
        self._options.device = _device_number(device if self._device is None else self._device)
        precision = precision if self._precision is None else self._precision
        self._options.precision = (
            self._usual_precision if precision is None else _precision_number(precision)
        )

    def _adopt(self, model: Model) -> None:
        self._model, self._contexts = model, Contexts(model, self._seed)
        self._required_types = {_c.text(info.name): info.type for info in model.inputs}
        self._optional_types = {_c.text(info.name): info.type for info in model.optional_inputs}
        stand_ins = {_c.text(info.name): info.type for info in model.states}
        self._input_types = self._required_types | self._optional_types | stand_ins
        self._gpu: Gpu | None = None  # held, so that the memory of OrtValues is used again
        self._state_seeds = itertools.count(self._seed)
        self._output_positions = {_c.text(info.name): i for i, info in enumerate(model.outputs)}
        self._every_output = tuple(range(len(model.outputs)))

    def get_inputs(self) -> list[NodeArg]:
        return [node_arg(info) for info in self._model.inputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default, which a feed may replace."""
        return [node_arg(info) for info in self._model.optional_inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [node_arg(info) for info in self._model.outputs]

    def get_states(self) -> list[NodeArg]:
        """The inputs that are held as state. Neither they nor their outputs are listed as such."""
        return [node_arg(info) for info in self._model.states]

    def create_state(self) -> State:
        if not self._model.states:
            raise ValueError("the model holds no state: give the session its `state` option")
        return State(self._model, self._read_call, next(self._state_seeds))

    def get_modelmeta(self) -> ModelMetadata:
        return self._model.metadata()

    def get_providers(self) -> list[str]:
        is_on_cpu = self._model.device == _c.FI_DEVICE_CPU
        return [_onnxruntime.CPU_PROVIDER if is_on_cpu else _onnxruntime.CUDA_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        [provider], device = self.get_providers(), self._model.device
        return {provider: {} if device == _c.FI_DEVICE_CPU else {"device_id": str(device)}}

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Starts afresh, as if the session had been made with these.

        If that fails, the session stays as it was. No other call may be in progress.
        """
        self._choose(providers, provider_options)
        stream = _onnxruntime.stream_of(providers or (), provider_options or ())
        model, options = self._model, self._options
        precision = model.precision or _c.FI_PRECISION_TF32
        if (options.device, options.precision) == (model.device, precision):
            self._adopt(model)
        elif self._whole_model:
            self._adopt(Model(self._whole_model, options))
        else:
            with tempfile.TemporaryDirectory() as folder:
                engine = os.path.join(folder, "model.engine")
                self.save_engine(engine)  # the model's own files may have changed
                self._adopt(Model(engine, options))
        self._stream = stream

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """Runs the model, waits for it, and returns the named outputs, or all of them for None.

        They are new NumPy arrays, or tensors of PyTorch or CuPy if such were given.
        """
        if self._model.states:
            _refuse_state()
        inputs, wanted, family, stream = self._read_call(output_names, input_feed)
        return self._contexts.call(stream, _runner.run, self._model, inputs, wanted, family)

    def create_queue(self) -> Queue:
        """For runs that do not wait, and so can be captured in a CUDA graph."""
        if self._model.states:
            _refuse_state()
        return Queue(self._model, self._read_call, next(self._state_seeds))

    def io_binding(self) -> IOBinding:
        if self._model.states:
            _refuse_state()
        if self._model.device != _c.FI_DEVICE_CPU:
            self._gpu = gpu_numbered(self._model.device)
        stream = self._stream or _dlpack.LEGACY_STREAM
        return IOBinding(self._model, self._contexts, stream, next(self._state_seeds))

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        iobinding._run(self._model, getattr(run_options, "waits", True))

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: object = None,
    ) -> list[OrtValue]:
        """As in ONNX Runtime, the outputs are on the host."""
        outputs = self.run(output_names, input_dict_ort_values)
        return [OrtValue.ortvalue_from_numpy(output) for output in outputs]

    def prepare(
        self, input_feed: Mapping[str, Any], largest: Mapping[str, Any] | None = None
    ) -> None:
        """Compiles, tunes and allocates for these inputs, after which no run tunes.

        With `largest`, it does so for every shape from the one feed to the other. A tuple stands
        for zeros of that shape.
        """
        feeds = [input_feed] if largest is None else [input_feed, largest]
        if largest is not None and largest.keys() != input_feed.keys():
            raise ValueError("the two ends of a range must give the same inputs")
        ends = [self._read(self._with_zeros(feed)) for feed in feeds]
        self._contexts.call(ends[-1][2], _prepare, *(inputs for inputs, _, _ in ends))

    def _with_zeros(self, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        zeros = {
            name: np.zeros(feed[name], _elements.to_numpy(element))
            for name, element in self._input_types.items()
            if isinstance(feed.get(name), tuple)
        }
        return {**feed, **zeros}

    def trim(self) -> None:
        """Waits for runs in progress, and gives back CUDA graphs and working memory."""
        self._contexts.clear()
        if self._gpu:
            _c.gpu_trim(self._gpu.handle)

    def memory_held(self) -> Footprint:
        held = _c.memory_held(self._model.handle)
        return Footprint(held.weight_bytes, held.working_bytes, held.pinned_bytes)

    def profile(self, input_feed: Mapping[str, Any], *, seconds: float = 1.0) -> _profile.Profile:
        """Times whole runs for that long, and then each launch."""
        inputs, _, stream = self._read(input_feed)
        return self._contexts.call(stream, _profile.measure, self._model, inputs, seconds)

    def save_engine(self, path: Path) -> None:
        """Writes the model with the kernels and tuning so far, as a file that a session loads."""
        _c.call(_c.save_engine, self._model.handle, _c.path(path))

    def _read_call(
        self, output_names: Sequence[str] | None, feed: Mapping[str, Any]
    ) -> tuple[list[View], tuple[int, ...], Family, Stream]:
        wanted = self._positions_of(output_names) if output_names else self._every_output
        inputs, family, stream = self._read(feed)
        return inputs, wanted, family, stream

    def _positions_of(self, output_names: Sequence[str]) -> tuple[int, ...]:
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list, such as [{output_names!r}]")
        try:
            return tuple(map(self._output_positions.__getitem__, output_names))
        except KeyError:
            known = list(self._output_positions)
            raise ValueError(f"the model's outputs are {known}, not {output_names!r}") from None

    def _types_in(self, feed: Mapping[str, Any]) -> dict[str, int]:
        """Those of the inputs that it has, in the model's order."""
        if not self._required_types.keys() <= feed.keys() <= self._input_types.keys():
            known = str(list(self._required_types))
            if self._optional_types:
                known += f" and optionally {list(self._optional_types)}"
            raise ValueError(f"the model's inputs are {known}, not {list(feed)}")
        return {name: element for name, element in self._input_types.items() if name in feed}

    def _refuse_device(self, name: str, family: Family) -> NoReturn:
        raise ValueError(
            f'input "{name}" is on {_device_text(family.device)}, but the session is on '
            f"{_device_text(self._model.device)}"
        )

    def _read(self, feed: Mapping[str, Any]) -> tuple[list[View], Family, Stream]:
        """Returns the inputs, the family that leads, and the stream on which they are ready."""
        is_plain = feed.keys() == self._required_types.keys()
        types = self._required_types if is_plain else self._types_in(feed)
        runs, leader, at = [], NUMPY, 0
        for run in alike_runs(map(feed.__getitem__, types)):
            family = family_of(run[0])
            if family is NUMPY and isinstance(run[0], list):
                run = [np.array(run[0], _elements.to_numpy(list(types.values())[at]))]
            if family is not leader:
                if family.device not in (_c.FI_DEVICE_CPU, self._model.device):
                    self._refuse_device(list(types)[at], family)
                leader = family if family.precedence > leader.precedence else leader
            runs.append((family, run))
            at += len(run)
        stream = leader.stream()
        inputs: list[View] = []
        for family, run in runs:
            inputs += family.views(run, stream[0])
        if not is_plain:
            given = dict(zip(types, inputs, strict=True))
            inputs = [given.get(name, ABSENT) for name in self._input_types]
            while inputs and inputs[-1] is ABSENT:  # a run takes no states
                inputs.pop()
        return inputs, leader, stream
