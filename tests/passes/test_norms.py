"""Norms in every spelling: their values, and how many launches they take."""

import numpy as np
import pytest
from harness import Model, assert_l2, oracle
from onnx import TensorProto

RANDOM = np.random.default_rng(0)
EPSILON = np.float32(1e-5)


def noise(*shape, mean=0.0, deviation=1.0):
    return RANDOM.normal(mean, deviation, shape).astype(np.float32)


def tactics(device, model, *flags):
    return [launch["tactic"] for launch in device.inspect(model, *flags)]


def silu(model, x):
    return model.node("Mul", x, model.node("Sigmoid", x))


# ---- Rows ----


def mean(model, x):
    return model.node("ReduceMean", x, [-1])


def affine(model, x, width):
    return model.node("Add", model.node("Mul", x, noise(width)), noise(width))


def deviation(model, variance):
    return model.node("Sqrt", model.node("Add", variance, EPSILON))


def layer_norm(model, x, width):
    return model.node("LayerNormalization", x, noise(width), noise(width))


def layer_norm_by_pow(model, x, width):
    centred = model.node("Sub", x, mean(model, x))
    variance = mean(model, model.node("Pow", centred, np.float32(2)))
    return affine(model, model.node("Div", centred, deviation(model, variance)), width)


def layer_norm_by_moments(model, x, width):
    """As TensorFlow writes it: x * scale + (bias - mean * scale)."""
    centre = mean(model, x)
    centred = model.node("Sub", x, centre)
    variance = mean(model, model.node("Mul", centred, centred))
    scale = model.node("Mul", model.node("Reciprocal", deviation(model, variance)), noise(width))
    shift = model.node("Sub", noise(width), model.node("Mul", centre, scale))
    return model.node("Add", model.node("Mul", x, scale), shift)


def layer_norm_by_unsqueeze(model, x, width):
    def kept_mean(y):
        return model.node("Unsqueeze", model.node("ReduceMean", y, [-1], keepdims=0), [-1])

    centred = model.node("Sub", x, kept_mean(x))
    variance = kept_mean(model.node("Mul", centred, centred))
    return affine(model, model.node("Div", centred, deviation(model, variance)), width)


def rms_norm(model, x, width):
    return model.node("RMSNormalization", x, noise(width))


def rms_norm_by_pow(model, x, width):
    root = deviation(model, mean(model, model.node("Pow", x, np.float32(2))))
    scaled = model.node("Mul", x, model.node("Div", np.float32(1), root))
    return model.node("Mul", noise(width), scaled)


def softmax(model, x, width):
    return model.node("Softmax", x)


def log_softmax(model, x, width):
    return model.node("LogSoftmax", x)


def softmax_by_hand(model, x, width):
    powers = model.node("Exp", model.node("Sub", x, model.node("ReduceMax", x, [-1])))
    return model.node("Div", powers, model.node("ReduceSum", powers, [-1]))


def l2_norm(model, x, width):
    return model.node("LpNormalization", x)


def l2_norm_by_expand(model, x, width):
    """As torch.nn.functional.normalize exports."""
    length = model.node("Clip", model.node("ReduceL2", x, [-1]), np.float32(1e-12))
    return model.node("Div", x, model.node("Expand", length, model.node("Shape", x)))


ROW_NORMS = [
    *(layer_norm, layer_norm_by_pow, layer_norm_by_moments, layer_norm_by_unsqueeze),
    *(rms_norm, rms_norm_by_pow, softmax, log_softmax, softmax_by_hand),
    *(l2_norm, l2_norm_by_expand),
]


@pytest.mark.parametrize("norm", ROW_NORMS)
def test_a_row_norm_is_one_launch_with_its_residual_and_activation(gpu, norm):
    model = Model(23)
    x = model.node("Add", model.input(noise(2, 5, 200)), model.input(noise(2, 5, 200)))
    model.output(x, model.node("LeakyRelu", norm(model, x, 200)))
    assert tactics(gpu, model) == ["reduce"]
    assert_l2(gpu.run(model), oracle(model), 2e-6)


@pytest.mark.parametrize(
    "shape", [(70, 3), (3, 7), (5, 1001), (3, 4096), (1, 2, 20_000), (2, 40_004)]
)
def test_rows_of_any_length(gpu, shape):
    model = Model()
    model.output(layer_norm(model, model.input(noise(*shape)), shape[-1]))
    assert tactics(gpu, model) == ["reduce"]
    assert_l2(gpu.run(model), oracle(model), 2e-5)


@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 21, 9, 12), 1), ((50, 3, 7), 0), ((1, 2048, 64), 1)]
)
def test_softmax_across_an_outer_axis(gpu, shape, axis):
    model = Model()
    model.output(model.node("Softmax", model.input(noise(*shape)), axis=axis))
    assert tactics(gpu, model) == ["reduce"]
    assert_l2(gpu.run(model), oracle(model), 1e-6)


def test_layer_norm_of_several_axes_with_its_statistics(gpu):
    model = Model()
    x, weight = model.input(noise(3, 4, 6, 10)), noise(6, 10)
    model.output(*model.node("LayerNormalization", x, weight, weight, axis=2, outputs=3))
    assert tactics(gpu, model) == ["reduce"]
    assert_l2(gpu.run(model), oracle(model), 1e-6)


