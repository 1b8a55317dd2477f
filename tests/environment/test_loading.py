"""Files that bend the standard, but that ONNX Runtime runs with one clear meaning."""

import numpy as np
import onnx
import pytest
from harness import Model, assert_close, made, oracle, serialized
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

f32 = np.float32
X = {"x": f32([1, -2, 3])}


def graph(nodes, constants="", inputs="float[3] x", outputs="float[] y", opsets='"": 17', more=""):
    """In ONNX's text syntax. `more` may hold functions."""
    header = f"<ir_version: 8, opset_import: [{opsets}]>"
    body = f"g ({inputs}) => ({outputs}) <{constants}> {{ {nodes} }}"
    return onnx.parser.parse_model(f"{header} {body} {more}")


def function(text, opsets='"": 17'):
    return f'<domain: "local", opset_import: [{opsets}]> {text}'


def agrees(device, model, inputs=X):
    assert_close(device.run(model, inputs=inputs), oracle(model, inputs))


# ---- Optional inputs ----


def test_every_call_takes_optional_inputs(gpu, play):
    """The gain is read in a branch, and outlasts the wait for the layout."""
    branches = ", ".join(
        f"{name}_branch = {name} () => (float[] t) {{ t = Mul(rows, gain) }}"
        for name in ("then", "else")
    )
    nodes = f"""
        laid = Reshape(rows, layout)
        flat = If(yes) <{branches}>
        shape = Shape(laid)
        y = Reshape(flat, shape)"""
    constants = "float[1] gain = {2}, int64[2] layout = {-1, 8}, bool yes = {1}"
    inputs = "float[k] gain, float[n, 4, h, w] image, int64[2] layout, float[m, 8] rows"
    play(gpu, "optional_inputs", graph(nodes, constants, inputs, "float[] y, float[] gain"))


def test_an_override_of_another_shape_and_of_a_sparse_default(device):
    model = graph(
        "t = Add(x, w) y = Mul(t, v)", "float[1] v = {2}", "float[3] x, float[3] w, float[n] v"
    )
    model.graph.sparse_initializer.append(sparse(f32([5]), np.int64([1]), [3]))
    for given in ({}, {"w": f32([1, 2, 3])}, {"v": f32([4, 5, 6])}):
        agrees(device, model, X | given)


def test_a_default_is_planned_as_a_weight(cpu):
    def launches(more_inputs):
        nodes = "v = Exp(w) t = Mul(x, v) y = Reshape(t, s)"
        constants = "float[3] w = {1, 2, 3}, int64[2] s = {3, 1}"
        return cpu.inspect(graph(nodes, constants, "float[3] x" + more_inputs), inputs=X)

    assert launches(", float[n] w, int64[2] s") == launches("")


@pytest.mark.parametrize(
    "declared",
    [
        helper.make_empty_tensor_value_info("w"),
        helper.make_tensor_value_info("w", TensorProto.STRING, [1]),
        helper.make_tensor_value_info("w", TensorProto.FLOAT, [1] * 13),
        helper.make_tensor_sequence_value_info("w", TensorProto.FLOAT, [1]),
    ],
    ids=["untyped", "string", "many_axes", "sequence"],
)
def test_an_odd_declaration_does_not_spoil_a_default(cpu, declared):
    model = graph(
        "y = Add(x, w)", 'float[1] w = {5}, string[1] s = {"a"}', "float[3] x, string[1] s"
    )
    model.graph.input.extend([declared, declared])
    assert_close(cpu.run(model, inputs=X)["y"], X["x"] + 5)


def test_a_constant_may_be_the_default_of_an_input(cpu):
    nodes = "y = Add(x, w) w = Constant<value_floats = [1.0, 2.0, 3.0]>()"
    model = graph(nodes, inputs="float[3] w, float[3] x")
    agrees(cpu, model)
    agrees(cpu, model, X | {"w": f32([4, 5, 6])})


def test_an_input_of_optional_type_may_be_left_out(cpu):
    given = "given () => (float[] t) { v = OptionalGetElement(w) t = Add(x, v) }"
    absent = "absent () => (float[] t) { t = Neg(x) }"
    nodes = (
        f"has = OptionalHasElement(w) y = If(has) <then_branch = {given}, else_branch = {absent}>"
    )
    model = graph(nodes, inputs="optional(float[3]) w, float[3] x")
    agrees(cpu, model)
    agrees(cpu, model, X | {"w": f32([4, 5, 6])})


# ---- Declarations ----


@pytest.mark.parametrize(
    "model",
    [
        graph("", "float[2] y = {1, 2}", outputs="float16[2] y"),
        graph("", "int64[2] y = {1, 2}", outputs="string[2] y"),
        graph("y = Constant<value = int64[2] {1, 2}>()"),
        graph("y = Constant<value_floats = [1.5, 2.5]>()", outputs="int8[] y"),
        graph("", outputs="int64[3] x"),
        graph("y = Abs(x)", outputs="float[] y, int64[] y"),
        graph("y = Abs(x)", outputs=f"float[{'1, ' * 12} 3] y"),
    ],
    ids=["weight", "string", "constant", "floats", "input", "twice", "many_axes"],
)
def test_an_output_that_is_declared_wrongly(cpu, model):
    agrees(cpu, model)


