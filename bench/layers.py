"""Small layers that between them are offered every tactic. Their sizes end inside every tile."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

# A model that holds state is planned for steps of a few tokens.
HOLDS_STATE = ["--state=step:next_step"]


@dataclass
class Layer:
    name: str
    nodes: str
    """In ONNX's text format. They compute y."""
    inputs: dict[str, tuple[int, ...]]
    weights: dict[str, tuple[int, ...]] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    again: str = ""
    """A pattern for the tactics that it tries, although an earlier layer has."""

    def save(self, folder: Path) -> Path:
        """As model.onnx and inputs/, with seeded values."""
        random = np.random.default_rng(0)
        inputs, outputs, nodes = dict(self.inputs), "float[] y", self.nodes
        if self.flags == HOLDS_STATE:
            inputs["step"] = (1,)
            outputs, nodes = f"{outputs}, float[1] next_step", f"{nodes} next_step = Neg(step)"
        declared = ", ".join(f"float{list(shape)} {name}" for name, shape in inputs.items())
        graph = f"layer ({declared}) => ({outputs}) {{{nodes}}}"
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}')
        for name, shape in self.weights.items():
            weight = random.standard_normal(shape, np.float32)
            model.graph.initializer.append(numpy_helper.from_array(weight, name))
        (folder / "inputs").mkdir(parents=True)
        onnx.save(model, folder / "model.onnx")
        for name, shape in self.inputs.items():
            np.save(folder / f"inputs/{name}.npy", random.standard_normal(shape, np.float32) / 2)
        return folder


CONVOLUTION = "sums = Conv <pads = [1, 1, 1, 1]> (x, w, bias) y = Relu(sums)"
ATTENTION = """turned = Transpose <perm = [0, 1, 3, 2]> (k)
    scores = MatMul(q, turned) weights = Softmax(scores) y = MatMul(weights, v)"""
NORMED_PRODUCT = "normed = LayerNormalization(x, scale) y = MatMul(normed, w)"
WEIGHT_IN_BYTES = """step = Constant <value = float {0.03125}> ()
    zero = Constant <value = int8 {0}> ()
    levels = QuantizeLinear(w, step, zero) weight = DequantizeLinear(levels, step, zero)"""
PACKED_PRODUCT = f"{WEIGHT_IN_BYTES} y = MatMul(x, weight)"
BYTE_PRODUCT = f"""{WEIGHT_IN_BYTES} rounded = QuantizeLinear(x, step, zero)
    left = DequantizeLinear(rounded, step, zero) y = MatMul(left, weight)"""
KEYS = {"k": (1, 4, 150, 40), "v": (1, 4, 150, 40)}

LAYERS = [
    Layer("narrow", CONVOLUTION, {"x": (2, 24, 9, 19)}, {"w": (24, 24, 3, 3), "bias": (24,)}),
    Layer("wide", CONVOLUTION, {"x": (1, 136, 13, 21)}, {"w": (264, 136, 3, 3), "bias": (264,)}),
    Layer("product", "y = MatMul(x, w)", {"x": (70, 1032)}, {"w": (1032, 136)}),
    Layer(
        "many_tiles",
        CONVOLUTION,
        {"x": (400, 24, 5, 7)},
        {"w": (136, 24, 3, 3), "bias": (136,)},
        again=r".*\.(persistent|tma)",
    ),
    Layer(
        "batch",
        "y = MatMul(x, w)",
        {"x": (3, 70, 88), "w": (3, 88, 72)},
        again=r"[fm]ma\.64x\d+|gemm.*",
    ),
    Layer("int8", BYTE_PRODUCT, {"x": (70, 208)}, {"w": (208, 40)}),
    Layer("packed", PACKED_PRODUCT, {"x": (70, 208)}, {"w": (208, 40)}),
    Layer("packed_token", PACKED_PRODUCT, {"x": (1, 208)}, {"w": (208, 40)}),
    Layer("attention", ATTENTION, {"q": (1, 4, 139, 40), **KEYS}),
    Layer("token", NORMED_PRODUCT, {"x": (2, 520)}, {"scale": (520,), "w": (520, 72)}, HOLDS_STATE),
    Layer("decoding", ATTENTION, {"q": (1, 4, 1, 40), **KEYS}, flags=HOLDS_STATE),
]
