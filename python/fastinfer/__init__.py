"""Runs ONNX models on NVIDIA GPUs, behind the interface of ONNX Runtime's InferenceSession."""

from . import _c, _wheels
from ._binding import IOBinding
from ._c import Error
from ._model import Footprint, ModelMetadata, NodeArg
from ._onnxruntime import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    preload_dlls,
    set_default_logger_severity,
)
from ._pixels import Pixels
from ._profile import Launch, Profile, Wait
from ._provider import patch_onnxruntime, provider_library, unpatch_onnxruntime
from ._queue import Queue
from ._session import InferenceSession
from ._state import State
from ._values import OrtValue

_wheels.offer_to_library()

__version__ = _c.FI_VERSION
__all__ = [
    "Error",
    "ExecutionMode",
    "Footprint",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "Launch",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "Pixels",
    "Profile",
    "Queue",
    "RunOptions",
    "SessionOptions",
    "State",
    "Wait",
    "get_available_providers",
    "get_device",
    "patch_onnxruntime",
    "preload_dlls",
    "provider_library",
    "set_default_logger_severity",
    "unpatch_onnxruntime",
]
