"""wgmma's cooperative and ping-pong forms, on layers that give each block several tiles."""

import numpy as np
import pytest
from byte_products import as_architecture
from gpu.test_convolution import bundle, force_each_variant, square
from harness import Model, oracle, real_gpu

ENDINGS = ["pingpong", "pingpong.share2", "cooperative", "cooperative.share2"]
# With a short last chunk, a last slice that is not full, and an odd number of tiles.
SMALL = [square("product", 3, 264, 184, 12, 1), square("taps", 3, 40, 56, 17, 3)]
LARGE = [
    square("product", 7, 776, 1144, 33, 1),
    square("taps", 1, 168, 64, 250, 3),
    square("staying", 5, 64, 256, 100, 1),
    square("strided", 24, 64, 192, 70, 3, stride=2),
]


@pytest.fixture
def hopper(gpu):
    return as_architecture(gpu, "sm_90")


@pytest.mark.parametrize("ending", ENDINGS)
def test_convolutions(hopper, ending):
    cases, variants = (LARGE, 6) if real_gpu() else (SMALL, 1)
    force_each_variant(hopper, "wgmma", "fp16", cases, oracle(bundle(cases)), variants, ending)


@pytest.mark.parametrize("ending", ["pingpong", "cooperative.share2"])
def test_integer_sums_are_exact(hopper, ending):
    rows, numbers = 9001 if real_gpu() else 401, np.random.default_rng(0)
    x = numbers.integers(256, size=(rows, 528), dtype=np.uint8)
    weight = numbers.integers(-128, 128, (528, 256), dtype=np.int8)
    model, rule = Model(), f"--tactic=wgmma.im2col.128x128x128*{ending}"
    model.output(model.node("MatMulInteger", model.input(x), weight))
    assert any(ending in launch["tactic"] for launch in hopper.inspect(model, rule))
    (sums,) = hopper.run(model, rule).values()
    np.testing.assert_array_equal(sums, x.astype(np.float64) @ weight.astype(np.float64))


def test_a_plan_that_is_not_tuned_takes_neither(cpu):
    model = Model()
    x = model.input(np.ones((4112, 768), np.float32))
    model.output(model.node("MatMul", x, np.ones((768, 2304), np.float32)))
    *_, launch = cpu.inspect(model, "--fp16")
    first, *others = (name.endswith(tuple(ENDINGS)) for name in launch["candidates"][:6])
    assert not first and any(others)
