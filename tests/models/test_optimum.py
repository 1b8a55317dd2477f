"""optimum transcribes speech with whisper-tiny's merged decoder. `make test-optimum` runs this."""

import subprocess
import wave

import fastinfer
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from transformers import WhisperProcessor

REPOSITORY = "Xenova/whisper-tiny"  # openai/whisper-tiny, as optimum exports it
FILES = ["*.json", "merges.txt", "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"]
SENTENCE = "Thank you very much for listening."
RATE = 16_000


def spoken(text, path):
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, text], check=True)
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        places = np.arange(0, len(samples), file.getframerate() / RATE)
    return np.interp(places, np.arange(len(samples)), samples)


@pytest.mark.parametrize("place", ["cpu", pytest.param(0, marks=pytest.mark.real_gpu)])
def test_whisper_gives_onnx_runtimes_text(place, tmp_path):
    folder = snapshot_download(REPOSITORY, allow_patterns=FILES)
    processor = WhisperProcessor.from_pretrained(folder)
    model = ORTModelForSpeechSeq2Seq.from_pretrained(folder, use_merged=True)
    speech = spoken(SENTENCE, tmp_path / "speech.wav")
    features = processor(speech, sampling_rate=RATE, return_tensors="pt").input_features

    def transcribe():
        tokens = model.generate(features, language="en", max_new_tokens=20)
        return processor.decode(tokens[0], skip_special_tokens=True).strip()

    expected = transcribe()
    assert model.decoder.path.name == "decoder_model_merged.onnx" and not model.decoder_with_past
    for part in model.encoder, model.decoder:
        part.session = fastinfer.InferenceSession(part.path, device=place)
    assert transcribe() == expected == SENTENCE
