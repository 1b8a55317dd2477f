"""A decoder with GroupQueryAttention, node for node as onnxruntime-genai's builder writes it."""

from typing import Any

import onnx
from onnx import TensorProto, helper

from . import EPSILON
from .packed import BITS, BLOCK, CODES, SCALES
from .weights import EMBEDDING, HEAD, LAST_NORM, Weights

CONTRIB = "com.microsoft"


class Builder:
    """A node's first output has its name."""

    def __init__(self, weights: Weights) -> None:
        decoder = self.decoder = weights.decoder
        self.shapes = weights.shapes
        self.nodes: list[onnx.NodeProto] = []
        self.lengths = self.mask_lengths()
        self.residual = self.embedding()
        x = ""
        for layer in range(decoder.layers):
            scope, own = f"/layers.{layer}", f"model.layers.{layer}"
            x = self.norm(f"{scope}/input_layernorm", x, f"{own}.input_layernorm.weight")
            x = self.attention(f"{scope}/attn", x, f"{own}.self_attn", layer)
            x = self.norm(f"{scope}/post_layernorm", x, f"{own}.post_attention_layernorm.weight")
            x = self.gated(f"{scope}/mlp", x, f"{own}.mlp")
        x = self.norm("/final_norm", x, LAST_NORM, is_last=True)
        self.weighted("/lm_head", x, HEAD)
        self.nodes[-1].output[0] = "logits"

    def node(self, operator: str, scope: str, inputs: list[str], *more: str, **options: Any) -> str:
        name = f"{scope}/{operator}"
        self.nodes.append(helper.make_node(operator, inputs, [name, *more], name, **options))
        return name

    def embedding(self) -> str:
        scope = "/embed"
        if not self.decoder.is_tied:
            return self.node("Gather", scope, [EMBEDDING, "input_ids"])
        if HEAD in self.shapes:
            table = self.node("Transpose", scope, [HEAD], perm=[1, 0])
            return self.node("Gather", scope, [table, "input_ids"])
        rows = helper.make_tensor("", TensorProto.INT64, [2], [self.decoder.vocabulary, -1])
        shape = self.node("Constant", scope, [], value=rows)
        inputs = [self.node("Reshape", scope, [HEAD + CODES, shape]), "input_ids", HEAD + SCALES]
        options = {"bits": BITS, "block_size": BLOCK, "gather_axis": 0, "quantize_axis": 1}
        return self.node("GatherBlockQuantized", scope, inputs, domain=CONTRIB, **options)

    def weighted(self, scope: str, x: str, weight: str) -> str:
        if weight in self.shapes:
            return self.node("MatMul", scope, [x, weight])
        outputs, blocks = self.shapes[weight + SCALES]
        options = {"bits": BITS, "block_size": BLOCK, "K": blocks * BLOCK, "N": outputs}
        inputs = [x, weight + CODES, weight + SCALES]
        return self.node("MatMulNBits", scope, inputs, domain=CONTRIB, **options)

    def mask_lengths(self) -> list[str]:
        def one(scope: str, shape: list[int]) -> str:
            value = helper.make_tensor("", TensorProto.INT64, shape, [1])
            return self.node("Constant", scope, [], value=value)

        ones = one("/ones", [1])
        counts = self.node("ReduceSum", "/mask", ["attention_mask", ones], keepdims=0)
        last = self.node("Sub", "/mask", [counts, ones])
        shape = self.node("Shape", "/mask", ["attention_mask"])
        total = self.node("Gather", "/mask", [shape, one("/one", [])], axis=0)
        return [self.node("Cast", x, [x], to=TensorProto.INT32) for x in (last, total)]

    def norm(self, scope: str, x: str, weight: str, is_last: bool = False) -> str:
        """Of the residual, to which `x` is added first if there is one."""
        if not x:
            options = {"epsilon": EPSILON, "axis": -1, "stash_type": 1}
            return self.node(
                "SimplifiedLayerNormalization", scope, [self.residual, weight], **options
            )
        inputs, self.residual = [self.residual, x, weight], f"{scope}/sum"
        more = [] if is_last else ["", "", self.residual]
        operator = "SkipSimplifiedLayerNormalization"
        return self.node(operator, scope, inputs, *more, domain=CONTRIB, epsilon=EPSILON)

    def product(self, scope: str, x: str, own: str, part: str) -> str:
        return self.weighted(f"{scope}/{part}_proj", x, f"{own}.{part}_proj.weight")

    def attention(self, scope: str, x: str, own: str, layer: int) -> str:
        x = self.product(scope, x, own, "qkv")
        if self.decoder.has_bias:
            x = self.node("Add", f"{scope}/qkv_proj", [x, f"{own}.qkv_proj.bias"])
        past, present = (
            self.decoder.caches(prefix)[2 * layer : 2 * layer + 2]
            for prefix in ("past_key_values", "present")
        )
        x = self.node(
            "GroupQueryAttention",
            scope,
            [x, "", "", *past, *self.lengths, "cos_cache", "sin_cache", "", "", ""],
            *present,
            domain=CONTRIB,
            num_heads=self.decoder.heads,
            kv_num_heads=self.decoder.key_heads,
            scale=self.decoder.head_width**-0.5,
            local_window_size=-1,
            softcap=0.0,
            do_rotary=1,
            rotary_interleaved=0,
        )
        return self.product(scope, x, own, "o")

    def gated(self, scope: str, x: str, own: str) -> str:
        gate, up = (self.product(scope, x, own, part) for part in ("gate", "up"))
        act = f"{scope}/act_fn"
        gate = self.node("Mul", act, [gate, self.node("Sigmoid", act, [gate])])
        return self.product(scope, self.node("Mul", scope, [gate, up]), own, "down")


def grouped_model(weights: Weights) -> onnx.ModelProto:
    def declared(name: str, element: int, *shape: int | str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, element, ["batch_size", *shape])

    def caches(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        shape = decoder.key_heads, length, "kv_cache_dim"
        return [declared(name, TensorProto.FLOAT16, *shape) for name in decoder.caches(prefix)]

    decoder, new, total = weights.decoder, "sequence_length", "total_sequence_length"
    nodes = Builder(weights).nodes
    inputs = [
        declared("input_ids", TensorProto.INT64, new),
        declared("attention_mask", TensorProto.INT64, total),
        *caches("past_key_values", "past_sequence_length"),
    ]
    logits = declared("logits", TensorProto.FLOAT16, new, decoder.vocabulary)
    read = {name for node in nodes for name in node.input}
    tensors = [weights.declared(name) for name in weights.shapes if name in read]
    graph = helper.make_graph(nodes, "main", inputs, [logits, *caches("present", total)], tensors)
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid(CONTRIB, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
