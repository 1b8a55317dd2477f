"""A small decoder of Llama's form, spelled as exporters do, with a KV cache in and out."""

from dataclasses import dataclass

import numpy as np
import onnx
from harness import Arrays, Model, serialized


@dataclass
class Decoder:
    layers: int = 1
    heads: int = 4
    key_heads: int = 2
    head_width: int = 16
    inner: int = 96
    vocabulary: int = 50
    dtype: type = np.float32
    seed: int = 0

    def __post_init__(self):
        self.random, self.model = np.random.default_rng(self.seed), Model()
        m, self.width = self.model, self.heads * self.head_width
        ids = m.input(np.int64(0), "input_ids", ["batch", "new"])
        self.mask = m.input(np.int64(0), "attention_mask", ["batch", "total"])
        self.positions = m.input(np.int64(0), "position_ids", ["batch", "new"])
        table = m.constant(self.weight(self.width, self.vocabulary).T)
        self.bias, self.turns = self.causal_bias(ids), self.rotary_tables()
        x = m.node("Gather", table, ids)
        for layer in range(self.layers):
            x = m.node("Add", x, self.attention(self.norm(x), layer))
            x = m.node("Add", x, self.gated(self.norm(x)))
        logits = m.node("MatMul", self.norm(x), m.node("Transpose", table), name="logits")
        m.outputs.insert(0, logits)

    def bytes(self) -> bytes:
        return serialized(self.model)

    def feed(self, mask: np.ndarray, new: int) -> Arrays:
        """Random tokens for the last `new` columns of the mask."""
        return {
            "input_ids": self.random.integers(self.vocabulary, size=(len(mask), new)),
            "attention_mask": np.int64(mask),
            "position_ids": np.maximum(np.cumsum(mask, 1) - 1, 0)[:, -new:].astype(np.int64),
        }

    def weight(self, rows, columns):
        return (self.random.standard_normal((rows, columns)) / rows**0.5).astype(self.dtype)

    def cast(self, x, dtype):
        return self.model.node("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def norm(self, x):
        m, x = self.model, self.cast(x, np.float32)
        mean = m.node("ReduceMean", m.node("Mul", x, x), [-1])
        x = m.node("Div", x, m.node("Sqrt", m.node("Add", mean, np.float32(1e-5))))
        return m.node("Mul", self.cast(x, self.dtype), 1 + self.weight(self.width, 1)[:, 0])

    def project(self, x, rows, columns):
        return self.model.node("MatMul", x, self.weight(rows, columns))

    def gated(self, x):
        m = self.model
        gate = self.project(x, self.width, self.inner)
        gate = m.node("Mul", gate, m.node("Sigmoid", gate))
        hidden = m.node("Mul", gate, self.project(x, self.width, self.inner))
        return self.project(hidden, self.inner, self.width)

    def causal_bias(self, ids):
        m = self.model
        total, new = (m.node("Gather", m.node("Shape", x), np.int64(1)) for x in (self.mask, ids))
        keys = m.node("Range", np.int64(0), total, np.int64(1))
        queries = m.node("Range", m.node("Sub", total, new), total, np.int64(1))
        is_past = m.node("LessOrEqual", keys, m.node("Unsqueeze", queries, [1]))
        is_real = m.node("Unsqueeze", self.cast(self.mask, bool), [1, 2])
        lowest = np.finfo(self.dtype).min
        return m.node("Where", m.node("And", is_past, is_real), self.dtype(0), lowest)

    def rotary_tables(self):
        m = self.model
        rates = np.float32(100 ** -np.linspace(0, 1, self.head_width // 2, endpoint=False))
        places = m.node("Unsqueeze", self.cast(self.positions, np.float32), [1, 3])
        angles = m.node("Mul", places, rates)
        both = m.node("Concat", angles, angles, axis=-1)
        return [self.cast(m.node(function, both), self.dtype) for function in ("Cos", "Sin")]

    def rotate(self, x):
        m, half = self.model, self.head_width // 2
        low, high = (m.node("Slice", x, [start], [start + half], [-1]) for start in (0, half))
        turned = m.node("Concat", m.node("Neg", high), low, axis=-1)
        return m.node("Add", m.node("Mul", x, self.turns[0]), m.node("Mul", turned, self.turns[1]))

    def split(self, x, heads):
        m, x = self.model, self.project(x, self.width, heads * self.head_width)
        x = m.node("Reshape", x, [0, 0, heads, self.head_width])
        return m.node("Transpose", x, perm=[0, 2, 1, 3])

    def cached(self, new, name):
        m, shape = self.model, ["batch", self.key_heads, "past", self.head_width]
        past = m.input(self.dtype(0), f"past_key_values.{name}", shape)
        present = m.output(m.node("Concat", past, new, axis=2, name=f"present.{name}"))
        repeats = [1, 1, self.heads // self.key_heads, 1, 1]
        repeated = m.node("Expand", m.node("Unsqueeze", present, [2]), repeats)
        return m.node("Reshape", repeated, [0, self.heads, -1, self.head_width])

    def attention(self, x, layer):
        m = self.model
        queries, keys, values = (self.split(x, n) for n in (self.heads, *[self.key_heads] * 2))
        queries, keys = self.rotate(queries), self.rotate(keys)
        keys, values = self.cached(keys, f"{layer}.key"), self.cached(values, f"{layer}.value")
        scores = m.node("MatMul", queries, m.node("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = m.node("Add", m.node("Mul", scores, self.dtype(self.head_width**-0.5)), self.bias)
        heads = m.node("MatMul", m.node("Softmax", scores), values)
        merged = m.node("Reshape", m.node("Transpose", heads, perm=[0, 2, 1, 3]), [0, 0, -1])
        return self.project(merged, self.width, self.width)
