"""Random quantized graphs keep their values through the passes. Every scale is a power of two, so
all arithmetic is exact, and any difference is a fault."""

import numpy as np
import pytest
from contrib_models import SEEDS, Contrib
from harness import CODES, assert_close
from rewritten import ROUTES, after_passes

INT4 = CODES[5]
f32 = np.float32
CHANNELS, SIDE = 16, 4


class QuantizedGraph(Contrib):
    """All of its tensors are [2, CHANNELS, SIDE, SIDE]."""

    def __init__(self, seed: int, steps: int):
        super().__init__(seed)
        self.latest = self.parameters()
        self.tensors = [self.rounded(self.input(self.noise(2, CHANNELS, SIDE, SIDE)))]
        kinds = self.conv, self.conv, self.linear, self.pool, self.join, self.arithmetic, self.move
        kinds += self.strided, self.transposed
        for _ in range(steps):
            self.tensors.append(self.rounded(self.pick(*kinds)(self.earlier())))
        used = {name for node in self.nodes for name in node.input}
        self.output(*(name for name in self.tensors if name not in used))

    def earlier(self) -> str:
        return self.pick(self.tensors[-1], self.tensors[-1], *self.tensors[-3:])

    def parameters(self):
        dtype = self.pick(np.int8, np.uint8)
        zero = np.iinfo(dtype).min + self.pick(0, 128, 77, 130)
        return f32(self.pick(1 / 16, 1 / 32)), dtype(zero)

    def rounded(self, x: str, is_square: bool = True) -> str:
        """Often with the parameters of the last, as quantizers do around what only moves."""
        self.latest = self.pick(self.latest, self.parameters())
        stored = self.node("QuantizeLinear", x, *self.latest)
        if is_square and self.pick(0, 0, 1):
            stored = self.node("Transpose", stored, perm=[0, 1, 3, 2])
        return self.node("DequantizeLinear", stored, *self.latest)

    def weight(self, axis: int, *shape: int) -> str:
        dtype, each = self.pick(np.int8, np.int8, np.uint8, INT4), self.pick((), (shape[axis],))
        middle, reach = (128 if dtype == np.uint8 else 0), (5 if dtype == INT4 else 12)
        stored = self.integers(middle - reach, middle + reach, *shape).astype(dtype)
        zero = np.asarray(middle + self.pick(0, 0, 1) * self.integers(-2, 2, *each)).astype(dtype)
        scale = np.asarray(2.0 ** self.integers(-7, -6, *each), f32)
        return self.node("DequantizeLinear", stored, scale, zero, axis=axis)

    def bias(self) -> np.ndarray:
        return f32(self.integers(-9, 9, CHANNELS) / 16)

    def conv(self, x: str) -> str:
        taps, groups = self.pick(1, 3), self.pick(1, 1, 2, CHANNELS)
        w = self.weight(0, CHANNELS, CHANNELS // groups, taps, taps)
        pads = [taps // 2] * 4
        if self.pick(0, 0, 1):
            x, pads = self.node("Pad", x, [0, 0, taps // 2, taps // 2] * 2), None
        y = self.node("Conv", x, w, self.maybe(self.bias()), pads=pads, group=groups)
        return self.pick(y, self.node("Relu", y))

    def strided(self, x: str) -> str:
        """Of few channels, as a stem is, and then upsampled."""
        few, w = self.node("Slice", x, [0], [3], [1]), self.weight(0, CHANNELS, 3, 3, 3)
        y = self.rounded(self.node("Conv", few, w, pads=[1] * 4, strides=[2, 2]))
        return self.conv(self.node("Resize", y, None, f32([1, 1, 2, 2])))

    def transposed(self, x: str) -> str:
        w = self.weight(1, CHANNELS, CHANNELS, 3, 3)
        y = self.node("ConvTranspose", x, w, strides=[2, 2], dilations=[1, self.pick(1, 1, 2)])
        return self.node("Slice", y, [1, 2], [1 + SIDE, 2 + SIDE], [2, 3])

    def linear(self, x: str) -> str:
        """Two of one input, which the passes merge."""
        rows = self.node("Transpose", x, perm=[0, 2, 3, 1])
        rows = self.pick(rows, self.node("Floor", rows))  # the second leaves only weights quantized
        both = [self.node("MatMul", rows, self.weight(1, CHANNELS, CHANNELS)) for _ in range(2)]
        both[0] = self.node("Add", both[0], self.bias())
        return self.node("Sub", *(self.node("Transpose", y, perm=[0, 3, 1, 2]) for y in both))

    def pool(self, x: str) -> str:
        return self.node("MaxPool", x, kernel_shape=[3, 2], pads=[1, 0, 1, 1])

    def join(self, x: str) -> str:
        axis = self.pick(1, 2)
        both = self.rounded(self.node("Concat", x, self.conv(self.earlier()), axis=axis), False)
        return self.node("Slice", both, [1], [2 * (CHANNELS, SIDE)[axis - 1]], [axis], [2])

    def arithmetic(self, x: str) -> str:
        other = self.pick(self.earlier(), f32(0.5), f32(-2))
        return self.node(self.pick("Add", "Mul", "Max", "Min"), x, other)

    def move(self, x: str) -> str:
        y = self.node("Transpose", x, perm=self.pick([0, 2, 3, 1], [1, 0, 2, 3]))
        y = self.pick(y, self.node("Mul", y, f32(0.5)))
        return self.node("Reshape", y, [2, CHANNELS, SIDE, SIDE])


@pytest.mark.parametrize("route", ROUTES)
def test_on_the_reference(cpu, tmp_path, route):
    for seed in range(3 * SEEDS):
        model = QuantizedGraph(seed, 10)
        expected = cpu.run(model)
        assert_close(after_passes(cpu, model, expected, tmp_path, *ROUTES[route]), expected, 0, 0)


@pytest.mark.parametrize("flags", [[], ["--fp16"]], ids=str)
def test_on_the_gpu(cpu, gpu, flags):
    for seed in range(SEEDS * (8 if gpu.is_real else 1)):
        model = QuantizedGraph(100 * len(flags) + seed, 5 if gpu.is_real or SEEDS > 1 else 2)
        assert_close(gpu.run(model, *flags), cpu.run(model), 0, 0, f"seed {seed}")
