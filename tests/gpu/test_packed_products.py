"""Each tactic for packed weights, forced in turn, is exact on round numbers."""

import os

import numpy as np
import onnx
import pytest
from byte_products import Products, as_architecture, check_forced
from gpu.test_tiles import running_as
from harness import CODES, assert_l2, real_gpu
from held_state import outcomes_of
from many_shapes import assert_right_in_a_row, feeds_at

from bench.decode import Decoder
from bench.decode.grouped import grouped_model
from bench.decode.packed import PackedWeights

# Depths and outputs leave parts of vectors, blocks, stages and tiles over.
FORMS = [
    {"depth": 2656, "outputs": 40},
    {"depth": 200, "outputs": 35, "zeros": np.uint8, "block": 16},
    {"depth": 328, "outputs": 40, "bits": 8, "block": 128, "zeros": np.uint8},
    {"depth": 512, "outputs": 20, "bits": 2, "block": 64, "zeros": np.float32},
    {"depth": 160, "outputs": 272, "block": 256, "zeros": np.uint8},
    {"depth": 96, "outputs": 24, "bits": 2, "block": 16},
    {"depth": 128, "outputs": 24, "codebook": True},
]
# Each round pairs the variants with other forms. The emulator takes a few variants of each round.
ROUNDS = range(int(os.environ.get("FASTINFER_TEST_SEEDS", 2 if real_gpu() else 1)))
MOST_VARIANTS = int(os.environ.get("FASTINFER_TEST_VARIANTS", 10 if real_gpu() else 2))
PRECISIONS = ["--fp16", "--bf16", "--verbose"]  # the last is the default one


def add_form(model, name, rows, codebook=False, **form):
    (model.codebook if codebook else model.packed)(name, rows, **form)


def variants_for(device, family, rows, form, precision):
    model = Products()
    add_form(model, "y", rows, **form)
    [names] = (
        each["candidates"] for each in device.inspect(model, precision) if each["candidates"]
    )
    return sorted(name for name in names if name.startswith(family))


