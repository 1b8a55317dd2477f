"""Shrunk architectures that `python -m bench.zoo` has exported, at sizes that were not traced."""

import pytest
from harness import ROOT, assert_l2, load_case, oracle

FOLDERS = sorted((ROOT / "models/zoo").glob("*.*"))


def test_both_exporters_gave_enough_architectures():
    names = [folder.stem for folder in FOLDERS]
    assert len({name for name in names if names.count(name) == 2}) >= 25


def assert_agrees(device, folder, *flags):
    model, inputs = load_case(folder / "inputs")
    assert_l2(device.run(model, *flags, inputs=inputs), oracle(model, inputs), 1e-4)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_reference(cpu, folder):
    assert_agrees(cpu, folder)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_exact(gpu, folder):
    assert_agrees(gpu, folder, "--noTF32")
