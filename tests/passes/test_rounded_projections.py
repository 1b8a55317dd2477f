"""Queries, keys and values that are rounded to levels still come from one product. Scales are
powers of two, so they are exact, and only attention's own arithmetic can differ."""

import numpy as np
import pytest
from contrib_models import SEEDS, Contrib
from harness import assert_close, oracle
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


class SlicedAttention(RoundedAttention):
    """One product for all three. Its levels are often narrow, as if a Clip had been removed."""

    def __init__(self, seed: int, rounds: bool = True):
        Contrib.__init__(self, seed)
        rounded = self.rounded if rounds else str
        x = self.input(f32(self.integers(-8, 8, 2, TOKENS, DEPTH) / 4))
        x = self.node("MatMul", x, f32(self.integers(-4, 4, DEPTH, 6 * WIDTH) / 16))
        shape, axis = [([3, 2, WIDTH], 2), ([2, 3, WIDTH], 3), ([2, 3 * WIDTH], 3)][seed % 3]
        x = self.node("Reshape", x, [2, TOKENS, *shape])
        q, k, v = (
            self.node("Reshape", part, [2, TOKENS, 2, WIDTH])
            for part in self.random.permutation(
                self.node("Split", x, axis=axis, num_outputs=3, outputs=3)
            )
        )
        q = rounded(self.node("Mul", self.pick(q, rounded(q)), f32(0.25)))
        q, v = (self.node("Transpose", y, perm=[0, 2, 1, 3]) for y in (q, self.pick(v, rounded(v))))
        k = rounded(self.node("Transpose", k, perm=[0, 2, 3, 1]))
        self.output(self.node("MatMul", self.node("Softmax", self.node("MatMul", q, k)), v))


def test_slices_of_one_product_are_rounded_in_its_epilogue(cpu, tmp_path):
    for seed in range(6 * SEEDS):
        model = SlicedAttention(seed)
        assert len(cpu.inspect(model)) == len(cpu.inspect(SlicedAttention(seed, False))), seed
        expected = oracle(model)
        assert_close(after_passes(cpu, model, expected, tmp_path, "90"), expected, 0, 1e-5)


@pytest.mark.parametrize("flags", [[], ["--fp16"]], ids=str)
def test_on_the_gpu(gpu, flags):
    for seed in range(2 * SEEDS):
        model = RoundedAttention(10 * len(flags) + seed)
        assert_close(gpu.run(model, *flags), oracle(model), 0, 4e-3, f"seed {seed}")


def test_slices_on_the_gpu(gpu):
    for seed in range(SEEDS * (6 if gpu.is_real else 1)):
        model = SlicedAttention(seed)
        assert_close(gpu.run(model), oracle(model), 0, 4e-3, f"seed {seed}")
