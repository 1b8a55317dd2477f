"""ONNX's node tests and the zoo, through the provider. `make test-provider-models` runs this."""

from collections import Counter

import onnxruntime as ort
import pytest
from harness import ROOT, assert_l2, load_case, oracle
from operators.backend_suite import all_cases, counts, inputs_of, judge
from provider_sessions import division, open_session, outputs_of, session_options

PLACES = ["cpu", pytest.param(0, marks=pytest.mark.real_gpu, id="gpu")]
ZOO = sorted((ROOT / "models/zoo").glob("*.*"))


def is_plain(info):
    """ONNX Runtime's `run` takes and gives only NumPy's own types."""
    return info.type.tensor_type.elem_type in (*range(1, 8), *range(9, 14))


def loads_on_its_own(model):
    try:
        return bool(ort.InferenceSession(model.SerializeToString(), session_options()))
    except Exception:
        return False


def outcome_of(place, case):
    graph, options = case.model.graph, session_options()
    if not counts(case) or not all(map(is_plain, [*graph.input, *graph.output])):
        return "of other types, or random"
    options.log_severity_level = 4
    try:
        session = open_session(place, case.model, options)
    except Exception as error:
        assert "fastinfer" not in str(error).lower() and not loads_on_its_own(case.model), error
        return "refused by ONNX Runtime"
    judge(case, outputs_of(session, inputs_of(case)))
    return "partly on ONNX Runtime's CPU" if division(session)[1] else "passed"


def test_node_tests():
    ort.set_default_logger_severity(4)
    outcomes, faults = Counter(), []
    for case in all_cases().values():
        try:
            outcomes[outcome := outcome_of("cpu", case)] += 1
            if outcome not in ("passed", "of other types, or random"):
                print(outcome, case.name)
        except Exception as fault:
            faults.append(f"{case.name}: {fault!r:.300}")
    print(dict(outcomes))
    assert not faults, "\n".join(faults)
    assert (
        outcomes["passed"]
        >= 0.97 * (outcomes["passed"] + outcomes["partly on ONNX Runtime's CPU"])
        > 1000
    )


def test_there_is_a_zoo():
    assert len(ZOO) >= 50


@pytest.mark.parametrize("folder", ZOO, ids=lambda folder: folder.name)
@pytest.mark.parametrize("place", PLACES)
def test_zoo_model_is_one_partition(place, folder):
    model, inputs = load_case(folder / "inputs")
    session = open_session(place, model)
    ours, left = division(session)
    assert (len(ours), left) == (1, [])
    assert_l2(outputs_of(session, inputs), oracle(model, inputs), 1e-4)
