"""Downloads published models by name, or exports them, into models/published/NAME/."""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import Tensor, nn

from ..measure import ROOT
from ..workloads.export import save_tensors
from .core import Adapter, Architecture, Input, Mask, Tokens, write_missing
from .shrunk import TESTED, TRACED, decode_step


def download(repository: str, file: str, inputs: dict[str, Tensor], folder: Path) -> None:
    folder.mkdir()
    shutil.copyfile(hf_hub_download(repository, file), folder / "model.onnx")
    save_tensors(folder / "inputs", inputs)


def sentences(file: str, folder: Path) -> None:
    repository = "Xenova/all-MiniLM-L6-v2"
    texts = ["A short one.", "This sentence is longer, so the first has to be padded."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    inputs = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=True)
    download(repository, f"onnx/{file}.onnx", dict(inputs), folder)


def halved(folder: Path, **options: object) -> None:
    """As users make float16 files: with ONNX Runtime's converter."""
    sentences("model", folder)
    path = folder / "model.onnx"
    onnx.save(convert_float_to_float16(onnx.load(path), **options), path)


def voice(folder: Path) -> None:
    phonemes = torch.tensor([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    # The scales are of the noise, the length and the noise in the durations.
    inputs = {
        "input": phonemes,
        "input_lengths": torch.tensor([15]),
        "scales": torch.tensor([0.0, 1, 0]),
    }
    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    download("rhasspy/piper-voices", file, inputs, folder)


def whisper() -> nn.Module:
    def call(model: nn.Module, features: Tensor, tokens: Tensor) -> Tensor:
        mask = torch.ones_like(tokens)
        return model(features, None, tokens, mask, use_cache=False).logits

    return Adapter(
        transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny"), call
    )


def distilgpt2() -> nn.Module:
    return Adapter(
        transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), decode_step
    )


def detr() -> nn.Module:
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return Adapter(model, lambda model, x: tuple(model(x)[:2]))


def export(build: Callable[[], nn.Module], inputs: list[Input], folder: Path) -> None:
    traced, tested = TRACED | {"height": 128, "width": 160}, TESTED | {"height": 160, "width": 96}
    Architecture(folder.name, build, inputs, traced, tested).export(build().eval(), folder, False)


PICTURES: list[Input] = [(1, 3, "height", "width")]
STEP: list[Input] = [Tokens(("batch", "length"), 50_000), Mask(("batch", "both"))]
STEP += [("batch", 12, "past", 64)] * 12
WRITERS: dict[str, Callable[[Path], None]] = {
    "minilm": partial(sentences, "model"),
    # The converter puts the casts around a blocked operator last, so these nodes are not sorted.
    "minilm_fp16": partial(halved, op_block_list=["Softmax"]),
    "minilm_halved": partial(halved, keep_io_types=True),
    "minilm_quantized": partial(sentences, "model_quantized"),
    "piper": voice,
    "whisper": partial(export, whisper, [(1, 80, 3000), Tokens((1, "length"), 50_000)]),
    "distilgpt2": partial(export, distilgpt2, STEP),
    "resnet18": partial(export, partial(timm.create_model, "resnet18.a1_in1k", True), PICTURES),
    "detr": partial(export, detr, PICTURES),
}

if __name__ == "__main__":
    sys.exit(write_missing(ROOT / "models/published", WRITERS))
