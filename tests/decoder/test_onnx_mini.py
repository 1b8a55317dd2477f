"""Checks onnx_mini.h against the onnx package, and on damaged files, under ASan and UBSan."""

import ast
import math
import random
import struct
import subprocess

import numpy as np
import onnx
import pytest
from harness import ROOT
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from toolkit import nvcc

OK, INVALID, MEMORY, FILE = range(4)
WARNINGS = ["-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Werror", f"-I{ROOT}"]
SANITIZERS = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
NUMERIC_TYPES = sorted(set(TensorProto.DataType.keys()) - {"UNDEFINED", "STRING"})
WEIGHTS = {"w.bin": bytes(range(64)), "sub/..v.bin": bytes(range(100, 116))}


@pytest.fixture(scope="module")
def dumper(tmp_path_factory):
    program = tmp_path_factory.mktemp("onnx_dump") / "onnx_dump"
    flags = ["-std=c99", "-DONNX_MINI_BLOCK_SIZE=0", *WARNINGS, *SANITIZERS]
    subprocess.run(["cc", *flags, ROOT / "tests/decoder/onnx_dump.c", "-o", program], check=True)
    return program


@pytest.fixture
def run(dumper, tmp_path):
    """Runs the dumper on a model or its bytes, with WEIGHTS as the external files."""

    def run_dumper(model, mode="dump"):
        data = model if isinstance(model, bytes) else model.SerializeToString()
        files = {"model.onnx": data, **WEIGHTS}
        for name, contents in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(contents)
        command = [dumper, mode, *files]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stderr) == (0, "")
        return ast.literal_eval(done.stdout)

    return run_dumper


# What the dumper should print, worked out with the onnx package.


def names(strings):
    return [string.encode() for string in strings]


def domain(proto):
    return b"" if proto.domain == "ai.onnx" else proto.domain.encode()


def opsets(proto):
    return [part for opset in proto.opset_import for part in (domain(opset), opset.version)]


def axis_position(attributes):
    return next((i for i, attribute in enumerate(attributes) if attribute.name == "axis"), -1)


def expect_tensor(tensor):
    entries = {entry.key: entry.value for entry in tensor.external_data}
    if entries:
        size = math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        data = WEIGHTS[entries["location"]][int(entries.get("offset", 0)) :][:size]
    elif tensor.data_type == TensorProto.STRING:
        data = b""
    else:
        data = numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    return {
        "name": tensor.name.encode(),
        "type": tensor.data_type,
        "type_name": TensorProto.DataType.Name(tensor.data_type).lower().encode(),
        "dims": list(tensor.dims),
        "count": math.prod(tensor.dims),
        "data": data,
        "strings": list(tensor.string_data),
        "location": entries.get("location", "").encode(),
        "is_copy": bool(tensor.int32_data or tensor.int64_data or tensor.uint64_data),
    }


def expect_sparse(sparse):
    return {
        "values": expect_tensor(sparse.values),
        "indices": expect_tensor(sparse.indices),
        "dims": list(sparse.dims),
        "count": math.prod(sparse.dims),
    }


def expect_dim(dim):
    return dim.dim_param.encode() or (max(dim.dim_value, -1) if dim.HasField("dim_value") else -1)


def expect_type(proto):
    kinds = ["unknown", "tensor", "sparse_tensor", "sequence", "optional", "map", "opaque"]
    kind = (proto.WhichOneof("value") or "unknown").removesuffix("_type")
    details = getattr(proto, f"{kind}_type", None)
    expected = {"kind": kinds.index(kind), "element": 0}
    if kind in ("tensor", "sparse_tensor"):
        expected["element"] = details.elem_type
        if details.HasField("shape"):
            expected["dims"] = [expect_dim(dim) for dim in details.shape.dim]
    elif kind in ("sequence", "optional"):
        expected["inner"] = expect_type(details.elem_type)
    elif kind == "map":
        expected |= {"element": details.key_type, "inner": expect_type(details.value_type)}
    return expected


def expect_infos(infos):
    return [{"name": info.name.encode(), "type": expect_type(info.type)} for info in infos]


