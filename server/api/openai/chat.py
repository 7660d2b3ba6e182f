"""Chat Completions. Its messages and tools already have the shape that the chat layer takes, and are checked there."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from ninfer.chat.reply import CallDelta, Delta, Logprob, Reply, ToolCall
from ninfer.chat.request import ChatRequest

from ...http.messages import Request, Response
from ..context import Context
from ..fields import Fields, read_body
from ..hints import hints_in
from ..options import read_constraint, read_options, refuse_unsupported
from ..spellings import respelled
from .choices import ChoiceEncoder, Delivery, Json, answer
from .logprobs import entries
from .tool_choice import read_tool_choice

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "functions": ([],),
    "function_call": ("auto", "none"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}


async def chat_completion(context: Context, request: Request) -> Response:
    body = read_body(request.body)
    delivery = Delivery.read(body)
    context.check_model(delivery.model)
    chat, spellings = read_chat(body)
    chat = replace(chat, reports_progress=delivery.wants_progress)
    with respelled(spellings):
        return await answer(context, [chat], ChatEncoder(delivery, chat.options.top_logprobs is not None))


def read_chat(body: Fields) -> tuple[ChatRequest, dict[str, str]]:
    """The request, and how the client spelled its fields."""
    refuse_unsupported(body, _UNSUPPORTED)
    limit = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
    options, spellings = read_options(
        body, max_tokens=(body.raw(limit), limit), top_logprobs=(_top_logprobs(body), "top_logprobs")
    )
    messages = body.required("messages", list)
    chat = ChatRequest(
        messages,
        body.optional("tools", list),
        options,
        read_tool_choice(body, _names_of),
        read_constraint(body, body.child("response_format")),
        continues=bool(body.optional("continue_final_message", bool)),
        cache_hints=hints_in(messages),
    )
    return chat, spellings


def _top_logprobs(body: Fields) -> int | None:
    count = body.optional("top_logprobs", int)
    if body.optional("logprobs", bool):
        return count or 0
    if count:
        raise body.must_be("logprobs", "true when top_logprobs is given")
    return None


def _names_of(tool: Fields) -> list[str]:
    tool.one_of("type", ("function",), "function")
    return [tool.child("function").required("name", str)]


class ChatEncoder(ChoiceEncoder):
    ID_PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"
    NOTHING: ClassVar[Json] = {"delta": {}}

    def __init__(self, delivery: Delivery, with_logprobs: bool) -> None:
        super().__init__(delivery)
        self._with_logprobs = with_logprobs

    def _choice(self, index: int, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.content, "refusal": None, "annotations": []}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message |= {"content": reply.content or None, "tool_calls": [_call(call) for call in reply.tool_calls]}
        return {"message": message, "logprobs": _logprobs(reply.logprobs) if self._with_logprobs else None}

    def _opening(self, index: int) -> Iterator[Json]:
        yield {"delta": {"role": "assistant", "content": ""}}

    def _pieces(self, index: int, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield {"delta": {"reasoning_content": delta.reasoning}}
        if delta.logprobs:
            yield {"delta": {"content": delta.content}, "logprobs": _logprobs(delta.logprobs)}
        elif delta.content:
            yield {"delta": {"content": delta.content}}
        for call in delta.calls:
            if call.opens or call.arguments:
                piece = _call(call) if call.opens else {"function": {"arguments": call.arguments}}
                yield {"delta": {"tool_calls": [{"index": call.index, **piece}]}}


def _call(call: ToolCall | CallDelta) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _logprobs(logprobs: Sequence[Logprob]) -> Json:
    return {"content": entries(logprobs), "refusal": None}
