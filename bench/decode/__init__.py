"""Decoders with the shapes of published ones, and the loops in which they are timed."""

from dataclasses import dataclass

EPSILON, ROTARY_BASE, MOST_POSITIONS = 1e-5, 100_000.0, 8192
FORMS = ("plain", "gqa", "int4")
"""transformers' export with a past, and GroupQueryAttention as onnxruntime-genai writes it, in
float16 and in 4 bits."""


@dataclass(frozen=True)
class Decoder:
    layers: int
    width: int
    heads: int
    key_heads: int
    inner: int
    vocabulary: int
    is_tied: bool = True
    """The embedding is also the last product's weight."""
    has_bias: bool = False
    """For queries, keys and values, as in Qwen."""
    goal_ms: float | None = None
    fed_back_goal_ms: float | None = None
    prompt_goal_ms: float | None = None
    int4_goal_ms: float | None = None
    int4_prompt_goal: float | None = None
    """As a multiple of the time in float16."""

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_width

    def caches(self, prefix: str) -> list[str]:
        return [f"{prefix}.{i}.{kind}" for i in range(self.layers) for kind in ("key", "value")]


DECODERS = {
    "135M": Decoder(30, 576, 9, 3, 1536, 49152, goal_ms=0.5, fed_back_goal_ms=1),
    "0.5B": Decoder(
        24, 896, 14, 2, 4864, 151936, has_bias=True, goal_ms=0.65, fed_back_goal_ms=1.15
    ),
    "1B": Decoder(
        16,
        2048,
        32,
        8,
        8192,
        128256,
        goal_ms=1,
        fed_back_goal_ms=1.5,
        prompt_goal_ms=3.5,
        int4_goal_ms=0.58,
    ),
    "8B": Decoder(
        32,
        4096,
        32,
        8,
        14336,
        128256,
        is_tied=False,
        goal_ms=5.3,
        int4_goal_ms=2.1,
        int4_prompt_goal=1.3,
    ),
    # These only try the benchmark itself.
    "tiny": Decoder(2, 64, 4, 2, 96, 120),
    "tiny_untied": Decoder(1, 128, 4, 1, 96, 120, is_tied=False, has_bias=True),
}


@dataclass(frozen=True)
class Lengths:
    """In tokens."""

    prompt: int = 128
    generated: int = 256
    long_prompt: int = 512
    long_cache: int = 2048


BRIEF = Lengths(4, 3, 8, 16)
