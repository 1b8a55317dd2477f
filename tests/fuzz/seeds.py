"""Writes the inputs that each fuzzer starts from: python -m fuzz.seeds FOLDER."""

import struct
import sys
from pathlib import Path

import numpy as np
import onnx
from cli.test_cli import npy_bytes
from command_line import MATRIX, convolutions, counting_loop
from contrib_models import Contrib
from decoder.test_onnx_mini import full_model
from environment import test_loading
from gpu import test_attention
from harness import Model, serialized
from onnx import numpy_helper
from operators import (
    test_contrib_attention,
    test_contrib_layers,
    test_contrib_quantized,
    test_control,
)
from operators.backend_suite import all_cases, inputs_of
from random_graph import RandomGraph
from runtime.test_engines import VERSION_1, Section, packed, product

from runtime import test_state

LARGEST_SEED, LARGEST_BAKED_INPUT = 4096, 256


def loosened(model: onnx.ModelProto) -> bytes:
    """With no declarations of results, which would hold a mutant to its parent's types."""
    model = onnx.load_from_string(model.SerializeToString())
    del model.graph.value_info[:]
    constants = [a.t for node in model.graph.node for a in node.attribute if a.HasField("t")]
    for tensor in [*constants, *model.graph.initializer]:  # the mutator resizes only raw data
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    for output in model.graph.output:
        output.ClearField("type")
    return model.SerializeToString()


def node_test(case) -> bytes:
    """Shapes, axes and the like become initialisers, since made-up ones would be refused."""
    model, arrays = onnx.load_from_string(case.model.SerializeToString()), inputs_of(case)
    for info in model.graph.input[1:]:
        if info.name in arrays and arrays[info.name].nbytes <= LARGEST_BAKED_INPUT:
            model.graph.initializer.append(numpy_helper.from_array(arrays[info.name], info.name))
            model.graph.input.remove(info)
    return loosened(model)


def fusable_models():
    """Node tests are too plain to interest the passes."""
    for seed, dtype in enumerate([np.float32, np.float16, np.float32, np.int32] * 8):
        model = Model()
        RandomGraph(model, dtype, seed).grow(6)
        yield model
    for spelling in test_attention.SPELLINGS:
        model = test_attention.Attention()
        model.output(spelling.values[0](model))
        yield model
    yield from (convolutions("first", "second"), counting_loop(), product())


def unusual_models():
    unsorted = test_loading.nested()
    test_loading.shuffle(unsorted.graph.node, np.random.default_rng(0))
    yield unsorted
    for indices in (np.int64([1, 4]), np.int8([[0, 1], [1, 1]])):
        tensor = test_loading.sparse(np.float32([5, 7]), indices, [2, 3])
        yield test_loading.with_sparse(tensor, as_constant=indices.ndim == 1)


def contrib_models():
    """Each has nodes of one kind of com.microsoft operator, with random options."""
    modules = test_contrib_attention, test_contrib_layers, test_contrib_quantized
    for case in (case for module in modules for case in module.NODES):
        for seed in range(2):
            model = Contrib(seed)
            case(model)
            yield model.proto()


def grouped_step():
    """Its lengths follow from shapes, so that it can take any number of steps."""
    model, cache = Contrib(), np.zeros((1, 1, 0, 8), np.float32)
    x = model.input(model.noise(1, 1, 32), "x", [1, "new", 32])
    pasts = [model.input(cache, f"past.{kind}", [1, 1, "past", 8]) for kind in (0, 1)]
    past, new = (model.node("Shape", y, start=a, end=a + 1) for y, a in [(pasts[0], 2), (x, 1)])
    total = model.node("Cast", model.node("Add", past, new), to=onnx.TensorProto.INT32)
    inputs = x, None, None, *pasts, model.node("Sub", total, np.int32(1)), total
    y, *caches = model.fused("GroupQueryAttention", *inputs, outputs=3, num_heads=2, kv_num_heads=1)
    model.output(y, *(model.node("Identity", c, name=f"present.{i}") for i, c in enumerate(caches)))
    return model


def stateful_models():
    """The fuzzer holds the KV cache of a file that names one."""
    loops = test_state.running_sum(), test_state.running_sum(window=3)
    yield from (loop.model for loop in loops)
    yield from (serialized(model) for model in (test_state.merged_decoder(), grouped_step()))


def models():
    yield from (node_test(case) for case in all_cases().values())
    yield from (loosened(model.proto()) for model in fusable_models())
    yield from (loosened(x) for x in vars(test_control).values() if isinstance(x, onnx.ModelProto))
    yield loosened(test_control.chain_of_functions(3, 2))
    yield from (loosened(model) for model in [*unusual_models(), *contrib_models()])
    yield from stateful_models()


def engines():
    """Between them, they have every kind of section."""
    model = product().proto()
    weights = model.graph.initializer[0]
    data = weights.raw_data
    onnx.external_data_helper.set_external_data(weights, "w.bin")
    weights.ClearField("raw_data")
    least = [Section(1, data=serialized(model)), Section(2, name=b"w.bin", data=data)]
    extras = [
        *(Section(kind, 1, data=b"mma 12\n") for kind in range(3, 8)),
        Section(8, 1, b"gemm", b"d*"),
        *(Section(kind, name=b"dot") for kind in range(9, 12)),
        Section(12, data=struct.pack("<2q", 3, 16)),
    ]
    for state in Section(15, name=b"past_key_values*", data=b"present*"), Section(16, 1):
        yield packed([state, Section(1, data=test_state.running_sum().model)])
    yield packed(
        [Section(15, 0, b"state", b"stateN"), Section(1, data=test_state.recurrent().model)]
    )
    yield from (packed([extra, *least]) for extra in extras)
    yield from (packed(extras + least), packed(extras), VERSION_1.read_bytes())


def arrays():
    for version, order, descr in [
        (1, "C", "<f4"),
        (2, "F", ">i8"),
        (3, "F", "|b1"),
        (1, "C", "V1"),
    ]:
        yield npy_bytes(np.ones(MATRIX.shape, descr, order), (version, 0))
    yield from (npy_bytes(np.zeros(shape, np.float16)) for shape in [(), (0, 2), (1,) * 12])


def onnx_files():
    yield from (serialized(model) for model in (full_model(), counting_loop(), product()))
    yield serialized(test_control.chain_of_functions(3, 2))


SEEDS = {"onnx_mini": onnx_files, "import": models, "engine": engines, "npy": arrays}


def write_seeds(fuzzer: str, folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    seeds = [seed for seed in SEEDS[fuzzer]() if len(seed) <= LARGEST_SEED]
    paths = [folder / str(number) for number in range(len(seeds))]
    for path, seed in zip(paths, seeds, strict=True):
        path.write_bytes(seed)
    return paths


if __name__ == "__main__":
    for name in SEEDS:
        write_seeds(name, Path(sys.argv[1]) / name)
