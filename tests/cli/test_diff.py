"""`diff` on profiles that are written here, in our form and in trtexec's."""

import json
import re

import pytest
from command_line import CONTROL_CHARACTER


def ours(ms, *nodes):
    return {"name": " + ".join(nodes), "medianMs": ms, "label": nodes[0], "nodes": nodes}


def theirs(ms, name):
    return {"name": name, "timeMs": 10 * ms, "averageMs": ms, "medianMs": ms, "percentage": 1}


@pytest.fixture
def diff(cpu, tmp_path):
    """Gives the exit status, and the change in each row by its label, in order."""

    def run(before, after, *flags):
        for name, layers in [("a.json", before), ("b.json", after)]:
            text = layers if isinstance(layers, str) else json.dumps([{"count": 10}, *layers])
            (tmp_path / name).write_text(text)
        paths = tmp_path / "a.json", tmp_path / "b.json"
        process = cpu.execute(cpu.program, "diff", *paths, *flags, COLUMNS=200)
        rows = re.findall(r"^ *([-+][\d.]+)(?: +\S+){3} +(\S+)", process.stdout, re.MULTILINE)
        return process.returncode, [(label, float(change)) for change, label in rows]

    return run


def test_layers_are_matched_by_node_though_fusion_differs(diff):
    before = [ours(1, "conv", "relu"), ours(2, "dot", "bias"), ours(1, "pool"), ours(1, "same")]
    after = [ours(1, "conv"), ours(0.5, "relu"), ours(5, "dot", "bias"), ours(1, "same")]
    assert diff(before, [*after, ours(0.25, "pool")]) == (
        0,
        [("dot", 3), ("conv", 0.5), ("pool", -0.75)],
    )


def test_a_node_in_many_layers_does_not_join_them(diff):
    before = [ours(1, "one", "concat"), ours(1, "two", "concat")]
    after = [ours(2, "one", "concat"), ours(0.5, "two", "concat")]
    assert diff(before, after) == (0, [("one", 1), ("two", -0.5)])


def test_tensorrts_names_are_taken_apart(diff):
    before = [
        theirs(1, "Reformatting CopyNode for Input Tensor 0 to /a/Conv + /a/Relu"),
        theirs(2, "/a/Conv + /a/Relu"),
        theirs(2, "PWN(PWN(/b/Sigmoid), /b/Mul)"),
        theirs(37, "{ForeignNode[ReduceMean_699...Mul_764]}"),
    ]
    after = [ours(1, "/a/Conv", "/a/Relu"), ours(1, "/b/Sigmoid", "/b/Mul")]
    after += [ours(1, "ReduceMean_699"), ours(1, "MatMul_720"), ours(1, "Mul_764")]
    assert diff(before, after) == (
        0,
        [("{ForeignNode[ReduceMean_699...Mul_764]}", -34), ("/a/Conv", -2), ("/b/Sigmoid", -1)],
    )


@pytest.mark.parametrize(
    ("times", "status"), [((5, 5), 0), ((5.5, 5.4), 0), ((5.6, 5.6), 1), ((7, 3), 1)], ids=str
)
def test_the_threshold_gives_the_exit_status(diff, times, status):
    after = [ours(times[0], "one"), ours(times[1], "two")]
    assert diff([ours(5, "one"), ours(5, "two")], after, "--threshold=10")[0] == status


def test_names_stay_text(cpu, diff):
    name = '\x1b[2J"猫😀'
    assert diff([ours(1, name)], [ours(2, name)]) == (0, [('\\x1b[2J"猫😀', 1)])
    assert not CONTROL_CHARACTER.search(cpu.log)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"medianMs": 1}',
        '[{"name": "x"}]',
        '[{"name": "x", "medianMs": "1"}]',
        '[{"name": "x", "medianMs": -1}]',
        '[{"name": "x", "medianMs": 1',
        "[" * 100_000,
    ],
    ids=lambda text: text[:32],
)
def test_a_bad_profile_is_named(cpu, diff, text):
    assert diff([ours(1, "x")], text) == (1, [])
    assert "b.json" in cpu.log
