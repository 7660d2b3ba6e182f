"""The routes, and what each does with the chat service."""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import orjson

from ninfer.chat.reply import Delta
from ninfer.errors import RequestError

from ..http.content import event, event_stream, json_response
from ..http.messages import HttpError, Request, Response
from ..http.routing import Router
from .chat_request import parse_completion
from .chat_response import DONE, ChunkEncoder, whole_completion
from .context import Context
from .errors import describe, error_response


class App:
    def __init__(self, context: Context) -> None:
        self._service = service = context.service
        self._model_id = model_id = context.model_id
        self._check_model = context.check_model
        self._card = {
            "id": model_id,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "ninfer",
            "max_model_len": service.core.max_context,
        }
        self._router = Router(
            {
                "/health": {"GET": self._health},
                "/v1/models": {"GET": self._models},
                "/v1/models/(.+)": {"GET": self._model},
                "/v1/chat/completions": {"POST": self._chat_completion},
            }
        )

    async def respond(self, request: Request) -> Response:
        try:
            return _identified(await self._router.dispatch(request))
        except Exception as error:
            return _identified(error_response(error))

    def refuse(self, error: HttpError) -> Response:
        return _identified(error_response(error))

    async def _health(self, _: Request) -> Response:
        if self._service.core.healthy:
            return json_response({"status": "ok"})
        return json_response({"status": "unavailable"}, 503)

    async def _models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def _model(self, _: Request, model: str) -> Response:
        self._check_model(model)
        return json_response(self._card)

    async def _chat_completion(self, request: Request) -> Response:
        completion = parse_completion(_json_object(request.body))
        self._check_model(completion.model)
        deltas = self._service.stream_async(completion.chat)
        if completion.stream:
            await anext(deltas)  # until the request is accepted, a refusal can still have its own status
            return event_stream(_chunks(deltas, ChunkEncoder(self._model_id, include_usage=completion.include_usage)))
        [reply] = [delta.reply async for delta in deltas if delta.reply]
        return json_response(whole_completion(self._model_id, reply))


async def _chunks(deltas: AsyncGenerator[Delta, None], encoder: ChunkEncoder) -> AsyncGenerator[bytes, None]:
    async with aclosing(deltas):
        yield encoder.start()
        try:
            async for delta in deltas:
                if delta:
                    yield encoder.encode(delta)
        except Exception as error:
            yield event(describe(error)[1]) + DONE


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        value = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise RequestError(f"the body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object", code="invalid_json")
    return value


def _identified(response: Response) -> Response:
    response.headers["x-request-id"] = f"req_{secrets.token_hex(12)}"
    return response
