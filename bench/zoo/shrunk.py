"""Each architecture with a few narrow layers and random weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import models, ops
from torchvision.models import detection, segmentation
from torchvision.models.video import resnet as video

from .core import Adapter, Architecture, Input, Mask, Tokens

# ---- Images ----


def image(name: str, build: Callable[[], nn.Module], side: int = 0) -> Architecture:
    """With a `side`, the architecture takes no other, and only its batch varies."""
    shape = ("batch", 3, side or "height", side or "width")
    traced, tested = (
        {"batch": 2, "height": 64, "width": 96},
        {"batch": 3, "height": 96, "width": 64},
    )
    return Architecture(name, build, [shape], traced, tested)


def from_timm(name: str, side: int = 0, **options: Any) -> Architecture:
    options |= {"img_size": side} if side else {}
    return image(name, partial(timm.create_model, name, num_classes=10, **options), side)


def narrow(*widths: int) -> nn.Module:
    layers = (
        ops.Conv2dNormActivation(*pair, stride=2)
        for pair in zip((3, *widths), widths, strict=False)
    )
    backbone: Any = nn.Sequential(*layers)
    backbone.out_channels = widths[-1]
    return backbone


def poolformer() -> nn.Module:
    layers = {"token_mixers": timm.models.metaformer.Pooling, "norm_layers": timm.layers.GroupNorm1}
    return timm.models.MetaFormer(3, 10, depths=(1, 1, 1), dims=(8, 16, 24), **layers)


def deeplab() -> nn.Module:
    def call(model: nn.Module, x: Tensor) -> Tensor:
        return F.interpolate(model(x), x.shape[2:], mode="bilinear")

    pyramid = segmentation.deeplabv3.ASPP(16, (2, 3), 16)
    return Adapter(nn.Sequential(narrow(8, 16), pyramid, nn.Conv2d(16, 5, 1)), call)


class Detector(nn.Module):
    """Two stages: proposals by TopK and NMS, then RoiAlign and a threshold on their scores."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone, self.proposals = narrow(8, 16), detection.rpn.RPNHead(16, 1)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(16 * 3 * 3, 4))
        for parameter in self.proposals.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        features = self.backbone(x)
        (logits,), (offsets,) = self.proposals([features])
        scores, best = logits.flatten().topk(60)
        rows = best // features.shape[3]
        centres = torch.stack((best - rows * features.shape[3], rows), 1) * 4.0
        reach = offsets.flatten(2)[0].T[best].sigmoid() * 12 + 2
        boxes = torch.cat((centres - reach[:, :2], centres + reach[:, 2:]), 1)
        boxes = boxes[ops.nms(boxes, scores, 0.4)]
        pooled = ops.roi_align(features, F.pad(boxes, (1, 0)), 3, 0.25, sampling_ratio=2)
        confidence, labels = self.head(pooled).softmax(1).max(1)
        kept = confidence > confidence.mean()
        return boxes[kept], labels[kept], confidence[kept]


class Warper(nn.Module):
    """A spatial transformer, then upsampling by a pixel shuffle."""

    def __init__(self) -> None:
        super().__init__()
        self.flow = nn.Conv2d(3, 2, 3, padding=1, padding_mode="reflect")
        self.up = nn.Sequential(nn.Conv2d(3, 12, 3), nn.InstanceNorm2d(12), nn.PixelShuffle(2))

    def forward(self, x: Tensor) -> Tensor:
        grid = self.flow(x).tanh().permute(0, 2, 3, 1)
        return self.up(F.grid_sample(F.avg_pool2d(x, 5, 1, 2), grid, align_corners=False))


def volume() -> nn.Module:
    stem = video.Conv3DSimple(3, 8, stride=2)
    blocks = video.BasicBlock(8, 8, video.Conv3DSimple), video.BasicBlock(8, 8, video.Conv2Plus1D)
    return nn.Sequential(stem, nn.MaxPool3d(2), *blocks, nn.AdaptiveAvgPool3d(1), nn.Flatten())


def recurrent(kind: type[nn.Module]) -> Architecture:
    def build() -> nn.Module:
        layers = kind(12, 16, num_layers=2, bidirectional=True, batch_first=True)
        return Adapter(layers, lambda model, x: model(x)[0].log_softmax(-1))

    return Architecture(
        kind.__name__.lower(), build, [("batch", 9, 12)], {"batch": 2}, {"batch": 5}
    )


# ---- transformers ----

WIDTH, HEADS, LAYERS = 32, 4, 2
SMALL = {
    "vocab_size": 100,
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "intermediate_size": 2 * WIDTH,
    "initializer_range": 0.2,
    "pad_token_id": 1,
}
TRACED, TESTED = (
    {"batch": 2, "length": 7, "past": 5, "both": 12},
    {"batch": 3, "length": 4, "past": 9, "both": 13},
)


def configured(kind: str, **options: Any) -> Any:
    return transformers.AutoConfig.for_model(kind, **SMALL | options)


