"""How a model that runs in steps is planned: fewer launches, and each weight once."""

import numpy as np
import pytest
from decoders import Decoder
from few_rows import HOLDING, Layer, assert_as_onnx_runtime, rms_norm, stepping
from harness import assert_close, idle_device, oracle
from held_state import assert_as_fed_back, fed_back_decoder, outcomes_of

RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def step_launches(device, decoder, batch, flags=("--kvCache",)):
    cache = np.zeros((batch, decoder.key_heads, 40, decoder.head_width), decoder.dtype)
    feed = dict.fromkeys(decoder.model.feeds, cache) | decoder.feed(np.ones((batch, 41)), 1)
    return device.inspect(decoder.model, *flags, inputs=feed)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("batch", [1, 16])
def test_a_layer_is_six_launches(cpu, dtype, batch):
    two, three = (step_launches(cpu, Decoder(n, dtype=dtype), batch) for n in (2, 3))
    assert len(three) - len(two) == 6
    layer = three[-7:-1]
    families = [launch["tactic"].split(".")[0] for launch in layer]
    assert families == ["gemv", "map", "attention", "gemv", "gemv", "gemv"]
    written = [sum(each["use"] == "written" for each in launch["operands"]) for launch in layer]
    assert written[:2] + written[3:] == [1, 3, 1, 1, 1]  # attention has scratch memory too


def test_so_is_one_whose_cache_is_fed_back(cpu):
    two, three = (step_launches(cpu, Decoder(n), 1, flags=()) for n in (2, 3))
    assert len(three) - len(two) == 6


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_a_prologue_is_counted_and_named_with_its_product(cpu, architecture):
    model = Layer(rms_norm, 64, 32).model
    flags = HOLDING, "--noTF32", "--tactic=gemv.fused."
    [fused] = (
        x for x in cpu.inspect(model, *flags, architecture=architecture) if "y" in x["nodes"]
    )
    assert len(fused["nodes"]) == len(model.nodes) - 1
    assert fused["bytes"] == 4 * (64 * 32 + 2 * 64 + 3 * 32)


def normed_twice(model, x):
    x = rms_norm(model, x, noise(64))
    return model.node("Add", model.node("MatMul", x, noise(64, 64)), x, name="y")


def normed_by_head(model, x):
    heads = rms_norm(model, model.node("Reshape", x, [0, 4, 16]), noise(16))
    return model.node("MatMul", model.node("Reshape", heads, [0, 64]), noise(64, 8), name="y")


def normed_by_column(model, x):
    return model.node("MatMul", model.node("Softmax", x, axis=0), noise(64, 8), name="y")


@pytest.mark.parametrize("build", [normed_twice, normed_by_head, normed_by_column])
def test_what_cannot_be_a_prologue(gpu, build):
    model = stepping()
    model.output(build(model, model.input(noise(3, 64), "x")))
    flags = "--noTF32", "--tactic=gemv.fused."
    assert not [each for each in gpu.inspect(model, HOLDING, *flags) if "fused" in each["tactic"]]
    assert_as_onnx_runtime(gpu, model, [model.feeds], *flags)


def test_short_maps_of_different_shapes_share_a_launch(gpu):
    """The third must wait for the product, and the last does not fill vectors."""
    model = stepping()
    wide, narrow, odd = (model.input(noise(5, width)) for width in (520, 4, 3))
    model.output(model.node("Tanh", wide), model.node("IsNaN", narrow))
    sums = model.node("MatMul", wide, noise(520, 8))
    model.output(model.node("Abs", model.node("Transpose", sums)), model.node("Exp", odd))
    launches = gpu.inspect(model, HOLDING)
    assert [each["name"] for each in launches if "Tanh" in each["name"]] == ["Tanh+IsNaN"]
    assert_as_onnx_runtime(gpu, model, [model.feeds], "--noTF32")


def test_a_prompt_and_steps_of_a_batch(gpu):
    decoder = Decoder(layers=2, inner=104, vocabulary=67)
    calls = [("run", None, decoder.feed(np.ones((2, 9)), 9))]
    for end, batch in enumerate([16, 11], 10):
        calls += [("reorder", [0] * batch), ("run", None, decoder.feed(np.ones((batch, end)), 1))]
    assert_as_fed_back(gpu, fed_back_decoder(decoder), calls)


