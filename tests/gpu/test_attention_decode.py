"""Attention in the steps of a loop: flash decoding, and the softmax as an output."""

import re

import numpy as np
import pytest
from command_line import succeed
from decoders import Decoder
from gpu.test_attention import EXACT, LIMITS, Attention, additive
from harness import assert_close, assert_l2, file_name, idle_device, load_array, oracle, serialized
from held_state import outcomes_of

VARIANTS = ["group.w4", "group.w8", "head.w8", "head.w16", "cluster"]
TENSOR_CORE_VARIANTS = ["mma.w8", "mma.cluster4", "mma.cluster8", "mma.cluster16"]
STATE = "--state=tick:tock"


class Stepping(Attention):
    """It has a state, whatever else it computes, and so is planned as a loop."""

    def __init__(self, dtype=np.float32, opset=21):
        super().__init__(dtype)
        self.opset = opset
        self.output(self.node("Neg", self.input(np.float32([0]), "tick"), name="tock"))

    def varying(self, name, *shape, dtype=None):
        return self.input(np.zeros((), dtype or self.dtype), name, shape)


def run_steps(device, model, feeds, folder, *flags, tune=False, **environment):
    """Each step's outputs, by name."""
    (folder / "model.onnx").write_bytes(serialized(model))
    for step, feed in enumerate(feeds):
        (folder / f"in/{step}").mkdir(parents=True)
        for name, array in feed.items():
            np.save(folder / f"in/{step}" / file_name(name), array)
    run = ["run", folder / "model.onnx", STATE, f"--steps={len(feeds)}", *flags]
    run += [] if tune else ["--noTuning"]
    succeed(device, *run, f"--inputDir={folder}/in", f"--outputDir={folder}/out", **environment)
    return [
        {name: load_array(folder / f"out/{step}" / file_name(name)) for name in model.outputs[1:]}
        for step in range(len(feeds))
    ]


def expected_of(model, feed):
    outputs = oracle(model, feed | {"tick": np.float32([0])})
    return {name: outputs[name] for name in model.outputs[1:]}


def check_steps(device, model, feeds, folder, flag, *flags, **environment):
    results = run_steps(device, model, feeds, folder, flag, *flags, **environment)
    for result, feed in zip(results, feeds, strict=True):
        assert_l2(result, expected_of(model, feed), LIMITS[flag])
    return results


def launches_of(cpu, model, feed, *flags, **options):
    """All but those of the state, and the table's writer."""
    launches = cpu.inspect(model, STATE, *flags, inputs=feed, **options)
    return [x for x in launches if x["tactic"] != "arguments" and x["nodes"] != ["tock"]]


