"""Nodes that ONNX has retired or does not allow, but that ONNX Runtime runs with one meaning."""

import numpy as np
import pytest
from harness import Model, assert_close, oracle
from onnx import AttributeProto, helper

f32 = np.float32
CASES = []


class Nodes(Model):
    def __init__(self, opset):
        super().__init__(opset)
        self.random = np.random.default_rng(opset)

    def x(self, *shape):
        return self.input(self.random.standard_normal(shape).astype(f32))

    def add(self, operator, *inputs, **attributes):
        results = self.node(operator, *inputs, **attributes)
        self.output(*([results] if isinstance(results, str) else results))

    def proto(self):
        """With no shapes declared, since ONNX's inference would refuse many of the nodes."""
        for value in self.inputs:
            value.type.tensor_type.ClearField("shape")
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def case(*opsets):
    def register(build):
        CASES.extend(pytest.param(build, opset, id=f"{build.__name__}-{opset}") for opset in opsets)

    return register


@case(7)
def retired_operators(m):
    x = m.x(2, 3, 4, 5)
    m.add("ImageScaler", x, scale=0.25, bias=[-1.0, 0.5, 2.0])
    m.add("Scale", x, scale=3.0)
    m.add("ThresholdedRelu", x, alpha=0.2)
    for operator in ["Affine", "ScaledTanh", "ParametricSoftplus"]:
        m.add(operator, x, alpha=1.5, beta=-0.5)
    m.add("Crop", x, border=[1, 0, 2, 1])
    m.add("Crop", x, border=[2, 1, 0, 0], scale=[2, 3])
    m.add("DynamicSlice", x, m.input([1, -3]), [3, 99], [1, 3])
    m.add("DynamicSlice", x, [1], [2])
    for across in (0, 1):
        for divides in (0, 1):
            m.add(
                "MeanVarianceNormalization", x, across_channels=across, normalize_variance=divides
            )


@case(4)
def a_shape_as_an_attribute(m):
    m.add("Reshape", m.x(2, 3, 4), shape=[0, -1], consumed_inputs=[0])


@case(17)
def operators_of_onnx_runtime(m):
    m.add("SimplifiedLayerNormalization", m.x(2, 3, 4), m.x(3, 4), axis=1, epsilon=0.1, outputs=2)
    m.add("MemcpyToHost", m.node("MemcpyFromHost", m.x(3)))


@case(17)
def axes_named_twice(m):
    m.add("ReduceMean", m.x(2, 3, 4), axes=[2, -1])
    m.add("ReduceSum", m.x(2, 3, 4), [0, 1, 0], keepdims=0)
    m.add("Squeeze", m.x(1, 3, 1), [0, -3])
    m.add("MeanVarianceNormalization", m.x(2, 3, 4), axes=[2, 2])


@case(17)
def odd_ranks(m):
    m.add("ReduceMax", m.x(), axes=[-1])
    m.add("ArgMax", m.x())
    m.add("Clip", m.x(), f32([0]), f32([0.1]))
    m.add("Compress", m.x(2, 3), m.input([[True, False], [True, True]]))
    m.add("Gemm", m.x(3), m.x(3, 4))
    m.add("Pad", m.x(2, 3), m.input([[1, 0, 0, 1]]))
    m.add("Expand", m.x(1, 3), m.input([[2, 3]]))
    m.add("MeanVarianceNormalization", m.x(2, 3, 4))


@case(21)
def parameters_with_axes_of_one(m):
    m.add("GroupNormalization", m.x(1, 4, 2, 3), m.x(4, 1, 1), m.x(4, 1, 1), num_groups=2)


@case(7, 9, 15)
def batch_norms(m):
    for shape, channels in [((7,), 1), ((3, 2, 4), 2)]:
        inputs = [m.x(*shape), m.x(channels), m.x(channels)]
        m.add("BatchNormalization", *inputs, m.x(channels), m.node("Abs", m.x(channels)))
        training = {"outputs": 5} if m.opset < 14 else {"outputs": 3, "training_mode": 1}
        m.add("BatchNormalization", *inputs, m.x(channels), m.x(channels), momentum=0.7, **training)


