"""The Python API. What `ninfer.__all__` names is public, and nothing else is."""

import os
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import aclosing, closing
from pathlib import Path
from typing import Any, Self

from .chat.reply import Delta, Reply
from .chat.request import ChatOptions, ChatRequest, Message, Tool
from .chat.service import ChatService
from .engine.options import EngineOptions


class Engine:
    """One loaded model. Any number of threads and event loops may use it, and their requests are batched.

    `model` is a Hugging Face folder, a hub id or `random:SHAPE[:FORMAT]`. `options` are the commands' engine flags in
    snake case, such as `device="cpu"`, `max_concurrency=4` or `spec="mtp"`, with sizes in bytes.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        template = None if chat_template is None else Path(chat_template)
        self._service = ChatService(os.fspath(model), EngineOptions(**options), template=template)

    @property
    def max_context(self) -> int:
        """The most tokens that one request may have, prompt and output together."""
        return self._service.core.max_context

    def chat(self, messages: str | Sequence[Message], *, tools: Sequence[Tool] | None = None, **options: Any) -> Reply:
        """Wait for the whole reply.

        `messages` and `tools` have OpenAI's shape, and a string is one user message. `options` are `max_tokens`,
        `temperature`, `top_k`, `top_p`, `min_p`, `presence_penalty`, `frequency_penalty`, `seed`, `stop`,
        `enable_thinking`, `preserve_thinking` and `reasoning_effort`.
        """
        with closing(self.stream(messages, tools=tools, **options)) as deltas:
            return next(delta.reply for delta in deltas if delta.reply)

    def stream(
        self, messages: str | Sequence[Message], *, tools: Sequence[Tool] | None = None, **options: Any
    ) -> Generator[Delta, None, None]:
        """Yield the text of `chat` as it is made. The last delta has the whole `reply`.

        The request starts when the stream is first read. Closing or dropping the stream cancels it.
        """
        with closing(self._service.stream(_request(messages, tools, options))) as deltas:
            yield from filter(None, deltas)

    async def stream_async(
        self, messages: str | Sequence[Message], *, tools: Sequence[Tool] | None = None, **options: Any
    ) -> AsyncGenerator[Delta, None]:
        """`stream`, for asyncio. Cancelling the task that awaits it also cancels the request."""
        async with aclosing(self._service.stream_async(_request(messages, tools, options))) as deltas:
            async for delta in deltas:
                if delta:
                    yield delta

    def close(self) -> None:
        """Free the model. Streams that are still open raise NInferError."""
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _request(messages: str | Sequence[Message], tools: Sequence[Tool] | None, options: dict[str, Any]) -> ChatRequest:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return ChatRequest(messages, tools, ChatOptions(**options))
