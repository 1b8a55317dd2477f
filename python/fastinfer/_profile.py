"""A profile as plain data. The fields mean what those of fi_report and its parts do."""

from dataclasses import dataclass

from . import _c
from ._contexts import Context
from ._model import Model
from ._tensors import View, tensors_of


@dataclass(frozen=True)
class Launch:
    name: str  # its operators, such as "Conv+Add+Relu"
    nodes: list[str]  # the ONNX nodes that it computes
    tactic: str
    boundary: str  # why fusion ends here
    why_in_floats: str  # of a quantized convolution or matmul that did not run in 8 bits
    calls: int  # in one run; the figures below are for all of them
    median_ms: float
    share: float  # of the sum over all launches, from 0 to 1
    flops: float
    bytes: float
    compute_limit_ms: float
    memory_limit_ms: float


@dataclass(frozen=True)
class Wait:
    """The host waits for the GPU, since a shape or a branch depends on computed values."""

    node: str | None  # that needs them; None if only an output's shape does
    tensors: list[str]  # that are read back
    calls: int  # in one run


@dataclass(frozen=True)
class Profile:
    device: str
    median_ms: float  # of a whole run, with its inputs and outputs on the device
    runs: int
    activation_bytes: int
    launches: list[Launch]  # in the order in which they run
    waits: list[Wait]
    pinned_nodes: list[str]  # that tie a plan to one value of a size that may vary


def _launch(model: Model, info: _c.fi_launch_info) -> Launch:
    return Launch(
        name=_c.text(info.name),
        nodes=[model.node_name(index) for index in info.nodes[: info.node_count]],
        tactic=_c.text(info.tactic),
        boundary=_c.text(info.boundary),
        why_in_floats=_c.text(info.why_in_floats),
        calls=info.calls,
        median_ms=info.median_ms,
        share=info.share,
        flops=info.flops,
        bytes=info.bytes,
        compute_limit_ms=info.compute_limit_ms,
        memory_limit_ms=info.memory_limit_ms,
    )


def _wait(model: Model, info: _c.fi_wait_info) -> Wait:
    return Wait(
        node=model.node_name(info.node) if info.node >= 0 else None,
        tensors=[_c.text(name) for name in info.tensors.items[: info.tensors.count]],
        calls=info.calls,
    )


def measure(context: Context, model: Model, inputs: list[View], seconds: float) -> Profile:
    timing, report = _c.fi_timing(seconds=seconds, warm_up_seconds=seconds / 5), _c.fi_report()
    _c.call(_c.profile, context.handle, tensors_of(inputs), len(inputs), timing, report)
    return Profile(
        device=_c.text(_c.device_name(model.handle)),
        median_ms=report.median_ms,
        runs=report.run_count,
        activation_bytes=report.activation_bytes,
        launches=[_launch(model, info) for info in report.launches[: report.launch_count]],
        waits=[_wait(model, info) for info in report.waits[: report.wait_count]],
        pinned_nodes=[model.node_name(i) for i in report.pinned_nodes[: report.pinned_node_count]],
    )
