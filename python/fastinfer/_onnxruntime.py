"""What ordinary programs ask of ONNX Runtime besides a session. Little of it has an effect here."""

import enum
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"

Provider = str | tuple[str, Mapping[str, Any]]
Precision = Literal["default", "exact", "fp16", "bf16"]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class RunOptions:
    """All is ignored but the entry that lets run_with_iobinding return without waiting."""

    waits = True
    logid = ""
    log_severity_level = -1
    log_verbosity_level = 0
    only_execute_path_to_fetches = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        if key == "disable_synchronize_execution_providers":
            self.waits = value != "1"


class SessionOptions:
    """Accepted, and ignored. The methods that would change a model's results are left out."""

    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    intra_op_num_threads = 0
    inter_op_num_threads = 0
    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    enable_profiling = False
    logid = ""
    log_severity_level = -1
    log_verbosity_level = 0

    def add_session_config_entry(self, key: str, value: str) -> None:
        pass

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        pass


def get_available_providers() -> list[str]:
    """The same with or without a GPU, so that a missing one is an error and not a slow run."""
    return [CUDA_PROVIDER, CPU_PROVIDER]


def get_device() -> str:
    return "GPU"


def set_default_logger_severity(severity: int) -> None:
    """Ignored, as fastinfer never prints."""


def preload_dlls(*args: Any, **kwargs: Any) -> None:
    """Ignored, as fastinfer finds NVIDIA's wheels by itself."""


@functools.cache
def warn_of_reference() -> None:
    warnings.warn(
        f"with {CPU_PROVIDER} alone, fastinfer uses its CPU reference, which is for checking and "
        f'is very slow. Ask for {CUDA_PROVIDER}, or pass device="cpu" if you mean it.',
        stacklevel=4,
    )


def with_options(
    providers: Sequence[Provider], provider_options: Sequence[Mapping[str, Any]]
) -> list[tuple[str, Mapping[str, Any]]]:
    if isinstance(providers, str):
        raise TypeError("providers must be a list")
    if isinstance(provider_options, Mapping):
        raise TypeError("provider_options must be a list, with a dict for each provider")
    if provider_options and len(provider_options) != len(providers):
        raise ValueError("provider_options must have one entry for each provider")
    pairs = zip(providers, provider_options or [{}] * len(providers), strict=True)
    return [(each, options) if isinstance(each, str) else each for each, options in pairs]


def options_of(
    providers: Sequence[Provider], provider_options: Sequence[Mapping[str, Any]]
) -> tuple[str, Mapping[str, Any]]:
    """The first provider other than the CPU's, with its options; or else the CPU's."""
    others = (each for each in with_options(providers, provider_options) if each[0] != CPU_PROVIDER)
    return next(others, (CPU_PROVIDER, {}))


def settings_of(
    providers: Sequence[Provider], provider_options: Sequence[Mapping[str, Any]]
) -> tuple[int | Literal["cpu"], Precision | None]:
    """The device and the precision that they ask for."""
    name, options = options_of(providers, provider_options)
    if providers and name == CPU_PROVIDER:
        return "cpu", None
    return int(options.get("device_id", 0)), _precision_of(options)


def stream_of(providers: Sequence[Provider], provider_options: Sequence[Mapping[str, Any]]) -> int:
    return int(options_of(providers, provider_options)[1].get("user_compute_stream") or 0)


def _precision_of(options: Mapping[str, Any]) -> Precision | None:
    if options.keys().isdisjoint(["trt_fp16_enable", "trt_bf16_enable", "use_tf32"]):
        return None

    def is_set(name: str, default: bool) -> bool:
        return str(options.get(name, default)).lower() in ("1", "true")

    if is_set("trt_fp16_enable", False):
        return "fp16"
    if is_set("trt_bf16_enable", False):
        return "bf16"
    return "default" if is_set("use_tf32", True) else "exact"
