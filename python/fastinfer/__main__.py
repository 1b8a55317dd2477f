"""The command line, as `fastinfer` and `python -m fastinfer`."""

import os
import signal
import subprocess
import sys
from pathlib import Path


def main() -> int:
    """Starts the program, which inherits the folders of NVIDIA's wheels from this package."""
    program = Path(__file__).with_name("fastinfer.exe" if os.name == "nt" else "fastinfer")
    if os.name == "nt":  # where exec does not replace a process
        return subprocess.call([program, *sys.argv[1:]])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # which Python ignores
    os.execv(program, ["fastinfer", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
