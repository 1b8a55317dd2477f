"""ONNX's own node tests: each passes, or is refused as unsupported."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from backend_suite import all_cases, counts, inputs_of, judge, reference_results
from harness import ROOT, gpu_device
from onnx import compose, helper
from operator_page import page

CASES_IN_A_MODEL = 24


def test_on_the_reference_and_in_the_manual():
    """One test, so that one process runs the cases once."""
    refusals = [why for name, why in reference_results().items() if counts(all_cases()[name])]
    assert refusals.count("") >= 0.97 * len(refusals)
    assert (ROOT / "docs/operators.md").read_text() == page(), "run `make operator-page`"


def run_together(cases):
    """Side by side in one model, since starting CUDA takes longer than most cases do."""
    parts = [compose.add_prefix(case.model, f"{i}.") for i, case in enumerate(cases)]
    model = helper.make_model(
        helper.make_graph([], "cases", [], []),
        opset_imports=parts[0].opset_import,
        ir_version=max(part.ir_version for part in parts),
    )
    inputs = {}
    for i, case in enumerate(cases):
        model.graph.MergeFrom(parts[i].graph)
        inputs |= {f"{i}.{name}": array for name, array in inputs_of(case).items()}
    outputs = gpu_device().run(model, "--noTF32", inputs=inputs)
    return [
        {info.name: outputs[f"{i}.{info.name}"] for info in case.model.graph.output}
        for i, case in enumerate(cases)
    ]


def faults_on_the_gpu(cases):
    try:
        results = run_together(cases)
    except AssertionError as fault:
        if len(cases) == 1:
            return [f"{cases[0].name}: {fault!r:.600}"]
        halves = cases[::2], cases[1::2]
        return [line for half in halves for line in faults_on_the_gpu(half)] or [repr(fault)]
    faults = []
    for case, actual in zip(cases, results, strict=True):
        try:
            judge(case, actual)
        except AssertionError as fault:
            faults.append(f"{case.name}: {fault!r:.600}")
    return faults


@pytest.mark.real_gpu
def test_the_gpu_passes_what_the_reference_passes():
    by_opsets = defaultdict(list)
    for name, refusal in reference_results().items():
        if not refusal and counts(case := all_cases()[name]):
            by_opsets[str(case.model.opset_import)].append(case)
    bundles = [
        cases[start : start + CASES_IN_A_MODEL]
        for cases in by_opsets.values()
        for start in range(0, len(cases), CASES_IN_A_MODEL)
    ]
    with ThreadPoolExecutor(8) as pool:
        faults = [line for lines in pool.map(faults_on_the_gpu, bundles) for line in lines]
    assert bundles and not faults, "\n".join(faults)
