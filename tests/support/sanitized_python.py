"""The emulator's kernels need the sanitizers' runtimes, which Python was not linked with."""

import subprocess

from harness import SANITIZED


def sanitized_python() -> dict[str, str]:
    """The environment variables under which Python can use the emulator."""
    runtimes = [subprocess.getoutput(f"g++ -print-file-name=lib{x}.so") for x in ("asan", "ubsan")]
    return {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": SANITIZED["ASAN_OPTIONS"] + ":detect_leaks=0",
    }
