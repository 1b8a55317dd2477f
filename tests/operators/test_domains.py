"""An operator is found by domain and name, at its own domain's opset. See contrib_operators.c."""

from dataclasses import replace

import numpy as np
import pytest
from harness import Model, made
from onnx import helper

CONTRIB = "test.contrib"
X = np.float32([-1, 2])


@pytest.fixture
def contrib(cpu):
    return replace(cpu, program=made("build/contrib_operators"))


def model_of(*versions: int) -> Model:
    m = Model(23)
    m.domains += [helper.make_opsetid(CONTRIB, version) for version in versions]
    return m


def add(m: Model, domain: str, operator: str, **attributes) -> str:
    y = m.output(m.node(operator, m.input(X), **attributes))
    m.nodes[-1].domain = domain
    return y


def unchecked(m: Model):
    """Shape inference would refuse a node whose domain is not imported."""
    outputs = map(helper.make_empty_tensor_value_info, m.outputs)
    graph = helper.make_graph(m.nodes, "test", m.inputs, list(outputs))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", m.opset), *m.domains])


@pytest.mark.parametrize(
    ("versions", "factor"), [([1], 10), ([2], 10), ([3], 30), ([49], 30), ([3, 1], 30), ([], 50)]
)
def test_one_name_in_two_domains(contrib, versions, factor):
    m = model_of(*versions)
    standard, other = add(m, "", "Relu"), add(m, CONTRIB, "Relu")
    outputs = contrib.run(unchecked(m), inputs=m.feeds)
    assert outputs[standard].tolist() == [0, 2]
    assert outputs[other].tolist() == (X * factor).tolist()


@pytest.mark.parametrize(("own", "factor"), [([3], 30), ([], 10)])
def test_a_function_has_its_own_opsets_or_else_the_models(contrib, own, factor):
    m = model_of(1)
    y = add(m, "local", "F")
    model = unchecked(m)
    body = [helper.make_node("Relu", ["x"], ["y"], domain=CONTRIB)]
    model.functions.append(
        helper.make_function("local", "F", ["x"], ["y"], body, model_of(*own).domains)
    )
    assert contrib.run(model, inputs=m.feeds)[y].tolist() == (X * factor).tolist()


def test_no_domain_borrows_anothers_rows(contrib):
    m = model_of(1)
    add(m, "", "Twice")
    add(m, "", "Relu", flavour=1)
    add(m, CONTRIB, "Relu", flavour=1)
    add(m, CONTRIB, "Sigmoid")
    add(m, CONTRIB, "Attention")
    add(m, "elsewhere", "Relu")
    add(m, "", f"{CONTRIB}.Twice")
    assert (
        "6 unsupported nodes: Twice (1), Relu with attribute flavour (1), test.contrib.Sigmoid (1),"
        " Attention of opset 1 (1), elsewhere.Relu (1), test.contrib.Twice (1)."
    ) in contrib.refusal(unchecked(m), inputs=m.feeds)


@pytest.mark.parametrize("domain", ["", "TRT", CONTRIB, "elsewhere"])
def test_a_tensorrt_plugin_is_in_any_domain(contrib, domain):
    m = model_of(0)
    boxes, scores = m.input(np.float32([[[0, 0, 1, 1]]])), m.input(np.float32([[[0.9]]]))
    count = m.output(m.node("EfficientNMS_TRT", boxes, scores))
    m.nodes[-1].domain = domain
    assert contrib.run(unchecked(m), inputs=m.feeds)[count].tolist() == [[1]]
