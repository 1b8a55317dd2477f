"""The emulator's kernels need the sanitizers' runtimes, which Python was not linked with."""

import subprocess
import sys

from harness import EMULATOR, SANITIZED


def sanitized_python() -> dict[str, str]:
    """The environment variables under which Python can use the emulator."""
    runtimes = [subprocess.getoutput(f"g++ -print-file-name=lib{x}.so") for x in ("asan", "ubsan")]
    return {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": SANITIZED["ASAN_OPTIONS"] + ":detect_leaks=0",
    }


def run_tests_on(gpu, path, **environment):
    """Runs a file of tests in a process of its own, since a driver is chosen when that starts."""
    if not gpu.is_real:  # the emulator goes ahead of any of NVIDIA's wheels
        environment |= {"FASTINFER_CUDA_PATH": EMULATOR, **sanitized_python()}
    process = gpu.execute(sys.executable, "-m", "pytest", "-q", path, **environment)
    assert process.returncode == 0, gpu.log