def encoder(kind: str, model_class: str = "AutoModel", **options: Any) -> Architecture:
    def call(model: nn.Module, tokens: Tensor, mask: Tensor) -> Tensor:
        return model(input_ids=tokens, attention_mask=mask)[0]

    def build() -> nn.Module:
        return Adapter(
            getattr(transformers, model_class).from_config(configured(kind, **options)), call
        )

    inputs: list[Input] = [Tokens(("batch", "length")), Mask(("batch", "length"))]
    return Architecture(kind, build, inputs, TRACED, TESTED)


def decode_step(
    model: nn.Module, tokens: Tensor, mask: Tensor, *past: Tensor
) -> tuple[Tensor, ...]:
    """Takes and returns the keys and the values of each layer in turn."""
    cache = transformers.DynamicCache()
    for layer in range(len(past) // 2):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    logits = model(input_ids=tokens, attention_mask=mask, past_key_values=cache).logits
    return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def decoder(kind: str, key_heads: int = HEADS, **options: Any) -> Architecture:
    def build() -> nn.Module:
        config = configured(kind, num_key_value_heads=key_heads, **options)
        return Adapter(transformers.AutoModelForCausalLM.from_config(config), decode_step)

    past: Input = ("batch", key_heads, "past", WIDTH // HEADS)
    inputs = [Tokens(("batch", "length")), Mask(("batch", "both")), *[past] * 2 * LAYERS]
    return Architecture(f"{kind}_step", build, inputs, TRACED, TESTED)


def on_signal(kind: str, **options: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        model = transformers.AutoModel.from_config(configured(kind, **options))
        return Adapter(model.encoder if kind == "whisper" else model, lambda model, x: model(x)[0])

    return build


WAV2VEC2 = {
    "conv_dim": (16, 16),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}
WHISPER = {
    "num_mel_bins": 8,
    "max_source_positions": 20,
    "decoder_attention_heads": HEADS,
    "encoder_ffn_dim": 64,
    "decoder_layers": 1,
}
SEGFORMER = {
    "hidden_sizes": [8, 16, 16, 32],
    "num_attention_heads": [1, 2, 2, 4],
    "depths": [1] * 4,
}

ARCHITECTURES = [
    from_timm("resnet10t", channels=(8, 16, 16, 32), stem_width=8),
    from_timm(
        "seresnext26d_32x4d",
        layers=(1, 1, 1, 1),
        channels=(16,) * 4,
        cardinality=4,
        base_width=16,
        stem_width=8,
    ),
    from_timm("convnext_atto", depths=(1, 1, 2, 1), dims=(8, 16, 24, 32)),
    from_timm("convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 16, 24, 32)),
    from_timm("test_efficientnet"),
    from_timm("test_nfnet"),
    image("poolformer", poolformer),
    from_timm("vit_tiny_patch16_224", 64, embed_dim=24, depth=2),
    from_timm("beit_base_patch16_224", 64, embed_dim=24, depth=2, num_heads=3),
    from_timm(
        "swin_tiny_patch4_window7_224",
        64,
        embed_dim=12,
        depths=(2, 2),
        num_heads=(2, 4),
        window_size=4,
    ),
    image("mixer", partial(timm.models.MlpMixer, 10, 64, num_blocks=2, embed_dim=24), side=64),
    image("mobilenet_v2", partial(models.mobilenet_v2, width_mult=0.1, num_classes=10)),
    image("densenet", partial(models.DenseNet, 8, (2, 3, 2), 16, 2, num_classes=10)),
    image("shufflenet", partial(models.ShuffleNetV2, [2, 2, 2], [8, 12, 20, 28, 32], 10)),
    image(
        "convnext",
        lambda: models.ConvNeXt(
            [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 2)],
            num_classes=10,
        ),
    ),
    image("deeplab", deeplab),
    image("warper", Warper),
    image("segformer", on_signal("segformer", **SEGFORMER)),
    image("clip", on_signal("clip_vision_model", image_size=32, patch_size=8), side=32),
    Architecture(
        "detector",
        Detector,
        [(1, 3, "height", "width")],
        {"height": 64, "width": 96},
        {"height": 80, "width": 72},
    ),
    Architecture(
        "video",
        volume,
        [("batch", 3, "frames", 24, 24)],
        {"batch": 2, "frames": 8},
        {"batch": 3, "frames": 12},
    ),
    recurrent(nn.LSTM),
    recurrent(nn.GRU),
    encoder("distilbert", hidden_dim=64),
    encoder("roberta"),
    encoder(
        "deberta-v2",
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
        max_relative_positions=16,
    ),
    encoder("t5", "AutoModelForTextEncoding", d_kv=8, d_ff=64),
    decoder("gpt2", n_positions=64),
    decoder("llama", key_heads=2),
    decoder("gpt_neox"),
    decoder("opt", ffn_dim=64, word_embed_proj_dim=WIDTH, max_position_embeddings=64),
    Architecture(
        "wav2vec2",
        on_signal("wav2vec2", **WAV2VEC2),
        [("batch", "samples")],
        {"batch": 2, "samples": 400},
        {"batch": 3, "samples": 611},
    ),
    Architecture("whisper", on_signal("whisper", **WHISPER), [("batch", 8, 40)], TRACED, TESTED),
]