def expect_attribute(attribute):
    convert = {
        TensorProto: expect_tensor,
        onnx.SparseTensorProto: expect_sparse,
        onnx.GraphProto: expect_graph,
        onnx.TypeProto: expect_type,
    }
    has_value = attribute.type and not attribute.ref_attr_name
    value = helper.get_attribute_value(attribute) if has_value else []
    values = value if isinstance(value, list) else [value]
    values = [convert[type(item)](item) if type(item) in convert else item for item in values]
    return {
        "name": attribute.name.encode(),
        "reference": attribute.ref_attr_name.encode(),
        "kind": attribute.type,
        "count": len(values),
    } | ({"values": values} if values else {})


def expect_signature(proto):
    return {
        "name": proto.name.encode(),
        "domain": domain(proto),
        "overload": proto.overload.encode(),
        "inputs": names(proto.input),
        "outputs": names(proto.output),
    }


def expect_node(node):
    return expect_signature(node) | {
        "op_type": node.op_type.encode(),
        "attributes": [expect_attribute(attribute) for attribute in node.attribute],
        "axis_position": axis_position(node.attribute),
    }


def expect_graph(graph):
    return {
        "name": graph.name.encode(),
        "nodes": [expect_node(node) for node in graph.node],
        "initializers": [expect_tensor(tensor) for tensor in graph.initializer],
        "sparse": [expect_sparse(sparse) for sparse in graph.sparse_initializer],
        "inputs": expect_infos(graph.input),
        "outputs": expect_infos(graph.output),
        "value_infos": expect_infos(graph.value_info),
    }


def expect_function(function):
    return expect_signature(function) | {
        "attribute_names": names(function.attribute),
        "defaults": [expect_attribute(attribute) for attribute in function.attribute_proto],
        "nodes": [expect_node(node) for node in function.node],
        "value_infos": expect_infos(function.value_info),
        "opsets": opsets(function),
        "axis_position": axis_position(function.attribute_proto),
    }


def expect_model(model):
    return {
        "ir_version": model.ir_version,
        "model_version": model.model_version,
        "producer_name": model.producer_name.encode(),
        "producer_version": model.producer_version.encode(),
        "domain": domain(model),
        "opsets": opsets(model),
        "metadata": names(part for e in model.metadata_props for part in (e.key, e.value)),
        "functions": [expect_function(function) for function in model.functions],
        "graph": expect_graph(model.graph),
    }


# Models, and raw protobuf for encodings that the onnx package reads but never writes.


def model_of(**graph_fields):
    return onnx.ModelProto(graph=onnx.GraphProto(**graph_fields))


def with_tensor(**fields):
    defaults = {"name": "w", "data_type": TensorProto.FLOAT, "dims": [2]}
    return model_of(initializer=[TensorProto(**defaults | fields)])


def external(**entries):
    pairs = [onnx.StringStringEntryProto(key=key, value=value) for key, value in entries.items()]
    return {"data_location": TensorProto.EXTERNAL, "external_data": pairs}


def stored(name, **entries):
    return TensorProto(name=name, data_type=TensorProto.INT16, dims=[2], **external(**entries))


def sparse_of(values, indices, dims):
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), dims)


