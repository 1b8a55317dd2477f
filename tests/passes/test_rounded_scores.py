"""Fused attention does not round its scores, but saturates them wherever their levels end: a
quantizer leaves the work of a Relu or a Clip to that. The levels here are narrow, and so fine that
only their ends matter."""

import numpy as np
import onnx
import pytest
from contrib_models import SEEDS, Contrib
from gpu.test_attention_decode import STATE, expected_of, run_steps
from harness import assert_close, assert_l2, oracle
from quantized_models import Network, quantized
from rewritten import after_passes

f32 = np.float32
HEADS, KEYS, WIDTH = 2, 21, 16
# What happens to the scores, in order. Each space stands for levels.
FUSED = {
    "bert": " scale bias ",
    "gpt2": " scale causal bias ",
    "swin": " bias bias ",
    "gemma": " scale,cap scale,hidden ",
    "filled": "bias causal scale",
    "after": "scale,hidden ",
}
UNFUSED = [" rows", "bias bias bias ", "causal bias bias ", "causal,bias causal"]


class RoundedScores(Contrib):
    def __init__(self, steps: str, seed: int = 0, queries: int = KEYS):
        super().__init__(seed)
        self.queries = queries
        self.output(self.node("Neg", self.input(f32([0]), "tick"), name="tock"))
        q, k, v = (self.input(self.noise(HEADS, rows, WIDTH)) for rows in (queries, KEYS, KEYS))
        x = self.node("MatMul", q, self.node("Transpose", k, perm=[0, 2, 1]))
        for step in filter(None, steps.replace(" ", ",levels,").split(",")):
            x = getattr(self, step)(x)
        self.output(self.node("MatMul", self.node("Softmax", x), v))

    def levels(self, x: str) -> str:
        parameters = f32(2.0 ** self.pick(-14, -15)), np.uint16(self.pick(0, 20000, 32768))
        return self.node(
            "DequantizeLinear", self.node("QuantizeLinear", x, *parameters), *parameters
        )

    def scale(self, x: str) -> str:
        return self.node("Mul", x, f32(self.pick(0.5, 1.5)))

    def rows(self, x: str) -> str:
        return self.node("Mul", x, self.input(self.noise(HEADS, 1, 1)))

    def cap(self, x: str) -> str:
        return self.node("Tanh", x)

    def bias(self, x: str) -> str:
        bias = self.noise(self.pick(1, HEADS), self.pick(1, self.queries), KEYS)
        return self.node("Add", x, self.pick(bias, self.input(bias)))

    def is_seen(self) -> np.ndarray:
        return np.tri(self.queries, KEYS, KEYS - self.queries - 3, dtype=bool) | (
            np.arange(KEYS) == 0
        )

    def causal(self, x: str) -> str:
        return self.node("Where", self.is_seen(), x, f32(-np.inf))

    def hidden(self, x: str) -> str:
        return self.node("Add", x, np.triu(np.full((self.queries, KEYS), -np.inf, f32), 1))

    def is_fused(self, cpu, *flags: str) -> bool:
        return any(launch["tactic"].startswith("attention") for launch in cpu.inspect(self, *flags))


def check_on_the_reference(cpu, model, folder):
    expected = oracle(model)
    assert_close(after_passes(cpu, model, expected, folder, "90"), expected, 0, 3e-4)


@pytest.mark.parametrize("steps", [*FUSED.values(), *UNFUSED])
def test_known_forms(cpu, tmp_path, steps):
    model = RoundedScores(steps)
    assert model.is_fused(cpu) == (steps not in UNFUSED)
    check_on_the_reference(cpu, model, tmp_path)


def test_random_forms(cpu, tmp_path):
    for seed in range(8 * SEEDS):
        random = np.random.default_rng(seed)
        steps = random.choice(["scale", "rows", "cap", "bias", "bias", "causal", "hidden"], 3)
        text = "".join(step + random.choice([" ", " ", ","]) for step in ["", *steps])
        check_on_the_reference(cpu, RoundedScores(text, seed), tmp_path)


@pytest.mark.parametrize("clipped", ["nothing", "scores", "softmax", "bare softmax"])
def test_a_clip_that_the_quantizer_removes(cpu, tmp_path, clipped):
    m = Network()
    q, k, v = (m.input(m.noise(HEADS, KEYS, WIDTH)) for _ in range(3))
    x = m.node("MatMul", m.node("Mul", q, f32(0.5)), m.node("Transpose", k, perm=[0, 2, 1]))
    if clipped != "bare softmax":
        x = m.node("Add", x, m.input(m.noise(HEADS, 1, KEYS)))
    x = m.node("Softmax", m.node("Clip", x, f32(-2), f32(2)) if clipped == "scores" else x)
    m.output(
        m.node("MatMul", m.node("Clip", x, f32(0), f32(0.3)) if "softmax" in clipped else x, v)
    )
    file, expected = quantized(m, "qdq", tmp_path), oracle(m)
    assert "Clip" not in [node.op_type for node in onnx.load(file).graph.node]
    assert any(x["tactic"].startswith("attention") for x in cpu.inspect(file, inputs=m.feeds))
    assert_l2(after_passes(cpu, file, expected, tmp_path, "90", inputs=m.feeds), expected, 0.05)


@pytest.mark.parametrize("form", ["gpt2", "swin"])
def test_in_tiles(gpu, form):
    model = RoundedScores(FUSED[form])
    assert_close(gpu.run(model), oracle(model), 0, 4e-3)


def test_in_a_step(cpu, gpu, tmp_path):
    model = RoundedScores(FUSED["swin"], queries=1)
    assert model.is_fused(cpu, STATE)
    feed = {name: x for name, x in model.feeds.items() if name != "tick"}
    assert_close(*run_steps(gpu, model, [feed], tmp_path), expected_of(model, feed), 0, 4e-3)
