"""The calls for a program that runs fastinfer inside another runtime: see scenarios/embedding.c."""

import pytest


@pytest.mark.parametrize(
    "scenario",
    ["stream_for_each_run", "allocated_outputs", "outputs_over_inputs", "memory_without_cuda"],
)
def test_scenario(gpu, play, scenario):
    play(gpu, scenario)
