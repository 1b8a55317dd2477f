"""The host's clock around work on a GPU."""

import time
from collections.abc import Callable
from statistics import median

import torch

WARM_UPS, TURNS = 2, 3


def now_ms() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return 1000 * time.perf_counter()


def median_ms(start: Callable[[], object], work: Callable[[], object], turns: int = TURNS) -> float:
    """Of `work` alone. The first turns, which compile and tune, do not count."""
    times = []
    for _ in range(WARM_UPS + turns):
        start()
        before = now_ms()
        work()
        times.append(now_ms() - before)
    return median(times[WARM_UPS:])
