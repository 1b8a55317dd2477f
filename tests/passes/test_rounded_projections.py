"""Queries, keys and values that are rounded to levels still come from one product. Scales are
powers of two, so they are exact, and only attention's own arithmetic can differ."""

import numpy as np
import pytest
from contrib_models import SEEDS, Contrib
from harness import assert_close, assert_l2, oracle
from rewritten import after_passes

f32 = np.float32
TOKENS, DEPTH, WIDTH = 20, 32, 16


class RoundedAttention(Contrib):
    def __init__(self, seed: int, is_crossed: bool = False):
        super().__init__(seed)
        x = self.rounded(self.input(self.noise(1, TOKENS, DEPTH)))
        asking = self.rounded(self.input(self.noise(1, TOKENS, DEPTH))) if is_crossed else x
        q, k = self.heads(asking, WIDTH, [0, 2, 1, 3]), self.heads(x, WIDTH, [0, 2, 3, 1])
        v = self.heads(x, self.pick(WIDTH, 24), [0, 2, 1, 3], rounds=seed % 3 > 0)
        self.output(self.node("MatMul", self.node("Softmax", self.node("MatMul", q, k)), v))

    def rounded(self, x: str) -> str:
        dtype = self.pick(np.int8, np.uint8)
        zero = dtype(np.iinfo(dtype).min + self.pick(128, 20, 120, 240))
        scale = f32(self.pick(1 / 8, 1 / 16, 1 / 64))
        stored = self.node("QuantizeLinear", x, scale, zero)
        return self.node("DequantizeLinear", stored, scale, zero)

    def heads(self, x: str, width: int, order: list[int], rounds: bool = True) -> str:
        rounded = self.rounded if rounds else str
        stored = self.integers(-12, 12, DEPTH, 2 * width).astype(np.int8)
        scales = f32(2.0 ** self.integers(-7, -6, 2 * width))
        y = rounded(self.node("MatMul", x, self.node("DequantizeLinear", stored, scales)))
        if self.pick(0, 1, 1):
            y = rounded(self.node("Add", f32(self.integers(-9, 9, 2 * width) / 32), y))
        y = self.node("Transpose", self.node("Reshape", y, [1, TOKENS, 2, width]), perm=order)
        if rounds and self.pick(0, 1):
            y = self.rounded(self.node(self.pick("Mul", "Div"), y, f32(self.pick(0.5, 2))))
        return y


@pytest.mark.parametrize(("is_crossed", "products"), [(False, 1), (True, 2)])
def test_on_the_reference(cpu, tmp_path, is_crossed, products):
    for seed in range(6 * SEEDS):
        model = RoundedAttention(seed, is_crossed)
        tactics = [launch["tactic"] for launch in cpu.inspect(model) if launch["candidates"]]
        assert len(tactics) == products + 1 and tactics[-1].startswith("attention"), seed
        expected = oracle(model)
        assert_close(after_passes(cpu, model, expected, tmp_path, "90"), expected, 0, 1e-5)


def sliced_attention(rounds: bool) -> Contrib:
    m = Contrib()

    def rounded(x):
        parameters = f32(1 / 16), np.int8(3)
        y = m.node("DequantizeLinear", m.node("QuantizeLinear", x, *parameters), *parameters)
        return y if rounds else x

    both = m.node("MatMul", m.input(m.noise(2, TOKENS, DEPTH)), m.noise(DEPTH, 3 * WIDTH) / 6)
    q, k, v = map(rounded, m.node("Split", both, axis=2, num_outputs=3, outputs=3))
    q, k = rounded(m.node("Mul", q, f32(0.25))), m.node("Transpose", k, perm=[0, 2, 1])
    m.output(m.node("MatMul", m.node("Softmax", m.node("MatMul", q, k)), v))
    return m


def test_slices_of_one_product_are_rounded_only_in_the_exact_precision(cpu, tmp_path):
    model, plain = sliced_attention(True), sliced_attention(False)
    assert len(cpu.inspect(model)) == len(cpu.inspect(plain)) == 2
    for card, expected in ((), oracle(model)), (["90"], oracle(plain)):
        assert_close(after_passes(cpu, model, expected, tmp_path, *card), expected)


@pytest.mark.parametrize(("scale", "zero"), [(1 / 8, -128), (1 / 256, 0)], ids=["Relu", "Clip"])
def test_slices_saturate_where_the_quantizer_removed_an_activation(cpu, tmp_path, scale, zero):
    m = Contrib()

    def rounded(x, *parameters):
        return m.node("DequantizeLinear", m.node("QuantizeLinear", x, *parameters), *parameters)

    both = m.input(m.noise(2, TOKENS, 3 * WIDTH))
    both = both if zero else rounded(both, f32(1 / 32), np.int8(0))
    slices = m.node("Split", both, axis=2, num_outputs=3, outputs=3)
    q, k, v = (rounded(x, f32(scale), np.int8(zero)) for x in slices)
    scores = m.node("MatMul", q, m.node("Transpose", k, perm=[0, 2, 1]))
    m.output(m.node("MatMul", m.node("Softmax", scores), v))
    assert_close(after_passes(cpu, m, oracle(m), tmp_path, "90"), oracle(m))


@pytest.mark.parametrize(("scale", "zero"), [(1 / 16, -128), (1 / 256, 0)], ids=["Relu", "Clip"])
def test_scores_saturate_too(cpu, gpu, scale, zero):
    m = Contrib()
    q, k, v = (m.input(m.noise(2, TOKENS, WIDTH)) for _ in range(3))
    scores = m.node("MatMul", q, m.node("Transpose", k, perm=[0, 2, 1]))
    scores, parameters = m.node("Mul", scores, f32(WIDTH**-0.5)), (f32(scale), np.int8(zero))
    scores = m.node("DequantizeLinear", m.node("QuantizeLinear", scores, *parameters), *parameters)
    m.output(m.node("MatMul", m.node("Softmax", m.node("Mul", scores, f32(2))), v))
    assert [launch["tactic"].split(".")[0] for launch in cpu.inspect(m)] == ["attention"]
    assert_l2(gpu.run(m), oracle(m), 2 * scale)


@pytest.mark.parametrize("flags", [[], ["--fp16"]], ids=str)
def test_on_the_gpu(gpu, flags):
    for seed in range(2 * SEEDS):
        model = RoundedAttention(10 * len(flags) + seed)
        assert_close(gpu.run(model, *flags), oracle(model), 0, 4e-3, f"seed {seed}")
