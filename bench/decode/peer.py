"""The same decoder in PyTorch, with a cache of fixed size: the rival, and the judge of logits."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from . import EPSILON, Decoder, Lengths
from .timing import median_ms
from .weights import EMBEDDING, HEAD, LAST_NORM, Weights, layer_shapes

Tensors = dict[str, Tensor]


def norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPSILON)).type_as(x) * weight


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def attention(qkv: Tensor, shared: Tensors, keys: Tensor, values: Tensor) -> Tensor:
    """With no batch: `qkv` has a row for each token, and a cache is heads by places by width."""
    positions, (key_heads, room, width) = shared["positions"], keys.shape
    heads = qkv.unflatten(-1, (-1, width)).transpose(0, 1)
    turned = rotated(heads[:-key_heads], shared["cos"][positions], shared["sin"][positions])
    keys[:, positions], values[:, positions] = turned[-key_heads:], heads[-key_heads:]
    queries = turned[:-key_heads].unflatten(0, (key_heads, -1))
    scores = (queries @ keys[:, None].transpose(-1, -2)).float() * width**-0.5
    is_ahead = torch.arange(room, device=qkv.device) > positions[:, None]
    shares = scores.masked_fill(is_ahead, -torch.inf).softmax(-1).type_as(qkv)
    return (shares @ values[:, None]).flatten(0, 1).transpose(0, 1).flatten(1)


def layer(x: Tensor, own: Tensors, shared: Tensors, keys: Tensor, values: Tensor) -> Tensor:
    def product(x: Tensor, name: str) -> Tensor:
        result = linear(x, own[f"{name}_proj.weight"].type_as(x))
        return result + own[f"{name}_proj.bias"] if f"{name}_proj.bias" in own else result

    qkv = product(norm(x, own["input_layernorm.weight"]), "self_attn.qkv")
    x = x + product(attention(qkv, shared, keys, values), "self_attn.o")
    normed = norm(x, own["post_attention_layernorm.weight"])
    return x + product(silu(product(normed, "mlp.gate")) * product(normed, "mlp.up"), "mlp.down")


def head(x: Tensor, last_norm: Tensor, weight: Tensor) -> Tensor:
    return linear(norm(x, last_norm), weight.type_as(x))


def choice(x: Tensor, last_norm: Tensor, weight: Tensor) -> Tensor:
    return head(x[-1:], last_norm, weight).argmax(-1)


class Peer:
    def __init__(self, weights: Weights, place: str) -> None:
        def load(name: str) -> Tensor:
            tensor = torch.from_numpy(weights.read(name)).to(place)
            return tensor.T.contiguous() if name.endswith(("proj.weight", HEAD)) else tensor

        self.decoder: Decoder = weights.decoder
        self.place, self.embedding = place, load(EMBEDDING)
        self.last = load(LAST_NORM), load(HEAD)
        self.tables = {name: load(f"{name}_cache") for name in ("cos", "sin")}
        unpacked = tuple(f"self_attn.{part}_" for part in "qkv")
        names = [name for name in layer_shapes(self.decoder) if not name.startswith(unpacked)]
        self.layers = [
            {name: load(f"model.layers.{at}.{name}") for name in names}
            for at in range(self.decoder.layers)
        ]

    def caches(self, room: int, dtype: torch.dtype) -> list[list[Tensor]]:
        shape = self.decoder.key_heads, room, self.decoder.head_width
        return [
            [torch.zeros(shape, dtype=dtype, device=self.place) for _ in "kv"] for _ in self.layers
        ]

    def hidden(
        self, tokens: Tensor, positions: Tensor, caches: list[list[Tensor]], work: Callable = layer
    ) -> Tensor:
        x, shared = (
            self.embedding[tokens].type_as(caches[0][0]),
            self.tables | {"positions": positions},
        )
        for own, cache in zip(self.layers, caches, strict=True):
            x = work(x, own, shared, *cache)
        return x

    def exact_logits(self, tokens: Tensor) -> Tensor:
        """Of one whole sequence, in float32."""
        positions = torch.arange(len(tokens), device=self.place)
        return head(
            self.hidden(tokens, positions, self.caches(len(tokens), torch.float32)), *self.last
        )

    def token_ms(self, lengths: Lengths) -> float:
        """One compiled layer serves them all, since compiling a whole model takes minutes."""
        caches = self.caches(lengths.prompt + lengths.generated, torch.float16)
        places = torch.arange(lengths.prompt, device=self.place)
        token, position = (torch.zeros(1, dtype=torch.long, device=self.place) for _ in range(2))
        options = {"coordinate_descent_tuning": True}
        fast_layer, fast_choice = (
            torch.compile(function, fullgraph=True, dynamic=False, options=options)
            for function in (layer, choice)
        )

        def step() -> None:
            token.copy_(fast_choice(self.hidden(token, position, caches, fast_layer), *self.last))
            position.add_(1)

        def start() -> None:
            prompt = places % self.decoder.vocabulary
            token.copy_(choice(self.hidden(prompt, places, caches), *self.last))
            position.fill_(lengths.prompt)

        replay = step if self.place == "cpu" else captured(step)
        steps = range(lengths.generated)
        return median_ms(start, lambda: [replay() for _ in steps]) / len(steps)


def captured(step: Callable[[], None]) -> Callable[[], None]:
    for _ in range(2):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay
