"""State on the command line: steps of a loop, and one step timed."""

import numpy as np
import pytest
from command_line import BRIEFLY, complaint, read_json, succeed, unwrapped
from decoders import Decoder
from harness import Model, assert_close, serialized
from held_state import fed_back_decoder
from runtime.test_state import KEYS, merged_decoder

STEP = "--shapes=past*:1x2x40x16,attention_mask:1x41"


def save(folder, arrays):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)


def written(tmp_path, model):
    (tmp_path / "model.onnx").write_bytes(serialized(model))
    return tmp_path / "model.onnx"


@pytest.fixture
def counter(tmp_path):
    """The arguments that run a model which adds "x" to "sum:0", and gives twice the result."""
    model = Model()
    x, before = model.input(np.float32([1, 2]), "x"), model.input(np.float32([0, 0]), "sum:0")
    after = model.node("Add", x, before, name="next:0")
    model.output(model.node("Add", after, after, name="y"), after)
    save(tmp_path / "in", {"x": np.float32([1, 2])})
    return ["run", written(tmp_path, model), "--device=cpu", f"--inputDir={tmp_path}/in"]


def test_steps_go_on_from_each_other_and_from_saved_states(device, tmp_path):
    decoder = Decoder()
    by_hand = fed_back_decoder(decoder)
    feeds = [decoder.feed(np.ones((1, end)), new) for end, new in [(3, 3), (4, 1), (5, 1)]]
    for folder, feed in zip(("in/0", "in/1", "later"), feeds, strict=True):
        save(tmp_path / folder, feed)
    run = ["run", written(tmp_path, decoder.bytes()), "--kvCache", "--noTF32", "--noTuning"]
    run += [f"--device={'cpu' if device.kind == 'cpu' else 0}", f"--outputDir={tmp_path}/out"]
    succeed(device, *run, "--steps=2", f"--inputDir={tmp_path}/in", f"--stateDir={tmp_path}/later")
    succeed(device, *run, f"--inputDir={tmp_path}/later", f"--stateDir={tmp_path}/last")
    for folder, feed in zip(("out/0", "out/1", "out"), feeds, strict=True):
        assert_close(np.load(tmp_path / folder / "logits.npy"), by_hand.run(None, feed)[0])
    assert_close(np.load(tmp_path / f"last/{KEYS}.npy"), by_hand.get(KEYS))


@pytest.mark.parametrize("flag", ["--state='sum:0':'next:0'", "--state=sum*:next*"])
def test_with_no_folders_each_step_has_the_same_inputs(cpu, counter, tmp_path, flag):
    save(tmp_path / "in", {"sum_0": np.float32([10, 0])})
    flags = "--steps=3", "--dumpOutput", f"--exportOutput={tmp_path}/y.json"
    assert succeed(cpu, *counter, flag, *flags).stdout.splitlines()[1::2] == [
        "22 4",
        "24 8",
        "26 12",
    ]
    assert read_json(tmp_path / "y.json")[0]["values"] == [26, 12]


def test_a_step_replaces_only_what_its_folder_has(cpu, counter, tmp_path):
    save(tmp_path / "in/0", {"x": np.float32([1, 1])})
    save(tmp_path / "in/1", {"x": np.float32([2, 3])})
    save(tmp_path / "in/2", {"sum_0": np.float32([0, 100]), "z": np.float32(0)})
    process = succeed(cpu, *counter, "--state=sum*:next*", "--steps=3", "--dumpOutput")
    assert process.stdout.splitlines()[1::2] == ["2 2", "6 8", "4 206"]
    assert "z.npy is not named after any input" in process.stderr
    assert "no folder" in complaint(
        cpu, 1, *counter, "--state=sum*:next*", "--steps=4", "--dumpOutput"
    )
    save(tmp_path / "in/1", {"x": np.float32([2, 3, 4])})
    assert "step 1 failed" in complaint(
        cpu, 1, *counter, "--state=sum*:next*", "--steps=2", "--dumpOutput"
    )


