"""Checks fastinfer's error on the workloads, and times it beside PyTorch, both in float16.

PyTorch's time is that of its fastest form, replayed as a CUDA graph. The exit status is 1 if an
error is over its limit or a figure is missing.
"""

import argparse
import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path

from .figures import print_table
from .measure import (
    ROOT,
    PeerProcess,
    Result,
    Settings,
    measure_as,
    measure_exact,
    measure_fp16,
    measure_other_modes,
    seconds,
)
from .quantised import QUANTISED, Comparison, by_workload, folder_of, write_files
from .table import markdown

TARGETS = json.loads((ROOT / "bench/targets.json").read_text())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=", ".join([*TARGETS, *QUANTISED, "quantised"]))
    add("--others", action="store_true", help="take other sizes and architectures instead")
    add("--size", choices=("full", "tiny"), default="full", help="targets are for the full size")
    add("--dynamo", action="store_true", help="export with torch.export, not TorchScript")
    add("--duration", type=seconds, default=1.0, metavar="SECONDS", help="of each timing")
    add("--compile", action="store_true", help="also try torch.compile, which takes minutes")
    add("--compile-mode", choices=("default", "max-autotune-no-cudagraphs"), default="default")
    add("--all-modes", action="store_true", help="also time --portable, TF32 and --noTF32")
    add(
        "--as-arch",
        type=lambda text: text.split(","),
        nargs="?",
        const=["sm_86", "sm_75"],
        default=[],
        metavar="sm_NN,...",
        help="also time the plans of these architectures; by default sm_86 and sm_75",
    )
    add("--files-only", action="store_true", help="only make the quantised files; needs no GPU")
    add("--no-peer", action="store_true", help="do not time PyTorch")
    add("--profiles", type=Path, metavar="DIR", help="save each profile's table and page here")
    add("--flags", type=shlex.split, default=[], help="for fastinfer, as in --flags=--portable")
    add("--cache", type=Path, metavar="DIR", help="for the builds that are not timed")
    add("--out", type=Path, default=ROOT / "build/bench.json", metavar="FILE", help="for the JSON")
    args = parser.parse_args()
    known = [*TARGETS, *QUANTISED]
    if args.others:
        from .workloads.others import OTHERS  # it loads PyTorch

        known = list(OTHERS)
    if "quantised" in args.names:
        args.names = [name for name in args.names if name != "quantised"] + list(QUANTISED)
    args.names = list(dict.fromkeys(args.names or known))
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"no such workload: {', '.join(unknown)}")
    return args


def measure(results: list[Result], peers: list[PeerProcess], args: argparse.Namespace) -> None:
    """What is not timed runs side by side, and what is timed has the machine to itself."""
    settings = Settings(args.size, args.dynamo, args.duration, args.flags, args.cache)
    with ThreadPoolExecutor() as pool:
        tasks = [pool.submit(measure_exact, result, settings) for result in results]
        tasks += [pool.submit(peer.step, "load") for peer in peers]
        for task in tasks:
            task.result()

        for result in results:
            measure_fp16(result, settings, args.profiles)
            if args.all_modes:
                measure_other_modes(result, settings)
            for architecture in args.as_arch:
                measure_as(architecture, result, settings)
            print(result, file=sys.stderr)
        for peer in peers:
            peer.step(f"time_eager {args.duration}")
        if args.compile:
            list(pool.map(lambda peer: peer.step(f"compile {args.compile_mode}"), peers))
            for peer in peers:
                peer.step(f"time_compiled {args.duration}")
        for peer in peers if args.all_modes else []:
            peer.step(f"time_exact {args.duration}")


def compare_quantised(names: list[str], args: argparse.Namespace) -> bool:
    settings = Settings(args.size, args.dynamo, args.duration, args.flags, args.cache)
    with ThreadPoolExecutor() as pool:
        for each in by_workload(names):
            pool.submit(write_files, each, settings)
    if args.files_only:
        return all(folder_of(name, settings).exists() for name in names)
    comparison = Comparison(settings, args.all_modes, args.profiles)
    print_table(map(comparison.row, names))
    return comparison.is_right


def compare_with_pytorch(names: list[str], args: argparse.Namespace) -> bool:
    results = [Result(name, **TARGETS.get(name, {})) for name in names]
    with ExitStack() as stack:
        peers = [] if args.no_peer else [PeerProcess(result, args.size) for result in results]
        for peer in peers:
            stack.enter_context(closing(peer))
        measure(results, peers, args)
    print(markdown(results))
    args.out.write_text(json.dumps([asdict(result) for result in results], indent=1) + "\n")
    return not any(result.problems for result in results)


def main() -> int:
    args = parse_arguments()
    for folder in filter(None, (args.out.parent, args.profiles)):
        folder.mkdir(parents=True, exist_ok=True)
    plain = [name for name in args.names if name not in QUANTISED]
    quantised = [name for name in args.names if name in QUANTISED]
    parts = (compare_with_pytorch, plain), (compare_quantised, quantised)
    verdicts = [compare(names, args) for compare, names in parts if names]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
