"""Times one workload under PyTorch on the GPU: `python -m bench.peers NAME SIZE`.

It takes a step of `Peer` from each line of its input and answers with a line of JSON, so that
several peers can load and compile side by side and still be timed one at a time.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from typing import cast

import torch
from torch._inductor import config as inductor
from torch.utils.flop_counter import FlopCounterMode

from .workloads import Size
from .workloads.others import EVERY_WORKLOAD

Figures = dict[str, float | str]


def median_ms(run: Callable[[], object], duration_s: float) -> float:
    """Median time between two events around `run`, launched in batches so the GPU never idles."""
    warm_up_s = min(0.2, duration_s / 4)  # as in `fastinfer bench`
    times: list[float] = []
    begin = time.perf_counter()
    while (elapsed := time.perf_counter() - begin) < warm_up_s + duration_s or not times:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(9)]
        events[0].record()
        for event in events[1:]:
            run()
            event.record()
        torch.cuda.synchronize()
        if elapsed >= warm_up_s:
            times += [a.elapsed_time(b) for a, b in pairwise(events[1:])]
    return round(statistics.median(times), 4)


def graph_ms(run: Callable[[], object], duration_s: float) -> float:
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return median_ms(graph.replay, duration_s)


class Peer:
    """One workload in float16, in PyTorch's fastest forms. The steps go in the order below."""

    def __init__(self, name: str, size: Size) -> None:
        self.workload, self.size = EVERY_WORKLOAD[name], size

    def load(self) -> Figures:
        self._build(torch.half)
        with FlopCounterMode(display=False) as counter:
            self._run()
        torch.cuda.synchronize()
        return {"version": str(torch.__version__), "flops": counter.get_total_flops()}

    def time_eager(self, duration_s: str) -> Figures:
        times = []
        has_volumes = any(weight.dim() == 5 for weight in self.model.parameters())
        channels_last = torch.channels_last_3d if has_volumes else torch.channels_last
        for layout in (torch.contiguous_format, channels_last):
            self.model.to(memory_format=layout)
            times.append(graph_ms(self._run, float(duration_s)))
        return {"graph_ms": min(times)}

    def compile(self, mode: str) -> Figures:
        begin = time.perf_counter()
        self.call = torch.compile(self.model, mode=mode, dynamic=False)
        self._run()
        torch.cuda.synchronize()
        return {"compile_s": round(time.perf_counter() - begin)}

    def time_compiled(self, duration_s: str) -> Figures:
        return {"compiled_ms": graph_ms(self._run, float(duration_s))}

    def time_exact(self, duration_s: str) -> Figures:
        """In float32 with TF32 off. It needs no other step, and none may follow."""
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        self._build(torch.float)
        return {"exact_ms": self.time_eager(duration_s)["graph_ms"]}

    def _build(self, dtype: torch.dtype) -> None:
        with torch.device("cuda"):
            self.call = self.model = self.workload.build(self.size).to(dtype)
            self.inputs = self.workload.inputs(self.size, dtype)

    def _run(self) -> object:
        return self.call(*self.inputs.values())


def main() -> None:
    # Whatever PyTorch prints must stay out of the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    inductor.freezing, inductor.compile_threads = True, 4
    peer = Peer(sys.argv[1], cast(Size, sys.argv[2]))
    for line in sys.stdin:
        step, *arguments = line.split()
        print(json.dumps(getattr(peer, step)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
