"""Compiles the shared library and the program into the package. The rest is in pyproject.toml."""

import os
from glob import glob

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext


class BuildPlainFiles(build_ext):
    """Neither is an extension of Python's, so their names hold no version of that."""

    def get_ext_filename(self, fullname: str) -> str:
        is_program = fullname.split(".")[-1] == "fastinfer"
        return os.path.join(*fullname.split(".")) + ("" if is_program else ".so")

    def build_extension(self, ext: Extension) -> None:
        if ext is library:
            super().build_extension(ext)
            return
        objects = self.compiler.compile(
            ext.sources, self.build_temp, include_dirs=["."], extra_postargs=ext.extra_compile_args
        )
        # The library has just been built, and that is the slow step.
        objects += self.compiler.object_filenames([IMPLEMENTATION], output_dir=self.build_temp)
        self.compiler.link_executable(
            objects, self.get_ext_fullpath(ext.name), libraries=ext.libraries
        )


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def built_from(name: str, sources: list[str], headers: list[str]) -> Extension:
    return Extension(
        f"fastinfer.{name}",
        sources=sorted(sources),
        depends=["fastinfer.h", "fastinfer_kernels.cuh", "onnx_mini.h", *headers],
        include_dirs=["."],
        libraries=["m", "dl", "pthread"],
        # Python's own flags ask for debugging information, which is most of the time and the size.
        extra_compile_args=["-std=c99", "-g0"],
    )


IMPLEMENTATION = "src/library.c"
library = built_from("libfastinfer", [IMPLEMENTATION, *glob("provider/*.c")], glob("provider/*.h"))
program = built_from("fastinfer", glob("cli/*.c"), [*glob("cli/*.h"), "cli/page.inc"])
setup(
    ext_modules=[library, program],
    cmdclass={"build_ext": BuildPlainFiles, "bdist_wheel": WheelForAnyPython},
)
