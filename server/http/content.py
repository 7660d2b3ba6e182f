"""The two kinds of response that the routes give: JSON, and server-sent events of JSON."""

from collections.abc import AsyncGenerator

import orjson

from .messages import Response


def json_response(value: object, status: int = 200) -> Response:
    return Response(status, orjson.dumps(value), {"content-type": "application/json"})


def event(value: object) -> bytes:
    return b"data: %s\n\n" % orjson.dumps(value)


def event_stream(events: AsyncGenerator[bytes, None]) -> Response:
    # The last header stops nginx from holding events back.
    headers = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
    return Response(200, events, headers, heartbeat=b": keep-alive\n\n")
