"""Indices that are out of range, and tensors too large for 32-bit ones."""

import numpy as np
import pytest
from harness import Model, assert_close, oracle

DATA = np.arange(20, dtype=np.float32).reshape(5, 4)


def embedding(model, indices):
    rows = model.node("Gather", DATA, indices, name="culprit")
    return model.node("LayerNormalization", rows, np.ones(4, np.float32))


def after_a_product(model, indices):
    product = model.node("MatMul", model.input(np.ones((3, 5), np.float32)), DATA)
    return model.node("Add", product, model.node("Gather", DATA, indices, name="culprit"))


def elements(model, indices):
    return model.node("GatherElements", model.input(DATA[:, 0]), indices, name="culprit")


def tuples(model, indices):
    pairs = model.node("Concat", *[model.node("Unsqueeze", indices, [1])] * 2, axis=1)
    return model.node("GatherND", np.ones((5, 5), np.float32), pairs, name="culprit")


def scattered(model, indices):
    rows = model.node("Unsqueeze", indices, [1])
    return model.node("ScatterND", model.input(DATA), rows, DATA[:3], name="culprit")


def before_a_shape(model, indices):
    sizes = model.node("Gather", np.ones(5, np.int64), indices, name="culprit")
    return model.node("ConstantOfShape", sizes)


USERS = [embedding, after_a_product, elements, tuples, scattered, before_a_shape]


@pytest.mark.parametrize("user", USERS)
def test_an_index_out_of_range_names_its_node(device, user):
    model = Model()
    model.output(user(model, model.input(np.array([4, -5, 1]), "at")))
    assert_close(device.run(model), oracle(model))
    for wrong in (5, -6, 2**32 + 1):
        message = device.refusal(model, inputs=model.feeds | {"at": np.array([0, 1, wrong])})
        assert '"culprit"' in message and "out of range" in message


def ones(*shape):
    return np.ones(shape, np.float32)


# Operators whose last input counts only from the start: the others, and its type, shape and limit.
UNSIGNED = {
    "TensorScatter": ([ones(1, 1, 4, 1), ones(1, 1, 2, 1)], np.int64, [1], 3),
    "RoiAlign": ([ones(2, 1, 5, 5), ones(1, 4)], np.int64, [1], 2),
    "RotaryEmbedding": ([ones(1, 1, 1, 4), ones(3, 2), ones(3, 2)], np.int64, [1, 1], 3),
    "ReverseSequence": ([ones(4, 1)], np.int64, [1], 5),
    "RNN": ([ones(3, 1, 2), ones(1, 2, 2), ones(1, 2, 2), ones(1, 4)], np.int32, [1], 4),
}


@pytest.mark.parametrize("operator", UNSIGNED)
def test_positions_and_lengths_do_not_count_from_the_end(device, operator):
    others, dtype, shape, limit = UNSIGNED[operator]
    model, attributes = (
        Model(21 if operator == "RoiAlign" else 24),
        {"hidden_size": 2} if operator == "RNN" else {},
    )
    inputs = [*map(model.input, others), model.input(np.full(shape, limit - 1, dtype), "at")]
    model.output(model.node(operator, *inputs, name="culprit", **attributes))
    assert_close(device.run(model, "--noTF32"), oracle(model))
    for wrong in (-1, limit):
        message = device.refusal(model, inputs=model.feeds | {"at": np.full(shape, wrong, dtype)})
        assert '"culprit"' in message and "out of range" in message


def test_a_constant_index_out_of_range(device):
    model = Model()
    rows = model.node("Gather", DATA, np.arange(100), name="culprit")
    model.output(model.node("Add", rows, model.input(np.float32(1))))
    assert "out of range" in device.refusal(model)


def test_places_that_are_not_read_raise_no_alarm(gpu):
    """Under padding, and past the end of a row, the index is computed from nothing."""
    model = Model()
    at = model.node("Sub", model.input(np.array([100, 104, 102])), np.int64(100))
    model.output(model.node("Pad", model.node("Gather", DATA[:, 1], at), [3, 3]))
    model.output(model.node("Gather", DATA[:, 2], at))
    assert_close(gpu.run(model), oracle(model))


@pytest.mark.real_gpu
def test_softmax_of_more_than_2_to_the_31_elements(gpu):
    """The tensor is made and cut on the GPU. Two readers make it be stored."""
    rows, width, rng = 2_200_000, 1024, np.random.default_rng(0)
    scales, row = (rng.standard_normal(size).astype(np.float16) for size in ((rows, 1), width))
    model = Model()
    y = model.node("Softmax", model.node("Mul", model.input(scales), model.input(row)))
    model.output(model.node("ReduceMax", y, [0], name="peaks"))
    model.output(model.node("Slice", y, [-64], [rows], name="last"))
    powers = np.exp(scales[-64:].astype(np.float64) * row)
    expected = (powers / powers.sum(1, keepdims=True)).astype(np.float16)
    outputs = gpu.run(model)
    assert_close(outputs["last"], expected, rtol=1e-2, atol=1e-7)
    assert (outputs["peaks"] >= outputs["last"]).all()


def test_indices_are_wide_only_where_they_have_to_be(cpu):
    def index_type(rows):
        model = Model()
        model.output(model.node("Softmax", model.input(np.float16(0), shape=[rows, 1024])))
        (launch,) = cpu.inspect(model, inputs={})
        return launch["source"].split(" Index;")[0].split()[-1]

    assert (index_type(2_000_000), index_type(2_200_000)) == ("int", "i64")
