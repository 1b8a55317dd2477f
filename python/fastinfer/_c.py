"""The shared library, and the part of fastinfer.h that the package uses.

Each struct and constant has its C name, by which a test compares it with the header.
"""

import ctypes
import os
from collections.abc import Callable
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
    py_object,
)
from pathlib import Path
from typing import Any

FI_VERSION = "0.3.0"
FI_MAX_RANK = 12
FI_DEVICE_CPU = -1
FI_MEMORY_HOST, FI_MEMORY_DEVICE = range(2)
FI_PRECISION_DEFAULT, FI_PRECISION_EXACT, FI_PRECISION_FP16, FI_PRECISION_BF16 = range(4)
FI_PRECISION_TF32 = 4
# In the order of their enum.
STATUSES = [
    "ok",
    "argument",
    "file",
    "model",
    "unsupported",
    "input",
    "memory",
    "no_gpu",
    "cuda",
    "internal",
]


class fi_error(Structure):
    _fields_ = (("status", c_int), ("message", c_char * 1024))


class fi_tensor(Structure):
    _fields_ = (
        ("type", c_int),
        ("rank", c_int),
        ("shape", c_int64 * FI_MAX_RANK),
        ("data", c_void_p),
        ("memory", c_int),
        ("capacity", c_size_t),
        ("loan", c_void_p),
    )


class fi_tensor_info(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_int),
        ("rank", c_int),
        ("shape", c_int64 * FI_MAX_RANK),
        ("symbols", c_char_p * FI_MAX_RANK),
    )


class fi_allocator(Structure):
    _fields_ = (("allocate", c_void_p), ("release", c_void_p), ("user", c_void_p))


class fi_names(Structure):
    _fields_ = (("items", POINTER(c_char_p)), ("count", c_int))


class fi_pixel_binding(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("is_bgr", c_bool),
        ("scale", c_float),
        ("mean", c_float * 4),
        ("deviation", c_float * 4),
    )


class fi_state_binding(Structure):
    _fields_ = (("input", c_char_p), ("output", c_char_p))


class fi_options(Structure):
    _fields_ = (
        ("device", c_int),
        ("precision", c_int),
        ("no_tuning", c_bool),
        ("portable", c_bool),
        ("fp16_sums", c_bool),
        ("tactic_rules", c_void_p),
        ("tactic_rule_count", c_int),
        ("unfused_nodes", fi_names),
        ("fp32_nodes", fi_names),
        ("extra_outputs", fi_names),
        ("pixel_bindings", POINTER(fi_pixel_binding)),
        ("pixel_binding_count", c_int),
        ("state_bindings", POINTER(fi_state_binding)),
        ("state_binding_count", c_int),
        ("holds_kv_cache", c_bool),
        ("ignore_saved_options", c_bool),
        ("custom_operators", c_void_p),
        ("custom_operator_count", c_int),
        ("cache_dir", c_char_p),
        ("data_dir", c_char_p),
        ("source_path", c_char_p),
        ("memory_limit", c_size_t),
        ("allocator", fi_allocator),
        ("log", c_void_p),
        ("progress", c_void_p),
        ("user", c_void_p),
        ("as_architecture", c_char_p),
    )


class fi_node_info(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("op_type", c_char_p),
        ("inputs", fi_names),
        ("outputs", fi_names),
        ("parent", c_int),
    )


class fi_model_info(Structure):
    _fields_ = (
        ("producer", c_char_p),
        ("domain", c_char_p),
        ("graph_name", c_char_p),
        ("version", c_int64),
        ("metadata_count", c_int),
    )


class fi_metadata_entry(Structure):
    _fields_ = (("key", c_char_p), ("value", c_void_p), ("size", c_size_t))


class fi_footprint(Structure):
    _fields_ = (("weight_bytes", c_size_t), ("working_bytes", c_size_t), ("pinned_bytes", c_size_t))


class fi_context_options(Structure):
    _fields_ = (("stream", c_void_p), ("seed", c_uint64))


class fi_launch_info(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("tactic", c_char_p),
        ("symbol", c_char_p),
        ("source", c_char_p),
        ("boundary", c_char_p),
        ("nodes", POINTER(c_int)),
        ("node_count", c_int),
        ("operands", c_void_p),
        ("operand_count", c_int),
        ("candidates", c_void_p),
        ("candidate_count", c_int),
        ("calls", c_int),
        ("is_copy", c_bool),
        ("flops", c_double),
        ("bytes", c_double),
        ("compute_limit_ms", c_double),
        ("memory_limit_ms", c_double),
        ("median_ms", c_double),
        ("share", c_double),
        ("why_in_floats", c_char_p),
    )


class fi_wait_info(Structure):
    _fields_ = (
        ("node", c_int),
        ("tensors", fi_names),
        ("calls", c_int),
    )


class fi_report(Structure):
    _fields_ = (
        ("launches", POINTER(fi_launch_info)),
        ("launch_count", c_int),
        ("fates", c_void_p),
        ("stages", c_void_p),
        ("stage_count", c_int),
        ("activation_bytes", c_size_t),
        ("peak_flops", c_double),
        ("peak_bytes", c_double),
        ("run_ms", POINTER(c_double)),
        ("run_count", c_int),
        ("median_ms", c_double),
        ("started_ms", c_double),
        ("ended_ms", c_double),
        ("queued_runs", c_int),
        ("serial_ms", c_double),
        ("upload_ms", c_double),
        ("download_ms", c_double),
        ("enqueue_ms", c_double),
        ("waits", POINTER(fi_wait_info)),
        ("wait_count", c_int),
        ("pinned_nodes", POINTER(c_int)),
        ("pinned_node_count", c_int),
    )


