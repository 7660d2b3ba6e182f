"""Answers chat requests: it prepares the prompt, runs it on the engine, and parses what comes back."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from ..engine.core import Core
from ..engine.options import EngineOptions
from ..engine.request import Listener, TokenRequest, Update
from ..weights.source import open_source
from .checkpoint import read_text, read_text_files
from .defaults import ModelDefaults
from .parser import ReplyParser
from .prompt import Prompt, Prompter
from .relay import Relay
from .reply import Delta
from .request import ChatOptions, ChatRequest, TextRequest
from .worker import Worker

# Up to this many characters are prepared in place, which takes a millisecond or two.
_LARGEST_IN_PLACE = 4096
_CHARACTERS_PER_VALUE = 16  # what checking and rendering one value costs


class ChatService:
    """A stream begins when it is first read, and cancels its request when it is closed or collected.

    Its first delta is empty and says that the request was accepted, so every refusal comes before that. A later delta
    is empty when its tokens completed no text.
    """

    def __init__(
        self, model: str, options: EngineOptions, *, template: Path | None = None, defaults: ChatOptions | None = None
    ) -> None:
        # The small files come first: a fault in one should not wait for the weights to load.
        override = read_text(template) if template else None
        source = open_source(model)
        files = read_text_files(source.folder)
        self.name = source.name
        self._tokenizer = files.tokenizer
        self._defaults = defaults or ChatOptions()
        self._model_defaults = ModelDefaults(source.config, files)
        self._prompter = Prompter(files, override)
        self._relay = Relay()
        self.worker = Worker(partial(Prompter.load, source.folder, override))
        self.core = Core(source, options, token_count=files.tokenizer.size)

    def close(self) -> None:
        self.worker.close()
        self.core.close()

    def stream(self, request: ChatRequest | TextRequest) -> Generator[Delta, None, None]:
        request = self._with_defaults(request)
        job = (request, self.core.max_context)
        prompt = self.worker.submit(*job).result() if _is_large(request) else self._prompter(*job)
        updates: SimpleQueue[Update] = SimpleQueue()
        with self._running(prompt, request.options, updates.put) as parser:
            delta = Delta(prompt_tokens=len(prompt.ids))
            while not delta.reply:
                yield delta
                delta = parser.feed(updates.get())
        yield delta

    async def stream_async(self, request: ChatRequest | TextRequest) -> AsyncGenerator[Delta, None]:
        request = self._with_defaults(request)
        job = (request, self.core.max_context)
        prompt = await asyncio.wrap_future(self.worker.submit(*job)) if _is_large(request) else self._prompter(*job)
        updates: asyncio.Queue[Update] = asyncio.Queue()
        listener = partial(self._relay.post, asyncio.get_running_loop(), updates)
        with self._running(prompt, request.options, listener) as parser:
            delta = Delta(prompt_tokens=len(prompt.ids))
            while not delta.reply:
                yield delta
                delta = parser.feed(await updates.get())
        yield delta

    async def count_tokens(self, request: ChatRequest) -> int:
        """The length of the request's prompt, however far above the context limit."""
        return len(await self.tokenize(request))

    async def tokenize(self, source: str | ChatRequest) -> list[int]:
        """A text may spell control tokens."""
        if isinstance(source, str):
            return self._tokenizer.encode(source)
        return self._prompter(self._with_defaults(source), 2**62).ids

    async def detokenize(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._tokenizer.bytes_of, ids)).decode(errors="replace")

    def _with_defaults(self, request: ChatRequest) -> ChatRequest:
        return replace(request, options=request.options.over(self._defaults))

    @contextmanager
    def _running(self, prompt: Prompt, options: ChatOptions, listener: Listener) -> Iterator[ReplyParser]:
        stop_tokens = self._model_defaults.stop_tokens
        sampling = self._model_defaults.sampling(options, thinking=prompt.reasoning != "closed")
        ticket = self.core.submit(TokenRequest(prompt.ids, sampling, options.max_tokens, stop_tokens), listener)
        try:
            yield ReplyParser(self._tokenizer, prompt, stop_tokens, options.stop or ())
        finally:
            ticket.cancel()


def _is_large(request: ChatRequest) -> bool:
    """Reads only as much of the request as it takes to tell."""
    budget = _LARGEST_IN_PLACE
    pending: list[object] = [request.messages, request.tools]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            budget -= len(value)
        elif isinstance(value, Mapping | list | tuple):
            budget -= _CHARACTERS_PER_VALUE * len(value)
            if budget >= 0:
                pending += [*value, *value.values()] if isinstance(value, Mapping) else value
        if budget < 0:
            return True
    return False
