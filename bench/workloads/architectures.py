"""Architectures from transformers and timm, as those libraries write and initialise them.

The tiny size has the full widths and tokens, but two layers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .core import Inputs, Size, Workload, integers, normal, picture

Make = Callable[[Size], nn.Module]
Options = dict[str, Any]
VOCABULARY = 30_000


class FirstOutput(nn.Module):
    """Gives a model of transformers positional inputs, and one tensor as its output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs)[0]


def from_transformers(kind: str, layers: int, auto: str = "AutoModel", **options: Any) -> Make:
    def make(size: Size) -> nn.Module:
        import transformers

        depth = layers if size == "full" else 2
        config = transformers.AutoConfig.for_model(
            kind, num_hidden_layers=depth, use_cache=False, **options
        )
        model = getattr(transformers, auto).from_config(config)
        return FirstOutput(model.encoder if kind == "whisper" else model)

    return make


def from_timm(name: str, **tiny: Any) -> Make:
    def make(size: Size) -> nn.Module:
        import timm

        return timm.create_model(name, **(tiny if size == "tiny" else {}))

    return make


class VolumeUNet(nn.Module):
    """As in nnU-Net, which neither library has."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        widths = (32, 64, 128, 256, 320) if size == "full" else (32, 64)
        pairs = list(zip((1, *widths), widths, strict=False))
        self.down = nn.ModuleList(self.stage(a, b, 1 if a == 1 else 2) for a, b in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in pairs[:0:-1])
        self.join = nn.ModuleList(self.stage(2 * a, a, 1) for a, _ in pairs[:0:-1])
        self.head = nn.Conv3d(widths[0], 3, 1)

    @staticmethod
    def stage(inputs: int, width: int, stride: int) -> nn.Module:
        layers: list[nn.Module] = []
        for convolution in nn.Conv3d(inputs, width, 3, stride, 1), nn.Conv3d(width, width, 3, 1, 1):
            layers += convolution, nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU()
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        for up, join, skip in zip(self.up, self.join, skips[-2::-1], strict=True):
            x = join(torch.cat((up(x), skip), 1))
        return self.head(x)


def build(make: Make, size: Size) -> nn.Module:
    """Libraries start biases and some tables at 0, and scales at 1, which could be folded away."""
    device = torch.empty(0).device
    with torch.device("cpu"):
        torch.manual_seed(0)
        model = make(size).eval().requires_grad_(False)
        for parameter in model.parameters():
            if parameter.min() == parameter.max():
                parameter += 0.02 * torch.randn_like(parameter)
    # A table that is no buffer would be copied from the host in every run.
    for module in model.modules():
        for name in [name for name, x in vars(module).items() if isinstance(x, Tensor)]:
            module.register_buffer(name, vars(module).pop(name), persistent=False)
    return model.to(device)


def signal(*shape: int) -> Callable[[Size], Inputs]:
    return lambda _: {"signal": normal("signal", *shape)}


def pictures(batch: int, side: int) -> Callable[[Size], Inputs]:
    return lambda _: {"pixels": 4 * picture(batch, side, side) - 2}


def text(batch: int, tokens: int) -> Callable[[Size], Inputs]:
    """The lengths fall from all of the tokens to half of them."""

    def make(_: Size) -> Inputs:
        lengths = torch.linspace(tokens, tokens // 2, batch).long()[:, None]
        mask = (torch.arange(tokens) < lengths).long()
        return {"input_ids": integers("input_ids", VOCABULARY, batch, tokens), "mask": mask}

    return make


def architecture(name: str, summary: str, make: Make, inputs: Callable[[Size], Inputs]) -> Workload:
    return Workload(
        name, summary, partial(build, make), inputs, {"full": {}, "tiny": {}}, ("output",), opset=18
    )


WHISPER: Options = {"d_model": 768, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
UNUSED_DECODER: Options = {"decoder_layers": 0, "decoder_attention_heads": 12}
MINILM: Options = {"hidden_size": 384, "intermediate_size": 1536}
T5: Options = {"d_model": 768, "d_ff": 3072, "num_heads": 12}
DEBERTA: Options = {
    "hidden_size": 768,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "position_biased_input": False,
}
QWEN3: Options = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": VOCABULARY,
}
GEMMA3: Options = {
    "hidden_size": 640,
    "intermediate_size": 2048,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
    "vocab_size": VOCABULARY,
}

ARCHITECTURES = [
    architecture(
        "whisper_small",
        "Whisper's encoder, 4 clips of 30 s",
        from_transformers("whisper", 12, **WHISPER, **UNUSED_DECODER),
        signal(4, 80, 3000),
    ),
    architecture(
        "wav2vec2_base", "8 clips of 10 s", from_transformers("wav2vec2", 12), signal(8, 160_000)
    ),
    architecture(
        "dinov2_base",
        "16 pictures of 257 tokens",
        from_transformers("dinov2", 12),
        pictures(16, 224),
    ),
    architecture(
        "beit_base",
        "a table of relative positions, 8 pictures of 577 tokens",
        from_timm("beit_base_patch16_384", depth=2),
        pictures(8, 384),
    ),
    architecture(
        "swinv2_tiny",
        "shifted windows of 256 tokens, 16 pictures",
        from_timm("swinv2_tiny_window16_256", depths=(2, 2, 2, 2)),
        pictures(16, 256),
    ),
    architecture(
        "sam_base",
        "Segment Anything's encoder, with relative positions by Einsums, at 1024x1024",
        from_timm("samvit_base_patch16", depth=2, global_attn_indexes=[1]),
        pictures(1, 1024),
    ),
    architecture(
        "minilm_l12",
        "heads of 32, 32x384 tokens",
        from_transformers("bert", 12, **MINILM),
        text(32, 384),
    ),
    architecture(
        "t5_base",
        "T5's encoder, 8x512 tokens",
        from_transformers("t5", 12, "AutoModelForTextEncoding", **T5),
        text(8, 512),
    ),
    architecture(
        "deberta_v3_base",
        "disentangled attention, 8x512 tokens",
        from_transformers("deberta-v2", 12, **DEBERTA),
        text(8, 512),
    ),
    architecture(
        "modernbert_base",
        "local and global attention, 4x2048 tokens",
        from_transformers("modernbert", 22),
        text(4, 2048),
    ),
    architecture(
        "qwen3_prefill",
        "Qwen3-0.6B's layers on a prompt of 2048 tokens",
        from_transformers("qwen3", 28, **QWEN3),
        text(1, 2048),
    ),
    architecture(
        "gemma3_prefill",
        "Gemma 3 270M's layers, with sliding windows, on 2 prompts of 2048 tokens",
        from_transformers("gemma3_text", 18, **GEMMA3),
        text(2, 2048),
    ),
    architecture(
        "videomae_base",
        "2 clips of 16 frames, 1568 tokens each",
        from_transformers("videomae", 12),
        signal(2, 16, 3, 224, 224),
    ),
    architecture("unet_3d", "a volume of 128x128x128", VolumeUNet, signal(1, 1, 128, 128, 128)),
]
