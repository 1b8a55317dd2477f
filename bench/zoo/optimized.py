"""Writes published models into models/optimized/NAME/, as exported and as ONNX Runtime's tools
rewrite them. `make test-optimized` installs those tools, and runs this.
Arguments choose among them by name."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
from optimum.onnxruntime import (
    AutoOptimizationConfig,
    ORTModelForCausalLM,
    ORTModelForFeatureExtraction,
    ORTOptimizer,
)
from transformers import AutoTokenizer

from ..measure import ROOT
from .core import write_missing
from .genai import SMOLLM, smollm_by_genai

FOLDER = ROOT / "models/optimized"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def export(kind: Any, repository: str, folder: Path) -> None:
    kind.from_pretrained(repository, export=True).save_pretrained(folder)
    AutoTokenizer.from_pretrained(repository).save_pretrained(folder)


def minilm_at(level: str, folder: Path) -> None:
    optimizer = ORTOptimizer.from_pretrained(FOLDER / "minilm")
    optimizer.optimize(AutoOptimizationConfig.with_optimization_level(level), folder, "")


def minilm_saved_by_a_session(folder: Path) -> None:
    """The next level's rewrites are for one CPU."""
    folder.mkdir()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "model.onnx")
    onnxruntime.InferenceSession(FOLDER / "minilm/model.onnx", options)


WRITERS: dict[str, Callable[[Path], None]] = {
    "minilm": partial(export, ORTModelForFeatureExtraction, MINILM),
    **{f"minilm_{level}": partial(minilm_at, level) for level in ("O2", "O3", "O4")},
    "minilm_session": minilm_saved_by_a_session,
    "smollm": partial(export, ORTModelForCausalLM, SMOLLM),
    "smollm_genai": partial(smollm_by_genai, "fp16"),
    "distilgpt2": partial(export, ORTModelForCausalLM, "distilbert/distilgpt2"),
}

if __name__ == "__main__":
    sys.exit(write_missing(FOLDER, {name: WRITERS[name] for name in sys.argv[1:] or WRITERS}))