def check_family(device, family, rows, precision, turn):
    model, tactics = Products(), {}
    first = turn * MOST_VARIANTS
    for at in range(first, first + MOST_VARIANTS):
        form = FORMS[at % len(FORMS)]
        if precision == "--bf16" and form.get("bits") == 8:
            form = form | {"zeros": None}  # its steps would need nine bits
        names = variants_for(device, family, rows, form, precision)
        add_form(model, f"y{at}", rows, **form)
        tactics[f"y{at}"] = names[(at + at // len(FORMS)) % len(names)]
    check_forced(device, model, tactics, precision)


@pytest.mark.parametrize("round_", ROUNDS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_mma(gpu, precision, round_):
    device = as_architecture(gpu, "sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_120")
    check_family(device, "packed.mma", 70, precision, 3 * round_ + PRECISIONS.index(precision))


@pytest.mark.parametrize("round_", ROUNDS)
def test_mma_on_turing(gpu, round_):
    check_family(running_as(gpu, "sm_75"), "packed.mma", 70, "--fp16", round_)


@pytest.mark.parametrize("round_", ROUNDS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_wgmma(gpu, precision, round_):
    turn = 3 * round_ + PRECISIONS.index(precision)
    check_family(as_architecture(gpu, "sm_90"), "packed.wgmma", 70, precision, turn)


# Channels end inside vectors and taps inside stages, and tiles cross rows and images.
CONVOLUTIONS = [
    ((2, 45, 7, 6), 35, (3, 3), np.int8, {"pads": [1, 2, 0, 1], "strides": [1, 2]}),
    ((1, 64, 75), 40, (11,), np.uint8, {"pads": [15, 15], "dilations": [3]}),
    ((3, 204, 5, 5), 72, (1, 1), CODES[5], {}),
]


@pytest.mark.parametrize("round_", ROUNDS)
@pytest.mark.parametrize(
    ("family", "precision", "turn"),
    [("packed.wgmma", "--fp16", 0), ("packed.mma", "--verbose", 1), ("Turing's", "--fp16", 2)],
)
def test_convolutions(gpu, family, precision, turn, round_):
    device = as_architecture(gpu, "sm_90") if family == "packed.wgmma" else gpu
    if family == "Turing's":
        device, family = running_as(gpu, "sm_75"), "packed.mma"
    model, count = Products(), max(MOST_VARIANTS - 1, 1)
    for at in range(turn + round_ * count, turn + (round_ + 1) * count):
        *form, window = CONVOLUTIONS[at % len(CONVOLUTIONS)]
        model.packed_conv(f"y{at}", *form, **window)
    tactics = {}
    for launch in device.inspect(model, precision):
        names = sorted(name for name in launch["candidates"] if name.startswith(family))
        for node in set(launch["nodes"]) & set(model.expected) if names else ():
            tactics[node] = names[int(node[1:]) % len(names)]
    assert tactics
    check_forced(device, model, tactics, precision)


@pytest.mark.parametrize("tactic", ["gemm", "wgmma", "direct"])
def test_other_tactics_decode_it_in_each_run(gpu, tactic):
    model = Products()
    model.packed("y", 20, 96, 40, zeros=np.uint8)
    model.packed_conv("z", (1, 24, 9), 40, (3,), pads=[1, 1])
    check_forced(as_architecture(gpu, "sm_90"), model, dict.fromkeys("yz", tactic), "--fp16")


@pytest.mark.parametrize("round_", ROUNDS)
@pytest.mark.parametrize(
    ("precision", "rows", "turn"),
    [("--fp16", 1, 0), ("--fp16", 13, 1), ("--verbose", 3, 2), ("--noTF32", 2, 3)],
)
def test_gemv(gpu, precision, rows, turn, round_):
    check_family(gpu, "gemv", rows, precision, turn + 4 * round_)


def test_a_tied_decoder_holds_its_codes_once_for_prompts_and_steps(gpu, cpu, tmp_path):
    decoder = Decoder(layers=1, width=64, heads=1, key_heads=1, inner=96, vocabulary=2000)
    weights = PackedWeights(decoder, tmp_path)
    weights.write()
    (tmp_path / "model.onnx").write_bytes(grouped_model(weights).SerializeToString())
    model, tokens = onnx.load(tmp_path / "model.onnx"), np.arange(21)[None] * 97
    calls = [
        ("run", None, {"input_ids": tokens[:, start:end], "attention_mask": np.ones((1, end), int)})
        for start, end in [(0, 20), (20, 21)]
    ]
    *actual, held = outcomes_of(gpu, model, [*calls, ("memory_held",)])
    for [ours], [expected] in zip(actual, outcomes_of(cpu, model, calls), strict=True):
        assert_l2(ours, expected, 5e-3)
    tables = 2 * weights.bytes_of("cos_cache")
    assert held.weight_bytes - tables <= 1.1 * (sum(map(weights.bytes_of, weights.shapes)) - tables)


def test_rows_that_vary(gpu):
    model = Products()
    model.packed("y", 1, 96, 40, zeros=np.uint8)
    model.inputs[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    feeds = feeds_at(model, rows=[70, 33, 64, 5, 3])
    assert_right_in_a_row(gpu, model, feeds, 4 * 2**-11, precision="fp16")


def test_images_that_vary(gpu):
    model = Products()
    model.packed_conv("y", (1, 20, 5, 5), 24, (3, 3), auto_pad="SAME_UPPER", strides=[2, 1])
    for axis, name in (0, "n"), (2, "h"), (3, "w"):
        model.inputs[0].type.tensor_type.shape.dim[axis].dim_param = name
    feeds = feeds_at(model, n=[2, 3, 4], h=[5, 8, 7], w=[7, 6, 5])
    plans = assert_right_in_a_row(gpu, model, feeds, 4 * 2**-11, precision="fp16")
    assert not plans.pins


@pytest.mark.parametrize(
    ("architecture", "rows", "family"),
    [("sm_90", 1, "gemv"), ("sm_90", 512, "packed.wgmma"), ("sm_86", 40, "packed.mma")],
)
def test_they_are_the_default(cpu, architecture, rows, family):
    model = Products()
    model.packed("y", rows, 1024, 1024, dtype=np.float16)
    [launch] = cpu.inspect(model, architecture=architecture)
    assert launch["tactic"].startswith(family)
