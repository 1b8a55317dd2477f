"""Measures one model in one form, and prints a row for each figure.

It has a process to itself, so that its failure costs no other model's figures.
"""

import argparse
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import fastinfer
import torch
from torch import Tensor

from ..figures import Figure
from . import BRIEF, DECODERS, Lengths
from .files import weight_bytes
from .loops import FedBackLoop, HeldLoop, WhisperLoop, positions_in, taken_by
from .packed import PackedWeights
from .peer import Peer
from .rows import ALREADY_SHOWN, print_row
from .timing import median_ms
from .weights import Weights

BATCH, CHECKED_STEPS, MOST_ERROR = 16, 3, 0.02
WHISPER_GOAL_MS = 0.3


def token_ms(loop: HeldLoop | FedBackLoop | WhisperLoop) -> float:
    return median_ms(loop.read_prompt, loop.generate) / loop.generated


class Client:
    """Its public methods are the benchmark's parts."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.path, self.form, self.device = options.path, options.form, options.device
        self.place = "cuda" if self.device == "gpu" else "cpu"
        self.lengths = BRIEF if options.brief else Lengths()

    def _open(self, state: Literal["kv_cache"] | None = None) -> fastinfer.InferenceSession:
        device: int | Literal["cpu"] = "cpu" if self.device == "cpu" else 0
        return fastinfer.InferenceSession(self.path, device=device, precision="fp16", state=state)


class WhisperClient(Client):
    def held(self) -> Iterator[Figure]:
        session = self._open(state="kv_cache")
        loop = WhisperLoop(session, self.place, self.lengths.generated)
        yield Figure("A token, ms", token_ms(loop), WHISPER_GOAL_MS)


class DecoderClient(Client):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        self.decoder = DECODERS[options.name]
        self.stored = Weights(self.decoder, self.path.parent)

    @cached_property
    def _session(self) -> fastinfer.InferenceSession:
        return self._open(state="kv_cache")

    @cached_property
    def _usual_ms(self) -> float:
        return token_ms(self._loop(1, self.lengths.prompt))

    def _tokens(self, batch: int, length: int) -> Tensor:
        return torch.randint(self.decoder.vocabulary, (batch, length), device=self.place)

    def _loop(self, batch: int, length: int, waits: bool = False) -> HeldLoop:
        tokens = self._tokens(batch, length)
        return HeldLoop(self._session, tokens, self.lengths.generated, waits or not tokens.is_cuda)

    def _prompt_ms(self) -> float:
        loop = self._loop(1, self.lengths.long_prompt)
        return median_ms(lambda: None, loop.read_prompt, turns=9)

    def held(self) -> Iterator[Figure]:
        yield Figure("A token, ms", self._usual_ms, self.decoder.goal_ms)
        loop = self._loop(1, self.lengths.prompt, waits=True)
        yield Figure("The same, waiting for each step", token_ms(loop))

    def step(self) -> Iterator[Figure]:
        past = self.lengths.prompt + self.lengths.generated // 2
        tokens = self._tokens(1, 1)
        feed = {"input_ids": tokens, "attention_mask": tokens.new_ones(1, past + 1)}
        feed = taken_by(self._session, feed | {"position_ids": torch.full_like(tokens, past)})
        shape = 1, self.decoder.key_heads, past, self.decoder.head_width
        cache = tokens.new_zeros(shape, dtype=torch.float16)
        feed |= dict.fromkeys(self.decoder.caches("past_key_values"), cache)
        profile = self._session.profile(feed, seconds=0.1)
        yield Figure("One step between CUDA events, ms", profile.median_ms)
        yield Figure("Its launches", len(profile.launches))

    def long(self) -> Iterator[Figure]:
        ms = token_ms(self._loop(1, self.lengths.long_cache))
        yield Figure(f"A token after {self.lengths.long_cache}, ms", ms)
        yield Figure(f"That over one after {self.lengths.prompt}", ms / self._usual_ms, 1.1)

    def batch(self) -> Iterator[Figure]:
        ms = token_ms(self._loop(BATCH, self.lengths.prompt))
        yield Figure(f"A step of a batch of {BATCH}, ms", ms)
        yield Figure("That over a batch of 1", ms / self._usual_ms, 1.4)

    def prompt(self) -> Iterator[Figure]:
        subject = f"A prompt of {self.lengths.long_prompt}, ms"
        yield Figure(subject, self._prompt_ms(), self.decoder.prompt_goal_ms)

    def logits(self) -> Iterator[Figure]:
        peer, length = Peer(self.stored, self.place), self.lengths.prompt
        yield Figure("Error of logits", self._error(peer, [length]), MOST_ERROR)
        ragged = [length // 2 + 1, length, 1]
        yield Figure("The same, in a ragged batch", self._error(peer, ragged), MOST_ERROR)

    def _error(self, peer: Peer, lengths: list[int]) -> float:
        """The worst relative L2 error of a token's logits, against its row alone in float32."""
        longest = max(lengths)
        mask = (torch.arange(longest) < torch.tensor(lengths)[:, None]).long().to(self.place)
        # transformers pads on the left, and GroupQueryAttention on the right.
        mask = mask.flip(1) if self.form == "plain" else mask
        mask = torch.cat([mask, mask.new_ones(len(mask), CHECKED_STEPS)], 1)
        tokens, positions = self._tokens(*mask.shape), positions_in(mask)
        state, steps, ends = self._session.create_state(), [], range(longest, mask.shape[1] + 1)
        for start, end in zip([0, *ends], ends, strict=False):
            feed = {"input_ids": tokens[:, start:end], "attention_mask": mask[:, :end]}
            feed["position_ids"] = positions[:, start:end]
            steps += state.run(None, taken_by(self._session, feed))
        errors = []
        for logits, row, is_real in zip(torch.cat(steps, 1), tokens, mask.bool(), strict=True):
            expected = peer.exact_logits(row[is_real])
            errors.append((logits[is_real] - expected).norm(dim=1) / expected.norm(dim=1))
        return float(torch.cat(errors).nan_to_num(math.inf, math.inf).max())

    def weights(self) -> Iterator[Figure]:
        loop = HeldLoop(self._session, self._tokens(1, self.lengths.prompt), generated=1)
        loop.read_prompt()
        loop.generate()
        share = self._session.memory_held().weight_bytes / weight_bytes(self.path)
        yield Figure("Weights held, over the model's", share, 1.05)

    def fed_back(self) -> Iterator[Figure]:
        prompt = self._tokens(1, self.lengths.prompt)
        loop = FedBackLoop(self._open(), self.decoder, prompt, self.lengths.generated)
        yield Figure(
            "A token, with the cache fed back, ms", token_ms(loop), self.decoder.fed_back_goal_ms
        )

    def pytorch(self) -> Iterator[Figure]:
        yield Figure("A token, ms", Peer(self.stored, self.place).token_ms(self.lengths))