# ---- Images ----


def pointwise(model, x, channels):
    return model.node("Conv", x, np.eye(channels, dtype=np.float32)[:, :, None, None])


def instance_norm(model, x, shape, groups, dtype=np.float32):
    return model.node("InstanceNormalization", x, *noise(2, shape[1]).astype(dtype))


def group_norm(model, x, shape, groups, dtype=np.float32):
    weights = noise(2, shape[1]).astype(dtype)
    return model.node("GroupNormalization", x, *weights, num_groups=groups)


def group_norm_by_reshape(model, x, shape, groups):
    ones = np.ones(groups, np.float32)
    y = model.node(
        "InstanceNormalization", model.node("Reshape", x, [0, groups, -1]), ones, 0 * ones
    )
    y = model.node("Mul", model.node("Reshape", y, model.node("Shape", x)), noise(shape[1], 1, 1))
    return model.node("Add", y, noise(shape[1], 1, 1))


IMAGE_NORMS = [instance_norm, group_norm, group_norm_by_reshape]


@pytest.mark.parametrize("norm", IMAGE_NORMS)
@pytest.mark.parametrize(("shape", "groups"), [((2, 20, 35, 37), 2), ((1, 8, 48, 48), 4)])
def test_an_image_norm_between_convolutions_is_three_launches(gpu, norm, shape, groups):
    """Moments, their combination, and one map with the activation."""
    model = Model()
    x = pointwise(model, model.input(noise(*shape, mean=3)), shape[1])
    y = silu(model, norm(model, x, shape, groups))
    model.output(pointwise(model, y, shape[1]))
    assert tactics(gpu, model, "--fp16", "--tactic=direct") == [
        *("direct", "reduce", "reduce", "map", "direct")
    ]
    assert_l2(gpu.run(model, "--tactic=direct"), oracle(model), 1e-5)


@pytest.mark.parametrize("norm", [norm for norm in IMAGE_NORMS if norm is not instance_norm])
@pytest.mark.parametrize(("shape", "groups"), [((2, 80, 7, 9), 2), ((1, 24, 31, 33), 3)])
def test_small_groups_of_whole_vectors_are_one_launch(gpu, norm, shape, groups):
    model = Model()
    x = pointwise(model, model.input(noise(*shape, mean=3)), shape[1])
    model.output(pointwise(model, silu(model, norm(model, x, shape, groups)), shape[1]))
    assert tactics(gpu, model, "--fp16", "--tactic=direct") == ["direct", "reduce", "direct"]
    assert_l2(gpu.run(model, "--tactic=direct"), oracle(model), 1e-5)
    assert_l2(gpu.run(model, "--fp16", "--tactic=direct"), oracle(model), 2e-3)


@pytest.mark.parametrize("norm", [instance_norm, group_norm])
def test_a_nan_stays_in_its_group(gpu, norm):
    model, shape = Model(), (2, 20, 35, 37)
    gaps = np.zeros(shape, np.float32)
    gaps[1, 0, 0, 0] = gaps[0, 19, 34, 36] = np.nan
    x = model.node("Add", pointwise(model, model.input(noise(*shape)), 20), model.input(gaps))
    model.output(model.node("Conv", norm(model, x, shape, 4), noise(20, 1, 1, 1), group=20))
    assert_l2(gpu.run(model, "--tactic=direct"), oracle(model), 1e-5)


@pytest.mark.parametrize("norm", IMAGE_NORMS)
@pytest.mark.parametrize(("shape", "launches"), [((2, 6, 9, 10), 1), ((1, 4, 191, 189), 3)])
def test_an_image_norm_of_an_input(gpu, norm, shape, launches):
    model = Model()
    model.output(silu(model, norm(model, model.input(noise(*shape)), shape, 2)))
    assert len(tactics(gpu, model)) == launches
    assert_l2(gpu.run(model), oracle(model), 1e-5)


@pytest.mark.parametrize("norm", [instance_norm, group_norm])
def test_a_float16_image_is_not_stored_wider(gpu, norm):
    model, shape = Model(), (1, 4, 191, 189)
    model.output(norm(model, model.input(noise(*shape).astype(np.float16)), shape, 2, np.float16))
    assert tactics(gpu, model) == ["reduce", "reduce", "map"]
    assert_l2(gpu.run(model), oracle(model), 1e-3)


def test_a_divisor_may_pass_through_its_bits(gpu):
    model, x = Model(26), noise(1, 2, 40_000, mean=3)
    source = model.input(x)
    centred = model.node("Sub", source, mean(model, source))
    divisor = deviation(model, mean(model, model.node("Mul", centred, centred)))
    bits = model.node("BitCast", divisor, to=TensorProto.INT32)
    bits = model.node("BitwiseOr", bits, np.int32(1))
    y = model.output(model.node("Div", centred, model.node("BitCast", bits, to=TensorProto.FLOAT)))
    assert tactics(gpu, model) == ["reduce", "reduce", "map"]
    assert_l2(gpu.run(model)[y], standardized(x, 2), 1e-5)