def full_model():
    """Has every kind of attribute and type, and external data in each place that can hold it."""
    floats = helper.make_tensor("floats", TensorProto.FLOAT, [2], [1.5, -2])
    tensors = [
        floats,
        helper.make_tensor("ints", TensorProto.INT64, [1, 2], [-1, 2**40]),
        helper.make_tensor("nibbles", TensorProto.INT4, [3], [-8, 7, 1]),
        TensorProto(name="text", data_type=TensorProto.STRING, dims=[2], string_data=[b"a\0", b""]),
        numpy_helper.from_array(np.float16(3), "scalar"),
        numpy_helper.from_array(np.zeros((2, 0)), "empty"),
        stored("whole", location="w.bin"),
    ]
    flat = sparse_of(stored("flat", location="sub/..v.bin", offset="12"), [1, 4], [2, 3])
    coordinates = sparse_of(floats, [[0, 1], [1, 1]], [2, 3])
    matrix = helper.make_tensor_type_proto(TensorProto.FLOAT, ["batch", 0, None, 7, -3])
    types = [
        matrix,
        helper.make_tensor_type_proto(TensorProto.BOOL, []),
        helper.make_tensor_type_proto(TensorProto.UNDEFINED, None),
        helper.make_sparse_tensor_type_proto(TensorProto.INT8, [4]),
        helper.make_optional_type_proto(helper.make_sequence_type_proto(matrix)),
        helper.make_map_type_proto(TensorProto.STRING, matrix),
        onnx.TypeProto(opaque_type={"name": "handle"}),
        onnx.TypeProto(),
    ]
    infos = [helper.make_value_info(f"v{i}", proto) for i, proto in enumerate(types)]
    inner = onnx.GraphProto(name="inner", initializer=[stored("in", location="w.bin", offset="3")])
    node = helper.make_node(
        "Every", ["x", "", "größe"], ["y"], "all", domain="local", overload="fast",
        alpha=0.1, axis=-1, zero=0, s=b"a\0b", t=stored("t", location="w.bin", length="4"),
        g=inner, sparse=flat, tp=matrix, floats=[1.0, -0.5], ints=[2**62, -(2**63)],
        strings=[b"", b"\xff"], tensors=[floats, floats], graphs=[inner, onnx.GraphProto()],
        sparses=[coordinates], tps=types[1:3],
    )  # fmt: skip
    constant = stored("c", location="sub/..v.bin", offset="1", length="4", checksum="ignored")
    body = helper.make_node("Constant", [], ["b"], domain="ai.onnx", value=constant)
    body.attribute.add(name="axis", ref_attr_name="outer", type=AttributeProto.INT)
    body.attribute.add(name="none", type=AttributeProto.INTS)
    defaults = [
        helper.make_attribute("bias", stored("d", location="w.bin", offset="60")),
        helper.make_attribute("axis", 2),
    ]
    function = helper.make_function(
        "local", "Every", ["a"], ["b"], [body], [helper.make_opsetid("ai.onnx", 18)], ["outer"],
        defaults, overload="fast", value_info=infos[:1],
    )  # fmt: skip
    graph = helper.make_graph([node], "main", infos[:2], infos[2:4], tensors, "doc", infos[4:])
    graph.sparse_initializer.extend([flat, coordinates])
    model = helper.make_model(graph, functions=[function], producer_name="test", model_version=-5)
    model.producer_version, model.domain = "1.0", "org.example"
    model.opset_import.add(domain="local", version=1)
    helper.set_model_props(model, {"labels": "cat\0dog", "blank": ""})
    return model


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload, wire=2):
    return varint(number << 3 | wire) + (varint(len(payload)) if wire == 2 else b"") + payload


def scramble(message, rng):
    """Encodes a message with its fields shuffled, runs cut at random and unknown fields added."""
    groups = [[field(90, b"\xff" * size, wire)] for wire, size in ((1, 8), (2, 3), (5, 4))]
    groups.append([field(2**29 - 1, varint(-1), 0)])
    for descriptor, value in message.ListFields():
        number, is_list = descriptor.number, descriptor.is_repeated
        values = list(value) if is_list else [value]
        if descriptor.message_type:
            parts = [scramble(item, rng) for item in values]
            if not is_list:
                cut = rng.randrange(len(parts[0]))
                parts = [parts[0][:cut], parts[0][cut:]]
            groups.append([field(number, b"".join(part)) for part in parts])
        elif isinstance(values[0], str | bytes):
            values = [item.encode() if isinstance(item, str) else item for item in values]
            groups.append([field(number, item) for item in [b"stale"] * (not is_list) + values])
        else:
            wire, encode = (
                (5, struct.Struct("<f").pack) if isinstance(values[0], float) else (0, varint)
            )
            items = [encode(item) for item in [1] * (not is_list) + values]
            cut = rng.randint(0, len(items)) if is_list else len(items)
            packed = [field(number, b"".join(items[cut:]))] if is_list else []
            groups.append([field(number, item, wire) for item in items[:cut]] + packed)
    turns = [group for group in groups for _ in group]
    rng.shuffle(turns)
    return [group.pop(0) for group in turns]


def without_copy_flags(dump):
    if isinstance(dump, dict):
        return {key: without_copy_flags(item) for key, item in dump.items() if key != "is_copy"}
    return [without_copy_flags(item) for item in dump] if isinstance(dump, list) else dump


def nested_sequences(depth):
    proto = b""
    for _ in range(depth):
        proto = field(4, field(1, proto))
    return field(7, field(11, field(2, proto)))


def test_full_model_matches_onnx_and_asks_for_each_file_once(run):
    dump = run(full_model())
    assert dump["model"] == expect_model(full_model())
    assert dump["requests"] == [1, 1]


