"""Calls on a state, against ONNX Runtime with each output fed back by hand."""

from typing import Any

import call_a_state
import numpy as np
from harness import AnyModel, Arrays, Device, assert_close, oracle, serialized
from many_shapes import in_a_process


def outcomes_of(device: Device, model: AnyModel, calls: list[tuple], **options: Any) -> list:
    """See call_a_state. Each new shape is also planned anew, and the two plans compared."""
    options = {"state": "kv_cache", "precision": "exact", "tuning": False} | options
    if device.kind == "cpu":
        return call_a_state.call_a_state(serialized(model), calls, options | {"device": "cpu"})
    return in_a_process(device, call_a_state, serialized(model), calls, options)


class FedBack:
    """A State's methods for a model whose `outputs` feed the inputs that are their keys."""

    def __init__(self, model: AnyModel, outputs: dict[str, str], first, batch_axis=0, axis=2):
        """`first` gives the states that a feed starts from."""
        self.model, self.outputs, self.first = serialized(model), outputs, first
        self.batch_axis, self.axis = batch_axis, axis
        self.values: Arrays = {}

    def run(self, _, feed):
        results = oracle(self.model, feed | self.first(feed) | self.values)
        self.values = {name: results.pop(output) for name, output in self.outputs.items()}
        return list(results.values())

    def reset(self):
        self.values = {}

    def truncate(self, length):
        self.values = {name: x.take(range(length), self.axis) for name, x in self.values.items()}

    def reorder(self, rows):
        self.values = {name: x.take(rows, self.batch_axis) for name, x in self.values.items()}

    def get(self, name):
        return self.values.get(name)

    def set(self, name, value):
        self.values[name] = value


def fed_back_cache(model: AnyModel, inputs: list[str], heads: int, width: int, dtype) -> FedBack:
    def first(feed):
        batch = len(next(iter(feed.values())))
        return dict.fromkeys(inputs, np.zeros((batch, heads, 0, width), dtype))

    outputs = {name: name.replace("past_key_values", "present") for name in inputs}
    return FedBack(model, outputs, first)


def fed_back_decoder(decoder) -> FedBack:
    inputs = [name for name in decoder.model.feeds if name.startswith("past")]
    sizes = decoder.key_heads, decoder.head_width
    return fed_back_cache(decoder.model, inputs, *sizes, decoder.dtype)


def assert_as_fed_back(device, by_hand: FedBack, calls, tolerance=1e-5, **options) -> None:
    """`tolerance` is a share of a result's largest value, or of 1."""
    outcomes = outcomes_of(device, by_hand.model, calls, **options)
    for at, ((name, *arguments), actual) in enumerate(zip(calls, outcomes, strict=True)):
        expected = getattr(by_hand, name)(*arguments)
        assert not isinstance(actual, str), f"call {at}, {name}: {actual}"
        assert (actual is None) == (expected is None), f"call {at}, {name}"
        if name == "get":
            actual, expected = ([] if x is None else [x] for x in (actual, expected))
        for ours, theirs in zip(actual or [], expected or [], strict=True):
            largest = float(np.abs(theirs).max(initial=1))
            assert_close(ours, theirs, 0, tolerance * largest, f"call {at}, {name}")
