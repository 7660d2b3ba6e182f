"""What Chat Completions and Completions share: a header, numbered choices, usage, and the order of a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ninfer.chat.reply import Delta, Progress, Reply

from ...http.content import comment, event, json_response
from ...http.messages import Response
from ..context import Context
from ..extras import constraint, extras
from ..fields import Fields
from ..timings import prompt_progress, timings_so_far
from .errors import describe
from .streams import AnyRequest, accepted, read_choice_count, replies, streamed, variants

Json = dict[str, Any]

_DONE = b"data: [DONE]\n\n"


@dataclass(frozen=True)
class Delivery:
    model: str
    choices_per_prompt: int
    stream: bool
    include_usage: bool
    timings_per_token: bool
    return_progress: bool

    @classmethod
    def read(cls, body: Fields) -> "Delivery":
        return cls(
            body.required("model", str),
            read_choice_count(body),
            stream=bool(body.optional("stream", bool)),
            include_usage=bool(body.child("stream_options").optional("include_usage", bool)),
            timings_per_token=bool(body.optional("timings_per_token", bool)),
            return_progress=bool(body.optional("return_progress", bool)),
        )

    @property
    def wants_progress(self) -> bool:
        return self.stream and (self.timings_per_token or self.return_progress)


class ChoiceEncoder(ABC):
    """A stream has each choice's opening, its pieces and its finish reason; then the usage if asked for, and [DONE]."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]  # the `object` of a whole reply
    CHUNK: ClassVar[str]
    NOTHING: ClassVar[Json]  # a piece that adds nothing to its choice

    def __init__(self, delivery: Delivery, prompts: int = 1) -> None:
        self.delivery = delivery
        self._count = prompts * delivery.choices_per_prompt
        self._replies: dict[int, Reply] = {}
        self._prompts_read: set[int] = set()
        identity = f"{self.ID_PREFIX}-{secrets.token_hex(12)}"
        self._header: Json = {
            "id": identity,
            "object": self.CHUNK,
            "created": int(time.time()),
            "model": delivery.model,
        }
        if delivery.include_usage:
            self._header["usage"] = None

    @abstractmethod
    def _choice(self, index: int, reply: Reply) -> Json: ...

    @abstractmethod
    def _opening(self, index: int) -> Iterator[Json]: ...

    @abstractmethod
    def _pieces(self, index: int, delta: Delta) -> Iterator[Json]: ...

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            {"index": index, **self._choice(index, reply), **self._ending(reply)} for index, reply in enumerate(replies)
        ]
        totals = {"usage": self._usage(replies), **extras(replies[0])}
        return self._header | {"object": self.WHOLE, "choices": choices} | totals

    def start(self) -> bytes:
        return b"".join(
            event(self._chunk(index, piece)) for index in range(self._count) for piece in self._opening(index)
        )

    def encode(self, index: int, delta: Delta) -> bytes:
        chunks = [self._chunk(index, piece) for piece in self._pieces(index, delta)]
        if delta.progress:
            chunks = self._with_progress(index, chunks, delta.progress)
        if delta.reply:
            self._replies[index] = delta.reply
            chunks.append(self._chunk(index, self.NOTHING | self._ending(delta.reply)))
        if len(self._replies) < self._count:
            return b"".join(map(event, chunks))
        replies = [self._replies[index] for index in range(self._count)]
        if self.delivery.include_usage:
            chunks.append(self._header | {"choices": [], "usage": self._usage(replies)})
        chunks[-1] |= extras(replies[0])
        return b"".join(map(event, chunks)) + _DONE

    def ping(self) -> bytes:
        """An empty chunk, since a client's watchdog does not see comments."""
        unfinished = [index for index in range(self._count) if index not in self._replies]
        return event(self._chunk(unfinished[0], self.NOTHING)) if unfinished else comment()

    def fail(self, error: Exception) -> bytes:
        return event(describe(error)[1]) + _DONE

    def _with_progress(self, index: int, chunks: list[Json], progress: Progress) -> list[Json]:
        if self.delivery.timings_per_token:
            chunks = [chunk | {"timings": timings_so_far(progress)} for chunk in chunks]
        if not self.delivery.return_progress or index in self._prompts_read:
            return chunks
        if progress.prompt_read == progress.prompt_tokens:
            self._prompts_read.add(index)
        return [self._chunk(index, self.NOTHING) | {"prompt_progress": prompt_progress(progress)}, *chunks]

    def _chunk(self, index: int, piece: Json) -> Json:
        return self._header | {"choices": [{"index": index, "logprobs": None, "finish_reason": None, **piece}]}

    def _ending(self, reply: Reply) -> Json:
        """The reply's own `constraint` is the first choice's, so several each need theirs."""
        return {"finish_reason": reply.finish_reason, **(constraint(reply) if self._count > 1 else {})}

    def _usage(self, replies: Sequence[Reply]) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = replies[:: self.delivery.choices_per_prompt]
        prompt, output = sum(len(reply.prompt_ids) for reply in firsts), sum(len(reply.output_ids) for reply in replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(reply.reasoning_tokens for reply in replies)},
        }


async def answer(context: Context, requests: Sequence[AnyRequest], encoder: ChoiceEncoder) -> Response:
    """There is one request for each prompt."""
    count = encoder.delivery.choices_per_prompt
    deltas = await accepted(context, [variant for request in requests for variant in variants(request, count)])
    return streamed(deltas, encoder) if encoder.delivery.stream else json_response(encoder.whole(await replies(deltas)))
