"""Sizes and architectures that the engine was not tuned on."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torchvision import models

from . import WORKLOADS
from .architectures import ARCHITECTURES
from .core import Size, Workload, seeded
from .standard import resnet_inputs

CLASSIFIERS = (
    "resnext50_32x4d",
    "convnext_tiny",
    "efficientnet_b0",
    "vit_b_16",
    "swin_t",
    "mobilenet_v2",
    "densenet121",
    "shufflenet_v2_x1_0",
    "mobilenet_v3_large",
    "vgg16",
)
# Their gates would otherwise shrink the signal to nothing.
GAINS = {"efficientnet_b0": 1.5, "mobilenet_v3_large": 1.25}
BATCH, SIDES = (0, "batch"), ((2, "height"), (3, "width"))


def resized(base: str, name: str, **dims: int) -> Workload:
    workload = WORKLOADS[base]
    return replace(
        workload,
        name=name,
        summary=f"{base} at another size",
        dims={**workload.dims, "full": {**workload.dims["full"], **dims}},
    )


def build_classifier(name: str, size: Size) -> nn.Module:
    torch.backends.mha.set_fastpath_enabled(False)  # it cannot be exported
    return seeded(partial(models.get_model, name), {"features.*.0.weight": GAINS.get(name, 1)})


def classifier(name: str, suffix: str = "", batch: int = 8) -> Workload:
    return Workload(
        name=name + suffix,
        summary=f"from torchvision, batch {batch}, 224x224",
        build=partial(build_classifier, name),
        make_inputs=resnet_inputs,
        dims={"full": {"batch": batch, "side": 224}, "tiny": {"batch": 1, "side": 224}},
        output_names=("logits",),
        opset=17,
    )


OTHERS = {
    workload.name: workload
    for workload in (
        resized("esrgan", "esrgan_270x480", height=270, width=480),
        resized("vae_encoder", "vae_encoder_768x512", height=768, width=512),
        resized("vae_decoder", "vae_decoder_768x512", height=96, width=64),
        resized("rvc_quiet", "rvc_300", frames=300),
        resized("bert_base", "bert_base_1x384", batch=1, sequence=384),
        resized("resnet50_b1", "resnet50_b8", batch=8),
        *map(classifier, CLASSIFIERS),
        *ARCHITECTURES,
    )
}


def with_free_axes(workload: Workload, *axes: tuple[int, str]) -> Workload:
    names = workload.inputs("tiny")
    return replace(workload, dynamic_axes={name: dict(axes) for name in names})


# The float forms of quantised files. They take any batch, so that a few rows can calibrate them.
LARGE_BATCHES = {
    workload.name: workload
    for workload in (
        with_free_axes(resized("resnet50_b32", "resnet50_32x224"), BATCH, *SIDES),
        with_free_axes(resized("bert_base", "bert_base_32x128", batch=32), BATCH, (1, "sequence")),
        with_free_axes(classifier("vit_b_16", "_b32", batch=32), BATCH),
    )
}
EVERY_WORKLOAD = WORKLOADS | OTHERS | LARGE_BATCHES
