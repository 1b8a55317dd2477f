"""On long sequences, attention finds which keys a mask hides, and computes a bias for itself."""

import os
import random

import numpy as np
import pytest
from gpu.test_attention import EXACT, LIMITS, LOWEST, Attention, additive
from harness import assert_l2, oracle

QUERIES, KEYS, HEADS = 70, 1032, 2
ROW, KEY = np.arange(QUERIES)[:, None] * 3, np.arange(KEYS)
WINDOW = (abs(KEY - ROW - 45) < 20)[None, None]


def attention(mask, batch=1, queries=QUERIES, keys=KEYS, width=8, dtype=np.float32):
    model = Attention(dtype)
    q, k, v = model.operands((batch, HEADS), queries, keys, width)
    model.output(model.attend(mask(model, model.scores(q, k, width=width)), v))
    return model


def adding(bias):
    return lambda m, scores: m.node("Add", scores, m.input(bias))


def chosen_by(keep, fill):
    """As transformers writes its masks."""
    return lambda m, scores: m.node(
        "Add", scores, m.node("Where", m.input(keep), np.float32(0), np.float32(fill))
    )


def changed(array, where, value):
    array = array.copy()
    array[0, 0][where] = value
    return array


MASKS = {
    "window": adding(additive(WINDOW, LOWEST)),
    "hole": adding(additive(changed(WINDOW, (9, 70), False), -np.inf)),
    "bias within": adding(changed(additive(WINDOW, LOWEST), (9, 70), 3)),
    "blind row": adding(additive(changed(WINDOW, 66, False), LOWEST)),
    "key far above": adding(changed(additive(WINDOW, LOWEST), (9, 200), 1e5)),
    "mild": adding(additive(WINDOW, -4)),
    "padding": adding(additive(KEY < 150, LOWEST)[None, None, None]),
    "chosen": chosen_by(changed(WINDOW, (9, 70), False), LOWEST),
    "filled": lambda m, scores: m.node("Where", m.input(WINDOW), scores, LOWEST),
    "constant": lambda m, scores: m.node("Where", ~WINDOW, np.float32(-np.inf), scores),
}


def attending(device, model, *flags, **options):
    (launch,) = (x for x in device.inspect(model, *flags, **options) if "attention" in x["tactic"])
    return launch


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_is_bounded(cpu, gpu, mask):
    model = attention(MASKS[mask])
    assert "HAS_UNMASKED" in attending(cpu, model, EXACT)["source"]
    assert_l2(gpu.run(model, EXACT), oracle(model), LIMITS[EXACT])


@pytest.mark.parametrize(("batch", "is_bounded"), [(1, False), (70, True)])
def test_short_rows_are_bounded_only_if_there_are_many(cpu, batch, is_bounded):
    model = attention(adding(np.zeros((1, 1, 1, 384), np.float32)), batch, 384, 384)
    assert ("HAS_UNMASKED" in attending(cpu, model, EXACT)["source"]) == is_bounded


@pytest.mark.parametrize("fill", [LOWEST, -65504, -np.inf])
def test_hidden_keys_are_not_read(gpu, fill):
    def model_with(hidden):
        model = Attention()
        q, k = model.noise(1, HEADS, QUERIES, 8), model.noise(1, HEADS, KEYS, 8)
        is_seen = (KEY >= 128) & (KEY < 200)
        v = model.input(np.where(is_seen[:, None], model.array(1, HEADS, KEYS, 8), hidden))
        bias = model.input(additive(is_seen, fill)[None, None, None])
        model.output(model.attend(model.node("Add", model.scores(q, k), bias), v))
        return model

    expected = oracle(model_with(np.float32(1)))
    assert_l2(gpu.run(model_with(np.float32(np.nan)), EXACT), expected, LIMITS[EXACT])


def by_rows_and_columns(height, width):
    """As Segment Anything has it."""

    def add(m, scores):
        down = m.noise(HEADS, QUERIES, height, 1)
        both = m.node("Add", down, m.noise(HEADS, QUERIES, 1, width))
        return m.node("Add", scores, m.reshape(both, 1, HEADS, QUERIES, height * width))

    return add


def masked_table(m, scores):
    """As T5."""
    keep = m.input(np.arange(136) < np.array([136, 50]).reshape(2, 1, 1, 1))
    table = m.node("Gather", m.array(32, HEADS), np.clip(abs(ROW - np.arange(136)), 0, 31))
    table = m.node("Unsqueeze", m.permute(table, 2, 0, 1), [0])
    return m.node("Add", scores, m.node("Where", keep, table, LOWEST))


