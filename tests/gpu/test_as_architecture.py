"""One GPU runs the plan of another architecture, and what is known of each card is right."""

import json
import re

import numpy as np
import pytest
from harness import Model, assert_l2, oracle, stage

AS_HOPPER = {"EMULATOR_CAPABILITY": 90}


def convolution():
    random, model = np.random.default_rng(0), Model()
    x = model.input(random.standard_normal((1, 16, 9, 9), np.float32))
    y = model.node("Conv", x, random.standard_normal((32, 16, 3, 3), np.float32))
    model.output(model.node("Relu", y))
    return model


def trace_of(emulator, *flags, **environment):
    model = convolution()
    flags += "--fp16", "--tactic=mma.64x32"  # guesses follow the real GPU's rates
    outputs = emulator.run(model, *flags, EMULATOR_TRACE=1, **environment)
    assert_l2(outputs, oracle(model), 2e-3)
    return re.findall(r"^launch .*", emulator.log, re.M)


@pytest.mark.parametrize("capability", [75, 86, 120])
def test_the_launches_are_those_of_the_other_card(emulator, capability):
    own = trace_of(emulator, EMULATOR_CAPABILITY=capability)
    assert trace_of(emulator, f"--asArch=sm_{capability}", **AS_HOPPER) == own
    assert trace_of(emulator, FASTINFER_AS_ARCH=f"sm_{capability}", **AS_HOPPER) == own
    assert any("early" in launch for launch in own) == (capability == 120)


def test_kernels_and_tuning_are_kept_apart(emulator, tmp_path):
    def work_done(capability, *flags):
        settings = {"EMULATOR_CAPABILITY": capability, "FASTINFER_CACHE_DIR": tmp_path}
        flags += "--fp16", "--verbose", "--tactic=gemm,mma"
        emulator.run(convolution(), *flags, tune=True, **settings)
        return set(re.findall(r"\b(compiled|tuned) ", emulator.log))

    for arguments in [86], [80, "--asArch=sm_86"], [80]:
        assert work_done(*arguments) == {"compiled", "tuned"}
    assert not work_done(80, "--asArch=sm_86") | work_done(80, "--asArch=sm_80")


@pytest.mark.parametrize(
    ("capability", "other", "message"),
    [
        (86, "sm_80", "is sm_86, and cannot run as sm_80, which has more shared memory"),
        (89, "sm_120", "cannot run as sm_120, which has instructions that it lacks"),
    ],
)
def test_what_the_gpu_cannot_pass_for_is_refused(emulator, capability, other, message):
    flag = f"--asArch={other}"
    assert message in emulator.refusal(convolution(), flag, EMULATOR_CAPABILITY=capability)


@pytest.mark.parametrize("name", ["sm_70", "turing"])
def test_a_wrong_name_is_refused_on_the_cpu_too(cpu, tmp_path, name):
    flags = "--device=cpu", "--dumpOutput", f"--asArch={name}"
    arguments = *stage(convolution(), None, tmp_path), *flags
    assert cpu.execute(cpu.program, "run", *arguments).returncode == 2
    assert f'"{name}" is not an architecture' in cpu.log


def profile_of(emulator, folder, *flags, **environment):
    """The figures that its page holds."""
    folder.mkdir()
    arguments = *stage(convolution(), None, folder), f"--exportHtml={folder / 'page.html'}", *flags
    timing = (
        "--fp16",
        "--noTuning",
        "--tactic=direct",
        "--duration=0",
        "--warmUp=0",
        "--iterations=1",
    )
    process = emulator.execute(emulator.program, "profile", *arguments, *timing, **environment)
    assert process.returncode == 0, emulator.log
    found = re.findall(
        r'"(device|peakFlops|peakBytes)": ?("[^"]*"|[\d.e+]+)', (folder / "page.html").read_text()
    )
    return {name: json.loads(value) for name, value in found}


def test_reports_name_both_architectures(emulator, tmp_path):
    profile = profile_of(emulator, tmp_path / "run", "--asArch=sm_86")
    assert profile["device"] == "Emulated sm_80 as sm_86"


def test_a_geforce_card_adds_in_float32_at_half_the_rate(emulator, tmp_path):
    geforce, workstation = (
        profile_of(emulator, tmp_path / name, EMULATOR_CAPABILITY=86, EMULATOR_NAME=name)
        for name in ("NVIDIA GeForce RTX 3090", "NVIDIA RTX A6000")
    )
    assert geforce["peakFlops"] == pytest.approx(workstation["peakFlops"] / 2)


def test_an_orins_bandwidth_follows_its_cache_and_not_its_drivers_clock(emulator, tmp_path):
    """The emulator has a 64th of the L2 of an AGX Orin, whose memory moves 205 GB/s."""
    profile = profile_of(emulator, tmp_path / "run", EMULATOR_CAPABILITY=87)
    assert profile["peakBytes"] == pytest.approx(205e9 / 64, rel=1e-4)
