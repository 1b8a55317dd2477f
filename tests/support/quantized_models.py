"""Small float networks, and what ONNX Runtime's quantizer makes of them."""

import logging
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from harness import Model
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType


class Network(Model):
    def __init__(self) -> None:
        super().__init__(21)
        self.random = np.random.default_rng(3)

    def noise(self, *shape: int, gain: float = 1) -> np.ndarray:
        return (self.random.normal(size=shape) * gain).astype(np.float32)

    def conv(self, x: str, inputs: int, outputs: int, size: int = 1, **options: Any) -> str:
        w = self.noise(outputs, inputs, size, size, gain=(inputs * size**2) ** -0.5)
        return self.node("Conv", x, w, self.noise(outputs), pads=[size // 2] * 4, **options)

    def linear(self, x: str, depth: int, outputs: int) -> str:
        product = self.node("MatMul", x, self.noise(depth, outputs, gain=depth**-0.5))
        return self.node("Add", product, self.noise(outputs, gain=0.1))


def convolutional(channels: int = 16, pixels: int = 16) -> Network:
    """A stem, a residual block with a shortcut, two branches that join, and a classifier."""
    m, c = Network(), channels
    x = m.node("Relu", m.conv(m.input(m.noise(2, 3, pixels, pixels)), 3, c, 3, strides=[2, 2]))
    x = m.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = m.conv(m.node("Relu", m.conv(x, c, c)), c, c, 3)
    x = m.node("Relu", m.node("Add", y, m.conv(x, c, c)))
    x = m.node("Concat", m.conv(x, c, c), m.node("Relu", m.conv(x, c, c, 3)), axis=1)
    x = m.node("GlobalAveragePool", m.conv(x, 2 * c, c, 3))
    m.output(m.node("Gemm", m.node("Flatten", x), m.noise(16, c), m.noise(16), transB=1))
    return m


def dense_block(channels: int = 32, pixels: int = 8) -> Network:
    """Each layer reads all before it, and is louder than those."""
    m = Network()
    pieces = [m.conv(m.input(m.noise(1, channels, pixels, pixels)), channels, channels)]
    for count in range(1, 5):
        x = m.node("Concat", *pieces, axis=1) if count > 1 else pieces[0]
        y = m.node("LeakyRelu", m.conv(x, count * channels, channels, 3))
        pieces.append(m.node("Mul", y, np.float32(2)))
    m.output(pieces[-1])
    return m


def encoder(width: int = 32, tokens: int = 8, layers: int = 1) -> Network:
    """BERT's layers, as PyTorch exports them."""
    m = Network()
    x = m.node("Gather", m.noise(50, width), m.input(m.random.integers(50, size=(2, tokens))))

    def heads(x: str, order: list[int]) -> str:
        split = m.node("Reshape", m.linear(x, width, width), [2, tokens, 2, width // 2])
        return m.node("Transpose", split, perm=order)

    def scaled(x: str) -> str:
        return m.node("Mul", x, m.node("Sqrt", np.float32([width**-0.5])))

    def norm(x: str) -> str:
        return m.node("LayerNormalization", x, 1 + m.noise(width, gain=0.1), m.noise(width))

    x = norm(x)
    for _ in range(layers):
        scores = m.node("MatMul", scaled(heads(x, [0, 2, 1, 3])), heads(x, [0, 2, 3, 1]))
        weights = m.node("Softmax", m.node("Div", scores, np.float32(width**0.25)))
        y = m.node(
            "Transpose", m.node("MatMul", weights, heads(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3]
        )
        x = norm(m.node("Add", m.linear(m.node("Reshape", y, [2, tokens, width]), width, width), x))
        y = m.linear(m.node("Gelu", m.linear(x, width, 2 * width)), 2 * width, width)
        x = norm(m.node("Add", y, x))
    m.output(x)
    return m


UNSIGNED = {"activation_type": QuantType.QUInt8}
FORMS: dict[str, dict[str, Any]] = {
    "qdq": {"per_channel": True},
    "qdq_unsigned": UNSIGNED | {"weight_type": QuantType.QUInt8},
    "qoperator": UNSIGNED | {"quant_format": QuantFormat.QOperator, "reduce_range": True},
    # As ModelOpt writes it: symmetric, and only before products.
    "inputs_only": {
        "per_channel": True,
        "op_types_to_quantize": ["Conv", "MatMul", "Gemm"],
        "extra_options": {
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "AddQDQPairToWeight": True,
            "OpTypesToExcludeOutputQuantization": ["Conv", "MatMul", "Gemm"],
        },
    },
    "dynamic": {"reduce_range": True},
    "dynamic_attention": {"reduce_range": True, "extra_options": {"MatMulConstBOnly": False}},
}
# Small products would otherwise run in floats, where bytes need launches of their own.
IN_BYTES = "--banTactic=packed"


def quantized(model: Model, form: str, folder: Path) -> Path:
    source, target = folder / "float.onnx", folder / f"{form}.onnx"
    onnx.save(model.proto(), source)
    logging.getLogger().setLevel(logging.ERROR)
    if form.startswith("dynamic"):
        quantization.quantize_dynamic(source, target, **FORMS[form])
    else:
        feeds = iter([model.feeds])
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        quantization.quantize_static(source, target, reader, **FORMS[form])
    return target