@pytest.mark.parametrize(("is_transposed", "shows_rows"), [(False, True), (True, False)])
def test_a_tied_embedding_is_the_weight_of_its_product(gpu, is_transposed, shows_rows):
    model = stepping()
    stored = model.constant(noise(32, 333) if is_transposed else noise(333, 32))
    table, weight = (stored, model.node("Transpose", stored))[:: -1 if is_transposed else 1]
    x = model.node("Gather", table, model.input(np.int64([332, 0, 7]), "ids"))
    model.output(model.node("MatMul", model.node("Tanh", x), weight, name="y"))
    if shows_rows:
        model.output(model.node("Neg", x))
    calls = [("run", None, {"ids": model.feeds["ids"]}), ("memory_held",)]
    [y, *_], held = outcomes_of(gpu, model, calls, state={"count": "next"}, precision="fp16")
    expected = oracle(model)["y"]
    assert_close(y, expected, 0, 4 * 2**-11 * np.abs(expected).max())
    assert held.weight_bytes < 1.1 * 2 * 333 * 32


def test_a_table_whose_rounding_would_show_is_not_narrowed(gpu):
    model = stepping()
    angles = model.node("Gather", 1000 * noise(45, 32), model.input(np.int64([44, 0, 7])))
    model.output(model.node("MatMul", model.node("Sin", angles), noise(32, 8), name="y"))
    assert_as_onnx_runtime(gpu, model, [model.feeds], "--fp16")


@pytest.mark.parametrize(
    ("dtype", "precision", "size"),
    [(np.float16, "default", 2), (np.float32, "default", 4), (np.float32, "bf16", 2)],
)
def test_each_weight_is_held_once(dtype, precision, size):
    decoder = Decoder(layers=2, heads=8, inner=384, vocabulary=1000, dtype=dtype)
    calls = []
    for batch, length in [(1, 300), (1, 1), (1, 5), (1, 40), (16, 1), (16, 70)]:
        feeds = [
            decoder.feed(np.ones((batch, end)), new)
            for end, new in [(length,) * 2, (length + 1, 1)]
        ]
        calls += [("reset",), *(("run", None, feed) for feed in feeds)]
    *outcomes, held = outcomes_of(
        idle_device(), decoder.model, [*calls, ("memory_held",)], precision=precision
    )
    assert not [outcome for outcome in outcomes if isinstance(outcome, str)]
    elements = sum(np.prod(each.dims) for each in decoder.model.initializers)
    assert held.weight_bytes <= 1.05 * size * elements


@pytest.mark.parametrize(("heads", "inner", "tuning"), [(16, 4096, True), (64, 64, False)])
def test_a_step_takes_no_tile_among_its_products(heads, inner, tuning):
    """Neither one that the prompt has had compiled, nor one that is guessed a little faster."""
    decoder = Decoder(1, heads, key_heads=8, head_width=64, inner=inner, dtype=np.float16)
    cache = np.zeros((16, decoder.key_heads, 32, decoder.head_width), np.float16)
    prompt, step = decoder.feed(np.ones((16, 32)), 32), decoder.feed(np.ones((16, 33)), 1)
    whole = dict.fromkeys(decoder.model.feeds, cache) | step
    calls = [("run", None, prompt), ("run", None, step), ("profile", whole)]
    outcomes = outcomes_of(idle_device(), decoder.bytes(), calls, precision="fp16", tuning=tuning)
    families = {launch.tactic.split(".")[0] for launch in outcomes[-1].launches}
    assert families - {"map", "reduce", "arguments"} == {"gemv", "attention"}


def test_a_second_batch_keeps_its_prologues():
    """Though the norm's own kernel, and the first layer's product, would do with no compiling."""
    decoder = Decoder(2, 9, key_heads=3, head_width=64, inner=1536, dtype=np.float16)
    calls = []
    for batch in 1, 16:
        step = decoder.feed(np.ones((batch, 33)), 1)
        calls += [("reset",), ("run", None, decoder.feed(np.ones((batch, 32)), 32))]
        calls += [("run", None, step)]
    cache = np.zeros((16, decoder.key_heads, 32, decoder.head_width), np.float16)
    calls += [("profile", dict.fromkeys(decoder.model.feeds, cache) | step)]
    *_, profile = outcomes_of(idle_device(), decoder.bytes(), calls, precision="fp16", tuning=True)
    assert [launch.tactic for launch in profile.launches].count("reduce") == 1
