"""Writes snake.onnx, the model of custom_operator.c: a smoothing filter, then example.Snake."""

from pathlib import Path

import onnx

MODEL = """
<ir_version: 8, opset_import: ["": 17, "example": 1]>
snake (float[1, 1, samples] signal) => (float[1, 1, samples] result)
<float[1, 1, 3] filter = {0.25, 0.5, 0.25}> {
    smooth = Conv<pads = [1, 1]>(signal, filter)
    result = example.Snake<alpha = 4.0>(smooth)
}
"""

onnx.save(onnx.parser.parse_model(MODEL), Path(__file__).with_name("snake.onnx"))
