"""Published quantized models, which `make test-quantized` has fetched or made."""

import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import BUILD, ROOT, load_case, oracle, relative_l2
from models.test_loops import TOKENS, example, greedy, on_each_device, text_of
from transformers import AutoTokenizer

from examples import chat

FOLDER = ROOT / "models/quantized"


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.real_gpu)])
def runner(request):
    return dataclasses.replace(request.getfixturevalue(request.param), program=BUILD / "fastinfer")


def losses(runner, name, distance):
    """From the float file's result to the quantized one's: ours, and ONNX Runtime's. Each is held
    to its own, since Kokoro takes the phases of bins that are only rounding error."""
    model, inputs = load_case(FOLDER / f"{name}_quantized/inputs")
    for run in runner.run, oracle:
        [coarse], [fine] = (
            run(file, inputs=inputs).values() for file in (model, FOLDER / name / "model.onnx")
        )
        assert coarse.shape == fine.shape
        # The results for padding would drown the rest.
        is_real = inputs["attention_mask"] > 0 if "attention_mask" in inputs else ...
        yield distance(coarse[is_real], fine[is_real])


def spectral_distance(a, b):
    """A change of pitch too small to hear moves every later sample, so waveforms will not do."""

    def levels(x):
        frames = np.lib.stride_tricks.sliding_window_view(x[0], 512)[::128] * np.hanning(512)
        return np.log(1e-3 + np.abs(np.fft.rfft(frames)))

    return np.abs(levels(a) - levels(b)).mean()


@pytest.mark.parametrize(
    ("name", "distance"), [("minilm", relative_l2), ("kokoro", spectral_distance)]
)
def test_quantizing_loses_no_more_than_in_onnx_runtime(runner, name, distance):
    ours, theirs = losses(runner, name, distance)
    assert ours < 1.1 * theirs


@on_each_device
def test_smollm_chats_in_four_bits(place):
    folder = FOLDER / "smollm_int4"
    model = onnx.load(folder / "model.onnx")
    assert sum(node.op_type == "MatMulNBits" for node in model.graph.node) > 100
    theirs = onnxruntime.InferenceSession(model.SerializeToString())
    tokenizer = AutoTokenizer.from_pretrained(folder)
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "I am Ann."}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    flags = f"--model={folder}", f"--tokens={TOKENS}", "--system=Be brief."
    process = example(chat, place, *flags, typed="I am Ann.")
    assert process.returncode == 0, process.stderr
    assert process.stdout == text_of(tokenizer, greedy(theirs, prompt)) + "\n"