class Grouped(Stepping):
    """Grouped-query attention with a bias, as exporters spell it."""

    def __init__(self, group=3, width=64, dtype=np.float32, shows_weights=False):
        super().__init__(dtype)
        self.group, self.width = group, width
        q = self.varying("q", "batch", 2 * group, "queries", width)
        k, v = (self.repeated(self.varying(name, "batch", 2, "keys", width)) for name in "kv")
        bias = self.varying("bias", "batch", 1, "queries", "keys")
        weights = self.node("Softmax", self.node("Add", self.scores(q, k, width=width), bias))
        self.output(self.merge(self.node("MatMul", weights, v)))
        if shows_weights:
            self.output(weights)

    def repeated(self, x):
        x = self.node("Expand", self.node("Unsqueeze", x, [2]), [1, 1, self.group, 1, 1])
        return self.reshape(x, 0, 2 * self.group, -1, self.width)

    def feed(self, batch, queries, keys, fill=None):
        """The first row is whole, the second padded on the left, and a third all padding."""
        fill = fill or np.finfo(self.dtype).min
        keep = np.arange(keys) >= np.array([0, keys * 2 // 3, keys])[:batch, None, None, None]
        return {
            "q": self.array(batch, 2 * self.group, queries, self.width),
            "k": self.array(batch, 2, keys, self.width),
            "v": self.array(batch, 2, keys, self.width),
            "bias": additive(keep.repeat(queries, 2), fill, self.dtype),
        }


def needs_of(device, variant):
    """The environment in which the device runs it."""
    if "cluster16" in variant and device.kind != "gpu":
        pytest.skip("needs a real GPU")
    if "cluster" not in variant or device.architecture == "sm_90":
        return {}
    if device.kind == "gpu":
        pytest.skip("needs a Hopper GPU")
    return {"EMULATOR_CAPABILITY": 90}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_at_many_lengths(cpu, gpu, tmp_path, variant):
    """The three at one length replay a graph, whose counters have been used before."""
    m, tactic = Grouped(), f"attention.decode.{variant}"
    feeds = [m.feed(3, 1, keys) for keys in (70, 65, 81, 97, 128)] + [
        m.feed(2, 1, 270, -np.inf)
    ] * 3
    feeds += [m.feed(1, 3, 90), m.feed(1, 1, 1100), m.feed(2, 1, 2)]
    [launch] = launches_of(cpu, m, feeds[8], f"--tactic={tactic}")
    assert launch["tactic"] == tactic
    assert set(launch["candidates"]) == {f"attention.decode.{name}" for name in VARIANTS}
    results = check_steps(
        gpu, m, feeds, tmp_path, EXACT, f"--tactic={tactic}", **needs_of(gpu, variant)
    )
    assert_close(results[7], results[5], 0, 0)


@pytest.mark.parametrize("variant", TENSOR_CORE_VARIANTS)
def test_each_variant_on_the_tensor_cores(cpu, gpu, tmp_path, variant):
    """Five rows are more than some clusters have blocks, and fewer than others."""
    m, tactic = Grouped(5, 64, np.float16, shows_weights=True), f"attention.decode.{variant}"
    feeds = [m.feed(2, 1, 65), m.feed(2, 3, 112, -np.inf), m.feed(1, 1, 2500), m.feed(1, 1, 2)]
    needs = needs_of(gpu, variant)
    launches = launches_of(cpu, m, feeds[0], f"--tactic={tactic}", architecture="sm_90")
    assert tactic in [launch["tactic"] for launch in launches]
    check_steps(gpu, m, feeds, tmp_path, "--fp16", f"--tactic={tactic}", **needs)


@pytest.mark.parametrize(
    ("group", "width", "dtype", "flag"),
    [
        (9, 128, np.float16, "--fp16"),
        (1, 72, np.float16, "--fp16"),
        (1, 200, np.float32, EXACT),
        (2, 13, np.float32, "--bf16"),
    ],
)
def test_groups_widths_and_types(gpu, tmp_path, group, width, dtype, flag):
    m = Grouped(group, width, dtype)
    check_steps(gpu, m, [m.feed(2, 2, 75, -np.inf)], tmp_path, flag)


def test_the_variants_are_timed_on_scratch_memory(gpu, tmp_path):
    """There the counters start at any number."""
    m = Grouped(1, 8)
    feeds, flags = [m.feed(1, 1, 9000)], (EXACT, "--verbose", "--tactic=attention.decode.head")
    check_steps(gpu, m, feeds, tmp_path, *flags, tune=True, FASTINFER_CACHE_DIR=tmp_path / "cache")
    assert len(set(re.findall(r"(attention\S+) [\d.]+ us", gpu.log))) == 2


def test_turing_decodes_too(cpu, emulator, tmp_path):
    m = Grouped()
    step, prompt = m.feed(2, 2, 40), m.feed(1, 9, 9)
    assert len(launches_of(cpu, m, step, architecture="sm_75")) == 1
    assert len(launches_of(cpu, m, prompt, architecture="sm_75")) == 1
    check_steps(emulator, m, [step], tmp_path, EXACT, EMULATOR_CAPABILITY=75)


def test_a_prompt_and_a_model_with_no_state_take_tiles(cpu):
    m = Grouped()
    stateless = cpu.inspect(m, inputs=m.feed(1, 1, 40) | {"tick": np.float32([0])})
    for launches in stateless, launches_of(cpu, m, m.feed(1, 9, 40)):
        [tactic] = [x["tactic"] for x in launches if x["tactic"].startswith("attention")]
        assert tactic.startswith("attention.mma")


@pytest.mark.parametrize("variant", ["group.w4", "head.w16", "cluster"])
def test_the_softmax_may_be_an_output(cpu, gpu, tmp_path, variant):
    m = Grouped(1, shows_weights=True)
    feeds = [m.feed(3, 1, 150), m.feed(3, 1, 131), m.feed(3, 2, 7, -np.inf), m.feed(1, 1, 2100)]
    assert len(launches_of(cpu, m, feeds[2], "--fp16")) == 1
    flag = f"--tactic=attention.decode.{variant}"
    check_steps(gpu, m, feeds, tmp_path, EXACT, flag, **needs_of(gpu, variant))


def test_a_float32_cache_is_read_where_it_lies(cpu):
    shapes = "--shapes=past*:1x2x40x16,attention_mask:1x41"
    launches = cpu.inspect(Decoder().bytes(), "--kvCache", "--fp16", shapes)
    [source] = [x["source"] for x in launches if x["tactic"].startswith("attention.decode")]
    assert re.findall(r"typedef (\w+) (?:Key|Value);", source) == ["float", "float"]


def test_one_graph_serves_a_decoders_steps():
    decoder = Decoder()
    steps = [("run", None, decoder.feed(np.ones((1, end)), 1)) for end in range(131, 186)]
    calls = [("run", None, decoder.feed(np.ones((1, 130)), 130)), *steps[:5], ("idle_kernels",)]
    calls += [*steps[5:], ("idle_kernels",)]
    outcomes = outcomes_of(idle_device(), decoder.bytes(), calls, precision="fp16")
    assert outcomes[-1] - outcomes[6] == len(steps[5:])
