"""Compiles the shared library and the program into the package. The rest is in pyproject.toml."""

import os
import re
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

STACK_BYTES = 8 << 20  # as Linux gives a program, for deeply nested models


class BuildPlainFiles(build_ext):
    """Neither is an extension of Python's: they hold no version of it, and do not link with it."""

    def is_for_windows(self) -> bool:
        return self.plat_name.startswith(("win", "mingw"))

    def get_ext_filename(self, fullname: str) -> str:
        is_program = fullname.split(".")[-1] == "fastinfer"
        endings = (".dll", ".exe") if self.is_for_windows() else (".so", "")
        return os.path.join(*fullname.split(".")) + endings[is_program]

    def get_libraries(self, ext: Extension) -> list[str]:
        return [] if self.is_for_windows() else ["m", "dl", "pthread"]

    def get_export_symbols(self, ext: Extension) -> None:
        return None

    def windows_link_flag(self, ext: Extension, is_microsoft: bool) -> str:
        """A DLL exports only what it is told to."""
        if ext is program:
            return f"/STACK:{STACK_BYTES}" if is_microsoft else f"-Wl,--stack,{STACK_BYTES}"
        header = Path("fastinfer.h").read_text(encoding="utf-8")
        names = re.findall(r"^(?!static|typedef)\w[\w *]*?\b(fi_[a-z]\w*)\(", header, re.M)
        exports = Path(self.build_temp, "exports.def")
        exports.parent.mkdir(parents=True, exist_ok=True)
        exports.write_text("\n".join(["EXPORTS", *sorted(set(names)), ""]))
        return f"/DEF:{exports}" if is_microsoft else str(exports)

    def build_extension(self, ext: Extension) -> None:
        is_microsoft = self.compiler.compiler_type == "msvc"
        # C11 brings the standard preprocessor. Python's own flags ask gcc for debugging
        # information, which is most of the time and the size.
        microsoft_flags = ["/std:c11", "/utf-8", "/D_CRT_SECURE_NO_WARNINGS"]
        ext.extra_compile_args = microsoft_flags if is_microsoft else ["-std=c99", "-g0"]
        if self.is_for_windows():
            ext.extra_link_args = [self.windows_link_flag(ext, is_microsoft)]
        if ext is library:
            super().build_extension(ext)
            return
        objects = self.compiler.compile(
            ext.sources, self.build_temp, include_dirs=["."], extra_postargs=ext.extra_compile_args
        )
        # The library has just been built, and that is the slow step.
        objects += self.compiler.object_filenames([IMPLEMENTATION], output_dir=self.build_temp)
        self.compiler.link(
            self.compiler.EXECUTABLE,
            objects,
            self.get_ext_fullpath(ext.name),
            libraries=self.get_libraries(ext),
            extra_postargs=ext.extra_link_args,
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
    )


IMPLEMENTATION = "src/library.c"
library = built_from("libfastinfer", [IMPLEMENTATION, *glob("provider/*.c")], glob("provider/*.h"))
program = built_from("fastinfer", glob("cli/*.c"), [*glob("cli/*.h"), "cli/page.inc"])
setup(
    ext_modules=[library, program],
    cmdclass={"build_ext": BuildPlainFiles, "bdist_wheel": WheelForAnyPython},
)
