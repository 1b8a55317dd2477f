"""A convolution whose windows lie side by side is a product."""

import pytest
from harness import Model, assert_l2, oracle
from many_shapes import assert_right_in_a_row, feeds_at, varying
from test_passes import after_conversion, check_values_kept, conv, filters, noise


def patches(model, x, channels, sides, **attributes):
    weights = filters(16, channels, *sides)
    return model.node("Conv", x, weights, noise(16), strides=sides, name="patches", **attributes)


@pytest.mark.parametrize(
    ("channels", "size", "sides", "pads"),
    [
        (16, [9, 19], [4, 4], [0, 0, 0, 0]),
        (16, [9, 19], [2, 5], [1, 0, 2, 3]),
        (16, [20, 9], [10, 4], [0, 1, 0, 0]),
        (12, [41], [10], [3, 0]),
        (9, [4, 5, 9], [2, 2, 4], [0] * 6),
    ],
)
def test_values(cpu, gpu, tmp_path, channels, size, sides, pads):
    model = Model()
    x = model.input(noise(2, channels, *size))
    x = model.node("Conv", x, filters(channels, channels, *[1] * len(size)))
    model.output(patches(model, x, channels, sides, pads=pads))
    check_values_kept(cpu, model, tmp_path, 1e-5)
    assert_l2(gpu.run(model, "--fp16"), oracle(model), 2e-3)


def test_channels_last_needs_no_copy_and_its_depth_can_be_split(cpu):
    model = Model()
    x = conv(model, model.input(noise(1, 64, 66, 68)), 64, 64, "first")
    model.output(model.node("Conv", x, filters(64, 64, 8, 8), strides=[8, 8], name="patches"))
    assert after_conversion(cpu, model, "--tactic=wgmma") == [["first"], ["patches"]]
    assert ".split" in cpu.inspect(model, "--fp16")[-1]["tactic"]


def test_sizes_may_vary(gpu):
    model = Model()
    model.output(patches(model, conv(model, varying(model, 1, 8, "h", "w"), 8, 16), 16, [4, 4]))
    plans = assert_right_in_a_row(gpu, model, feeds_at(model, h=[9, 12, 15], w=[13, 16, 10]))
    assert not plans.pins
