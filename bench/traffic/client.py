"""Sends one model its requests, through the Python package, and prints each figure as JSON.

It has a process to itself, so that it starts cold and its failure costs no other model's figures.
"""

import argparse
import ctypes
import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import fastinfer
import numpy as np

from ..figures import Figure
from ..server import Sizes
from . import TRAFFIC, Traffic
from .devices import Gpu, IdleDriver
from .models import model_path

REPEATS, STEADY_REPEATS = 5, 3


class Session(fastinfer.InferenceSession):
    """Counts the lines of the library's log, by their first words."""

    def __init__(self, path: Path, cache: str, is_verbose: bool) -> None:
        self.lines: Counter[str] = Counter()
        self._is_verbose = is_verbose
        self._log = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)(self._count)
        super().__init__(path, precision="fp16", cache_dir=cache)

    def _choose(self, *arguments: Any) -> None:
        super()._choose(*arguments)
        self._options.log = ctypes.cast(self._log, ctypes.c_void_p)

    def _count(self, _: object, line: bytes) -> None:
        self.lines[line.split()[0].decode()] += 1
        if self._is_verbose:
            print(line.decode(), file=sys.stderr)


def input_array(shape: list[int], onnx_type: str, value: Any, seed: int) -> np.ndarray:
    """With noise, if there is no value. Integers may be indices, and so are small."""
    dtype = np.dtype(onnx_type.removeprefix("tensor(")[:-1].replace("float", "float32"))
    rng = np.random.default_rng(seed)
    if value is not None:
        return np.full(shape, value, dtype)
    if dtype == np.float32:
        return (rng.random(shape, np.float32) - 0.5) / 3
    return rng.integers(1, 100, shape, dtype)


class Client:
    def __init__(
        self, session: Session, device: Gpu | IdleDriver, traffic: Traffic, shapes: list[Sizes]
    ) -> None:
        self.session, self.device, self.traffic, self.shapes = session, device, traffic, shapes
        self.inputs = session.get_inputs()
        self.allocating_runs = 0
        self._latest: dict[str, tuple[object, Any]] = {}

    def tensor(self, declared: fastinfer.NodeArg, sizes: Sizes) -> Any:
        """One that is as it was in the request before stays where it is."""
        shape = [n if isinstance(n, int) else sizes.get(str(n), 1) for n in declared.shape]
        name, value = declared.name, self.traffic.values(sizes).get(declared.name)
        if name not in self._latest or self._latest[name][0] != (shape, value):
            array = input_array(shape, declared.type, value, seed=sum(shape))
            self._latest[name] = (shape, value), self.device.upload(array)
        return self._latest[name][1]

    def feed(self, sizes: Sizes, outputs: list[Any]) -> dict[str, Any]:
        """A decoder's cache comes from `outputs`, if there are any."""
        fed_back = self.traffic.fed_back if outputs else {}
        self.device.expect(sizes)
        return {
            declared.name: outputs[fed_back[at]] if at in fed_back else self.tensor(declared, sizes)
            for at, declared in enumerate(self.inputs)
        }

    def run(self, feed: dict[str, Any]) -> tuple[float, list[Any]]:
        held = self.session.memory_held()
        self.device.wait()
        start = time.perf_counter()
        outputs = self.session.run(None, feed)
        ms = 1000 * (time.perf_counter() - start)
        self.allocating_runs += self.session.memory_held() != held
        return ms, outputs

    def each_once(self) -> list[float]:
        times: list[float] = []
        outputs: list[Any] = []
        for sizes in self.shapes:
            ms, outputs = self.run(self.feed(sizes, outputs))
            times.append(ms)
        return times

    def each_repeated(self) -> list[float]:
        """Each run's outputs are freed before the next, so that their addresses repeat too."""
        feeds = (self.feed(sizes, []) for sizes in self.shapes)
        turns = ([self.run(feed)[0] for _ in range(REPEATS)] for feed in feeds)
        return [median(times[-STEADY_REPEATS:]) for times in turns]

    def prepare(self) -> float:
        """Returns the seconds that it took."""
        ends = [self.feed(sizes, []) for sizes in self.traffic.ends()]
        start = time.perf_counter()
        self.session.prepare(*ends)
        return time.perf_counter() - start

    def launches(self) -> int:
        profile = self.session.profile(self.feed(self.shapes[0], []), seconds=0)
        return sum(launch.calls for launch in profile.launches)


def prepared_runs(client: Client) -> Generator[Figure, None, tuple[list[float], list[float]]]:
    """Returns the time of each shape when it is new, and when it is repeated."""
    before = client.session.lines.copy()
    new, repeated = client.each_once(), client.each_repeated()
    since = client.session.lines - before
    yield Figure("Plans", before["planned"])
    yield Figure("Planned since", since["planned"])
    yield Figure("Compiled since", since["compiled"], 0)
    yield Figure("Tuned since", since["tuned"], 0)
    yield Figure("Runs that allocate", client.allocating_runs, 0)
    return new, repeated


def new_shapes(client: Client) -> Iterator[Figure]:
    yield Figure("Preparing, s", client.prepare(), 10)
    new, repeated = yield from prepared_runs(client)
    yield Figure("New, ms", median(new), client.traffic.goal_ms)
    yield Figure("Repeated, ms", median(repeated))
    yield Figure("Slowest new, ms", max(new))
    yield Figure("Launches", launches := client.launches())
    excess_ms = median(ms - 1.1 * again for ms, again in zip(new, repeated, strict=True))
    yield Figure("Over 110%, µs a launch", 1000 * excess_ms / launches, 2.5)


def idle(client: Client) -> Iterator[Figure]:
    # All of a call's readbacks give one number, so the shortest duration needs a call of its own.
    client.session.prepare(client.feed(client.traffic.ends()[0], []))
    yield Figure("Preparing, s", client.prepare())
    new, repeated = yield from prepared_runs(client)
    yield Figure("New, µs", 1000 * median(new))
    yield Figure("Repeated, µs", 1000 * median(repeated))
    yield Figure("Ratio", median(ms / again for ms, again in zip(new, repeated, strict=True)), 8)


def waits(client: Client) -> Iterator[Figure]:
    first, *later = client.each_once()
    yield Figure("Requests", len(client.shapes))
    yield Figure("First, s", first / 1000)
    yield Figure("All later, s", sum(later) / 1000, client.traffic.most_waiting_s)
    yield Figure("Later over 100 ms", sum(ms > 100 for ms in later))
    yield Figure("Slowest later, ms", max(later))


MEASURES: dict[str, Callable[[Client], Iterable[Figure]]] = {
    measure.__name__: measure for measure in (new_shapes, idle, waits)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.traffic.client", description=__doc__)
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("name", choices=TRAFFIC)
    parser.add_argument("--skeletons", type=Path)
    parser.add_argument("--requests", type=int, help="send no more than this many")
    parser.add_argument("--verbose", action="store_true", help="print the library's log")
    options = parser.parse_args()
    traffic, path = TRAFFIC[options.name], model_path(options.name, options.skeletons)
    if options.skeletons:
        traffic = traffic.for_filled_model()
    device = IdleDriver() if options.measure == "idle" else Gpu()
    with TemporaryDirectory() as cache:
        session = Session(path, cache, options.verbose)
        client = Client(session, device, traffic, traffic.draw()[: options.requests])
        for figure in MEASURES[options.measure](client):
            print(json.dumps(asdict(figure)), flush=True)


if __name__ == "__main__":
    main()
