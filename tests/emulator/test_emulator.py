"""The emulator computes what a GPU does, and catches planted faults.

Tests of sound kernels use the real GPU when there is one, which holds the twins to the hardware.
"""

import re
import subprocess

import numpy as np
import pytest
from harness import BFLOAT16, EMULATOR, ROOT, Crash, assert_close

PTX_HEADER = ROOT / "src/kernels/ptx.cuh"
KERNEL = """
#include "ptx.cuh"
struct Arguments { u32 *data; };
extern "C" __global__ __launch_bounds__(128) void probe(const __grid_constant__ Arguments a) {
    u32 *data = a.data + blockIdx.x * blockDim.x, *shared = (u32 *)shared_memory();
    u32 t = threadIdx.x;
    BODY
}
"""
WORDS = np.arange(128, dtype=np.uint32)


@pytest.fixture
def launch(tmp_path):
    """Returns the array as the kernel left it, or None if the launch was refused."""

    def run(device, body, array=WORDS, grid=2, block=64, shared=256):
        source, data = tmp_path / "probe.cu", tmp_path / "data"
        source.write_text(KERNEL.replace("BODY", body))
        data.write_bytes(array.tobytes())
        probe = device.build("probe")
        if device.execute(probe, source, PTX_HEADER, data, grid, block, shared).returncode:
            return None
        return np.frombuffer(data.read_bytes(), array.dtype).reshape(array.shape)

    return run


# Each body reverses a block's words, provided that it has the statement in brackets.
REVERSALS = {
    "barrier": "shared[t] = data[t]; [[__syncthreads();]] data[t] = shared[63 - t];",
    "barrier before reuse": """
        shared[t] = data[t]; __syncthreads();
        u32 word = shared[63 - t]; [[__syncthreads();]]
        shared[t] = 0; data[t] = word;""",
    "wait": """
        if (t < 16) copy_async<IN_L2, true>(shared_address(shared + 4 * t), data + 4 * t, 16, true);
        commit_copies(); [[await_copies<0>();]] __syncthreads();
        data[t] = shared[63 - t];""",
    "commit": """
        if (t < 16) copy_async<IN_L1, true>(shared_address(shared + 4 * t), data + 4 * t, 16, true);
        commit_copies(); [[commit_copies();]] await_copies<1>(); __syncthreads();
        data[t] = shared[63 - t];""",
}
REVERSED = WORDS.reshape(2, 64)[:, ::-1].ravel()


@pytest.mark.parametrize("name", REVERSALS)
def test_synchronised_kernel_is_right(gpu, launch, name):
    assert_close(launch(gpu, re.sub(r"\[\[|]]", "", REVERSALS[name])), REVERSED)


@pytest.mark.parametrize("name", REVERSALS)
def test_missing_synchronisation_spoils_the_result(emulator, launch, name):
    result = launch(emulator, re.sub(r"\[\[.*]]", "", REVERSALS[name]))
    assert np.count_nonzero(result != REVERSED) >= 64


FAULTS = {
    "global overrun": ("data[t + 1] = 0;", "heap-buffer-overflow"),
    "shared overrun": ("shared[t + 1] = 0;", "heap-buffer-overflow"),
    "local overrun": (
        "u32 own[63] = {}; own[t] = t; data[t] = own[data[t] % 63];",
        "index 63 out of bounds",
    ),
    "misaligned load": ("*(uint4 *)shared = *(const uint4 *)(data + 1);", "misaligned"),
    "misaligned store": ("*(uint2 *)(shared + 1) = uint2{t, t};", "misaligned"),
    "misaligned copy": (
        "copy_async<IN_L1, true>(shared_address(shared), data + 1, 16, true);",
        "misaligned",
    ),
    "copy from beyond": (
        "copy_async<IN_L1, true>(shared_address(shared), data + 64, 4, true);",
        "overflow",
    ),
    "copy to beyond": (
        "copy_async<IN_L1, true>(shared_address(shared + 64), data, 0, true);",
        "overruns",
    ),
    "misaligned matrix": ("u32 m[4]; load_matrices(m, shared_address(shared + 2));", "misaligned"),
    "divergent shuffle": ("if (t % 2) __shfl_sync(~0u, t, 1); __syncthreads();", "diverges"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_reported(emulator, launch, name):
    body, report = FAULTS[name]
    with pytest.raises(Crash, match=report):
        launch(emulator, body)


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"block": 256}, "launch bounds"),
        ({"shared": 49 << 10}, "attribute"),
        ({"grid": 0}, "empty"),
    ],
)
def test_launch_beyond_the_limits_is_refused(emulator, launch, limits, reason):
    assert launch(emulator, "data[0] = 0;", **limits) is None
    assert reason in emulator.log


