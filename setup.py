"""Compiles the shared library into the Python package. The rest is in pyproject.toml."""

import os

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext


class BuildPlainLibrary(build_ext):
    """ctypes loads the library, so its name holds no version of Python."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


library = Extension(
    "fastinfer.libfastinfer",
    sources=["src/library.c"],
    depends=["fastinfer.h", "fastinfer_kernels.cuh", "onnx_mini.h"],
    include_dirs=["."],
    libraries=["m", "dl", "pthread"],
    # Python's own flags ask for debugging information, which is most of the time and the size.
    extra_compile_args=["-std=c99", "-g0"],
)
setup(
    ext_modules=[library],
    cmdclass={"build_ext": BuildPlainLibrary, "bdist_wheel": WheelForAnyPython},
)
