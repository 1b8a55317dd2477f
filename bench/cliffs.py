"""Times architectures and operators that the engine was not tuned on, beside PyTorch eager.

Both sides are in float16. The exit status is 1 if fastinfer is the slower on any row, if a
quantised ResNet takes over 1.25 times as long as the plain one, or if a figure is missing.
"""

import argparse
import json
import multiprocessing
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from subprocess import SubprocessError
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
import transformers
from onnxruntime import quantization
from torch import Tensor, nn
from torchvision import models, ops

from .measure import ROOT, Engine, Failure, seconds
from .peers import median_ms
from .table import cell, table_lines
from .zoo.core import Adapter, Architecture, Input, Mask, Tokens, write_missing

FOLDER = ROOT / "models/cliffs"
PLAIN, QUANTISED, MOST_QUANTISED_RATIO = "resnet50", "resnet50_qdq", 1.25


def sized(name: str, build: Callable[[], nn.Module], batch: int, *inputs: Input) -> Architecture:
    return Architecture(name, build, inputs, {"batch": 1}, {"batch": batch})


def classifier(name: str, build: Callable[[], nn.Module] | None = None) -> Architecture:
    return sized(name, build or partial(timm.create_model, name), 8, ("batch", 3, 224, 224))


def distilbert() -> nn.Module:
    model = transformers.DistilBertModel(transformers.DistilBertConfig())
    return Adapter(model, lambda model, tokens, mask: model(tokens, mask)[0])


def suppress(_: nn.Module, centres: Tensor, scores: Tensor) -> Tensor:
    return ops.nms(
        torch.cat((centres.float() - 0.1, centres.float() + 0.1), 1), scores.float(), 0.5
    )


def lstm() -> nn.Module:
    return Adapter(nn.LSTM(128, 128, 2, bidirectional=True), lambda model, x: model(x)[0])


def operator(call: Callable[..., object]) -> Callable[[], nn.Module]:
    return partial(Adapter, nn.Identity(), call)


CASES = {
    case.name: case
    for case in [
        classifier("resnext50_32x4d"),
        classifier("convnext_tiny"),
        classifier("efficientnet_b0"),
        classifier("vit_base_patch16_224"),
        classifier("swin_tiny_patch4_window7_224"),
        classifier("mobilenet_v2", models.mobilenet_v2),
        classifier("densenet121", models.densenet121),
        classifier("shufflenet_v2", models.shufflenet_v2_x1_0),
        sized("r3d_18", models.video.r3d_18, 2, ("batch", 3, 16, 112, 112)),
        sized("distilbert", distilbert, 8, Tokens(("batch", 128)), Mask(("batch", 128))),
        sized("nms", operator(suppress), 5000, ("batch", 2), ("batch",)),
        sized("lstm", lstm, 32, (60, "batch", 128)),
        sized("conv3d", partial(nn.Conv3d, 64, 64, 3, padding=1), 32, (1, 64, "batch", 64, 64)),
        sized("grouped", partial(nn.Conv2d, 256, 256, 3, 1, 1, 1, 32), 32, ("batch", 256, 28, 28)),
        sized("topk", operator(lambda _, x: x.topk(5000)), 1, ("batch", 100_000)),
        classifier(PLAIN, models.resnet50),
    ]
}


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self, inputs: Path) -> None:
        self.batches: Iterator[dict[str, np.ndarray]] = iter(
            [{path.stem: np.load(path) for path in inputs.iterdir()}]
        )

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.batches, None)


def quantise(folder: Path) -> None:
    shutil.copytree(FOLDER / PLAIN / "inputs", folder / "inputs")
    quantization.quantize_static(
        FOLDER / PLAIN / "model.onnx", folder / "model.onnx", OneBatch(folder / "inputs")
    )


def export(name: str) -> None:
    torch.set_num_threads(2)
    writers: dict[str, Callable[[Path], None]] = {
        name: lambda folder: CASES[name].export(CASES[name].model(), folder, False)
    }
    write_missing(FOLDER, writers | ({QUANTISED: quantise} if name == PLAIN else {}))


def our_ms(name: str, duration_s: float, cache: Path | None) -> float | None:
    with TemporaryDirectory() as scratch:
        path = Path(scratch, "summary.json")
        flags = "--fp16", f"--duration={duration_s}", f"--exportSummary={path}"
        try:
            Engine(FOLDER / name, Path(scratch), [], cache).call("bench", *flags)
        except (Failure, SubprocessError) as failure:
            print(f"{name}: {failure}", file=sys.stderr)
            return None
        return json.loads(path.read_text())["medianMs"]


def eager_ms(case: Architecture, duration_s: float) -> float:
    with torch.device("cuda"):
        model = case.model().half()
    inputs = [
        x.cuda().half() if x.is_floating_point() else x.cuda()
        for x in case.example(case.tested).values()
    ]
    model(*inputs)
    return median_ms(lambda: model(*inputs), duration_s)


def row(
    name: str, ours: float | None, peer: str, theirs: float | None, limit: float
) -> dict[str, str]:
    return {
        "Case": name,
        "fastinfer, ms": cell(ours, ".3f"),
        "Against": peer,
        "Its time, ms": cell(theirs, ".3f"),
        "Verdict": "ok" if ours and theirs and ours <= limit * theirs else "MISSED",
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.cliffs", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=list(CASES), metavar="NAME", help=", ".join(CASES))
    add("--duration", type=seconds, default=0.3, metavar="SECONDS", help="of each timing")
    add("--cache", type=Path, metavar="DIR", help="for fastinfer; by default, an empty one")
    add("--export-only", action="store_true", help="write models/cliffs/, and time nothing")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in CASES]:
        parser.error(f"no such case: {', '.join(unknown)}")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        list(pool.map(export, args.names))
    if args.export_only:
        return 0

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    rows = []
    for name in args.names:
        ours = our_ms(name, args.duration, args.cache)
        rows.append(row(name, ours, "PyTorch eager", eager_ms(CASES[name], args.duration), 1))
        if name == PLAIN:
            quantised = our_ms(QUANTISED, args.duration, args.cache)
            rows.append(row(QUANTISED, quantised, PLAIN, ours, MOST_QUANTISED_RATIO))
    print(
        *table_lines(rows),
        "",
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}",
        sep="\n",
    )
    return int(any(cells["Verdict"] != "ok" for cells in rows))


if __name__ == "__main__":
    sys.exit(main())
