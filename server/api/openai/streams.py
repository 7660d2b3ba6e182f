"""Runs the one or more requests that an HTTP request stands for, and hands their deltas to an encoder."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import Protocol

from ninfer.chat.reply import Delta, Reply
from ninfer.chat.request import ChatRequest, TextRequest

from ...http.content import event_stream
from ...http.messages import Response
from ..context import Context
from ..fields import Fields

MAX_CHOICES = 128  # of all prompts together

AnyRequest = ChatRequest | TextRequest
Deltas = AsyncGenerator[tuple[int, Delta], None]  # each with the index of its request


class Encoder(Protocol):
    """Each method gives the bytes of some events. Only `start` and `encode` may have none."""

    def start(self) -> bytes: ...

    def encode(self, index: int, delta: Delta) -> bytes: ...

    def ping(self) -> bytes: ...

    def fail(self, error: Exception) -> bytes: ...


def read_choice_count(body: Fields) -> int:
    count = body.required("n", int) if "n" in body else 1
    if not 1 <= count <= MAX_CHOICES:
        raise body.must_be("n", f"an integer from 1 to {MAX_CHOICES}")
    return count


def variants(request: AnyRequest, count: int) -> list[AnyRequest]:
    """The request, then copies with other seeds. Even an absent seed is set, as the server may have a fixed default."""
    seed = secrets.randbits(64) if request.options.seed is None else request.options.seed
    others = [replace(request.options, seed=(seed + index) % 2**64) for index in range(1, count)]
    return [request, *(replace(request, options=options) for options in others)]


async def accepted(context: Context, requests: Sequence[AnyRequest]) -> Deltas:
    """Returns once all are accepted, so that a refusal can have its own status. They are cancelled together."""
    deltas = _interleaved([context.stream(request) for request in requests])
    await anext(deltas)
    return deltas


async def replies(deltas: Deltas) -> list[Reply]:
    """In the order of the requests."""
    async with aclosing(deltas):
        found = {index: delta.reply async for index, delta in deltas if delta.reply}
    return [found[index] for index in sorted(found)]


def streamed(deltas: Deltas, encoder: Encoder) -> Response:
    return event_stream(_events(deltas, encoder), encoder.ping)


async def _events(deltas: Deltas, encoder: Encoder) -> AsyncGenerator[bytes, None]:
    async with aclosing(deltas):
        if events := encoder.start():
            yield events
        try:
            async for index, delta in deltas:
                if events := encoder.encode(index, delta):
                    yield events
        except Exception as error:
            yield encoder.fail(error)


async def _interleaved(streams: Sequence[AsyncGenerator[Delta, None]]) -> Deltas:
    """The first item only says that every stream was accepted."""
    async with AsyncExitStack() as stack:
        for stream in streams:
            await anext(await stack.enter_async_context(aclosing(stream)))
        yield 0, Delta()
        if len(streams) == 1:  # the usual case is spared a task for each delta
            async for delta in streams[0]:
                yield 0, delta
            return
        reads = {asyncio.ensure_future(anext(stream)): index for index, stream in enumerate(streams)}
        try:
            while reads:
                done, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
                for read in sorted(done, key=reads.__getitem__):
                    index, delta = reads.pop(read), read.result()
                    if not delta.reply:
                        reads[asyncio.ensure_future(anext(streams[index]))] = index
                    yield index, delta
        finally:
            # A stream cannot be closed while a task is reading it.
            for read in reads:
                read.cancel()
            await asyncio.gather(*reads, return_exceptions=True)
