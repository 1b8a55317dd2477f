"""Architectures from timm, torchvision and transformers that the engine was not tuned on."""