def test_an_engine_keeps_its_states(cpu, counter, tmp_path):
    engine = tmp_path / "model.engine"
    succeed(cpu, *counter, "--state=sum*:next*", "--dumpOutput", f"--saveEngine={engine}")
    again = "run", engine, *counter[2:], "--steps=2", f"--stateDir={tmp_path}/out"
    succeed(cpu, *again)
    assert_close(np.load(tmp_path / "out/sum_0.npy"), np.float32([2, 4]))
    assert "holds state" in complaint(cpu, 2, *again, "--resetOptions")


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--state=sum", "needs INPUT:OUTPUT"),
        ("--state=x:", "needs INPUT:OUTPUT"),
        ("--state=x:z", "matches no required input"),
        ("--kvCache", "no KV cache"),
        ("--steps=0", "1 or more"),
    ],
)
def test_bad_usage(cpu, counter, flag, words):
    assert words in complaint(cpu, 2, *counter, "--dumpOutput", flag)


@pytest.mark.parametrize("flags", [[], [STEP], [STEP, "--infStreams=2"]])
def test_bench_repeats_one_step(idle, tmp_path, flags):
    model = written(tmp_path, Decoder().bytes())
    printed = succeed(idle, "bench", model, "--kvCache", *BRIEFLY, *flags).stdout
    assert (f"{KEYS}:1x2x40x16" in printed) == bool(flags)


@pytest.mark.parametrize(("flags", "shape"), [([STEP], "1x2x40x16"), ([], "1x2x0x16")])
def test_an_engine_keeps_the_length_of_its_cache(idle, tmp_path, flags, shape):
    model, engine = written(tmp_path, Decoder().bytes()), tmp_path / "model.engine"
    succeed(idle, model, "--kvCache", *flags, *BRIEFLY, f"--saveEngine={engine}")
    assert f"{KEYS}:{shape}" in succeed(idle, engine, *BRIEFLY).stdout


def test_a_profiled_step_does_not_copy_the_cache(idle, tmp_path):
    def copied_bytes(*flags):
        report = f"--exportLayerInfo={tmp_path}/launches.json"
        succeed(idle, "profile", model, STEP, report, *BRIEFLY, *flags)
        return sum(launch["bytes"] for launch in read_json(tmp_path / "launches.json"))

    model = written(tmp_path, Decoder().bytes())
    assert copied_bytes("--kvCache") <= copied_bytes() - 2 * 2 * 40 * 16 * 4


def test_a_range_of_lengths_is_prepared(idle, tmp_path):
    ends = [STEP.replace("--shapes", "--maxShapes"), "--minShapes=attention_mask:1x1"]
    model = written(tmp_path, Decoder().bytes())
    assert "build" in succeed(idle, model, "--kvCache", "--buildOnly", "--noTuning", *ends).stdout


def test_inspect_lists_states(cpu, tmp_path):
    model = written(tmp_path, Decoder().bytes())
    printed = unwrapped(succeed(cpu, "inspect", model, "--kvCache", STEP).stdout)
    assert f"state {KEYS} float32" in printed and "1x2x40x16" in printed
    assert "output present" not in printed
    assert f"{KEYS} (state)" in complaint(cpu, 1, "inspect", model, "--kvCache", "--shapes=z:1")


def test_verify_starts_both_sides_from_the_same_state(gpu, tmp_path):
    model = written(tmp_path, Decoder().bytes())
    process = succeed(gpu, "verify", model, "--kvCache", STEP, "--noTF32", "--noTuning")
    assert "every output agrees" in process.stdout


def test_a_merged_decoder_takes_the_branch_that_suits_its_cache(cpu, tmp_path):
    def nodes(*flags):
        report = f"--exportLayerInfo={tmp_path}/launches.json"
        succeed(cpu, "inspect", model, "--kvCache", report, *flags)
        return " ".join(launch["name"] for launch in read_json(tmp_path / "launches.json"))

    proto = merged_decoder()
    proto.graph.input[4].name = proto.graph.node[0].input[0] = "use_cache_branch"
    model = written(tmp_path, proto)
    assert "Neg" in nodes() and "Neg" not in nodes("--shapes=past*:1x2x5x4")
