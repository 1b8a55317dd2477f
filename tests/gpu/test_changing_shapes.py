"""One model runs at many shapes in a row, and what it keeps from one must not spoil the next.

FASTINFER_TEST_SEEDS=N tries N seeds in each precision, to hunt for faults.
"""

import os

import numpy as np
import pytest
from dynamic_graph import DynamicGraph
from harness import real_gpu
from many_shapes import assert_right_in_a_row
from onnx import helper

# As shares of an output's largest value, or of 1.
TOLERANCES = {"exact": 1e-5, "fp16": 8 * 2**-11, "default": 8 * 2**-11}
SEEDS = range(int(os.environ.get("FASTINFER_TEST_SEEDS", 4 if real_gpu() else 2)))
STEPS, FAMILIES, MEMBERS = 10, 5, 4


def misfits_of(feed):
    """Shapes that the model must refuse, most of them in buckets that have a plan."""
    other = feed["other"]
    axes = [axis for axis, size in enumerate(other.shape) if size > 2]
    return [feed | {"other": np.delete(other, 0, axis)} for axis in axes]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("precision", TOLERANCES)
def test_gpu_agrees_with_reference(gpu, precision, seed):
    graph = DynamicGraph(seed * len(TOLERANCES) + list(TOLERANCES).index(precision)).grow(STEPS)
    for node in graph.model.nodes:  # shown if the test fails
        print(helper.printable_node(node))
    options = {"precision": precision, "tuning": gpu.is_real and seed % 2 == 1}
    feeds = graph.feeds(FAMILIES, MEMBERS)
    misfits = [misfit for feed in feeds[::MEMBERS] for misfit in misfits_of(feed)]
    plans = assert_right_in_a_row(
        gpu, graph.model, feeds + misfits, TOLERANCES[precision], **options
    )
    assert not plans.pins
    segments = 1 + sum(node.op_type == "Compress" for node in graph.model.nodes)
    shapes = {tuple(array.shape for array in feed.values()) for feed in feeds}
    assert len(plans.domains) < segments * len(shapes), "no plan served a second shape"
