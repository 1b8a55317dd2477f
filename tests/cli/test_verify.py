"""`verify` judges the outputs, and names where an error begins."""

import re

import numpy as np
import pytest
from command_line import complaint, convolutions, succeed, unwrapped
from harness import Model, file_name, oracle, stage


def overflowing():
    """The result of "loud" is beyond float16, and "soft" brings it back."""
    random = np.random.default_rng(0)
    model = Model()
    x = model.input(random.standard_normal((4, 16), np.float32))
    for name, scale in [("first", 0.3), ("loud", 3e4), ("soft", 1e-4), ("last", 0.3)]:
        weights = np.float32(random.uniform(-scale, scale, (16, 16)) * 2)
        x = model.node("Relu", model.node("MatMul", x, weights, name=name), name=f"{name}.relu")
    model.output(x)
    return model


def failure(device, *arguments):
    complaint(device, 1, "verify", *arguments, "--noTuning")
    return unwrapped(device.log)


@pytest.mark.parametrize("flags", [["--fp16"], ["--noTF32"], ["--bf16", "--against=cpu"]], ids=str)
def test_a_sound_model_passes(gpu, tmp_path, flags):
    arguments = stage(convolutions("a", "b"), None, tmp_path)
    assert "every output agrees" in succeed(gpu, "verify", *arguments, *flags, "--noTuning").stdout


def test_an_overflow_is_named_and_the_advice_cures_it(gpu, tmp_path):
    arguments = [*stage(overflowing(), None, tmp_path), "--fp16"]
    text = failure(gpu, *arguments)
    assert re.search(r'"loud[.a-z]*".* reaches .*, and float16 ends at 65504', text), text
    [advice] = re.findall(r"Every output agrees with: (--keepFp32=\S+)", text)
    assert "first" not in advice and "last" not in advice
    succeed(gpu, "verify", *arguments, advice, "--noTuning")


def test_the_tolerance_decides(gpu, tmp_path):
    arguments = stage(convolutions("a"), None, tmp_path)
    assert "FAIL" in failure(gpu, *arguments, "--fp16", "--tolerance=1e-5")


@pytest.mark.parametrize("offset", [0, 1])
def test_against_given_outputs(cpu, tmp_path, offset):
    model = convolutions("a")
    for name, array in oracle(model).items():
        np.save(tmp_path / file_name(name), array + offset)
    arguments = [*stage(model, None, tmp_path), f"--against={tmp_path}", "--device=cpu"]
    assert cpu.execute(cpu.program, "verify", *arguments).returncode == offset
    assert ("precision is not the cause" in unwrapped(cpu.log)) == bool(offset)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_models_own_nan_is_traced_to_its_node(gpu, tmp_path, is_sorted):
    model = Model()
    x = model.node("Neg", model.input(np.float32([1, 2])))
    model.output(model.node("Tanh", model.node("Sqrt", x, name="root")))
    proto = model.proto()
    if not is_sorted:
        proto.graph.node.reverse()
    text = failure(gpu, *stage(proto, model.feeds, tmp_path), "--fp16")
    assert 'from node "root" (Sqrt)' in text and "The NaN is the model's own" in text


@pytest.mark.parametrize("goes_on", [False, True])
def test_an_overflow_in_a_float16_file_is_named(gpu, tmp_path, goes_on):
    model = Model()
    x = model.node("Mul", model.input(np.float16([[300, -300]])), np.float16(300), name="loud")
    model.output(model.node("MatMul", x, np.ones((2, 2), np.float16)) if goes_on else x)
    text = failure(gpu, *stage(model, None, tmp_path))
    assert 'from node "loud" (Mul)' in text and "declares it as float16" in text


def test_an_engine_is_judged_with_its_options(gpu, tmp_path):
    path, inputs = stage(overflowing(), None, tmp_path)
    engine = tmp_path / "engine"
    build = ["--fp16", "--keepFp32=first", "--noTuning", "--skipInference"]
    succeed(gpu, path, *build, f"--saveEngine={engine}")
    assert "--keepFp32=first,soft" in failure(gpu, engine, inputs)
    assert "default precision" in succeed(gpu, "verify", engine, inputs, "--resetOptions").stdout
