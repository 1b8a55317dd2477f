"""State that a context holds gives what feeding each output back does.

FASTINFER_TEST_SEEDS=N tries N random rows of calls, to hunt for faults.
"""

import os
import random

import fastinfer
import numpy as np
import pytest
from decoders import Decoder
from harness import Model, assert_close, idle_device, serialized
from held_state import FedBack, assert_as_fed_back, fed_back_cache, fed_back_decoder, outcomes_of
from onnx import helper

SEEDS = range(int(os.environ.get("FASTINFER_TEST_SEEDS", "3")))
KEYS = "past_key_values.0.key"
RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def running_sum(window=None):
    """Appends twice its input to a cache, of which it keeps a window, and sums that."""
    model = Model()
    x = model.input(noise(), "x", ["batch", 2, "new", 4])
    past = model.input(noise(), KEYS, ["batch", 2, "past", 4])
    joined = model.node("Concat", past, model.node("Add", x, x), axis=2)
    kept = model.node("Slice", joined, [-window], [2**62], [2]) if window else joined
    model.output(model.node("ReduceSum", joined, [2]))
    model.output(model.node("Identity", kept, name="present.0.key"))
    return fed_back_cache(model, [KEYS], 2, 4, np.float32)


def step(batch=1, new=1):
    return "run", None, {"x": noise(batch, 2, new, 4)}


def random_calls(rng: random.Random, count: int):
    """Lengths cross 512 and 1,024, where the cache moves, in both directions."""
    batch, length = 0, 0
    for _ in range(count):
        kind = rng.choice(["run"] * 5 + ["reset", "truncate", "reorder", "get", "set"])
        if kind == "run" or not batch:
            batch, new = batch or rng.randint(1, 3), rng.choice([1, 1, 1, 3, 255, 256, 500])
            length += new
            yield step(batch, new)
        elif kind == "reset":
            batch = length = 0
            yield (kind,)
        elif kind == "truncate":
            length = min(length, rng.choice([0, 1, 511, 512, rng.randint(0, length)]))
            yield kind, length
        elif kind == "reorder":
            rows = rng.choices(range(batch), k=rng.randint(1, 3))
            batch = len(rows)
            yield kind, rows
        elif kind == "set":
            length = rng.choice([0, 7, 511])
            yield kind, KEYS, noise(batch, 2, length, 4)
        yield "get", KEYS


@pytest.mark.parametrize("seed", SEEDS)
def test_random_calls(device, seed):
    assert_as_fed_back(device, running_sum(), list(random_calls(random.Random(seed), 40)))


def test_a_cache_that_slides(device):
    calls = [step(2, 3), step(2), step(2, 4), ("get", KEYS), ("reorder", [1, 1]), step(2)]
    assert_as_fed_back(device, running_sum(window=5), calls)


@pytest.mark.parametrize(("precision", "tolerance"), [("exact", 1e-5), ("fp16", 4 * 2**-11)])
def test_a_decoder_with_a_ragged_batch(device, precision, tolerance):
    decoder = Decoder()
    mask = np.arange(10) >= np.array([[0], [3]])
    calls = [("run", None, decoder.feed(mask[:, :end], new)) for end, new in [(6, 6), (7, 1)]]
    calls += [("reorder", [1, 0]), ("truncate", 6)]
    calls += [("run", None, decoder.feed(mask[::-1, :end], 1)) for end in (7, 8, 9, 10)]
    calls += [("get", KEYS)]
    assert_as_fed_back(device, fed_back_decoder(decoder), calls, tolerance, precision=precision)


def recurrent():
    """Like Silero's: no axis has a name, and the batch is the second."""
    model = Model()
    x, state = model.input(noise(), "x", [None, 4]), model.input(noise(), "state", [2, None, 4])
    following = model.node("Tanh", model.node("Add", state, x), name="stateN")
    model.output(model.node("ReduceSum", following, [0]), following)

    def first(feed):
        return {"state": np.zeros((2, len(feed["x"]), 4), np.float32)}

    return FedBack(model, {"state": "stateN"}, first, batch_axis=1)


def test_a_recurrent_state(device):
    runs = [("run", None, {"x": noise(batch, 4)}) for batch in (3, 3, 3, 3, 2, 2, 1)]
    calls = [("get", "state"), *runs[:4], ("reorder", [2, 0]), *runs[4:6], ("get", "state")]
    calls += [("reset",), ("get", "state"), runs[6], ("set", "state", noise(2, 3, 4)), runs[0]]
    assert_as_fed_back(device, recurrent(), calls, state={"state": "stateN"})