def test_what_no_node_reads_may_be_odd(cpu):
    model = graph("y = Abs(x)")
    model.graph.value_info.extend(
        [model.graph.input[0], helper.make_tensor_value_info("q", 99, [])]
    )
    model.graph.input[0].ClearField("type")
    model.graph.initializer.append(numpy_helper.from_array(f32([1])))
    model.graph.initializer.add(name="empty", data_type=TensorProto.FLOAT, dims=[0], float_data=[1])
    model.graph.node[0].name = "a\0b"
    agrees(cpu, model)


def test_axes_that_share_a_name_may_differ(device):
    model = graph("y = Concat<axis = 0>(x, z)", inputs="float[n, n] x, float[n, n] z")
    agrees(device, model, {"x": np.ones((0, 3), f32), "z": np.eye(2, 3, dtype=f32)})


def test_names_explain_a_shape_error_after_a_wait(device):
    nodes = "t = Reshape(x, s) y = Add(t, z)"
    model = graph(nodes, inputs="float[n] x, int64[1] s, float[n] z")
    message = device.refusal(model, inputs=X | {"s": np.int64([-1]), "z": f32([1, 2])})
    assert 'do not broadcast; "n" is 3 in input "x", but 2 in input "z"' in message


@pytest.mark.parametrize("shape", [(1,), (1, 1), (2, 3)])
def test_a_declared_scalar_may_have_any_shape(device, shape):
    model = graph("y = Mul(x, s)", inputs="float[3] x, float s")
    agrees(device, model, X | {"s": np.full(shape, 2, f32)})


def test_a_scalar_that_is_none_explains_a_shape_error(cpu):
    model = graph("y = Mul(x, s)", inputs="float[3] x, float s")
    message = cpu.refusal(model, inputs=X | {"s": f32([1, 2])})
    assert 'input "s" has rank 1, but is declared as a scalar' in message


# ---- Opsets ----


@pytest.mark.parametrize(
    "opsets",
    ['"": 11, "": 13', '"": 13, "": 11', '"": 11, "ai.onnx": 13', '"": 0, "": 13', '"other": 1'],
)
def test_the_highest_import_of_a_domain_binds(cpu, opsets):
    """Before opset 13, Softmax would take all four elements together."""
    zeros, softmax = {"x": np.zeros((2, 2), f32)}, "y = Softmax<axis = 0>(x)"
    called = function(f"F (x) => (y) {{ {softmax} }}", opsets)
    for model in (
        graph(softmax, inputs="float[2, 2] x", opsets=opsets),
        graph("y = local.F(x)", inputs="float[2, 2] x", opsets='"local": 1', more=called),
    ):
        assert_close(cpu.run(model, inputs=zeros)["y"], zeros["x"] + 0.5)


# ---- The order of nodes ----


def shuffle(nodes, rng):
    """In place, and within subgraphs too."""
    for attribute in (a for node in nodes for a in node.attribute if a.HasField("g")):
        shuffle(attribute.g.node, rng)
    places = {node.SerializeToString(): rng.random() for node in nodes}
    nodes.sort(key=lambda node: places[node.SerializeToString()])


def nested():
    """Both a branch and the loop around it capture values, and a name is used at two levels."""
    branches = """then_branch = a () => (float[] r) { t = Mul(s, far) r = Sub(t, near) },
                  else_branch = b () => (float[] r) { t = local.F(near) r = Add(t, s) }"""
    body = f"""body (int64 i, bool go, float[3] s) => (bool on, float[3] next) {{
        near = Sin(s) on = Identity(go) first = Less(i, one) next = If(first) <{branches}> }}"""
    nodes = f"""a = Exp(x) far = local.F(a) start = Cos(x)
                last = Loop(three, "", start) <body = {body}> t = Neg(last) y = Add(t, a)"""
    called = function("F (p) => (q) { u = Abs(p) v = Sqrt(u) q = Sub(v, p) }")
    return graph(
        nodes, "int64 one = {1}, int64 three = {3}", opsets='"": 17, "local": 1', more=called
    )


@pytest.mark.parametrize("seed", range(12))
def test_nodes_may_come_in_any_order(cpu, seed):
    model, rng = nested(), np.random.default_rng(seed)
    expected = oracle(model, X)
    shuffle(model.graph.node, rng)
    shuffle(model.functions[0].node, rng)
    assert_close(cpu.run(model, inputs=X), expected)


def test_what_the_float16_converter_writes(device):
    model = graph("t = Relu(x) y = CumSum(t, axis)", "int64 axis = {0}")
    model = convert_float_to_float16(model, keep_io_types=True)
    assert model.graph.node[0].input != ["x"]
    agrees(device, model)


