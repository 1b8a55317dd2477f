"""`make bench-decode` at a tiny size, with no GPU. `make test-loops` runs this."""

import subprocess
import sys

from harness import ROOT


def figures(*arguments):
    command = [sys.executable, "-m", "bench.decode", "--brief", *arguments]
    printed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout
    return [line.strip("| ").split(" | ") for line in printed.splitlines()[2:]]


def test_every_form_gives_pytorchs_logits():
    rows = figures("--device=cpu", "tiny", "tiny_untied", "logits")
    assert len(rows) == 12 and all(0 < float(row[-1]) < 0.01 for row in rows), rows


def test_every_loop_runs():
    parts = "held", "step", "long", "batch", "prompt", "weights", "fed_back", "pytorch"
    rows = figures("--device=idle", "tiny", *parts)
    assert [row[1] for row in rows] == ["plain"] * 10 + ["gqa"] * 10 + ["int4"] * 11 + ["PyTorch"]
    assert not [row for row in rows if "failed" in row[-1]]