@case(18)
def empty_tensors(m):
    m.add("Concat", m.x(0, 1), m.x(2, 3), m.x(0, 7), m.x(1, 3), axis=0)
    m.add("Concat", m.x(1, 1, 0, 1), m.x(2, 3, 4, 5), axis=-2)
    m.add("Concat", m.x(0, 1), m.x(0, 3), axis=0)
    m.add("Reshape", m.x(0, 3, 4), m.input([0, -1]), allowzero=1)
    m.add("ReduceMean", m.x(0, 3), [0])
    m.add("ReduceMean", m.input(np.zeros((2, 0, 3), np.float16)), keepdims=0)


@case(23)
def attributes_that_change_nothing(m):
    x = m.x(1, 2, 4, 4)
    m.add("Relu", x, **{"__note": "x", "__table": helper.make_tensor("", 8, [1], [b"text"])})
    m.add("LayerNormalization", x, m.x(4), stash_type=0)
    m.add("RMSNormalization", x, m.x(4), stash_type=0)
    m.add("Attention", x, x, x, softmax_precision=0, q_num_heads=0, kv_num_heads=0)
    m.add("MaxPool", x, kernel_shape=[3, 3], pads=[2] * 4, auto_pad="SAME_UPPER")
    m.add("Resize", x, None, m.input(f32([1, 1, 2, 2])))
    m.nodes[-1].attribute.add(name="axes", type=AttributeProto.INTS)
    m.add("Resize", x, None, f32([1, 1, 2, 2]), coordinate_transformation_mode="tf_crop_and_resize")


@case(10)
def odd_values(m):
    x = m.x(1, 2, 6, 6)
    m.add("Slice", x, [3, 4], [2**63 - 1, 2**31 - 1], [2, 3], [-1, -2])
    m.add("Resize", x, f32([1, 1, 2, 2]), mode="cubic")
    for operator in ["Conv", "ConvTranspose"]:
        m.add(operator, x, m.x(2, 2, 3, 3), m.x(2), pads=[-1, 1, 1, -2], strides=[1, 2])


@pytest.mark.parametrize(("build", "opset"), CASES)
def test_as_onnx_runtime(cpu, build, opset):
    model = Nodes(opset)
    build(model)
    assert_close(cpu.run(model), oracle(model))


def test_what_onnx_runtime_cannot_judge(cpu):
    m, values = Nodes(27), f32([[1, 2], [4, 8]])
    x, spread = m.input(values), np.sqrt(f32([[0.25], [4]]) + f32(1e-5))
    _, mean, _ = m.node("LayerNormalization", x, f32([1, 1]), stash_type=0, outputs=3)
    ones, zeros = f32([1, 1]), f32([0, 0])
    expected = {
        m.node("Constant", value_int=3, **{"__note": 1}): np.int64(3),
        m.node("Concat", f32([]), x, axis=1): values,
        m.node("Range", f32(0), f32(2), f32(1), stash_type=0): f32([0, 1]),
        mean: f32([[1.5], [6]]),
        m.node("GroupNormalization", x, ones, zeros, num_groups=1, stash_type=0): (
            f32([[-0.5, 0.5], [-2, 2]]) / spread
        ),
    }
    m.output(*expected)
    assert_close(cpu.run(m), expected)


def test_an_empty_operand_cannot_take_up_room(cpu):
    m = Nodes(18)
    m.add("Concat", m.x(2, 3), m.x(0, 5), axis=1)
    assert "cannot join 2x3 and 0x5 on axis 1" in cpu.refusal(m)


# ---- Dropout in training mode ----


def test_dropout_keeps_and_scales_its_share(device):
    m = Nodes(17)
    x = m.x(40, 100)
    y, mask = m.output(*m.node("Dropout", x, m.input(f32(0.9)), True, outputs=2))
    results = device.run(m)
    assert_close(results[y], m.feeds[x] * results[mask] * 10)
    assert 300 < results[mask].sum() < 500  # five deviations


def test_dropout_draws_by_its_seed(cpu):
    def mask(seed, ratio=None):
        m = Nodes(17)
        name = m.output(m.node("Dropout", m.x(1000), ratio, True, seed=seed, outputs=2)[1])
        return cpu.run(m)[name]

    first = mask(1)
    assert 420 < first.sum() < 580
    assert np.array_equal(first, mask(1))
    assert not np.array_equal(first, mask(2))
    assert mask(1, f32(0)).all()
