"""Compiles src/cuda/abi.h beside NVIDIA's own headers, with assertions that the two agree."""

import re
import subprocess

import pytest
from command_line import convolutions
from harness import ROOT
from toolkit import toolkit_file

ABI = ROOT / "src/cuda/abi.h"

# Our name for each field, and NVIDIA's.
SIDE_OF_COPY = {
    "x": "XInBytes",
    "y": "Y",
    "memory_type": "MemoryType",
    "host": "Host",
    "device": "Device",
    "array": "Array",
    "pitch": "Pitch",
}
STRUCTS = {
    "CUlaunchAttribute": {"id": "id", "gap": "pad", "value": "value"},
    "CUlaunchConfig": {
        **{f"grid[{i}]": f"gridDim{axis}" for i, axis in enumerate("XYZ")},
        **{f"block[{i}]": f"blockDim{axis}" for i, axis in enumerate("XYZ")},
        "shared_bytes": "sharedMemBytes",
        "stream": "hStream",
        "attributes": "attrs",
        "attribute_count": "numAttrs",
    },
    "CUmemPoolProps": {
        "allocation_type": "allocType",
        "handle_types": "handleTypes",
        "location_type": "location.type",
        "location": "location.id",
        "security": "win32SecurityAttributes",
    },
    "CUDA_MEMCPY2D": {
        **{f"from.{ours}": f"src{theirs}" for ours, theirs in SIDE_OF_COPY.items()},
        **{f"to.{ours}": f"dst{theirs}" for ours, theirs in SIDE_OF_COPY.items()},
        "bytes": "WidthInBytes",
        "rows": "Height",
    },
    "cublasLtMatmulHeuristicResult_t": {
        "algorithm": "algo",
        "workspace_bytes": "workspaceSize",
        "state": "state",
        "waves": "wavesCount",
        "reserved": "reserved",
    },
}

PRELUDE = """
#include <cublasLt.h>
#include <cuda.h>
#include <nvrtc.h>
#include <type_traits>

// Whether two types are passed alike, and so is what they point to, where we say what that is.
template <class Ours, class Theirs> constexpr bool alike() {
    if constexpr (std::is_void_v<Ours>) return true;
    else if constexpr (std::is_pointer_v<Ours> != std::is_pointer_v<Theirs>) return false;
    else if constexpr (std::is_pointer_v<Ours>)
        return alike<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
    else return sizeof(Ours) == sizeof(Theirs) &&
                std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;
}

template <class... Ours, class Status, class... Theirs>
constexpr bool alike(int (*)(Ours...), Status (*)(Theirs...)) {
    return alike<int, Status>() && (alike<Ours, Theirs>() && ...);
}

#define SAME_FUNCTION(name, parameters) \\
    static_assert(alike((int(*) parameters)0, (decltype(&name))0), #name);
#define SAME_FIELD(Type, ours, theirs) \\
    static_assert(offsetof(fi__##Type, ours) == offsetof(Type, theirs) && \\
                  sizeof fi__##Type().ours == sizeof Type().theirs, #ours);
"""


# Attaches as Nsight does, through NVIDIA's own declarations, and prints each range.
NVTX_TOOL = """
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

static int push(const char *label) { return printf("<%s", label); }
static int pop(void) { return puts(">"); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t find) {
    const NvtxExportTableCallbacks *callbacks = find(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table;
    unsigned size;
    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size)) return 0;
    *table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push;
    *table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop;
    return size >= NVTX_CBID_CORE_SIZE;
}
"""


def test_an_nvtx_tool_sees_each_launchs_nodes(emulator, tmp_path):
    tool = tmp_path / "tool.so"
    command = ["cc", "-shared", "-fPIC", f"-I{toolkit_file('include')}", "-xc", "-", "-o", tool]
    subprocess.run(command, input=NVTX_TOOL, text=True, check=True)
    emulator.run(convolutions("/stem"), NVTX_INJECTION64_PATH=tool)
    assert re.search(r"<Conv\+Relu: .*/stem/Conv.*/stem/Relu.*>", emulator.log), emulator.log


@pytest.fixture(scope="module")
def complaints():
    """Returns what the compiler says about some lines, which is nothing if they hold."""
    headers = toolkit_file("include")

    def compile_lines(lines):
        assert lines
        command = ["c++", "-std=c++17", "-fsyntax-only", "-w", f"-I{headers}", "-include", ABI]
        source = "\n".join([PRELUDE, *lines])
        return subprocess.run(
            [*command, "-xc++", "-"], input=source, capture_output=True, text=True, check=False
        ).stderr

    return compile_lines


def test_constants(complaints):
    names = re.findall(r"FI__(\w+) =", ABI.read_text())
    assert not complaints([f"static_assert(int(FI__{name}) == int({name}));" for name in names])


def test_structs(complaints):
    nested = {"CUDA_MEMCPY2D_side"}  # checked as fields of the struct that holds it
    assert set(re.findall(r"struct fi__(\w+) {", ABI.read_text())) == set(STRUCTS) | nested
    lines = ["static_assert(std::is_same_v<fi__address, CUdeviceptr>);"]
    for name, fields in STRUCTS.items():
        lines.append(f"static_assert(sizeof(fi__{name}) == sizeof({name}));")
        lines += [f"SAME_FIELD({name}, {ours}, {theirs})" for ours, theirs in fields.items()]
    assert not complaints(lines)


def test_functions(complaints):
    lists = re.findall(r"#define (FI__\w+_FUNCTIONS)", ABI.read_text())
    lines = ["static_assert(std::is_same_v<fi__cublasLtGetVersion, decltype(cublasLtGetVersion)>);"]
    assert not complaints(lines + [f"{functions}(SAME_FUNCTION)" for functions in lists])


def test_symbols_are_the_current_versions(complaints):
    """cuda.h renames outdated symbols with macros, which dlsym does not see."""
    names = re.findall(r"^ +X\((\w+),", ABI.read_text(), re.MULTILINE)
    names.remove("cuEventElapsedTime")  # its successor has the same signature, but needs CUDA 12.8
    assert not complaints([f"#ifdef {name}\n#error {name} is outdated\n#endif" for name in names])


def test_a_wrong_signature_is_noticed(complaints):
    wrong = "SAME_FUNCTION(cuMemAlloc_v2, (unsigned *address, size_t size))"
    assert "static assertion failed: cuMemAlloc_v2" in complaints([wrong])
