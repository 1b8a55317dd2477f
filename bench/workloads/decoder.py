"""One step of GPT-2 small: a token and a key-value cache in, logits and the longer cache out."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .gpt import GPT2, GPT2_CONFIGS
from .layers import merge_heads, split_heads

CONFIG = GPT2_CONFIGS["full"]
HEAD_WIDTH = CONFIG.width // CONFIG.heads


class Step(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gpt = GPT2(CONFIG)

    def forward(self, token: Tensor, position: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        x, present = self.gpt.tokens(token) + self.gpt.positions(position), []
        for block, keys, values in zip(self.gpt.blocks, past[::2], past[1::2], strict=True):
            projected = block.qkv(block.norm1(x)).split(CONFIG.width, 2)
            q, k, v = (split_heads(part, CONFIG.heads, HEAD_WIDTH) for part in projected)
            present += [torch.cat([keys, k], 2), torch.cat([values, v], 2)]
            attended = F.scaled_dot_product_attention(q, *present[-2:])
            x = x + block.out(merge_heads(attended, CONFIG.width))
            x = x + block.reduce(F.gelu(block.expand(block.norm2(x)), approximate="tanh"))
        return F.linear(self.gpt.norm(x), self.gpt.tokens.weight), *present


def write_decoder(folder: Path) -> Path:
    torch.manual_seed(0)
    cache = {
        f"past.{i}": torch.zeros(1, CONFIG.heads, 5, HEAD_WIDTH) for i in range(2 * CONFIG.layers)
    }
    inputs = {name: torch.zeros(1, 1, dtype=torch.long) for name in ("token", "position")} | cache
    torch.onnx.export(
        Step().eval(),
        tuple(inputs.values()),
        folder / "model.onnx",
        input_names=list(inputs),
        dynamic_axes={name: {2: "past"} for name in cache},
        opset_version=17,
        dynamo=False,
    )
    return folder / "model.onnx"
