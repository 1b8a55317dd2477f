"""Writes the skeleton of transformers' export: `python -m bench.decode.export NAME FILE`.

The graph does not depend on the sizes of the weights, so a narrow model is traced. Its weights are
left with only their names.
"""

import io
import sys
import warnings
from pathlib import Path

import onnx
import torch
import transformers
from onnx import numpy_helper

from ..zoo.core import OPSET, Adapter, step_with_past
from . import DECODERS, EPSILON, MOST_POSITIONS, ROTARY_BASE, Decoder
from .weights import WIDE

MARK = 2**-12


def narrow_model(decoder: Decoder) -> torch.nn.Module:
    kind = transformers.Qwen2Config if decoder.has_bias else transformers.LlamaConfig
    config = kind(
        num_hidden_layers=decoder.layers,
        num_attention_heads=decoder.heads,
        num_key_value_heads=decoder.key_heads,
        head_dim=decoder.head_width,
        hidden_size=2 * decoder.heads,
        intermediate_size=8,
        vocab_size=8,
        tie_word_embeddings=False,
        rms_norm_eps=EPSILON,
        rope_theta=ROTARY_BASE,
        max_position_embeddings=MOST_POSITIONS,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)


def traced(model: torch.nn.Module, decoder: Decoder) -> onnx.ModelProto:
    """With the names that optimum gives to tensors and axes."""
    batch, new, past = "batch_size", "sequence_length", "past_sequence_length"
    tokens = {0: batch, 1: new}
    inputs = {"input_ids": tokens, "attention_mask": {0: batch, 1: f"{past} + {new}"}}
    inputs["position_ids"] = tokens
    inputs |= {name: {0: batch, 2: past} for name in decoder.caches("past_key_values")}
    outputs = {"logits": tokens}
    outputs |= {name: {0: batch, 2: f"{past} + {new}"} for name in decoder.caches("present")}
    example = [torch.ones(2, length, dtype=torch.long) for length in (5, 12, 5)]
    example[1][0, 0] = 0  # or the mask might be left out
    cache = torch.zeros(2, decoder.key_heads, 7, decoder.head_width, dtype=torch.float16)
    example += [cache.clone() for _ in range(2 * decoder.layers)]
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Adapter(model, step_with_past).eval(),
            tuple(example),
            file,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=inputs | outputs,
            opset_version=OPSET,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def skeleton(decoder: Decoder) -> onnx.ModelProto:
    """The exporter renames the weights that it transposes, so each is known by its value."""
    model = narrow_model(decoder).requires_grad_(False)
    marked = {(at + 1) * MARK: pair for at, pair in enumerate(model.named_parameters())}
    for mark, (_, parameter) in marked.items():
        parameter.fill_(mark)
    proto, names = traced(model, decoder), {}
    for tensor in proto.graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.min() == values.max() and float(values.min()) in marked:
            name, _ = marked[float(values.min())]
            names[tensor.name] = name + WIDE * (tensor.data_type == tensor.FLOAT)
            tensor.CopyFrom(onnx.TensorProto(name=names[tensor.name]))
    for node in proto.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    return proto


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(skeleton(DECODERS[sys.argv[1]]).SerializeToString())