def merged_decoder():
    """As Whisper's: the first step computes the cross-attention cache, and later ones give none."""
    model = Model()
    x = model.input(noise(), "x", ["batch", 2, "new", 4])
    heard = model.input(noise(), "heard", ["batch", 2, "frames", 4])
    own = model.input(noise(), "past_key_values.own", ["batch", 2, "past", 4])
    cross = model.input(noise(), "past_key_values.cross", ["batch", 2, "frames_out", 4])
    has_cache = model.input(np.array([False]), "has_cache")

    def branch(name, *nodes):
        declared = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
        return helper.make_graph(list(nodes), name, [], declared)

    first = branch(
        "first",
        helper.make_node("Identity", [x], ["own0"]),
        helper.make_node("Neg", [heard], ["cross0"]),
        helper.make_node("Identity", ["cross0"], ["used0"]),
    )
    later = branch(
        "later",
        helper.make_node("Concat", [own, x], ["own1"], axis=2),
        helper.make_node("Identity", [model.constant(noise(0, 2, 1, 4))], ["cross1"]),
        helper.make_node("Identity", [cross], ["used1"]),
    )
    results = model.node("If", has_cache, outputs=3, then_branch=later, else_branch=first)
    sums = [model.node("ReduceSum", cache, [2]) for cache in results[::2]]
    model.output(model.node("Add", *sums))
    for name, result in zip(("own", "cross"), results, strict=False):
        model.output(model.node("Identity", result, name=f"present.{name}"))
    proto = model.proto()
    proto.graph.output[2].CopyFrom(proto.graph.input[3])
    proto.graph.output[2].name = "present.cross"
    return proto


def test_a_cross_attention_cache_is_computed_once(device):
    tokens, heard = noise(1, 2, 5, 4), noise(1, 2, 6, 4)

    def run(start, end):
        sound = noise(*heard.shape) if start else heard
        feed = {"x": tokens[:, :, start:end], "heard": sound, "has_cache": np.array([start > 0])}
        return "run", None, feed

    calls = [run(0, 3), ("truncate", 2), run(2, 3), run(3, 5), ("truncate", 3), run(3, 4)]
    outcomes = outcomes_of(device, merged_decoder(), calls)
    for [result], end in zip(filter(None, outcomes), (3, 3, 5, 4), strict=True):
        assert_close(result, tokens[:, :, :end].sum(2, keepdims=True) - heard.sum(2, keepdims=True))


def test_a_step_writes_only_what_is_new(gpu):
    feed = {"x": noise(1, 2, 1, 4), KEYS: noise(1, 2, 300, 4)}
    [profile] = outcomes_of(gpu, running_sum().model, [("profile", feed)])
    assert [launch.bytes for launch in profile.launches if "Add" in launch.name] == [2 * 8 * 4]
    assert sum(launch.bytes for launch in profile.launches) < 1.1 * feed[KEYS].nbytes


def test_one_graph_serves_the_steps():
    """Only the launch that passes on their lengths is issued by itself."""
    steps = [step() for _ in range(50)]
    calls = [step(1, 130), *steps[:5], ("idle_kernels",), *steps, ("idle_kernels",)]
    outcomes = outcomes_of(idle_device(), running_sum().model, calls)
    assert outcomes[-1] - outcomes[6] == len(steps)


def test_other_calls_leave_the_state_alone(device):
    feed = {"x": noise(1, 2, 1, 4)}
    ends = feed | {KEYS: (1, 2, 1, 4)}, feed | {KEYS: (1, 2, 9, 4)}
    others = [("prepare", *ends), ("profile", feed), ("trim",)]
    _, before, *outcomes, after = outcomes_of(
        device, running_sum().model, [step(1, 3), ("get", KEYS), *others, ("get", KEYS)]
    )
    assert not [outcome for outcome in outcomes if isinstance(outcome, str)]
    assert_close(after, before, 0, 0)


