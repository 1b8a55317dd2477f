"""Greedy loops through the Python package, which choose each token on the GPU."""

from typing import Any

import fastinfer
import numpy as np
import torch
from torch import Tensor

from . import Decoder

WHISPER_PROMPT, WHISPER_FRAMES, WHISPER_WIDTH = 4, 1500, 384


def taken_by(session: fastinfer.InferenceSession, feed: dict[str, Any]) -> dict[str, Any]:
    """GroupQueryAttention needs no positions."""
    return {declared.name: feed[declared.name] for declared in session.get_inputs()}


def positions_in(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


class HeldLoop:
    """Its inputs stay at the same addresses, so that one CUDA graph serves many steps."""

    def __init__(
        self,
        session: fastinfer.InferenceSession,
        prompt: Tensor,
        generated: int,
        waits: bool = True,
    ) -> None:
        self.state, (self.batch, self.length) = session.create_state(), prompt.shape
        self.generated, self.run = generated, self.state.run if waits else self.state.enqueue
        self.ones = prompt.new_ones(self.batch * (self.length + generated))
        mask = torch.ones_like(prompt)
        feed = {"input_ids": prompt, "attention_mask": mask, "position_ids": positions_in(mask)}
        self.first = taken_by(session, feed)
        self.step = {name: prompt.new_zeros(self.batch, 1) for name in self.first}

    def read_prompt(self) -> None:
        self.state.reset()
        (logits,) = self.state.run(None, self.first)
        torch.argmax(logits[:, -1:], -1, out=self.step["input_ids"])
        if "position_ids" in self.step:
            self.step["position_ids"].fill_(self.length)

    def generate(self) -> None:
        feed, tokens, positions = self.step, self.step["input_ids"], self.step.get("position_ids")
        for total in range(self.length + 1, self.length + self.generated + 1):
            feed["attention_mask"] = self.ones.as_strided((self.batch, total), (total, 1))
            torch.argmax(self.run(None, feed)[0], -1, out=tokens)
            if positions is not None:
                positions.add_(1)
        self.state.wait()


class FedBackLoop:
    """As a program for ONNX Runtime is written: each `present` is the next step's `past`."""

    def __init__(
        self, session: fastinfer.InferenceSession, decoder: Decoder, prompt: Tensor, generated: int
    ) -> None:
        self.session, self.prompt, self.generated = session, prompt, generated
        self.pasts = decoder.caches("past_key_values")
        shape = len(prompt), decoder.key_heads, 0, decoder.head_width
        self.empty = prompt.new_zeros(shape, dtype=torch.float16)

    def read_prompt(self) -> None:
        mask = torch.ones_like(self.prompt)
        feed = {
            "input_ids": self.prompt,
            "attention_mask": mask,
            "position_ids": positions_in(mask),
        }
        self.feed = taken_by(self.session, feed | dict.fromkeys(self.pasts, self.empty))
        self.step()

    def generate(self) -> None:
        for _ in range(self.generated):
            self.step()

    def step(self) -> None:
        feed = self.feed
        logits, *presents = self.session.run(None, feed)
        feed.update(zip(self.pasts, presents, strict=True))
        feed["input_ids"] = logits[:, -1:].argmax(-1)
        mask = feed["attention_mask"]
        feed["attention_mask"] = torch.cat([mask, mask[:, -1:]], 1)
        if "position_ids" in feed:
            feed["position_ids"] = feed["position_ids"][:, -1:] + 1


class WhisperLoop:
    """The merged decoder. Its first step also computes the cache of its cross-attention."""

    def __init__(self, session: fastinfer.InferenceSession, place: str, generated: int) -> None:
        self.state, self.generated = session.create_state(), generated
        self.first = {
            "input_ids": torch.arange(WHISPER_PROMPT, device=place)[None],
            "encoder_hidden_states": torch.randn(1, WHISPER_FRAMES, WHISPER_WIDTH, device=place),
            "use_cache_branch": np.array([False]),
        }
        self.token = torch.zeros(1, 1, dtype=torch.long, device=place)
        self.step = self.first | {"input_ids": self.token, "use_cache_branch": np.array([True])}

    def read_prompt(self) -> None:
        self.state.reset()
        torch.argmax(self.state.run(None, self.first)[0][:, -1:], -1, out=self.token)

    def generate(self) -> None:
        for _ in range(self.generated):
            torch.argmax(self.state.run(None, self.step)[0], -1, out=self.token)
