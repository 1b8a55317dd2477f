"""On each card, conv_mma's variants spill nothing, and as many blocks fit a multiprocessor as the
cost model counts on. FASTINFER_TEST_VARIANTS=1000 tries all of them."""

import os
import re

import pytest
from compilers.test_kernels import check_compiles, nvrtc, residual_block  # noqa: F401

MOST_VARIANTS = int(os.environ.get("FASTINFER_TEST_VARIANTS", 2))
REGISTERS_OF_A_SCHEDULER, SCHEDULERS = 16384, 4
# Of a multiprocessor: KiB of shared memory, and threads.
CARDS = {"sm_75": (64, 1024), "sm_80": (164, 2048), "sm_86": (100, 1536), "sm_120": (100, 1536)}
CASES = [
    ("sm_75", "--fp16", "mma"),
    ("sm_75", "--bf16", "fma"),
    ("sm_75", "--noTF32", "fma"),
    ("sm_80", "--fp16", "mma"),
    ("sm_86", "--fp16", "mma"),
    ("sm_86", "--fp16 --fp16Sums", "mma.*sum16"),
    ("sm_86", "--noTF32", "mma"),
    ("sm_86", "--noTF32", "fma"),
    ("sm_120", "--fp16", "mma"),
    ("sm_120", "", "mma"),
]


def area(name):
    rows, columns = re.search(r"(\d+)x(\d+)", name).groups()
    return int(rows) * int(columns)


def setting(source, name):
    return int(re.search(rf"\b{name} = (\d+)", source)[1])


@pytest.mark.parametrize(("architecture", "flags", "family"), CASES)
def test_the_blocks_fit(nvrtc, cpu, architecture, flags, family):  # noqa: F811
    model, (kib, most_threads) = residual_block(256, 64), CARDS[architecture]

    def block(tactic):
        arguments = *flags.split(), f"--tactic=block:{tactic}"
        launches = cpu.inspect(model, *arguments, architecture=architecture)
        return next(x for x in launches if "block" in x["nodes"] and x["candidates"])

    # All splits share a kernel.
    names = [x for x in block(family)["candidates"] if re.match(f"{family}(?!.*split[48])", x)]
    assert len(names) >= 5
    for name in sorted(names, key=area, reverse=True)[:MOST_VARIANTS]:
        launch = block(name)
        source = launch["source"]
        blocks = setting(source, "OCCUPANCY")
        warps = blocks * setting(source, "WARPS_M") * setting(source, "WARPS_N")
        reserve = 0 if architecture == "sm_75" else 1024  # the system's, for each block
        fits = f"static_assert({blocks} * (STAGES * STAGE_BYTES + {reserve}) <= {kib << 10});"
        report = check_compiles(nvrtc, launch | {"source": source + fits}, architecture)
        registers = -(-int(re.search(r"Used (\d+) registers", report)[1]) // 8) * 8
        assert -(-warps // SCHEDULERS) * 32 * registers <= REGISTERS_OF_A_SCHEDULER, report
        assert 32 * warps <= most_threads, name
        assert " 0 bytes stack frame" in report, report
