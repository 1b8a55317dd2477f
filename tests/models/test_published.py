"""Published models with real weights, which `python -m bench.zoo.published` has fetched."""

import dataclasses

import pytest
from harness import BUILD, ROOT, assert_l2, load_case, oracle

FOLDER = ROOT / "models/published"
EXACT = ["minilm", "piper", "whisper", "distilgpt2", "resnet18", "detr"]
# The largest relative L2 distance from ONNX Runtime.
LIMITS = dict.fromkeys([*EXACT, "minilm_quantized"], 1e-4)
LIMITS |= dict.fromkeys(["minilm_fp16", "minilm_halved"], 5e-3)


@pytest.mark.parametrize("name", LIMITS)
def test_reference(cpu, name):
    model, inputs = load_case(FOLDER / name / "inputs")
    unsanitized = dataclasses.replace(cpu, program=BUILD / "fastinfer")
    assert_l2(unsanitized.run(model, inputs=inputs), oracle(model, inputs), LIMITS[name])


@pytest.mark.real_gpu
@pytest.mark.parametrize("name", LIMITS)
def test_exact(gpu, name):
    model, inputs = load_case(FOLDER / name / "inputs")
    assert_l2(gpu.run(model, "--noTF32", inputs=inputs), oracle(model, inputs), LIMITS[name])
