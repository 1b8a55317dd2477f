"""SmolLM2 as onnxruntime-genai's builder writes it."""

import os
import subprocess
import sys
from pathlib import Path

from ..measure import ROOT

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm_by_genai(precision: str, folder: Path) -> None:
    """In a process of its own, which has the newer transformers."""
    command = [sys.executable, "-m", "builder", "-m", SMOLLM, "-p", precision, "-e", "cuda"]
    command += ["-o", str(folder), "-c", str(folder.parent), "--extra_options", "hf_token=false"]
    builder = ROOT / "build/genai/onnxruntime_genai/models"
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(builder)}, check=True)
