"""What goes into the engine and what comes out. The engine knows tokens, not text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ..errors import NInferError

Finish = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. The defaults are greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class TokenRequest:
    prompt: Sequence[int]
    sampling: Sampling = Sampling()
    max_tokens: int | None = None  # None runs to the context limit, and 0 only reads the prompt
    stop_tokens: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Update:
    """A request's progress. The last update, and only that, has `finish`."""

    tokens: Sequence[int]  # new since the previous update; a stop token is included
    prompt_seconds: float  # from admission to the first token
    decode_seconds: float  # from the first token to the latest
    finish: Finish | None = None
    error: NInferError | None = None
    drafted: int = 0  # drafts that were verified since the previous update
    accepted: int = 0  # how many of `tokens`, from the first, were among them


# Called on the engine's thread, so it must only hand the update over.
Listener = Callable[[Update], None]
