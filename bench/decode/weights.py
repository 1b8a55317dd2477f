"""One file of random float16 weights, which both forms of a decoder and PyTorch read.

Names are transformers'. A product's weight has a row for each input, as exporters store it.
"""

import functools
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from . import MOST_POSITIONS, ROTARY_BASE, Decoder

FILE = "weights.bin"
EMBEDDING, HEAD, LAST_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
# PyTorch's exporter promotes what follows attention's softmax to float32, with that weight.
WIDE = ".float32"
ALIGNMENT = 4096
# Drawing billions of numbers takes minutes, so they repeat, with a prime period.
PERIOD = 4_194_301

Shape = tuple[int, ...]


def layer_shapes(decoder: Decoder) -> dict[str, Shape]:
    width, keys, inner = decoder.width, decoder.key_width, decoder.inner
    shapes: dict[str, Shape] = {
        "input_layernorm.weight": (width,),
        "self_attn.o_proj.weight": (width, width),
        "post_attention_layernorm.weight": (width,),
        "mlp.gate_proj.weight": (width, inner),
        "mlp.up_proj.weight": (width, inner),
        "mlp.down_proj.weight": (inner, width),
    }
    for part, size in {"q": width, "k": keys, "v": keys, "qkv": width + 2 * keys}.items():
        shapes[f"self_attn.{part}_proj.weight"] = width, size
        if decoder.has_bias:
            shapes[f"self_attn.{part}_proj.bias"] = (size,)
    return shapes


@functools.cache
def noise(mean: float, spread: float) -> np.ndarray:
    """Two periods, so that one may start anywhere."""
    values = np.random.default_rng(0).standard_normal(PERIOD, np.float32) * spread + mean
    return np.tile(values.astype(np.float16), 2)


def repeated(values: np.ndarray, name: str, shape: Shape) -> list[np.ndarray]:
    """Pieces of two periods that fill a tensor, from a start of its own."""
    start = zlib.crc32(name.encode()) % PERIOD
    periods, rest = divmod(math.prod(shape), PERIOD)
    return [values[start : start + count] for count in [PERIOD] * periods + [rest]]


class Weights:
    def __init__(self, decoder: Decoder, folder: Path) -> None:
        self.decoder, self.path = decoder, folder / FILE
        self.shapes = self._layout()
        self.offsets, self.size = {}, 0
        for name in self.shapes:
            self.offsets[name] = self.size
            self.size += -(-self.bytes_of(name) // ALIGNMENT) * ALIGNMENT

    def _layout(self) -> dict[str, Shape]:
        decoder = self.decoder
        table = MOST_POSITIONS, decoder.head_width // 2
        shapes: dict[str, Shape] = {
            EMBEDDING: (decoder.vocabulary, decoder.width),
            HEAD: (decoder.width, decoder.vocabulary),
            LAST_NORM: (decoder.width,),
            "cos_cache": table,
            "sin_cache": table,
        }
        for layer in range(decoder.layers):
            for name, shape in layer_shapes(decoder).items():
                shapes[f"model.layers.{layer}.{name}"] = shape
            shapes[f"model.layers.{layer}.self_attn.o_proj.weight{WIDE}"] = (decoder.width,) * 2
        return shapes

    def type_of(self, name: str) -> int:
        return onnx.TensorProto.FLOAT if name.endswith(WIDE) else onnx.TensorProto.FLOAT16

    def _dtype(self, name: str) -> np.dtype:
        return onnx.helper.tensor_dtype_to_np_dtype(self.type_of(name))

    def bytes_of(self, name: str) -> int:
        return self._dtype(name).itemsize * math.prod(self.shapes[name])

    def declared(self, name: str) -> onnx.TensorProto:
        tensor = onnx.TensorProto(name=name, dims=self.shapes[name], data_type=self.type_of(name))
        tensor.data_location = tensor.EXTERNAL
        place = {"location": FILE, "offset": self.offsets[name], "length": self.bytes_of(name)}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor

    def read(self, name: str) -> np.ndarray:
        return np.memmap(self.path, self._dtype(name), "c", self.offsets[name], self.shapes[name])

    def write(self) -> None:
        with open(self.path, "wb") as file:
            file.truncate(self.size)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self._write_one, self.shapes))

    def _write_one(self, name: str) -> None:
        with open(self.path, "r+b") as file:
            file.seek(self.offsets[name])
            for piece in self._pieces(name):
                file.write(np.ascontiguousarray(piece).data)

    def _whole(self, name: str) -> np.ndarray:
        return np.concatenate(self._pieces(name)).reshape(self.shapes[name])

    def _pieces(self, name: str) -> list[np.ndarray]:
        if name.endswith(WIDE):
            return [piece.astype(np.float32) for piece in self._pieces(name.removesuffix(WIDE))]
        if "qkv" in name:
            return [np.concatenate([self._whole(name.replace("qkv", x)) for x in "qkv"], -1)]
        if name == HEAD and self.decoder.is_tied:
            return [transposed(self._whole(EMBEDDING))]
        if name.endswith("_cache"):
            count = self.shapes[name][1]
            angles = np.outer(range(MOST_POSITIONS), ROTARY_BASE ** -(np.arange(count) / count))
            return [(np.cos if name == "cos_cache" else np.sin)(angles).astype(np.float16)]
        return repeated(self._noise_for(name), name, self.shapes[name])

    def _noise_for(self, name: str) -> np.ndarray:
        """Each product keeps the size of its input."""
        if len(self.shapes[name]) == 1:
            return noise(float("norm" in name), 0.1)
        return noise(0, (self.decoder.inner if "down" in name else self.decoder.width) ** -0.5)


def transposed(matrix: np.ndarray) -> np.ndarray:
    """By blocks, which stay in the cache."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for row in range(0, len(matrix), 256):
        result[:, row : row + 256] = matrix[row : row + 256].T
    return result
