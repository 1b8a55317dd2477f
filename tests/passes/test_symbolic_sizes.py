"""What the passes find at one shape they find for its whole bucket, and with no guard."""

import numpy as np
import pytest
from dynamic_graph import DynamicGraph
from harness import ROOT, Model, load_case
from many_shapes import assert_right_in_a_row, feeds_at, outcomes_in_a_row, plans_in, varying

SMALL = [(2, 9, 16), (3, 13, 12), (4, 16, 16), (2, 11, 9)]
MEDIUM = [(1, 33, 36), (1, 49, 47), (1, 40, 64)]
LARGE = [(1, 65, 66), (1, 97, 96), (1, 128, 67)]

# A seed, the steps, shapes that share their buckets, and the launches that show the pass at work.
CHAINS = {
    "causal_bias": (0, ["decode"], SMALL, {"attention": 1, "matrix": 2}),
    "causal_mask": (1, ["decode"], SMALL, {"attention": 1, "matrix": 2}),
    "gates": (0, ["tokens", "layer_norm", "gate"], SMALL, {"matrix": 2}),
    "strides": (0, ["patches", "deconvolve", "dense_block"], SMALL, {"matrix": 5}),
    "image_norms": (0, ["widen", "group_norm", "instance_norm"], MEDIUM, {"reduce": 4}),
    "upsampling": (0, ["upsample"], MEDIUM, {"matrix": 4}),
    "long_reductions": (0, ["widen", "centre_images"], LARGE, {"reduce": 2}),
}


def chain(name):
    seed, steps, shapes, _ = CHAINS[name]
    graph = DynamicGraph(seed, channels=[8]).chain(*steps)
    return graph.model, [graph.feed(*shape) for shape in shapes]


def kinds(tactics):
    """Matrix work may take another tactic for a bucket than for one size."""
    families = [tactic.split(".")[0] for tactic in tactics]
    return ["matrix" if name in ("direct", "gemm", "mma", "wgmma") else name for name in families]


def assert_same_launches(idle, model, first, second):
    """The plan for `second` is symbolic if it follows `first`."""
    options = {"precision": "fp16", "tuning": False, "reports": True}
    plain = [launch["tactic"] for launch in idle.inspect(model, "--fp16", inputs=second)]
    _, symbolic = outcomes_in_a_row(idle, model, [first, second], **options)
    assert ".." in plans_in(idle.log).domains[-1]
    assert kinds(symbolic) == kinds(plain)
    return kinds(symbolic)


@pytest.mark.parametrize("name", CHAINS)
def test_a_bucket_has_the_launches_of_one_shape(idle, name):
    model, feeds = chain(name)
    launches = assert_same_launches(idle, model, *feeds[:2])
    expected = CHAINS[name][3]
    assert {kind: launches.count(kind) for kind in expected} == expected


@pytest.mark.parametrize("name", CHAINS)
def test_one_plan_is_right_for_a_bucket(gpu, name):
    plans = assert_right_in_a_row(gpu, *chain(name), 8 * 2**-11, precision="default")
    assert (len(plans.domains), plans.guards, plans.pins) == (2, [], [])


@pytest.mark.parametrize("name", ["esrgan_u8", "gpt2", "gptj_tiny", "vae_decoder", "vae_encoder"])
def test_workloads(idle, name):
    model, inputs = load_case(ROOT / "tests/fixtures" / name / "inputs")
    axes = {"esrgan_u8": (1, 2), "gpt2": (1,), "gptj_tiny": (1,)}.get(name, (2, 3))

    def at(size):
        return {
            key: np.resize(x, [size if axis in axes else n for axis, n in enumerate(x.shape)])
            for key, x in inputs.items()
        }

    assert_same_launches(idle, model, at(17), at(25))
    plans = plans_in(idle.log)
    assert not plans.guards and not plans.pins


def test_a_norm_is_found_after_its_sizes_are_rewritten(idle):
    """As in a U-Net, whose skip connections show only later that its sizes are even."""
    model = Model()
    x = model.node("Conv", varying(model, 1, 8, "height", 8), np.ones((12, 8, 1, 1), np.float32))
    groups = model.node("Reshape", x, [1, 2, -1])
    normal = model.node("InstanceNormalization", groups, *np.ones((2, 2), np.float32))
    x = model.node("Reshape", normal, model.node("Shape", x))
    half = model.node("MaxPool", x, kernel_shape=[1, 1], strides=[2, 1])
    model.output(model.node("Add", x, model.node("Tile", half, [1, 1, 2, 1])))
    assert_same_launches(idle, model, *feeds_at(model, height=[18, 24]))
