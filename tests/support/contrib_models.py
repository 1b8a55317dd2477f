"""Builds models of ONNX Runtime's com.microsoft operators, with seeded random options."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from harness import Arrays, Device, Model, assert_close, oracle
from onnx import helper

DOMAIN = "com.microsoft"
SEEDS = int(os.environ.get("FASTINFER_TEST_SEEDS", 1))


class Contrib(Model):
    """`expected` has the outputs that NumPy judges. If there are none, ONNX Runtime does."""

    def __init__(self, seed: int = 0, opset: int = 21):
        super().__init__(opset)
        self.domains.append(helper.make_opsetid(DOMAIN, 1))
        self.random = np.random.default_rng(seed)
        self.expected: Arrays = {}

    def noise(self, *shape: int) -> np.ndarray:
        return self.random.normal(size=shape).astype(np.float32)

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def maybe(self, value: Any) -> Any:
        return self.pick(value, None)

    def integers(self, least: int, most: int, *shape: int, dtype: Any = np.int32) -> np.ndarray:
        return self.random.integers(least, most, shape, endpoint=True).astype(dtype)

    def fused(self, operator: str, *inputs: Any, **options: Any):
        """As `node`, in ONNX Runtime's domain. An attribute of None is left out."""
        return self.node(operator, *inputs, domain=DOMAIN, **options)

    def case(self, operator: str, *inputs: Any, expect: list | None = None, **options: Any):
        """A node whose arrays are the model's inputs, and whose results are its outputs."""
        names = [x if x is None or isinstance(x, str) else self.input(x) for x in inputs]
        results = self.fused(operator, *names, **({"outputs": len(expect or [0])} | options))
        results = [results] if isinstance(results, str) else results
        self.output(*results)
        if expect:
            self.expected |= dict(zip(results, map(np.float32, expect), strict=True))
        return results


Case = Callable[[Contrib], None]


def assert_random_nodes_agree(device: Device, case: Case, nodes: int) -> None:
    """One model holds many nodes, since a process costs more than any of them. The emulator,
    which compiles each, gets a few."""
    for seed in range(SEEDS):
        model = Contrib(seed)
        for _ in range(max(nodes // 8, 1) if device.kind == "emulator" else nodes):
            case(model)
        assert_close(device.run(model, "--noTF32"), model.expected or oracle(model))


def refusal_of(device: Device, operator: str, inputs: list, options: dict) -> str:
    model = Contrib()
    model.case(operator, *inputs, **options)
    return device.refusal(model)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def softmax(x: np.ndarray) -> np.ndarray:
    odds = np.exp(x - x.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def plain(operator: str, *inputs: Any, **attributes: Any) -> np.ndarray:
    """What ONNX Runtime makes of one standard node."""
    model = Model(23)
    names = [None if x is None else model.input(np.ascontiguousarray(x)) for x in inputs]
    return oracle_of(model, model.node(operator, *names, **attributes))[0]


def fused(operator: str, *inputs: Any, **options: Any) -> list[np.ndarray]:
    """The same of one of its own."""
    model = Contrib()
    return oracle_of(model, *model.case(operator, *inputs, **options))


def oracle_of(model: Model, *names: str) -> list[np.ndarray]:
    model.output(*names)
    return list(oracle(model).values())