def gathered(m, scores):
    """As DeBERTa."""

    def term(rows, columns):
        distances = np.clip(np.arange(rows)[:, None] - np.arange(columns) + 20, 0, 39)
        indices = m.node("Expand", distances, [1, HEADS, rows, columns])
        return m.node("GatherElements", m.noise(1, HEADS, rows, 40), indices, axis=3)

    both = m.node("Add", term(QUERIES, 131), m.permute(term(131, QUERIES), 0, 1, 3, 2))
    return m.node("Where", m.input(np.arange(131) % 5 > 0), m.node("Add", scores, both), LOWEST)


BIASES = {
    "aligned grid": (by_rows_and_columns(9, 16), 1, 144),
    "ragged grid": (by_rows_and_columns(10, 13), 1, 130),
    "masked table": (masked_table, 2, 136),
    "gathered": (gathered, 1, 131),
}


@pytest.mark.parametrize("bias", BIASES)
def test_a_bias_is_computed_in_the_kernel(cpu, gpu, bias):
    add, batch, keys = BIASES[bias]
    model = attention(add, batch, keys=keys)
    assert len(cpu.inspect(model, EXACT)) == 1
    assert_l2(gpu.run(model, EXACT), oracle(model), LIMITS[EXACT])


def test_a_product_in_a_bias_is_narrow_and_a_mask_is_not(cpu, gpu):
    model = Attention()
    q, k, v = model.operands((1, HEADS), QUERIES, 136)
    blind = model.node("Neg", model.input(np.float32(1e12) * (ROW == 9)))
    bias = model.node("Add", model.node("MatMul", q, model.array(8, 136) / 4), blind)
    result = model.attend(model.node("Add", model.scores(q, k), bias), v)
    model.output(model.node("MatMul", result, model.array(8, 8)))
    operands = attending(cpu, model, "--fp16")["operands"]
    assert [x["type"] for x in operands if x["shape"].endswith("x136")] == ["float16"]
    assert_l2(gpu.run(model, "--fp16"), oracle(model), LIMITS["--fp16"])


def test_shifted_windows_hold_one_bias_for_the_whole_batch(cpu, gpu):
    model = Attention()
    q, k, v = model.operands((3 * 4, HEADS), 16, 16)
    scores = model.node("Add", model.scores(q, k), model.array(1, HEADS, 16, 16))
    scores = model.reshape(scores, 3, 4, HEADS, 16, 16)
    scores = model.node("Add", scores, additive(model.array(1, 4, 1, 16, 16) > 0, -100))
    model.output(model.attend(model.reshape(scores, 3 * 4, HEADS, 16, 16), v))
    shapes = [x["shape"] for x in attending(cpu, model, EXACT)["operands"]]
    assert f"1x4x{HEADS}x16x16" in shapes
    assert_l2(gpu.run(model, EXACT), oracle(model), LIMITS[EXACT])


@pytest.mark.parametrize("seed", range(int(os.environ.get("FASTINFER_TEST_SEEDS", 1))))
def test_random_biases(gpu, seed):
    """Their parts broadcast in any way, and may be weights, products, outputs or shared."""
    lot, model = random.Random(seed), Attention()
    whole = 2, HEADS, 64, lot.choice([128, 133, 1027, 1040])

    def leaf(make):
        array = make([size if lot.random() < 0.7 else 1 for size in whole])
        if lot.random() < 0.3:
            return model.permute(model.input(array.swapaxes(2, 3).copy()), 0, 1, 3, 2)
        return lot.choice([model.input, lambda x: model.node("Identity", x)])(array)

    def shown(shape):
        return np.broadcast_to(np.arange(shape[3]) < lot.randint(1, 1200), shape).copy()

    def term(depth):
        kind = lot.choice(["Add", "Max", "Where", "Mul", "Tanh"] if depth else [0, 0, 0, "MatMul"])
        if kind == "MatMul":
            x = model.node(kind, model.noise(*whole[:3], 4), model.array(4, whole[3]))
        elif kind == "Where":
            x = model.node(kind, leaf(shown), term(depth - 1), lot.choice([LOWEST, np.float32(0)]))
        elif kind in ("Mul", "Tanh"):
            x = model.node(kind, term(depth - 1), *[np.float32(0.5)] * (kind == "Mul"))
        elif kind:
            x = model.node(kind, term(depth - 1), term(0))
        else:
            x = leaf(lambda shape: model.array(*shape))
        if lot.random() < 0.1:
            model.output(model.node("Tanh", x))
        return x

    bias = term(lot.randint(1, 3))
    for _ in range(lot.choice([1, 1, 2])):
        q, k, v = model.operands(whole[:2], *whole[2:])
        model.output(model.attend(model.node("Add", model.scores(q, k), bias), v))
    assert_l2(gpu.run(model, EXACT), oracle(model), LIMITS[EXACT])
