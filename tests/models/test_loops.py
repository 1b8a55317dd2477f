"""The chat and the transcriber give ONNX Runtime's greedy text. `make test-loops` runs this."""

import itertools
import os
import subprocess
import sys

import fastinfer
import numpy as np
import onnxruntime
import pytest
from harness import ROOT
from transformers import AutoTokenizer

from examples import chat, transcribe

FOLDER = ROOT / "models/optimized"
SENTENCE, TOKENS = "Thank you very much for listening.", 6

on_each_device = pytest.mark.parametrize(
    "place", ["cpu", pytest.param(0, marks=pytest.mark.real_gpu)]
)


def example(module, place, *arguments, typed=""):
    command = [sys.executable, module.__file__, *arguments, *["--cpu"] * (place == "cpu")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(command, env=environment, input=typed, capture_output=True, text=True)


def empty_caches(session):
    """Every model here has heads of 64."""
    return {
        x.name: np.zeros((1, x.shape[1], 0, 64), "f2" if "16" in x.type else "f4")
        for x in session.get_inputs()
        if x.name.startswith("past")
    }


def greedy(session, tokens, **other_inputs):
    """With no cache: each step reads the whole text."""
    tokens = list(tokens)
    while True:
        ids = np.array([tokens])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        feed |= (
            {"position_ids": np.arange(len(tokens))[None]} | empty_caches(session) | other_inputs
        )
        (logits,) = session.run(["logits"], {x.name: feed[x.name] for x in session.get_inputs()})
        tokens.append(int(logits[0, -1].argmax()))
        yield tokens[-1]


def text_of(tokenizer, tokens, most=TOKENS):
    said = itertools.takewhile(lambda token: token != tokenizer.eos_token_id, tokens)
    return tokenizer.decode(list(itertools.islice(said, most)))


@on_each_device
@pytest.mark.parametrize("name", ["smollm", "smollm_genai"])
def test_a_chat_remembers_its_first_turn(place, name):
    tokenizer = AutoTokenizer.from_pretrained(FOLDER / name)
    theirs = onnxruntime.InferenceSession(FOLDER / name / "model.onnx")
    messages, turns = ["I am Ann.", "Who am I?"], [{"role": "system", "content": "Be brief."}]
    for message in messages:
        turns.append({"role": "user", "content": message})
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        turns.append({"role": "assistant", "content": text_of(tokenizer, greedy(theirs, prompt))})
    flags = f"--model={FOLDER / name}", f"--tokens={TOKENS}", "--system=Be brief."
    process = example(chat, place, *flags, typed="\n\n".join(messages))
    assert process.returncode == 0, process.stderr
    assert process.stdout == "".join(f"{turn['content']}\n" for turn in turns[2::2])


@on_each_device
def test_distilgpt2_goes_on_from_a_text_that_is_edited(place):
    path = FOLDER / "distilgpt2/model.onnx"
    tokenizer, theirs = (
        AutoTokenizer.from_pretrained(path.parent),
        onnxruntime.InferenceSession(path),
    )
    generator = chat.Generator(fastinfer.InferenceSession(path, device=place, state="kv_cache"))
    for text in "The capital of France is", "The capital of Japan":
        prompt = tokenizer.encode(text)
        expected = text_of(tokenizer, greedy(theirs, prompt))
        assert text_of(tokenizer, generator.after(prompt)) == expected
        assert generator.state.shape("past_key_values.0.key")[2] == len(prompt) + TOKENS - 1


@pytest.fixture
def speech(tmp_path):
    path = tmp_path / "speech.wav"
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, SENTENCE], check=True)
    return path


@on_each_device
def test_whisper(place, speech):
    folder = transcribe.find("Xenova/whisper-tiny")
    encoder, decoder = (onnxruntime.InferenceSession(folder / "onnx" / x) for x in transcribe.PARTS)
    samples = transcribe.soxr.resample(*transcribe.soundfile.read(speech), 16_000)
    extractor = transcribe.WhisperFeatureExtractor.from_pretrained(folder)
    heard, *_ = encoder.run(
        None, dict(extractor(samples, sampling_rate=16_000, return_tensors="np"))
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    start = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    prompt = tokenizer.encode(start, add_special_tokens=False)
    said = greedy(decoder, prompt, encoder_hidden_states=heard, use_cache_branch=np.array([False]))
    process = example(transcribe, place, speech)
    assert process.returncode == 0, process.stderr
    assert process.stdout.strip() == text_of(tokenizer, said, 20).strip() == SENTENCE


def test_bad_input_gets_a_message(speech, tmp_path):
    for module, arguments, words in [
        (transcribe, [tmp_path / "missing.wav"], "No such file"),
        (transcribe, [__file__], "cannot read"),
        (transcribe, [speech, "--language=xx"], "no language 'xx'"),
        (chat, [f"--model={FOLDER / 'distilgpt2'}"], "no chat template"),
        (chat, [f"--model={FOLDER / 'smollm'}", "--file=missing.onnx"], "missing.onnx"),
        (chat, [f"--model={FOLDER / 'smollm'}", "--tokens=99999"], "too long"),
    ]:
        process = example(module, "cpu", *arguments, typed="Hello")
        assert process.returncode == 1 and words in process.stderr, process.stderr
        assert "Traceback" not in process.stderr
