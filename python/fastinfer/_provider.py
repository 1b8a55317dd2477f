"""Moves ONNX Runtime's own sessions onto our execution provider."""

import importlib
import operator
import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal

from . import _c, _onnxruntime
from ._onnxruntime import Precision

PROVIDER = "FastinferExecutionProvider"
REFERENCE_PROVIDER = "FastinferReferenceExecutionProvider"
OLDEST_VERSION = 1, 24
FIRST_TO_TAKE_A_NAME = 1, 25  # of a plugin, in a session's `providers`
# Private, but what both a session's constructor and set_providers come to.
HOOK = "_create_inference_session"

# The SessionOptions that have been given a provider, which cannot be taken back, and which one.
_changed_options: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def provider_library() -> str:
    """The path to pass to onnxruntime.register_execution_provider_library."""
    return _c.LIBRARY_PATH


def _version_of(ort: Any) -> tuple[int, ...]:
    return tuple(map(int, ort.__version__.split(".")[:2]))


def _registered_device(ort: Any, name: str, number: str) -> Any:
    if not any(each.ep_name == name for each in ort.get_ep_devices()):
        ort.register_execution_provider_library(name, provider_library())
    for each in ort.get_ep_devices():
        if each.ep_name == name and each.ep_metadata["device_id"] == number:
            return each
    raise ValueError(f"there is no GPU {number}")


def _text_of(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in value.items())
    if isinstance(value, list | tuple):
        return ",".join(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _texts_of(options: Mapping[str, object]) -> dict[str, str]:
    return {name: _text_of(value) for name, value in options.items() if value is not None}


def _add_to_options(ort: Any, session: Any, device: Any, options: dict[str, str]) -> None:
    given = session._sess_options = session._sess_options or ort.SessionOptions()
    choice = device.ep_name, options
    if not given.has_providers():
        given.add_provider_for_devices([device], options)
        _changed_options[given] = choice
    if _changed_options.get(given) != choice:
        raise ValueError("these SessionOptions have another provider: use new ones")


def _own_options(providers: Any, provider_options: Any) -> dict[str, str]:
    """Those of a session's that count: all that are meant for us, or else only its stream."""
    if not providers:
        return {}
    every = dict(_onnxruntime.with_options(providers, provider_options))
    if PROVIDER in every:
        return _texts_of(every[PROVIDER])
    stream = _onnxruntime.stream_of(providers, provider_options)
    return {"user_compute_stream": str(stream)} if stream else {}


def _creator(ort: Any, device: Any, options: Mapping[str, str]) -> Any:
    real = _unpatched(ort)

    def create(session: Any, providers: Any, provider_options: Any, *rest: Any) -> None:
        if session._sess_options and session._sess_options.optimized_model_filepath:
            message = "this session does not use fastinfer, since it saves an optimised model"
            warnings.warn(message, stacklevel=3)
            real(session, providers, provider_options, *rest)
            return
        session.disable_fallback()  # a failure must not pass for a slow run on the CPU
        chosen = {**options, **_own_options(providers, provider_options)}
        if _version_of(ort) >= FIRST_TO_TAKE_A_NAME:
            real(session, [(device.ep_name, chosen)], None, *rest)
        else:
            _add_to_options(ort, session, device, chosen)
            real(session, None, None, *rest)

    create.unpatched = real  # type: ignore[attr-defined]
    return create


def _unpatched(ort: Any) -> Any:
    create = vars(ort.InferenceSession)[HOOK]
    return getattr(create, "unpatched", create)


def _check_options(ort: Any, create: Callable[..., None]) -> None:
    """By a session of a model that gives its input back."""
    value = b"\x0a\x01x\x12\x06\x0a\x04\x08\x01\x12\x00"
    graph = b"\x12\x01g\x5a\x0b" + value + b"\x62\x0b" + value
    model = b"\x08\x08\x42\x02\x10\x11\x3a" + bytes([len(graph)]) + graph
    quick = ort.SessionOptions()
    quick.intra_op_num_threads = 1
    try:
        type("Trial", (ort.InferenceSession,), {HOOK: create})(model, quick)
    except RuntimeError as error:
        raise ValueError(str(error).rpartition("fastinfer: ")[2].strip()) from None


def patch_onnxruntime(
    device: int | Literal["cpu"] = 0, precision: Precision | None = None, **options: object
) -> None:
    """From now on every onnxruntime.InferenceSession runs on fastinfer, whatever it asks for.

    `device` is a GPU's number, or "cpu" for the slow reference. `options` are the provider's.
    """
    ort = importlib.import_module("onnxruntime")
    if _version_of(ort) < OLDEST_VERSION:
        raise RuntimeError(f"fastinfer needs ONNX Runtime 1.24 or later, not {ort.__version__}")
    texts = _texts_of({**options, "precision": precision})
    if device == "cpu":
        found = _registered_device(ort, REFERENCE_PROVIDER, "cpu")
    elif isinstance(device, str):
        raise ValueError(f'device must be the number of a GPU, or "cpu", not {device!r}')
    else:
        _c.call(_c.gpu_count)
        texts["device_id"] = str(operator.index(device))
        found = _registered_device(ort, PROVIDER, texts["device_id"])
    create = _creator(ort, found, texts)
    _check_options(ort, create)
    setattr(ort.InferenceSession, HOOK, create)


def unpatch_onnxruntime() -> None:
    """Later sessions are ONNX Runtime's own again. Those that exist stay on fastinfer."""
    ort = importlib.import_module("onnxruntime")
    setattr(ort.InferenceSession, HOOK, _unpatched(ort))
