"""Trains model.onnx, the x4 super-resolution network that upscale.c uses by default.

    pip install torch onnxscript scikit-image
    python examples/upscale/train.py

The photographs come with scikit-image, and are public domain or CC0: see docs/examples.md.
"""

import random
from importlib import resources
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.nn import functional

TRAINING = ["brick.png", "camera.png", "coffee.png", "gravel.png", "rocket.jpg"]
HELD_OUT = ["astronaut.png", "chelsea.png", "text.png"]
SCALE = 4
CHANNELS, HIDDEN_LAYERS = 32, 6
STEPS, BATCH, PATCH = 15_000, 8, 24
MODEL = Path(__file__).with_name("model.onnx")
FIGURE = Path(__file__).resolve().parents[2] / "docs/upscale.png"


class Upscaler(nn.Module):
    """Works at the small size, and learns only what bilinear interpolation misses."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Conv2d(3, CHANNELS, 3, padding=1)
        self.hidden = nn.ModuleList(
            nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1) for _ in range(HIDDEN_LAYERS)
        )
        self.tail = nn.Conv2d(CHANNELS, 3 * SCALE**2, 3, padding=1)
        for parameter in self.tail.parameters():
            nn.init.zeros_(parameter)

    def forward(self, small: Tensor) -> Tensor:
        features = self.head(small - 0.5)
        for layer in self.hidden:
            features = features + layer(features.relu())
        detail = functional.pixel_shuffle(self.tail(features), SCALE)
        return functional.interpolate(small, scale_factor=SCALE, mode="bilinear") + detail


# ---- Pictures ----


def resized(picture: Image.Image, factor: float) -> Image.Image:
    size = round(picture.width * factor), round(picture.height * factor)
    return picture.resize(size, Image.Resampling.BICUBIC)


def trimmed(picture: Image.Image) -> Image.Image:
    return picture.crop((0, 0, picture.width // SCALE * SCALE, picture.height // SCALE * SCALE))


def photograph(name: str) -> Image.Image:
    with (resources.files("skimage") / "data" / name).open("rb") as file:
        return trimmed(Image.open(file).convert("RGB"))


def drawing(palette: Image.Image, size: int = 768) -> Image.Image:
    """Overlapping shapes, since so few photographs hold too few kinds of edge."""
    canvas = Image.new("RGB", (size, size))
    pen = ImageDraw.Draw(canvas)
    colours = np.asarray(palette).reshape(-1, 3)
    for radius in sorted((8 * 32 ** random.random() ** 2 for _ in range(400)), reverse=True):
        x, y = random.uniform(0, size), random.uniform(0, size)
        corners = [(random.gauss(x, radius), random.gauss(y, radius)) for _ in range(3)]
        colour = tuple(random.choice(colours))
        match random.randrange(4):
            case 0:
                pen.circle((x, y), radius, fill=colour)
            case 1:
                pen.circle((x, y), radius, outline=colour, width=random.randint(3, 12))
            case 2:
                pen.polygon(corners, fill=colour)
            case 3:
                pen.line(corners, fill=colour, width=random.randint(3, 12))
    return resized(canvas, random.uniform(0.3, 0.6))


def to_tensor(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255


def to_picture(tensor: Tensor) -> Image.Image:
    return Image.fromarray((tensor.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy())


# ---- Training ----


def random_patches(small: Tensor, large: Tensor) -> list[Tensor]:
    """The same square of both, with the same random turn, flip and order of channels."""
    top, left = (random.randint(0, size - PATCH) for size in small.shape[1:])
    turns, flips = random.randrange(4), random.choice([[], [1]])
    channels = random.sample(range(3), 3)
    squares = [
        picture[channels, top * n : (top + PATCH) * n, left * n : (left + PATCH) * n]
        for picture, n in [(small, 1), (large, SCALE)]
    ]
    return [square.rot90(turns, [1, 2]).flip(flips) for square in squares]


def train() -> Upscaler:
    photographs = [photograph(name) for name in TRAINING]
    pictures = [resized(each, factor) for each in photographs for factor in np.linspace(0.5, 1, 16)]
    pictures += [drawing(each) for each in photographs for _ in range(10)]
    pairs = [(to_tensor(resized(x, 1 / SCALE)), to_tensor(x)) for x in map(trimmed, pictures)]

    network = Upscaler().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, STEPS, pct_start=0.03)
    total_loss = 0.0
    for step in range(1, STEPS + 1):
        patches = [random_patches(*pair) for pair in random.choices(pairs, k=BATCH)]
        small, large = map(torch.stack, zip(*patches, strict=True))
        with torch.autocast("cpu", torch.bfloat16):
            loss = functional.l1_loss(network(small), large)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        total_loss += loss.item()
        if step % 1000 == 0:
            print(f"step {step}: mean error {total_loss / 1000:.5f}", flush=True)
            total_loss = 0.0
    return network.to(memory_format=torch.contiguous_format).eval()


def export(network: Upscaler) -> None:
    model = torch.onnx.export(
        network,
        (torch.zeros(1, 3, PATCH, PATCH),),
        input_names=["input"],
        output_names=["output"],
        dynamic_shapes=[{2: "height", 3: "width"}],
        opset_version=18,
        verbose=False,
    ).model_proto
    # The exporter's notes are mostly stack traces, with the paths of whoever ran it.
    graph = model.graph
    for part in [graph, *graph.node, *graph.input, *graph.output, *graph.initializer]:
        del part.metadata_props[:]
    del graph.value_info[:]
    onnx.save(model, MODEL)


# ---- Judging ----


def enlargements(network: Upscaler, original: Image.Image) -> list[Image.Image]:
    """Shrinks it, and returns what bicubic interpolation and the network make of that."""
    small = resized(original, 1 / SCALE)
    with torch.no_grad():
        return [resized(small, SCALE), to_picture(network(to_tensor(small)[None])[0])]


def psnr(picture: Image.Image, original: Image.Image) -> float:
    return -10 * functional.mse_loss(to_tensor(picture), to_tensor(original)).log10().item()


def print_scores(network: Upscaler) -> None:
    print(f"{'PSNR in dB':16}{'bicubic':>8}{'network':>8}")
    for name in HELD_OUT:
        original = photograph(name)
        bicubic, ours = (psnr(picture, original) for picture in enlargements(network, original))
        print(f"{name:16}{bicubic:8.2f}{ours:8.2f}")


def draw_figure(network: Upscaler) -> None:
    original = photograph(HELD_OUT[0])
    panels = [picture.crop((112, 216, 368, 416)) for picture in enlargements(network, original)]
    Image.fromarray(np.hstack([np.asarray(panel) for panel in panels])).save(FIGURE, optimize=True)


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # sums then have one order, so that a machine repeats its result
    trained = train()
    export(trained)
    print_scores(trained)
    draw_figure(trained)
