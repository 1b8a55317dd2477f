"""Published decoders that hold their caches give ONNX Runtime's logits, for batches too.

`make test-loops` runs this. With no network, FASTINFER_TEST_SKELETONS names a folder with the
skeletons of the three models, which are then filled with random weights.
"""

import os
from pathlib import Path

import fastinfer
import numpy as np
import onnx
import onnxruntime
import pytest
from harness import ROOT, assert_l2

from bench.traffic.models import model_path

LENGTHS, STEPS = np.array([5, 11, 1]), 3
SKELETONS = os.environ.get("FASTINFER_TEST_SKELETONS")
RANDOM = np.random.default_rng(0)

on_each_device = pytest.mark.parametrize(
    ("place", "precision", "limit"),
    [
        ("cpu", "exact", 1e-4),
        pytest.param(0, "exact", 1e-4, marks=pytest.mark.real_gpu),
        pytest.param(0, "fp16", 1e-2, marks=pytest.mark.real_gpu),
    ],
)


def path_of(name):
    if SKELETONS:
        return model_path(name, Path(SKELETONS))
    is_exported = name != "whisper"
    return ROOT / f"models/optimized/{name}/model.onnx" if is_exported else model_path(name, None)


def rounded(name):
    """With the matrices that fp16 mode holds.

    Random ones of SmolLM2's own spread amplify rounding 50 times as much as its real ones do, which
    alone moves logits by 1%. At half the spread it is 0.15%, and wrong positions still give 3%.
    """
    model, spread = onnx.load(path_of(name)), np.float32(0.5 if SKELETONS else 1)
    for tensor in model.graph.initializer:
        if tensor.data_type == tensor.FLOAT and len(tensor.dims) == 2:
            values = (spread * onnx.numpy_helper.to_array(tensor)).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values.astype(np.float32), tensor.name))
    return model.SerializeToString()


def logits_of_both(name, place, precision, feeds):
    """For each step: ours with the cache held, and ONNX Runtime's with it fed back."""
    model = rounded(name) if precision == "fp16" else path_of(name)
    ours = fastinfer.InferenceSession(
        model, device=place, precision=precision, state="kv_cache", tuning=False
    ).create_state()
    theirs = onnxruntime.InferenceSession(model)
    names = [x.name.replace("present", "past_key_values") for x in theirs.get_outputs()]
    cache = {
        x.name: np.zeros((len(LENGTHS), x.shape[1], 0, 64), np.float32)
        for x in theirs.get_inputs()
        if x.name in names
    }
    for feed in feeds:
        outputs = dict(zip(names, theirs.run(None, feed | cache), strict=True))
        cache = {key: outputs[key] if outputs[key].size else past for key, past in cache.items()}
        yield ours.run(["logits"], feed)[0], outputs["logits"]


def spans():
    ends = range(LENGTHS.max(), LENGTHS.max() + STEPS + 1)
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


@on_each_device
@pytest.mark.parametrize("name", ["smollm", "distilgpt2"])
def test_a_ragged_batch(name, place, precision, limit):
    is_real = np.arange(LENGTHS.max() + STEPS) >= LENGTHS.max() - LENGTHS[:, None]
    tokens, mask = RANDOM.integers(1000, size=is_real.shape), is_real.astype(np.int64)
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    feeds = [
        {
            "input_ids": tokens[:, span],
            "attention_mask": mask[:, : span.stop],
            "position_ids": positions[:, span],
        }
        for span in spans()
    ]
    results = logits_of_both(name, place, precision, feeds)
    for span, (actual, expected) in zip(spans(), results, strict=True):
        assert_l2(actual[is_real[:, span]], expected[is_real[:, span]], limit)


@on_each_device
def test_whisper(place, precision, limit):
    """Its decoder takes no mask, so its rows have one length."""
    tokens = RANDOM.integers(1000, size=(len(LENGTHS), LENGTHS.max() + STEPS))
    heard = {"encoder_hidden_states": RANDOM.standard_normal((len(LENGTHS), 150, 384), np.float32)}
    feeds = [
        heard | {"input_ids": tokens[:, span], "use_cache_branch": np.array([span.start > 0])}
        for span in spans()
    ]
    for actual, expected in logits_of_both("whisper", place, precision, feeds):
        assert_l2(actual, expected, limit)
