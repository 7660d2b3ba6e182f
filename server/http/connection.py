"""One client's connection. A single task answers its requests in order, and is cancelled when the client leaves."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import cast

from .framing import Event, Interim, RequestReader, encode_chunk, encode_head
from .messages import Application, HttpError, Request, Response

IDLE_SECONDS = 600.0  # agents reuse a connection after minutes of running a tool
HEARTBEAT_SECONDS = 5.0
LINGER_SECONDS = 5.0
MAX_PIPELINED = 4

log = logging.getLogger("ninfer")


class Connection(asyncio.Protocol):
    def __init__(self, application: Application, max_body: int) -> None:
        self._application = application
        self._reader = RequestReader(max_body)
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._writable = asyncio.Event()
        self._writable.set()
        self._silent = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._task = asyncio.create_task(self._serve())

    def data_received(self, data: bytes) -> None:
        for event in self._reader.feed(data):
            self._events.put_nowait(event)
        # Reading goes on during a response, because that is how a disconnect is noticed.
        if self._events.qsize() > MAX_PIPELINED:
            self._transport.pause_reading()

    def eof_received(self) -> None:
        self._task.cancel()  # the transport would first wait for unsent bytes to drain

    def connection_lost(self, error: Exception | None) -> None:
        self._task.cancel()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def _serve(self) -> None:
        try:
            while await self._answer(await self._next_event()):
                await self._writable.wait()
            # Closing with input unread would reset the connection, and the client might never see its response.
            self._transport.write_eof()
            await asyncio.sleep(LINGER_SECONDS)
        except OSError:  # the client has timed out or gone
            pass
        except Exception:
            log.exception("a response failed part-way")
        finally:
            self._transport.close()

    async def _next_event(self) -> Event:
        async with asyncio.timeout(IDLE_SECONDS):
            event = await self._events.get()
        if self._events.qsize() <= MAX_PIPELINED:
            self._transport.resume_reading()
        return event

    async def _answer(self, event: Event) -> bool:
        """Returns whether the connection stays open."""
        if isinstance(event, Interim):
            self._transport.write(event.value)
            return True
        if isinstance(event, HttpError):
            await self._send(self._application.refuse(event), Request("", "", {}, keep_alive=False))
            return False
        await self._send(await self._application.respond(event), event)
        return event.keep_alive

    async def _send(self, response: Response, request: Request) -> None:
        chunked = request.version == "1.1"
        head = encode_head(response, keep_alive=request.keep_alive, chunked=chunked)
        if isinstance(response.body, bytes):
            self._transport.write(head if request.method == "HEAD" else head + response.body)
        else:
            self._transport.write(head)
            await self._stream(response.body, response.heartbeat, encode_chunk if chunked else bytes)

    async def _stream(
        self, body: AsyncGenerator[bytes, None], heartbeat: Callable[[], bytes] | None, frame: Callable[[bytes], bytes]
    ) -> None:
        beating = asyncio.create_task(self._beat(lambda: frame(heartbeat()))) if heartbeat else None
        try:
            async with aclosing(body):
                async for piece in body:
                    if self._transport.is_closing():
                        raise ConnectionResetError
                    self._silent = False
                    self._transport.write(frame(piece))
                    await self._writable.wait()
            self._transport.write(frame(b""))
        finally:
            if beating:
                beating.cancel()

    async def _beat(self, heartbeat: Callable[[], bytes]) -> None:
        """A flag costs each piece less than resetting a timer would."""
        while True:
            self._silent = True
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._silent and self._writable.is_set():
                self._transport.write(heartbeat())
