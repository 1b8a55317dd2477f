"""Chats with a language model, whose KV cache stays on the GPU from turn to turn.

    pip install transformers jinja2
    python examples/chat.py

Ctrl-C cuts an answer short, and Ctrl-D ends the chat.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import fastinfer
import numpy as np
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, TextStreamer


class Generator:
    """Continues a text. Of a later one, it reads only what differs from what its cache holds."""

    def __init__(self, session: fastinfer.InferenceSession, temperature: float = 0) -> None:
        self.state, self.temperature = session.create_state(), temperature
        self.inputs = [declared.name for declared in session.get_inputs()]
        self.cached: list[int] = []

    def after(self, tokens: list[int]) -> Iterator[int]:
        # The last token is always read, for its logits.
        kept = min(len(self.cached), len(tokens) - 1)
        kept = next((at for at in range(kept) if self.cached[at] != tokens[at]), kept)
        del self.cached[kept:]
        self.state.truncate(kept)
        new = tokens[kept:]
        while True:
            logits = self.read(new).astype(np.float32)
            if self.temperature:
                logits += self.temperature * np.random.gumbel(size=len(logits))
            new = [int(logits.argmax())]
            yield new[0]

    def read(self, new: list[int]) -> np.ndarray:
        total = len(self.cached) + len(new)
        feed = {
            "input_ids": np.array([new], np.int64),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(len(self.cached), total, dtype=np.int64)[None],
        }
        (logits,) = self.state.run(["logits"], {name: feed[name] for name in self.inputs})
        self.cached += new
        return logits[0, -1]


class Chat:
    def __init__(self, options: argparse.Namespace) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(options.model)
        if not self.tokenizer.chat_template:
            raise ValueError(f"{options.model} has no chat template: take an instruct model")
        session = fastinfer.InferenceSession(
            find(options.model, options.file),
            device="cpu" if options.cpu else 0,
            precision="fp16",
            state="kv_cache",
        )
        self.generator, self.most_tokens = Generator(session, options.temperature), options.tokens
        self.opening = [{"role": "system", "content": options.system}] if options.system else []
        self.turns: list[dict[str, str]] = []

    def prompt(self) -> list[int]:
        """It forgets the oldest turns, to leave room for an answer."""
        while self.turns:
            tokens = self.tokenizer.apply_chat_template(
                self.opening + self.turns, add_generation_prompt=True, return_dict=False
            )
            if len(tokens) + self.most_tokens <= self.tokenizer.model_max_length:
                return tokens
            del self.turns[:2]
        raise ValueError("the message and its answer would be too long for the model")

    def answer(self, message: str) -> None:
        self.turns.append({"role": "user", "content": message})
        streamer, said = TextStreamer(self.tokenizer, skip_special_tokens=True), []
        with contextlib.suppress(KeyboardInterrupt):
            for token in self.generator.after(self.prompt()):
                if token == self.tokenizer.eos_token_id:
                    break
                said.append(token)
                streamer.put(np.array([token]))
                if len(said) >= self.most_tokens:
                    break
        streamer.end()
        self.turns.append({"role": "assistant", "content": self.tokenizer.decode(said)})


def find(model: str, file: str | None) -> Path:
    if not Path(model).is_dir():
        return Path(hf_hub_download(model, file or "onnx/model.onnx"))
    published = Path(model, file or "onnx/model.onnx")
    return published if file or published.exists() else Path(model, "model.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description="Chats with a language model.")
    add = parser.add_argument
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="on Hugging Face, or a folder",
    )
    add("--file", help="the ONNX file in it; by default onnx/model.onnx or model.onnx")
    add("--system", help="the system prompt, in place of the model's own")
    add("--tokens", type=int, default=512, help="the most in an answer")
    add("--temperature", type=float, default=0, help="0 always takes the likeliest token")
    add("--cpu", action="store_true", help="use the slow CPU reference")
    options = parser.parse_args()
    if options.tokens < 1 or not options.temperature >= 0:
        parser.error("--tokens must be 1 or more, and --temperature 0 or more")
    try:
        chat = Chat(options)
        while True:
            if message := input("> " if sys.stdin.isatty() else "").strip():
                chat.answer(message)
    except (EOFError, KeyboardInterrupt):
        pass
    except (OSError, ValueError, fastinfer.Error) as error:
        sys.exit(f"chat: {error}")


if __name__ == "__main__":
    main()