@pytest.mark.parametrize("name", NUMERIC_TYPES)
def test_typed_and_raw_data_give_the_same_bytes(run, name):
    code = TensorProto.DataType.Value(name)
    dtype = helper.tensor_dtype_to_np_dtype(code)
    tensors = []
    for count in (0, 1, 2, 3, 4, 7):
        values = np.array([1, -2, 0, 100, -1, 3, 2][:count])
        array = (abs(values) + 1 if name == "FLOAT8E8M0" else values).astype(dtype)
        tensors += [helper.make_tensor("t", code, [count], array), numpy_helper.from_array(array)]
    model = model_of(initializer=tensors)
    dump = run(model)["model"]
    assert dump == expect_model(model)
    data = [tensor["data"] for tensor in dump["graph"]["initializers"]]
    assert data[::2] == data[1::2]


@pytest.mark.parametrize("seed", range(8))
def test_any_encoding_of_a_model_decodes_alike(run, seed):
    data = b"".join(scramble(full_model(), random.Random(seed)))
    assert onnx.load_from_string(data).graph.node[0].input == ["x", "", "größe"]
    assert without_copy_flags(run(data)["model"]) == without_copy_flags(expect_model(full_model()))


def test_unpacked_doubles_are_joined(run):
    first, second = struct.pack("<d", 1.5), struct.pack("<d", -2)
    header = TensorProto(data_type=TensorProto.DOUBLE, dims=[2]).SerializeToString()
    dump = run(field(7, field(5, header + field(10, first, 1) + field(10, second, 1))))
    assert dump["model"]["graph"]["initializers"][0]["data"] == first + second


def test_the_last_alternative_of_a_oneof_wins(run):
    number, symbol = field(1, varint(3), 0), field(2, b"n")
    shape = field(1, number + symbol) + field(1, symbol + number)
    data = field(7, field(11, field(2, field(4, b"") + field(1, field(2, shape)))))
    dump = run(data)["model"]
    assert dump == expect_model(onnx.load_from_string(data))
    assert dump["graph"]["inputs"][0]["type"]["dims"] == [b"n", 3]


def test_attribute_kinds_are_inferred_in_old_files(run):
    model = full_model()
    for attribute in model.graph.node[0].attribute:
        attribute.ClearField("type")
    assert run(model)["model"] == expect_model(full_model())


def test_attributes_without_a_value_are_zero(run):
    kinds = ["UNDEFINED", "FLOAT", "INT", "STRING", "GRAPH", "TYPE_PROTO", "FLOATS"]
    model = model_of(node=[{"attribute": [{"type": kind} for kind in kinds]}])
    assert run(model)["model"] == expect_model(model)


def test_an_empty_sparse_tensor_needs_no_indices(run):
    values = numpy_helper.from_array(np.zeros(0, np.float32), "zeros")
    dump = run(model_of(sparse_initializer=[{"values": values, "dims": [3]}]))
    indices = numpy_helper.from_array(np.zeros(0, np.int64))
    assert dump["model"]["graph"]["sparse"][0]["indices"] == expect_tensor(indices)


def test_nesting_within_the_limit_is_accepted(run):
    data = nested_sequences(47)
    assert run(data)["model"] == expect_model(onnx.load_from_string(data))


def test_memory_grows_with_the_graph_and_not_with_the_weights(run):
    def allocated(nodes, floats):
        weights = helper.make_tensor("w", TensorProto.FLOAT, [floats], [0] * floats)
        return run(model_of(node=[{"input": ["x"]}] * nodes, initializer=[weights]))["allocated"]

    base = allocated(100, 1)
    assert allocated(100, 10000) == base
    assert allocated(400, 1) < 4 * base


