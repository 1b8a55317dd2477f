"""Models that ONNX Runtime's tools have rewritten, which `make test-optimized` has made."""

import dataclasses

import numpy as np
import onnx
import pytest
from command_line import waits_in
from harness import BUILD, ROOT, Arrays, assert_l2, oracle
from onnx.helper import tensor_dtype_to_np_dtype
from tokenizers import Tokenizer

FOLDER = ROOT / "models/optimized"
# The largest relative L2 distance from ONNX Runtime, as for the published models of each type.
MINILMS = {"minilm_O2": 1e-4, "minilm_O3": 1e-4, "minilm_O4": 5e-3, "minilm_session": 1e-4}
TEXTS = ["The capital of France is", "One, two, three, four, five, six,"]


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.real_gpu)])
def runner(request):
    return dataclasses.replace(request.getfixturevalue(request.param), program=BUILD / "fastinfer")


def path(name: str):
    return FOLDER / name / "model.onnx"


def prompt(name: str) -> Arrays:
    """Both texts, padded on the right, and an empty past."""
    tokenizer = Tokenizer.from_file(str(FOLDER / name.split("_")[0] / "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(TEXTS)
    ids, mask = np.int64([row.ids for row in rows]), np.int64([row.attention_mask for row in rows])
    known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    known["position_ids"] = mask.cumsum(1) - 1

    def empty_past(declared):
        return np.zeros(
            (2, 3, 0, 64), tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
        )

    inputs = onnx.load(path(name), load_external_data=False).graph.input
    return {x.name: known[x.name] if x.name in known else empty_past(x) for x in inputs}


def next_step(feeds: Arrays, outputs: Arrays) -> Arrays:
    """Each row goes on from its last token that is not padding, with the likeliest."""
    mask = feeds["attention_mask"]
    last = mask.sum(1) - 1 if feeds["input_ids"].shape[1] > 1 else 0
    step = {"input_ids": outputs["logits"][[0, 1], last].argmax(-1)[:, None]}
    step["attention_mask"] = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    step["position_ids"] = mask.sum(1, keepdims=True)
    step |= {name.replace("present", "past_key_values"): x for name, x in outputs.items()}
    return {name: step[name] for name in feeds}


@pytest.mark.parametrize("name", MINILMS)
def test_minilm_agrees(runner, name):
    feeds = prompt(name)
    actual = runner.run(path(name), "--noTF32", inputs=feeds)
    assert_l2(actual, oracle(path(name), feeds), MINILMS[name])


def test_smollm_agrees_on_a_ragged_batch(runner):
    model, ours = path("smollm_genai"), prompt("smollm_genai")
    theirs = ours
    for _ in range(3):
        actual, expected = runner.run(model, inputs=ours), oracle(model, theirs)
        assert_l2(actual, expected, 5e-3)
        ours, theirs = next_step(ours, actual), next_step(theirs, expected)
        assert ours["input_ids"].tolist() == theirs["input_ids"].tolist()


def launches(idle, name: str, feeds: Arrays) -> list[str]:
    device = dataclasses.replace(idle, program=BUILD / "fastinfer")
    assert waits_in(device, path(name), feeds) == 0
    return [launch["tactic"] for launch in device.inspect(path(name), "--fp16", inputs=feeds)]


def assert_no_slower(plain: list[str], optimized: list[str], layers: int) -> None:
    assert sum(tactic.startswith("attention") for tactic in optimized) == layers
    assert len(optimized) <= len(plain)


@pytest.mark.parametrize("name", MINILMS)
def test_minilm_has_no_more_launches(idle, name):
    assert_no_slower(*(launches(idle, each, prompt(each)) for each in ("minilm", name)), 6)


@pytest.mark.parametrize("has_past", [False, True])
def test_smollm_has_no_more_launches(idle, has_past):
    def tactics(name):
        feeds = prompt(name)
        if has_past:
            feeds = next_step(feeds, oracle(path(name), feeds))
        return launches(idle, name, feeds)

    assert_no_slower(tactics("smollm"), tactics("smollm_genai"), 30)
