"""The tensor-core tiles read the one copy of a weight that a model holds."""

import os
import random

import pytest
from few_rows import HOLDING, Layer, as_it_is, assert_as_onnx_runtime
from harness import real_gpu

MOST_VARIANTS = int(os.environ.get("FASTINFER_TEST_VARIANTS", 12 if real_gpu() else 2))


def check_variants(gpu, family, precision, depth, outputs, ending=""):
    layer = Layer(as_it_is, depth, outputs, 70)
    flags = filter(None, [precision, f"--tactic={family}.*{ending}"])
    launches = gpu.inspect(layer.model, HOLDING, *flags)
    [names] = (each["candidates"] for each in launches if each["tactic"].startswith(family))
    for name in random.Random(depth).sample(names, min(len(names), MOST_VARIANTS)):
        feeds = [layer.feed(70), layer.feed(67)]
        assert_as_onnx_runtime(gpu, layer.model, feeds, precision, f"--tactic={name}")


@pytest.mark.parametrize(
    ("precision", "depth", "outputs"), [("--fp16", 139, 72), ("--bf16", 64, 35), ("", 21, 136)]
)
def test_mma(gpu, precision, depth, outputs):
    if gpu.architecture == "sm_75" and precision != "--fp16":
        pytest.skip("needs a GPU after Turing")
    check_variants(gpu, "mma", precision, depth, outputs)


@pytest.mark.real_gpu
@pytest.mark.parametrize("precision", ["--fp16", "--bf16", ""])
@pytest.mark.parametrize(
    ("depth", "outputs", "ending"),
    [(12, 32, ""), (90, 288, ""), (587, 160, "share2"), (587, 96, "split4")],
)
def test_wgmma(gpu, precision, depth, outputs, ending):
    if gpu.architecture != "sm_90":
        pytest.skip("needs a Hopper GPU")
    check_variants(gpu, "wgmma", precision, depth, outputs, ending)
