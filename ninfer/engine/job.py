"""A request inside the engine."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..errors import NInferError, RequestError
from .request import Finish, Listener, Sampling, TokenRequest, Update


@dataclass(eq=False)
class Job:
    prompt: NDArray[np.int32]
    sampling: Sampling
    max_tokens: int
    stop_tokens: frozenset[int]
    listener: Listener
    output: list[int] = field(default_factory=list)
    _admitted_at: float | None = None
    _first_token_at: float | None = None
    _latest_token_at: float = 0.0

    @classmethod
    def checked(cls, request: TokenRequest, listener: Listener, token_count: int, context: int) -> "Job":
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
        return cls(prompt.astype(np.int32), request.sampling, max_tokens, request.stop_tokens, listener)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def final_length(self) -> int:
        """Reading a prompt ends in a draw, even if nobody wants the token."""
        return len(self.prompt) + max(self.max_tokens, 1)

    def note_admission(self) -> None:
        self._admitted_at = self._admitted_at or time.perf_counter()

    def accept(self, tokens: Sequence[int], drafted: int = 0) -> Update:
        """Takes what a step drew, up to the token that ends the reply. All but the last were drafts."""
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
        return Update(kept, *self._seconds(), finish, None, drafted, min(len(tokens) - 1, len(kept)))

    def abort(self, finish: Finish, error: NInferError | None = None) -> Update:
        return Update([], *self._seconds(), finish, error)

    def _seconds(self) -> tuple[float, float]:
        if self._admitted_at is None or self._first_token_at is None:
            return 0.0, 0.0
        return self._first_token_at - self._admitted_at, self._latest_token_at - self._first_token_at
