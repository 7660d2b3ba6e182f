"""The Python API. What `ninfer.__all__` names is public, and nothing else is."""

import os
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import aclosing, closing
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, Self, get_args

from .chat.reply import Delta, Reply
from .chat.request import ChatOptions, ChatRequest, Constraint, ConstraintKind, Message, Tool, ToolChoice
from .chat.service import ChatService
from .chat.vision import VisionOptions
from .engine.options import EngineOptions
from .errors import RequestError

_MEDIA_FLAGS = [field.name for field in fields(VisionOptions) if field.name != "any_path"]


class Engine:
    """One loaded model. Any number of threads and event loops may use it, and their requests are batched.

    `model` is a Hugging Face folder, a `.ninfer` file, a hub id or `random:SHAPE[:FORMAT]`. `options` are the commands'
    engine flags in snake case, such as `device="cpu"` or `kv_dtype="fp8"`, with sizes in bytes and times in seconds.
    With `vision=True`, so are those for media, such as `image_max_tokens`.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        template = None if chat_template is None else Path(chat_template)
        media = {name: value for name in _MEDIA_FLAGS if (value := options.pop(name, None)) is not None}
        if media and not options.get("vision"):
            raise RequestError(f"{min(media)} needs vision=True", min(media))
        engine, vision = EngineOptions(**options), VisionOptions(**media)
        self._service = ChatService(os.fspath(model), engine, template=template, vision=vision)

    @property
    def max_context(self) -> int:
        """The most tokens that one request may have, prompt and output together."""
        return self._service.core.max_context

    def chat(self, messages: str | Sequence[Message], *, tools: Sequence[Tool] | None = None, **options: Any) -> Reply:
        """Wait for the whole reply.

        `messages` and `tools` have OpenAI's shape, and a string is one user message. A part may also be
        `{"type": "image", "image": SOURCE}`, or the same for "video", with a path, a URL, bytes or a Pillow image.
        `options` are:

        - limits: `max_tokens`, `min_tokens`, `stop`, `ignore_eos`, `priority`
        - sampling: `temperature`, `top_k`, `top_p`, `min_p`, `presence_penalty`, `frequency_penalty`,
          `repetition_penalty`, `logit_bias`, `seed`, `top_logprobs`
        - thinking: `enable_thinking`, `preserve_thinking`, `reasoning_effort`, `thinking_budget`
        - tools: `tool_choice` ("auto", "none", "required" or a tool's name), `parallel_tool_calls`
        - reuse: `cache_salt`, which keeps the request from sharing cached prompts with those that have another
        - at most one constraint on the answer: `json_object=True`, `json_schema`, `regex`, `choice`, `grammar`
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
    choice = _tool_choice(options.pop("tool_choice", "auto"), options.pop("parallel_tool_calls", True))
    constraint = _constraint({kind: options.pop(kind, None) for kind in get_args(ConstraintKind)})
    return ChatRequest(messages, tools, ChatOptions(**options), choice, constraint)


def _tool_choice(choice: object, parallel: object) -> ToolChoice:
    if not isinstance(choice, str):
        raise RequestError("tool_choice must be auto, none, required or the name of a tool", "tool_choice")
    if not isinstance(parallel, bool):
        raise RequestError("parallel_tool_calls must be true or false", "parallel_tool_calls")
    modes: tuple[Literal["auto", "none", "required"], ...] = ("auto", "none", "required")
    named = ToolChoice("required", (choice,), parallel=False)
    return next((ToolChoice(mode, parallel=parallel) for mode in modes if mode == choice), named)


def _constraint(values: dict[ConstraintKind, Any]) -> Constraint | None:
    given = [kind for kind, value in values.items() if value is not None and (kind != "json_object" or value)]
    if len(given) > 1:
        raise RequestError(f"{given[1]} cannot be given with {given[0]}", given[1])
    return next((Constraint(kind, None if kind == "json_object" else values[kind], kind) for kind in given), None)
