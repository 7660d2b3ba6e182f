"""Answers chat requests: it prepares the prompt, runs it on the engine, and parses what comes back."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from ..engine.core import Core
from ..engine.options import EngineOptions
from ..engine.request import Listener, TokenRequest, Update
from ..errors import NInferError, RequestError
from ..media import MediaError, MediaLibrary
from ..weights.source import open_source
from .album import Album
from .checkpoint import read_text, read_text_files
from .defaults import ModelDefaults
from .exchange import Exchange
from .grammar import Guides, TurnGuide
from .preparer import Preparer, finished
from .prompt import LONGEST_TEXT, Prompt, Prompter
from .relay import Relay
from .reply import Delta
from .request import ChatOptions, ChatRequest, TextRequest
from .vision import Vision, VisionOptions, read_preprocessing

T = TypeVar("T")
Request = TypeVar("Request", bound=ChatRequest | TextRequest)

_GUIDE_THREADS = 4
_COUNTER_NICENESS = 10


class ChatService:
    """A stream begins when it is first read, and cancels its request when it is closed or collected.

    Its first delta has only `prompt_tokens` and says that the request was accepted, so every refusal comes before that,
    but for a fault in an image or a video that only its decoding shows.
    A later delta is empty when its tokens completed no text.
    """

    def __init__(
        self,
        model: str,
        options: EngineOptions,
        *,
        template: Path | None = None,
        defaults: ChatOptions | None = None,
        vision: VisionOptions | None = None,
    ) -> None:
        # The small files come first: a fault in one should not wait for the weights to load.
        override = read_text(template) if template else None
        source = open_source(model)
        files = read_text_files(source.path)
        self.name = source.name
        self._tokenizer = files.tokenizer
        self._defaults = defaults or ChatOptions()
        self._check_bias(self._defaults)
        self._model_defaults = ModelDefaults(source.config, files)
        self._prompter = Prompter(files, override)
        preprocessing = read_preprocessing(source, files.tokenizer) if options.vision else None
        self._guides = Guides(files.tokenizer, self._model_defaults.stop_tokens)
        self._guide_threads = ThreadPoolExecutor(_GUIDE_THREADS, "ninfer-guides")
        self._relay = Relay()
        self._coming: set[object] = set()  # a token for each stream that is on its way to the engine's queue
        self.preparer = Preparer(self._prompter, source.path, override)
        # Clients count tokens in bursts, and no prompt should wait behind one.
        self._counter = Preparer(self._prompter, source.path, override, _COUNTER_NICENESS)
        self.core = Core(source, options, token_count=files.tokenizer.size)
        self._vision: Vision | str = "without --vision"
        if preprocessing:
            self._vision = Vision(vision or VisionOptions(), preprocessing, self.core.max_picture_tokens)

    @property
    def media_library(self) -> MediaLibrary | None:
        return self._vision.library if isinstance(self._vision, Vision) else None

    def warm_up(self) -> None:
        """Does now what the first prompts and the first guide would have to, while other streams stood still."""
        self.preparer.worker.start()
        self.core.record_short_prefills()
        self._guide_threads.submit(self._guides.prepare).exception()  # a failure recurs for the requests it concerns

    def close(self) -> None:
        self.preparer.worker.close()
        self._counter.worker.close()
        self._guide_threads.shutdown(wait=False)
        self.core.close()
        if self.media_library:
            self.media_library.close()

    def stream(self, request: ChatRequest | TextRequest) -> Generator[Delta, None, None]:
        updates: SimpleQueue[Update] = SimpleQueue()
        exchange, is_accepted = None, False
        with self._opened(request) as album:
            while not (exchange and exchange.last):
                exchange = exchange or self._exchange(album, self._prepare(album.request()).result())
                try:
                    with self._running(exchange.start(self._guide(exchange).result()), updates.put):
                        if not is_accepted:
                            is_accepted = True
                            yield exchange.opening()
                        while exchange.running:
                            yield from exchange.feed(updates.get())
                except MediaError as fault:
                    album.drop_undecodable(fault, can_restart=not exchange.has_output)
                    exchange = None
        yield exchange.last

    async def stream_async(
        self, request: ChatRequest | TextRequest, witness: Listener | None = None
    ) -> AsyncGenerator[Delta, None]:
        """`witness` sees each update as the engine makes it, however late the stream is read."""
        updates: asyncio.Queue[Update] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def listener(update: Update) -> None:
            if witness:
                witness(update)
            self._relay.post(loop, updates, update)

        exchange, is_accepted = None, False
        async with self._place_in_queue() as arrive, self._opened_async(request) as album:
            while not (exchange and exchange.last):
                exchange = exchange or self._exchange(album, await _outcome(self._prepare(album.request())))
                try:
                    with self._running(exchange.start(await _outcome(self._guide(exchange))), listener):
                        if not is_accepted:
                            is_accepted = True
                            arrive()
                            yield exchange.opening()
                        while exchange.running:
                            for delta in exchange.feed(await updates.get()):
                                yield delta
                except MediaError as fault:
                    album.drop_undecodable(fault, can_restart=not exchange.has_output)
                    exchange = None
        yield exchange.last

    async def count_tokens(self, request: ChatRequest) -> int:
        """The length of the request's prompt, however far above the context limit."""
        return await _outcome(self._counter.run(Prompter.count, await self._measured(request)))

    async def tokenize(self, source: str | ChatRequest) -> list[int]:
        """A text may spell control tokens."""
        source = source if isinstance(source, str) else await self._measured(source)
        return await _outcome(self._counter.run(Prompter.tokenize, source))

    async def detokenize(self, ids: Sequence[int]) -> str:
        """Control tokens are spelled out."""
        return await _outcome(self._counter.run(Prompter.detokenize, ids))

    @asynccontextmanager
    async def _place_in_queue(self) -> AsyncIterator[Callable[[], None]]:
        """Held until the engine has the request, so that the excess of a burst is refused before any work on it."""
        self.core.check_room(len(self._coming))
        self._coming.add(token := object())
        arrive = partial(self._coming.discard, token)
        try:
            yield arrive
        finally:
            arrive()

    @contextmanager
    def _opened(self, request: Request) -> Iterator[Album[Request]]:
        signals: SimpleQueue[None] = SimpleQueue()
        with closing(self._album(request)) as album:
            while album.is_opening(signals.put):
                signals.get()
            yield album

    @asynccontextmanager
    async def _opened_async(self, request: Request, most_tokens: int = 0) -> AsyncIterator[Album[Request]]:
        signals: asyncio.Queue[None] = asyncio.Queue()
        with closing(self._album(request, most_tokens)) as album:
            while album.is_opening(partial(self._relay.post, asyncio.get_running_loop(), signals)):
                await signals.get()
            yield album

    async def _measured(self, request: ChatRequest) -> ChatRequest:
        async with self._opened_async(request, LONGEST_TEXT) as album:
            return album.request()

    def _album(self, request: Request, most_tokens: int = 0) -> Album[Request]:
        """As with text, a prompt is counted up to twice the context, since agents read how far over they are."""
        context = self.core.max_context
        return Album(self._with_defaults(request), self._vision, max(most_tokens, 2 * context), context)

    def _with_defaults(self, request: Request) -> Request:
        self._check_bias(request.options)
        return replace(request, options=request.options.over(self._defaults))

    def _check_bias(self, options: ChatOptions) -> None:
        if max(options.logit_bias or (), default=0) >= self._tokenizer.size:
            raise RequestError(f"logit_bias must have token ids from 0 to {self._tokenizer.size - 1}", "logit_bias")

    def _prepare(self, request: ChatRequest | TextRequest) -> Future[Prompt]:
        return self.preparer.run(Prompter.__call__, request, self.core.max_context)

    def _exchange(self, album: Album[Any], prompt: Prompt) -> Exchange:
        return Exchange(
            album.given,
            prompt,
            tokenizer=self._tokenizer,
            defaults=self._model_defaults,
            call_format=self._prompter.call_format,
            max_context=self.core.max_context,
            media=album.items(prompt.media),
        )

    def _guide(self, exchange: Exchange) -> Future[TurnGuide | None]:
        if exchange.is_free:
            return finished(None)
        try:
            return self._guide_threads.submit(self._guides.build, exchange.wishes)
        except RuntimeError:
            raise NInferError("the engine is closed") from None

    @contextmanager
    def _running(self, request: TokenRequest, listener: Listener) -> Iterator[None]:
        ticket = self.core.submit(request, listener)
        try:
            yield
        finally:
            ticket.cancel()


async def _outcome(future: Future[T]) -> T:
    return future.result() if future.done() else await asyncio.wrap_future(future)