PAIR = helper.make_tensor("s", TensorProto.FLOAT, [2], [1, 2])
BAD_SPARSE = 'tensor "s" at byte 4 needs [n] sparse values and [n] or [n, 1] signed indices'
HTML = "the file is an HTML or XML page, not a model: download the raw file"
W = 'tensor "w" at byte 4'
REJECTED = [
    (b"", "the file is empty"),
    (
        b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
        'the file is a Git LFS pointer, not a model: run "git lfs pull"',
    ),
    (b"<html>", HTML),
    (b"\xef\xbb\xbf\r\n <!DOCTYPE html>", HTML),
    (
        b"PK\3\4\0\0",
        "the file is a ZIP archive or a PyTorch checkpoint, not a model: unpack or export it",
    ),
    (onnx.ModelProto(ir_version=9), "the file has no graph: it is not an ONNX model"),
    (PAIR, "the file has no graph: it is not an ONNX model"),
    (field(7, b"12345")[:-2], "truncated or damaged: the value at byte 2 has 3 of its 5 bytes"),
    (
        field(7, field(5, field(2, varint(1), 0) + field(4, b"123456"))),
        "truncated or damaged: the value at byte 12 has 2 of its 4 bytes",
    ),
    (field(1, b"\x80" * 10 + b"\1", 0), "damaged: the number at byte 1 is too long"),
    (field(7, b"\0\0"), "damaged, or not ONNX: no field can start as byte 2 does"),
    (field(7, field(1, b"", 3)), "damaged, or not ONNX: no field can start as byte 2 does"),
    (field(7, b"\1", 0), "damaged, or not ONNX: field 7 at byte 0 has wire type 0, not 2"),
    (nested_sequences(200), "the message at byte 300 is nested more than 100 deep"),
    (model_of(input=[{"name": "a\0b"}]), "the name at byte 6 contains a NUL"),
    (with_tensor(data_type=0), f"{W} has unknown element type 0"),
    (with_tensor(data_type=29), f"{W} has unknown element type 29"),
    (
        with_tensor(name="w" * 999, data_type=-1),
        f'tensor "{"w" * 120}" at byte 6 has unknown element type -1',
    ),
    (with_tensor(dims=[2, -1]), f"{W} has an impossible shape: dim 1 is -1"),
    (with_tensor(dims=[0, 2**32, 2**32]), f"{W} has an impossible shape: dim 2 is {2**32}"),
    (with_tensor(raw_data=bytes(7)), f"{W} has 7 bytes, but its 2 float elements need 8"),
    (with_tensor(float_data=[1, 2, 3]), f"{W} has 3 values, but its 2 float elements need 2"),
    (with_tensor(dims=[2**50]), f"{W} has 0 values, but its {2**50} float elements need {2**50}"),
    (
        with_tensor(data_type=TensorProto.STRING),
        f"{W} has 0 values, but its 2 string elements need 2",
    ),
    (model_of(sparse_initializer=[sparse_of(PAIR, [1], [4])]), BAD_SPARSE),
    (model_of(sparse_initializer=[sparse_of(PAIR, [1.0, 2.0], [4])]), BAD_SPARSE),
    (model_of(sparse_initializer=[sparse_of(PAIR, [[0, 1], [0, 2]], [4])]), BAD_SPARSE),
    (
        field(
            7,
            field(
                1,
                field(3, b"n") + field(4, b"Op") + field(5, field(1, b"a") + field(20, b"\x0f", 0)),
            ),
        ),
        'attribute "a" at byte 13 has unknown kind 15 (in Op node "n")',
    ),
    (with_tensor(**external(offset="0")), f"{W} has no location"),
    (
        with_tensor(**external(location="w.bin", length="4")),
        'tensor "w" has external length 4, but needs 8 bytes',
    ),
    *(
        (
            with_tensor(**external(location="w.bin", offset=offset)),
            f'tensor "w" needs 8 bytes at offset {offset}, but "w.bin" has 64',
        )
        for offset in ("57", "9" * 19)
    ),
    *(
        (
            with_tensor(**external(location="w.bin", **{key: text})),
            f'tensor "w" has external {key} "{text}", not a byte count',
        )
        for key, text in [
            ("offset", "-1"),
            ("offset", str(2**64)),
            ("length", ""),
            ("length", "8x"),
        ]
    ),
]


@pytest.mark.parametrize(("model", "message"), REJECTED, ids=[case[1][:60] for case in REJECTED])
def test_a_bad_file_is_rejected_with_its_cause(run, model, message):
    dump = run(model)
    assert (dump["result"], dump["message"].decode()) == (INVALID, message)


@pytest.mark.parametrize(
    ("location", "fault"),
    [
        *((path, "is an absolute path") for path in ("/w.bin", "\\w.bin", "C:w.bin")),
        *((path, 'has a ".." part') for path in ("..", "../w.bin", "sub//../w.bin", "sub\\..\\w")),
        ("w.bin\0.txt", "contains a NUL"),
    ],
)
def test_an_unsafe_location_is_rejected_before_any_file_is_read(run, location, fault):
    tensors = [stored("a", location="w.bin"), stored("b", location=location)]
    dump = run(model_of(initializer=[*tensors, tensors[0]]))
    shown = location.partition("\0")[0]
    assert dump["message"].decode() == f'tensor "b" is stored in "{shown}", which {fault}'
    assert (dump["result"], dump["requests"]) == (INVALID, [0, 0])


