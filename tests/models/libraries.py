"""Ordinary uses of libraries that run on ONNX Runtime, none of which knows of fastinfer.

Each returns what it has found, as texts and arrays. Inputs are small, since the reference is slow.
"""

import contextlib
import functools
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np

MODELS = Path(__file__).resolve().parents[2] / "models/libraries"
SENTENCE = "Thank you very much for listening."
TEXTS = ["A short one.", "This sentence is longer, so the first has to be padded."]
RATE = 16_000


def made_once(name, make):
    path = MODELS / name
    if not path.exists():
        draft = MODELS / "draft" / name
        shutil.rmtree(draft.parent, ignore_errors=True)
        draft.parent.mkdir(parents=True)
        make(draft)
        draft.rename(path)
    return path


def downloaded(repository, *files):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repository, allow_patterns=["*.json", "*.txt", *files]))


def minilm():
    return downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def whisper():
    files = "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"
    return downloaded("Xenova/whisper-tiny", *files)


def kokoro():
    return downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx") / "onnx/model.onnx"


def speech():
    def speak(path):
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, SENTENCE], check=True)

    with wave.open(str(made_once("speech.wav", speak))) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        places = np.arange(0, len(samples), file.getframerate() / RATE)
    return np.interp(places, np.arange(len(samples)), samples).astype(np.float32)


# ---- With published weights ----


def optimum_generate():
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    name = "distilbert/distilgpt2"
    folder = made_once(
        "distilgpt2",
        lambda path: ORTModelForCausalLM.from_pretrained(name, export=True).save_pretrained(path),
    )
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        ORTModelForCausalLM.from_pretrained(folder),
    )
    prompt = tokenizer("The capital of France", return_tensors="pt")
    return [tokenizer.decode(model.generate(**prompt, max_new_tokens=6, do_sample=False)[0])]


def optimum_whisper():
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import WhisperProcessor

    processor = WhisperProcessor.from_pretrained(whisper())
    model = ORTModelForSpeechSeq2Seq.from_pretrained(whisper(), use_merged=True)
    features = processor(speech(), sampling_rate=RATE, return_tensors="pt").input_features
    tokens = model.generate(features, language="en", max_new_tokens=20)
    text = processor.decode(tokens[0], skip_special_tokens=True).strip()
    assert text == SENTENCE
    return [text]


def sentence_transformers():
    from sentence_transformers import SentenceTransformer

    return [SentenceTransformer(str(minilm()), backend="onnx", device="cpu").encode(TEXTS)]


def fastembed():
    from fastembed import TextEmbedding

    name = "sentence-transformers/all-MiniLM-L6-v2"
    folder = made_once("minilm", functools.partial(shutil.copytree, minilm()))
    with contextlib.suppress(FileExistsError):
        (folder / "model.onnx").symlink_to("onnx/model.onnx")
    return list(TextEmbedding(name, specific_model_path=str(folder)).embed(TEXTS))


def onnx_asr():
    import onnx_asr

    text = onnx_asr.load_model("whisper", whisper()).recognize(speech(), language="en")
    assert text == SENTENCE
    return [text]


def rapidocr():
    import cv2
    from rapidocr import RapidOCR

    page = np.full((96, 256, 3), 255, np.uint8)
    cv2.putText(page, "Hello 42", (30, 60), cv2.FONT_HERSHEY_SIMPLEX, 1.2, (0, 0, 0), 2)
    result = RapidOCR(params={"Det.limit_side_len": 96})(page)
    assert "42" in result.txts[0]
    return [*result.txts, np.float32(result.scores), result.boxes]


def kokoro_onnx():
    """The weights are the published ones, but the voice is made up."""
    from kokoro_onnx import Kokoro

    style = np.random.default_rng(0).normal(0, 0.1, (1, 1, 256)).astype(np.float32)
    voices = made_once("voices.npz", lambda path: np.savez(path, plain=style.repeat(510, 0)))
    samples, _ = Kokoro(str(kokoro()), str(voices)).create("Hi.", "plain", speed=2, trim=False)
    # The length is that of the predicted durations. The waveform has a test of its own.
    assert np.std(samples) > 0.01
    return [str(len(samples))]


def piper_tts():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    paths = [hf_hub_download("rhasspy/piper-voices", name) for name in (file, f"{file}.json")]
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    chunks = PiperVoice.load(*paths).synthesize("Hello.", without_noise)
    return [chunk.audio_float_array for chunk in chunks]


def magika():
    from magika import Magika

    result = Magika().identify_path(Path(__file__))
    assert result.output.label == "python"
    return [np.float32([result.score])]


def nudenet():
    """It finds faces too."""
    from insightface.data import get_image
    from nudenet import NudeDetector

    found = NudeDetector().detect(get_image("Tom_Hanks_54745"))
    assert found
    return [*(each["class"] for each in found), np.float32([[each["score"]] for each in found])]


def silero_vad():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, sound = load_silero_vad(onnx=True), torch.from_numpy(np.pad(speech(), RATE // 2))
    spans = get_speech_timestamps(sound, model)
    assert spans
    return [str(spans), model.audio_forward(sound, RATE).numpy()]


# ---- With random weights, as the published ones are not on a model hub ----


def ultralytics():
    import torch
    from ultralytics import YOLO
    from ultralytics.utils import ASSETS

    def export(path):
        torch.manual_seed(0)
        model = YOLO("yolo11n.yaml")
        model.model.train()
        for layer in model.model.modules():  # or the signal would die out on its way
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1
        model.model(torch.rand(4, 3, 128, 128))
        with contextlib.chdir(path.parent):
            Path(model.export(format="onnx", imgsz=128, simplify=False)).rename(path)

    model = YOLO(made_once("yolo.onnx", export), task="detect")
    (result,) = model(
        ASSETS / "zidane.jpg", imgsz=128, conf=1e-4, max_det=3, device="cpu", verbose=False
    )
    assert len(result.boxes)
    return [str(result.boxes.cls.tolist()), result.boxes.conf.numpy(), result.boxes.xyxy.numpy()]


def insightface():
    """A small network of the form of its face recogniser."""
    import torch
    from insightface.data import get_image
    from insightface.model_zoo import get_model
    from torch import nn

    def export(path):
        torch.manual_seed(0)
        stages = [
            nn.Sequential(nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.PReLU(after))
            for before, after in [(3, 16), (16, 32), (32, 32), (32, 32)]
        ]
        network = nn.Sequential(*stages, nn.Flatten(), nn.Linear(32 * 7 * 7, 128)).eval()
        torch.onnx.export(network, torch.rand(1, 3, 112, 112), path, dynamo=False)

    recogniser = get_model(str(made_once("arcface.onnx", export)))
    recogniser.prepare(ctx_id=-1)
    return [recogniser.get_feat(get_image("Tom_Hanks_54745"))]


USES = [
    optimum_generate,
    optimum_whisper,
    sentence_transformers,
    fastembed,
    onnx_asr,
    rapidocr,
    kokoro_onnx,
    piper_tts,
    magika,
    nudenet,
    silero_vad,
    ultralytics,
    insightface,
]
