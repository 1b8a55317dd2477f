"""Importing: shapes that depend on values, and what is said of a model that cannot run."""

import numpy as np
import onnx
import pytest
from harness import Model, assert_close, oracle
from onnx import TensorProto, helper

f32 = np.float32
INT64 = np.iinfo(np.int64)


def ramp(*shape):
    return np.sin(np.arange(np.prod(shape), dtype=f32)).reshape(shape)


def agrees(device, model, **changed_inputs):
    inputs = model.feeds | changed_inputs
    assert_close(device.run(model, "--noTF32", inputs=inputs), oracle(model, inputs))


def count_positive(model, x):
    """A vector of one int64, which only running the model can give."""
    signs = model.node("Cast", model.node("Greater", x, f32(0)), to=TensorProto.INT64)
    return model.node("Reshape", model.node("ReduceSum", signs), [1])


# ---- Shapes that depend on values ----


def test_shape_arithmetic_follows_the_input(device):
    model = Model()
    x = model.input(ramp(2, 3, 4), "x", shape=["batch", 3, "width"])
    width = model.node("Gather", model.node("Shape", x), np.int64(2))
    positions = model.node("Range", np.int64(0), width, np.int64(1))
    y = model.node("Add", x, model.node("Cast", positions, to=TensorProto.FLOAT))
    tripled = model.node("Unsqueeze", model.node("Mul", width, np.int64(3)), [0])
    model.output(model.node("Reshape", y, model.node("Concat", [-1], tripled, axis=0)))
    agrees(device, model)
    agrees(device, model, x=ramp(1, 3, 7))


def test_an_input_decides_a_shape(device):
    model = Model()
    x, shape = model.input(ramp(4, 6)), model.input([3, 8], "shape")
    model.output(model.node("Softmax", model.node("Reshape", model.node("Relu", x), shape)))
    model.output(
        model.node("Neg", shape), model.node("Expand", f32(1), model.node("Identity", shape))
    )
    agrees(device, model)
    agrees(device, model, shape=np.int64([12, 2]))


def test_several_questions_of_different_types_at_once(device):
    model = Model()
    x, edge = model.input(ramp(1, 2, 4, 5)), model.input(np.int32([1]))
    end = model.node(
        "Cast", count_positive(model, model.input(f32([1, 1, -1, 1]))), to=TensorProto.INT32
    )
    cut = model.node("Slice", x, edge, end, model.input(np.int32([3])), edge)
    model.output(model.node("Resize", cut, None, model.input(f32([1, 1, 1.5, 2]))))
    agrees(device, model)


@pytest.mark.parametrize("selector", [[1, -1, 1, 1], [-1, -1, -1, -1]], ids=["three", "none"])
def test_tensors_and_constants_outlast_several_segments(device, selector):
    model = Model()
    x = model.input(ramp(6, 5))
    weights = model.node("Transpose", model.node("Mul", ramp(5, 5), f32(2)))
    early = model.node("MatMul", x, weights)
    twin = model.node("Identity", early)
    rows = model.node("Slice", early, [0], count_positive(model, model.input(f32(selector))))
    tiled = model.node("Tile", twin, model.node("Concat", count_positive(model, rows), [1], axis=0))
    filled = model.node("ConstantOfShape", count_positive(model, tiled))
    late = model.node("MatMul", model.node("Add", early, x), weights)
    model.output(early, rows, tiled, filled, late, weights)
    agrees(device, model)


def test_a_bad_computed_shape_names_its_node(device):
    model = Model()
    x = model.input(f32([1, 1, -1, 1]))
    model.output(model.node("Reshape", x, count_positive(model, x), name="late"))
    assert 'node "late" (Reshape): cannot reshape 4 to 3' in device.refusal(model)


# ---- Graphs ----


def test_outputs_that_need_no_work(device):
    model = Model()
    x = model.input(ramp(2, 3))
    model.output(x, model.node("Identity", x), model.constant(ramp(4)), model.node("Shape", x))
    agrees(device, model)