def test_a_long_chain_in_reverse(cpu):
    model = Model()
    x = model.input(X["x"])
    for _ in range(50_001):
        x = model.node("Identity", x)
    y = model.output(model.node("Neg", x))
    model.nodes.reverse()
    assert_close(cpu.run(model)[y], -X["x"])


def test_nodes_are_listed_sorted_and_named_by_their_place_in_the_file(cpu, tmp_path):
    branches = """then_branch = a () => (float[] r) { r = Sin(t) t = Cos(late) },
                  else_branch = b () => (float[] r) { r = Tan(x) }"""
    model = graph(f"y = If(yes) <{branches}> unused = Abs(x) late = Exp(x)", "bool yes = {1}")
    (tmp_path / "model.onnx").write_bytes(serialized(model))
    lines = cpu.execute(made("build/node_fates"), tmp_path / "model.onnx", "3").stdout.splitlines()
    fates = dict(line.split()[::-1] for line in lines)
    inside = ["If_0/then_branch/Cos_1", "If_0/then_branch/Sin_0", "If_0/else_branch/Tan_0"]
    assert list(fates) == ["Exp_2", "If_0", *inside, "Abs_1"]
    assert [name for name in fates if fates[name] == fates["Abs_1"]] == [inside[2], "Abs_1"]
    launches = cpu.inspect(model, "--noFusion=If_0", inputs=X)
    assert len(launches) == 3


# ---- Weights ----


def sparse(values, indices, dims, name="w"):
    parts = numpy_helper.from_array(values, name), numpy_helper.from_array(indices, "indices")
    return helper.make_sparse_tensor(*parts, dims)


def with_sparse(tensor, as_constant=False):
    model = graph("y = Identity(w)")
    model.graph.output[0].ClearField("type")
    if as_constant:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=tensor))
    else:
        model.graph.sparse_initializer.append(tensor)
    return model


@pytest.mark.parametrize("seed", range(8))
def test_sparse_weights(cpu, tmp_path, seed):
    rng = np.random.default_rng(seed)
    dense = rng.integers(0, 3, (3, 2, 4)).astype([f32, np.float16, np.int8][seed % 3])
    positions = rng.permutation(np.flatnonzero(dense))
    indices = np.stack(np.unravel_index(positions, dense.shape), 1) if seed & 1 else positions
    index_type = [np.int64, np.int32, np.int16, np.int8][seed // 2]
    tensor = sparse(dense.ravel()[positions], indices.astype(index_type), dense.shape)
    for name, part in {"v.bin": tensor.values, "i.bin": tensor.indices}.items() if seed & 4 else ():
        (tmp_path / name).write_bytes(part.raw_data)
        onnx.external_data_helper.set_external_data(part, name)
        part.ClearField("raw_data")
    onnx.save(with_sparse(tensor, as_constant=seed & 2), tmp_path / "model.onnx")
    assert_close(cpu.run(tmp_path / "model.onnx", inputs=X)["y"], dense)


@pytest.mark.parametrize(
    ("indices", "dims", "message"),
    [
        ([6], [2, 3], "index 6, which is out of range"),
        ([-1], [2, 3], "index -1, which is out of range"),
        ([[0, 3]], [2, 3], "index 3, which is out of range"),
        ([0], [0], "index 0, which is out of range"),
        ([0], [2**20, 2**20], 'sparse tensor "w" is too large'),
    ],
)
def test_bad_sparse_weights(cpu, indices, dims, message):
    model = with_sparse(sparse(f32([1]), np.int64(indices), dims))
    assert message in cpu.refusal(model, inputs=X)


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ("", "float[1] w = {5}, float[1] w = {SECOND}"),
        ("w = Constant<value_floats = [SECOND]>()", "float[1] w = {5}"),
        ("w = Constant<value_float = 5.0>() w = Constant<value = float {SECOND}>()", ""),
    ],
)
def test_a_weight_may_be_defined_twice_if_alike(cpu, nodes, constants):
    def model(second):
        texts = f"{nodes} y = Add(x, w)", constants
        return graph(*(text.replace("SECOND", second) for text in texts))

    agrees(cpu, model("5.0"))
    assert '"w" is defined twice, with different values' in cpu.refusal(model("6.0"), inputs=X)


def test_the_last_function_of_a_name_counts(cpu):
    both = function("F (a) => (b) { b = Abs(a) }") + function("F (a) => (b) { b = Neg(a) }")
    agrees(cpu, graph("y = local.F(x)", opsets='"": 17, "local": 1', more=both))


def test_an_external_length_of_zero_is_the_size_of_the_tensor(cpu, tmp_path):
    model = graph("y = Add(x, w)")
    entries = {"location": "w.bin", "offset": "4", "length": "0"}
    weight = model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[3])
    weight.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=value)
    (tmp_path / "w.bin").write_bytes(np.arange(6, dtype=f32).tobytes())
    (tmp_path / "model.onnx").write_bytes(serialized(model))
    agrees(cpu, tmp_path / "model.onnx")
