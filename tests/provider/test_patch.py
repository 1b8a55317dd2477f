"""fastinfer.patch_onnxruntime, and the provider's options."""

import random
import sys

import fastinfer
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from harness import ROOT, assert_close, oracle, serialized
from onnxruntime import InferenceSession
from provider_sessions import patched
from sanitized_python import run_tests_on
from test_provider import InvalidArgument, X, layer

SOURCE = serialized(layer())
REFERENCE, CPU = "FastinferReferenceExecutionProvider", "CPUExecutionProvider"


def test_on_a_gpu(gpu):
    run_tests_on(gpu, ROOT / "tests/provider/provider_on_gpu.py", EMULATOR_DEVICES=2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "providers", [None, [CPU], ["CUDAExecutionProvider", CPU], [("Tensorrt", {"device_id": 3})]]
)
def test_every_session_is_moved_until_it_is_undone(providers):
    shared = ort.SessionOptions()
    with patched("cpu"), patched("cpu", "fp16"):
        sessions = [InferenceSession(SOURCE, shared, providers) for _ in range(2)]
        sessions[1].set_providers([CPU])
    for session in sessions:
        assert session.get_providers() == [REFERENCE, CPU]
        assert_close(session.run(None, {"x": X})[0], oracle(layer())["y"])
    assert InferenceSession(SOURCE).get_providers() == [CPU]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8"}, 'precision must be default, .* not "fp8"'),
        ({"tunning": 0}, 'no option "tunning"'),
        ({"tuning": "no"}, "tuning must be 0 or 1"),
        ({"fp16_sums": 2}, "fp16_sums must be 0 or 1"),
        ({"memory_limit": -1}, "whole number"),
        ({"seed": 2**64}, "whole number"),
        ({"min_shapes": "x:1"}, "needs max_shapes"),
        ({"max_shapes": "x:1x"}, "such as x:1x3"),
        ({"device": "cuda"}, "number of a GPU"),
    ],
)
def test_a_bad_option_fails_at_once_and_changes_nothing(options, message):
    with pytest.raises(ValueError, match=message):
        fastinfer.patch_onnxruntime(**{"device": "cpu", **options})
    assert InferenceSession(SOURCE).get_providers() == [CPU]


def test_lists_of_shapes_are_taken_exactly_when_they_are_well_formed():
    def is_entry(entry):
        _, colon, shape = entry.rpartition(":")
        sizes = shape.split("x")
        return colon and len(sizes) <= 12 and all(s.isdigit() and int(s) < 2**63 for s in sizes)

    rng, words = (
        random.Random(0),
        ["a", ":", ":", "x", "x1", "7", "0", ",", "-", "9" * 19, "x2" * 6],
    )
    verdicts = []
    for _ in range(300):
        text = "n:1" + "".join(rng.choices(words, k=rng.randrange(5)))
        try:
            with patched("cpu", max_shapes=text):
                verdicts.append(True)
        except ValueError:
            verdicts.append(False)
        assert verdicts[-1] == all(map(is_entry, text.split(","))), text
    assert 50 < sum(verdicts) < 250


def test_a_session_that_saves_its_model_is_left_alone(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with patched("cpu"), pytest.warns(UserWarning, match="does not use fastinfer"):
        assert InferenceSession(SOURCE, options).get_providers() == [CPU]
    assert_close(oracle(tmp_path / "saved.onnx", {"x": X}), oracle(layer()))


def test_a_sessions_own_options_count_wherever_the_provider_is_listed():
    with patched("cpu", "fp16", fp16_sums=True, max_shapes={"x": (4, 3)}):
        own = "FastinferExecutionProvider", {"precision": "exact", "fp32_nodes": None}
        InferenceSession(SOURCE, providers=["CUDAExecutionProvider", own])
        own[1]["max_shapes"] = {"x": (4, 5)}
        with pytest.raises(InvalidArgument, match="4x5"):
            InferenceSession(SOURCE, providers=["CUDAExecutionProvider", own])


def test_options_with_no_providers_are_ignored_as_they_are_without_the_patch():
    with patched("cpu"):
        session = InferenceSession(SOURCE, provider_options=[{"device_id": 3}])
    assert session.get_providers() == [REFERENCE, CPU]


def test_bytes_with_a_folder_of_weights(tmp_path):
    path, options = tmp_path / "model.onnx", ort.SessionOptions()
    onnx.save(layer(400).proto(), path, save_as_external_data=True)
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(tmp_path)
    )
    with patched("cpu"):
        session = InferenceSession(path.read_bytes(), options)
    assert_close(session.run(None, {"x": X})[0], oracle(layer(400))["y"])


def test_the_seed_is_passed_on():
    def draw(seed):
        model = layer()
        model.output(model.node("RandomNormalLike", "x", name="noise"))
        with patched("cpu", seed=seed):
            return InferenceSession(serialized(model)).run(["noise"], {"x": X})[0]

    assert np.all(draw(1) == draw(1)) and np.all(draw(1) != draw(2))


def test_no_gpu_is_an_error(emulator):
    program = "import fastinfer; fastinfer.patch_onnxruntime()"
    emulator.execute(sys.executable, "-c", program, EMULATOR_DEVICES=0, PYTHONPATH=ROOT / "python")
    assert "Error: " in emulator.log and 'device="cpu"' in emulator.log