class PackedClient(DecoderClient):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        self.options, self.stored = options, PackedWeights(self.decoder, self.path.parent)
        self.decoder = replace(
            self.decoder,
            goal_ms=self.decoder.int4_goal_ms,
            prompt_goal_ms=None,
            fed_back_goal_ms=None,
        )

    def prompt(self) -> Iterator[Figure]:
        (own,) = super().prompt()
        yield own
        if self.options.float_form:
            floats = DecoderClient(self.options)
            floats.path = self.options.float_form
            ratio = own.value / floats._prompt_ms()
            yield Figure("That over float16's", ratio, self.decoder.int4_prompt_goal)


def report(options: argparse.Namespace, part: Callable[[], Iterator[Figure]]) -> bool:
    """True if its figures are all there, and within their limits."""
    is_good = True
    try:
        for figure in part():
            print_row(options.name, options.form, figure.subject, str(figure))
            is_good &= not figure.fails
    except RuntimeError:  # of fastinfer or PyTorch
        traceback.print_exc()
        print_row(options.name, options.form, part.__name__, "**failed**")
        return False
    return is_good


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.decode.client", description=__doc__)
    parser.add_argument("name")
    parser.add_argument("form")
    parser.add_argument("path", type=Path)
    parser.add_argument("parts", nargs="+")
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--brief", action="store_true")
    parser.add_argument("--float-form", type=Path, help="to compare a packed form with")
    options = parser.parse_args()
    torch.manual_seed(0)
    clients = {"merged": WhisperClient, "int4": PackedClient}
    client = clients.get(options.form, DecoderClient)(options)
    verdicts = [report(options, getattr(client, part)) for part in options.parts]
    return 0 if all(verdicts) else ALREADY_SHOWN


if __name__ == "__main__":
    sys.exit(main())
