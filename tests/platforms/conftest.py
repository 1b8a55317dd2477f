"""Cross-builds with CMake, and runs the results. The tools are Debian's; see docs/testing.md."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import BUILD, ROOT, Device

FOLDER = BUILD / "platforms"
WINE = {"WINEPREFIX": str(FOLDER / "wine"), "WINEDEBUG": "-all", "LC_ALL": "C.UTF-8"}


def call(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@dataclass
class Platform:
    system: str  # as CMake has it
    compiler: str
    runner: list[str]
    program: str
    cuda_libraries: list[str]

    @property
    def folder(self) -> Path:
        return FOLDER / self.system

    def build(self) -> None:
        for tool in "cmake", self.compiler, self.runner[0]:
            assert shutil.which(tool), f"{tool} is missing"
        settings = {
            "CMAKE_SYSTEM_NAME": self.system,
            "CMAKE_C_COMPILER": self.compiler,
            "CMAKE_C_FLAGS": "-Wall -Wextra -Werror",
            "BUILD_SHARED_LIBS": "ON",
        }
        call("cmake", ROOT, "-B", self.folder, *(f"-D{k}={v}" for k, v in settings.items()))
        call("cmake", "--build", self.folder)
        self.build_idle_driver()

    def build_idle_driver(self) -> None:
        """Beside the program, where both systems are made to look."""
        source, defaults = ROOT / "tests/emulator/idle.c", self.folder / "defaults.o"
        first, *others = (self.folder / name for name in self.cuda_libraries)
        # A DLL exports no weak function, so here the first definition wins instead.
        call(self.compiler, "-fPIC", "-DDEFAULTS", "-Dweak=used", "-c", source, "-o", defaults)
        flags = "-shared", "-fPIC", "-static-libgcc", "-Wl,--allow-multiple-definition"
        call(self.compiler, *flags, source, defaults, "-o", first)
        for other in others:
            shutil.copy(first, other)

    def device(self, kind: str) -> Device:
        environment = WINE | {"LD_LIBRARY_PATH": str(self.folder), "FASTINFER_CACHE_DIR": ""}
        return Device(kind, self.folder / self.program, "sm_90", environment, self.runner)

    def run(self, *arguments, status=0, **environment) -> str:
        device = self.device("idle")
        process = device.execute(device.program, *arguments, **environment)
        assert process.returncode == status, device.log
        return device.log


@pytest.fixture(scope="session")
def windows():
    libraries = ["nvcuda.dll", "nvrtc64_130_0.dll", "cublasLt64_13.dll"]
    platform = Platform("Windows", "x86_64-w64-mingw32-gcc", ["wine"], "fastinfer.exe", libraries)
    platform.build()
    # Its services would otherwise inherit a test's pipes, and keep them open.
    environment = {
        "env": os.environ | WINE,
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
    }
    Path(WINE["WINEPREFIX"]).mkdir(exist_ok=True)
    subprocess.run(["wineserver", "--persistent"], check=False, **environment)
    subprocess.run(["wine", "wineboot"], check=True, **environment)
    yield platform
    subprocess.run(["wineserver", "--kill"], check=False, **environment)


@pytest.fixture(scope="session")
def aarch64():
    libraries = ["libcuda.so.1", "libnvrtc.so.13", "libcublasLt.so.13"]
    runner = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    platform = Platform("Linux", "aarch64-linux-gnu-gcc", runner, "fastinfer", libraries)
    platform.build()
    return platform


@pytest.fixture(params=["windows", "aarch64"])
def platform(request):
    return request.getfixturevalue(request.param)