@pytest.mark.parametrize("length", [0, 2])
def test_a_cache_of_keys_and_values_may_be_empty(device, length):
    model = Model()
    past = model.input(ramp(2, length, 4), shape=[2, "past", 4])
    new = model.input(ramp(2, 1, 4))
    keys = model.node("Concat", past, new, axis=1)
    scores = model.node("MatMul", new, model.node("Transpose", keys, perm=[0, 2, 1]))
    model.output(keys, model.node("MatMul", model.node("Softmax", scores), keys))
    model.output(model.node("Shape", past), model.node("Neg", past))
    agrees(device, model)


def test_an_old_opset_runs_where_it_means_the_same(cpu):
    actual = cpu.run(wired(("Abs", "x", "y"), opset=1), inputs={"x": ramp(3)})
    assert_close(actual["y"], np.abs(ramp(3)))


def test_nodes_that_no_output_needs_are_dropped(cpu):
    model = Model()
    x = model.input(ramp(3))
    model.node("Neg", model.node("StringSplit", x))
    y = model.output(model.node("Abs", x))
    assert_close(cpu.run(model)[y], np.abs(ramp(3)))


def wired(*nodes, output="y", opset=21, output_type=TensorProto.FLOAT):
    """Each node is (operator, inputs, outputs), with one letter for each tensor. The input is x."""
    graph = helper.make_graph(
        [helper.make_node(operator, list(ins), list(outs)) for operator, ins, outs in nodes],
        "wired",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [3])],
        [helper.make_tensor_value_info(output, output_type, None)],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (wired(("Add", "xq", "y")), 'node "Add_0" (Add): nothing defines its input "q"'),
        (wired(("Abs", "x", "y"), output="z"), 'nothing defines output "z"'),
        (wired(("Abs", "x", "y"), ("Neg", "x", "y")), '(Neg): tensor "y" is defined twice'),
        (wired(("Abs", "x", "x"), output="x"), 'tensor "x" is defined twice'),
        (
            wired(("Abs", "a", "y"), ("Abs", "b", "a"), ("Neg", "a", "b")),
            'form a cycle: node "Abs_1" (Abs) reads "b" from node "Neg_2" (Neg), '
            'which reads "a" from node "Abs_1" (Abs)',
        ),
        (wired(("Abs", "y", "y")), "form a cycle"),
        (wired(*(("Abs", a, b) for a, b in zip("abcdefy", "yabcdef", strict=True))), "7 nodes"),
        (wired(("Add", "x", "y")), "(Add): input 2 of 2 is missing"),
        (wired(("Sum", ["x", "x", ""], "y")), "(Sum): input 3 of 3 is missing"),
        (wired(("Abs", "xx", "y")), "it has 2 inputs, but takes at most 1"),
        (wired(("Abs", "x", "yz")), "it has 2 outputs, but gives at most 1"),
        (wired(("Concat", "xx", "y")), 'attribute "axis" is missing'),
        (wired(("Abs", "x", "y"), opset=999), "the model uses opset 999"),
        (wired(("Add", "xx", "y"), opset=6), 'Add of opset 6 ("Add_0")'),
        (wired(("Gelu", "x", "y"), opset=13), 'Gelu of opset 13 ("Gelu_0")'),
        (wired(("Abs", "x", "y"), output_type=TensorProto.INT8), "declared as int8"),
        (wired(("Abs", "x", "y"), output_type=TensorProto.STRING), "type string is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_graphs(cpu, model, message):
    assert message in cpu.refusal(model, inputs={"x": ramp(3)})


# ---- Unsupported nodes ----


def test_one_message_lists_every_unsupported_node(cpu):
    model = Model()
    x = model.input(ramp(1, 1, 2, 2))
    model.output(
        model.node("StringSplit", x, name="first"),
        model.node("Relu", x, name="fine"),
        model.node("Resize", x, None, f32([1, 1, 2, 2]), mode="lanczos", name="smooth"),
        model.node("StringSplit", x, name="second"),
        model.node("Relu", x, slope=2.0, name="odd"),
        model.node("Pad", x, [0] * 8, mode="mirror", name="border"),
        model.node("Cast", x, to=TensorProto.FLOAT8E8M0, name="tiny"),
        model.node("Identity", np.complex64(1), name="complex"),
    )
    assert (
        'The nodes: StringSplit ("first", "second"); '
        'Resize with mode=lanczos ("smooth"); '
        'Relu with attribute slope ("odd"); Pad with mode=mirror ("border"); '
        'Cast with to=float8e8m0 ("tiny"); Identity with a tensor of type complex64 ("complex")'
    ) in cpu.refusal(model)


def test_too_many_spatial_axes_are_listed_with_the_rest(cpu):
    model = Model()
    x, window = model.input(ramp(1, 1, 2, 2, 2, 2)), {"kernel_shape": [1] * 4}
    model.output(
        model.node("Conv", x, ramp(1, 1, 1, 1, 1, 1), name="filter", **window),
        model.node("MaxPool", x, name="pool", **window),
        model.node("Adam", x, name="last"),
    )
    assert (
        'The nodes: Conv with 4 spatial axes ("filter"); '
        'MaxPool with 4 spatial axes ("pool"); Adam ("last")'
    ) in cpu.refusal(model)


def test_another_domain_is_not_taken_for_the_standard_one(cpu):
    model = wired(("Relu", "x", "y"))
    model.graph.node[0].domain = "com.example"
    assert 'com.example.Relu ("Relu_0")' in cpu.refusal(model, inputs={"x": ramp(3)})


def test_a_long_list_gives_up_names_before_operators(cpu):
    model = Model()
    x = model.input(ramp(2, 2))
    for i in range(200):
        model.output(model.node("StringSplit", x, name=f"/encoder/layer.{i}/Split"))
    model.output(model.node("Adam", x, name="last"))
    message = cpu.refusal(model)
    assert 'The nodes: StringSplit ("/encoder/layer.0/Split", ' in message
    assert "201 unsupported nodes: StringSplit (200), Adam (1). Export the model again" in message
    assert ' more); Adam ("last")' in message


def test_a_longer_list_counts_the_operators_that_it_leaves_out(cpu):
    model = Model()
    x = model.input(ramp(2))
    for i in range(200):
        model.output(model.node(f"Unheard{i}", x))
    message = cpu.refusal(model)
    assert "200 unsupported nodes: Unheard0 (1), Unheard1 (1), " in message
    assert f" and {200 - message.count('Unheard')} more kinds. Export the model again" in message


# ---- Bad attributes and values ----

IMAGE, FILTER = ramp(1, 2, 4, 4), ramp(2, 2, 3, 3)
BAD_NODES = [
    ("Softmax", [], {"axis": 4}, "axis 4 is out of range for rank 4"),
    ("Softmax", [], {"axis": 1.0}, 'attribute "axis" must be an integer'),
    ("Transpose", [], {"perm": [0, 1, 1, 2]}, "axis 1 is named twice"),
    ("Transpose", [], {"perm": [1, 0]}, '"perm" has 2 entries, not 4'),
    ("ReduceSum", [[INT64.min]], {}, "out of range"),
    ("ReduceSum", [[0]], {"axes": [1]}, '"axes" is both an input and an attribute'),
    ("Add", [ramp(3)], {}, "shapes 1x2x4x4 and 3 do not broadcast"),
    ("Add", [np.int64(1)], {}, "different types, float32 and int64"),
    ("MatMul", [ramp(3, 4)], {}, "cannot multiply 1x2x4x4 by 3x4"),
    ("Gemm", [ramp(4, 4)], {}, "not a matrix"),
    ("Einsum", [], {"equation": "abc->a"}, "an input of 1x2x4x4 does not fit the equation"),
    ("Einsum", [], {"equation": "abcd->e"}, "the equation is malformed"),
    ("Einsum", [ramp(4)], {"equation": "abcd"}, "no term for input 2"),
    ("Conv", [FILTER], {"strides": [1, 0]}, '"strides" must be a list of positive sizes'),
    ("Conv", [FILTER], {"pads": [1, 1]}, '"pads" has 2 entries, not 4'),
    ("Conv", [FILTER], {"pads": [1] * 4, "auto_pad": "VALID"}, 'both "pads" and "auto_pad"'),
    ("Conv", [FILTER], {"dilations": [2**48, 1]}, "too large"),
    ("Conv", [FILTER], {"dilations": [2, 1]}, "a window of 5 does not fit axis 2"),
    ("Conv", [FILTER], {"group": 2}, "in 2 group(s) does not fit"),
    ("Conv", [FILTER], {"kernel_shape": [2, 2]}, "the kernel's shape does not fit"),
    ("Conv", [FILTER, ramp(3)], {}, "a bias of 3 does not fit 2 channels"),
    ("ConvTranspose", [FILTER], {"strides": [2**47, 2**47]}, "too large"),
    ("MaxPool", [], {"kernel_shape": [1, 1], "pads": [2**48] * 4}, "too large"),
    ("InstanceNormalization", [ramp(3), ramp(2)], {}, "has shape 3, not 2"),
    ("GroupNormalization", [ramp(2), ramp(2)], {"num_groups": 3}, "do not make 3 groups"),
    ("Reshape", [[-1, -1]], {}, "more than one -1"),
    ("Reshape", [[-1, 5]], {}, "cannot reshape 1x2x4x4"),
    ("Reshape", [[2**40, 2**40]], {}, "too large"),
    ("Reshape", [[1] * 12 + [32]], {}, "more than 12 axes"),
    ("Reshape", [[1] * 70000], {}, "not a scalar or a short list"),
    ("Reshape", [f32([32])], {}, "float32, not int32 or int64"),
    ("Squeeze", [[1]], {}, "whose size is not 1"),
    ("Tile", [[1, 1, -1, 1]], {}, "a size is negative"),
    ("Tile", [[1, 1, INT64.max, 1]], {}, "too large"),
    ("Slice", [[0], [1], [0], [0]], {}, "a step is 0"),
    ("Slice", [[0, 0], [1]], {}, "differ in length"),
    ("Split", [[3]], {"axis": 2}, "the parts do not add up to 4"),
    ("Pad", [[INT64.min] * 8], {"mode": "edge"}, "too large"),
    ("Pad", [[0, -2, 0, 0, 0, 1, 0, 0]], {"mode": "reflect"}, "nothing is left of axis 1"),
    ("DepthToSpace", [], {"blocksize": 2}, "2 channels do not fill blocks of 4"),
    ("GatherElements", [np.zeros((1, 3, 1, 1), np.int64)], {}, "do not fit data of 1x2x4x4"),
    ("Resize", [None, f32([1, 1, np.nan, 1])], {}, "is not positive"),
    ("Resize", [None, f32([1, 1, 1e30, 1])], {}, "too large"),
    ("Resize", [], {}, 'either "scales" or "sizes"'),
    ("Dropout", [f32(1), np.bool_(True)], {}, "its ratio is 1, not from 0 up to 1"),
]


def unchecked(model: Model) -> onnx.ModelProto:
    """With no shape inference, which may itself stumble on a bad node."""
    outputs = [helper.make_empty_tensor_value_info(name) for name in model.outputs]
    graph = helper.make_graph(model.nodes, "bad", model.inputs, outputs, model.initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", model.opset)])


@pytest.mark.parametrize(("operator", "operands", "attributes", "message"), BAD_NODES)
def test_a_bad_node_is_named(cpu, operator, operands, attributes, message):
    model = Model()
    model.output(model.node(operator, model.input(IMAGE), *operands, name="bad", **attributes))
    refusal = cpu.refusal(unchecked(model), inputs=model.feeds)
    assert f'node "bad" ({operator}): ' in refusal
    assert message in refusal


# ---- Bad inputs ----


@pytest.mark.parametrize(
    ("pitch", "message"),
    [
        (ramp(1, 9), 'broadcast; "frames" is 8 in input "phone", but 9 in input "pitch"'),
        (ramp(2, 8), 'input "pitch" has shape 2x8, but the model takes [1, frames]'),
        (ramp(8), 'input "pitch" has shape 8, but the model takes [1, frames]'),
        (np.zeros((1, 8)), 'input "pitch" is float64, but the model takes float32'),
    ],
)
def test_inputs_must_match_their_declarations(cpu, pitch, message):
    model = Model()
    phone = model.input(ramp(8), "phone", shape=["frames"])
    model.output(model.node("Add", phone, model.input(pitch.astype(f32), "pitch", [1, "frames"])))
    assert message in cpu.refusal(model, inputs=model.feeds | {"pitch": pitch})


@pytest.mark.parametrize("index", [5, -6])
def test_an_index_out_of_range(cpu, index):
    model = Model()
    model.output(model.node("Gather", ramp(5, 2), model.input([0, index])))
    assert f"index {index} is out of range for an axis of size 5" in cpu.refusal(model)
