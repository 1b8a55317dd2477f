"""Transcribes a sound file with Whisper, whose two caches stay on the GPU.

    pip install transformers soundfile soxr
    python examples/transcribe.py speech.wav

It prints a line for each 30 seconds, and a word that lies across two such pieces may be lost.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import fastinfer
import numpy as np
import soundfile
import soxr
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, WhisperFeatureExtractor

PARTS = "encoder_model.onnx", "decoder_model_merged.onnx"


class Whisper:
    def __init__(self, folder: Path, is_on_cpu: bool, language: str | None) -> None:
        self.settings = json.loads((folder / "generation_config.json").read_text())
        self.languages = self.settings.get("lang_to_id", {})  # none in an English-only model
        if language:
            if f"<|{language}|>" not in self.languages:
                known = " ".join(name.strip("<|>") for name in self.languages) or "none to choose"
                raise ValueError(f"there is no language {language!r}; the model has {known}")
            self.languages = {language: self.languages[f"<|{language}|>"]}
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.extractor = WhisperFeatureExtractor.from_pretrained(folder)
        graphs = folder / "onnx" if (folder / "onnx").is_dir() else folder
        options: dict = {"device": "cpu" if is_on_cpu else 0, "precision": "fp16"}
        self.encoder = fastinfer.InferenceSession(graphs / PARTS[0], **options)
        decoder = fastinfer.InferenceSession(graphs / PARTS[1], state="kv_cache", **options)
        self.state = decoder.create_state()

    def step(self, token: int, heard: np.ndarray, is_first: bool = False) -> np.ndarray:
        """The first step puts what was heard in the cache, and the others do not look at it."""
        feed = {
            "input_ids": np.array([[token]], np.int64),
            "encoder_hidden_states": heard,
            "use_cache_branch": np.array([not is_first]),
        }
        return self.state.run(["logits"], feed)[0][0, -1]

    def tokens(self, heard: np.ndarray) -> Iterator[int]:
        settings = self.settings
        self.state.reset()
        logits = self.step(settings["decoder_start_token_id"], heard, is_first=True)
        prompt = [settings["no_timestamps_token_id"]]
        if self.languages:
            language = max(self.languages.values(), key=lambda token: logits[token])
            prompt = [language, settings["task_to_id"]["transcribe"], *prompt]
        for token in prompt:
            logits = self.step(token, heard)
        logits[settings["begin_suppress_tokens"]] = -np.inf
        for _ in range(settings["max_length"] - len(prompt) - 1):
            logits[settings["suppress_tokens"]] = -np.inf
            token = int(logits[: settings["eos_token_id"] + 1].argmax())  # the rest are no words
            if token == settings["eos_token_id"]:
                return
            yield token
            logits = self.step(token, heard)

    def lines(self, sound: soundfile.SoundFile) -> Iterator[str]:
        rate, frames = self.extractor.sampling_rate, self.extractor.chunk_length * sound.samplerate
        for piece in sound.blocks(frames, dtype="float32", always_2d=True):
            samples = soxr.resample(piece.mean(1), sound.samplerate, rate)
            features = self.extractor(samples, sampling_rate=rate, return_tensors="np")
            (heard,) = self.encoder.run(["last_hidden_state"], dict(features))
            yield self.tokenizer.decode(list(self.tokens(heard))).strip()


def find(model: str) -> Path:
    files = ["*.json", *(f"onnx/{part}" for part in PARTS)]
    return Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))


def main() -> None:
    parser = argparse.ArgumentParser(description="Transcribes a sound file with Whisper.")
    add = parser.add_argument
    add("file", help="such as a WAV, FLAC, Ogg or MP3 file")
    add("--model", default="Xenova/whisper-tiny", help="on Hugging Face, or a folder")
    add("--language", help="such as en or fr; by default it is detected")
    add("--cpu", action="store_true", help="use the slow CPU reference")
    options = parser.parse_args()
    try:
        with open(options.file, "rb") as file, soundfile.SoundFile(file) as sound:
            for line in Whisper(find(options.model), options.cpu, options.language).lines(sound):
                print(line, flush=True)
    except soundfile.LibsndfileError as error:
        sys.exit(f"transcribe: cannot read {options.file}: {error.error_string}")
    except (OSError, ValueError, fastinfer.Error) as error:
        sys.exit(f"transcribe: {error}")


if __name__ == "__main__":
    main()
