"""Decisions that come out differently within one bucket."""

import numpy as np
from harness import Model
from many_shapes import assert_right_in_a_row, feeds_at, outcomes_in_a_row, varying
from onnx import TensorProto, helper
from test_tactics_in_a_row import forced


def test_sizes_that_were_equal_stop_broadcasting(gpu):
    model = Model()
    model.output(model.node("Add", varying(model, "m"), varying(model, "n")))
    assert_right_in_a_row(gpu, model, feeds_at(model, m=[3, 6, 7, 7, 5], n=[3, 6, 7, 6, 8]))


def test_a_size_falls_to_one_and_to_none(gpu):
    model = Model()
    tail = model.node("Slice", varying(model, "n"), [10], [99])
    model.output(model.node("Squeeze", tail), model.node("ReduceMax", tail))
    assert_right_in_a_row(gpu, model, feeds_at(model, n=[20, 14, 11, 10, 9, 12, 16]))


def test_a_start_changes_its_sign(gpu):
    model = Model()
    x = varying(model, "n")
    model.output(model.node("Slice", x, model.node("Sub", model.node("Shape", x), [12]), [99]))
    assert_right_in_a_row(gpu, model, feeds_at(model, n=[20, 14, 10, 12, 9]))


def test_a_branch_follows_a_float_of_a_size(gpu):
    model = Model()
    x = varying(model, "n")
    root = model.node("Sqrt", model.node("Cast", model.node("Size", x), to=TensorProto.FLOAT))
    branches = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node(operator, [x], [side])],
            side,
            [],
            [helper.make_tensor_value_info(side, TensorProto.FLOAT, None)],
        )
        for side, operator in [("then", "Neg"), ("else", "Abs")]
    }
    model.output(model.node("If", model.node("Less", root, np.float32(3.5)), **branches))
    assert_right_in_a_row(gpu, model, feeds_at(model, n=[20, 14, 10, 13, 12]))


def test_a_product_is_aligned_at_only_some_sizes(idle):
    model = Model()
    model.output(
        model.node("MatMul", varying(model, 40, "k"), varying(model, "k", "k"), name="layer")
    )
    feeds = feeds_at(model, k=[24, 64, 63, 34])
    outcomes = outcomes_in_a_row(idle, forced(model, "gemm"), feeds, precision="exact")
    assert all(isinstance(outcome, dict) for outcome in outcomes), outcomes


def test_indices_are_wide_for_the_top_of_a_bucket(idle):
    """There are fewer than 2^31 differences at the second size, and more at the third."""
    model = Model()
    x = varying(model, "n")
    differences = model.node("Sub", model.node("Unsqueeze", x, [1]), x)
    model.output(model.node("ReduceMax", model.node("Reshape", differences, [-1, 8]), [0]))
    feeds = [{x: np.zeros(n, np.float32)} for n in (16, 40_000, 60_000)]
    outcomes = outcomes_in_a_row(idle, model, feeds)
    assert all(isinstance(outcome, dict) for outcome in outcomes), outcomes
