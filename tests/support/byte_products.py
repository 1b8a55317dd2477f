"""Products of 8-bit operands and of packed weights, with NumPy's results, for forcing tactics."""

import dataclasses
from fnmatch import fnmatchcase

import numpy as np
import pytest
from harness import CODES, Device, Model, assert_close, oracle
from onnx import helper

E4M3, _, E5M2, *_ = CODES
CONTRIB = "com.microsoft"


def as_architecture(gpu: Device, architecture: str, *others: str) -> Device:
    """The emulator as that one, or a real GPU that is that one or one of the others."""
    if gpu.is_real:
        if gpu.architecture not in (architecture, *others):
            pytest.skip(f"needs a GPU such as {architecture}")
        return gpu
    variables = {"EMULATOR_CAPABILITY": architecture.removeprefix("sm_"), "FASTINFER_AS_ARCH": ""}
    return dataclasses.replace(
        gpu, architecture=architecture, environment=gpu.environment | variables
    )


def convolved(x, w, stride=1, groups=1):
    """With the padding that keeps a size."""
    x = np.pad(x, [(0, 0), (0, 0), *[(taps // 2, taps // 2) for taps in w.shape[2:]]])
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3))
    pairs = zip(
        np.split(windows[:, :, ::stride, ::stride], groups, 1), np.split(w, groups), strict=True
    )
    return np.concatenate(
        [np.einsum("ncyxij,ocij->noyx", *pair, optimize=True) for pair in pairs], 1
    )


class Products(Model):
    """Each method adds a node of that name, and an output that `expected` has."""

    def __init__(self):
        super().__init__(21)
        self.domains = [helper.make_opsetid(CONTRIB, 1)]
        self.random, self.expected = np.random.default_rng(0), {}

    def levels(self, dtype, *shape):
        """Of the whole range; or of fp8, small whole numbers, whose sums every GPU keeps exact."""
        if dtype in (E4M3, E5M2):
            return self.random.integers(-4, 5, shape).astype(dtype)
        limits = np.iinfo(dtype)
        return self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def _product(self, name, operator, x, w, sums, is_variable=False, **attributes):
        operands = self.input(x), (self.input if is_variable else self.constant)(w)
        if x.dtype.kind in "iu":
            y, dtype = self.node(f"{operator}Integer", *operands, name=name, **attributes), np.int32
        else:
            floats = [self.node("DequantizeLinear", each, np.float32(1)) for each in operands]
            y, dtype = self.node(operator, *floats, name=name, **attributes), np.float32
        self.expected[self.output(y)] = sums.astype(dtype)

    def matmul(self, name, left, right, rows, depth, outputs, is_variable=False):
        x, w = self.levels(left, rows, depth), self.levels(right, depth, outputs)
        self._product(name, "MatMul", x, w, np.float64(x) @ np.float64(w), is_variable)

    def large_sums(self, name, rows, depth, outputs):
        """They are beyond what a float32 holds exactly."""
        x, w = (self.levels(np.uint8, *shape) | 0xE0 for shape in ((rows, depth), (depth, outputs)))
        self._product(name, "MatMul", x, w, np.int64(x) @ np.int64(w))
        assert self.expected[name].min() > 2**24

    def conv(self, name, left, right, inputs, outputs, side, taps, stride=1, groups=1):
        x = self.levels(left, 2, inputs, side, side + 1)
        w = self.levels(right, outputs, inputs // groups, taps, taps)
        window = {"pads": [taps // 2] * 4, "strides": [stride] * 2, "group": groups}
        self._product(
            name, "Conv", x, w, convolved(np.float64(x), np.float64(w), stride, groups), **window
        )

    def requantized(self, name, dtype, rows, depth, outputs):
        """Its scales are powers of two, so that there is one right result, ties and all."""
        x, w = self.levels(dtype, rows, depth), self.levels(np.int8, depth, outputs)
        scales = np.float32(2) ** self.random.integers(-10, -7, outputs).astype(np.float32)
        zero, one, limits = self.levels(dtype), np.float32(1), np.iinfo(dtype)
        inputs = self.input(x), one, zero, w, scales, np.zeros(outputs, np.int8), one, zero
        y = self.output(self.node("QLinearMatMul", *inputs, name=name))
        steps = np.rint((np.float64(x) - zero) @ w * scales) + zero
        self.expected[y] = steps.clip(limits.min, limits.max).astype(dtype)

    def packed(self, name, rows, depth, outputs, bits=4, block=32, zeros=None, dtype=np.float32):
        """MatMulNBits, with numbers so round that each precision gives the exact result. `zeros`
        is the type of its zero points, if it has any."""
        blocks, shifts = -(-depth // block), np.arange(0, 8, bits, dtype=np.uint8)

        def packed(codes):
            whole = np.pad(codes, [(0, 0), (0, -codes.shape[1] % len(shifts))])
            return (whole.reshape(outputs, -1, len(shifts)) << shifts).sum(-1, dtype=np.uint8)

        codes = self.random.integers(0, 1 << bits, (outputs, blocks * block), np.uint8)
        scales = dtype(self.random.choice([0.5, -0.25, 0.125], (outputs, blocks)))
        points = self.random.integers(0, 1 << bits, scales.shape, np.uint8)
        if zeros is None:
            points[:] = 1 << bits - 1
        elif zeros is not np.uint8:
            points = dtype(points + 0.5)
        x = self.random.integers(-2, 3, (rows, depth)).astype(dtype)
        parts = [packed(codes).reshape(outputs, blocks, -1), scales]
        parts += [] if zeros is None else [packed(points) if zeros is np.uint8 else points]
        sizes = {"K": depth, "N": outputs, "bits": bits, "block_size": block}
        y = self.node("MatMulNBits", self.input(x), *parts, name=name, domain=CONTRIB, **sizes)
        steps = np.float64(codes).reshape(outputs, blocks, block) - points[..., None]
        weight = (steps * scales[..., None]).reshape(outputs, -1)[:, :depth]
        self.expected[self.output(y)] = dtype(x @ weight.T)

    def packed_conv(self, name, image, outputs, taps, dtype=np.int8, **window):
        """Only its filter is quantized, by channel."""
        x = np.float32(self.random.integers(-2, 3, image))
        middle = 128 * (dtype == np.uint8)
        w = (middle + self.random.integers(-8, 8, (outputs, image[1], *taps))).astype(dtype)
        zeros = (middle + self.random.integers(-2, 3, outputs)).astype(dtype)
        scales = np.float32(self.random.choice([0.5, -0.25, 0.125], outputs))
        plain = Model()
        steps = (np.float32(w).T - np.float32(zeros)) * scales
        plain.output(plain.node("Conv", plain.input(x), steps.T, name=name, **window))
        w = self.node("DequantizeLinear", w, scales, zeros, axis=0)
        self.output(self.node("Conv", self.input(x), w, name=name, **window))
        self.expected |= oracle(plain)

    def codebook(self, name, rows, depth, outputs):
        """MatMulBnb4. Each row picks one column, so a result is one weight."""
        codes = self.levels(np.uint8, outputs * depth // 2)
        scales = np.float32(self.random.choice([3, 6], outputs * depth // 64))
        x = np.eye(depth, dtype=np.float32)[self.random.integers(depth, size=rows)]
        sizes = {"K": depth, "N": outputs, "block_size": 64, "quant_type": 0}
        y = self.node(
            "MatMulBnb4", self.input(x), codes, scales, name=name, domain=CONTRIB, **sizes
        )
        fp4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
        levels = np.concatenate([fp4, -fp4])[np.stack([codes >> 4, codes & 15], -1)]
        weight = (levels.reshape(-1, 64) * scales[:, None]).reshape(outputs, depth)
        self.expected[self.output(y)] = np.float32(x @ weight.T)


def check_forced(device: Device, model: Products, tactics: dict[str, str], *flags: str) -> None:
    """Gives each named node its tactic, which may be a pattern."""
    flags += tuple(f"--tactic={name}:{tactic}" for name, tactic in tactics.items())
    launches = device.inspect(model, *flags)
    for name, tactic in tactics.items():
        [ran] = [each for each in launches if name in each["nodes"] and each["candidates"]]
        assert fnmatchcase(ran["tactic"], f"{tactic}*"), f"{name} ran as {ran['tactic']}"
    assert_close(device.run(model, *flags), model.expected, rtol=1e-7, atol=0)
