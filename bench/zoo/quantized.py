"""Writes published quantized models, and their float forms, into models/quantized/NAME/.
`make test-quantized` installs onnxruntime-genai's builder, and runs this."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from ..measure import ROOT
from .core import write_missing
from .genai import smollm_by_genai
from .published import download, sentences


def kokoro(file: str, folder: Path) -> None:
    """The voice is noise, since the model comes without any."""
    style = 0.1 * torch.randn(1, 256, generator=torch.Generator().manual_seed(0))
    phonemes = torch.tensor([[0, 50, 83, 54, 156, 57, 135, 0]])
    inputs = {"input_ids": phonemes, "style": style, "speed": torch.tensor([3.0])}
    download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{file}.onnx", inputs, folder)


WRITERS: dict[str, Callable[[Path], None]] = {
    "minilm": partial(sentences, "model"),
    "minilm_quantized": partial(sentences, "model_quantized"),
    "kokoro": partial(kokoro, "model"),
    "kokoro_quantized": partial(kokoro, "model_quantized"),
    "smollm_int4": partial(smollm_by_genai, "int4"),
}

if __name__ == "__main__":
    sys.exit(write_missing(ROOT / "models/quantized", WRITERS))
