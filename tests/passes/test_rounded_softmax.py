"""Fused attention does not round its softmax, but saturates it where its levels end. The levels
here are so fine that only their end matters."""

import numpy as np
import pytest
from gpu.test_attention import Attention
from gpu.test_attention_decode import STATE
from gpu.test_attention_features import HIDDEN, windowed
from harness import assert_close, oracle
from rewritten import after_passes

f32 = np.float32
HIGHEST = 0.2


class RoundedSoftmax(Attention):
    """`ends` are those of each rounding. No weight of the first head is near HIGHEST, of the second
    only in one row, and of the third in most rows."""

    def __init__(self, *ends, queries=40, keys=150, width=16, has_sinks=False, steps=65535):
        super().__init__()
        self.output(self.node("Neg", self.input(f32([0]), "tick"), name="tock"))
        random = np.random.default_rng(0)
        q, k, v = (f32(random.normal(size=(2, 3, rows, width))) for rows in (queries, keys, keys))
        gain = np.full((3, queries, 1), 0.1, f32)
        gain[1, -1] = gain[2] = 4
        q, k, v = (self.input(f32(np.float16(x))) for x in (q * gain / width**0.5, k, v))
        x = self.node("MatMul", q, self.node("Transpose", k, perm=[0, 1, 3, 2]))
        if has_sinks:
            x = self.node(
                "Add", x, self.node("Where", windowed(self, queries, keys, 90), f32(0), HIDDEN)
            )
            sinks = self.node("Expand", f32([0, 2, 6]).reshape(3, 1, 1), [2, 3, queries, 1])
            x = self.node("Concat", x, sinks, axis=-1)
        x = self.node("Softmax", x)
        if has_sinks:
            x = self.node("Slice", x, [0], [-1], [-1])
        for end in ends:
            levels = f32(end) / f32(steps), np.full(np.shape(end), 65535 - steps, np.uint16)
            x = self.node("DequantizeLinear", self.node("QuantizeLinear", x, *levels), *levels)
        self.output(self.node("MatMul", x, v))


def fused(cpu, model, *flags, **options):
    return [x for x in cpu.inspect(model, *flags, **options) if x["tactic"].startswith("attention")]


@pytest.mark.parametrize(
    ("ends", "clamps"),
    [
        ([HIGHEST], [True]),
        ([HIGHEST, 0.5], [True]),
        ([0.5, HIGHEST], [True]),
        ([1], [False]),
        ([[1, 0.5, HIGHEST]], []),
    ],
    ids=str,
)
def test_on_the_reference(cpu, tmp_path, ends, clamps):
    model = RoundedSoftmax(*ends, queries=4, keys=20)
    assert ["CLAMPS_WEIGHTS" in x["source"] for x in fused(cpu, model)] == clamps
    expected = oracle(model)
    assert_close(after_passes(cpu, model, expected, tmp_path, "90"), expected, 0, 3e-4)


def test_levels_that_end_a_step_short_of_one_cost_nothing(cpu):
    (launch,) = fused(cpu, RoundedSoftmax(255 / 256, steps=255))
    assert "CLAMPS_WEIGHTS" not in launch["source"]


@pytest.mark.parametrize("end", [1, HIGHEST])
def test_kernels_that_cannot_saturate_are_left_out(cpu, end):
    assert bool(fused(cpu, RoundedSoftmax(end, queries=1), STATE)) == (end == 1)
    (launch,) = fused(
        cpu, RoundedSoftmax(end, queries=70, width=32), "--fp16", architecture="sm_90"
    )
    assert any("pingpong" in name for name in launch["candidates"]) == (end == 1)


def check_in_tiles(cpu, gpu, tactic, has_sinks, *flags, **environment):
    model, flags = RoundedSoftmax(HIGHEST, has_sinks=has_sinks), (f"--tactic={tactic}", *flags)
    (launch,) = fused(cpu, model, *flags, architecture="sm_90")
    assert launch["tactic"].startswith(tactic)
    assert_close(gpu.run(model, *flags, **environment), oracle(model), 0, 4e-3)


def test_on_wgmma(cpu, gpu):
    if gpu.is_real and gpu.architecture != "sm_90":
        pytest.skip("needs a GPU with wgmma")
    check_in_tiles(cpu, gpu, "attention.wgmma", False, "--fp16", EMULATOR_CAPABILITY=90)


def test_with_sinks_and_a_window(cpu, gpu):
    check_in_tiles(cpu, gpu, "attention.mma", True, "--fp16")


@pytest.mark.real_gpu
@pytest.mark.parametrize(
    ("tactic", "flags"),
    [("mma", ""), ("mma", "--fp16 --asArch=sm_75"), ("fma", "--asArch=sm_75")],
)
def test_on_other_tiles(cpu, gpu, tactic, flags):
    check_in_tiles(cpu, gpu, f"attention.{tactic}", False, *flags.split())