def test_a_step_that_fails_changes_nothing(device):
    decoder = Decoder()
    good = [decoder.feed(np.ones((1, end)), new) for end, new in [(3, 3), (4, 1)]]
    bad_token, bad_mask = {"input_ids": np.int64([[999]])}, {"attention_mask": np.ones((1, 6), int)}
    wider = decoder.feed(np.ones((2, 1)), 1) | {"input_ids": np.int64([[999], [0]])}
    feeds = [wider, good[0], good[1] | bad_token, good[1] | bad_mask, good[1]]
    outcomes = outcomes_of(device, decoder.bytes(), [("run", None, feed) for feed in feeds])
    assert [isinstance(outcome, str) for outcome in outcomes] == [True, False, True, True, False]
    by_hand = fed_back_decoder(decoder)
    assert_close(outcomes[-1][0], [by_hand.run(None, feed) for feed in good][-1][0])


def test_a_cache_that_cannot_grow_stays_as_it_was(gpu):
    calls = [step(1, 500), ("get", KEYS), step(1, 3000), ("get", KEYS), step(), ("shape", KEYS)]
    _, before, refusal, after, _, shape = outcomes_of(
        gpu, running_sum().model, calls, memory_limit=150_000
    )
    assert "exceed the limit" in refusal
    assert_close(after, before, 0, 0)
    assert shape == (1, 2, 501, 4)


def test_a_new_conversation_takes_no_more_memory():
    calls = [step(1, 9), step(), step(), ("memory_held",), ("reset",)]
    outcomes = outcomes_of(idle_device(), running_sum().model, calls * 3)
    assert outcomes[3] == outcomes[8] == outcomes[13]
    assert outcomes[3].working_bytes < 2 * 2 * 512 * 4 * 4


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (("truncate", 4), "has a length of 3, so it cannot be cut back to 4"),
        (("truncate", -1), "cannot be cut back to -1"),
        (("reorder", [0, 2]), "has a batch of 2, and so no row 2"),
        (("reorder", []), "no rows were given"),
        (("get", "other"), f"the model's states are ['{KEYS}'], not 'other'"),
        (("set", KEYS, noise(2, 3, 1, 4)), "but the model takes [batch, 2, past, 4]"),
        (("run", None, {KEYS: noise(2, 2, 1, 4)}), "cannot be fed"),
        (step(3), f'"batch" is 3 in input "x", but 2 in input "{KEYS}"'),
    ],
)
def test_bad_calls(cpu, call, words):
    _, refusal, shape = outcomes_of(cpu, running_sum().model, [step(2, 3), call, ("shape", KEYS)])
    assert words in refusal
    assert shape == (2, 2, 3, 4)


def test_a_recurrent_state_cannot_be_cut_back(cpu):
    calls = [("run", None, {"x": noise(1, 4)}), ("truncate", 0)]
    _, refusal = outcomes_of(cpu, recurrent().model, calls, state={"state": "stateN"})
    assert 'state "state" has no axis that grows' in refusal


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ("kv_cache", "the model has no KV cache to hold"),
        ({"state": "missing"}, "matches no required input with an output"),
        ({"st*": "stateN"}, "must have one . in each name, or none"),
        ({"state": "stateN", "x": "stateN"}, "that output feeds another input"),
        ("all", 'state must be "kv_cache"'),
    ],
)
def test_bad_bindings(state, words):
    with pytest.raises((fastinfer.Error, ValueError), match=words):
        fastinfer.InferenceSession(recurrent().model, device="cpu", state=state)


def test_an_output_that_its_input_would_not_take(device):
    model = Model()
    x, past = model.input(noise(2), "x"), model.input(noise(2), "past")
    model.output(model.node("Neg", x), model.node("Concat", past, x, axis=0, name="present"))
    [refusal] = outcomes_of(device, model, [("run", None, {"x": noise(2)})])
    assert 'state "past" would become 4 float32, but the model takes [2] float32' in refusal


def test_states_are_neither_inputs_nor_outputs_and_an_engine_keeps_them(tmp_path):
    model, engine = serialized(recurrent().model), tmp_path / "model.engine"
    fastinfer.InferenceSession(model, device="cpu", state={"st*": "st*N"}).save_engine(engine)
    session = fastinfer.InferenceSession(engine, device="cpu")
    lists = session.get_inputs(), session.get_states(), session.get_outputs()
    assert [[each.name for each in all] for all in lists] == [["x"], ["state"], ["ReduceSum2"]]
    with pytest.raises(ValueError, match="create_state"):
        session.run(None, {"x": noise(1, 4)})
