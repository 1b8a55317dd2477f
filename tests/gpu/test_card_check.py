"""The command with which an owner checks a card."""

import re
import sys

from harness import ROOT


def check_card(device, tmp_path, *arguments, **environment):
    command = sys.executable, "-m", "bench.card", f"--out={tmp_path / 'card.md'}", "--workloads"
    settings = {"FASTINFER_PROGRAM": device.program, "PYTHONPATH": ROOT, **environment}
    status = device.execute(*command, *arguments, **settings).returncode
    return status, (tmp_path / "card.md").read_text()


def test_every_variant_is_counted(gpu, tmp_path):
    arguments = "--layers=attention", "--precisions=fp16", "--flags=--asArch=sm_75"
    status, report = check_card(gpu, tmp_path, *arguments)
    assert status == 0, report
    assert re.search(r"\| attention\.mma +\| 4 of 4, \d\.\de-04 ", report)
    assert "Nothing was wrong." in report


def test_a_card_that_computes_wrongly_is_caught(idle, tmp_path):
    status, report = check_card(idle, tmp_path, "--layers=attention", "--precisions=exact")
    assert status == 1
    assert re.search(r"\| attention\.mma +\| 0 of \d", report)
    assert "- attention.mma.64x32 on attention, exact: " in report