def test_a_missing_file_has_its_own_result(run):
    dump = run(with_tensor(**external(location="gone.bin")))
    assert dump["result"] == FILE
    assert dump["message"] == b'cannot read "gone.bin", which holds tensor "w"'


def test_damage_in_one_part_of_a_split_message_stops_the_merge(run):
    dump = run(field(7, field(2, b"a long name for the graph")) + field(7, b"\0") + field(7, b""))
    assert dump["message"] == b"damaged, or not ONNX: no field can start as byte 31 does"


def test_truncations_and_mutants_neither_crash_nor_leak(run):
    model = full_model()
    dump = run(model, "fuzz")
    # A cut between two top-level fields, after the graph, leaves a valid model.
    valid = len(model.opset_import) + len(model.metadata_props) + len(model.functions)
    assert dump["truncations"] == [valid, model.ByteSize() - valid, 0, 0]
    assert dump["mutants"][MEMORY] == 0
    assert min(dump["mutants"][result] for result in (OK, INVALID, FILE)) > 10


@pytest.mark.parametrize("is_scrambled", [False, True])
def test_each_failed_allocation_is_reported_and_leaks_nothing(run, is_scrambled):
    model = b"".join(scramble(full_model(), random.Random(0))) if is_scrambled else full_model()
    *failures, success = run(model, "starve")["runs"]
    assert len(failures) > 100
    assert {(each["result"], each["message"][:13]) for each in failures} == {
        (MEMORY, b"out of memory")
    }
    assert success["result"] == OK


USER_PROGRAM = r"""
#include "onnx_mini.h"
#define ONNX_MINI_IMPLEMENTATION
#include "onnx_mini.h"
#include "onnx_mini.h"
#include <assert.h>

static const unsigned char bytes[] = {BYTES};

static const void *get_file(void *user, const char *location, size_t *size) {
    *size = location[0] ? 4 : 0;
    return user;
}

int main(void) {
    onnx_options zeroed = {NULL, NULL, NULL};
    onnx_model *model;
    onnx_error error;
    char weights[4] = "";
    assert(onnx_parse(NULL, 0, NULL, &model, NULL) == ONNX_ERROR_INVALID && !model);
    assert(onnx_parse(bytes, sizeof bytes, &zeroed, &model, NULL) == ONNX_OK);
    assert(model->graph.node_count == 2000 && !strcmp(model->graph.nodes[1999].name, "1999"));
    assert(onnx_load_external(model, get_file, NULL, NULL) == ONNX_ERROR_FILE);
    assert(!model->graph.initializers[0].data);
    assert(onnx_load_external(model, get_file, weights, &error) == ONNX_OK && !error.message[0]);
    assert(model->graph.initializers[0].data == weights);
    assert(!strcmp(onnx_element_name(-1), "undefined") && onnx_element_bits(29) == 0);
    onnx_free(model);
    return 0;
}
"""


@pytest.mark.parametrize(
    "compiler",
    [
        ["cc", "-std=c99", "-Wconversion", *WARNINGS, *SANITIZERS],
        ["c++", "-std=c++11", "-xc++", *WARNINGS],
    ],
    ids=["c", "c++"],
)
def test_a_program_with_default_options_runs_and_exports_only_the_api(tmp_path, compiler):
    nodes = [{"name": str(i)} for i in range(2000)]  # enough to fill several memory blocks
    data = model_of(node=nodes, initializer=[stored("w", location="w.bin")]).SerializeToString()
    source, program = tmp_path / "user.c", tmp_path / "user"
    source.write_text(USER_PROGRAM.replace("BYTES", ",".join(map(str, data))))
    subprocess.run([*compiler, source, "-o", program], check=True)
    assert subprocess.run([program], check=False).returncode == 0
    symbols = subprocess.check_output(["nm", "-g", program], text=True).split()
    api = [
        "parse",
        "load_external",
        "free",
        "find_attribute",
        "find_default",
        "element_name",
        "element_bits",
    ]
    assert {name for name in symbols if "onnx" in name} == {f"onnx_{name}" for name in api}


def test_nvcc_has_no_warnings(tmp_path):
    flags = ["-x", "cu", "-Werror", "all-warnings", "-DONNX_MINI_IMPLEMENTATION", "-c"]
    command = [nvcc(), *flags, ROOT / "onnx_mini.h", "-o", tmp_path / "onnx_mini.o"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