class fi_timing(Structure):
    _fields_ = (
        ("seconds", c_double),
        ("runs", c_int),
        ("warm_up_seconds", c_double),
        ("no_graph", c_bool),
        ("on_launch", c_void_p),
        ("user", c_void_p),
    )


# Calls through a CDLL release the GIL.
LIBRARY_PATH = str(
    Path(__file__).with_name("libfastinfer" + (".dll" if os.name == "nt" else ".so"))
)
_library = ctypes.CDLL(LIBRARY_PATH)


def _declare(name: str, result: type | None, *parameters: type) -> Callable[..., Any]:
    function = _library[name]
    function.restype, function.argtypes = result, parameters
    return function


_handle, _error = c_void_p, POINTER(fi_error)
_tensors = POINTER(fi_tensor), c_int

load_file = _declare("fi_load_file", _handle, c_char_p, POINTER(fi_options), _error)
load_memory = _declare("fi_load_memory", _handle, c_void_p, c_size_t, POINTER(fi_options), _error)
save_engine = _declare("fi_save_engine", c_int, _handle, c_char_p, _error)
model_free = _declare("fi_model_free", None, _handle)
input_count = _declare("fi_input_count", c_int, _handle)
optional_input_count = _declare("fi_optional_input_count", c_int, _handle)
output_count = _declare("fi_output_count", c_int, _handle)
input_info = _declare("fi_input_info", POINTER(fi_tensor_info), _handle, c_int)
optional_input_info = _declare("fi_optional_input_info", POINTER(fi_tensor_info), _handle, c_int)
output_info = _declare("fi_output_info", POINTER(fi_tensor_info), _handle, c_int)
state_count = _declare("fi_state_count", c_int, _handle)
state_info = _declare("fi_state_info", POINTER(fi_tensor_info), _handle, c_int)
node = _declare("fi_node", POINTER(fi_node_info), _handle, c_int)
device_name = _declare("fi_device_name", c_char_p, _handle)
model_options = _declare("fi_model_options", POINTER(fi_options), _handle)
describe = _declare("fi_describe", fi_model_info, _handle)
metadata = _declare("fi_metadata", fi_metadata_entry, _handle, c_int)
memory_held = _declare("fi_memory_held", fi_footprint, _handle)
context_create = _declare(
    "fi_context_create", _handle, _handle, POINTER(fi_context_options), _error
)
context_free = _declare("fi_context_free", None, _handle)
run = _declare("fi_run", c_int, _handle, *_tensors, *_tensors, _error)
enqueue = _declare("fi_enqueue", c_int, _handle, *_tensors, *_tensors, _error)
set_stream = _declare("fi_set_stream", c_int, _handle, c_void_p, _error)
set_output_allocator = _declare("fi_set_output_allocator", None, _handle, c_void_p, py_object)
wait = _declare("fi_wait", c_int, _handle, _error)
prepare = _declare("fi_prepare", c_int, _handle, *_tensors, _error)
prepare_range = _declare("fi_prepare_range", c_int, _handle, _tensors[0], *_tensors, _error)
trim = _declare("fi_trim", c_int, _handle, _error)
reset_state = _declare("fi_reset_state", c_int, _handle, _error)
truncate_state = _declare("fi_truncate_state", c_int, _handle, c_int64, _error)
reorder_state = _declare("fi_reorder_state", c_int, _handle, c_void_p, c_int, _error)
get_state = _declare("fi_get_state", c_int, _handle, c_int, _tensors[0], _error)
set_state = _declare("fi_set_state", c_int, _handle, c_int, _tensors[0], _error)
profile = _declare(
    "fi_profile", c_int, _handle, *_tensors, POINTER(fi_timing), POINTER(fi_report), _error
)
gpu_count = _declare("fi_gpu_count", c_int, _error)
gpu_open = _declare("fi_gpu_open", _handle, c_int, _error)
gpu_close = _declare("fi_gpu_close", None, _handle)
gpu_allocate = _declare("fi_gpu_allocate", c_void_p, _handle, c_size_t, _error)
gpu_free = _declare("fi_gpu_free", None, _handle, c_void_p)
gpu_trim = _declare("fi_gpu_trim", None, _handle)
gpu_copy = _declare("fi_gpu_copy", c_int, _handle, _tensors[0], *_tensors, c_void_p, _error)


class Error(RuntimeError):
    """A failure in the library. `status` is its fi_status, such as "input" or "memory"."""

    status: str


def text(string: bytes) -> str:
    """A model's names need not be valid UTF-8, and a long message may be cut inside a character."""
    return string.decode(errors="backslashreplace")


def path(name: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(name)
    if b"\0" in encoded:
        raise ValueError(f"the path {name!r} holds a null character")
    return encoded


def _error_of(report: fi_error) -> Error:
    error = Error(text(report.message))
    error.status = STATUSES[report.status]
    return error


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Supplies the fi_error that ends the function's arguments, and raises what it reports."""
    report = fi_error()
    result = function(*arguments, report)
    if report.status:
        # In a variable here, it would form a cycle with its traceback, which holds the session.
        raise _error_of(report)
    return result
