"""Command line: `python -m bench.workloads list|export|check`."""

import argparse
import sys
from pathlib import Path

from . import WORKLOADS
from .export import export
from .others import EVERY_WORKLOAD


def parse_arguments() -> argparse.Namespace:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("names", nargs="+", choices=[*EVERY_WORKLOAD, "all"], metavar="NAME")
    common.add_argument("--size", choices=("tiny", "full"), required=True)
    common.add_argument("--out", type=Path, required=True, metavar="DIR")

    parser = argparse.ArgumentParser(prog="python -m bench.workloads")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="name and describe the workloads")
    exporter = commands.add_parser("export", parents=[common], help="write models and test data")
    exporter.add_argument("--dynamo", action="store_true", help="use the torch.export exporter")
    exporter.add_argument("--no-expected", action="store_true", help="skip the expected outputs")
    commands.add_parser("check", parents=[common], help="compare exports in DIR with PyTorch")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    if args.command == "list":
        for workload in EVERY_WORKLOAD.values():
            print(f"{workload.name:21}{workload.summary}")
        return 0

    failed = False
    for name in WORKLOADS if "all" in args.names else args.names:
        workload = EVERY_WORKLOAD[name]
        if args.command == "export":
            folder = export(workload, args.size, args.out, args.dynamo, not args.no_expected)
            print(folder, flush=True)
        else:
            from .check import check  # only this command needs onnxruntime

            for description, ok in check(workload, args.size, args.out / name):
                print("ok  " if ok else "FAIL", description, flush=True)
                failed |= not ok
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
