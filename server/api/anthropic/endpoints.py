"""The routes of the Messages API, and what each does with the chat service."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from ninfer.chat.reply import Delta

from ...http.content import event, event_stream, json_response
from ...http.messages import Request, Response
from ...http.routing import Handler
from ..context import Context
from ..fields import read_body
from ..spellings import respelled
from .errors import describe
from .models import Models
from .request import parse_request
from .response import Event, MessageEncoder, WholeMessage


def routes(context: Context) -> dict[str, dict[str, Handler]]:
    models = Models(context)
    return {
        "/v1/models": {"GET": models.list},
        "/v1/models/(.+)": {"GET": models.get},
        "/v1/messages": {"POST": partial(_create, context)},
        "/v1/messages/count_tokens": {"POST": partial(_count_tokens, context)},
    }


async def _count_tokens(context: Context, request: Request) -> Response:
    asked = await parse_request(read_body(request.body))
    with respelled(asked.spellings):
        return json_response({"input_tokens": await context.service.count_tokens(asked.chat)})


async def _create(context: Context, request: Request) -> Response:
    asked = await parse_request(read_body(request.body))
    deltas = context.stream(asked.chat)
    with respelled(asked.spellings):
        accepted = await anext(deltas)  # until then, a refusal can still have its own status
    # The model's name is echoed: under another, Claude Code drops the thinking from a resumed conversation.
    encoder = MessageEncoder(asked.model, omit_thinking=asked.omit_thinking)
    start = encoder.start(accepted.prompt_tokens)
    if asked.stream:
        return event_stream(_stream(start, deltas, encoder, request.id), heartbeat=lambda: _named({"type": "ping"}))
    whole = WholeMessage(start)
    async with aclosing(deltas):
        async for delta in deltas:
            for item in encoder.encode(delta):
                whole.add(item)
    return json_response(whole.message)


async def _stream(
    start: Event, deltas: AsyncGenerator[Delta, None], encoder: MessageEncoder, request_id: str
) -> AsyncGenerator[bytes, None]:
    async with aclosing(deltas):
        yield _named(start)
        try:
            async for delta in deltas:
                yield b"".join(map(_named, encoder.encode(delta)))
        except Exception as error:
            yield _named(describe(error, request_id)[1])


def _named(item: Event) -> bytes:
    return event(item, item["type"])
