"""Ten models, and the requests of changing shape that each is sent."""

import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..server import Sizes

Values = Mapping[str, float | Sequence[float]]


@dataclass(frozen=True)
class Traffic:
    axes: Mapping[str, range]
    """The sizes that each varying axis takes, by its name in the model."""
    requests: int = 200
    other_sizes: Callable[[Sizes], Sizes] = lambda sizes: {}
    """An axis that is named in neither is 1."""
    values: Callable[[Sizes], Values] = lambda sizes: {}
    """Of the inputs that cannot be noise."""
    values_if_filled: Values = field(default_factory=dict)
    """Random weights give a phoneme another duration. These bring it back to about 3 frames."""
    fed_back: Mapping[int, int] = field(default_factory=dict)
    """For a decoder: the output that each input of its cache is taken from, both by position."""
    goal_ms: float | None = None
    most_waiting_s: float | None = None

    def for_filled_model(self) -> "Traffic":
        return replace(self, values=lambda sizes: {**self.values(sizes), **self.values_if_filled})

    def ends(self) -> list[Sizes]:
        return [self._completed([sizes[end] for sizes in self.axes.values()]) for end in (0, -1)]

    def draw(self) -> list[Sizes]:
        """No shape comes twice, and neither end comes at all. A decoder's are in order."""
        inner = list(itertools.product(*self.axes.values()))[1:-1]
        if not self.fed_back:
            random.Random(0).shuffle(inner)
        return [self._completed(sizes) for sizes in inner[: self.requests]]

    def _completed(self, sizes: Sequence[int]) -> Sizes:
        named = dict(zip(self.axes, sizes, strict=True))
        return {**named, **self.other_sizes(named)}


def pictures(sides: range) -> Traffic:
    return Traffic({"height": sides, "width": sides})


SENTENCES = range(30, 201)
WHISPER_FRAMES = {"encoder_sequence_length / 2": 1500, "encoder_sequence_length_out": 1500}

TRAFFIC = {
    "minilm": Traffic(
        {"batch_size": range(1, 33), "sequence_length": range(4, 257)},
        requests=300,
        values=lambda _: {"attention_mask": 1, "token_type_ids": 0},
        goal_ms=0.45,
        most_waiting_s=2,
    ),
    "kokoro": Traffic(
        {"sequence_length": SENTENCES},
        values=lambda _: {"speed": 1},
        values_if_filled={"speed": 10},
        goal_ms=8.5,
    ),
    "piper": Traffic(
        {"phonemes": SENTENCES},
        # No noise in the durations, or a repeated sentence would have another length each time.
        values=lambda sizes: {"input_lengths": sizes["phonemes"], "scales": [0.667, 1, 0]},
        values_if_filled={"scales": [0.667, 0.7, 0]},
        goal_ms=2.5,
    ),
    "whisper": Traffic(
        {"past_decoder_sequence_length": range(3, 205)},
        other_sizes=lambda _: WHISPER_FRAMES,
        values=lambda _: {"use_cache_branch": True},
        # Each layer has its own keys and values, and then the encoder's, which stay as they are.
        fed_back={2 + at: 1 + at for at in range(16) if at % 4 < 2},
        goal_ms=0.55,
    ),
    "smollm2": Traffic(
        {"past": range(127, 329)},
        other_sizes=lambda sizes: {"both": sizes["past"] + 1},
        values=lambda sizes: {"input1": 1, "input2": sizes["past"]},  # the mask and position
        fed_back={3 + at: 1 + at for at in range(60)},
        goal_ms=1.7,
    ),
    "esrgan_u8": pictures(range(64, 513)),
    "rvc": Traffic(
        {"frames": range(50, 1201)}, values=lambda sizes: {"phone_lengths": sizes["frames"]}
    ),
    "gpt2": Traffic({"sequence": range(1, 1025)}, values=lambda _: {"attention_mask": 1}),
    "vae_decoder": pictures(range(16, 97)),
    "sd_unet": pictures(range(16, 129, 8)),
}
