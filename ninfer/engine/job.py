"""A request inside the engine."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..backend.operands import MOST_ODDS, MOST_STOPS
from ..cache.path import Path
from ..errors import NInferError, RequestError
from .pictures import Optics, Pictures
from .request import Finish, Guide, Listener, Odds, Sampling, TokenRequest, Update

log = logging.getLogger("ninfer")


@dataclass(eq=False)
class Job:
    prompt: NDArray[np.int32]
    sampling: Sampling
    max_tokens: int
    stop_tokens: frozenset[int]
    listener: Listener
    guide: Guide | None = None
    top_logprobs: int | None = None
    priority: int = 0
    reports_progress: bool = False
    boundaries: Sequence[int] = ()
    hints: Sequence[int] = ()
    pictures: Pictures | None = None
    _path: Path | None = None  # of the prompt, and of as much of the output as was asked for
    output: list[int] = field(default_factory=list)
    cached: int = 0
    _has_started: bool = False
    _has_finished: bool = False
    _failure: NInferError | None = None  # which ends it when its next step completes
    _submitted_at: float = field(default_factory=time.perf_counter)
    _admitted_at: float | None = None
    _first_token_at: float | None = None
    _latest_token_at: float = 0.0

    @classmethod
    def checked(
        cls,
        request: TokenRequest,
        listener: Listener,
        token_count: int,
        context: int,
        *,
        reuse: bool = False,
        optics: Optics | None = None,
    ) -> "Job":
        """Runs on the caller's thread, so that the engine's does not have to hash the prompt."""
        prompt = np.asarray(request.prompt)
        if not prompt.size:
            raise RequestError("The prompt is empty.", "prompt")
        if prompt.ndim != 1 or prompt.dtype.kind not in "iu" or prompt.min() < 0 or prompt.max() >= token_count:
            raise RequestError(f"The prompt must consist of token ids from 0 to {token_count - 1}.", "prompt")
        if len(prompt) >= context:
            raise RequestError(
                f"This model's maximum context length is {context} tokens. "
                f"However, the prompt has {len(prompt)} tokens, which leaves no room for a reply.",
                "prompt",
                "context_length_exceeded",
            )
        room = context - len(prompt)
        max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
        if max_tokens < 0:
            raise RequestError("max_tokens cannot be negative.", "max_tokens")
        if not all(0 <= token < token_count for token in request.sampling.logit_bias or ()):
            raise RequestError(f"The keys of logit_bias must be token ids from 0 to {token_count - 1}.", "logit_bias")
        if not 0 <= (request.top_logprobs or 0) <= MOST_ODDS:
            raise RequestError(f"top_logprobs must be from 0 to {MOST_ODDS}.", "top_logprobs")
        wishes = request.guide, request.top_logprobs, request.priority, request.reports_progress
        job = cls(prompt.astype(np.int32), request.sampling, max_tokens, request.stop_tokens, listener, *wishes)
        if request.media:
            job.pictures = Pictures(request.media, len(prompt), optics, request.cache_salt)
        if reuse:
            job.boundaries = sorted(position for position in request.boundaries if 0 < position <= len(prompt))
            job.hints = [position for position in request.hints if 0 < position <= len(prompt)]
            job._path = Path.of(job.pictures.stamped(job.prompt) if job.pictures else job.prompt, request.cache_salt)
        return job

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def final_length(self) -> int:
        """Reading a prompt ends in a draw, even if nobody wants the token."""
        return len(self.prompt) + max(self.max_tokens, 1)

    @property
    def device_stops(self) -> list[int]:
        """The stop tokens that the device itself heeds. After any other, the rounds in flight go on."""
        return sorted(token for token in self.stop_tokens if 0 <= token < 2**31)[:MOST_STOPS]

    @property
    def has_ended_on_device(self) -> bool:
        return self._has_finished and (len(self.output) == self.max_tokens or self.output[-1] in self.device_stops)

    @property
    def seconds_queued(self) -> float:
        """0 once it has been admitted, even if it is paused again."""
        return 0.0 if self._admitted_at else time.perf_counter() - self._submitted_at

    def path_to(self, position: int) -> Path:
        assert self._path is not None, "the job was not prepared for reuse"
        if position > len(self._path):
            self._path = self._path.extended(self.output[len(self._path) - len(self.prompt) :])
        return self._path if position == len(self._path) else self._path.prefix(position)

    def note_start(self, position: int) -> None:
        """What a job finds after a pause is its own work, and does not count."""
        if not self._has_started:
            self.cached, self._has_started = position, True

    def note_admission(self) -> None:
        self._admitted_at = self._admitted_at or time.perf_counter()

    def progress(self, prompt_read: int) -> Update | None:
        """What there is to tell after a step that ended in mid-prompt."""
        assert self._admitted_at, "the job has not started"
        if self._failure:
            return self.abort("error", self._failure)
        if self.output or not self.reports_progress:
            return None
        return Update([], time.perf_counter() - self._admitted_at, 0.0, prompt_read=prompt_read, cached=self.cached)

    def fill_masks(self, drafts: Sequence[int], masks: NDArray[np.uint32]) -> int:
        """As its guide's, if it has one. A failure ends the job with the step's draw, which is not passed on."""
        with self._catching_failure():
            return self.guide.fill_masks(drafts, masks) if self.guide else 0
        return 0

    def fail(self, error: NInferError) -> None:
        """The job ends when its next step completes, whose draw is not passed on."""
        self._failure = self._failure or error

    def accept(self, tokens: Sequence[int], drafted: int = 0, odds: Sequence[Odds] = ()) -> Update:
        """Takes what a step drew, up to the token that ends the reply. All but the last were drafts."""
        if self._failure:
            return self.abort("error", self._failure)
        self._latest_token_at = time.perf_counter()
        self._first_token_at = self._first_token_at or self._latest_token_at
        kept: list[int] = []
        stopped = False
        for token in tokens[: self.max_tokens - len(self.output)]:
            kept.append(token)
            if stopped := token in self.stop_tokens:
                break
        self.output += kept
        finish: Finish | None = "stop" if stopped else "length" if len(self.output) == self.max_tokens else None
        self._has_finished = finish is not None
        if self.guide and not finish:
            with self._catching_failure():
                self.guide.advance(kept)
        accepted = min(len(tokens) - 1, len(kept))
        return Update(kept, *self._seconds(), finish, None, drafted, accepted, odds[: len(kept)], cached=self.cached)

    def abort(self, finish: Finish, error: NInferError | None = None) -> Update:
        return Update([], *self._seconds(), finish, error, cached=self.cached)

    @contextmanager
    def _catching_failure(self) -> Iterator[None]:
        try:
            yield
        except NInferError as error:
            self._failure, self.guide = error, None
        except Exception as error:
            log.exception("A guide failed, so its request ends")
            self._failure, self.guide = NInferError(f"the request's grammar failed: {error}"), None

    def _seconds(self) -> tuple[float, float]:
        if self._admitted_at is None or self._first_token_at is None:
            return 0.0, 0.0
        return self._first_token_at - self._admitted_at, self._latest_token_at - self._first_token_at
