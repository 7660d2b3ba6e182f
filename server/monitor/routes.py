"""/metrics, and the feed under /monitor."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import replace

from ..http.content import event, event_stream, json_response
from ..http.messages import Request, Response
from ..http.routing import Handler
from .metrics import CONTENT_TYPE, Metrics
from .snapshots import Monitor

FEED_SECONDS = 1.0


def routes(monitor: Monitor) -> dict[str, dict[str, Handler]]:
    metrics = Metrics(monitor)

    async def scrape(_: Request) -> Response:
        return Response(200, await asyncio.to_thread(metrics.render), {"content-type": CONTENT_TYPE})

    async def info(_: Request) -> Response:
        return json_response(monitor.info())

    async def snapshot(_: Request) -> Response:
        return json_response(await asyncio.to_thread(monitor.snapshot))

    async def events(_: Request) -> Response:
        return replace(event_stream(_feed(monitor)), is_endless=True)

    return {
        "/metrics": {"GET": scrape},
        "/monitor/info": {"GET": info},
        "/monitor/snapshot": {"GET": snapshot},
        "/monitor/events": {"GET": events},
    }


async def _feed(monitor: Monitor) -> AsyncGenerator[bytes, None]:
    while True:
        yield event(await asyncio.to_thread(monitor.snapshot), "snapshot")
        await asyncio.sleep(FEED_SECONDS)
