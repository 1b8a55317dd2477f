"""Writes published quantized models, and their float forms, into models/quantized/NAME/.
`make test-quantized` installs onnxruntime-genai's builder, and runs this."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from ..measure import ROOT
from .core import write_missing
from .published import download, sentences

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def kokoro(file: str, folder: Path) -> None:
    """The voice is noise, since the model comes without any."""
    style = 0.1 * torch.randn(1, 256, generator=torch.Generator().manual_seed(0))
    phonemes = torch.tensor([[0, 50, 83, 54, 156, 57, 135, 0]])
    inputs = {"input_ids": phonemes, "style": style, "speed": torch.tensor([3.0])}
    download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{file}.onnx", inputs, folder)


def smollm_in_four_bits(folder: Path) -> None:
    command = [sys.executable, "-m", "builder", "-m", SMOLLM, "-p", "int4", "-e", "cuda"]
    command += ["-o", str(folder), "-c", str(folder.parent), "--extra_options", "hf_token=false"]
    builder = ROOT / "build/genai/onnxruntime_genai/models"
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(builder)}, check=True)


WRITERS: dict[str, Callable[[Path], None]] = {
    "minilm": partial(sentences, "model"),
    "minilm_quantized": partial(sentences, "model_quantized"),
    "kokoro": partial(kokoro, "model"),
    "kokoro_quantized": partial(kokoro, "model_quantized"),
    "smollm_int4": smollm_in_four_bits,
}

if __name__ == "__main__":
    sys.exit(write_missing(ROOT / "models/quantized", WRITERS))