def test_shared_memory_starts_poisoned(emulator, launch):
    assert np.isnan(launch(emulator, "data[t] = shared[t]; shared[t] = 0;").view(np.float32)).all()


def test_shuffles_and_early_return(gpu, launch):
    body = """
        if (t >= 32) return;
        double sum = data[t];
        for (int step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
        __syncthreads();
        data[t] = u32(sum) + __shfl_sync(~0u, t, 31 - t);"""
    expected = WORDS.reshape(2, 64).copy()
    expected[:, :32] = expected[:, :32].sum(axis=1, keepdims=True) + np.arange(32)[::-1]
    assert_close(launch(gpu, body), expected.ravel())


def test_short_copy_is_filled_with_zeros(gpu, launch):
    body = """
        copy_async<IN_L2, true>(shared_address(shared + 4 * t), data + 4 * t, t % 5 * 4, t < 16);
        commit_copies(); await_copies<0>(); __syncthreads();
        data[t] = shared[t];"""
    assert_close(launch(gpu, body), WORDS * (WORDS % 4 < WORDS % 64 // 4 % 5))


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", BFLOAT16)])
def test_rounding_matches_numpy(gpu, launch, name, dtype):
    # Every exponent, with mantissas at, just under and just over each kind of tie.
    heads = np.arange(1 << 14, dtype=np.uint32) << 18
    tails = np.array([0, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x18000, 0x3F000], "u4")
    words = (heads[:, None] | tails).ravel()
    body = f"data[t] = pack_pair({name}(), 0.f, __uint_as_float(data[t])) >> 16;"
    result = launch(gpu, body, words, grid=words.size // 64)
    with np.errstate(over="ignore", invalid="ignore"):
        assert_close(result.astype("u2").view(dtype), words.view("f4").astype(dtype), 0, 0)


def test_every_half_widens_exactly(gpu, launch):
    words = np.arange(1 << 16, dtype=np.uint32)
    result = launch(gpu, "data[t] = __float_as_uint(widen(f16{u16(data[t])}));", words, grid=1024)
    assert_close(result.view("f4"), words.astype("u2").view("f2").astype("f4"), 0, 0)


@pytest.mark.parametrize(
    ("name", "dtype"), [("f16", np.float16), ("bf16", BFLOAT16), ("float", np.float32)]
)
def test_tensor_core_tile(gpu, launch, name, dtype):
    """Two matrices of 16 rows of 32 bytes are replaced by 1 + A B', which is as large."""
    body = f"""
        for (u32 i = t; i < 256; i += 32) shared[i] = data[i];
        __syncthreads();
        u32 left[4], right[4], row = shared_address(shared) + t % 16 * 32 + t / 16 * 16;
        load_matrices(left, row);
        load_matrices(right, row + 512);
        for (u32 half = 0; half < 2; half++) {{
            float sum[4] = {{1, 1, 1, 1}};
            mma({name}(), sum, left, right[half], right[half + 2]);
            for (u32 i = 0; i < 4; i++)
                data[(t / 4 + i / 2 * 8) * 16 + half * 8 + t % 4 * 2 + i % 2] =
                    __float_as_uint(sum[i]);
        }}"""
    depth = 32 // np.dtype(dtype).itemsize
    left, right = operands = np.random.default_rng(0).integers(-9, 10, (2, 16, depth))
    result = launch(gpu, body, operands.astype(dtype), grid=1, block=32, shared=1024)
    assert_close(result.view("f4").reshape(16, 16), (1 + left @ right.T).astype("f4"), 0, 0)


def test_driver_rules_are_enforced(emulator):
    assert emulator.execute(emulator.build("probe"), "rules").returncode == 0


def test_leaked_handle_is_reported(emulator):
    with pytest.raises(Crash, match="a stream has leaked"):
        emulator.execute(emulator.build("probe"), "leak")


def test_exports_are_those_of_the_abi():
    declared = re.findall(r"^ +X\((\w+),", (ROOT / "src/cuda/abi.h").read_text(), re.MULTILINE)
    declared.append("cublasLtGetVersion")
    libraries = [
        EMULATOR / name for name in ("libcuda.so.1", "libnvrtc.so.13", "libcublasLt.so.13")
    ]
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", *libraries], text=True)
    assert sorted(re.findall(r"^\w+ \w (\w+)$", symbols, re.MULTILINE)) == sorted(declared)


def test_every_wrapper_has_a_twin():
    def wrappers(path):
        return set(re.findall(r"DEVICE \w+ \*?(\w+)\(", path.read_text()))

    assert wrappers(ROOT / "tests/emulator/ptx.cuh") == wrappers(PTX_HEADER)
