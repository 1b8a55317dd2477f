"""Times greedy loops of decoders with random weights, beside a bound and PyTorch.

The exit status is 1 if a goal is missed or a figure is missing.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ..measure import ROOT, seconds
from ..traffic.models import model_path, write_skeleton
from . import DECODERS, FORMS
from .files import decoder_folder, made, packed_folder, skeleton_path
from .rows import ALREADY_SHOWN, print_row

OWN_PARTS = ["held", "step", "logits", "long", "batch", "prompt", "weights", "fed_back"]
PARTS = [*OWN_PARTS, "bound", "pytorch"]
MODELS = [*DECODERS, "whisper"]
USUAL_MODELS = [name for name in MODELS if not name.startswith("tiny")]

Options = argparse.Namespace
# A model's name, its form, and what prints its rows and says whether they are good.
Job = tuple[str, str, Callable[[], bool]]


def path_of(name: str, form: str, options: Options) -> Path:
    if form == "int4":
        return packed_folder(name) / "int4.onnx"
    if name in DECODERS:
        return decoder_folder(name, options.skeletons) / f"{form}.onnx"
    return model_path(name, options.skeletons)


def through_python(name: str, form: str, parts: list[str], options: Options) -> bool:
    command = [sys.executable, "-m", "bench.decode.client", name, form]
    command += [str(path_of(name, form, options)), *parts, f"--device={options.device}"]
    command += ["--brief"] if options.brief else []
    if form == "int4" and "gqa" in options.forms:
        command.append(f"--float-form={path_of(name, 'gqa', options)}")
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    if options.device == "idle":
        environment |= dict.fromkeys(
            ["LD_LIBRARY_PATH", "FASTINFER_CUDA_PATH"], str(ROOT / "build/idle")
        )
        environment["FASTINFER_CACHE_DIR"] = ""
    process = subprocess.run(command, env=environment, timeout=options.timeout, check=False)
    if process.returncode != ALREADY_SHOWN:
        process.check_returncode()
    return not process.returncode


def bound(name: str, options: Options) -> bool:
    subprocess.run(["make", "--silent", "-C", ROOT, "build/decode-bound"], check=True)
    d = DECODERS[name]
    sizes = map(str, (d.layers, d.width, d.key_width, d.inner, d.vocabulary))
    command = [str(ROOT / "build/decode-bound"), *sizes]
    ms = subprocess.check_output(command, text=True, timeout=options.timeout)
    print_row(name, "bound", "A token, ms", ms.strip())
    return True


def jobs(options: Options) -> Iterator[Job]:
    """PyTorch comes last, as it is slow to compile."""
    decoders = [name for name in options.models if name in DECODERS]
    own_parts = [part for part in OWN_PARTS if part in options.parts]
    for name in decoders:
        if "bound" in options.parts:
            yield name, "bound", partial(bound, name, options)
        for form in options.forms if own_parts else []:
            yield name, form, partial(through_python, name, form, own_parts, options)
    if "whisper" in options.models and "held" in options.parts:
        yield "whisper", "merged", partial(through_python, "whisper", "merged", ["held"], options)
    for name in decoders if "pytorch" in options.parts else []:
        yield name, "PyTorch", partial(through_python, name, "PyTorch", ["pytorch"], options)


def attempt(name: str, form: str, work: Callable[[], bool]) -> bool:
    try:
        return work()
    except subprocess.TimeoutExpired:
        failure = "timed out"
    except subprocess.CalledProcessError as error:
        failure = f"failed with status {error.returncode}"
    except OSError as error:
        failure = str(error)
    print_row(name, form, "", f"**{failure}**")
    return False


def write_skeletons(options: Options) -> None:
    for name in options.models:
        if name in DECODERS:
            skeleton_path(name, options.skeletons)
        else:
            made(
                options.skeletons / f"{name}.onnx", partial(write_skeleton, model_path(name, None))
            )


def parse_options() -> Options:
    parser = argparse.ArgumentParser(prog="python -m bench.decode", description=__doc__)
    add, known = parser.add_argument, [*PARTS, *MODELS, *FORMS]
    add("names", nargs="*", metavar="NAME", help=f"parts, models and forms: {', '.join(known)}")
    add("--skeletons", type=Path, metavar="FOLDER", help="take the models' graphs from there")
    add(
        "--write-skeletons",
        action="store_true",
        help="only write those, for a machine with no network",
    )
    add(
        "--device",
        choices=["gpu", "cpu", "idle"],
        default="gpu",
        help="the last two only try the benchmark",
    )
    add("--brief", action="store_true", help="loops of a few tokens, also to try it")
    add("--timeout", type=seconds, default=300, help="seconds for a model in one form")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no such part, model or form: {', '.join(unknown)}")
    if options.write_skeletons and not options.skeletons:
        parser.error("--write-skeletons needs --skeletons=FOLDER")
    options.parts = [name for name in options.names if name in PARTS] or PARTS
    options.models = [name for name in options.names if name in MODELS] or USUAL_MODELS
    options.forms = [name for name in options.names if name in FORMS] or FORMS
    if not list(jobs(options)):
        parser.error("none of those parts measures any of those models")
    return options


def main() -> int:
    options = parse_options()
    if options.write_skeletons:
        write_skeletons(options)
        return 0
    # Side by side, before anything is timed. What fails here fails again in its row.
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
        forms = ((name, form) for name, form, _ in jobs(options) if form != "bound")
        for name, form in {(name, form if form == "int4" else "plain") for name, form in forms}:
            pool.submit(path_of, name, form, options)
    print("| Model | Form | Figure | Value |\n|---|---|---|---|", flush=True)
    verdicts = [attempt(*job) for job in jobs(options)]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
