"""The two kinds of response that the routes give: JSON, and server-sent events of JSON."""

from collections.abc import AsyncGenerator, Callable

import orjson

from .messages import Response


def json_response(value: object, status: int = 200) -> Response:
    return Response(status, orjson.dumps(value), {"content-type": "application/json"})


def event(value: object, name: str | None = None) -> bytes:
    data = b"data: %s\n\n" % orjson.dumps(value)
    return b"event: %s\n%s" % (name.encode(), data) if name else data


def comment() -> bytes:
    """Keeps proxies from giving up, but clients' own watchdogs do not see it."""
    return b": keep-alive\n\n"


def event_stream(events: AsyncGenerator[bytes, None], heartbeat: Callable[[], bytes] = comment) -> Response:
    """What `heartbeat` returns is sent at once, between events, while `events` is silent."""
    # The last header stops nginx from holding events back.
    headers = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
    return Response(200, events, headers, heartbeat)
