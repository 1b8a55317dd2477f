"""Downloads or exports one model: `python -m bench.traffic.sources NAME FOLDER`."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

from ..workloads import WORKLOADS, Workload
from ..workloads.export import export
from ..zoo.core import Adapter, Architecture, Input, Mask, Tokens, step_with_past


def download(repository: str, file: str, folder: Path) -> None:
    folder.mkdir()
    shutil.copyfile(hf_hub_download(repository, file), folder / "model.onnx")


def export_smollm2(folder: Path) -> None:
    def build() -> nn.Module:
        name, loader = "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM
        return Adapter(loader.from_pretrained(name, dtype=torch.float32), step_with_past).eval()

    tokens, sizes = Tokens(("batch", "length")), {"batch": 2, "length": 5, "past": 7, "both": 12}
    inputs: list[Input] = [tokens, Mask(("batch", "both")), tokens]
    inputs += [("batch", 3, "past", 64)] * 60
    Architecture(folder.name, build, inputs, sizes, sizes).export(build(), folder, dynamo=False)


def export_workload(workload: Workload, folder: Path) -> None:
    export(workload, "full", folder.parent, expected=False)


PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SIDES = {2: "height", 3: "width"}
UNET = replace(WORKLOADS["sd_unet"], dynamic_axes={"sample": SIDES, "out_sample": SIDES})
WRITERS: dict[str, Callable[[Path], None]] = {
    "minilm": partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "kokoro": partial(download, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "piper": partial(download, "rhasspy/piper-voices", PIPER_VOICE),
    "whisper": partial(download, "Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx"),
    "smollm2": export_smollm2,
    **{each.name: partial(export_workload, each) for each in (*WORKLOADS.values(), UNET)},
}

if __name__ == "__main__":
    WRITERS[sys.argv[1]](Path(sys.argv[2], sys.argv[1]))
