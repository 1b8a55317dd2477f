"""Random 4-bit weights in the layout of MatMulNBits, as onnxruntime-genai's builder writes them."""

import functools

import numpy as np
import onnx

from .weights import EMBEDDING, HEAD, PERIOD, WIDE, Shape, Weights, noise, repeated

BITS, BLOCK = 4, 32
CODES, SCALES = ".codes", ".scales"
ZERO_POINT = 1 << BITS - 1
LEVELS_SPREAD = 4.3  # the standard deviation of codes from 1 to 15


@functools.cache
def random_bytes() -> np.ndarray:
    """Two periods. Code 0 is left out, so that the weights' mean is 0."""
    low, high = np.random.default_rng(0).integers(1, 1 << BITS, (2, PERIOD), np.uint8)
    return np.tile(low | high << BITS, 2)


class PackedWeights(Weights):
    """Each product's weight is codes and scales. A tied embedding is the head's."""

    def _layout(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for name, shape in super()._layout().items():
            is_unused = name.endswith(WIDE) or any(f".{part}_proj" in name for part in "qkv")
            if is_unused or (name == EMBEDDING and self.decoder.is_tied):
                continue
            if name.endswith(("proj.weight", HEAD)):
                depth, outputs = shape
                shapes[name + CODES] = outputs, depth // BLOCK, BLOCK * BITS // 8
                shapes[name + SCALES] = outputs, depth // BLOCK
            else:
                shapes[name] = shape
        return shapes

    def type_of(self, name: str) -> int:
        return onnx.TensorProto.UINT8 if name.endswith(CODES) else onnx.TensorProto.FLOAT16

    def read(self, name: str) -> np.ndarray:
        """A weight comes dequantised, as the float16 file has it."""
        if name in self.shapes:
            return super().read(name)
        if name == EMBEDDING:
            return self.read(HEAD).T
        codes, scales = (self.read(name + part) for part in (CODES, SCALES))
        levels = np.stack([codes & 15, codes >> BITS], -1).astype(np.float16) - ZERO_POINT
        return (levels * scales[..., None, None]).reshape(len(codes), -1).T

    def _pieces(self, name: str) -> list[np.ndarray]:
        if name.endswith(CODES):
            values = random_bytes()
        elif name.endswith(SCALES):
            scale = (self.shapes[name][1] * BLOCK) ** -0.5 / LEVELS_SPREAD
            values = noise(scale, scale / 10)
        elif name.endswith("qkv_proj.bias"):
            values = self._noise_for(name)
        else:
            return super()._pieces(name)
        return repeated(values, name, self.shapes[name])
