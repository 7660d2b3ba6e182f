"""What goes into the engine and what comes out. The engine knows tokens and pixels, not text or files."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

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
    repetition_penalty: float = 1.0  # on the prompt's tokens as well as the output's
    logit_bias: Mapping[int, float] | None = None


class Guide(Protocol):
    """Restricts a request's tokens. It is used on the engine's thread alone, while the device waits for it.

    If it raises, its request fails and no other does.
    """

    def fill_masks(self, drafts: Sequence[int], masks: NDArray[np.uint32]) -> int:
        """Row j of `masks` is for the token that follows the first j drafts, and bit t % 32 of its word t // 32 allows
        token t. Returns the rows that were written, row j as bit j; the others allow everything. Rows after a draft
        that is not allowed do not matter. The guide's state stays as it was."""

    def advance(self, tokens: Sequence[int]) -> None:
        """These were drawn under its masks."""


class Odds(NamedTuple):
    """Log-probabilities at one position: after a guide's mask, and before every other sampling setting."""

    drawn: float
    best: Sequence[tuple[int, float]]  # tokens, from the likeliest down


@dataclass(frozen=True)
class MediaItem:
    """An image, which is one picture, or a video, whose pictures are pairs of frames.

    Each picture stands for a run of pad tokens in the prompt, one for each 2x2 patches. Only `starts` says where those
    are: a pad token anywhere else is an ordinary token.
    """

    digest: bytes  # of the source's bytes, and of every setting that changes the pixels or the grid
    grid: tuple[int, int, int]  # pictures, and the rows and columns of patches in each
    starts: Sequence[int]  # the position of each picture's first pad token
    # Begins to decode on another thread, and returns at once; so it is for items that no cache covers. The future gives
    # uint8 [pictures, 1 or 2 frames, height, width, 3], or an NInferError that the request must fail with, as it is.
    # Cancel a future that is no longer wanted, and drop it and its array once they have served: that frees their share
    # of the memory for pixels, which other items may be waiting for. The caller cancels it too, with the request, so it
    # must not serve another request before it is done.
    pixels: Callable[[], Future[NDArray[np.uint8]]]


@dataclass(frozen=True)
class TokenRequest:
    prompt: Sequence[int]
    sampling: Sampling = Sampling()
    max_tokens: int | None = None  # None runs to the context limit, and 0 only reads the prompt
    stop_tokens: frozenset[int] = frozenset()
    guide: Guide | None = None
    top_logprobs: int | None = None  # from 0 to 20 asks for odds
    priority: int = 0  # lower is served first
    reports_progress: bool = False  # asks for an update after each chunk of the prompt
    cache_salt: str = ""  # only requests with the same salt reuse each other's state
    boundaries: Sequence[int] = ()  # positions in the prompt where messages end, in order
    hints: Sequence[int] = ()  # positions in the prompt from which later requests are expected to branch
    media: Sequence[MediaItem] = ()  # in the order of the prompt; no boundary or hint lies inside a picture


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
    odds: Sequence[Odds] = ()  # for each of `tokens`, if they were asked for
    prompt_read: int | None = None  # in an update about progress, which has no tokens
    cached: int = 0  # tokens of the prompt that were reused instead of computed


# Called on the engine's thread, so it must only hand the update over.
Listener = Callable[[Update], None]