def standardized(x, axes):
    x = x.astype(np.float64)
    return ((x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)).astype(
        np.float32
    )


@pytest.mark.parametrize("shape", [(1, 2, 500), (1, 2, 40_000)])
def test_statistics_are_stable_far_from_zero(gpu, shape):
    """Here the mean of the squares less the square of the mean would be all rounding."""
    model, x, ones = Model(), noise(*shape, mean=5000), np.ones(2, np.float32)
    y = model.output(model.node("InstanceNormalization", model.input(x), ones, 0 * ones))
    assert_l2(gpu.run(model)[y], standardized(x, 2), 1e-3)


# ---- What would overflow float16 ----


def linear(model, x, width):
    return model.node("MatMul", x, noise(width, width, deviation=width**-0.5))


@pytest.mark.parametrize("norm", [layer_norm_by_pow, layer_norm_by_moments, rms_norm_by_pow])
def test_values_near_1000(gpu, norm):
    model = Model()
    x = model.node("Add", linear(model, model.input(noise(6, 64)), 64), np.float32(1000))
    model.output(linear(model, norm(model, x, 64), 64))
    assert_l2(gpu.run(model, "--fp16"), oracle(model), 2e-3)


def test_values_near_1000_after_a_convolution(gpu):
    model = Model()
    x = model.node("Add", pointwise(model, model.input(noise(1, 16, 2, 3)), 16), np.float32(1000))
    x = model.node("Transpose", x, perm=[0, 2, 3, 1])
    model.output(linear(model, layer_norm_by_pow(model, x, 16), 16))
    assert_l2(gpu.run(model, "--fp16"), oracle(model), 2e-3)


@pytest.mark.parametrize("length", [64, 40_000])
def test_the_variance_of_a_float16_model(gpu, length):
    model, x = Model(), noise(2, length, deviation=1000).astype(np.float16)
    centred = model.node("Sub", model.input(x, "x"), mean(model, "x"))
    variance = mean(model, model.node("Pow", centred, np.float16(2)))
    y = model.output(model.node("Div", centred, model.node("Sqrt", variance)))
    assert_l2(gpu.run(model)[y].astype(np.float32), standardized(x, 1), 1e-3)


def test_a_cast_of_a_statistic_still_rounds(gpu):
    model = Model()
    rounded = model.node("Cast", mean(model, model.input(noise(9, 64))), to=TensorProto.FLOAT16)
    y = model.output(model.node("Cast", rounded, to=TensorProto.FLOAT))
    means = gpu.run(model)[y]
    assert means.any() and (means == means.astype(np.float16)).all()


def test_running_sums_stay_wide(gpu):
    model = Model()
    x = linear(model, model.input(noise(300, 16)), 16)
    sums = model.node("CumSum", model.node("Add", x, np.float32(1000)), np.int64(0))
    model.output(linear(model, model.node("Mul", sums, np.float32(1e-4)), 16))
    assert_l2(gpu.run(model, "--fp16"), oracle(model), 2e-3)


def test_rms_norm_between_casts(gpu):
    model = Model()
    x = model.input(noise(6, 64, deviation=2000).astype(np.float16))
    y = rms_norm_by_pow(model, model.node("Cast", x, to=TensorProto.FLOAT), 64)
    model.output(model.node("Cast", y, to=TensorProto.FLOAT16))
    assert tactics(gpu, model, "--fp16") == ["reduce"]
    assert_l2(gpu.run(model, "--fp16"), oracle(model), 2e-4)


@pytest.mark.parametrize("is_convolved", [False, True])
def test_instance_norm_of_large_values(gpu, is_convolved):
    model, shape = Model(), (1, 2, 256, 256)
    x = model.input(noise(*shape, mean=50, deviation=300))
    y = instance_norm(model, pointwise(model, x, 2) if is_convolved else x, shape, 2)
    model.output(pointwise(model, y, 2))
    assert_l2(gpu.run(model, "--fp16", "--tactic=direct"), oracle(model), 1e-3)


def test_stored_squares_and_masks_stay_wide(gpu):
    model = Model()
    x = linear(model, model.input(noise(16, 16, deviation=500)), 16)
    squares = model.node("Mul", x, x)
    energy = model.node("Sqrt", model.node("Add", squares, model.node("Transpose", squares)))
    mask = model.node("Sub", np.float32(1), model.input(np.tri(16, dtype=np.float32)))
    masked = model.node("Add", x, model.node("Mul", mask, np.float32(-1e12)))
    both = model.node("Add", masked, model.node("Transpose", masked))
    model.output(linear(model, energy, 16))
    model.output(linear(model, model.node("Mul", both, np.float32(1e-12)), 16))
    assert_l2(gpu.run(model, "--fp16"), oracle(model), 2e-3)


def test_the_largest_of_a_row_is_found_among_stored_values(gpu):
    model = Model()
    x = linear(model, model.input(noise(24, 16)), 16)
    y = model.output(model.node("MatMul", model.node("Hardmax", x, axis=0), np.ones((16, 1), "f")))
    assert gpu.run(model, "--fp16")[y].sum() == 16
